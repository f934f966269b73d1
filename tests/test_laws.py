"""One battery that every location-scale family inherits."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

import mismeasure as mm
from mismeasure.laws import Response, log, log_logistic, log_ndtr
from mismeasure.regression.outcomes import FAMILIES
from mismeasure.regression.parts import Labels

pytestmark = pytest.mark.usefixtures("float64")

SCIPY = {
    "gaussian": lambda location, sigma: stats.norm(location, sigma),
    "logistic": lambda location, sigma: stats.logistic(location, sigma),
    "exponential": lambda location, sigma: stats.expon(scale=np.exp(location)),
    "rayleigh": lambda location, sigma: stats.rayleigh(scale=np.exp(location) / 2**0.5),
    "weibull": lambda location, sigma: stats.weibull_min(1 / sigma, scale=np.exp(location)),
    "lognormal": lambda location, sigma: stats.lognorm(sigma, scale=np.exp(location)),
    "loglogistic": lambda location, sigma: stats.fisk(1 / sigma, scale=np.exp(location)),
}
censored = jax.jit(mm.densities.censored, static_argnums=0)
each_family = pytest.mark.parametrize("name", SCIPY)


@each_family
@given(st.floats(-2, 2), st.floats(0.2, 2), st.floats(0.01, 0.6), st.floats(0.65, 0.99))
def test_every_kind_of_row_matches_scipy(name, location, sigma, low, high):
    law = SCIPY[name](location, sigma)
    entry, a, b = law.ppf([low / 2, low, high])
    lower, upper = np.array([a, a, -np.inf, a]), np.array([a, np.inf, b, b])
    ours = censored(name, lower, upper, location=location, sigma=sigma)
    np.testing.assert_allclose(ours, np.log([law.pdf(a), 1 - low, high, high - low]), atol=1e-9)
    delayed = censored(name, lower, upper, location=location, sigma=sigma, entry=entry)
    expected = np.log([law.pdf(a), 1 - low, high - low / 2, high - low]) - np.log(1 - low / 2)
    np.testing.assert_allclose(delayed, expected, atol=1e-9)


@each_family
def test_curves_quantiles_means_and_draws_match_scipy(name):
    family, law = FAMILIES[name], SCIPY[name](0.7, 0.4)
    at = (
        {
            slot: np.array([2.5 if name == "weibull" else 0.4])
            for slot in family.parameters(Labels())
        },
        np.float64(0.7),
    )
    shares = np.array([0.05, 0.5, 0.9])
    times = law.ppf(shares)
    np.testing.assert_allclose(family.quantile(*at, shares), times)
    np.testing.assert_allclose(family.survival(*at, times), 1 - shares)
    np.testing.assert_allclose(family.hazard(*at, times), law.pdf(times) / (1 - shares))
    restricted = law.expect(lambda t: t, ub=times[2]) + 0.1 * times[2]
    np.testing.assert_allclose(
        family.mean(*at, np.array([times[2], np.inf])), [restricted, law.mean()], rtol=1e-6
    )
    ends = np.log(times[1:]) if family.is_positive else times[1:]
    draws = family.complete(jax.random.key(0), at[0], np.full(4000, 0.7), Response(*ends))
    places = (law.cdf(np.exp(draws) if family.is_positive else draws) - 0.5) / 0.4
    assert stats.kstest(places, "uniform").pvalue > 0.001


def value_and_slope(name, lower, upper, entry=None):
    return jax.value_and_grad(
        lambda at: mm.densities.censored(name, lower, upper, location=at, entry=entry)
    )(0.0)


@pytest.mark.parametrize(
    ("row", "value", "slope"),
    [
        (("gaussian", 40, np.inf), -804.608442, 40.024969),
        (("gaussian", -np.inf, -40), -804.608442, -40.024969),
        (("gaussian", 40, 41), -804.608442, 40.024969),
        (("exponential", 1, 2), -1.458675, (np.e - 2) / (np.e - 1)),
        (("exponential", 3, 3, 2), -1, 0),
        (("exponential", 1, np.inf), -1, 1),
        (("weibull", 100, np.inf), -100, 100),
        (("weibull", 1, 1e300), -1, 1),
        (("weibull", 0, np.exp(-700)), -700, -1),
        (("logistic", 800, np.inf), -800, 1),
    ],
)
def test_tails_are_exact_in_value_and_gradient(row, value, slope):
    np.testing.assert_allclose(value_and_slope(*row), [value, slope], atol=1e-6)


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-11), (np.float32, 1e-4)])
def test_the_normal_log_cdf_and_its_slope_match_scipy(dtype, rtol):
    z = np.concatenate([-np.geomspace(1e6, 41), np.linspace(-40, 12, 521)]).astype(dtype)
    value, slope = jax.vmap(jax.value_and_grad(log_ndtr))(z)
    exact = z.astype(float)
    np.testing.assert_allclose(value, special.log_ndtr(exact), rtol=rtol)
    np.testing.assert_allclose(
        slope, (2 / np.pi) ** 0.5 / special.erfcx(-exact / 2**0.5), rtol=rtol
    )
    assert np.isfinite(jax.vmap(jax.grad(jax.grad(log_ndtr)))(z)).all()
    assert log_ndtr(np.array([-np.inf, np.inf])).tolist() == [-np.inf, 0]


def test_the_series_for_logs_match_numpy_and_scipy():
    x = np.concatenate([np.geomspace(1e-307, 1e307, 9999), 1 + np.linspace(-1e-6, 1e-6, 11)])
    np.testing.assert_allclose(log(x), np.log(x), rtol=1e-15)
    np.testing.assert_equal(
        np.asarray(log(np.array([0, np.inf, -1, np.nan]))), [-np.inf, np.inf, np.nan, np.nan]
    )
    z = np.linspace(-700, 700, 14001)
    np.testing.assert_allclose(log_logistic(z), special.log_expit(z), rtol=1e-12)


@each_family
def test_the_density_integrates_to_one(name):
    law = SCIPY[name](0.0, 0.5)
    grid = law.ppf(stats.norm.cdf(np.linspace(-6, 6, 4001)))
    density = np.exp(censored(name, grid, grid, sigma=0.5))
    assert integrate.simpson(density, x=grid) == pytest.approx(1, abs=1e-6)
