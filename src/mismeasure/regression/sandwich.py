"""Variances from each unit's influence on an estimate, as R's survey package has them."""

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.engine import linalg
from mismeasure.engine.mode import find_mode
from mismeasure.regression.dataset import Rows, Sampling
from mismeasure.regression.model import Regression
from mismeasure.regression.preparation import Prepared


def each_row_alone(rows: Rows) -> Sampling:
    """The design of a simple random sample."""
    copies = jnp.ones(len(rows.used)) if rows.counts is None else rows.counts.clip(1)
    places, size = jnp.arange(len(copies)), jnp.full_like(copies, rows.total)
    return Sampling(places, 0 * places, size, copies, jnp.full_like(copies, 1e12))


def covariance(influence: Array, rows: Rows) -> Array:
    """Σ over strata of n/(n − 1) times the squares of its n clusters' totals about their mean.

    `influence` is (parameter, row), and weighted. With no design it is the plain sum of squares.
    """
    if (design := rows.sampling) is None:
        return (influence if rows.counts is None else influence / rows.counts.clip(1)) @ influence.T

    def squares(factor: Array, member: Array) -> Array:
        totals = jax.ops.segment_sum((influence * jnp.sqrt(factor)).T, member, len(member))
        return totals.T @ totals

    others = jnp.maximum(design.clusters - 1, 1)
    between = squares(design.clusters / others / design.copies, design.cluster)
    return between - squares(1 / others, design.stratum)


def degrees_of_freedom(rows: Rows) -> Array | float:
    return 1e12 if rows.sampling is None else rows.sampling.df[0]


def adjustment(model: Regression, data: Prepared) -> tuple[Array, Array]:
    """What gives a pseudo-posterior's draws the design's variance (Williams and Savitsky 2021).

    With H the curvature at the mode, they are stretched about it from H⁻¹ to H⁻¹(J + P)H⁻¹, where J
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
    return mode.position, jnp.where(mode.converged, matrix, jnp.nan)
