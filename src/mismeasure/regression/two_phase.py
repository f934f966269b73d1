"""Weights for validation rows that were chosen by their outcome: one over each one's chance."""

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.engine import linalg
from mismeasure.regression.dataset import Rows, mean_over

RIDGE = 0.01  # keeps the fit finite where, say, every case was validated


def chances(rows: Rows, validated: Array, regressors: list[Array]) -> Array:
    """By logistic regression on these centred columns."""
    design = jnp.stack([jnp.ones(len(rows.used)), *regressors]) * rows.used
    design /= jnp.sqrt(mean_over(rows.used, design**2))[:, None] + 1e-300
    weights = 1.0 * rows._replace(weight=None).mass

    def step(_: Array, slopes: Array) -> Array:
        chance = jax.nn.sigmoid(slopes @ design)
        information = (design * weights * chance * (1 - chance)) @ design.T
        inverse = linalg.invert_positive(information + RIDGE * jnp.eye(len(design)))
        move = inverse @ (design @ (weights * (validated - chance)) - RIDGE * slopes)
        return slopes + move / jnp.maximum(1, jnp.abs(move).max() / 1.5)

    return jax.nn.sigmoid(jax.lax.fori_loop(0, 15, step, jnp.zeros(len(design))) @ design)


def can_weight(used: Array, chances: Array) -> Array:
    """Whether few rows are of a kind so seldom validated that none of them stands for it."""
    return mean_over(used, chances * used.sum() < 2) < 0.05
