"""A user's estimator as an analysis. One that JAX can trace is mapped on the device."""

import collections
import dataclasses
import functools
import time
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtri

from mismeasure.engine.batching import (
    batch_size,
    fetch,
    keys_for,
    over_datasets,
    take,
    to_host,
)
from mismeasure.engine.compiling import ONE_AT_A_TIME
from mismeasure.engine.tracing import current_fingerprint
from mismeasure.errors import InputError
from mismeasure.laws import Numbers
from mismeasure.posterior.analysis import Analysis, Estimates, Replicates, away_from_zero
from mismeasure.posterior.settings import checked_level
from mismeasure.studies import calls
from mismeasure.studies.calls import Failure, Figures, Function, Task
from mismeasure.studies.editions import edition_of
from mismeasure.studies.programs import Program

STATISTICS = ("estimate", "sd", "lower", "upper")
# Processes take about a second to start, and a data set some time to send to one.
PATIENCE, WORTH_SENDING = 2.0, 5e-4  # seconds: of calls in all, and of each
_SPENT = collections.defaultdict[object, np.ndarray](lambda: np.zeros(2))  # seconds and calls


@dataclasses.dataclass(frozen=True)
class OwnEstimator(Analysis):
    function: Function
    level: float  # of the interval around an estimate that comes without one
    examples: Replicates | None = None

    @classmethod
    def of(cls, estimator: Function, *, level: float = 0.95) -> Self:
        if not callable(estimator):
            raise InputError(f"'estimator' must be a function of one data set, not {estimator!r}.")
        return cls(estimator, checked_level(level))

    def after(self, examples: Replicates) -> Self:
        return dataclasses.replace(self, examples=examples)

    def edition(self) -> str:
        return edition_of(self.function)

    def fingerprint(self, data: Replicates) -> list[float]:
        """Its figures, unless it draws numbers that no seed decides."""
        calls.refuse_signature(self.function)
        one, key = take(data, None), keys_for(0, [0])
        first, second = (self._figures(one, key)[0] for _ in range(2))
        if isinstance(first, Failure) and first.is_malformed:
            raise InputError(first.message)
        if isinstance(first, Failure) or str(first) != str(second):
            return []
        return [number for name in sorted(first) for number in away_from_zero(first[name])]

    def fit_replicates(
        self, data: Replicates, replicates: range, seed: str, keep_draws: bool = False
    ) -> Estimates:
        found = self._figures(data, keys_for(seed, replicates))
        names = _names(found)
        if not names and self.examples is not None:
            names = _names(self._figures(self.examples, keys_for(seed, range(8))))
        estimates = Estimates.blank(len(found), names, STATISTICS)
        margin = float(ndtri((1 + self.level) / 2))
        for i, figures in enumerate(found):
            if isinstance(figures, Failure):
                estimates.status[i] = f"failed: {figures.message}"
                continue
            estimates.reported[i] = [name in figures for name in names]
            estimates.status[i] = "ok"
            for name, (estimate, sd, *ends) in figures.items():
                ends = ends or [estimate - margin * sd, estimate + margin * sd]
                estimates.summary[i, names.index(name)] = estimate, sd, *ends
        return estimates

    def _figures(self, data: Replicates, keys: np.ndarray) -> Sequence[Figures | Failure]:
        keys, first = keys[: batch_size(data)], take(fetch(data, np.arange(1)), 0)
        shapes = tuple((name, np.shape(x), x.dtype) for name, x in first.items())
        if shapes not in self._programs:
            self._programs[shapes] = self._traced(first, keys[0])
        if not (program := self._programs[shapes]):
            data = to_host(data)
            return self._in_python([Task(take(data, i), key) for i, key in enumerate(keys)])
        found = _mapped(program, data, keys)
        return [{name: own[i].tolist() for name, own in found.items()} for i in range(len(keys))]

    @functools.cached_property
    def _programs(self) -> dict[tuple, Program | None]:
        return {}

    def _in_jax(self, data: Replicates, key: Numbers) -> dict[str, Array]:
        source = {}
        if calls.randomness_of(self.function):
            source["key"] = jax.random.wrap_key_data(key, impl="threefry2x32")
        figures = calls.read(
            self.function(dict(data), **source), lambda x: jnp.asarray(x, float).reshape(())
        )
        return collections.OrderedDict((name, jnp.stack(own)) for name, own in figures.items())

    def _traced(self, data: Replicates, key: np.ndarray) -> Program | None:
        """None unless it traces, and the trace is the whole truth.

        A trace keeps whatever NumPy drew while it was made, and the branch that caught its errors.
        """
        with ONE_AT_A_TIME, jax.enable_x64(True), calls.seeded(key):
            try:
                first = current_fingerprint(self._in_jax, data, key)
                program = Program.of(self._in_jax, data, key)
                if program.fingerprint != first or program.calls_back:
                    return None
                direct = self._in_jax(jax.tree.map(jnp.asarray, data), key)
            except Exception:
                return None
        traced = take(_mapped(program, *take((data, key), None)), 0)
        # Compiling changes the rounding, and an iteration may then stop a step sooner.
        same = functools.partial(np.allclose, rtol=1e-4, atol=0, equal_nan=True)
        return program if jax.tree.all(jax.tree.map(same, traced, direct)) else None

    def _in_python(self, tasks: list[Task]) -> list[Figures | Failure]:
        """Python runs on one core, so an estimator that proves slow goes to other processes."""
        function, found = self.function, list[Figures | Failure]()
        spent = _SPENT[getattr(function, "__code__", None) or type(function)]
        randomness, may_send = calls.randomness_of(function), True
        for place, task in enumerate(tasks):
            if may_send and spent[0] > max(PATIENCE, WORTH_SENDING * spent[1]) and tasks[1:]:
                if rest := calls.call_in_processes(function, tasks[place:], ONE_AT_A_TIME):
                    return found + rest
                may_send = False
            with ONE_AT_A_TIME, jax.enable_x64(True):
                start = time.perf_counter()
                found.append(calls.call(function, randomness, task))
                spent += time.perf_counter() - start, 1
        return found


def _mapped(program: Program, data: Replicates, keys: np.ndarray) -> dict[str, np.ndarray]:
    work = program.numbers + sum(each.size for each in jax.tree.leaves(data)) // len(keys)
    return to_host(over_datasets(Program.__call__, program, work=work, alone=False)(data, keys))


def _names(found: Sequence[Figures | Failure]) -> list[str]:
    return list(dict.fromkeys(name for own in found if isinstance(own, dict) for name in own))
