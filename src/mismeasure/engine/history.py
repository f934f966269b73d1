"""The blocks of draws that a chunk of data sets has made, kept and examined where they lie.

On an accelerator they stay on the device, and every call on them has one of a few shapes, since
each new shape would be compiled. Only small results reach the host.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from mismeasure.engine import diagnostics
from mismeasure.engine.base import Block
from mismeasure.engine.batching import concatenate, on_cpu, take, to_host

MOST_PARETO_K = 0.7
NEGLIGIBLE_WEIGHT = 0.0025  # this share of the posterior, 4 SDs out, changes an SD by 2%


class Assessment(NamedTuple):
    summary: np.ndarray  # (data set, parameter, statistic)
    divergences: np.ndarray
    misses_a_tail: np.ndarray
    extremes: np.ndarray  # the draws at which each parameter is least and greatest, one a row


class History:
    """`length` cuts the chains short, if it is given."""

    def __init__(self, data_sets: int, length: int | None) -> None:
        self._blocks: list[Block] = []
        self._rows = np.empty((0, data_sets), int)  # where each data set is in each block
        self._length = length

    def __len__(self) -> int:
        return len(self._blocks)

    def add(self, block: Block, data_sets: np.ndarray) -> None:
        self._blocks.append(block)
        self._rows = np.pad(self._rows, ((0, 1), (0, 0)))
        self._rows[-1, data_sets] = np.arange(len(data_sets))

    def rough_efficiency(self, data_sets: np.ndarray) -> np.ndarray:
        """Of each data set's worst parameter."""
        return np.fmin.reduce(self._apply(_rough_efficiency, data_sets), axis=1)

    def assess(self, data_sets: np.ndarray) -> Assessment:
        return self._apply(_assess, data_sets)

    def draws(self, data_sets: np.ndarray) -> Block:
        return self._apply(_unchanged, data_sets)

    def _apply(self, function: Callable[[Block], Any], data_sets: np.ndarray) -> Any:
        blocks, draws = self._blocks, self._blocks[0].draws
        if function is not _unchanged:
            blocks = [block._replace(latent=None) for block in blocks]
        # On a CPU, a few data sets at a time stay in the cache.
        step = max(1, (2**16 if on_cpu() else 2**24) * len(draws) // (draws.size * len(blocks)))
        rows, join = self._rows[:, data_sets], _join
        if not on_cpu():
            step, join = min(step, len(draws)), _join_on_device
            rows = np.pad(rows, ((0, 0), (0, -len(data_sets) % step)), mode="edge")
        with np.errstate(all="ignore"):  # a chain that never moved gives NaN, and fails every check
            pieces = [
                join(function, self._length, blocks, rows[:, first : first + step])
                for first in range(0, len(data_sets), step)
            ]
        return take(concatenate(to_host(pieces)), slice(len(data_sets)))


def _join(function: Callable[[Block], Any], length: int | None, blocks: Any, rows: Any) -> Any:
    whole = concatenate(list(map(take, blocks, rows)), axis=-1)
    return function(take(whole, (..., slice(length))) if length else whole)


_join_on_device = jax.jit(_join, static_argnums=(0, 1))


def _unchanged(whole: Block) -> Block:
    return whole


def _rough_efficiency(whole: Block) -> Any:
    return diagnostics.rough_efficiency(whole.draws)


def _assess(whole: Block) -> Assessment:
    draws: Any = whole.draws
    xp, pooled = draws.__array_namespace__(), draws.reshape(*draws.shape[:2], -1)
    where = xp.concatenate([pooled.argmin(-1), pooled.argmax(-1)], axis=-1)
    weighed = whole.log_weights is not None
    return Assessment(
        diagnostics.summarise(draws),
        whole.divergent.sum(axis=(1, 2)),  # type: ignore[arg-type]
        _misses_a_tail(whole.log_weights) if weighed else xp.zeros(len(draws), bool),
        xp.take_along_axis(pooled, where[:, None], axis=-1).mT,
    )


def _misses_a_tail(log_weights: Any) -> Any:
    """Whether the weights have a heavy tail, and one that reaches far enough to matter."""
    xp, pooled = log_weights.__array_namespace__(), log_weights.reshape(len(log_weights), -1)
    reaches = 1 / xp.exp(pooled - pooled.max(-1, keepdims=True)).sum(-1) > NEGLIGIBLE_WEIGHT
    if xp is np and not reaches.any():
        return reaches
    return reaches & (diagnostics.pareto_k(pooled) > MOST_PARETO_K)
