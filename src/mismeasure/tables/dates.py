"""Read dates, however they are written, as days since 1970."""

import re
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd

from mismeasure.errors import InputError
from mismeasure.tables import cells

DAY = pd.Timedelta(days=1)
_EPOCH = pd.Timestamp("1970-01-01")
_ISO = "Write dates with the year first, as in 2021-03-04."
# Three numbers of which the first is no full year, and perhaps a time of day.
_SHORT_DATE = r"^(\d{1,2})[/.-] ?(\d{1,2})[/.-] ?(\d{4}|\d{2})((?:[ T,].*)?)$"
_YEAR_FIRST = r"\d{4}[/.-]\d{1,2}[/.-]\d{1,2}([ T].*)?"
_MONTH = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    "|(nov|dec)(ember)?"
)
_NAMED_MONTH = rf"(?i)(^|[^a-z])({_MONTH})([^a-z]|$)"
_ORDERS = {"day first": (2, 1, 0), "month first": (2, 0, 1), "year first": (0, 1, 2)}

Refuse = Callable[[np.ndarray, str], None]  # takes the bad rows and the remedy


def not_numbers(name: str) -> InputError:
    return InputError(
        f"Column {name!r} holds dates. For days, subtract another column of dates, as in "
        f"I({name} - start), or one date, as in I({name} - '2020-01-01'). For categories, write "
        f"C({name})."
    )


def _given(text: pd.Series) -> pd.Series:
    return text.mask(text.str.lower().isin([*cells.MISSING_NUMBER, "nat"]), "")


def _dated(text: pd.Series) -> pd.Series:
    named = (text.str.count(_NAMED_MONTH) > 0) & text.str.contains(r"\d\D+\d")
    return named | text.str.fullmatch(_SHORT_DATE) | text.str.fullmatch(_YEAR_FIRST)


def is_date(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(_YEAR_FIRST, value))


def are_dates(text: pd.Series) -> bool:
    """Whether most of the first cells are, in any order of day and month."""
    sample = _given(text[text != ""].head(200))
    dated = sample[_dated(sample)]
    return 2 * len(dated) >= (sample != "").sum() > 0 and bool(_parse(dated.head()).notna().any())


def since_epoch(dates: pd.Series) -> np.ndarray:
    days = (pd.to_datetime(dates, utc=True).dt.tz_localize(None) - _EPOCH) / DAY
    return days.to_numpy(float, na_value=np.nan)


def read_dates(text: pd.Series, refuse: Refuse) -> np.ndarray:
    text = _given(text)
    short, dated = text.str.fullmatch(_SHORT_DATE), _dated(text)
    two_digit = ~text.str.contains(r"\d{4}")
    if short.any():
        text = text.mask(short, _put_year_first(text.where(short, ""), refuse))
    dates = _parse(text.where(dated, ""))
    bad = ((text != "") & dates.isna()).to_numpy(bool)
    refuse(bad, f"That is not a date, as the others are. {_ISO}")
    future = two_digit & (dates > pd.Timestamp.now("UTC"))  # a birth on 25/03/65
    refuse(future.to_numpy(bool), f"Its century is unclear. {_ISO}")
    return since_epoch(dates)


def _parse(text: pd.Series) -> pd.Series:
    with warnings.catch_warnings(action="ignore"):  # what cannot be read is refused by row
        return pd.to_datetime(text, format="mixed", errors="coerce", utc=True)


def _put_year_first(text: pd.Series, refuse: Refuse) -> pd.Series:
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
    refuse(failures[first], f"That is not a date with the {first}. {_ISO}")
    for other in others:
        if not failures[other].any():
            refuse(
                given & (readings[first] != readings[other]).to_numpy(bool),
                f"That date is ambiguous: it could have the {first} or the {other}, and no other "
                f"date in the column settles it. {_ISO}",
            )
    return readings[first] + parts[3]


def refuse_packed_dates(numbers: np.ndarray, refuse: Refuse) -> None:
    """Read as a number, 20210301 would come 73 days after 20210228."""
    known = numbers[~np.isnan(numbers)]
    if len(known) and known.min() > 19000000 and known.max() < 21000000 and not any(known % 1):
        text = pd.Series(known.astype(int).astype(str))
        if pd.to_datetime(text, format="%Y%m%d", errors="coerce").notna().all():
            refuse(~np.isnan(numbers), f"That looks like a date. {_ISO}")
