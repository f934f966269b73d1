"""One analysis: a formula and how to fit it, checked once and run on any number of tables."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from mismeasure.engine.batching import concatenate, keys_for, take
from mismeasure.engine.compiling import ONE_AT_A_TIME
from mismeasure.errors import InputError
from mismeasure.posterior import settings
from mismeasure.posterior.analysis import Analysis, Estimates, Replicates
from mismeasure.posterior.prior_text import as_mapping, read_prior
from mismeasure.regression.estimators import METHODS
from mismeasure.regression.estimators.base import Estimate, Estimator
from mismeasure.regression.estimators.bayes import SAMPLERS
from mismeasure.regression.formula.encoded import Encoded, encode
from mismeasure.regression.formula.events import eventless_groups
from mismeasure.regression.formula.padding import Batch
from mismeasure.regression.formula.parser import Formula, parse_formula
from mismeasure.regression.formula.priors import GivenPriors, only_fixed
from mismeasure.regression.review import Chooser, Review
from mismeasure.tables.table import Table, replicates_table


@dataclasses.dataclass(frozen=True)
class RegressionAnalysis(Analysis):
    formula: Formula
    family: str | None
    effects: str
    priors: GivenPriors
    estimator: Estimator
    as_written: bool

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
        ess: int = 1000,
        draws: int | None = None,
        warmup: int | None = None,
        chains: int | None = None,
        alone: bool = False,
    ) -> "RegressionAnalysis":
        estimator = METHODS[settings.one_of("method", method, METHODS)](
            settings.make_run(ess, draws, warmup, chains, alone=alone),
            settings.one_of("sampler", sampler, SAMPLERS),
        )
        return cls(
            parse_formula(formula, exposure),
            family,
            settings.one_of("effects", effects, ("time", "hazard")),
            {key: read_prior(key, value) for key, value in as_mapping(priors).items()},
            estimator.with_options(options),
            settings.flag("as_written", as_written),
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

    def fit_replicates(
        self, data: Replicates, replicates: range, seed: str, keep_draws: bool = False
    ) -> Estimates:
        run = dataclasses.replace(self.estimator.run, keep_draws=keep_draws)
        own = dataclasses.replace(
            self,
            estimator=dataclasses.replace(self.estimator, run=run),
            as_written=self.as_written or keep_draws,  # a check of calibration is of one model
        )
        # Terms that learn from the data, as knots do, learn from each replicate by itself.
        step = 1 if self.formula.learns else len(replicates)
        pieces = (slice(first, first + step) for first in range(0, len(replicates), step))
        tables = (replicates_table(take(data, s), replicates[s], self.columns) for s in pieces)
        return own.solve(list(map(own.encode, tables)), seed).estimates

    def departure(self, format_version: int) -> str | None:
        if format_version > 1:
            return None
        if self.formula.learns:
            return "Knots and scalings are now learnt from each replicate. Use a new folder."
        calibrated = any(term.part().uses_covariates for term in self.formula.measured)
        if calibrated and self.formula.covariates and self.estimator.models_error:
            return "Calibrated error now depends on the covariates. Use a new folder."
        if not self.as_written:
            return "Fits now test their assumptions. To fit as before, add as_written=True."
        return None

    def solve(self, tables: Sequence[Encoded], seed: int | str) -> "Solved":
        """Every group of each table in turn."""
        firsts = np.cumsum([0, *(len(each.table.labels) for each in tables)])
        keys = keys_for(seed, [label for each in tables for label in each.table.labels])
        faults = {
            first + group: fault
            for first, each in zip(firsts, tables, strict=False)
            for group, fault in each.table.faults.items()
        }
        estimates = Estimates.blank(
            len(keys), self._parameters(tables[0]), self.estimator.statistics, faults
        )
        reviews = [
            (first, r)
            for first, each in zip(firsts, tables, strict=False)
            for r in self.choose(each)
        ]
        found = None
        for encoded, (groups, datasets) in _merged(reviews):
            found = self.estimator.estimate(encoded.structure, datasets, keys[groups])
            shown = encoded.structure.shown(
                datasets.priors, self.estimator.slots(encoded.structure)
            )
            estimates.record(
                groups, self._parameters(encoded), found.summary[:, shown], found.status
            )
            if self.estimator.run.keep_draws and found.posterior:
                for group, draws in zip(groups, found.posterior.draws, strict=True):
                    estimates.draws[group] = None if draws is None else draws[shown]
        for first, review in reviews:
            review.conclude(functools.partial(estimates.of, first + review.batch.groups))
            estimates.widened[first + review.batch.groups] = "; ".join(review.widened)
            for group, complaint in review.misfits.items():
                estimates.status[first + group] = f"misfit: {complaint}"
        return Solved(estimates, [review for _, review in reviews], found)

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


def _merged(reviews: Iterable[tuple[int, Review]]) -> Iterator[tuple[Encoded, Batch]]:
    """The batches, with their groups numbered from each table's first, and joined where alike."""
    alike: dict[object, tuple[Encoded, list[Batch]]] = {}
    for first, review in reviews:
        encoded, (groups, datasets) = review.encoded, review.batch
        leaves, form = jax.tree.flatten(datasets)
        key = encoded.structure, *encoded.parameters(), form, *(x.shape[1:] for x in leaves)
        alike.setdefault(key, (encoded, []))[1].append(Batch(first + groups, datasets))
    return ((encoded, concatenate(batches)) for encoded, batches in alike.values())
