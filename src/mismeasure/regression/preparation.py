"""Ready one data set for fitting: gather its parts' starts and default priors, and compress it."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.posterior.parameters import Starts, Values
from mismeasure.posterior.priors import Priors
from mismeasure.regression.compression import compress
from mismeasure.regression.coordinates import Attenuation, Coordinates, Means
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
    adjustment: tuple[Array, Array] | None = None  # a centre and a matrix, for a survey's variance


class FirstGuess(NamedTuple):
    """What the readings alone suggest, by moments."""

    dataset: Dataset  # with each discrete term at its best guess
    evidence: tuple[Evidence, ...]
    starts: Starts
    proxies: list[Proxy]  # with a value on every row
    attenuations: dict[int, Attenuation]


def first_guess(structure: Structure, dataset: Dataset) -> FirstGuess:
    starts, proxies, exposure = Starts(), list[Proxy](), structure.exposure
    state, read = [], structure.at_best_guess(dataset.rows)
    for error, model in structure.discrete:
        starts, best = starts | error.starts(dataset.rows), error.of(dataset.rows).best()
        if model:
            own, best = model.starts(dataset._replace(rows=read), error.of(dataset.rows))
            starts |= own
        state.append(jnp.nan_to_num(best))
    dataset = dataset._replace(rows=structure.given(dataset.rows, state))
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
    if not structure.censored or structure.is_grouped or batch.rows.sampling:
        return 0
    below = batch.rows.readings[structure.censored.term].non_detects.any(axis=1)
    step = below.shape[1] // 16
    room = (int(below.sum(axis=1).max()) // step + 1) * step
    return room if room <= 10 * step else 0


def _take_apart(rows: Rows, term: int, room: int) -> tuple[Rows, Rows]:
    below = rows.readings[term].non_detects.any(axis=0)
    _, own = rows.only(below, room)
    readings, real = list(own.readings), jnp.arange(room) < below.sum()
    readings[term] = readings[term]._replace(non_detects=readings[term].non_detects * real)
    return rows.without(below), own._replace(readings=tuple(readings))


def _means(structure: Structure, rows: Rows, design: Array, offset: Array) -> Means | None:
    is_tied = any(part.stated_by != part.sd for part in structure.latent)
    if structure.outcome.has_intercept and not (structure.ridge or is_tied):
        return None
    first = structure.discrete[0].exposure if structure.discrete else None
    own, continuous = (
        each.of(rows.columns)
        for each in ((first or structure.exposure).design, structure.exposure.design)
    )
    centred = continuous - mean_over(rows.mass, continuous)[:, None]
    covariance = (centred * rows.mass) @ centred.T / rows.mass.sum()
    outcome, exposure, shift = (mean_over(rows.mass, each) for each in (design, own, offset))
    return Means(outcome, exposure, shift, covariance)


def prepare(structure: Structure, room: int, dataset: Dataset) -> Prepared:
    """`room` is from `room_for_non_detects`."""
    (rows, *_), evidence, starts, proxies, attenuations = first_guess(structure, dataset)
    outcome, terms = structure.outcome, [each.term for each in structure.coefficients]
    offset = jnp.zeros_like(rows.used, float) if rows.offset is None else rows.offset
    guess, mass = outcome.guess(rows.response, rows.mass), rows.mass
    design, exposure = (
        structure.design(rows, [p.value for p in proxies]),
        structure.exposure.design.of(rows.columns),
    )
    means = _means(structure, rows, design, offset)
    if means and not outcome.has_intercept:
        design, offset = design - means.design[:, None], offset - means.offset
    # The offset is on the scale of η, so for hazards this is rough. It only moves a prior.
    shift = mean_over(mass, offset) / outcome.per_location(unit_values(structure))
    reliability: dict[int | None, Array] = {j: each.at_start for j, each in attenuations.items()}
    starts[COEFFICIENTS], residual_sd, projection = regress(
        dataset.priors.limits[COEFFICIENTS],
        design,
        mass,
        guess._replace(centre=guess.centre - shift),
        structure.levels,
        slopes=np.array([term is not None for term in terms]),
        extra=[exposure, offset],
        widening=jnp.array([reliability.get(term, 1.0) for term in terms]) ** -0.5,
    )
    response, own = outcome.learn(rows)
    starts |= own | outcome.starts(guess, residual_sd)
    if structure.effects:
        starts |= structure.effects.starts(rows, guess.unit, residual_sd)
    dataset = dataset._replace(rows=dataset.rows._replace(response=response))
    origins = {slot: start._replace(prior=None) for slot, start in starts.items()}
    rows, below = dataset.rows if dataset.pattern is None else compress(rows, dataset.pattern), None
    if structure.censored and room:
        rows, below = _take_apart(rows, structure.censored.term, room)
    return Prepared(
        rows=rows,
        below=below,
        evidence=evidence,
        priors=dataset.priors.with_defaults(starts),
        coordinates=Coordinates(
            origins, attenuations, projection[:, :-1], projection[:, -1], means
        ),
    )
