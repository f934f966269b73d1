"""Describe censored times without a model."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from mismeasure.errors import InputError, warn_of
from mismeasure.formulas.encoding import read_covariates
from mismeasure.formulas.responses import (
    describe_dropped,
    read_bounds,
    says_nothing,
    tie_across_rows,
)
from mismeasure.formulas.terms import columns_of, rewrite, split_formula
from mismeasure.lifetimes import nonparametric
from mismeasure.tables.table import MOST_LEVELS, Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _Times(NamedTuple):
    exit: np.ndarray
    event: np.ndarray
    entry: np.ndarray
    group: np.ndarray
    labels: list[str]


def _read_times(text: str, data: Any) -> _Times:
    left, right = split_formula(text)
    factors = rewrite(right)[1].values()
    plain = all(each.column or each.source in map("C({})".format, each.columns) for each in factors)
    if left.kind != "Surv" or not plain:
        raise InputError(
            f"{text!r} must be 'Surv(time, event) ~ 1', or have columns of groups for the 1."
        )
    covariates = columns_of(factors)
    table = Table(data, [*left.columns, *covariates])
    response = read_bounds(left, table)
    table.reject(
        response.lower < 0,
        lambda row: f"the time is {response.lower[row]:g}. It cannot be negative.",
    )
    groups = read_covariates(table, covariates, factors, as_groups=True)
    missing = np.isnan(response.lower) | groups.isna().any(axis=1).to_numpy(bool)
    empty = says_nothing(response)
    warn_of(describe_dropped(missing, " or ".join(table.columns), empty), depth=4)
    used = ~missing & ~empty
    if not used.any():
        raise InputError("No row is complete.")
    group, labels = np.zeros(used.sum(), int), ["all"]
    if covariates:
        group, levels = pd.MultiIndex.from_frame(groups[used]).factorize(sort=True)
        labels = [
            ", ".join(f"{v:g}" if isinstance(v, float) else str(v) for v in level)
            for level in levels
        ]
    if len(labels) > MOST_LEVELS:
        raise InputError(f"The formula makes {len(labels)} groups, and the limit is {MOST_LEVELS}.")
    entry = np.full(len(table), -np.inf) if response.entry is None else response.entry
    exit_, entry = tie_across_rows(response.lower[used], entry[used])
    return _Times(exit_, (response.lower == response.upper)[used], entry, group, labels)


@dataclasses.dataclass(frozen=True, repr=False)
class KaplanMeier:
    """`table` has a row for each group and event time, with Greenwood's SD and a 95% interval."""

    table: pd.DataFrame
    _times: _Times

    def summary(self) -> pd.DataFrame:
        """Each group's rows, events and median time, with the median's 95% interval."""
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

    def plot(self) -> "Figure":
        from mismeasure.posterior import plots

        figure, axis = plots.single()
        for number, label in enumerate(self._times.labels):
            curve = self.table[self.table["group"] == label]
            times = [0, *curve["time"], self._times.exit[self._times.group == number].max()]
            survival, lower, upper = (
                np.pad([1, *curve[name]], (0, 1), "edge") for name in ("survival", "lower", "upper")
            )
            axis.step(times, survival, where="post", color=f"C{number}", label=plots.plain(label))
            lost = self._times.exit[(self._times.group == number) & ~self._times.event]
            level = survival[np.searchsorted(times, lost, side="right") - 1]
            axis.plot(lost, level, "|", color=f"C{number}")
            axis.fill_between(
                times, lower, upper, step="post", color=f"C{number}", alpha=0.15, linewidth=0
            )
        axis.set(xlabel="time", ylabel="survival", ylim=(0, 1.02))
        axis.legend(frameon=False)
        return figure


def _median(times: pd.Series, survival: pd.Series) -> float:
    """Where the curve reaches one half; if it stays exactly there, the middle of that stretch."""
    return pd.Series([times[survival <= 0.5 + slack].min() for slack in (1e-9, -1e-9)]).mean()


def kaplan_meier(formula: str, data: Any) -> KaplanMeier:
    """Survival curves for `"Surv(time, event) ~ group"`, or `~ 1` for a single one."""
    times = _read_times(formula, data)
    curves = {
        label: nonparametric.product_limit(*(part[times.group == number] for part in times[:3]))
        for number, label in enumerate(times.labels)
    }
    return KaplanMeier(
        pd.concat(curves, names=["group"]).reset_index("group").reset_index(drop=True), times
    )


class LogRank(NamedTuple):
    statistic: float  # χ²
    df: int
    p_value: float


def log_rank(formula: str, data: Any) -> LogRank:
    """Test whether the groups of `"Surv(time, event) ~ group"` share one survival curve."""
    times = _read_times(formula, data)
    if len(times.labels) < 2 or not times.event.any():
        raise InputError("The log-rank test needs two or more groups, and at least one event.")
    try:
        statistic, p_value = nonparametric.log_rank(*times[:4])
    except np.linalg.LinAlgError as error:
        raise InputError("A group is never at risk at another's events. Leave it out.") from error
    return LogRank(float(statistic), len(times.labels) - 1, float(p_value))


def life_table(
    deaths: Any, *, entering: float | None = None, withdrawn: Any = 0, edges: Any = None
) -> pd.DataFrame:
    """An actuarial life table from counts by interval.

    Args:
        deaths: In each interval.
        entering: How many were alive at the start. By default, all who died or withdrew.
        withdrawn: Lost to follow-up in each interval.
        edges: The intervals' ends; by default 0, 1, 2, ...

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
    return nonparametric.actuarial(edges, entering, deaths, withdrawn)
