"""Each row's true values, given the parameters: expectations over them, and draws of them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.posterior.parameters import Values
from mismeasure.regression import likelihood, population, quadrature, shared_values, unit_likelihood
from mismeasure.regression.dataset import Rows
from mismeasure.regression.likelihood import Component, Predictor
from mismeasure.regression.parts import COEFFICIENTS, safe_sqrt
from mismeasure.regression.quadrature import Rule
from mismeasure.regression.structure import Structure

FINE_RULE = Rule(31, 10)
GRID_POINTS = 256


class Truth(NamedTuple):
    """One draw of what is unseen, by row."""

    latents: list[Array]  # of the continuous covariates
    state: list[Array]  # each discrete term's category
    effects: Array | None = None  # (effect, row), of the row's group

    def predictor(self, structure: Structure, values: Values, rows: Rows) -> Array:
        design = structure.design(structure.given(rows, self.state), self.latents)
        offset = shared_values.given_effects(rows, self.effects).offset
        return values[COEFFICIENTS] @ design + (0 if offset is None else offset)


def on_every_row(structure: Structure, rows: Rows) -> Rows:
    """With a person's non-detects on each of their rows, where the likelihood has them on one."""
    if not (structure.is_shared and structure.censored):
        return rows
    readings, j = list(rows.readings), structure.censored.term
    readings[j] = readings[j]._replace(non_detects=readings[j].non_detects[..., rows.leader])
    return rows._replace(readings=tuple(readings))


def _log_chances(structure: Structure, values: Values, rows: Rows, outcome: bool) -> Array:
    """(component, row), up to a constant for each row."""
    if structure.components == 1:
        return jnp.zeros((1, len(rows.used)))
    each = functools.partial(likelihood.of_component, structure, FINE_RULE, values, outcome)
    return likelihood.over_components(structure, values, rows, each, outcome).logged()


def _expect(
    structure: Structure, values: Values, rows: Rows, function: Callable[[Component], Array]
) -> Array:
    rows = on_every_row(structure, rows)
    chances = jax.nn.softmax(_log_chances(structure, values, rows, outcome=False), axis=0)
    found = likelihood.over_components(structure, values, rows, function)
    return jnp.sum(chances * jnp.moveaxis(found, 0, -2), axis=-2)


def _nodes(
    structure: Structure, values: Values, rows: Rows, along: Predictor
) -> tuple[Array, Array]:
    """Nodes and normalised weights for ε given the readings, non-detects included."""
    rule = FINE_RULE if structure.limited else Rule(FINE_RULE.order)
    nodes, terms = likelihood.weighted_nodes(structure, rule, False, values, rows, along)
    return jnp.broadcast_to(nodes, terms.shape), jax.nn.softmax(terms, axis=0)


def expected_design(structure: Structure, values: Values, rows: Rows) -> Array:
    """E(design given the readings and covariates), as regression calibration uses it."""

    def given(component: Component) -> Array:
        rows, (means, covariance) = component.rows, component.posterior
        if structure.is_straight or not structure.is_spread:
            return structure.design(rows, means)
        along = likelihood.without_predictor(structure, component)
        nodes, weights = _nodes(structure, values, rows, along)
        own = covariance[structure.limited.term if structure.limited else 0]
        loadings = [each / jnp.where(along.loading > 0, along.loading, 1) for each in own]

        def at(node: Array) -> Array:
            pairs = zip(means, loadings, strict=True)
            return structure.design(rows, [mean + loading * node for mean, loading in pairs])

        return jnp.sum(weights[:, None] * jax.vmap(at)(nodes), axis=0)

    return _expect(structure, values, rows, given)


def expected_over_predictor(
    structure: Structure, values: Values, rows: Rows, function: Callable[[Array], Array]
) -> Array:
    """E(function(η) given the readings and covariates), for an elementwise function.

    It is over any random effects too.
    """
    sd, is_spread = population.spread_of_effects(structure, values, rows), structure.is_spread
    if sd is not None and not structure.is_straight:
        function, sd = functools.partial(population.averaged, function, sd), None

    def given(component: Component) -> Array:
        along = likelihood.predictor(structure, values, component)
        if sd is not None:
            return population.averaged(function, jnp.hypot(along.sd, sd), along.mean)
        if not is_spread:
            return function(along.mean)
        nodes, weights = _nodes(structure, values, component.rows, along)
        eta = likelihood.predictor_at(structure, values, component.rows, along, nodes)
        return jnp.sum(weights * function(eta), axis=0)

    return _expect(structure, values, rows, given)


def draw_truth(
    structure: Structure, values: Values, rows: Rows, key: Array, outcome: bool
) -> Truth:
    """Given the readings, and the `outcome` if asked. Without it, the groups are new ones."""
    own, shared = jax.random.split(key) if structure.is_grouped else (key, key)
    if outcome:
        values, rows, _ = likelihood.with_outcome_read(structure, values, rows)
    if structure.is_shared and outcome:
        return _draw_people(structure, values, rows, key)
    effects = None
    if structure.effects and outcome:
        rule = shared_values.rule_for(structure)
        integrand = unit_likelihood.cluster_integrand(structure, rule, values, rows)
        normals = shared_values.draw_normals(structure, integrand, shared)
        effects = shared_values.effects_from(values, normals)
    elif structure.effects:
        drawn = jax.random.normal(shared, rows.effects.shape)[:, rows.leader]
        effects = shared_values.effects_from(values, list(drawn))
    truth = _draw_rows(structure, values, shared_values.given_effects(rows, effects), own, outcome)
    return (_as_leaders(truth, rows) if structure.is_shared else truth)._replace(effects=effects)


def _as_leaders(truth: Truth, rows: Rows) -> Truth:
    return jax.tree.map(
        lambda each: jnp.broadcast_to(each, (*each.shape[:-1], len(rows.used)))[..., rows.leader],
        truth,
    )


def _chosen(
    structure: Structure, values: Values, rows: Rows, chosen: Array, outcome: bool
) -> Component:
    """Each row's own component, given its number."""
    state, posterior = jax.tree.map(
        lambda each: jnp.take_along_axis(each.reshape(len(each), -1), chosen[None], 0)[0],
        likelihood.over_components(
            structure, values, rows, lambda c: (c.state, c.posterior), outcome
        ),
    )
    return Component(jnp.zeros(()), state, structure.given(rows, state), posterior)


def _draw_rows(
    structure: Structure, values: Values, rows: Rows, key: Array, outcome: bool
) -> Truth:
    """Each row is a unit. Its ε is drawn by inverting its distribution on a grid."""
    choosing, drawing, *keys = jax.random.split(key, 4)
    chosen = jax.random.categorical(choosing, _log_chances(structure, values, rows, outcome), 0)
    component = _chosen(structure, values, rows, chosen, outcome)
    latents = component.posterior.mean
    if structure.is_spread:
        along = likelihood.predictor(structure, values, component)
        drawn = _draw_along(structure, values, component.rows, along, drawing, outcome)
        latents = _latents_at(structure, values, component, drawn, keys)
    return Truth(latents, list(component.state))


def _draw_people(structure: Structure, values: Values, rows: Rows, key: Array) -> Truth:
    """Each person's component, and then their effects and ε together, given all their outcomes."""
    choosing, drawing, *keys = jax.random.split(key, 4)
    chosen = jnp.zeros(len(rows.used), int)
    if structure.components > 1:
        each = functools.partial(unit_likelihood.of_person, structure, values)
        chances = likelihood.over_components(structure, values, rows, each, True).logged()
        chosen = jax.random.categorical(choosing, chances, 0)[rows.leader]
    component = _chosen(structure, values, rows, chosen, True)
    integrand = unit_likelihood.person_integrand(structure, values, component, merge=False)
    normals = shared_values.draw_normals(structure, integrand, drawing) if integrand.size else []
    latents = component.posterior.mean
    if structure.is_spread:
        latents = _latents_at(structure, values, component, normals.pop(), keys)
    effects = shared_values.effects_from(values, normals) if normals else None
    return _as_leaders(Truth(latents, list(component.state), effects), rows)


def _latents_at(
    structure: Structure, values: Values, component: Component, drawn: Array, keys: list[Array]
) -> list[Array]:
    """A draw from the readings alone, moved by Matheron's rule to agree with a `drawn` ε."""
    along, rows = likelihood.predictor(structure, values, component), component.rows
    if len(structure.latent) == 1:
        return [along.centre + along.loading * drawn]
    with_eta = likelihood.covariances_with_predictor(structure, values, component)
    posterior = component.posterior.given(with_eta, along.sd**2, along.sd * drawn)
    if part := structure.limited:
        posterior = part.draw_remainder(keys[0], values, posterior, rows)
    for j, normal in enumerate(jax.random.normal(keys[1], (len(with_eta), len(rows.used)))):
        own = posterior.covariance[j]
        posterior = posterior.given(own, own[j], safe_sqrt(own[j]) * normal)
    return posterior.mean


def _draw_along(
    structure: Structure, values: Values, rows: Rows, along: Predictor, key: Array, outcome: bool
) -> Array:
    integrand = functools.partial(
        likelihood.log_integrand, structure, outcome, arguments=(values, rows, along)
    )
    count = len(rows.used)
    peak, width = jnp.zeros(count), jnp.ones(count)
    if not (structure.has_curves and structure.is_curved):
        peak, width = quadrature.find_peak(integrand, 20, count)
    # Fine near the peak, and reaching 7 beyond it however narrow it is.
    edges = peak + width * jnp.sinh(
        jnp.linspace(-1, 1, GRID_POINTS + 1)[:, None] * jnp.arcsinh(7 / width)
    )
    middles, widths = (edges[1:] + edges[:-1]) / 2, jnp.diff(edges, axis=0)
    masses = jax.nn.softmax(integrand(middles) - middles**2 / 2 + jnp.log(widths), axis=0)
    below = jnp.cumsum(masses, axis=0) - masses
    passed = jnp.clip(
        (jax.random.uniform(key, (count,)) - below) / jnp.maximum(masses, 1e-300), 0, 1
    )
    return edges[0] + jnp.sum(passed * widths, axis=0)
