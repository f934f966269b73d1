"""What a fit of times says about a covariate profile: curves, quantiles and means."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax
import numpy as np
import pandas as pd
from jax import Array

from mismeasure.errors import InputError
from mismeasure.formulas.categories import label_of
from mismeasure.formulas.responses import tie_across_rows
from mismeasure.formulas.terms import columns_of
from mismeasure.lifetimes.reading import Lifetimes
from mismeasure.posterior.priors import Priors
from mismeasure.posterior.tables import percent, some_numbers
from mismeasure.regression import predictive
from mismeasure.regression.dataset import Rows
from mismeasure.regression.formula.encoded import Encoded
from mismeasure.regression.formula.new_rows import read_new_rows
from mismeasure.regression.formula.padding import at_rows
from mismeasure.regression.likelihood import error_free_predictor
from mismeasure.regression.population import times_of
from mismeasure.regression.results.draws import Draws
from mismeasure.regression.results.groups import spells_of
from mismeasure.regression.results.steps import StepBaseline
from mismeasure.regression.structure import Structure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_CURVES = 8
MOST_DRAWS = 8000
MOST_COUNTED = 5_000_000  # rows that counts= stands for, in the numbers at risk


class TimeSummaries:
    """Part of a regression's fit.

    `profiles` is a frame or a dict, with a row for each profile and a mismeasured term's true value
    under the term's name. Left out, there is one for each combination of categories and strata,
    with the other covariates at their means. Random effects are averaged over. From a partial
    likelihood, a time that follow-up does not reach is NaN.
    """

    _encoded: Encoded
    _draws: Draws
    _baseline: StepBaseline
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
        layout = encoded.layout
        frame, weights = encoded.covariates.assign(**layout.best), self._weights_at_start()
        named = layout.categorical.union(term.name for term in layout.formula.discrete)
        discrete = [n for n, column in frame.items() if n in named or column.nunique() == 2]
        stratum = layout.strata.of(frame) if layout.strata else np.zeros(len(frame), int)
        groups = frame.groupby([*(frame[name] for name in discrete), stratum], observed=True)
        member, own = groups.ngroup().to_numpy(), columns_of(layout.formula.strata)
        # What decides the stratum is taken from one of its rows, since a mean may lie in another.
        order = frame.sort_values(own, kind="stable").index.to_numpy()
        order = order[np.argsort(member[order], kind="stable")]
        sizes = np.bincount(member)
        first = order[np.cumsum(sizes) - 1 - sizes // 2]
        means = {
            str(name): np.average(frame[name], weights=weights)
            for name in frame
            if name not in (*discrete, *own)
        }
        for offset in encoded.layout.formula.offsets:
            means |= {
                name: np.nanmean(encoded.table.numbers(name))
                for name in offset.columns
                if name not in frame
            }
        return frame.iloc[first].assign(**means).reset_index(drop=True), member

    def _weights_at_start(self) -> np.ndarray:
        rows = self._encoded.whole.rows
        return 1.0 * rows.mass[rows.used] * spells_of(self._encoded)[0]

    def _usual_profile(self, copies: int) -> pd.DataFrame:
        """The commonest."""
        profiles, member = self._usual_profiles()
        commonest = np.bincount(member, self._weights_at_start()).argmax()
        return profiles.iloc[np.full(copies, commonest)]

    def _tabulate(
        self, quantity: str, profiles: object, name: str, points: np.ndarray
    ) -> pd.DataFrame:
        self._encoded.structure.outcome.times()
        if profiles is None:
            profiles = self._usual_profiles()[0]
        new = read_new_rows(self._encoded, profiles, "truth")
        tables = list(self._by_profile(quantity, new.structure, new.rows, points))
        labels = new.labels[new.complete].drop(columns=[name, *tables[0].columns], errors="ignore")
        labels = labels.iloc[np.repeat(np.arange(len(tables)), len(points))].reset_index(drop=True)
        labels[name] = np.tile(points, len(tables))
        return pd.concat([labels, pd.concat(tables, ignore_index=True)], axis=1)

    def _by_profile(
        self, quantity: str, structure: Structure, rows: Rows, points: np.ndarray
    ) -> Iterator[pd.DataFrame]:
        if structure.outcome.is_partial:
            baseline, strata = self._baseline, rows.response.stratum
            stretches = baseline.draws.by_rows((predictive.mean_predictor,), structure, rows)
            for row, eta in enumerate(each for own in stretches for each in own.T):
                stratum = 0 if strata is None else strata[row]
                yield baseline.summarise(getattr(baseline, quantity)(stratum, eta[:, None], points))
            return
        draws = self._draws.thinned(MOST_DRAWS // (4 if structure.effects else 1))
        for row in range(len(rows.used)):
            one = at_rows(rows, np.array([row]))
            with jax.enable_x64(True):
                found = _evaluate(quantity, structure, draws.flat(), draws.priors, one, points)
            yield draws.summarise(np.asarray(found))

    def _plot_survival(self) -> "Figure":
        """Fitted curves, over Kaplan–Meier's where no row is left- or interval-censored."""
        from mismeasure.lifetimes import plots as lifetime_plots
        from mismeasure.posterior import plots

        (profiles, member), (lower, upper, entry) = self._usual_profiles(), self._observed()
        rows, group = self._encoded.whole.rows, np.full(len(member), -1)
        weights, labels = 1.0 * rows.mass[rows.used], []
        commonest = np.sort(np.argsort(-np.bincount(member, weights), kind="stable")[:MOST_CURVES])
        varying = [name for name in profiles if profiles[name].nunique() > 1]
        is_plain, event = np.all((lower == upper) | (upper == np.inf)), lower == upper
        is_counted = is_plain and rows.total <= MOST_COUNTED
        below = 0.2 * (len(commonest) + 1.5) * is_counted
        figure, (axis,) = plots.panels(1, size=(6.8, 4.4 + below))
        exit_, entry = tie_across_rows(lower, entry)
        for place, number in enumerate(commonest):
            curve, own = self.survival(profiles.iloc[[number]]), member == number
            labels.append(
                ", ".join(f"{name} = {label_of(profiles[name].iloc[number])}" for name in varying)
            )
            plots.band(axis, curve["time"], curve, labels[-1] or "fitted", f"C{place}")
            group[own] = place
            if is_plain:
                steps = _kaplan_meier(exit_[own], event[own], entry[own], weights[own])
                axis.step(*steps, where="post", color=f"C{place}", linestyle=":")
        if is_counted:
            counts = 1 if rows.counts is None else rows.counts[rows.used].astype(int)
            columns = (np.repeat(x, counts) for x in (exit_, entry, event, group, 0 * group))
            lifetimes = Lifetimes(*columns, labels, [], "time", "")  # type: ignore[call-arg, arg-type]
            ticks = lifetime_plots.time_ticks(lifetimes, None)[0]
            axis.set_xticks(ticks)
            lifetime_plots.count_at_risk(axis, lifetimes, ticks)
        title = f"Fitted curves with {percent(self.level)} bands"
        title += ", and Kaplan–Meier dotted" if is_plain else ""
        axis.set(xlabel="time", ylabel="survival", ylim=(0, 1.02), title=title)
        axis.legend(frameon=False, fontsize="small")
        return figure


def _kaplan_meier(
    exit_: np.ndarray, event: np.ndarray, entry: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The times and levels of its steps, with weights."""
    times = np.unique(exit_)

    def before(ends: np.ndarray) -> np.ndarray:
        return np.cumsum(
            np.bincount(np.searchsorted(times, ends, "right"), weights, len(times) + 1)
        )

    events = np.bincount(np.searchsorted(times, exit_), weights * event)
    hazards = np.divide(
        events, (before(entry) - before(exit_))[:-1], where=events > 0, out=0 * events
    )
    return np.append(min(0, times[0]), times), np.append(1, np.cumprod(1 - hazards))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _evaluate(
    quantity: str, structure: Structure, vectors: Array, priors: Priors, rows: Rows, points: Array
) -> Array:
    def one(vector: Array) -> Array:
        values = priors.unpack(structure.slots, vector)
        eta = error_free_predictor(structure, values, rows)
        return getattr(times_of(structure, values, rows), quantity)(values, eta, points)

    return jax.vmap(one)(vectors)
