"""Compiled code on disk."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from mismeasure.engine import batching, compiling, store

posix = pytest.mark.skipif(os.name != "posix", reason="it is about POSIX permissions")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache, as a user who has set nothing has."""
    chosen = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", None)
    monkeypatch.setattr(store.platformdirs, "user_cache_path", lambda name: tmp_path / name)
    compilation_cache.reset_cache()
    yield store._folder()
    jax.config.update("jax_compilation_cache_dir", chosen)
    compilation_cache.reset_cache()


@pytest.fixture
def compiles(monkeypatch):
    """Whether a function, met as in a new process, is compiled. Its result must be right."""
    count, original = [], jax.stages.Lowered.compile
    monkeypatch.setattr(
        store.Lowered, "compile", lambda *a, **k: count.append(1) or original(*a, **k)
    )

    def check(function=lambda x, y: x + 2 * y):
        compiling._program.cache_clear()
        count.clear()
        x, y = np.arange(2000.0), np.ones(2000)
        found = batching.batched(function, width=1)(x[None], y[None])
        np.testing.assert_allclose(found[0], function(x, y))
        return bool(count)

    return check


def test_code_is_compiled_once_and_no_setting_changes(folder, compiles):
    settings = jax.config.values
    assert [compiles(), compiles()] == [True, False]
    assert jax.config.values == settings


def test_programs_that_differ_only_slightly_are_told_apart(folder, compiles):
    first, second = np.random.default_rng(0).normal(size=2000) * np.ones((2, 1))
    second[1000] += 1
    functions = (lambda x, y: -x, lambda x, y: -y, lambda x, y: x * first, lambda x, y: x * second)
    assert all(map(compiles, functions))
    assert not any(map(compiles, functions))


def test_a_program_that_calls_python_is_not_kept(folder):
    for factor in (2, 3):

        def scaled(x, factor=factor):
            return jax.pure_callback(lambda x: factor * x, jnp.zeros((), jnp.float32), x)

        assert batching.batched(scaled, width=1)(np.ones(1, np.float32)) == factor
    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    "damage",
    [
        lambda code: b"",
        lambda code: code[: len(code) // 2],
        lambda code: code[:900] + bytes([code[900] ^ 1]) + code[901:],
    ],
)
def test_a_damaged_entry_is_replaced(damage, folder, compiles):
    compiles()
    [entry] = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


@posix
def test_nothing_that_others_could_have_written_is_loaded(folder, compiles):
    compiles()
    [entry] = folder.iterdir()
    entry.chmod(0o666)
    assert [compiles(), compiles()] == [True, False]
    folder.chmod(0o777)
    assert [compiles(), compiles()] == [True, True]


def test_a_cache_that_cannot_be_made_is_no_error(folder, compiles):
    folder.rmdir()
    folder.parent.rmdir()
    folder.parent.write_text("a file is in the way")
    assert [compiles(), compiles()] == [True, True]


def test_the_entries_used_longest_ago_make_room(folder, compiles, monkeypatch):
    functions = [lambda x, y, k=k: x + k * y for k in (2, 3, 4)]
    compiles(functions[0])
    monkeypatch.setattr(store, "MOST_BYTES", 2.5 * next(folder.iterdir()).stat().st_size)
    assert [compiles(functions[k]) for k in (1, 0, 2, 0, 1)] == [True, False, True, False, True]
    assert len(list(folder.iterdir())) == 2


def test_the_cache_is_off_if_the_user_turned_jaxs_off(folder, compiles):
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        assert [compiles(), compiles()] == [True, True]
    finally:
        jax.config.update("jax_enable_compilation_cache", True)


def test_later_processes_compile_nothing_and_get_the_same_result(tmp_path):
    """That holds too once only JAX's own cache has the code."""
    program = """
import jax, numpy as np, mismeasure as mm
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
x, y = np.random.default_rng(0).normal(size=(2, 30))
found = mm.fit("y ~ x", {"x": x, "y": y}, method="ml").summary()["estimate"].tolist()
print(found, events.count("/jax/compilation_cache/cache_misses"), sep=";")
"""
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def fit(without=None):
        for entry in tmp_path.glob(without or "nothing"):
            entry.unlink()
        command = [sys.executable, "-c", program]
        printed = subprocess.check_output(command, env=os.environ | settings, text=True)
        return printed.strip().split(";")

    estimates, compiled = fit()
    assert int(compiled) > 0
    assert fit(without="*/*.program") == fit() == [estimates, "0"]
