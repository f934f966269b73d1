"""Each row's true values, given the parameters: their expected design, and draws of them."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.laws import log_ndtr
from mismeasure.posterior.parameters import Values
from mismeasure.regression import likelihood, quadrature
from mismeasure.regression.likelihood import Belief, Line
from mismeasure.regression.quadrature import Rule
from mismeasure.regression.structure import Rows, Structure, design_at, true_value

FINE_RULE = Rule(31, 10)
GRID_POINTS = 256


def chance_of_one(structure: Structure, values: Values, rows: Rows, outcome: bool) -> Array:
    """The probability that each row's misclassified covariate is truly 1."""
    zero, one = likelihood.by_class(structure, FINE_RULE, values, rows, outcome)
    return jax.nn.sigmoid(one - zero)


def _over_classes(
    structure: Structure, values: Values, rows: Rows, function: Callable[[Rows], Array]
) -> Array:
    if rows.misclassified is None:
        return function(rows)
    chance = chance_of_one(structure, values, rows, outcome=False)
    return (1 - chance) * function(rows.given(0.0)) + chance * function(rows.given(1.0))


def _nodes(structure: Structure, values: Values, rows: Rows, line: Line) -> tuple[Array, Array]:
    """Nodes and normalised weights for ε given the readings, non-detects included."""
    rule = FINE_RULE if structure.has_limit else Rule(FINE_RULE.order)
    nodes, terms = likelihood.weighted_nodes(structure, rule, False, values, rows, line)
    return jnp.broadcast_to(nodes, terms.shape), jax.nn.softmax(terms, axis=0)


def expected_design(structure: Structure, values: Values, rows: Rows) -> Array:
    """E(design given the readings and covariates), as regression calibration uses it."""

    def given_class(rows: Rows) -> Array:
        belief, _ = likelihood.believe(structure, values, rows)
        if not structure.is_curved and not structure.has_limit:
            return design_at(structure, rows, belief.mean)
        line, j = likelihood.line_of_limit(structure, belief), likelihood.limited_term(structure)
        nodes, weights = _nodes(structure, values, rows, line)
        loadings = [row[j] / jnp.where(line.reach > 0, line.reach, 1) for row in belief.covariance]

        def at(node: Array) -> Array:
            pairs = zip(belief.mean, loadings, strict=True)
            return design_at(structure, rows, [mean + loading * node for mean, loading in pairs])

        return jnp.sum(weights[:, None] * jax.vmap(at)(nodes), axis=0)

    return _over_classes(structure, values, rows, given_class)


def expected_over_predictor(
    structure: Structure, values: Values, rows: Rows, function: Callable[[Array], Array]
) -> Array:
    """E(function(η) given the readings and covariates). It may add axes before (node, row)."""

    def given_class(rows: Rows) -> Array:
        belief, _ = likelihood.believe(structure, values, rows)
        line = likelihood.line_through(structure, values, rows, belief)
        if not structure.terms:
            return function(line.intercept[None])[..., 0, :]
        nodes, weights = _nodes(structure, values, rows, line)
        eta = likelihood.predictor_along(structure, values, rows, line, nodes)
        return jnp.sum(weights * function(eta), axis=-2)

    return _over_classes(structure, values, rows, given_class)


def draw_truth(
    structure: Structure, values: Values, rows: Rows, key: Array, outcome: bool
) -> tuple[list[Array], Array | None]:
    """One draw of each term's Gaussian variable, and of the misclassified covariate.

    ε is drawn by inverting its distribution on a grid. A draw from the readings alone is then
    moved to agree with it, by Matheron's rule.
    """
    keys = iter(jax.random.split(key, 4))
    binary = None
    if rows.misclassified is not None:
        binary = jax.random.bernoulli(next(keys), chance_of_one(structure, values, rows, outcome))
        rows = rows.given(binary)
    if not structure.terms:
        return [], binary
    belief, _ = likelihood.believe(structure, values, rows)
    line = likelihood.line_through(structure, values, rows, belief)
    drawn = _draw_along(structure, values, rows, line, next(keys), outcome)
    if len(structure.terms) == 1:
        return [line.centre + line.reach * drawn], binary

    with_eta = likelihood.covariances_with_predictor(structure, values, rows, belief)
    belief = _after_seeing(belief, with_eta, line.spread**2, line.spread * drawn)
    if structure.has_limit:
        j = likelihood.limited_term(structure)
        readings, below = rows.readings[j], rows.readings[j].non_detects > 0
        variance = belief.covariance[j][j] + values["error_sd", j][0] ** 2 * readings.unit
        top = log_ndtr((readings.limit - belief.mean[j]) / jnp.sqrt(variance))
        chance = jnp.exp(top - jax.random.exponential(next(keys), top.shape))
        surprise = jnp.sqrt(variance) * jax.scipy.special.ndtri(jnp.maximum(chance, 1e-300))
        belief = _after_seeing(
            belief, [below * row[j] for row in belief.covariance], variance, surprise
        )
    for j, normal in enumerate(jax.random.normal(next(keys), (len(with_eta), len(rows.used)))):
        variance = belief.covariance[j][j]
        link = [row[j] for row in belief.covariance]
        belief = _after_seeing(belief, link, variance, likelihood.safe_sqrt(variance) * normal)
    return belief.mean, binary


def _after_seeing(belief: Belief, link: list, variance: Array, surprise: Array) -> Belief:
    """Condition on a Gaussian quantity with this variance, and these covariances with the terms."""
    gains = [
        jnp.where(variance > 0, each / jnp.where(variance > 0, variance, 1), 0) for each in link
    ]
    return Belief(
        [mean + gain * surprise for mean, gain in zip(belief.mean, gains, strict=True)],
        [
            [entry - gain * each for entry, each in zip(row, link, strict=True)]
            for row, gain in zip(belief.covariance, gains, strict=True)
        ],
    )


def _draw_along(
    structure: Structure, values: Values, rows: Rows, line: Line, key: Array, outcome: bool
) -> Array:
    integrand = functools.partial(
        likelihood.log_integrand, structure, outcome, arguments=(values, rows, line)
    )
    count = len(rows.used)
    peak, width = jnp.zeros(count), jnp.ones(count)
    if not structure.has_curves:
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


def true_values(structure: Structure, latents: list[Array]) -> list[Array]:
    return [true_value(term, latent) for term, latent in zip(structure.terms, latents, strict=True)]
