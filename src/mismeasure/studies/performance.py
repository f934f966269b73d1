"""Performance measures and their Monte Carlo errors, after Morris, White and Crowther (2019)."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd


class Fits(NamedTuple):
    """One analysis's unflagged figures for one parameter, in the order of their replicates."""

    replicate: np.ndarray
    estimate: np.ndarray
    sd: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    median: np.ndarray


NEEDED = ["analysis", "parameter", "truth", *Fits._fields, "status", "widened"]
COUNTS = ["n_failed", "n_widened"]
COLUMNS = ["analysis", "parameter", "measure", "value", "mcse", "n_used", *COUNTS]
Measure = tuple[float, float]  # its value, and its Monte Carlo SE


def _variance(values: np.ndarray) -> float:
    return values.var(ddof=1) if len(values) > 1 else np.float64(np.nan)


def mean(values: np.ndarray) -> Measure:
    """NaN if any value is: a posterior may have no mean."""
    return values.sum() / np.float64(len(values)), np.sqrt(_variance(values) / len(values))


def share(hits: np.ndarray) -> Measure:
    found = hits.sum() / np.float64(len(hits))
    return found, np.sqrt(found * (1 - found) / len(hits))


def _median(values: np.ndarray) -> Measure:
    """Its error is that of its rank, which is binomial, read off the sample's own quantiles."""
    if len(values) < 2:
        return mean(values)
    reach = min(0.5, 1 / math.sqrt(len(values)))  # two SEs of the share below the median
    low, middle, high = np.quantile(values, [0.5 - reach, 0.5, 0.5 + reach])
    return middle, (high - low) / 4


def _precision_gain(fits: Fits, reference: Fits) -> Measure:
    """100 (var reference / var − 1), over the replicates that both could fit."""
    _, here, there = np.intersect1d(fits.replicate, reference.replicate, True, True)
    if len(here) < 2:
        return np.nan, np.nan
    (own, joint), (_, other) = np.cov(fits.estimate[here], reference.estimate[there])
    unshared = np.maximum(1 - joint**2 / (own * other), 0)
    return 100 * (other / own - 1), 200 * other / own * np.sqrt(unshared / (len(here) - 1))


def _measures(
    fits: Fits, truth: float, has_median: bool, reference: Fits | None
) -> Iterator[tuple[str, Measure]]:
    _, estimate, sd, lower, upper, median = fits
    spread, spread_noise = np.sqrt(_variance(estimate)), 1 / math.sqrt(2 * max(len(sd) - 1, 1))
    centre, variance = mean(estimate), mean(sd**2)
    model_se, model_noise = np.sqrt(variance[0]), variance[1] / (2 * variance[0])
    yield "bias", mean(estimate - truth)
    yield "empirical_se", (spread, spread * spread_noise)
    yield "model_se", (model_se, model_se * model_noise)
    yield "mse", mean((estimate - truth) ** 2)
    if has_median:
        yield "mse_median", mean((median - truth) ** 2)
    yield "coverage", share((lower <= truth) & (truth <= upper))
    yield "width", mean(upper - lower)
    yield "power", share((lower > 0) | (upper < 0))
    if truth:
        yield "relative_bias", mean((estimate - truth) / truth)
    covered = share((lower <= centre[0]) & (centre[0] <= upper))
    yield "bias_eliminated_coverage", covered if np.isfinite(centre[0]) else (np.nan, np.nan)
    ratio = 100 * model_se / spread
    yield "relative_se_error", (ratio - 100, ratio * np.hypot(model_noise, spread_noise))
    if reference is not None:
        yield "precision_gain", _precision_gain(fits, reference)
    yield "mean_estimate", centre
    yield "median_estimate", _median(estimate)
    yield "mean_variance", variance
    yield "median_variance", _median(sd**2)


def measure(estimates: pd.DataFrame, reference: str | None) -> pd.DataFrame:
    """One scenario's measures, for each parameter with a true value. Failed fits are left out.

    The gain in precision is over the analysis `reference`.
    """
    known = estimates[estimates["truth"].notna()]
    columns = {name: known[name].to_numpy() for name in ("truth", *Fits._fields)}
    used, widened = (known["status"] == "ok").to_numpy(), (known["widened"] != "").to_numpy()
    number = known.groupby(["analysis", "parameter"], sort=False, observed=True).ngroup().to_numpy()
    places, fits = {}, {}
    for group in range(number.max(initial=-1) + 1):
        own = np.flatnonzero(number == group)
        key = known["analysis"].iloc[own[0]], known["parameter"].iloc[own[0]]
        kept = own[used[own]][np.argsort(columns["replicate"][own[used[own]]])]
        places[key], fits[key] = own, Fits(*(columns[name][kept] for name in Fits._fields))
    rows = []
    with np.errstate(all="ignore"):
        for (analysis, parameter), own in places.items():
            counts = used[own].sum(), (~used[own]).sum(), widened[own].sum()
            found = _measures(
                fits[analysis, parameter],
                columns["truth"][own[0]],
                not np.isnan(columns["median"][own]).all(),
                fits.get((reference, parameter)),
            )
            rows += [(analysis, parameter, name, *figures, *counts) for name, figures in found]
    return pd.DataFrame(rows, columns=COLUMNS)
