"""What a fit of trajectories reports, on a simulated cohort whose truth is known."""

import io

import jax
import numpy as np
import pandas as pd
import pytest

import mismeasure as mm
from mismeasure.cli import main
from mismeasure.trajectories.model.simulator import simulate_kinetics

CALL = {"value": "ct", "time": "date", "subject": "id", "lod": 40, "scale": "ct"}
CALL["covariates"] = "~ arm"
START = pd.Timestamp("2021-03-13")
TRUTH = {"peak": 18, "rise": 3, "fall": 10, "fall[arm[T.treated]]": np.log(0.5), "sigma": 1.5}


@pytest.fixture(scope="module")
def data():
    with jax.enable_x64(True):
        fall = np.tile([10.0, 5.0], 8)
        tests = simulate_kinetics(
            jax.random.key(1), subjects=16, times=np.arange(-10, 25), peak=18, fall=fall,
            fall_sd=0.2, sigma=1.5, false_positive_mean=5,
        )  # fmt: skip
    tests = pd.DataFrame(jax.device_get(tests))
    # Subject 0's highest reading is false and weeks from the peak, and another's peak is missed.
    tests.loc[34, ["value", "false_positive"]] = tests["value"][:34].max() + 1, True
    tests.loc[tests["curve"][35:].idxmax(), ["value", "false_negative"]] = 0, True
    return tests.assign(
        id=tests["subject"].map("{:03}".format),
        ct=40 - tests["value"],
        date=START + pd.to_timedelta(tests["time"], unit="D"),
        arm=np.where(tests["subject"] % 2, "treated", "control"),
    )


@pytest.fixture(scope="module")
def fit(data):
    return mm.kinetics(data, **CALL)


@pytest.fixture(scope="module")
def people(data):
    return data.groupby("id").first()


@pytest.mark.slow
def test_the_population_is_recovered(fit):
    summary = fit.summary().loc[list(TRUTH)]
    assert fit.converged
    np.testing.assert_array_less((summary["estimate"] - pd.Series(TRUTH)).abs(), 3 * summary["sd"])


def test_each_subject_is_recovered(fit, people):
    table = fit.subjects(threshold=30)
    truth = people[["peak", "rise", "fall"]].copy()
    truth["time_above"] = (truth["rise"] + truth["fall"]) * (1 - 10 / truth["peak"])
    truth["peak_time"] = people["peak_time"] - (fit.peaks()["time"] - START) / pd.Timedelta(days=1)
    truth["peak_time"] += table["median"].xs("peak_time", level="parameter")
    scores = (table["estimate"] - truth.stack().reindex(table.index)) / table["sd"]
    assert scores.abs().max() < 4
    assert 0.6 < scores.std() < 1.4
    assert fit.subject_draws["rise"].shape == (*fit.draws["rise"].shape, 16)
    assert fit.poorly_mixed == []


def test_the_peak_may_lie_far_from_a_highest_reading_that_is_false(fit, people):
    peak = fit.peaks().loc["000"]
    assert abs((peak["time"] - START) / pd.Timedelta(days=1) - people["peak_time"]["000"]) < 1
    assert peak["value_lower"] < peak["value"] < peak["value_upper"] < 30
    assert fit.readings().loc[34, "false_positive"] > 0.99


def test_false_results_are_found_where_they_can_be(fit, data):
    readings, clear = fit.readings(), (data["value"] - data["curve"].clip(0)).abs() > 8
    assert readings.index.equals(data.index)
    np.testing.assert_allclose(readings["value"], data["ct"])
    for kind in ("false_positive", "false_negative"):
        assert readings[kind][data[kind] & clear].min() > 0.9
        assert readings[kind][~data[kind]].mean() < 0.05


def test_contrasts_are_the_coefficients_on_another_scale(fit):
    table = fit.contrast({"arm": "treated"}, {"arm": "control"})
    ratio = np.exp(fit.draws["fall[arm[T.treated]]"])
    assert table.loc[("fall", "ratio"), "estimate"] == pytest.approx(ratio.mean())
    difference = (fit.draws["fall"] * (ratio - 1)).mean()
    assert table.loc[("fall", "difference"), "estimate"] == pytest.approx(difference)
    assert table.loc[("time_above", "difference"), "p_greater"] < 0.01
    pd.testing.assert_frame_equal(fit.contrasts().loc["arm: treated against control"], table)
    with pytest.raises(mm.InputError, match="They are: arm"):
        fit.contrast({"age": 1}, {})
    with pytest.raises(mm.InputError, match="has not seen"):
        fit.contrast({"arm": "other"}, {})


def test_predictions_are_in_the_units_of_the_data(fit, data):
    high = data[data["curve"] > 3]
    curves, truth = fit.predict(high), 40 - high["curve"]
    assert ((curves["lower"] < truth) & (truth < curves["upper"])).mean() > 0.85
    median = fit.predict({"date": [0, np.nan], "arm": "control"})
    assert median["estimate"][0] == pytest.approx(40 - fit.draws["peak"].mean(), abs=0.15)
    assert median.iloc[1].isna().all()
    with pytest.raises(mm.InputError, match="no such subject"):
        fit.predict({"date": [START], "id": "nobody"})


def test_the_printed_fit_says_what_was_fitted(fit, data):
    text = repr(fit)
    positive = (data["value"] > 0).sum()
    for part in (f"16 subjects, 560 tests: {positive} positive", "Converged.", "narrowing"):
        assert part in text
    assert "Dirichlet([18, 1, 1]) (default)" in text
    assert "arm: treated against control" in fit._repr_html_()


def test_a_rise_that_no_test_saw_is_said_to_rest_on_its_prior(fit, data):
    assert not fit.identifiability().loc[["peak", "rise", "fall"], "rests_on_prior"].any()
    late = data.query("subject == 2 and time > peak_time + 2")
    alone = mm.kinetics(late, value="ct", time="date", lod=40, scale="ct")
    assert alone.identifiability().loc["rise", "rests_on_prior"]
    assert not alone.identifiability().loc["sigma", "rests_on_prior"]
    assert any("little about" in note and "rise" in note for note in alone.notes)
    assert len(alone.plot().axes) == 1
    assert len(alone.predict({"date": [START]})) == 1


def test_plots_and_arviz(fit):
    assert fit.plot_kinds == ["subjects", "population", "prior", "trace", "forest"]
    [axis] = fit.plot(subjects=["000"]).axes
    marked = {line.get_label(): line for line in axis.lines}["probably false"]
    assert 0 in marked.get_xdata()
    assert axis.yaxis_inverted()
    assert len(fit.plot("population").axes[0].get_legend().texts) == 2
    assert fit.to_arviz().log_likelihood["reading"].shape == (*fit.draws["peak"].shape, 560)


def test_a_short_run_is_flagged_and_lists_its_subjects(data):
    with pytest.warns(mm.ConvergenceWarning):
        short = mm.kinetics(data, **CALL, draws=10, warmup=10)
    assert not short.converged
    assert "003" in short.poorly_mixed
    assert "mixed badly" in repr(short)


def test_the_command_gives_the_same_fit(fit, data, tmp_path, capsys):
    data.assign(ct=data["ct"].where(data["value"] > 0, "ND")).to_csv(tmp_path / "tests.csv")
    flags = [part for name, value in CALL.items() for part in (f"--{name}", str(value))]
    assert main(["kinetics", str(tmp_path / "tests.csv"), *flags, "--format", "csv"]) == 0
    ours, summary = pd.read_csv(io.StringIO(capsys.readouterr().out), index_col=0), fit.summary()
    assert ours.index.equals(summary.index)
    error = np.hypot(ours["mcse"], summary["mcse"])
    np.testing.assert_array_less((ours["estimate"] - summary["estimate"]).abs(), 4 * error)


@pytest.mark.slow
def test_many_groups_match_single_fits_and_survive_a_bad_one(fit, data):
    groups = [data.assign(lab="a"), data[:400].assign(lab="b"), data.assign(lab="c", ct=0)]
    with pytest.warns(mm.ConvergenceWarning, match="1 of 3"):
        table = mm.kinetics_many(pd.concat(groups), by="lab", **CALL, ess=400)
    status = table.groupby("lab")["status"].first()
    assert status.tolist()[:2] == ["ok", "ok"]
    assert "not a Ct" in status["c"]
    ours, summary = table.query("lab == 'a'").set_index("parameter"), fit.summary()
    error = np.hypot(ours["mcse"], summary["mcse"])
    np.testing.assert_array_less((ours["estimate"] - summary["estimate"]).abs(), 4 * error)


def test_a_level_sets_every_interval(data, fit):
    half = mm.kinetics(data, **CALL, level=0.5)
    quartiles = np.quantile(half.draws["rise"], [0.25, 0.75])
    np.testing.assert_allclose(half.summary().loc["rise", ["lower", "upper"]], quartiles)
    assert "50%" in half.plot("population").axes[0].get_legend().get_title().get_text()
    for table in (
        lambda each: each.subjects(),
        lambda each: each.contrasts(),
        lambda each: each.predict(data.iloc[8:14]),
        lambda each: each.derive(lambda p: p["rise"] + p["fall"]),
        lambda each: each.peaks().rename(columns=lambda name: name.removeprefix("value_")),
    ):
        narrow, wide = (table(each).eval("upper - lower") for each in (half, fit))
        assert (narrow / wide).median() == pytest.approx(0.674 / 1.96, abs=0.05)
        assert (narrow < wide).all()
    with pytest.raises(mm.InputError, match=r"give 0\.95"):
        mm.kinetics_many(data, by="arm", **CALL, level=95)
