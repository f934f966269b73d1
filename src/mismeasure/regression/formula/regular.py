"""Encode and check a study's replicates where they lie, after the example of the first few.

A replicate is regular if all its rows are complete and valid, its readings fall into the example's
patterns, and it passes every check. The others are left to `encode`, which can say what is wrong.
"""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import numpy as np

from mismeasure.engine.batching import gather, on_device, padded_length, repeat, take
from mismeasure.errors import InputError
from mismeasure.formulas.responses import says_nothing
from mismeasure.laws import Numbers
from mismeasure.regression.dataset import Dataset, Rows
from mismeasure.regression.estimators.base import Estimator
from mismeasure.regression.formula.columns import Columns
from mismeasure.regression.formula.encoded import Encoded, checks, noise_of
from mismeasure.regression.formula.layout import Layout
from mismeasure.regression.formula.padding import Batch, is_uniform, silence_padding
from mismeasure.regression.formula.parser import Formula
from mismeasure.regression.structure import Structure
from mismeasure.tables.numeric import NumericTable

SIZES = 16  # how many sizes a batch on a device may shrink to, since each is compiled for


@dataclasses.dataclass(frozen=True)
class _Plan:
    """What the example showed. It keys the compiled code, which scenarios therefore share."""

    formula: tuple[str, str]
    structure: Structure
    needs: type[Estimator]
    uniform: tuple[bool, ...]
    layout: Layout = dataclasses.field(compare=False)


def goes_by_row(formula: Formula) -> bool:
    """Whether a row is read, and refused, with no look at the other rows."""
    return not (
        formula.learns
        or formula.by_columns
        or formula.effects
        or any(formula.roles)
        or any(term.is_missing for term in formula.terms)
        or any(term.lod for term in formula.measured)
        or (formula.terms and "entry" in formula.outcome.parts)
        or (formula.covariates and any(t.part().uses_covariates for t in formula.measured))
    )


def encode_regular(
    example: Encoded, data: Mapping[str, Numbers], needs: type[Estimator]
) -> Batch | None:
    """The regular replicates, if there are any. On a device, a few may be there twice."""
    layout, whole = example.layout, example.whole
    headers = {name: str(example.table.columns[name].name) for name in layout.formula.columns}
    columns = {name: data[header] for name, header in headers.items() if header in data}
    if not _serves(example, columns):
        return None
    uniform = tuple(map(is_uniform, whole.rows.readings))
    written = layout.formula.text, str(layout.formula.exposure)
    plan = _Plan(written, layout.structure, needs, uniform, layout)
    kinds = None if whole.pattern is None else noise_of(whole.rows)[:, whole.pattern.argmax(1)]
    shared = jax.tree.map(np.asarray, (whole.priors, whole.stated))
    on_host = isinstance(next(iter(columns.values())), np.ndarray)
    with np.errstate(all="ignore"):
        encode = (functools.partial if on_host else on_device)(_encode, plan)
        try:
            datasets, regular = encode(columns, kinds, *shared)
        except InputError:  # a term needs pandas, or does not trace
            return None
    places, count = np.flatnonzero(regular), len(regular)
    if not places.size:
        return None
    if len(places) < count and on_host:
        datasets = take(datasets, places)
    elif len(places) < count:
        places = np.resize(places, len(places) + (count - len(places)) % max(1, count // SIZES))
        datasets = gather(datasets, places, len(places))
    priors, stated = repeat(shared, len(places))
    return Batch(places, datasets._replace(priors=priors, stated=stated))


def _serves(example: Encoded, columns: Mapping[str, Numbers]) -> bool:
    """Whether the example's layout is that of any replicate, and some are likely to be regular."""
    layout, table = example.layout, example.table
    complete = np.bincount(table.group[example.positions[example.whole.rows.used]])
    return (
        complete.max() * len(table.labels) == len(table)
        and table.by not in layout.formula.columns
        and layout.curves is None
        and layout.structure.outcome.goes_by_row
        and not any(term.labels for term in layout.formula.discrete)
        and all(each.is_arithmetic for each in (layout.outcome, layout.exposure) if each)
        # A narrow float is read as the decimal that it stands for.
        and all(each.dtype == float or each.dtype.kind in "biu" for each in columns.values())
    )


def _encode(
    plan: _Plan, columns: Mapping[str, Numbers], kinds: Numbers, *shared: object
) -> tuple[Dataset, Numbers]:
    """Every replicate without its priors, and whether it is regular.

    `kinds` is the noise of each pattern, (term, pattern).
    """
    first = next(iter(columns.values()))
    xp, (count, rows) = first.__array_namespace__(), first.shape
    length = padded_length(rows)

    def padded(column: Numbers) -> Numbers:
        padding = xp.broadcast_to(column[:, :1], (count, length - rows))
        return xp.concatenate([column, padding], axis=1).astype(float).ravel()

    def by_replicate(array: Numbers) -> Numbers:
        return xp.moveaxis(array.reshape(*array.shape[:-1], count, length), -2, 0)

    table = NumericTable({name: padded(column) for name, column in columns.items()})
    batch = jax.tree.map(by_replicate, _read(plan, table, kinds))
    faulty = by_replicate(table.faulty)
    for own, uniform in zip(batch.rows.readings, plan.uniform, strict=True):
        if uniform:
            faulty = faulty | ~own.seen | (own.noise != own.noise[:, :1])
    real = xp.broadcast_to(xp.arange(length) < rows, (count, length))
    batch = silence_padding(batch, real, plan.uniform)

    priors, stated = jax.tree.map(lambda x: xp.broadcast_to(x, (count, *x.shape)), shared)
    found = checks(batch._replace(priors=priors, stated=stated), plan.layout, plan.needs)
    return batch, ~xp.stack([faulty.any(axis=1), *(each.failed for each in found)]).any(axis=0)


def _read(plan: _Plan, table: NumericTable, kinds: Numbers) -> Dataset:
    layout, formula, xp = plan.layout, plan.layout.formula, table.xp
    read = Columns.of(formula, plan.structure.outcome, table, covariates=())
    columns, categories = layout.columns(table), tuple(read.categories)
    for values in [columns, *(table.numbers(name)[None] for name in formula.covariates)]:
        table.reject(~xp.isfinite(values).all(axis=0))
    for gap in [says_nothing(read.response), *read.gaps(formula, plan.needs).values()]:
        table.reject(gap)
    parts = plan.structure.measurements
    readings = tuple(part.reduce(read.replicates[part.term]) for part in parts)
    used = xp.ones(len(table), bool)
    rows, pattern = Rows(used, columns, read.response, read.offset, readings, categories), None
    rows = rows._replace(changes=layout.changes(table, columns))
    if kinds is not None:
        pattern = (noise_of(rows)[:, None] == kinds[..., None]).all(axis=0)
        table.reject(~pattern.any(axis=0))
    return Dataset(rows, tuple(read.replicates), None, pattern=pattern)  # type: ignore[arg-type]
