"""Turn a formula's terms into columns, and remember how, so that new rows get the same ones."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic.formula import SimpleFormula
from scipy.interpolate import CubicSpline

from mismeasure.errors import InputError
from mismeasure.formulas.encoding import Encoder, declared_categorical
from mismeasure.formulas.expressions import called
from mismeasure.regression.formula.parser import Formula
from mismeasure.regression.outcomes.families import Family
from mismeasure.regression.structure import Coefficient, Curves, Design, Structure, Term

_CURVE_POINTS = 513


class Layout:
    """Which error-free column each coefficient multiplies, in the outcome and exposure models."""

    def __init__(
        self, formula: Formula, family: Family, frame: pd.DataFrame, best: Mapping[str, np.ndarray]
    ) -> None:
        """`best` holds each row's best guess at each true value, from which splines get knots."""
        self.formula, self.best = formula, best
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
