"""Split a table's groups into batches of one length, so that each batch compiles once."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from mismeasure.engine.batching import padded_length, repeat
from mismeasure.laws import Numbers
from mismeasure.regression.dataset import Dataset, Readings
from mismeasure.tables.table import Table

ROWS_WORTH_A_COMPILATION = 100_000
Tree = TypeVar("Tree")


class Batch(NamedTuple):
    groups: np.ndarray
    datasets: Dataset


def at_rows(tree: Tree, index: np.ndarray) -> Tree:
    """Those rows of each array. An `index` of (data set, row) gives a batch."""

    def gather(array: np.ndarray) -> np.ndarray:
        in_order = index.size == array.shape[-1] and np.array_equal(index.ravel(), range_)
        taken = array.reshape(*array.shape[:-1], *index.shape) if in_order else array[..., index]
        return taken if index.ndim == 1 else np.moveaxis(taken, -2, 0)

    range_ = np.arange(index.size)
    return jax.tree.map(gather, tree)


def pad(whole: Dataset, group: np.ndarray, table: Table) -> list[Batch]:
    """The groups in batches of one length. Short groups join longer ones while that is cheap."""
    order = np.argsort(group, kind="stable")
    sizes = np.bincount(group, minlength=len(table.labels))
    starts = np.cumsum(sizes) - sizes
    for empty in np.flatnonzero(sizes == 0):
        table.fail(empty, "No row is complete.")
    sound = ~np.isin(np.arange(len(sizes)), list(table.faults))
    lengths = np.array([padded_length(int(size)) for size in sizes]) * sound
    members: dict[int, list[int]] = {}
    longest = 0
    for length in np.unique(lengths[sound])[::-1]:
        own = np.flatnonzero(lengths == length)
        if not longest or len(own) * (longest - length) > ROWS_WORTH_A_COMPILATION:
            longest = length
        members.setdefault(longest, []).extend(own)

    batches, uniform = [], list(map(is_uniform, whole.rows.readings))
    for length, groups in members.items():
        real = np.arange(length) < sizes[groups, None]
        index = order[starts[groups, None] + np.arange(length) * real]
        by_row = whole.rows._replace(curves=None), whole.replicates, whole.pattern, whole.described
        rows, replicates, pattern, described = at_rows(by_row, index)
        priors, stated, curves = repeat(
            (whole.priors, whole.stated, whole.rows.curves), len(groups)
        )
        padded = Dataset(
            rows._replace(curves=curves), replicates, priors, stated, pattern, described
        )
        batches.append(Batch(np.array(groups), silence_padding(padded, real, uniform)))
    return batches


def is_uniform(readings: Readings) -> bool:
    return bool(np.ptp(readings.noise) == 0 and readings.seen.all())


def silence_padding(batch: Dataset, real: Numbers, uniform: Sequence[bool]) -> Dataset:
    """A term that is `uniform` keeps the noise of one row for all."""
    batch = batch.without(~real)
    readings = tuple(
        each._replace(seen=each.seen[:, :1], noise=each.noise[:, :1]) if alike else each
        for each, alike in zip(batch.rows.readings, uniform, strict=True)
    )
    counts = None if batch.rows.counts is None else batch.rows.counts * real
    return batch._replace(rows=batch.rows._replace(readings=readings, counts=counts))
