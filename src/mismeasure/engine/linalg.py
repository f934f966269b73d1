"""Factorisations of one small matrix that are safe and fast to `vmap`.

On a CPU, jaxlib spreads a batch of LAPACK calls over its thread pool and waits for them. Two such
batches at once can fill the pool with waiters and hang. So there a batch is a loop. An
accelerator's libraries are made for large matrices, so there a whole batch is swept at once.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from mismeasure.engine.batching import on_cpu

Factors = TypeVar("Factors")


def _either(
    lapack: Callable[[Array], Factors], swept: Callable[[Array], Factors]
) -> Callable[[Array], Factors]:
    looped = jax.custom_batching.sequential_vmap(lapack)
    return lambda matrix: (looped if on_cpu() else swept)(matrix)


def _householder(matrix: Array) -> Array:
    rows = jnp.arange(len(matrix))

    def reflect(k: Array, columns: Array) -> Array:
        column = jnp.where(rows >= k, columns[k], 0)
        normal = column + (rows == k) * jnp.copysign(jnp.linalg.norm(column), column[k])
        products = (columns * normal).sum(axis=1)  # the k-th is half the normal's squared length
        return columns - jnp.outer(products / jnp.where(products[k] > 0, products[k], 1), normal)

    size = min(matrix.shape)
    return jnp.triu(jax.lax.fori_loop(0, size, reflect, matrix.T).T[:size])


def _gauss_jordan(matrix: Array) -> Array:
    rows = jnp.arange(len(matrix))

    def eliminate(k: Array, both: Array) -> Array:
        pivot = jnp.argmax(jnp.where(rows >= k, jnp.abs(both[:, k]), -1))
        row = both[pivot] / both[pivot, k]
        both = jnp.where((rows == pivot)[:, None], both[k], both)
        return jnp.where((rows == k)[:, None], row, both - jnp.outer(both[:, k], row))

    both = jnp.hstack([matrix, jnp.eye(len(matrix))])
    return jax.lax.fori_loop(0, len(matrix), eliminate, both)[:, len(matrix) :]


def _cholesky(matrix: Array) -> Array:
    rows = jnp.arange(len(matrix))

    def eliminate(k: Array, matrix: Array) -> Array:
        column = jnp.where(rows >= k, matrix[:, k], 0) * jax.lax.rsqrt(matrix[k, k])
        return jnp.where(rows == k, column[:, None], matrix - jnp.outer(column, column))

    return jnp.tril(jax.lax.fori_loop(0, len(matrix), eliminate, (matrix + matrix.T) / 2))


def _eigh(matrix: Array) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(matrix)
    return values, vectors


def _eigh_where_it_runs(matrix: Array) -> tuple[Array, Array]:
    """Nothing is swept here, so a CPU in an accelerator's place must still take them in turn."""
    looped = jax.custom_batching.sequential_vmap(_eigh)
    return jax.lax.platform_dependent(matrix, cpu=looped, default=_eigh)


_qr = _either(lambda matrix: jnp.linalg.qr(matrix, mode="r"), _householder)
_invert_upper = _either(lambda upper: solve_triangular(upper, jnp.eye(len(upper))), _gauss_jordan)
inverse = _either(jnp.linalg.inv, _gauss_jordan)
cholesky = _either(jnp.linalg.cholesky, _cholesky)
eigh = _either(_eigh, _eigh_where_it_runs)


def triangle(matrix: Array) -> Array:
    """The square R of a QR decomposition, with no negative entry on its diagonal."""
    if not matrix.size:
        return jnp.zeros((matrix.shape[1], matrix.shape[1]))
    root = _qr(matrix)
    root *= jnp.where(jnp.diag(root) < 0, -1, 1)[:, None]
    return jnp.pad(root, ((0, matrix.shape[1] - len(root)), (0, 0)))


def invert_triangle(upper: Array) -> Array:
    return _invert_upper(upper) if len(upper) else upper


def invert_positive(matrix: Array) -> Array:
    """A positive definite matrix needs no pivoting, so a whole batch can be swept at once."""

    def sweep(k: Array, matrix: Array) -> Array:
        own, pivot = jnp.arange(len(matrix)) == k, matrix[k, k]
        column = jnp.where(own, -1, matrix[k])
        return jnp.where(own | own[:, None], 0, matrix) - jnp.outer(column, column) / pivot

    return -jax.lax.fori_loop(0, len(matrix), sweep, matrix)
