"""Know a user's Python by its code, and by the variables and other code of theirs that it reads.

Comments, and a function's place in its file, do not count. Files that it reads and the insides of
libraries are not seen, so an edition stands beside a check of the numbers that the code gives.
"""

import functools
import hashlib
import sys
import types
from collections.abc import Iterator, Mapping

import numpy as np


def edition_of(code: object) -> str:
    found = hashlib.sha256()
    for part in _contents(code, {}):
        found.update(part + b"\0")
    return found.hexdigest()[:16]


def _contents(thing: object, seen: dict[int, tuple[int, object]]) -> Iterator[bytes]:
    if isinstance(thing, str | bytes | int | float | complex | range | np.generic | None):
        yield repr(thing).encode()
    elif id(thing) in seen:
        yield b"again %d" % seen[id(thing)][0]
    else:
        if not isinstance(thing, tuple | frozenset):  # equal ones may or may not be one object
            seen[id(thing)] = len(seen), thing
        yield type(thing).__name__.encode()
        for part in _parts(thing):
            yield from _contents(part, seen)


def _parts(thing: object) -> list[object]:
    match thing:
        case types.CodeType():
            return [thing.co_code, thing.co_names, thing.co_consts]
        case types.FunctionType() if is_users(thing.__module__):
            names = list(_names(thing.__code__))
            read = [thing.__globals__.get(name) for name in names]
            read += [cell.cell_contents for cell in thing.__closure__ or () if cell != _EMPTY]
            modules = [m for m in read if isinstance(m, types.ModuleType) and is_users(m.__name__)]
            read += [vars(module).get(name) for module in modules for name in names]
            return [thing.__code__, thing.__defaults__, thing.__kwdefaults__, *read]
        case types.MethodType():
            return [thing.__func__, thing.__self__]
        case functools.partial():
            return [thing.func, thing.args, thing.keywords]
        case type() if is_users(thing.__module__):
            own = vars(thing).items()
            return [*thing.__bases__, *(x for name, x in own if callable(x) or name[:2] != "__")]
        case property():
            return [thing.fget]
        case type() | types.ModuleType():
            return [thing.__name__]
        case Mapping():
            return list(thing.items())
        case list() | tuple():
            return list(thing)
        case set() | frozenset():
            return [*sorted(map(repr, thing))]
    if hasattr(type(thing), "__array__"):
        array = np.asarray(thing)
        cells = (
            array.tolist() if array.dtype.hasobject else hashlib.sha256(array.tobytes()).digest()
        )
        return [array.shape, cells]
    if is_users(type(thing).__module__) or isinstance(thing, types.SimpleNamespace):
        return [type(thing), getattr(thing, "__dict__", None)]
    return [getattr(thing, "__name__", None), getattr(thing, "__wrapped__", None)]


_EMPTY = types.CellType()


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def is_users(module: str | None) -> bool:
    """Whether it is neither Python's own nor an installed library's."""
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    package = (module or "").partition(".")[0]
    return package not in (*sys.stdlib_module_names, "mismeasure") and "-packages" not in file
