"""Evaluate a function of the parameters over a fit's draws, for rows of any number."""

import dataclasses
from collections.abc import Callable, Iterator

import jax
import numpy as np
import pandas as pd
from jax import Array
from scipy.special import ndtr, stdtrit

from mismeasure.engine.batching import batched, keys_for, map_within_memory, padded_length, repeat
from mismeasure.errors import InputError
from mismeasure.posterior.priors import Priors
from mismeasure.regression.dataset import Rows
from mismeasure.regression.estimators import wald
from mismeasure.regression.formula.padding import at_rows
from mismeasure.regression.structure import Structure

MOST_CELLS = 50_000_000  # draws times rows in one result
ROWS_AT_ONCE = 2048
NORMAL_DRAWS = 4000


@dataclasses.dataclass(frozen=True)
class Draws:
    """Posterior draws, or for other methods draws from the estimate's normal approximation."""

    vectors: np.ndarray  # (chain, draw, parameter)
    priors: Priors
    tail: float  # the share of the draws beyond each end of an interval
    estimate: np.ndarray | None = None  # what stands in place of the draws' mean, if anything

    @classmethod
    def around(
        cls, point: wald.Point, scales: wald.Scales, priors: Priors, level: float = 0.95
    ) -> "Draws":
        estimate, covariance = np.asarray(point.estimate), np.asarray(point.covariance)
        sd = np.sqrt(np.diag(covariance))
        values, vectors = np.linalg.eigh(np.nan_to_num(covariance / np.outer(sd, sd)))
        normals = np.random.default_rng(0).standard_normal((NORMAL_DRAWS // 2, len(sd)))
        steps = sd * (normals @ (vectors * np.sqrt(np.maximum(values, 0))).T)
        tail = float(ndtr(stdtrit(point.df, (1 - level) / 2)))  # as far out as the summary's t
        return cls(scales.move(estimate, np.vstack([steps, -steps]))[None], priors, tail, estimate)

    def thinned(self, most: int) -> "Draws":
        step = -(-self.vectors.shape[0] * self.vectors.shape[1] // max(most, len(self.vectors)))
        return dataclasses.replace(self, vectors=self.vectors[:, ::step])

    def at_estimate(self) -> "Draws":
        assert self.estimate is not None
        return dataclasses.replace(self, vectors=self.estimate[None, None])

    def flat(self) -> np.ndarray:
        """(draw, parameter), after the estimate if there is one."""
        pooled = self.vectors.reshape(-1, self.vectors.shape[-1])
        return pooled if self.estimate is None else np.vstack([self.estimate, pooled])

    def summarise(self, values: np.ndarray) -> pd.DataFrame:
        """A row for each column of `values`, whose rows follow `flat`."""
        with np.errstate(invalid="ignore"):
            estimate = values.mean(axis=0) if self.estimate is None else values[0]
            ends = np.quantile(
                values, [self.tail, 1 - self.tail], axis=0, method="closest_observation"
            )
            columns = estimate, values.std(axis=0, ddof=1), *ends
        return pd.DataFrame(dict(zip(wald.STATISTICS, columns, strict=True)))

    def by_rows(
        self, function: tuple, structure: Structure, rows: Rows, seed: int = 0, given: tuple = ()
    ) -> Iterator[np.ndarray]:
        """(draw, ..., row), a stretch of rows at a time.

        `function` is (callable, *statics), and the arrays that are `given` are its last arguments.
        """
        count, vectors = len(rows.used), self.flat()
        length = min(padded_length(count), ROWS_AT_ONCE)
        padded = vectors[np.minimum(np.arange(padded_length(len(vectors))), len(vectors) - 1)]
        call = batched(_over_draws, function, structure, width=1, alone=True)
        for first in range(0, count, length):
            index = np.minimum(np.arange(first, first + length), count - 1)
            stretch = at_rows(rows._replace(curves=None), index)
            arguments = (
                padded,
                self.priors,
                stretch._replace(curves=rows.curves),
                keys_for(seed, [first])[0],
                *given,
            )
            found = call(*repeat(arguments, 1))
            yield found[0, : len(vectors), ..., : count - first]

    def over_rows(
        self, function: tuple, structure: Structure, rows: Rows, seed: int = 0
    ) -> np.ndarray:
        """(chain, draw, ..., row), for the rows that are used."""
        chains, length, _ = self.vectors.shape
        if chains * length * len(rows.used) > MOST_CELLS:
            raise InputError(
                f"{chains * length:,} draws of {len(rows.used):,} rows are over the limit of "
                f"{MOST_CELLS:,} numbers. Ask for draws={MOST_CELLS // len(rows.used)} at most."
            )
        found = np.concatenate(list(self.by_rows(function, structure, rows, seed)), axis=-1)
        found = found[-chains * length :, ..., np.asarray(rows.used)]
        return found.reshape(chains, length, *found.shape[1:])


def _over_draws(
    function: tuple[Callable[..., Array], ...],
    structure: Structure,
    vectors: Array,
    priors: Priors,
    rows: Rows,
    key: Array,
    *given: Array,
) -> Array:
    def one(pair: tuple[Array, Array]) -> Array:
        return function[0](
            *function[1:], structure, priors.unpack(structure.slots, pair[0]), rows, pair[1], *given
        )

    work = len(rows.used) * structure.components * (64 if structure.measurements else 2)
    return map_within_memory(one, (vectors, jax.random.split(key, len(vectors))), work)
