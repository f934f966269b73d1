"""Map a function of one data set over many, in calls of one fixed shape, on every core."""

import contextlib
import functools
import hashlib
import itertools
import math
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from tqdm import tqdm

from mismeasure.engine.compiling import Effort, Signature, compiled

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


def map_within_memory(function: Callable[[Any], Any], items: Any, work: int) -> Any:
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
    digests = (hashlib.blake2b(f"{seed}/{label}".encode(), digest_size=8) for label in labels)
    return np.frombuffer(b"".join(digest.digest() for digest in digests), "<u4").reshape(-1, 2)


def batch_size(batch: Any) -> int:
    return len(jax.tree.leaves(batch)[0])


def take(batch: Any, index: Any) -> Any:
    """Select data sets from a pytree whose arrays all have them on the first axis."""
    return jax.tree.map(lambda array: array[index], batch)


def repeat(tree: Any, times: int) -> Any:
    """A batch in which every data set holds the same `tree`."""
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (times, *np.shape(leaf))), tree)


def concatenate(batches: Sequence[Any], axis: int = 0) -> Any:
    def join(*arrays: Any) -> Any:
        return arrays[0].__array_namespace__().concatenate(arrays, axis=axis)

    return batches[0] if len(batches) == 1 else jax.tree.map(join, *batches)


def to_host(tree: Any) -> Any:
    return jax.tree.map(np.asarray, tree)


def batched(
    function: Callable[..., Any],
    *static: Hashable,
    width: int,
    effort: Effort = Effort.SOME,
    alone: bool = False,
    stay: bool = False,
) -> Callable[..., Any]:
    """Compile `function(*static, *one data set)`, and apply it to `width` data sets at a time.

    The last call is padded. XLA's rounding depends on shapes, so a fixed width keeps a data
    set's result independent of its neighbours. Results are NumPy arrays, unless they are to `stay`
    on an accelerator, padding and all.
    """

    def call(*batch: Any) -> Any:
        (leaves, structure), pieces = jax.tree.flatten(batch), []
        size = len(leaves[0])
        shapes = tuple(((width, *leaf.shape[1:]), leaf.dtype) for leaf in leaves)
        device = getattr(_WORKER, "device", None) or jax.local_devices()[0]
        with jax.enable_x64(True):
            program = compiled(
                Signature(function, static, structure, shapes, effort, alone, device)
            )
            for first in range(0, size, width):
                if hasattr(_WORKER, "stopping") and _WORKER.stopping.is_set():
                    raise CancelledError
                index: Any = slice(first, first + width)
                if first + width > size:
                    index = np.minimum(np.arange(first, first + width), size - 1)
                piece = program(leaves if size == width else [leaf[index] for leaf in leaves])
                pieces.append(piece)
            if stay and not on_cpu():
                return concatenate(pieces)
        joined = concatenate(to_host(pieces))
        return take(joined, slice(size)) if size % width else joined

    return call


def workers() -> int:
    """A thread for each core that this process may use, or for each accelerator."""
    if not on_cpu():
        return jax.local_device_count()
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


def in_chunks(function: Callable[..., Any], size: int, *batch: Any) -> Any:
    """`function` of each run of `size` data sets, in parallel, joined again."""
    total = batch_size(batch)
    with progress(total, "data sets", shown=total > 1) as bar:

        def run(first: int) -> Any:
            result = function(*take(batch, slice(first, first + size)))
            bar.update(min(size, total - first))
            return result

        return concatenate(in_parallel(run, range(0, total, size)))


def over_datasets(
    function: Callable[..., Result], *static: Hashable, work: int, alone: bool
) -> Callable[..., Result]:
    """Map `function(*static, *one data set)` over a batch, on every core.

    `work` is roughly how many numbers it goes through for one data set, and `alone` says that one
    is all there is.
    """
    width = 1 if alone else lanes(work, 32 if on_cpu() else 4096)
    call = batched(function, *static, width=width, effort=Effort.worth(work, alone), alone=alone)

    def over(*batch: Any) -> Result:
        calls = min(4, math.ceil(batch_size(batch) / width / workers()))
        return in_chunks(call, width * calls, *batch)

    return over


def padded_length(rows: int) -> int:
    """One of four lengths in each doubling, so that a slightly different n compiles nothing."""
    step = 2 ** max(4, math.ceil(math.log2(max(rows, 1))) - 3)
    return -(-rows // step) * step
