"""Describe censored times without a model."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from mismeasure.errors import InputError
from mismeasure.lifetimes import nonparametric
from mismeasure.lifetimes.reading import Lifetimes, read_lifetimes
from mismeasure.posterior.settings import checked_level

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, repr=False)
class KaplanMeier:
    """`table` has a row for each group and event time, with Greenwood's SD and an interval."""

    table: pd.DataFrame
    level: float
    _times: Lifetimes

    def summary(self) -> pd.DataFrame:
        """Each group's rows, events and median time, with the median's interval."""
        rows = {}
        for number, label in enumerate(self._times.labels):
            own, curve = self._times.group == number, self.table[self.table["group"] == label]
            counts = {"rows": own.sum(), "events": self._times.event[own].sum()}
            ends = {"median": "survival", "lower": "lower", "upper": "upper"}
            rows[label] = counts | {
                name: _median(curve["time"], curve[column]) for name, column in ends.items()
            }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("group")

    def __repr__(self) -> str:
        return self.summary().to_string()

    def plot(self, *, at_risk: bool = True, times: Sequence[float] | None = None) -> "Figure":
        """The curves and their bands, over the numbers `at_risk` at the ticks, or at `times`."""
        from mismeasure.lifetimes import plots

        curves = [
            plots.Curve(label, number, self.table[self.table["group"] == label])
            for number, label in enumerate(self._times.labels)
        ]
        return plots.steps(self._times, {"": curves}, "survival", self.level, at_risk, times)


def _median(times: pd.Series, survival: pd.Series) -> float:
    """Where the curve reaches one half; if it stays exactly there, the middle of that stretch."""
    return pd.Series([times[survival <= 0.5 + slack].min() for slack in (1e-9, -1e-9)]).mean()


def kaplan_meier(formula: str, data: object, *, level: float = 0.95) -> KaplanMeier:
    """Survival curves for `"Surv(time, event) ~ group"`, or `~ 1` for a single one."""
    level, times, curves = checked_level(level), read_lifetimes(formula, data), {}
    for number, label in enumerate(times.labels):
        own = times.of_group(number)
        curves[label] = nonparametric.product_limit(own.exit, own.event, own.entry, level)
    table = pd.concat(curves, names=["group"]).reset_index("group").reset_index(drop=True)
    return KaplanMeier(table, level, times)


class LogRank(NamedTuple):
    statistic: float  # χ²
    df: int
    p_value: float


def log_rank(formula: str, data: object) -> LogRank:
    """Test whether the groups of `"Surv(time, event) ~ group"` share one survival curve.

    With `+ strata(site)`, groups are compared only within each site.
    """
    times = read_lifetimes(formula, data, stratified=True)
    if len(times.labels) < 2 or not times.event.any():
        raise InputError("The log-rank test needs two or more groups, and at least one event.")
    excess, covariance = nonparametric.log_rank(
        times.exit, times.event, times.entry, times.group, times.stratum
    )
    df = len(times.labels) - 1
    if np.linalg.matrix_rank(covariance[1:, 1:], 1e-10 * covariance.max(), hermitian=True) < df:
        within = " in the same stratum" if times.stratum.any() else ""
        raise InputError(f"A group is never at risk at another's events{within}. Leave it out.")
    statistic = excess[1:] @ np.linalg.solve(covariance[1:, 1:], excess[1:])
    return LogRank(float(statistic), df, float(chdtrc(df, statistic)))


def life_table(
    deaths: Any,
    *,
    entering: float | None = None,
    withdrawn: Any = 0,
    edges: Any = None,
    level: float = 0.95,
) -> pd.DataFrame:
    """An actuarial life table from counts by interval.

    Args:
        deaths: In each interval.
        entering: How many were alive at the start. By default, all who died or withdrew.
        withdrawn: Lost to follow-up in each interval.
        edges: The intervals' ends; by default 0, 1, 2, ...
        level: Of the interval for survival.

    Returns:
        A row for each interval, with survival at its end. `mean` is the area under the survival
        curve so far, which is the mean survival time once no one is left.
    """
    try:
        deaths, withdrawn = np.broadcast_arrays(
            np.ravel(deaths).astype(float), np.asarray(withdrawn, float)
        )
        edges = np.arange(len(deaths) + 1.0) if edges is None else np.asarray(edges, float)
    except ValueError as error:
        raise InputError(
            "`deaths` and `withdrawn` must be counts, one for each interval."
        ) from error
    total = deaths.sum() + withdrawn.sum()
    entering = total if entering is None else entering
    if not (np.all(deaths >= 0) and np.all(withdrawn >= 0) and total <= entering):
        raise InputError(
            "`deaths` and `withdrawn` must be 0 or more, and sum to `entering` at most."
        )
    if edges.shape != (len(deaths) + 1,) or not np.all(np.diff(edges) > 0):
        raise InputError(f"`edges` must be {len(deaths) + 1} increasing numbers.")
    return nonparametric.actuarial(edges, entering, deaths, withdrawn, checked_level(level))
