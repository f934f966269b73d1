"""What a fit of times says about a covariate profile: curves, quantiles and means."""

import functools
from typing import TYPE_CHECKING

import jax
import numpy as np
import pandas as pd
from jax import Array

from mismeasure.errors import InputError
from mismeasure.formulas.responses import tie_across_rows
from mismeasure.lifetimes.nonparametric import product_limit
from mismeasure.posterior.priors import Priors
from mismeasure.posterior.tables import percent, some_numbers
from mismeasure.regression.dataset import Rows
from mismeasure.regression.formula.encoded import Encoded
from mismeasure.regression.formula.new_rows import read_new_rows
from mismeasure.regression.formula.padding import at_rows
from mismeasure.regression.likelihood import error_free_predictor
from mismeasure.regression.results.draws import Draws
from mismeasure.regression.structure import Structure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_CURVES = 8
MOST_DRAWS = 8000


class TimeSummaries:
    """Part of a regression's fit.

    `profiles` is a frame or a dict, with a row for each profile and a mismeasured term's true value
    under the term's name. Left out, there is one for each combination of categories in the data,
    with the other covariates at their means.
    """

    _encoded: Encoded
    _draws: Draws
    level: float

    def survival(self, profiles: object = None, times: object = None) -> pd.DataFrame:
        """S(t), with a pointwise band, for each profile and time."""
        return self._tabulate("survival", profiles, "time", self._times(times))

    def hazard(self, profiles: object = None, times: object = None) -> pd.DataFrame:
        """f(t) / S(t), with a pointwise band."""
        return self._tabulate("hazard", profiles, "time", self._times(times))

    def quantile(self, profiles: object = None, probabilities: object = 0.5) -> pd.DataFrame:
        """The times by which these shares have had the event: by default, the median."""
        shares = some_numbers("probabilities", probabilities)
        if not np.all((shares > 0) & (shares < 1)):
            raise InputError(f"`probabilities` must lie between 0 and 1, not {probabilities!r}.")
        return self._tabulate("quantile", profiles, "probability", shares)

    def mean(self, profiles: object = None, horizon: object = np.inf) -> pd.DataFrame:
        """The mean time, or with a `horizon` the restricted mean, E min(T, horizon)."""
        return self._tabulate("mean", profiles, "horizon", self._times(horizon))

    @property
    def _is_positive(self) -> bool:
        return self._encoded.structure.outcome.is_positive

    def _observed(self) -> list[np.ndarray]:
        """Lower, upper and entry for the rows used, in the response's own units."""
        rows = self._encoded.whole.rows
        lower, upper, entry = rows.response.lower, rows.response.upper, rows.response.entry
        parts = (
            lower,
            lower if upper is None else upper,
            np.full_like(lower, -np.inf) if entry is None else entry,
        )
        return [(np.exp(part) if self._is_positive else part)[rows.used] for part in parts]

    def _times(self, times: object) -> np.ndarray:
        if times is None:
            seen = np.concatenate(self._observed()[:2])
            seen = seen[np.isfinite(seen)]
            return np.linspace(min(seen.min(), 0), seen.max(), 101)[1:]
        times = some_numbers("times", times)
        if self._is_positive and (times < 0).any():
            raise InputError("Times cannot be negative.")
        return times

    def _usual_profiles(self) -> tuple[pd.DataFrame, np.ndarray]:
        """The profiles, and the number of the one that each row used belongs to."""
        encoded = self._encoded
        frame = encoded.covariates.assign(**encoded.layout.best)
        discrete = [
            name
            for name, column in frame.items()
            if name in encoded.layout.categorical or column.nunique() == 2
        ]
        member = (
            frame.groupby(discrete, observed=True).ngroup()
            if discrete
            else np.zeros(len(frame), int)
        )
        _, first = np.unique(member, return_index=True)
        means = {str(name): frame[name].mean() for name in frame if name not in discrete}
        for offset in encoded.layout.formula.offsets:
            means |= {
                name: np.nanmean(encoded.table.numbers(name))
                for name in offset.columns
                if name not in frame
            }
        return frame.iloc[first].assign(**means).reset_index(drop=True), np.asarray(member)

    def _tabulate(
        self, quantity: str, profiles: object, name: str, points: np.ndarray
    ) -> pd.DataFrame:
        self._encoded.structure.outcome.times()
        if profiles is None:
            profiles = self._usual_profiles()[0]
        new = read_new_rows(self._encoded, profiles, "truth")
        draws, tables = self._draws.thinned(MOST_DRAWS), []
        for row in range(len(new.rows.used)):
            one = at_rows(new.rows, np.array([row]))
            with jax.enable_x64(True):
                found = _evaluate(quantity, new.structure, draws.flat(), draws.priors, one, points)
            tables.append(draws.summarise(np.asarray(found)))
        labels = new.labels[new.complete].drop(columns=[name, *tables[0].columns], errors="ignore")
        labels = labels.iloc[np.repeat(np.arange(len(tables)), len(points))].reset_index(drop=True)
        labels[name] = np.tile(points, len(tables))
        return pd.concat([labels, pd.concat(tables, ignore_index=True)], axis=1)

    def _plot_survival(self) -> "Figure":
        """Fitted curves, over Kaplan–Meier's where no row is left- or interval-censored."""
        from mismeasure.posterior import plots

        (profiles, member), (lower, upper, entry) = self._usual_profiles(), self._observed()
        figure, axis = plots.single()
        commonest = np.sort(np.argsort(-np.bincount(member), kind="stable")[:MOST_CURVES])
        varying = [name for name in profiles if profiles[name].nunique() > 1]
        for place, number in enumerate(commonest):
            curve, own = self.survival(profiles.iloc[[number]]), member == number
            label = ", ".join(
                f"{name} = {profiles[name].iloc[number]}".removesuffix(".0") for name in varying
            )
            plots.band(axis, curve["time"], curve, label or "fitted", f"C{place}")
            if np.all((lower == upper) | (upper == np.inf)):
                exit_, start = tie_across_rows(lower[own], entry[own])
                steps = product_limit(exit_, (lower == upper)[own], start)
                times = [min(0, lower.min()), *steps["time"], lower[own].max()]
                levels = np.pad([1, *steps["survival"]], (0, 1), "edge")
                axis.step(times, levels, where="post", color=f"C{place}", linestyle=":")
        axis.set(
            xlabel="time",
            ylabel="survival",
            ylim=(0, 1.02),
            title=f"Fitted curves with {percent(self.level)} bands, and Kaplan–Meier dotted",
        )
        axis.legend(frameon=False, fontsize="small")
        return figure


@functools.partial(jax.jit, static_argnums=(0, 1))
def _evaluate(
    quantity: str, structure: Structure, vectors: Array, priors: Priors, rows: Rows, points: Array
) -> Array:
    def one(vector: Array) -> Array:
        values = priors.unpack(structure.slots, vector)
        eta = error_free_predictor(structure, values, rows)
        return getattr(structure.outcome.times(), quantity)(values, eta, points)

    return jax.vmap(one)(vectors)
