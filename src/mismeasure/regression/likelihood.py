"""The likelihood of a regression: its parts joined, and the true values integrated out.

A component is a state of the discrete terms, a Gaussian of the exposure's mixture, and a node of
any pinned true value. Within one, true values given a row's readings are Gaussian in closed form.
The row's likelihood is the density of its readings times a one-dimensional integral of its
outcome's, summed over the components. Where rows share random effects or true values, those are
integrated out of the product over each unit's rows.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.engine.batching import batch_size, take
from mismeasure.laws import Numbers, Response
from mismeasure.posterior.parameters import Values
from mismeasure.regression import clusters, pinning, quadrature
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

        found = _each(given_gaussian, structure.exposure.given_covariates(values, own.columns))
        if structure.pinned is None:
            return found
        return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), found)

    states = structure.states
    if structure.discrete and structure.discrete[-1].exposure is None and not outcome:
        states = [each for each in states if not each[-1]]
    found = list(map(given_state, states))
    return jax.tree.map(lambda *arrays: jnp.concatenate(jnp.broadcast_arrays(*arrays)), *found)


def _each(function: Callable[[Item], Result], items: Item) -> Result:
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


def _integrated(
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
    log, factor = _integrated(structure, rule, outcome, values, component.rows, along)
    return Likelihood(component.log_weight + log, factor)


def _over_all(found: Likelihood) -> Array:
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


def by_unit(
    structure: Structure, rule: Rule, values: Values, rows: Rows, outcome: bool = True
) -> Array:
    """The log-likelihood of each independent unit, on its leading row. It is not yet weighted."""
    log_jacobian, counts = 0.0, 1 if rows.counts is None else rows.counts
    if outcome:
        values, rows, log_jacobian = with_outcome_read(structure, values, rows)
    if not (outcome and structure.is_grouped):
        each = functools.partial(of_component, structure, rule, values, outcome)
        found = _over_all(over_components(structure, values, rows, each, outcome)) + log_jacobian
        return jnp.where(rows.leads, found, 0) if structure.is_shared else counts * found
    if structure.is_shared:
        each = functools.partial(of_person, structure, values)
        found = _over_all(over_components(structure, values, rows, each, outcome))
        found = jnp.where(rows.leads, found, 0)
    else:
        found = _of_cluster(structure, rule, values, rows)
    if isinstance(log_jacobian, float):
        return found
    return found + clusters.over_units(counts * log_jacobian, rows.leader)


class UnitIntegrand(NamedTuple):
    """Each row's log-likelihood as `log_terms(point, arguments)`, given its unit's normals."""

    log_terms: Callable[[clusters.Point, Any], Array]
    arguments: Any
    leader: Array
    size: int


def _numbered(structure: Structure, rows: Rows) -> tuple[Array, int]:
    """Each row's unit, and how many there may be."""
    if not structure.units:
        return rows.leader, len(rows.leader)
    return (jnp.cumsum(rows.leads) - 1)[rows.leader], structure.units


def _unit_rule(structure: Structure) -> Rule:
    is_harder = structure.outcome.is_binary or structure.units > clusters.MANY_UNITS
    return (clusters.FINER_RULES if is_harder else clusters.RULES)[structure.fineness]


def _integrate_units(structure: Structure, integrand: UnitIntegrand, rows: Rows) -> Array:
    (log_terms, arguments, _, size), (unit, units) = integrand, _numbered(structure, rows)
    if structure.needs_unit_integral:
        found = clusters.integrate(log_terms, arguments, unit, units, size, _unit_rule(structure))
    else:
        found, _ = clusters.integrate_quadratic(
            lambda x: log_terms(x, arguments), unit, units, size
        )
    return jnp.where(rows.leads, found[unit], 0)


def _of_cluster(structure: Structure, rule: Rule, values: Values, rows: Rows) -> Array:
    """Exact Gaussian rows give each cluster a normal posterior. Only the others then need nodes."""
    if not (room := structure.censored_rows):
        return _integrate_units(structure, cluster_integrand(structure, rule, values, rows), rows)
    (unit, units), is_exact = _numbered(structure, rows), rows.response.is_exact
    plain = dataclasses.replace(structure, outcome=structure.outcome.uncensored())
    response = Response(jnp.where(is_exact, rows.response.lower, 0))
    exact = cluster_integrand(
        plain, rule, values, rows.without(~is_exact)._replace(response=response)
    )
    found, posterior = clusters.integrate_quadratic(
        lambda point: exact.log_terms(point, exact.arguments), unit, units, exact.size
    )
    index, own = rows.only(rows.used & ~is_exact, room)
    rest = cluster_integrand(structure, rule, values, own)
    found += clusters.integrate(
        lambda point, given: rest.log_terms(given[0].at(point), given[1]),
        (jax.tree.map(lambda each: each[unit[index]], posterior), rest.arguments),
        unit[index],
        units,
        rest.size,
        _unit_rule(structure),
    )
    return jnp.where(rows.leads, found[unit], 0)


def cluster_integrand(
    structure: Structure, rule: Rule, values: Values, rows: Rows
) -> UnitIntegrand:
    """Over the random effects. Each row's own true values are integrated out within it."""
    assert structure.effects is not None

    def ready(component: Component) -> tuple[Array, Array, Predictor]:
        along = predictor(structure, values, component)
        return component.log_weight, component.rows.response.lower, along

    def log_terms(point: clusters.Point, arguments: Any) -> Array:
        values, rows, loadings, components = arguments
        shift = sum(map(jnp.multiply, loadings, point))

        def given(component: tuple[Array, Array, Predictor]) -> Likelihood:
            log_weight, lower, along = component
            own = rows._replace(response=rows.response._replace(lower=lower))
            moved = along._replace(mean=along.mean + shift)
            log, factor = _integrated(structure, rule, True, values, own, moved)
            return Likelihood(log_weight + log, factor)

        return _over_all(_each(given, components)) * (1 if rows.counts is None else rows.counts)

    loadings = structure.effects.loadings(values, rows)
    arguments = values, rows, loadings, over_components(structure, values, rows, ready, True)
    return UnitIntegrand(log_terms, arguments, rows.leader, len(loadings))


def person_integrand(
    structure: Structure, values: Values, component: Component, merge: bool = True
) -> UnitIntegrand:
    """Over any random effects and then ε, which a person's rows share, within one component.

    Where ε moves each of their rows alike, it may `merge` with a random intercept.
    """
    rows, along, effects = (
        component.rows,
        predictor(structure, values, component),
        structure.effects,
    )
    loadings, has_own = effects.loadings(values, rows) if effects else [], structure.is_spread
    is_level = all(structure.own_slope(each.term) is not None for each in structure.latent)
    is_intercept = effects and effects.has_intercept and effects.size == 1
    if merge and is_intercept and is_level and structure.is_straight:
        loadings, has_own = [safe_sqrt(loadings[0] ** 2 + along.sd**2)], False

    def log_terms(point: clusters.Point, arguments: Any) -> Array:
        values, rows, loadings, along = arguments
        moved = along._replace(mean=along.mean + sum(map(jnp.multiply, loadings, point)))
        at = point[-1] if has_own else jnp.zeros(1)
        return log_integrand(structure, True, at, (values, rows, moved))

    arguments = values, rows, loadings, along
    return UnitIntegrand(log_terms, arguments, rows.leader, len(loadings) + has_own)


def of_person(structure: Structure, values: Values, component: Component) -> Likelihood:
    integrand, rows = person_integrand(structure, values, component), component.rows
    if integrand.size:
        found = _integrate_units(structure, integrand, rows)
    else:
        found = clusters.over_units(integrand.log_terms([], integrand.arguments), rows.leader)
    return Likelihood(component.log_weight + found)
