"""Step curves with their bands, over a table of the numbers at risk."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mismeasure.errors import InputError
from mismeasure.lifetimes import nonparametric
from mismeasure.lifetimes.reading import Lifetimes
from mismeasure.posterior import plots
from mismeasure.posterior.tables import percent, some_numbers

MOST_MARKS = 150  # of censored rows on one curve; more would only thicken it
MOST_COUNTED = 12  # groups in the table of numbers at risk
_LINE = 0.2  # inches for a row of that table


class Curve(NamedTuple):
    label: str
    group: int
    table: pd.DataFrame


def steps(
    lifetimes: Lifetimes,
    panels: Mapping[str, Sequence[Curve]],
    column: str,
    level: float,
    at_risk: bool,
    times: Sequence[float] | None,
) -> Figure:
    """`column` is "survival", which falls from 1, or "incidence", which rises from 0."""
    ticks, limits = time_ticks(lifetimes, times)
    falls, count = column == "survival", len(lifetimes.labels)
    below = _LINE * (count + 1.5) * (at_risk and count <= MOST_COUNTED)
    width = 6.4 if len(panels) == 1 else 4.8
    figure, axes = plots.panels(len(panels), size=(width, 3.9 + below))
    for (title, curves), axis in zip(panels.items(), axes, strict=True):
        for place, curve in enumerate(curves):
            _draw(axis, lifetimes.of_group(curve.group), curve, column, place)
        axis.set(title=plots.plain(title), xticks=ticks, xlim=limits)
        axis.set_xlabel(plots.plain(lifetimes.time_name))
        if below:
            count_at_risk(axis, lifetimes, ticks)
    top = 1.02 if falls else min(1.02, max(axis.get_ylim()[1] for axis in axes))
    for axis in axes:
        axis.set_ylim(0, top)
    axes[0].set_ylabel(f"{'survival' if falls else 'cumulative incidence'} ({percent(level)} band)")
    if count > 1 or not falls:
        plots.legend(axes[0], plots.plain(lifetimes.group_name) if count > 1 else None)
    return figure


def time_ticks(
    lifetimes: Lifetimes, times: Sequence[float] | None
) -> tuple[np.ndarray, tuple[float, float]]:
    first, last = max(lifetimes.entry.min(), 0), lifetimes.exit.max()
    if times is None:
        ticks = np.asarray(MaxNLocator(7, steps=[1, 2, 5, 10]).tick_values(first, last))
        ticks = ticks[(ticks >= first) & (ticks <= last)]
    else:
        ticks = np.unique(some_numbers("times", times))
        if len(ticks) < 2 or np.isinf(ticks).any():
            raise InputError(f"`times` must be two or more finite numbers, not {times!r}.")
        first, last = ticks[0], ticks[-1]
    margin = 0.04 * (last - first) or 1.0
    return ticks, (first - margin, last + margin)


def _draw(axis: Axes, own: Lifetimes, curve: Curve, column: str, place: int) -> None:
    colour, falls = f"C{place}", column == "survival"
    times = [max(own.entry.min(), 0), *curve.table["time"], own.exit.max()]
    height, lower, upper = (
        np.pad([float(falls), *curve.table[name]], (0, 1), "edge")
        for name in (column, "lower", "upper")
    )
    style = plots.LINES[place % len(plots.LINES)]
    axis.step(times, height, where="post", color=colour, ls=style, label=plots.plain(curve.label))
    axis.fill_between(times, lower, upper, step="post", color=colour, alpha=0.15, linewidth=0)
    if falls and len(lost := np.unique(own.exit[~own.event])) <= MOST_MARKS:
        axis.plot(lost, height[np.searchsorted(times, lost, side="right") - 1], "|", color=colour)


def count_at_risk(axis: Axes, lifetimes: Lifetimes, ticks: np.ndarray) -> None:
    def write(text: str, x: float, row: int, align: str, colour: str, shift: float = 0) -> None:
        """Under the axis, at a time or, if it is not centred, at the axis's left end."""
        axis.annotate(
            text,
            (x, 0),
            (shift, -46 - 72 * _LINE * row),
            xycoords=("data" if align == "center" else "axes fraction", "axes fraction"),
            textcoords="offset points",
            ha=align,
            color=colour,
            fontsize="small",
            annotation_clip=False,
        )

    write("Number at risk", 0, 0, "left", "black")
    several = len(lifetimes.labels) > 1
    for number, label in enumerate(lifetimes.labels):
        own, colour = lifetimes.of_group(number), f"C{number}" if several else "black"
        if several:
            if not any(map(str.isalpha, label)):  # or it would pass for a count
                label = f"{lifetimes.group_name} = {label}"
            write(plots.plain(label), 0, number + 1, "right", colour, shift=-10)
        # At the very start, those who enter then are counted too.
        just_before = np.nextafter(own.entry, -np.inf)
        entry = np.where(own.entry == lifetimes.entry.min(), just_before, own.entry)
        for tick, count in zip(ticks, nonparametric.at_risk(own.exit, entry, ticks), strict=True):
            write(f"{count:,}", tick, number + 1, "center", colour)
