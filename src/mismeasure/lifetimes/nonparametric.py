"""Survival with no model: Kaplan–Meier, Aalen–Johansen, the log-rank test and the life table.

Kaplan–Meier is statsmodels'. Its incidence curves and its stratified test take no delayed entry.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri


def _with_bounds(
    chance: np.ndarray, sd: np.ndarray, level: float, name: str = "survival"
) -> dict[str, np.ndarray]:
    """An interval on the log of the chance, as R's survfit gives."""
    with np.errstate(all="ignore"):
        factor = np.where(sd == 0, 1, np.exp(ndtri((1 + level) / 2) * sd / chance))
    return {
        name: chance,
        "sd": sd,
        "lower": chance / factor,
        "upper": np.minimum(chance * factor, 1),
    }


def at_risk(exit_: np.ndarray, entry: np.ndarray, times: np.ndarray) -> np.ndarray:
    """How many rows have entry < time ≤ exit."""
    return np.searchsorted(np.sort(entry), times) - np.searchsorted(np.sort(exit_), times)


def _events_at(times: np.ndarray, exits: np.ndarray) -> np.ndarray:
    return np.bincount(np.searchsorted(times, exits), minlength=len(times))


def _entry(exit_: np.ndarray, entry: np.ndarray) -> Any:
    """A row is at risk only after its entry, so each moves to just before the next exit."""
    times = np.unique(exit_)
    edges = np.append(times[0] - 1, (times[1:] + times[:-1]) / 2)
    return edges[np.searchsorted(times, entry, side="right")]


def product_limit(
    exit_: np.ndarray, event: np.ndarray, entry: np.ndarray, level: float = 0.95
) -> pd.DataFrame:
    """A row for each time with an event, with Greenwood's standard error."""
    from statsmodels.duration.survfunc import SurvfuncRight

    with np.errstate(divide="ignore", invalid="ignore"):
        curve = SurvfuncRight(exit_, event.astype(float), entry=_entry(exit_, entry))
    counts = {"at_risk": curve.n_risk.astype(int), "events": curve.n_events.astype(int)}
    survival = np.where(np.cumsum(curve.n_risk == curve.n_events) > 0, 0, curve.surv_prob)
    sd = np.where(survival > 0, curve.surv_prob_se, np.nan)
    return pd.DataFrame({"time": curve.surv_times} | counts | _with_bounds(survival, sd, level))


def aalen_johansen(
    exit_: np.ndarray, cause: np.ndarray, entry: np.ndarray, causes: int, level: float
) -> list[pd.DataFrame]:
    """For each cause, F(t) = Σ S(u−)·e / n, where e of the d events at u ≤ t are its own.

    The variance is the delta method's, as Greenwood's is. With G = F(t) − F(u), it is the sum of
    G²·d / (n·(n − d)) − 2·G·S(u−)·e / n² + S(u−)²·e·(n − e) / n³.
    """
    whole = product_limit(exit_, cause > 0, entry)
    times, n, d = (whole[name].to_numpy(float) for name in ("time", "at_risk", "events"))
    before, curves = np.append(1, whole["survival"])[:-1], []
    greenwood = d / n / np.where(n > d, n - d, np.inf)  # G is 0 once no one is left
    for number in range(1, causes + 1):
        events = _events_at(times, exit_[cause == number])
        step = before * events / n
        incidence, cross = np.cumsum(step), step / n
        variance = (
            incidence**2 * np.cumsum(greenwood)
            - 2 * incidence * np.cumsum(greenwood * incidence + cross)
            + np.cumsum((greenwood * incidence + 2 * cross) * incidence)
            + np.cumsum(cross * before * (n - events) / n)
        )
        sd = np.sqrt(np.maximum(variance, 0))
        figures = _with_bounds(np.minimum(incidence, 1), sd, level, "incidence")
        curves.append(whole[["time", "at_risk"]].assign(events=events, **figures))
    return curves


def log_rank(
    exit_: np.ndarray, event: np.ndarray, entry: np.ndarray, group: np.ndarray, stratum: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each group's observed less expected events, and their hypergeometric covariance."""
    # Laid end to end, each on its own stretch of time, the strata share no risk set.
    distinct, ranks = np.unique(np.append(exit_, entry), return_inverse=True)
    exit_, entry = ranks.reshape(2, -1) + stratum * len(distinct)
    times, groups = np.unique(exit_[event]), range(group.max() + 1)
    risk = np.array([at_risk(exit_[group == k], entry[group == k], times) for k in groups])
    n, d = risk.sum(axis=0), _events_at(times, exit_[event])
    shares, spread = risk / n, d * (n - d) / np.maximum(n - 1, 1)
    covariance = np.diag(shares @ spread) - (shares * spread) @ shares.T
    return np.bincount(group, event) - shares @ d, covariance


def actuarial(
    edges: np.ndarray, entering: float, deaths: np.ndarray, withdrawn: np.ndarray, level: float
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
        | _with_bounds(survival, sd, level)
        | {"mean": area}
    )
