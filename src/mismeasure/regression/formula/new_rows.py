"""Rows to predict for, encoded as the fitted ones were."""

from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from mismeasure.engine.batching import take
from mismeasure.errors import InputError
from mismeasure.laws import Response
from mismeasure.regression.formula.design import Layout
from mismeasure.regression.formula.readings import read_binary, read_measured
from mismeasure.regression.structure import Misclassified, Rows, Structure, design_at
from mismeasure.tables.table import Learnt, Table


class NewRows(NamedTuple):
    labels: pd.DataFrame  # the columns that were given
    complete: np.ndarray  # the rows that `rows` holds; the others have a missing value
    structure: Structure
    rows: Rows


def read_new_rows(
    layout: Layout, learnt: Learnt, data: Any, given: str | None, as_recorded: bool = False
) -> NewRows:
    """`given` is "readings" or "truth"; left out, it is whichever the data's columns allow.

    With `as_recorded`, readings stand for the true values, as in a naive fit.
    """
    formula = layout.formula
    if isinstance(data, dict):
        length = max((len(each) for each in data.values() if np.ndim(each)), default=1)
        data = {name: each if np.ndim(each) else [each] * length for name, each in data.items()}
    needed = [*formula.covariates, *(name for each in formula.offsets for name in each.columns)]
    table = Table(
        data, needed, optional=[*formula.reading_columns, *formula.latent_names], learnt=learnt
    )
    unread = set(formula.reading_columns) <= set(table.absent)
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
    measured, binary, known = [], None, []
    if given == "truth":
        known = [table.numbers_or_truth(name) for name in formula.latent_names]
        for j, term in enumerate(formula.measured):
            if term.error == "multiplicative":
                known[j] = np.log(np.where(known[j] > 0, known[j], np.nan))
    else:
        measured = [read_measured(term, table) for term in formula.measured]
        binary = read_binary(formula.binary, table) if formula.binary else None
        if as_recorded:
            known = [each.recorded + 0 * each.recorded_noise for _, each in measured]
            known += [binary[0]] if binary else []
    unassigned = [
        ~r.seen
        for (r, _), t in zip(measured, formula.measured, strict=False)
        if t.error == "berkson"
    ]
    gaps: list[Any] = [
        frame.isna().any(axis=1),
        *unassigned,
        *(np.isnan(x) for x in [*known, offset] if x is not None),
    ]
    complete = ~np.any(gaps, axis=0)
    if not complete.any():
        raise InputError("Every new row has a missing value.")

    labels = pd.DataFrame(
        {n: c.to_numpy() for n, c in table.columns.items() if n not in table.absent}, table.index
    )
    frame = frame[complete]
    columns = layout.columns(frame)
    change = layout.columns(frame, binary=1.0) - columns if formula.binary else None
    rows = Rows(
        used=np.ones(len(frame), bool),
        columns=columns,
        response=Response(np.zeros(len(frame))),
        offset=take(offset, complete),
        readings=tuple(take(readings, complete) for readings, _ in measured),
        misclassified=Misclassified(binary[0][complete], binary[1][complete], change)
        if binary
        else None,
        curves=layout.curves,
    )
    if not known and formula.latent_names:
        return NewRows(labels, complete, layout.structure, rows)
    known = take(known, complete)
    if change is not None:
        rows = rows._replace(columns=columns + known.pop() * change)
    with jax.enable_x64(True):
        design = np.asarray(design_at(layout.structure, rows, known))
    exact = Rows(rows.used, design, rows.response, rows.offset)
    return NewRows(labels, complete, layout.structure.exact(), exact)
