"""A study's design: which analyses see which data sets, and the work of one chunk of them."""

import dataclasses
import functools
import importlib.metadata
import math
import numbers
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
import pyarrow as pa

from mismeasure.engine.batching import fetch
from mismeasure.engine.compiling import ONE_AT_A_TIME
from mismeasure.errors import InputError
from mismeasure.posterior.analysis import Analysis, Estimates, Replicates
from mismeasure.posterior.settings import checked_level
from mismeasure.regression.estimands import Estimands
from mismeasure.studies import derived
from mismeasure.studies.digests import digest
from mismeasure.studies.scenarios import (
    DIGEST_COLUMN,
    ESTIMATE_COLUMNS,
    RENAMED,
    Scenario,
    canonical,
    identify,
)
from mismeasure.studies.simulation import Simulation, Stack, simulation_of

ANALYSES = {
    "model": "custom.sampling:ModelAnalysis",
    "value": "trajectories.fitting:KineticsAnalysis",
    "formula": "regression.analysis:RegressionAnalysis",
    "estimator": "studies.own_estimators:OwnEstimator",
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


class Editions(NamedTuple):
    """The code that computed a chunk. Where it is the same still, nothing need be run to check."""

    simulator: str | None = None
    estimators: Mapping[str, str] = {}  # by analysis
    release: str | None = None  # of this package


@functools.cache
def _release() -> str:
    installed = importlib.metadata.distributions(name="mismeasure")
    return next((each.version for each in installed), "not installed")


def analysis_of(arguments: Arguments) -> Analysis:
    """The kind of analysis whose first argument this is, with the others checked."""
    kinds = [key for key in ANALYSES if isinstance(arguments, Mapping) and key in arguments]
    if not kinds:
        raise InputError(
            "An analysis is a dict of the arguments of fit (with 'formula'), of kinetics (with "
            "'value') or of sample (with 'model'), or {'estimator': function}, not "
            f"{arguments!r}."
        )
    kind, estimands = kinds[0], estimands_of(arguments)
    if estimands.functions and kind == "estimator":
        raise InputError("An estimator has no draws to 'derive' from. Return the estimand from it.")
    # A regression has draws, or their like, under every method, and derives its own estimands.
    own = {key: x for key, x in arguments.items() if key != "derive" or kind == "formula"}
    try:
        with ONE_AT_A_TIME:
            analysis = pkgutil.resolve_name(f"mismeasure.{ANALYSES[kind]}").of(**own)
        is_whole = "derive" in own or not estimands.functions
        return analysis if is_whole else derived.FromDraws(analysis, estimands)
    except TypeError as error:
        raise InputError(f"An analysis has an argument that cannot be used: {error}.") from error


def level_of(arguments: Arguments) -> float:
    return checked_level(arguments.get("level", 0.95))


def estimands_of(arguments: Arguments) -> Estimands:
    return Estimands.of(arguments.get("derive"), level_of(arguments))


def _fault(name: str, figures: np.ndarray) -> str:
    """Why a user's figures cannot be used."""
    for statistic, figure in zip(("estimate", "SD", "interval", "interval"), figures, strict=True):
        if not np.isfinite(figure):
            return f"failed: the {statistic} of {name} is not finite"
    if figures[1] < 0:
        return f"failed: the SD of {name} is negative"
    return f"failed: the interval of {name} ends before it starts"


def _statuses(found: Estimates, unchecked: Iterable[str]) -> np.ndarray:
    """By data set and parameter: what a user's code made of one fails by itself."""
    status = np.repeat(found.status[:, None], len(found.parameters), axis=1)
    for name in unchecked:
        place = found.parameters.index(name)
        figures = found.summary[:, place, :4]
        is_sound = np.isfinite(figures).all(1) & (figures[:, 1] >= 0)
        for i in np.flatnonzero(~(is_sound & (figures[:, 2] <= figures[:, 3]))):
            if status[i, place] == "ok":
                status[i, place] = _fault(name, figures[i])
    return status[found.reported]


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
        return [*(RENAMED.get(name, name) for name in self.scenarios[0]), *ESTIMATE_COLUMNS]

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
    def simulations(self) -> list[Simulation]:
        return [simulation_of(self.simulate, scenario, self.seed) for scenario in self.scenarios]

    @functools.cached_property
    def editions(self) -> list[Editions]:
        """By scenario."""
        return [
            Editions(
                simulation.edition(),
                {n: e for n, given in analyses.items() if (e := analysis_of(given).edition())},
                _release(),
            )
            for simulation, analyses in zip(self.simulations, self.analyses, strict=True)
        ]

    def data(self, chunk: Chunk) -> list[Stack]:
        return self.simulations[chunk.scenario].stacks(chunk.replicates, stay=True)

    def _analysis(self, scenario: int, name: str, stack: Stack) -> Analysis:
        """It learns from the scenario's first replicates, whichever chunk comes first."""
        if (scenario, name) not in self._ready:
            if stack.replicates.start > 0 or len(stack.replicates) < MOST_EXAMPLES:
                stack = self.data(Chunk(scenario, 0, MOST_EXAMPLES))[0]
            size = sum(each.size for each in jax.tree.leaves(stack.data)) // len(stack.replicates)
            count = min(MOST_EXAMPLES, math.ceil(EXAMPLE_NUMBERS / max(size, 1)))
            examples = fetch(stack.data, np.arange(min(count, len(stack.replicates))))
            analysis = analysis_of(self.analyses[scenario][name]).after(examples)
            self._ready.setdefault((scenario, name), analysis)
        return self._ready[scenario, name]

    def fit(self, scenario: int, name: str, stacks: list[Stack]) -> pa.Table:
        """One analysis's estimates from these data, by replicate and parameter."""
        settings = self.scenarios[scenario]
        try:
            analysis = self._analysis(scenario, name, stacks[0])
            found = [
                analysis.fit_replicates(data, numbers, f"{self.seed}/{identify(settings)}/{name}")
                for numbers, data in stacks
            ]
        except InputError as error:
            raise InputError(f"In the analysis {name!r} of {settings}: {error}") from error
        tables = [
            self._table(scenario, name, stack.replicates.start, own)
            for stack, own in zip(stacks, found, strict=True)
        ]
        return pa.concat_tables(tables).unify_dictionaries().combine_chunks()

    def _table(self, scenario: int, name: str, start: int, found: Estimates) -> pa.Table:
        truth, arguments = self.truths[scenario], self.analyses[scenario][name]
        if not found.parameters:  # it has only ever failed, which must still be counted
            blank = Estimates.blank(len(found.status), list(truth), found.statistics)
            found = dataclasses.replace(blank, status=found.status)
        dataset, parameter = np.nonzero(found.reported)
        unchecked = estimands_of(arguments).functions.keys() & set(found.parameters)
        status = _statuses(found, found.parameters if "estimator" in arguments else unchecked)
        every_row = np.zeros_like(dataset)
        figures = dict(zip(found.statistics, found.summary[found.reported].T, strict=True))
        figures["truth"] = np.array([truth.get(n, np.nan) for n in found.parameters])[parameter]
        columns = {
            RENAMED.get(key, key): spread([x], every_row)
            for key, x in self.labels(scenario).items()
        }
        columns |= {key: pa.array(x, from_pandas=True) for key, x in figures.items()}
        columns |= {
            "analysis": spread([name], every_row),
            "replicate": pa.array(start + dataset),
            "parameter": spread(found.parameters, parameter),
            "status": pa.array(status, pa.string()).dictionary_encode(),
            "widened": spread(found.widened, dataset),
        }
        absent = pa.nulls(len(dataset), pa.float64())
        return pa.table({key: columns.get(key, absent) for key in self.columns})

    def run(self, chunk: Chunk) -> pa.Table:
        """Every analysis's estimates, with the digest of the chunk's data in the first row."""
        data, names = self.data(chunk), list(self.analyses[chunk.scenario])
        digests = np.concatenate([digest(stack.data) for stack in data])
        cell = pa.array([digests.astype("<f8").tobytes()])
        # Neighbouring chunks go in opposite orders, so that their threads compile different code.
        order = names[:: -1 if chunk.scenario % 2 else 1]
        tables = {name: self.fit(chunk.scenario, name, data) for name in order}
        table = pa.concat_tables([tables[name] for name in names]).unify_dictionaries()
        cells = pa.chunked_array([cell, pa.nulls(len(table) - 1, cell.type)])
        return table.append_column(DIGEST_COLUMN, cells)


def spread(values: Sequence[object] | np.ndarray, places: np.ndarray) -> pa.Array:
    """`values[places]`. Each text is held once, since copies would cost more than the figures."""
    cells = pa.array(values)
    return (cells.dictionary_encode() if pa.types.is_string(cells.type) else cells).take(places)
