import logging
import pickle
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import ROMANN, VALIDATED, assert_same_posterior, linear_data
from scipy import special, stats

import mismeasure as mm

DATA = linear_data()


@pytest.fixture(scope="module")
def fitted():
    return mm.fit(VALIDATED, DATA)


@pytest.mark.parametrize("sampler", ["auto", "gibbs"])
def test_a_plain_linear_model_has_its_conjugate_posterior(sampler):
    frame = DATA[:25]
    design = np.column_stack([np.ones(25), frame.site == "b", frame.site == "c", frame.z])
    estimate, (squares,), *_ = np.linalg.lstsq(design, frame.y)
    variance = stats.invgamma(0.5 + 21 / 2, scale=0.5 + squares / 2)
    sigma = variance.expect(np.sqrt)
    expected = pd.DataFrame(
        {
            "estimate": [*estimate, sigma],
            "sd": np.sqrt(
                [
                    *variance.mean() * np.diag(np.linalg.inv(design.T @ design)),
                    variance.mean() - sigma**2,
                ]
            ),
        },
        ["Intercept", "site[T.b]", "site[T.c]", "z", "sigma"],
    )
    fit = mm.fit("y ~ site + z", frame, priors=ROMANN, sampler=sampler, ess=4000)
    assert_same_posterior(fit.summary(), expected, 0.06)


@pytest.mark.parametrize("sampler", ["auto", "gibbs"])
def test_a_plain_logistic_model_has_its_exact_posterior(sampler):
    frame = pd.DataFrame(
        {"y": np.repeat([1, 0, 1, 0], [4, 11, 9, 6]), "arm": np.repeat(["a", "b"], 15)}
    )
    fit = mm.fit("y ~ 0 + arm", frame, priors={"coefficients": "flat"}, sampler=sampler, ess=3000)
    counts = np.array([[4, 11], [9, 6]])  # each chance is Beta(cases, others)
    expected = {
        "estimate": special.digamma(counts) @ [1, -1],
        "sd": special.polygamma(1, counts).sum(1) ** 0.5,
    }
    assert_same_posterior(fit.summary(), pd.DataFrame(expected, ["arm[a]", "arm[b]"]), 0.07)


@pytest.mark.parametrize(
    ("formula", "priors"),
    [
        ("y ~ me(w, w2) + site + z", None),
        ("y ~ me(w) + z", {"error_sd[w]": "Uniform(0.3, 0.6)", "z": "Normal(0.3, 0.1)"}),
        pytest.param("case ~ me(w, sd=0.5) + z", None, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_drawing_true_values_agrees_with_integrating_them_out(formula, priors):
    ragged = DATA.assign(w=DATA.w.where(DATA.index % 40 > 0), w2=DATA.w2.where(DATA.index % 4 > 0))
    gibbs, tuned = (
        mm.fit(formula, ragged, priors=priors, sampler=s, ess=2000) for s in ("gibbs", "auto")
    )
    assert_same_posterior(gibbs.summary(), tuned.summary(), 0.1)


@pytest.mark.parametrize(("scale", "shift"), [(1e6, 0), (1e-6, 0), (1, 20_000)])
@pytest.mark.parametrize("columns", [["w", "x"], ["z"], ["y"]])
def test_units_change_no_conclusion(fitted, columns, scale, shift):
    changed = DATA.assign(**{name: DATA[name] * scale + shift for name in columns})
    summary = mm.fit(VALIDATED, changed).summary()
    powers = {"w": {"w": -1, "error_sd[w]": 1}, "z": {"z": -1}, "y": {"w": 1, "z": 1, "sigma": 1}}[
        columns[0]
    ]
    names = ["w", "z", "sigma", "error_sd[w]"]
    factors = [scale ** powers.get(name, 0) for name in names]
    assert_same_posterior(summary.loc[names].div(factors, axis=0), fitted.summary().loc[names], 0.1)


def test_every_kind_of_data_gives_the_same_result(fitted, tmp_path):
    DATA.to_parquet(tmp_path / "data.parquet")
    arrays = {name: column.to_numpy() for name, column in DATA.items()}
    for data in (pl.from_pandas(DATA), arrays, tmp_path / "data.parquet"):
        pd.testing.assert_frame_equal(mm.fit(VALIDATED, data).summary(), fitted.summary())
    assert not mm.fit(VALIDATED, DATA, seed=1).summary().equals(fitted.summary())


def test_same_shaped_fits_compile_nothing(fitted, caplog):
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for seed in range(100):
            assert mm.fit(
                VALIDATED,
                linear_data(n=240 + seed % 16, seed=seed),
                seed=seed,
                ess=400,
                sampler="independence",
            ).converged
    assert not caplog.records


def test_importing_and_fitting_change_no_jax_setting(fitted):
    program = (
        "import sys, mismeasure as mm, mismeasure.cli; assert 'jax' not in sys.modules;"
        "import jax; before = dict(jax.config.values); [getattr(mm, name) for name in mm.__all__];"
        "assert before == jax.config.values"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
    assert not jax.config.jax_enable_x64


def test_the_printed_fit_has_rows_priors_and_the_naive_estimate():
    with pytest.warns(mm.DataWarning, match="Dropped 2 of 250 rows for missing values in z"):
        fit = mm.fit(VALIDATED, DATA.assign(z=DATA.z.where(DATA.index < 248)))
    for shown in (repr(fit), fit._repr_html_()):
        for part in ("248 rows", "50 validated", "Dropped 2", "Converged", "naive", "HalfNormal("):
            assert part in shown
    rest = DATA[:248].z - np.polyval(
        np.polyfit(*[DATA.x.fillna(DATA.w)[:248], DATA.z[:248]], 1), DATA.x.fillna(DATA.w)[:248]
    )
    assert (
        fit.priors()["z"]
        == f"Normal(0, {2.5 * DATA.y[:248].std(ddof=0) / rest.std(ddof=0):.4g}) (default)"
    )


def test_fit_many_flags_bad_groups_and_leaves_the_rest_untouched(fitted):
    frame = pd.concat(
        [DATA, linear_data(groups=5, seed=3).assign(group=lambda d: d.group + 1)], ignore_index=True
    )
    frame = frame.drop(frame.index[-90:]).assign(group=lambda d: "g" + d.group.astype(str))
    clean = mm.fit_many(VALIDATED, frame, by="group")
    assert list(clean.columns) == [
        "group",
        "parameter",
        *fitted.summary().columns,
        "status",
        "widened",
    ]
    assert (clean["status"] == "ok").all()
    assert_same_posterior(clean.query("group == 'g0'").set_index("parameter"), fitted.summary())

    frame.loc[frame.group == "g1", "z"] = 3.0
    frame.loc[frame.group == "g2", "x"] = np.nan
    frame.loc[760, "w"] = np.inf
    with pytest.warns(mm.ConvergenceWarning, match="3 of 6"):
        spoilt = mm.fit_many(VALIDATED, frame, by="group")
    status = spoilt.groupby("group")["status"].first()
    assert "'z' is constant" in status["g1"]
    assert "Nothing identifies" in status["g2"]
    assert "row 760" in status["g3"]
    sound = spoilt["status"] == "ok"
    pd.testing.assert_frame_equal(spoilt[sound], clean[sound])


def test_separation_is_reported_under_flat_priors_and_survived_under_the_defaults():
    frame = DATA.assign(case=DATA.case * (DATA.site != "c"))
    with (
        pytest.warns(mm.DataWarning, match="site = c has no events"),
        pytest.warns(mm.ConvergenceWarning, match="separation"),
    ):
        assert not mm.fit("case ~ site", frame, priors={"coefficients": "flat"}).converged
    with pytest.warns(mm.DataWarning, match="prior"):
        assert mm.fit("case ~ site", frame).converged
    with pytest.warns(mm.DataWarning, match="'z' separates"), pytest.warns(mm.ConvergenceWarning):
        assert not mm.fit("I(z > 0) ~ z", frame, method="ml").converged


@pytest.mark.slow
def test_a_runaway_slope_is_flagged():
    frame = linear_data(n=40, error_sd=1.5, seed=4)
    with pytest.warns(mm.ConvergenceWarning, match="runaway|no finite"):
        assert not mm.fit("case ~ me(w, sd=1.5)", frame, priors={"coefficients": "flat"}).converged


def test_predictions_from_true_values_and_from_readings(fitted):
    new = pd.DataFrame({"w": [1.0, -1.0, 0.0], "z": [0.5, 2.0, np.nan]}, index=["a", "b", "c"])
    p = {name: draws.reshape(-1, 1) for name, draws in fitted.draws.items()}
    w, z = new.to_numpy().T
    mean = p["exposure[w, Intercept]"] + p["exposure[w, z]"] * z
    share = p["exposure_sd[w]"] ** 2 / (p["exposure_sd[w]"] ** 2 + p["error_sd[w]"] ** 2)
    for given, x in (("truth", w), (None, mean + share * (w - mean))):
        predicted = fitted.predict(new, given=given)
        assert list(predicted.index) == ["a", "b", "c"]
        np.testing.assert_allclose(
            predicted["estimate"], (p["Intercept"] + p["w"] * x + p["z"] * z).mean(0)
        )
    assert fitted.reliability().loc["w", "estimate"] == pytest.approx(share.mean())


def test_true_values_are_exact_where_validated_and_calibrated_elsewhere(fitted):
    drawn = fitted.true_values(draws=400)
    np.testing.assert_allclose(drawn.iloc[:, :50], np.broadcast_to(DATA.x[:50], (len(drawn), 50)))
    errors = ((drawn.mean() - DATA.truth) / drawn.std())[50:]
    assert abs(errors.mean()) < 0.25
    assert errors.std() == pytest.approx(1, abs=0.2)


def test_checks_pass_a_right_model_and_catch_a_skewed_exposure(fitted):
    assert fitted.check_outcome()["p_value"].between(0.005, 0.995).all()
    assert fitted.check_exposure()["p_value"].between(0.005, 0.995).all()
    skew = np.random.default_rng(0).exponential(2, 250)
    skewed = mm.fit(VALIDATED, DATA.assign(w=DATA.w + skew, x=DATA.x + skew))
    assert skewed.check_exposure().loc[("w", "skewness"), "p_value"] < 0.005


def test_a_fit_survives_pickling(fitted):
    restored = pickle.loads(pickle.dumps(fitted))
    pd.testing.assert_frame_equal(restored.predict(DATA[:3]), fitted.predict(DATA[:3]))


def test_export_to_arviz(fitted):
    exported = fitted.to_arviz()
    np.testing.assert_array_equal(
        exported.posterior["exposure[w, z]"], fitted.draws["exposure[w, z]"]
    )
    assert exported.log_likelihood["outcome"].shape == (*fitted.draws["w"].shape, 250)


@pytest.mark.slow
@pytest.mark.parametrize("m", [10, 50])
@pytest.mark.parametrize("error_sd", [0.5, 1.5])
def test_default_priors_cover(m, error_sd, recwarn):
    table = mm.fit_many(
        VALIDATED, linear_data(m=m, error_sd=error_sd, groups=2000, seed=m), by="group"
    )
    slope = table[table["parameter"] == "w"]
    coverage, flagged = (
        ((slope.lower < 0.5) & (slope.upper > 0.5)).mean(),
        (slope.status != "ok").mean(),
    )
    print(f"m {m}, error SD {error_sd}: coverage {coverage}, flagged {flagged}")
    assert 0.93 <= coverage <= 0.97
    assert flagged < 0.005


@pytest.mark.parametrize("term", ["me(w, sd=1.5)", "me(w, w2)"])
@pytest.mark.slow
def test_the_fast_sampler_serves_a_low_reliability(term):
    data, formula = linear_data(error_sd=1.5, seed=1), f"y ~ {term} + z"
    # The slope has a long tail, so its SD takes many draws to pin down.
    fast, gibbs = (mm.fit(formula, data, sampler=s, ess=20_000) for s in ("independence", "gibbs"))
    assert_same_posterior(fast.summary(), gibbs.summary())


def test_an_exposure_model_needs_a_term():
    with pytest.raises(mm.InputError, match="has no term"):
        mm.fit(VALIDATED, linear_data(), exposure="~ 0")
