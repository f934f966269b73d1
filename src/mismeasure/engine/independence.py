"""An independence sampler whose multivariate t proposal is refitted by importance weights.

Proposals do not depend on the chain, so a block of them is evaluated at once. `walk_along` then
repeats each in proportion to its weight. Like Metropolis's accept step it leaves the posterior
exactly invariant, but it wastes fewer proposals, and nothing in it runs in sequence.

Beside the t are Gaussians, each stretched along one coordinate. They find and cover a long tail in
a single direction, which a t in many dimensions seldom reaches.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.engine.adaptation import Shape
from mismeasure.engine.base import BLOCK_LENGTH, Block, Model, PyTree, Sampler
from mismeasure.engine.batching import greatest_in_call, map_within_memory
from mismeasure.engine.mode import Mode

STRETCH = 3.0
LEAST_STRETCHED_SHARE = 0.12


class State(NamedTuple):
    key: Array
    shape: Shape
    mean: Array
    root: Array  # of the proposal's covariance
    log_volume: Array  # its log determinant, less that at the mode
    df: Array  # ν and c, in `_propose`
    scale: Array
    shares: Array  # of the t, and then of each stretched Gaussian
    reported: Array  # (chain, parameter): where each chain stands
    log_weight: Array  # (chain,): log(posterior / proposal) there
    learning: Array  # whether `shape` and `earned` take in each block's proposals
    earned: Array  # each stretched Gaussian's share of the last block's weight


def start(
    model: Model, chains: int, data: PyTree, mode: Mode, key: Array, share: Array, thinning: Array
) -> State:
    """`share` scales the degrees of freedom: the smaller, the heavier the tails."""
    size, shape = len(mode.position), Shape.at(mode)
    # A t's radius varies far more than a Gaussian's unless its df keeps up with the dimension.
    df = 2 * jnp.maximum(2, jnp.floor(share * (3 + size))) + (size - 2) / 3
    return State(
        key=key,
        shape=shape,
        mean=mode.position,
        root=1.1 * mode.root,
        log_volume=jnp.asarray(size * np.log(1.1)),
        df=df,
        scale=size * (1 - 1 / df) / jnp.expm1(size / df),
        shares=jnp.append(0.6, jnp.full(size, 0.4 / size)),
        reported=jnp.tile(model.report(mode.position, data), (chains, 1)),
        log_weight=jnp.full(chains, -jnp.inf, float),
        learning=jnp.array(True),
        earned=jnp.zeros(size),
    )


def advance(model: Model, data: PyTree, state: State) -> tuple[State, Block]:
    key, proposing, stepping = jax.random.split(state.key, 3)
    chains = len(state.log_weight)
    proposals, log_proposal, credit = _propose(proposing, state)
    log_posterior, reported = map_within_memory(
        lambda position: (model.log_density(position, data), model.report(position, data)),
        proposals.T,
        model.work(data),
    )
    log_weights = jnp.where(jnp.isfinite(log_posterior), log_posterior - log_proposal, -jnp.inf)
    offered = log_weights.reshape(chains, BLOCK_LENGTH)

    def step(held: Array, log_weight: Array, new: Array, offered: Array, start: Array) -> PyTree:
        pool = jnp.append(log_weight, offered)
        chosen = walk_along(pool, start)
        return jnp.where(chosen > 0, new[jnp.maximum(chosen - 1, 0)].T, held[:, None]), pool[
            chosen[-1]
        ]

    draws, log_weight = jax.vmap(step, out_axes=(1, 0))(
        state.reported,
        state.log_weight,
        reported.reshape(chains, BLOCK_LENGTH, -1),
        offered,
        jax.random.uniform(stepping, (chains,), jnp.float32),
    )

    def learn() -> tuple[Shape, Array]:
        weights = jnp.exp(log_weights - log_weights.max())
        weights = jnp.minimum(weights, weights.mean() * len(weights) ** 0.5)  # as Ionides truncates
        weights *= weights.sum() / (weights @ weights)  # so that they sum to their effective number
        return state.shape.updated(proposals.T, weights), credit @ weights / weights.sum()

    shape, earned = jax.lax.cond(
        greatest_in_call(state.learning), learn, lambda: (state.shape, state.earned)
    )
    state = state._replace(
        key=key, reported=draws[..., -1].T, log_weight=log_weight, shape=shape, earned=earned
    )
    return state, Block(draws, jnp.zeros(offered.shape, bool), offered)


def walk_along(log_weights: Array, start: Array) -> Array:
    """Which of a pool each step lands on. The first member is where the chain stands.

    The members are arcs of a circle, as long as their weights. The chain begins the fraction
    `start` along its own, and takes equal steps, one for each proposal. A point uniform on the
    circle is a posterior draw, and a rotation that depends only on the set of weights keeps it
    uniform. The steps add up to all but the longest arc, so they never come round again.
    """
    weights, steps = jnp.exp(log_weights - log_weights.max()), len(log_weights) - 1
    ends = jnp.cumsum(weights)
    stride = jnp.maximum(ends[-1] - 1, 1e-300) / steps
    # How many steps fall short of each arc's end. It is NaN if nothing has weight: the chain stays.
    short = jnp.ceil((ends[:-1] - start * weights[0]) / stride) - 1
    short = jnp.where(short < steps, jnp.maximum(short, 0), steps).astype(jnp.int32)
    return jnp.cumsum(jnp.zeros(steps, jnp.int32).at[short].add(1, mode="drop"))


def _propose(key: Array, state: State) -> tuple[Array, Array, Array]:
    """Draws, their log-density up to a constant, and each component's share of that density.

    The t is a close likeness of one, with tails as heavy, and needs no χ² draw. A normal vector's
    squared length s becomes r² = c·(exp(s/ν) − 1). Its density is the normal's times
    (s/r²)^(d/2 − 1)·ds/dr², and c keeps the variance near 1.
    """
    size, count = len(state.mean), len(state.log_weight) * BLOCK_LENGTH
    df, scale = state.df, state.scale
    # Float32 noise costs half as much, and the densities are of the values actually drawn. Outside
    # a loop, XLA would run the generator again for each use.
    uniform = jax.lax.map(
        lambda own: jax.random.uniform(own, (count,), jnp.float32, 2**-24),
        jax.random.split(key, size + 1),
    )
    normal = (2**0.5 * jax.lax.erf_inv(2 * uniform[:size] - 1)).astype(float)
    axes = state.root / jnp.linalg.norm(state.root, axis=1, keepdims=True)
    ends, choice = jnp.cumsum(state.shares)[:, None], uniform[-1]
    stretched = (ends[:-1] <= choice) & (choice < ends[1:])
    drawn = _squared_lengths(normal)
    radius = jnp.where(choice < ends[0], jnp.sqrt(scale * (jnp.exp(drawn / df) - 1) / drawn), 1)
    white = radius * normal + ((STRETCH - 1) * axes.T) @ (stretched * (axes @ normal))

    # Logs are slow, so the t's leading factor is taken out of every component, and one log serves.
    squares = _squared_lengths(white)
    growth = jnp.log1p(squares / scale)  # s/ν
    leading = -(df / 2 + 1) * growth
    t = state.shares[0] * df / scale * jnp.sqrt(df * growth / squares) ** (size - 2)
    log_normals = ((1 - STRETCH**-2) * (axes @ white) ** 2 - squares) / 2
    normals = (state.shares[1:, None] / STRETCH) * jnp.exp(log_normals - leading)
    total = t + np.ones(size) @ normals
    return (
        state.mean[:, None] + state.root @ white,
        leading + jnp.log(total) - state.log_volume,
        normals * (1 / total),
    )


def _squared_lengths(columns: Array) -> Array:
    return jnp.ones(len(columns)) @ columns**2 + 1e-100  # it is divided by


def adapt(state: State, blocks_left: Array) -> State:
    mean, root = state.shape.estimate()
    log_volume = jnp.log(jnp.diag(1.02 * state.shape.whitener @ root)).sum()  # of a triangle
    stretched = jnp.maximum(0.7 * state.earned, LEAST_STRETCHED_SHARE / len(mean))
    # Each chain stays at its posterior draw, with a weight that is out of date until it next moves.
    shares = jnp.append(1 - stretched.sum(), stretched)
    return state._replace(
        mean=mean, root=1.02 * root, shares=shares, log_volume=log_volume, learning=blocks_left > 0
    )


INDEPENDENCE = Sampler(
    "independence",
    start,
    advance,
    adapt,
    tuning=1.0,
    warmup_blocks=1,
    refits=1,
    draws_per_ess=12,
    hasty=True,
    sequential=False,
)
CAUTIOUS_INDEPENDENCE = dataclasses.replace(
    INDEPENDENCE, tuning=0.35, warmup_blocks=10, refits=0, draws_per_ess=40
)
