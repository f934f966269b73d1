"""A count with mean μ = exp(η) and variance μ + μ²/theta: a Poisson whose mean is gamma."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln
from numpyro import distributions

from mismeasure.laws import Response, log_logistic
from mismeasure.posterior.parameters import (
    POSITIVE,
    DefaultPrior,
    Parameters,
    Slot,
    Start,
    Starts,
    Values,
)
from mismeasure.regression.assumptions.base import Assumption
from mismeasure.regression.assumptions.outcome import Zeros
from mismeasure.regression.least_squares import Guess
from mismeasure.regression.outcomes.poisson import Counts
from mismeasure.regression.parts import Labels

THETA = Slot("theta")


class NegativeBinomial(Counts):
    name = "negative_binomial"

    def parameters(self, labels: Labels) -> dict[Slot, Parameters]:
        return {THETA: Parameters(["theta"], POSITIVE)}

    def starts(self, guess: Guess, residual_sd: Array) -> Starts:
        excess = residual_sd**2 - 1 / (2 + jnp.exp(guess.centre))  # var(log y) ≈ 1/μ + 1/theta
        prior = DefaultPrior(distributions.LogNormal, (1.0, 2.0))
        return {THETA: Start.positive(1 / jnp.clip(excess, 0.1, 2), prior)}

    def log_density(self, values: Values, response: Response, eta: Array) -> Array:
        count, theta = response.lower, values[THETA][0]
        log_odds = eta - jnp.log(theta)
        ways = gammaln(count + theta) - gammaln(theta)
        return ways + count * log_odds + (count + theta) * log_logistic(-log_odds)

    def draw(self, key: Array, values: Values, eta: Array, response: Response) -> Array:
        (mixing, counting), theta = jax.random.split(key), values[THETA][0]
        frailty = jax.random.loggamma(mixing, theta, eta.shape) - jnp.log(theta)
        return super().draw(counting, values, eta + frailty, response)

    def assumptions(self) -> list[Assumption]:
        return [Zeros()]
