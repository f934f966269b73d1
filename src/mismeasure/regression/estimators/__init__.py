"""Estimators, a file each: each turns a batch of data sets into a batch of estimates."""

from mismeasure.regression.estimators.bayes import Bayes
from mismeasure.regression.estimators.calibration import Calibration
from mismeasure.regression.estimators.maximum_likelihood import MaximumLikelihood
from mismeasure.regression.estimators.naive import Naive
from mismeasure.regression.estimators.simex import Simex

METHODS = {kind.name: kind for kind in (Naive, Calibration, Simex, MaximumLikelihood, Bayes)}
