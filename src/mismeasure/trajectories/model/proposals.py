"""Metropolis proposals for many small vectors at once, each on the last axis with its own shape.

Random numbers can cost more than the likelihood, so all come from single-precision uniforms.
Steps are logistic: cheaper than Gaussian ones, and with the heavier tails that a proposal needs.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from mismeasure.engine import linalg

LOGISTIC_SCALE = 0.6  # gives a step an SD a tenth above the target's
WALK_ACCEPTANCE = 0.27


def uniforms(key: Array, shape: tuple[int, ...]) -> Array:
    """On the open unit interval and symmetric about ½, two from each call of the generator."""
    size = int(np.prod(shape))
    bits = jax.random.bits(key, ((size + 1) // 2,), jnp.uint64)
    halves = jax.lax.bitcast_convert_type(bits, jnp.uint32).ravel()[:size].reshape(shape)
    return ((halves >> 9).astype(jnp.float32) + 0.5) * 2.0**-23


def logistic(uniform: Array) -> Array:
    return jnp.log(uniform / (1 - uniform)).astype(float)


def logistic_log_density(values: Array, free: ArrayLike) -> Array:
    """Summed over the free rows."""
    size = jnp.where(free, jnp.abs(values), 0)
    return -sum(size) - 2 * jnp.log(jnp.prod(1 + jnp.exp(-size), axis=0))


def accepted(log_ratio: Array, uniform: Array) -> Array:
    """A ratio that is NaN is a rejection."""
    return jnp.log(uniform) < log_ratio


def tuned(log_step: Array, moved: Array, gain: Array) -> Array:
    return jnp.clip(log_step + gain * (moved - WALK_ACCEPTANCE), -12, 2)


def _times(matrices: Array, vectors: Array) -> Array:
    return sum(matrices[:, i] * vectors[i] for i in range(len(vectors)))  # type: ignore[return-value]


class Proposal(NamedTuple):
    """The mean and covariance of each vector's posterior, as far as warm-up has learnt them.

    `free` says which coordinates may move, and broadcasts against (coordinate, vector).
    """

    mean: Array  # (coordinate, vector)
    covariance: Array  # (coordinate, coordinate, vector), as are the next two
    root: Array  # which has zeros where a coordinate is not free
    whitener: Array
    free: Array

    @classmethod
    def of(cls, mean: Array, covariance: Array, free: ArrayLike) -> Self:
        free = jnp.broadcast_to(free, mean.shape)
        both, identity = free[:, None] & free, jnp.eye(len(mean))[..., None]
        # The ridge keeps a vector that has not yet moved from freezing for good.
        steady = jnp.where(both, covariance * (1 + 1e-6 * identity) + 1e-20 * identity, identity)
        upper = LOGISTIC_SCALE * jax.vmap(linalg.cholesky, -1)(steady).mT
        whitener = jax.vmap(linalg.invert_triangle)(upper)
        return cls(mean, covariance, upper.T * both, whitener.T * both, free)

    @classmethod
    def around(cls, mean: Array, sd: Array, free: ArrayLike) -> Self:
        variances = jnp.broadcast_to(sd**2, mean.shape)
        return cls.of(mean, jnp.eye(len(mean))[..., None] * variances, free)

    def refitted(self, mean: Array, covariance: Array, weight: Array) -> Self:
        """A blend with the moments of newer draws."""
        return self.of(
            self.mean + weight * (mean - self.mean),
            self.covariance + weight * (covariance - self.covariance),
            self.free,
        )

    def step(self, uniform: Array) -> Array:
        return _times(self.root, logistic(uniform))

    def redraw(self, current: Array, uniform: Array) -> tuple[Array, Array]:
        """An independent proposal, and the log of its Hastings ratio."""
        back = logistic_log_density(_times(self.whitener, current - self.mean), self.free)
        forth = logistic_log_density(logistic(uniform), self.free)
        return jnp.where(self.free, self.mean + self.step(uniform), current), back - forth


def moments(draws: Array) -> tuple[Array, Array]:
    """The mean and covariance of (draw, chain, coordinate, vector) draws, over all chains."""
    pooled = draws.reshape(-1, *draws.shape[2:])
    mean = pooled.mean(axis=0)
    return mean, jnp.einsum("niv,njv->ijv", pooled - mean, pooled - mean) / len(pooled)
