"""The integrated likelihood against brute force, and the coordinates against autodiff."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import ROMANN, VALIDATED, encode, linear_data, prepared
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from mismeasure.engine.base import Status
from mismeasure.regression import quadrature
from mismeasure.regression.model import Regression
from mismeasure.regression.results.describing import prior_densities

pytestmark = pytest.mark.usefixtures("float64")
GRID = np.linspace(-12, 12, 24001)[:, None]


def integrate(log_integrand):
    return np.sum(special.logsumexp(log_integrand, axis=0) + np.log(0.001))


@given(st.floats(-12, 12), st.floats(0, 5))
def test_the_logistic_normal_integral(mean, spread):
    exact = integrate(stats.norm.logpdf(GRID) + special.log_expit(mean + spread * GRID))
    excess, factor = quadrature.logistic_normal(np.array([mean]), np.array([spread]), 161)
    ours = excess + np.log(factor)
    assert ours[0] == pytest.approx(exact, abs=1e-5)


@given(st.integers(0, 60), st.floats(-4, 4), st.floats(-2, 2))
def test_the_poisson_normal_integral(count, mean, spread):
    wide = 3 * GRID  # a large count pulls the peak far out
    terms = stats.norm.logpdf(wide) + count * spread * wide - np.exp(mean + spread * wide)
    exact = integrate(terms) + np.log(3)
    arguments = (np.array([each], float) for each in (count, np.exp(mean), spread))
    log, factor = quadrature.poisson_normal(*arguments, quadrature.POISSON_RULES[3])
    assert (log + np.log(factor))[0] == pytest.approx(exact, abs=1e-5)


@pytest.mark.parametrize("reliability", [0.9, 0.5, 0.1])
@pytest.mark.parametrize("family", ["binomial", "poisson", "weibull", "lognormal"])
@pytest.mark.slow
def test_the_rule_that_the_audit_accepts_matches_brute_force(family, reliability):
    """For slopes of up to 5 per SD of the true value."""
    rng = np.random.default_rng(2)
    tau, x = (1 / reliability - 1) ** 0.5, rng.normal(size=96)
    w = x + tau * rng.normal(size=96)
    for slope in (0.3, 1, 3, 5):
        eta = -1 + slope * x
        y, log_density = {
            "binomial": (
                rng.logistic(size=96) < eta,
                lambda y, eta: special.log_expit((2 * y - 1) * eta),
            ),
            "poisson": (
                rng.poisson(np.exp(np.minimum(eta, 6))),
                lambda y, eta: stats.poisson.logpmf(y, np.exp(eta)),
            ),
            "weibull": (
                np.exp(eta) * rng.exponential(size=96),
                lambda y, eta: stats.gumbel_l.logpdf(np.log(y), eta),
            ),
            "lognormal": (
                np.exp(eta + rng.normal(size=96)),
                lambda y, eta: stats.norm.logpdf(np.log(y), eta),
            ),
        }[family]
        problem = encode(f"y ~ me(w, sd={tau})", {"y": 1.0 * y, "w": w}, family=family)
        data, model = prepared(problem), Regression(problem.layout.structure)
        constant = -special.gammaln(y + 1.0).sum() if family == "poisson" else 0
        shape = [1.0] * (family in ("weibull", "lognormal"))
        probes = np.array([[-1, slope * factor, *shape, 0, 1] for factor in (0.7, 1, 1.2)])
        while jax.jit(Regression.audit, static_argnums=0)(model, probes, data) != Status.OK:
            model = model.refined()
        errors = [
            jax.jit(Regression.log_likelihood, static_argnums=0)(
                model, model.unpack(probe, data), data
            )
            + constant
            - integrate(
                stats.norm.logpdf(GRID)
                + stats.norm.logpdf(w, GRID, tau)
                + log_density(1.0 * y, -1 + probe[1] * GRID)
            )
            for probe in probes
        ]
        # A spread of 0.1 between the posterior's extremes moves its mean by 0.015 SD at most.
        assert np.ptp(errors) < 0.12
        assert np.abs(errors).max() < 0.3


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("I(round(exp(y))) ~ me(w, w2)", "negative_binomial"),
        ("I(round(exp(y))) ~ me(w, w2)", "poisson"),
        ("Surv(exp(y), case) ~ me(w, w2, lod=-1.0)", "loglogistic"),
        ("Surv(exp(y), case) ~ me(exp(w), exp(w2), error='multiplicative')", "lognormal"),
    ],
)
def test_the_hessian_through_the_nodes_is_the_gradients_slope(formula, family):
    problem = encode(formula, linear_data(n=60), family=family)
    data, model = prepared(problem), Regression(problem.layout.structure, fineness=1)
    gradient = jax.jit(jax.grad(lambda position: model.log_density(position, data)))
    at, along = np.random.default_rng(0).normal(0, 0.1, (2, len(model.start(data))))
    differences = (gradient(at + 1e-4 * along) - gradient(at - 1e-4 * along)) / 2e-4
    np.testing.assert_allclose(jax.jvp(gradient, (at,), (along,))[1], differences, atol=0.01)


def test_compressed_rows_give_the_multivariate_normal_likelihood():
    frame = linear_data(n=60, m=2)
    frame.loc[10:30, "w2"] = np.nan
    frame.loc[28:33, "w"] = np.nan
    problem = encode("y ~ me(w, w2, reference=x) + z", frame)
    model = Regression(problem.layout.structure)

    def exact(b0, slope, b2, sigma, tau, a0, a1, spread):
        loading, total = np.array([slope, 1, 1, 1]), 0
        covariance = spread**2 * np.outer(loading, loading) + np.diag([sigma, tau, tau, 0]) ** 2
        for row, z in zip(frame[["y", "w", "w2", "x"]].to_numpy(), frame["z"], strict=True):
            seen, mean = ~np.isnan(row), loading * (a0 + a1 * z) + [b0 + b2 * z, 0, 0, 0]
            total += stats.multivariate_normal.logpdf(
                row[seen], mean[seen], covariance[seen][:, seen]
            )
        return total

    vectors = np.random.default_rng(0).uniform(0.3, 1.5, (2, 8))
    for compressed in (True, False):
        data = prepared(problem, compressed)
        assert (data.rows.share is not None) == compressed
        ours = [model.log_likelihood(model.unpack(each, data), data) for each in vectors]
        assert ours[0] - ours[1] == pytest.approx(exact(*vectors[0]) - exact(*vectors[1]))


@pytest.mark.parametrize(
    ("formula", "arguments"),
    [
        (VALIDATED, {"priors": ROMANN}),
        (VALIDATED, {"priors": {"z": 0.2, "w": "Uniform(0, 3)", "sigma": "Uniform(0, 9)"}}),
        (
            "y ~ me(w, sd=0.3) + me(w2, sd=0.2) + me(z, sd=0.1)",
            {"priors": {"Intercept": "HalfNormal(1)"}},
        ),
        ("Surv(exp(y), case) ~ me(w, w2) * site", {"effects": "hazard"}),
        ("y ~ me(w, sd=0.5) + z", {}),
    ],
)
def test_the_jacobian_of_the_coordinates(formula, arguments):
    problem = encode(formula, linear_data(), **arguments)
    data, model = prepared(problem), Regression(problem.layout.structure)

    @jax.jit
    def gap(position):
        determinant = jax.numpy.linalg.slogdet(jax.jacfwd(model.report)(position, data))[1]
        return determinant - model.locate(position, data)[1]

    positions = np.random.default_rng(0).normal(size=(6, len(problem.parameters())))
    assert np.ptp([gap(each) for each in positions]) < 1e-8


@pytest.mark.parametrize(
    ("text", "twin"),
    [
        ("Gamma(3, 2)", stats.gamma(3, scale=0.5)),
        ("InverseGamma(3, 2)", stats.invgamma(3, scale=2)),
        ("LogNormal(0, 2)", stats.lognorm(2)),
    ],
)
def test_a_prior_is_a_density_on_the_quantity_that_its_key_names(text, twin):
    priors = {"sigma2": text, "exp(z)": "Exponential(4)", "Intercept": "flat"}
    problem = encode("y ~ z", linear_data(), priors=priors)
    data = prepared(problem)
    model = Regression(problem.layout.structure)
    constants = []
    for slope, sigma in [(0.3, 1.2), (-1.0, 0.4)]:
        values = model.unpack(np.array([5.0, slope, sigma]), data)
        expected = np.log(twin.pdf(sigma**2) * 2 * sigma) + slope
        expected += stats.expon.logpdf(np.exp(slope), scale=0.25)
        drawn = prior_densities(problem, data.priors)
        whole = drawn["sigma"](np.array([sigma])) * drawn["z"](np.array([slope]))
        assert np.log(whole) == pytest.approx(expected)
        constants.append(model.log_prior(values, data) - expected)
    assert constants[0] == pytest.approx(constants[1])


def test_an_external_non_detect_adds_its_probability_and_nothing_else():
    main = linear_data(n=60, m=20)
    both = pd.concat([main, pd.DataFrame({"w": [-1.0], "x": [-0.7]})], ignore_index=True)
    vector, totals = np.array([0.1, 0.5, 0.2, 1.0, 0.4, 0.0, 0.7, 0.6]), []
    for frame in (main, both):
        problem = encode("y ~ me(w, reference=x, lod=-1) + z", frame)
        data, model = prepared(problem), Regression(problem.layout.structure)
        log_likelihood = jax.jit(Regression.log_likelihood, static_argnums=0)
        totals.append(log_likelihood(model, model.unpack(vector, data), data))
    assert totals[1] - totals[0] == pytest.approx(stats.norm.logcdf(-1, -0.7, 0.4))
