"""One analysis: a formula and how to fit it, checked once and run on any number of tables."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np

from mismeasure.engine.batching import batch_size, concatenate, fetch, keys_for, take, to_host
from mismeasure.engine.compiling import ONE_AT_A_TIME
from mismeasure.errors import InputError
from mismeasure.posterior import settings
from mismeasure.posterior.analysis import Analysis, Estimates, Replicates
from mismeasure.posterior.prior_text import as_mapping, read_prior
from mismeasure.regression.estimands import Estimand, Estimands
from mismeasure.regression.estimators import METHODS, wald
from mismeasure.regression.estimators.base import Estimate, Estimator
from mismeasure.regression.estimators.bayes import SAMPLERS
from mismeasure.regression.formula.encoded import Encoded, encode
from mismeasure.regression.formula.events import eventless_groups
from mismeasure.regression.formula.padding import Batch
from mismeasure.regression.formula.parser import Formula, Roles, parse_formula
from mismeasure.regression.formula.priors import GivenPriors, only_fixed
from mismeasure.regression.formula.regular import encode_regular, goes_by_row
from mismeasure.regression.measurement.misclassified import ROLES
from mismeasure.regression.review import Chooser, Review
from mismeasure.tables.table import Table, as_columns, replicates_table


@dataclasses.dataclass(frozen=True)
class RegressionAnalysis(Analysis):
    formula: Formula
    family: str | None
    effects: str
    priors: GivenPriors
    estimator: Estimator
    as_written: bool
    estimands: Estimands
    example: Encoded | None = None  # a study's first replicates, if the rest can follow them

    @classmethod
    def of(
        cls,
        formula: str,
        *,
        family: str | None = None,
        method: str = "bayes",
        sampler: str = "auto",
        priors: Mapping[str, object] | None = None,
        effects: str = "time",
        exposure: str | None = None,
        options: object = None,
        as_written: bool = False,
        id: str | None = None,
        counts: str | None = None,
        weights: str | None = None,
        cluster: str | None = None,
        strata: str | None = None,
        level: float = 0.95,
        derive: Mapping[str, Estimand] | None = None,
        ess: int = 1000,
        draws: int | None = None,
        warmup: int | None = None,
        chains: int | None = None,
        alone: bool = False,
    ) -> "RegressionAnalysis":
        estimator = METHODS[settings.one_of("method", method, METHODS)](
            settings.make_run(ess, draws, warmup, chains, alone=alone, level=level),
            settings.one_of("sampler", sampler, SAMPLERS),
        )
        return cls(
            parse_formula(formula, exposure, Roles(id, counts, weights, cluster, strata)),
            family,
            settings.one_of("effects", effects, ("time", "hazard")),
            {key: read_prior(key, value) for key, value in as_mapping(priors).items()},
            estimator.with_options(options),
            settings.flag("as_written", as_written),
            Estimands.of(derive, estimator.run.level),
        )

    @property
    def columns(self) -> list[str]:
        return self.formula.columns

    def by(self, method: str, options: object = None) -> "RegressionAnalysis":
        """The same model by another method, with only the priors that it uses."""
        estimator = METHODS[method](self.estimator.run, self.estimator.sampler)
        priors = self.priors if estimator.uses_priors else only_fixed(self.priors)
        return dataclasses.replace(self, estimator=estimator.with_options(options), priors=priors)

    def encode(self, table: Table, formula: Formula | None = None) -> Encoded:
        arguments = self.family, self.effects, self.priors, self.estimator
        with ONE_AT_A_TIME:
            return encode(formula or self.formula, table, *arguments)

    def notes(self, encoded: Encoded) -> list[str]:
        """What the user should know was left out."""
        notes = encoded.notes + eventless_groups(encoded, self.estimator.uses_priors)
        unused = ", ".join(sorted(self.priors.keys() - only_fixed(self.priors).keys()))
        if unused and not self.estimator.uses_priors:
            notes.append(f"method={self.estimator.name!r} does not use the priors on {unused}.")
        return notes

    def after(self, examples: Replicates) -> Self:
        if goes_by_row(self.formula):
            with contextlib.suppress(InputError):  # these few may lack what the rest have
                table = replicates_table(examples, range(batch_size(examples)), self.columns)
                return dataclasses.replace(self, example=self.encode(table))
        return self

    def fit_replicates(
        self, data: Replicates, replicates: range, seed: str, keep_draws: bool = False
    ) -> Estimates:
        own = dataclasses.replace(
            self,
            estimator=self.estimator.keeping_draws(keep_draws),
            as_written=self.as_written or keep_draws,  # a check of calibration is of one model
        )
        with jax.enable_x64(True):
            return own._sweep(as_columns(data), np.asarray(replicates), seed)

    def _sweep(self, data: Replicates, numbers: np.ndarray, seed: str) -> Estimates:
        """Regular replicates are fitted where they lie, and only the others visit the host."""

        def on_host(places: np.ndarray) -> Encoded:
            return self.encode(replicates_table(fetch(data, places), numbers[places], self.columns))

        everyone, example = np.arange(len(numbers)), self.example
        if example is None or not (batch := encode_regular(example, data, type(self.estimator))):
            # Terms that learn from the data, as knots do, learn from each replicate by itself.
            data, pieces = to_host(data), everyone[:, None] if self.formula.learns else [everyone]
            return self.solve([on_host(each) for each in pieces], seed).estimates

        keys, estimates = keys_for(seed, numbers.tolist()), self._blank(len(numbers), example)
        review = Review(example, batch, {})
        if not self.as_written:
            review = Review.of(example, batch, self.estimator)
        self._enter(estimates, keys, [(everyone, review)])
        fitted = np.isin(everyone, batch.groups)
        if (wanted := ~fitted | np.isin(everyone, review.refuted)).any():
            # Beside a sound replicate, those with nothing to fit do not get the table refused.
            places = np.union1d(everyone[wanted], batch.groups[:1])
            encoded = on_host(places)
            batches = (take(each, wanted[places[each.groups]]) for each in encoded.batches)
            encoded = dataclasses.replace(encoded, batches=[b for b in batches if len(b.groups)])
            estimates.refuse({places[group]: x for group, x in encoded.table.faults.items()})
            self._enter(estimates, keys, [(places, r) for r in self.choose(encoded)], fitted)
        return estimates

    def departure(self, format_version: int) -> str | None:
        if format_version > 1:
            return None
        if self.formula.learns:
            return "Knots and scalings are now learnt from each replicate. Use a new folder."
        calibrated = any(term.part().uses_covariates for term in self.formula.measured)
        if calibrated and self.formula.covariates and self.estimator.models_error:
            return "Calibrated error now depends on the covariates. Use a new folder."
        if any(
            key.startswith(ROLES) for key in self.priors.keys() - only_fixed(self.priors).keys()
        ):
            return "Priors on accuracy now keep it above chance. Use a new folder."
        if not self.as_written:
            return "Fits now test their assumptions. To fit as before, add as_written=True."
        return None

    def solve(self, tables: Sequence[Encoded], seed: int | str) -> "Solved":
        """Every group of each table in turn."""
        labels = [label for each in tables for label in each.table.labels]
        estimates, reviews, first = self._blank(len(labels), tables[0]), [], 0
        for encoded in tables:
            places = first + np.arange(len(encoded.table.labels))
            estimates.refuse({places[group]: x for group, x in encoded.table.faults.items()})
            reviews += [(places, review) for review in self.choose(encoded)]
            first += len(places)
        last = self._enter(estimates, keys_for(seed, labels), reviews)
        return Solved(estimates, [review for _, review in reviews], last)

    def _blank(self, count: int, encoded: Encoded) -> Estimates:
        names = [*self._parameters(encoded), *self.estimands.functions]
        return Estimates.blank(count, names, self.estimator.statistics)

    def _enter(
        self,
        estimates: Estimates,
        keys: np.ndarray,
        reviews: Sequence[tuple[np.ndarray, Review]],
        fitted: np.ndarray | None = None,
    ) -> Estimate | None:
        """Fit each review's groups, whose places it comes with, unless `fitted` as they are."""
        due, found, estimator = [], None, self.estimator
        if self.estimands.functions:
            estimator = estimator.keeping_draws(True)
        for places, review in reviews:
            batch = review.batch._replace(groups=places[review.batch.groups])
            if fitted is not None and not review.widened:
                batch = take(batch, ~fitted[batch.groups])
            due += [(review.encoded, batch)] * bool(len(batch.groups))
        for encoded, (groups, datasets) in _merged(due):
            found = estimator.estimate(
                encoded.structure.counting_units(datasets), datasets, keys[groups]
            )
            slots, names = estimator.slots(encoded.structure), self._parameters(encoded)
            shown = encoded.structure.shown(datasets.priors, slots)
            summary = found.summary[:, shown]
            if derived := self.estimands.functions:
                scales = wald.Scales.of(encoded.structure, take(datasets.priors, 0), slots)
                own = self.estimands.summarise(found, names, shown, scales)
                names, summary = [*names, *derived], np.hstack([summary, own])
            estimates.record(groups, names, summary, found.status)
            if self.estimator.run.keep_draws and found.posterior:
                for group, draws in zip(groups, found.posterior.draws, strict=True):
                    estimates.draws[group] = None if draws is None else draws[shown]
        for places, review in reviews:
            review.conclude(functools.partial(estimates.of, places[review.batch.groups]))
            estimates.widened[places[review.batch.groups]] = "; ".join(review.widened)
            for group, complaint in review.misfits.items():
                estimates.status[places[group]] = f"misfit: {complaint}"
        return found

    def choose(self, encoded: Encoded) -> Iterable[Review]:
        if self.as_written:
            return [Review(encoded, batch, {}) for batch in encoded.batches]
        return Chooser(self.estimator, self.encode, tuple(self.priors), bool(self.family)).choose(
            encoded
        )

    def _parameters(self, encoded: Encoded) -> list[str]:
        if names := encoded.parameters(self.estimator.slots(encoded.structure)):
            return names
        raise InputError("`priors` fixes every parameter, so there is nothing to estimate.")


class Solved(NamedTuple):
    estimates: Estimates
    reviews: list[Review]
    last: Estimate | None  # the last batch's, whole


def _merged(batches: Iterable[tuple[Encoded, Batch]]) -> Iterator[tuple[Encoded, Batch]]:
    """The batches, joined where they are alike."""
    alike: dict[object, tuple[Encoded, list[Batch]]] = {}
    for encoded, batch in batches:
        leaves, form = jax.tree.flatten(batch.datasets)
        key = encoded.structure, *encoded.parameters(), form, *(x.shape[1:] for x in leaves)
        alike.setdefault(key, (encoded, []))[1].append(batch)
    return ((encoded, concatenate(batches)) for encoded, batches in alike.values())
