"""Examine a batch's draws where they lie, so that only small results reach the host."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mismeasure.engine import diagnostics
from mismeasure.engine.base import Block
from mismeasure.engine.batching import (
    concatenate,
    map_within_memory,
    on_cpu,
    on_device,
    take,
    to_host,
)

MOST_PARETO_K = 0.7
NEGLIGIBLE_WEIGHT = 0.0025  # this share of the posterior, 4 SDs out, changes an SD by 2%

Found = TypeVar("Found")


class Assessment(NamedTuple):
    summary: np.ndarray  # (data set, parameter, statistic)
    divergences: np.ndarray
    misses_a_tail: np.ndarray
    extremes: np.ndarray | None  # the draws where each parameter is least and greatest, one a row


def assess(
    blocks: Sequence[Block],
    rows: np.ndarray,
    length: int | None,
    level: float,
    extremes: bool,
    tails: bool,
) -> Assessment:
    """Of the data sets in `rows`, with their chains cut to `length` if that is given."""
    return _examine(_assess, (length, level, extremes, tails), blocks, rows)


def rough_efficiency(blocks: Sequence[Block], rows: np.ndarray) -> np.ndarray:
    return _examine(_rough_efficiency, (), blocks, rows)


def joined(blocks: Sequence[Block], rows: np.ndarray | None, length: int | None = None) -> Block:
    whole = concatenate([take(block, rows) for block in blocks], axis=-1)
    return take(whole, (..., slice(length))) if length else whole


def _examine(
    function: Callable[..., Found],
    static: tuple[Hashable, ...],
    blocks: Sequence[Block],
    rows: np.ndarray,
) -> Found:
    blocks = [block._replace(latent=None) for block in blocks]
    if not on_cpu():  # every row is examined, since each new shape would be compiled
        return take(to_host(on_device(_each, function, static)(blocks)), rows)
    # More at a time would leave the cache, and fewer would keep other threads waiting for the GIL.
    step = max(1, 2**17 // _numbers(blocks))
    with np.errstate(all="ignore"):  # a chain that never moved gives NaN, and fails every check
        return concatenate(
            [
                function(*static, joined(blocks, rows[first : first + step]))
                for first in range(0, len(rows), step)
            ]
        )


def _numbers(blocks: Sequence[Block]) -> int:
    return sum(math.prod(block.draws.shape[1:]) for block in blocks)


def _each(function: Callable[..., Found], static: tuple, blocks: Sequence[Block]) -> Found:
    return map_within_memory(
        lambda own: take(function(*static, joined(own, None)), 0), blocks, _numbers(blocks)
    )


def _rough_efficiency(whole: Block) -> Any:
    return diagnostics.rough_efficiency(whole.draws)


def _assess(
    length: int | None, level: float, extremes: bool, tails: bool, whole: Block
) -> Assessment:
    draws, divergent, log_weights, _ = take(whole, (..., slice(length)))
    xp = draws.__array_namespace__()
    return Assessment(
        diagnostics.summarise(draws, level, tails),
        divergent.sum(axis=(1, 2)),  # type: ignore[arg-type]
        xp.zeros(len(draws), bool) if log_weights is None else _misses_a_tail(log_weights),
        _extremes(draws) if extremes else None,
    )


def _extremes(draws: Any) -> Any:
    xp, pooled = draws.__array_namespace__(), draws.reshape(*draws.shape[:2], -1)
    where = xp.concatenate([pooled.argmin(-1), pooled.argmax(-1)], axis=-1)
    return xp.take_along_axis(pooled, where[:, None], axis=-1).mT


def _misses_a_tail(log_weights: Any) -> Any:
    """Whether the weights have a heavy tail, and one that reaches far enough to matter."""
    xp, pooled = log_weights.__array_namespace__(), log_weights.reshape(len(log_weights), -1)
    reaches = 1 / xp.exp(pooled - pooled.max(-1, keepdims=True)).sum(-1) > NEGLIGIBLE_WEIGHT
    if xp is np and not reaches.any():
        return reaches
    return reaches & (diagnostics.pareto_k(pooled) > MOST_PARETO_K)
