"""Berkson error: x given w ~ Normal(w, τ²), with no exposure model."""

from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import Values
from mismeasure.regression.dataset import Rows
from mismeasure.regression.measurement.classical import Classical
from mismeasure.regression.parts import Gaussian


class Berkson(Classical):
    name = "berkson"
    is_modelled = takes_noise = False

    def obstacle(self, name: str) -> str | None:
        if self.replicates > 1:
            return f"Berkson error in {name!r} takes one assigned value, not replicates."
        return super().obstacle(name)

    def update(self, values: Values, prior: Gaussian, rows: Rows) -> tuple[Gaussian, Numbers]:
        readings = rows.readings[self.term]
        mean, covariance = list(prior.mean), list(map(list, prior.covariance))
        mean[self.term] = readings.best
        covariance[self.term][self.term] = self.variance(values, rows) * readings.noise
        return Gaussian(mean, covariance), 0.0
