"""A study's scenarios and analyses, and the work of one chunk of replicates."""

import dataclasses
import hashlib
import itertools
import json
import numbers
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from mismeasure.engine.batching import concatenate, keys_for, on_cpu, take, to_host
from mismeasure.engine.compiling import ONE_AT_A_TIME
from mismeasure.engine.diagnostics import STATISTICS
from mismeasure.errors import InputError
from mismeasure.posterior.analysis import Analysis

RESERVED = (
    *("analysis", "replicate", "parameter", "truth", "status", *STATISTICS),
    *("measure", "value", "n_used", "n_failed"),
)
ANALYSES = {
    "model": "custom.sampling:ModelAnalysis",
    "value": "trajectories.fitting:KineticsAnalysis",
    "formula": "regression.analysis:RegressionAnalysis",
}
Scenario = dict[str, Any]


class Chunk(NamedTuple):
    scenario: int
    start: int
    stop: int


def canonical(value: Any) -> Any:
    """As JSON holds it, and the same for equal values: 1 and 1.0, a list and a tuple."""
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, Mapping):
        return {str(key): canonical(each) for key, each in sorted(value.items())}
    if isinstance(value, list | tuple | range):
        return [canonical(each) for each in value]
    if hasattr(value, "tolist"):
        return canonical(value.tolist())
    if hasattr(value, "log_prob"):
        # Sorted, because NumPyro orders its leaves differently in each process.
        leaves = sorted(canonical(jax.tree.leaves(value)), key=str)
        named = {name: getattr(value, name, None) for name in value.arg_constraints}
        return [type(value).__name__, canonical(named), leaves]
    if dataclasses.is_dataclass(value):
        return canonical({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    if callable(value):
        return getattr(value, "__qualname__", type(value).__name__)
    raise InputError(f"A study cannot record {value!r}. Use numbers, text, lists or dicts.")


def identify(scenario: Scenario) -> str:
    return hashlib.blake2b(json.dumps(canonical(scenario)).encode(), digest_size=8).hexdigest()


def expand(settings: Mapping[str, Any]) -> list[Scenario]:
    """Every combination of the settings' values."""
    if not isinstance(settings, Mapping):
        raise InputError("`scenarios` must map each setting to its values, as in {'n': [50, 200]}.")
    values = {}
    for name, given in settings.items():
        if name in RESERVED:
            raise InputError(
                f"The setting {name!r} would clash with a column of the results. Rename it."
            )
        given = given.tolist() if hasattr(given, "tolist") else given
        values[name] = list(given) if isinstance(given, list | tuple | range) else [given]
        distinct = {json.dumps(canonical(each)) for each in values[name]}
        if not distinct or len(distinct) < len(values[name]):
            raise InputError(f"The setting {name!r} needs one or more values, each of them once.")
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


def simulate_replicates(
    simulate: Callable[..., Any], scenario: Scenario, seed: int, start: int, stop: int
) -> Any:
    """What `simulate` gives, stacked by replicate.

    It runs on whole blocks with fixed edges, so that not even its rounding depends on the range
    asked for, and without `jit`, so that a new scenario compiles nothing.
    """
    together = 32 if on_cpu() else 1024
    first, blocks = start - start % together, []
    for edge in range(first, stop, together):
        keys = keys_for(f"{seed}/{identify(scenario)}", range(edge, edge + together))
        with ONE_AT_A_TIME, jax.enable_x64(True):
            try:
                block = jax.vmap(lambda key: simulate(key, **scenario))(
                    jax.random.wrap_key_data(jnp.asarray(keys), impl="threefry2x32")
                )
            except (TypeError, IndexError) as error:
                raise InputError(
                    f"simulate(key, **{scenario}) must be a JAX function that returns arrays of "
                    f"fixed shapes: {str(error).splitlines()[0]}"
                ) from error
            blocks.append(to_host(block))
    return take(concatenate(blocks), slice(start - first, stop - first))


def analysis_of(arguments: Mapping[str, Any]) -> Analysis:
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

    simulate: Callable[..., Any]
    scenarios: list[Scenario]
    analyses: list[dict[str, Mapping[str, Any]]]  # by scenario
    truths: list[dict[str, float]]
    seed: int

    def labels(self, scenario: int) -> dict[str, Any]:
        """A scenario's values as table cells. A setting with values of mixed kinds becomes text."""
        labels = {}
        for name, value in self.scenarios[scenario].items():
            kinds = {type(canonical(each[name])) for each in self.scenarios}
            if kinds == {float}:
                whole = all(isinstance(each[name], numbers.Integral) for each in self.scenarios)
                labels[name] = value if whole else float(value)
            else:
                labels[name] = value if kinds == {bool} else str(getattr(value, "__name__", value))
        return labels

    def run(self, chunk: Chunk) -> pd.DataFrame:
        scenario, replicates = self.scenarios[chunk.scenario], range(chunk.start, chunk.stop)
        data = simulate_replicates(self.simulate, scenario, self.seed, chunk.start, chunk.stop)
        analyses, tables = self.analyses[chunk.scenario], {}
        # Neighbouring chunks go in opposite orders, so that their threads compile different code.
        for name, arguments in list(analyses.items())[:: -1 if chunk.scenario % 2 else 1]:
            try:
                outcome = analysis_of(arguments).fit_replicates(
                    data, replicates, f"{self.seed}/{identify(scenario)}/{name}"
                )
            except InputError as error:
                raise InputError(f"In the analysis {name!r} of {scenario}: {error}") from error
            tables[name] = outcome.stacked("replicate", replicates).assign(analysis=name)
        table = pd.concat([tables[name] for name in analyses], ignore_index=True)
        truth, known = self.truths[chunk.scenario], table["parameter"].unique()
        if not truth.keys() & set(known):
            raise InputError(
                f"`truth` names none of the parameters, which are: {', '.join(known)}."
            )
        table = table.assign(
            **self.labels(chunk.scenario), truth=table["parameter"].map(truth).astype(float)
        )
        return table.reindex(columns=[*scenario, *RESERVED[:4], *STATISTICS, "status"])

    def describe(self) -> dict[str, Any]:
        """What a folder's manifest records. Code is known by the numbers that it gives."""
        moments = []
        for scenario, own in zip(self.scenarios, self.analyses, strict=True):
            data = simulate_replicates(self.simulate, scenario, self.seed, 0, 8)
            for column in jax.tree.leaves(data):
                x = np.nan_to_num(column.astype(float).ravel(), posinf=0, neginf=0)
                moments += [np.abs(x).mean(), np.abs(x - x[::-1] / 2 - np.roll(x, 1)).mean()]
            for arguments in own.values():
                moments += analysis_of(arguments).fingerprint(take(data, 0))
        recorded = {"seed": str(self.seed), "scenarios": self.scenarios, "truth": self.truths}
        analyses = [list(each.items()) for each in self.analyses]
        return canonical(recorded | {"analyses": analyses}) | {"code": canonical(moments)}
