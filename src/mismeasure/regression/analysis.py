"""One analysis: a formula and how to fit it, checked once and run on any number of tables."""

import dataclasses
from typing import Any

from mismeasure.engine.batching import keys_for
from mismeasure.engine.compiling import ONE_AT_A_TIME
from mismeasure.errors import InputError
from mismeasure.posterior import settings
from mismeasure.posterior.analysis import Analysis, Estimates, Replicates
from mismeasure.posterior.prior_text import as_mapping
from mismeasure.regression.estimators.base import Method, Settings
from mismeasure.regression.estimators.bayes import BAYES, SAMPLERS
from mismeasure.regression.estimators.calibration import CALIBRATION
from mismeasure.regression.estimators.maximum_likelihood import ML
from mismeasure.regression.estimators.naive import NAIVE
from mismeasure.regression.estimators.simex import SIMEX, SimexOptions
from mismeasure.regression.formula.events import eventless_groups
from mismeasure.regression.formula.parser import Formula, parse_formula
from mismeasure.regression.formula.priors import only_fixed
from mismeasure.regression.formula.problem import Problem, build_problem
from mismeasure.tables.table import Table, replicates_table

METHODS = {"naive": NAIVE, "calibration": CALIBRATION, "simex": SIMEX, "ml": ML, "bayes": BAYES}


@dataclasses.dataclass(frozen=True)
class RegressionAnalysis(Analysis):
    formula: Formula
    family: str | None
    method_name: str
    priors: Any
    effects: str
    settings: Settings

    @classmethod
    def of(
        cls,
        formula: str,
        *,
        family: str | None = None,
        method: str = "bayes",
        sampler: str = "auto",
        priors: Any = None,
        effects: str = "time",
        exposure: str | None = None,
        options: Any = None,
        ess: int = 1000,
        draws: int | None = None,
        warmup: int | None = None,
        chains: int | None = None,
        alone: bool = False,
    ) -> "RegressionAnalysis":
        parsed = parse_formula(formula, exposure)
        settings.one_of("method", method, METHODS)
        settings.one_of("sampler", sampler, SAMPLERS)
        if method == "simex":
            options = settings.as_record(options, SimexOptions)
        elif options:
            raise InputError(f"method={method!r} takes no options. They are for method='simex'.")
        if method in ("simex", "calibration") and not parsed.latent_names:
            raise InputError(f"method={method!r} corrects an me() or mc() term, and there is none.")
        run = settings.make_run(ess, draws, warmup, chains, alone=alone)
        return cls(
            parsed, family, method, as_mapping(priors), effects, Settings(sampler, run, options)
        )

    @property
    def method(self) -> Method:
        return METHODS[self.method_name]

    @property
    def columns(self) -> list[str]:
        return self.formula.columns

    def keeping_draws(self) -> "RegressionAnalysis":
        run = dataclasses.replace(self.settings.run, keep_draws=True)
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, run=run))

    def fit_replicates(
        self, data: Replicates, replicates: range, seed: str, keep_draws: bool = False
    ) -> Estimates:
        with ONE_AT_A_TIME:
            problem = self.pose(replicates_table(data, replicates, self.columns))
        return (self.keeping_draws() if keep_draws else self).solve(problem, seed)[0]

    def pose(self, table: Table) -> Problem:
        return build_problem(
            self.formula, table, self.family, self.effects, self.priors, self.method_name
        )

    def notes(self, problem: Problem) -> list[str]:
        """What the user should know was left out."""
        notes = problem.notes + eventless_groups(problem, self.method is BAYES)
        unused = ", ".join(sorted(self.priors.keys() - only_fixed(self.priors).keys()))
        if unused and self.method is not BAYES:
            notes.append(f"method={self.method_name!r} does not use the priors on {unused}.")
        return notes

    def solve(self, problem: Problem, seed: Any) -> tuple[Estimates, Any]:
        table, parameters = problem.table, problem.parameters(self.method.roles)
        if not parameters:
            raise InputError("`priors` fixes every parameter, so there is nothing to estimate.")
        keys = keys_for(seed, table.labels)
        estimates = Estimates.blank(len(keys), parameters, self.method.statistics, table.faults)
        details = None
        for groups, sample in problem.batches:
            found = self.method.estimate(
                problem.layout.structure, sample, keys[groups], self.settings
            )
            estimates.record(groups, parameters, found.summary, found.status, found.draws)
            details = found.details
        return estimates, details
