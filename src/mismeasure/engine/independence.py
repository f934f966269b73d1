"""An independence sampler whose multivariate t proposal is refitted by importance weights.

Proposals do not depend on the chain, so a block of them is evaluated at once and only the accept
step runs in sequence.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.engine.adaptation import Shape
from mismeasure.engine.base import BLOCK_LENGTH, Block, Model, Sampler
from mismeasure.engine.batching import map_within_memory
from mismeasure.engine.mode import Mode


class State(NamedTuple):
    key: Array
    shape: Shape
    mean: Array
    root: Array  # of the proposal's covariance
    half_df: Array
    reported: Array  # (chain, parameter): where each chain stands
    log_weight: Array  # (chain,): log(posterior / proposal) there
    proposals: Array  # the last block's, with their log weights, for `adapt`
    log_weights: Array


def _most_half_df(size: int) -> int:
    # A t's radius varies far more than a Gaussian's unless its df keeps up with the dimension.
    return 2 + size // 2


def start(
    model: Model, chains: int, data: Any, mode: Mode, key: Array, share: Array, thinning: Array
) -> State:
    """`share` scales the degrees of freedom: the smaller, the heavier the tails."""
    size, count = len(mode.position), chains * BLOCK_LENGTH
    return State(
        key=key,
        shape=Shape.at(mode),
        mean=mode.position,
        root=1.15 * mode.root,
        half_df=jnp.maximum(2, jnp.floor(share * _most_half_df(size))),
        reported=jnp.tile(model.report(mode.position, data), (chains, 1)),
        log_weight=jnp.full(chains, -jnp.inf, float),
        proposals=jnp.zeros((count, size)),
        log_weights=jnp.zeros(count),
    )


def advance(model: Model, data: Any, state: State) -> tuple[State, Block]:
    key, proposing, accepting = jax.random.split(state.key, 3)
    chains, count = len(state.log_weight), len(state.proposals)
    proposals, log_proposal = _propose(proposing, state)
    log_posterior, reported = map_within_memory(
        lambda position: (model.log_density(position, data), model.report(position, data)),
        proposals,
        model.work(data),
    )
    log_weights = jnp.where(jnp.isfinite(log_posterior), log_posterior - log_proposal, -jnp.inf)

    # Accept when weight / uniform exceeds the weight now held. Rows of `candidates` past `count`
    # are where the chains stood before this block.
    candidates = jnp.concatenate([reported, state.reported])
    bids = log_weights + jax.random.exponential(accepting, (count,), jnp.float32)

    def accept(held: tuple[Array, Array], offer: tuple[Array, ...]) -> tuple[Any, Array]:
        (held_row, held_weight), (row, weight, bid) = held, offer
        row = jnp.where(bid > held_weight, row, held_row)
        return (row, jnp.where(bid > held_weight, weight, held_weight)), row

    offers = [each.reshape(BLOCK_LENGTH, chains) for each in (jnp.arange(count), log_weights, bids)]
    (last, log_weight), rows = jax.lax.scan(
        accept, (count + jnp.arange(chains), state.log_weight), tuple(offers)
    )
    state = state._replace(
        key=key,
        reported=candidates[last],
        log_weight=log_weight,
        proposals=proposals,
        log_weights=log_weights,
    )
    return state, Block(candidates[rows].T, jnp.zeros(rows.T.shape, bool), offers[1].T)


def _propose(key: Array, state: State) -> tuple[Array, Array]:
    """Multivariate t draws, and their log-density up to a constant."""
    count, size = state.proposals.shape
    direction, radius = jax.random.split(key)
    # Float32 noise costs half as much, and the densities are of the values actually drawn.
    normal = jax.random.normal(direction, (count, size), jnp.float32).astype(float)
    # A χ² with even df is a sum of exponentials, which is far cheaper than a gamma draw.
    terms = jax.random.exponential(radius, (_most_half_df(size), count), jnp.float32)
    chi_square = 2 * (jnp.arange(len(terms)) < state.half_df).astype(float) @ terms.astype(float)
    stretch = jnp.sqrt((2 * state.half_df - 2) / chi_square)
    log_density = -(state.half_df + size / 2) * jnp.log1p(jnp.sum(normal**2, axis=1) / chi_square)
    return state.mean + (stretch[:, None] * normal) @ state.root.T, log_density


def adapt(state: State, blocks_left: Array) -> State:
    weights = jnp.exp(state.log_weights - state.log_weights.max())
    weights = jnp.minimum(weights, weights.mean() * len(weights) ** 0.5)  # Ionides's truncation
    shape = state.shape.updated(state.proposals, weights * weights.sum() / jnp.sum(weights**2))
    mean, root = shape.estimate()
    # The chains restart under the new proposal, and the block after the last refit is burn-in.
    refit = state._replace(
        shape=shape, mean=mean, root=1.05 * root, log_weight=state.log_weight - jnp.inf
    )
    return jax.tree.map(lambda new, old: jnp.where(blocks_left > 0, new, old), refit, state)


INDEPENDENCE = Sampler(
    "independence", start, advance, adapt, tuning=1.0, warmup_blocks=3, draws_per_ess=12
)
CAUTIOUS_INDEPENDENCE = Sampler(
    "independence", start, advance, adapt, tuning=0.4, warmup_blocks=10, draws_per_ess=40
)
