"""Rows to predict for, encoded as the fitted ones were."""

import ast
import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd

from mismeasure.errors import InputError
from mismeasure.formulas.expressions import Column, Expression
from mismeasure.formulas.terms import columns_of
from mismeasure.laws import Response
from mismeasure.regression.dataset import Categories, Replicates, Rows
from mismeasure.regression.formula.encoded import Encoded
from mismeasure.regression.formula.padding import at_rows
from mismeasure.regression.formula.readings import read_category, read_discrete, read_measured
from mismeasure.regression.formula.terms import Measured, Term
from mismeasure.regression.structure import Structure
from mismeasure.tables.table import Table


class NewRows(NamedTuple):
    labels: pd.DataFrame  # the columns that were given
    complete: np.ndarray  # the rows that `rows` holds; the others have a missing value
    structure: Structure
    rows: Rows
    groups: pd.Series | None = None  # each complete row's label, if it was asked for and given


def read_new_rows(
    encoded: Encoded,
    data: object,
    given: str | None,
    as_recorded: bool = False,
    grouping: str | None = None,
) -> NewRows:
    """`given` is "readings" or "truth"; left out, it is whichever the data's columns allow.

    With `as_recorded`, readings stand for the true values, as in a naive fit.
    """
    layout, formula = encoded.layout, encoded.layout.formula
    if isinstance(data, dict):
        length = max((len(each) for each in data.values() if np.ndim(each)), default=1)
        data = {name: each if np.ndim(each) else [each] * length for name, each in data.items()}
    needed = [*formula.covariates, *(name for each in formula.offsets for name in each.columns)]
    table = Table(
        data,
        needed,
        optional=[
            *columns_of(e for t in formula.terms for e in t.expressions),
            *formula.latent_names,
            *filter(None, [grouping]),
        ],
        learnt=encoded.table.learnt,
    )
    unread = set(formula.reading_columns) - set(formula.by_columns) <= set(table.absent)
    given = given or ("truth" if unread else "readings")
    if given == "truth" and (lacking := [n for n in formula.latent_names if n in table.absent]):
        raise InputError(
            f"The new data need a column {lacking[0]!r} of true values"
            + (f", or the readings {', '.join(formula.reading_columns)}." if unread else ".")
        )

    frame = pd.DataFrame(
        {
            name: table.values(name, as_factor=True)
            if name in layout.categorical
            else table.numbers_or_truth(name)
            for name in formula.covariates
        },
        index=pd.RangeIndex(len(table)),
    )
    offset = formula.offset(table)
    structure, terms = layout.structure, [term for term in formula.terms if term.is_covariate]
    replicates, categories, known = list[Replicates](), list[Categories](), []
    gaps = [frame.isna().any(axis=1).to_numpy(bool)]
    if given == "truth":
        known = [_true_values(term, table) for term in terms]
    else:
        replicates = [read_measured(term, table, fitting=False) for term in formula.measured]
        categories = [read_discrete(term, table) for term in formula.discrete]
        if as_recorded:
            known = [np.where(each.is_read, each.recorded, np.nan) for each in replicates]
            known += [each.reading for each in categories]
            known = [x for x, term in zip(known, formula.terms, strict=True) if term.is_covariate]
        for j, levels in () if as_recorded else layout.by.items():
            level = levels.members(table)
            if formula.on_outcome(term := formula.terms[j]) or term.of_outcome:  # it is not needed
                level = np.ones_like(level)
            gaps.append(~level.any(axis=0))
            if (place := j - len(replicates)) < 0:
                replicates[j] = replicates[j]._replace(level=level)
            else:
                categories[place] = categories[place]._replace(level=level)
    readings = [
        part.reduce(own) for part, own in zip(structure.measurements, replicates, strict=False)
    ]
    gaps += [
        ~own.seen
        for part, own in zip(structure.latent, readings, strict=False)
        if not part.is_modelled
    ]
    complete = ~np.any(gaps + [np.isnan(x) for x in [*known, offset] if x is not None], axis=0)
    if not complete.any():
        raise InputError("Every new row has a missing value.")

    labels = pd.DataFrame(
        {n: c.to_numpy() for n, c in table.columns.items() if n not in table.absent}, table.index
    )
    frame, kept = frame[complete], np.flatnonzero(complete)
    offset, readings, categories, known = at_rows((offset, readings, categories, known), kept)
    used, zeros = np.ones(len(frame), bool), np.zeros(len(frame))
    response = Response(zeros, stratum=layout.strata.of(frame) if layout.strata else None)
    exact = Rows(
        used, None, response, offset, effects=layout.effects(frame) if layout.effects else None
    )
    groups = None
    if grouping and grouping not in table.absent:
        groups = table.values(grouping, as_factor=True)[complete]
    if known or not terms:
        count = len(structure.latent)
        columns = layout.columns(frame, [each.astype(int) for each in known[count:]])
        design = structure.design(exact._replace(columns=columns, curves=layout.curves), known)
        return NewRows(labels, complete, structure.exact(), exact._replace(columns=design), groups)
    columns = layout.columns(frame)
    rows = exact._replace(
        columns=columns,
        readings=tuple(readings),
        categories=tuple(categories),
        curves=layout.curves,
        changes=layout.changes(frame, columns),
    )
    return NewRows(labels, complete, dataclasses.replace(structure, is_shared=False), rows, groups)


def _true_values(term: Term, table: Table) -> np.ndarray:
    """Latent values, or the numbers of categories, from the column that has the term's name."""
    if isinstance(term, Measured):
        return term.part().latent(table.numbers_or_truth(term.name))
    return read_category(term, Expression(Column(term.name, ast.Load())), table)
