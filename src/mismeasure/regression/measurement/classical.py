"""Classical error: w given x ~ Normal(x, τ²). A non-detect has the chance P(w ≤ limit given x).

With shifts, each later replicate has a mean of its own about x. With levels, each has its own τ.
"""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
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
from mismeasure.regression.assumptions import readings as assumed
from mismeasure.regression.assumptions.base import Assumption
from mismeasure.regression.dataset import (
    Dataset,
    Readings,
    Replicates,
    Rows,
    by_level,
    by_row,
    mean_over,
)
from mismeasure.regression.least_squares import PRIOR_WIDTH, Guess, mean_root
from mismeasure.regression.measurement import identification
from mismeasure.regression.measurement.base import Evidence, Measurement, Proxy
from mismeasure.regression.parts import Check, Design, Gaussian, Inspection, Labels, log_normal


@dataclasses.dataclass(frozen=True)
class Classical(Measurement):
    """A subclass makes the reading's mean bias + gain·x, with the four methods that come first."""

    name = "classical"

    def calibration(self, values: Values, rows: Rows) -> tuple[Numbers, Numbers]:
        """The bias and the gain of a reading on each row."""
        return 0.0, 1.0

    def regressors(self, dataset: Dataset) -> list[Numbers]:
        """What w − x is linear in, by row."""
        return []

    def weights(self, values: Values) -> Array:
        """The coefficients of those, (level, regressor)."""
        return jnp.zeros((self.levels, 0))

    def bias_starts(self, dataset: Dataset) -> Starts:
        return {}

    @property
    def shift(self) -> Slot:
        return Slot("shift", self.term)

    @property
    def is_plain(self) -> bool:
        extras = self.has_limit or self.shifts or self.levels > 1 or not self.has_true_value
        return self.name == Classical.name and not extras

    def obstacle(self, name: str) -> str | None:
        if self.has_limit and not self.takes_noise:
            return f"lod= is not supported with {self.name} error, in {name!r}."
        if self.shifts and self.replicates == 1:
            return f"shifts=True needs replicates, and {name!r} has one reading."
        return None

    def parameters(self, labels: Labels) -> dict[Slot, Parameters]:
        name = labels.terms[self.term]
        sds = labels.by_level(self.term, self.levels, [f"error_sd[{name}]"])
        later = range(2, self.replicates * self.shifts + 1)
        return {
            self.sd: sds._replace(domain=POSITIVE, group="variances"),
            self.shift: Parameters([f"shift[{name}, {k}]" for k in later], group="coefficients"),
        }

    def variance(self, values: Values, rows: Rows) -> Array:
        """τ², on each row."""
        return by_row(values[self.sd] ** 2, rows.readings[self.term].level)

    def reduce(self, replicates: Replicates) -> Readings:
        xp = replicates.unit.__array_namespace__()
        count, validated = replicates.count, replicates.validated
        readings = Readings(
            best=xp.where(validated, replicates.truth, replicates.mean),
            seen=validated | (count > 0),
            noise=xp.where(validated | (count == 0), 0, replicates.unit / count.clip(1)),
            level=replicates.level,
            shares=(replicates.detected / count.clip(1))[1:] if self.shifts else None,
        )
        if not self.has_limit:
            return readings
        hidden = 1.0 * (replicates.present & ~replicates.detected)
        return readings._replace(
            non_detects=hidden if self.shifts else hidden.sum(axis=0, keepdims=True),
            limit=replicates.limit,
            unit=xp.where(replicates.unit > 0, replicates.unit, 1),
        )

    def evidence(self, dataset: Dataset) -> Evidence:
        own = dataset.replicates[self.term]
        later = list(np.eye(self.replicates)[1:, :, None]) if self.shifts else []
        columns = [*later, *self.regressors(dataset), own.values - own.truth]
        table = jnp.stack([own.errors(each) for each in columns], axis=-1)

        def root(member: Array) -> Array:
            kept = (table * jnp.sqrt(member)[:, None]).reshape(-1, len(columns))
            return linalg.triangle(kept) if columns[1:] else jnp.linalg.norm(kept)[None, None]

        members = by_level(own.level, jnp.ones_like(own.unit) * dataset.rows.multiplicity)
        by_row = None if dataset.rows.sampling is None else (table, own.df)
        return Evidence(jax.vmap(root)(members), members @ own.df, by_row)

    def _to_errors(self, values: Values) -> Array:
        """(level, column): what turns the evidence's columns into errors."""
        shifts = jnp.tile(values.get(self.shift, jnp.zeros(0)), (self.levels, 1))
        return jnp.hstack([-shifts, -self.weights(values), jnp.ones((self.levels, 1))])

    def squares(self, values: Values, evidence: Evidence) -> Array:
        """Of each level's errors."""
        errors = jnp.sum(evidence.root * self._to_errors(values)[:, None], axis=-1)
        return jnp.sum(errors**2, axis=-1)

    def log_evidence_by_row(self, values: Values, evidence: Evidence, rows: Rows) -> Array:
        assert evidence.by_row is not None
        (table, df), variance = evidence.by_row, self.variance(values, rows)
        squares = jnp.sum((table @ self._to_errors(values).T) ** 2, axis=0).T
        return (
            -(df * jnp.log(variance) + by_row(squares, rows.readings[self.term].level) / variance)
            / 2
        )

    def by_moments(self, dataset: Dataset, weight: Numbers) -> tuple[Array, Array]:
        own = dataset.replicates[self.term]
        return jnp.sqrt(jnp.sum(weight * own.squares) / jnp.sum(weight * own.df)), own.df.sum()

    def log_evidence(self, values: Values, evidence: Evidence) -> Array:
        sd = values[self.sd]
        return -jnp.sum(evidence.df * jnp.log(sd) + self.squares(values, evidence) / (2 * sd**2))

    def _shift_start(self, own: Replicates) -> Start:
        first = jnp.where(own.validated, own.truth, own.values[0])
        shown = own.detected[1:] & (own.validated | own.detected[0])
        unit = jnp.full(len(shown), Guess.of(own.mean, own.count > 0).unit)
        prior = DefaultPrior(distributions.Normal, (0.0, PRIOR_WIDTH * unit))
        return Start(mean_over(shown, own.values[1:] - first), unit, prior=prior)

    def starts(
        self, dataset: Dataset, evidence: Evidence, exposure: Design
    ) -> tuple[Starts, Proxy]:
        rows, starts = dataset.rows, self.bias_starts(dataset)
        if self.shifts:
            starts[self.shift] = self._shift_start(dataset.replicates[self.term])
        readings, values = rows.readings[self.term], {s: each.value for s, each in starts.items()}
        bias, gain = self._calibration_of_best(values, rows)
        value, seen = (readings.best - bias) / gain, rows.used & readings.seen
        if self.has_limit:
            value = jnp.where(readings.seen, value, readings.limit)
            seen |= rows.used & readings.non_detects.any(axis=0)
        inexact, weights = rows.among(seen & (readings.noise > 0)), rows.among(seen)
        unit = Guess.of(value, weights).unit
        noise = jnp.where(inexact.any(), mean_over(inexact, readings.noise / gain**2), 1)
        limits = dataset.priors.limits[self.sd]
        if limits.are(Support.FIXED).all():
            variance, blend = limits.lower**2, jnp.zeros(())
        else:
            squares, spread = self.squares(values, evidence), unit
            if self.is_modelled:
                spread = mean_root(jnp.vstack([exposure.of(rows.columns), value]), weights)[-1, -1]
            variance = jnp.where(squares > 0, squares / evidence.df, 0.3 * spread**2 / noise)
            blend = jnp.sum(inexact) / (jnp.sum(weights) + evidence.df.sum())
        reach = unit * jnp.where(inexact.any(), jnp.abs(mean_over(inexact, gain)), 1)
        width = PRIOR_WIDTH * jnp.maximum(reach, jnp.sqrt(variance))
        prior = DefaultPrior(distributions.HalfNormal, (width,))
        starts[self.sd] = Start.positive(jnp.sqrt(variance), prior)
        exact = 1 - mean_over(weights, inexact > 0)
        return starts, Proxy(value, seen, exact, noise, variance.mean(), blend)

    def _calibration_of_best(self, values: Values, rows: Rows) -> tuple[Numbers, Numbers]:
        """On validation rows the best value is the truth itself."""
        readings, (bias, gain) = rows.readings[self.term], self.calibration(values, rows)
        if self.shifts:
            bias += values[self.shift] @ readings.shares
        if isinstance(bias, float):
            return bias, gain
        return jnp.where(readings.noise > 0, bias, 0), jnp.where(readings.noise > 0, gain, 1)

    def _innovation(self, values: Values, prior: Gaussian, rows: Rows) -> tuple[Array, ...]:
        """The best value's residual and variance, its error's part of that, and the gain."""
        j, (bias, gain) = self.latent_term, self._calibration_of_best(values, rows)
        error = self.variance(values, rows) * rows.readings[self.term].noise
        residual = rows.readings[self.term].best - bias - gain * prior.mean[j]
        return residual, gain**2 * prior.covariance[j][j] + error, error, gain

    def update(self, values: Values, prior: Gaussian, rows: Rows) -> tuple[Gaussian, Numbers]:
        """A Kalman filter's step."""
        residual, variance, error, gain = self._innovation(values, prior, rows)
        j, seen = self.latent_term, rows.readings[self.term].seen
        link, precision = [gain * row[j] for row in prior.covariance], seen / variance
        # A product is exactly zero on validation rows, where a difference would leave rounding.
        left = jnp.where(seen, error * precision, 1)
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
        return Gaussian(mean, covariance), seen * log_normal(residual, variance, rows.share)

    def as_outcome(self, values: Values, rows: Rows) -> tuple[Array, Array, Numbers]:
        readings, (bias, gain) = rows.readings[self.term], self._calibration_of_best(values, rows)
        variance = self.variance(values, rows) * readings.noise / gain**2
        return (readings.best - bias) / gain, variance, -laws.log(jnp.abs(1.0 * gain))

    def residuals(self, values: Values, prior: Gaussian, rows: Rows) -> Array:
        residual, variance, *_ = self._innovation(values, prior, rows)
        return jnp.where(rows.readings[self.term].seen, residual / jnp.sqrt(variance), jnp.nan)

    def log_remainder(self, values: Values, rows: Rows, mean: Array, variance: Numbers) -> Array:
        readings, shifts = rows.readings[self.term], [0, *values.get(self.shift, ())]
        scale = jax.lax.rsqrt(self.variance(values, rows) * readings.unit + variance)
        return sum(
            count * laws.log_ndtr((readings.limit - shift - mean) * scale)
            for count, shift in zip(readings.non_detects, shifts, strict=True)
        )  # type: ignore[return-value]

    def draw_remainder(self, key: Array, values: Values, prior: Gaussian, rows: Rows) -> Gaussian:
        j, readings = self.term, rows.readings[self.term]
        variance = prior.covariance[j][j] + self.variance(values, rows) * readings.unit
        top = laws.log_ndtr((readings.limit - prior.mean[j]) / jnp.sqrt(variance))
        chance = jnp.exp(top - jax.random.exponential(key, top.shape))
        surprise = jnp.sqrt(variance) * jax.scipy.special.ndtri(jnp.maximum(chance, 1e-300))
        link = [readings.non_detects[0] * row[j] for row in prior.covariance]
        return prior.given(link, variance, surprise)

    def reliability(self, values: Values, variance: Numbers, unit: float) -> Numbers:
        return variance / (variance + unit * values[self.sd] ** 2)

    def checks(self, seen: Inspection) -> Iterator[Check]:
        if self.reference is not None:
            yield identification.reference_is_shown(self, seen)
        elif seen.batch.stated[self.term] is None:
            yield from identification.error_is_shown(self.term, seen)
        elif self.takes_noise and not self.has_limit and self.levels == 1:
            yield identification.error_is_possible(self, seen)
        if self.shifts:
            yield identification.shifts_are_shown(self.term, seen)

    def assumptions(self) -> list[Assumption]:
        repeated, unshifted = self.replicates > 1, not self.shifts
        exact_reference = self.has_reference and self.reference is None
        shown = (repeated or self.has_reference) and self.reference is None
        of_covariate = self.is_modelled and not self.of_outcome
        applies = {
            assumed.OneScale: repeated,
            assumed.OneSize: shown,
            assumed.NoWildErrors: repeated or self.has_reference,
            assumed.OneMean: repeated and unshifted,
            assumed.Unbiased: self.has_reference and (self.takes_noise or not self.is_modelled),
            assumed.MeanIgnoresOutcome: exact_reference and of_covariate,
            assumed.SizeIgnoresOutcome: shown and of_covariate and not self.on_outcome,
            assumed.StatedSize: shown,
            assumed.OwnSize: repeated and shown,
            assumed.NoWildReadings: self.has_true_value,
            assumed.ValidationIgnoresOutcome: exact_reference,
        }
        return [kind(self.term) for kind, holds in applies.items() if holds]
