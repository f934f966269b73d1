"""One-dimensional integrals against a standard normal, for every row at once."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial.polynomial import polyval
from scipy.special import expit, roots_hermitenorm

from mismeasure import laws
from mismeasure.laws import Numbers

Arguments = TypeVar("Arguments")


class Rule(NamedTuple):
    """Gauss–Hermite nodes, moved to each row's own peak by `newton_steps` steps."""

    order: int
    newton_steps: int = 0


# Each is checked against the next, so the last is never fitted with.
FIXED_RULES = (Rule(5), Rule(13), Rule(41), Rule(161), Rule(641), Rule(2561))
CENTRED_RULES = (Rule(5, 2), Rule(11, 5), Rule(31, 10), Rule(121, 30), Rule(481, 60))
POISSON_RULES = (Rule(3, 1), Rule(7, 3), *CENTRED_RULES[2:])
GENTLE_RULES = (Rule(5), Rule(9, 4), *CENTRED_RULES[2:])  # where rows seldom peak far from 0

_EXP = (1, 1, 1 / 2, 1 / 6, 1 / 24)
# Of tⁱaʲ from i = j = 1, in log E exp(−a·Σ t^(n/2 − 1)·εⁿ/n!), where the sum is from n = 3.
_LAPLACE_SERIES = (
    (-1 / 8, 5 / 24),
    (-1 / 48, 11 / 48, -25 / 48, 5 / 16),
    (-1 / 384, 223 / 1920, -515 / 576, 1373 / 576, -985 / 384, 1105 / 1152),
)


@functools.cache
def nodes_and_weights(order: int) -> tuple[np.ndarray, np.ndarray]:
    """For E f(ε), less the nodes too far out to matter."""
    nodes, weights = roots_hermitenorm(order)
    kept = np.abs(nodes) < 6 + np.log(order)
    return nodes[kept], weights[kept] / weights.sum()


def tanh_sinh(reach: float, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes in (0, 1) that crowd its ends, and weights that sum to 1."""
    steps = np.linspace(-reach, reach, count)
    shares = expit(np.pi * np.sinh(steps))
    weights = np.cosh(steps) * shares * shares[::-1]
    return shares, weights / weights.sum()


def weighted_nodes(
    log_integrand: Callable[[Array, Arguments], Array], arguments: Arguments, rule: Rule, rows: int
) -> tuple[Array, Array]:
    """Nodes ε, and the log of each one's term in E exp(log_integrand(ε, arguments)).

    Both are (node, row).
    """
    nodes, weights = (each[:, None] for each in nodes_and_weights(rule.order))
    points, log_weights = jnp.asarray(nodes), jnp.log(weights)
    if rule.newton_steps:
        # The integral does not depend on where the nodes lie, so neither need its gradient.
        constant = jax.lax.stop_gradient(arguments)
        peak, width = find_peak(lambda at: log_integrand(at, constant), rule.newton_steps, rows)
        points = peak + width * nodes
        log_weights += laws.log(width) + (nodes**2 - points**2) / 2
    # Node by node, each is a vectorised pass over the rows. Fused into their sum, they are not.
    return points, log_weights + jax.lax.map(lambda at: log_integrand(at, arguments), points)


def find_peak(log_integrand: Callable[[Array], Array], steps: int, rows: int) -> tuple[Array, ...]:
    def derivative(function: Callable[[Array], Numbers]) -> Callable[[Array], Numbers]:
        return lambda at: jax.jvp(function, (at,), (jnp.ones_like(at),))

    def step(count: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        at = carry[0]
        (_, slope), (_, bend) = derivative(derivative(log_integrand))(at)
        precision = jnp.maximum(1 - bend, 0.5)
        reach = 3 * 0.85**count  # a shrinking limit ends Newton's cycles on a steep flank
        return at + jnp.clip((slope - at) / precision, -reach, reach), jax.lax.rsqrt(precision)

    return jax.lax.fori_loop(0, steps, step, (jnp.zeros(rows), jnp.ones(rows)))


def logistic_normal(mean: Array, spread: Array, order: int) -> tuple[Array, Array]:
    """E logistic(mean + spread·ε) as exp(excess)·factor, with one exp a row at any odd order."""
    # Far enough down the curve is exponential, so the excess comes off the log exactly.
    excess = jnp.minimum(mean + 150, 0)
    odds_against = jnp.exp(excess - mean)

    def pair(node: Numbers, weight: Numbers) -> Array:
        """The terms at ±node, over their common denominator."""
        growth = jnp.exp(jnp.minimum(node * jnp.abs(spread), 80))
        both = growth + 1 / growth
        return weight * (2 + odds_against * both) / (1 + odds_against * (both + odds_against))

    return excess, _sum_of_pairs(order, 1 / (1 + odds_against), pair)


def poisson_normal(count: Numbers, rate: Array, spread: Array, rule: Rule) -> tuple[Array, Array]:
    """E exp(count·δ − rate·exp(δ)) for δ = spread·ε, as exp(log)·factor, with no logs taken."""
    if rule.order <= 3:  # a series is both faster and closer than so few nodes
        return _poisson_laplace(count, rate, spread**2)
    y, usual, s = jax.lax.stop_gradient((count, rate, spread))

    def step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        at, there = carry
        move = (s * (y - there) - at) / (1 + s**2 * there)
        at += move / jnp.maximum(1, s * move / 2)  # upwards, Newton's step overshoots
        return at, usual * jnp.exp(s * at)

    start, short = (jnp.zeros_like(usual * s), usual + 0 * s), rule.newton_steps <= 3
    peak, there = jax.lax.fori_loop(0, rule.newton_steps, step, start, unroll=short)
    width, there = jax.lax.rsqrt(1 + s**2 * there), rate * jnp.exp(spread * peak)

    def pair(node: Numbers, weight: Numbers) -> Array:
        growth, tilt = (
            jnp.exp(jnp.clip(spread * width * node, -80, 80)),
            (count * spread - peak) * width * node,
        )
        both = there + (1 - width**2) * node**2 / 2
        sides = both + tilt - there * growth, both - tilt - there / growth
        return weight * sum(jnp.exp(jnp.minimum(each, 100)) for each in sides)

    return count * spread * peak - there - peak**2 / 2, width * _sum_of_pairs(rule.order, 1, pair)


def _poisson_laplace(count: Numbers, rate: Array, variance: Array) -> tuple[Array, Array]:
    """Laplace's method with three more terms, at one exp a row.

    Two of Halley's steps find the peak, δ = variance·k. There δ has a variance t, and the count
    gives a share a of its precision. The error is of order t⁴.
    """

    def step(k: Numbers, mean: Array, longest: float) -> Array:
        slope, bend = count - mean - k, 1 + variance * mean
        least = variance * jnp.abs(slope) * bend / longest
        return slope * bend / jnp.maximum(bend**2 + variance**2 * mean * slope / 2, least)

    k = step(0.0, rate, 3.0)
    mean = rate * jnp.exp(variance * k)
    move = step(k, mean, 0.5)
    k, mean = k + move, mean * polyval(variance * move, _EXP)
    width = jax.lax.rsqrt(1 + variance * mean)
    a, t = 1 - width**2, jnp.minimum(variance * width**2, 1)  # beyond 1 the series is of no use
    series = a * sum(t**i * polyval(a, each) for i, each in enumerate(_LAPLACE_SERIES, 1))
    return variance * k * (count - k / 2) - mean + series, width


def _sum_of_pairs(order: int, centre: Numbers, pair: Callable[[Numbers, Numbers], Array]) -> Array:
    """A rule of odd order, from the integrand at 0 and the weighted terms at each ±node."""
    nodes, weights = nodes_and_weights(order)
    middle = len(nodes) // 2
    outer = nodes[middle + 1 :], weights[middle + 1 :]
    if middle < 8:  # written out, the sum fuses into a single pass over the rows
        return sum(map(pair, *outer), weights[middle] * centre)
    return weights[middle] * centre + pair(*(each[:, None] for each in outer)).sum(axis=0)
