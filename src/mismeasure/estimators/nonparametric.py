"""Survival with no model: the product-limit estimate and the actuarial life table."""

import numpy as np
import pandas as pd
from scipy.special import ndtri


def _survival(at_risk: np.ndarray, events: np.ndarray) -> dict[str, np.ndarray]:
    """Π(1 − d/n), with Greenwood's variance S²·Σ d/(n(n − d)) and a 95% interval on log S."""
    with np.errstate(divide="ignore", invalid="ignore"):
        survival = np.cumprod(1 - np.where(events > 0, events / at_risk, 0))
        relative = np.sqrt(
            np.cumsum(np.where(events > 0, events / (at_risk * (at_risk - events)), 0))
        )
        factor = np.exp(ndtri(0.975) * relative)
        lower, upper = survival / factor + 0 * relative, np.minimum(survival * factor, 1)
        return {"survival": survival, "sd": survival * relative, "lower": lower, "upper": upper}


def risk_sets(times: np.ndarray, exit_: np.ndarray, event: np.ndarray, entry: np.ndarray) -> tuple:
    """At each of `times`: how many have entered and not left, have the event, and are censored."""

    def at(values: np.ndarray) -> np.ndarray:
        return np.bincount(np.searchsorted(times, values), minlength=len(times))

    at_risk = np.searchsorted(np.sort(entry), times) - np.searchsorted(np.sort(exit_), times)
    return at_risk, at(exit_[event]), at(exit_[~event])


def product_limit(exit_: np.ndarray, event: np.ndarray, entry: np.ndarray) -> pd.DataFrame:
    """Kaplan–Meier. SciPy's has no delayed entry, so the tests compare the two without it."""
    times = np.unique(exit_)
    at_risk, events, censored = risk_sets(times, exit_, event, entry)
    counts = {"time": times, "at_risk": at_risk, "events": events, "censored": censored}
    return pd.DataFrame(counts | _survival(at_risk, events))


def log_rank(exit_: np.ndarray, event: np.ndarray, entry: np.ndarray, group: np.ndarray) -> tuple:
    """χ², its degrees of freedom, and each group's observed and expected events."""
    times = np.unique(exit_)
    own = [group == each for each in range(group.max() + 1)]
    at_risk, events, _ = np.stack(
        [risk_sets(times, exit_[i], event[i], entry[i]) for i in own], axis=1
    )
    total, deaths = at_risk.sum(axis=0), events.sum(axis=0)
    share = at_risk / total
    weight = deaths * (total - deaths) / np.maximum(total - 1, 1)
    covariance = np.diag(share @ weight) - (share * weight) @ share.T
    observed, expected = events.sum(axis=1), share @ deaths
    inverse = np.linalg.pinv(covariance, 1e-10, hermitian=True)
    df = round(np.trace(inverse @ covariance))
    return (observed - expected) @ inverse @ (observed - expected), df, observed, expected


def actuarial(
    edges: np.ndarray, entering: float, deaths: np.ndarray, withdrawn: np.ndarray
) -> pd.DataFrame:
    """Deaths and withdrawals fall, on average, in the middle of their interval."""
    alive = entering - np.cumsum(deaths + withdrawn) + deaths + withdrawn
    at_risk = alive - withdrawn / 2
    table = {"start": edges[:-1], "end": edges[1:], "entering": alive, "deaths": deaths}
    table |= {"withdrawn": withdrawn, "at_risk": at_risk} | _survival(at_risk, deaths)
    levels = np.append(1, table["survival"])
    return pd.DataFrame(
        table | {"mean": np.cumsum(np.diff(edges) * (levels[1:] + levels[:-1]) / 2)}
    )
