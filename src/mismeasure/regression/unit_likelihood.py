"""The likelihood of each independent unit: a row, a cluster, or a person.

The random effects and true values that a unit's rows share are integrated out of their product.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.laws import Response
from mismeasure.posterior.parameters import Values
from mismeasure.regression import clusters
from mismeasure.regression.dataset import Rows
from mismeasure.regression.likelihood import (
    Component,
    Predictor,
    integrated,
    log_integrand,
    of_component,
    over_all,
    over_components,
    over_items,
    predictor,
    with_outcome_read,
)
from mismeasure.regression.outcomes.base import Likelihood
from mismeasure.regression.parts import safe_sqrt
from mismeasure.regression.quadrature import Rule
from mismeasure.regression.structure import Structure


def by_unit(
    structure: Structure, rule: Rule, values: Values, rows: Rows, outcome: bool = True
) -> Array:
    """The log-likelihood of each independent unit, on its leading row. It is not yet weighted."""
    log_jacobian, counts = 0.0, 1 if rows.counts is None else rows.counts
    if outcome:
        values, rows, log_jacobian = with_outcome_read(structure, values, rows)
    if not (outcome and structure.is_grouped):
        each = functools.partial(of_component, structure, rule, values, outcome)
        found = over_all(over_components(structure, values, rows, each, outcome)) + log_jacobian
        return jnp.where(rows.leads, found, 0) if structure.is_shared else counts * found
    if structure.is_shared:
        each = functools.partial(of_person, structure, values)
        found = over_all(over_components(structure, values, rows, each, outcome))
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
            log, factor = integrated(structure, rule, True, values, own, moved)
            return Likelihood(log_weight + log, factor)

        return over_all(over_items(given, components)) * (1 if rows.counts is None else rows.counts)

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
