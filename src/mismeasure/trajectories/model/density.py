"""A subject's curve, and the distribution of one test's result around it.

Heights are distances above the baseline, on the log or Ct scale, so that higher means more.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mismeasure.laws import Numbers, log_ndtr


class Assay(NamedTuple):
    """How results stray from the curve."""

    sigma: Numbers
    false_positive: Numbers
    false_negative: Numbers
    false_positive_mean: Numbers

    @property
    def true(self) -> Numbers:
        return 1 - self.false_positive - self.false_negative


def triangle(
    time: Numbers, peak: Numbers, rise: Numbers, fall: Numbers, peak_time: Numbers
) -> Numbers:
    """g(t) = peak · (1 + min((t − peak_time) / rise, −(t − peak_time) / fall)).

    It is 0 at `rise` before the peak and `fall` after it, and negative beyond. NumPy arrays give
    a NumPy result.
    """
    since = time - peak_time
    return peak + since * ((since < 0) * (peak / rise) - (since >= 0) * (peak / fall))


def detected_parts(excess: Array, expected: Array, assay: Assay) -> tuple[Array, Array]:
    """log λ₁ Normal(y; g, σ) and log λ₂ Exponential(y; mean μ), for y and g above the limit."""
    true = jnp.log(assay.true / (assay.sigma * math.sqrt(2 * math.pi)))
    false = jnp.log(assay.false_positive / assay.false_positive_mean)
    return (
        true - 0.5 * ((excess - expected) * (1 / assay.sigma)) ** 2,
        false - excess * (1 / assay.false_positive_mean),
    )


def undetected_parts(expected: Array, assay: Assay) -> tuple[Array, Array]:
    """log λ₁ Φ(−g/σ) and log λ₃, for g above the limit."""
    return jnp.log(assay.true) + log_ndtr(-expected / assay.sigma), jnp.log(assay.false_negative)


def reading_log_density(
    height: ArrayLike,
    curve: ArrayLike,
    *,
    sigma: ArrayLike,
    false_positive: ArrayLike,
    false_negative: ArrayLike,
    false_positive_mean: ArrayLike,
    limit: ArrayLike = 0.0,
) -> Array:
    """The log-density of a reading above `limit`, or the log-probability of one at or below it.

    With y and g the reading's and the curve's heights above the limit, and λ₁ = 1 − λ₂ − λ₃:

        P(non-detect)    = λ₃ + λ₁ Φ(−g/σ)
        density at y > 0 = λ₁ Normal(y; g, σ) + λ₂ Exponential(y; mean μ)

    The probability and the density's integral sum to one. All the arguments broadcast.
    """
    assay = Assay(sigma, false_positive, false_negative, false_positive_mean)
    excess, expected = jnp.subtract(height, limit), jnp.subtract(curve, limit)
    return jnp.where(
        excess <= 0,
        jnp.logaddexp(*undetected_parts(expected, assay)),
        jnp.logaddexp(*detected_parts(jnp.maximum(excess, 0), expected, assay)),
    )


def chance_of_being_false(excess: Array, expected: Array, assay: Assay) -> Array:
    """The false part's share of a result's density: λ₂'s if it is detected, and λ₃'s if not."""
    true, false = detected_parts(excess, expected, assay)
    hidden, lost = undetected_parts(expected, assay)
    return jax.nn.sigmoid(jnp.where(excess > 0, false - true, lost - hidden))
