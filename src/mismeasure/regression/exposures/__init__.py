"""The distribution of true values given the error-free covariates: a file for each kind."""

from mismeasure.regression.exposures import mixture, normal
from mismeasure.regression.exposures.base import Exposure

DISTRIBUTIONS: dict[str, type[Exposure]] = {"normal": normal.Normal, "mixture": mixture.Mixture}
