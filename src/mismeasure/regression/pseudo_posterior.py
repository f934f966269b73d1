"""Give the draws of a weighted pseudo-posterior the variance of a survey's design."""

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.engine import linalg
from mismeasure.engine.base import Status
from mismeasure.engine.mode import find_mode
from mismeasure.regression.model import Regression
from mismeasure.regression.preparation import Prepared
from mismeasure.regression.sandwich import covariance, degrees_of_freedom


def adjustment(model: Regression, data: Prepared) -> tuple[Array, Array]:
    """A centre, and a matrix that stretches draws about it (Williams and Savitsky 2021).

    With H the curvature at the mode, their variance goes from H⁻¹ to H⁻¹(J + P)H⁻¹, where J
    is the scores' variance. P is the prior's curvature, so that what rests on the prior stays as it
    is. J is widened as a t distribution's variance is.
    """
    mode, _ = find_mode(model, data, exact=True)

    def log_prior(position: Array) -> Array:
        values, log_jacobian = model.locate(position, data)
        return model.log_prior(values, data) + log_jacobian

    df = degrees_of_freedom(data.rows)
    middle = (
        covariance(model.scores(mode.position, data), data.rows) * df / jnp.maximum(df - 2, 0.5)
    )
    middle -= jax.hessian(log_prior)(mode.position)
    values, vectors = linalg.eigh(mode.root.T @ middle @ mode.root)
    stretch = (vectors * jnp.sqrt(values.clip(1e-4))) @ vectors.T
    matrix = mode.root @ stretch @ linalg.inverse(mode.root)
    return mode.position, jnp.where(mode.status == Status.OK, matrix, jnp.nan)
