"""Averages over the random effects, which add a normal Zb to each row's η."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.posterior.parameters import Values
from mismeasure.regression.dataset import Rows
from mismeasure.regression.outcomes.base import Times
from mismeasure.regression.parts import safe_sqrt
from mismeasure.regression.quadrature import nodes_and_weights
from mismeasure.regression.structure import Structure

ORDER = 41
REACH, HALVINGS = 8.0, 40  # of the search for a quantile, in SDs of Zb


def spread_of_effects(structure: Structure, values: Values, rows: Rows) -> Array | None:
    """The SD of Zb, unless there are no effects or they are given."""
    if structure.effects is None or rows.effects is None:
        return None
    return safe_sqrt(jnp.asarray(sum(x**2 for x in structure.effects.loadings(values, rows))))


def averaged(function: Callable[[Array], Array], sd: Array, eta: Array) -> Array:
    """E function(η + sd·ε), for a standard normal ε."""
    nodes, weights = nodes_and_weights(ORDER)
    return jnp.tensordot(weights, jax.lax.map(lambda at: function(eta + sd * at), nodes), 1)


class PopulationTimes(Times):
    """Of a person from a group that is picked at random."""

    def __init__(self, within: Times, sd: Array) -> None:
        self.within, self.sd = within, sd

    def survival(self, values: Values, eta: Array, time: Array) -> Array:
        return averaged(lambda at: self.within.survival(values, at, time), self.sd, eta)

    def hazard(self, values: Values, eta: Array, time: Array) -> Array:
        def density(at: Array) -> Array:
            left = self.within.survival(values, at, time)
            return jnp.where(left > 0, left * self.within.hazard(values, at, time), 0)

        return averaged(density, self.sd, eta) / self.survival(values, eta, time)

    def quantile(self, values: Values, eta: Array, probability: Array) -> Array:
        """It is some group's own quantile, and that group is found by bisection."""

        def time_at(normal: Array | float) -> Array:
            return self.within.quantile(values, eta + self.sd * normal, probability)

        later = jnp.sign(time_at(1.0) - time_at(-1.0))

        def halve(count: Array, normal: Array) -> Array:
            is_early = self.survival(values, eta, time_at(normal)) > 1 - probability
            return normal + jnp.where(is_early, later, -later) * REACH * 0.5 ** (count + 1)

        return time_at(jax.lax.fori_loop(0, HALVINGS, halve, jnp.zeros_like(later)))

    def mean(self, values: Values, eta: Array, horizon: Array) -> Array:
        return averaged(lambda at: self.within.mean(values, at, horizon), self.sd, eta)


def times_of(structure: Structure, values: Values, rows: Rows) -> Times:
    """In each row's own stratum."""
    within = structure.outcome.times(rows.response.stratum)
    sd = spread_of_effects(structure, values, rows)
    return within if sd is None else PopulationTimes(within, sd)
