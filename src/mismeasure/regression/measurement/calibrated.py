"""Calibrated error, as in self-reports: w given x ~ Normal(γ₀ + γ₁x, τ²)."""

from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import Parameters, Slot, Starts, Values
from mismeasure.regression.dataset import Dataset, Readings, Replicates
from mismeasure.regression.least_squares import Guess, is_constant, regress
from mismeasure.regression.measurement.classical import Classical
from mismeasure.regression.parts import Check, Inspection, Labels


class Calibrated(Classical):
    name = "calibrated"
    takes_noise = False

    @property
    def slot(self) -> Slot:
        return Slot("calibration", self.term)

    def obstacle(self, name: str) -> str | None:
        if not self.has_reference:
            return f"Calibrated error in {name!r} needs reference=, the true values."
        return super().obstacle(name)

    def parameters(self, labels: Labels) -> dict[Slot, Parameters]:
        names = [f"calibration[{labels.terms[self.term]}, {z}]" for z in ("Intercept", "slope")]
        return super().parameters(labels) | {self.slot: Parameters(names, group="coefficients")}

    def calibration(self, values: Values, readings: Readings) -> tuple[Numbers, Numbers]:
        bias, gain = values[self.slot]
        return jnp.where(readings.noise > 0, bias, 0), jnp.where(readings.noise > 0, gain, 1)

    def regressors(self, replicates: Replicates) -> list[Numbers]:
        return [jnp.ones_like(replicates.truth), replicates.truth]

    def weights(self, values: Values) -> Array:
        return values[self.slot] - jnp.array([0, 1])

    def bias_starts(self, dataset: Dataset) -> Starts:
        own, limits = dataset.replicates[self.term], dataset.priors.limits[self.slot]
        guess = Guess.of(own.mean, own.paired)
        return {
            self.slot: regress(
                limits, jnp.stack(self.regressors(own)), own.paired, guess, [0]
            ).start
        }

    def reliability(self, values: Values, variance: Numbers, unit: float) -> Numbers:
        return super().reliability(values, values[self.slot][1] ** 2 * variance, unit)

    def checks(self, seen: Inspection) -> Iterator[Check]:
        yield from super().checks(seen)
        own, name = seen.batch.replicates[self.term], seen.labels.terms[self.term]
        yield Check(
            (own.paired.sum(axis=1) < 4) | is_constant(own.truth, own.paired),
            lambda _: f"Calibrated error in {name!r} needs 4 or more distinct validation rows.",
        )
