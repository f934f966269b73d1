"""Ready one data set for fitting: starting values, coordinates and default priors.

All three follow the data's location and scale, so a change of units changes no conclusion.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import distributions

from mismeasure.engine import linalg
from mismeasure.laws import Response
from mismeasure.posterior.parameters import Anchor, Kind, Slot, Whitening
from mismeasure.posterior.priors import Prior, Priors
from mismeasure.regression.compression import compress
from mismeasure.regression.coordinates import Attenuation, Frame
from mismeasure.regression.likelihood import ErrorEvidence
from mismeasure.regression.outcomes.families import FAMILIES, Guess, LocationScale, mean_over
from mismeasure.regression.structure import (
    ACCURACY,
    COEFFICIENTS,
    CORRELATION,
    PREVALENCE,
    SCALE,
    Readings,
    Replication,
    Rows,
    Structure,
    design_at,
)

PRIOR_WIDTH = 2.5  # in units of the data's own spread
LEAST_RELIABILITY = 0.1  # for starting values and the scale of priors only


class Sample(NamedTuple):
    """One data set as it comes from a table."""

    rows: Rows
    replication: tuple[Replication, ...]
    priors: Priors
    pattern: Array | None = None  # (pattern, row): rows alike in noise, if they can be compressed


class Data(NamedTuple):
    """One data set as a `Regression` reads it."""

    rows: Rows
    evidence: tuple[ErrorEvidence, ...]
    priors: Priors
    frame: Frame


class _LeastSquares(NamedTuple):
    whitening: Whitening
    start: Array
    residual_sd: Array
    extra_projection: Array


def prepare(structure: Structure, sample: Sample) -> Data:
    builder = _Builder(sample.priors)
    rows = sample.rows
    if rows.misclassified is not None:
        rows = builder.add_misclassification(structure, rows)
    evidence = tuple(map(error_evidence, rows.readings, sample.replication))
    latents = [
        builder.add_term(structure, rows, j, sample.replication[j], evidence[j])
        for j in range(len(structure.terms))
    ]
    if CORRELATION in structure.sizes:
        size = structure.sizes[CORRELATION]
        builder.anchors[CORRELATION] = Anchor(jnp.zeros(size), jnp.ones(size))
    projections = builder.add_outcome(structure, rows, latents)
    return Data(
        rows=sample.rows if sample.pattern is None else compress(rows, sample.pattern),
        evidence=evidence,
        priors=dataclasses.replace(sample.priors, densities=tuple(builder.densities)),
        frame=Frame(builder.anchors, builder.attenuations, *projections),
    )


def error_evidence(readings: Readings, replication: Replication) -> ErrorEvidence:
    best = readings.best
    pairs = jnp.stack([jnp.ones_like(best), best, replication.mean - best])
    root = linalg.triangle((pairs * jnp.sqrt(replication.compared)).T)
    df = jnp.sum(replication.within_df + (replication.compared > 0))
    return ErrorEvidence(jnp.sum(replication.within), root, df)


class _Builder:
    """Collects each slot's anchor and default prior."""

    def __init__(self, priors: Priors) -> None:
        self.given = priors
        self.densities = list(priors.densities)
        self.anchors: dict[Slot, Anchor] = {}
        self.attenuations: dict[int, Attenuation] = {}

    def add_positive(self, slot: Slot, start: Array, default: distributions.Distribution) -> None:
        self.anchors[slot] = Anchor(start[None], start[None])
        if self.given.undecided(slot):
            self.densities.append(Prior(slot, (0,), default))

    def add_regression(
        self,
        slot: Slot,
        design: Array,
        used: Array,
        guess: Guess,
        levels: tuple[int, ...],
        slopes: np.ndarray | None = None,
        extra: Array | None = None,
        widening: Array | float = 1.0,
    ) -> _LeastSquares:
        """Anchor coefficients at least squares, and give them independent normal priors.

        A coefficient's prior SD is `PRIOR_WIDTH` units of the response per SD of the part of its
        column that the other columns do not explain. The intercept's prior is at their means.
        """
        size = len(design)
        unrestricted = self.given.limits[slot].are(Kind.REAL) if size else np.zeros(0, bool)
        slopes = np.zeros(size, bool) if slopes is None else slopes
        extra = design[:0] if extra is None else extra
        fit = _least_squares(design, used, guess, unrestricted, slopes, extra)
        if not size:
            return fit
        is_level = np.isin(np.arange(size), levels)
        shift = is_level[:, None] * mean_over(used, design) * ~is_level
        unit = guess.unit if levels else jnp.hypot(guess.unit, guess.centre)
        sd = unit * widening * _per_residual_sd(design - shift.T @ design, used)
        self.anchors[slot] = Anchor(fit.start, sd, fit.whitening)
        if undecided := self.given.undecided(slot):
            index = np.array(undecided)
            sd *= PRIOR_WIDTH * (1 + is_level)
            normal = distributions.Normal((is_level * guess.centre)[index], sd[index])
            centring = (jnp.eye(size) + shift)[index]
            self.densities.append(Prior(slot, undecided, normal, centring=centring))
        return fit

    def add_misclassification(self, structure: Structure, rows: Rows) -> Rows:
        """Returns the rows with the covariate at its best guess."""
        assert rows.misclassified is not None
        assert structure.prevalence is not None
        reading, truth, _ = rows.misclassified
        best = jnp.where(jnp.isnan(truth), reading, truth)
        seen = rows.used & ~jnp.isnan(best)
        best = jnp.where(seen, best, mean_over(seen, best))
        design = rows.columns[np.array(structure.prevalence.columns, int)]
        guess = FAMILIES["binomial"].guess(Response(best), seen)
        self.add_regression(PREVALENCE, design, seen, guess, structure.prevalence.levels)
        self.anchors[ACCURACY] = Anchor(jnp.full(2, 0.85), jnp.full(2, 0.5))
        return rows.given(best)

    def add_term(
        self,
        structure: Structure,
        rows: Rows,
        j: int,
        replication: Replication,
        evidence: ErrorEvidence,
    ) -> Array:
        """Returns each row's best guess at the true value."""
        gaussian, readings = FAMILIES["gaussian"], rows.readings[j]
        best, noise, seen = readings.best, readings.noise, rows.used & readings.seen
        calibration = jnp.array([0.0, 1.0])
        if structure.terms[j].error == "calibrated":
            pairs, paired = jnp.stack([jnp.ones_like(best), best]), replication.compared > 0
            guess = gaussian.guess(Response(replication.mean), paired)
            calibration = self.add_regression(
                Slot("calibration", j), pairs, paired, guess, (0,)
            ).start
            best = jnp.where(noise > 0, (best - calibration[0]) / calibration[1], best)
            noise = noise / calibration[1] ** 2
        if readings.limit is not None:
            best, seen = (
                jnp.where(readings.seen, best, readings.limit),
                seen | (rows.used & (readings.non_detects > 0)),
            )
        guess = gaussian.guess(Response(best), seen)
        design = rows.columns[np.array(structure.exposure.columns, int)]
        if j in structure.modelled:
            levels = structure.exposure.levels
            fit = self.add_regression(Slot("exposure", j), design, seen, guess, levels)
            best, spread = jnp.where(seen, best, fit.start @ design), fit.residual_sd
        else:
            spread = guess.unit

        inexact = seen & (noise > 0)
        exact = 1 - mean_over(seen, inexact)
        noise = jnp.where(exact < 1, mean_over(inexact, noise), 1)
        slot = Slot("error_sd", j)
        squares = evidence.sum_of_squares(calibration)
        error_variance = jnp.where(squares > 0, squares / evidence.df, 0.3 * spread**2 / noise)
        blend = jnp.sum(inexact) / (jnp.sum(seen) + evidence.df)
        if self.given.limits[slot].kinds == (Kind.FIXED,):
            error_variance, blend = self.given.limits[slot].lower[0] ** 2, jnp.zeros(())
        reach = jnp.maximum(guess.unit * jnp.abs(calibration[1]), jnp.sqrt(error_variance))
        self.add_positive(
            slot, jnp.sqrt(error_variance), distributions.HalfNormal(PRIOR_WIDTH * reach)
        )
        if j in structure.modelled:
            variance = spread**2 - (1 - exact) * noise * error_variance
            variance = jnp.maximum(variance, LEAST_RELIABILITY * spread**2)
            # A true value with no spread is no exposure, so this prior keeps away from zero.
            away_from_zero = distributions.Gamma(2.0, 1 / jnp.maximum(guess.unit, spread))
            self.add_positive(Slot("exposure_sd", j), jnp.sqrt(variance), away_from_zero)
            reliability = variance / (variance + noise * error_variance)
            self.attenuations[j] = Attenuation(exact, noise, reliability, blend)
        return best

    def add_outcome(
        self, structure: Structure, rows: Rows, latents: list[Array]
    ) -> tuple[Array, Array]:
        """Returns the projections of the exposure model's columns and of the offset."""
        family, terms = structure.family, [each.term for each in structure.coefficients]
        offset = jnp.zeros_like(rows.used, float) if rows.offset is None else rows.offset
        guess = family.guess(rows.response, rows.used)
        # The offset is on the scale of η, so for hazards this is rough. It only moves a prior.
        shift = offset / family.per_location(jnp.ones(()))
        guess = guess._replace(centre=guess.centre - mean_over(rows.used, shift))
        reliability: dict[int | None, Array] = {
            j: each.average(each.reliability) for j, each in self.attenuations.items()
        }
        widening = jnp.array([reliability.get(term, 1.0) for term in terms]) ** -0.5
        exposure = rows.columns[np.array(structure.exposure.columns, int)]
        fit = self.add_regression(
            COEFFICIENTS,
            design_at(structure, rows, latents),
            rows.used,
            guess,
            structure.levels,
            slopes=np.array([term is not None for term in terms]),
            extra=jnp.concatenate([exposure, offset[None]]),
            widening=widening,
        )
        if isinstance(family, LocationScale) and family.scale_name:
            sigma = (
                fit.residual_sd
                if family.is_linear
                else jnp.maximum(fit.residual_sd, guess.unit / 2)
            )
            if family.scale_name == "shape":
                self.add_positive(SCALE, 1 / sigma, distributions.LogNormal(0.0, 1.5))
            else:
                reach = jnp.maximum(guess.unit, sigma)
                self.add_positive(SCALE, sigma, distributions.HalfNormal(PRIOR_WIDTH * reach))
        return fit.extra_projection[:, :-1], fit.extra_projection[:, -1]


def _root(columns: Array, used: Array) -> Array:
    """Upper triangular R, with RᵀR the columns' mean products over the rows used."""
    return linalg.triangle(jnp.where(used, columns, 0).T) / jnp.sqrt(jnp.sum(used))


def _per_residual_sd(design: Array, used: Array) -> Array:
    return jnp.linalg.norm(linalg.invert_triangle(_root(design, used)), axis=1)


def _least_squares(
    design: Array,
    used: Array,
    guess: Guess,
    unrestricted: np.ndarray,
    slopes: np.ndarray,
    extra: Array,
) -> _LeastSquares:
    """One QR decomposition of the unrestricted columns, then their slopes, then the rest."""
    size = len(design)
    groups = [
        np.flatnonzero(g) for g in (unrestricted & ~slopes, unrestricted & slopes, ~unrestricted)
    ]
    order, plain, free = np.concatenate(groups), len(groups[0]), len(groups[0]) + len(groups[1])
    root = _root(jnp.concatenate([design[order], guess.working[None], extra]), used)
    whole = linalg.invert_triangle(root[:size, :size])
    blocks = np.zeros((size, size), bool)
    blocks[:plain, :plain] = blocks[plain:free, plain:free] = True
    inverse = whole * blocks  # a triangle's diagonal blocks invert on their own
    projection = inverse[:, :plain] @ root[:plain].at[:, :plain].set(0)
    undo = np.argsort(order)
    residual_sd = root[size, size]
    whitening = Whitening(
        origin=(inverse @ root[:size, size])[undo],
        spread=guess.unit * inverse[undo][:, undo],
        projection=projection[undo][:, undo],
    )
    start = (whole @ root[:size, size])[undo]
    return _LeastSquares(whitening, start, residual_sd, projection[undo][:, size + 1 :])
