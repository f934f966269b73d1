"""Read an `me()`, `mc()` or `mi()` term's columns."""

import numpy as np

from mismeasure.formulas.categories import numbered
from mismeasure.formulas.expressions import Expression
from mismeasure.regression.dataset import Categories, Replicates
from mismeasure.regression.formula.terms import Discrete, Measured
from mismeasure.tables import cells, limits
from mismeasure.tables.table import Table


def read_measured(term: Measured, table: Table, fitting: bool = True) -> Replicates:
    """Only rows for `fitting` are many and representative enough to show hidden non-detects."""
    xp = table.xp
    nothing, part = xp.full(len(table), np.nan), term.part()
    limit = term.lod.numbers(table) if term.lod else nothing
    truth = term.reference.numbers(table) if term.reference else nothing
    recorded = _recorded(term, table, limit)
    below = limits.at_or_below(recorded, limit) if term.lod else xp.zeros(recorded.shape, bool)
    # Where the error allows no 0, a non-detect that is recorded as 0 counts at its limit.
    recorded = xp.where(below & xp.isnan(part.latent(recorded)), limit, recorded)
    given = xp.vstack([recorded, truth, limit])
    latent = part.latent(given)
    table.reject(
        (xp.isnan(latent) & ~xp.isnan(given)).any(axis=0),
        lambda row: (
            f"{term.name} has a value that is not positive, which {part.name} error cannot give. "
            "Correct it, or mark non-detects with a positive lod=."
        ),
    )
    recorded, (truth, limit) = latent[:-2], latent[-2:]
    present = ~xp.isnan(recorded)
    unit = _unit_variance(term, table, present.any(axis=0))
    if term.lod and not part.is_exact:
        table.reject(
            below.any(axis=0) & (unit == 0),
            lambda row: (
                f"{term.name} is a non-detect with sd=0. Give it a positive error SD, or "
                "write sd=0 for every row."
            ),
        )
    if term.lod and fitting:
        shown = xp.where(below, limit, recorded)
        limits.refuse_hidden_non_detects(table, term.name, shown, limit, ~present)
    return Replicates(
        values=xp.where(present, recorded, 0),
        present=present,
        detected=present & ~below,
        truth=xp.nan_to_num(truth),
        validated=~xp.isnan(truth),
        unit=unit,
        limit=xp.nan_to_num(limit) if term.lod else None,
    )


def _recorded(term: Measured, table: Table, limit: np.ndarray) -> np.ndarray:
    """The readings, (replicate, row), with a cell such as <0.3 or ND put at its limit."""
    xp, recorded = table.xp, []
    for reading in term.readings:
        if not (term.lod and reading.column and table.is_text(reading.column)):
            recorded.append(reading.numbers(table))
            continue
        values, marked = table.marked_numbers(reading.column, cells.NON_DETECT)
        same = limits.at_or_below(values, limit) & limits.at_or_below(limit, values)
        table.refuse_cells(
            reading.column,
            marked & ~xp.isnan(values) & ~same,
            f"That is not the limit that lod={term.lod} gives. Put each row's limit in a column.",
        )
        table.refuse_cells(reading.column, xp.isinf(values), "Correct the value or drop the row.")
        recorded.append(xp.where(marked, xp.fmax(limit, -np.inf), values))
    stacked = xp.array(recorded)
    if term.lod:
        table.reject(
            xp.isnan(limit) & ~xp.isnan(stacked).all(axis=0),
            lambda row: (
                f"{term.name} has a reading, but its limit {term.lod} is empty. Fill it in."
            ),
        )
        stacked[xp.isinf(stacked)] = np.nan
    return stacked


def _unit_variance(term: Measured, table: Table, read: np.ndarray) -> np.ndarray:
    """One reading's error variance if it is known, and otherwise 1, to be scaled by τ²."""
    xp = table.xp
    if term.sd is None:
        return xp.ones(len(table))
    sd = term.sd.numbers(table)
    table.reject(
        read & ~(sd >= 0),
        lambda row: (
            f"sd={term.sd} of {term.name} is {'empty' if xp.isnan(sd[row]) else f'{sd[row]:g}'}. "
            "Each reading needs an error SD of 0 or more."
        ),
    )
    return xp.nan_to_num(sd) ** 2


def read_category(term: Discrete, expression: Expression | None, table: Table) -> np.ndarray:
    if expression is None:
        return table.xp.full(len(table), np.nan)
    if term.labels:
        return numbered(expression, term.labels, table)
    role = f"a misclassified {'outcome' if term.of_outcome else 'covariate'}"
    return expression.flags(table, role if term.reference else f"{role} with no reference=")


def read_discrete(term: Discrete, table: Table) -> Categories:
    reading, xp = read_category(term, term.reading, table), table.xp
    truth = reading if term.is_missing else read_category(term, term.reference, table)
    if not term.by_row:
        return Categories(reading, truth)
    known = xp.stack(
        [
            each.numbers(table) if isinstance(each, Expression) else xp.full(len(table), each)
            for each in (term.sensitivity, term.specificity)
        ]
    )
    possible = (known > 0).all(axis=0) & (known <= 1).all(axis=0) & (known.sum(axis=0) > 1)
    table.reject(
        ~possible & ~xp.isnan(reading),
        lambda row: (
            f"the sensitivity and specificity of {term.name} are {known[0, row]:g} and "
            f"{known[1, row]:g}. Each is a probability, and they must sum to more than 1."
        ),
    )
    return Categories(reading, truth, known=xp.where(possible, known, 0.75))
