"""Groups of rows with parameters of their own: the levels of `by=`, and `strata()`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from mismeasure.errors import InputError
from mismeasure.formulas.categories import label_of, without_c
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
        return [f"{self.by}={label_of(each)}" for each in self.labels]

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


class Strata(NamedTuple):
    expressions: tuple[Expression, ...]
    labels: pd.MultiIndex

    @classmethod
    def learn(cls, expressions: tuple[Expression, ...], frame: pd.DataFrame) -> "Strata | None":
        if not expressions:
            return None
        return cls(expressions, _combinations(expressions, frame).unique().sort_values())

    @property
    def names(self) -> list[str]:
        shown = [str(without_c(each)) for each in self.expressions]
        return [
            ", ".join(f"{name}={label_of(x)}" for name, x in zip(shown, labels, strict=True))
            for labels in self.labels
        ]

    def of(self, frame: pd.DataFrame) -> np.ndarray:
        """Each row's number."""
        own = _combinations(self.expressions, frame)
        if ((places := self.labels.get_indexer(own)) < 0).any():
            [name] = self._replace(labels=own[[places.argmin()]]).names
            raise InputError(f"The fit has no stratum {name}.")
        return places


def _combinations(expressions: Sequence[Expression], frame: pd.DataFrame) -> pd.MultiIndex:
    return pd.MultiIndex.from_arrays([np.asarray(without_c(x).apply(frame)) for x in expressions])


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
    """Those of the `candidates` whose effect on the readings each level's validation rows show.

    There are none if most of those rows lack the covariates, or if they are too few.
    """
    shown = own.paired & described
    if 2 * shown.sum() <= own.paired.sum():
        return ()
    design = np.vstack([np.ones(len(shown)), own.truth])[:, shown]
    kept: list[int] = []
    members = np.ones((1, shown.sum()), bool) if own.level is None else own.level[:, shown]
    for column in candidates:
        wider = np.vstack([design, columns[column, shown]])
        if not any(dependent(wider[None], each[None])[0, -1] for each in members):
            design, kept = wider, [*kept, column]
    return tuple(kept) if shown.sum() >= groups * len(members) * (4 + len(kept)) else ()
