"""Factorisations of one small matrix that are safe to `vmap` on several threads.

On a CPU, jaxlib spreads a batch of LAPACK calls over its thread pool and waits for them. Two such
batches at once can fill the pool with waiters and hang. So here a batch is a loop.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from mismeasure.engine.batching import on_cpu


def _one_at_a_time(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    looped = jax.custom_batching.sequential_vmap(function)
    return lambda matrix: (looped if on_cpu() else function)(matrix)


@_one_at_a_time
def triangle(matrix: Array) -> Array:
    """The square R of a QR decomposition, with no negative entry on its diagonal."""
    root = jnp.linalg.qr(matrix, mode="r")
    root *= jnp.where(jnp.diag(root) < 0, -1, 1)[:, None]
    return jnp.pad(root, ((0, matrix.shape[1] - len(root)), (0, 0)))


@_one_at_a_time
def invert_triangle(upper: Array) -> Array:
    return solve_triangular(upper, jnp.eye(len(upper))) if len(upper) else upper


def invert_positive(matrix: Array) -> Array:
    """A positive definite matrix needs no pivoting, so a whole batch can be swept at once."""

    def sweep(k: Array, matrix: Array) -> Array:
        own, pivot = jnp.arange(len(matrix)) == k, matrix[k, k]
        column = jnp.where(own, -1, matrix[k])
        return jnp.where(own | own[:, None], 0, matrix) - jnp.outer(column, column) / pivot

    return -jax.lax.fori_loop(0, len(matrix), sweep, matrix)


inverse = _one_at_a_time(jnp.linalg.inv)
cholesky = _one_at_a_time(jnp.linalg.cholesky)
eigh = _one_at_a_time(lambda matrix: tuple(jnp.linalg.eigh(matrix)))
