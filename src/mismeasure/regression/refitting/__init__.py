"""Ordinary regression on a design taken as exact: the step that the simpler methods repeat."""

from jax import Array

from mismeasure.regression.dataset import Dataset
from mismeasure.regression.refitting.base import Refitter
from mismeasure.regression.refitting.by_row import ByRow
from mismeasure.regression.refitting.general import General
from mismeasure.regression.refitting.partial import Partial
from mismeasure.regression.structure import Structure


def refitter_for(structure: Structure, dataset: Dataset, design: Array) -> Refitter:
    """The quickest that serves this model."""
    exact = structure.exact()
    if exact.outcome.is_partial:
        return Partial.around(exact, dataset.rows, design)
    if exact.effects or not exact.outcome.has_intercept:
        return General.around(exact, dataset, design)
    return ByRow.around(exact, dataset.rows, design)


def recorded_design(structure: Structure, dataset: Dataset) -> Array:
    """The design with the readings, averaged, in place of the true values."""
    rows = structure.at_best_guess(dataset.rows, validated=False)
    return structure.design(rows, [each.recorded for each in dataset.replicates])
