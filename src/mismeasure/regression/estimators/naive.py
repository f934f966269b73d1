"""The regression on the readings as recorded, which ignores their error."""

import numpy as np

from mismeasure.posterior.parameters import Slot
from mismeasure.regression.dataset import Dataset
from mismeasure.regression.estimators import wald
from mismeasure.regression.estimators.base import Estimate, Estimator
from mismeasure.regression.refitting import Refitter, recorded_design
from mismeasure.regression.structure import Structure


def _fit(structure: Structure, dataset: Dataset) -> wald.Point:
    design = recorded_design(structure, dataset)
    refitter = Refitter.around(structure, dataset.rows, design)
    point = wald.refitted(refitter, refitter.solve(refitter.whiten(design), refitter.start))
    return wald.checked(point._replace(df=refitter.df) if structure.outcome.is_linear else point)


class Naive(Estimator):
    name, title = "naive", "naive (error ignored)"
    models_error = models_truth = False

    def slots(self, structure: Structure) -> list[Slot]:
        return structure.outcome_slots

    def estimate(self, structure: Structure, batch: Dataset, keys: np.ndarray) -> Estimate:
        return self.from_points(self.over(batch, _fit, structure)(batch), structure, batch)
