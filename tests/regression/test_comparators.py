"""Naive fits, maximum likelihood, regression calibration and SIMEX, against closed forms."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import VALIDATED, linear_data
from scipy import stats

import mismeasure as mm

DATA = linear_data()
KNOWN = "y ~ me(w, sd=0.5) + z"


@pytest.mark.parametrize(
    ("outcome", "reference"), [("y", smf.ols), ("case", smf.logit), ("visits", smf.poisson)]
)
def test_naive_fits_match_statsmodels(outcome, reference):
    frame = DATA.assign(
        mean=(DATA.w + DATA.w2) / 2, visits=np.floor(np.exp(DATA.y)), years=np.exp(DATA.z)
    )
    counts = outcome == "visits"
    formula = f"{outcome} ~ site + me(w, w2, reference=x)" + " + offset(log(years))" * counts
    family = "poisson" if counts else None
    summary = mm.fit(formula, frame, method="naive", family=family, as_written=True).summary()
    theirs = reference(
        f"{outcome} ~ site + mean", frame, **({"offset": frame.z} if counts else {})
    ).fit()
    np.testing.assert_allclose(
        summary[:4], np.column_stack([theirs.params, theirs.bse, theirs.conf_int()]), rtol=1e-4
    )


@pytest.mark.parametrize("method", ["ml", "calibration"])
def test_a_known_error_divides_the_naive_slope_by_the_reliability(method):
    reliability = 1 - 0.25 / smf.ols("w ~ z", DATA).fit().resid.var(ddof=0)
    naive = smf.ols("y ~ w + z", DATA).fit()
    slope = mm.fit(KNOWN, DATA, method=method).summary().loc["w"]
    assert slope["estimate"] == pytest.approx(naive.params["w"] / reliability, rel=1e-5)
    # The delta method, with Var(log s²) = 2/n.
    from_reliability = slope["estimate"] * (1 - reliability) / reliability * np.sqrt(2 / 250)
    expected = np.hypot(naive.bse["w"] / reliability, from_reliability)
    assert slope["sd"] == pytest.approx(expected, rel=0.01 if method == "ml" else 0.12)


@pytest.mark.slow
def test_calibration_counts_the_uncertainty_of_its_first_step(recwarn):
    table = mm.fit_many(
        VALIDATED,
        linear_data(m=25, groups=600).assign(y=lambda d: d.y + 2 * d.truth),
        by="group",
        method="calibration",
    )
    slopes = table.query("parameter == 'w' and status == 'ok'")
    assert len(slopes) > 590
    assert ((slopes.lower < 2.5) & (slopes.upper > 2.5)).mean() == pytest.approx(0.95, abs=0.035)


@pytest.mark.parametrize(
    ("extrapolant", "limit"), [("linear", 0.5567), ("quadratic", 0.747), ("nonlinear", 1)]
)
@pytest.mark.slow
def test_simex_tends_to_its_known_limit(extrapolant, limit):
    """At reliability 0.5 and slope 1, the slope at ζ is 1 / (2 + ζ)."""
    x, error, residual = (
        np.linalg.qr(np.random.default_rng(0).normal(size=(8000, 3)))[0].T * 8000**0.5
    )
    fit = mm.fit(
        "y ~ me(w, sd=1)",
        {"y": x + residual, "w": x + error},
        method="simex",
        options={"extrapolant": extrapolant},
    )
    zeta = np.arange(5) / 2
    if extrapolant == "linear":
        limit = np.polyval(np.polyfit(zeta, 1 / (2 + zeta), 1), -1)
    assert fit.summary().loc["w", "estimate"] == pytest.approx(limit, rel=0.02)


@pytest.mark.parametrize("interval", ["jackknife", "asymptotic"])
@pytest.mark.slow
def test_simex_variances_match_the_spread_of_its_estimates(interval):
    options = mm.SimexOptions(copies=50, interval=interval)
    table = mm.fit_many(KNOWN, linear_data(groups=400), by="group", method="simex", options=options)
    slopes = table.query("parameter == 'w'")
    assert np.sqrt(np.mean(slopes["sd"] ** 2)) == pytest.approx(slopes["estimate"].std(), rel=0.13)


def test_the_added_variance_interval_spans_simex_at_both_bootstrap_limits():
    fit = mm.fit(VALIDATED, DATA, method="simex", options={"interval": "bootstrap"})
    summary, errors = fit.summary(), (DATA.w - DATA.x).dropna()
    assert summary.loc["error_sd[w]", "estimate"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    scipys = stats.bootstrap(
        [errors**2], np.mean, method="percentile", random_state=0
    ).confidence_interval
    ends = summary.loc["error_sd[w]", ["lower", "upper"]]
    np.testing.assert_allclose(ends, np.sqrt(scipys), rtol=0.03)
    low, high = (
        mm.fit("y ~ me(w) + z", DATA, method="simex", priors={"error_sd[w]": end})
        .summary()
        .loc["w"]
        for end in ends
    )
    np.testing.assert_allclose(
        summary.loc["w", ["lower", "upper"]], [low["lower"], high["upper"]], rtol=1e-6
    )


def test_simex_perturbs_squares_and_products():
    frame = linear_data(n=6000, error_sd=0.3).assign(y=lambda d: d.y + d.truth**2 + d.truth * d.z)
    term = "me(w, sd=0.3)"
    summary = mm.fit(
        f"y ~ {term} * z + I({term}**2)", frame, method="simex", options={"copies": 20}
    ).summary()
    naive = smf.ols("y ~ w * z + I(w**2)", frame).fit().params
    for name in ("I(w ** 2)", "w:z"):
        assert abs(summary.loc[name, "estimate"] - 1) < 0.4 * abs(naive[name] - 1)


def test_simex_and_calibration_undo_misclassification():
    rng = np.random.default_rng(0)
    truth = rng.random(8000) < 0.4
    frame = {
        "y": truth + 0.3 * rng.normal(size=8000),
        "b": np.where(truth, rng.random(8000) < 0.9, rng.random(8000) < 0.15),
    }
    formula = "y ~ mc(b, sensitivity=0.9, specificity=0.85)"
    for method in ("simex", "calibration"):
        assert mm.fit(formula, frame, method=method).summary().loc[
            "b", "estimate"
        ] == pytest.approx(1, abs=0.05)


def test_compare_has_every_method_and_every_plot_draws(tmp_path):
    table = mm.compare(VALIDATED, DATA)
    slopes = table.query("parameter == 'w'").set_index("method")["estimate"]
    assert list(slopes.index) == ["naive", "calibration", "simex", "ml", "bayes"]
    assert slopes.idxmin() == "naive"
    simex = mm.fit(VALIDATED, DATA, method="simex")
    assert slopes["simex"] == simex.summary().loc["w", "estimate"]
    panels = table.plot("parameters").axes
    assert [axis.get_title() for axis in panels] == ["Intercept", "w", "z", "sigma"]
    assert simex.plot().axes[1].lines[-1].get_xydata().tolist() == [
        [-1, pytest.approx(slopes["simex"])]
    ]
    new = pd.DataFrame({"w": [1.0], "z": [0.0]})
    assert simex.predict(new, given="truth")["estimate"][0] == pytest.approx(
        simex.summary()["estimate"][:2].sum()
    )
