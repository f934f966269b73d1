"""Call a user's estimator on one data set at a time: here, or in a process for each core.

Those processes import this module, so it does not import JAX.
"""

import contextlib
import functools
import inspect
import multiprocessing
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mismeasure.errors import InputError
from mismeasure.studies.editions import edition_of, is_users

Function: TypeAlias = Callable[..., Any]
Figures: TypeAlias = dict[str, list[float]]  # by parameter: estimate, SD, and perhaps the interval
LONGEST_MESSAGE = 300
_WORKERS_ENVIRONMENT = {
    "JAX_ENABLE_X64": "1",
    "JAX_PLATFORMS": "cpu",
    **{f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")},
}


class Task(NamedTuple):
    data: Mapping[str, np.ndarray]
    key: np.ndarray  # two 32-bit words


class Failure(NamedTuple):
    message: str
    is_malformed: bool = False  # what it returned is not of the form that a study reads


def randomness_of(function: Function) -> str | None:
    """`rng` or `key`, if that is its second parameter's name."""
    with contextlib.suppress(ValueError):  # it has no signature to read
        second = list(inspect.signature(function).parameters)[1:2]
        return second[0] if second in (["rng"], ["key"]) else None
    return None


def refuse_signature(function: Function) -> None:
    """A function that could never be called is a slip, and no failure of the method."""
    try:
        signature = inspect.signature(function, follow_wrapped=False)
        signature.bind({}, **dict.fromkeys(filter(None, [randomness_of(function)])))
    except ValueError:
        return
    except TypeError as error:
        raise InputError(
            f"An estimator is called with one data set, and then rng or key if it asks: {error}. "
            "For a scenario's settings, write the analysis as a function of them."
        ) from error


def read(returned: Any, number: Callable[[Any], Any] = float) -> dict[str, list[Any]]:
    """Each parameter's two or four figures."""
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        found = {name: list(map(number, own)) for name, own in returned.items()}
        if found and all(isinstance(name, str) and len(x) in (2, 4) for name, x in found.items()):
            return found
    raise InputError(
        "An estimator must return {parameter: (estimate, sd)} or {parameter: (estimate, sd, lower, "
        f"upper)}}, each figure one number, and this one returned {returned!r:.200}."
    )


def _one_number(figure: Any) -> float:
    return np.asarray(figure, float).item()  # None is NaN


@contextlib.contextmanager
def seeded(key: np.ndarray) -> Iterator[None]:
    """So that code which draws from np.random or random gives one result, wherever it runs."""
    states = np.random.get_state(), random.getstate()  # noqa: NPY002
    np.random.seed(key)  # noqa: NPY002
    random.seed(key.tobytes())
    try:
        yield
    finally:
        np.random.set_state(states[0])  # noqa: NPY002
        random.setstate(states[1])


def call(function: Function, randomness: str | None, task: Task) -> Figures | Failure:
    """It gets copies of the arrays, which other analyses read too."""
    source: dict[str, object] = {}
    if randomness == "rng":
        source["rng"] = np.random.default_rng(task.key)
    elif randomness == "key":
        import jax

        source["key"] = jax.random.wrap_key_data(jax.numpy.asarray(task.key), impl="threefry2x32")
    try:
        with seeded(task.key):
            returned = function({name: x.copy() for name, x in task.data.items()}, **source)
    except Exception as error:
        return Failure(" ".join(f"{type(error).__name__}: {error}".split())[:LONGEST_MESSAGE])
    if returned is None:
        return Failure("the estimator returned None")
    try:
        return read(returned, _one_number)
    except InputError as error:
        return Failure(str(error), is_malformed=True)


def _call_each(
    pickled: bytes, edition: str, randomness: str | None, tasks: Sequence[Task]
) -> list[Figures | Failure] | None:
    """None unless the function arrives as it left: other modules are imported afresh."""
    try:
        function = pickle.loads(pickled)
    except Exception:
        return None
    if edition_of(function) != edition:
        return None
    return [call(function, randomness, task) for task in tasks]


def _pickled(function: Function) -> bytes:
    """With whatever it reads of its own module, which other processes then need not run again."""
    import cloudpickle

    name = getattr(getattr(function, "func", function), "__module__", "")
    copied = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        if name in sys.modules and is_users(name) and name not in copied:
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return cloudpickle.dumps(function)


def call_in_processes(
    function: Function, tasks: Sequence[Task], lock: contextlib.AbstractContextManager
) -> list[Figures | Failure] | None:
    """None if there is one core, or the function cannot be sent. `lock` keeps it from running."""
    import loky

    # A daemon, as a Dask worker is, may have no children.
    if (cores := loky.cpu_count()) == 1 or multiprocessing.current_process().daemon:
        return None
    try:
        with lock:
            sent = _pickled(function), edition_of(function), randomness_of(function)
    except Exception:
        return None
    pool = loky.get_reusable_executor(cores, timeout=60, env=_WORKERS_ENVIRONMENT)
    size = -(-len(tasks) // (2 * cores))
    shares = [tasks[first : first + size] for first in range(0, len(tasks), size)]
    found = list(pool.map(functools.partial(_call_each, *sent), shares))
    return None if None in found else [each for share in found for each in share]
