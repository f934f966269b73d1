"""A study's figures."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from mismeasure.posterior.plots import panels, plain
from mismeasure.studies.performance import COUNTS

MOST_ZIPPED_SCENARIOS = 6


def _label(values: dict[str, Any]) -> str:
    return plain(", ".join(f"{name} = {value}" for name, value in values.items()))


def measures(parameter: str, wide: pd.DataFrame) -> Figure:
    """Each measure ± 2 Monte Carlo SEs, with scenarios down the side."""
    keys = wide.index.to_frame(index=False)
    settings = keys.drop(columns=["analysis", *COUNTS])
    labels = [_label(row) for row in settings.to_dict("records")] or [""] * len(keys)  # type: ignore[arg-type]
    place, scenarios = pd.factorize(np.array(labels))
    number, analyses = pd.factorize(keys["analysis"])
    height = min(1.4 + len(scenarios) * (0.1 + 0.08 * len(analyses)), 40)
    figure, axes = panels(4, columns=4, size=(3.1, height))
    for axis, (name, ideal) in zip(
        axes, {"bias": 0, "mse": 0, "coverage": 0.95, "width": 0}.items(), strict=True
    ):
        axis.axvline(ideal, color="0.7", linewidth=1)
        for k, analysis in enumerate(analyses):
            own = wide[number == k]
            offset = 0.7 * (k - (len(analyses) - 1) / 2) / len(analyses)
            axis.errorbar(
                own["value", name],
                place[number == k] + offset,
                xerr=2 * own["mcse", name],
                fmt="o",
                markersize=4,
                label=plain(analysis),
            )
        axis.set_yticks(
            range(len(scenarios)), scenarios if axis is axes[0] else [""] * len(scenarios)
        )
        axis.set(title=plain(f"{name} of {parameter}"), ylim=(len(scenarios) - 0.5, -0.5))
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False
    )
    return figure


def zipped(parameter: str, scenarios: list[tuple[dict[str, Any], pd.DataFrame]]) -> Figure:
    """Intervals ranked by |error| / SD. With 95% coverage, those that miss fill the top 5%."""
    chosen = np.unique(
        np.linspace(0, len(scenarios) - 1, MOST_ZIPPED_SCENARIOS).round().astype(int)
    )
    analyses = list(dict.fromkeys(name for _, fits in scenarios for name in fits["analysis"])) or [
        ""
    ]
    figure, axes = panels(len(chosen) * len(analyses), columns=len(analyses), size=(2.8, 2.2))
    for row, (labels, fits) in enumerate(scenarios[i] for i in chosen):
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
            axis.axhline(95, color="0.4", linestyle=":")
            axis.set_title(f"{plain(analysis)}\n{_label(labels)}", fontsize="small")
    figure.supxlabel(plain(f"95% intervals for {parameter}"))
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
