"""A study's figures."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from mismeasure.posterior.plots import LINES, panels, plain
from mismeasure.posterior.tables import percent
from mismeasure.studies.paper import title_of
from mismeasure.studies.performance import COUNTS

if TYPE_CHECKING:
    from mismeasure.studies.search import Search

MOST_ZIPPED_SCENARIOS = 6


def _label(values: dict[str, Any]) -> str:
    return plain(", ".join(f"{name} = {value}" for name, value in values.items()))


def _ideals(measure: str, levels: Sequence[float]) -> Sequence[float]:
    if measure.endswith("coverage"):
        return levels
    return [] if measure.endswith(("power", "estimate")) else [0]


def _legend(figure: Figure, handles: Sequence[Any], analyses: Sequence[str]) -> None:
    legend = figure.legend(
        handles, [" "] * len(handles), loc="outside upper center", ncols=6, frameon=False
    )
    for text, name in zip(legend.get_texts(), analyses, strict=True):
        text.set_text(plain(name))  # a label that starts with _ would have been left out


def measures(parameter: str, wide: pd.DataFrame, levels: Sequence[float]) -> Figure:
    """Each measure ± 2 Monte Carlo SEs, with scenarios down the side."""
    keys = wide.index.to_frame(index=False)
    settings = keys.drop(columns=["analysis", *COUNTS])
    labels = [_label(row) for row in settings.to_dict("records")] or [""] * len(keys)  # type: ignore[arg-type]
    place, scenarios = pd.factorize(np.array(labels))
    number, analyses = pd.factorize(keys["analysis"])
    height = min(1.4 + len(scenarios) * (0.1 + 0.08 * len(analyses)), 40)
    figure, axes = panels(4, columns=4, size=(3.1, height))
    for axis, name in zip(axes, ("bias", "mse", "coverage", "width"), strict=True):
        for ideal in _ideals(name, levels):
            axis.axvline(ideal, color="0.7", linewidth=1)
        for k in range(len(analyses)):
            own = wide[number == k]
            offset = 0.7 * (k - (len(analyses) - 1) / 2) / len(analyses)
            axis.errorbar(
                own["value", name],
                place[number == k] + offset,
                xerr=2 * own["mcse", name],
                fmt="o",
                markersize=4,
            )
        axis.set_yticks(
            range(len(scenarios)), scenarios if axis is axes[0] else [""] * len(scenarios)
        )
        axis.set(title=plain(f"{name} of {parameter}"), ylim=(len(scenarios) - 0.5, -0.5))
    _legend(figure, axes[0].containers, list(analyses))
    return figure


def nested_loop(
    parameter: str, table: pd.DataFrame, scenarios: pd.DataFrame, levels: Sequence[float]
) -> Figure:
    """One measure across all the scenarios (Rücker and Schwarzer 2014), ± 2 Monte Carlo SEs.

    Scenarios are in the order of nested loops, which the steps beneath show. `table` has the row
    of `scenarios` as its index.
    """
    loops = {
        name: pd.factorize(column, sort=pd.api.types.is_numeric_dtype(column))
        for name, column in scenarios.items()
        if column.nunique(dropna=False) > 1
    }
    order = np.lexsort([scenarios.index, *(codes for codes, _ in reversed(loops.values()))])
    edges, measure = np.arange(len(order) + 1), table["measure"].iloc[0]
    figure, (axis,) = panels(1, size=(8, 4 + 0.5 * len(loops)))
    grid = figure.add_gridspec(2, height_ratios=[7, len(loops) + 0.01])
    axis.set_subplotspec(grid[0])
    for ideal in _ideals(measure, levels):
        axis.axhline(ideal, color="0.7", linewidth=1)
    analyses, lines = list(table["analysis"].unique()), []
    for k, name in enumerate(analyses):
        own = table[table["analysis"] == name].reindex(order)
        value, margin, colour = own["value"], 2 * own["mcse"], f"C{k}"
        axis.stairs(
            value + margin,
            edges,
            baseline=value - margin,
            fill=True,
            color=colour,
            alpha=0.15,
            linewidth=0,
        )
        style = LINES[k % len(LINES)]
        lines.append(
            axis.stairs(value, edges, baseline=None, color=colour, linestyle=style, linewidth=1.5)
        )
    axis.use_sticky_edges = False
    axis.set(ylabel=plain(f"{title_of(measure)}, {parameter}"), xticks=[], xlim=edges[[0, -1]])
    steps = figure.add_subplot(grid[1], sharex=axis)
    for row, (name, (codes, values)) in enumerate(loops.items()):
        heights = 0.45 * codes[order] / max(len(values) - 1, 1) - row
        steps.stairs(heights, edges, baseline=None, color="0.35")
        text = f"{name}: {', '.join(f'{x:g}' if isinstance(x, float) else str(x) for x in values)}"
        steps.text(0, 0.53 - row, plain(text), fontsize="small", in_layout=False)
    steps.set(ylim=(0.9 - max(len(loops), 1), 0.9))
    steps.set_axis_off()
    _legend(figure, lines, analyses)
    return figure


def zipped(
    parameter: str, scenarios: list[tuple[dict[str, Any], pd.DataFrame, dict[str, float]]]
) -> Figure:
    """Intervals ranked by |error| / SD. With 95% coverage, those that miss fill the top 5%.

    Each scenario has its labels, its fits, and each analysis's level.
    """
    chosen = np.unique(
        np.linspace(0, len(scenarios) - 1, MOST_ZIPPED_SCENARIOS).round().astype(int)
    )
    analyses = list(
        dict.fromkeys(name for _, fits, _ in scenarios for name in fits["analysis"])
    ) or [""]
    figure, axes = panels(len(chosen) * len(analyses), columns=len(analyses), size=(2.8, 2.2))
    for row, (labels, fits, levels) in enumerate(scenarios[i] for i in chosen):
        for axis, analysis in zip(axes[row * len(analyses) :], analyses, strict=False):
            own = fits[fits["analysis"] == analysis]
            own = own.iloc[
                np.argsort(((own["estimate"] - own["truth"]).abs() / own["sd"]).to_numpy())
            ]
            covers = (own["lower"] <= own["truth"]) & (own["truth"] <= own["upper"])
            centiles = np.linspace(0, 100, len(own))
            axis.hlines(
                centiles, own["lower"], own["upper"], np.where(covers, "C0", "C3"), linewidth=0.8
            )
            axis.vlines(own["truth"][:1], 0, 100, color="black", linewidth=1)
            axis.axhline(100 * levels.get(analysis, 0.95), color="0.4", linestyle=":")
            axis.set_title(f"{plain(analysis)}\n{_label(labels)}", fontsize="small")
    shown = sorted({level for *_, levels in scenarios for level in levels.values()})
    figure.supxlabel(plain(f"{' and '.join(map(percent, shown))} intervals for {parameter}"))
    figure.supylabel("centile of |error| / SD")
    return figure


def mse_ratio(parameter: str, table: pd.DataFrame, settings: list[str]) -> Figure:
    """`table` has the settings, `analysis`, the ratio `value` and the error variance `truth`."""

    # The line runs along the last setting that changes the error; the others get a line each.
    def others(name: str) -> list[str]:
        return [each for each in settings if each != name]

    def moves_error(name: str) -> bool:
        return bool(table.groupby(["analysis", *others(name)])["truth"].nunique().max() > 1)

    apart = others(next(filter(moves_error, reversed(settings)), settings[-1]))
    analyses = table.groupby("analysis", sort=False)
    figure, axes = panels(analyses.ngroups, columns=2, size=(5.5, 3.8))
    for axis, (analysis, own) in zip(axes, analyses, strict=True):
        for values, line in own.groupby(["analysis", *apart], sort=False):
            line = line.sort_values("truth")
            axis.plot(
                line["truth"],
                line["value"],
                "o-",
                markersize=4,
                label=_label(dict(zip(apart, values[1:], strict=True))),
            )
        axis.axhline(1, color="0.5", linewidth=1)
        axis.set(xlabel="true error variance", ylabel="naive MSE / corrected MSE", yscale="log")
        low, high = axis.get_ylim()
        axis.yaxis.set_major_locator(
            LogLocator(subs=(1, 2, 5)) if high > 6 * low else MaxNLocator(6)
        )
        axis.yaxis.set_major_formatter("{x:g}")
        axis.yaxis.set_minor_formatter("")
        axis.set_title(
            plain(f"{analysis}, {parameter}: below 1, correcting does harm"), fontsize="medium"
        )
    if apart:
        axes[0].legend(frameon=False)
    return figure


def planned(search: "Search", chosen: tuple[float, ...], parameter: str) -> Figure:
    """The surface along each setting through the chosen design, and a map of the first two."""
    space, target = search.space, search.target
    names, axes_of = list(space.axes), list(space.axes.values())
    figure, axes = panels(len(names) + (len(names) > 1), size=(4.4, 3.5))
    tried = np.array(list(search.seen))
    values, errors = np.array([target.measure(each) for each in search.seen.values()]).T

    def through(changes: dict[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The score's mean and SD, and the cost, with these settings changed."""
        designs = np.tile(chosen, (len(next(iter(changes.values()))), 1))
        for k, own in changes.items():
            designs[:, k] = own
        costs = np.array([space.cost(each) for each in designs.tolist()])
        mean, sd = search.scores(designs)
        return np.where(np.isfinite(costs + mean), mean, np.nan), sd, costs

    def scale(axis: Any, side: str, k: int) -> None:
        if axes_of[k].low > 0 and axes_of[k].high > 8 * axes_of[k].low:
            axis.set(**{f"{side}scale": "log"})
            ticks = getattr(axis, f"{side}axis")
            ticks.set_major_locator(LogLocator(subs=(1, 2, 5)))
            ticks.set_major_formatter("{x:g}")
            ticks.set_minor_formatter("")
        axis.set(**{f"{side}label": plain(names[k])})

    grids = [np.unique(own.along(np.linspace(0, 1, 60))) for own in axes_of]
    for k, (axis, grid) in enumerate(zip(axes, grids, strict=False)):
        mean, sd, _ = through({k: grid})
        axis.plot(grid, target.value_of(mean))
        axis.fill_between(grid, *(target.value_of(mean + s * sd) for s in (-2, 2)), alpha=0.15)
        on_line = np.delete(tried == chosen, k, axis=1).all(axis=1) & np.isfinite(values)
        axis.errorbar(
            tried[on_line, k],
            values[on_line],
            2 * errors[on_line],
            fmt="o",
            color="C0",
            markersize=4,
        )
        axis.axhline(target.value, color="0.5", linewidth=1)
        axis.axvline(chosen[k], color="C3", linewidth=1)
        axis.set(
            ylabel=plain(f"{target.name} for {parameter}"),
            ylim=(0, min(axis.get_ylim()[1], 4 * target.value)),
        )
        scale(axis, "x", k)
    if len(names) > 1:
        axis, mesh = axes[-1], np.meshgrid(*grids[:2])
        mean, _, costs = (
            each.reshape(mesh[0].shape) for each in through(dict(enumerate(map(np.ravel, mesh))))
        )
        axis.contourf(*mesh, mean, [target.goal, np.inf], colors="C0", alpha=0.15)
        axis.contour(
            *mesh, np.ma.masked_invalid(costs), [space.cost(chosen)], colors="C3", linewidths=1
        )
        counts = np.array([len(each.lower) for each in search.seen.values()])
        axis.scatter(*tried.T[:2], 80 * counts / counts.max(), color="C0", clip_on=False)
        axis.plot(*chosen[:2], "*", color="C3", markersize=12, clip_on=False)
        axis.set_title("shaded: enough; line: the same cost; dots: replicates", fontsize="small")
        scale(axis, "x", 0)
        scale(axis, "y", 1)
    return figure
