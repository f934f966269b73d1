"""S(t) = exp(−(t / exp η)^shape), or with effects on the hazard exp(−exp(η)·t^shape)."""

import dataclasses
from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array
from numpyro import distributions

from mismeasure import laws
from mismeasure.formulas.responses import LeftSide
from mismeasure.laws import Numbers, Response
from mismeasure.posterior.parameters import (
    POSITIVE,
    DefaultPrior,
    Parameters,
    Slot,
    Start,
    Starts,
    Values,
)
from mismeasure.regression import quadrature
from mismeasure.regression.least_squares import Guess
from mismeasure.regression.outcomes.base import Likelihood
from mismeasure.regression.outcomes.location_scale import LocationScale
from mismeasure.regression.parts import Labels
from mismeasure.regression.quadrature import Rule

SHAPE = Slot("shape")


@dataclasses.dataclass(frozen=True)
class Weibull(LocationScale):
    name = "weibull"
    alternatives = "family='lognormal' or 'loglogistic'"
    law = laws.EXTREME_VALUE
    is_positive = True
    shape: ClassVar[float | None] = None

    on_hazard: bool = False

    def configured(self, left: LeftSide, effects: str) -> Self:
        return dataclasses.replace(super().configured(left, "time"), on_hazard=effects == "hazard")

    def parameters(self, labels: Labels) -> dict[Slot, Parameters]:
        return {} if self.shape else {SHAPE: Parameters(["shape"], POSITIVE)}

    def starts(self, guess: Guess, residual_sd: Array) -> Starts:
        shape = 1 / jnp.maximum(residual_sd, guess.unit / 2)
        prior = DefaultPrior(distributions.LogNormal, (0.0, 1.5))
        return {} if self.shape else {SHAPE: Start.positive(shape, prior)}

    def sigma(self, values: Values) -> Array | float:
        return 1 / (self.shape or values[SHAPE][0])

    def per_location(self, values: Values) -> Array | float:
        return -(self.shape or values[SHAPE][0]) if self.on_hazard else 1.0

    def rules(self, straight: bool) -> tuple[Rule, ...]:
        as_counts = straight and not self.censoring.left
        return quadrature.POISSON_RULES if as_counts else super().rules(straight)

    def marginal(
        self, values: Values, response: Response, mean: Array, sd: Array, rule: Rule, share: Numbers
    ) -> Likelihood | None:
        """An event is a count of 1, and a censored time one of 0, at the cumulative hazard."""
        if self.censoring.left:
            return None
        shape, event = 1 / self.sigma(values), 1.0 * response.is_exact
        z = (response.lower - self.location(values, mean)) * shape
        rate = jnp.exp(z)
        if response.entry is not None:
            late = response.entry > -jnp.inf
            rate *= 1 - late * jnp.exp(jnp.where(late, response.entry - response.lower, 0) * shape)
        log, factor = quadrature.poisson_normal(
            event, rate, self.location(values, sd) * shape, rule
        )
        return Likelihood(event * (z + jnp.log(shape)) + log, factor)

    def log_hazard(self, z: Array) -> Array:
        return z  # which a difference of logs would lose far in the tail

    @property
    def prior_scale(self) -> str:
        return "on the log-time scale" if self.on_hazard else ""

    def ratio(self, left: LeftSide) -> str | None:
        return "hazard ratio" if self.on_hazard else super().ratio(left)


class Exponential(Weibull):
    name, shape = "exponential", 1.0
    alternatives = "family='weibull'"


class Rayleigh(Weibull):
    name, shape = "rayleigh", 2.0
    alternatives = "family='weibull'"
