"""Counts, and a survey's weights, clusters and strata."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from mismeasure.regression.dataset import Sampling
from mismeasure.regression.formula.parser import Roles
from mismeasure.tables.codes import CODES
from mismeasure.tables.table import Table


def joint_codes(*codes: np.ndarray) -> np.ndarray:
    """A number for each combination of these, from 0 in the order that they first appear."""
    joint = np.zeros(len(codes[0]), int)
    for each in codes:
        own, distinct = pd.factorize(each, use_na_sentinel=False)
        joint = pd.factorize(joint * len(distinct) + own)[0]
    return joint


def first_rows(codes: np.ndarray) -> np.ndarray:
    """For each row, the first that has its code."""
    _, first, inverse = np.unique(codes, return_index=True, return_inverse=True)
    return first[inverse]


def places_in(group: np.ndarray) -> np.ndarray:
    """Each row's place in its own data set."""
    return pd.Series(group).groupby(group).cumcount().to_numpy()


class SurveyColumns(NamedTuple):
    """By row of the table. What was not given is None."""

    counts: np.ndarray | None
    weights: np.ndarray | None
    cluster: np.ndarray | None
    stratum: np.ndarray | None

    @classmethod
    def of(cls, roles: Roles, table: Table) -> Self:
        def sizes(name: str | None, what: str, step: float) -> np.ndarray | None:
            if name is None:
                return None
            values = table.numbers(name, CODES)
            with np.errstate(invalid="ignore"):
                bad = ~((values >= 0) & (values < np.inf)) | (values % 1 * step > 0)
            table.reject(
                bad,
                lambda row: (
                    f"{name} is {'empty' if np.isnan(values[row]) else f'{values[row]:g}'}, but "
                    f"{what}. To leave the row out, write 0."
                ),
            )
            return np.where(bad, 0, values)

        return cls(
            sizes(roles.counts, "a count is a whole number, 0 or more", 1),
            sizes(roles.weights, "a weight is a number, 0 or more", 0),
            *(name and table.factorise(name)[0] for name in (roles.cluster, roles.strata)),  # type: ignore[arg-type]
        )

    def stand_for_none(self, rows: int) -> np.ndarray:
        return np.any([np.zeros(rows), *(x == 0 for x in self[:2] if x is not None)], axis=0)

    def scaled_weights(
        self, table: Table, positions: np.ndarray, leads: np.ndarray
    ) -> np.ndarray | None:
        """For the rows that are kept, with a mean of 1 over each data set's units."""
        if self.weights is None:
            return None
        weights, group = self.weights[positions], table.group[positions]
        counts = leads * (1 if self.counts is None else self.counts[positions])
        sizes, totals = (np.bincount(group, counts * each)[group] for each in (1, weights))
        return weights * sizes / totals

    def sampling(
        self, roles: Roles, table: Table, positions: np.ndarray, unit: np.ndarray | None
    ) -> Sampling:
        """With no `cluster`, each `unit` is one, or else each row. They are nested in strata."""
        everyone = np.arange(len(table))
        stratum = joint_codes(table.group, 0 * everyone if self.stratum is None else self.stratum)
        own = next(each for each in (self.cluster, unit, everyone) if each is not None)
        cluster = joint_codes(stratum, own)
        copies = self.counts if self.counts is not None and own is everyone else np.ones(len(own))
        if unit is not None:
            table.reject(
                cluster != cluster[first_rows(unit)],
                lambda _: (
                    "the cluster or stratum is not that of the same person's or group's other "
                    "rows. Each must lie within one cluster."
                ),
            )
        clusters = np.bincount(stratum, copies * (first_rows(cluster) == everyone))[stratum]
        lonely, kept = clusters < 2, np.isin(everyone, positions)
        table.reject(
            lonely & kept,
            lambda row: (
                f"the stratum {roles.strata} = {table.columns[roles.strata].iloc[row]} has one "
                "cluster, so nothing shows its variance. Merge it with a stratum like it."
                if roles.strata
                else "all rows are in a single cluster, so nothing shows how clusters differ."
            ),
        )
        group, places = table.group[positions], places_in(table.group[positions])
        firsts = [first_rows(each[positions]) for each in (cluster, stratum)]
        new_cluster, new_stratum = (each == np.arange(len(each)) for each in firsts)
        df = np.bincount(group, new_cluster * copies[positions] - new_stratum)[group]
        own_cluster, own_stratum = (places[each] for each in firsts)
        return Sampling(
            own_cluster, own_stratum, clusters[positions], copies[positions], df.clip(1)
        )
