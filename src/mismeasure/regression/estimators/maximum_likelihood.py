"""Maximum likelihood for the same model that Bayes fits, with Wald intervals."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.engine.base import Status
from mismeasure.engine.batching import take
from mismeasure.engine.ladder import climb
from mismeasure.engine.mode import find_mode
from mismeasure.regression import sandwich
from mismeasure.regression.dataset import Dataset
from mismeasure.regression.estimators import wald
from mismeasure.regression.estimators.base import Estimate, Estimator
from mismeasure.regression.estimators.naive import Naive
from mismeasure.regression.model import Regression
from mismeasure.regression.preparation import Prepared
from mismeasure.regression.structure import Structure


def with_influence(model: Regression, data: Prepared) -> tuple[wald.Point, Array | None]:
    """The estimate, with the delta method's covariance; in a survey, from each unit's influence."""
    mode, probes = find_mode(model, data, exact=True)
    estimate, along = jax.linearize(lambda position: model.report(position, data), mode.position)
    root = jax.vmap(along, in_axes=1, out_axes=1)(mode.root)
    status = jnp.where(mode.converged, model.audit(probes, data), Status.NO_MODE)
    if not data.rows.sampling:
        return wald.checked(wald.Point(estimate, root @ root.T, status)), None
    influence = root @ mode.root.T @ model.scores(mode.position, data)
    covariance, df = (
        sandwich.covariance(influence, data.rows),
        sandwich.degrees_of_freedom(data.rows),
    )
    return wald.checked(wald.Point(estimate, covariance, status, df)), influence


def maximise(model: Regression, data: Prepared) -> wald.Point:
    return with_influence(model, data)[0]


class MaximumLikelihood(Estimator):
    name, title = "ml", "maximum likelihood"
    uses_likelihood = True

    def estimate(self, structure: Structure, batch: Dataset, keys: np.ndarray) -> Estimate:
        if structure.outcome.is_partial:
            return Naive(self.run).estimate(structure, batch, keys)
        data = self.prepared(structure, batch)

        def attempt(model: Regression, _: int, index: np.ndarray) -> wald.Point:
            repeats = (
                8 * model.work_for_a_row if structure.needs_quadrature else structure.components
            )
            return self.over(batch, maximise, model, repeats=repeats)(take(data, index))

        points, fineness = climb(Regression(structure, with_priors=False), len(keys), attempt)
        return self.from_points(points, structure, batch)._replace(fineness=fineness)
