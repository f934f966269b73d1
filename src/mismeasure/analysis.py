"""One analysis: a formula and how to fit it, checked once and run on any number of tables."""

import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mismeasure import settings
from mismeasure.engine.base import Status
from mismeasure.engine.batching import keys_for
from mismeasure.errors import DataWarning, InputError
from mismeasure.estimators.base import Method, Settings
from mismeasure.estimators.bayes import BAYES, SAMPLERS
from mismeasure.estimators.calibration import CALIBRATION
from mismeasure.estimators.maximum_likelihood import ML
from mismeasure.estimators.plain import NAIVE
from mismeasure.estimators.simex import SIMEX, SimexOptions
from mismeasure.inputs.events import eventless_groups
from mismeasure.inputs.formula import Formula, parse_formula
from mismeasure.inputs.priors import as_mapping, only_fixed
from mismeasure.inputs.problem import Problem, build_problem
from mismeasure.inputs.table import Table
from mismeasure.results.tables import stack

METHODS = {"naive": NAIVE, "calibration": CALIBRATION, "simex": SIMEX, "ml": ML, "bayes": BAYES}


class Outcome(NamedTuple):
    """Every group's results, in the order of the table's labels."""

    parameters: list[str]
    statistics: tuple[str, ...]
    summary: np.ndarray  # (group, parameter, statistic)
    status: np.ndarray  # as text
    details: Any  # what else a single fit's results need
    draws: np.ndarray | None = None  # of objects: each group's (parameter, chain, draw), if kept

    def stacked(self, by: str, labels: Iterable[Any]) -> pd.DataFrame:
        return stack(by, labels, self.parameters, self.statistics, self.summary, self.status)


@dataclasses.dataclass(frozen=True)
class Analysis:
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
    ) -> "Analysis":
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

    def keeping_draws(self) -> "Analysis":
        run = dataclasses.replace(self.settings.run, keep_draws=True)
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, run=run))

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

    def solve(self, problem: Problem, seed: Any) -> Outcome:
        table, parameters = problem.table, problem.parameters(self.method.roles)
        if not parameters:
            raise InputError("`priors` fixes every parameter, so there is nothing to estimate.")
        keys = keys_for(seed, table.labels)
        summary = np.full((len(keys), len(parameters), len(self.method.statistics)), np.nan)
        status, details = np.empty(len(keys), object), None
        draws = np.empty(len(keys), object) if self.method is BAYES else None
        for group, fault in table.faults.items():
            status[group] = f"bad input: {fault}"
        for groups, sample in problem.batches:
            found = self.method.estimate(
                problem.layout.structure, sample, keys[groups], self.settings
            )
            summary[groups], details = found.summary, found.details
            status[groups] = [str(Status(code)) for code in found.status]
            if draws is not None:
                draws[groups] = found.draws
        return Outcome(parameters, self.method.statistics, summary, status, details, draws)


def warn_of(notes: Iterable[str], depth: int = 3) -> None:
    for note in notes:
        warnings.warn(note, DataWarning, stacklevel=depth)
