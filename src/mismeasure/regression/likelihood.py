"""The likelihood of a regression: its parts joined, and the true values integrated out.

Within each component (a category of an `mc` term, and a Gaussian of the exposure's mixture), true
values given a row's readings are Gaussian in closed form. The row's likelihood is the density of
its readings times a one-dimensional integral of its outcome's, summed over the components.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.engine.batching import batch_size, take
from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import Values
from mismeasure.regression import quadrature
from mismeasure.regression.dataset import Rows, combine
from mismeasure.regression.outcomes.base import Likelihood
from mismeasure.regression.parts import COEFFICIENTS, Gaussian
from mismeasure.regression.quadrature import Rule
from mismeasure.regression.structure import Structure

Item = TypeVar("Item")
Result = TypeVar("Result")


class Component(NamedTuple):
    log_weight: Array  # its prior weight times the density of the row's detected readings
    category: Numbers
    rows: Rows  # given that category
    posterior: Gaussian  # of the latent values, given those readings


class Predictor(NamedTuple):
    """A row's η and one latent value, along the standard normal ε that is integrated over.

    η = mean + sd·ε, plus the curved part if any. The latent value is centre + loading·ε, give or
    take a `residual_variance` when there are other terms.
    """

    mean: Array
    sd: Array
    centre: Array
    loading: Array
    residual_variance: Array | float = 0.0


def over_components(
    structure: Structure, values: Values, rows: Rows, function: Callable[[Component], Result]
) -> Result:
    """`function` of each component, stacked on a first axis."""

    def given_category(category: float) -> Result:
        log_chance, own = jnp.zeros(()), rows.given(category)
        if structure.binary and rows.categories:
            error, exposure = structure.binary
            log_chance = rows.used * exposure.log_density(values, rows.columns, category)
            log_chance += error.log_density(values, rows.categories, category)

        def given_gaussian(pair: tuple[Array, Gaussian]) -> Result:
            log_weight, gaussian = pair
            for part in structure.measurements:
                gaussian, log_density = part.update(values, gaussian, rows)
                log_weight += log_density
            return function(Component(log_chance + rows.used * log_weight, category, own, gaussian))

        return _each(given_gaussian, structure.exposure.given_covariates(values, own.columns))

    found = [given_category(category) for category in ((0.0, 1.0) if structure.binary else (0.0,))]
    return jax.tree.map(lambda *arrays: jnp.concatenate(jnp.broadcast_arrays(*arrays)), *found)


def _each(function: Callable[[Item], Result], items: Item) -> Result:
    if batch_size(items) > 1:
        return jax.vmap(function)(items)
    return jax.tree.map(lambda array: jnp.asarray(array)[None], function(take(items, 0)))


def safe_sqrt(variance: Array) -> Array:
    """A square root with a finite gradient on rows whose variance is zero."""
    return jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0)


def slope_of(structure: Structure, values: Values, rows: Rows, term: int) -> Numbers:
    """How η changes with a true value, which differs by row under an interaction."""
    own = [each.term == term and each.curve is None for each in structure.coefficients]
    columns = tuple(
        c.column if o else None for c, o in zip(structure.coefficients, own, strict=True)
    )
    slope = sum(values[COEFFICIENTS][k] for k, o in enumerate(own) if o and columns[k] is None)
    if any(column is not None for column in columns):
        return slope + combine(values[COEFFICIENTS], columns, rows.columns)
    return slope


def error_free_predictor(structure: Structure, values: Values, rows: Rows) -> Array:
    columns = tuple(each.column if each.term is None else None for each in structure.coefficients)
    eta = combine(values[COEFFICIENTS], columns, rows.columns)
    return eta if rows.offset is None else eta + rows.offset


def predictor(structure: Structure, values: Values, component: Component) -> Predictor:
    rows, (mean, covariance) = component.rows, component.posterior
    eta, zero = error_free_predictor(structure, values, rows), jnp.zeros(1)
    if not structure.measurements:
        return Predictor(eta, zero, zero, zero)
    if structure.is_curved:
        return Predictor(eta, zero, mean[0], safe_sqrt(covariance[0][0]))
    slopes = [slope_of(structure, values, rows, j) for j in range(len(mean))]
    eta += sum(map(jnp.multiply, slopes, mean))
    if len(slopes) == 1:
        loading = safe_sqrt(covariance[0][0])
        return Predictor(eta, slopes[0] * loading, mean[0], loading)
    with_eta = covariances_with_predictor(structure, values, component)
    sd = safe_sqrt(jnp.asarray(sum(map(jnp.multiply, slopes, with_eta))))
    j = structure.limited.term if structure.limited else 0
    loading = with_eta[j] / jnp.where(sd > 0, sd, 1)
    return Predictor(eta, sd, mean[j], loading, covariance[j][j] - loading**2)


def covariances_with_predictor(
    structure: Structure, values: Values, component: Component
) -> list[Numbers]:
    """Each latent value's covariance with η."""
    covariance = component.posterior.covariance
    slopes = [slope_of(structure, values, component.rows, j) for j in range(len(covariance))]
    return [sum(map(jnp.multiply, slopes, row)) for row in covariance]


def without_predictor(structure: Structure, component: Component) -> Predictor:
    """Along the latent value that may have non-detects, when the outcome plays no part."""
    j, zero = structure.limited.term if structure.limited else 0, jnp.zeros(1)
    mean, covariance = component.posterior
    return Predictor(zero, zero, mean[j], safe_sqrt(covariance[j][j]))


def predictor_at(
    structure: Structure, values: Values, rows: Rows, along: Predictor, at: Numbers
) -> Array:
    """η at ε = `at`."""
    if not structure.is_curved:
        return along.mean + along.sd * at
    latent, slope = along.centre + along.loading * at, slope_of(structure, values, rows, 0)
    eta = along.mean + slope * structure.measurements[0].true_value(latent)
    if rows.curves is None:
        return eta
    own = np.array([k for k, each in enumerate(structure.coefficients) if each.curve is not None])
    return eta + rows.curves.weighted(values[COEFFICIENTS][own]).at(latent)[0]


def log_integrand(
    structure: Structure, outcome: bool, at: Array, arguments: tuple[Values, Rows, Predictor]
) -> Array:
    """What is not Gaussian in a row's likelihood: its outcome, and its non-detects."""
    values, rows, along = arguments
    total = jnp.zeros_like(at * rows.used)
    if outcome:
        eta = predictor_at(structure, values, rows, along, at)
        total = rows.used * structure.outcome.log_density(values, rows.response, eta)
    if part := structure.limited:
        latent = along.centre + along.loading * at
        total += part.log_remainder(values, rows, latent, along.residual_variance)
    return total


def weighted_nodes(
    structure: Structure, rule: Rule, outcome: bool, values: Values, rows: Rows, along: Predictor
) -> tuple[Array, Array]:
    integrand = functools.partial(log_integrand, structure, outcome)
    return quadrature.weighted_nodes(integrand, (values, rows, along), rule, len(rows.used))


def of_component(
    structure: Structure, rule: Rule, values: Values, outcome: bool, component: Component
) -> Likelihood:
    """Each row's joint likelihood with this component; without `outcome`, of its readings alone."""
    rows, log_weight = component.rows, component.log_weight
    if not outcome and not structure.limited:
        return Likelihood(log_weight)
    along = (
        predictor(structure, values, component)
        if outcome
        else without_predictor(structure, component)
    )
    family, arguments = structure.outcome, (values, rows.response, along.mean)
    if not structure.measurements and not family.is_linear:
        return Likelihood(log_weight + rows.used * family.log_density(*arguments))
    if structure.is_straight and (found := family.marginal(*arguments, along.sd, rule, rows.share)):
        factor = None if found.factor is None else jnp.where(rows.used, found.factor, 1)
        return Likelihood(log_weight + rows.used * found.log, factor)
    _, terms = weighted_nodes(structure, rule, outcome, values, rows, along)
    top, factor = Likelihood(terms).total()
    return Likelihood(log_weight + top, factor)


def by_unit(
    structure: Structure, rule: Rule, values: Values, rows: Rows, outcome: bool = True
) -> Array:
    """The log-likelihood of each independent unit, which is a row."""
    each = functools.partial(of_component, structure, rule, values, outcome)
    found = over_components(structure, values, rows, each)
    return (take(found, 0) if len(found.log) == 1 else found.total()).logged()
