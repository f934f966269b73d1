"""Outcome families: the likelihood of a response given its linear predictor η."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln, logit
from scipy.special import expit

from mismeasure import laws
from mismeasure.laws import Censoring, Law, Response


class Guess(NamedTuple):
    """What the response alone says about η, for starting values and default priors."""

    working: Array  # a response whose least-squares fit is a fair start
    centre: Array
    unit: Array  # a large but plausible change in η


def mean_over(used: Array, values: Array) -> Array:
    return jnp.sum(jnp.where(used, values, 0), axis=-1) / jnp.maximum(jnp.sum(used), 1)


@dataclasses.dataclass(frozen=True)
class Family:
    name: str

    @property
    def scale_name(self) -> str | None:
        """The name of the family's own parameter, if it has one."""
        return None

    @property
    def is_linear(self) -> bool:
        """Whether the response is η plus Gaussian noise, seen exactly."""
        return False

    def per_location(self, scale: Array) -> Array | float:
        """η divided by the response's location."""
        return 1.0

    def log_likelihood(self, response: Response, eta: Array, scale: Array) -> Array:
        raise NotImplementedError

    def guess(self, response: Response, used: Array) -> Guess:
        raise NotImplementedError

    def simulate(self, key: Array, eta: Array, scale: Array) -> Array:
        """Draws on the scale of a `Response`."""
        raise NotImplementedError

    def typical(self, eta: Array, scale: Array) -> Array:
        """What a prediction reports: the mean response, or the median of a time."""
        raise NotImplementedError


class Binomial(Family):
    """P(y = 1) = 1 / (1 + exp(−η))."""

    def log_likelihood(self, response: Response, eta: Array, scale: Array) -> Array:
        return laws.log_logistic((2 * response.lower - 1) * eta)

    def guess(self, response: Response, used: Array) -> Guess:
        share = (jnp.sum(used * response.lower) + 0.5) / (jnp.sum(used) + 1)
        return Guess(logit(share) + 4 * (response.lower - share), logit(share), jnp.ones(()))

    def simulate(self, key: Array, eta: Array, scale: Array) -> Array:
        return jax.random.bernoulli(key, jax.nn.sigmoid(eta)).astype(float)

    def typical(self, eta: Array, scale: Array) -> Array:
        return jax.nn.sigmoid(eta)


class Poisson(Family):
    """A count with mean exp(η)."""

    def log_likelihood(self, response: Response, eta: Array, scale: Array) -> Array:
        return response.lower * eta - jnp.exp(eta) - gammaln(response.lower + 1)

    def guess(self, response: Response, used: Array) -> Guess:
        centre = jnp.log((jnp.sum(used * response.lower) + 0.5) / jnp.sum(used))
        return Guess(jnp.log(response.lower + 0.5), centre, jnp.ones(()))

    def simulate(self, key: Array, eta: Array, scale: Array) -> Array:
        key = jax.random.wrap_key_data(jax.random.key_data(key), impl="threefry2x32")  # or it fails
        return jax.random.poisson(key, jnp.exp(eta)).astype(float)

    def typical(self, eta: Array, scale: Array) -> Array:
        return jnp.exp(eta)


@dataclasses.dataclass(frozen=True)
class LocationScale(Family):
    """y, or log t if `logged`, is location + σ·ε, with ε drawn from `law`.

    The location is η. With `hazard` it is −σ·η, which for the extreme-value law makes
    S(t) = exp(−exp(η)·t^(1/σ)). The Weibull's parameter is shape = 1/σ. A `Response` is already
    on the scale of the location.
    """

    law: Law
    logged: bool = False
    fixed_sigma: float | None = None
    censoring: Censoring = Censoring()  # noqa: RUF009  (it is immutable)
    truncated: bool = False
    hazard: bool = False

    @property
    def scale_name(self) -> str | None:
        if self.fixed_sigma:
            return None
        return "shape" if self.law is laws.EXTREME_VALUE else "sigma"

    @property
    def is_linear(self) -> bool:
        return self.name == "gaussian" and not any(self.censoring) and not self.truncated

    def sigma(self, scale: Array) -> Array | float:
        return self.fixed_sigma or (1 / scale if self.scale_name == "shape" else scale)

    def per_location(self, scale: Array) -> Array | float:
        return -1 / self.sigma(scale) if self.hazard else 1.0

    def location(self, eta: Array, scale: Array) -> Array:
        return -self.sigma(scale) * eta if self.hazard else eta

    def log_likelihood(self, response: Response, eta: Array, scale: Array) -> Array:
        return laws.censored_log_likelihood(
            self.law, self.censoring, response, self.location(eta, scale), self.sigma(scale)
        )

    def guess(self, response: Response, used: Array) -> Guess:
        lower, upper = response.lower, response.lower if response.upper is None else response.upper
        closed = jnp.isfinite(lower) & jnp.isfinite(upper)
        working = jnp.where(closed, (lower + upper) / 2, jnp.where(lower > -jnp.inf, lower, upper))
        centre = mean_over(used, working)
        # Censoring hides spread, so the unit grows as fewer rows are seen.
        seen = jnp.maximum(mean_over(used, closed), 0.01)
        unit = jnp.sqrt(mean_over(used, (working - centre) ** 2) / seen)
        if self.logged:
            return Guess(working, centre, jnp.maximum(jnp.minimum(unit, 3), 1 - jnp.log(seen) / 3))
        return Guess(working, centre, unit)

    def quantile(self, probability: Array, eta: Array, scale: Array) -> Array:
        """In the response's own units."""
        value = self.location(eta, scale) + self.sigma(scale) * self.law.quantile(probability)
        return jnp.exp(value) if self.logged else value

    def simulate(self, key: Array, eta: Array, scale: Array) -> Array:
        return self.simulate_between(key, eta, scale, -jnp.inf, jnp.inf)

    def simulate_between(
        self, key: Array, eta: Array, scale: Array, lower: Any, upper: Any
    ) -> Array:
        """The bounds and the draws are on the scale of the location."""
        location, sigma = self.location(eta, scale), self.sigma(scale)
        ends = (lower - location) / sigma, (upper - location) / sigma
        return location + sigma * laws.draw_between(self.law, key, *ends)

    def _standardise(self, time: Array, eta: Array, scale: Array) -> Array:
        value = jnp.log(time) if self.logged else time
        return (value - self.location(eta, scale)) / self.sigma(scale)

    def survival(self, time: Array, eta: Array, scale: Array) -> Array:
        return jnp.exp(self.law.log_sf(self._standardise(time, eta, scale)))

    def hazard_rate(self, time: Array, eta: Array, scale: Array) -> Array:
        time = jnp.maximum(time, 1e-300) if self.logged else time
        z = self._standardise(time, eta, scale)
        # The extreme value's log hazard is z, which the difference would lose far in the tail.
        log_hazard = (
            z if self.law is laws.EXTREME_VALUE else self.law.log_pdf(z) - self.law.log_sf(z)
        )
        return jnp.exp(log_hazard - (jnp.log(time) if self.logged else 0)) / self.sigma(scale)

    def mean(self, horizon: Array, eta: Array, scale: Array) -> Array:
        """E min(T, horizon) = ∫ quantile up to F(horizon) + horizon·S(horizon), by tanh-sinh."""
        location, steps = self.location(eta, scale), np.linspace(-3.2, 3.2, 65)
        whole = jnp.exp(location) * self.law.mgf(self.sigma(scale)) if self.logged else location
        shares = expit(np.pi * np.sinh(steps))
        weights = np.cosh(steps) * shares * shares[::-1]
        log_cdf = self.law.log_cdf(self._standardise(horizon, eta, scale))

        def part(share: Array) -> Array:
            chance = jnp.clip(share * jnp.exp(log_cdf), 1e-300, 1 - 1e-16)
            return jnp.minimum(self.quantile(chance, eta, scale), horizon)

        before = jnp.tensordot(weights / weights.sum(), jax.lax.map(part, shares), 1)
        restricted = jnp.exp(log_cdf) * before - horizon * jnp.expm1(log_cdf)
        return jnp.where(horizon < jnp.inf, restricted, whole)

    def typical(self, eta: Array, scale: Array) -> Array:
        return self.quantile(jnp.asarray(0.5), eta, scale)


FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (
        LocationScale("gaussian", laws.NORMAL),
        Binomial("binomial"),
        Poisson("poisson"),
        LocationScale("exponential", laws.EXTREME_VALUE, logged=True, fixed_sigma=1.0),
        LocationScale("weibull", laws.EXTREME_VALUE, logged=True),
        LocationScale("rayleigh", laws.EXTREME_VALUE, logged=True, fixed_sigma=0.5),
        LocationScale("lognormal", laws.NORMAL, logged=True),
        LocationScale("loglogistic", laws.LOGISTIC, logged=True),
        LocationScale("logistic", laws.LOGISTIC),
    )
}
