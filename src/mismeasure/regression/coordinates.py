"""Unconstrained coordinates in which a regression's posterior is close to Gaussian.

The data pin down the spread of the readings and the regression of the outcome on them, and say
least about the reliability. So those are the coordinates, whitened, and the parameters follow:
each slope is the naive one over the reliability, and the other coefficients make up the
difference. Every step is triangular, which keeps the Jacobian a sum of a few logs.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mismeasure.posterior.parameters import Starts, Support, Values, constrain
from mismeasure.posterior.priors import Priors
from mismeasure.regression.outcomes.location_scale import SIGMA
from mismeasure.regression.parts import COEFFICIENTS
from mismeasure.regression.random_effects import SDS
from mismeasure.regression.structure import Structure


class Attenuation(NamedTuple):
    """A term's typical row, from which its average reliability follows."""

    exact: Array  # the share of rows whose value is exact
    noise: Array  # the others' error variance over τ²
    reliability: Array  # theirs, at the start
    blend: Array  # how much of what fixes the two SDs' common scale is the readings' spread

    def average(self, reliability: Array) -> Array:
        return self.exact + (1 - self.exact) * reliability

    @property
    def at_start(self) -> Array:
        return self.average(self.reliability)

    def at(self, exposure_sd: Array, error_sd: Array) -> Array:
        signal = exposure_sd[0] ** 2
        return self.average(signal / (signal + jnp.mean(error_sd**2) * self.noise))


class Means(NamedTuple):
    design: Array  # the outcome's
    exposure: Array  # of the first discrete term's exposure model
    offset: Array
    covariance: Array  # of the columns of the continuous terms' exposure model


class Coordinates(NamedTuple):
    starts: Starts
    attenuations: dict[int, Attenuation]
    exposure_projection: Array  # of the exposure model's columns, as in `Whitening`
    offset_projection: Array
    means: Means | None = None  # where a part asks for them

    def locate(
        self, structure: Structure, priors: Priors, position: Array, is_bayesian: bool
    ) -> tuple[Values, Array]:
        """The parameters at `position`, and the log Jacobian up to a constant."""
        raw = priors.unpack(structure.sampled, position, fixed=False)
        for j in self.attenuations:
            raw = self._from_spread_and_odds(structure, priors, raw, j)
        ridge = structure.ridge if is_bayesian else None

        values, log_jacobian = {}, jnp.zeros(())
        for slot in structure.sampled:
            start = self.starts[slot]
            values[slot], change = constrain(raw[slot], priors.limits[slot], start)
            log_jacobian += 0 if ridge and slot == ridge.accuracy else change
            real = priors.limits[slot].are(Support.REAL)
            if start.whitening is None and real.any():
                values[slot] += real * (start.value + start.unit * raw[slot])
            elif start.whitening is not None and slot != COEFFICIENTS:
                origin, spread, projection = start.whitening
                values[slot] += origin + spread @ raw[slot] - projection @ values[slot]

        def apply(found: tuple[Values, Array | float]) -> None:
            nonlocal values, log_jacobian
            values, log_jacobian = values | found[0], log_jacobian + found[1]

        apply(structure.exposure.constrained(values))
        means = self.means
        for part in structure.latent if means else ():
            slots = structure.exposure.mean(part.term), structure.exposure.sd(part.term)
            apply(part.located(values, self.starts, slots, means.covariance))  # type: ignore[union-attr]
        apply(self._coefficients(structure, priors, values, raw))
        if means and ridge:
            own = ridge.accuracy
            apply(ridge.corrected(values, raw[own], priors.limits[own], means[:2]))
        for error, _ in structure.discrete:
            apply(error.constrained(values))
        if means and not structure.outcome.has_intercept:
            centre = values[COEFFICIENTS] @ means.design + means.offset
            apply(structure.outcome.located(values, self.starts, centre))
        if effects := structure.effects:
            is_free = not (is_bayesian or priors.limits[SDS].are(Support.FIXED).any())
            values |= (
                effects.unbounded(raw, self.starts)
                if is_free
                else effects.with_root(values, self.starts)
            )
        return values, log_jacobian

    def _from_spread_and_odds(
        self, structure: Structure, priors: Priors, raw: Values, j: int
    ) -> Values:
        """Changes in log λ and log τ, from those in a log spread and in half the log odds of r.

        The spread is the blend of the readings' SD and τ that the data pin down best.
        """
        exposure, error = structure.exposure.sd(j), structure.measurements[j].sd
        free, fixed, kinds = (Support.ABOVE,), (Support.FIXED,), priors.limits[error].kinds
        if error not in raw or priors.limits[exposure].kinds != free or kinds not in (free, fixed):
            return raw
        spread, odds = (
            (raw[exposure], raw[error]) if kinds == free else (jnp.zeros(1), raw[exposure])
        )
        if structure.outcome.is_linear and priors.limits[SIGMA].kinds == free:
            shift = self._room_for_sigma(structure, raw, j, spread - odds - raw[SIGMA])
            odds, raw = odds + shift, raw | {SIGMA: raw[SIGMA] - shift}
        _, _, start, blend = self.attenuations[j]
        change = spread - blend / 2 * jnp.log(start * jnp.exp(2 * odds) + 1 - start)
        return raw | {exposure: change + odds, error: change}

    def _room_for_sigma(
        self, structure: Structure, raw: Values, j: int, log_growth: Array
    ) -> Array:
        """For a linear outcome, σ² > 0 needs the odds of the reliability to exceed b²W/V.

        Here b is the naive slope, W the reading's variance and V the outcome's given the reading.
        The coordinates are log V and the log of the odds' excess, and this shift turns them into
        log σ and the log odds. It moves the two oppositely and depends on their sum, so its
        Jacobian is 1.
        """
        attenuation, whitening = self.attenuations[j], self.starts[COEFFICIENTS].whitening
        if (k := structure.own_slope(j)) is None or whitening is None:
            return jnp.zeros(1)
        slope = (
            whitening.origin[k] + whitening.spread[k] @ raw[COEFFICIENTS]
        ) / attenuation.at_start
        unseen = self.starts[structure.exposure.sd(j)].value ** 2 * (1 - attenuation.at_start)
        unseen *= (1 - attenuation.reliability) ** (1 - attenuation.blend)  # W falls with the odds
        ratio = unseen / self.starts[SIGMA].value ** 2
        return jnp.log1p(jnp.exp(2 * log_growth) * slope**2 * ratio) / 2

    def _coefficients(
        self, structure: Structure, priors: Priors, values: Values, raw: Values
    ) -> tuple[Values, Array]:
        whitening, exposure = self.starts[COEFFICIENTS].whitening, structure.exposure
        assert whitening is not None
        unrestricted = priors.limits[COEFFICIENTS].are(Support.REAL)
        per_location = structure.outcome.per_location(values)
        own = per_location * (whitening.origin + whitening.spread @ raw[COEFFICIENTS])
        log_jacobian = unrestricted.sum() * jnp.log(jnp.abs(per_location))
        for j, attenuation in self.attenuations.items():
            reliability = attenuation.at(
                values[exposure.sd(j)], values[structure.measurements[j].sd]
            )
            slopes = unrestricted & [each.term == j for each in structure.coefficients]
            own *= jnp.where(slopes, 1 / reliability, 1)
            log_jacobian -= slopes.sum() * jnp.log(reliability)
        coefficients = values[COEFFICIENTS] + own
        correction = whitening.projection @ coefficients + self.offset_projection
        for j in self.attenuations:
            if (k := structure.own_slope(j)) is not None:
                moved = values[exposure.mean(j)] - self.starts[exposure.mean(j)].value
                correction += coefficients[k] * (self.exposure_projection @ moved)
        return {COEFFICIENTS: coefficients - correction}, log_jacobian
