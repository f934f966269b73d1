"""Build a formula's parts, and place its terms among the error-free columns."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Set

import numpy as np
import pandas as pd
from formulaic.formula import SimpleFormula
from formulaic.parser.types import Term
from scipy import ndimage
from scipy.interpolate import CubicSpline

from mismeasure.errors import InputError
from mismeasure.formulas.encoding import Encoder, declared_categorical
from mismeasure.formulas.expressions import called
from mismeasure.posterior.parameters import Parameters, Slot
from mismeasure.regression.dataset import Curves
from mismeasure.regression.exposures import DISTRIBUTIONS
from mismeasure.regression.exposures.base import Exposure
from mismeasure.regression.exposures.categorical import Categorical
from mismeasure.regression.formula.levels import Levels
from mismeasure.regression.formula.parser import Formula
from mismeasure.regression.measurement.base import Measurement
from mismeasure.regression.measurement.misclassified import Misclassified
from mismeasure.regression.outcomes.base import Outcome
from mismeasure.regression.parts import Design, Labels
from mismeasure.regression.structure import BinaryTerm, Coefficient, Structure
from mismeasure.tables.numeric import NumericTable

_CURVE_POINTS, _MOST_KNOTS = 513, 12


class Layout:
    """Which error-free column each coefficient multiplies, in the outcome and exposure models."""

    def __init__(
        self,
        formula: Formula,
        outcome: Outcome,
        frame: pd.DataFrame,
        best: Mapping[str, np.ndarray],
        by: Mapping[int, Levels],
    ) -> None:
        """`best` holds each row's best guess at each true value, from which splines get knots."""
        self.formula, self.best, self.by = formula, best, by
        self.categorical = declared_categorical(formula.factors.values()).union(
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
        design = (
            self._place_exposure(frame, coefficients, plain, levels) if formula.terms else Design()
        )
        changing = {coefficients[k].column for k in binary}
        columns = dict.fromkeys([*(coefficients[k].column or 0 for k in plain), *design.columns])
        self.structure = Structure(
            outcome,
            tuple(coefficients),
            levels,
            *self._parts(design, changing),
            covariates=tuple(column for column in columns if column not in changing),
        )
        self._learnt = frame, naive
        self.curves = self._tabulate(frame, best) if self.structure.has_curves else None

    def _parts(
        self, design: Design, changing: Set[int | None]
    ) -> tuple[tuple[Measurement, ...], Exposure, BinaryTerm | None]:
        """`changing` are the columns that hold the misclassified covariate."""
        formula, binary, count = self.formula, None, len(self.formula.measured)
        levels = [len(self.by[j].labels) if j in self.by else 1 for j in range(count + 1)]
        parts = tuple(
            dataclasses.replace(term.part(j), levels=levels[j], on_outcome=formula.on_outcome(term))
            for j, term in enumerate(formula.measured)
        )
        if term := formula.binary:
            kept = [i for i, column in enumerate(design.columns) if column not in changing]
            own = Design(
                tuple(design.columns[i] for i in kept), tuple(map(kept.index, design.levels))
            )
            error = Misclassified(
                count, bool(term.reference), levels[count], formula.on_outcome(term)
            )
            binary = BinaryTerm(error, Categorical(count, own))
        stated = [term.distribution for term in formula.measured]
        widest = max(filter(None, stated), key=list(DISTRIBUTIONS).index, default="normal")
        modelled = tuple(part.term for part in parts if part.is_modelled)
        return parts, DISTRIBUTIONS[widest].of(stated, modelled, design), binary

    def calibrate_on(self, term: int, covariates: tuple[int, ...]) -> None:
        """Which columns these are takes the validation rows, which take the layout to encode."""
        parts = list(self.structure.measurements)
        parts[term] = dataclasses.replace(parts[term], covariates=covariates)
        self.structure = dataclasses.replace(self.structure, measurements=tuple(parts))

    @functools.cached_property
    def labels(self) -> Labels:
        names = [name.replace(_EXTENDED, "") for name in self.outcome.names]
        extra = self.exposure.names if self.exposure else ["Intercept"] * self.adds_intercept
        columns = [names[k] for k in self.stored] + extra
        levels = {(j, k): name for j, own in self.by.items() for k, name in enumerate(own.names)}
        terms, by = self.formula.latent_names, collections.defaultdict(str, levels)
        return Labels(self.formula.outcome.text, names, terms, columns, by)

    @functools.cached_property
    def parameters(self) -> dict[Slot, Parameters]:
        return self.structure.parameters(self.labels)

    def _extend_splines(self, term: Term) -> Term:
        """True values may lie beyond the readings, where formulaic's B-splines refuse to go."""
        factor = term.factors[0]
        expression = self.formula.factors.get(factor.expr)
        latent = expression and set(expression.columns) & set(self.formula.latent_names)
        if latent and called(expression.tree) == "bs" and "extrapolation" not in factor.expr:  # type: ignore[union-attr]
            return Term([type(factor)(f"{factor.expr[:-1]}{_EXTENDED})", eval_method="python")])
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
            if not self.exposure.names:
                raise InputError("`exposure` has no term. For a constant mean, write '~ 1'.")
            own = range(len(columns))
            return Design(tuple(first + i for i in own), self.exposure.levels(columns, own))
        indices = tuple(coefficients[k].column or 0 for k in plain)
        if levels:
            return Design(indices, tuple(map(plain.index, levels)))
        self.adds_intercept = True
        return Design((first, *indices), (0,))

    def columns(self, frame: pd.DataFrame | NumericTable, binary: float = 0.0) -> np.ndarray:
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
        xp = outcome.__array_namespace__()
        extra = (
            self.exposure(frame)
            if self.exposure
            else xp.ones((int(self.adds_intercept), len(frame)))
        )
        return xp.vstack([outcome[np.array(self.stored, int)], extra])

    def _tabulate(self, frame: pd.DataFrame, best: Mapping[str, np.ndarray]) -> Curves:
        """Each transformation of the true value, over the readings' range and 2 SDs beyond."""
        term = self.formula.measured[0]
        latent = term.part().latent(best[term.name])
        margin = 2 * latent.std() or 1.0
        grid = np.linspace(latent.min() - margin, latent.max() + margin, _CURVE_POINTS)
        values = dict.fromkeys(best, 0.0) | {term.name: term.part().true_value(grid)}
        indices = [
            k for k, each in enumerate(self.structure.coefficients) if each.curve is not None
        ]
        table = self.outcome(frame.iloc[np.zeros(len(grid), int)].assign(**values))[indices]
        for k, curve in zip(indices, table, strict=True):
            name, steps = self.labels.coefficients[k], np.abs(np.diff(curve))
            if not np.isfinite(curve).all() or steps.max() > 0.9 * np.ptp(curve):
                raise InputError(
                    f"{name} must be finite and continuous for every true value that the "
                    f"error allows, {grid[0]:.3g} to {grid[-1]:.3g}. Transform the readings "
                    "instead, as in me(log(w)), or use error='multiplicative'."
                )
        return _as_spline(grid, table) or Curves(
            grid[0],
            grid[1] - grid[0],
            CubicSpline(grid, table.T).c.transpose(0, 2, 1),
            grid[:0],
            table[:, :0],
        )


def _as_spline(grid: np.ndarray, table: np.ndarray) -> Curves | None:
    """The tabulated curves as cubic splines, if they are and have few knots.

    Fourth differences vanish but for a bump at each knot, whose centre of mass is the knot.
    """
    size, span = np.ptp(table, axis=1, keepdims=True), grid[-1] - grid[0]
    bumps, along = np.abs(np.diff(table / size, 4)).sum(axis=0), (grid - grid[0]) / span
    runs, count = ndimage.label(bumps > 1e-12)
    if count > _MOST_KNOTS:
        return None
    knots = (np.ravel(ndimage.center_of_mass(bumps, runs, range(1, count + 1))) + 2) * along[1]
    basis = np.hstack([np.vander(along, 4), np.maximum(along[:, None] - knots, 0) ** 3])
    weights = np.linalg.lstsq(basis, table.T)[0]
    if np.any(1e-7 * size < np.abs(basis @ weights - table.T).T):
        return None
    cubic = weights[:4] / span ** np.arange(3, -1, -1)[:, None]
    return Curves(grid[0], span, cubic[..., None], span * knots, weights[4:].T / span**3)


_EXTENDED = ", extrapolation='extend'"
