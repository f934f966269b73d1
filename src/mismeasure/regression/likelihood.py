"""The likelihood of a row: a regression's parts joined, and the true values integrated out.

A component is a state of the discrete terms, a Gaussian of the exposure's mixture, and a node of
any pinned true value. Within one, true values given a row's readings are Gaussian in closed form.
The row's likelihood is the density of its readings times a one-dimensional integral of its
outcome's, summed over the components.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.engine.batching import batch_size, take
from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import Values
from mismeasure.regression import pinning, quadrature
from mismeasure.regression.dataset import Rows, combine
from mismeasure.regression.outcomes.base import Likelihood
from mismeasure.regression.outcomes.location_scale import SIGMA
from mismeasure.regression.parts import COEFFICIENTS, Gaussian, safe_sqrt
from mismeasure.regression.quadrature import Rule
from mismeasure.regression.structure import Structure

Item = TypeVar("Item")
Result = TypeVar("Result")


class Component(NamedTuple):
    log_weight: Array  # its prior weight times the density of the row's detected readings
    state: Sequence[Numbers]  # each discrete term's category
    rows: Rows  # given that state
    posterior: Gaussian  # of the latent values, given those readings


class Predictor(NamedTuple):
    """A row's η and one latent value, along the standard normal ε that is integrated over.

    η = mean + sd·ε, or if it is curved, mean + slope·(true value) plus the curves. The latent
    value is centre + loading·ε, give or take a `residual_variance` when there are other terms.
    """

    mean: Array
    sd: Array
    centre: Array
    loading: Array
    residual_variance: Array | float = 0.0
    slope: Array | float = 0.0


def over_components(
    structure: Structure,
    values: Values,
    rows: Rows,
    function: Callable[[Component], Result],
    outcome: bool = False,
) -> Result:
    """`function` of each component, stacked on a first axis.

    The readings of a misclassified `outcome` count only if it is asked for.
    """

    def given_state(state: tuple[int, ...]) -> Result:
        log_chance, own = jnp.zeros(()), structure.given(rows, state)
        for (error, exposure), category in zip(structure.discrete, state, strict=True):
            if exposure:
                log_chance += rows.used * exposure.log_density(values, own.columns, category)
            if exposure or outcome:
                log_chance += error.log_density(values, error.of(rows), category)

        def finish(log_weight: Array, gaussian: Gaussian) -> Result:
            log_weight = log_chance + rows.used * log_weight
            return function(Component(log_weight, [1.0 * k for k in state], own, gaussian))

        def given_gaussian(pair: tuple[Array, Gaussian]) -> Result:
            log_weight, gaussian = pair
            for part in structure.measurements:
                if not part.of_outcome:
                    gaussian, log_density = part.update(values, gaussian, own)
                    log_weight += log_density
            if structure.pinned is None:
                return finish(log_weight, gaussian)
            log_masses, nodes = pinning.pinned(structure, rows, gaussian)
            return jax.vmap(finish)(log_weight + log_masses, nodes)

        found = over_items(given_gaussian, structure.exposure.given_covariates(values, own.columns))
        if structure.pinned is None:
            return found
        return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), found)

    states = structure.states if outcome else structure.covariate_states
    found = list(map(given_state, states))
    return jax.tree.map(lambda *arrays: jnp.concatenate(jnp.broadcast_arrays(*arrays)), *found)


def over_items(function: Callable[[Item], Result], items: Item) -> Result:
    if batch_size(items) > 1:
        return jax.vmap(function)(items)
    return jax.tree.map(lambda array: jnp.asarray(array)[None], function(take(items, 0)))


def slope_of(structure: Structure, values: Values, component: Component, term: int) -> Numbers:
    """How η changes with a true value, which differs by row under an interaction."""
    coefficients, rows, j = values[COEFFICIENTS], component.rows, structure.pinned

    def sum_of(terms: set[int]) -> Numbers:
        own = [each.terms == terms and each.curve is None for each in structure.coefficients]
        columns = tuple(
            c.column if o else None for c, o in zip(structure.coefficients, own, strict=True)
        )
        slope = sum(coefficients[k] for k, o in enumerate(own) if o and columns[k] is None)
        if any(column is not None for column in columns):
            return slope + combine(coefficients, columns, rows.columns)
        return slope

    if j is None:
        return sum_of({term})
    if term == j:
        return 0.0
    held = structure.measurements[j].true_value(component.posterior.mean[j])
    return sum_of({term}) + sum_of({term, j}) * held


def error_free_predictor(structure: Structure, values: Values, rows: Rows) -> Array:
    columns = tuple(each.column if each.term is None else None for each in structure.coefficients)
    eta = combine(values[COEFFICIENTS], columns, rows.columns)
    return eta if rows.offset is None else eta + rows.offset


def predictor(structure: Structure, values: Values, component: Component) -> Predictor:
    rows, (mean, covariance) = component.rows, component.posterior
    eta, zero = error_free_predictor(structure, values, rows), jnp.zeros(1)
    if not structure.latent:
        return Predictor(eta, zero, zero, zero)
    slopes = [slope_of(structure, values, component, j) for j in range(len(mean))]
    if structure.is_curved:
        return Predictor(eta, zero, mean[0], safe_sqrt(covariance[0][0]), slope=slopes[0])
    if structure.pinned is None:
        eta += sum(map(jnp.multiply, slopes, mean))
    else:
        eta = values[COEFFICIENTS] @ structure.design(rows, mean)
        eta += 0 if rows.offset is None else rows.offset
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
    slopes = [slope_of(structure, values, component, j) for j in range(len(covariance))]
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
    latent = along.centre + along.loading * at
    eta = along.mean + along.slope * structure.measurements[0].true_value(latent)
    if not structure.has_curves or rows.curves is None:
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


def integrated(
    structure: Structure, rule: Rule, outcome: bool, values: Values, rows: Rows, along: Predictor
) -> Likelihood:
    """What is not Gaussian in each row's likelihood, averaged over ε."""
    family = structure.outcome
    if not structure.is_spread and not (family.is_linear and structure.is_straight):
        return Likelihood(log_integrand(structure, outcome, jnp.zeros(1), (values, rows, along)))
    arguments = values, rows.response, along.mean, along.sd, rule, rows.share
    if structure.is_straight and (found := family.marginal(*arguments)):
        factor = None if found.factor is None else jnp.where(rows.used, found.factor, 1)
        return Likelihood(rows.used * found.log, factor)
    return Likelihood(weighted_nodes(structure, rule, outcome, values, rows, along)[1]).total()


def of_component(
    structure: Structure, rule: Rule, values: Values, outcome: bool, component: Component
) -> Likelihood:
    """Each row's joint likelihood with this component; without `outcome`, of its readings alone."""
    if not outcome and not structure.limited:
        return Likelihood(component.log_weight)
    along = (
        predictor(structure, values, component)
        if outcome
        else without_predictor(structure, component)
    )
    log, factor = integrated(structure, rule, outcome, values, component.rows, along)
    return Likelihood(component.log_weight + log, factor)


def over_all(found: Likelihood) -> Array:
    return (take(found, 0) if len(found.log) == 1 else found.total()).logged()


def with_outcome_read(
    structure: Structure, values: Values, rows: Rows
) -> tuple[Values, Rows, Numbers]:
    """A mismeasured outcome is its unbiased reading, with the error's variance added to σ².

    Also each row's log Jacobian.
    """
    if not (part := structure.outcome_measurement):
        return values, rows, 0.0
    reading, variance, log_jacobian = part.as_outcome(values, rows)
    values = values | {SIGMA: jnp.sqrt(values[SIGMA][0] ** 2 + variance)[None]}
    response = rows.response._replace(lower=reading)
    return values, rows._replace(response=response), rows.used * log_jacobian
