"""Users' estimators, estimands and NumPy simulators."""

# ruff: noqa: NPY002
import dataclasses
import os
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special
from test_studies import contents

import mismeasure as mm
from mismeasure.studies import own_estimators
from mismeasure.studies.design import Design

NAIVE = {"formula": "y ~ z", "method": "naive"}


def line(rng, n=20):
    z = rng.normal(size=n)
    return {"y": 0.5 * z + rng.normal(size=n), "z": z}


def least_squares(data):
    design = np.column_stack([np.ones(len(data["z"])), data["z"]])
    (_, slope), [squares], *_ = np.linalg.lstsq(design, data["y"])
    df = len(design) - 2
    sd = np.sqrt(squares / df * np.linalg.inv(design.T @ design)[1, 1])
    return {"z": (slope, sd, *(slope + special.stdtrit(df, [0.025, 0.975]) * sd))}


def study_of(simulate=line, truth=None, **analyses):
    analyses = {k: {"estimator": x} if callable(x) else x for k, x in analyses.items()}
    return mm.Study(simulate=simulate, analyses=analyses, truth=truth or {"z": 0.5})


def ragged(rng):
    return pd.DataFrame(line(rng, rng.integers(19, 21))).assign(note="text")


@pytest.mark.parametrize(("simulate", "count"), [(line, 200), (ragged, 12)])
def test_numpy_least_squares_has_the_naive_fits_performance(simulate, count):
    own, naive = (study_of(simulate, ols=each).run(count) for each in (least_squares, NAIVE))
    pd.testing.assert_frame_equal(own.performance, naive.performance, rtol=1e-7)
    assert set(own.performance["n_used"]) == {count}


def test_a_numpy_replicate_depends_on_its_seed_scenario_and_number_alone():
    study = dataclasses.replace(study_of(ols=least_squares), scenarios={"n": [10, 30]})
    other = dataclasses.replace(study, scenarios=[{"n": 30}])
    whole = study.run(40, seed=3).estimates.query("n == 30")["estimate"].to_numpy()
    np.testing.assert_array_equal(other.run(40, 3, chunk_size=7).estimates["estimate"], whole)
    assert least_squares(other.data(33, seed=3))["z"][0] == whole[33]
    assert len({*whole, *other.run(40, seed=4).estimates["estimate"]}) == 80


@pytest.mark.parametrize(
    ("simulate", "message"),
    [
        (lambda rng: {"y": np.random.normal(size=9)}, "do not come from its rng"),
        (lambda rng: line(np.random.default_rng()), "do not come from its rng"),
        (lambda rng: line(np.random.default_rng(0)), "ignores its rng"),
        (lambda rng: rng.normal(size=9), "dict of arrays"),
        (lambda rng, size: line(rng), "missing 1 required"),
        (lambda generator: line(generator), "named rng"),
        (lambda rng: {"g": pd.Categorical(rng.choice(["a", "b"], 9), ["b", "a"])}, "levels="),
    ],
)
def test_numpy_simulators_that_would_mislead(simulate, message):
    with pytest.raises(mm.InputError, match=message):
        study_of(simulate, ols=least_squares).run(4)


def test_a_jax_key_may_be_named_rng():
    by_rng = study_of(lambda rng: {"y": jax.random.normal(rng, (2, 20))[0]}, ols=NAIVE)
    by_key = study_of(lambda key: {"y": jax.random.normal(key, (2, 20))[0]}, ols=NAIVE)
    pd.testing.assert_frame_equal(by_rng.data(5), by_key.data(5))


def test_a_failure_is_counted_with_its_message_and_loses_nothing_else():
    def fragile(data):
        first = data["z"][0]
        data["y"][:] = 0
        if first > 1:
            raise ZeroDivisionError("no\nluck")
        return {"z": (np.nan if first < -1 else first, 1.0), "Intercept": (0.0, 1.0)}

    study = study_of(
        truth={"z": 0.5, "Intercept": 0}, mine=fragile, ols=least_squares, never=lambda data: 1 / 0
    )
    result = study.run(30, chunk_size=1)
    first = np.array([study.data(i)["z"][0] for i in range(30)])
    statuses = "failed: ZeroDivisionError: no luck", "failed: the estimate of z is not finite"
    own = result.estimates.query("analysis == 'mine' and parameter == 'z'")
    assert list(own["status"]) == list(np.select([first > 1, first < -1], statuses, "ok"))
    counts = result.performance.groupby(["analysis", "parameter"])["n_failed"].max()
    assert counts["mine"].to_dict() == {"Intercept": sum(first > 1), "z": sum(abs(first) > 1)}
    assert (counts["ols", "z"], counts["never", "z"]) == (0, 30)
    assert result.estimates.query("analysis == 'ols'")["estimate"].std() > 0.1


@pytest.mark.parametrize(
    ("analysis", "message"),
    [
        (lambda data: 0.5, "must return"),
        (lambda data: {"z": (1, 2, 3)}, "must return"),
        (lambda data: {"z": (data["y"], 1)}, "must return"),
        (lambda data, n: {}, "called with one data set"),
        ({"estimator": "ols"}, "must be a function"),
        ({"estimator": least_squares, "method": "ml"}, "method"),
        ({"estimator": least_squares, "derive": {"a": abs}}, "no draws"),
    ],
)
def test_a_slip_in_an_estimator_is_refused_at_once(analysis, message):
    with pytest.raises(mm.InputError, match=message):
        study_of(mine=analysis).run(10**6)


def test_jax_is_mapped_but_code_that_only_seems_to_trace_is_not():
    calls = []

    def in_jax(data):
        calls.append(1)
        return {"z": (jnp.sum(data["y"]), 1.0)}

    def careful(data):
        try:
            return {"z": (float(data["y"].sum()), 1.0)}
        except Exception:
            return {"z": (0.0, 1.0)}

    def noisy(data):
        return {"z": (data["y"].sum() + np.random.normal(), 1.0)}

    study = study_of(jax=in_jax, careful=careful, noisy=noisy)
    found = study.run(100).estimates.pivot(columns="analysis", index="replicate")["estimate"]
    assert len(calls) < 20
    np.testing.assert_allclose(found["jax"], found["careful"], rtol=1e-9)
    assert (found["noisy"] - found["careful"]).std() == pytest.approx(1, abs=0.3)
    again = study_of(noisy=noisy).run(100, chunk_size=9).estimates["estimate"]
    np.testing.assert_array_equal(again, found["noisy"])


def test_slow_python_runs_in_other_processes_with_the_same_results(monkeypatch):
    def reporting(data, rng):
        return {"z": (data["y"][0] + rng.normal() + np.random.normal(), 1), "pid": (os.getpid(), 0)}

    def run(function):
        return study_of(mine=function).run(16).estimates.groupby("parameter")["estimate"].agg(list)

    here, lock = run(reporting), threading.Lock()
    monkeypatch.setattr("loky.cpu_count", lambda: 2)
    monkeypatch.setattr(own_estimators, "PATIENCE", 0)
    monkeypatch.setattr(own_estimators, "WORTH_SENDING", 0)
    there = run(reporting)
    assert there["z"] == here["z"]
    assert set(here["pid"]) == {os.getpid()}
    assert os.getpid() not in there["pid"]
    assert run(lambda data, rng: lock and reporting(data, rng)).equals(here)  # it cannot be sent


def test_resuming_notices_a_change_to_any_one_replicate(tmp_path, monkeypatch):
    def capped(at):
        return lambda data: {"z": (min(least_squares(data)["z"][0], at), 1.0)}

    kept = study_of(mine=capped(9.0)).run(40, out=tmp_path).estimates["estimate"]
    before = contents(tmp_path)
    for cap, message in [
        (-1.0, "its estimator"),
        (kept.max() - 1e-3, f"replicate {kept.argmax()} "),
    ]:
        with pytest.raises(mm.InputError, match=message):
            study_of(mine=capped(cap)).run(50, out=tmp_path)
    assert contents(tmp_path) == before
    assert study_of(mine=capped(8.0)).run(40, out=tmp_path).estimates["estimate"].equals(kept)
    monkeypatch.setattr(Design, "data", None)  # with the same code, nothing is run again
    assert study_of(mine=capped(9.0)).run(40, out=tmp_path).estimates["estimate"].equals(kept)


def test_an_estimator_with_randomness_of_its_own_resumes(tmp_path):
    study = study_of(mine=lambda data: {"z": (np.random.default_rng().normal(), 1.0)})
    kept = study.run(4, out=tmp_path).estimates
    assert study.run(8, out=tmp_path).estimates[:4].equals(kept)


def test_an_analysis_takes_a_sampling_design_and_a_level():
    def clustered(rng):
        school = np.repeat(np.arange(30), 4)
        z, shared = rng.normal(size=(2, 30))[:, school]
        return {"y": 0.5 * z + shared + 0.3 * rng.normal(size=120), "z": z, "school": school}

    study = study_of(clustered, ols=NAIVE | {"cluster": "school", "level": 0.5})
    coverage = study.run(200).performance.set_index("measure").loc["coverage"]
    assert coverage["value"] == pytest.approx(0.5, abs=3.5 * coverage["mcse"])  # unclustered: 0.27


def density(params, data):
    return -jnp.sum((data["y"] - params["z"] * data["z"]) ** 2) / 2


@pytest.mark.parametrize("analysis", [NAIVE, {"model": mm.Model(density, {"z": 0.0})}])
def test_derived_estimands(analysis, tmp_path):
    def deriving(factor):
        derive = {"twice": lambda p: factor * p["z"], "root": lambda p: np.sqrt(p["z"] - 9)}
        return study_of(truth={"twice": 1, "root": 0}, own=analysis | {"derive": derive})

    estimates = deriving(2).run(4, out=tmp_path).estimates.set_index("parameter")
    figures = estimates[["estimate", "sd"]]
    np.testing.assert_allclose(figures.loc["twice"], 2 * figures.loc["z"], rtol=0.05)
    assert set(estimates["status"][["z", "twice"]]) == {"ok"}
    assert set(estimates["status"]["root"]) == {"failed: the estimate of root is not finite"}
    with pytest.raises(mm.InputError, match="estimand"):
        deriving(2.01).run(8, out=tmp_path)
