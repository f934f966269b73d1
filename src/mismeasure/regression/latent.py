"""Each row's true values, given the parameters: expectations over them, and draws of them."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.posterior.parameters import Values
from mismeasure.regression import likelihood, quadrature
from mismeasure.regression.dataset import Rows
from mismeasure.regression.likelihood import Component, Predictor
from mismeasure.regression.parts import safe_sqrt
from mismeasure.regression.quadrature import Rule
from mismeasure.regression.structure import Structure

FINE_RULE = Rule(31, 10)
GRID_POINTS = 256


def _log_chances(structure: Structure, values: Values, rows: Rows, outcome: bool) -> Array:
    """(component, row), up to a constant for each row."""
    if structure.components == 1:
        return jnp.zeros((1, len(rows.used)))
    each = functools.partial(likelihood.of_component, structure, FINE_RULE, values, outcome)
    return likelihood.over_components(structure, values, rows, each, outcome).logged()


def _expect(
    structure: Structure, values: Values, rows: Rows, function: Callable[[Component], Array]
) -> Array:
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
    """E(function(η) given the readings and covariates), for an elementwise function."""

    def given(component: Component) -> Array:
        along = likelihood.predictor(structure, values, component)
        if not structure.is_spread:
            return function(along.mean)
        nodes, weights = _nodes(structure, values, component.rows, along)
        eta = likelihood.predictor_at(structure, values, component.rows, along, nodes)
        return jnp.sum(weights * function(eta), axis=0)

    return _expect(structure, values, rows, given)


def draw_truth(
    structure: Structure, values: Values, rows: Rows, key: Array, outcome: bool
) -> tuple[list[Array], list[Array]]:
    """One draw of each continuous covariate's latent value, and of each discrete term's category.

    ε is drawn by inverting its distribution on a grid. A draw from the readings alone is then
    moved to agree with it, by Matheron's rule. Each row is taken as a unit.
    """
    keys, count = iter(jax.random.split(key, 4)), len(rows.used)
    if outcome:
        values, rows, _ = likelihood.with_outcome_read(structure, values, rows)
    chosen = jax.random.categorical(next(keys), _log_chances(structure, values, rows, outcome), 0)
    state, posterior = jax.tree.map(
        lambda each: jnp.take_along_axis(each.reshape(len(each), -1), chosen[None], 0)[0],
        likelihood.over_components(
            structure, values, rows, lambda c: (c.state, c.posterior), outcome
        ),
    )
    if not structure.is_spread:
        return posterior.mean, state
    component = Component(jnp.zeros(()), state, structure.given(rows, state), posterior)
    along = likelihood.predictor(structure, values, component)
    drawn = _draw_along(structure, values, component.rows, along, next(keys), outcome)
    if len(structure.latent) == 1:
        return [along.centre + along.loading * drawn], state

    with_eta = likelihood.covariances_with_predictor(structure, values, component)
    posterior = posterior.given(with_eta, along.sd**2, along.sd * drawn)
    if part := structure.limited:
        posterior = part.draw_remainder(next(keys), values, posterior, rows)
    for j, normal in enumerate(jax.random.normal(next(keys), (len(with_eta), count))):
        own = posterior.covariance[j]
        posterior = posterior.given(own, own[j], safe_sqrt(own[j]) * normal)
    return posterior.mean, state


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
