"""Fit every data set the cheapest way, and those that fail in the next way that could help."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np

from mismeasure.engine.base import Model, Sampler, Status

Found = TypeVar("Found")  # a pytree with data sets on each array's first axis, and their `status`
Refinable = TypeVar("Refinable", bound=Model)


def climb(
    model: Refinable,
    count: int,
    attempt: Callable[[Refinable, int, np.ndarray], Found],
    samplers: Sequence[Sampler] = (),
) -> tuple[Found, np.ndarray]:
    """The last results of `attempt(model, sampler's place, data sets)`, and each one's fineness.

    Where the model finds its own approximation too coarse, the same attempt is made on the refined
    model. Where a sampler mixes badly, the next one is tried.
    """
    pending = {(0, 0): np.arange(count)}
    models, results, finenesses = [model], None, np.zeros(count, int)
    while pending:
        fineness, sturdiness = min(pending)
        index = pending.pop((fineness, sturdiness))
        found = attempt(models[fineness], sturdiness, index)
        results, finenesses[index] = results or jax.tree.map(np.array, found), fineness
        for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(found), strict=True):
            whole[index] = part

        if fineness + 1 == len(models) and (finer := models[fineness].refined()):
            models.append(finer)
        statuses = found.status  # type: ignore[attr-defined]
        for status in np.unique(statuses):
            if rung := _next_rung(status, fineness, sturdiness, len(models), samplers):
                failed = index[statuses == status]
                pending[rung] = np.union1d(pending.get(rung, failed), failed)
    assert results is not None
    return results, finenesses


def _next_rung(
    status: Status, fineness: int, sturdiness: int, models: int, samplers: Sequence[Sampler]
) -> tuple[int, int] | None:
    if status in (Status.INEXACT, Status.NO_MODE) and fineness + 1 < models:
        return fineness + 1, sturdiness
    mixed_badly = status in (Status.NOT_MIXED, Status.DIVERGENT, Status.HEAVY_TAILS)
    for place in range(sturdiness + 1, len(samplers)):
        helps = {
            Status.NO_MODE: not samplers[place].from_mode,
            Status.FUNNEL: not samplers[place].hasty,
        }
        if helps.get(status, mixed_badly):
            return fineness, place
    return None
