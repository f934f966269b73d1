"""Regression calibration: regress the outcome on E(true value given readings and covariates).

The readings' model is fitted first, by maximum likelihood. The covariance is the second step's
own plus the first step's, carried through by the delta method. In a survey it is from each unit's
influence on both steps.

If validation depends on the outcome, the first step takes the validated rows alone, weighted, and
the second takes every row's expected value given its readings.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.engine.base import Status
from mismeasure.engine.batching import map_within_memory
from mismeasure.posterior.parameters import Limits, Support
from mismeasure.regression import sandwich
from mismeasure.regression.dataset import Dataset, Rows
from mismeasure.regression.estimators import wald
from mismeasure.regression.estimators.base import Estimate, Estimator
from mismeasure.regression.estimators.maximum_likelihood import with_influence
from mismeasure.regression.examination import validation_weights
from mismeasure.regression.individuals import written_out
from mismeasure.regression.latent import expected_design
from mismeasure.regression.model import Regression
from mismeasure.regression.preparation import prepare
from mismeasure.regression.refitting import refitter_for
from mismeasure.regression.refitting.base import Refitter
from mismeasure.regression.structure import Structure


def _without_outcome(structure: Structure, dataset: Dataset) -> Dataset:
    limits = dict(dataset.priors.limits)
    for slot in structure.outcome_slots:
        ones = jnp.ones(len(limits[slot].kinds))
        limits[slot] = Limits(ones, ones, (Support.FIXED,) * len(ones))
    return dataset._replace(priors=dataclasses.replace(dataset.priors, limits=limits), pattern=None)


def for_each_step(structure: Structure, dataset: Dataset) -> tuple[Dataset, Rows]:
    """The data for the first step, and the rows for the second."""
    rows = dataset.rows
    if (weights := validation_weights(structure, dataset)) is None:
        return dataset, rows
    rows = rows._replace(sampling=rows.sampling or sandwich.each_row_alone(rows))
    first = rows._replace(weight=weights if rows.weight is None else weights * rows.weight)
    readings, categories = list(rows.readings), list(rows.categories)
    for part, own in zip(structure.measurements, dataset.replicates, strict=True):
        if part.two_phase:
            own = (
                own._replace(detected=own.detected[:, rows.leader]) if structure.is_shared else own
            )
            readings[part.term] = part.reduce(own._replace(validated=own.validated & False))
    for error, _ in structure.discrete:
        if error.two_phase:
            categories[error.place] = error.of(rows)._replace(truth=jnp.nan + error.of(rows).truth)
    second = rows._replace(readings=tuple(readings), categories=tuple(categories))
    return dataset._replace(rows=first), second


def _calibrate(structure: Structure, dataset: Dataset) -> wald.Point:
    model = Regression(structure, with_priors=False, with_outcome=False, fineness=1)
    weighted, rows = for_each_step(structure, dataset)
    data = prepare(structure, 0, _without_outcome(structure, weighted))
    first, influence = wald.Point(jnp.zeros(0), jnp.zeros((0, 0)), jnp.asarray(Status.OK)), None
    if len(model.start(data)):  # with Berkson error of known size there is nothing to estimate
        first, influence = with_influence(model, data)

    def design(reported: Array) -> Array:
        return expected_design(model.at_fineness, model.unpack(reported, data), rows)

    def corrected(reported: Array) -> Refitter:
        if not (part := structure.outcome_measurement):
            return as_read
        return as_read.with_outcome(part.as_outcome(model.unpack(reported, data), rows)[0])

    as_read = refitter_for(structure, dataset._replace(rows=rows), design(first.estimate))
    refitter, white = corrected(first.estimate), as_read.whiten(design(first.estimate))
    position, inverse, _ = found = refitter.solve(white, refitter.start)
    second = wald.refitted(refitter, white, found)

    def shifted(reported: Array) -> Array:
        scores = corrected(reported).scores(refitter.whiten(design(reported)), position)
        return refitter.report(position + inverse @ scores.sum(axis=1))

    size, along = len(first.estimate), jax.linearize(shifted, first.estimate)[1]
    carried = jnp.zeros((0, len(second.estimate)))
    if size:
        carried = map_within_memory(along, jnp.eye(size), white.size)
    loadings = jnp.vstack([carried.T, jnp.eye(size)])
    own = jax.jacfwd(refitter.report)(position) @ inverse @ refitter.scores(white, position)
    if rows.sampling:
        own = jnp.pad(own, ((0, size), (0, 0))) + (0 if influence is None else loadings @ influence)
        covariance = sandwich.covariance(own, rows)
    else:
        covariance = second.covariance
        if structure.outcome.needs_sandwich and not structure.effects:
            covariance = sandwich.covariance(own, rows) * rows.total / refitter.df
        covariance = loadings @ first.covariance @ loadings.T + jnp.pad(covariance, (0, size))
    status = jnp.where(first.status == Status.OK, second.status, first.status)
    estimate = jnp.append(second.estimate, first.estimate)
    return wald.checked(wald.Point(estimate, covariance, status, second.df))


class Calibration(Estimator):
    name, title = "calibration", "regression calibration"

    def obstacle(self, structure: Structure, whole: Dataset) -> str | None:
        if structure.is_differential:
            return "method='calibration' needs error that ignores the outcome. Use bayes or ml."
        if structure.outcome_error and not structure.outcome_measurement:
            return "method='calibration' cannot correct a misclassified outcome. Use bayes or ml."
        return super().obstacle(structure, whole)

    def estimate(self, structure: Structure, batch: Dataset, keys: np.ndarray) -> Estimate:
        batch = written_out(batch) if structure.outcome.is_partial else batch
        points = self.over(batch, _calibrate, structure, repeats=8)(batch)
        return self.from_points(points, structure, batch)
