"""Summaries from an estimate and its covariance."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import expit, logit, stdtrit

from mismeasure.engine.base import Status
from mismeasure.posterior.parameters import Slot
from mismeasure.posterior.priors import Priors
from mismeasure.regression import sandwich
from mismeasure.regression.refitting.base import Refitter, Solution
from mismeasure.regression.structure import Structure

STATISTICS = ("estimate", "sd", "lower", "upper")


class Point(NamedTuple):
    """One data set's estimate, in the user's units."""

    estimate: Array
    covariance: Array
    status: Array
    df: Array | float = 1e12  # of the t distribution behind the intervals


class Scales(NamedTuple):
    """Where each estimate is near normal: logs of positive ones, logits of bounded ones."""

    lower: np.ndarray
    upper: np.ndarray
    reaches_edge: np.ndarray

    @classmethod
    def of(cls, structure: Structure, priors: Priors, slots: list[Slot]) -> "Scales":
        """`priors` is one data set's."""
        limits = [priors.limits[slot] for slot in slots]
        lower = np.concatenate([np.asarray(each.lower)[each.free] for each in limits])
        upper = np.concatenate([np.asarray(each.upper)[each.free] for each in limits])
        edges = [structure.slots[slot].reaches_edge for slot in slots]
        return cls(lower, upper, np.repeat(edges, [len(each.free) for each in limits]))

    def move(self, estimate: np.ndarray, step: np.ndarray) -> np.ndarray:
        """estimate + step to first order, but taken on the scale that keeps it within limits."""
        with np.errstate(all="ignore"):
            above, width = estimate - self.lower, self.upper - self.lower
            share = above / width
            bounded = self.lower + width * expit(logit(share) + step / (above * (1 - share)))
            # Near the log scale for a small step, but finite from an estimate at the edge.
            bent = np.maximum(above + step + step**2 / (2 * (above + np.abs(step))), 0)
            positive = self.lower + np.where(self.reaches_edge, bent, above * np.exp(step / above))
        moved = np.select(
            [self.upper < np.inf, self.lower > -np.inf], [bounded, positive], estimate + step
        )
        return np.where(step == 0, estimate, moved)


def refitted(refitter: Refitter, white: Array, solution: Solution) -> Point:
    position, covariance, _ = solution
    jacobian, status = jax.jacfwd(refitter.report)(position), refitter.audit(white, solution)
    df = sandwich.degrees_of_freedom(refitter.rows)
    return Point(refitter.report(position), jacobian @ covariance @ jacobian.T, status, df)


def summarise(point: Point, scales: Scales, level: float) -> np.ndarray:
    """`STATISTICS` for a batch. A failed fit has no figures."""
    estimate = np.where((point.status == Status.OK)[:, None], point.estimate, np.nan)
    with np.errstate(invalid="ignore"):
        sd = np.sqrt(np.diagonal(point.covariance, axis1=1, axis2=2)) + 0 * estimate
    margin = stdtrit(np.asarray(point.df), (1 + level) / 2)[:, None] * sd
    return np.stack(
        [estimate, sd, scales.move(estimate, -margin), scales.move(estimate, margin)], -1
    )


def checked(point: Point) -> Point:
    """Flag a result that is not finite, or whose variance is negative."""
    variances = jnp.diag(point.covariance)
    status = jnp.where((variances < 0).any(), Status.NO_VARIANCE, Status.OK)
    status = jnp.where(jnp.isfinite(point.estimate + variances).all(), status, Status.NOT_FINITE)
    return point._replace(status=jnp.where(point.status == Status.OK, status, point.status))
