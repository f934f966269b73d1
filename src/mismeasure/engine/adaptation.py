"""Learn a posterior's mean and covariance during warm-up, starting from those at its mode."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from mismeasure.engine import linalg
from mismeasure.engine.mode import Mode


class Shape(NamedTuple):
    """Running moments of the draws, in coordinates where the mode's Gaussian is standard."""

    origin: Array
    basis: Array
    whitener: Array  # the inverse of the basis
    seen: Array  # effective draws
    total: Array
    total_outer: Array

    @classmethod
    def at(cls, mode: Mode) -> Self:
        size = len(mode.position)
        count = jnp.asarray(float(size))  # the mode's Gaussian counts as this many draws
        moments = jnp.zeros(size), count * jnp.eye(size)
        return cls(mode.position, mode.root, linalg.inverse(mode.root), count, *moments)

    def updated(self, positions: Array, weights: Array) -> Self:
        """Add draws, one a row, whose weights sum to their effective number."""
        standard = self.whitener @ (positions - self.origin).T
        # Earlier draws came from a worse fit, so they fade.
        return self._replace(
            seen=0.7 * self.seen + weights.sum(),
            total=0.7 * self.total + standard @ weights,
            total_outer=0.7 * self.total_outer + (standard * weights) @ standard.T,
        )

    def estimate(self) -> tuple[Array, Array]:
        """The mean and a root of the covariance.

        Correlations are shrunk towards the mode's by the James–Stein rule, or their noise would
        swamp a model with many parameters.
        """
        mean = self.total / self.seen
        covariance = self.total_outer / self.seen - jnp.outer(mean, mean)
        sd, identity = jnp.sqrt(jnp.diag(covariance)), jnp.eye(len(mean))
        correlation = covariance / jnp.outer(sd, sd) - identity
        noise = len(mean) * (len(mean) - 1) / self.seen
        trust = jnp.clip(1 - noise / (jnp.sum(correlation**2) + 1e-12), 0, 0.999)
        root = sd[:, None] * linalg.cholesky(identity + trust * correlation)
        return self.origin + self.basis @ mean, self.basis @ root


class Spread(NamedTuple):
    """As `Shape`, for a diagonal covariance and with no mode to start from."""

    mean: Array
    variance: Array

    @classmethod
    def at(cls, mode: Mode) -> Self:
        return cls(mode.position, mode.root**2)

    def updated(self, positions: Array, weights: Array) -> Self:
        # A geometric mean forgets a bad first guess quickly, however many orders it is out by.
        variance = (positions.var(axis=0) + 1e-6 * self.variance) ** 0.7 * self.variance**0.3
        return self._replace(mean=positions.mean(axis=0), variance=variance)

    def estimate(self) -> tuple[Array, Array]:
        return self.mean, jnp.sqrt(self.variance)
