"""Outcome families: the likelihood of a response given its linear predictor η."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln, logit

from mismeasure.models import laws
from mismeasure.models.laws import Censoring, Law, Response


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
        raise NotImplementedError

    def typical(self, eta: Array, scale: Array) -> Array:
        """What a prediction reports: the mean response, or the median of a time."""
        raise NotImplementedError


class Binomial(Family):
    """P(y = 1) = 1 / (1 + exp(−η))."""

    def log_likelihood(self, response: Response, eta: Array, scale: Array) -> Array:
        return jax.nn.log_sigmoid((2 * response.lower - 1) * eta)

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
        return eta / self.per_location(scale)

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
        return self.quantile(jax.random.uniform(key, eta.shape, minval=1e-300), eta, scale)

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
