"""Compiled code, kept on disk from one process to the next.

JAX's own cache is a global setting, has no bound by default, and never mends a damaged entry.
"""

import contextlib
import functools
import hashlib
import os
import platform
import re
import tempfile
import threading
import zlib
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jaxlib
import platformdirs
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.stages import Compiled, Lowered

MOST_BYTES = 2**29

Options: TypeAlias = dict[str, Any]  # XLA's, by name

_THREAD = threading.local()
jax.monitoring.register_event_listener(
    lambda event, **_: vars(_THREAD).get("events", []).append(event)
)


def compile_or_load(
    lowered: Lowered, arrays: str, options: Options, device: jax.Device
) -> Compiled:
    """An entry is named by the program's text, its `arrays`, and all that compiling depends on."""
    text, folder = lowered.as_text(), _folder()
    if folder is None or "callback" in text:  # the Python that it calls is not in the text
        return lowered.compile(options)
    versions = jax.__version__, jaxlib.__version__, device.client.platform_version
    settings = arrays, options, os.environ.get("XLA_FLAGS"), jax.tree.leaves(lowered.out_info)
    described = repr((versions, settings, device.device_kind, device.id, _processor())) + text
    path = folder / f"{hashlib.sha256(described.encode()).hexdigest()}.program"
    # Whatever is wrong with an entry, the remedy is to compile and write it again.
    with contextlib.suppress(Exception):
        code = _read(path)
        return deserialize_and_load(
            code, lowered.in_tree, lowered.out_tree, device.client, [device]
        )
    _THREAD.events = []
    program = lowered.compile(options)
    # Code that came out of JAX's own cache lacks some of its parts if it is serialised again.
    if not any("cache_hit" in event for event in vars(_THREAD).pop("events")):
        with contextlib.suppress(Exception):  # neither a full disk nor odd code stops a fit
            _write(path, serialize(program)[0])
            _evict(folder)
    return program


def _folder() -> Path | None:
    """Inside JAX's cache folder if the user chose one, and none if they turned its cache off."""
    settings = jax.config.values
    chosen = settings["jax_compilation_cache_dir"]
    if not settings["jax_enable_compilation_cache"] or chosen == "" or "://" in str(chosen):
        return None
    with contextlib.suppress(OSError, RuntimeError):
        root = Path(chosen).absolute() if chosen else platformdirs.user_cache_path("mismeasure")
        if root.is_absolute():  # it is not if there is no home
            folder = root / f"programs-{_user()}"
            folder.mkdir(0o700, parents=True, exist_ok=True)
            return folder if _is_private(folder.stat()) else None
    return None


def _user() -> int:
    return os.getuid() if os.name == "posix" else 0


def _is_private(status: os.stat_result) -> bool:
    """Loading an entry runs code, so nobody else may have been able to write it."""
    return os.name != "posix" or (status.st_uid == _user() and not status.st_mode & 0o022)


@functools.cache
def _processor() -> str:
    """Unlike machines may share a home, and code for one would crash on another."""
    with contextlib.suppress(OSError):
        found = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        if found:
            return found[0]
    return f"{platform.machine()} {platform.node()}"


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        if not _is_private(os.fstat(file.fileno())):
            raise PermissionError(path)
        name, _, code = zlib.decompress(file.read()).partition(b"\n")  # which checks its checksum
    if name != path.name.encode():
        raise ValueError(f"{path} holds another program")
    with contextlib.suppress(OSError):
        path.touch()
    return code


def _write(path: Path, code: bytes) -> None:
    handle, draft = tempfile.mkstemp(".program", dir=path.parent)  # if left, it is evicted
    with open(handle, "wb") as file:
        file.write(zlib.compress(path.name.encode() + b"\n" + code, 1))
    os.replace(draft, path)


def _evict(folder: Path) -> None:
    """Delete the entries that were used longest ago, until the rest fit."""
    limit = jax.config.values["jax_compilation_cache_max_size"]
    room = MOST_BYTES if limit < 0 else limit
    entries = {path: path.stat() for path in folder.glob("*.program")}
    for path in sorted(entries, key=lambda path: -entries[path].st_mtime):
        room -= entries[path].st_size
        if room < 0:
            path.unlink(missing_ok=True)
