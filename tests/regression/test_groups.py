"""Each group's effects and predictions, against lme4, closed forms and sums on a grid."""

import copy
import dataclasses

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import multivariate_normal, norm

import mismeasure as mm


def visits():
    """Groups of unequal size, in no order."""
    rng = np.random.default_rng(3)
    group = rng.permutation(np.repeat(np.arange(40), rng.integers(2, 9, 40)))
    t, effects = rng.uniform(0, 4, len(group)), rng.normal(size=(2, 40))[:, group]
    y = 1 + effects[0] + (0.3 + 0.5 * effects[1]) * t + 0.6 * rng.normal(size=len(t))
    return pd.DataFrame({"id": 101 + group, "t": t, "y": y})


DATA = visits()
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(60)
WEIGHTS = WEIGHTS / WEIGHTS.sum()


@pytest.fixture(scope="module")
def slopes():
    return mm.fit("y ~ t + (1 + t | id)", DATA, method="ml", as_written=True)


def covariance_of(p):
    sds, r = p[["sd[id, Intercept]", "sd[id, t]"]].to_numpy(), p["corr[id, Intercept, t]"]
    return np.outer(sds, sds) * [[1, r], [r, 1]]


def at_its_estimate(fit, copies=2000):
    """So that its draws are given the parameters."""
    fit = copy.copy(fit)
    vectors = np.tile(fit._draws.estimate, (1, copies, 1))
    fit._draws = dataclasses.replace(fit._draws, vectors=vectors)
    return fit


def test_effects_are_those_of_lme4(slopes):
    found = slopes.random_effects()["estimate"].unstack("effect").loc[[101, 102, 103]]
    ranef = [
        [0.530155214, -0.0385662108],
        [0.217566594, 0.2039258613],
        [0.965136055, -0.0111192788],
    ]
    np.testing.assert_allclose(found, ranef, atol=2e-4)
    assert slopes.deviance() == pytest.approx(2 * 256.327292, abs=1e-4)


def test_each_groups_likelihood_and_draws_are_the_closed_forms(slopes):
    p, drawn = slopes.summary()["estimate"], at_its_estimate(slopes).true_effects(draws=2000)
    prior, logs = covariance_of(p), []
    for label, own in DATA.groupby("id"):
        design = np.column_stack([np.ones(len(own)), own.t])
        residual = own.y - design @ p[["Intercept", "t"]]
        variance = design @ prior @ design.T + p["sigma"] ** 2 * np.eye(len(own))
        logs.append(multivariate_normal(cov=variance).logpdf(residual))
        gain = prior @ design.T @ np.linalg.inv(variance)
        sds, draws = np.sqrt(np.diag(prior - gain @ design @ prior)), drawn.xs(label, 1, "id")
        assert np.all(np.abs(draws.mean() - gain @ residual) < 4 * sds / np.sqrt(2000))
        np.testing.assert_allclose(draws.std(), sds, rtol=4 / np.sqrt(4000))
    assert list(slopes.groups) == sorted(set(DATA.id))
    np.testing.assert_allclose(slopes.log_likelihood()[0, 0], logs)


def test_predictions_in_a_known_group_a_new_one_and_the_population(slopes):
    p, new = slopes.summary()["estimate"], pd.DataFrame({"t": 2.0, "id": [103, 999, np.nan]})
    found, line = slopes.predict(new), p["Intercept"] + 2 * p["t"]
    own = slopes.random_effects()["estimate"].xs(103, level="id") @ np.array([1, 2])
    np.testing.assert_allclose(found["estimate"], [line + own, line, line])
    population = slopes.predict(new, group="population")
    pd.testing.assert_frame_equal(population, slopes.predict(new[["t"]]))
    spread = np.sqrt(population["sd"][0] ** 2 + np.array([1, 2]) @ covariance_of(p) @ [1, 2])
    np.testing.assert_allclose(found["sd"][1:], spread, rtol=0.06)
    pd.testing.assert_frame_equal(found[1:], slopes.predict(new, group="new")[1:])
    assert slopes.predict({"t": 2, "id": "103"})["estimate"][0] == pytest.approx(line + own)
    with pytest.raises(mm.InputError, match="need the column 'id'"):
        slopes.predict({"t": 2}, group="known")


@pytest.mark.slow
def test_a_persons_true_value_and_effect_are_drawn_given_all_their_outcomes():
    rng, person = np.random.default_rng(1), np.arange(480) // 6
    x, effect, *errors = rng.normal(size=(4, 80))
    y, (w, w2) = 1 * (rng.random(480) < expit((x + 1.5 * effect)[person])), x + errors
    frame = pd.DataFrame({"id": person, "y": y, "w": w[person], "w2": w2[person]})
    fit = mm.fit("y ~ me(w, w2) + (1 | id)", frame, method="ml", as_written=True)
    p, held = fit.summary()["estimate"], at_its_estimate(fit, 1000)
    signal, noise = p["exposure_sd[w]"] ** 2, p["error_sd[w]"] ** 2 / 2
    share, prior = signal / (signal + noise), p["exposure[w, Intercept]"]
    centre = prior + share * ((w + w2) / 2 - prior)
    truth = centre + np.sqrt(share * noise) * NODES[:, None, None]  # (node, node, person)
    effects = p["sd[id, Intercept]"] * NODES[:, None]
    chance, hits = expit(p["Intercept"] + p["w"] * truth + effects), np.bincount(person, y)
    before = np.outer(WEIGHTS, WEIGHTS)[..., None]
    after = before * chance**hits * (1 - chance) ** (6 - hits)
    np.testing.assert_allclose(fit.log_likelihood()[0, 0], np.log(after.sum((0, 1))), atol=1e-3)
    after /= after.sum(axis=(0, 1))

    drawn = held.true_values()
    assert (drawn.T.groupby(person).nunique() == 1).all(axis=None)
    for draws, grid in ((drawn.iloc[:, ::6], truth), (held.true_effects(), effects)):
        mean = (after * grid).sum(axis=(0, 1))
        sd = np.sqrt((after * (grid - mean) ** 2).sum(axis=(0, 1)))
        assert np.all(np.abs(draws.mean() - mean) < 4 * sd / np.sqrt(1000))
        assert np.mean(draws.std() / sd) == pytest.approx(1, abs=0.01)
    np.testing.assert_allclose(held.random_effects()["estimate"], mean, atol=1e-3)
    known = held.predict(frame[::6])
    expected = (after * chance).sum(axis=(0, 1))
    assert np.all(np.abs(known["estimate"] - expected) < 4 * known["sd"] / np.sqrt(1000))
    population = (before * chance).sum(axis=(0, 1))
    found = held.predict(frame[::6], group="population")["estimate"]
    np.testing.assert_allclose(found, population, atol=1e-5)
    assert held.contrast({}, {})["estimate"]["group"] == pytest.approx(population.mean(), 1e-5)


@pytest.mark.slow
def test_times_are_averaged_over_the_effects():
    frame = DATA.assign(y=np.exp(DATA.y))
    fit = mm.fit("y ~ t + (1 | id)", frame, family="lognormal", method="ml", as_written=True)
    p = fit.summary()["estimate"]
    logs = norm(p["Intercept"] + p["t"], np.hypot(p["sigma"], p["sd[id, Intercept]"]))
    fit, at = at_its_estimate(fit, 4), {"t": 1}
    assert fit.survival(at, 5)["estimate"][0] == pytest.approx(logs.sf(np.log(5)), 1e-4)
    hazard = logs.pdf(np.log(5)) / 5 / logs.sf(np.log(5))
    assert fit.hazard(at, 5)["estimate"][0] == pytest.approx(hazard, 1e-3)
    assert fit.quantile(at, 0.2)["estimate"][0] == pytest.approx(np.exp(logs.ppf(0.2)), 1e-3)
