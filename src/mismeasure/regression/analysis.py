"""One analysis: a formula and how to fit it, checked once and run on any number of tables."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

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
from mismeasure.tables.table import Table, replicates_table


@dataclasses.dataclass(frozen=True)
class RegressionAnalysis(Analysis):
    formula: Formula
    family: str | None
    effects: str
    priors: GivenPriors
    estimator: Estimator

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
        )

    @property
    def columns(self) -> list[str]:
        return self.formula.columns

    def by(self, method: str, options: object = None) -> "RegressionAnalysis":
        """The same model by another method, with only the priors that it uses."""
        estimator = METHODS[method](self.estimator.run, self.estimator.sampler)
        priors = self.priors if estimator.uses_priors else only_fixed(self.priors)
        return dataclasses.replace(self, estimator=estimator.with_options(options), priors=priors)

    def encode(self, table: Table) -> Encoded:
        with ONE_AT_A_TIME:
            return encode(
                self.formula, table, self.family, self.effects, self.priors, self.estimator
            )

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
        own = dataclasses.replace(self, estimator=dataclasses.replace(self.estimator, run=run))
        # Terms that learn from the data, as knots do, learn from each replicate by itself.
        step = 1 if self.formula.learns else len(replicates)
        pieces = (slice(first, first + step) for first in range(0, len(replicates), step))
        tables = (replicates_table(take(data, s), replicates[s], self.columns) for s in pieces)
        return own.solve(list(map(own.encode, tables)), seed)[0]

    def solve(
        self, tables: Sequence[Encoded], seed: int | str
    ) -> tuple[Estimates, Estimate | None]:
        """Every group of each table in turn, and the last batch's estimates whole."""
        firsts = np.cumsum([0, *(len(each.table.labels) for each in tables)])
        keys = keys_for(seed, [label for each in tables for label in each.table.labels])
        faults = {
            first + group: fault
            for first, each in zip(firsts, tables, strict=False)
            for group, fault in each.table.faults.items()
        }
        statistics, found = self.estimator.statistics, None
        estimates = Estimates.blank(len(keys), self._parameters(tables[0]), statistics, faults)
        for encoded, (groups, datasets) in _merged(tables, firsts):
            found = self.estimator.estimate(encoded.structure, datasets, keys[groups])
            draws = None if found.posterior is None else found.posterior.draws
            estimates.record(groups, self._parameters(encoded), found.summary, found.status, draws)
        return estimates, found

    def _parameters(self, encoded: Encoded) -> list[str]:
        if names := encoded.parameters(self.estimator.slots(encoded.structure)):
            return names
        raise InputError("`priors` fixes every parameter, so there is nothing to estimate.")


def _merged(tables: Sequence[Encoded], firsts: np.ndarray) -> Iterator[tuple[Encoded, Batch]]:
    """The tables' batches, with their groups numbered in turn, and joined where they are alike."""
    alike: dict[object, tuple[Encoded, list[Batch]]] = {}
    for first, encoded in zip(firsts, tables, strict=False):
        for groups, datasets in encoded.batches:
            leaves, form = jax.tree.flatten(datasets)
            key = encoded.structure, *encoded.parameters(), form, *(x.shape[1:] for x in leaves)
            alike.setdefault(key, (encoded, []))[1].append(Batch(first + groups, datasets))
    return ((encoded, concatenate(batches)) for encoded, batches in alike.values())
