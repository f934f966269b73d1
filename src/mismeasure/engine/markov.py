"""NUTS and random-walk Metropolis: BlackJAX's kernels, in coordinates whitened during warm-up.

One compiled block serves warm-up and sampling alike, which halves the time spent compiling.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import blackjax
import jax
import jax.numpy as jnp
from blackjax.adaptation.step_size import dual_averaging_adaptation
from jax import Array

from mismeasure.engine.adaptation import Shape, Spread
from mismeasure.engine.base import BLOCK_LENGTH, Block, Model, PyTree, Sampler
from mismeasure.engine.batching import on_cpu
from mismeasure.engine.mode import Mode

_start_tuning, _tune, _ = dual_averaging_adaptation(target=0.0)  # it is fed the excess over target

Transition = Callable[[Array, PyTree, Array], tuple[PyTree, Array, Array]]
Kernel = Callable[[Callable[[Array], Array], Array], tuple[PyTree, Transition]]


class State(NamedTuple):
    key: Array
    shape: Shape | Spread
    root: Array
    positions: Array  # (chain, draw, coordinate): the last block
    tuner: PyTree  # dual averaging of each chain's step size
    target: Array
    thinning: Array
    adapting: Array


def nuts_kernel(log_density: Callable[[Array], Array], origin: Array) -> tuple[PyTree, Transition]:
    kernel = blackjax.nuts.build_kernel()

    def transition(key: Array, state: PyTree, step_size: Array) -> tuple[PyTree, Array, Array]:
        state, info = kernel(key, state, log_density, step_size, jnp.ones_like(origin), 9)
        return state, info.acceptance_rate, info.is_divergent

    return blackjax.nuts.init(origin, log_density), transition


def rwm_kernel(log_density: Callable[[Array], Array], origin: Array) -> tuple[PyTree, Transition]:
    walk = blackjax.mcmc.random_walk
    kernel = walk.build_additive_step()

    def transition(key: Array, state: PyTree, step_size: Array) -> tuple[PyTree, Array, Array]:
        state, info = kernel(key, state, log_density, walk.normal(step_size))
        return state, info.acceptance_rate, jnp.array(False)

    return walk.init(origin, log_density), transition


def _coloured(white: Array, root: Array) -> Array:
    return white @ root.T if root.ndim == 2 else white * root


def start(
    model: Model, chains: int, data: PyTree, mode: Mode, key: Array, target: Array, thinning: Array
) -> State:
    """`target` is the acceptance rate that the step size is tuned to."""
    key, scattering = jax.random.split(key)
    positions = mode.scattered(scattering, chains)
    return State(
        key=key,
        shape=Shape.at(mode) if mode.root.ndim == 2 else Spread.at(mode),
        root=mode.root,
        positions=jnp.tile(positions[:, None], (1, BLOCK_LENGTH, 1)),
        tuner=jax.vmap(_start_tuning)(jnp.full(chains, 0.5, float)),
        target=target,
        thinning=thinning,
        adapting=jnp.array(True),
    )


def advance(kernel: Kernel, model: Model, data: PyTree, state: State) -> tuple[State, Block]:
    def run_chain(key: Array, origin: Array, tuner: PyTree) -> tuple[Array, Array, PyTree]:
        first, transition = kernel(
            lambda shift: model.log_density(origin + _coloured(shift, state.root), data),
            jnp.zeros_like(origin),
        )

        def keep_one(carry: PyTree, key: Array) -> tuple[PyTree, tuple[Array, Array]]:
            def iterate(index: Array, inner: PyTree) -> PyTree:
                chain, tuner, _ = inner
                log_step = jnp.where(state.adapting, tuner.log_step_size, tuner.log_step_size_avg)
                chain, acceptance, divergent = transition(
                    jax.random.fold_in(key, index), chain, jnp.exp(log_step)
                )
                tuned = _tune(tuner, jnp.nan_to_num(acceptance) - state.target)
                tuner = jax.tree.map(functools.partial(jnp.where, state.adapting), tuned, tuner)
                return chain, tuner, divergent

            chain, tuner, divergent = jax.lax.fori_loop(0, state.thinning, iterate, (*carry, False))
            return (chain, tuner), (chain.position, divergent)

        keys = jax.random.split(key, BLOCK_LENGTH)
        kept: PyTree = jax.lax.scan(keep_one, (first, tuner), keys)
        (_, tuner), (shifts, divergent) = kept
        return origin + _coloured(shifts, state.root), divergent, tuner

    keys = jax.random.split(state.key, 1 + len(state.positions))
    positions, divergent, tuner = jax.lax.map(
        lambda chain: run_chain(*chain),
        (keys[1:], state.positions[:, -1], state.tuner),
        batch_size=None if on_cpu() else len(state.positions),
    )
    state = state._replace(key=keys[0], positions=positions, tuner=tuner)
    return state, block_of(model, data, positions, divergent)


def block_of(model: Model, data: PyTree, positions: Array, divergent: Array) -> Block:
    """From positions as (chain, draw, coordinate)."""

    def over_draws(function: Callable[[Array, PyTree], PyTree], every: int) -> PyTree:
        over_chain = jax.vmap(lambda position: function(position, data), out_axes=-1)
        return jax.vmap(over_chain, out_axes=-2)(positions[:, ::every])

    return Block(over_draws(model.report, 1), divergent, latent=over_draws(model.latent, 4))


def adapt(state: State, blocks_left: Array) -> State:
    """Refit the shape, except after the last block, whose step size then stands."""
    positions = state.positions[:, BLOCK_LENGTH // 8 :].reshape(-1, state.positions.shape[-1])
    shape = state.shape.updated(positions, jnp.full(len(positions), 0.4))
    tuner = jax.vmap(_start_tuning)(jnp.exp(state.tuner.log_step_size_avg))
    refit = state._replace(shape=shape, root=shape.estimate()[1], tuner=tuner)
    frozen = state._replace(adapting=jnp.array(False))
    return jax.tree.map(functools.partial(jnp.where, blocks_left > 0), refit, frozen)


_advance_nuts = functools.partial(advance, nuts_kernel)
_advance_rwm = functools.partial(advance, rwm_kernel)

# NUTS runs one data set at a time on a CPU, because a batch waits for its longest trajectory.
CAUTIOUS_NUTS = Sampler(
    "nuts", start, _advance_nuts, adapt, tuning=0.98, warmup_blocks=6, draws_per_ess=30, widest=1
)
NUTS = dataclasses.replace(
    CAUTIOUS_NUTS, tuning=0.85, warmup_blocks=3, draws_per_ess=12, hasty=True
)
COLD_NUTS = dataclasses.replace(NUTS, from_mode=False, warmup_blocks=6, draws_per_ess=30)
CAUTIOUS_COLD_NUTS = dataclasses.replace(CAUTIOUS_NUTS, from_mode=False, warmup_blocks=10)
RANDOM_WALK = Sampler(
    "rwm", start, _advance_rwm, adapt, tuning=0.25, warmup_blocks=5, draws_per_ess=150, thinning=10
)
COLD_RANDOM_WALK = dataclasses.replace(RANDOM_WALK, from_mode=False, warmup_blocks=10)
