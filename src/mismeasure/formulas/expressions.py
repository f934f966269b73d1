"""The Python expressions inside a formula: the columns that they name, and their values."""

import ast
import copy
import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from mismeasure.errors import InputError
from mismeasure.tables import cells
from mismeasure.tables.table import Table

FUNCTIONS = {**TRANSFORMS, "sqrt": np.sqrt, "log1p": np.log1p, "abs": np.abs}
_NOT_COLUMNS = {"np", "contr", "Treatment", "Poly", "Sum", "Helmert", "Diff", "str", "int", "float"}


class Column(ast.Name):
    """A name in an expression that stands for a column."""


def quote(name: str) -> str:
    return name if name.isidentifier() else f"`{name}`"


def parse(text: str) -> ast.expr:
    """The expression's tree, with a `Column` for each plain, dotted or `quoted` column name."""
    quoted: dict[str, str] = {}

    def alias(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        quoted[name := f"_quoted_{len(quoted)}"] = match[1]
        return name

    class FindColumns(ast.NodeTransformer):
        def visit_Name(self, node: ast.expr) -> ast.expr:
            name = ast.unparse(node)
            if name.split(".")[0] in _NOT_COLUMNS:
                return node
            return Column(quoted.get(name, name), ast.Load())

        def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
            is_dotted_name = re.fullmatch(r"[\w.]+", ast.unparse(node))
            return self.visit_Name(node) if is_dotted_name else self.generic_visit(node)

        def visit_Call(self, node: ast.Call) -> ast.AST:
            if isinstance(node.func, ast.Name) and node.func.id == "Q":
                return Column(ast.literal_eval(node.args[0]), ast.Load())
            if ast.unparse(node.func) in ("factor", "as.factor"):
                raise ValueError("write C() where R has factor()")
            if isinstance(node.func, ast.Attribute):
                node.func.value = self.visit(node.func.value)
            node.args = [self.visit(each) for each in node.args]
            node.keywords = [self.visit(each) for each in node.keywords]
            return node

    try:
        source = re.sub(r"""'[^']*'|"[^"]*"|`([^`]*)`""", alias, text)
        return FindColumns().visit(ast.parse(source.strip(), mode="eval").body)
    except (SyntaxError, ValueError, IndexError) as error:
        raise InputError(f"Cannot read {text!r} in the formula: {error.args[0]}.") from error


def renamed(tree: ast.expr, rename: Any) -> ast.expr:
    class Rename(ast.NodeTransformer):
        def visit_Column(self, node: Column) -> ast.Name:
            return ast.Name(rename(node.id), ast.Load())

    return ast.fix_missing_locations(Rename().visit(copy.deepcopy(tree)))


def called(tree: ast.AST) -> str | None:
    """The function's name, if this is a plain call."""
    return tree.func.id if isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name) else None


@dataclasses.dataclass(frozen=True)
class Expression:
    tree: ast.expr

    @functools.cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(n.id for n in ast.walk(self.tree) if isinstance(n, Column)))

    @property
    def column(self) -> str | None:
        """The column, if the expression is nothing more."""
        return self.tree.id if isinstance(self.tree, Column) else None

    @functools.cached_property
    def source(self) -> str:
        return ast.unparse(renamed(self.tree, quote))

    def __str__(self) -> str:
        return self.column or self.source

    def _code(self) -> Any:
        tree = renamed(self.tree, lambda name: f"_column_{self.columns.index(name)}")
        return compile(ast.Expression(tree), "<formula>", "eval")

    def apply(self, columns: Mapping[str, Any], functions: Mapping[str, Any] = FUNCTIONS) -> Any:
        # Only the formula's own text is compiled. Headers and cells are never more than values.
        names = {f"_column_{i}": columns[name] for i, name in enumerate(self.columns)}
        try:
            with np.errstate(all="ignore"):
                return eval(self._code(), {**functions, **names})
        except Exception as error:
            raise InputError(f"Cannot work out {self}: {error}.") from error

    def numbers(self, table: Table, infinite: bool = False) -> np.ndarray:
        """Its value by row: NaN where a column is empty, and otherwise refused unless finite."""
        compares = any(
            isinstance(node, ast.Compare | ast.Attribute) for node in ast.walk(self.tree)
        )
        columns = {
            name: table.values(name) if compares else pd.Series(table.numbers(name))
            for name in self.columns
        }
        try:
            values = np.broadcast_to(np.asarray(self.apply(columns), float), len(table))
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            raise InputError(f"{self} must give one number for each row.") from error
        empty = np.any([column.isna() for column in columns.values()], axis=0)
        bad = ~empty & (np.isnan(values) if infinite else ~np.isfinite(values))
        table.reject(
            bad, lambda row: f"{self} is {values[row]}. Correct the value or drop the row."
        )
        return np.where(empty | bad, np.nan, values)

    def spelled(self, table: Table) -> np.ndarray:
        """As `numbers`, but a column may also spell 1 and 0 as yes and no, or true and false."""
        words = table.yes_or_no(self.column) if self.column else None
        return self.numbers(table) if words is None else words

    def flags(self, table: Table, role: str) -> np.ndarray:
        """1, 0 or NaN on each row."""
        if self.column and table.yes_or_no(self.column) is None:
            text = table.values(self.column)
            if text.dtype != float and not set(text.dropna()) <= {0, 1}:
                words = [str(word) for word in text.value_counts().index]
                odd = [word for word in words if word.lower() not in cells.YES_NO]
                table.refuse_cells(
                    self.column,
                    (text.astype(str) == odd[-1]).to_numpy(bool),
                    f"As {role} it must be binary: 0 or 1, yes or no, true or false. Recode it, or "
                    f"say which value counts as 1: I({self.source} == {words[0]!r}).",
                )
        values = self.spelled(table)
        bad = ~np.isnan(values) & (values != 0) & (values != 1)
        table.reject(
            bad,
            lambda row: (
                f"{self} is {values[row]:g}, but as {role} it must be binary: 0 or 1. Recode "
                f"it, or say which value counts as 1: I({self.source} == {np.nanmax(values):g})."
            ),
        )
        return np.where(bad, np.nan, values)
