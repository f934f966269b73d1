"""A study's design: which analyses see which data sets, and the work of one chunk of them."""

import dataclasses
import numbers
import pkgutil
from collections.abc import Callable, Mapping
from typing import NamedTuple

import pandas as pd

from mismeasure.engine.compiling import ONE_AT_A_TIME
from mismeasure.errors import InputError
from mismeasure.posterior.analysis import Analysis, Replicates
from mismeasure.studies.scenarios import (
    DIGEST_COLUMN,
    ESTIMATE_COLUMNS,
    Scenario,
    canonical,
    identify,
)
from mismeasure.studies.simulation import Simulation, digest

ANALYSES = {
    "model": "custom.sampling:ModelAnalysis",
    "value": "trajectories.fitting:KineticsAnalysis",
    "formula": "regression.analysis:RegressionAnalysis",
}
Arguments = Mapping[str, object]


class Chunk(NamedTuple):
    scenario: int
    start: int
    stop: int

    @property
    def replicates(self) -> range:
        return range(self.start, self.stop)


def analysis_of(arguments: Arguments) -> Analysis:
    """The kind of analysis whose first argument this is, with the others checked."""
    kinds = [key for key in ANALYSES if isinstance(arguments, Mapping) and key in arguments]
    if not kinds:
        raise InputError(
            "An analysis is a dict of the arguments of fit (with 'formula'), of kinetics (with "
            f"'value') or of sample (with 'model'), not {arguments!r}."
        )
    try:
        with ONE_AT_A_TIME:
            return pkgutil.resolve_name(f"mismeasure.{ANALYSES[kinds[0]]}").of(**arguments)
    except TypeError as error:
        raise InputError(f"An analysis has an argument that cannot be used: {error}.") from error


@dataclasses.dataclass(frozen=True)
class Design:
    """A study with its scenarios spelled out, and a seed."""

    simulate: Callable[..., Replicates]
    scenarios: list[Scenario]
    analyses: list[dict[str, Arguments]]  # by scenario
    truths: list[dict[str, float]]
    seed: int

    @property
    def columns(self) -> list[str]:
        return [*self.scenarios[0], *ESTIMATE_COLUMNS]

    def labels(self, scenario: int) -> dict[str, object]:
        """A scenario's values as table cells. A setting with values of mixed kinds becomes text."""
        labels = {}
        for name, value in self.scenarios[scenario].items():
            kinds = {type(canonical(each[name])) for each in self.scenarios}
            if kinds == {float}:
                whole = all(isinstance(each[name], numbers.Integral) for each in self.scenarios)
                labels[name] = value if whole else canonical(value)
            else:
                labels[name] = value if kinds == {bool} else str(getattr(value, "__name__", value))
        return labels

    def simulation(self, scenario: int) -> Simulation[Replicates]:
        return Simulation(self.simulate, self.scenarios[scenario], self.seed)

    def data(self, chunk: Chunk) -> Replicates:
        return self.simulation(chunk.scenario).draw(chunk.replicates)

    def fit(self, chunk: Chunk, name: str, data: Replicates) -> pd.DataFrame:
        """One analysis's estimates from the chunk's data."""
        scenario = self.scenarios[chunk.scenario]
        try:
            found = analysis_of(self.analyses[chunk.scenario][name]).fit_replicates(
                data, chunk.replicates, f"{self.seed}/{identify(scenario)}/{name}"
            )
        except InputError as error:
            raise InputError(f"In the analysis {name!r} of {scenario}: {error}") from error
        return found.stacked("replicate", chunk.replicates).assign(analysis=name)

    def run(self, chunk: Chunk) -> pd.DataFrame:
        """Every analysis's estimates, with the digest of the chunk's data in the first row."""
        data, names = self.data(chunk), list(self.analyses[chunk.scenario])
        # Neighbouring chunks go in opposite orders, so that their threads compile different code.
        order = names[:: -1 if chunk.scenario % 2 else 1]
        tables = {name: self.fit(chunk, name, data) for name in order}
        table = pd.concat([tables[name] for name in names], ignore_index=True)
        truth = table["parameter"].map(self.truths[chunk.scenario]).astype(float)
        table = table.assign(truth=truth).reindex(columns=self.columns)
        cells = pd.Series([digest(data).astype("<f8").tobytes()], dtype=object)
        return table.assign(**self.labels(chunk.scenario), **{DIGEST_COLUMN: cells})
