"""Reduce an `me()` term's readings to what the likelihood needs from each row."""

import numpy as np

from mismeasure.formulas.expressions import Expression
from mismeasure.regression.formula.parser import Binary, Measured
from mismeasure.regression.structure import Readings, Replication
from mismeasure.tables import cells
from mismeasure.tables.table import Table


def read_measured(term: Measured, table: Table) -> tuple[Readings, Replication]:
    nothing = np.full(len(table), np.nan)
    limit = term.lod.numbers(table) if term.lod else nothing
    truth = term.reference.numbers(table) if term.reference else nothing
    recorded, limit = _recorded(term, table, limit)
    below = recorded <= limit
    if term.error == "multiplicative":
        # A non-detect may be recorded as 0, and then counts at its limit.
        recorded = _logged(term, table, np.where(below & (recorded <= 0), limit, recorded))
        truth, limit = _logged(term, table, truth), _logged(term, table, limit)

    present, validated = ~np.isnan(recorded), ~np.isnan(truth)
    detected = present & ~below
    count, unit = detected.sum(axis=0), _unit_variance(term, table, present.any(axis=0))
    mean = np.sum(recorded, axis=0, where=detected) / np.maximum(count, 1)
    readings = Readings(
        best=np.where(validated, truth, mean),
        seen=validated | (count > 0),
        noise=np.where(validated | (count == 0), 0, unit / np.maximum(count, 1)),
    )
    if term.lod:
        table.reject(
            below.any(axis=0) & (unit == 0),
            lambda row: f"{term.name} is a non-detect with sd=0. Give it a positive error SD.",
        )
        readings = readings._replace(
            non_detects=below.sum(axis=0).astype(float),
            limit=np.nan_to_num(limit),
            unit=np.where(unit > 0, unit, 1),
        )
    informative = float(term.sd is None)  # a known error has nothing left to learn
    total = np.where(present.any(axis=0), present.sum(axis=0), np.nan)
    replication = Replication(
        recorded=np.nan_to_num(np.nansum(recorded, axis=0) / total),
        recorded_noise=unit / total,
        mean=mean,
        compared=informative * count * validated,
        within=informative * np.sum((recorded - mean) ** 2, axis=0, where=detected),
        within_df=informative * np.maximum(count - 1, 0),
    )
    return readings, replication


def _recorded(term: Measured, table: Table, limit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The readings, (replicate, row), with a cell such as <0.3 or ND put at its limit."""
    recorded = []
    for reading in term.readings:
        if not (term.lod and reading.column and table.is_text(reading.column)):
            recorded.append(reading.numbers(table))
            continue
        values, marked = table.marked_numbers(reading.column, cells.NON_DETECT)
        table.refuse_cells(
            reading.column,
            marked & ~np.isnan(values) & ~np.isclose(values, limit, rtol=1e-9, atol=0),
            f"That is not the limit that lod={term.lod} gives. Put each row's limit in a column.",
        )
        table.refuse_cells(reading.column, np.isinf(values), "Correct the value or drop the row.")
        recorded.append(np.where(marked, np.fmax(limit, -np.inf), values))
    stacked = np.array(recorded)
    if term.lod:
        table.reject(
            np.isnan(limit) & ~np.isnan(stacked).all(axis=0),
            lambda row: (
                f"{term.name} has a reading, but its limit {term.lod} is empty. Fill it in."
            ),
        )
    return np.where(np.isinf(stacked), np.nan, stacked), limit


def _logged(term: Measured, table: Table, values: np.ndarray) -> np.ndarray:
    table.reject(
        np.atleast_2d(values <= 0).any(axis=0),
        lambda row: (
            f"{term.name} has a value that is not positive, which multiplicative error cannot "
            "give. Correct it, or mark non-detects with a positive lod=."
        ),
    )
    return np.log(np.where(values > 0, values, np.nan))


def _unit_variance(term: Measured, table: Table, read: np.ndarray) -> np.ndarray:
    """One reading's error variance if it is known, and otherwise 1, to be scaled by τ²."""
    if term.sd is None:
        return np.ones(len(table))
    sd = term.sd.numbers(table)
    table.reject(
        read & ~(sd >= 0),
        lambda row: (
            f"sd={term.sd} of {term.name} is {'empty' if np.isnan(sd[row]) else f'{sd[row]:g}'}. "
            "Each reading needs an error SD of 0 or more."
        ),
    )
    return np.nan_to_num(sd) ** 2


def read_binary(term: Binary, table: Table) -> tuple[np.ndarray, np.ndarray]:
    """The readings and the true values."""

    def flags(expression: Expression | None) -> np.ndarray:
        if expression is None:
            return np.full(len(table), np.nan)
        return expression.flags(table, "a misclassified covariate")

    return flags(term.reading), flags(term.reference)
