"""Random effects, counts and surveys: against R's lme4 and survey 4.1, and brute force."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_posterior, encode, prepared
from scipy import special, stats

import mismeasure as mm
from benchmarks import cohorts
from mismeasure.regression import unit_likelihood
from mismeasure.regression.latent import FINE_RULE
from mismeasure.regression.model import Regression


def visits(people=60, seed=0):
    rng = np.random.default_rng(seed)
    person, t = cohorts.visits(rng, people)
    x, z = rng.normal(size=(2, len(t)))
    own, level, slope, first, second = rng.normal(size=(5, people))[:, person]
    eta = 0.5 * x + 0.3 * z + level + (0.1 + 0.2 * slope) * t
    frame = pd.DataFrame(
        {
            "y": rng.normal(eta),
            "case": 1 * (rng.logistic(eta) > 0),
            "alone": rng.normal(0.5 * x),
            "trials": 6,
            "hits": rng.binomial(6, special.expit(eta)),
            "x": x,
            "z": z,
            "t": t,
            "w": rng.normal(x, 0.7),
            "w2": rng.normal(x, 0.7),
            "p": own + 0.7 * first,
            "p2": own + 0.7 * second,
            "id": person,
            "psu": person % 3,
            "stratum": person // 6,
            "weight": rng.uniform(0.5, 3, len(t)),
            "k": rng.integers(0, 4, len(t)),
        }
    )
    return frame.sample(frac=1, random_state=0).reset_index(drop=True)


DATA = visits()
DESIGN = {"weights": "weight", "cluster": "psu", "strata": "stratum"}
# Estimates, then the coefficients' standard errors.
IN_R = {
    "lmer": (
        "y ~ x + t + (1 + t | id)",
        {},
        [-0.05654615, 0.4645381, 0.1087781, 1.011981, 1.10134, 0.1487778, -0.3003129],
        [0.1718078, 0.0665052, 0.04039791],
    ),
    "glmer": (
        "Binomial(hits, trials) ~ x + (1 | id)",
        {"method": "naive"},
        [0.2364116, 0.6416493, 1.239013],
        [0.1751186, 0.06719413],
    ),
    "clusters numbered within strata": (
        "case ~ x + z",
        DESIGN,
        [0.3282241, 0.6323755, -0.06164015],
        [0.2194993, 0.12445, 0.09046912],
    ),
    "weights alone": (
        "y ~ x + z",
        {"weights": "weight", "method": "naive"},
        [0.2579259, 0.4670105, 0.307392],
        [0.09443958, 0.09584838, 0.09173745],
    ),
    "clusters alone": (
        "y ~ x + z",
        {"cluster": "id", "method": "naive"},
        [0.2970543, 0.461324, 0.2623644],
        [0.1714753, 0.0893595, 0.08818878],
    ),
}


@pytest.mark.parametrize("name", IN_R)
def test_agreement_with_r(name):
    formula, arguments, estimates, sds = IN_R[name]
    found = mm.fit(formula, DATA, **{"method": "ml"} | arguments).summary()
    np.testing.assert_allclose(found.estimate[: len(estimates)], estimates, atol=0.002)
    # lme4 takes the variances as known.
    np.testing.assert_allclose(found.sd[: len(sds)], sds, rtol=0.02 if "|" in formula else 1e-4)


def test_rows_that_are_left_out_still_count_in_the_design():
    gaps = DATA.assign(x=DATA.x.mask(DATA.id % 6 == 0).mask(DATA.id == 3))
    with pytest.warns(mm.DataWarning, match=r"write mi\(x\)"):
        found = mm.fit("y ~ x", gaps, method="ml", **DESIGN).summary()
    np.testing.assert_allclose(found.sd[:2], [0.2175082, 0.1019659], rtol=1e-4)


GRID = np.linspace(-7, 7, 281)


@pytest.mark.parametrize("readings", ["w", "p"], ids=["by row", "by person"])
def test_a_units_likelihood_is_the_sum_over_a_grid(readings, float64):
    frame = DATA[DATA.id < 12]
    encoded = encode(f"case ~ me({readings}, sd=0.7) + t + (1 | id)", frame, exposure="~ 1")
    data, model = prepared(encoded), Regression(encoded.structure)
    values = model.locate(model.start(data) + 0.2, data)[0]
    ours = jax.jit(unit_likelihood.by_unit, static_argnums=(0, 1))(
        model.structure, FINE_RULE, values, data.rows
    )

    (a, b, c), [sd] = np.array(values["coefficients", -1]), np.array(values["effect_sds", -1])
    u, x, expected = GRID[:, None, None], GRID[:, None], 0
    prior = stats.norm.logpdf(x, values["exposure", 0], values["exposure_sd", 0]) + np.log(0.05)
    for _, own in frame.groupby("id"):
        sign, read = 2 * own.case.to_numpy() - 1, prior + stats.norm.logpdf(own[readings], x, 0.7)
        logs = special.log_expit(sign * (a + b * x + c * own.t.to_numpy() + sd * u))
        if readings == "w":
            given = special.logsumexp(logs + read, axis=1).sum(axis=1)
        else:
            given = special.logsumexp(logs.sum(axis=2) + read[:, 0], axis=1)
        expected += special.logsumexp(given + stats.norm.logpdf(GRID) + np.log(0.05))
    assert ours.sum() == pytest.approx(expected, abs=1e-5)


def test_an_sd_at_zero_is_an_answer():
    """Centred within each person, the outcomes differ less between people than by chance."""
    data = DATA.assign(y=DATA.alone - DATA.groupby("id").alone.transform("mean"))
    fit = mm.fit("y ~ x + t + (1 + t | id)", data, method="ml")
    assert fit.converged
    found, plain = fit.summary(), mm.fit("y ~ x + t", data, method="naive").summary()
    estimate, _, lower, upper = found.loc["sd[id, Intercept]"]
    assert (estimate, lower) == pytest.approx((0, 0), abs=1e-5)
    assert 0.01 < upper < found.estimate.sigma
    np.testing.assert_allclose(found.estimate[:3], plain.estimate[:3], atol=1e-6)


@pytest.mark.parametrize(
    "method", ["ml", *(pytest.param(m, marks=pytest.mark.slow) for m in ("calibration", "simex"))]
)
def test_counts_are_rows_written_out(method):
    formula, call = "alone ~ me(w, w2) + z", {"method": method, "as_written": True}
    whole = mm.fit(formula, DATA.loc[DATA.index.repeat(DATA.k)], **call).summary()
    pd.testing.assert_frame_equal(
        mm.fit(formula, DATA, counts="k", **call).summary(), whole, rtol=1e-4
    )


@pytest.mark.slow
def test_a_pseudo_posterior_has_the_designs_variance():
    bayes, ml = (
        mm.fit("y ~ me(w, w2)", DATA, method=m, ess=4000, **DESIGN) for m in ("bayes", "ml")
    )
    assert "pseudo-posterior" in str(bayes)
    ours, expected = bayes.summary().iloc[:2], ml.summary().iloc[:2]
    np.testing.assert_array_less((ours.estimate - expected.estimate).abs(), 0.15 * expected.sd)
    np.testing.assert_allclose(ours.sd, expected.sd * np.sqrt(20 / 18), rtol=0.08)


def test_rows_of_one_person_are_not_passed_off_as_independent():
    with pytest.warns(mm.ConvergenceWarning):
        fit = mm.fit("y ~ x + t", DATA, method="naive", id="id")
    assert "(1 | id)" in fit.status
    assert mm.fit("alone ~ x + t", DATA, method="naive", id="id").converged


def two_phase(rng):
    x = rng.normal(size=1000)
    y = rng.normal(0.5 * x)
    chosen = rng.random(1000) < special.expit(1.5 * y - 1.5)
    return {"y": y, "w": rng.normal(x), "x": np.where(chosen, x, np.nan)}


@pytest.mark.slow
def test_validation_that_follows_the_outcome_is_weighted():
    call = {"formula": "y ~ me(w, reference=x)", "method": "calibration"}
    found = cohorts.fit_sets(two_phase, call, 64).query("parameter == 'w'")
    assert (found.widened.str.contains("two_phase") & (found.status == "ok")).mean() > 0.9
    assert abs(found.estimate.median() - 0.5) < 4 * 1.25 * found.estimate.std() / 8
    assert ((found.lower < 0.5) & (found.upper > 0.5)).mean() > 0.85


REFUSALS = {
    "Crossed or nested": ("y ~ x + (1 | id) + (1 | stratum)", DATA, {}),
    "nested groupings": ("y ~ x + (1 | stratum/id)", DATA, {}),
    r"one '\|'": ("y ~ x + (1 + t || id)", DATA, {}),
    "not 3 effects": ("y ~ x + (1 + t + z | id)", DATA, {}),
    "error-free terms": ("y ~ x + (1 + me(w, w2) | id)", DATA, {}),
    "single group": ("y ~ x + (1 | id)", DATA.assign(id=1), {}),
    "has one row": ("y ~ x + (1 | id)", DATA.assign(id=DATA.index), {}),
    "Every row needs a group": ("y ~ x + (1 | id)", DATA.assign(id=DATA.id.mask(DATA.t == 2)), {}),
    "weight is -1": ("y ~ x", DATA.assign(weight=DATA.weight.mask(DATA.t == 8, -1)), DESIGN),
    "weight is empty": ("y ~ x", DATA.assign(weight=DATA.weight.mask(DATA.t == 8)), DESIGN),
    "whole number": ("y ~ x", DATA, {"counts": "weight"}),
    "stratum = 0 has one cluster": (
        "y ~ x",
        DATA.assign(psu=DATA.psu * (DATA.stratum > 0)),
        DESIGN,
    ),
    "single cluster": ("y ~ x", DATA.assign(psu=1), {"cluster": "psu"}),
    "need one weight": ("y ~ x + (1 | id)", DATA, {"weights": "weight"}),
    "within one cluster": ("y ~ x + (1 | id)", DATA, {"cluster": "t"}),
    "cannot stand in one formula": ("y ~ me(p, p2) + me(w, w2)", DATA, {"id": "id"}),
    "would be nested": ("y ~ me(p, p2) + (1 | stratum)", DATA, {"id": "id"}),
    "not of failures": ("Binomial(hits, trials - hits) ~ x", DATA, {}),
    "name of a column": ("y ~ x", DATA, {"weights": DATA.weight}),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_refusals(cause):
    formula, data, arguments = REFUSALS[cause]
    with pytest.raises(mm.InputError, match=cause):
        mm.fit(formula, data, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ml", "bayes"])
@pytest.mark.parametrize("design", ["censored", "logistic", "survey"])
def test_intervals_cover(design, method):
    found = cohorts.coverage(design, method, 500)
    assert found["answered"] >= 0.95
    assert 0.92 <= found["covered"] <= 0.98


@pytest.mark.slow
def test_default_priors_do_not_depend_on_where_time_starts():
    early, late = (
        mm.fit("y ~ x + t + (1 + t | id)", DATA.assign(t=DATA.t + origin)).summary()
        for origin in (0, 2000)
    )
    assert_same_posterior(late, early.loc[["x", "t", "sigma", "sd[id, t]"]])


@pytest.mark.slow
def test_censored_rows_taken_apart_give_the_sum_over_a_grid(float64):
    frame = DATA[DATA.id < 18].assign(low=lambda d: d.y < -0.5, y=lambda d: d.y.clip(-0.5))
    encoded = encode("Censored(y, left=low) ~ x + (1 + t | id)", frame, family="gaussian")
    structure, data = (
        encoded.structure.counting_units(encoded.batches[0].datasets),
        prepared(encoded),
    )
    assert structure.censored_rows
    structure = dataclasses.replace(structure, fineness=3)
    values = Regression(structure).locate(np.full(6, 0.2), data)[0]
    ours = jax.jit(unit_likelihood.by_unit, static_argnums=(0, 1))(
        structure, FINE_RULE, values, data.rows
    )

    (a, b), [sigma] = np.array(values["coefficients", -1]), np.array(values["sigma", -1])
    normals = np.stack(np.meshgrid(GRID, GRID), -1).reshape(-1, 2)
    effects, expected = normals @ np.reshape(values["effect_root", -1], (2, 2)).T, 0
    for _, own in frame.groupby("id"):
        z = ((own.y - a - b * own.x).to_numpy() - effects @ np.array([own.t**0, own.t])) / sigma
        logs = np.where(own.low, special.log_ndtr(z), stats.norm.logpdf(z) - np.log(sigma))
        expected += special.logsumexp(logs.sum(axis=1) + stats.norm.logpdf(normals).sum(axis=1))
    assert ours.sum() == pytest.approx(expected + 36 * np.log(0.05), abs=1e-5)
