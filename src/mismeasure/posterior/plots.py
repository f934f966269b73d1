"""Figures. They are made without pyplot, so they need no display and leave no state behind."""

import io
import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from mismeasure.posterior.tables import percent, rounded

MOST_PANELS = 24
WIDEST_RATIO = 1e6  # on an axis; an interval beyond it runs off the edge
MARKERS = "osD^v"
LINES = ("-", "--", "-.", ":")  # so that curves differ in grey print too


class _Showable(Figure):
    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()

    def show(self, warn: bool = True) -> None:
        """In a window, through pyplot, which knows nothing of the figure until now."""
        from matplotlib import pyplot

        pyplot.figure(FigureClass=lambda *_, **__: self)  # type: ignore[arg-type]
        pyplot.show()


def plain(text: object) -> str:
    """Users' text, which Matplotlib would otherwise read as mathematics between dollar signs."""
    return str(text).replace("$", r"\$")


def panels(
    count: int, columns: int = 3, size: tuple[float, float] = (3.6, 2.7)
) -> tuple[Figure, Any]:
    """A figure and a flat list of `count` axes."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = _Showable(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.locator_params("x", nbins=5)
    return figure, axes


def single() -> tuple[Figure, Any]:
    figure, (axis,) = panels(1, size=(6.8, 4.4))
    return figure, axis


def legend(axis: Axes, title: str | None = None) -> None:
    """Of the labelled lines, even those whose label is users' text that starts with _."""
    lines = [line for line in axis.lines if not str(line.get_label()).startswith("_child")]
    found = axis.legend(lines, [" "] * len(lines), frameon=False, title=title)
    for text, line in zip(found.get_texts(), lines, strict=True):
        text.set_text(line.get_label())


def band(
    axis: Any, x: Any, table: pd.DataFrame, label: object, colour: str, style: str = "-"
) -> None:
    axis.fill_between(x, table["lower"], table["upper"], color=colour, alpha=0.18, linewidth=0)
    axis.plot(x, table["estimate"], style, color=colour, label=plain(label))


def rug(axis: Axes, values: np.ndarray) -> None:
    marks = values[:: -(-len(values) // 2000)]
    transform = axis.get_xaxis_transform()
    axis.plot(marks, np.full(len(marks), 0.015), "|", color="0.4", alpha=0.3, transform=transform)


def ratio_scale(axis: Axes, which: Literal["x", "y"]) -> None:
    """Make it logarithmic, with plain numbers at its ticks. Call it once everything is drawn."""
    axis.set(**{f"{which}scale": "log"})
    own = axis.xaxis if which == "x" else axis.yaxis
    low, high = np.clip(own.get_view_interval(), 1 / WIDEST_RATIO, WIDEST_RATIO)
    if high / low > 1.01:
        own.set_view_interval(low, high, ignore=True)
    if high / low < 5:
        own.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    elif high / low < 1000:
        own.set_major_locator(LogLocator(subs=(1, 2, 5)))
    own.set_major_formatter("{x:g}")
    own.set_minor_locator(NullLocator())


def traces(draws: Mapping[str, np.ndarray]) -> Figure:
    names = list(draws)[:MOST_PANELS]
    figure, axes = panels(2 * len(names), columns=2, size=(4.6, 1.5))
    for name, density, trace in zip(names, axes[::2], axes[1::2], strict=True):
        edges = np.histogram_bin_edges(draws[name], 40)
        step = max(1, draws[name].shape[1] // 1000)
        for chain in draws[name]:
            density.hist(chain, edges, density=True, histtype="step")
            trace.plot(np.arange(len(chain))[::step], chain[::step], linewidth=0.4, alpha=0.8)
        density.set(yticks=[])
        density.set_title(plain(name), loc="left", fontsize="medium")
    axes[-1].set_xlabel("draw")
    return figure


def forest(methods: Mapping[str, pd.DataFrame], ratio: str | None, level: float) -> Figure:
    """Each coefficient's methods side by side, with their figures in the margin."""
    names, count = next(iter(methods.values())).index, len(methods)
    pitch = count + 0.8 * (count > 1)
    figure, (axis,) = panels(1, size=(7.2, 1.3 + 0.24 * pitch * len(names) + 0.3 * (count > 1)))
    margin = {"xycoords": ("axes fraction", "data"), "va": "center", "fontsize": "small"}
    spans = pd.concat([own["upper"] - own["lower"] for own in methods.values()], axis=1)
    widths = spans.median(axis=1)[names]  # which set the digits, alike for every method
    for place, (method, table) in enumerate(methods.items()):
        table, heights = table.reindex(names), pitch * np.arange(len(names)) + place
        colour = f"C{count - 1 - place}"  # so the last, most corrected, has the first colour
        axis.hlines(heights, table["lower"], table["upper"], color=colour)
        marker = MARKERS[(count - 1 - place) % len(MARKERS)]
        axis.plot(table["estimate"], heights, marker, color=colour, ms=5, label=plain(method))
        for height, (estimate, lower, upper), width in zip(
            heights, table.to_numpy(), widths, strict=True
        ):
            spread = min(10 * width, 5 * lower if ratio else math.inf)
            text = "{} ({} to {})".format(*(rounded(x, spread) for x in (estimate, lower, upper)))
            text = "no estimate" if math.isnan(estimate) else text.replace("-", "−")
            axis.annotate(text, (1.02, height), **margin)
    axis.axvline(1 if ratio else 0, color="0.6", linewidth=1, zorder=0)
    if ratio:
        ratio_scale(axis, "x")
    axis.set_yticks(pitch * np.arange(len(names)) + (count - 1) / 2, map(plain, names))
    axis.tick_params("y", length=0)
    axis.spines["left"].set_visible(False)
    axis.set_ylim(pitch * (len(names) - 1) + count, -1)
    axis.set_xlabel(f"{ratio or 'coefficient'} ({percent(level)} interval)")
    if count > 1:
        figure.legend(loc="outside upper center", ncols=count, frameon=False, handletextpad=0.1)
    return figure


def by_parameter(summaries: Mapping[str, pd.DataFrame], level: float) -> Figure:
    """One panel for each parameter that all the summaries have, since their units differ."""
    first, *others = summaries.values()
    names = [name for name in first.index if all(name in each.index for each in others)][
        :MOST_PANELS
    ]
    figure, axes = panels(len(names), size=(3.8, 0.9 + 0.35 * len(summaries)))
    for name, axis in zip(names, axes, strict=True):
        for place, summary in enumerate(summaries.values()):
            row = summary.loc[name]
            axis.plot([row["lower"], row["upper"]], [place, place], color=f"C{place}")
            axis.plot(row["estimate"], place, "o", color=f"C{place}")
        low, high = axis.get_xlim()
        if abs(low + high) < 5 * (high - low):  # zero is near enough to be of interest
            axis.axvline(0, color="0.6", linewidth=1, zorder=0)
        axis.set_yticks(range(len(summaries)), map(plain, summaries))
        axis.set(title=plain(name), ylim=(len(summaries) - 0.5, -0.5))
    figure.supxlabel(f"estimate, with its {percent(level)} interval", fontsize="medium")
    return figure


def prior_and_posterior(draws: Mapping[str, np.ndarray], priors: Mapping[str, Any]) -> Figure:
    """`priors` maps a parameter to a function that gives its prior density on a grid."""
    names = [name for name in draws if name in priors][:MOST_PANELS]
    figure, axes = panels(len(names))
    for name, axis in zip(names, axes, strict=True):
        low, high = np.quantile(draws[name], [0.001, 0.999])
        grid = np.linspace(low - (high - low), high + (high - low), 300)
        axis.hist(
            draws[name].ravel(), 40, range=(low, high), density=True, alpha=0.6, label="posterior"
        )
        density = priors[name](grid)
        possible = density > 1e-9 * density.max()
        axis.plot(grid[possible], density[possible], color="C1", label="prior")
        axis.set(title=plain(name), yticks=[])
    axes[0].legend(frameon=False)
    return figure


def extrapolation(
    names: list[str], zeta: np.ndarray, means: np.ndarray, curve: np.ndarray
) -> Figure:
    figure, axes = panels(min(len(names), MOST_PANELS))
    for k, axis in enumerate(axes):
        axis.plot(np.linspace(-1, zeta[-1], len(curve)), curve[:, k], color="0.5")
        axis.plot(zeta[1:], means[1:, k], "o", color="C0", label="with added error")
        axis.plot(0, means[0, k], "s", color="C1", label="naive")
        axis.plot(-1, curve[0, k], "D", color="C3", label="SIMEX")
        axis.set(title=plain(names[k]), xlabel="ζ")
    axes[0].legend(frameon=False)
    return figure
