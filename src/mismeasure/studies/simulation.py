"""Run a user's simulator, check that its key decides its data, and recognise those data again."""

import contextlib
import functools
import hashlib
import pickle
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mismeasure.engine.batching import concatenate, keys_for, on_cpu, take, to_host
from mismeasure.engine.compiling import ONE_AT_A_TIME
from mismeasure.engine.tracing import current_fingerprint
from mismeasure.errors import InputError
from mismeasure.studies.scenarios import Scenario, identify

Arrays = TypeVar("Arrays")  # any pytree of them

ROUNDING = 1e-6  # the relative difference that is put down to other hardware
TRIAL_REPLICATES = 32


class Simulation(NamedTuple, Generic[Arrays]):
    """The data sets of one scenario."""

    simulate: Callable[..., Arrays]
    scenario: Scenario
    seed: int

    def _one(self, key: jax.Array) -> Arrays:
        return self.simulate(key, **self.scenario)

    def _keys(self, replicates: range) -> jax.Array:
        keys = keys_for(f"{self.seed}/{identify(self.scenario)}", replicates)
        return jax.random.wrap_key_data(jnp.asarray(keys), impl="threefry2x32")

    def draw(self, replicates: range) -> Arrays:
        """What `simulate` gives, stacked by replicate.

        It runs on whole blocks with fixed edges, so that not even its rounding depends on the
        range asked for, and without `jit`, so that a new scenario compiles nothing.
        """
        together = 32 if on_cpu() else 1024
        first, blocks = replicates.start - replicates.start % together, []
        for edge in range(first, replicates.stop, together):
            with ONE_AT_A_TIME, jax.enable_x64(True):
                try:
                    block = jax.vmap(self._one)(self._keys(range(edge, edge + together)))
                except (TypeError, IndexError) as error:
                    raise InputError(
                        f"simulate(key, **{self.scenario}) must be a JAX function that returns "
                        f"arrays of fixed shapes: {str(error).splitlines()[0]}"
                    ) from error
                blocks.append(to_host(block))
        return take(concatenate(blocks), slice(replicates.start - first, replicates.stop - first))

    def trial(self) -> Arrays:
        """The first data sets, once it is clear that the key, and nothing else, decides them.

        One call makes a whole block, so any other randomness would be shared by all its data sets.
        """
        before = _numpy_state()
        self._forget_stale_traces()
        first = self.draw(range(TRIAL_REPLICATES))
        after = _numpy_state()
        if drew := after != before:
            # Only code that seeds NumPy itself, as for a fixed design, ends in that state again.
            np.random.random()  # noqa: NPY002
            self._forget_stale_traces()
        second = self.draw(range(TRIAL_REPLICATES))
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


def _rows(column: np.ndarray) -> np.ndarray:
    """A row of finite numbers for each data set. NaN, ∞ and −∞ become 1, 2 and 3 times its RMS."""
    rows = np.asarray(column, float).reshape(len(column), -1)
    finite = np.isfinite(rows)
    if finite.all():
        return rows
    known = np.where(finite, rows, 0)
    size = _norms(known) / rows.shape[1] ** 0.5
    codes = ~finite + (rows == np.inf) * 1.0 + (rows == -np.inf) * 2.0
    return known + codes * np.where(size > 0, size, 1)[:, None]


def _norms(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))


def digest(data: object) -> np.ndarray:
    """Σᵢ weightᵢ xᵢ for each data set and column. Unlike a hash, it barely moves with rounding."""
    columns = map(_rows, jax.tree.leaves(data))
    sums = [np.einsum("ij,j->i", rows, weights(rows.shape[1])) for rows in columns]
    if not sums:
        raise InputError("`simulate` must return a dict of arrays, and returned none.")
    return np.stack(sums, axis=1)


def differing(data: object, recorded: np.ndarray) -> np.ndarray:
    """The places of the data sets whose digest is not `recorded`, rounding apart."""
    found, columns = digest(data), jax.tree.leaves(data)
    if found.size != recorded.size:
        return np.arange(len(found))
    allowed = [
        _norms(_rows(each)) * ROUNDING * (20 if each.dtype == np.float32 else 1) for each in columns
    ]
    gaps = np.abs(found - recorded.reshape(found.shape))
    return np.flatnonzero((gaps > np.stack(allowed, axis=1)).any(axis=1))
