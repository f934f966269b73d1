"""HMC on the benchmarks' models, against simulation-based calibration and long runs of NUTS."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import handlers
from scipy import linalg, stats

import mismeasure as mm
from benchmarks import own_models

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::mismeasure.ConvergenceWarning"),
]
RANDOM = np.random.default_rng(0)


def observed(key, sites, t):
    return sites["y"]["fn"].sample(key).astype(float)


def censored(key, sites, t):
    b, spread, sigma, u = (sites[name]["value"] for name in ("b", "spread", "sigma", "u"))
    own = b + spread * u
    return jnp.maximum(own[:, :1] + own[:, 1:] * t + sigma * jax.random.normal(key, t.shape), 0)


def assayed(key, sites, t):
    p = {name: site["value"] for name, site in sites.items()}
    keys, mean = jax.random.split(key, 3), p["b"][0] + p["b"][1] * t + p["spread"] * p["u"]
    true = jnp.maximum(mean + p["sigma"] * jax.random.normal(keys[0], t.shape), 0)
    false = p["size"] * jax.random.exponential(keys[1], t.shape)
    kind = jax.random.categorical(keys[2], jnp.log(p["shares"]), shape=t.shape)
    return jnp.select([kind == 0, kind == 1], [false, 0], true)


# Smaller designs than the benchmarks'. With 123 parameters, the counts get the low-rank metric.
DESIGNS = {
    "logistic_groups": ("x", RANDOM.normal(size=(12, 8)), observed),
    "censored_growth": ("t", np.tile(np.linspace(-1, 1, 3), (6, 1)), censored),
    "collinear": (
        "x",
        RANDOM.multivariate_normal(np.zeros(12), linalg.toeplitz(0.95 ** np.arange(12)), 40),
        observed,
    ),
    "many_counts": ("x", RANDOM.normal(0, 0.3, 120), observed),
    "faulty_assay": ("t", np.tile(np.linspace(-1, 1, 4), (6, 1)), assayed),
}
# Their priors reach data so exact that these parameterisations are funnels, which take minutes.
FIXED = {
    "censored_growth": {"sigma": 1.5},
    "many_counts": {"b": np.array([0.0, 0.3])},
    "faulty_assay": {"sigma": 1.5},
}


@pytest.mark.parametrize("name", DESIGNS)
def test_true_values_from_the_prior_rank_uniformly(name):
    fixed, (column, design, draw) = FIXED.get(name, {}), DESIGNS[name]
    model = handlers.condition(own_models.CASES[name].model, fixed)
    blank = np.zeros(len(design) if name == "collinear" else design.shape)

    def simulate(key):
        first, second = jax.random.split(key)
        sites = handlers.trace(handlers.seed(model, first)).get_trace(blank, design)
        truth = {each: site["value"] for each, site in sites.items() if each not in ("y", *fixed)}
        return truth, {"y": draw(second, sites, design), column: jnp.asarray(design)}

    analysis = {"model": mm.Model.from_numpyro(model), "sampler": "hmc", "ess": 400}
    check = mm.sbc(simulate, analysis, replicates=192)
    print(name, check.n_failed, "flagged; least p", check.summary()["p_value"].min())
    assert check.passed


@pytest.mark.parametrize("name", own_models.CASES)
def test_default_fits_agree_with_a_long_run_of_nuts(name):
    found = own_models.compare(own_models.CASES[name], draws=5000)
    print(name, found)
    assert found["converged"] > 0.95
    assert found["largest z"] < stats.norm.isf(0.0005 / found["means compared"])
    assert found["RMS of z"] < 1.25
    assert 0.93 < found["least SD ratio"] < found["greatest SD ratio"] < 1.07
