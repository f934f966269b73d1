"""The battery that every registered family and kind of error inherits."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import encode, linear_data, prepared
from scipy import special, stats

import mismeasure as mm
from mismeasure.engine.batching import take
from mismeasure.laws import Response
from mismeasure.regression import unit_likelihood
from mismeasure.regression.estimators import METHODS
from mismeasure.regression.latent import FINE_RULE, draw_truth
from mismeasure.regression.measurement import ERRORS
from mismeasure.regression.model import Regression
from mismeasure.regression.outcomes import FAMILIES
from mismeasure.regression.parts import Labels

pytestmark = pytest.mark.usefixtures("float64")
WITH_DENSITIES = [each.with_baselines(0, needs_density=True) for each in FAMILIES.values()]
each_family = pytest.mark.parametrize("family", WITH_DENSITIES, ids=FAMILIES)
GRID = np.linspace(-25, 25, 20_001)
DATA = linear_data(n=64, m=16)
POSITIVE = DATA.assign(**np.exp(DATA[["w", "w2", "x"]] / 3))
TERMS = [f"me(w, reference=x, error={kind!r})" for kind in ERRORS]
TERMS += ["me(w, w2, lod=0.8)", "mc(I(w > 1), sensitivity=0.9, specificity=0.8)"]
TERMS += ["me(w, w2, shifts=True, by=site, distribution='mixture')"]


def own_values(family):
    declared = family.parameters(Labels())
    return {slot: jnp.linspace(0.8, -0.8, len(own.names)).sort() for slot, own in declared.items()}


def draws_of(family, eta, seed=0):
    return np.asarray(family.draw(jax.random.key(seed), own_values(family), eta, Response(0.0)))


@each_family
def test_a_density_normalises_and_its_draws_match_it(family):
    drawn = draws_of(family, jnp.full(20_000, 0.7))
    is_count = np.all(drawn % 1 == 0)
    at = np.arange(family.categories or 400.0) if is_count else GRID
    response = Response(at)
    logs = family.log_density(own_values(family), response, 0.7) + family.log_constant(response)
    widths = 1 if is_count else np.gradient(np.exp(at) if family.is_positive else at)
    chances = np.exp(logs) * widths
    assert chances.sum() == pytest.approx(1, abs=1e-5)
    below = np.searchsorted(np.sort(drawn), at, side="right") / len(drawn)
    assert np.abs(below - np.cumsum(chances)).max() < stats.kstwo.ppf(0.999, len(drawn))


@each_family
def test_a_density_has_finite_derivatives_far_out(family):
    eta, response = jnp.linspace(-30, 30, 61), Response(draws_of(family, jnp.zeros(61)))

    def total(values, eta):
        return family.log_density(values, response, eta).sum()

    found = jax.jit(jax.hessian(total, (0, 1)))(own_values(family), eta)
    assert all(np.isfinite(each).all() for each in jax.tree.leaves(found))


def with_outcome(family, frame):
    drawn = draws_of(family, jnp.asarray(0.5 * frame.truth + 0.25 * frame.z))
    return frame.assign(y=np.exp(drawn) if family.is_positive else drawn, seen=1)


def left_side(family):
    return "Surv(y, seen)" if family.name in ("logistic", "cox") else "y"


def at_start(formula, frame, **arguments):
    encoded = encode(formula, frame, **arguments)
    data, model = prepared(encoded, compressed=False), Regression(encoded.structure)
    return model, data, jax.jit(model.locate)(model.start(data) + 0.1, data)[0]


@each_family
def test_a_family_agrees_with_a_latent_variable_on_a_grid(family):
    frame = with_outcome(family, DATA)
    formula = f"{left_side(family)} ~ me(w, sd=0.5)"
    model, data, values = at_start(formula, frame, family=family.name)
    ours = jax.jit(unit_likelihood.by_unit, static_argnums=(0, 1))(
        model.structure, FINE_RULE, values, data.rows
    )
    x, (*_, intercept, slope) = GRID[8000:12001:4, None], [0, *values["coefficients", -1]]
    logs = stats.norm.logpdf(x, values["exposure", 0], values["exposure_sd", 0])
    logs = logs + stats.norm.logpdf(frame.w, x, 0.5)
    logs += model.structure.outcome.log_density(values, data.rows.response, intercept + slope * x)
    np.testing.assert_allclose(ours, special.logsumexp(logs, 0) + np.log(0.01), atol=1e-5)


@pytest.mark.parametrize("term", TERMS)
@pytest.mark.slow
def test_draws_of_true_values_match_the_likelihood(term):
    """Fisher's identity: the score is the mean score of the model in which true values are seen."""
    model, data, values = at_start(f"y ~ {term} + z", POSITIVE)
    structure, rows = model.structure, data.rows

    def complete_score(key):
        latents, category, _ = draw_truth(structure, values, rows, key, outcome=True)
        design = structure.design(structure.given(rows, category), latents)
        residual = rows.response.lower - values["coefficients", -1] @ design
        return design @ residual / values["sigma", -1] ** 2

    def total(values):
        return unit_likelihood.by_unit(structure, FINE_RULE, values, rows).sum()

    gradient = jax.jit(jax.grad(total))(values)
    assert all(np.isfinite(each).all() for each in gradient.values())
    scores = jax.jit(jax.vmap(complete_score))(jax.random.split(jax.random.key(0), 500))
    error = np.abs(scores.mean(0) - gradient["coefficients", -1])
    np.testing.assert_array_less(error, 4 * scores.std(0) / 500**0.5)


@pytest.mark.parametrize("term", TERMS)
def test_checks_and_reduction_can_be_traced(term):
    encoded = encode(f"y ~ {term} + z", POSITIVE)
    structure, sound = encoded.structure, encoded.batches[0].datasets
    constant = sound._replace(rows=sound.rows._replace(columns=0 * sound.rows.columns + 1))

    def failures(batch):
        return [each.failed for each in structure.checks(batch, Labels(), False, True)]

    with np.errstate(all="ignore"):
        assert np.array_equal(jax.jit(failures)(sound), failures(sound))
        assert jax.jit(failures)(constant)[1] == failures(constant)[1] == [True]
    for part, own in zip(structure.measurements, take(sound.replicates, 0), strict=True):
        np.testing.assert_allclose(jax.jit(part.reduce)(own).best, part.reduce(own).best)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_a_new_family_works_under_every_method(method):
    family = FAMILIES["negative_binomial"]
    frame = with_outcome(family, linear_data(n=1000, error_sd=0.3))
    fit = mm.fit("y ~ me(w, w2) + z", frame, family=family.name, method=method)
    assert fit.converged
    found, truth = fit.summary(), pd.Series({"w": 0.5, "z": 0.25, "theta": 0.8})
    np.testing.assert_array_less(((found.estimate - truth) / found.sd).dropna().abs(), 3)
    assert fit.ratios().loc["w", "estimate"] == pytest.approx(np.exp(found.estimate.w), rel=0.01)
    [mean] = fit.predict({"w": 1.0, "z": 0.0}, given="truth")["estimate"]
    assert mean == pytest.approx(np.exp(found.estimate.Intercept + found.estimate.w), rel=0.02)
    if method == "bayes":
        assert fit.check_outcome()["p_value"].between(0.002, 0.998).all()
        assert all(fit.plot(kind).axes for kind in fit.plot_kinds)
