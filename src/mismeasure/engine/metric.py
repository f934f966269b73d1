"""HMC's metric, learnt from draws and their gradients, as nutpie's is.

For a Gaussian, the covariance Σ solves Σ·cov(gradients)·Σ = cov(draws) wherever the draws lie. So
a few draws, from chains that have not yet mixed, give a good metric.

There are no eigenvalues or QR here: LAPACK's wake threads that then spin for 0.1 s, and an
accelerator's are slow in batches.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.engine import linalg

MOST_FOR_DENSE, RANK = 100, 16

Linear = Callable[[Array], Array]


class Metric(NamedTuple):
    """The inverse mass matrix S·(I + Uᵀ·(C − I)·U)·S."""

    scale: Array  # S
    axes: Array  # U: orthonormal rows, and the identity unless there are many coordinates
    covariance: Array  # C
    precision: Array  # its inverse

    @classmethod
    def of(cls, root: Array) -> Self:
        """From a root of a covariance. A vector is a diagonal."""
        size = len(root)
        rank = size if size <= MOST_FOR_DENSE else RANK
        scale = root if root.ndim == 1 else jnp.linalg.norm(root, axis=1)
        if root.ndim == 1 or rank < size:
            return cls(scale, jnp.eye(rank, size), jnp.eye(rank), jnp.eye(rank))
        correlation = root @ root.T / jnp.outer(scale, scale) + 1e-10 * jnp.eye(size)
        return cls(scale, jnp.eye(size), correlation, linalg.invert_positive(correlation))

    @property
    def is_dense(self) -> bool:
        return len(self.axes) == len(self.scale)

    def _times(self, inner: Array, before: Array | float, after: Array | float) -> Linear:
        """Multiplies rows by diag(before)·(I + Uᵀ·(inner − I)·U)·diag(after)."""
        if self.is_dense:
            whole = (inner.T * before).T * after
            return lambda rows: rows @ whole
        into, back = (self.axes * before).T, (inner - jnp.eye(len(inner))) @ self.axes * after
        return lambda rows: rows * (before * after) + (rows @ into) @ back

    def velocity(self) -> Linear:
        return self._times(self.covariance, self.scale, self.scale)

    def momenta(self, normals: Array) -> Array:
        return self._times(linalg.cholesky(self.precision).T, 1.0, 1 / self.scale)(normals)

    def widest_sd(self, draws: Array) -> Array:
        """Of draws, given as to `refitted`, in coordinates where the metric is the identity."""
        white = self._times(linalg.cholesky(self.precision), 1 / self.scale, 1.0)(draws)
        return jnp.linalg.norm(_leading(white, 1, 8) @ white.T)

    def refitted(self, draws: Array, gradients: Array, count: Array) -> Self:
        """From `count` of each: centred rows, whose cross-products are their covariances."""
        ratio = jnp.sum(draws**2, axis=0) / jnp.sum(gradients**2, axis=0)
        scale = jnp.where((ratio > 0) & jnp.isfinite(ratio), ratio**0.25, self.scale)
        draws, gradients = draws / scale, gradients * scale
        axes, before = self.axes, [self.covariance, self.precision]
        if not self.is_dense:
            axes = _orthonormal(jnp.vstack([_leading(m, RANK // 2, 3) for m in (draws, gradients)]))
            draws, gradients = draws @ axes.T, gradients @ axes.T
            before = [self._times(each, 1.0, 1.0)(axes) @ axes.T for each in before]
        # The last metric steadies this one in the directions that so few draws hardly span.
        weight = 0.3 * len(axes) / count
        covariance, precision = _geometric_mean(
            draws.T @ draws + weight * before[0], gradients.T @ gradients + weight * before[1]
        )
        found = type(self)(scale, axes, covariance, precision)
        is_sound = jnp.isfinite(linalg.cholesky(precision)).all()
        return jax.tree.map(lambda new, old: jnp.where(is_sound, new, old), found, self)


def _geometric_mean(spread: Array, steepness: Array) -> tuple[Array, Array]:
    """The Σ with Σ·steepness·Σ = spread, and its inverse, by Denman and Beavers's iteration."""

    def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        pair, _, count = carry
        # Balancing their sizes saves steps, and leaves the answer as it is.
        pair *= jnp.sqrt(len(spread) / jnp.vdot(*pair))
        new = (pair + jax.vmap(linalg.invert_positive)(pair)[::-1]) / 2
        return new, jnp.vdot(*new) / len(spread) - 1, count + 1

    pair = jax.lax.while_loop(
        lambda carry: (carry[1] > 1e-4) & (carry[2] < 40),
        step,
        (jnp.stack([spread, steepness]), jnp.ones(()), jnp.array(0)),
    )[0]
    return pair[0], linalg.invert_positive(pair[0])


def _leading(rows: Array, count: int, steps: int) -> Array:
    """Orthonormal rows along which these vary most, roughly, by power iteration."""
    guess = jax.random.normal(jax.random.key(0), (count, rows.shape[1]), jnp.float32)
    return jax.lax.fori_loop(
        0, steps, lambda _, span: _orthonormal((span @ rows.T) @ rows), guess.astype(float)
    )


def _orthonormal(rows: Array) -> Array:
    """Gram–Schmidt, twice over for each row."""

    def add(k: Array, done: Array) -> Array:
        row = rows[k] - (done @ rows[k]) @ done
        row -= (done @ row) @ done
        return done.at[k].set(row / jnp.linalg.norm(row))

    return jax.lax.fori_loop(0, len(rows), add, jnp.zeros_like(rows))
