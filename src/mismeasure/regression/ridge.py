"""Coordinates for a table whose sensitivity and specificity rest on their priors alone.

The data fix each cell's share q that reads 1, and leave a ridge, as thin as the counts are large.
So q is a coordinate, the accuracies are placed within what it allows, and the true share follows:
p = (q + specificity − 1) / (sensitivity + specificity − 1) (Gustafson 2005).

A wide normal prior on log odds has most of its mass at shares near 0 or 1, and would draw the
accuracies to wherever those follow. So the default priors are joined by a uniform one on each p.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.posterior.parameters import Limits, Slot, Support, Values
from mismeasure.regression.parts import COEFFICIENTS

USUAL_PLACE = 1.5  # the log odds of how far up its range an accuracy starts


@dataclasses.dataclass(frozen=True)
class Ridge:
    accuracy: Slot
    levels: tuple[int, ...]  # of `by`, for each cell
    has_default_priors: bool

    def corrected(
        self, values: Values, raw: Array, limits: Limits, means: tuple[Array, Array]
    ) -> tuple[Values, Array]:
        """The parameters, from coefficients that describe the readings, and the log Jacobian.

        `means` are those of the outcome's design and of the exposure model's.
        """
        raise NotImplementedError

    def true_log_odds(self, read: Array, raw: Array, limits: Limits) -> tuple[Array, Array, Array]:
        """Each cell's, with the accuracies and the log Jacobian."""
        level, free = np.array(self.levels), ~limits.are(Support.FIXED)
        most = limits.upper.reshape(-1, 2)[level].T
        share = 1 - most[1] + (most.sum(axis=0) - 1) * jax.nn.sigmoid(read)
        needed = [
            jnp.stack([share[level == k].max(), 1 - share[level == k].min()])
            for k in range(len(raw) // 2)
        ]
        least = jnp.maximum(limits.lower, jnp.concatenate(needed))
        width, place = jnp.where(free, limits.upper - least, 1), raw + USUAL_PLACE
        accuracy = jnp.where(free, least + width * jax.nn.sigmoid(place), limits.lower)
        sensitivity, specificity = accuracy.reshape(-1, 2)[level].T
        above, below = jnp.log(share + specificity - 1), jnp.log(sensitivity - share)
        by_cell = jnp.log(sensitivity + specificity - 1) - above - below + _log_slope(read)
        if self.has_default_priors:
            by_cell += _log_slope(above - below)
        log_jacobian = by_cell.sum() + jnp.sum(free * (jnp.log(width) + _log_slope(place)))
        return above - below, accuracy, log_jacobian


def _log_slope(log_odds: Array) -> Array:
    return log_odds - 2 * jax.nn.softplus(log_odds)


@dataclasses.dataclass(frozen=True)
class OutcomeRidge(Ridge):
    """For a misclassified outcome, with a coefficient for each cell of the design."""

    cells: tuple[tuple[float, ...], ...]

    def corrected(
        self, values: Values, raw: Array, limits: Limits, means: tuple[Array, Array]
    ) -> tuple[Values, Array]:
        cells = np.array(self.cells)
        true, accuracy, log_jacobian = self.true_log_odds(cells @ values[COEFFICIENTS], raw, limits)
        return {
            COEFFICIENTS: jnp.dot(np.linalg.inv(cells), true),
            self.accuracy: accuracy,
        }, log_jacobian


@dataclasses.dataclass(frozen=True)
class ExposureRidge(Ridge):
    """For a misclassified covariate of a binary outcome. The cells are controls and cases.

    They are taken at the other covariates' means. Going between P(x), P(y given x) and P(y),
    P(x given y) on the log-odds scale has a Jacobian of 1.
    """

    intercept: int
    slope: int
    prevalence: Slot
    prevalence_intercept: int

    def corrected(
        self, values: Values, raw: Array, limits: Limits, means: tuple[Array, Array]
    ) -> tuple[Values, Array]:
        coefficients, prevalence = values[COEFFICIENTS], values[self.prevalence]
        slope = coefficients[self.slope]
        unexposed = coefficients @ means[0] - slope * means[0][self.slope]
        exposure = prevalence @ means[1]
        controls = exposure - _pooling(unexposed, slope)
        cases = unexposed + _pooling(controls, slope)  # the log odds of being one
        read = jnp.stack([controls, controls + slope])
        true, accuracy, log_jacobian = self.true_log_odds(read, raw, limits)
        controls, slope = true[0], true[1] - true[0]
        own = cases - _pooling(controls, slope)
        moved = controls + _pooling(own, slope) - exposure
        return {
            COEFFICIENTS: coefficients.at[self.slope]
            .set(slope)
            .at[self.intercept]
            .add(own - unexposed),
            self.prevalence: prevalence.at[self.prevalence_intercept].add(moved),
            self.accuracy: accuracy,
        }, log_jacobian


def _pooling(base: Array, log_odds_ratio: Array) -> Array:
    """What one side's log odds gain from pooling over the other, whose own start at `base`."""
    return jax.nn.softplus(base + log_odds_ratio) - jax.nn.softplus(base)
