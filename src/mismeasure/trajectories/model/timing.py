"""The default distribution of a cohort's peak times, which is learnt along with the rest.

A prior centred on the highest reading uses that reading twice, and since it tends to follow the
peak, the rise comes out too long. So a peak is timed from the subject's first test instead:

    peak_time_j − first_j ~ Σₖ wₖ Normal(mₖ, sₖ)

There are two components, because a cohort may mix subjects who were screened long before their
peaks with others whose tests began near them. When tests are sparse, the rise is known mainly from
how many subjects were caught on it, so a distribution of the wrong shape biases it too.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.laws import Numbers
from mismeasure.trajectories.model.proposals import (
    LOGISTIC_SCALE,
    accepted,
    logistic,
    logistic_log_density,
)

COMPONENTS = 2
MEAN_SD = 2.0  # of each mean's prior, in its component's unit


class PeakTimes(NamedTuple):
    """Its methods take hyperparameters as (3, component).

    Their rows are (m − centre) / unit, log(s / unit), and the logarithm of a multiple of w.
    """

    first: Numbers  # (subject,): the time of the first test
    centre: Numbers  # (component,), as is the next
    unit: Numbers

    def moments(self, hyper: Array) -> tuple[Array, Array]:
        """Each component's mean as (component, subject), and its SD as a column."""
        mean, sd = self.centre + self.unit * hyper[0], self.unit * jnp.exp(hyper[1])
        return self.first + mean[:, None], sd[:, None]

    def _log_components(self, times: Array, hyper: Array) -> Array:
        mean, sd = self.moments(hyper)
        return hyper[2, :, None] - jnp.log(sd) - 0.5 * ((times - mean) * (1 / sd)) ** 2

    def log_densities(self, times: Array, hyper: Array) -> Array:
        """Each subject's, up to a constant."""
        total = functools.partial(functools.reduce, jnp.logaddexp)
        return total(self._log_components(times, hyper)) - total(hyper[2])

    def update(self, times: Array, real: Array, hyper: Array, uniform: Array) -> Array:
        """Draw each subject's component, and then the hyperparameters. Takes (8 + subject,).

        Each component's proposal comes from its sufficient statistics, and is near its conditional.
        """
        steps, labels = uniform[: 4 * COMPONENTS].reshape(4, -1), uniform[4 * COMPONENTS :]
        one, other = self._log_components(times, hyper)
        member = real & ((labels < jax.nn.sigmoid(other - one)) == np.arange(COMPONENTS)[:, None])
        scores = member * (times - self.first - self.centre[:, None]) * (1 / self.unit[:, None])
        count, total, squares = jnp.stack([member, scores, scores**2]).sum(axis=-1)

        def log_density(at: Array) -> Array:
            scatter = (squares - 2 * at[0] * total + count * at[0] ** 2) * jnp.exp(-2 * at[1])
            # This tilts only the weights' sum, which means nothing, and leaves them independent.
            weights = count * at[2] - count.sum() * jnp.exp(at[2])
            return log_hyperpriors(at) - count * at[1] - 0.5 * scatter + weights

        mean = total / jnp.maximum(count, 1)
        variance = (squares - count * mean**2 + 0.5) / jnp.maximum(count - 0.5, 0.5)
        centre = jnp.stack(
            [mean, jnp.log(variance) / 2, jnp.log((count + 0.6) / (1 + count.sum()))]
        )
        precision = [count / variance + MEAN_SD**-2, jnp.maximum(2 * count - 1, 1), count + 0.5]
        scale, noise = LOGISTIC_SCALE * jax.lax.rsqrt(jnp.stack(precision)), logistic(steps[:3])
        new = centre + scale * noise
        log_ratio = logistic_log_density((hyper - centre) / scale, True)
        log_ratio += log_density(new) - log_density(hyper) - logistic_log_density(noise, True)
        return jnp.where(accepted(log_ratio, steps[3]), new, hyper)


def log_hyperpriors(hyper: Array) -> Array:
    """Each component's: Normal(0, 2), Normal(0, 1), and exponential weights, so w is uniform."""
    return hyper[2] - jnp.exp(hyper[2]) - 0.5 * ((hyper[0] / MEAN_SD) ** 2 + hyper[1] ** 2)
