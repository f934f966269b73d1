"""Run a user's simulator, in JAX or NumPy, and check that its key alone decides its data."""

import abc
import contextlib
import dataclasses
import functools
import inspect
import itertools
import pickle
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from mismeasure.engine.base import PyTree
from mismeasure.engine.batching import (
    concatenate,
    gather,
    keys_for,
    lanes,
    on_cpu,
    on_device,
    take,
    to_host,
)
from mismeasure.engine.compiling import ONE_AT_A_TIME
from mismeasure.engine.driver import WIDEST
from mismeasure.engine.tracing import current_fingerprint
from mismeasure.errors import InputError
from mismeasure.laws import Numbers
from mismeasure.studies.digests import differing, digest
from mismeasure.studies.editions import edition_of
from mismeasure.studies.programs import Program
from mismeasure.studies.scenarios import Scenario, identify

JAX_TRIALS, NUMPY_TRIALS = 32, 8


class Stack(NamedTuple):
    """Neighbouring replicates whose arrays have the same shapes, on a first axis."""

    replicates: range
    data: PyTree


def simulation_of(simulate: Callable[..., PyTree], scenario: Scenario, seed: int) -> "Simulation":
    """A first parameter named `rng` asks for NumPy, unless it is used as a JAX key."""
    keyed, names = JaxSimulation(simulate, scenario, seed), []
    with contextlib.suppress(ValueError):  # it has no signature to read
        names = list(inspect.signature(simulate).parameters)
    if names[:1] == ["rng"] and not keyed.takes_key():
        return NumpySimulation(simulate, scenario, seed)
    return keyed


@dataclasses.dataclass(frozen=True)
class Simulation(abc.ABC):
    """The data sets of one scenario."""

    simulate: Callable[..., PyTree]
    scenario: Scenario
    seed: int

    @abc.abstractmethod
    def stacks(self, replicates: range, stay: bool = False) -> list[Stack]:
        """What `simulate` gives. It may `stay` on an accelerator, if it fits."""

    @abc.abstractmethod
    def edition(self) -> str | None:
        """What changes with the simulator's code, if that can be told without running it."""

    @abc.abstractmethod
    def _first(self) -> PyTree: ...

    @abc.abstractmethod
    def _ignores_key(self) -> bool:
        """Equal data sets do not prove it: an event may just be rare."""

    @property
    @abc.abstractmethod
    def _source(self) -> tuple[str, str]:
        """Its first parameter's name, and how to draw from it."""

    def _keys(self, replicates: range) -> np.ndarray:
        return keys_for(f"{self.seed}/{identify(self.scenario)}", replicates)

    def trial(self) -> PyTree:
        """The first data sets, once it is clear that the key, and nothing else, decides them."""
        name, remedy = self._source
        with ONE_AT_A_TIME:
            before = _numpy_state()
            first, after = self._first(), _numpy_state()
            if drew := after != before:
                # Only code that seeds NumPy itself, as for a fixed design, ends as it did before.
                np.random.random()  # noqa: NPY002
            second = self._first()
            if (drew and _numpy_state() != after) or differing(second, digest(first)).size:
                raise InputError(
                    f"`simulate` draws numbers that do not come from its {name}, as np.random and "
                    f"random do, so its replicates could not be made again. {remedy} Draw a fixed "
                    "design once, outside the function."
                )
        if not np.ptp(digest(first), axis=0).any() and self._ignores_key():
            raise InputError(
                f"simulate({name}, **{self.scenario}) ignores its {name}, so every replicate would "
                f"be the same data set. {remedy}"
            )
        return first


class JaxSimulation(Simulation):
    """One call makes a whole block of data sets."""

    _source = (
        "key",
        "Draw with jax.random and the key; or name the first parameter rng, for a NumPy Generator.",
    )

    def _one(self, key: Numbers) -> PyTree:
        return self.simulate(jax.random.wrap_key_data(key, impl="threefry2x32"), **self.scenario)

    @functools.cached_property
    def _program(self) -> Program | None:
        """None if it needs concrete values, and so does not trace."""
        with ONE_AT_A_TIME, jax.enable_x64(True), contextlib.suppress(TypeError, IndexError):
            return Program.of(self._one, self._keys(range(1))[0])
        return None

    def takes_key(self) -> bool:
        """Whether it gives JAX arrays that vary with one."""
        with contextlib.suppress(Exception):
            return not self._ignores_key()
        return False

    def edition(self) -> str | None:
        program = self._program
        return program.fingerprint if program and not program.calls_back else None

    def _uncompiled(self, replicates: range) -> PyTree:
        with ONE_AT_A_TIME, jax.enable_x64(True):
            try:
                return to_host(jax.vmap(self._one)(jnp.asarray(self._keys(replicates))))
            except (TypeError, IndexError, AttributeError) as error:
                raise InputError(
                    f"simulate(key, **{self.scenario}) must be a JAX function that returns arrays "
                    "of fixed shapes, unless its first parameter is named rng, for a NumPy "
                    f"Generator: {str(error).splitlines()[0]}"
                ) from error

    def stacks(self, replicates: range, stay: bool = False) -> list[Stack]:
        """It runs on whole blocks with fixed edges, so that not even its rounding depends on the
        range asked for. On a CPU it runs without `jit`, so that a new scenario compiles little.
        """
        program = None if on_cpu() else self._program
        together = lanes(program.numbers, WIDEST) if program else 32 if on_cpu() else 1024
        first, blocks = replicates.start - replicates.start % together, []
        stay = stay and bool(program and len(replicates) <= lanes(program.numbers, 2**30))
        for edge in range(first, replicates.stop, together):
            block = range(edge, edge + together)
            if program:
                found = on_device(Program.over, program)(self._keys(block))
            else:
                found = self._uncompiled(block)
            blocks.append(found if stay else to_host(found))
        rows = np.arange(replicates.start - first, replicates.stop - first)
        with jax.enable_x64(True):
            whole = concatenate(blocks)
            return [
                Stack(replicates, gather(whole, rows, len(rows)) if stay else take(whole, rows))
            ]

    def _first(self) -> PyTree:
        # A simulator's `jit` or `scan` keeps the first value of any variable that it reads. It may
        # also need concrete values, and so not trace: `_uncompiled` reports real faults.
        with jax.enable_x64(True), contextlib.suppress(TypeError, IndexError, AttributeError):
            current_fingerprint(self._one, self._keys(range(1))[0])
        return self._uncompiled(range(JAX_TRIALS))

    def _ignores_key(self) -> bool:
        with ONE_AT_A_TIME, jax.enable_x64(True):
            try:
                jax.vmap(self._one, out_axes=None)(self._keys(range(JAX_TRIALS)))
            except ValueError as error:
                if "out_axes" not in str(error):
                    raise
                return False  # an output varies with the key
        return True


class NumpySimulation(Simulation):
    """Each replicate has a Generator of its own. Columns may be text, and lengths may vary."""

    _source = "rng", "Draw with rng's methods, and give SciPy random_state=rng."

    def _one(self, rng: np.random.Generator) -> PyTree:
        try:
            with ONE_AT_A_TIME, jax.enable_x64(True):
                found = self.simulate(rng, **self.scenario)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # it arose inside
                raise
            raise InputError(
                f"`simulate` is called with rng, then with {self.scenario} as keywords: {error}."
            ) from error
        return tuple(map(_as_arrays, found)) if isinstance(found, tuple) else _as_arrays(found)

    def edition(self) -> str:
        return edition_of((self.simulate, self.scenario, np.__version__))

    def stacks(self, replicates: range, stay: bool = False) -> list[Stack]:
        datasets = [self._one(np.random.default_rng(key)) for key in self._keys(replicates)]
        if len({jax.tree.structure(each) for each in datasets}) > 1:
            raise InputError("`simulate` must return the same columns for every replicate.")
        stacks, start = [], replicates.start
        for _, run in itertools.groupby(datasets, lambda d: [x.shape for x in jax.tree.leaves(d)]):
            alike = list(run)
            data = jax.tree.map(lambda *arrays: np.stack(arrays), *alike)
            stacks.append(Stack(range(start, start + len(alike)), data))
            start += len(alike)
        return stacks

    def _first(self) -> PyTree:
        return self.stacks(range(NUMPY_TRIALS))[0].data

    def _ignores_key(self) -> bool:
        used, unused = np.random.default_rng(0), np.random.default_rng(0)
        self._one(used)
        return pickle.dumps(used) == pickle.dumps(unused)


def _as_arrays(data: PyTree) -> dict[str, np.ndarray]:
    """Copies of a dict's arrays, or of a frame's columns."""
    names = list(data if isinstance(data, Mapping) else getattr(data, "columns", ()))
    if not names:
        raise InputError(
            f"`simulate` must return a dict of arrays or a frame, not {str(data)[:60]}."
        )
    return {name: _as_array(name, data[name]) for name in names}


def _as_array(name: str, column: PyTree) -> np.ndarray:
    kind = getattr(column, "dtype", None)
    if isinstance(kind, pd.CategoricalDtype) and list(kind.categories) != sorted(
        map(str, kind.categories)
    ):
        raise InputError(
            f"The categories of {name!r} would not be kept as they are: simulated text is taken in "
            f"alphabetical order. Return plain values, and write C({name}, levels=[...])."
        )
    if pd.api.types.is_extension_array_dtype(kind) and pd.api.types.is_numeric_dtype(kind):
        return column.to_numpy(float, na_value=np.nan, copy=True)
    return np.ma.filled(column.astype(float), np.nan) if np.ma.isMA(column) else np.array(column)


def _numpy_state() -> bytes:
    return pickle.dumps(np.random.get_state(legacy=False))  # noqa: NPY002
