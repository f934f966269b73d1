"""The driver's compiled calls. Each is a pure function of one data set."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.engine.base import Block, Model, PyTree
from mismeasure.engine.batching import greatest_in_call
from mismeasure.engine.mode import Mode


def begin(
    locate: Callable[[Model, PyTree], tuple[Mode, Array]],
    start: Callable[..., PyTree],
    model: Model,
    chains: int,
    data: PyTree,
    *settings: Array,
) -> tuple[PyTree, Array, Array]:
    """A sampler's first state, how the search for a mode ended, and points around that mode."""
    mode, probes = locate(model, data)
    return start(model, chains, data, mode, *settings), mode.status, probes


def run(
    advance: Callable[..., tuple[PyTree, Block]],
    adapt: Callable[..., PyTree],
    model: Model,
    room: int,
    data: PyTree,
    state: PyTree,
    counts: Array,
) -> tuple[PyTree, Block]:
    """The state after some more blocks, and those that follow warm-up, joined, in `room` blocks.

    `counts` are how many blocks to run, to discard and to adapt to. They are not fixed in the code,
    so the sampler is compiled once for warm-up and for runs of any length.
    """
    blocks, warming, adapting = greatest_in_call(counts)
    step = jax.jit(functools.partial(advance, model))  # so that it is traced once

    def iterate(index: Array, carry: tuple[PyTree, Block]) -> tuple[PyTree, Block]:
        state, block = step(data, carry[0])
        left = adapting - index - 1
        state = jax.lax.cond(left >= 0, adapt, lambda state, _: state, state, left)

        def keep(kept: Array, new: Array) -> Array:
            place = jnp.maximum(index - warming, 0) * new.shape[-1]
            return jax.lax.dynamic_update_slice_in_dim(kept, new, place, axis=-1)

        return state, jax.tree.map(keep, carry[1], block)

    empty = jax.tree.map(
        lambda each: jnp.zeros((*each.shape[:-1], room * each.shape[-1]), each.dtype),
        step.eval_shape(data, state)[1],
    )
    if room == 1:  # then `blocks` is 1 too, and a loop would only add to the compiling
        return iterate(jnp.zeros_like(blocks), (state, empty))
    return jax.lax.fori_loop(0, blocks, iterate, (state, empty))


def audit(model: Model, reported: Array, data: PyTree) -> Array:
    return jnp.asarray(model.audit(reported, data))
