"""What follows from one value of the parameters: predictions, pointwise likelihoods and draws.

Each function takes (structure, values, rows, key), and is mapped over posterior draws.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.errors import InputError
from mismeasure.laws import Response
from mismeasure.posterior.parameters import Values
from mismeasure.regression import latent, likelihood
from mismeasure.regression.dataset import Rows
from mismeasure.regression.parts import COEFFICIENTS
from mismeasure.regression.quadrature import Rule
from mismeasure.regression.structure import Structure


def _by_outcome(structure: Structure, rule: Rule, values: Values, rows: Rows) -> Array:
    """Each row's joint log-likelihood were its outcome 0, and 1, under differential error."""
    if not structure.outcome.is_binary:
        raise InputError(
            "With an error that depends on the outcome, only a binary outcome can be predicted "
            "from the readings. Predict with given='truth'."
        )

    def given(outcome: Array) -> Array:
        level = jnp.broadcast_to((jnp.arange(2) == outcome)[:, None], (2, len(rows.used)))
        pairs = zip(structure.measurements, rows.readings, strict=True)
        own = rows._replace(
            response=Response(jnp.full(len(rows.used), outcome)),
            readings=tuple(r._replace(level=level) if p.on_outcome else r for p, r in pairs),
        )
        categories = tuple(
            error.of(rows)._replace(level=level) if error.on_outcome else error.of(rows)
            for error, _ in structure.discrete
        )
        return likelihood.by_unit(structure, rule, values, own._replace(categories=categories))

    return jax.vmap(given)(jnp.arange(2.0))


def prediction(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """The mean outcome given the readings; for a time, the median at the mean of η."""
    if structure.is_differential:
        return jax.nn.softmax(_by_outcome(structure, Rule(41), values, rows), axis=0)[1]
    expect = functools.partial(latent.expected_over_predictor, structure, values, rows)
    return structure.outcome.predict(values, expect)


def pointwise(rule: Rule, structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """log p(outcome given readings and covariates), as a density of the response itself."""
    if structure.is_differential:
        zero, one = jax.nn.log_softmax(_by_outcome(structure, rule, values, rows), axis=0)
        return jnp.where(rows.response.lower == 1, one, zero)
    joint, readings = (
        likelihood.by_unit(structure, rule, values, rows, outcome) for outcome in (True, False)
    )
    return joint - readings + structure.outcome.log_constant(rows.response)


def true_values(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """(covariate, row), given everything observed. A discrete one's is its category's number."""
    latents, state = latent.draw_truth(structure, values, rows, key, outcome=True)
    truths = [part.true_value(latents[part.term]) for part in structure.latent]
    return jnp.stack([*truths, *state])


def _draw_predictor(
    structure: Structure, values: Values, rows: Rows, key: Array, outcome: bool
) -> Array:
    latents, state = latent.draw_truth(structure, values, rows, key, outcome)
    eta = values[COEFFICIENTS] @ structure.design(structure.given(rows, state), latents)
    return eta if rows.offset is None else eta + rows.offset


def completed(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """The outcomes, on the scale of a `Response`, with a draw in place of each censored one."""
    truth, outcome = jax.random.split(key)
    eta = _draw_predictor(structure, values, rows, truth, outcome=True)
    return structure.outcome.complete(outcome, values, eta, rows.response)


def replicated(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """New, uncensored outcomes for the same readings, covariates and entry times."""
    if structure.is_differential:
        return jax.random.bernoulli(key, prediction(structure, values, rows, key)).astype(float)
    truth, outcome = jax.random.split(key)
    eta = _draw_predictor(structure, values, rows, truth, outcome=False)
    return structure.outcome.draw(outcome, values, eta, rows.response)


def exposure_residuals(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """(modelled term, row): standard normal if the exposure model is right, NaN without a reading.

    They come from the readings, which show a departure more plainly than draws of the true values
    do. Draws serve where readings are censored.
    """
    latents, state = latent.draw_truth(structure, values, rows, key, outcome=True)
    prior, residuals = structure.exposure.moments(values, structure.given(rows, state).columns), []
    for j in structure.exposure.modelled:
        part = structure.measurements[j]
        drawn = (latents[j] - prior.mean[j]) / jnp.sqrt(prior.covariance[j][j])
        residuals.append(drawn if part.has_limit else part.residuals(values, prior, rows))
    return jnp.stack(residuals)
