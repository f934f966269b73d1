"""Read the times of tests: numbers, durations or dates."""

import functools
from typing import NamedTuple

import numpy as np
import pandas as pd

from mismeasure.tables.dates import refuse_packed_dates
from mismeasure.tables.table import Table


class Times(NamedTuple):
    values: np.ndarray  # NaN where empty; dates are days since 1970
    are_dates: bool = False
    unit: str = ""


def as_dates(days: np.ndarray) -> pd.DatetimeIndex:
    return pd.to_datetime(days, unit="D").round("s")


def read_times(table: Table, name: str) -> Times:
    if table.holds_dates(name):
        return Times(table.days(name), True, "days")
    numbers = table.numbers(name)
    table.reject(np.isinf(numbers), lambda _: f"{name} is infinite. Correct it or drop the row.")
    refuse_packed_dates(numbers, functools.partial(table.refuse_cells, name))
    unit = "days" if table.columns[name].dtype.kind == "m" else ""
    return Times(np.where(np.isinf(numbers), np.nan, numbers), unit=unit)
