"""What follows from one value of the parameters: predictions, pointwise likelihoods and draws.

Each function takes (structure, values, rows, key), and is mapped over posterior draws.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.errors import InputError
from mismeasure.laws import Response
from mismeasure.posterior.parameters import Values
from mismeasure.regression import (
    clusters,
    latent,
    population,
    shared_values,
    unit_likelihood,
)
from mismeasure.regression.dataset import Rows
from mismeasure.regression.latent import Truth
from mismeasure.regression.outcomes.location_scale import SIGMA
from mismeasure.regression.quadrature import Rule
from mismeasure.regression.structure import Structure


def _by_outcome(structure: Structure, rule: Rule, values: Values, rows: Rows) -> Array:
    """Each row's joint log-likelihood were its outcome 0, and 1, under differential error."""
    if structure.effects or not structure.outcome.is_binary:
        raise InputError(
            "With an error that depends on the outcome, only a binary outcome with no random "
            "effects can be predicted from the readings. Predict with given='truth'."
        )

    def given(outcome: Array) -> Array:
        level = jnp.broadcast_to((jnp.arange(2) == outcome)[:, None], (2, len(rows.used)))
        pairs = zip(structure.measurements, rows.readings, strict=True)
        own = rows._replace(
            response=Response(jnp.full(len(rows.used), outcome)),
            counts=None,
            readings=tuple(r._replace(level=level) if p.on_outcome else r for p, r in pairs),
        )
        categories = tuple(
            error.of(rows)._replace(level=level) if error.on_outcome else error.of(rows)
            for error, _ in structure.discrete
        )
        return unit_likelihood.by_unit(structure, rule, values, own._replace(categories=categories))

    return jax.vmap(given)(jnp.arange(2.0))


def prediction(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """The mean outcome given the readings; for a time, the median at the mean of η."""
    if structure.is_differential:
        return jax.nn.softmax(_by_outcome(structure, Rule(41), values, rows), axis=0)[1]
    if structure.outcome.is_positive:
        eta, half = mean_predictor(structure, values, rows, key), jnp.asarray(0.5)
        return population.times_of(structure, values, rows).quantile(values, eta, half)
    expect = functools.partial(latent.expected_over_predictor, structure, values, rows)
    return structure.outcome.predict(values, expect)


def mean_predictor(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    rows = rows._replace(effects=None)  # whose mean is 0
    return latent.expected_over_predictor(structure, values, rows, lambda eta: eta)


def chances(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """(category, row) of an ordinal outcome, given the readings."""
    if structure.is_differential:
        _by_outcome(structure, Rule(41), values, rows)  # which refuses

    def of(category: Array) -> Array:
        def chance(eta: Array) -> Array:
            return jnp.exp(structure.outcome.log_density(values, Response(category), eta))

        return latent.expected_over_predictor(structure, values, rows, chance)

    # A normal approximation's cutpoints may cross, which leaves a category no chance.
    return jnp.nan_to_num(jax.lax.map(of, jnp.arange(structure.outcome.categories)))


def in_groups(
    function: Callable[..., Array],
    structure: Structure,
    values: Values,
    rows: Rows,
    key: Array,
    drawn: Truth,
) -> Array:
    """`function` given what is `drawn` for each group. `rows.leader` holds each row's number."""
    own = jax.tree.map(lambda each: each[..., rows.leader], drawn)
    if own.latents or own.state:
        design = structure.design(structure.given(rows, own.state), own.latents)
        structure, rows = structure.exact(), rows.on_design(design)
    return function(structure, values, shared_values.given_effects(rows, own.effects), key)


def pointwise(rule: Rule, structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """log p(outcomes given readings and covariates), as a density of the response itself.

    It is each unit's, on its leading row, times its count and its weight.
    """
    counts = 1 if rows.counts is None else rows.counts
    if structure.is_differential:
        zero, one = jax.nn.log_softmax(_by_outcome(structure, rule, values, rows), axis=0)
        found = counts * jnp.where(rows.response.lower == 1, one, zero)
    else:
        joint, readings = (
            unit_likelihood.by_unit(structure, rule, values, rows, outcome)
            for outcome in (True, False)
        )
        found = joint - readings + counts * structure.outcome.log_constant(rows.response)
    found = jnp.where(rows.used, found, 0) * (1 if rows.weight is None else rows.weight)
    return found if rows.leader is None else clusters.over_units(found, rows.leader)


def unseen(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """(·, row), given everything observed: the arrays of a `Truth`, end to end."""
    truth = latent.draw_truth(structure, values, rows, key, outcome=True)
    truth = truth if structure.is_shared else Truth([], [], truth.effects)
    return jnp.vstack(jax.tree.leaves(truth))


def true_values(term: int, structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """Given everything observed. A discrete term's is its category's number."""
    if term < len(structure.measurements) and structure.measurements[term].of_outcome:
        return structure.measurements[term].true_value(completed(structure, values, rows, key))
    latents, state, _ = latent.draw_truth(structure, values, rows, key, outcome=True)
    if term < len(latents):
        return structure.measurements[term].true_value(latents[term])
    return state[term - len(structure.measurements)]


def completed(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """The outcomes, on the scale of a `Response`, with a draw of each censored or misread one."""
    drawing, outcome = jax.random.split(key)
    truth = latent.draw_truth(structure, values, rows, drawing, outcome=True)
    eta, error = truth.predictor(structure, values, rows), structure.outcome_error
    if error is None:
        return structure.outcome.complete(outcome, values, eta, rows.response)
    if not (part := structure.outcome_measurement):
        return truth.state[-1]
    reading, variance, _ = part.as_outcome(values, rows)
    share = variance / (variance + values[SIGMA][0] ** 2)
    noise = jnp.sqrt(share) * values[SIGMA][0] * jax.random.normal(outcome, eta.shape)
    return reading + share * (eta - reading) + noise


def replicated(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """New, uncensored outcomes for the same readings, covariates and entries, in new groups."""
    if structure.is_differential:
        return jax.random.bernoulli(key, prediction(structure, values, rows, key)).astype(float)
    drawing, outcome = jax.random.split(key)
    truth = latent.draw_truth(structure, values, rows, drawing, outcome=False)
    return structure.outcome.draw(
        outcome, values, truth.predictor(structure, values, rows), rows.response
    )


def exposure_residuals(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """(modelled term, row): standard normal if the exposure model is right, NaN without a reading.

    They come from the readings, which show a departure more plainly than draws of the true values
    do. Draws serve where readings are censored or missing. A person's shared one is given once.
    """
    latents, state, _ = latent.draw_truth(structure, values, rows, key, outcome=True)
    prior, residuals = structure.exposure.moments(values, structure.given(rows, state).columns), []
    for j in structure.exposure.modelled:
        part = structure.measurements[j]
        drawn = (latents[j] - prior.mean[j]) / jnp.sqrt(prior.covariance[j][j])
        is_drawn = part.has_limit or part.is_exact
        residuals.append(drawn if is_drawn else part.residuals(values, prior, rows))
    return jnp.where(rows.leads if structure.is_shared else True, jnp.stack(residuals), jnp.nan)
