"""Regression calibration: regress the outcome on E(true value given readings and covariates).

The readings' model is fitted first, by maximum likelihood. The covariance is the second step's
own plus the first step's, carried through by the delta method.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from mismeasure.engine.base import Status
from mismeasure.engine.batching import map_within_memory
from mismeasure.posterior.parameters import Limits, Support
from mismeasure.regression.dataset import Dataset
from mismeasure.regression.estimators import wald
from mismeasure.regression.estimators.base import Estimate, Estimator
from mismeasure.regression.estimators.maximum_likelihood import maximise
from mismeasure.regression.latent import expected_design
from mismeasure.regression.model import Regression
from mismeasure.regression.preparation import prepare
from mismeasure.regression.refitting import Refitter, Solution
from mismeasure.regression.structure import Structure


def _without_outcome(structure: Structure, dataset: Dataset) -> Dataset:
    limits = dict(dataset.priors.limits)
    for slot in structure.outcome_slots:
        ones = jnp.ones(len(limits[slot].kinds))
        limits[slot] = Limits(ones, ones, (Support.FIXED,) * len(ones))
    return dataset._replace(priors=dataclasses.replace(dataset.priors, limits=limits), pattern=None)


def _calibrate(structure: Structure, dataset: Dataset) -> wald.Point:
    model = Regression(structure, with_priors=False, with_outcome=False, fineness=1)
    data = prepare(structure, 0, _without_outcome(structure, dataset))
    first = wald.Point(jnp.zeros(0), jnp.zeros((0, 0)), jnp.asarray(Status.OK))
    if len(model.start(data)):  # with Berkson error of known size there is nothing to estimate
        first = maximise(model, data)

    def design(reported: jax.Array) -> jax.Array:
        return expected_design(structure, model.unpack(reported, data), dataset.rows)

    refitter = Refitter.around(structure, dataset.rows, design(first.estimate))
    white = refitter.whiten(design(first.estimate))
    position, inverse, converged = refitter.solve(white, refitter.start)
    own = inverse
    if structure.outcome.needs_sandwich:
        influence = inverse @ refitter.scores(white, position)
        own = influence @ influence.T * jnp.sum(dataset.rows.used) / refitter.df
    second = wald.refitted(refitter, Solution(position, own, converged))

    def shifted(reported: jax.Array) -> jax.Array:
        step = inverse @ refitter.scores(refitter.whiten(design(reported)), position).sum(axis=1)
        return refitter.report(position + step)

    size, along = len(first.estimate), jax.linearize(shifted, first.estimate)[1]
    carried = jnp.zeros((0, len(position)))
    if size:
        carried = map_within_memory(along, jnp.eye(size), white.size)
    loadings = jnp.vstack([carried.T, jnp.eye(size)])
    covariance = loadings @ first.covariance @ loadings.T + jnp.pad(second.covariance, (0, size))
    status = jnp.where(first.status == Status.OK, second.status, first.status)
    return wald.checked(wald.Point(jnp.append(second.estimate, first.estimate), covariance, status))


class Calibration(Estimator):
    name, title = "calibration", "regression calibration"

    def obstacle(self, structure: Structure, whole: Dataset) -> str | None:
        if structure.is_differential:
            return "method='calibration' needs error that ignores the outcome. Use bayes or ml."
        return super().obstacle(structure, whole)

    def estimate(self, structure: Structure, batch: Dataset, keys: np.ndarray) -> Estimate:
        points = self.over(batch, _calibrate, structure, repeats=8)(batch)
        return self.from_points(points, structure, batch)
