"""HMC and its metric, against posteriors that are known exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import pytest
from helpers import assert_same_posterior, linear_data
from numpyro import distributions as dist
from scipy import linalg, stats

import mismeasure as mm
from mismeasure.engine.metric import Metric


def gaussian_rows(covariance, count):
    """Centred draws, from a quite different distribution, and the Gaussian's gradients there."""
    draws = np.random.default_rng(0).normal(size=(count, len(covariance))) / count**0.5
    draws -= draws.mean(axis=0)
    return draws, -np.linalg.solve(covariance, draws.T).T


def test_the_metric_is_a_gaussians_covariance_wherever_the_draws_lie(float64):
    scales = np.geomspace(1e-3, 1e3, 12)
    covariance = linalg.toeplitz(0.99 ** np.arange(12)) * np.outer(scales, scales)
    draws, gradients = gaussian_rows(covariance / np.outer(scales, scales), 400)
    metric, refit = Metric.of(jnp.ones(12)), jax.jit(Metric.refitted)
    for _ in range(8):
        metric = refit(metric, draws * scales, gradients / scales, 400)
    np.testing.assert_allclose(metric.velocity()(jnp.eye(12)), covariance, rtol=0.01)


@pytest.mark.parametrize("size", [5, 150])
def test_momenta_have_the_covariance_that_velocities_invert(size, float64):
    covariance = np.eye(size) + 3 * np.outer(np.arange(size), np.arange(size)) / size**2
    metric = jax.jit(Metric.refitted)(Metric.of(jnp.ones(size)), *gaussian_rows(covariance, 80), 80)
    root = metric.momenta(jnp.eye(size))
    assert np.abs(metric.covariance - np.eye(len(metric.axes))).max() > 0.1
    np.testing.assert_allclose(metric.velocity()(root.T @ root), np.eye(size), atol=1e-8)


@pytest.mark.parametrize("size", [40, 300])
def test_unequal_scales_and_a_shared_factor_are_learnt(size):
    scales = np.geomspace(1e-3, 1e3, size)

    def density(params, scales):
        z = params["x"] / scales
        return -(z @ z - z.sum() ** 2 * 25 / (1 + 25 * size)) / 2

    fit = mm.sample(mm.Model(density, {"x": np.zeros(size)}), scales, sampler="hmc")
    assert fit.converged
    assert fit.draws["x[0]"].shape[1] <= 1024
    found = fit.summary()
    assert (found["estimate"].abs() < 4.5 * found["mcse"]).all()
    np.testing.assert_allclose(found["sd"], scales * 26**0.5, rtol=0.15)


def test_trajectories_bounce_off_the_edges_of_the_support():
    def density(params, data):
        flat, steep, free = params["x"]
        return jnp.where((jnp.abs(flat) < 2) & (steep > 0), -3 * steep - free**2 / 2, -jnp.inf)

    fit = mm.sample(mm.Model(density, {"x": np.ones(3)}), sampler="hmc", ess=4000)
    assert (fit.converged, fit.divergences) == (True, 0)
    laws = stats.uniform(-2, 4), stats.expon(scale=1 / 3), stats.norm()
    exact = pd.DataFrame(
        [(law.mean(), law.std()) for law in laws], fit.summary().index, ["estimate", "sd"]
    )
    assert_same_posterior(fit.summary(), exact, 0.08)


@pytest.mark.slow
def test_a_regression_gets_the_independence_samplers_posterior():
    found, expected = (
        mm.fit("y ~ me(w, sd=0.5) + z", linear_data(), sampler=name, ess=4000)
        for name in ("hmc", "independence")
    )
    assert (found.converged, found.sampler) == (True, "hmc")
    assert_same_posterior(found.summary(), expected.summary(), 0.08)


@pytest.mark.slow
def test_a_hierarchical_model_passes_simulation_based_calibration():
    sd = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def schools(y):
        mean = numpyro.sample("mean", dist.Normal(0, 5))
        spread = numpyro.sample("spread", dist.HalfNormal(8))
        u = numpyro.sample("u", dist.Normal().expand([8]))
        numpyro.sample("y", dist.Normal(mean + spread * u, sd), obs=y)

    def simulate(key):
        normals = jax.random.normal(key, (18,))
        mean, spread, u = 5 * normals[0], 8 * jnp.abs(normals[1]), normals[2:10]
        y = mean + spread * u + sd * normals[10:]
        return {"mean": mean, "spread": spread, "u": u}, {"y": y}

    analysis = {"model": mm.Model.from_numpyro(schools), "sampler": "hmc"}
    assert mm.sbc(simulate, analysis, replicates=384).passed


def collinear_true_values():
    """Two poor readings. As their true values' correlation nears 1, the slopes grow without end."""
    data = linear_data(groups=12, error_sd=1.2, seed=1)
    data["z"] += 0.8 * np.random.default_rng(0).normal(size=len(data))
    return "y ~ me(w, sd=1.2) + me(z, sd=0.8)", data[data["group"] == 5]


def assert_the_slopes_tail_is_reached(sampler, fits):
    formula, data = collinear_true_values()
    copies = pd.concat([data.assign(group=each) for each in range(fits)])
    found = mm.fit_many(formula, copies, by="group", sampler=sampler, as_written=True)
    slopes = found.query("parameter == 'w' and status == 'ok'")
    assert len(slopes) >= 0.75 * fits
    # Long runs with very small steps give 0.872 ± 0.013 (NUTS) and 0.846 ± 0.008, with SD 0.85.
    assert ((slopes["estimate"] - 0.85).abs() < 3.5 * slopes["mcse"]).all()
    assert (slopes["sd"] > 0.65).all()


@pytest.mark.filterwarnings("ignore::mismeasure.ConvergenceWarning")
@pytest.mark.slow
def test_a_tail_too_narrow_for_the_usual_steps_is_reached():
    assert_the_slopes_tail_is_reached("hmc", 12)


@pytest.mark.filterwarnings("ignore::mismeasure.ConvergenceWarning")
@pytest.mark.slow
def test_the_default_sampler_reaches_a_tail_that_no_proposal_does():
    assert_the_slopes_tail_is_reached("auto", 12)
