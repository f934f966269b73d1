"""A quick look at one data set, by moments and one plain fit, on which assumptions are tested."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import Support, Values
from mismeasure.regression import two_phase
from mismeasure.regression.assumptions.base import Assumption, Sequential, Test, centred
from mismeasure.regression.assumptions.readings import Errors
from mismeasure.regression.dataset import Dataset, mean_over
from mismeasure.regression.exposures.normal import LEAST_RELIABILITY
from mismeasure.regression.measurement.identification import SHARES
from mismeasure.regression.parts import COEFFICIENTS
from mismeasure.regression.preparation import first_guess
from mismeasure.regression.refitting import refitter_for
from mismeasure.regression.refitting.base import partial_derivative
from mismeasure.regression.structure import Structure


def examine(
    structure: Structure, assumptions: tuple[Assumption, ...], dataset: Dataset
) -> list[Test | None]:
    """A person's readings are looked at once, however many rows they have."""
    structure = dataclasses.replace(structure, effects=None)
    plain = dataset._replace(rows=dataset.rows._replace(weight=None, sampling=None))

    @functools.cache
    def examination(is_weighted: bool, once: bool) -> Examination:
        own = dataset if is_weighted else plain
        return Examination(structure, own.without(~own.rows.leads) if once else own)

    def test(assumption: Assumption) -> Test | None:
        rule = assumption.in_survey if dataset.rows.sampling else "unweighted"
        once = structure.is_shared and not assumption.of_every_row
        return (
            None if rule == "untested" else assumption.test(examination(rule == "weighted", once))
        )

    return list(map(test, assumptions))


def validation_weights(structure: Structure, dataset: Dataset) -> Array | None:
    """One over the chance of being validated on the rows that were, and 0 on the others."""
    if not (terms := [each.term for each in structure.errors if each.two_phase]):
        return None
    if structure.is_shared:
        dataset = dataset.without(~dataset.rows.leads)
    seen, rows = Examination(structure, dataset), dataset.rows
    validated = jnp.stack([seen.validation(term)[0] for term in terms]).all(axis=0)
    chances = two_phase.chances(rows, validated, seen.selection(terms[0]))
    weights = jnp.where(rows.used, validated / chances * mean_over(rows.used, validated), 1)
    return weights[rows.leader] if structure.is_shared else weights


class Moments(NamedTuple):
    """An `me` term's readings given the covariates."""

    seen: Array
    mean: Array
    residual: Array
    total: Array  # the residuals' variance
    signal: Array  # the true values' part of that
    error: Array  # each row's error variance
    expected: Array  # each row's true value, given its readings
    unseen: Array  # the most variance that this may leave, allowing for its slope's being too small


class NaiveFit(NamedTuple):
    """The outcome's regression on the expected true values."""

    seen: "Examination"
    values: Values
    design: Array  # whitened
    eta: Array
    weights: Array
    working: Array  # residuals, on the scale of η

    def effect(self, term: int, change: Array | None = None) -> Array:
        """What η gains from a change in a latent value; by default, from its readings."""
        latents, own = list(self.seen.latents), self.seen.term(term)
        before = self.seen.structure.design(self.seen.rows, latents)
        latents[term] = own.mean if change is None else own.expected + change
        gain = self.values[COEFFICIENTS] @ (
            self.seen.structure.design(self.seen.rows, latents) - before
        )
        return -gain if change is None else gain

    def regress(self, regressors: list[Array], response: Array, kept: Numbers = True) -> Sequential:
        """On a constant first. The sums of squares are in squared standard errors."""
        used = self.seen.rows.used & kept
        root = used * jnp.sqrt(self.weights)
        own = [root, *(root * centred(each, used) for each in regressors)]
        return Sequential.of(own, jnp.where(used, root * response, 0), used.sum())


class Examination:
    """Each figure is worked out when it is first asked for, so only those are compiled."""

    def __init__(self, structure: Structure, dataset: Dataset) -> None:
        self.structure, self.dataset = structure, dataset
        self.guess = first_guess(structure, dataset)
        self.rows = self.guess.dataset.rows
        self.term = functools.cache(self._moments)
        self.errors = functools.cache(functools.partial(Errors.of, self))
        self._kept: dict[object, Any] = {}

    def once(self, key: object, work_out: Callable[[], Any]) -> Any:
        """For what several tests share."""
        if key not in self._kept:
            self._kept[key] = work_out()
        return self._kept[key]

    def covariates(self, among: Array) -> list[Array]:
        """Centred on these rows, and zero on any that lacks them."""
        if self.dataset.described is not None:
            among &= self.dataset.described
        columns = [self.rows.columns[column] for column in self.structure.covariates]
        return [jnp.where(_varies(each, among), centred(each, among), 0) for each in columns]

    @functools.cached_property
    def score(self) -> Array:
        """The outcome as one bounded number in SDs: its score under a model with no terms."""
        outcome, rows = self.structure.outcome, self.rows
        if self.structure.outcome_error:  # as read, since validation may have followed that
            rows = rows._replace(response=self.dataset.rows.response)
        if (score := outcome.ranking(rows)) is None:
            guess = outcome.guess(rows.response, rows.used)
            values = {slot: own.value for slot, own in outcome.starts(guess, guess.unit).items()}
            eta = jnp.full(len(rows.used), outcome.per_location(values) * guess.centre)
            if rows.offset is not None:
                eta += centred(rows.offset, rows.used)
            score = partial_derivative(outcome.log_density, 2)(values, rows.response, eta)
        score = centred(score, rows.used)
        score /= jnp.sqrt(mean_over(rows.used, score**2))
        return score if outcome.is_binary else jnp.clip(score, -3, 3)

    def validation(self, term: int) -> tuple[Array, Array]:
        """Which rows have a term's true value, and its readings as recorded."""
        if term < len(self.dataset.replicates):
            own = self.dataset.replicates[term]
            known, reading = own.validated | (own.is_read & (own.unit == 0)), own.recorded
        else:
            own_categories = self.structure.discrete_error(term).of(self.dataset.rows)
            known, reading = own_categories.truth >= 0, jnp.nan_to_num(own_categories.reading)
        return known, reading * (not self.structure.errors[term].is_exact)

    def selection(self, term: int) -> list[Array]:
        """What a row's being validated may follow. The last three columns hold the outcome."""
        used = self.rows.used
        reading = centred(self.validation(term)[1], used)
        given = [reading, jnp.abs(reading), self.score, jnp.abs(self.score), reading * self.score]
        return [*self.covariates(used), *(centred(each, used) for each in given)]

    def _moments(self, term: int) -> Moments:
        part, exposure = self.structure.measurements[term], self.structure.exposure
        proxy, readings = self.guess.proxies[term], self.rows.readings[term]
        variance, df = proxy.error_variance, self.guess.evidence[term].df.sum()
        most = jnp.where(df > 0, variance * (1 + 3 * jnp.sqrt(2 / df)), jnp.inf)
        if (stated := part.stated_sds(self.dataset)) is not None:
            usual, high = jnp.interp(jnp.array([0.5, 0.99]), SHARES, stated) ** 2
            is_known = (df == 0) | self.dataset.priors.limits[part.sd].are(Support.FIXED).all()
            variance, most = jnp.where(is_known, usual, variance), jnp.where(is_known, high, most)
        inexact = proxy.seen & (readings.noise > 0)
        noise = (
            proxy.noise
            * readings.noise
            / jnp.where(inexact.any(), mean_over(inexact, readings.noise), 1)
        )
        noise, mean = (
            noise * proxy.seen,
            jnp.full_like(proxy.value, mean_over(proxy.seen, proxy.value)),
        )
        if term in exposure.modelled:
            mean = self.guess.starts[exposure.mean(term)].value @ exposure.design.of(
                self.rows.columns
            )
        residual = jnp.where(proxy.seen, proxy.value - mean, 0)
        total, typical = mean_over(proxy.seen, residual**2), mean_over(proxy.seen, noise)
        if term not in exposure.modelled:
            unseen = jnp.where(most < jnp.inf, most, total) * noise
            return Moments(
                proxy.seen, mean, residual, total, total, variance * noise, proxy.value, unseen
            )

        def given(variance: Array, floor: float) -> tuple[Array, Array, Array]:
            signal = jnp.maximum(total - typical * jnp.minimum(variance, 1e100), floor * total)
            error = noise * (total - signal) / jnp.where(typical > 0, typical, 1)
            return signal, error, readings.seen * signal / (signal + error)

        signal, error, reliability = given(variance, LEAST_RELIABILITY)
        least, _, lowest = given(most, LEAST_RELIABILITY / 2)
        expected = mean + jnp.where(readings.seen, reliability, 1) * residual
        unseen = jnp.where(readings.seen, least, total) * (1 - lowest) * (signal / least) ** 2
        return Moments(proxy.seen, mean, residual, total, signal, error, expected, unseen)

    @property
    def latents(self) -> list[Array]:
        return [self.term(part.term).expected for part in self.structure.measurements]

    @functools.cached_property
    def naive(self) -> NaiveFit:
        structure, rows = self.structure, self.rows
        design = structure.design(rows, self.latents)
        simpler = dataclasses.replace(structure, outcome=structure.outcome.simplified())
        refitter = refitter_for(simpler, self.guess.dataset, design)
        white = refitter.whiten(design)
        position, _, converged = refitter.solve(white, refitter.start, tolerance=1e-3)
        # With no finite estimate there is nothing to test against, and the fit itself will say so.
        values = refitter.values(jnp.where(converged, position, jnp.nan))
        eta = values[COEFFICIENTS] @ design + (0 if rows.offset is None else rows.offset)
        slope, weights = refitter.working(values, eta)
        weights = jnp.maximum(weights, 1e-100)
        return NaiveFit(self, values, refitter.in_row_order(white), eta, weights, slope / weights)

    @functools.cached_property
    def unseen(self) -> Array:
        """The most variance that each row's η may have given its readings."""
        naive, total = self.naive, jnp.zeros(len(self.rows.used))
        for part in self.structure.latent:
            own, step = self.term(part.term), 1e-3 * jnp.sqrt(self.term(part.term).total)
            z = jnp.sqrt(
                naive.regress([naive.effect(part.term)], naive.effect(part.term)).squares[1]
            )
            total += (naive.effect(part.term, step) / step * (1 + 2 / z)) ** 2 * own.unseen
        rows = self.dataset.rows
        for error, exposure in self.structure.discrete:
            state, etas = [jnp.nan_to_num(each.best()) for each in rows.categories], []
            for category in range(error.size) if exposure else ():
                own_rows = self.structure.given(
                    rows, [*state[: error.place], category, *state[error.place + 1 :]]
                )
                design = self.structure.design(own_rows, self.latents)
                etas.append(naive.values[COEFFICIENTS] @ design)
            if etas:  # a coefficient is too small by about Youden's index, taken to be 0.6 at least
                total += ~(error.of(rows).truth >= 0) * jnp.ptp(jnp.stack(etas), axis=0) ** 2 * 0.4
        return 1.3 * total


def _varies(values: Array, used: Array) -> Array:
    return jnp.max(values, where=used, initial=-jnp.inf) > jnp.min(
        values, where=used, initial=jnp.inf
    )
