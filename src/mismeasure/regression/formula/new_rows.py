"""Rows to predict for, encoded as the fitted ones were."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from mismeasure.errors import InputError
from mismeasure.laws import Response
from mismeasure.regression.dataset import Categories, Rows
from mismeasure.regression.formula.encoded import Encoded
from mismeasure.regression.formula.padding import at_rows
from mismeasure.regression.formula.readings import read_binary, read_measured
from mismeasure.regression.structure import Structure
from mismeasure.tables.table import Table


class NewRows(NamedTuple):
    labels: pd.DataFrame  # the columns that were given
    complete: np.ndarray  # the rows that `rows` holds; the others have a missing value
    structure: Structure
    rows: Rows


def read_new_rows(
    encoded: Encoded, data: object, given: str | None, as_recorded: bool = False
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
        optional=[*formula.reading_columns, *formula.latent_names],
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
    structure, replicates, categories, known = layout.structure, [], None, []
    gaps = [frame.isna().any(axis=1).to_numpy(bool)]
    if given == "truth":
        known = [table.numbers_or_truth(name) for name in formula.latent_names]
        for part in structure.measurements:
            known[part.term] = part.latent(known[part.term])
    else:
        replicates = [read_measured(term, table, fitting=False) for term in formula.measured]
        categories = read_binary(formula.binary, table) if formula.binary else None
        if as_recorded:
            known = [np.where(each.is_read, each.recorded, np.nan) for each in replicates]
            known += [categories.reading] if categories else []
        for j, levels in () if as_recorded else layout.by.items():
            level = levels.members(table)
            if formula.on_outcome(formula.terms[j]):  # which is summed over
                level = np.ones_like(level)
            gaps.append(~level.any(axis=0))
            if j < len(replicates):
                replicates[j] = replicates[j]._replace(level=level)
            elif categories:
                categories = categories._replace(level=level)
    readings = [
        part.reduce(own) for part, own in zip(structure.measurements, replicates, strict=False)
    ]
    gaps += [~own.seen for j, own in enumerate(readings) if j not in structure.exposure.modelled]
    complete = ~np.any(gaps + [np.isnan(x) for x in [*known, offset] if x is not None], axis=0)
    if not complete.any():
        raise InputError("Every new row has a missing value.")

    labels = pd.DataFrame(
        {n: c.to_numpy() for n, c in table.columns.items() if n not in table.absent}, table.index
    )
    frame, kept = frame[complete], np.flatnonzero(complete)
    offset, readings, categories, known = at_rows((offset, readings, categories, known), kept)
    columns = layout.columns(frame)
    if formula.binary:
        categories = categories or Categories(None, None, None)
        categories = categories._replace(change=layout.columns(frame, binary=1.0) - columns)
    used, response = np.ones(len(frame), bool), Response(np.zeros(len(frame)))
    rows = Rows(used, columns, response, offset, tuple(readings), categories, layout.curves)
    if not known and formula.terms:
        return NewRows(labels, complete, structure, rows)
    design = structure.design(rows.given(known[-1]) if known else rows, known)
    return NewRows(labels, complete, structure.exact(), Rows(used, design, response, offset))
