"""Maximum likelihood for the same model that Bayes fits, with Wald intervals."""

import jax
import jax.numpy as jnp
import numpy as np

from mismeasure.engine.base import Status
from mismeasure.engine.batching import take
from mismeasure.engine.mode import Mode, find_mode
from mismeasure.regression.estimators import wald
from mismeasure.regression.estimators.base import (
    Estimates,
    Method,
    Settings,
    from_points,
    over_rows,
)
from mismeasure.regression.model import Regression
from mismeasure.regression.preparation import Data, Sample, prepare
from mismeasure.regression.structure import Structure


def at_mode(model: Regression, data: Data) -> tuple[wald.Point, Mode]:
    """The estimate, with the delta method's covariance."""
    mode, probes = find_mode(model, data, exact=True)
    estimate, along = jax.linearize(lambda position: model.report(position, data), mode.position)
    root = jax.vmap(along, in_axes=1, out_axes=1)(mode.root)
    status = jnp.where(mode.converged, model.audit(probes, data), Status.NO_MODE)
    return wald.checked(wald.Point(estimate, root @ root.T, status)), mode


def _maximise(model: Regression, data: Data) -> wald.Point:
    return at_mode(model, data)[0]


def estimate(
    structure: Structure, sample: Sample, keys: np.ndarray, settings: Settings
) -> Estimates:
    data = over_rows(prepare, structure, run=settings.run, sample=sample)(sample)
    model: Regression | None = Regression(structure, with_priors=False)
    pending, points = np.arange(len(keys)), None
    while model and pending.size:
        repeats = 8 * model.rule.order if structure.needs_quadrature else 1
        fit = over_rows(_maximise, model, run=settings.run, sample=sample, repeats=repeats)
        found = fit(take(data, pending))
        points = points or jax.tree.map(np.array, found)
        for whole, part in zip(points, found, strict=True):
            whole[pending] = part
        pending = pending[np.isin(found.status, (Status.INEXACT, Status.NO_MODE))]
        fineness, model = model.fineness, model.refined()
    return from_points(points, structure, sample, extra=fineness)  # type: ignore[arg-type]


ML = Method("maximum likelihood", estimate, wald.STATISTICS)
