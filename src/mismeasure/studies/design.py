"""A study's design: which analyses see which data sets, and the work of one chunk of them."""

import dataclasses
import functools
import math
import numbers
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
import pyarrow as pa

from mismeasure.engine.batching import fetch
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
MOST_EXAMPLES, EXAMPLE_NUMBERS = 8, 50_000  # they are kept, so large data sets give fewer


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
    _ready: dict[tuple[int, str], Analysis] = dataclasses.field(default_factory=dict)

    def __reduce__(self) -> tuple[type, tuple]:
        """A worker traces and learns afresh."""
        return Design, (self.simulate, self.scenarios, self.analyses, self.truths, self.seed)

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

    @functools.cached_property
    def simulations(self) -> list[Simulation[Replicates]]:
        return [Simulation(self.simulate, scenario, self.seed) for scenario in self.scenarios]

    def data(self, chunk: Chunk) -> Replicates:
        return self.simulations[chunk.scenario].draw(chunk.replicates, stay=True)

    def _analysis(self, chunk: Chunk, name: str, data: Replicates) -> Analysis:
        """It learns from the scenario's first replicates, whichever chunk comes first."""
        if (chunk.scenario, name) not in self._ready:
            size = sum(each.size for each in jax.tree.leaves(data)) // len(chunk.replicates)
            count = min(MOST_EXAMPLES, math.ceil(EXAMPLE_NUMBERS / max(size, 1)))
            if chunk.start > 0 or chunk.stop < count:
                data = self.data(Chunk(chunk.scenario, 0, count))
            analysis = analysis_of(self.analyses[chunk.scenario][name])
            self._ready[chunk.scenario, name] = analysis.after(fetch(data, np.arange(count)))
        return self._ready[chunk.scenario, name]

    def fit(self, chunk: Chunk, name: str, data: Replicates) -> pa.Table:
        """One analysis's estimates from the chunk's data, by replicate and parameter."""
        scenario, truth = self.scenarios[chunk.scenario], self.truths[chunk.scenario]
        try:
            found = self._analysis(chunk, name, data).fit_replicates(
                data, chunk.replicates, f"{self.seed}/{identify(scenario)}/{name}"
            )
        except InputError as error:
            raise InputError(f"In the analysis {name!r} of {scenario}: {error}") from error
        dataset, parameter = np.nonzero(found.reported)
        every_row = np.zeros_like(dataset)
        figures = dict(zip(found.statistics, found.summary[found.reported].T, strict=True))
        figures["truth"] = np.array([truth.get(n, np.nan) for n in found.parameters])[parameter]
        columns = {key: spread([x], every_row) for key, x in self.labels(chunk.scenario).items()}
        columns |= {key: pa.array(x, from_pandas=True) for key, x in figures.items()}
        columns |= {
            "analysis": spread([name], every_row),
            "replicate": pa.array(chunk.start + dataset),
            "parameter": spread(found.parameters, parameter),
            "status": spread(found.status, dataset),
            "widened": spread(found.widened, dataset),
        }
        absent = pa.nulls(len(dataset), pa.float64())
        return pa.table({key: columns.get(key, absent) for key in self.columns})

    def run(self, chunk: Chunk) -> pa.Table:
        """Every analysis's estimates, with the digest of the chunk's data in the first row."""
        data, names = self.data(chunk), list(self.analyses[chunk.scenario])
        cell = pa.array([digest(data).astype("<f8").tobytes()])
        # Neighbouring chunks go in opposite orders, so that their threads compile different code.
        order = names[:: -1 if chunk.scenario % 2 else 1]
        tables = {name: self.fit(chunk, name, data) for name in order}
        table = pa.concat_tables([tables[name] for name in names]).unify_dictionaries()
        cells = pa.chunked_array([cell, pa.nulls(len(table) - 1, cell.type)])
        return table.append_column(DIGEST_COLUMN, cells)


def spread(values: Sequence[object] | np.ndarray, places: np.ndarray) -> pa.Array:
    """`values[places]`. Each text is held once, since copies would cost more than the figures."""
    cells = pa.array(values)
    return (cells.dictionary_encode() if pa.types.is_string(cells.type) else cells).take(places)
