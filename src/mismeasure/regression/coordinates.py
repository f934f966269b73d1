"""Unconstrained coordinates in which a regression's posterior is close to Gaussian.

The data pin down the spread of the readings and the regression of the outcome on them, and say
least about the reliability. So those are the coordinates, whitened, and the parameters follow:
each slope is the naive one over the reliability, and the other coefficients make up the
difference. Every step is triangular, which keeps the Jacobian a sum of a few logs.
"""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.posterior.parameters import (
    Anchor,
    Kind,
    Slot,
    Values,
    restrict,
)
from mismeasure.posterior.priors import Priors
from mismeasure.regression.likelihood import scale_of
from mismeasure.regression.structure import COEFFICIENTS, CORRELATION, SCALE, Structure


class Attenuation(NamedTuple):
    """A term's typical row, from which its average reliability follows."""

    exact: Array  # the share of rows whose value is exact
    noise: Array  # the others' error variance over τ²
    reliability: Array  # theirs, at the start
    blend: Array  # how much of what fixes the two SDs' common scale is the readings' spread

    def average(self, reliability: Array) -> Array:
        return self.exact + (1 - self.exact) * reliability

    def at(self, values: Values, j: int) -> Array:
        signal = values["exposure_sd", j][0] ** 2
        return self.average(signal / (signal + values["error_sd", j][0] ** 2 * self.noise))


class Frame(NamedTuple):
    anchors: dict[Slot, Anchor]
    attenuations: dict[int, Attenuation]
    exposure_projection: Array  # of the exposure model's columns, as in `Whitening`
    offset_projection: Array


def free_slots(structure: Structure, priors: Priors) -> dict[Slot, np.ndarray]:
    return {slot: priors.limits[slot].free for slot in structure.sizes}


def unpack(structure: Structure, priors: Priors, vector: Array, fixed: bool = True) -> Values:
    """A vector of the free parameters as whole slots, with `fixed` values filled in, or zeros."""
    values: Values = {}
    first = 0
    for slot, free in free_slots(structure, priors).items():
        limits = priors.limits[slot]
        values[slot] = vector[first : first + len(free)]
        first += len(free)
        if len(free) < len(limits.kinds):
            placed = np.eye(len(limits.kinds))[:, free] @ values[slot]
            values[slot] = jnp.where(limits.are(Kind.FIXED) & fixed, limits.lower, placed)
    return values


def pack(structure: Structure, priors: Priors, values: Values) -> Array:
    return jnp.concatenate(
        [
            values[slot] if len(free) == len(values[slot]) else values[slot][free]
            for slot, free in free_slots(structure, priors).items()
        ]
    )


def locate(
    structure: Structure, priors: Priors, frame: Frame, position: Array
) -> tuple[Values, Array]:
    """The parameters at `position`, and the log Jacobian up to a constant."""
    raw = unpack(structure, priors, position, fixed=False)
    for j in frame.attenuations:
        raw = _from_spread_and_odds(structure, priors, frame, raw, j)

    values: Values = {}
    log_jacobian = jnp.zeros(())
    for slot in structure.sizes:
        anchor, limits = frame.anchors[slot], priors.limits[slot]
        values[slot], change = restrict(raw[slot], limits, anchor)
        log_jacobian += change
        if anchor.whitening is not None and slot != COEFFICIENTS:
            origin, spread, projection = anchor.whitening
            values[slot] += origin + spread @ raw[slot] - projection @ values[slot]
    if CORRELATION in values:
        values[CORRELATION], change = _correlations(values[CORRELATION], len(structure.modelled))
        log_jacobian += change
    reliabilities = {j: each.at(values, j) for j, each in frame.attenuations.items()}
    values[COEFFICIENTS], change = _coefficients(
        structure, priors, frame, values, raw, reliabilities
    )
    return values, log_jacobian + change


def _from_spread_and_odds(
    structure: Structure, priors: Priors, frame: Frame, raw: Values, j: int
) -> Values:
    """Changes in log λ and log τ, from those in a log spread and in half the log odds of r.

    The spread is the blend of the readings' SD and τ that the data pin down best.
    """
    exposure, error, attenuation = (
        Slot("exposure_sd", j),
        Slot("error_sd", j),
        frame.attenuations[j],
    )
    [exposure_kind], [error_kind] = priors.limits[exposure].kinds, priors.limits[error].kinds
    if exposure_kind is not Kind.ABOVE or error_kind not in (Kind.ABOVE, Kind.FIXED):
        return raw
    spread, odds = raw[exposure], raw[error]
    if error_kind is Kind.FIXED:
        spread, odds = jnp.zeros(1), raw[exposure]
    k = structure.own_slope(j)
    if structure.family.is_linear and k is not None and priors.limits[SCALE].kinds == (Kind.ABOVE,):
        shift = _room_for_sigma(raw, frame, j, k, spread - odds - raw[SCALE])
        odds, raw = odds + shift, raw | {SCALE: raw[SCALE] - shift}
    start = attenuation.reliability
    change = spread - attenuation.blend / 2 * jnp.log(start * jnp.exp(2 * odds) + 1 - start)
    return raw | {exposure: change + odds, error: change}


def _room_for_sigma(raw: Values, frame: Frame, j: int, k: int, log_growth: Array) -> Array:
    """For a linear outcome, σ² > 0 needs the odds of the reliability to exceed b²W/V.

    Here b is the naive slope, W the reading's variance and V the outcome's given the reading. The
    coordinates are log V and the log of the odds' excess, and this shift turns them into log σ and
    the log odds. It moves the two oppositely and depends on their sum, so its Jacobian is 1.
    """
    attenuation, whitening = frame.attenuations[j], frame.anchors[COEFFICIENTS].whitening
    assert whitening is not None
    average = attenuation.average(attenuation.reliability)
    slope = (whitening.origin[k] + whitening.spread[k] @ raw[COEFFICIENTS]) / average
    unseen = frame.anchors[Slot("exposure_sd", j)].start ** 2 * (1 - average)
    unseen *= (1 - attenuation.reliability) ** (1 - attenuation.blend)  # W falls with the odds
    ratio = unseen / frame.anchors[SCALE].start ** 2
    return jnp.log1p(jnp.exp(2 * log_growth) * slope**2 * ratio) / 2


def _correlations(partial: Array, size: int) -> tuple[Array, Array]:
    """Correlations from the partial ones of a C-vine (Lewandowski, Kurowicka and Joe 2009)."""
    pairs = list(itertools.combinations(range(size), 2))
    vine = dict(zip(pairs, partial, strict=True))
    correlations = []
    for i, k in pairs:
        value = vine[i, k]
        for given in reversed(range(i)):
            a, b = vine[given, i], vine[given, k]
            value = value * jnp.sqrt((1 - a**2) * (1 - b**2)) + a * b
        correlations.append(value)
    powers = np.array([(size - i - 2) / 2 for i, _ in pairs])
    return jnp.stack(correlations), powers @ jnp.log1p(-(partial**2))


def _coefficients(
    structure: Structure,
    priors: Priors,
    frame: Frame,
    values: Values,
    raw: Values,
    reliabilities: dict[int, Array],
) -> tuple[Array, Array]:
    whitening = frame.anchors[COEFFICIENTS].whitening
    assert whitening is not None
    unrestricted = priors.limits[COEFFICIENTS].are(Kind.REAL)
    per_location = structure.family.per_location(scale_of(values))
    own = per_location * (whitening.origin + whitening.spread @ raw[COEFFICIENTS])
    log_jacobian = unrestricted.sum() * jnp.log(jnp.abs(per_location))
    for j, reliability in reliabilities.items():
        slopes = unrestricted & [each.term == j for each in structure.coefficients]
        own *= jnp.where(slopes, 1 / reliability, 1)
        log_jacobian -= slopes.sum() * jnp.log(reliability)
    coefficients = values[COEFFICIENTS] + own
    correction = whitening.projection @ coefficients + frame.offset_projection
    for j in reliabilities:
        slot, k = Slot("exposure", j), structure.own_slope(j)
        if slot in values and k is not None:
            moved = values[slot] - frame.anchors[slot].start
            correction += coefficients[k] * (frame.exposure_projection @ moved)
    return coefficients - correction, log_jacobian
