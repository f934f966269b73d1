"""The posterior of a cohort's trajectories, as a log-density."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.engine.base import Model
from mismeasure.laws import Numbers
from mismeasure.trajectories.model.density import Assay, detected_parts, triangle, undetected_parts
from mismeasure.trajectories.model.priors import Priors
from mismeasure.trajectories.model.timing import COMPONENTS, PeakTimes, log_hyperpriors

TRAITS = ("peak", "rise", "fall")
TILE = 4  # readings


class Tiles(NamedTuple):
    """Readings in short columns, each of one subject.

    A subject's parameters are looked up, and a logarithm taken, once a tile. Padding costs each
    subject less than a tile, however long the longest series is.
    """

    subject: Numbers  # (tile,)
    real: Numbers  # (TILE, tile), as are the rest
    time: Numbers
    limit: Numbers  # above the baseline
    excess: Numbers  # of the reading above its limit


class Cohort(NamedTuple):
    detected: Tiles
    undetected: Tiles
    real: Numbers  # (subject,); the others are padding
    design: Numbers  # (column, subject), with the intercept first and zeros for padding
    guess: Numbers  # (4, subject), as in `Parameters.subjects`
    first_detected: Numbers  # (subject,): a place in `detected`, counting down each tile in turn
    count_detected: Numbers
    priors: Priors
    timing: PeakTimes | None  # in place of the prior on peak_time, which is then flat


class Parameters(NamedTuple):
    """Each on its prior's linked scale."""

    coefficients: Array  # (trait, column)
    sds: Array  # (trait,)
    assay: Array
    subjects: Array  # (4, subject): log peak, log rise, log fall and peak time
    timing: Array  # (3, component): the hyperparameters of `PeakTimes`, and empty without it


@dataclasses.dataclass(frozen=True)
class Kinetics(Model):
    """NUTS's coordinates are the free parameters, with subjects' traits as standard scores."""

    varies: tuple[bool, ...]  # whether each trait differs between subjects
    single: bool = False  # one subject and no population, so the medians are that subject's traits
    false_positives: bool = True
    false_negatives: bool = True
    share: str | None = "false_negative"  # the weight held as a share of what the other leaves
    censored: bool = True  # else a non-detect is taken for a reading equal to the limit
    keep_every: int | None = None  # draws, for the subjects' parameters

    def assay(self, linked: Array, data: Cohort) -> Assay:
        assay = Assay(*data.priors.assay.values(linked))
        if self.share == "false_negative":
            return assay._replace(false_negative=assay.false_negative * (1 - assay.false_positive))
        if self.share == "false_positive":
            return assay._replace(false_positive=assay.false_positive * (1 - assay.false_negative))
        return assay

    def log_likelihoods(self, subjects: Array, linked_assay: Array, data: Cohort) -> Array:
        """Each subject's sum of `reading_log_density`, arranged for speed."""
        assay = self.assay(linked_assay, data)
        shapes = (*jnp.exp(subjects[:3]), subjects[3])

        def by_subject(score: Callable[[Tiles, Array, Assay], Array], tiles: Tiles) -> Array:
            expected = triangle(tiles.time, *(each[tiles.subject] for each in shapes)) - tiles.limit
            return jax.ops.segment_sum(
                score(tiles, expected, assay), tiles.subject, len(data.real), mode="clip"
            )

        return by_subject(self._detected, data.detected) + by_subject(
            self._undetected, data.undetected
        )

    def _detected(self, tiles: Tiles, expected: Array, assay: Assay) -> Array:
        if not self.false_positives:  # its weight is a constant, or its logarithm would be NaN
            true, _ = detected_parts(tiles.excess, expected, assay._replace(false_positive=0.0))
            return _sum_down(true, tiles)
        true, false = detected_parts(tiles.excess, expected, assay)
        lesser = jnp.exp(-jnp.abs(true - false))
        return _sum_down(jnp.maximum(true, false), tiles) + _log_product_down(1 + lesser, tiles)

    def _undetected(self, tiles: Tiles, expected: Array, assay: Assay) -> Array:
        if not self.censored:
            return self._detected(tiles, jnp.maximum(expected, 0), assay)
        if not self.false_negatives:
            hidden, _ = undetected_parts(expected, assay._replace(false_negative=0.0))
            return _sum_down(hidden, tiles)
        # λ₃ is a floor under each chance, so their product needs no guard against underflow.
        hidden = jax.lax.erfc(expected * (math.sqrt(0.5) / assay.sigma))
        return _log_product_down(assay.false_negative + assay.true / 2 * hidden, tiles)

    def assay_log_prior(self, linked: Array, data: Cohort) -> Array:
        density = data.priors.assay.log_densities(linked).sum()
        return jnp.where(self.assay(linked, data).true > 0, density, -jnp.inf)

    def population(self, at: Parameters, data: Cohort) -> tuple[Array, Array]:
        """Each subject's expected traits, and their SDs as a column."""
        return combine(at.coefficients, data.design), data.priors.sds.values(at.sds)[:, None]

    def _sizes(self, data: Cohort) -> list[int]:
        free = [int(prior.free.sum()) for prior in data.priors]
        hyper, subjects = 0 if data.timing is None else 3 * COMPONENTS, len(data.real)
        return [*free[:3], hyper, free[3] * subjects, sum(self.varies) * subjects]

    def timing_log_priors(self, peak_time: Array, hyper: Array, data: Cohort) -> Array:
        if data.timing is None:
            return data.priors.peak_time.log_densities(peak_time[:, None])[:, 0]
        return data.timing.log_densities(peak_time, hyper)

    def constrain(self, position: Array, data: Cohort) -> tuple[Parameters, Array]:
        """The parameters, and the prior's log-density at `position` up to a constant."""
        *raws, hyper, times, scores = jnp.split(position, np.cumsum(self._sizes(data))[:-1])
        linked, density = [], jnp.zeros(())
        for prior, raw in zip(data.priors[:3], raws, strict=True):
            own, log_jacobian = prior.constrain(jnp.zeros(len(prior.links)).at[prior.free].set(raw))
            linked.append(own)
            density += log_jacobian
        coefficients, sds, assay = linked
        density += data.priors.coefficients.log_densities(coefficients).sum()
        density += data.priors.sds.log_densities(sds).sum()
        density += self.assay_log_prior(assay, data)
        hyper = hyper.reshape(3, -1)
        density += log_hyperpriors(hyper).sum()

        prior, times = data.priors.peak_time, times if times.size else jnp.zeros(len(data.real))
        peak_time, log_jacobian = jax.vmap(prior.constrain)(times[:, None], data.guess[3, :, None])
        own = self.timing_log_priors(peak_time[:, 0], hyper, data) + log_jacobian
        density += jnp.sum(jnp.where(data.real, own, -0.5 * times**2)) - 0.5 * scores @ scores

        at = Parameters(coefficients.reshape(3, -1), sds, assay, data.guess, hyper)
        mean, sd = self.population(at, data)
        scores = jnp.zeros_like(mean).at[np.array(self.varies)].set(scores.reshape(-1, len(times)))
        return at._replace(subjects=jnp.vstack([mean + sd * scores, peak_time.T])), density

    def start(self, data: Cohort) -> Array:
        origin = jnp.zeros(sum(sizes := self._sizes(data)))
        mean, sd = self.population(self.constrain(origin, data)[0], data)
        scores = jnp.clip((data.guess[:3] - mean) / sd, -2, 2) * data.real
        return jnp.concatenate([origin[: sum(sizes[:-1])], scores[np.array(self.varies)].ravel()])

    def log_density(self, position: Array, data: Cohort) -> Array:
        at, log_prior = self.constrain(position, data)
        return log_prior + self.log_likelihoods(at.subjects, at.assay, data).sum()

    def describe(self, at: Parameters, data: Cohort) -> Array:
        """The free parameters as users see them, in the order of `Priors`."""
        coefficients, sds, assay, peak_time = data.priors
        return jnp.concatenate(
            [
                coefficients.values(at.coefficients.ravel())[coefficients.free],
                sds.values(at.sds)[sds.free],
                jnp.stack(self.assay(at.assay, data))[assay.free],
                at.subjects[3, :1][peak_time.free & self.single],
            ]
        )

    def report(self, position: Array, data: Cohort) -> Array:
        return self.describe(self.constrain(position, data)[0], data)

    def latent(self, position: Array, data: Cohort) -> Array | None:
        return self.constrain(position, data)[0].subjects if self.keep_every else None

    def work(self, data: Cohort) -> int:
        # The engine multiplies this by a block's draws, but a chain holds one draw at a time.
        return 1 + (data.detected.subject.shape[-1] + data.undetected.subject.shape[-1]) // 8


def combine(weights: Array, rows: Array) -> Array:
    """A small matrix product that XLA can fuse with its neighbours, as it does not fuse `@`."""
    return (weights[..., None] * rows).sum(axis=-2)


def _sum_down(logs: Array, tiles: Tiles) -> Array:
    return jnp.where(tiles.real, logs, 0).sum(axis=0)


def _log_product_down(factors: Array, tiles: Tiles) -> Array:
    return jnp.log(jnp.where(tiles.real, factors, 1).prod(axis=0))
