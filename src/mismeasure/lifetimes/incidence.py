"""Competing risks: the chance of having had each kind of event by each time."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from mismeasure.errors import InputError
from mismeasure.lifetimes import nonparametric
from mismeasure.lifetimes.reading import Lifetimes, read_lifetimes
from mismeasure.posterior.settings import checked_level
from mismeasure.posterior.tables import some_numbers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FIGURES = ["incidence", "sd", "lower", "upper"]


@dataclasses.dataclass(frozen=True, repr=False)
class CumulativeIncidence:
    """`table` has a row for each group, cause, and time at which the group has any event."""

    table: pd.DataFrame
    level: float
    _times: Lifetimes

    def _curve(self, group: str, cause: Hashable) -> pd.DataFrame:
        return self.table[(self.table["group"] == group) & (self.table["cause"] == cause)]

    def summary(self, times: float | Sequence[float] | None = None) -> pd.DataFrame:
        """The incidence by these times, or by the end of each group's follow-up, and events so far.

        After that end it is unknown, and so NaN, unless no one is left to have an event.
        """
        pieces = []
        for number, group in enumerate(self._times.labels):
            own = self._times.of_group(number)
            at = own.exit.max(keepdims=True) if times is None else some_numbers("times", times)
            is_known = (at <= own.exit.max()) | own.event[own.exit == own.exit.max()].all()
            at_risk = nonparametric.at_risk(own.exit, own.entry, at)
            for cause in own.causes:
                curve = self._curve(group, cause)
                passed = np.searchsorted(curve["time"], at, side="right")
                piece = {"group": group, "cause": cause, "time": at, "at_risk": at_risk}
                piece["events"] = np.append(0, curve["events"]).cumsum()[passed]
                for name in _FIGURES:
                    piece[name] = np.where(is_known, np.append(0, curve[name])[passed], np.nan)
                pieces.append(pd.DataFrame(piece))
        return pd.concat(pieces).set_index(["group", "cause", "time"])

    def __repr__(self) -> str:
        return self.summary().to_string()

    def plot(
        self,
        cause: Hashable | None = None,
        *,
        at_risk: bool = True,
        times: Sequence[float] | None = None,
    ) -> "Figure":
        """A panel for each cause, or for the one named. One group's causes share a panel.

        The numbers `at_risk` stand under the ticks, which are at `times`.
        """
        from mismeasure.lifetimes import plots

        causes, groups = self._times.causes, self._times.labels
        if cause is not None and cause not in causes:
            raise InputError(f"There is no cause {cause!r}. The causes are {causes}.")
        shown = causes if cause is None else [cause]
        names = {each: each if isinstance(each, str) else f"cause {each}" for each in shown}
        panels = {
            names[each]: [plots.Curve(g, k, self._curve(g, each)) for k, g in enumerate(groups)]
            for each in shown
        }
        if len(groups) == 1:
            panels = {"": [own._replace(label=name) for name, [own] in panels.items()]}
        return plots.steps(self._times, panels, "incidence", self.level, at_risk, times)


def cumulative_incidence(
    formula: str, data: object, *, censored: object = None, level: float = 0.95
) -> CumulativeIncidence:
    """Aalen–Johansen curves for `"Surv(time, cause) ~ group"`, or `~ 1`. Surv takes `entry=`.

    Args:
        formula: Its `cause` holds numbers or text.
        data: A pandas or Polars frame, a dict of arrays, or a file's path.
        censored: The value of `cause`, or a list of them, that means no event. By default it is 0
            or the word "censored". "" stands for an empty cell, which is otherwise missing.
        level: Of the pointwise intervals.
    """
    level = checked_level(level)
    times = read_lifetimes(formula, data, competing=True, censored=censored)
    curves: dict[tuple[str, Hashable], pd.DataFrame] = {}
    for number, group in enumerate(times.labels):
        own = times.of_group(number)
        found = nonparametric.aalen_johansen(own.exit, own.cause, own.entry, len(own.causes), level)
        curves |= {(group, cause): curve for cause, curve in zip(own.causes, found, strict=True)}
    table = pd.concat(curves, names=["group", "cause"]).reset_index(["group", "cause"])
    return CumulativeIncidence(table.reset_index(drop=True), level, times)
