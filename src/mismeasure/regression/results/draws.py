"""Evaluate a function of the parameters over a fit's draws, for rows of any number."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax import Array
from scipy.special import ndtr, stdtrit

from mismeasure.engine.base import Status
from mismeasure.engine.batching import (
    batched,
    keys_for,
    map_within_memory,
    padded_length,
    repeat,
    take,
)
from mismeasure.errors import InputError
from mismeasure.posterior.priors import Priors
from mismeasure.regression.dataset import Rows
from mismeasure.regression.estimators import wald
from mismeasure.regression.estimators.base import Estimator
from mismeasure.regression.estimators.calibration import Calibration
from mismeasure.regression.estimators.maximum_likelihood import MaximumLikelihood
from mismeasure.regression.formula.encoded import Encoded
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
        scale = np.where(sd > 0, sd, 1)  # a spline's knots do not vary
        values, vectors = np.linalg.eigh(np.nan_to_num(covariance / np.outer(scale, scale)))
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
        self,
        function: tuple,
        structure: Structure,
        rows: Rows,
        seed: int = 0,
        given: tuple = (),
        by_draw: tuple = (),
    ) -> Iterator[np.ndarray]:
        """(draw, ..., row), a stretch of rows at a time, or all at once if they form units.

        `function` is (callable, *statics). Its last arguments are the arrays that are `given`, and
        then its own draw's part of those `by_draw`, whose first axes follow `flat`.
        """
        count, size = len(rows.used), len(self.flat())
        has_units = rows.leader is not None and not by_draw
        length = padded_length(count) if has_units else min(padded_length(count), ROWS_AT_ONCE)
        padded = take((self.flat(), *by_draw), np.minimum(np.arange(padded_length(size)), size - 1))
        call = batched(_over_draws, function, structure, width=1, alone=True)
        for first in range(0, count, length):
            places = np.arange(first, first + length)
            stretch = some_rows(rows, np.minimum(places, count - 1))
            if has_units:
                stretch = stretch._replace(leader=np.where(places < count, stretch.leader, places))
            arguments = padded, self.priors, stretch, keys_for(seed, [first])[0], *given
            yield call(*repeat(arguments, 1))[0, :size, ..., : count - first]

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


def with_true_values(draws: Draws, encoded: Encoded, estimator: Estimator) -> Draws:
    """SIMEX has no model of the true values, so it borrows ML's, or for Cox calibration's."""
    structure, [batch] = encoded.structure, encoded.batches
    other = (Calibration if structure.outcome.is_partial else MaximumLikelihood)(estimator.run)
    point = None
    if not other.obstacle(structure, encoded.whole):
        point = other.estimate(structure, batch.datasets, keys_for(0, [0])).point
    if point is None or point.status[0] != Status.OK:
        raise InputError(
            "This needs a model of the true values, which SIMEX lacks and cannot borrow here. Use "
            "method='bayes', or in a contrast set every me() and mc() term."
        )
    size = sum(len(draws.priors.limits[slot].free) for slot in structure.outcome_slots)
    vectors = np.tile(point.estimate[0], (len(draws.flat()), 1))
    vectors[:, :size] = draws.flat()[:, :size]
    return dataclasses.replace(draws, vectors=vectors[None, 1:], estimate=vectors[0])


def some_rows(rows: Rows, index: np.ndarray) -> Rows:
    return at_rows(rows._replace(curves=None), index)._replace(curves=rows.curves)


def _over_draws(
    function: tuple[Callable[..., Array], ...],
    structure: Structure,
    draws: tuple[Any, ...],
    priors: Priors,
    rows: Rows,
    key: Array,
    *given: Array,
) -> Array:
    def one(pair: tuple[tuple[Any, ...], Array]) -> Array:
        (vector, *own), key = pair
        values = priors.unpack(structure.slots, vector)
        return function[0](*function[1:], structure, values, rows, key, *given, *own)

    nodes = 64 if structure.measurements or structure.effects else 2
    keys = jax.random.split(key, len(draws[0]))
    return map_within_memory(one, (draws, keys), len(rows.used) * structure.components * nodes)
