"""Odds, rate, time and hazard ratios, with the naive ones beside the corrected."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from mismeasure.errors import InputError
from mismeasure.formulas.terms import columns_of
from mismeasure.posterior.parameters import Values
from mismeasure.posterior.tables import percent, some_numbers
from mismeasure.regression.dataset import Rows
from mismeasure.regression.estimators.base import Estimator
from mismeasure.regression.formula.encoded import Encoded
from mismeasure.regression.formula.padding import at_rows
from mismeasure.regression.likelihood import error_free_predictor
from mismeasure.regression.results import effects
from mismeasure.regression.results.contrasts import Setting, checked_setting, exact_rows
from mismeasure.regression.results.draws import NORMAL_DRAWS, Draws
from mismeasure.regression.results.effects import Changes, Effects
from mismeasure.regression.structure import Structure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NAIVE = {"estimate": "naive", "lower": "naive_lower", "upper": "naive_upper"}


class Ratios:
    """Part of a regression's fit."""

    level: float
    _encoded: Encoded
    _draws: Draws
    _estimator: Estimator
    _effects: Effects
    _other: Callable[[str], Self | None]
    _usual_profile: Callable[[int], pd.DataFrame]

    def ratios(self, per: Changes = None) -> pd.DataFrame:
        """exp(coefficient) with its interval: odds, rate, time or hazard ratios.

        `per={"sbp": 10}` gives sbp's for a change of 10. Where error is corrected, `naive`,
        `naive_lower` and `naive_upper` ignore it. For Bayes the estimate is the posterior median.
        """
        return self._beside_naive(lambda fit: fit._effects.ratios(per))

    def ratio_curve(
        self,
        term: str | None = None,
        values: object = None,
        *,
        reference: float | None = None,
        at: Setting | None = None,
    ) -> pd.DataFrame:
        """The ratio exp(η(value) − η(reference)) along one variable, in the columns of `ratios`.

        Args:
            term: An `me` term, for its true value, or a covariate. By default the first.
            values: By default they span the middle 95% of the data.
            reference: By default the data's median.
            at: Variables that it interacts with. By default they have usual values.
        """
        self._effects.ratios(None)
        term, seen, reference = self._along(term, reference)
        low, high = np.quantile(seen, [0.025, 0.975])
        grid = np.union1d(np.linspace(low, high, 100), reference)
        grid = grid if values is None else some_numbers("values", values)
        frame = self._usual_profile(len(grid) + 1)
        setting = checked_setting(self._encoded, at or {}) | {term: np.append(grid, reference)}
        table = self._beside_naive(lambda fit: fit._against_last(frame, setting))
        return table.set_axis(pd.Index(grid, name=term))

    def _beside_naive(self, tabulate: Callable[[Self], pd.DataFrame]) -> pd.DataFrame:
        table, naive = tabulate(self), self._other("naive")
        return table.join(tabulate(naive).rename(columns=_NAIVE)) if naive else table

    def _continuous(self) -> dict[str, np.ndarray]:
        layout = self._encoded.layout
        names = [term.name for term in layout.formula.measured if term.is_covariate]
        columns, groups = {name: layout.best[name] for name in names}, layout.categorical
        groups = groups.union(columns_of(layout.formula.strata))
        return columns | {
            str(name): column.to_numpy()
            for name, column in self._encoded.covariates.items()
            if name not in groups and column.nunique() > 2
        }

    def _along(self, term: str | None, reference: object) -> tuple[str, np.ndarray, float]:
        columns = self._continuous()
        if (term := term or next(iter(columns), "")) not in columns:
            raise InputError(
                f"Name a continuous variable: {', '.join(columns) or 'there is none'}."
            )
        if reference is None:
            reference = _rounded_median(columns[term])
        if len(references := some_numbers("reference", reference)) > 1:
            raise InputError(f"`reference` must be one number, not {reference!r}.")
        return term, columns[term], float(references[0])

    def _against_last(self, frame: pd.DataFrame, setting: Setting) -> pd.DataFrame:
        rows, draws = exact_rows(self._encoded, frame, setting), self._draws.thinned(NORMAL_DRAWS)
        rows = rows._replace(columns=rows.columns - rows.columns[:, -1:], offset=None)
        rows, structure = at_rows(rows, np.arange(len(frame) - 1)), self._encoded.structure.exact()
        ratios = np.hstack(list(draws.by_rows((_ratio,), structure, rows)))
        table = draws.summarise(ratios)[list(_NAIVE)]
        return table.assign(estimate=np.median(ratios, axis=0)) if draws.estimate is None else table

    def _plot_ratio(
        self,
        term: str | None = None,
        values: object = None,
        *,
        reference: float | None = None,
        at: Setting | None = None,
    ) -> "Figure":
        from mismeasure.posterior import plots

        term, seen, reference = self._along(term, reference)
        curve = self.ratio_curve(term, values, reference=reference, at=at).sort_index()
        figure, axis = plots.single()
        plots.band(axis, curve.index, curve, self._estimator.title, "C0")
        if naive := self._other("naive"):
            table = curve[list(_NAIVE.values())].set_axis(list(_NAIVE), axis=1)
            plots.band(axis, curve.index, table, naive._estimator.title, "C1", "--")
            axis.legend(frameon=False)
        axis.axhline(1, color="0.6", linewidth=1, zorder=0)
        plots.ratio_scale(axis, "y")
        plots.rug(axis, seen)
        is_true = self._estimator.models_error and term in self._encoded.layout.best
        axis.set(
            xlabel=plots.plain(f"true {term}" if is_true else term),
            ylabel=f"{self._effects.ratio} against {reference:g} ({percent(self.level)} band)",
            xlim=curve.index[[0, -1]],
        )
        return figure

    def _plot_forest(self, per: Changes = None) -> "Figure":
        fits = filter(None, [self._other("naive"), self])
        return effects.forest({each._estimator.title: each._effects for each in fits}, per)


def _rounded_median(values: np.ndarray) -> float:
    """For a label, so to a tenth of its distance from the nearer end of the data, or finer."""
    low, median, high = np.quantile(values, [0.025, 0.5, 0.975])
    room = min(median - low, high - median)
    return round(median, 1 - int(np.floor(np.log10(room)))) + 0.0 if room else median


def _ratio(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    return jnp.exp(error_free_predictor(structure, values, rows))
