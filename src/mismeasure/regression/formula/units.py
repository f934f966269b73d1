"""Rows that belong together: one person's follow-up, and the rows that share unseen values."""

from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

from mismeasure.errors import InputError
from mismeasure.formulas.responses import ROUND_OFF
from mismeasure.regression.formula.columns import Chosen, Columns
from mismeasure.regression.formula.design import first_rows, joint_codes, places_in
from mismeasure.regression.formula.follow_up import refuse_split_follow_up
from mismeasure.regression.formula.levels import read_cells
from mismeasure.regression.formula.parser import Formula
from mismeasure.regression.formula.terms import Discrete, Measured
from mismeasure.tables.table import Table

NEARLY_ALL = 0.8  # of the people with several rows


class Units(NamedTuple):
    """By row of the table."""

    person: np.ndarray | None  # or the random effects' group, if there is one
    is_shared: bool
    entry: np.ndarray | None  # where rows are spells of one person's follow-up

    def leaders(self, table: Table, chosen: Chosen) -> np.ndarray:
        """Among the kept rows, the one that stands for each one's unit: its last."""
        assert self.person is not None
        kept, everyone = chosen.kept, np.arange(len(table))
        codes = np.where(chosen.used, self.person, -1 - everyone)[kept]
        order = np.argsort(-(everyone if self.entry is None else self.entry)[kept], kind="stable")
        leaders = np.empty_like(order)
        leaders[order] = order[first_rows(codes[order])]
        return leaders

    def summarised(self, used: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """(column, used row): each person's mean, or over follow-up their values at the start."""
        assert self.person is not None
        frame, person = pd.DataFrame(columns.T), self.person[used]
        if self.entry is None:
            return frame.groupby(person).transform("mean").to_numpy().T
        order = np.argsort(self.entry[used], kind="stable")
        return frame.iloc[order].groupby(person[order]).transform("first").sort_index().to_numpy().T


def _term_codes(formula: Formula, table: Table, read: Columns) -> list[np.ndarray]:
    """For each term, a number for each distinct set of its readings."""
    found = []
    for term, own in zip(formula.terms, [*read.replicates, *read.categories], strict=True):
        arrays = [row for leaf in jax.tree.leaves(own) for row in np.atleast_2d(leaf)]
        found.append(joint_codes(*arrays, *([read_cells(term.by, table)] if term.by else [])))
    return found


def find_units(
    formula: Formula, table: Table, read: Columns, chosen: Chosen
) -> tuple[Units, Columns, Chosen]:
    """Also the rows, with those of one person joined where they only continue each other."""
    name, effects = formula.roles.id, formula.effects
    person, group = (
        None if each is None else joint_codes(table.group, table.factorise(each)[0])
        for each in (name, effects and effects.grouping)
    )
    is_follow_up = person is not None and formula.outcome.kind in ("Surv", "Interval")
    if person is not None and is_follow_up:
        read, chosen = _join_spells(formula, table, read, chosen, person, group)
    person = group if person is None else person
    is_shared = person is not None and _shares_readings(formula, table, read, chosen.used, person)
    if read.response.entry is not None and formula.terms and not (name or is_shared):
        values = [row for each in read.replicates for row in (*each.values, each.truth)]
        values += [row for each in read.categories for row in each[:2]]
        refuse_split_follow_up(table, read.response, values, chosen.used)
    if person is not None and is_shared:
        _refuse_unserved(formula, read, person, group)
        # A person's readings count once, so a row that would only repeat them is left out.
        repeats = np.isin(person, person[chosen.used]) | ~_is_first(person, chosen.kept)
        chosen, group = chosen._replace(kept=chosen.used | (chosen.kept & ~repeats)), person
    if group is not None and (weights := read.survey.weights) is not None:
        own = np.where(chosen.used, group, -1)
        table.reject(
            chosen.used & ~np.isclose(weights, weights[first_rows(own)]),
            lambda _: (
                f"{formula.roles.weights} differs from that of the same group's other rows. Rows "
                "that share random effects or true values need one weight. Or drop those, and give "
                "cluster=."
            ),
        )
    entry = read.response.entry if is_follow_up else None
    return Units(person if group is None else group, is_shared, entry), read, chosen


def _is_first(codes: np.ndarray, among: np.ndarray) -> np.ndarray:
    return among & (places_in(np.where(among, codes, -1)) == 0)


def _join_spells(
    formula: Formula,
    table: Table,
    read: Columns,
    chosen: Chosen,
    person: np.ndarray,
    group: np.ndarray | None,
) -> tuple[Columns, Chosen]:
    """So splitting follow-up changes nothing at all. Rows that overlap are refused."""
    response, rows, name = read.response, np.flatnonzero(chosen.used), formula.roles.id
    if response.entry is None:
        table.reject(
            chosen.used
            & ~_is_first(person, chosen.used)
            & (group is None)
            & (not formula.roles.cluster),
            lambda _: (
                f"follow-up overlaps an earlier row of the same {name}, since both start at 0. "
                f"Give each row's start as entry=, or for separate times give cluster={name!r}."
            ),
        )
        return read, chosen
    rows = rows[np.lexsort((response.entry[rows], person[rows]))]
    before, after = rows[:-1], rows[1:]
    exits = np.where(response.upper < np.inf, response.upper, response.lower)[before]
    meets = np.isclose(exits, response.entry[after], rtol=ROUND_OFF, atol=ROUND_OFF)
    same, overlaps = person[before] == person[after], np.zeros(len(table), bool)
    overlaps[after] = same & (response.entry[after] < exits) & ~meets
    table.reject(
        overlaps,
        lambda _: (
            f"follow-up overlaps another row of the same {name}. One person's rows must cover "
            "separate times."
        ),
    )
    others = [each for each in (read.offset, group, *read.survey) if each is not None]
    columns = [column for _, column in read.covariates.items()]
    alike = joint_codes(person, *columns, *others, *_term_codes(formula, table, read))
    continued = meets & (alike[before] == alike[after]) & (response.upper[before] == np.inf)
    starts = np.maximum.accumulate(np.arange(len(rows)) * np.append(True, ~continued))
    entry, joined = response.entry.copy(), np.isin(np.arange(len(table)), before[continued])
    entry[rows] = entry[rows[starts]]
    chosen = chosen._replace(used=chosen.used & ~joined, kept=chosen.kept & ~joined)
    return read._replace(response=response._replace(entry=entry)), chosen


def _shares_readings(
    formula: Formula, table: Table, read: Columns, used: np.ndarray, person: np.ndarray
) -> bool:
    """Whether each covariate's readings are the same on all of each person's rows."""
    own = np.where(used, person, -1)
    later, first = used & ~_is_first(person, used), first_rows(own)
    if not later.any():
        return False
    shared, separate = list[str](), list[str]()
    for term, codes in zip(formula.terms, _term_codes(formula, table, read), strict=True):
        if term.of_outcome:
            continue
        differs = later & (codes != codes[first])
        (separate if differs.any() else shared).append(term.name)
        if isinstance(term, Measured) and not term.is_missing and differs.any():
            is_read = read.replicates[formula.measured.index(term)].detected.any(axis=0)
            steady = np.setdiff1d(person[later & is_read], person[differs])
            if len(steady) > NEARLY_ALL * len(np.unique(person[later & (is_read | differs)])):
                table.reject(
                    differs,
                    lambda _, name=term.name: (  # type: ignore[misc]
                        f"the readings of {name} differ from those on the same person's first row, "
                        "though nearly everyone's are the same on all their rows. Make them agree."
                    ),
                )
    if shared and separate:
        raise InputError(
            f"{shared[0]!r} has one true value for each person, and {separate[0]!r} one for each "
            "row. The two kinds cannot stand in one formula."
        )
    return bool(shared)


def _refuse_unserved(
    formula: Formula, read: Columns, person: np.ndarray, group: np.ndarray | None
) -> None:
    unserved = {
        "counts=": read.survey.counts is not None,
        "a misclassified outcome": isinstance(formula.outcome_term, Discrete),
        "an error that depends on the outcome": any(map(formula.on_outcome, formula.terms)),
        "random effects of another grouping, which would be nested": group is not None
        and not np.array_equal(group, person),
    }
    for what in filter(unserved.get, unserved):
        raise InputError(f"One true value for each person cannot stand beside {what}.")
