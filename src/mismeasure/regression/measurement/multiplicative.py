"""Multiplicative error: log w given x ~ Normal(log x, τ²). The exposure model is for log x."""

from mismeasure.laws import Numbers
from mismeasure.regression.measurement.classical import Classical


class Multiplicative(Classical):
    name = "multiplicative"
    is_curved = True

    def latent(self, true_value: Numbers) -> Numbers:
        xp = true_value.__array_namespace__()
        return xp.log(xp.where(true_value > 0, true_value, xp.nan))

    def true_value(self, latent: Numbers) -> Numbers:
        return latent.__array_namespace__().exp(latent)
