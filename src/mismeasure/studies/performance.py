"""Performance measures and their Monte Carlo errors, after Morris, White and Crowther (2019)."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

NEEDED = [
    "analysis",
    "replicate",
    "parameter",
    "truth",
    "estimate",
    "sd",
    "lower",
    "upper",
    "median",
    "status",
    "widened",
]
COUNTS = ["n_failed", "n_widened"]
COLUMNS = ["analysis", "parameter", "measure", "value", "mcse", "n_used", *COUNTS]


def _mean(values: pd.Series) -> tuple[float, float]:
    values = values.astype(float)
    return values.mean(skipna=False), values.sem(skipna=False)  # a posterior may have no mean


def _share(hits: pd.Series) -> tuple[float, float]:
    share = hits.astype(float).mean()
    return share, math.sqrt(share * (1 - share) / max(len(hits), 1))


def _measures(fits: pd.DataFrame, has_median: bool) -> Iterator[tuple[str, float, float]]:
    truth, lower, upper = fits["truth"], fits["lower"], fits["upper"]
    error = fits["estimate"] - truth
    yield "bias", *_mean(error)
    spread = error.std(skipna=False)
    yield "empirical_se", spread, spread / math.sqrt(2 * max(len(fits) - 1, 1))
    variance, variance_error = _mean(fits["sd"] ** 2)
    with np.errstate(invalid="ignore", divide="ignore"):
        model_se = np.sqrt(variance), variance_error / (2 * np.sqrt(variance))
    yield "model_se", *model_se
    yield "mse", *_mean(error**2)
    if has_median:
        yield "mse_median", *_mean((fits["median"] - truth) ** 2)
    yield "coverage", *_share((lower <= truth) & (truth <= upper))
    yield "width", *_mean(upper - lower)
    yield "power", *_share((lower > 0) | (upper < 0))


def measure(estimates: pd.DataFrame) -> pd.DataFrame:
    """One scenario's measures, for each parameter with a true value. Failed fits are left out."""
    rows = []
    known = estimates[estimates["truth"].notna()]
    for (analysis, parameter), fits in known.groupby(
        ["analysis", "parameter"], sort=False, observed=True
    ):
        used = fits[fits["status"] == "ok"].sort_values("replicate")
        counts = len(used), len(fits) - len(used), int((fits["widened"] != "").sum())
        rows += [
            (analysis, parameter, *each, *counts)
            for each in _measures(used, bool(fits["median"].count()))
        ]
    return pd.DataFrame(rows, columns=COLUMNS)
