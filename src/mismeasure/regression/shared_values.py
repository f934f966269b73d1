"""What a unit's rows share, given their outcomes: draws of its normals, and its effects' means."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.posterior.parameters import Values
from mismeasure.regression import clusters, unit_likelihood
from mismeasure.regression.clusters import Point
from mismeasure.regression.dataset import Rows
from mismeasure.regression.model import Regression
from mismeasure.regression.quadrature import Rule
from mismeasure.regression.random_effects import ROOT
from mismeasure.regression.structure import Structure
from mismeasure.regression.unit_likelihood import UnitIntegrand

STEPS = {False: 10, True: 40}  # of Metropolis, by whether there may be several peaks
FROM_PRIOR = {False: 0.1, True: 0.5}  # the share of its proposals
LOGISTIC_SCALE = 0.6  # whose density is nearest a standard normal's


def rule_for(structure: Structure) -> Rule:
    return Regression(structure).rules[structure.fineness]


def draw_normals(structure: Structure, integrand: UnitIntegrand, key: Array) -> Point:
    """By row. Laplace's Gaussian is exact for a linear model, and else guides Metropolis's steps.

    Their proposals ignore the last state and have heavier tails than the target, so a few steps
    forget the start.
    """
    _, arguments, leader, size = integrand

    def log_terms(point: Point) -> Array:
        return integrand.log_terms(point, arguments)

    shape, curved = (size, len(leader)), structure.has_curves and structure.is_curved
    laplace = clusters.find_peaks(log_terms, leader, size, 12)
    if not structure.needs_unit_integral:
        return laplace.at(list(jax.random.normal(key, shape)[:, leader]))

    def log_ratio(point: Array) -> Array:
        """Of the target to the proposal."""
        apart = point - jnp.stack(laplace.peak)
        white = jnp.stack(
            [sum(laplace.lower[i][k] * apart[i] for i in range(k, size)) for k in range(size)]
        )
        near = jax.scipy.stats.logistic.logpdf(white, scale=LOGISTIC_SCALE).sum(axis=0)
        prior, share = jax.scipy.stats.norm.logpdf(point).sum(axis=0), FROM_PRIOR[curved]
        proposal = jnp.logaddexp(np.log1p(-share) + near - laplace.log_width, np.log(share) + prior)
        return clusters.over_units(log_terms(list(point)), leader)[leader] + prior - proposal

    def step(state: tuple[Array, Array], key: Array) -> tuple[tuple[Array, Array], None]:
        uniform = jax.random.uniform(key, (size + 2, len(leader)), minval=1e-15)[:, leader]
        shares, (choosing, accepting) = uniform[:size], uniform[size:]
        near = laplace.at(list(LOGISTIC_SCALE * jax.scipy.special.logit(shares)))
        point = jnp.where(
            choosing < FROM_PRIOR[curved], jax.scipy.special.ndtri(shares), jnp.stack(near)
        )
        ratio = log_ratio(point)
        moves = ratio > state[1] + jnp.log(accepting)
        return (jnp.where(moves, point, state[0]), jnp.where(moves, ratio, state[1])), None

    start = jnp.stack(laplace.peak), jnp.full(len(leader), -jnp.inf)
    return list(jax.lax.scan(step, start, jax.random.split(key, STEPS[curved]))[0][0])


def effects_from(values: Values, normals: Point) -> Array:
    """(effect, row): b = R·normals."""
    return values[ROOT].reshape(len(normals), -1) @ jnp.stack(normals)


def shifted(rows: Rows, shift: Array) -> Rows:
    return rows._replace(offset=shift if rows.offset is None else rows.offset + shift)


def given_effects(rows: Rows, effects: Array | None) -> Rows:
    """With Zb as an offset, and no effects left to average over."""
    if effects is None:
        return rows
    return shifted(rows, jnp.sum(rows.effects * effects, axis=0))._replace(effects=None)


def mean_effects(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """(effect, row): E(b given the data) = RRᵀZᵀ·(the gradient of the log-likelihood in η)."""
    assert structure.effects is not None
    by_unit = functools.partial(unit_likelihood.by_unit, structure, rule_for(structure), values)
    slopes = jax.grad(lambda shift: by_unit(shifted(rows, shift)).sum())(jnp.zeros(len(rows.used)))
    loadings = structure.effects.loadings(values, rows)
    normals = [clusters.over_units(own * slopes, rows.leader)[rows.leader] for own in loadings]
    return effects_from(values, normals)
