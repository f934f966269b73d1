"""Classical error: w given x ~ Normal(x, τ²). A non-detect has the chance P(w ≤ limit given x)."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import distributions

from mismeasure import laws
from mismeasure.engine import linalg
from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import (
    POSITIVE,
    DefaultPrior,
    Parameters,
    Slot,
    Start,
    Starts,
    Support,
    Values,
)
from mismeasure.regression.dataset import Dataset, Readings, Replicates, mean_over
from mismeasure.regression.least_squares import PRIOR_WIDTH, Guess, mean_root
from mismeasure.regression.measurement import identification
from mismeasure.regression.measurement.base import Evidence, Measurement, Proxy
from mismeasure.regression.parts import Check, Design, Gaussian, Inspection, Labels, log_normal


@dataclasses.dataclass(frozen=True)
class Classical(Measurement):
    """A subclass makes the reading's mean bias + gain·x, with the three methods that come first."""

    name = "classical"

    term: int
    replicates: int = 1
    has_reference: bool = False
    has_limit: bool = False

    def calibration(self, values: Values, readings: Readings) -> tuple[Numbers, Numbers]:
        """The bias and the gain of each row's best value."""
        return 0.0, 1.0

    def regressors(self, replicates: Replicates) -> list[Numbers]:
        """What w − x is linear in, each (replicate, row)."""
        return []

    def weights(self, values: Values) -> Array:
        """The coefficients of those."""
        return jnp.zeros(0)

    def bias_starts(self, dataset: Dataset) -> Starts:
        return {}

    @property
    def is_plain(self) -> bool:
        return self.name == Classical.name and not self.has_limit

    def obstacle(self, name: str) -> str | None:
        if self.has_limit and not self.takes_noise:
            return f"lod= is not supported with {self.name} error, in {name!r}."
        return None

    def parameters(self, labels: Labels) -> dict[Slot, Parameters]:
        return {
            self.sd: Parameters([f"error_sd[{labels.terms[self.term]}]"], POSITIVE, "variances")
        }

    def variance(self, values: Values, readings: Readings) -> Array:
        """τ², for each row."""
        return values[self.sd][0] ** 2

    def reduce(self, replicates: Replicates) -> Readings:
        xp, count, validated = (
            replicates.unit.__array_namespace__(),
            replicates.count,
            replicates.validated,
        )
        readings = Readings(
            best=xp.where(validated, replicates.truth, replicates.mean),
            seen=validated | (count > 0),
            noise=xp.where(validated | (count == 0), 0, replicates.unit / count.clip(1)),
        )
        if not self.has_limit:
            return readings
        return readings._replace(
            non_detects=1.0 * (replicates.present.sum(axis=-2) - count),
            limit=replicates.limit,
            unit=xp.where(replicates.unit > 0, replicates.unit, 1),
        )

    def evidence(self, replicates: Replicates) -> Evidence:
        columns = [*self.regressors(replicates), replicates.values - replicates.truth]
        table = jnp.stack([replicates.errors(each).ravel() for each in columns], axis=1)
        root = linalg.triangle(table) if len(columns) > 1 else jnp.linalg.norm(table)[None, None]
        return Evidence(root, replicates.df.sum())

    def squares(self, values: Values, evidence: Evidence) -> Array:
        return jnp.sum((evidence.root @ jnp.append(-self.weights(values), 1)) ** 2)

    def log_evidence(self, values: Values, evidence: Evidence) -> Array:
        sd = values[self.sd][0]
        return -evidence.df * jnp.log(sd) - self.squares(values, evidence) / (2 * sd**2)

    def starts(
        self, dataset: Dataset, evidence: Evidence, exposure: Design
    ) -> tuple[Starts, Proxy]:
        rows, starts = dataset.rows, self.bias_starts(dataset)
        readings, values = rows.readings[self.term], {s: each.value for s, each in starts.items()}
        bias, gain = self.calibration(values, readings)
        value, seen = (readings.best - bias) / gain, rows.used & readings.seen
        if self.has_limit:
            value = jnp.where(readings.seen, value, readings.limit)
            seen |= rows.used & (readings.non_detects > 0)
        inexact, unit = seen & (readings.noise > 0), Guess.of(value, seen).unit
        noise = jnp.where(inexact.any(), mean_over(inexact, readings.noise / gain**2), 1)
        limits = dataset.priors.limits[self.sd]
        if limits.are(Support.FIXED).all():
            variance, blend = jnp.mean(limits.lower**2), jnp.zeros(())
        else:
            squares, spread = self.squares(values, evidence), unit
            if self.is_modelled:
                spread = mean_root(jnp.vstack([exposure.of(rows.columns), value]), seen)[-1, -1]
            variance = jnp.where(squares > 0, squares / evidence.df, 0.3 * spread**2 / noise)
            blend = jnp.sum(inexact) / (jnp.sum(seen) + evidence.df)
        reach = unit * jnp.where(inexact.any(), jnp.abs(mean_over(inexact, gain)), 1)
        width = PRIOR_WIDTH * jnp.maximum(reach, jnp.sqrt(variance))
        starts[self.sd] = Start.positive(
            jnp.full(len(limits.kinds), jnp.sqrt(variance)),
            DefaultPrior(distributions.HalfNormal, (width,)),
        )
        return starts, Proxy(value, seen, 1 - mean_over(seen, inexact), noise, variance, blend)

    def _innovation(self, values: Values, prior: Gaussian, readings: Readings) -> tuple[Array, ...]:
        """The best value's residual and variance, its error's share of that, and the gain."""
        j, (bias, gain) = self.term, self.calibration(values, readings)
        error = self.variance(values, readings) * readings.noise
        residual = readings.best - bias - gain * prior.mean[j]
        return residual, gain**2 * prior.covariance[j][j] + error, error, gain

    def update(
        self, values: Values, prior: Gaussian, readings: Readings, share: Numbers
    ) -> tuple[Gaussian, Numbers]:
        """A Kalman filter's step."""
        residual, variance, error, gain = self._innovation(values, prior, readings)
        j, precision = self.term, readings.seen / variance
        link = [gain * row[j] for row in prior.covariance]
        # A product is exactly zero on validation rows, where a difference would leave rounding.
        left = jnp.where(readings.seen, error * precision, 1)
        mean = [
            each + own * precision * residual for each, own in zip(prior.mean, link, strict=True)
        ]
        covariance = [
            [
                entry * left if j in (i, k) else entry - link[i] * link[k] * precision
                for k, entry in enumerate(row)
            ]
            for i, row in enumerate(prior.covariance)
        ]
        return Gaussian(mean, covariance), readings.seen * log_normal(residual, variance, share)

    def residuals(self, values: Values, prior: Gaussian, readings: Readings) -> Array:
        residual, variance, *_ = self._innovation(values, prior, readings)
        return jnp.where(readings.seen, residual / jnp.sqrt(variance), jnp.nan)

    def log_remainder(
        self, values: Values, readings: Readings, mean: Array, variance: Numbers
    ) -> Array:
        sd = jnp.sqrt(self.variance(values, readings) * readings.unit + variance)
        return readings.non_detects * laws.log_ndtr((readings.limit - mean) * (1 / sd))

    def draw_remainder(
        self, key: Array, values: Values, prior: Gaussian, readings: Readings
    ) -> Gaussian:
        j, below = self.term, readings.non_detects > 0
        variance = prior.covariance[j][j] + self.variance(values, readings) * readings.unit
        top = laws.log_ndtr((readings.limit - prior.mean[j]) / jnp.sqrt(variance))
        chance = jnp.exp(top - jax.random.exponential(key, top.shape))
        surprise = jnp.sqrt(variance) * jax.scipy.special.ndtri(jnp.maximum(chance, 1e-300))
        return prior.given([below * row[j] for row in prior.covariance], variance, surprise)

    def reliability(self, values: Values, variance: Numbers, unit: float) -> Numbers:
        return variance / (variance + unit * values[self.sd] ** 2)

    def checks(self, seen: Inspection) -> Iterator[Check]:
        if seen.batch.stated[self.term] is None:
            yield from identification.error_is_shown(self.term, seen)
        elif self.takes_noise and not self.has_limit:
            yield identification.error_is_possible(self.term, self.sd, seen)
