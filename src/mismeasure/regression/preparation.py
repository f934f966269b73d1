"""Ready one data set for fitting: gather its parts' starts and default priors, and compress it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.posterior.parameters import Starts, Values
from mismeasure.posterior.priors import Priors
from mismeasure.regression.compression import compress
from mismeasure.regression.coordinates import Attenuation, Coordinates
from mismeasure.regression.dataset import Dataset, Rows, mean_over
from mismeasure.regression.least_squares import regress
from mismeasure.regression.measurement.base import Evidence, Proxy
from mismeasure.regression.parts import COEFFICIENTS
from mismeasure.regression.structure import Structure


class Prepared(NamedTuple):
    """One data set as a `Regression` reads it."""

    rows: Rows
    evidence: tuple[Evidence, ...]
    priors: Priors
    coordinates: Coordinates
    below: Rows | None = None  # those with a non-detect, if they are taken apart from the rest


class FirstGuess(NamedTuple):
    """What the readings alone suggest, by moments."""

    dataset: Dataset  # with the misclassified covariate at its best guess
    evidence: tuple[Evidence, ...]
    starts: Starts
    proxies: list[Proxy]  # with a value on every row
    attenuations: dict[int, Attenuation]


def first_guess(structure: Structure, dataset: Dataset) -> FirstGuess:
    starts, proxies, exposure = Starts(), list[Proxy](), structure.exposure
    if structure.binary:
        starts, category = structure.binary.exposure.starts(dataset)
        starts |= structure.binary.error.starts()
        dataset = dataset._replace(rows=dataset.rows.given(category))
    evidence = tuple(each.evidence(dataset) for each in structure.measurements)
    for part in structure.measurements:
        own, proxy = part.starts(dataset, evidence[part.term], exposure.design)
        starts, proxies = starts | own, [*proxies, proxy]
    own, filled = exposure.starts(dataset, proxies)
    attenuations = {}
    for j, value in filled.items():
        proxy = proxies[j] = proxies[j]._replace(value=value)
        signal = own[exposure.sd(j)].value[0] ** 2
        reliability = signal / (signal + proxy.noise * proxy.error_variance)
        attenuations[j] = Attenuation(proxy.exact, proxy.noise, reliability, proxy.blend)
    return FirstGuess(dataset, evidence, starts | own, proxies, attenuations)


def unit_values(structure: Structure) -> Values:
    """The outcome's own parameters at 1, which gives the sign of `per_location`."""
    return {slot: jnp.ones(len(structure.slots[slot].names)) for slot in structure.outcome_slots}


def room_for_non_detects(structure: Structure, batch: Dataset) -> int:
    """How many rows to take apart for their slower integral, or 0 if that would not pay."""
    if not structure.limited:
        return 0
    below = batch.rows.readings[structure.limited.term].non_detects.any(axis=1)
    step = below.shape[1] // 16
    room = (int(below.sum(axis=1).max()) // step + 1) * step
    return room if room <= 10 * step else 0


def _take_apart(rows: Rows, term: int, room: int) -> tuple[Rows, Rows]:
    below = rows.readings[term].non_detects.any(axis=0)
    [index], real = jnp.nonzero(below, size=room), jnp.arange(room) < below.sum()
    own = jax.tree.map(
        lambda x: x[..., index] if x.shape[-1] > 1 else x, rows._replace(curves=None)
    )
    readings = list(own.readings)
    readings[term] = readings[term]._replace(non_detects=readings[term].non_detects * real)
    own = own._replace(readings=tuple(readings), curves=rows.curves)
    return rows.without(below), own.without(~real)


def prepare(structure: Structure, room: int, dataset: Dataset) -> Prepared:
    """`room` is from `room_for_non_detects`."""
    (rows, *_), evidence, starts, proxies, attenuations = first_guess(structure, dataset)
    outcome, terms = structure.outcome, [each.term for each in structure.coefficients]
    offset = jnp.zeros_like(rows.used, float) if rows.offset is None else rows.offset
    guess = outcome.guess(rows.response, rows.used)
    # The offset is on the scale of η, so for hazards this is rough. It only moves a prior.
    shift = mean_over(rows.used, offset) / outcome.per_location(unit_values(structure))
    reliability: dict[int | None, Array] = {j: each.at_start for j, each in attenuations.items()}
    starts[COEFFICIENTS], residual_sd, projection = regress(
        dataset.priors.limits[COEFFICIENTS],
        structure.design(rows, [each.value for each in proxies]),
        rows.used,
        guess._replace(centre=guess.centre - shift),
        structure.levels,
        slopes=np.array([term is not None for term in terms]),
        extra=[structure.exposure.design.of(rows.columns), offset],
        widening=jnp.array([reliability.get(term, 1.0) for term in terms]) ** -0.5,
    )
    starts |= outcome.starts(guess, residual_sd)
    origins = {slot: start._replace(prior=None) for slot, start in starts.items()}
    rows, below = dataset.rows if dataset.pattern is None else compress(rows, dataset.pattern), None
    if structure.limited and room:
        rows, below = _take_apart(rows, structure.limited.term, room)
    return Prepared(
        rows=rows,
        below=below,
        evidence=evidence,
        priors=dataset.priors.with_defaults(starts),
        coordinates=Coordinates(origins, attenuations, projection[:, :-1], projection[:, -1]),
    )
