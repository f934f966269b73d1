"""The posterior, by whichever samplers serve the model."""

from collections.abc import Sequence

import numpy as np

from mismeasure.engine import diagnostics, driver
from mismeasure.engine.base import Sampler
from mismeasure.engine.hamiltonian import CAUTIOUS_HMC, HMC
from mismeasure.engine.independence import CAUTIOUS_INDEPENDENCE, INDEPENDENCE
from mismeasure.engine.markov import CAUTIOUS_NUTS, NUTS, RANDOM_WALK
from mismeasure.regression import gibbs, pseudo_posterior
from mismeasure.regression.dataset import Dataset
from mismeasure.regression.estimators.base import Estimate, Estimator
from mismeasure.regression.model import Regression
from mismeasure.regression.structure import Structure

# Each is tried on the data sets that the one before it failed.
SAMPLERS: dict[str, Sequence[Sampler]] = {
    "auto": (INDEPENDENCE, CAUTIOUS_INDEPENDENCE, HMC, CAUTIOUS_HMC, CAUTIOUS_NUTS),
    "hmc": (HMC, CAUTIOUS_HMC),
    "nuts": (NUTS, CAUTIOUS_NUTS),
    "gibbs": (gibbs.GIBBS,),
    "rwm": (RANDOM_WALK,),
    "independence": (INDEPENDENCE, CAUTIOUS_INDEPENDENCE),
}


class Bayes(Estimator):
    name, title = "bayes", "Bayes"
    statistics = diagnostics.STATISTICS
    uses_priors = uses_likelihood = True

    def obstacle(self, structure: Structure, whole: Dataset) -> str | None:
        if self.sampler == "gibbs" and (what := gibbs.obstacle(structure, whole)):
            return f"sampler='gibbs' cannot serve {what}. Use auto, nuts or any other."
        return None

    def estimate(self, structure: Structure, batch: Dataset, keys: np.ndarray) -> Estimate:
        model = (gibbs.LatentRegression if self.sampler == "gibbs" else Regression)(structure)
        data = self.prepared(structure, batch)
        if batch.rows.sampling:
            finer = Regression(structure, fineness=int(structure.needs_quadrature))
            adjust = self.over(
                batch, pseudo_posterior.adjustment, finer, repeats=8 * finer.work_for_a_row
            )
            data = data._replace(adjustment=adjust(data))
        found = driver.sample(model, data, keys, SAMPLERS[self.sampler], self.run)
        return Estimate(found.summary, found.status, data.priors, found.fineness, found)
