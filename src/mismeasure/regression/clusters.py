"""Integrals over the standard normals that a unit's rows share, for every unit at once.

Rows are summed by their unit's number, so units of any sizes lie end to end with no padding.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure import laws
from mismeasure.regression.outcomes.base import Likelihood
from mismeasure.regression.quadrature import Rule, nodes_and_weights

Arguments = TypeVar("Arguments")
Point = list[Array]  # each normal's value

# By fineness, on each axis. Each is checked against the next.
RULES = (Rule(5, 2), Rule(7, 3), Rule(15, 8), Rule(31, 15), Rule(61, 30))
# For binary rows, which leave a skewed posterior, and for so many units that small errors add up.
FINER_RULES, MANY_UNITS = (Rule(7, 2), Rule(11, 4), *RULES[2:]), 500


class Laplace(NamedTuple):
    """A Gaussian like each unit's posterior, with the precision LLᵀ."""

    peak: Point
    lower: list[list[Array]]  # L

    def solve(self, vector: Point) -> Point:
        """L⁻¹·vector."""
        found: Point = []
        for row, own in zip(self.lower, vector, strict=True):
            found.append((own - sum(map(jnp.multiply, row, found))) / row[-1])
        return found

    def moved(self, normals: Point) -> Point:
        """L⁻ᵀ·normals."""
        found: dict[int, Array] = {}
        for k in reversed(range(len(normals))):
            later = sum(self.lower[i][k] * each for i, each in found.items())
            found[k] = (normals[k] - later) / self.lower[k][k]
        return [found[k] for k in range(len(normals))]

    def at(self, normals: Point) -> Point:
        return list(map(jnp.add, self.peak, self.moved(normals)))

    @property
    def log_width(self) -> Array:
        return -laws.log(functools.reduce(jnp.multiply, (row[-1] for row in self.lower)))


def over_units(values: Array, unit: Array, units: int | None = None) -> Array:
    """Each unit's sum along the last axis. A unit's number may be its leading row's."""
    by_row = jnp.moveaxis(values, -1, 0)  # along any other axis, XLA's scatter takes twice as long
    sums = jax.ops.segment_sum(by_row, unit, units or len(unit), mode="promise_in_bounds")
    return jnp.moveaxis(sums, 0, -1)


def _expansion(
    log_terms: Callable[[Point], Array], at: Point
) -> tuple[Array, Point, list[list[Array]]]:
    """Each row's value, gradient, and the lower triangle of its Hessian."""

    def along(k: int, function: Callable[[Point], Array]) -> Callable[[Point], tuple]:
        way = [jnp.full_like(each, i == k) for i, each in enumerate(at)]
        return lambda point: jax.jvp(function, (point,), (way,))

    gradient, hessian = [], []
    for i in range(len(at)):
        found = [along(k, along(i, log_terms))(at) for k in range(i + 1)]  # type: ignore[arg-type]
        value, slope = found[0][0]
        gradient.append(slope)
        hessian.append([bend for _, (_, bend) in found])
    return value, gradient, hessian


def _newton(
    log_terms: Callable[[Point], Array], at: Point, unit: Array
) -> tuple[Array, Laplace, Point]:
    """Each row's value, and each unit's curvature at `at` and the whitened gradient there."""
    value, gradient, hessian = _expansion(log_terms, [each[unit] for each in at])
    sums = iter(over_units(jnp.stack([*gradient, *itertools.chain(*hessian)]), unit, len(at[0])))
    slopes, lower = [next(sums) - own for own in at], list[list[Array]]()
    for _ in at:
        row: Point = []
        for earlier in lower:
            row.append((-next(sums) - sum(map(jnp.multiply, row, earlier))) / earlier[-1])
        # The prior alone gives 1. Less means a stretch that is not concave.
        row.append(jnp.sqrt(jnp.maximum(1 - next(sums) - sum(x**2 for x in row), 0.5)))
        lower.append(row)
    laplace = Laplace(at, lower)
    return value, laplace, laplace.solve(slopes)


def find_peaks(
    log_terms: Callable[[Point], Array], leader: Array, size: int, steps: int
) -> Laplace:
    """With each unit's figures on each of its rows."""
    found = _peaks(log_terms, leader, len(leader), size, steps)
    return jax.tree.map(lambda each: each[leader], found)


def _peaks(
    log_terms: Callable[[Point], Array], unit: Array, units: int, size: int, steps: int
) -> Laplace:
    def step(count: Array, last: Laplace) -> Laplace:
        _, here, white = _newton(log_terms, last.peak, unit)
        move = here.moved(white)
        reach = 3 * 0.85**count  # a shrinking limit ends Newton's cycles on a steep flank
        length = functools.reduce(jnp.maximum, map(jnp.abs, move), reach)
        pairs = zip(last.peak, move, strict=True)
        return here._replace(peak=[own + each * reach / length for own, each in pairs])

    zeros = jnp.zeros(units)
    start = Laplace([zeros] * size, [[zeros + 1] * (k + 1) for k in range(size)])
    return jax.lax.fori_loop(0, steps, step, start)


@functools.cache
def _grid(order: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes, and the logs of their weights against a flat measure."""
    nodes, weights = (
        np.array(list(itertools.product(each, repeat=size))) for each in nodes_and_weights(order)
    )
    weights = weights.prod(axis=1)
    kept = weights > (size > 1) * 10.0 ** -(order + 1)  # the corners add nothing
    return nodes[kept], (np.log(weights) + np.sum(nodes**2, axis=1) / 2)[kept]


def integrate_quadratic(
    log_terms: Callable[[Point], Array], unit: Array, units: int, size: int
) -> tuple[Array, Laplace]:
    """Each unit's log E exp(the sum of its rows' `log_terms`) in closed form, and its posterior."""
    value, laplace, white = _newton(log_terms, [jnp.zeros(units)] * size, unit)
    found = over_units(value, unit, units) + sum(each**2 for each in white) / 2 + laplace.log_width
    return found, laplace._replace(peak=laplace.moved(white))


def integrate(
    log_terms: Callable[[Point, Arguments], Array],
    arguments: Arguments,
    unit: Array,
    units: int,
    size: int,
    rule: Rule,
) -> Array:
    """Each unit's log E exp(the sum of its rows' `log_terms`), by nodes about its own peak."""
    # The integral does not depend on where the nodes lie, so neither need its gradient.
    constant = jax.lax.stop_gradient(arguments)
    laplace = _peaks(lambda at: log_terms(at, constant), unit, units, size, rule.newton_steps)
    nodes, log_weights = _grid(rule.order, size)
    points = laplace.at(list(nodes.T[..., None]))
    # Gathered within the loop, they would keep it from being vectorised.
    terms = jax.lax.map(lambda at: log_terms(at, arguments), [x[:, unit] for x in points])
    terms = over_units(terms, unit, units) + log_weights[:, None] - sum(x**2 for x in points) / 2
    top, factor = Likelihood(terms).total()
    return Likelihood(top + laplace.log_width, factor).logged()
