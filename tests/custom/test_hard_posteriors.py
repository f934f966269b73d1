"""Posteriors with several modes, edges, curves and heavy tails are sampled rightly, or flagged."""

import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import distributions as dist
from scipy import stats

import mismeasure as mm
from mismeasure.engine import diagnostics

pytestmark = pytest.mark.filterwarnings("ignore::mismeasure.ConvergenceWarning")


def fits(model, **data):
    model = model if isinstance(model, mm.Model) else mm.Model.from_numpyro(model)
    return mm.sample_many(model, data).set_index("parameter")


@pytest.mark.slow
def test_the_mode_with_the_mass_is_found_among_many():
    def wave(t, y):
        f = numpyro.sample("f", dist.LogNormal(0, 1))
        numpyro.sample("y", dist.Normal(jnp.cos(f * t), 0.5), obs=y)

    f, t = np.array([0.5, 2, 5, 5, 5, 5, 8]), np.linspace(0, 10, 60)
    y = np.random.default_rng(0).normal(np.cos(f[:, None] * t), 0.5)
    found = fits(wave, t=np.broadcast_to(t, y.shape), y=y).assign(truth=f)
    assert (found["status"] == "ok")[f <= 5].all()
    found = found.query("status == 'ok'")
    np.testing.assert_allclose(found["estimate"], found["truth"], atol=0.06)


def test_modes_are_compared_by_mass_and_not_by_height():
    def density(params, data):
        spike = dist.Normal(0, data["width"]).log_prob(params["x"]) + jnp.log(data["share"])
        return jnp.logaddexp(spike, dist.Normal(data["centre"], 0.3).log_prob(params["x"]))

    found = fits(
        mm.Model(density, {"x": 0.0}),
        width=[1e-7, 0.3],
        share=[1e-4, 1.0],
        centre=[9.0, 0.9],
    )
    assert (found["status"] == "ok").all()
    np.testing.assert_array_less((found["estimate"] - [9, 0.45]).abs(), 4 * found["mcse"])


def test_a_model_starts_where_its_density_is_finite():
    def uniform(y):
        u = numpyro.sample("u", dist.ImproperUniform(dist.constraints.positive, (), ()))
        numpyro.factor("y", jnp.where(u >= y.max(), -len(y) * jnp.log(u), -jnp.inf))

    y = np.random.default_rng(0).uniform(size=(3, 20)) * [[0.01], [7], [5000]]
    found, exact = fits(uniform, y=y), stats.pareto(19, scale=y.max(axis=1))
    assert (found["status"] == "ok").all()
    np.testing.assert_array_less((found["estimate"] - exact.mean()).abs(), 4 * found["mcse"])


@pytest.mark.slow
def test_a_cauchy_has_quantiles_and_no_mean_whereas_skewed_posteriors_have_both():
    def model(df):
        numpyro.sample("t", dist.StudentT(df, 3, 2))
        numpyro.sample("skewed", dist.LogNormal(0, 1))

    df = np.r_[np.ones(20), np.full(4, 4.0)]
    found = fits(model, df=df)
    t, skewed = found.loc["t"], found.loc["skewed"]
    assert (found["status"] == "ok").all()
    for moment in ("estimate", "sd", "mcse"):
        assert list(t[moment].isna()) == list(df == 1)
    np.testing.assert_array_less((skewed["estimate"] - np.exp(0.5)).abs(), 4 * skewed["mcse"])
    for column, level in {"lower": 0.025, "median": 0.5, "upper": 0.975}.items():
        reached = stats.t(df, 3, 2).cdf(t[column])
        assert abs(reached.mean() - level) < 4 * stats.sem(reached)


def test_a_wide_flat_posterior_keeps_its_mean():
    model = mm.Model(lambda p, _: jnp.where(jnp.abs(p["x"]) < 500, 0, -jnp.inf), {"x": 0.0})
    found = mm.sample(model).summary().loc["x"]
    assert abs(found["estimate"]) < 4 * found["mcse"]


def test_a_half_cauchy_has_no_mean():
    def model():
        numpyro.deterministic("log", jnp.log(numpyro.sample("scale", dist.HalfCauchy(5))))

    fit = mm.sample(mm.Model.from_numpyro(model))
    assert fit.converged
    assert fit.summary()["estimate"].isna().to_dict() == {"scale": True, "log": False}
    assert "tails of scale are too heavy" in repr(fit)


@pytest.mark.parametrize(
    ("transform", "least", "most"),
    [
        (lambda a, b: a / b, 0.85, 1),
        (lambda a, b: np.exp(a), 0, 0),
        (lambda a, b: a**4, 0, 0.02),
        (lambda a, b: 1.0 * (a > 2.3), 0, 0),
        (lambda a, b: a * np.where(b > 2, 1, 0.01), 0, 0.02),
    ],
)
def test_draws_alone_tell_a_ratio_from_quantities_with_a_mean(transform, least, most):
    draws = transform(*np.random.default_rng(0).normal(size=(2, 100, 1, 4, 512)))
    with np.errstate(all="ignore"):
        means = diagnostics.summarise(draws, may_lack_means=True)[..., 0]
    assert least <= np.isnan(means).mean() <= most


@pytest.mark.slow
def test_errors_on_a_curved_posterior_are_as_large_as_the_mcse_says():
    def banana(centre):
        a = numpyro.sample("a", dist.Normal(centre, 1))
        numpyro.sample("b", dist.Normal(a**2, 1))

    found = fits(banana, centre=np.zeros(128)).loc["b"].query("status == 'ok'")
    errors = (found["estimate"] - 1) / found["mcse"]
    assert len(errors) >= 125
    assert abs(errors.mean()) < 4 / len(errors) ** 0.5
    assert abs(errors.std() - 1) < 4 / (2 * len(errors)) ** 0.5


@pytest.mark.slow
def test_a_funnel_is_sampled_rightly_or_flagged():
    def funnel(sd):
        v = numpyro.sample("v", dist.Normal(0, sd))
        numpyro.sample("x", dist.Normal(0, jnp.exp(v / 2)).expand([9]))

    sd = np.array([1.0, 3, 3])
    found = fits(funnel, sd=sd).loc["v"].assign(truth=sd).query("status == 'ok'")
    assert len(found)
    np.testing.assert_array_less(found["estimate"].abs(), 4 * found["mcse"])
    np.testing.assert_allclose(found["sd"], found["truth"], rtol=0.1)
