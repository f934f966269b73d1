"""Write out the rows that `counts` stand for, where each must have its own noise or place."""

import jax
import numpy as np

from mismeasure.engine.batching import padded_length
from mismeasure.errors import InputError
from mismeasure.regression.dataset import Dataset

MOST_ROWS = 5_000_000


def written_out(batch: Dataset, most: int | None = None) -> Dataset:
    """With no counts. A data set of over `most` rows is thinned evenly to that many."""
    rows = batch.rows
    if rows.counts is None:
        return batch
    ends = np.cumsum(rows.counts, axis=1)
    totals = ends[:, -1:]
    if most is None and totals.max() > MOST_ROWS:
        raise InputError(
            f"This method writes out the rows that counts= stands for, {MOST_ROWS:,} at most. Use "
            "method='bayes'."
        )
    kept = totals if most is None else np.minimum(totals, max(most, ends.shape[1]))
    places = np.arange(padded_length(int(kept.max())))
    real = places < kept
    wanted = (places + 0.5) * totals / kept * real
    index = np.array([np.searchsorted(*pair, "right") for pair in zip(ends, wanted, strict=True)])

    def gather(array: np.ndarray) -> np.ndarray:
        own = index.reshape(len(index), *[1] * (array.ndim - 2), -1)
        return array if array.shape[-1] == 1 else np.take_along_axis(array, own, -1)

    by_row = rows._replace(curves=None, counts=None), batch.replicates, batch.described
    new, replicates, described = jax.tree.map(gather, by_row)
    if new.leader is not None:
        firsts = np.ceil((ends - rows.counts) * kept / totals - 0.5).astype(int)
        new = new._replace(leader=np.take_along_axis(firsts, new.leader, 1))
    found = batch._replace(
        rows=new._replace(curves=rows.curves), replicates=replicates, described=described
    )
    return found.without(~real)
