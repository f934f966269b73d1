"""Recognise simulated data sets again, from a few numbers that rounding barely moves."""

import functools
import hashlib
import zlib

import jax
import numpy as np
import pandas as pd

from mismeasure.engine.batching import on_device, to_host
from mismeasure.errors import InputError
from mismeasure.laws import Numbers

ROUNDING = 1e-6  # the relative difference that is put down to other hardware


@functools.lru_cache(maxsize=16)
def weights(count: int) -> np.ndarray:
    """Patternless numbers of either sign, from 0.5 to 1.5 in size. Stored digests rest on them."""
    uniform = np.frombuffer(hashlib.shake_128(b"mismeasure").digest(4 * count), "<i4") / 2**31
    return uniform + np.copysign(0.5, uniform)


def numeric_columns(data: object) -> list[Numbers]:
    """The arrays, with a number that stands for each cell of text."""

    def numeric(column: Numbers) -> Numbers:
        if column.dtype.kind not in "OUSMm":
            return column
        codes, texts = pd.factorize(column.astype(str).ravel())
        numbers = np.array([zlib.crc32(each.encode()) for each in texts]) / 2**32
        return numbers[codes].reshape(column.shape)

    return list(map(numeric, jax.tree.leaves(data)))


def _sums(columns: list[Numbers]) -> tuple[Numbers, Numbers]:
    """Each data set's weighted sum and norm, by column.

    NaN, ∞ and −∞ count as 1, 2 and 3 times the RMS of the column's finite part.
    """
    xp, sums, norms = columns[0].__array_namespace__(), [], []
    for column in columns:
        rows = xp.asarray(column, float).reshape(len(column), -1)
        finite = xp.isfinite(rows)
        if xp is not np or not finite.all():
            known = xp.where(finite, rows, 0)
            size = _norms(known) / rows.shape[1] ** 0.5
            codes = ~finite + (rows == np.inf) * 1.0 + (rows == -np.inf) * 2.0
            rows = known + codes * xp.where(size > 0, size, 1)[:, None]
        sums.append(xp.einsum("ij,j->i", rows, weights(rows.shape[1])))
        norms.append(_norms(rows))
    return xp.stack(sums, axis=1), xp.stack(norms, axis=1)


def _norms(rows: Numbers) -> Numbers:
    return rows.__array_namespace__().einsum("ij,ij->i", rows, rows) ** 0.5


def _sums_where_they_lie(data: object) -> tuple[np.ndarray, np.ndarray]:
    if not (columns := numeric_columns(data)):
        raise InputError("`simulate` must return a dict of arrays, and returned none.")
    return to_host((_sums if isinstance(columns[0], np.ndarray) else on_device(_sums))(columns))


def digest(data: object) -> np.ndarray:
    """Σᵢ weightᵢ xᵢ for each data set and column. Unlike a hash, it barely moves with rounding."""
    return _sums_where_they_lie(data)[0]


def differing(data: object, recorded: np.ndarray) -> np.ndarray:
    """The places of the data sets whose digest is not `recorded`, rounding apart."""
    found, norms = _sums_where_they_lie(data)
    if found.size != recorded.size:
        return np.arange(len(found))
    allowed = [ROUNDING * (20 if each.dtype == np.float32 else 1) for each in jax.tree.leaves(data)]
    gaps = np.abs(found - recorded.reshape(found.shape))
    return np.flatnonzero((gaps > norms * allowed).any(axis=1))
