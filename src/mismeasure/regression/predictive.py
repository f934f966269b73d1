"""What follows from one value of the parameters: predictions, pointwise likelihoods and draws.

Each function takes (structure, values, rows, key), and is mapped over posterior draws.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.posterior.parameters import Values
from mismeasure.regression import latent, likelihood
from mismeasure.regression.dataset import Rows
from mismeasure.regression.parts import COEFFICIENTS
from mismeasure.regression.quadrature import Rule
from mismeasure.regression.structure import Structure


def prediction(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """The mean outcome given the readings; for a time, the median at the mean of η."""
    expect = functools.partial(latent.expected_over_predictor, structure, values, rows)
    return structure.outcome.predict(values, expect)


def pointwise(rule: Rule, structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """log p(outcome given readings and covariates), as a density of the response itself."""
    joint, readings = (
        likelihood.by_unit(structure, rule, values, rows, outcome).logged()
        for outcome in (True, False)
    )
    return joint - readings + structure.outcome.log_constant(rows.response)


def true_values(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """(term, row), given everything observed, with the misclassified covariate last."""
    latents, category = latent.draw_truth(structure, values, rows, key, outcome=True)
    truths = [part.true_value(latents[part.term]) for part in structure.measurements]
    return jnp.stack([*truths, category] if structure.binary else truths)


def _draw_predictor(
    structure: Structure, values: Values, rows: Rows, key: Array, outcome: bool
) -> Array:
    latents, category = latent.draw_truth(structure, values, rows, key, outcome)
    eta = values[COEFFICIENTS] @ structure.design(rows.given(category), latents)
    return eta if rows.offset is None else eta + rows.offset


def completed(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """The outcomes, on the scale of a `Response`, with a draw in place of each censored one."""
    truth, outcome = jax.random.split(key)
    eta = _draw_predictor(structure, values, rows, truth, outcome=True)
    return structure.outcome.complete(outcome, values, eta, rows.response)


def replicated(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """New, uncensored outcomes for the same readings, covariates and entry times."""
    truth, outcome = jax.random.split(key)
    eta = _draw_predictor(structure, values, rows, truth, outcome=False)
    return structure.outcome.draw(outcome, values, eta, rows.response)


def exposure_residuals(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """(modelled term, row): standard normal if the exposure model is right, NaN without a reading.

    They come from the readings, which show a departure more plainly than draws of the true values
    do. Draws serve where readings are censored.
    """
    latents, category = latent.draw_truth(structure, values, rows, key, outcome=True)
    prior, residuals = structure.exposure.moments(values, rows.given(category).columns), []
    for j in structure.exposure.modelled:
        part = structure.measurements[j]
        drawn = (latents[j] - prior.mean[j]) / jnp.sqrt(prior.covariance[j][j])
        residuals.append(
            drawn if part.has_limit else part.residuals(values, prior, rows.readings[j])
        )
    return jnp.stack(residuals)
