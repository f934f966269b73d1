"""Simulators and truths that would mislead are refused, and their honest neighbours are not."""

# ruff: noqa: NPY002
import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mismeasure as mm
from mismeasure.regression.analysis import RegressionAnalysis

GENERATOR = np.random.default_rng(0)


def line(key, z=None, noise=None):
    drawn = jax.random.normal(key, (2, 20))
    z = drawn[0] if z is None else z
    return {"y": z + (drawn[1] if noise is None else noise), "z": z}


STUDY = mm.Study(
    simulate=line, analyses={"ols": {"formula": "y ~ z", "method": "naive"}}, truth={"z": 1}
)


def varied(**changes):
    return dataclasses.replace(STUDY, **changes)


@pytest.mark.parametrize(
    ("simulate", "message"),
    [
        (lambda key: line(key, noise=np.random.normal(size=20)), "np.random"),
        (lambda key: line(key, noise=GENERATOR.normal(size=20)), "np.random"),
        (lambda key: line(key, noise=np.random.default_rng().normal(size=20)), "np.random"),
        (lambda key: line(key, noise=random.gauss()), "np.random"),
        (lambda key: line(key, noise=np.random.random() < 1e-9), "np.random"),
        (lambda key: line(jax.random.key(np.random.randint(10**6))), "np.random"),
        (jax.jit(lambda key: line(key, noise=np.random.normal(size=20))), "np.random"),
        (lambda key: line(jax.random.key(0)), "ignores its key"),
        (jax.jit(lambda key: line(jax.random.key(0))), "ignores its key"),
    ],
)
def test_randomness_that_is_not_the_keys_is_refused(simulate, message, tmp_path):
    study = varied(simulate=simulate)
    for call in (
        lambda: study.run(4, out=tmp_path),
        lambda: study.data(0),
        lambda: mm.sbc(lambda key: ({"z": 1.0}, simulate(key)), {"formula": "y ~ z"}),
    ):
        with pytest.raises(mm.InputError, match=message):
            call()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "simulate",
    [
        lambda key: line(key, z=np.random.default_rng(1).normal(size=20)),
        lambda key: line(key, z=np.random.seed(1) or np.random.normal(size=20)),
        lambda key: line(key, jnp.arange(20.0), jax.random.bernoulli(key, 1e-9, (20,))),
        lambda key: line(key, z=jnp.arange(40.0)[jnp.arange(40) % 2 == 0]),
    ],
)
def test_fixed_designs_and_rare_events_are_ordinary(simulate):
    assert varied(simulate=simulate).data(0).shape == (20, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"truth": {"z": 1, "Intrcept": 0}}, "'Intrcept'.*nearest is 'Intercept'"),
        ({"truth": {"slope": 1}}, "'slope', which no analysis reports"),
        ({"analyses": {"ols": {"formula": "y ~ zz", "method": "naive"}}}, "zz"),
    ],
)
def test_a_slip_is_refused_at_once_and_blocks_no_folder(change, message, tmp_path):
    with pytest.raises(mm.InputError, match=message):
        varied(**change).run(10**6, out=tmp_path)
    assert not list(tmp_path.rglob("*.*"))
    assert STUDY.run(4, out=tmp_path).estimates["replicate"].max() == 3


def test_the_truth_may_gain_keys_but_not_change_values(tmp_path):
    with pytest.raises(mm.InputError, match=r"'z\[1\]'.*nearest is 'z'"):
        varied(truth={"z": 1, "z[1]": 0}).run(8, out=tmp_path)
    chunks, corrected = set(tmp_path.glob("chunks/*")), varied(truth={"z": 1, "Intercept": 0})
    assert corrected.run(8, out=tmp_path).performance.equals(corrected.run(8).performance)
    assert set(tmp_path.glob("chunks/*")) == chunks
    with pytest.raises(mm.InputError, match="differs in its truth"):
        varied(truth={"z": 2}).run(8, out=tmp_path)


def test_a_key_need_not_be_reported_in_every_scenario_nor_by_failed_fits(tmp_path):
    study = varied(
        simulate=lambda key, formula: line(key),
        scenarios={"formula": ["y ~ 0 + z", "y ~ z"]},
        analyses={"ols": lambda formula: {"formula": formula, "method": "naive"}},
        truth={"Intercept": 0, "error_sd[z]": 0.5},
    )
    assert set(study.run(4).performance["formula"]) == {"y ~ z"}
    hopeless = varied(simulate=lambda key: line(key, z=jnp.ones(20)), truth={"z[T.2]": 1})
    assert hopeless.run(4, out=tmp_path).estimates["status"].str.startswith("bad input").all()


def test_widened_fits_are_counted_and_may_alone_report_a_parameter(monkeypatch, tmp_path):
    fit_replicates = RegressionAnalysis.fit_replicates

    def widen_the_last(self, data, replicates, seed):
        found = fit_replicates(self, data, replicates, seed)
        late = np.flatnonzero(np.array(replicates) >= 17)
        if late.size:
            summary = found.summary[late][:, [0, 1, 1]]
            found.record(late, ["Intercept", "z", "shift[z, 2]"], summary, np.zeros(late.size, int))
            found.widened[late] = "shifts"
        return found

    monkeypatch.setattr(RegressionAnalysis, "fit_replicates", widen_the_last)
    result = varied(truth={"z": 1, "shift[z, 2]": 1}).run(20, out=tmp_path, chunk_size=4)
    counts = result.performance.groupby("parameter")[["n_used", "n_failed", "n_widened"]].max()
    assert counts.T.to_dict("list") == {"z": [20, 0, 3], "shift[z, 2]": [3, 0, 3]}
    assert set(result.estimates.query("widened == 'shifts'")["replicate"]) == {17, 18, 19}
    header, *_, row = repr(result).split("Parameter ")[1].strip().splitlines()[1:]
    assert (header.split()[-1], row.split()[-1]) == ("widened", "3")


def test_fit_many_says_what_was_widened():
    data = STUDY.data(0).assign(g=np.arange(20) % 2)
    assert set(mm.fit_many("y ~ z", data, by="g", method="naive")["widened"]) == {""}
    with pytest.raises(mm.InputError, match="the result also has"):
        mm.fit_many("y ~ z", data.assign(widened=1), by="widened", method="naive")
