"""Turn a formula's terms into columns, and remember how, so that new rows get the same ones."""

import ast
import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec
from formulaic.errors import FormulaicError
from formulaic.formula import SimpleFormula
from scipy.interpolate import CubicSpline

from mismeasure.errors import InputError
from mismeasure.inputs.expressions import FUNCTIONS, Column, Expression, called, parse
from mismeasure.inputs.formula import Formula
from mismeasure.inputs.table import MOST_LEVELS, Table
from mismeasure.models.families import Family
from mismeasure.models.structure import Coefficient, Curves, Design, Structure, Term

MOST_COLUMNS = 300
MOST_CELLS = 200_000_000  # rows times columns
_CURVE_POINTS = 513


def _declared_categorical(factors: Iterable[Expression]) -> set[str]:
    calls: list[Any] = [
        node for each in factors for node in ast.walk(each.tree) if called(node) == "C"
    ]
    return {call.args[0].id for call in calls if call.args and isinstance(call.args[0], Column)}


def read_covariates(table: Table, names: Iterable[str], factors: Iterable[Expression]) -> Any:
    """A frame of the columns that error-free terms use, each as numbers or as categories."""
    categorical = _declared_categorical(factors)
    columns = {name: table.values(name, as_factor=name in categorical) for name in names}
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
    """One right-hand side, with the categories and knots that it found in the data."""

    spec: ModelSpec
    categories: dict[str, list[Any]]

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
        matrix = cls(ModelSpec(terms, na_action="ignore", output="numpy"), categories)._apply(frame)
        return cls(matrix.model_spec, categories), _columns_of(matrix, len(frame))

    def __call__(self, frame: pd.DataFrame) -> np.ndarray:
        return _columns_of(self._apply(frame), len(frame))

    def _apply(self, frame: pd.DataFrame) -> Any:
        for name, known in self.categories.items():
            unseen = frame[name][~frame[name].isin(known)]
            if len(unseen):
                raise InputError(
                    f"Column {name!r} has the category {unseen.iloc[0]!r}, which the fit has not "
                    f"seen. Its categories are {', '.join(map(str, known))}."
                )
        frame = frame.assign(
            **{
                n: pd.Categorical(frame[n].to_numpy(), known)
                for n, known in self.categories.items()
            }
        )
        try:
            with np.errstate(all="ignore"):
                return self.spec.get_model_matrix(frame, context=FUNCTIONS)
        except (FormulaicError, ValueError, TypeError) as error:
            raise InputError(f"Cannot work out the formula's terms: {error}") from error

    @property
    def names(self) -> list[str]:
        return list(self.spec.column_names)

    def levels(self, columns: np.ndarray, among: Iterable[int]) -> tuple[int, ...]:
        """The first term whose columns sum to one: an intercept, or a factor in its place."""
        for indices in self.spec.term_indices.values():
            if indices and set(indices) <= set(among) and np.allclose(columns[indices].sum(0), 1):
                return tuple(indices)
        return ()


def _least_columns(term: Any, frame: pd.DataFrame) -> int:
    """What a term's categories alone multiply up to, known before any matrix is built."""
    count = 1
    for factor in term.factors:
        bare = factor.expr in frame and frame[factor.expr].dtype != float
        declared = factor.expr.startswith("C(") and _declared_categorical(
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


def _columns_of(matrix: Any, rows: int) -> np.ndarray:
    _refuse_size(rows, matrix.shape[1])
    try:
        return np.asarray(matrix, float).reshape(rows, -1).T
    except (TypeError, ValueError) as error:
        raise InputError(f"A term of the formula does not give numbers: {error}") from error


class Layout:
    """Which error-free column each coefficient multiplies, in the outcome and exposure models."""

    def __init__(
        self, formula: Formula, family: Family, frame: pd.DataFrame, best: Mapping[str, np.ndarray]
    ) -> None:
        """`best` holds each row's best guess at each true value, from which splines get knots."""
        self.formula, self.best = formula, best
        self.categorical = _declared_categorical(formula.factors.values()).union(
            str(name) for name, column in frame.items() if column.dtype != float
        )
        predictors = SimpleFormula(map(self._extend_splines, formula.predictors))
        self.outcome, naive = Encoder.learn(predictors, frame.assign(**best))
        self.exposure: Encoder | None = None
        self.stored: list[int] = []  # the outcome's columns that hold more than a true value
        coefficients, binary = self._place_coefficients()
        plain = [k for k, each in enumerate(coefficients) if each.term is None]
        levels = self.outcome.levels(naive, set(plain) - binary)

        self.adds_intercept = False
        self.exposure_names: list[str] = []
        exposure, prevalence = Design(), None
        if formula.latent_names:
            exposure = self._place_exposure(frame, coefficients, plain, levels)
        self.prevalence_names = self.exposure_names
        if formula.binary:
            changing = {coefficients[k].column for k in binary}
            kept = [i for i, column in enumerate(exposure.columns) if column not in changing]
            prevalence = Design(
                tuple(exposure.columns[i] for i in kept), tuple(map(kept.index, exposure.levels))
            )
            self.prevalence_names = [self.exposure_names[i] for i in kept]
        terms = tuple(Term(term.error, term.lod is not None) for term in formula.measured)
        self.structure = Structure(family, tuple(coefficients), levels, terms, exposure, prevalence)
        self._learnt = frame, naive
        self.curves = self._tabulate(frame, best) if self.structure.has_curves else None

    @functools.cached_property
    def names(self) -> list[str]:
        return [name.replace(_EXTENDED, "") for name in self.outcome.names]

    def _extend_splines(self, term: Any) -> Any:
        """True values may lie beyond the readings, where formulaic's B-splines refuse to go."""
        factor = term.factors[0]
        expression = self.formula.factors.get(factor.expr)
        latent = expression and set(expression.columns) & set(self.formula.latent_names)
        if latent and called(expression.tree) == "bs" and "extrapolation" not in factor.expr:  # type: ignore[union-attr]
            return type(term)(
                [type(factor)(f"{factor.expr[:-1]}{_EXTENDED})", eval_method="python")]
            )
        return term

    def _place_coefficients(self) -> tuple[list[Coefficient], set[int]]:
        """Also returns those whose columns hold the misclassified covariate."""
        formula, coefficients, binary, curves = self.formula, [], set(), 0
        measured = [term.name for term in formula.measured]
        for term, indices in self.outcome.spec.term_indices.items():
            factors = [formula.factors.get(f.expr.replace(_EXTENDED, "")) for f in term.factors]
            names = {name: factor for factor in filter(None, factors) for name in factor.columns}
            j = next((j for j, name in enumerate(measured) if name in names), None)
            if formula.binary and formula.binary.name in names:
                binary.update(indices)
            for k in indices:
                if j is not None and names[measured[j]].column is None:
                    coefficients.append(Coefficient(term=j, curve=curves))
                    curves += 1
                elif j is not None and len(factors) == 1:
                    coefficients.append(Coefficient(term=j))
                else:
                    coefficients.append(Coefficient(len(self.stored), j))
                    self.stored.append(k)
        return coefficients, binary

    def _place_exposure(
        self,
        frame: pd.DataFrame,
        coefficients: list[Coefficient],
        plain: list[int],
        levels: tuple[int, ...],
    ) -> Design:
        """By default the exposure model has every error-free term, and an intercept."""
        first = len(self.stored)
        if self.formula.exposure is not None:
            self.exposure, columns = Encoder.learn(self.formula.exposure, frame)
            self.exposure_names = self.exposure.names
            if not self.exposure_names:
                raise InputError("`exposure` has no term. For a constant mean, write '~ 1'.")
            own = range(len(columns))
            return Design(tuple(first + i for i in own), self.exposure.levels(columns, own))
        indices = tuple(coefficients[k].column or 0 for k in plain)
        self.exposure_names = [self.names[k] for k in plain]
        if levels:
            return Design(indices, tuple(map(plain.index, levels)))
        self.adds_intercept = True
        self.exposure_names.insert(0, "Intercept")
        return Design((first, *indices), (0,))

    def columns(self, frame: pd.DataFrame, binary: float = 0.0) -> np.ndarray:
        """The error-free columns, (column, row), with the misclassified covariate at `binary`."""
        formula = self.formula
        interacts = any(None not in each[:2] for each in self.structure.coefficients)
        if frame is self._learnt[0] and not interacts and not formula.binary:
            outcome = self._learnt[1]
        else:
            fixed = dict.fromkeys(formula.latent_names, 1.0)
            if formula.binary:
                fixed[formula.binary.name] = binary
            outcome = self.outcome(frame.assign(**fixed))
        extra = (
            self.exposure(frame)
            if self.exposure
            else np.ones((int(self.adds_intercept), len(frame)))
        )
        return np.vstack([outcome[self.stored], extra])

    @property
    def column_names(self) -> list[str]:
        extra = self.exposure_names if self.exposure else ["Intercept"] * self.adds_intercept
        return [self.names[k] for k in self.stored] + extra

    def _tabulate(self, frame: pd.DataFrame, best: Mapping[str, np.ndarray]) -> Curves:
        """Each transformation of the true value, over the readings' range and 2 SDs beyond."""
        term = self.formula.measured[0]
        logged = term.error == "multiplicative"
        latent = np.log(best[term.name]) if logged else best[term.name]
        margin = 2 * latent.std() or 1.0
        grid = np.linspace(latent.min() - margin, latent.max() + margin, _CURVE_POINTS)
        values = dict.fromkeys(best, 0.0) | {term.name: np.exp(grid) if logged else grid}
        indices = [
            k for k, each in enumerate(self.structure.coefficients) if each.curve is not None
        ]
        table = self.outcome(frame.iloc[np.zeros(len(grid), int)].assign(**values))[indices]
        for k, curve in zip(indices, table, strict=True):
            steps = np.abs(np.diff(curve))
            if not np.isfinite(curve).all() or steps.max() > 0.9 * np.ptp(curve):
                raise InputError(
                    f"{self.names[k]} must be finite and continuous for every true value that the "
                    f"error allows, {grid[0]:.3g} to {grid[-1]:.3g}. Transform the readings "
                    "instead, as in me(log(w)), or use error='multiplicative'."
                )
        cubics = CubicSpline(grid, table.T).c.transpose(0, 2, 1)
        return Curves(grid[0], grid[1] - grid[0], cubics)


_EXTENDED = ", extrapolation='extend'"
