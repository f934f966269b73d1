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
from mismeasure.posterior.parameters import Kind, Limits
from mismeasure.regression.estimators import wald
from mismeasure.regression.estimators.base import (
    Estimates,
    Method,
    Settings,
    from_points,
    over_rows,
    refuse_fixed_outcome,
)
from mismeasure.regression.estimators.maximum_likelihood import at_mode
from mismeasure.regression.estimators.naive import Refitter
from mismeasure.regression.latent import expected_design
from mismeasure.regression.model import Regression
from mismeasure.regression.outcomes.families import Poisson
from mismeasure.regression.preparation import Sample, prepare
from mismeasure.regression.structure import COEFFICIENTS, SCALE, Structure


def _without_outcome(sample: Sample) -> Sample:
    limits = dict(sample.priors.limits)
    for slot in sorted({COEFFICIENTS, SCALE} & limits.keys()):
        ones = jnp.ones(len(limits[slot].kinds))
        limits[slot] = Limits(ones, ones, (Kind.FIXED,) * len(ones))
    return sample._replace(priors=dataclasses.replace(sample.priors, limits=limits), pattern=None)


def _calibrate(structure: Structure, sample: Sample) -> wald.Point:
    model = Regression(structure, with_priors=False, with_outcome=False, fineness=1)
    data = prepare(structure, _without_outcome(sample))
    first = wald.Point(jnp.zeros(0), jnp.zeros((0, 0)), jnp.asarray(Status.OK))
    if len(model.start(data)):  # with Berkson error of known size there is nothing to estimate
        first, _ = at_mode(model, data)

    def design(reported: jax.Array) -> jax.Array:
        return expected_design(structure, model.unpack(reported, data), sample.rows)

    refitter = Refitter.around(structure.family, sample.rows, design(first.estimate))
    white = refitter.whiten(design(first.estimate))
    position, inverse, converged = refitter.solve(white, refitter.start)
    own = inverse
    if structure.family.is_linear or isinstance(structure.family, Poisson):
        # The unseen part of the true value adds variance that these families do not allow for.
        influence = inverse @ refitter.scores(white, position)
        own = influence @ influence.T * jnp.sum(sample.rows.used) / refitter.df
    second = refitter.point(position, own, converged)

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


def estimate(
    structure: Structure, sample: Sample, keys: np.ndarray, settings: Settings
) -> Estimates:
    refuse_fixed_outcome("calibration", sample)
    points = over_rows(_calibrate, structure, run=settings.run, sample=sample, repeats=8)(sample)
    return from_points(points, structure, sample)


CALIBRATION = Method("regression calibration", estimate, wald.STATISTICS)
