"""The regression on the readings as recorded, which ignores their error."""

import numpy as np

from mismeasure.posterior.parameters import Slot
from mismeasure.regression import sandwich
from mismeasure.regression.dataset import Dataset
from mismeasure.regression.estimators import wald
from mismeasure.regression.estimators.base import Estimate, Estimator
from mismeasure.regression.individuals import written_out
from mismeasure.regression.refitting import recorded_design, refitter_for
from mismeasure.regression.structure import Structure


def _fit(structure: Structure, dataset: Dataset) -> wald.Point:
    design = recorded_design(structure, dataset)
    refitter = refitter_for(structure, dataset, design)
    white = refitter.whiten(design)
    found = refitter.solve(white, refitter.start)
    if dataset.rows.sampling:
        influence = found.covariance @ refitter.scores(white, found.position)
        found = found._replace(covariance=sandwich.covariance(influence, dataset.rows))
    point = wald.refitted(refitter, white, found)
    has_t = structure.is_linear and not dataset.rows.sampling
    return wald.checked(point._replace(df=refitter.df) if has_t else point)


class Naive(Estimator):
    name, title = "naive", "naive (error ignored)"
    models_error = models_truth = False

    def slots(self, structure: Structure) -> list[Slot]:
        return structure.outcome_slots

    def estimate(self, structure: Structure, batch: Dataset, keys: np.ndarray) -> Estimate:
        batch = written_out(batch) if structure.outcome.is_partial else batch
        return self.from_points(self.over(batch, _fit, structure)(batch), structure, batch)
