import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import VALIDATED, assert_same_posterior, linear_data
from scipy import stats

import mismeasure as mm
from mismeasure.engine import batching, compiling, driver, history, linalg
from mismeasure.engine.independence import walk_along


@pytest.mark.parametrize("steps", [1, 3, 16])
def test_every_step_of_the_walk_is_a_posterior_draw(steps, float64):
    target, proposal = np.array([0.5, 0.3, 0.2, 0.0]), np.array([0.03, 0.17, 0.5, 0.3])
    rng, runs = np.random.default_rng(0), 200_000
    pools = np.column_stack(
        [rng.choice(4, runs, p=target), rng.choice(4, (runs, steps), p=proposal)]
    )
    chosen = jax.jit(jax.vmap(walk_along))(jnp.log(target / proposal)[pools], rng.random(runs))
    for draws in np.take_along_axis(pools, np.asarray(chosen), 1).T:
        counts = np.bincount(draws, minlength=4)
        assert counts[3] == 0
        assert stats.chisquare(counts[:3], runs * target[:3]).pvalue > 1e-4


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ([1, 1, 1, 1], [1, 2, 3]),
        ([1, 0, 0, 0], [0, 0, 0]),
        ([0, 0, 0, 0], [0, 0, 0]),
        ([0, 0, 1, 0], [2, 2, 2]),
        ([0, 0, 1, 0.9], [2, 2, 2]),
    ],
)
def test_the_walk_never_moves_to_a_point_of_no_weight(weights, expected, float64):
    assert walk_along(jnp.log(jnp.array(weights, float)), 0.5).tolist() == expected


@pytest.mark.parametrize("size", [1, 2, 7])
def test_the_sweep_inverts_as_lapack_does(size, float64):
    root = np.random.default_rng(size).normal(size=(size, size + 2))
    matrix = root @ root.T
    np.testing.assert_allclose(linalg.invert_positive(jnp.asarray(matrix)), np.linalg.inv(matrix))


@pytest.mark.parametrize("sampler", ["independence", "nuts"])
def test_the_accelerator_path_gives_the_same_posterior(sampler, monkeypatch):
    data = linear_data(groups=3)
    expected = mm.fit_many(VALIDATED, data, by="group")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(linalg, "on_cpu", lambda: True)  # LAPACK is still what runs
    monkeypatch.setattr(driver, "lanes", lambda work, most: 4)
    before = history._join_on_device._cache_size()
    found = mm.fit_many(VALIDATED, data, by="group", sampler=sampler, seed=1)
    assert history._join_on_device._cache_size() > before
    assert_same_posterior(*(each.set_index(["group", "parameter"]) for each in (found, expected)))


@pytest.mark.parametrize(("count", "alone"), [(1, True), (1, False), (150, False)])
def test_a_function_is_mapped_over_every_data_set(count, alone):
    rows = np.random.default_rng(0).normal(size=(count, 5))
    squares = batching.over_datasets(jnp.power, 2.0, work=5, alone=alone)(rows)
    np.testing.assert_allclose(squares, 2**rows, rtol=1e-14)


def test_chunks_are_spread_over_several_devices():
    program = """
import threading, jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
from mismeasure.engine import batching
batching.on_cpu = lambda: False
both = threading.Barrier(2, timeout=60)
def double(chunk):
    both.wait()
    found = batching.batched(lambda x: 2 * x, width=2, stay=True)(chunk)
    return np.asarray(found), np.full(len(chunk), found.device.id)
doubled, devices = batching.in_chunks(double, 2, np.arange(4.0))
assert list(doubled) == [0, 2, 4, 6] and set(devices) == {0, 1}
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="the limit on memory mappings is Linux's")
def test_old_programs_are_released_before_mappings_run_out(monkeypatch):
    monkeypatch.setattr(compiling, "_program", functools.lru_cache(compiling._program.__wrapped__))
    monkeypatch.setattr(compiling, "MOST_MAPPINGS", 0)
    for function in (jnp.sin, jnp.cos):
        assert batching.batched(function, width=1)(np.zeros(1)) == function(0.0)
    assert compiling._program.cache_info().currsize == 0
