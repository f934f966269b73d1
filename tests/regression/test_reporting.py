"""Contrasts, ratios and their plots, against closed forms and sums worked out by hand."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import linear_data
from scipy.special import expit, gamma
from scipy.stats import norm

import mismeasure as mm
from mismeasure.regression.results import contrasts

DATA = linear_data(n=500)
LOGISTIC = "case ~ me(w, w2) + z"
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(40)
WEIGHTS = WEIGHTS / WEIGHTS.sum()
ENDS = ["estimate", "lower", "upper"]


@pytest.fixture(scope="module")
def logistic():
    return mm.fit(LOGISTIC, DATA, method="ml", as_written=True)


def given_readings(p, data):
    """(node, row): true values given two readings and the recorded z."""
    prior = p["exposure[w, Intercept]"] + p["exposure[w, z]"] * data.z.to_numpy()
    signal, noise = p["exposure_sd[w]"] ** 2, p["error_sd[w]"] ** 2 / 2
    share, mean = signal / (signal + noise), (data.w + data.w2).to_numpy() / 2
    return prior + share * (mean - prior) + np.sqrt(share * noise) * NODES[:, None]


@pytest.mark.slow
def test_a_true_values_contrast_is_the_average_of_the_rows_risks(logistic):
    def risks(p):
        a, b = (
            expit((p["Intercept"] + p["w"] * x)[..., None] + p["z"][..., None] * DATA.z.to_numpy())
            for x in (1, -0.5)
        )
        a, b = a.mean(axis=-1), b.mean(axis=-1)
        return {"group": a, "against": b, "difference": a - b, "ratio": a / b}

    found = logistic.contrast({"w": 1}, {"w": -0.5})
    pd.testing.assert_frame_equal(found, logistic.derive(risks), check_names=False)


def test_setting_a_covariate_leaves_each_rows_true_value_as_it_was(logistic):
    p = logistic.summary()["estimate"]
    eta = p["Intercept"] + p["w"] * given_readings(p, DATA)
    expected = [(WEIGHTS @ expit(eta + p["z"] * z)).mean() for z in (2, DATA.z.to_numpy())]
    np.testing.assert_allclose(logistic.contrast({"z": 2}, {})["estimate"][:2], expected)


def test_many_rows_take_a_short_cut_that_changes_little(logistic, monkeypatch):
    whole = logistic.contrast({"w": 1, "z": 1}, {"w": 0})
    monkeypatch.setattr(contrasts, "ROWS_AT_ONCE", 200)
    quick = logistic.contrast({"w": 1, "z": 1}, {"w": 0})
    np.testing.assert_allclose(quick["estimate"], whole["estimate"])
    assert 0 < (quick - whole).div(whole["sd"], axis=0).abs().max(axis=None) < 0.03


@pytest.mark.parametrize("method", ["naive", "calibration", "simex", "bayes"])
def test_a_linear_contrast_is_the_coefficient_under_every_method(method):
    fit = mm.fit("y ~ me(w, w2) + z", DATA, method=method, as_written=True)
    for name in ("w", "z"):
        found, own = fit.contrast({name: 3}, {name: 2}), fit.summary().loc[name]
        np.testing.assert_allclose(found.loc["difference", ENDS], own[ENDS], atol=0.15 * own["sd"])
    unchanged = fit.contrast({"z": 1}, {})
    assert unchanged["estimate"]["against"] == pytest.approx(DATA.y.mean(), abs=0.005)
    assert unchanged["upper"]["ratio"] == np.inf  # the mean may be 0


def test_the_risk_by_a_horizon_and_the_mean_of_a_positive_outcome():
    frame = DATA.assign(t=np.random.default_rng(1).weibull(2, 500) * np.exp(0.3 * DATA.z))
    fit = mm.fit("Surv(t, t > 0.2) ~ z + site", frame, method="ml", as_written=True)
    p = fit.summary()["estimate"]
    scales = np.exp(p["Intercept"] + p["z"] * frame.z.to_numpy() + [[p["site[T.c]"]], [0]])
    found = fit.contrast({"site": "c"}, {"site": "a"}, horizon=0.8)["estimate"]
    np.testing.assert_allclose(found[:2], 1 - np.exp(-((0.8 / scales) ** p["shape"])).mean(axis=1))
    with pytest.raises(mm.InputError, match="give horizon="):
        fit.contrast({"site": "c"}, {"site": "a"})
    with pytest.raises(mm.InputError, match="category 'd'"):
        fit.contrast({"site": "d"}, {}, horizon=1)
    fit = mm.fit("t ~ z", frame, family="weibull", method="ml", as_written=True)
    p = fit.summary()["estimate"]
    mean = np.exp(p["Intercept"] + p["z"]) * gamma(1 + 1 / p["shape"])
    assert fit.contrast({"z": 1}, {})["estimate"]["group"] == pytest.approx(mean)


def test_counts_keep_their_offsets_and_sum_over_a_misclassified_term():
    rng, z = np.random.default_rng(2), DATA.z.to_numpy()
    years, truth = rng.uniform(1, 3, 500), DATA.truth > 0
    frame = DATA.assign(b=1 * (truth ^ (rng.uniform(size=500) < 0.1)), years=years)
    frame["count"] = rng.poisson(years * np.exp(0.5 * truth + 0.2 * z * truth))
    formula = "count ~ mc(b, sensitivity=0.9, specificity=0.9) * z + offset(log(years))"
    fit = mm.fit(formula, frame, family="poisson", method="ml", as_written=True)
    p = fit.summary()["estimate"]
    odds = p["exposure[b, Intercept]"] + p["exposure[b, z]"] * z + np.log(9) * (2 * frame.b - 1)
    at_one = np.exp(p["Intercept"] + p["z"]) * (1 + expit(odds) * np.expm1(p["b"] + p["b:z"]))
    exposed = np.exp(p["Intercept"] + p["b"] + (p["z"] + p["b:z"]) * z)
    found = fit.contrast({"z": 1}, {"b": 1, "years": 1})["estimate"]
    np.testing.assert_allclose(found[:2], [np.mean(years * at_one), exposed.mean()])
    with pytest.raises(mm.InputError, match="0 or 1"):
        fit.contrast({"b": 2}, {})


def test_an_error_that_depends_on_the_outcome_is_integrated_given_the_outcome():
    fit = mm.fit("case ~ me(w, w2, by=case) + z", DATA, method="ml", as_written=True)
    p, z = fit.summary()["estimate"], DATA.z.to_numpy()
    x, sd = np.linspace(-6, 6, 601)[:, None], p.filter(like="error_sd").to_numpy()[DATA.case]
    weights = norm.pdf(
        x, p["exposure[w, Intercept]"] + p["exposure[w, z]"] * z, p["exposure_sd[w]"]
    )
    weights *= norm.pdf(DATA.w, x, sd) * norm.pdf(DATA.w2, x, sd)
    weights *= expit((2 * DATA.case.to_numpy() - 1) * (p["Intercept"] + p["w"] * x + p["z"] * z))
    risk = (weights * expit(p["Intercept"] + p["w"] * x + p["z"])).sum(0) / weights.sum(0)
    assert fit.contrast({"z": 1}, {"w": 0})["estimate"]["group"] == pytest.approx(risk.mean())


@pytest.mark.parametrize(
    ("setting", "horizon", "message"),
    [
        ({"w2": 1}, None, "no variable 'w2'. It has: w, z"),
        ({"w": [1, 2]}, None, "one number or category"),
        ({"z": np.inf}, None, "nearer the data"),
        (1, None, "must be a dict"),
        ({"w": 1}, 5, "has no times"),
    ],
)
def test_a_setting_that_cannot_be_used_is_refused(logistic, setting, horizon, message):
    with pytest.raises(mm.InputError, match=message):
        logistic.contrast(setting, {}, horizon=horizon)


def test_ratios_for_a_change_have_the_naive_ones_beside_them(logistic):
    naive = mm.fit(LOGISTIC, DATA, method="naive", as_written=True)
    found = logistic.ratios(per={"w": 10, "z": -2})
    assert list(found) == [*ENDS, "naive", "naive_lower", "naive_upper"]
    assert list(naive.ratios()) == ENDS
    both = pd.concat([logistic.summary()[ENDS], naive.summary()[ENDS]], axis=1)
    np.testing.assert_allclose(found.loc["w"], np.exp(10 * both.loc["w"]))
    np.testing.assert_allclose(found.loc["z"], np.exp(-2 * both.loc["z"].iloc[[0, 2, 1, 3, 5, 4]]))
    for per, message in [({"x": 1}, "coefficients are: w, z"), ({"w": 0}, "other than 0")]:
        with pytest.raises(mm.InputError, match=message):
            logistic.ratios(per)


def test_a_curved_ratio_is_relative_to_its_reference():
    formula = "case ~ me(w, w2) + I(me(w, w2)**2) + z"
    fit = mm.fit(formula, DATA, method="calibration", as_written=True)
    found, p = fit.ratio_curve(values=[-1, 0.5, 2], reference=0.5), fit.summary()["estimate"]
    x = found.index.to_numpy()
    expected = np.exp(p["w"] * (x - 0.5) + p["I(w ** 2)"] * (x**2 - 0.25))
    np.testing.assert_allclose(found["estimate"], expected)
    np.testing.assert_allclose(found.loc[0.5], 1)
    np.testing.assert_allclose(
        fit.ratio_curve("z", 3, reference=2).iloc[0], fit.ratios().loc["z"], rtol=0.02
    )
    with pytest.raises(mm.InputError, match="Use ratio_curve"):
        fit.ratios(per={"w": 2})
    [axis] = fit.plot("ratio", reference=0).axes
    assert (axis.get_yscale(), axis.get_xlabel()) == ("log", "true w")
    assert axis.get_ylabel() == "odds ratio against 0 (95% band)"


def test_a_forest_has_the_outcomes_ratios_by_method_on_a_log_axis(logistic):
    table = mm.compare(LOGISTIC, DATA, methods=["naive", "ml"], as_written=True)
    table, ratios = pickle.loads(pickle.dumps(table)), logistic.ratios({"w": 2})
    for figure in (table.plot(per={"w": 2}), logistic.plot("forest", per={"w": 2})):
        [axis] = figure.axes
        assert axis.get_xscale() == "log"
        assert [label.get_text() for label in axis.get_yticklabels()] == ["w, per 2", "z"]
        drawn = [line.get_xdata() for line in axis.lines[:2]]
        np.testing.assert_allclose(drawn, ratios[["naive", "estimate"]].T)
    np.testing.assert_allclose(table.ratios({"w": 2}).query("method == 'ml'")[ENDS], ratios[ENDS])


@pytest.mark.parametrize("method", ["ml", "bayes"])
def test_every_interval_follows_the_level(method):
    usual, half = (
        mm.fit("y ~ me(w, w2) + z", DATA, method=method, as_written=True, level=level)
        for level in (0.95, 0.5)
    )

    def widths(fit):
        tables = [
            fit.derive(lambda p: p["w"] + p["z"]),
            fit.predict({"w": 1, "z": 0}, given="truth"),
        ]
        tables += [fit.contrast({"w": 1}, {"w": 0})[:3], fit.reliability(), fit.check_outcome()[:2]]
        return pd.concat(each["upper"] - each["lower"] for each in tables)

    ratios = widths(half) / widths(usual)
    np.testing.assert_allclose(ratios[:-2], 0.67449 / 1.95996, rtol=0.15)
    # The checks take 400 draws, which leaves this ratio a Monte Carlo error of 7.5%.
    np.testing.assert_allclose(ratios[-2:], 0.67449 / 1.95996, rtol=4 * 0.075)
    assert "Intervals are 50%." in repr(half)
    assert "50%" in half.plot("forest").axes[0].get_xlabel()
    assert "50%" in half.plot("regression").axes[0].get_ylabel()


def test_a_skewed_covariates_reference_stays_among_its_values_and_levels_read_plainly():
    frame = DATA.assign(dose=np.exp(4 * DATA.z - 5), arm=DATA.index % 2)
    fit = mm.fit("case ~ log(dose) + site + C(arm)", frame, method="ml")
    curve = fit.ratio_curve()
    [reference] = curve.index[curve["upper"] == curve["lower"]]
    assert reference == pytest.approx(frame.dose.median(), rel=0.1)
    slope = fit.summary().loc["log(dose)", "estimate"]
    np.testing.assert_allclose(curve["estimate"], (curve.index / reference) ** slope)
    labels = [label.get_text() for label in fit.plot("forest").axes[0].get_yticklabels()]
    assert labels == ["log(dose)", "site = b", "site = c", "arm = 1"]
