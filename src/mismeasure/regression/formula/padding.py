"""Split a table's groups into batches of one length, so that each batch compiles once."""

from typing import NamedTuple

import jax
import numpy as np

from mismeasure.engine.batching import padded_length, repeat
from mismeasure.regression.preparation import Sample
from mismeasure.regression.structure import Curves
from mismeasure.tables.table import Table

ROWS_WORTH_A_COMPILATION = 100_000


class Batch(NamedTuple):
    groups: np.ndarray
    sample: Sample


def pad(whole: Sample, group: np.ndarray, table: Table, curves: Curves | None) -> list[Batch]:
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

    batches = []
    for length, groups in members.items():
        real = np.arange(length) < sizes[groups, None]
        index = order[starts[groups, None] + np.arange(length) * real]
        by_row = whole._replace(priors=None)  # type: ignore[arg-type]
        gathered = jax.tree.map(lambda array, i=index: np.moveaxis(array[..., i], -2, 0), by_row)
        sample = _silence_padding(gathered, real, whole)
        priors, repeated = repeat((whole.priors, curves), len(groups))
        sample = sample._replace(priors=priors, rows=sample.rows._replace(curves=repeated))
        batches.append(Batch(np.array(groups), sample))
    return batches


def _silence_padding(sample: Sample, real: np.ndarray, whole: Sample) -> Sample:
    rows, readings = sample.rows, []
    for each, everyone in zip(rows.readings, whole.rows.readings, strict=True):
        if each.non_detects is not None:
            each = each._replace(non_detects=each.non_detects * real)
        if np.ptp(everyone.noise) == 0 and everyone.seen.all():
            each = each._replace(seen=each.seen[:, :1], noise=each.noise[:, :1])
        readings.append(each)
    rows = rows._replace(used=rows.used & real, readings=tuple(readings))
    if rows.misclassified is not None:
        reading, truth = np.where(real, rows.misclassified[:2], np.nan)
        rows = rows._replace(
            misclassified=rows.misclassified._replace(reading=reading, truth=truth)
        )
    replication = tuple(
        each._replace(
            compared=each.compared * real,
            within=each.within * real,
            within_df=each.within_df * real,
        )
        for each in sample.replication
    )
    return sample._replace(rows=rows, replication=replication)
