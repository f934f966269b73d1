"""Read test results and their limits, on a scale where higher means more."""

import dataclasses
import numbers
from typing import NamedTuple

import numpy as np
import pandas as pd

from mismeasure.errors import InputError
from mismeasure.laws import Numbers
from mismeasure.tables.cells import NON_DETECT
from mismeasure.tables.limits import at_or_below, blank_non_detects, refuse_hidden_non_detects
from mismeasure.tables.table import Table

SCALES = ("raw", "log", "ct")
_BEYOND_LAST_CYCLE = r"^(>\s*=?|≥)(?=\s*\d)"
_LOGGED_ROUND_OFF = 2e-7  # single precision's relative error is an absolute one in a logarithm
_REMEDY = (
    "Write a number; or <LOD, ND, Undetermined or negative for a non-detect; or leave the cell "
    "empty if the test is missing."
)


@dataclasses.dataclass(frozen=True)
class Scale:
    """Between the units of the data and the model's levels: log10, the same, or −Ct."""

    name: str

    def level(self, values: Numbers) -> Numbers:
        if self.name == "raw":
            with np.errstate(divide="ignore", invalid="ignore"):
                return np.log10(values)
        return -values if self.name == "ct" else values

    def value(self, levels: Numbers) -> Numbers:
        return 10.0**levels if self.name == "raw" else self.level(levels)

    @property
    def unit(self) -> str:
        return {"raw": "log10 units", "log": "log units", "ct": "cycles"}[self.name]

    def allows(self, values: Numbers) -> Numbers:
        return np.isfinite(values) & ((values > 0) | (self.name == "log"))

    def checked(self, name: str, value: object) -> float:
        """The level of an argument that is in the units of the data."""
        if not isinstance(value, numbers.Real) or isinstance(value, bool) or not self.allows(value):
            kind = "finite" if self.name == "log" else "positive"
            raise InputError(
                f"With scale={self.name!r}, {name} must be a {kind} number in the units of the "
                f"readings, not {value!r}."
            )
        return float(self.level(float(value)))


class Results(NamedTuple):
    """Levels, one for each row of the table."""

    level: np.ndarray  # equal to the limit for a non-detect, and NaN for a missing test
    limit: np.ndarray
    stated_limit: np.ndarray  # as `lod` gave it, which a cell such as <0.5 may have raised


def read_results(table: Table, name: str, lod: float | str, scale: Scale) -> Results:
    """`lod` is a level or a column's name."""
    values, marked = _read_cells(table, name, scale)
    level = scale.level(values)
    if scale.name == "ct":
        table.reject(
            values <= 0,
            lambda row: (
                f"{name} is {values[row]:g}, which is not a Ct: it would be the strongest result "
                "possible. Write ND or the limit for a non-detect, or empty the cell if the test "
                "is missing."
            ),
        )
    elif scale.name == "raw":
        table.reject(
            values < 0,
            lambda row: (
                f"{name} is {values[row]:g}, and a concentration cannot be negative. Write ND for "
                "a non-detect, or use scale='log' if the values are logarithms."
            ),
        )
    table.reject(level == np.inf, lambda _: f"{name} is infinite. Correct it or drop the row.")

    stated = np.full(len(table), np.nan if isinstance(lod, str) else lod)
    tested = marked | ~np.isnan(values)
    if isinstance(lod, str):
        limits = table.numbers(lod)
        limits = np.where(np.isnan(limits) & marked, values, limits)
        table.reject(
            tested & ~scale.allows(limits),
            lambda row: (
                f"{lod} is {'empty' if np.isnan(limits[row]) else limits[row]}, which is no "
                f"limit on the {scale.name} scale. Give the assay's limit for every test."
            ),
        )
        stated = scale.level(limits)
    limit = np.where(marked, np.fmax(level, stated), stated)
    hidden = marked | at_or_below(level, limit + _LOGGED_ROUND_OFF)
    return Results(np.where(hidden, limit, level), limit, stated)


def refuse_disguised_non_detects(
    table: Table, name: str, results: Results, times: np.ndarray, subjects: np.ndarray
) -> None:
    """`subjects` numbers them across all groups, and `times` is NaN on rows that are no test."""
    blank, excess = np.isnan(results.level) & ~np.isnan(times), results.level - results.limit
    highest = np.fmax.reduce(results.limit)  # a level of 0 is no natural end, so keep clear of it
    refuse_hidden_non_detects(table, name, results.level - highest, results.limit - highest, blank)
    if not blank.any():
        return
    # Few readings cannot show a cut. But blanks where curves run into the limit can.
    read = pd.Series(np.where(blank, np.nan, times)).groupby(subjects)
    at_an_end = blank & ~((read.transform("min") <= times) & (times <= read.transform("max")))
    rows = pd.DataFrame({"excess": excess, "blank": blank, "at_an_end": at_an_end})
    by_group = rows.groupby(table.group)
    seen = by_group["excess"].agg(["min", "max", "count"])
    blanks, at_ends = by_group["blank"].sum(), by_group["at_an_end"].sum()
    reached = (seen["min"] > 0) & (seen["min"] < 3 * (seen["max"] - seen["min"]) / seen["count"])
    for group in seen.index[reached & (at_ends >= np.maximum(3, 0.75 * blanks))]:
        table.fail(group, blank_non_detects(name, blanks[group]))


def _read_cells(table: Table, name: str, scale: Scale) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's number or NaN, and whether it is marked as a non-detect."""
    if not table.is_text(name):
        return table.numbers(name), np.zeros(len(table), bool)
    text, marker = table.text(name), NON_DETECT
    table.refuse_cells(name, text.str.fullmatch(r"<\s*=?|≤").to_numpy(bool), _REMEDY)
    if scale.name == "ct":
        marker += f"|{_BEYOND_LAST_CYCLE}"
        table.refuse_cells(
            name,
            text.str.match(r"(<\s*=?|≤)\s*[\d.]").to_numpy(bool),
            "A lower Ct is a stronger result, so that is not a non-detect. Write the Ct itself, "
            "or ND or a form such as >40 for a non-detect.",
        )
    return table.marked_numbers(name, marker, _REMEDY)  # type: ignore[return-value]
