"""Read the times of tests: numbers, durations, or dates however they are written."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from mismeasure.tables import cells
from mismeasure.tables.table import Table

_DAY = pd.Timedelta(days=1)
_EPOCH = pd.Timestamp("1970-01-01")
_ISO = "Write dates with the year first, as in 2021-03-04."
# Three numbers of which the first is no full year, and perhaps a time of day.
_SHORT_DATE = r"^(\d{1,2})[/.-] ?(\d{1,2})[/.-] ?(\d{4}|\d{2})((?:[ T,].*)?)$"
_YEAR_FIRST = r"\d{4}[/.-]\d{1,2}[/.-]\d{1,2}([ T].*)?"
_NAMED_MONTH = (
    r"(?i)(?=.*(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))(\D*\d{1,4}(?!\d)){2,}.*"
)
_ORDERS = {"day first": (2, 1, 0), "month first": (2, 0, 1), "year first": (0, 1, 2)}


class Times(NamedTuple):
    values: np.ndarray  # NaN where empty; dates are days since 1970
    are_dates: bool = False
    unit: str = ""


def as_dates(days: np.ndarray) -> pd.DatetimeIndex:
    return (_EPOCH + pd.to_timedelta(days, unit="D")).round("s")


def read_times(table: Table, name: str) -> Times:
    column = table.columns[name]
    if column.dtype.kind == "m":
        return Times((pd.to_timedelta(column) / _DAY).to_numpy(float, na_value=np.nan), unit="days")
    if column.dtype.kind == "M":
        return _since_epoch(column)
    if table.is_text(name):
        text = table.text(name)
        text = text.mask(text.str.lower().isin([*cells.MISSING_NUMBER, "nat"]), "")
        short = text.str.fullmatch(_SHORT_DATE)
        dated = short | text.str.fullmatch(_YEAR_FIRST) | _has_named_month(text)
        if dated.any() and 2 * dated.sum() >= (text != "").sum():
            if short.any():
                text = text.mask(short, _put_year_first(table, name, text.where(short, "")))
            dates = _parse(text.where(dated, ""))
            bad = ((text != "") & dates.isna()).to_numpy(bool)
            table.refuse_cells(name, bad, f"That is not a date, as the others are. {_ISO}")
            return _since_epoch(dates)
    numbers = table.numbers(name)
    table.reject(np.isinf(numbers), lambda _: f"{name} is infinite. Correct it or drop the row.")
    _refuse_packed_dates(table, name, numbers)
    return Times(np.where(np.isinf(numbers), np.nan, numbers))


def _has_named_month(text: pd.Series) -> pd.Series:
    # Look-ahead needs Python's own regular expressions, which object columns use.
    return text.astype(object).str.fullmatch(_NAMED_MONTH).astype(bool)


def _parse(text: pd.Series) -> pd.Series:
    with warnings.catch_warnings(action="ignore"):  # what cannot be read is refused by row
        return pd.to_datetime(text, format="mixed", errors="coerce", utc=True)


def _since_epoch(dates: pd.Series) -> Times:
    days = (pd.to_datetime(dates, utc=True).dt.tz_localize(None) - _EPOCH) / _DAY
    return Times(days.to_numpy(float, na_value=np.nan), True, "days")


def _put_year_first(table: Table, name: str, text: pd.Series) -> pd.Series:
    """Dates such as 25/03/2021 in ISO form, if only one order of their parts fits them all."""
    parts, given = text.str.extract(_SHORT_DATE).fillna(""), (text != "").to_numpy(bool)
    readings, failures = {}, {}
    for order, (year, month, day) in _ORDERS.items():
        if order == "year first" and (parts[2].str.len() == 4).any():
            continue
        years = parts[year].str.zfill(2).str.replace(r"^(\d\d)$", r"20\1", regex=True)
        date = years + "-" + parts[month].str.zfill(2) + "-" + parts[day].str.zfill(2)
        readings[order] = date
        dates = pd.to_datetime(date, format="%Y-%m-%d", errors="coerce")
        failures[order] = given & dates.isna().to_numpy()
    first, *others = sorted(readings, key=lambda order: failures[order].sum())
    table.refuse_cells(name, failures[first], f"That is not a date with the {first}. {_ISO}")
    for other in others:
        if not failures[other].any():
            table.refuse_cells(
                name,
                given & (readings[first] != readings[other]).to_numpy(bool),
                f"That date is ambiguous: it could have the {first} or the {other}, and no other "
                f"date in the column settles it. {_ISO}",
            )
    return readings[first] + parts[3]


def _refuse_packed_dates(table: Table, name: str, numbers: np.ndarray) -> None:
    """Read as a number, 20210301 would come 73 days after 20210228."""
    known = numbers[~np.isnan(numbers)]
    if len(known) and ((known > 19000000) & (known < 21000000) & (known % 1 == 0)).all():
        text = pd.Series(known.astype(int).astype(str))
        if pd.to_datetime(text, format="%Y%m%d", errors="coerce").notna().all():
            table.refuse_cells(name, ~np.isnan(numbers), f"That looks like a date. {_ISO}")
