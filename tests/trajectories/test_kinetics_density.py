"""The trajectory model's density, priors and simulator, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logit

from mismeasure.engine.batching import take
from mismeasure.tables.table import Table
from mismeasure.trajectories.fitting import KineticsAnalysis
from mismeasure.trajectories.model.density import (
    Assay,
    chance_of_being_false,
    reading_log_density,
    triangle,
)
from mismeasure.trajectories.model.simulator import simulate_kinetics
from mismeasure.trajectories.results.narrowing import prior_quantiles

ASSAY = {"sigma": 0.8, "false_positive": 0.1, "false_negative": 0.05, "false_positive_mean": 1.5}
_log_density = jax.jit(reading_log_density)


def encode(**arguments):
    """Uneven series, with limits that differ by row and lie above the baseline."""
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(5), [1, 3, 4, 9, 22])
    data = {"id": subject, "t": rng.uniform(-5, 9, 39), "y": rng.uniform(-1, 5, 39)}
    data["limit"] = rng.choice([0.5, 1.5], 39)
    analysis = KineticsAnalysis.of(
        value="y", time="t", subject="id", lod="limit", scale="log", baseline=0, centre=False,
        **arguments,
    )  # fmt: skip
    encoded = analysis.encode(Table(data, analysis.columns))
    return pd.DataFrame(data), encoded, take(encoded.batches()[0][1], 0)


@given(
    curve=st.floats(-20, 20),
    limit=st.floats(-3, 3),
    sigma=st.floats(0.2, 5),
    false_positive=st.floats(0, 0.49),
    false_negative=st.floats(0, 0.49),
    false_positive_mean=st.floats(0.2, 4),
)
def test_the_mixture_integrates_to_one(curve, limit, **assay):
    nodes, weights = np.polynomial.legendre.leggauss(8)
    heights = limit + 0.1 * (np.arange(1200)[:, None] + (nodes + 1) / 2).ravel()
    with jax.enable_x64(True):
        logs = np.asarray(_log_density(np.append(limit, heights), curve, limit=limit, **assay))
    total = np.exp(logs[0]) + np.exp(logs[1:]) @ np.tile(0.05 * weights, 1200)
    assert total == pytest.approx(1, abs=1e-9)


@pytest.mark.usefixtures("float64")
def test_the_density_and_the_chances_of_false_results_follow_their_formulas():
    y, g = np.array([0.0, 0.0, 0.4, 6.0]), np.array([-1.0, 3.0, 0.1, -2.0])
    true = 0.85 * np.where(y > 0, stats.norm.pdf(y, g, 0.8), stats.norm.cdf(-g / 0.8))
    false = np.where(y > 0, 0.1 * stats.expon.pdf(y, scale=1.5), 0.05)
    np.testing.assert_allclose(_log_density(y + 2, g + 2, limit=2, **ASSAY), np.log(true + false))
    chances = jax.jit(chance_of_being_false)(y, g, Assay(**ASSAY))
    np.testing.assert_allclose(chances, false / (true + false))


@pytest.mark.usefixtures("float64")
def test_a_far_non_detect_keeps_its_value_and_gradient_without_false_results():
    exact = ASSAY | {"sigma": 1.0, "false_positive": 0.0, "false_negative": 0.0}
    value, slope = jax.jit(jax.value_and_grad(lambda g: reading_log_density(0.0, g, **exact)))(60.0)
    assert value == pytest.approx(stats.norm.logcdf(-60))
    assert slope == pytest.approx(-(60 + 1 / 60), rel=1e-6)


def test_the_triangle_crosses_zero_at_both_ends_and_goes_on():
    times = np.array([-5, -2, 1, 5, 9, 13.0])
    np.testing.assert_allclose(triangle(times, 6, 3, 8, 1), [-6, 0, 6, 3, 0, -3], atol=1e-12)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    "priors", [{}, {"false_positive": 0}, {"false_negative": 0}, {"weights": [1, 0, 0]}]
)
def test_the_packed_likelihood_is_each_subjects_sum_of_densities(priors):
    data, encoded, cohort = encode(priors=priors)
    model = encoded.spec.model

    @jax.jit
    def evaluate(cohort):
        position = jnp.sin(jnp.arange(len(model.start(cohort))))
        at, _ = model.constrain(position, cohort)
        packed = model.log_likelihoods(at.subjects, at.assay, cohort)
        gradient = jax.grad(model.log_density)(position, cohort)
        return at.subjects, model.assay(at.assay, cohort), packed, gradient

    subjects, assay, packed, gradient = jax.device_get(evaluate(cohort))
    own = subjects[:, data["id"]]
    curve = triangle(data["t"].to_numpy(), *np.exp(own[:3]), own[3])
    logs = _log_density(
        data["y"].to_numpy(), curve, limit=data["limit"].to_numpy(), **assay._asdict()
    )
    np.testing.assert_allclose(packed, np.bincount(data["id"], logs, len(packed)), rtol=1e-10)
    assert np.isfinite(gradient).all()


@pytest.mark.usefixtures("float64")
def test_the_weights_have_the_dirichlet_density():
    _, encoded, cohort = encode(priors={"weights": "Dirichlet([9, 2, 4])"})
    weights = np.random.default_rng(1).dirichlet([5, 2, 2], 6)
    share = weights[:, 2] / (1 - weights[:, 1])
    linked = np.stack([0 * share, logit(weights[:, 1]), logit(share), 0 * share], axis=1)
    model = encoded.spec.model
    ours = jax.jit(jax.vmap(model.assay_log_prior, (0, None)))(linked, cohort)
    jacobian = weights[:, 1] * (1 - weights[:, 1]) ** 2 * share * (1 - share)
    expected = stats.dirichlet.logpdf(weights.T, [9, 2, 4]) + np.log(jacobian)
    assert np.ptp(ours - expected) < 1e-10


def test_prior_quantiles_match_closed_forms():
    priors = {
        "peak": "Normal(1000, 0.5)",
        "rise": "Uniform(1, 3)",
        "fall": "Gamma(4, 0.5)",
        "peak_sd": "flat",
        "sigma2": "InverseGamma(3, 2)",
    }
    _, encoded, _ = encode(priors=priors)
    ours = prior_quantiles(encoded.spec, encoded.series[0].scales)
    shares = np.array([0.05, 0.5, 0.95])
    expected = {
        "peak": stats.norm.ppf(shares, 1000, 0.5),
        "rise": 1 + 2 * shares,
        "fall": stats.gamma.ppf(shares, 4, scale=2),
        "rise_sd": stats.halfnorm.ppf(shares, scale=0.5),
        "sigma": stats.invgamma.ppf(shares, 3, scale=2) ** 0.5,
        "false_positive": stats.beta.ppf(shares, 1, 19),
        "false_negative": stats.beta.ppf(shares, 1, 19),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(ours[name][[49, 499, 949]], values, atol=0.01 * np.ptp(values))
    assert "peak_sd" not in ours


@pytest.mark.usefixtures("float64")
def test_the_simulator_draws_from_the_density():
    times, count = np.array([-6.0, -2.5, 0.0]), 40_000
    same = dict.fromkeys(["peak_sd", "rise_sd", "fall_sd", "peak_time_sd"], 0.0)
    tests = simulate_kinetics(
        jax.random.key(0), subjects=count, times=times, lod=0.5, **same, **ASSAY
    )
    values = np.asarray(tests["value"]).reshape(count, -1)
    grid = np.linspace(0.5, 9.5, 9001)
    for curve, drawn in zip(triangle(times, 6, 3, 8, 0), values.T, strict=True):
        masses = np.exp(_log_density(grid, curve, limit=0.5, **ASSAY)) * np.append(1, np.diff(grid))
        below = (drawn[:, None] <= grid[::500]).mean(axis=0)
        np.testing.assert_allclose(below, np.cumsum(masses)[::500], atol=2 / count**0.5)
