"""Map a function of one data set over many, in calls of one fixed shape, on every core."""

import functools
import hashlib
import itertools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_MAPPINGS = 45_000
BYTES_PER_NUMBER = 512  # of `work`: 8 for a float64, times generous room for temporaries

_WORKER = threading.local()
_LOOKING_UP = threading.Lock()
# Held while users' own Python runs, since NumPyro's handlers, for one, are not safe in threads.
ONE_AT_A_TIME = threading.RLock()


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
    light: bool = False,
    alone: bool = False,
    stay: bool = False,
) -> Callable[..., Any]:
    """Compile `function(*static, *one data set)`, and apply it to `width` data sets at a time.

    The last call is padded. XLA's rounding depends on shapes, so a fixed width keeps a data
    set's result independent of its neighbours. Results are NumPy arrays, unless they are to `stay`
    on an accelerator, padding and all. `light` work is not worth the time that optimising its code
    would take. Work that runs `alone` may spread over the cores, which in a batch are busy.
    """

    def call(*batch: Any) -> Any:
        (leaves, structure), pieces = jax.tree.flatten(batch), []
        size = len(leaves[0])
        shapes = tuple(((width, *leaf.shape[1:]), leaf.dtype) for leaf in leaves)
        device = getattr(_WORKER, "device", None) or jax.local_devices()[0]
        with _LOOKING_UP:
            compiling, program = _program(function, static, structure, shapes, light, alone, device)
        with jax.enable_x64(True):
            with compiling:  # or two threads would each compile it
                compiled = program()
            for first in range(0, size, width):
                if hasattr(_WORKER, "stopping") and _WORKER.stopping.is_set():
                    raise CancelledError
                index: Any = slice(first, first + width)
                if first + width > size:
                    index = np.minimum(np.arange(first, first + width), size - 1)
                piece = compiled(leaves if size == width else [leaf[index] for leaf in leaves])
                pieces.append(piece)
            if stay and not on_cpu():
                return concatenate(pieces)
        joined = concatenate(to_host(pieces))
        return take(joined, slice(size)) if size % width else joined

    return call


@functools.lru_cache(maxsize=256)
def _program(*signature: Any) -> tuple[Any, Callable[[], Any]]:
    """The last of the signature is the device, which is the thread's default as it compiles."""
    return threading.Lock(), functools.cache(lambda: _compile(*signature[:-1]))


def _compile(
    function: Callable[..., Any],
    static: tuple,
    structure: Any,
    shapes: tuple,
    light: bool,
    alone: bool,
) -> Any:
    _make_room_for_code()

    def one(leaves: list[jax.Array]) -> Any:
        return function(*static, *jax.tree.unflatten(structure, leaves))

    def only(leaves: list[jax.Array]) -> Any:
        # A batch of one needs no vmap, and traces and runs faster without it.
        return jax.tree.map(lambda array: jnp.asarray(array)[None], one(take(leaves, 0)))

    mapped = only if shapes[0][0][0] == 1 else jax.vmap(one)
    arguments = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in shapes]
    # On these programs, level 1 compiles in 60% of the default's time and runs as fast, and level
    # 0 in 35%. The YNNPACK library suits large matrices, and halves the speed of small ones.
    options: dict[str, Any] = {
        "xla_backend_optimization_level": int(not light),
        "xla_cpu_experimental_ynn_fusion_type": "",
    }
    if not alone:
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
        options["xla_cpu_multi_thread_eigen"] = False
    known = {name: value for name, value in options.items() if on_cpu() and _is_option(name, value)}
    # Philox has no loop, so it is twice as fast as the default generator to run and to compile.
    with ONE_AT_A_TIME, jax.default_prng_impl("philox4x32"):
        traced = jax.jit(mapped).trace(arguments)
    return traced.lower().compile(compiler_options=known)


def _make_room_for_code() -> None:
    """Forget every program if memory mappings are running out, which would crash the process.

    On a CPU one model's programs hold about 1,500, and Linux allows a process 65,530.
    """
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > MOST_MAPPINGS:
        _program.cache_clear()


@functools.cache
def _is_option(name: str, value: Any) -> bool:
    """XLA's options come and go between releases."""
    try:
        jax.jit(lambda: None).lower().compile(compiler_options={name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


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


def progress(total: int | None, unit: str, shown: bool = True) -> tqdm:
    """A bar that shows on a terminal once the work has lasted a while, and never in a pipe."""
    hidden = not shown or hasattr(_WORKER, "stopping")  # a worker's caller has the bar
    return tqdm(total=total, unit=f" {unit}", delay=2, leave=False, disable=hidden or None)


def in_chunks(function: Callable[..., Any], size: int, *batch: Any) -> Any:
    """`function` of each run of `size` data sets, in parallel, joined again."""
    total = batch_size(batch)
    with progress(total, "data sets", shown=total > 1) as bar:

        def run(first: int) -> Any:
            result = function(*take(batch, slice(first, first + size)))
            bar.update(min(size, total - first))
            return result

        return concatenate(in_parallel(run, range(0, total, size)))
