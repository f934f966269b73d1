"""Outcome families, a file each."""

from mismeasure.regression.outcomes import (
    binomial,
    gaussian,
    logistic,
    negative_binomial,
    poisson,
    weibull,
)
from mismeasure.regression.outcomes.base import Outcome

FAMILIES: dict[str, Outcome] = {
    family.name: family
    for family in (
        gaussian.Gaussian(),
        binomial.Binomial(),
        poisson.Poisson(),
        negative_binomial.NegativeBinomial(),
        weibull.Exponential(),
        weibull.Weibull(),
        weibull.Rayleigh(),
        gaussian.LogNormal(),
        logistic.LogLogistic(),
        logistic.Logistic(),
    )
}
