"""Turn a formula's terms into columns, and remember how, so that new rows get the same ones."""

import ast
import dataclasses
import math
import warnings
from collections.abc import Collection, Hashable, Iterable

import numpy as np
import pandas as pd
from formulaic import ModelMatrix, ModelSpec
from formulaic.errors import FormulaicError
from formulaic.formula import SimpleFormula
from formulaic.parser.types import Factor, Term

from mismeasure.errors import InputError
from mismeasure.formulas.columns import read_columns
from mismeasure.formulas.expressions import Expression
from mismeasure.formulas.syntax import Column, called, parse
from mismeasure.laws import Numbers
from mismeasure.tables.codes import CODES
from mismeasure.tables.numeric import NumericTable
from mismeasure.tables.table import MOST_LEVELS, Learnt, Table

MOST_COLUMNS = 300
MOST_CELLS = 200_000_000  # rows times columns


def declared_categorical(factors: Iterable[Expression]) -> set[str]:
    nodes = [node for each in factors for node in ast.walk(each.tree)]
    calls = [node for node in nodes if isinstance(node, ast.Call) and called(node) == "C"]
    return {call.args[0].id for call in calls if call.args and isinstance(call.args[0], Column)}


def read_covariates(
    table: Table, names: Iterable[str], factors: Iterable[Expression], as_groups: bool = False
) -> pd.DataFrame:
    """A frame of the columns that error-free terms use: numbers, categories, or dates in days.

    With `as_groups` the numbers are only labels, so 999 is no code for a missing value.
    """
    factors = list(factors)
    categorical = declared_categorical(factors)
    trees = [each.tree for each in factors]
    columns = read_columns(table, names, trees, categorical, true=CODES if as_groups else ())
    for name, column in columns.items():
        if (name in categorical or column.dtype != float) and column.nunique() > MOST_LEVELS:
            raise InputError(
                f"Column {name!r} has {column.nunique()} categories, such as "
                f"{str(column.dropna().iloc[0])[:40]!r}, and the limit is {MOST_LEVELS}. Group "
                "them, or if it should hold numbers, remove the text from its cells."
            )
        if column.dtype == float:
            table.reject(
                np.isinf(column.to_numpy()),
                lambda _, name=name: f"{name} is infinite. Correct the value or drop the row.",  # type: ignore[misc]
            )
    return pd.DataFrame(columns, index=pd.RangeIndex(len(table)))


@dataclasses.dataclass(frozen=True)
class Encoder:
    """One right-hand side, with the categories, knots and means that it found in the data."""

    spec: ModelSpec
    categories: dict[str, list[Hashable]]
    expressions: dict[str, Expression]  # the factors that are more than a column, by their text
    learnt: Learnt

    @classmethod
    def learn(cls, terms: SimpleFormula, frame: pd.DataFrame) -> tuple["Encoder", np.ndarray]:
        """The encoder, and the columns that it gives for `frame`."""
        categories = {}
        for name, column in frame.items():
            if column.dtype != float:
                present = pd.Categorical(column).remove_unused_categories()
                categories[str(name)] = list(present.categories)
                if len(present.categories) < 2:
                    raise InputError(f"Column {name!r} is constant. Remove it from the formula.")
        _refuse_size(len(frame), sum(_least_columns(term, frame) for term in terms))
        # Expressions are worked out here, as in the rest of the formula. formulaic looks them up.
        expressions = {
            factor.expr: Expression(parse(factor.expr))
            for term in terms
            for factor in term.factors
            if factor.eval_method is Factor.EvalMethod.PYTHON
        }
        lookups = SimpleFormula(
            Term(Factor(f.expr, eval_method="lookup") if f in expressions else f for f in t.factors)
            for t in terms
        )
        spec = ModelSpec(lookups, na_action="ignore", output="numpy")
        blank = cls(spec, categories, expressions, {})
        matrix = blank._apply(frame)
        return dataclasses.replace(blank, spec=matrix.model_spec), _columns_of(matrix, len(frame))

    def __call__(self, frame: pd.DataFrame | NumericTable) -> np.ndarray:
        if isinstance(frame, NumericTable):
            return self._multiplied(frame)
        return _columns_of(self._apply(frame), len(frame))

    @property
    def is_arithmetic(self) -> bool:
        """Whether each term is one product of numbers, so that no data could give other columns."""
        kinds = [kind for kind, _ in self.spec.encoder_state.values()]
        return (
            Factor.Kind.CATEGORICAL not in kinds
            and all(len(each) == 1 for each in self.spec.term_indices.values())
            and "1" in self.spec.terms  # or the data would decide whether a column stands for it
        )

    def _multiplied(self, table: NumericTable) -> np.ndarray:
        """The columns of terms that are arithmetic, which formulaic cannot give in JAX."""

        def value(factor: Factor) -> Numbers:
            if factor.eval_method is Factor.EvalMethod.LITERAL:
                return float(factor.expr)
            if factor.expr in self.expressions:
                return self.expressions[factor.expr].apply(table.arrays)
            return table.numbers(factor.expr)

        ones, terms = table.xp.ones(len(table)), self.spec.term_indices
        return table.xp.stack([math.prod(map(value, t.factors), start=ones) for t in terms])

    def _apply(self, frame: pd.DataFrame) -> ModelMatrix:
        frame = frame.copy(deep=False)
        for name, known in self.categories.items():
            _refuse_unseen(f"Column {name!r}", frame[name], known)
            frame[name] = pd.Categorical(frame[name].to_numpy(), known)
        values = {text: each.apply(frame, self.learnt) for text, each in self.expressions.items()}
        for text, value in values.items():
            if isinstance(value, np.ndarray) and value.dtype.kind == "U":
                values[text] = pd.Series(value, frame.index, object)
        try:
            # formulaic warns of an unknown level and gives it the base level's columns.
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                matrix = self.spec.get_model_matrix(frame, context=values)
        except (FormulaicError, ValueError, TypeError) as error:
            raise InputError(f"Cannot work out the formula's terms: {error}") from error
        for text, (_, state) in matrix.model_spec.encoder_state.items():
            if text in values and "categories" in state:
                _refuse_unseen(text, pd.Series(np.asarray(values[text])), state["categories"])
        return matrix

    @property
    def names(self) -> list[str]:
        return list(self.spec.column_names)

    def levels(self, columns: np.ndarray, among: Iterable[int]) -> tuple[int, ...]:
        """The first term whose columns sum to one: an intercept, or a factor in its place."""
        for indices in self.spec.term_indices.values():
            if indices and set(indices) <= set(among) and np.allclose(columns[indices].sum(0), 1):
                return tuple(indices)
        return ()


def _refuse_unseen(subject: str, values: pd.Series, known: Collection[Hashable]) -> None:
    if unseen := values[~values.isin(known)].head(1).tolist():
        raise InputError(
            f"{subject} has the category {unseen[0]!r}, which the fit has not seen. Its categories "
            f"are {', '.join(map(str, known))}."
        )


def _least_columns(term: Term, frame: pd.DataFrame) -> int:
    """What a term's categories alone multiply up to, known before any matrix is built."""
    count = 1
    for factor in term.factors:
        bare = factor.expr in frame and frame[factor.expr].dtype != float
        declared = factor.expr.startswith("C(") and declared_categorical(
            [Expression(parse(factor.expr))]
        )
        for name in [factor.expr] if bare else declared or ():
            count *= max(1, frame[name].nunique() - 1)
    return count


def _refuse_size(rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(
            f"The formula gives at least {columns:,} columns, and the limit is {MOST_COLUMNS}. "
            "Group categories, or remove interactions."
        )
    if rows * columns > MOST_CELLS:
        raise InputError(f"Rows times columns may be {MOST_CELLS:,} at most. Fit fewer at a time.")


def _columns_of(matrix: ModelMatrix, rows: int) -> np.ndarray:
    _refuse_size(rows, matrix.shape[1])
    try:
        return np.asarray(matrix, float).reshape(rows, -1).T
    except (TypeError, ValueError) as error:
        raise InputError(f"A term of the formula does not give numbers: {error}") from error
