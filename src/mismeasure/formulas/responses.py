"""The left-hand side of a formula, and the bounds that it puts on each row's outcome."""

import dataclasses
from collections.abc import Callable

import numpy as np

from mismeasure.errors import InputError
from mismeasure.formulas.expressions import Expression, called
from mismeasure.formulas.grammar import bind_arguments
from mismeasure.laws import Censoring, Response
from mismeasure.tables.table import Table

ROUND_OFF = 1e-10  # as a share of a time: what is left of subtracting two far larger ones
_CALLS: dict[str | None, Callable[..., dict[str, Expression | None]]] = {
    "Surv": lambda time, event=None, *, entry=None: locals(),
    "Censored": lambda value, *, left=None, right=None: locals(),
    "Interval": lambda lower, upper, *, entry=None: locals(),
    "Binomial": lambda successes, trials: locals(),
}
_SPELL = lambda entry, time, event, /: locals()  # noqa: E731  (as R has it)


@dataclasses.dataclass(frozen=True)
class LeftSide:
    """`kind` is the function called there, or "plain", and `parts` are its arguments."""

    text: str
    kind: str
    parts: dict[str, Expression]

    @classmethod
    def of(cls, expression: Expression) -> "LeftSide":
        kind = called(expression.tree)
        if kind is None or kind not in _CALLS:
            return cls(str(expression), "plain", {"value": expression})
        is_spell = kind == "Surv" and len(expression.tree.args) == 3  # type: ignore[attr-defined]
        parts = bind_arguments(_SPELL if is_spell else _CALLS[kind], expression.tree)
        return cls(str(expression), kind, {role: part for role, part in parts.items() if part})

    @property
    def columns(self) -> list[str]:
        return [name for part in self.parts.values() for name in part.columns]

    @property
    def censoring(self) -> Censoring:
        interval = self.kind == "Interval"
        right = interval or self.kind == "Surv" or "right" in self.parts
        return Censoring(right=right, left=interval or "left" in self.parts, interval=interval)


def read_bounds(outcome: LeftSide, table: Table, positive: str | None = None) -> Response:
    """With NaN in `lower` where a row has no outcome. `positive` names a family that needs that."""
    if outcome.kind == "Binomial":
        raise InputError(f"{outcome.text} is for the binomial family.")
    xp, (lower, upper) = table.xp, _bounds(outcome, table, bool(positive))
    if positive:
        least = xp.where(lower > -np.inf, lower, upper)
        table.reject(
            (least < 0) | (upper == 0),
            lambda row: (
                f"{outcome.text} has the value {least[row]:g}, but the {positive} family needs "
                "positive ones. Correct the row, or choose the gaussian or logistic family."
            ),
        )
    entry = None
    if "entry" in outcome.parts:
        entry = _tied_to(upper, _tied_to(lower, outcome.parts["entry"].numbers(table)))
        lower = _after_entry(outcome, table, lower, upper, entry, bool(positive))
    lower = xp.where(xp.isnan(upper), np.nan, lower)
    return Response(lower, upper if any(outcome.censoring) else None, entry)


def _bounds(outcome: LeftSide, table: Table, positive: bool) -> tuple[np.ndarray, np.ndarray]:
    xp, parts = table.xp, outcome.parts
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
        lower = xp.where(xp.isnan(lower) & ~xp.isnan(upper), -np.inf, lower)
        upper = xp.where(xp.isnan(upper), np.inf, upper)
        return xp.where(positive & (lower == 0), -np.inf, lower), upper

    value = parts["time" if outcome.kind == "Surv" else "value"]
    flags = {"left": xp.zeros(len(table)), "right": xp.zeros(len(table))}
    if outcome.kind == "Surv" and "event" not in parts and value.column:
        values, flags["right"] = table.marked_numbers(value.column, r"\+$")
        table.reject(
            xp.isinf(values), lambda row: f"{value} is infinite. Write a time such as 32+."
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
    values = xp.where(xp.isnan(flags["left"] + flags["right"]), np.nan, values)
    known = ~xp.isnan(values)
    lower = xp.where(known & (flags["left"] == 1), -np.inf, values)
    return lower, xp.where(known & (flags["right"] == 1), np.inf, values)


def _after_entry(
    outcome: LeftSide,
    table: Table,
    lower: np.ndarray,
    upper: np.ndarray,
    entry: np.ndarray,
    positive: bool,
) -> np.ndarray:
    """The lower bounds, given that each row had no event before its entry."""
    xp = table.xp
    name, exit_ = outcome.parts["entry"], xp.where(lower > -np.inf, lower, upper)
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
    return xp.maximum(lower, entry)


def _tied_to(times: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`others`, with each that differs from its row's time only by round-off made equal to it."""
    xp = times.__array_namespace__()
    return xp.where(xp.isclose(others, times, rtol=ROUND_OFF, atol=0), times, others)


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
    lower, upper, entry, *_ = response
    if upper is None:
        return lower.__array_namespace__().zeros(len(lower), bool)
    start = -np.inf if entry is None else entry
    return (lower == start) & ((upper == start) | (upper == np.inf))


def describe_dropped(
    incomplete: np.ndarray, lacking: str, empty: np.ndarray, kept: np.ndarray | bool = False
) -> list[str]:
    """`kept` marks the rows that still validate readings."""
    notes, total = [], len(incomplete)
    missing, validating = incomplete.sum(), np.sum(incomplete & kept)
    if missing and not validating:
        notes.append(f"Dropped {missing:,} of {total:,} rows for missing values in {lacking}.")
    elif missing:
        fate = (
            "they"
            if missing == validating
            else f"{missing - validating:,} were dropped, and {validating:,}"
        )
        notes.append(
            f"{missing:,} of {total:,} rows have missing values in {lacking}: {fate} serve only to "
            "validate readings."
        )
    if count := np.sum(empty & ~incomplete):
        notes.append(f"Dropped {count:,} of {total:,} rows for having no time at risk.")
    return notes
