"""Read the columns that expressions use, and refuse any use that their contents do not bear."""

import ast
import difflib
import functools
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal

import pandas as pd

from mismeasure.errors import InputError
from mismeasure.formulas.syntax import Column, called, columns_in, last_name, quote, source_of
from mismeasure.tables import categories, dates
from mismeasure.tables.codes import CODES
from mismeasure.tables.numeric import NumericTable
from mismeasure.tables.table import Table

Kind = Literal["numbers", "words", "dates", None]  # None is anything, or not known
_KEEP_DATES = {"I", "min", "max", "mean", "median", "minimum", "maximum", "fmin", "fmax"}
_KEEP_DATES |= {"nanmin", "nanmax", "clip", "fillna", "where"}
_COMPARISONS = {"isin", "eq", "ne", "between"}
_SIDES = {"left", "right", "interval"}  # data need not have every kind of censoring


def read_columns(
    table: Table,
    names: Iterable[str],
    trees: Sequence[ast.expr],
    categorical: Collection[str] = (),
    words: bool = True,
    true: Collection[float] = (),
) -> dict[str, pd.Series]:
    """Each column as numbers, as categories if `words` are allowed, or as days if it has dates."""
    if isinstance(table, NumericTable):
        return {name: table.numbers(name) for name in names}
    columns, dated = {}, set()
    for name in names:
        is_factor = isinstance(table.columns[name].dtype, pd.CategoricalDtype)
        if name in categorical:
            columns[name] = table.values(name, as_factor=True)
        elif ("dates", name) in table.learnt or (
            not (table.is_new or is_factor) and table.holds_dates(name)
        ):
            columns[name] = pd.Series(table.days(name))
            dated.add(name)
        elif words:
            columns[name] = table.values(name, true=true or _true_values(name, trees))
        else:
            columns[name] = pd.Series(table.numbers(name, _true_values(name, trees)))
    uses = _Uses(table, columns, dated)
    for tree in trees:
        if uses.kind(tree) == "dates":
            raise uses.not_numbers(tree)
    return columns


def _true_values(name: str, trees: Sequence[ast.expr]) -> Collection[float]:
    """I(w) vouches for every value of w, and w == 999 shows that 999 is known to be there."""
    named = set()
    for node in itertools.chain(*map(ast.walk, trees)):
        match node:
            case ast.Call(func=ast.Name(id="I"), args=[Column(id=column)]) if column == name:
                return CODES
            case ast.Compare() | ast.Call() if name in columns_in(node):
                if isinstance(node, ast.Compare) or last_name(node) in {"replace", *_COMPARISONS}:
                    written = {ast.unparse(each) for each in ast.walk(node)}
                    named |= {c for c in CODES if {repr(c), f"{c:.10g}"} & written}
    return named


class _Uses:
    """Follows numbers, words and dates through an expression."""

    def __init__(self, table: Table, columns: Mapping[str, pd.Series], dated: set[str]) -> None:
        self.table, self.columns, self.dated = table, columns, dated

    def not_numbers(self, node: ast.AST) -> InputError:
        used = self.dated.intersection(columns_in(node))
        return dates.not_numbers(min(used or self.dated))

    def kind(self, node: ast.AST) -> Kind:
        match node:
            case Column(id=name) if name in self.columns:
                return "dates" if name in self.dated else _kind_of(self.columns[name])
            case Column() | ast.Constant(value=int() | float()):
                return "numbers"
            case ast.Constant(value=str()):
                return "dates" if self.dated and dates.is_date(node.value) else "words"
            case ast.Compare():
                for left, right in itertools.pairwise([node.left, *node.comparators]):
                    self._compare(node, left, [right])
                return "numbers"
            case ast.BinOp():
                return self._combine(node)
            case ast.Call():
                return self._call(node)
            case ast.Attribute(attr="dt") if self.dated:
                raise InputError(
                    "A difference of dates is already a number of days. Leave out .dt."
                )
        kinds = [self.kind(each) for each in ast.iter_child_nodes(node)]
        if "dates" in kinds and not isinstance(node, ast.keyword | ast.List):
            raise self.not_numbers(node)
        return kinds[-1] if isinstance(node, ast.UnaryOp) else None

    def _combine(self, node: ast.BinOp) -> Kind:
        kinds = self.kind(node.left), self.kind(node.right)
        subtracts = isinstance(node.op, ast.Sub)
        if "dates" in kinds:
            if subtracts and kinds[0] == "dates":
                return "numbers" if kinds[1] == "dates" else "dates"
            if isinstance(node.op, ast.Add) and kinds[0] != kinds[1]:
                return "dates"
            raise self.not_numbers(node)
        if set(kinds) == {"numbers", "words"}:
            numeric = node.left if kinds[0] == "numbers" else node.right
            raise _mismatch(node, numeric, "numbers", "words")
        for each in (node.left, node.right) if subtracts else ():
            if (
                isinstance(each, Column)
                and self.kind(each) == "numbers"
                and each.id in self.columns
            ):
                refuse = functools.partial(self.table.refuse_cells, each.id)
                dates.refuse_packed_dates(self.columns[each.id].to_numpy(float), refuse)
        return None if "words" in kinds else "numbers"

    def _call(self, node: ast.Call) -> Kind:
        name, operands = last_name(node), [*node.args, *node.keywords]
        if isinstance(node.func, ast.Attribute) and columns_in(node.func):
            operands.insert(0, node.func.value)
        if name in _COMPARISONS and len(operands) > 1:
            others = [getattr(each, "elts", [each]) for each in operands[1:]]
            self._compare(node, operands[0], list(itertools.chain(*others)))
            return "numbers"
        kinds = [self.kind(each) for each in operands]
        if "dates" in kinds and set(columns_in(node)) & self.dated:
            if name in _KEEP_DATES:
                return "dates"
            raise self.not_numbers(node)
        if called(node) == "I" and kinds:
            return kinds[0]
        return "numbers" if called(node) and set(kinds) == {"numbers"} else None

    def _compare(self, node: ast.expr, left: ast.AST, others: list[ast.AST]) -> None:
        if len(others) == 1 and not columns_in(left):
            left, others = others[0], [left]
        kind = self.kind(left)
        for other in others:
            found = self.kind(other)
            if kind == "words" and isinstance(other, ast.Constant) and found == "dates":
                continue
            if kind and found and kind != found:
                wordy = [self.columns[name] for name in columns_in(left) if kind == "words"]
                levels = categories.distinct(wordy[0]) if wordy else []
                raise _mismatch(node, left, kind, found, levels)
        words = [each.value for each in others if isinstance(each, ast.Constant)]
        ordered = isinstance(node, ast.Compare) and not isinstance(node.ops[0], ast.Eq | ast.NotEq)
        if isinstance(left, Column) and kind == "words" and not (ordered or self.table.is_new):
            _refuse_unmatched(node, left.id, self.columns[left.id], words)


def _kind_of(column: pd.Series) -> Kind:
    if column.isna().all():
        return None
    values = column.cat.categories if isinstance(column.dtype, pd.CategoricalDtype) else column
    if pd.api.types.is_numeric_dtype(values):
        return "numbers"
    return "words" if pd.api.types.infer_dtype(values) == "string" else None


def _listed(levels: Sequence[object]) -> str:
    return ", ".join(repr(level)[:40] for level in levels[:10]) + ", ..." * (len(levels) > 10)


def _mismatch(
    node: ast.expr, left: ast.AST, kind: Kind, other: Kind, levels: Sequence[object] = ()
) -> InputError:
    assert isinstance(left, ast.expr)
    name = source_of(left)
    remedy = {
        "words": f"Name one of its words in quotes: {_listed(levels)}.",
        "numbers": "Write a number without quotes. True and false are 1 and 0.",
        "dates": "Write a date in quotes, as in '2020-01-01'.",
    }[str(kind)]
    return InputError(f"In {source_of(node)}, {name} holds {kind} and meets {other}. {remedy}")


def _refuse_unmatched(
    node: ast.expr, name: str, column: pd.Series, words: Sequence[object]
) -> None:
    """A word that no cell holds is a slip, unless the data could simply lack it."""
    levels = categories.distinct(column)
    others = {categories.gist(str(level)): level for level in levels if level not in words}
    for word in words:
        if not isinstance(word, str) or word in levels:
            continue
        some_match = len(others) < len(levels)
        gist = categories.gist(word)
        near = difflib.get_close_matches(gist, others, 1, 0.9 if some_match else 0.7)
        if near or not (some_match or len(levels) == 1 or gist in _SIDES):
            hint = f"Did you mean {others[near[0]]!r}? " if near else ""
            raise InputError(
                f"In {source_of(node)}, no cell of {quote(name)} is {word!r}. {hint}Its words are "
                f"{_listed(levels)}."
            )
