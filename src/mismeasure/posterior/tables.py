"""Summaries as tables: stacked for a batch, as text for people, and as CSV for spreadsheets."""

import collections
import math
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from mismeasure.errors import ConvergenceWarning, InputError


def warn_of_failures(status: Iterable[str]) -> None:
    counts = collections.Counter(status)
    total, passed = counts.total(), counts.pop("ok", 0)
    if counts:
        warnings.warn(
            f"{total - passed:,} of {total:,} fits are flagged in the column `status`. The "
            f"commonest cause: {counts.most_common(1)[0][0]}",
            ConvergenceWarning,
            stacklevel=3,
        )


def some_numbers(name: str, given: object) -> np.ndarray:
    """The points at which the argument `name` asks for a table."""
    try:
        values = np.ravel(np.asarray(given, float))
    except (TypeError, ValueError):
        values = np.array([np.nan])
    if np.isnan(values).any() or not values.size:
        raise InputError(f"`{name}` must be one or more numbers, not {given!r}.")
    return values


def percent(level: float) -> str:
    return f"{100 * level:.6g}%"


def rounded(value: float, uncertainty: float) -> str:
    """To the digit where the uncertainty has its third significant figure."""
    if not math.isfinite(value):
        return "" if math.isnan(value) else str(value)
    if not 1e-6 < uncertainty < 1e7:
        return f"{value:.4g}"
    return f"{value:z.{max(0, 2 - math.floor(math.log10(uncertainty)))}f}"


def for_reading(summary: pd.DataFrame) -> pd.DataFrame:
    """A summary as text, with no more digits than it can vouch for."""
    formats = {"ess_bulk": "{:.0f}", "ess_tail": "{:.0f}", "rhat": "{:.3f}", "mcse": "{:.2g}"}
    text: dict[Any, list[str]] = {}
    for name, column in summary.items():
        if name in formats:
            text[name] = [
                "" if math.isnan(value) else formats[str(name)].format(value) for value in column
            ]
        else:
            text[name] = list(map(rounded, column, summary["sd"]))
    return pd.DataFrame(text, summary.index.rename(None))


def to_csv(table: pd.DataFrame) -> str:
    """With an apostrophe before any text that a spreadsheet would run as a formula."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    texts = table.select_dtypes(exclude="number")
    table = table.assign(**{str(name): column.map(inert) for name, column in texts.items()})
    return table.rename(columns=inert).to_csv(index=False, lineterminator="\n")
