"""The engine, through `mm.sample`, against posteriors that are known exactly."""

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import assert_same_posterior
from numpyro import distributions as dist
from scipy import special, stats

import mismeasure as mm
from mismeasure.engine import compiling

COUNTS = np.array([[0, 2, 1, 0, 3], [9, 4, 7, 5, 6], [1, 0, 0, 0, 0]], float)


def log_rate(params, data):
    """A Gamma(2, 1) prior on a Poisson rate, and two correlated normals."""
    a, b = params["pair"]
    rate = (2 + data["counts"].sum()) * params["log_rate"] - 6 * jnp.exp(params["log_rate"])
    return rate - (a - 100) ** 2 / 2 - (b - a) ** 2 / (2 * 0.01)


POISSON = mm.Model(log_rate, {"log_rate": 0.0, "pair": np.zeros(2)})


def exact(counts):
    shape = 2 + counts.sum()
    return pd.DataFrame(
        {
            "estimate": [special.digamma(shape) - np.log(6), 100, 100],
            "sd": [special.polygamma(1, shape) ** 0.5, 1, 1.01**0.5],
        },
        ["log_rate", "pair[0]", "pair[1]"],
    )


@pytest.mark.parametrize("sampler", ["auto", "hmc", "nuts", "rwm", "independence"])
def test_each_sampler_finds_the_exact_posterior(sampler):
    fit = mm.sample(POISSON, {"counts": COUNTS[0]}, sampler=sampler, ess=3000)
    assert fit.converged
    assert fit.sampler == sampler.replace("auto", "independence")
    assert fit.summary()["ess_bulk"].min() >= 3000
    assert_same_posterior(fit.summary(), exact(COUNTS[0]), 0.07)


def test_a_level_sets_the_intervals():
    fit = mm.sample(POISSON, {"counts": COUNTS[0]}, level=0.5)
    many = mm.sample_many(POISSON, {"counts": COUNTS}, level=0.5).set_index("parameter")
    for table in (fit.summary(), fit.derive(lambda p: p), many):
        ends = table.loc[["pair[0]"], ["lower", "upper"]]
        assert np.abs(ends - stats.norm(100).ppf([0.25, 0.75])).max(axis=None) < 0.15
    for level in (95, 0, 1, "0.9", None, np.nan):
        with pytest.raises(mm.InputError, match="level must be a number between 0 and 1"):
            mm.sample(POISSON, {"counts": COUNTS[0]}, level=level)


def test_a_fixed_run_has_that_length_and_a_short_one_is_flagged():
    with pytest.warns(mm.ConvergenceWarning):
        fit = mm.sample(POISSON, {"counts": COUNTS[0]}, draws=41, warmup=100)
    assert fit.draws["log_rate"].shape == (4, 41)
    assert not fit.converged
    assert "FLAGGED" in repr(fit)


def test_a_failed_data_set_leaves_the_others_untouched():
    clean = mm.sample_many(POISSON, {"counts": COUNTS})
    for number, own in clean.groupby("dataset"):
        assert_same_posterior(own.set_index("parameter"), exact(COUNTS[number]))
    with pytest.warns(mm.ConvergenceWarning, match="1 of 3"):
        spoilt = mm.sample_many(POISSON, {"counts": COUNTS * [[1], [np.nan], [1]]})
    assert spoilt.query("dataset == 1")["status"].str.contains("not finite").all()
    pd.testing.assert_frame_equal(spoilt.query("dataset != 1"), clean.query("dataset != 1"))


def test_a_second_mode_is_not_passed_off_as_converged():
    def two_peaks(params, data):
        return jnp.logaddexp(*(-50 * (params["x"] - jnp.array([-3, 3])) ** 2))

    with pytest.warns(mm.ConvergenceWarning):
        assert not mm.sample(mm.Model(two_peaks, {"x": 0.1})).converged


def test_a_numpyro_model_with_constraints_and_sizes():
    def model(size, successes):
        chance = numpyro.sample("chance", dist.Beta(1, 1).expand([size]))
        numpyro.deterministic("difference", chance[1] - chance[0])
        numpyro.sample("successes", dist.Binomial(20, chance), obs=successes)

    fit = mm.sample(mm.Model.from_numpyro(model), {"size": 2, "successes": [3, 15]})
    first, second = stats.beta(4, 18), stats.beta(16, 6)
    expected = {
        "estimate": [first.mean(), second.mean(), second.mean() - first.mean()],
        "sd": [first.std(), second.std(), np.hypot(first.std(), second.std())],
    }
    assert_same_posterior(
        fit.summary(), pd.DataFrame(expected, ["chance[0]", "chance[1]", "difference"])
    )


def test_a_large_model_with_unequal_scales_goes_to_hmc():
    scales = np.geomspace(0.01, 100, 300)
    model = mm.Model(lambda p, data: -jnp.sum((p["x"] / data) ** 2) / 2, {"x": np.zeros(300)})
    fit = mm.sample(model, scales, ess=400)
    assert (fit.converged, fit.sampler) == (True, "hmc")
    np.testing.assert_allclose(fit.summary()["sd"], scales, rtol=0.2)


def test_calibration_passes_a_right_likelihood_and_fails_a_wrong_one():
    def simulate(key):
        mean, *noise = jax.random.normal(key, (6,))
        return {"mean": mean}, {"y": mean + jnp.array(noise), "sd": jnp.ones(())}

    def density(params, data):
        return (
            -(params["mean"] ** 2) / 2
            - jnp.sum(((data["y"] - params["mean"]) / data["sd"]) ** 2) / 2
        )

    def overconfident(key):
        truth, data = simulate(key)
        return truth, data | {"sd": 0.6 * data["sd"]}

    analysis = {"model": mm.Model(density, {"mean": 0.0})}
    right = mm.sbc(simulate, analysis, replicates=320)
    assert right.passed
    assert len(right.plot().axes) == 1
    assert not mm.sbc(overconfident, analysis, replicates=320).passed


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mm.sample(POISSON, {"counts": COUNTS[0]}, sampler="gibbs"), "nuts"),
        (lambda: mm.sample(mm.Model(lambda p, _: p["x"], {"x": np.zeros(2)})), "one number"),
        (lambda: mm.sample_many(POISSON, {"counts": COUNTS, "other": np.ones(2)}), "first axis"),
        (lambda: mm.sample(POISSON, {"counts": ["a"]}), "must be numbers"),
    ],
)
def test_bad_models_and_data_are_refused(call, message):
    with pytest.raises(mm.InputError, match=message):
        call()


MASKED = np.ma.masked_equal([1.0, 999.0], 999.0)


@pytest.mark.parametrize(
    "data",
    [
        MASKED,
        {"y": MASKED},
        {"y": [MASKED, MASKED]},
        {"y": [1.0, np.ma.masked]},
        {"y": {"nested": (MASKED,)}},
        {"y": [1.0, None]},
        {"y": [1.0, pd.NA]},
        {"y": pd.array([1, None], "Int64")},
        {"y": pd.Categorical([1, None])},
        {"y": pd.DataFrame({"a": [1.5, None]}, dtype="Float64")},
        {"y": pa.array([1.0, None])},
        {"y": pl.DataFrame({"a": [1.0, None]})},
        pd.DataFrame({"y": [1.5, None]}, dtype="float64[pyarrow]"),
        pl.DataFrame({"y": [1.0, None]}),
    ],
)
@pytest.mark.parametrize("sample", [mm.sample, mm.sample_many])
def test_cells_marked_as_missing_are_refused(sample, data):
    with pytest.raises(mm.InputError, match="masked or missing"):
        sample(mm.Model(lambda p, _: -(p["x"] ** 2), {"x": 0.0}), data)


def test_nan_and_containers_with_nothing_missing_are_ordinary():
    model = mm.Model(lambda p, y: -((p["x"] - jnp.nansum(y)) ** 2) / 2, {"x": 0.0})
    full = [1.0, 2.0]
    for y in (np.ma.array(full), pd.array(full), pl.Series(full), pd.Series([3.0, np.nan])):
        assert mm.sample(model, y).summary()["estimate"]["x"] == pytest.approx(3, abs=0.15)


CENTRE = 0.0


def readers():
    """Each is a model of x ~ Normal(centre, 1), whose centre lives outside it."""
    listed, array = [0.0], np.zeros(2000)

    def move(centre):
        global CENTRE
        CENTRE = listed[0] = array[1000] = centre

    def step(total, x):
        return total - (x - jnp.sum(array)) ** 2 / 2, None

    def shifted():
        numpyro.deterministic("x", numpyro.sample("z", dist.Normal()) + listed[0])

    densities = {
        "global": lambda p, _: -((p["x"] - CENTRE) ** 2) / 2,
        "array": lambda p, _: -((p["x"] - jnp.sum(array)) ** 2) / 2,
        "jit": jax.jit(lambda p, _: -((p["x"] - listed[0]) ** 2) / 2),
        "scan": lambda p, _: jax.lax.scan(step, 0.0, p["x"][None])[0],
    }
    models = {name: mm.Model(each, {"x": 0.0}) for name, each in densities.items()}
    models["site"] = mm.Model.from_numpyro(lambda: numpyro.sample("x", dist.Normal(CENTRE)))
    return models | {"deterministic": mm.Model.from_numpyro(shifted)}, move


@pytest.mark.parametrize("name", readers()[0])
def test_a_model_follows_the_variables_it_reads_and_compiles_only_then(name, monkeypatch):
    models, move = readers()
    for centre in (0.0, 5.0):
        move(centre)
        found = mm.sample(models[name]).summary().loc["x"]
        assert found["estimate"] == pytest.approx(centre, abs=4 * found["mcse"])
    monkeypatch.setattr(compiling, "_lower", lambda _: pytest.fail("it compiled again"))
    again = mm.sample(mm.Model(models[name].logdensity, models[name].init))
    assert again.summary().loc["x"].equals(found)


def test_a_copy_such_as_a_dask_worker_gets_with_each_chunk_compiles_nothing(monkeypatch):
    model = mm.Model(lambda p, y: -((p["x"] - y) ** 2) / 2, {"x": 0.0})
    first = mm.sample(model, 1.0)
    copy = cloudpickle.loads(cloudpickle.dumps(model))
    assert copy.logdensity is not model.logdensity
    monkeypatch.setattr(compiling, "_lower", lambda _: pytest.fail("it compiled again"))
    assert mm.sample(copy, 1.0).summary().equals(first.summary())
