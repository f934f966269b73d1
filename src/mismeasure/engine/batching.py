"""Map a function of one data set over many, in calls of one fixed shape, on every core."""

import contextlib
import functools
import hashlib
import itertools
import math
import os
import re
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np
from jax import Array
from tqdm import tqdm

from mismeasure.engine.base import PyTree
from mismeasure.engine.compiling import Effort, Mapping, Signature, compiled, get_ready

Item = TypeVar("Item")
Result = TypeVar("Result")

BYTES_PER_NUMBER = 512  # of `work`: 8 for a float64, times generous room for temporaries

_WORKER = threading.local()


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


@functools.cache
def _device_memory() -> int:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2**33)


def lanes(work: int, most: int) -> int:
    """How many tasks, of `work` numbers each, to run side by side: a power of two.

    A CPU is fastest when a call fits its cache, and an accelerator when a call fills its memory.
    """
    room = 2**19 if on_cpu() else _device_memory() // BYTES_PER_NUMBER
    return 1 << (max(1, min(most, room // work)).bit_length() - 1)


def map_within_memory(function: Callable[[PyTree], PyTree], items: PyTree, work: int) -> PyTree:
    """`vmap`, in as many equal steps as it takes for each to fit, at `work` numbers an item."""
    count = batch_size(items)
    most = lanes(work, 2 * count)
    if most >= count:
        return jax.vmap(function)(items)
    # A remainder would be compiled a second time.
    size = max(size for size in range(1, most + 1) if count % size == 0)
    return jax.lax.map(function, items, batch_size=size if size > 1 else None)


def keys_for(seed: int | str, labels: Iterable[object]) -> np.ndarray:
    """One random key per label, which depends on nothing but the seed and that label."""
    seeded, digests = hashlib.blake2b(f"{seed}/".encode(), digest_size=8), []
    for label in labels:
        own = seeded.copy()
        own.update(f"{label}".encode())
        digests.append(own.digest())
    return np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)


def batch_size(batch: PyTree) -> int:
    return len(jax.tree.leaves(batch)[0])


def take(batch: PyTree, index: PyTree) -> PyTree:
    """Select data sets from a pytree whose arrays all have them on the first axis."""
    return jax.tree.map(lambda array: array[index], batch)


def repeat(tree: PyTree, times: int) -> PyTree:
    """A batch in which every data set holds the same `tree`."""
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (times, *np.shape(leaf))), tree)


def concatenate(batches: Sequence[PyTree], axis: int = 0) -> PyTree:
    def join(*arrays: PyTree) -> PyTree:
        return arrays[0].__array_namespace__().concatenate(arrays, axis=axis)

    return batches[0] if len(batches) == 1 else jax.tree.map(join, *batches)


def to_host(tree: PyTree) -> PyTree:
    return jax.tree.map(np.asarray, tree) if on_cpu() else jax.device_get(tree)


def gather(batch: PyTree, rows: np.ndarray, width: int) -> PyTree:
    """`take`, for calls of `width`. An accelerator gets the rows, padded to that width."""
    if not on_cpu():
        rows = np.pad(rows, (0, width - len(rows)), mode="edge")
    if not np.array_equal(rows, np.arange(batch_size(batch))):
        on_host = on_cpu() or isinstance(jax.tree.leaves(batch)[0], np.ndarray)
        batch = (take if on_host else on_device(take))(batch, rows)
    return batch if on_cpu() else jax.device_put(batch)


def _few_sizes(count: int) -> int:
    """Up to a power of 8, since each size is compiled for."""
    return 8 ** max(1, math.ceil(math.log2(count) / 3))


def fetch(batch: PyTree, rows: np.ndarray) -> PyTree:
    """`take`, to the host. Only those rows leave an accelerator, in one of a few shapes."""
    if isinstance(jax.tree.leaves(batch)[0], np.ndarray):
        return take(batch, rows)
    padded = np.resize(rows, _few_sizes(len(rows)))
    return take(to_host(on_device(take)(batch, padded)), slice(len(rows)))


@jax.custom_batching.custom_vmap
def greatest_in_call(value: Array) -> Array:
    """The greatest over the data sets of a call. `vmap` keeps a loop or a branch on it as it is."""
    return value


@greatest_in_call.def_vmap
def _over_data_sets(size: int, batched: list[bool], value: Array) -> tuple[Array, bool]:
    return greatest_in_call(value.max(axis=0) if batched[0] else value), False


def _device() -> jax.Device:
    return getattr(_WORKER, "device", None) or jax.local_devices()[0]


def _call(signature: Signature, leaves: list[Array], count: int = 0) -> PyTree:
    if hasattr(_WORKER, "stopping") and _WORKER.stopping.is_set():
        raise CancelledError
    with jax.enable_x64(True):
        return compiled(signature)(leaves, np.int32(count))


def on_device(function: Callable[..., Result], *static: Hashable) -> Callable[..., Result]:
    """Compile `function(*static, *arguments)` as it is, and leave its results on the device."""

    def call(*arguments: PyTree) -> Result:
        leaves, structure = jax.tree.flatten(arguments)
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        manner = Effort.SOME, False, _device(), Mapping.WHOLE
        return _call(Signature(function, static, structure, shapes, *manner), leaves)

    return call


class batched:
    """Compile `function(*static, *one data set)`, and apply it to `width` data sets at a time.

    The last call is padded. XLA's rounding depends on shapes, so a fixed width keeps a data
    set's result independent of its neighbours. Results are NumPy arrays, unless they are to `stay`
    on an accelerator, padding and all.
    """

    def __init__(
        self,
        function: Callable[..., PyTree],
        *static: Hashable,
        width: int,
        effort: Effort = Effort.SOME,
        alone: bool = False,
        stay: bool = False,
        mapping: Mapping = Mapping.TOGETHER,
    ) -> None:
        self._width, self._stay = width, stay
        self._signature = functools.partial(
            Signature, function, static, effort=effort, alone=alone, mapping=mapping
        )

    def _flatten(self, batch: PyTree) -> tuple[list[PyTree], Signature]:
        leaves, structure = jax.tree.flatten(batch)
        shapes = tuple(((self._width, *leaf.shape[1:]), leaf.dtype) for leaf in leaves)
        return leaves, self._signature(structure, shapes, device=_device())

    def ahead(self, *batch: PyTree, is_certain: bool = True) -> PyTree | None:
        """`get_ready` for a batch of these shapes."""
        with jax.enable_x64(True):
            return get_ready(self._flatten(batch)[1], is_certain)

    def __call__(self, *batch: PyTree) -> PyTree:
        (leaves, signature), pieces = self._flatten(batch), []
        size, width = len(leaves[0]), self._width
        for first in range(0, size, width):
            own = leaves if size == width else _one_call(leaves, first, width)
            pieces.append(_call(signature, own, min(width, size - first)))
        if self._stay and not on_cpu():
            return concatenate(pieces)
        joined = concatenate(to_host(pieces))
        return take(joined, slice(size)) if size % width else joined


def _one_call(leaves: list[PyTree], first: int, width: int) -> list[PyTree]:
    """`width` data sets from the `first`, padded with the last. An accelerator pads its own."""
    rows = np.minimum(np.arange(first, first + width), len(leaves[0]) - 1)
    count = rows[-1] + 1 - first
    if not (on_cpu() or isinstance(leaves[0], np.ndarray)):
        return on_device(take)(leaves, rows)
    if on_cpu() or _few_sizes(count) >= width:
        return take(leaves, slice(first, first + width) if count == width else rows)
    return on_device(take)(take(leaves, rows[: _few_sizes(count)]), rows - first)


def workers() -> int:
    """A thread for each core that this process may use, or two for each accelerator.

    One of the two keeps the accelerator busy while the other works on the host.
    """
    if not on_cpu():
        return 2 * jax.local_device_count()
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`function` of each item, in float64, on a thread per core. XLA and NumPy free the GIL.

    After an error or Ctrl-C, the other threads stop at their next compiled call.
    """
    if len(items) == 1 or hasattr(_WORKER, "stopping"):  # the cores are already taken
        with jax.enable_x64(True):
            return [function(item) for item in items]
    stopping, devices = threading.Event(), itertools.cycle(jax.local_devices())

    def enlist() -> None:
        _WORKER.stopping, _WORKER.device = stopping, next(devices)

    def work(item: Item) -> Result:
        with jax.enable_x64(True), jax.default_device(_WORKER.device):
            return function(item)

    pool = ThreadPoolExecutor(workers(), initializer=enlist)
    try:
        return list(pool.map(work, items))
    finally:
        stopping.set()
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def progress(total: int | None, unit: str, shown: bool = True) -> Iterator[tqdm]:
    """A bar that shows on a terminal once the work has lasted a while, and never in a pipe."""
    hidden = not shown or hasattr(_WORKER, "stopping")  # a worker's caller has the bar
    bar = tqdm(
        total=total,
        unit=f" {unit}",
        delay=2,
        leave=False,
        disable=hidden or None,
        miniters=0,
        smoothing=0,
    )
    finished = threading.Event()

    def tick() -> None:  # or nothing would show while code compiles
        while not finished.wait(1):
            bar.update(0)

    if not bar.disable:
        threading.Thread(target=tick, daemon=True).start()
    with bar:
        try:
            yield bar
        finally:
            finished.set()


def in_chunks(function: Callable[..., Result], width: int, *batch: PyTree) -> Result:
    """`function(width, *chunk)` over a batch, in parallel, joined again.

    A chunk that the device cannot hold is halved.
    """

    def attempt(width: int, chunk: PyTree) -> Result:
        try:
            return function(width, *chunk)
        except jax.errors.JaxRuntimeError as error:
            if width == 1 or not re.search("RESOURCE_EXHAUSTED|(?i:out of memory)", str(error)):
                raise
        return concatenate([attempt(width // 2, each) for each in _split(chunk, width // 2)])

    def run(chunk: PyTree) -> Result:
        result = attempt(width, chunk)
        bar.update(batch_size(chunk))
        return result

    # On a CPU a chunk is a few calls' worth, so that unfinished data sets can fill later calls.
    total, threads = batch_size(batch), 1 if hasattr(_WORKER, "stopping") else workers()
    calls = min(8, math.ceil(total / width / threads)) if on_cpu() else 1
    with progress(total, "data sets", shown=total > 1) as bar:
        return concatenate(in_parallel(run, _split(batch, width * calls)))


def _split(batch: PyTree, size: int) -> list[PyTree]:
    if batch_size(batch) <= size:  # on a device, even a slice of everything is a call
        return [batch]
    return [take(batch, slice(first, first + size)) for first in range(0, batch_size(batch), size)]


def over_datasets(
    function: Callable[..., Result], *static: Hashable, work: int, alone: bool
) -> Callable[..., Result]:
    """Map `function(*static, *one data set)` over a batch, on every core.

    `work` is roughly how many numbers it goes through for one data set, and `alone` says that one
    is all there is.
    """
    width = 1 if alone else lanes(work, 32 if on_cpu() else 4096)
    effort = Effort.worth(work, alone)
    # A CPU runs them no faster side by side, and `vmap` adds to the tracing and the compiling.
    mapping = Mapping.IN_TURN if on_cpu() else Mapping.TOGETHER

    def run(width: int, *chunk: PyTree) -> Result:
        call = batched(function, *static, width=width, effort=effort, alone=alone, mapping=mapping)
        return call(*chunk)

    return functools.partial(in_chunks, run, width)


def padded_length(rows: int) -> int:
    """One of four lengths in each doubling, so that a slightly different n compiles nothing."""
    step = 2 ** max(4, math.ceil(math.log2(max(rows, 1))) - 3)
    return -(-rows // step) * step
