"""Mixtures, shifts, calibration on covariates and `by=`, against brute force."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import encode, linear_data, prepared
from scipy import special, stats

import mismeasure as mm
from mismeasure.regression.model import Regression

GRID = np.linspace(-15, 15, 3001)[:, None]
DATA = linear_data(n=60, m=30).assign(w2=lambda d: d.w2.where(d.index % 5 > 0))


def two_points(formula, frame):
    """The model's named parameters, its slots and its log-likelihood, at two places."""
    encoded = encode(formula, frame)
    data, model = prepared(encoded), Regression(encoded.structure)
    evaluate = jax.jit(lambda at: (v := model.locate(at, data)[0], model.log_likelihood(v, data)))
    for position in np.random.default_rng(0).normal(0, 0.3, (2, len(model.start(data)))):
        values, total = evaluate(position)
        declared = encoded.layout.parameters.items()
        named = {
            n: float(v) for s, own in declared for n, v in zip(own.names, values[s], strict=True)
        }
        yield encoded.structure, values, named, float(total)


def over_truth(frame, log_joint):
    """Σ log ∫ p(row, x) dx, or the log-density at the true value where that is known."""
    known = frame.x.notna().to_numpy()
    integrals = special.logsumexp(log_joint(GRID), axis=0) + np.log(0.01)
    return np.where(known, log_joint(frame.x.fillna(0).to_numpy()), integrals).sum()


def test_shifted_calibrated_readings_by_level(float64):
    formula = "y ~ me(w, w2, reference=x, error='calibrated', shifts=True, by=case) + z"
    gaps = []
    for _, _, p, ours in two_points(formula, DATA):

        def log_joint(x, p=p):
            def own(name):
                return np.array([p[f"{name}, case={k}]"] for k in DATA.case])

            z = DATA.z.to_numpy()
            mean = own("calibration[w, Intercept") + own("calibration[w, z") * z
            mean, sd = mean + own("calibration[w, slope") * x, own("error_sd[w")
            usual = p["exposure[w, Intercept]"] + p["exposure[w, z]"] * z
            return (
                stats.norm.logpdf(x, usual, p["exposure_sd[w]"])
                + stats.norm.logpdf(DATA.y, p["Intercept"] + p["w"] * x + p["z"] * z, p["sigma"])
                + stats.norm.logpdf(DATA.w, mean, sd)
                + np.nan_to_num(stats.norm.logpdf(DATA.w2, mean + p["shift[w, 2]"], sd))
            )

        gaps.append(ours - over_truth(DATA, log_joint))
    assert gaps[0] == pytest.approx(gaps[1], abs=1e-6)


def test_a_mixture_has_the_moments_that_it_reports_and_its_likelihood(float64):
    gaps = []
    for structure, values, p, ours in two_points(
        "y ~ me(w, reference=x, distribution='mixture')", DATA
    ):
        log_weights, ([means], [[variances]]) = structure.exposure.given_covariates(
            values, np.ones((1, 1))
        )

        def log_exposure(x, parts=(log_weights, means[:, 0], variances**0.5)):
            each = [w + stats.norm.logpdf(x, mean, sd) for w, mean, sd in zip(*parts, strict=True)]
            return special.logsumexp(each, axis=0)

        def log_joint(x, p=p):
            outcome = stats.norm.logpdf(DATA.y, p["Intercept"] + p["w"] * x, p["sigma"])
            return log_exposure(x) + outcome + stats.norm.logpdf(DATA.w, x, p["error_sd[w]"])

        law = stats.rv_discrete(
            values=(np.arange(len(GRID)), special.softmax(log_exposure(GRID[:, 0])))
        )
        mean, variance, skewness, kurtosis = law.stats(moments="mvsk")
        names = [
            "exposure[w, Intercept]",
            "exposure_sd[w]",
            "exposure_skewness[w]",
            "exposure_kurtosis[w]",
        ]
        expected = [mean / 100 - 15, variance**0.5 / 100, skewness, kurtosis]
        np.testing.assert_allclose([p[name] for name in names], expected, atol=1e-5)
        gaps.append(ours - over_truth(DATA, log_joint))
    assert gaps[0] == pytest.approx(gaps[1], abs=1e-6)


def test_a_joint_mixture_reports_the_correlation_of_the_true_values(float64):
    formula = "y ~ me(w, sd=0.3, distribution='mixture') + me(z, sd=0.3)"
    structure, values, p, _ = next(two_points(formula, DATA))
    log_weights, (means, covariance) = structure.exposure.given_covariates(values, np.ones((1, 1)))
    weights, means = np.exp(log_weights), np.array(means)[..., 0]
    whole = np.array(covariance) @ weights + np.cov(means, aweights=weights, bias=True)
    sds = np.sqrt(np.diag(whole))
    np.testing.assert_allclose(sds, [p["exposure_sd[w]"], p["exposure_sd[z]"]])
    assert p["exposure_corr[w, z]"] == pytest.approx(whole[0, 1] / sds.prod())


def test_predictions_under_differential_error_do_not_use_the_outcome():
    rng = np.random.default_rng(0)
    x = rng.random(3000) < 0.4
    y = rng.random(3000) < special.expit(x - 1.0)
    w = rng.random(3000) < np.where(x, 0.6 + 0.3 * y, 0.1 + 0.2 * y)
    frame = pd.DataFrame(
        {"y": np.where(y, "yes", "no"), "w": w, "x": np.where(np.arange(3000) < 900, x, np.nan)}
    )
    fit = mm.fit("y ~ mc(w, reference=x, by=y)", frame, method="ml")
    assert fit.summary().loc["sensitivity[w, y=yes]", "estimate"] == pytest.approx(0.9, abs=0.07)
    # The model is saturated, so it gives each reading's own share of cases.
    predicted = fit.predict({"w": [0, 1]})["estimate"]
    np.testing.assert_allclose(predicted, [y[~w].mean(), y[w].mean()], atol=1e-5)
    np.testing.assert_allclose(fit.predict({"w": [0, 1], "y": "yes"})["estimate"], predicted)
    chances = np.where(y, predicted[1 * w], 1 - predicted[1 * w])
    np.testing.assert_allclose(fit.log_likelihood()[0, 0, 900:], np.log(chances[900:]), atol=1e-5)


def test_a_prior_without_a_level_covers_every_level():
    priors = {"error_sd[w]": 0.5, "error_sd[w, site=b]": 0.7}
    encoded = encode("y ~ me(w, by=site)", DATA, priors=priors)
    assert encoded.whole.priors.limits["error_sd", 0].lower.tolist() == [0.5, 0.7, 0.5]


@pytest.mark.parametrize(("covariate", "present"), [(np.nan, False), (1.0, False), (None, True)])
def test_calibration_uses_the_covariates_that_external_rows_can_show(covariate, present):
    external = DATA[:30].assign(y=np.nan, **{} if covariate is None else {"z": covariate})
    both = pd.concat([DATA[30:], external])
    encoded = encode("y ~ me(w, reference=x, error='calibrated') + z", both)
    assert ("calibration[w, z]" in encoded.parameters()) == present
    if present:
        np.testing.assert_array_equal(encoded.whole.rows.columns[1], both.z)


@pytest.mark.parametrize(
    ("term", "arguments", "message"),
    [
        ("me(w, sd=0.5, shifts=True)", {}, "needs replicates"),
        ("me(w, w2, shifts=1)", {}, "True or False"),
        ("me(w, w2, distribution='gamma')", {}, "normal, mixture"),
        ("me(w, sd=0.5, error='berkson', distribution='mixture')", {}, "no exposure model"),
        ("me(w, w2, by=z)", {}, "from 2 to 20 levels"),
        ("me(w, w2, by='site')", {}, "no quotes"),
        ("me(w, reference=x, by=I(x != x))", {}, "levels|Nothing identifies"),
        ("me(w, w2, by=case)", {"method": "calibration"}, "ignores the outcome"),
        ("me(w, w2, shifts=True)", {"method": "simex"}, "not defined for shifts"),
        ("me(w, w2)", {"as_written": "yes"}, "True or False"),
    ],
)
def test_refusals(term, arguments, message):
    with pytest.raises(mm.InputError, match=message):
        mm.fit(f"case ~ {term}", DATA, **arguments)
