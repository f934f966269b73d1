"""Compile a function of one data set for a batch of fixed shape, once, and no harder than pays."""

import contextlib
import enum
import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled, Lowered

from mismeasure.engine.base import PyTree
from mismeasure.engine.store import Options, compile_or_load
from mismeasure.engine.tracing import arrays_in

MOST_MAPPINGS = 45_000

# Held while users' own Python runs, since NumPyro's handlers, for one, are not safe in threads.
ONE_AT_A_TIME = threading.RLock()
_LOOKING_UP = threading.Lock()


class Effort(enum.Enum):
    """XLA's optimisation level on a CPU, and whether it uses its newer emitters.

    The older ones compile in half the time, but fail to vectorise some loops. Higher levels
    run no faster.
    """

    LEAST = (0, False)
    SOME = (1, False)
    MOST = (1, True)

    @classmethod
    def worth(cls, work: int, alone: bool) -> "Effort":
        """Code is optimised the more, the more numbers it works through for each data set."""
        light, heavy = (30_000, 4_000_000) if alone else (15_000, 1_000_000)
        return cls.LEAST if work < light else cls.SOME if work < heavy else cls.MOST


class Mapping(enum.Enum):
    """How a function meets a batch."""

    TOGETHER = enum.auto()  # under `vmap`
    IN_TURN = enum.auto()  # in a loop that skips the padding, and where none waits for another
    WHOLE = enum.auto()  # it is a function of the batch


class Signature(NamedTuple):
    """Everything that compiled code depends on."""

    function: Callable[..., PyTree]
    static: tuple
    structure: jax.tree_util.PyTreeDef
    shapes: tuple  # and types, of the leaves, with the batch on the first axis
    effort: Effort
    alone: bool  # then it may spread over the cores, which in a batch are busy
    device: jax.Device  # it must be the thread's default
    mapping: Mapping = Mapping.TOGETHER


class _Program:
    """Each step is taken once, by the first thread that needs it."""

    def __init__(self, signature: Signature) -> None:
        self.signature, self.lock = signature, threading.Lock()
        self.lowered: Lowered | None = None
        self.code: Compiled | None = None
        self.arrays = ""

    def lower(self) -> Lowered | None:
        """None if that was done before."""
        with self.lock:
            if self.code is not None or self.lowered is not None:
                return None
            self.lowered, self.arrays = _lower(self.signature)
            return self.lowered

    def compile(self) -> Compiled:
        self.lower()
        with self.lock:
            if self.code is None:
                assert self.lowered is not None
                options, device = _options(self.signature), self.signature.device
                self.code, self.lowered = (
                    compile_or_load(self.lowered, self.arrays, options, device),
                    None,
                )
            return self.code


_program = functools.lru_cache(maxsize=256)(_Program)


def compiled(signature: Signature) -> Compiled:
    """The program takes the list of leaves, and how many of their rows are not padding."""
    with _LOOKING_UP:
        program = _program(signature)
    return program.compile()


def get_ready(signature: Signature, is_certain: bool) -> PyTree | None:
    """Trace a program and, if it is certain to be called, compile it on another thread.

    Tracing needs the interpreter and XLA does not, so the next program can be traced meanwhile.
    Returns the shapes of its results, or None if it was traced before.
    """
    with _LOOKING_UP:
        program = _program(signature)
    if (lowered := program.lower()) is None:
        return None

    def compile_quietly() -> None:
        with contextlib.suppress(Exception), jax.enable_x64(True):  # a call will raise it again
            program.compile()

    if is_certain:
        threading.Thread(target=compile_quietly).start()
    return lowered.out_info


def _lower(signature: Signature) -> tuple[Lowered, str]:
    """Also a digest of its constant arrays."""
    function, static, structure, shapes, *_ = signature
    _make_room_for_code()

    def one(leaves: list[jax.Array]) -> PyTree:
        return function(*static, *jax.tree.unflatten(structure, leaves))

    def mapped(leaves: list[jax.Array], count: jax.Array) -> PyTree:
        if signature.mapping is Mapping.WHOLE:
            return one(leaves)
        if len(leaves[0]) == 1:  # it traces and runs faster without vmap
            found = one([leaf[0] for leaf in leaves])
            return jax.tree.map(lambda array: jnp.asarray(array)[None], found)
        if signature.mapping is Mapping.TOGETHER:
            return jax.vmap(one)(leaves)
        return _in_turn(one, leaves, count)

    # With every argument kept, a program's text says all that it does.
    program = jax.jit(mapped, keep_unused=True)
    # Philox has no loop, so it is twice as fast as the default generator to run and to compile.
    with ONE_AT_A_TIME, jax.default_prng_impl("philox4x32"):
        traced = program.trace([jax.ShapeDtypeStruct(*each) for each in shapes], np.int32(0))
    return traced.lower(), arrays_in(traced.jaxpr)


def _in_turn(function: Callable[..., PyTree], leaves: list[jax.Array], count: jax.Array) -> PyTree:
    @jax.jit  # so that it is traced once
    def one(row: jax.Array, leaves: list[jax.Array]) -> PyTree:
        return function([jax.lax.dynamic_index_in_dim(leaf, row, 0, False) for leaf in leaves])

    def fill(row: jax.Array, results: PyTree) -> PyTree:
        return jax.tree.map(
            lambda whole, new: jax.lax.dynamic_update_index_in_dim(whole, new, row, 0),
            results,
            one(row, leaves),
        )

    empty = jax.tree.map(
        lambda each: jnp.zeros((len(leaves[0]), *each.shape), each.dtype),
        one.eval_shape(count, leaves),
    )
    return jax.lax.fori_loop(0, count, fill, empty)


def _options(signature: Signature) -> Options:
    if signature.device.platform != "cpu":
        return {}
    level, newer = signature.effort.value
    options: Options = {
        "xla_backend_optimization_level": level,
        "xla_cpu_use_fusion_emitters": newer,
        "xla_cpu_parallel_codegen_split_count": 4,  # the usual 32 pieces cost a tenth more
        "xla_cpu_prefer_vector_width": 512,  # where the processor has it
        # The YNNPACK library suits large matrices, and halves the speed of small ones.
        "xla_cpu_experimental_ynn_fusion_type": "",
    }
    if not signature.alone:
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
        options["xla_cpu_multi_thread_eigen"] = False
    return {name: value for name, value in options.items() if _is_option(name, value)}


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
