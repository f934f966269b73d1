"""Every kind of error, with two families, against a latent-variable model and by calibration."""

import functools

import jax
import latent_models
import numpy as np
import pandas as pd
import pytest
from helpers import VALIDATED, assert_same_posterior, encode, linear_data
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS

import mismeasure as mm

QUICK = [("limit", "gaussian"), ("calibrated", "poisson"), ("misclassified", "weibull")]
OTHERS = [
    ("replicates", "weibull"),
    ("replicates", "poisson"),
    ("replicates", "negative_binomial"),
    ("limit", "negative_binomial"),
    ("per-row", "gaussian"),
    ("per-row", "binomial"),
    ("berkson", "gaussian"),
    ("berkson", "binomial"),
    ("multiplicative", "gaussian"),
    ("multiplicative", "binomial"),
    ("calibrated", "gaussian"),
    ("limit", "binomial"),
    ("interaction", "gaussian"),
    ("interaction", "binomial"),
    ("square", "gaussian"),
    ("square", "binomial"),
    ("several", "gaussian"),
    ("several", "binomial"),
    ("misclassified", "gaussian"),
    ("shifts", "gaussian"),
    ("levels", "binomial"),
]
PAIRS = [*QUICK, *(pytest.param(*pair, marks=pytest.mark.slow) for pair in OTHERS)]


@pytest.mark.parametrize(("kind", "family"), PAIRS)
@pytest.mark.slow
def test_against_a_latent_variable_model(kind, family):
    with jax.enable_x64(True):
        simulate = jax.jit(latent_models.simulate, static_argnums=(1, 2))
        truth, data = jax.tree.map(np.asarray, simulate(jax.random.key(1), kind, family))
        sampler = MCMC(
            NUTS(latent_models.model), num_warmup=500, num_samples=3000, progress_bar=False
        )
        sampler.run(jax.random.key(2), kind, family, data)
        draws = jax.tree.map(np.asarray, sampler.get_samples())
    reference = pd.DataFrame(
        [
            (
                draws[n].mean(),
                draws[n].std(),
                draws[n].std() / effective_sample_size(draws[n][None]) ** 0.5,
            )
            for n in truth
        ],
        list(truth),
        ["estimate", "sd", "mcse"],
    )
    fit = mm.fit(data=data, **latent_models.analysis(kind, family), ess=2000)
    assert fit.converged
    assert set(fit.summary().index) == set(truth)
    assert_same_posterior(fit.summary(), reference)
    ours = fit.true_values("w", draws=1000)
    np.testing.assert_array_less(
        np.abs(ours.mean() - draws["truth"].mean(0)), 0.2 * np.maximum(ours.std(), 0.1)
    )
    if kind != "misclassified":
        np.testing.assert_allclose(ours.std(), draws["truth"].std(0), rtol=0.25, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "family"), QUICK + OTHERS)
def test_simulation_based_calibration(kind, family):
    simulate = functools.partial(latent_models.simulate, kind=kind, family=family)
    check = mm.sbc(simulate, latent_models.analysis(kind, family) | {"ess": 200}, replicates=128)
    assert check.passed, check


@pytest.mark.slow
def test_calibration_fails_when_the_error_is_misstated():
    simulate = functools.partial(latent_models.simulate, kind="per-row", family="gaussian")
    analysis = latent_models.analysis("per-row", "gaussian") | {
        "formula": "y ~ z + me(w, sd=s / 2)",
        "ess": 200,
    }
    assert not mm.sbc(simulate, analysis, replicates=128).passed


def test_external_validation_rows_inform_the_error_and_nothing_else():
    main, external = linear_data(n=200, m=0), linear_data(n=50, seed=1)
    external = external.assign(y=np.nan, z=np.nan, w=external.w + 30, x=external.x + 30)
    with pytest.warns(mm.DataWarning, match="50 of 250 rows.*serve only to validate"):
        fit = mm.fit(VALIDATED, pd.concat([external, main]))
    # They amount to this prior, times the default one, which is nearly flat in τ.
    belief = f"InverseGamma(24.5, {np.sum((external.w - external.x) ** 2) / 2})"
    reference = mm.fit("y ~ me(w) + z", main, priors={"error_var[w]": belief})
    assert_same_posterior(fit.summary(), reference.summary())


def test_the_exposure_model_takes_its_own_formula():
    assert encode("y ~ 0 + me(w, w2) + z", linear_data(), exposure="~ site").parameters(
        [("exposure", 0)]
    ) == [f"exposure[w, {name}]" for name in ("Intercept", "site[T.b]", "site[T.c]")]


@pytest.mark.slow
def test_a_spline_of_the_true_value_recovers_a_curve():
    frame = linear_data(n=600, error_sd=0.4).assign(
        y=lambda d: d.y - 0.5 * d.truth + 2 * np.sin(d.truth)
    )
    fit = mm.fit("y ~ bs(me(w, w2), df=5) + z", frame)
    assert fit.converged
    grid = np.linspace(-2, 2, 9)
    curve = fit.predict({"w": grid, "z": 0.0}, given="truth")
    np.testing.assert_array_less(np.abs(curve["estimate"] - 2 * np.sin(grid)), 3.5 * curve["sd"])


@pytest.mark.slow
@pytest.mark.parametrize("outcome", ["y", "case"])
def test_twenty_covariates_and_three_terms_converge(outcome):
    rng = np.random.default_rng(0)
    covariates = rng.normal(size=(1500, 20))
    truth = covariates @ rng.normal(0, 0.15, (20, 3)) + rng.multivariate_normal(
        np.zeros(3), 0.6 * np.eye(3) + 0.4, 1500
    )
    eta = truth @ [0.5, -0.5, 0.3] + covariates @ rng.normal(0, 0.15, 20)
    data = {f"z{k}": column for k, column in enumerate(covariates.T)}
    terms = [*data, *(f"me({name}1, {name}2)" for name in "abc")]
    data |= {
        f"{name}{k}": x + 0.6 * rng.normal(size=1500)
        for name, x in zip("abc", truth.T, strict=True)
        for k in (1, 2)
    }
    data |= {"y": eta + rng.normal(size=1500), "case": eta > rng.logistic(size=1500)}
    fit = mm.fit(f"{outcome} ~ {' + '.join(terms)}", data)
    assert fit.converged
    slopes = fit.summary().loc[["a1", "b1", "c1"]]
    np.testing.assert_array_less(np.abs(slopes["estimate"] - [0.5, -0.5, 0.3]), 3.5 * slopes["sd"])
