"""Calibrated error, as in self-reports: w given x and z ~ Normal(γ₀ + γ₁x + γᵀz, τ²)."""

from collections.abc import Iterator

import numpy as np
from jax import Array

from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import Parameters, Slot, Starts, Values
from mismeasure.regression.dataset import Dataset, Rows, by_level, by_row
from mismeasure.regression.least_squares import Guess, check_rank, is_constant, regress
from mismeasure.regression.measurement.classical import Classical
from mismeasure.regression.parts import Check, Inspection, Labels


class Calibrated(Classical):
    """Each level has its own γ."""

    name = "calibrated"
    takes_noise = False
    uses_covariates = True

    @property
    def slot(self) -> Slot:
        return Slot("calibration", self.term)

    def obstacle(self, name: str) -> str | None:
        if not self.has_reference:
            return f"Calibrated error in {name!r} needs reference=, the true values."
        return super().obstacle(name)

    def parameters(self, labels: Labels) -> dict[Slot, Parameters]:
        regressors = ["Intercept", "slope", *(labels.columns[c] for c in self.covariates)]
        names = [f"calibration[{labels.terms[self.term]}, {each}]" for each in regressors]
        own = labels.by_level(self.term, self.levels, names)._replace(group="coefficients")
        return super().parameters(labels) | {self.slot: own}

    def _by_level(self, values: Values) -> Array:
        return values[self.slot].reshape(self.levels, -1, *values[self.slot].shape[1:])

    def calibration(self, values: Values, rows: Rows) -> tuple[Numbers, Numbers]:
        level = rows.readings[self.term].level
        bias, gain, *slopes = (by_row(each, level) for each in self._by_level(values).T)
        pairs = zip(slopes, self.covariates, strict=True)
        return sum((slope * rows.columns[c] for slope, c in pairs), bias), gain

    def regressors(self, dataset: Dataset) -> list[Numbers]:
        truth, columns = self.validation(dataset).truth, dataset.rows.columns
        return [truth**0, truth, *(columns[..., c, :] for c in self.covariates)]

    def weights(self, values: Values) -> Array:
        return self._by_level(values) - np.eye(2 + len(self.covariates))[1]

    def _design(self, dataset: Dataset) -> Numbers:
        """Each level's regressors in turn, with zeros on the rows of the others."""
        own = dataset.replicates[self.term]
        xp, members = own.truth.__array_namespace__(), by_level(own.level, own.truth**0)
        columns = [
            members[..., level, :] * each
            for level in range(self.levels)
            for each in self.regressors(dataset)
        ]
        return xp.stack(columns, axis=-2)

    def bias_starts(self, dataset: Dataset) -> Starts:
        own, limits = self.validation(dataset), dataset.priors.limits[self.slot]
        paired = dataset.rows.among(own.paired)
        design, guess = self._design(dataset), Guess.of(own.mean, paired)
        intercepts = range(0, len(design), len(design) // self.levels)
        return {self.slot: regress(limits, design, paired, guess, intercepts).start}

    def reliability(self, values: Values, variance: Numbers, unit: float) -> Numbers:
        return super().reliability(values, self._by_level(values)[:, 1] ** 2 * variance, unit)

    def checks(self, seen: Inspection) -> Iterator[Check]:
        yield from super().checks(seen)
        own, name = self.validation(seen.batch), seen.labels.terms[self.term]
        fewest, needed = by_level(own.level, own.paired).sum(-1).min(-1), 4 + len(self.covariates)
        yield Check(
            (fewest < needed) | is_constant(own.truth, own.paired),
            lambda _: (
                f"Calibrated error in {name!r} needs {needed} or more distinct validation rows"
                f"{' at each level' * (self.levels > 1)}."
            ),
        )
        names = self.parameters(seen.labels)[self.slot].names
        yield check_rank(self._design(seen.batch), own.paired, names, " in the validation rows")
