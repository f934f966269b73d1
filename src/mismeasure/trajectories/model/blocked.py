"""The default sampler for trajectories: Metropolis within Gibbs, with every subject at once.

An iteration is three turns, each of which updates the subjects twice, then the population and the
assay. Proposals are shaped during warm-up and then frozen.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.engine.base import BLOCK_LENGTH, Block, Sampler
from mismeasure.engine.mode import Mode
from mismeasure.trajectories.model.kinetics import Cohort, Kinetics, Parameters
from mismeasure.trajectories.model.moves import Blocks, Chain, GaussianPriors, Moves, movable
from mismeasure.trajectories.model.proposals import Proposal, moments, uniforms
from mismeasure.trajectories.model.timing import COMPONENTS

TURNS = 3
GAIN = 0.15


class State(NamedTuple):
    key: Array
    chains: Chain
    gaussians: GaussianPriors
    proposals: Blocks[Proposal]
    seen: Blocks[tuple[Array, Array]]  # the moments of the last block's draws
    refits: Array
    gain: Array
    iterations: Array  # for each draw kept


def start(
    model: Kinetics, chains: int, data: Cohort, mode: Mode, key: Array, _: Array, thinning: Array
) -> State:
    key, scattering = jax.random.split(key)
    scatter = jax.random.uniform(scattering, (chains, len(mode.position)), float, -0.3, 0.3)

    def begin(position: Array) -> Chain:
        at, _ = model.constrain(position, data)
        log_steps = Blocks(*(jnp.full(each.shape[1], -1.0) for each in Blocks.of(at)))
        return Chain(at, model.log_likelihoods(at.subjects, at.assay, data), log_steps)

    begun, priors = jax.vmap(begin)(mode.position + scatter), data.priors
    centres = Blocks.of(jax.tree.map(lambda each: each[0], begun.at))
    narrowing = 1 / jnp.sqrt(data.real.sum())
    sizes = Blocks(
        jnp.append(jnp.full(3, 0.3), 0.3 * priors.peak_time.unit)[:, None],
        narrowing * priors.assay.unit[:, None],
        narrowing * jnp.vstack([priors.coefficients.unit.reshape(3, -1).T, priors.sds.unit]),
    )
    proposals = Blocks(*map(Proposal.around, centres, sizes, movable(model, data)))
    seen = Blocks(*((proposal.mean, proposal.covariance) for proposal in proposals))
    return State(
        key,
        begun,
        GaussianPriors.of(data),
        proposals,
        seen,
        jnp.zeros(()),
        jnp.array(GAIN),
        thinning,
    )


def _iterate(moves: Moves, chain: Chain, key: Array) -> Chain:
    columns, subjects = moves.data.design.shape
    shapes = [(5, subjects), (7, subjects), (columns + 1, 3), (3, 2, 3), (columns + 3,), (5,)]
    shapes.append((0 if moves.data.timing is None else 4 * COMPONENTS + subjects,))
    sizes = [math.prod(shape) for shape in shapes]

    def take_turn(chain: Chain, inputs: tuple[Array, Array]) -> tuple[Chain, None]:
        turn, uniform = inputs
        redraws, shifts, coefficients, sds, noncentred, assay, hyper = map(
            jnp.reshape, jnp.split(uniform, np.cumsum(sizes)[:-1]), shapes
        )
        chain = moves.redraw_subjects(chain, redraws)
        chain = moves.shift_subjects(chain, shifts, turn)
        if not moves.model.single:
            chain = moves.update_coefficients(chain, coefficients, jnp.where(turn == 1, 0.95, 0))
            chain = moves.update_sds(chain, sds)
            chain = moves.update_noncentred(chain, noncentred)
        chain = moves.update_timing(chain, hyper)
        return moves.update_assay(chain, assay, walking=turn == 1), None

    inputs = jnp.arange(TURNS), uniforms(key, (TURNS, sum(sizes)))
    return jax.lax.scan(take_turn, chain, inputs)[0]


def advance(model: Kinetics, data: Cohort, state: State) -> tuple[State, Block]:
    moves = Moves(model, data, state.gaussians, state.proposals, state.gain)
    count = len(state.chains.log_likelihoods)

    def keep_one(chains: Chain, key: Array) -> tuple[Chain, Parameters]:
        def iterate(index: Array, chains: Chain) -> Chain:
            keys = jax.random.split(jax.random.fold_in(key, index), count)
            return jax.vmap(functools.partial(_iterate, moves))(chains, keys)

        chains = jax.lax.fori_loop(0, state.iterations, iterate, chains)
        return chains, chains.at

    keys = jax.random.split(state.key, 1 + BLOCK_LENGTH)
    chains, path = jax.lax.scan(keep_one, state.chains, keys[1:])
    blocks = jax.vmap(jax.vmap(Blocks.of))(path)
    # The first block starts far away, so the start of each is left out.
    seen = Blocks(*(moments(each[BLOCK_LENGTH // 4 :]) for each in blocks))
    draws = jax.vmap(jax.vmap(lambda at: model.describe(at, data)))(path).T
    latent = path.subjects[:: model.keep_every].transpose(2, 3, 1, 0) if model.keep_every else None
    block = Block(draws, jnp.zeros(draws.shape[1:], bool), latent=latent)
    return state._replace(key=keys[0], chains=chains, seen=seen), block


def adapt(state: State, blocks_left: Array) -> State:
    # Early blocks were drawn with poor proposals and are soon forgotten; later ones are averaged.
    weight = jnp.clip(1 / state.refits, 0.25, 0.95)
    proposals = (
        proposal.refitted(*seen, weight)
        for proposal, seen in zip(state.proposals, state.seen, strict=True)
    )
    return state._replace(
        proposals=Blocks(*proposals), refits=state.refits + 1, gain=GAIN / 2 * (blocks_left > 0)
    )


BLOCKED = Sampler(
    "gibbs",
    start,
    advance,
    adapt,
    tuning=0.0,
    warmup_blocks=4,
    draws_per_ess=80,
    thinning=1,
    from_mode=False,
    widest=1,  # on a CPU, what a wider call saves is lost in waiting for its slowest member
)
PATIENT_BLOCKED = dataclasses.replace(BLOCKED, warmup_blocks=8, draws_per_ess=40, thinning=4)
