"""Run a user's simulator, check that its key decides its data, and recognise those data again."""

import contextlib
import dataclasses
import functools
import hashlib
import pickle
from collections.abc import Callable
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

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
from mismeasure.engine.tracing import current_fingerprint, fingerprint
from mismeasure.errors import InputError
from mismeasure.laws import Numbers
from mismeasure.studies.scenarios import Scenario, identify

Arrays = TypeVar("Arrays")  # any pytree of them

ROUNDING = 1e-6  # the relative difference that is put down to other hardware
TRIAL_REPLICATES = 32


@dataclasses.dataclass(frozen=True)
class _Program:
    """A simulator as it was traced. It keys the compiled code by what it computes."""

    fingerprint: str
    results: jax.tree_util.PyTreeDef
    steps: ClosedJaxpr = dataclasses.field(compare=False)

    @property
    def numbers(self) -> int:
        """Roughly how many one data set holds while it is made."""
        steps = self.steps.jaxpr
        made = [each for step in steps.eqns for each in step.outvars]
        largest = max((getattr(each.aval, "size", 1) for each in made), default=1)
        return max(1, largest, sum(getattr(each.aval, "size", 1) for each in steps.outvars))

    def __call__(self, keys: jax.Array) -> object:
        return jax.tree.unflatten(self.results, jax.vmap(jaxpr_as_fun(self.steps))(keys))


@dataclasses.dataclass(frozen=True)
class Simulation(Generic[Arrays]):
    """The data sets of one scenario."""

    simulate: Callable[..., Arrays]
    scenario: Scenario
    seed: int

    def _one(self, key: Numbers) -> Arrays:
        return self.simulate(jax.random.wrap_key_data(key, impl="threefry2x32"), **self.scenario)

    def _keys(self, replicates: range) -> np.ndarray:
        return keys_for(f"{self.seed}/{identify(self.scenario)}", replicates)

    @functools.cached_property
    def _program(self) -> _Program | None:
        """None if it needs concrete values, and so does not trace."""
        with ONE_AT_A_TIME, jax.enable_x64(True), contextlib.suppress(TypeError, IndexError):
            trace = jax.make_jaxpr(lambda key: self._one(key), return_shape=True)
            steps, results = trace(self._keys(range(1))[0])
            return _Program(fingerprint(steps), jax.tree.structure(results), steps)
        return None

    def _uncompiled(self, replicates: range) -> Arrays:
        with ONE_AT_A_TIME, jax.enable_x64(True):
            try:
                return to_host(jax.vmap(self._one)(jnp.asarray(self._keys(replicates))))
            except (TypeError, IndexError) as error:
                raise InputError(
                    f"simulate(key, **{self.scenario}) must be a JAX function that returns "
                    f"arrays of fixed shapes: {str(error).splitlines()[0]}"
                ) from error

    def draw(self, replicates: range, stay: bool = False) -> Arrays:
        """What `simulate` gives, stacked by replicate. It may `stay` on an accelerator, if it fits.

        It runs on whole blocks with fixed edges, so that not even its rounding depends on the
        range asked for. On a CPU it runs without `jit`, so that a new scenario compiles nothing.
        """
        program = None if on_cpu() else self._program
        together = lanes(program.numbers, WIDEST) if program else 32 if on_cpu() else 1024
        first, blocks = replicates.start - replicates.start % together, []
        stay = stay and bool(program and len(replicates) <= lanes(program.numbers, 2**30))
        for edge in range(first, replicates.stop, together):
            block = range(edge, edge + together)
            found = on_device(program)(self._keys(block)) if program else self._uncompiled(block)
            blocks.append(found if stay else to_host(found))
        rows = np.arange(replicates.start - first, replicates.stop - first)
        with jax.enable_x64(True):
            whole = concatenate(blocks)
            return gather(whole, rows, len(rows)) if stay else take(whole, rows)

    def trial(self) -> Arrays:
        """The first data sets, once it is clear that the key, and nothing else, decides them.

        One call makes a whole block, so any other randomness would be shared by all its data sets.
        """
        before = _numpy_state()
        self._forget_stale_traces()
        first = self._uncompiled(range(TRIAL_REPLICATES))
        after = _numpy_state()
        if drew := after != before:
            # Only code that seeds NumPy itself, as for a fixed design, ends in that state again.
            np.random.random()  # noqa: NPY002
            self._forget_stale_traces()
        second = self._uncompiled(range(TRIAL_REPLICATES))
        if (drew and _numpy_state() != after) or differing(second, digest(first)).size:
            raise InputError(
                "`simulate` draws numbers that do not come from its key, as np.random and random "
                "do, so many replicates would get the same ones. Draw with jax.random and the key. "
                "Draw a fixed design once, outside the function."
            )
        if not np.ptp(digest(first), axis=0).any() and self._ignores_key():
            raise InputError(
                f"simulate(key, **{self.scenario}) ignores its key, so every replicate would be "
                "the same data set. Pass the key to jax.random."
            )
        return first

    def _forget_stale_traces(self) -> None:
        """A simulator's `jit` or `scan` keeps the first value of any variable that it reads."""
        # A simulator may need concrete values, and so not trace. `draw` reports real faults.
        with ONE_AT_A_TIME, jax.enable_x64(True), contextlib.suppress(TypeError, IndexError):
            current_fingerprint(self._one, self._keys(range(1))[0])

    def _ignores_key(self) -> bool:
        """Equal data sets do not prove it: an event may just be rare."""
        with ONE_AT_A_TIME, jax.enable_x64(True):
            try:
                jax.vmap(self._one, out_axes=None)(self._keys(range(TRIAL_REPLICATES)))
            except ValueError:  # an output varies with the key
                return False
        return True


def _numpy_state() -> bytes:
    return pickle.dumps(np.random.get_state(legacy=False))  # noqa: NPY002


@functools.lru_cache(maxsize=16)
def weights(count: int) -> np.ndarray:
    """Patternless numbers of either sign, from 0.5 to 1.5 in size. Stored digests rest on them."""
    uniform = np.frombuffer(hashlib.shake_128(b"mismeasure").digest(4 * count), "<i4") / 2**31
    return uniform + np.copysign(0.5, uniform)


def _sums(columns: list[Numbers]) -> tuple[Numbers, Numbers]:
    """Each data set's weighted sum and norm, by column.

    NaN, ∞ and −∞ count as 1, 2 and 3 times the RMS of the column's finite part.
    """
    xp, sums, norms = columns[0].__array_namespace__(), [], []
    for column in columns:
        rows = xp.asarray(column, float).reshape(len(column), -1)
        finite = xp.isfinite(rows)
        if xp is not np or not finite.all():
            known = xp.where(finite, rows, 0)
            size = _norms(known) / rows.shape[1] ** 0.5
            codes = ~finite + (rows == np.inf) * 1.0 + (rows == -np.inf) * 2.0
            rows = known + codes * xp.where(size > 0, size, 1)[:, None]
        sums.append(xp.einsum("ij,j->i", rows, weights(rows.shape[1])))
        norms.append(_norms(rows))
    return xp.stack(sums, axis=1), xp.stack(norms, axis=1)


def _norms(rows: Numbers) -> Numbers:
    return rows.__array_namespace__().einsum("ij,ij->i", rows, rows) ** 0.5


def _sums_where_they_lie(data: object) -> tuple[np.ndarray, np.ndarray]:
    if not (columns := jax.tree.leaves(data)):
        raise InputError("`simulate` must return a dict of arrays, and returned none.")
    return to_host((_sums if isinstance(columns[0], np.ndarray) else on_device(_sums))(columns))


def digest(data: object) -> np.ndarray:
    """Σᵢ weightᵢ xᵢ for each data set and column. Unlike a hash, it barely moves with rounding."""
    return _sums_where_they_lie(data)[0]


def differing(data: object, recorded: np.ndarray) -> np.ndarray:
    """The places of the data sets whose digest is not `recorded`, rounding apart."""
    found, norms = _sums_where_they_lie(data)
    if found.size != recorded.size:
        return np.arange(len(found))
    allowed = [ROUNDING * (20 if each.dtype == np.float32 else 1) for each in jax.tree.leaves(data)]
    gaps = np.abs(found - recorded.reshape(found.shape))
    return np.flatnonzero((gaps > norms * allowed).any(axis=1))
