import dataclasses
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
from mismeasure.engine import assessment, batching, compiling, driver, independence, linalg
from mismeasure.engine.base import Model, Status
from mismeasure.engine.independence import walk_along
from mismeasure.engine.mode import Mode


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


@pytest.mark.parametrize("size", [1, 2, 7])
def test_swept_factorisations_match_lapack(size, float64):
    rng = np.random.default_rng(size)
    square, tall = rng.normal(size=(size, size)), rng.normal(size=(20, size))
    square[0, 0] *= size == 1  # so that it needs a pivot
    gram = tall.T @ tall
    np.testing.assert_allclose(linalg._gauss_jordan(square), np.linalg.inv(square), atol=1e-12)
    np.testing.assert_allclose(linalg._cholesky(gram), np.linalg.cholesky(gram), atol=1e-12)
    assert np.isnan(linalg._cholesky(-gram)).any()
    no_first, few_rows = tall * (np.arange(size) > 0), tall * (np.arange(20) < 2)[:, None]
    for matrix in (tall, tall[:3], no_first, few_rows):
        expected = np.abs(np.linalg.qr(matrix, "r"))
        np.testing.assert_allclose(np.abs(linalg._householder(matrix)), expected, atol=1e-12)


@pytest.mark.parametrize(("size", "share"), [(1, 0.35), (2, 1.0), (8, 1.0), (8, 0.35)])
def test_proposals_have_the_density_that_they_are_weighed_by(size, share, float64):
    """Then weights against a normal density average its integral, and give its moments."""
    root = np.eye(size) + 0.3 * np.tri(size, k=-1)
    mode = Mode(jnp.zeros(size), jnp.asarray(root), 0.0, True, 0)
    key = jax.random.PRNGKey(size)
    state = independence.start(Normal(), 800, None, mode, key, share, 1)
    draws, log_proposal, _ = jax.jit(independence._propose)(key, state)
    squares = np.sum(np.linalg.solve(root, draws) ** 2, axis=0)
    weights = np.exp(-squares / 2 - log_proposal)
    for terms, expected in ((weights, 1), (weights * squares, size)):
        assert terms.mean() == pytest.approx(expected, abs=4 * stats.sem(terms))


@pytest.fixture
def as_if_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(driver, "WIDEST", 4)
    monkeypatch.setattr(driver, "NARROWING", 2)


@pytest.fixture
def calls(monkeypatch):
    made, compiled = [], batching.compiled
    monkeypatch.setattr(batching, "compiled", lambda each: made.append(each) or compiled(each))
    return made


@pytest.mark.parametrize("sampler", ["independence", "nuts"])
@pytest.mark.slow
def test_the_accelerator_path_gives_the_same_posterior(sampler, request, calls):
    data = linear_data(groups=3)
    expected = mm.fit_many(VALIDATED, data, by="group")
    request.getfixturevalue("as_if_on_an_accelerator")
    found = mm.fit_many(VALIDATED, data, by="group", sampler=sampler, seed=1)
    assert any(each.function is assessment._each for each in calls)
    assert_same_posterior(*(each.set_index(["group", "parameter"]) for each in (found, expected)))


@dataclasses.dataclass(frozen=True)
class Normal(Model):
    def report(self, position, data):
        return position


@dataclasses.dataclass(frozen=True)
class Banana(Normal):
    """x ~ Normal(0, 1) and y ~ Normal(bend·x², 1). The more it bends, the longer it takes."""

    def start(self, bend):
        return jnp.zeros(2)

    def log_density(self, position, bend):
        x, y = position
        return -(x**2 + (y - bend * x**2) ** 2) / 2

    def work(self, bend):
        return 2


def sample_bananas(which=slice(None), **run):
    bends, keys = np.r_[np.linspace(0, 0.45, 9), np.nan], batching.keys_for(0, range(10))
    samplers = independence.INDEPENDENCE, independence.CAUTIOUS_INDEPENDENCE
    run = driver.Run(keep_draws=True, **run)
    return bends[which], driver.sample(Banana(), bends[which], keys[which], samplers, run)


@pytest.mark.parametrize("accelerator", [False, True])
def test_data_sets_run_as_long_as_each_needs_whatever_their_neighbours(accelerator, request):
    if accelerator:
        request.getfixturevalue("as_if_on_an_accelerator")
    bends, found = sample_bananas()
    assert list(found.status) == [Status.OK] * 9 + [Status.NOT_FINITE]
    assert len({each.shape[-1] for each in found.draws[:9]}) > 1
    estimate, mcse = found.summary[:9, 1, 0], found.summary[:9, 1, 5]
    np.testing.assert_array_less(np.abs(estimate - bends[:9]), 4 * mcse)
    np.testing.assert_allclose([each[1].mean() for each in found.draws[:9]], estimate)
    others = np.array([8, 9, 0, 7, 6])
    np.testing.assert_array_equal(sample_bananas(others)[1].summary, found.summary[others])


@pytest.mark.parametrize("accelerator", [False, True])
def test_a_run_of_fixed_length_has_just_that_many_draws(accelerator, request):
    if accelerator:
        request.getfixturevalue("as_if_on_an_accelerator")
    _, found = sample_bananas(slice(3), draws=700, warmup=700)
    assert {each.shape for each in found.draws} == {(2, 4, 700)}
    np.testing.assert_allclose([each.mean((1, 2)) for each in found.draws], found.summary[..., 0])


def test_a_chunk_that_does_not_fit_is_halved(monkeypatch):
    compiled = batching.compiled

    def within_four(signature):
        if signature.shapes[0][0][0] > 4:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return compiled(signature)

    monkeypatch.setattr(batching, "compiled", within_four)
    bends, found = sample_bananas(slice(9))
    assert (found.status == Status.OK).all()
    np.testing.assert_array_less(np.abs(found.summary[:, 1, 0] - bends), 4 * found.summary[:, 1, 5])
    roots = batching.over_datasets(jnp.sqrt, work=1, alone=False)(np.arange(11.0))
    np.testing.assert_allclose(roots**2, np.arange(11))


def test_a_chunk_of_a_linear_study_is_a_few_compiled_calls(calls):
    study = mm.load_study("validation")
    scenario, bayes = {"m": 50, "error_sd": 0.5}, {"bayes": study.analyses["bayes"]}
    dataclasses.replace(study, scenarios=scenario, analyses=bayes).run(256, chunk_size=128)
    assert 0 < len(calls) / 2 <= 30


@pytest.mark.parametrize(("count", "alone"), [(1, True), (1, False), (150, False)])
def test_a_function_is_mapped_over_every_data_set(count, alone):
    rows = np.random.default_rng(0).normal(size=(count, 5))
    squares = batching.over_datasets(jnp.power, 2.0, work=5, alone=alone)(rows)
    np.testing.assert_allclose(squares, 2**rows, rtol=1e-14)


def test_a_cpu_in_an_accelerators_place_hands_lapack_no_batch(as_if_on_an_accelerator, float64):
    """Two such batches at once would hang."""
    matrices = np.arange(1.0, 6)[:, None, None] * np.array([[2.0, 1], [1, 2]])
    program = jax.jit(jax.vmap(linalg.eigh))
    np.testing.assert_allclose(program(matrices)[0], np.outer(np.arange(1, 6), [1, 3]))
    [call] = [line for line in program.lower(matrices).as_text().splitlines() if "lapack" in line]
    assert "tensor<5x" not in call


def test_chunks_are_spread_over_several_devices():
    program = """
import threading, jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
from mismeasure.engine import batching
batching.on_cpu = lambda: False
both = threading.Barrier(2, timeout=60)
def double(width, chunk):
    both.wait()
    found = batching.batched(lambda x: 2 * x, width=width, stay=True)(chunk)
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
