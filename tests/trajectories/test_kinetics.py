"""Posteriors of trajectories, against grids, importance sampling, calibration and references."""

import dataclasses
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_posterior
from scipy import stats
from scipy.special import ndtr

import mismeasure as mm
from mismeasure.studies.kinetics import STUDY
from mismeasure.trajectories.model.simulator import simulate_kinetics

LOGS = {"value": "value", "time": "time", "lod": 0, "scale": "log"}
QUARTILES = [0.25, 0.5, 0.75]
BOTH_SAMPLERS = ["auto", pytest.param("nuts", marks=pytest.mark.slow)]


def likelihood(data, p):
    """Of one subject's rows, written apart from the library's."""
    total = 1.0
    for time, y in zip(data["time"], data["value"], strict=True):
        since = time - p["peak_time"]
        g = p["peak"] * (1 + np.minimum(since / p["rise"], -since / p["fall"]))
        true = 1 - p["false_positive"] - p["false_negative"]
        if y > 0:
            false = p["false_positive"] * stats.expon.pdf(y, scale=p["false_positive_mean"])
            total = total * (true * stats.norm.pdf(y, g, p["sigma"]) + false)
        else:
            total = total * (p["false_negative"] + true * ndtr(-g / p["sigma"]))
    return total


def weighted(draws, weights):
    """Importance sampling's means and SDs, with the means' Monte Carlo errors."""
    weights, rows = weights / weights.sum(), {}
    for name, each in draws.items():
        squares = (each - weights @ each) ** 2
        rows[name] = weights @ each, (weights @ squares) ** 0.5, (weights**2 @ squares) ** 0.5
    return pd.DataFrame.from_dict(rows, orient="index", columns=["estimate", "sd", "mcse"])


@pytest.mark.parametrize("sampler", BOTH_SAMPLERS)
def test_the_peak_time_of_three_readings_matches_a_grid(sampler):
    data = {"time": [-0.5, 0.0, 12.0], "value": [3.0, 3.4, 0.0]}  # on the rise, or on the fall
    fixed = {"peak": 6, "rise": 3, "fall": 5, "sigma": 1.2, "false_positive_mean": 2}
    fixed |= {"false_positive": 0.05, "false_negative": 0.05}
    priors = fixed | {"peak_time": "Normal(0, 2)"}
    # NUTS seldom crosses between the two modes, and would reach its cap before this ESS.
    length = {"draws": 120_000} if sampler == "nuts" else {"ess": 4000}
    fit = mm.kinetics(data, **LOGS, centre=False, priors=priors, sampler=sampler, **length)
    grid = np.linspace(-12, 12, 24001)
    mass = stats.norm.pdf(grid, 0, 2) * likelihood(data, fixed | {"peak_time": grid})
    below = np.cumsum(mass) / mass.sum()
    assert 0.2 < below[12000] < 0.8
    distance = stats.kstest(fit.draws["peak_time"].ravel(), lambda t: np.interp(t, grid, below))
    assert distance.statistic < 2 / 4000**0.5


def test_one_subject_with_everything_free_matches_importance_sampling():
    data = {"time": [-2.0, 1, 1, 4, 12], "value": [0, 4.0, 5.5, 2.5, 0.6]}
    rng, size = np.random.default_rng(0), 1_000_000
    priors = {
        "peak": "Gamma(9, 1.5)",
        "rise": "Uniform(1, 5)",
        "fall": "LogNormal(2, 0.4)",
        "peak_time": "StudentT(5, 0, 1.5)",
        "sigma": "LogNormal(0, 0.4)",
        "false_positive": "Beta(2, 12)",
        "false_negative": "Uniform(0, 0.2)",
        "false_positive_mean": "Gamma(4, 3)",
    }
    draws = {
        "peak": rng.gamma(9, 1 / 1.5, size),
        "rise": rng.uniform(1, 5, size),
        "fall": rng.lognormal(2, 0.4, size),
        "peak_time": 1.5 * rng.standard_t(5, size),
        "sigma": rng.lognormal(0, 0.4, size),
        "false_positive": rng.beta(2, 12, size),
        "false_negative": rng.uniform(0, 0.2, size),
        "false_positive_mean": rng.gamma(4, 1 / 3, size),
    }
    fit = mm.kinetics(data, **LOGS, centre=False, priors=priors, ess=8000)
    assert set(fit.summary().index) == set(priors)
    assert_same_posterior(fit.summary(), weighted(draws, likelihood(data, draws)), 0.1)


@pytest.mark.parametrize("sampler", BOTH_SAMPLERS)
@pytest.mark.slow
def test_a_small_cohort_matches_importance_sampling(sampler):
    """With a covariate, a trait that all share, and priors that no proposal is conjugate to."""
    data = pd.DataFrame(
        {
            "id": [0, 0, 0, 0, 1, 1, 1, 2, 2, 2],
            "x": [0, 0, 0, 0, 1, 1, 1, 1, 1, 1],
            "time": [-3.0, 0, 4, 12, -1, 2, 5, 0, 3, 9],
            "value": [0, 7.5, 5.0, 0, 3.0, 2.5, 0, 4.0, 0, 1.0],
        }
    )
    rng, size = np.random.default_rng(0), 1_500_000
    priors = {
        "peak": "Gamma(9, 1.5)",
        "rise": "LogNormal(1, 0.3)",
        "fall": "Uniform(4, 10)",
        "coefficients": "Laplace(0, 0.2)",
        "peak[x]": 0,
        "peak_sd": "HalfNormal(0.3)",
        "rise_sd": 0,
        "fall_sd": "Uniform(0, 0.6)",
        "sigma2": "InverseGamma(6, 10)",
        "weights": "Dirichlet([16, 2, 2])",
        "false_positive_mean": 1.5,
        "peak_time": "Normal(0, 1)",
    }
    weights = rng.dirichlet([16, 2, 2], size)
    draws = {
        "peak": rng.gamma(9, 1 / 1.5, size),
        "rise": rng.lognormal(1, 0.3, size),
        "fall": rng.uniform(4, 10, size),
        "rise[x]": rng.laplace(0, 0.2, size),
        "fall[x]": rng.laplace(0, 0.2, size),
        "peak_sd": np.abs(rng.normal(0, 0.3, size)),
        "fall_sd": rng.uniform(0, 0.6, size),
        "sigma": rng.gamma(6, 1 / 10, size) ** -0.5,
        "false_positive": weights[:, 1],
        "false_negative": weights[:, 2],
    }
    total = 1.0
    for _, rows in data.groupby("id"):
        own = {"peak_time": rng.normal(size=size), "false_positive_mean": 1.5}
        for trait in ("peak", "rise", "fall"):
            shift = draws.get(f"{trait}[x]", 0) * rows["x"].iloc[0]
            scatter = draws.get(f"{trait}_sd", 0) * rng.normal(size=size)
            own[trait] = draws[trait] * np.exp(shift + scatter)
        total = total * likelihood(rows, draws | own)
    arguments = {"subject": "id", "covariates": "~ x", "centre": False, "priors": priors}
    fit = mm.kinetics(data, **LOGS, **arguments, sampler=sampler, ess=4000)
    assert set(fit.summary().index) == set(draws)
    assert_same_posterior(fit.summary(), weighted(draws, total), 0.1)


@pytest.mark.parametrize("sampler", BOTH_SAMPLERS)
@pytest.mark.slow
def test_the_default_peak_times_match_importance_sampling(sampler):
    """By the manual's formulas. The highest readings come 4, 0 and 6 after the first tests."""
    data = pd.DataFrame(
        {
            "id": [0, 0, 0, 0, 1, 1, 1, 2, 2, 2],
            "time": [-3.0, 1, 5, 13, 20, 24, 28, 0, 6, 10],
            "value": [0, 6.0, 3.0, 0, 4.0, 2.5, 0, 0, 4.0, 1.0],
        }
    )
    fixed = {"peak": 6, "peak_sd": 0, "fall_sd": 0, "sigma": 1.5, "false_positive_mean": 2}
    fixed |= {"false_positive": 0.05, "false_negative": 0.05}
    priors = {"rise": "LogNormal(1, 0.5)", "rise_sd": "HalfNormal(0.5)", "fall": "Uniform(4, 12)"}
    rng, size = np.random.default_rng(0), 1_500_000
    draws = {"rise": rng.lognormal(1, 0.5, size), "rise_sd": np.abs(rng.normal(0, 0.5, size))}
    draws["fall"] = rng.uniform(4, 12, size)
    centre, unit = np.array([[4], [0]]), np.array([[1.25 * 2], [8 / 5]])  # D is 8
    means = centre + unit * rng.normal(0, 2, (2, size))
    sds, share, total = unit * rng.lognormal(0, 1, (2, size)), rng.random(size), 1.0
    delays = {}
    for subject, rows in data.groupby("id"):
        delays[subject] = np.where(rng.random(size) < share, *rng.normal(means, sds))
        own = {"peak_time": rows["time"].min() + delays[subject], "fall": draws["fall"]}
        own["rise"] = draws["rise"] * np.exp(draws["rise_sd"] * rng.normal(size=size))
        total = total * likelihood(rows, fixed | own)

    fit = mm.kinetics(data, **LOGS, subject="id", priors=fixed | priors, sampler=sampler, ess=8000)
    assert_same_posterior(fit.summary(), weighted(draws, total), 0.1)
    for subject, highest in enumerate([4, 0, 6]):
        ours = highest + fit.subject_draws["peak_time"][..., subject]
        below = [total @ (delays[subject] < x) / total.sum() for x in np.quantile(ours, QUARTILES)]
        np.testing.assert_allclose(below, QUARTILES, atol=0.04)


def _from_the_prior(key):
    medians, spreads, weights, tests = jax.random.split(key, 4)
    logs = {"peak": 1.8, "rise": 1.1, "fall": 2.0, "sigma": -0.1, "false_positive_mean": 0.5}
    noise = 0.3 * jax.random.normal(medians, (5,))
    truth = {name: jnp.exp(logs[name] + each) for name, each in zip(logs, noise, strict=True)}
    sds = 0.3 * jnp.abs(jax.random.normal(spreads, (3,)))
    truth |= zip(("peak_sd", "rise_sd", "fall_sd"), sds, strict=True)
    shares = jax.random.dirichlet(weights, jnp.array([16.0, 2, 2]))
    truth |= {"false_positive": shares[1], "false_negative": shares[2]}
    return truth, simulate_kinetics(tests, subjects=5, times=jnp.arange(-7, 14, 2), **truth)


@pytest.mark.slow
def test_simulation_based_calibration():
    priors = {
        "peak": "LogNormal(1.8, 0.3)",
        "rise": "LogNormal(1.1, 0.3)",
        "fall": "LogNormal(2, 0.3)",
        "sigma": "LogNormal(-0.1, 0.3)",
        "false_positive_mean": "LogNormal(0.5, 0.3)",
        **dict.fromkeys(["peak_sd", "rise_sd", "fall_sd"], "HalfNormal(0.3)"),
        "weights": "Dirichlet([16, 2, 2])",
        "peak_time": "Normal(0, 2)",
    }
    analysis = LOGS | {"subject": "subject", "centre": False, "priors": priors, "ess": 200}
    check = mm.sbc(_from_the_prior, analysis, replicates=256)
    print(check)
    assert check.ranks.shape[1] == 10
    assert check.passed


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["auto", "nuts"])
def test_the_reference_case(shared, sampler):
    case = json.loads((shared / "cases.json").read_text())["nba_variants"]
    data = pd.read_csv(shared / case["data"]).query(case["rows"])
    fit = mm.kinetics(data, **case["call"], sampler=sampler)
    expected = pd.DataFrame(case["expected"]).T
    ours = fit.summary().loc[expected.index]
    error = (ours["estimate"] - expected["estimate"]).abs()
    assert fit.converged
    np.testing.assert_array_less(error, 0.12 * expected["sd"] + 3 * expected["mcse"])
    np.testing.assert_allclose(ours["sd"], expected["sd"], rtol=0.15)


@pytest.mark.slow
def test_the_first_season_converges(shared):
    path, columns = shared / "data/public/nba_2020.csv", {"value": "CT.Mean", "time": "Date.Index"}
    assert mm.kinetics(path, **columns, subject="Person.ID", lod=40, scale="ct").converged


@pytest.mark.slow
def test_the_vaccinated_clear_faster(shared):
    fit = mm.kinetics(
        shared / "data/public/nba_variants.csv",
        **{"value": "CtT1", "time": "TestDateIndex", "subject": "PersonID"},
        **{"lod": 40, "scale": "ct", "covariates": "~ VaccineBreakthrough"},
    )
    assert fit.converged
    assert fit.summary().loc["fall[VaccineBreakthrough[T.Yes]]", "upper"] < 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read in Linux's units")
def test_two_thousand_infections_converge_in_under_two_gibibytes(shared):
    script = (
        "import resource, sys, mismeasure as mm\n"
        "fit = mm.kinetics(sys.argv[1], value='CtT1', time='TestDateIndex', lod=40, scale='ct',"
        " subject='InfectionEvent')\n"
        "print(fit.converged, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    )
    command = [sys.executable, "-c", script, shared / "data/public/nba_sequential.csv"]
    converged, kibibytes = subprocess.check_output(command, text=True).split()
    assert converged == "True"
    assert int(kibibytes) < 2 * 2**20


@pytest.mark.slow
def test_the_study_shows_what_ignoring_the_limit_and_the_false_results_costs():
    study = dataclasses.replace(STUDY, scenarios={"subjects": [10], "interval": [2]})
    performance = study.run(replicates=8).performance
    mse = performance.query("measure == 'mse'").set_index(["parameter", "analysis"])["value"]
    assert mse["sigma", "full"] < mse["sigma", "no-false-results"]
    assert mse["sigma", "full"] < mse["sigma", "no-limit"]
