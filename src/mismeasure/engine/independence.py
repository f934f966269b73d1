"""An independence sampler whose multivariate t proposal is refitted by importance weights.

Proposals do not depend on the chain, so a block of them is evaluated at once and only the accept
step runs in sequence. Beside the t are Gaussians, each stretched along one coordinate. They find
and cover a long tail in a single direction, which a t in many dimensions seldom reaches.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import gammaln

from mismeasure.engine.adaptation import Shape
from mismeasure.engine.base import BLOCK_LENGTH, Block, Model, Sampler
from mismeasure.engine.batching import map_within_memory
from mismeasure.engine.mode import Mode

STRETCH = 3.0
LEAST_STRETCHED_SHARE = 0.12


class State(NamedTuple):
    key: Array
    shape: Shape
    mean: Array
    root: Array  # of the proposal's covariance
    log_volume: Array  # its log determinant, less that at the mode
    half_df: Array
    shares: Array  # of the t, and then of each stretched Gaussian
    reported: Array  # (chain, parameter): where each chain stands
    log_weight: Array  # (chain,): log(posterior / proposal) there
    proposals: Array  # the last block's, with their log weights, for `adapt`
    log_weights: Array
    credit: Array  # (proposal, stretched Gaussian): its part in the proposal's density


def _most_half_df(size: int) -> int:
    # A t's radius varies far more than a Gaussian's unless its df keeps up with the dimension.
    return 3 + size


def start(
    model: Model, chains: int, data: Any, mode: Mode, key: Array, share: Array, thinning: Array
) -> State:
    """`share` scales the degrees of freedom: the smaller, the heavier the tails."""
    size, count = len(mode.position), chains * BLOCK_LENGTH
    return State(
        key=key,
        shape=Shape.at(mode),
        mean=mode.position,
        root=1.1 * mode.root,
        log_volume=jnp.asarray(size * np.log(1.1)),
        half_df=jnp.maximum(2, jnp.floor(share * _most_half_df(size))),
        shares=jnp.append(0.6, jnp.full(size, 0.4 / size)),
        reported=jnp.tile(model.report(mode.position, data), (chains, 1)),
        log_weight=jnp.full(chains, -jnp.inf, float),
        proposals=jnp.zeros((count, size)),
        log_weights=jnp.zeros(count),
        credit=jnp.zeros((count, size)),
    )


def advance(model: Model, data: Any, state: State) -> tuple[State, Block]:
    key, proposing, accepting = jax.random.split(state.key, 3)
    chains, count = len(state.log_weight), len(state.proposals)
    proposals, log_proposal, credit = _propose(proposing, state)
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
        credit=credit,
    )
    return state, Block(candidates[rows].T, jnp.zeros(rows.T.shape, bool), offers[1].T)


def _propose(key: Array, state: State) -> tuple[Array, Array, Array]:
    """Draws, their log-density up to a constant, and each component's share of that density."""
    count, size = state.proposals.shape
    most = _most_half_df(size)
    # Float32 noise costs half as much, and the densities are of the values actually drawn.
    uniform = jax.random.uniform(key, (count, size + most + 1), jnp.float32, 2**-24)
    normal = (2**0.5 * jax.lax.erf_inv(2 * uniform[:, :size] - 1)).astype(float)
    # A χ² with even df is a sum of exponentials, which is far cheaper than a gamma draw.
    half_df = state.half_df
    chi_square = (
        -2 * jnp.log(uniform[:, size:-1]).astype(float) @ (1.0 * (np.arange(most) < half_df))
    )
    axes = state.root / jnp.linalg.norm(state.root, axis=1, keepdims=True)
    ends, choice = jnp.cumsum(state.shares), uniform[:, -1:]
    stretched = (ends[:-1] <= choice) & (choice < ends[1:])
    white = jnp.where(
        choice < ends[0],
        normal * jnp.sqrt((2 * half_df - 2) / chi_square)[:, None],
        normal + (STRETCH - 1) * (stretched * (normal @ axes.T)) @ axes,
    )

    squares, halves = jnp.sum(white**2, axis=1), np.arange(2, most + 1)
    constants = gammaln(halves + size / 2) - gammaln(halves) - size / 2 * np.log(halves - 1)
    log_t = (halves == half_df) @ constants - (half_df + size / 2) * jnp.log1p(
        squares / (2 * half_df - 2)
    )
    log_normals = ((1 - STRETCH**-2) * (white @ axes.T) ** 2 - squares[:, None]) / 2
    against_t = state.shares[1:] / STRETCH * jnp.exp(log_normals - log_t[:, None])
    total = state.shares[0] + against_t.sum(axis=1)
    return (
        state.mean + white @ state.root.T,
        log_t + jnp.log(total) - state.log_volume,
        against_t / total[:, None],
    )


def adapt(state: State, blocks_left: Array) -> State:
    weights = jnp.exp(state.log_weights - state.log_weights.max())
    weights = jnp.minimum(weights, weights.mean() * len(weights) ** 0.5)  # Ionides's truncation
    shape = state.shape.updated(state.proposals, weights * weights.sum() / jnp.sum(weights**2))
    mean, root = shape.estimate()
    log_volume = jnp.log(jnp.diag(1.02 * shape.whitener @ root)).sum()  # that product is a triangle
    earned = 0.7 * weights @ state.credit / weights.sum()
    stretched = jnp.maximum(earned, LEAST_STRETCHED_SHARE / len(earned))
    # Each chain stays at its posterior draw, with a weight that is out of date until it next moves.
    shares = jnp.append(1 - stretched.sum(), stretched)
    return state._replace(
        shape=shape, mean=mean, root=1.02 * root, shares=shares, log_volume=log_volume
    )


INDEPENDENCE = Sampler(
    "independence", start, advance, adapt, tuning=1.0, warmup_blocks=2, draws_per_ess=12
)
CAUTIOUS_INDEPENDENCE = Sampler(
    "independence", start, advance, adapt, tuning=0.35, warmup_blocks=10, draws_per_ess=40
)
