"""Hamiltonian Monte Carlo with a data set's chains in step, so that none waits for another.

Under `vmap`, NUTS makes every chain wait for the deepest tree. Here a trajectory's length is tuned
in warm-up, and varies between iterations in a pattern that all chains and data sets share.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.engine.base import BLOCK_LENGTH, Block, Model, PyTree, Sampler
from mismeasure.engine.batching import greatest_in_call, map_within_memory
from mismeasure.engine.markov import block_of
from mismeasure.engine.metric import Metric
from mismeasure.engine.mode import Mode

WINDOW = 32  # iterations between refits of the metric
WINDOWS = BLOCK_LENGTH // WINDOW
MOST_STEPS = 128  # in a trajectory of average length
DURATION = 2.2  # of that trajectory, in SDs of the widest direction: a third of a period
# Each trajectory's length over the average. Varying it keeps any direction from coming full circle.
LENGTHS = 0.5 + (np.arange(WINDOW) * 13 % WINDOW + 0.5) / WINDOW
UNSTABLE, DIVERGENT = 10.0, 1000.0  # errors in the energy


class Point(NamedTuple):
    """With chains on each array's first axis."""

    position: Array
    log_density: Array
    gradient: Array


class Trace(NamedTuple):
    """With iterations, and then chains, on each array's first axes."""

    points: Point
    divergent: Array
    bounced: Array


class State(NamedTuple):
    key: Array
    position: Array
    metric: Metric
    log_step: Array
    duration: Array
    target: Array
    windows: Array  # run so far
    adapting: Array


def start(
    model: Model, chains: int, data: PyTree, mode: Mode, key: Array, target: Array, thinning: Array
) -> State:
    """`target` is the acceptance rate that the step size is tuned to."""
    key, scattering = jax.random.split(key)
    return State(
        key=key,
        position=mode.scattered(scattering, chains),
        metric=Metric.of(mode.root),
        log_step=jnp.log(jnp.asarray(0.5, float)),
        duration=jnp.asarray(DURATION, float),
        target=target,
        windows=jnp.zeros((), int),
        adapting=jnp.array(True),
    )


def advance(model: Model, data: PyTree, state: State) -> tuple[State, Block]:
    @jax.jit  # so that it is traced once
    def evaluate(positions: Array) -> Point:
        slope = jax.value_and_grad(lambda position: model.log_density(position, data))
        return Point(positions, *map_within_memory(slope, positions, model.work(data)))

    def window(index: Array, carry: tuple[State, Point, Trace]) -> tuple[State, Point, Trace]:
        state, point, trace = carry
        state, point, new = _window(evaluate, state, point)
        trace = jax.tree.map(lambda whole, part: whole.at[index].set(part), trace, new)
        is_due = state.adapting & ((state.windows <= WINDOWS) | (index % 2 == 1))
        state, point = jax.lax.cond(
            greatest_in_call(is_due),
            lambda: (_learn(state, trace, index), _regrouped(point, new.points, state.windows)),
            lambda: (state, point),
        )
        return state, point, trace

    first = evaluate(state.position)
    blank = Trace(first, *jnp.zeros((2, len(state.position)), bool))
    blank = jax.tree.map(lambda each: jnp.zeros((WINDOWS, WINDOW, *each.shape), each.dtype), blank)
    state, last, trace = jax.lax.fori_loop(0, WINDOWS, window, (state, first, blank))
    positions, divergent = (
        jax.lax.collapse(each, 0, 2).swapaxes(0, 1)
        for each in (trace.points.position, trace.divergent)
    )
    return state._replace(position=last.position), block_of(model, data, positions, divergent)


def adapt(state: State, blocks_left: Array) -> State:
    return state._replace(adapting=blocks_left > 0)


def _window(
    evaluate: Callable[[Array], Point], state: State, point: Point
) -> tuple[State, Point, Trace]:
    velocity, keys = state.metric.velocity(), jax.random.split(state.key, 3)
    # Float32 noise costs half as much.
    normals = jax.random.normal(keys[0], (WINDOW, *point.position.shape), jnp.float32)
    uniforms = jax.random.uniform(keys[1], (WINDOW, 2, len(point.position)), jnp.float32)
    # Long trajectories are wasted on the first, poor metrics.
    most = jnp.where(state.adapting, jnp.minimum(8 * 2.0**state.windows, MOST_STEPS), MOST_STEPS)
    gain = state.adapting * jnp.maximum((1.0 + state.windows) ** -1.5, 0.04)

    def iterate(carry: tuple[Point, Array], given: PyTree) -> PyTree:
        (point, log_step), (momentum, (chance, jitter), length) = carry, given
        step = jnp.exp(log_step)
        steps = jnp.maximum(1, jnp.round(length * jnp.fmin(state.duration / step, most)))
        end, error, bounces = _trajectory(
            evaluate, velocity, point, momentum, step * (1 - 0.3 * jitter[:, None]), steps
        )
        acceptance = jnp.exp(-jnp.maximum(error, 0))
        point = _where(chance < acceptance, end, point)
        # Divergences are too rare to tune by, but unstable trajectories foretell them.
        penalty = 2 * (error > UNSTABLE) * (state.windows > 1) + bounces / steps / 2
        log_step += gain * (jnp.mean(acceptance - penalty) - state.target)
        return (point, log_step), Trace(point, error > DIVERGENT, bounces > 0)

    noise = state.metric.momenta(normals.astype(float)), uniforms.astype(float), LENGTHS
    (point, log_step), trace = jax.lax.scan(iterate, (point, state.log_step), noise)
    return state._replace(key=keys[2], log_step=log_step, windows=state.windows + 1), point, trace


def _trajectory(
    evaluate: Callable[[Array], Point],
    velocity: Callable[[Array], Array],
    first: Point,
    momentum: Array,
    step: Array,
    steps: Array,
) -> tuple[Point, Array, Array]:
    """Leapfrog steps: where they end, the error in the energy, and how many bounced.

    A step to where the density is not finite reverses the momentum instead. That too is reversible
    and keeps volume, so the edge of the support needs no transformation.
    """

    def energy(point: Point, momentum: Array) -> Array:
        return jnp.vecdot(momentum, velocity(momentum)) / 2 - point.log_density

    def leap(index: Array, carry: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
        point, momentum, bounces = carry
        ahead = evaluate(point.position + step * velocity(momentum))
        goes, inside = index < steps, jnp.isfinite(ahead.log_density)
        point = _where(goes & inside, ahead, point)
        momentum = _where(goes & ~inside, -momentum, momentum) + goes * step * point.gradient
        return point, momentum, bounces + (goes & ~inside)

    begun = first, momentum + step / 2 * first.gradient, jnp.zeros(len(step))
    last, final, bounces = jax.lax.fori_loop(0, greatest_in_call(steps).astype(int), leap, begun)
    error = energy(last, final - step / 2 * last.gradient) - energy(first, momentum)
    return last, jnp.where(jnp.isnan(error), jnp.inf, error), bounces


def _where(chains: Array, these: PyTree, others: PyTree) -> PyTree:
    def choose(this: Array, other: Array) -> Array:
        return jnp.where(jnp.expand_dims(chains, range(1, this.ndim)), this, other)

    return jax.tree.map(choose, these, others)


def _learn(state: State, trace: Trace, index: Array) -> State:
    """Refit the metric and the duration to this block's windows, as far as the one at `index`."""
    end = (index + 1) * WINDOW
    length = jnp.minimum(end, state.windows * WINDOW * 3 // 4 - 4)  # the first are a transient
    iterations = np.arange(BLOCK_LENGTH).reshape(WINDOWS, WINDOW)
    used = ((end - length <= iterations) & (iterations < end)).astype(float)
    count, size = length * len(state.position), state.position.shape[-1]

    def centred(values: Array) -> Array:
        """Within each chain, since they may be in different modes."""
        values -= jnp.tensordot(used / length, values)
        return (values * used[..., None, None]).reshape(-1, size) / jnp.sqrt(count)

    draws, gradients = centred(trace.points.position), centred(trace.points.gradient)
    # An edge confines the draws as a gradient would, though none shows.
    confined = jnp.nan_to_num(draws / jnp.sum(draws**2, axis=0))
    gradients -= (trace.bounced[index].any() & (state.windows > 1)) * confined / 2
    metric = state.metric.refitted(draws, gradients, count)
    before, after = (jnp.vdot(gradients, m.velocity()(gradients)) for m in (state.metric, metric))
    # Noise alone would make the widest direction this much wider (Marchenko and Pastur).
    widest = metric.widest_sd(draws) / (1 + jnp.sqrt(size / count))
    return state._replace(
        metric=metric,
        log_step=state.log_step + jnp.nan_to_num(jnp.log(before / after) / 2, posinf=0, neginf=0),
        duration=DURATION * jnp.fmax(widest, 1),
    )


def _regrouped(point: Point, visited: Point, windows: Array) -> Point:
    """After the first block, move chains from where there is next to no mass to the best place.

    A mode's mass is about its density times its widths, which are inverse to the gradients' sizes.
    """
    log_widths = -jnp.log(jnp.mean(visited.gradient**2, axis=0) + 1e-12) / 2
    mass = jnp.nan_to_num(visited.log_density.mean(axis=0) + log_widths.sum(axis=-1), nan=-jnp.inf)
    stranded = mass < mass.max() - 15 - point.position.shape[-1] / 4
    best = jax.tree.map(lambda each: each[jnp.argmax(mass)][None], point)
    return _where((windows == WINDOWS) & stranded, best, point)


# One data set at a time on a CPU, because a call waits for its longest trajectories.
HMC = Sampler(
    "hmc",
    start,
    advance,
    adapt,
    tuning=0.87,
    warmup_blocks=2,
    draws_per_ess=20,
    hasty=True,
    widest=1,
)
CAUTIOUS_HMC = dataclasses.replace(
    HMC, tuning=0.97, warmup_blocks=4, draws_per_ess=40, least_blocks=20, hasty=False
)
COLD_HMC = dataclasses.replace(HMC, from_mode=False)
CAUTIOUS_COLD_HMC = dataclasses.replace(CAUTIOUS_HMC, from_mode=False, warmup_blocks=6)
