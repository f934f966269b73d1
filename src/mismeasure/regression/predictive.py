"""What follows from one value of the parameters: predictions, pointwise likelihoods and draws.

Each function takes (structure, values, rows, key), and is mapped over posterior draws.
"""

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.posterior.parameters import Values
from mismeasure.regression import latent, likelihood
from mismeasure.regression.likelihood import scale_of
from mismeasure.regression.outcomes.families import LocationScale
from mismeasure.regression.quadrature import Rule
from mismeasure.regression.structure import COEFFICIENTS, Rows, Structure, combine, design_at


def prediction(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """The mean outcome given the readings; for a time, the median at the mean of η."""
    family, scale = structure.family, scale_of(values)
    if isinstance(family, LocationScale):
        eta = latent.expected_over_predictor(structure, values, rows, lambda eta: eta)
        return family.typical(eta, scale)
    return latent.expected_over_predictor(
        structure, values, rows, lambda eta: family.typical(eta, scale)
    )


def pointwise(rule: Rule, structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """log p(outcome given readings and covariates), as a density of the response itself."""
    joint, readings = (
        likelihood.row_log_likelihood(structure, rule, values, rows, outcome)
        for outcome in (True, False)
    )
    lower, upper, _ = rows.response
    if getattr(structure.family, "logged", False):
        readings += jnp.where(True if upper is None else lower == upper, lower, 0)
    return joint - readings


def true_values(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """(term, row), given everything observed, with the misclassified covariate last."""
    latents, binary = latent.draw_truth(structure, values, rows, key, outcome=True)
    return jnp.stack(
        [*latent.true_values(structure, latents), *([] if binary is None else [binary])]
    )


def _draw_predictor(
    structure: Structure, values: Values, rows: Rows, key: Array, outcome: bool
) -> Array:
    latents, binary = latent.draw_truth(structure, values, rows, key, outcome)
    eta = values[COEFFICIENTS] @ design_at(
        structure, rows if binary is None else rows.given(binary), latents
    )
    return eta if rows.offset is None else eta + rows.offset


def completed(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """The outcomes, on the scale of the location, with a draw in place of each censored one."""
    lower, upper, _ = rows.response
    if upper is None:
        return lower
    assert isinstance(structure.family, LocationScale)
    truth, outcome = jax.random.split(key)
    eta = _draw_predictor(structure, values, rows, truth, outcome=True)
    drawn = structure.family.simulate_between(outcome, eta, scale_of(values), lower, upper)
    return jnp.where(lower == upper, lower, drawn)


def replicated(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """New, uncensored outcomes for the same readings, covariates and entry times."""
    family, (truth, outcome) = structure.family, jax.random.split(key)
    eta = _draw_predictor(structure, values, rows, truth, outcome=False)
    if isinstance(family, LocationScale) and rows.response.entry is not None:
        return family.simulate_between(outcome, eta, scale_of(values), rows.response.entry, jnp.inf)
    return family.simulate(outcome, eta, scale_of(values))


def exposure_residuals(structure: Structure, values: Values, rows: Rows, key: Array) -> Array:
    """(modelled term, row): standard normal if the exposure model is right, NaN without a reading.

    They come from the readings, which show a departure more plainly than draws of the true values
    do. Draws serve where readings are censored.
    """
    latents, binary = latent.draw_truth(structure, values, rows, key, outcome=True)
    columns, residuals = (rows if binary is None else rows.given(binary)).columns, []
    for j in structure.modelled:
        mean = combine(values["exposure", j], structure.exposure.columns, columns)
        sd, (best, seen, noise, *_) = values["exposure_sd", j][0], rows.readings[j]
        bias, gain = likelihood.calibration_of(values, j, noise)
        spread = jnp.sqrt((gain * sd) ** 2 + values["error_sd", j][0] ** 2 * noise)
        own = jnp.where(seen, (best - bias - gain * mean) / spread, jnp.nan)
        residuals.append((latents[j] - mean) / sd if structure.terms[j].has_limit else own)
    return jnp.stack(residuals)
