"""The left-hand side of a formula as bounds on each row's outcome, and its family."""

import dataclasses

import numpy as np

from mismeasure import laws
from mismeasure.errors import InputError
from mismeasure.laws import Censoring, Response
from mismeasure.regression.formula.parser import Outcome
from mismeasure.regression.outcomes.families import (
    FAMILIES,
    Binomial,
    Family,
    LocationScale,
    Poisson,
)
from mismeasure.tables.table import Table

ROUND_OFF = 1e-10  # as a share of a time: what is left of subtracting two far larger ones


def choose_family(outcome: Outcome, table: Table, name: str | None, effects: str) -> Family:
    if name is None:
        name = _usual_family(outcome, table)
    if name not in list(FAMILIES):
        raise InputError(f"family={name!r} is not one of {', '.join(FAMILIES)}.")
    if effects not in ("time", "hazard"):
        raise InputError(f"effects={effects!r} must be 'time' or 'hazard'.")
    family, plain = FAMILIES[name], outcome.kind == "plain"
    if name == "logistic" and plain:
        raise InputError(
            "family='logistic' is for censored values with logistic errors, as in survreg. "
            "For logistic regression, use family='binomial'."
        )
    if effects == "hazard" and getattr(family, "law", None) is not laws.EXTREME_VALUE:
        raise InputError(
            f"The {name} family has no hazard ratios. effects='hazard' is for exponential, "
            "weibull and rayleigh."
        )
    if not isinstance(family, LocationScale):
        if not plain:
            raise InputError(f"The {name} family cannot be censored, as {outcome.text} is.")
        return family
    interval = outcome.kind == "Interval"
    censoring = Censoring(
        right=interval or outcome.kind == "Surv" or "right" in outcome.parts,
        left=interval or "left" in outcome.parts,
        interval=interval,
    )
    return dataclasses.replace(
        family, censoring=censoring, truncated="entry" in outcome.parts, hazard=effects == "hazard"
    )


def _usual_family(outcome: Outcome, table: Table) -> str:
    if outcome.kind != "plain":
        return "weibull"
    value = outcome.parts["value"]
    if value.column and table.values(value.column).dtype != float:
        return "binomial"
    values = value.spelled(table)
    distinct = np.unique(values[~np.isnan(values)])
    common = np.isin(values, (0, 1)).sum() / max(1, np.sum(~np.isnan(values)))
    if common == 1:
        return "binomial"
    if len(distinct) == 2 or (len(distinct) == 3 and common > 0.95):
        codes = ", ".join(f"{code:g}" for code in distinct)
        raise InputError(
            f"The outcome {value} takes only the values {codes}, so it may be binary or not. "
            f"Recode it as 0 and 1, write I({value.source} == {distinct[1]:g}), or give "
            "family='gaussian'."
        )
    return "gaussian"


def read_response(outcome: Outcome, table: Table, family: Family) -> Response:
    """On the family's own scale, with NaN in `lower` where a row has no outcome."""
    if isinstance(family, Binomial):
        return Response(outcome.parts["value"].flags(table, "a binomial outcome"))
    if isinstance(family, Poisson):
        counts = outcome.parts["value"].numbers(table)
        table.reject(
            (counts < 0) | (counts % 1 > 0),
            lambda row: f"{outcome.text} is {counts[row]:g}. A Poisson outcome must be a count.",
        )
        return Response(counts)
    assert isinstance(family, LocationScale)
    lower, upper = _bounds(outcome, table, family.logged)
    entry = outcome.parts["entry"].numbers(table) if family.truncated else None
    if entry is not None:
        for bound in (lower, upper):
            entry = _tied_to(bound, entry)
    if family.logged:
        least = np.where(lower > -np.inf, lower, upper)
        table.reject(
            (least < 0) | (upper == 0),
            lambda row: (
                f"{outcome.text} has the value {least[row]:g}, but the {family.name} family needs "
                "positive ones. Correct the row, or choose the gaussian or logistic family."
            ),
        )
    if entry is not None:
        lower = _after_entry(outcome, table, lower, upper, entry, family.logged)
    lower = np.where(np.isnan(upper), np.nan, lower)
    response = Response(lower, upper if any(family.censoring) else None, entry)
    if not family.logged:
        return response
    with np.errstate(divide="ignore"):
        return Response(*(None if x is None else np.log(np.maximum(x, 0)) for x in response))


def _bounds(outcome: Outcome, table: Table, positive: bool) -> tuple[np.ndarray, np.ndarray]:
    parts = outcome.parts
    if outcome.kind == "Interval":
        lower, upper = (parts[end].numbers(table, infinite=True) for end in ("lower", "upper"))
        lower = _tied_to(upper, lower)
        table.reject(
            (lower > upper) | (lower == np.inf) | (upper == -np.inf),
            lambda row: (
                f"the lower bound {parts['lower']} ({lower[row]:g}) is above the upper bound "
                f"{parts['upper']} ({upper[row]:g}). Correct or swap them."
            ),
        )
        lower = np.where(np.isnan(lower) & ~np.isnan(upper), -np.inf, lower)
        upper = np.where(np.isnan(upper), np.inf, upper)
        return np.where(positive & (lower == 0), -np.inf, lower), upper

    value = parts["time" if outcome.kind == "Surv" else "value"]
    flags = {"left": np.zeros(len(table)), "right": np.zeros(len(table))}
    if outcome.kind == "Surv" and "event" not in parts and value.column:
        values, flags["right"] = table.marked_numbers(value.column, r"\+$")
        table.reject(
            np.isinf(values), lambda row: f"{value} is infinite. Write a time such as 32+."
        )
    else:
        values = value.spelled(table)
    if "event" in parts:
        flags["right"] = 1 - parts["event"].flags(table, "an event indicator")
    for side in flags.keys() & parts.keys():
        flags[side] = parts[side].flags(table, f"a flag for {side} censoring")
    table.reject(
        flags["left"] + flags["right"] == 2,
        lambda row: f"{value} is censored on both sides. Clear one of the flags.",
    )
    values = np.where(np.isnan(flags["left"] + flags["right"]), np.nan, values)
    known = ~np.isnan(values)
    lower = np.where(known & (flags["left"] == 1), -np.inf, values)
    return lower, np.where(known & (flags["right"] == 1), np.inf, values)


def _after_entry(
    outcome: Outcome,
    table: Table,
    lower: np.ndarray,
    upper: np.ndarray,
    entry: np.ndarray,
    positive: bool,
) -> np.ndarray:
    """The lower bounds, given that each row had no event before its entry."""
    name, exit_ = outcome.parts["entry"], np.where(lower > -np.inf, lower, upper)
    table.reject(
        exit_ < entry,
        lambda row: (
            f"the exit ({exit_[row]:g}) comes before the entry {name} ({entry[row]:g}). "
            "Correct the row or drop it."
        ),
    )
    table.reject(
        positive & (entry < 0),
        lambda row: f"the entry {name} is {entry[row]:g}. Times cannot be negative; use 0.",
    )
    return np.maximum(lower, entry)


def _tied_to(times: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`others`, with each that differs from its row's time only by round-off made equal to it."""
    return np.where(np.isclose(others, times, rtol=ROUND_OFF, atol=0), times, others)


def tie_across_rows(*times: np.ndarray) -> list[np.ndarray]:
    """Each run of times that differ only by round-off becomes the least of them."""
    distinct, places = np.unique(times, return_inverse=True)
    size = np.abs(distinct)
    typical = np.median(size[size < np.inf]) if (size < np.inf).any() else 0
    with np.errstate(invalid="ignore"):
        tied = np.diff(distinct, prepend=-np.inf) < ROUND_OFF * np.maximum(size, typical)
    return list(distinct[~tied][np.cumsum(~tied) - 1][places.reshape(len(times), -1)])


def says_nothing(response: Response) -> np.ndarray:
    """Rows that exit at their entry, or whose bounds exclude no value."""
    lower, upper, entry = map(np.asarray, response)
    if response.upper is None:
        return np.zeros(len(lower), bool)
    start = -np.inf if response.entry is None else entry
    return (lower == start) & ((upper == start) | (upper == np.inf))
