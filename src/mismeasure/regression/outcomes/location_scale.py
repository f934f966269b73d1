"""Families in which y, or log t, is a location plus σ·ε. Each may be censored, or enter late."""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import distributions

from mismeasure import laws
from mismeasure.formulas.responses import LeftSide, read_bounds
from mismeasure.laws import Censoring, Law, Numbers, Response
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
from mismeasure.regression.assumptions.outcome import Curves
from mismeasure.regression.dataset import mean_over
from mismeasure.regression.least_squares import PRIOR_WIDTH, Guess, is_constant
from mismeasure.regression.outcomes.base import Outcome, Times
from mismeasure.regression.parts import Labels
from mismeasure.regression.quadrature import tanh_sinh
from mismeasure.tables.table import Table

SIGMA = Slot("sigma")


@dataclasses.dataclass(frozen=True)
class LocationScale(Outcome, Times):
    """ε is drawn from `law`, and the location is η / `per_location`."""

    law: ClassVar[Law]
    alternatives: ClassVar[str]  # the families to try where its curves miss

    censoring: Censoring = Censoring()  # noqa: RUF009  (it is immutable)
    truncated: bool = False

    def configured(self, left: LeftSide, effects: str) -> Self:
        super().configured(dataclasses.replace(left, kind="plain"), effects)
        return dataclasses.replace(self, censoring=left.censoring, truncated="entry" in left.parts)

    def uncensored(self) -> Self:
        return dataclasses.replace(self, censoring=Censoring())

    def read(self, left: LeftSide, table: Table) -> Response:
        if not self.is_positive:
            return read_bounds(left, table)
        with np.errstate(divide="ignore"):
            bounds = read_bounds(left, table, self.name)
            return jax.tree.map(lambda time: table.xp.log(time.clip(0)), bounds)

    def parameters(self, labels: Labels) -> dict[Slot, Parameters]:
        return {SIGMA: Parameters(["sigma"], POSITIVE, "variances")}

    def starts(self, guess: Guess, residual_sd: Array) -> Starts:
        sigma = residual_sd if self.is_linear else jnp.maximum(residual_sd, guess.unit / 2)
        width = PRIOR_WIDTH * jnp.maximum(guess.unit, sigma)
        return {SIGMA: Start.positive(sigma, DefaultPrior(distributions.HalfNormal, (width,)))}

    def sigma(self, values: Values) -> Array | float:
        return values[SIGMA][0]

    def location(self, values: Values, eta: Array) -> Array:
        return eta * (1 / self.per_location(values))

    def log_density(self, values: Values, response: Response, eta: Array) -> Array:
        return laws.censored_log_likelihood(
            self.law, self.censoring, response, self.location(values, eta), self.sigma(values)
        )

    def log_constant(self, response: Response) -> Numbers:
        return -jnp.where(response.is_exact, response.lower, 0) if self.is_positive else 0.0

    def guess(self, response: Response, used: Array) -> Guess:
        lower, upper = response.lower, response.lower if response.upper is None else response.upper
        closed = jnp.isfinite(lower) & jnp.isfinite(upper)
        working = jnp.where(closed, (lower + upper) / 2, jnp.where(lower > -jnp.inf, lower, upper))
        # Censoring hides spread, so the unit grows as fewer rows are seen.
        guess, seen = Guess.of(working, used), jnp.maximum(mean_over(used, closed), 0.01)
        unit = guess.unit / jnp.sqrt(seen)
        if self.is_positive:
            unit = jnp.maximum(jnp.minimum(unit, 3), 1 - jnp.log(seen) / 3)
        return guess._replace(unit=unit)

    def draw(self, key: Array, values: Values, eta: Array, response: Response) -> Array:
        entry = -jnp.inf if response.entry is None else response.entry
        return self.complete(key, values, eta, Response(entry, jnp.inf))

    def complete(self, key: Array, values: Values, eta: Array, response: Response) -> Array:
        if response.upper is None:
            return response.lower
        location, sigma = self.location(values, eta), self.sigma(values)
        ends = ((end - location) / sigma for end in response[:2])
        drawn = location + sigma * laws.draw_between(self.law, key, *ends)
        return jnp.where(response.is_exact, response.lower, drawn)

    def ratio(self, left: LeftSide) -> str | None:
        if not self.is_positive:
            return None
        return "ratio" if left.kind == "Censored" else "time ratio"

    def kinds(self, left: LeftSide, response: Response) -> dict[str, np.ndarray]:
        (lower, upper, entry, *_), kinds = response, {}
        if upper is not None:
            kinds = {
                "events" if left.kind == "Surv" else "exact": lower == upper,
                "right-censored": upper == np.inf,
                "left-censored": lower == -np.inf,
                "interval-censored": (lower < upper) & np.isfinite(lower) & np.isfinite(upper),
            }
        return kinds if entry is None else kinds | {"with delayed entry": entry > -np.inf}

    def one_sided(self, response: Response) -> dict[str, np.ndarray]:
        lower, upper, *_ = response
        if upper is None:
            return {}
        return {"no events": upper == np.inf, "only left-censored rows": lower == -np.inf}

    def is_constant(self, response: Response, used: Numbers) -> Numbers:
        """Times that are all censored at once still bound the location."""
        xp, (lower, upper, *_) = used.__array_namespace__(), response
        constant = is_constant(
            lower if upper is None else xp.where(xp.isfinite(lower), lower, upper), used
        )
        if not self.is_positive:
            return constant
        return constant & (response.is_exact | ~used).all(axis=1) & bool(self.parameters(Labels()))

    def assumptions(self) -> list[Assumption]:
        """A linear model's coefficients do not rest on the shape of its errors."""
        return [] if self.is_linear else [Curves(family=self)]

    def times(self, stratum: Numbers = None) -> Times:
        return self

    def _standardise(self, values: Values, eta: Array, time: Array) -> Array:
        value = jnp.log(time) if self.is_positive else time
        return (value - self.location(values, eta)) / self.sigma(values)

    def quantile(self, values: Values, eta: Array, probability: Array) -> Array:
        value = self.location(values, eta) + self.sigma(values) * self.law.quantile(probability)
        return jnp.exp(value) if self.is_positive else value

    def survival(self, values: Values, eta: Array, time: Array) -> Array:
        return jnp.exp(self.law.log_sf(self._standardise(values, eta, time)))

    def hazard(self, values: Values, eta: Array, time: Array) -> Array:
        time = jnp.maximum(time, 1e-300) if self.is_positive else time
        log_hazard = self.log_hazard(self._standardise(values, eta, time))
        return jnp.exp(log_hazard - (jnp.log(time) if self.is_positive else 0)) / self.sigma(values)

    def log_hazard(self, z: Array) -> Array:
        return self.law.log_pdf(z) - self.law.log_sf(z)

    def mean(self, values: Values, eta: Array, horizon: Array) -> Array:
        """E min(T, horizon) = ∫ quantile up to F(horizon) + horizon·S(horizon), by tanh-sinh."""
        whole, (shares, weights) = self.location(values, eta), tanh_sinh(3.2, 65)
        if self.is_positive:
            whole = jnp.exp(whole) * self.law.mgf(self.sigma(values))
        log_cdf = self.law.log_cdf(self._standardise(values, eta, horizon))

        def part(share: Array) -> Array:
            chance = jnp.clip(share * jnp.exp(log_cdf), 1e-300, 1 - 1e-16)
            return jnp.minimum(self.quantile(values, eta, chance), horizon)

        before = jnp.tensordot(weights, jax.lax.map(part, shares), 1)
        restricted = jnp.exp(log_cdf) * before - horizon * jnp.expm1(log_cdf)
        return jnp.where(horizon < jnp.inf, restricted, whole)
