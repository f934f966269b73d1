"""Sum over the values of one true value, so that η is linear in whatever is left.

Steps and an exact detection limit cut its range into pieces. Each piece has its own nodes, at the
quantiles that Gauss–Hermite nodes have in a whole normal, so no rule straddles a step.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr, ndtri
from scipy import special

from mismeasure import laws
from mismeasure.regression.dataset import Rows
from mismeasure.regression.parts import Gaussian, safe_sqrt
from mismeasure.regression.quadrature import nodes_and_weights
from mismeasure.regression.structure import Structure

FURTHEST = 12.0  # SDs; beyond, a quantile's derivatives overflow
NEVER = -1e30  # a log weight


def pinned(structure: Structure, rows: Rows, posterior: Gaussian) -> tuple[Array, Gaussian]:
    """Log weights, and the true values given each node: each array is (node, row)."""
    j, (nodes, weights) = structure.pinned, nodes_and_weights(structure.pinned_order)
    assert j is not None
    mean, variance = (
        jnp.broadcast_to(each, rows.used.shape)
        for each in (posterior.mean[j], posterior.covariance[j][j])
    )
    readings = rows.readings[j]  # an exact value may lie on an edge, so it must not be rounded
    mean = jnp.where(readings.seen & (readings.noise == 0), readings.best, mean)
    sd, (bounds, is_open) = safe_sqrt(variance), _bounds(structure, rows)
    log_weights, at = jnp.log(weights)[:, None], mean + sd * nodes[:, None]
    if len(bounds) > 2 or not is_open:
        log_masses, at = _within(bounds[:, None], is_open, mean, sd, nodes[:, None])
        log_weights = log_masses + log_weights
    log_weights, at = (x.reshape(-1, len(mean)) for x in jnp.broadcast_arrays(log_weights, at))
    means, covariance = posterior.given(posterior.covariance[j], variance, at - mean)
    means[j] = at
    covariance = [
        [jnp.broadcast_to(0.0 if j in (i, k) else entry, at.shape) for k, entry in enumerate(row)]
        for i, row in enumerate(covariance)
    ]
    return log_weights, Gaussian([jnp.broadcast_to(each, at.shape) for each in means], covariance)


def _bounds(structure: Structure, rows: Rows) -> tuple[Array, bool]:
    """(end of a piece, row), and whether the last is infinite on every row, as the first is."""
    assert structure.pinned is not None
    part, edges = structure.measurements[structure.pinned], jnp.zeros(0)
    if structure.steps and rows.curves:
        edges = rows.curves.edges
    bounds = jnp.concatenate([jnp.array([-1e300]), edges, jnp.array([1e300])])[:, None]
    if part.has_limit and part.is_exact:
        readings = rows.readings[part.term]
        ceiling = jnp.where(readings.seen, 1e300, part.ceiling(readings))
        # Only the first of a person's rows holds their non-detect.
        return jnp.minimum(bounds, ceiling[rows.leader] if structure.is_shared else ceiling), False
    return bounds, True


def _within(
    bounds: Array, is_open: bool, mean: Array, sd: Array, nodes: np.ndarray
) -> tuple[Array, Array]:
    """Each piece's log mass, and its nodes."""
    scale, lower, upper = jnp.where(sd > 0, sd, 1), bounds[:-1], bounds[1:]
    ends = jnp.clip(
        bounds[1 : len(bounds) - is_open], mean - FURTHEST * scale, mean + FURTHEST * scale
    )
    ends, padding = (ends - mean) / scale, ((1, int(is_open)), (0, 0), (0, 0))
    # Each end's nearer tail keeps its digits, and serves the pieces on both sides of it.
    tails = ndtr(jnp.where(ends > 0, -ends, ends))
    tails = jnp.pad(tails, padding, constant_values=special.ndtr(-FURTHEST))
    ends = jnp.pad(ends, padding, constant_values=(-FURTHEST, FURTHEST))
    below, above = (jnp.where(near, tails, 1 - tails) for near in (ends <= 0, ends > 0))
    side = jnp.where(ends[:-1] + ends[1:] > 0, -1.0, 1.0)
    first, last = (
        jnp.where(side > 0, below[:-1], above[1:]),
        jnp.where(side > 0, below[1:], above[:-1]),
    )
    mass, at = jnp.maximum(last - first, 1e-40), mean
    if len(nodes) > 1:
        at = mean + sd * side * ndtri(first + special.ndtr(nodes).clip(1e-12, 1 - 1e-12) * mass)
    holds = (lower <= mean) & (mean < upper)
    log_mass = jnp.where(sd > 0, laws.log(mass), jnp.where(holds, 0, NEVER))
    inside = jnp.clip(at, lower, upper - 1e-9 * scale)
    return jnp.where(lower < upper, log_mass, NEVER), jnp.where(sd > 0, inside, mean)
