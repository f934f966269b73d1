"""Censored outcomes, against R's survival 3.5-3, closed forms, and Vidakovic (2011), chapter 18."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_posterior
from scipy import stats

import mismeasure as mm

LEUKEMIA = mm.datasets.leukemia()
ARMS = "Surv(time, event) ~ treatment"
DRUG = "treatment[T.mercaptopurine]"
# Coefficients, scale, the coefficients' SEs and the log-likelihood.
SURVREG = {
    "weibull": (2.24835236, 1.26733459, 0.732194403, 0.165971793, 0.310639935, -106.579492),
    "exponential": (2.15948425, 1.52661356, 1, 0.21821789, 0.398409536, -108.52405),
    "rayleigh": (2.37225898, 1.03121715, 0.5, 0.109108945, 0.199204768, -110.587642),
    "lognormal": (1.82512102, 1.34684668, 0.92386878, 0.201604696, 0.316497884, -106.704622),
    "loglogistic": (1.89269058, 1.26546338, 0.54655333, 0.207619606, 0.325661258, -107.661417),
    "logistic": (8.28942317, 13.9807488, 5.59799183, 1.93807508, 3.46835353, -118.458738),
    "gaussian": (8.66666667, 13.8626317, 9.55897339, 2.08593901, 3.26316751, -117.967651),
}


def assert_near_published(estimate, sd, published, published_sd):
    """The book's runs have a Monte Carlo error of their own, of about 0.03 SD."""
    np.testing.assert_array_less(
        np.abs(np.subtract(estimate, published)), 0.12 * np.array(published_sd)
    )
    np.testing.assert_allclose(sd, published_sd, rtol=0.1)


@pytest.mark.parametrize("family", SURVREG)
def test_maximum_likelihood_matches_survreg(family):
    *coefficients, scale, first, second, log_likelihood = SURVREG[family]
    fit = mm.fit(ARMS, LEUKEMIA, family=family, method="ml")
    summary = fit.summary()
    np.testing.assert_allclose(summary["estimate"][:2], coefficients, rtol=1e-5)
    np.testing.assert_allclose(summary["sd"][:2], [first, second], rtol=1e-4)
    own = {"weibull": {"shape": 1 / scale}, "exponential": {}, "rayleigh": {}}.get(
        family, {"sigma": scale}
    )
    assert summary["estimate"][2:].to_dict() == pytest.approx(own, rel=1e-5)
    assert fit.deviance() == pytest.approx(-2 * log_likelihood)


@pytest.mark.parametrize("method", ["ml", "naive"])
def test_hazard_effects_are_time_effects_times_minus_the_shape(method):
    fit = mm.fit(ARMS, LEUKEMIA, method=method, effects="hazard")
    intercept, drug, scale, *_ = SURVREG["weibull"]
    np.testing.assert_allclose(
        fit.summary()["estimate"], np.array([-intercept, -drug, 1]) / scale, rtol=1e-5
    )
    assert fit.ratios().loc[DRUG, "estimate"] == pytest.approx(np.exp(-drug / scale), rel=1e-4)
    assert "Hazard ratios" in repr(fit)
    assert "30 events, 12 right-censored" in repr(fit)


def test_every_way_of_writing_censoring_agrees():
    censored = LEUKEMIA.event == 0
    frame = LEUKEMIA.assign(
        printed=LEUKEMIA.time.astype(str) + np.where(censored, "+", ""),
        upper=LEUKEMIA.time.mask(censored),
    )
    for outcome in ("Surv(printed)", "Censored(time, right=event == 0)", "Interval(time, upper)"):
        summary = mm.fit(f"{outcome} ~ treatment", frame, method="ml").summary()
        np.testing.assert_allclose(summary["estimate"][:2], SURVREG["weibull"][:2], rtol=1e-5)


def test_the_books_exponential_exercise():
    fit = mm.fit(
        "Surv(t) ~ 1",
        {"t": ["2", "2.5", "4", "5", "8+", "8+"]},
        family="exponential",
        effects="hazard",
        method="ml",
    )
    log_rate, margin = np.log(4 / 29.5), stats.norm.ppf(0.975) / 2
    np.testing.assert_allclose(
        fit.summary().iloc[0], [log_rate, 0.5, log_rate - margin, log_rate + margin], rtol=1e-5
    )
    assert fit.mean()["estimate"][0] == pytest.approx(29.5 / 4)


def test_the_books_rayleigh_exercise():
    """For S(t) = exp(−λt²)."""
    times, event, t = (
        np.array([1.2, 0.7, 2.1, 1.5, 3.0, 2.5]),
        [1, 1, 1, 1, 0, 0],
        np.array([0.5, 2]),
    )
    fit = mm.fit(
        "Surv(time, event) ~ 1",
        {"time": times, "event": event},
        family="rayleigh",
        effects="hazard",
        priors={"exp(Intercept)": "Gamma(2, 3)"},
        ess=6000,
    )
    shape, rate = 2 + 4, 3 + np.sum(times**2)
    expected = pd.DataFrame({"estimate": shape / rate, "sd": shape**0.5 / rate}, ["value"])
    assert_same_posterior(fit.derive(lambda p: np.exp(p["Intercept"])), expected, 0.05)
    np.testing.assert_allclose(fit.hazard(times=t)["estimate"], 2 * t * shape / rate, rtol=0.025)
    np.testing.assert_allclose(
        fit.survival(times=t)["estimate"], (1 + t**2 / rate) ** -shape, rtol=0.025
    )


def test_the_books_immunoperoxidase_example():
    frame = mm.datasets.immunoperoxidase()
    priors = {
        f"exp(staining[{level}])": "Gamma(0.001, 0.001)" for level in ("negative", "positive")
    }
    fit = mm.fit(
        "Surv(time, event) ~ 0 + staining",
        frame,
        family="exponential",
        effects="hazard",
        priors=priors,
        ess=8000,
    )
    rates = fit.derive(lambda p: {name: np.exp(draws) for name, draws in p.items()})
    assert_near_published(
        rates["estimate"], rates["sd"], [0.004211, 0.0128], [0.004211 / 4, 0.0045]
    )
    np.testing.assert_allclose(rates.iloc[0][["lower", "upper"]], [0.002404, 0.006505], rtol=0.03)
    [row] = frame.index[(frame.time == 122) & (frame.event == 0)]
    times = fit.true_times()[row]
    assert times.min() > 122
    assert_near_published(times.mean(), times.std(), 374.8, 270.8)


def test_the_books_leukemia_example():
    frame = LEUKEMIA.assign(complete=LEUKEMIA.remission == "complete")
    priors = {"coefficients": "flat", "shape": "Gamma(0.01, 0.01)"}
    fit = mm.fit(f"{ARMS} + complete", frame, effects="hazard", priors=priors, ess=8000)
    summary = fit.summary()
    assert_near_published(
        summary["estimate"],
        summary["sd"],
        [-3.209, -1.772, 0.108, 1.37],
        [0.687, 0.424, 0.431, 0.207],
    )
    [row] = frame.index[(frame.pair == 3) & (frame.event == 0)]
    assert_near_published(fit.true_times()[row].mean(), fit.true_times()[row].std(), 57.3, 29.9)
    assert fit.deviance() == pytest.approx(217, abs=0.5)
    # LOO is close to the deviance plus the number of parameters.
    loo = fit.loo()
    assert -2 * (loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo) == pytest.approx(
        217 + 4, abs=1.5
    )


def test_the_books_photocarcinogenicity_example():
    priors = {"coefficients": "flat", "shape": "Exponential(0.001)"}
    fit = mm.fit(
        "Surv(time, event) ~ 0 + C(group)",
        mm.datasets.photocarcinogenicity(),
        effects="hazard",
        priors=priors,
        ess=6000,
    )
    medians = fit.quantile({"group": [1, 2, 3, 4]})
    assert_near_published(
        medians["estimate"], medians["sd"], [23.82, 35.11, 26.80, 21.38], [1.98, 3.46, 2.40, 1.85]
    )


def test_logistic_times_with_five_covariates_recover_their_curve():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(600, 5)), columns=list("abcde"))
    times = 100 + frame.to_numpy() @ [10, -8, 5, 0, 3] + 20 * rng.logistic(size=600)
    frame = frame.assign(time=np.minimum(times, 130), event=times < 130)
    fit = mm.fit("Surv(time, event) ~ a + b + c + d + e", frame, family="logistic")
    curve = fit.survival({"a": 1, "b": 0, "c": -1, "d": 0, "e": 2}, [60, 110, 150])
    np.testing.assert_array_less(
        np.abs(curve["estimate"] - stats.logistic.sf(curve["time"], 111, 20)), 3 * curve["sd"]
    )
    assert (curve["lower"] < curve["estimate"]).all()
    assert (curve["estimate"] < curve["upper"]).all()


@pytest.mark.parametrize("effects", ["time", "hazard"])
def test_seconds_for_days_and_a_shifted_covariate_change_no_slope(effects):
    changed = LEUKEMIA.assign(time=LEUKEMIA.time * 86400, pair=LEUKEMIA.pair + 20_000)
    first, second = (
        mm.fit(f"{ARMS} + pair", each, effects=effects).summary()[1:]
        for each in (LEUKEMIA, changed)
    )
    assert_same_posterior(first, second, 0.1)


def test_none_one_and_all_rows_censored_in_one_batch():
    times = np.random.default_rng(0).exponential(2, 12)
    frame = pd.concat(
        pd.DataFrame({"time": times, "event": np.arange(12) >= k, "censored": k})
        for k in (0, 1, 12)
    )
    arguments = {
        "by": "censored",
        "family": "exponential",
        "effects": "hazard",
        "priors": {"exp(Intercept)": "Gamma(2, 3)"},
    }
    with pytest.warns(mm.DataWarning, match="censored = 12 has no events"):
        table = mm.fit_many("Surv(time, event) ~ 1", frame, **arguments)
    assert (table["status"] == "ok").all()
    exact = stats.loggamma(2 + 12 - table["censored"], -np.log(3 + times.sum()))
    assert_same_posterior(table, pd.DataFrame({"estimate": exact.mean(), "sd": exact.std()}))


def test_a_group_with_no_events_has_no_ml_estimate():
    frame = LEUKEMIA.assign(event=LEUKEMIA.event * (LEUKEMIA.treatment == "control"))
    with (
        pytest.warns(mm.DataWarning, match="mercaptopurine has no events.*no ML"),
        pytest.warns(mm.ConvergenceWarning),
    ):
        fit = mm.fit(ARMS, frame, method="ml")
    assert fit.summary().isna().all(axis=None)


@pytest.mark.parametrize(
    ("file", "formula", "family", "estimates", "sds"),
    [
        (
            "bcdeter",
            "Interval(lower, upper) ~ treat",
            None,
            [4.45363, -0.566402],
            [0.287621, 0.167791],
        ),
        (
            "nada_TCEReg",
            "Censored(TCEConc, left=TCECen) ~ PopDensity + Depth",
            "lognormal",
            [-2.790669, 0.2595893, -0.004340677],
            [0.810181, 0.0740544, 0.00234060],
        ),
        # survreg has no delayed entry, so these are from R's optim on dweibull and pweibull.
        (
            "channing",
            "Surv(age, death, entry=ageentry) ~ C(gender)",
            None,
            [6.9200014, 0.0395349],
            [0.0197480, 0.0199805],
        ),
    ],
)
def test_public_data_match_r(shared, recwarn, file, formula, family, estimates, sds):
    path = shared / f"data/public/{file}.csv"
    ml, bayes = (mm.fit(formula, path, family=family, method=method) for method in ("ml", "bayes"))
    np.testing.assert_allclose(ml.summary()["estimate"][:-1], estimates, rtol=1e-4)
    np.testing.assert_allclose(ml.summary()["sd"][:-1], sds, rtol=2e-3)
    assert bayes.converged
    np.testing.assert_array_less(
        np.abs(bayes.summary()["median"][:-1] - estimates), 0.4 * np.array(sds)
    )
    assert ("Dropped 4 of 462 rows for having no time at risk" in repr(bayes)) == (
        file == "channing"
    )


def test_kaplan_meier_matches_r_and_scipy():
    curves = mm.kaplan_meier(ARMS, LEUKEMIA)
    np.testing.assert_array_equal(curves.summary(), [[21, 21, 8, 4, 12], [21, 9, 23, 16, np.nan]])
    treated = curves.table.query("group == 'mercaptopurine'").set_index("time")
    np.testing.assert_allclose(
        treated.loc[13, "at_risk":].astype(float),
        [12, 1, 0.69020, 0.10681, 0.50961, 0.93477],
        rtol=1e-4,
    )
    own = LEUKEMIA[LEUKEMIA.treatment == "mercaptopurine"]
    scipys = stats.ecdf(stats.CensoredData.right_censored(own.time, own.event == 0)).sf
    np.testing.assert_allclose(treated["survival"], scipys.evaluate(treated.index))


def test_kaplan_meier_and_log_rank_with_delayed_entry_match_r():
    frame = LEUKEMIA.assign(entry=np.minimum(LEUKEMIA.pair % 7, LEUKEMIA.time - 1))
    curve = mm.kaplan_meier("Surv(time, event, entry=entry) ~ 1", frame).table.set_index("time")
    expected = [
        [23, 0.537084399, 0.138136803],
        [28, 0.371730643, 0.104979316],
        [9, 0.166809886, 0.063796072],
    ]
    np.testing.assert_allclose(
        curve.loc[[4, 8, 22], ["at_risk", "survival", "sd"]], expected, rtol=1e-6
    )
    assert mm.log_rank(
        "Surv(time, event, entry=entry) ~ treatment", frame
    ).statistic == pytest.approx(15.5568155)


def test_the_books_clematis_exercise_and_a_test_of_four_groups():
    formula, frame = "Surv(minutes, visited) ~ flower", mm.datasets.clematis()
    assert mm.kaplan_meier(formula, frame).summary()["median"].to_dict() == {
        "female": 29,
        "male": 16,
    }
    assert mm.log_rank(formula, frame).statistic == pytest.approx(5.9606, abs=5e-5)
    test = mm.log_rank("Surv(time, event) ~ group", mm.datasets.photocarcinogenicity())
    assert test == pytest.approx((16.103643, 3, stats.chi2.sf(16.103643, 3)))


def test_the_books_life_table():
    table = mm.life_table([167, 48, 23, 6, 3, 6, 1, 1, 1], entering=256)
    assert table["mean"].iloc[-1] == pytest.approx(1.1836, abs=5e-5)
    assert table["sd"][0] == pytest.approx(np.sqrt(167 * 89 / 256**3))
    assert mm.life_table([10, 5], entering=100, withdrawn=[20, 0])["survival"][1] == pytest.approx(
        80 / 90 * 65 / 70
    )
