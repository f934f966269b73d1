"""Know a user's function by what it computes now, and not by which object it is.

Compiled code holds whatever globals and closures the function read when it was traced.
"""

import contextlib
import hashlib
import re
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

_EDITION = jax.make_user_context()


def traced_as(edition: object) -> contextlib.AbstractContextManager[None]:
    """JAX keeps the traces of a user's `jit` and `scan`. In here, only this edition's count."""
    return _EDITION(edition)


def fingerprint(program: ClosedJaxpr) -> str:
    """The same for programs with the same steps and the same constants."""
    return _digest(re.sub(r" at 0x\w+", "", str(program)), _constants(program))


def arrays_in(program: ClosedJaxpr) -> str:
    """A digest of its constant arrays, which JAX 0.12 leaves out of a lowered program's text."""
    return _digest("", filter(np.ndim, _constants(program)))


def _digest(text: str, constants: Iterator[jax.typing.ArrayLike]) -> str:
    found = hashlib.sha256(text.encode())
    for constant in constants:
        is_key = jax.dtypes.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
        found.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return found.hexdigest()


def current_fingerprint(function: Callable[..., object], *arguments: object) -> str:
    """That of what the function computes now. Any traces that JAX kept from before are dropped."""

    def traced() -> str:
        return fingerprint(jax.make_jaxpr(lambda *own: function(*own))(*arguments))

    with traced_as(object()):
        fresh = traced()
    if traced() != fresh:
        jax.clear_caches()
    return fresh


def _constants(part: object) -> Iterator[jax.typing.ArrayLike]:
    """A program's text leaves out its arrays, and may round its numbers."""
    if isinstance(part, ClosedJaxpr | Jaxpr):  # which from JAX 0.12 are one class
        yield from getattr(part, "consts", ())
        yield from _constants(
            [*part.outvars, *([*e.invars, *e.params.values()] for e in part.eqns)]
        )
    elif isinstance(part, Literal):
        yield part.val
    elif isinstance(part, list | tuple):
        for each in part:
            yield from _constants(each)
