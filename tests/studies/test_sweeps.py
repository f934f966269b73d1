"""Replicates that are encoded where they lie get the results that the host would give them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import mismeasure as mm
from mismeasure.engine import batching
from mismeasure.regression import analysis
from mismeasure.regression.analysis import RegressionAnalysis
from mismeasure.regression.formula.regular import encode_regular, goes_by_row
from mismeasure.studies import design, simulation
from mismeasure.tables.table import replicates_table

COUNT, ROWS = 12, 37


@pytest.fixture
def accelerator(monkeypatch):
    """The code that an accelerator runs, in narrow calls."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(batching, "_device_memory", lambda: 2**26)
    monkeypatch.setattr(simulation, "WIDEST", 16)
    monkeypatch.setattr(batching, "workers", lambda: 1)  # on a CPU, two batches in LAPACK can hang


def replicates():
    rng = np.random.default_rng(0)
    x, z, first, second, noise = rng.normal(size=(5, COUNT, ROWS))
    sick, early = rng.random((2, COUNT, ROWS)) < 0.5, np.arange(ROWS) < 15
    time = np.exp(0.3 * x + noise)
    data = {"y": x + z + noise, "Z": z, "w": x + first / 2, "v": x + second / 2, "t": time}
    data |= {"x": np.where(early, x, np.nan), "p": np.exp(data["w"]), "q": np.exp(data["v"])}
    data |= {
        "sick": sick[0],
        "smokes": sick[1] ^ (noise > 1),
        "truly": np.where(early, sick[1], np.nan),
    }
    return data | {"count": rng.poisson(np.exp(x / 2)), "sd": rng.uniform(0.1, 0.3, x.shape)}


def encoded(own, data, places):
    return own.encode(replicates_table(batching.take(data, places), places, own.columns))


CASES = [
    ({"formula": "y ~ me(w, reference=x) + z"}, "x", np.nan),  # a pattern that the first lack
    ({"formula": "y ~ me(w, v) * z + I(z**2) + I(z > 0)", "exposure": "~ z"}, "v", np.nan),
    ({"formula": "y ~ me(w, sd=0.2) + np.log(t)"}, "t", -1),
    ({"formula": "y ~ me(w, sd=sd) + z", "method": "naive"}, "sd", -1),
    ({"formula": "sick ~ me(log(p), log(q)) + z", "method": "ml"}, "Z", np.nan),
    ({"formula": "y ~ me(p, q, error='multiplicative')"}, "p", 0),
    ({"formula": "count ~ me(w, v, shifts=True) + offset(z)", "family": "poisson"}, "count", -1),
    ({"formula": "Surv(t, sick) ~ mc(smokes, reference=truly) * z"}, "truly", 2),
    ({"formula": "Interval(t, t + sd, entry=t / 2) ~ z"}, "sd", -1),
    ({"formula": "y ~ me(w, reference=x, error='calibrated')"}, "y", np.inf),
]


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(("arguments", "column", "value"), CASES)
def test_regular_replicates_get_the_hosts_arrays(arguments, column, value, traced):
    own, data = RegressionAnalysis.of(**arguments), replicates()
    data[column][9, 3] = value
    if column == "x":
        data["w"][9, 3] = np.nan
    assert goes_by_row(own.formula)
    with jax.enable_x64(True):
        given = jax.tree.map(jnp.asarray, data) if traced else data
        found = encode_regular(encoded(own, data, np.arange(8)), given, type(own.estimator))
    regular = np.delete(np.arange(COUNT), 9)
    np.testing.assert_array_equal(found.groups, regular)
    [expected] = encoded(own, data, regular).batches
    assert jax.tree.structure(found.datasets) == jax.tree.structure(expected.datasets)
    leaves = map(jax.tree.leaves, (found.datasets, expected.datasets))
    for ours, theirs in zip(*leaves, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-13, atol=1e-15, strict=True)


def simulate(key):
    """A few data sets each have a gap, a constant, a wild reading or a shifted replicate."""
    (x, z, first, second, noise), fate = jax.random.normal(key, (5, 60)), jax.random.uniform(key)
    kind, row = jnp.floor(10 * (1000 * fate % 1)), jnp.arange(60)
    return {
        "y": jnp.where((kind == 0) & (row == 5), jnp.nan, x + z + noise),
        "z": jnp.where(kind == 1, 1.0, z),
        "w": x + 0.3 * first + 30 * ((kind == 2) & (row == 7)),
        "v": x + 0.3 * second + (kind == 3),
    }


ML = {"formula": "y ~ me(w, v) + z", "method": "ml"}
STUDY = mm.Study(simulate=simulate, analyses={"ml": ML}, truth={"w": 1.0})


@pytest.mark.parametrize("on_device", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_replicate_has_one_result_whichever_way_it_goes(on_device, monkeypatch, request):
    if on_device:
        request.getfixturevalue("accelerator")
    found = STUDY.run(60, chunk_size=32).estimates
    fits = found.drop_duplicates("replicate").set_index("replicate")
    assert set(fits["status"].str.partition(":")[0]) == {"ok", "bad input", "misfit"}
    assert "shifts=True for w" in set(fits["widened"])
    assert fits["status"].str.contains("see row 7").any()
    monkeypatch.setattr(analysis, "goes_by_row", lambda formula: False)
    pd.testing.assert_frame_equal(found, STUDY.run(60, chunk_size=60).estimates, rtol=1e-6)


@pytest.mark.parametrize("formula", ["y ~ w + z", "y ~ w + I(z.fillna(0))", "y ~ w + C(z > 0.5)"])
def test_an_accelerator_extends_a_cpus_folder(formula, tmp_path, request):
    study = dataclasses.replace(STUDY, analyses={"ols": {"formula": formula, "method": "naive"}})
    expected = study.run(40, seed=1).estimates
    study.run(5, seed=1, out=tmp_path, chunk_size=32)
    request.getfixturevalue("accelerator")
    pd.testing.assert_frame_equal(study.run(40, seed=1, out=tmp_path).estimates, expected)
    last = expected.query("status == 'ok'").groupby("replicate")["estimate"].agg(list)
    alone = mm.fit(formula, study.data(last.index[-1], seed=1).dropna(), method="naive")
    np.testing.assert_allclose(alone.summary()["estimate"], last.iloc[-1])


def test_only_the_examples_of_a_regular_study_reach_the_host(accelerator, monkeypatch):
    def sound(key):
        return dict(zip("ywz", jax.random.normal(key, (3, 20)), strict=True))

    rows, encode = [], RegressionAnalysis.encode
    monkeypatch.setattr(
        RegressionAnalysis, "encode", lambda self, t: rows.append(len(t)) or encode(self, t)
    )
    ols = {"formula": "y ~ w + z", "method": "naive"}
    result = dataclasses.replace(STUDY, simulate=sound, analyses={"ols": ols}).run(
        64, chunk_size=32
    )
    assert set(rows) == {20 * design.MOST_EXAMPLES}
    assert set(result.performance["n_used"]) == {64}
