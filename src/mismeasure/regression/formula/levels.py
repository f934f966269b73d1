"""What an error may depend on: the levels of its `by=` column, and the covariates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from mismeasure.errors import InputError
from mismeasure.formulas.expressions import Expression
from mismeasure.regression.dataset import Replicates
from mismeasure.regression.least_squares import dependent
from mismeasure.tables.table import Table

MOST_LEVELS = 20


class Levels(NamedTuple):
    by: Expression
    labels: pd.Index

    @property
    def names(self) -> list[str]:
        shown = (f"{each:g}" if isinstance(each, float) else each for each in self.labels)
        return [f"{self.by}={each}" for each in shown]

    @classmethod
    def learn(
        cls, by: Expression, table: Table, used: np.ndarray, outcome: np.ndarray | None
    ) -> "Levels":
        """If `by` is a binary `outcome`, the levels are in the order of its 0 and 1."""
        cells = read_cells(by, table)[used]
        labels = pd.Index(cells.unique().tolist()).sort_values()
        if outcome is not None:
            labels = pd.Index(cells.groupby(outcome[used]).first().tolist())
        if not 1 < len(labels) <= MOST_LEVELS:
            raise InputError(
                f"by={by} must have from 2 to {MOST_LEVELS} levels, and has {len(labels):,}. For "
                "an error that differs on every row, give its SD as sd=column."
            )
        return cls(by, labels)

    def members(self, table: Table) -> np.ndarray:
        """(level, row). A row whose cell is empty, or is none of the levels, is in none."""
        places = self.labels.get_indexer(pd.Index(read_cells(self.by, table).astype(object)))
        return places == np.arange(len(self.labels))[:, None]


def read_cells(by: Expression, table: Table) -> pd.Series:
    if by.column and table.is_text(by.column):
        return table.values(by.column)
    return pd.Series(by.numbers(table))


def calibration_covariates(
    candidates: Sequence[int],
    columns: np.ndarray,
    own: Replicates,
    described: np.ndarray,
    groups: int,
) -> tuple[int, ...]:
    """Those of the `candidates` whose effect on the readings the validation rows can show.

    There are none if most of those rows lack the covariates, or if they are too few.
    """
    shown = own.paired & described
    if 2 * shown.sum() <= own.paired.sum():
        return ()
    design = np.vstack([np.ones(len(shown)), own.truth])[:, shown]
    kept: list[int] = []
    for column in candidates:
        wider = np.vstack([design, columns[column, shown]])
        if not dependent(wider[None], np.ones((1, shown.sum()), bool))[0, -1]:
            design, kept = wider, [*kept, column]
    levels = 1 if own.level is None else len(own.level)
    return tuple(kept) if shown.sum() >= groups * levels * (4 + len(kept)) else ()
