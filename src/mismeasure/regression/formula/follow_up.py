"""Notice one person's follow-up split into rows, each of which would count the same readings."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mismeasure.formulas.responses import tie_across_rows
from mismeasure.laws import Response
from mismeasure.tables.table import Table

SHUFFLES = 4


def refuse_split_follow_up(
    table: Table, response: Response, readings: Sequence[np.ndarray], used: np.ndarray
) -> None:
    """A row continues another if it enters as that one is censored, and has the same readings.

    Whole-number times and readings also match by chance. So matches are counted, with the row above
    and with any row, beside those that remain when the readings are dealt out again.
    """
    rows = np.flatnonzero(used)
    rows = rows[np.argsort(table.group[rows], kind="stable")]
    group, censored = table.group[rows], response.upper[rows] == np.inf
    times = tie_across_rows(response.lower[rows], response.entry[rows])
    times = pd.factorize((group + 1j * np.nan_to_num(times)).ravel())[0]
    exit_, entry = np.reshape(times, (2, -1))
    if not np.isin(entry, exit_[censored]).any():
        return
    values = pd.DataFrame(np.transpose(readings)[rows])
    person = values.groupby(list(values), dropna=False).ngroup().to_numpy()

    def continuing(order: np.ndarray, person: np.ndarray) -> np.ndarray:
        ends = np.where(censored, exit_ * len(rows) + person, -1)[order]
        starts = (entry * len(rows) + person)[order]
        return np.array([starts == np.roll(ends, 1), np.isin(starts, ends)])

    def counts(matches: np.ndarray) -> np.ndarray:
        return np.array([np.bincount(group, each, len(table.labels)) for each in matches])

    def shuffled(seed: int) -> np.ndarray:
        place = np.arange(len(rows)) - np.searchsorted(group, group)
        return np.lexsort((np.random.default_rng(seed).random(len(rows))[place], group))

    found = continuing(np.arange(len(rows)), person)
    chance = sum(
        counts(continuing(shuffled(2 * k), person[shuffled(2 * k + 1)])) for k in range(SHUFFLES)
    )
    plain = counts(found) > 2 * chance / SHUFFLES + 4 * np.sqrt(chance / SHUFFLES + 1)
    split = np.zeros(len(table), bool)
    split[rows] = (found & plain[:, group]).any(axis=0)
    table.reject(
        split,
        lambda _: (
            "follow-up starts where another row's ends, with the same readings. If these are one "
            "person, their readings and true value would count once for each row. Give the column "
            "that tells people apart as id=, or give each person one row."
        ),
    )
