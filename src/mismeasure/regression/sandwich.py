"""Variances from each unit's influence on an estimate, as R's survey package has them."""

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.regression.dataset import Rows, Sampling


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
