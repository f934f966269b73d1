"""Outcome families, a file each."""

from mismeasure.regression.outcomes import (
    binomial,
    cox,
    gaussian,
    logistic,
    negative_binomial,
    ordinal,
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
        ordinal.Ordinal(),
        cox.Cox(),
        weibull.Exponential(),
        weibull.Weibull(),
        weibull.Rayleigh(),
        gaussian.LogNormal(),
        logistic.LogLogistic(),
        logistic.Logistic(),
    )
}
