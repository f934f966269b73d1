"""The posterior, by whichever samplers serve the model."""

from collections.abc import Sequence

import numpy as np

from mismeasure.engine import diagnostics, driver
from mismeasure.engine.base import Sampler
from mismeasure.engine.batching import take
from mismeasure.engine.independence import CAUTIOUS_INDEPENDENCE, INDEPENDENCE
from mismeasure.engine.markov import CAUTIOUS_NUTS, NUTS, RANDOM_WALK
from mismeasure.errors import InputError
from mismeasure.regression import gibbs
from mismeasure.regression.estimators.base import Estimates, Method, Settings, over_rows
from mismeasure.regression.model import Regression
from mismeasure.regression.preparation import Sample, prepare
from mismeasure.regression.structure import Structure

# Each is tried on the data sets that the one before it failed.
SAMPLERS: dict[str, Sequence[Sampler]] = {
    "auto": (INDEPENDENCE, CAUTIOUS_INDEPENDENCE, NUTS, CAUTIOUS_NUTS),
    "nuts": (NUTS, CAUTIOUS_NUTS),
    "gibbs": (gibbs.GIBBS,),
    "rwm": (RANDOM_WALK,),
    "independence": (INDEPENDENCE, CAUTIOUS_INDEPENDENCE),
}


def estimate(
    structure: Structure, sample: Sample, keys: np.ndarray, settings: Settings
) -> Estimates:
    model = Regression(structure)
    if settings.sampler == "gibbs":
        if obstacle := gibbs.obstacle(structure, sample.priors, sample.pattern is not None):
            raise InputError(
                f"sampler='gibbs' cannot serve {obstacle}. Use auto, nuts, rwm or independence."
            )
        model = gibbs.LatentRegression(structure)
    data = over_rows(prepare, structure, run=settings.run, sample=sample)(sample)
    posterior = driver.sample(model, data, keys, SAMPLERS[settings.sampler], settings.run)
    return Estimates(
        posterior.summary, posterior.status, (take(posterior, 0), take(data, 0)), posterior.draws
    )


BAYES = Method("Bayes", estimate, diagnostics.STATISTICS)
