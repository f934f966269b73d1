"""Default fits test their assumptions, and widen the model or say that it is a misfit."""

import dataclasses
import json

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import VALIDATED, linear_data
from scipy import stats

import mismeasure as mm
from benchmarks import misfits
from mismeasure.cli import main
from mismeasure.regression.analysis import RegressionAnalysis
from mismeasure.regression.assumptions.exposure import _k_squared
from mismeasure.tables.table import Table

DATA = linear_data(n=250, m=80)
FLATTENED = DATA.assign(w=DATA.w - 0.6 * DATA.truth)


def outcomes(data, **call):
    """For each data set, what was widened and why it is a misfit, with nothing fitted."""
    analysis = RegressionAnalysis.of(**call)
    reviews = analysis.choose(analysis.encode(Table(data, analysis.columns, "set")))
    return [("; ".join(r.widened), r.misfits.get(g, "")) for r in reviews for g in r.batch.groups]


def several(simulate, count):
    rng = np.random.default_rng(1)
    frames = (pd.DataFrame(simulate(rng)).assign(set=k) for k in range(count))
    return pd.concat(frames, ignore_index=True)


EXPECTED = {
    "mostly_unexposed": ("mixture", ""),
    "cases_overstate": ("by=y", ""),
    "second_reading_in_other_units": ("", "one scale"),
    "slipped_decimal_points": ("", "wildly unlike the row's others: see row"),
    "excess_zeros": ("", "negative_binomial"),
    "humped_hazard": ("", "loglogistic"),
    "impossible_specificity": ("", "specificity"),
    "error_in_proportion": ("multiplicative", ""),
    "only_cases_validated": ("two_phase=True", ""),
}
SLOW = {
    "lognormal_below_a_limit": ("mixture", ""),
    "two_humps": ("mixture", ""),
    "drifting_visits": ("shifts=True", ""),
    "self_reported_weight": ("calibrated", ""),
    "error_follows_a_continuous_outcome": ("", "does not depend on the outcome"),
    "slipped_points_in_a_lone_reading": ("", "most extreme readings"),
    "error_understated": ("", "size that was stated"),
}


@pytest.mark.parametrize(
    "name", [*EXPECTED, *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW)]
)
def test_each_broken_assumption_is_found(name):
    own, (change, cause) = misfits.SCENARIOS[name], (EXPECTED | SLOW)[name]
    found = outcomes(several(own.simulate, 20), **own.call)
    right = [
        change in widened and cause in misfit and bool(cause) == bool(misfit)
        for widened, misfit in found
    ]
    assert sum(right) >= 18


@pytest.mark.parametrize("family", misfits.SOUND)
@pytest.mark.slow
def test_sound_data_are_left_alone(family):
    found = outcomes(several(lambda rng: misfits.sound(rng, 120), 500), **misfits.SOUND[family])
    assert sum(each != ("", "") for each in found) <= 10


@pytest.mark.slow
def test_a_departure_too_small_to_matter_is_left_alone():
    data = linear_data(n=100_000, m=0).assign(w2=lambda d: d.w2 + 0.03)
    fit = mm.fit("y ~ me(w, w2) + z", data, method="ml")
    assert fit.converged
    assert not fit.widened
    tests = fit.assumptions().set_index("assumption")
    assert tests.loc["the replicates of w share a mean"].tolist() == [
        pytest.approx(stats.ttest_rel(data.w, data.w2).pvalue, rel=0.01),
        "too small to matter",
    ]


def test_the_test_of_normality_is_scipys(float64):
    values, used = np.random.default_rng(0).gamma(20, size=300), np.arange(300) < 200
    assert _k_squared(values, used) == pytest.approx(stats.normaltest(values[used]).statistic)


def test_a_widened_fit_is_the_wider_model_and_says_so():
    fit = mm.fit(VALIDATED, FLATTENED, method="ml")
    wider = mm.fit(VALIDATED.replace("x)", "x, error='calibrated')"), FLATTENED, method="ml")
    pd.testing.assert_frame_equal(fit.summary(), wider.summary())
    assert (fit.converged, fit.widened, wider.widened) == (True, "error='calibrated' for w", "")
    assert "are unbiased" in repr(fit)
    assert "widened: error='calibrated' for w" in repr(fit)
    [row] = fit.assumptions().query("action.str.startswith('widened')").itertuples()
    assert row.p_value < 1e-6

    written = mm.fit(VALIDATED, FLATTENED, method="ml", as_written=True)
    assert (written.converged, written.widened) == (True, "")
    assert "calibration[w, slope]" not in written.summary().index
    assert written.assumptions().set_index("assumption").loc[row.assumption].tolist() == [
        row.p_value,
        "refuted; fitted as written",
    ]


def test_a_stated_assumption_or_a_method_that_cannot_widen_gives_a_misfit():
    with pytest.warns(mm.ConvergenceWarning, match="unbiased.*Write error='calibrated' for w"):
        fit = mm.fit(VALIDATED.replace("x)", "x, error='classical')"), FLATTENED, method="ml")
    assert not fit.converged
    assert fit.status.startswith("misfit: ")
    assert "misfit" in set(fit.assumptions()["action"])
    with pytest.warns(mm.ConvergenceWarning, match="1 of 3"):
        table = mm.compare(VALIDATED, FLATTENED, methods=["naive", "simex", "ml"])
    naive, simex, ml = table.groupby("method", sort=False).first().itertuples()
    assert (naive.status, ml.status, ml.widened) == ("ok", "ok", "error='calibrated' for w")
    assert simex.status.startswith("misfit:")
    assert "Use bayes, ml or calibration" in simex.status


def test_a_stated_family_with_no_correction_gets_a_warning():
    rng = np.random.default_rng(0)
    data = {"y": rng.negative_binomial(1, 0.2, 250), "z": DATA.z}
    with pytest.warns(mm.DataWarning, match="negative_binomial"):
        assert mm.fit("y ~ z", data, family="poisson", method="naive").converged


def test_a_slipped_decimal_point_is_named_by_its_row():
    data = DATA.assign(w=DATA.w + 8, w2=DATA.w2 + 8).set_axis(DATA.index + 1000)
    data.loc[1017, "w2"] *= 10
    with pytest.warns(mm.ConvergenceWarning, match=r"see row 1017\. Correct"):
        mm.fit("y ~ me(w, w2) + z", data, method="ml")


@pytest.mark.slow
def test_misfit_that_leaks_into_the_error_sd_is_flagged():
    rng = np.random.default_rng(0)
    x = rng.normal(size=2000)
    data = misfits.read(rng, x, 0.5) | {"y": rng.poisson(np.exp(2 + 0.5 * x + np.sin(4 * x)))}
    written = mm.fit("y ~ me(w, w2)", data, family="poisson", method="ml", as_written=True)
    assert written.assumptions().query("assumption.str.contains('own')")["p_value"].item() < 1e-6


def test_only_the_groups_that_need_it_are_widened():
    both = pd.concat([DATA.assign(group="sound"), FLATTENED.assign(group="biased")])
    table = mm.fit_many(VALIDATED, both, by="group", method="ml").set_index(["group", "parameter"])
    for group, data in (("sound", DATA), ("biased", FLATTENED)):
        alone = mm.fit(VALIDATED, data, method="ml")
        pd.testing.assert_frame_equal(table.loc[group].iloc[:, :4], alone.summary(), rtol=1e-4)
        assert set(table.loc[group, "widened"]) == {alone.widened}


def simulate(key, gain):
    z, exposure, error, residual = jax.random.normal(key, (4, 250))
    x = 0.75 * z + exposure
    known = jax.numpy.where(np.arange(250) < 80, x, np.nan)
    return {"y": 0.5 * x + residual, "w": gain * x + 0.5 * error, "z": z, "x": known}


def test_a_study_counts_its_widened_fits():
    call = {"formula": VALIDATED, "method": "ml"}
    study = mm.Study(
        simulate=simulate, scenarios={"gain": [1, 0.5]}, analyses={"ml": call}, truth={"w": 0.5}
    )
    bias = study.run(16).performance.query("measure == 'bias'")
    assert bias["n_widened"].tolist() == [0, 16]
    assert (bias["value"].abs() < 3.5 * bias["mcse"]).all()
    written = dataclasses.replace(study, analyses={"ml": call | {"as_written": True}})
    assert written.run(16).performance["n_widened"].max() == 0


def test_the_command_says_what_it_widened(tmp_path, capsys):
    FLATTENED.to_csv(tmp_path / "data.csv", index=False)
    command = ["fit", VALIDATED, str(tmp_path / "data.csv"), "--method", "ml", "--format"]
    for flags, widened in (([], "error='calibrated' for w"), (["--as-written"], "")):
        assert main([*command, "json", *flags]) == 0
        assert json.loads(capsys.readouterr().out)["widened"] == widened
    assert main([*command, "csv"]) == 0
    assert "widened" in capsys.readouterr().err


def test_a_weibull_far_from_kaplan_meier_is_a_misfit(shared):
    with pytest.warns(mm.ConvergenceWarning, match="misfit.*weibull.*lognormal"):
        mm.fit("Surv(edrel, rel) ~ histol + age", shared / "data/public/nwtco.csv", method="naive")


def test_an_old_folder_is_not_extended_with_other_fits():
    def departure(formula, **arguments):
        return RegressionAnalysis.of(formula, **arguments).departure(1)

    assert "as_written=True" in departure(VALIDATED)
    assert departure(VALIDATED, as_written=True) is None
    assert "new folder" in departure("y ~ scale(z)", as_written=True)
    assert "new folder" in departure(
        "y ~ me(w, reference=x, error='calibrated') + z", as_written=True
    )
