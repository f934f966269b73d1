"""Survival with no model: Kaplan–Meier, the log-rank test and the actuarial life table.

The first two are statsmodels', which unlike SciPy's take delayed entry and several groups.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri


def _with_bounds(survival: np.ndarray, sd: np.ndarray) -> dict[str, np.ndarray]:
    """A 95% interval on log S, as R's survfit gives."""
    with np.errstate(divide="ignore", invalid="ignore"):
        factor = np.exp(ndtri(0.975) * sd / survival)
    return {
        "survival": survival,
        "sd": sd,
        "lower": survival / factor,
        "upper": np.minimum(survival * factor, 1),
    }


def _entry(exit_: np.ndarray, entry: np.ndarray) -> Any:
    """A row is at risk only after its entry, so each moves to just before the next exit."""
    times = np.unique(exit_)
    edges = np.append(times[0] - 1, (times[1:] + times[:-1]) / 2)
    return edges[np.searchsorted(times, entry, side="right")]


def product_limit(exit_: np.ndarray, event: np.ndarray, entry: np.ndarray) -> pd.DataFrame:
    """A row for each time with an event, with Greenwood's standard error."""
    from statsmodels.duration.survfunc import SurvfuncRight

    with np.errstate(divide="ignore", invalid="ignore"):
        curve = SurvfuncRight(exit_, event.astype(float), entry=_entry(exit_, entry))
    counts = {"at_risk": curve.n_risk.astype(int), "events": curve.n_events.astype(int)}
    survival = np.where(np.cumsum(curve.n_risk == curve.n_events) > 0, 0, curve.surv_prob)
    sd = np.where(survival > 0, curve.surv_prob_se, np.nan)
    return pd.DataFrame({"time": curve.surv_times} | counts | _with_bounds(survival, sd))


def log_rank(exit_: np.ndarray, event: np.ndarray, entry: np.ndarray, group: np.ndarray) -> tuple:
    """χ² and its p-value."""
    from statsmodels.duration.survfunc import survdiff

    return survdiff(exit_, event.astype(float), group, entry=_entry(exit_, entry))


def actuarial(
    edges: np.ndarray, entering: float, deaths: np.ndarray, withdrawn: np.ndarray
) -> pd.DataFrame:
    """Deaths and withdrawals fall, on average, in the middle of their interval."""
    alive = entering - np.cumsum(deaths + withdrawn) + deaths + withdrawn
    at_risk = alive - withdrawn / 2
    with np.errstate(divide="ignore", invalid="ignore"):
        chance = np.where(deaths > 0, deaths / at_risk, 0)
        survival = np.cumprod(1 - chance)
        sd = survival * np.sqrt(np.cumsum(np.where(deaths > 0, chance / (at_risk - deaths), 0)))
    area = np.cumsum(np.diff(edges) * (survival + np.append(1, survival[:-1])) / 2)
    counts = {"entering": alive, "deaths": deaths, "withdrawn": withdrawn, "at_risk": at_risk}
    return pd.DataFrame(
        {"start": edges[:-1], "end": edges[1:]}
        | counts
        | _with_bounds(survival, sd)
        | {"mean": area}
    )
