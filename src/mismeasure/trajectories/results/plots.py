"""Figures of trajectories, in the units of the data."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mismeasure.laws import Numbers
from mismeasure.posterior.plots import band, panels, plain, single
from mismeasure.posterior.tables import percent
from mismeasure.trajectories.inputs.encoded import Encoded
from mismeasure.trajectories.model.density import triangle
from mismeasure.trajectories.results.draws import JointDraws, interval

SUSPECT = 0.5  # the chance of being false above which a result is marked


def _values(encoded: Encoded, heights: Numbers) -> Numbers:
    return encoded.options.scale.value(encoded.series[0].baseline + heights)


def _value_axis(axis: Axes, encoded: Encoded, limit: float, top: float) -> None:
    """Scale the vertical axis so that up means more, and mark the limit."""
    floor = min(limit, 0)
    axis.axhline(_values(encoded, limit), color="0.6", linewidth=0.8, linestyle=":", zorder=0)
    axis.set_yscale("log" if encoded.options.scale.name == "raw" else "linear")
    axis.set_ylim(_values(encoded, floor + np.array([-0.07, 1.06]) * (top - floor)))


def subjects(
    encoded: Encoded, draws: JointDraws, chances: np.ndarray, chosen: np.ndarray, level: float
) -> Figure:
    options, series = encoded.options, encoded.series[0]
    figure, axes = panels(len(chosen)) if len(chosen) > 1 else panels(1, size=(6.8, 4.4))
    top, marks = series.height[np.isin(series.subject, chosen)].max(), {}
    for subject, axis in zip(chosen, axes, strict=True):
        own = {name: each[subject] for name, each in draws.subjects.items()}
        mine = series.subject == subject
        ends = np.array(
            [
                np.quantile(own["peak_time"] - own["rise"], 0.05),
                np.quantile(own["peak_time"] + own["fall"], 0.95),
                *series.time[mine & series.detected],
            ]
        )
        grid = ends.min() + np.linspace(-0.15, 1.15, 200) * np.ptp(ends)
        curve = interval(draws.curves([subject], grid), level)
        band(axis, grid, _values(encoded, curve), f"curve, with {percent(level)} band", "C0")
        top, suspect = max(top, 1.25 * curve["estimate"].max()), chances > SUSPECT
        for label, rows, style in (
            ("positive", series.detected, {"marker": "o", "color": "0.15"}),
            ("non-detect", ~series.detected, {"marker": "v", "color": "0.45", "mfc": "white"}),
            ("probably false", suspect, {"marker": "o", "color": "C3", "mfc": "none", "ms": 10}),
        ):
            points = series.time[mine & rows], _values(encoded, series.height[mine & rows])
            axis.plot(*points, **{"linestyle": "", "ms": 4, "label": label, **style})
        marks = dict(zip(*axis.get_legend_handles_labels(), strict=True))
        axis.set_xlim(grid[[0, -1]])
        if options.subject:
            title = f"{options.subject} {encoded.labels[series.codes[subject]]}"
            axis.set_title(plain(title), fontsize="medium")
    for subject, axis in zip(chosen, axes, strict=True):
        _value_axis(axis, encoded, series.limit[series.subject == subject].min(), top)
    clock = encoded.times.unit or options.time
    if options.centre or encoded.times.are_dates:
        clock += " since the highest reading" if options.centre else " since the first test"
    figure.supxlabel(plain(clock), fontsize="medium")
    figure.supylabel(plain(options.value), fontsize="medium")
    figure.legend(marks, marks.values(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def population(
    encoded: Encoded,
    draws: JointDraws,
    groups: Mapping[str, Mapping[str, np.ndarray]],
    level: float,
) -> Figure:
    """Each group's median curve, over the readings set against their subjects' peak times."""
    options, series = encoded.options, encoded.series[0]
    figure, axis = single()
    reach = {
        trait: 1.5 * max(np.quantile(each[trait], 0.9) for each in groups.values())
        for trait in ("rise", "fall")
    }
    grid = np.union1d(np.linspace(-reach["rise"], reach["fall"], 200), 0)
    since = series.time - np.median(draws.subjects["peak_time"], axis=(1, 2))[series.subject]
    faint = float(np.clip(15 / np.sqrt(len(since)), 0.05, 0.6))
    axis.plot(since, _values(encoded, series.height), ".", ms=3, color="0.5", alpha=faint, zorder=0)
    top = series.height.max()
    for place, (label, medians) in enumerate(groups.items()):
        own = {trait: each.ravel() for trait, each in medians.items()}
        curve: pd.DataFrame = interval(triangle(grid[:, None], **own, peak_time=0), level)
        band(axis, grid, _values(encoded, curve), label, f"C{place}")
        top = max(top, curve["upper"].max())
    _value_axis(axis, encoded, series.limit.min(), top)
    clock = plain(f"{encoded.times.unit or options.time} since the peak")
    axis.set(xlabel=clock, ylabel=plain(options.value), xlim=grid[[0, -1]])
    axis.legend(frameon=False, title=f"Median curve, with {percent(level)} band")
    return figure
