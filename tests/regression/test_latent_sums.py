"""Each likelihood against a sum over its latent values, written out in NumPy.

A reference takes the parameters by name, and gives each row's likelihood. Constants are dropped, so
it is the differences between sets of parameters that must agree.
"""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import encode, prepared
from scipy.special import expit, softmax

from mismeasure.engine.batching import take
from mismeasure.regression.model import Regression
from mismeasure.regression.preparation import Prepared

pytestmark = pytest.mark.usefixtures("float64")
ROWS = 64


def columns():
    rng = np.random.default_rng(3)
    z, x, y = rng.normal(size=(3, ROWS))

    def some(values, share=0.6):
        return np.where(rng.random(ROWS) < share, values, np.nan)

    found = {name: 1.0 * rng.integers(2, size=ROWS) for name in ("case", "b", "e", "half")}
    found |= {name: 1.0 * rng.integers(3, size=ROWS) for name in ("c", "grade")}
    found |= {name: rng.normal(x, 0.6) for name in ("w", "v")}
    found |= {name: some(rng.normal(x, 0.6)) for name in ("w2", "r1", "r2")}
    found |= {"y1": rng.normal(y, 0.5), "y2": some(rng.normal(y, 0.5)), "y_v": some(y)}
    found |= {"b_v": some(rng.integers(2, size=ROWS)), "c_v": some(rng.integers(3, size=ROWS))}
    found |= {"se": rng.uniform(0.6, 1, ROWS), "s": rng.uniform(0.3, 0.9, ROWS)}
    return pd.DataFrame(found).assign(
        z=z, y=y, x_v=some(x), floored=np.maximum(x, -0.3), whole=some(np.round(x) + 3)
    )


D = columns()
PEOPLE = pd.concat([D, D.assign(case=D.b)]).reset_index(names="id")
# Midpoints, with every step and limit on the edge of a cell.
X = (np.arange(-7, 7, 0.004) + 0.002)[:, None]
X1 = (np.arange(-6, 6, 0.02) + 0.01)[:, None, None]
X2 = np.arange(-6, 6, 0.15)[:, None]


def normal(value, mean, sd):
    """1 for an empty cell."""
    value = np.asarray(value)
    density = np.exp(-(((np.nan_to_num(value) - mean) / np.asarray(sd)) ** 2) / 2) / np.asarray(sd)
    return np.where(np.isnan(value), 1, density)


def bernoulli(value, chance):
    return np.where(np.asarray(value) == 1, chance, 1 - chance)


def allows(known, truth):
    return np.asarray(known.isna() | (known == truth))


def line(p, name=None):
    keys = [f"exposure[{name}, {each}]" if name else each for each in ("Intercept", "z")]
    return p.get(keys[0], 0) + p[keys[1]] * Z


def integral(integrand, known=None, grid=X):
    """Over a true value, or at it on the rows where it is known."""
    total = integrand(grid).sum(axis=0) * (grid[1] - grid[0]).item()
    return total if known is None else np.where(known.isna(), total, integrand(known.to_numpy()))


Z, HALF = D.z.to_numpy(), D.half.to_numpy()


def by_half(p, name):
    if name in p:
        return p[name]
    return np.where(HALF, p[f"{name[:-1]}, half=1]"], p[f"{name[:-1]}, half=0]"])


def misread(p, name, truth, sensitivity=None, specificity=None):
    if sensitivity is None:
        sensitivity, specificity = (by_half(p, f"{x}[{name}]") for x in ACCURACY)
    return bernoulli(D[name], sensitivity if truth else 1 - specificity)


def confused(p, name, truth):
    return np.array([p[f"misclassification[{name}, true={truth}, read={k:g}]"] for k in D[name]])


def truth_of(p, name, x):
    return normal(x, line(p, name), p[f"exposure_sd[{name}]"])


def replicated(p, x):
    sd = p["error_sd[w]"]
    return truth_of(p, "w", x) * normal(D.w, x, sd) * normal(D.w2, x, sd)


def category(p, name, k, **given):
    odds = [
        line(p, f"{name}={j}") + sum(p[f"exposure[{name}={j}, {c}]"] * x for c, x in given.items())
        for j in (1, 2)
    ]
    return softmax([0 * Z, *odds], axis=0)[k]


def ordered(p, k, eta):
    ends = np.array([-np.inf, p["cutpoint[0]"], p["cutpoint[1]"], np.inf])
    k = np.asarray(k, int)
    return expit(ends[k + 1] - eta) - expit(ends[k] - eta)


def pair(p, first, readings, eta, outcome="y"):
    """Over two jointly normal true values, of which the second is read as v."""
    standard = (X1 - line(p, first)) / p[f"exposure_sd[{first}]"]
    rho, sd = p[f"exposure_corr[{first}, v]"], p["exposure_sd[v]"]
    second = normal(X2, line(p, "v") + rho * sd * standard, sd * np.sqrt(1 - rho**2))
    own = normal(D.y, eta, p["sigma"]) if outcome == "y" else bernoulli(D.case, expit(eta))
    return (readings * second * normal(D.v, X2, 0.5) * own).sum(axis=(0, 1))


ACCURACY, CASES = ("sensitivity", "specificity"), {}


def case(formula, **arguments):
    return lambda reference: CASES.update({reference.__name__: (formula, arguments, reference)})


@case("me(y1, y2) ~ z")
def replicated_outcome(p):
    sd = p["error_sd[y1]"]
    return integral(
        lambda y: normal(y, line(p), p["sigma"]) * normal(D.y1, y, sd) * normal(D.y2, y, sd)
    )


@case("me(y1, sd=s) ~ me(w, w2) + z")
def outcome_and_covariate(p):
    sd = np.hypot(p["sigma"], D.s)
    return integral(lambda x: replicated(p, x) * normal(D.y1, line(p) + p["w"] * x, sd))


@case("me(y1, reference=y_v, error='calibrated', by=half) ~ z")
def calibrated_outcome(p):
    a, b, c = (by_half(p, f"calibration[y1, {each}]") for each in ("Intercept", "slope", "z"))
    sd = by_half(p, "error_sd[y1]")
    return integral(
        lambda y: normal(y, line(p), p["sigma"]) * normal(D.y1, a + b * y + c * Z, sd), D.y_v
    )


@case("me(exp(y1), reference=exp(y_v), error='multiplicative', name='t') ~ z", family="lognormal")
def multiplicative_outcome(p):
    return integral(
        lambda y: normal(y, line(p), p["sigma"]) * normal(D.y1, y, p["error_sd[t]"]), D.y_v
    )


@case("mc(b, reference=b_v, by=half) ~ me(w, w2) + z")
def misclassified_outcome(p):
    def given(y):
        return integral(lambda x: replicated(p, x) * bernoulli(y, expit(line(p) + p["w"] * x)))

    return sum(allows(D.b_v, y) * misread(p, "b", y) * given(y) for y in (0, 1))


@case("mc(b, sensitivity=se, specificity=0.9) ~ mc(e, sensitivity=0.8, specificity=se) + z")
def known_by_row(p):
    se = D.se.to_numpy()
    return sum(
        misread(p, "b", y, se, 0.9)
        * misread(p, "e", x, 0.8, se)
        * bernoulli(x, expit(line(p, "e")))
        * bernoulli(y, expit(line(p) + p["e"] * x))
        for x, y in itertools.product((0, 1), repeat=2)
    )


@case("mc(c, reference=c_v) ~ z", family="ordinal")
def misclassified_grades(p):
    return sum(allows(D.c_v, y) * confused(p, "c", y) * ordered(p, y, line(p)) for y in range(3))


@case("grade ~ me(w, w2) + z", family="ordinal")
def ordinal(p):
    return integral(lambda x: replicated(p, x) * ordered(p, D.grade, line(p) + p["w"] * x))


@case("y ~ mc(b, reference=b_v) + mc(c, reference=c_v) + z")
def two_misclassified(p):
    return sum(
        allows(D.b_v, b)
        * allows(D.c_v, c)
        * misread(p, "b", b)
        * confused(p, "c", c)
        * bernoulli(b, expit(line(p, "b")))
        * category(p, "c", c, b=b)
        * normal(D.y, line(p) + p["b"] * b + p.get(f"c[T.{c}]", 0), p["sigma"])
        for b, c in itertools.product(range(2), range(3))
    )


@case("case ~ mi(C(c_v)) + mi(x_v) + z")
def missing_values(p):
    def given(c):
        mean = line(p, "x_v") + p.get(f"exposure[x_v, c_v[T.{c}]]", 0)
        eta = line(p) + p.get(f"c_v[T.{c}]", 0)
        return integral(
            lambda x: (
                normal(x, mean, p["exposure_sd[x_v]"])
                * bernoulli(D.case, expit(eta + p["x_v"] * x))
            ),
            D.x_v,
        )

    return sum(allows(D.c_v, c) * category(p, "c_v", c) * given(c) for c in range(3))


@case("y ~ me(w, reference=(r1, r2), error='calibrated') + z")
def noisy_reference(p):
    a, b, c = (p[f"calibration[w, {each}]"] for each in ("Intercept", "slope", "z"))
    return integral(
        lambda x: (
            truth_of(p, "w", x)
            * normal(D.w, a + b * x + c * Z, p["error_sd[w]"])
            * normal(D.r1, x, p["error_sd[r1]"])
            * normal(D.r2, x, p["error_sd[r1]"])
            * normal(D.y, line(p) + p["w"] * x, p["sigma"])
        )
    )


@case("case ~ me(floored, sd=0, lod=-0.3) + z")
def exact_above_a_limit(p):
    def integrand(x):
        return truth_of(p, "floored", x) * bernoulli(D.case, expit(line(p) + p["floored"] * x))

    return integral(integrand, D.floored.where(D.floored > -0.3), X[X[:, 0] < -0.3])


@case("case ~ I(me(w, w2, reference=x_v) >= 0.5) + z")
def step(p):
    return integral(
        lambda x: (
            replicated(p, x) * bernoulli(D.case, expit(line(p) + p["I(w >= 0.5)"] * (x >= 0.5)))
        ),
        D.x_v,
    )


@case("y ~ I(mi(whole) >= 3) + I(mi(whole) > 4) + z")
def values_on_an_edge(p):
    def integrand(x):
        steps = p["I(whole >= 3)"] * (x >= 3)
        eta = line(p) + steps + p["I(whole > 4)"] * (x > 4)
        return truth_of(p, "whole", x) * normal(D.y, eta, p["sigma"])

    return integral(integrand, D.whole)


@case("y ~ I(me(10 * whole, sd=0, lod=10, error='multiplicative', name='w') >= 30) + z")
def lognormal_values_on_an_edge(p):
    def integrand(log):
        eta = line(p) + p["I(w >= 30)"] * (np.exp(log) > 29.9999)
        return truth_of(p, "w", log) * normal(D.y, eta, p["sigma"])

    with np.errstate(all="ignore"):
        exact = integrand(np.log(10 * D.whole.to_numpy()))
    below = integral(integrand, grid=np.log(10) - 7 + X)
    empty = integral(integrand, grid=np.log(30) + 2 * X)
    return np.select([D.whole > 1, D.whole <= 1], [exact, below], empty)


@case("case ~ me(floored, sd=0, lod=-0.3) + z", id="id", data=PEOPLE)
def one_non_detect_for_a_person(p):
    def integrand(x):
        eta = line(p) + p["floored"] * x
        own = bernoulli(D.case, expit(eta)) * bernoulli(D.b, expit(eta))
        return truth_of(p, "floored", x) * own

    return integral(integrand, D.floored.where(D.floored > -0.3), X[X[:, 0] < -0.3])


@case("y ~ I(me(w, w2) > -0.4) + I(me(w, w2) < 0.6) + me(w, w2) + z")
def steps_beside_a_slope(p):
    eta = line(p) + p["I(w > -0.4)"] * (X > -0.4) + p["I(w < 0.6)"] * (X < 0.6) + p["w"] * X
    return integral(lambda x: replicated(p, x) * normal(D.y, eta, p["sigma"]))


@case("case ~ me(w, w2) * me(v, sd=0.5) + z")
def product(p):
    eta = line(p) + p["w"] * X1 + p["v"] * X2 + p["w:v"] * X1 * X2
    return pair(p, "w", replicated(p, X1), eta, "case")


@case("y ~ I(me(w, w2) ** 2) + I(me(w, w2) >= 0.5) + me(v, sd=0.5) + z")
def curve_beside_a_second(p):
    eta = line(p) + p["I(w ** 2)"] * X1**2 + p["I(w >= 0.5)"] * (X1 >= 0.5) + p["v"] * X2
    return pair(p, "w", replicated(p, X1), eta)


@case("y ~ me(exp(w), exp(w2), error='multiplicative', name='w') + me(v, sd=0.5) + z")
def multiplicative_beside_a_second(p):
    return pair(p, "w", replicated(p, X1), line(p) + p["w"] * np.exp(X1) + p["v"] * X2)


def drawn(names, rng):
    p = {name: rng.uniform(-0.7, 0.7) for name in names}
    for name in names:
        if "_sd[" in name or name == "sigma" or "slope" in name:
            p[name] = rng.uniform(0.6, 1.1)
        elif name.startswith((*ACCURACY, "misclassification")):
            p[name] = rng.uniform(0.55, 0.95)
    return p | ({"cutpoint[1]": p["cutpoint[0]"] + rng.uniform(1, 2)} if "cutpoint[0]" in p else {})


@pytest.mark.parametrize("name", CASES)
def test_the_likelihood_is_the_sum_over_latent_values(name):
    formula, arguments, reference = CASES[name]
    problem = encode(formula, **{"data": D} | arguments)
    model = Regression(problem.structure, fineness=2)
    names, rng = problem.parameters(hidden=True), np.random.default_rng(0)

    @jax.jit
    def ours(vector, dataset):
        evidence = tuple(part.evidence(dataset) for part in problem.structure.measurements)
        data = Prepared(dataset.rows, evidence, dataset.priors, None)
        return model.log_likelihood(model.unpack(vector, data), data)

    dataset = take(problem.batches[0].datasets, 0)
    gaps = [
        ours(np.array([p[each] for each in names]), dataset) - np.log(reference(p)).sum()
        for p in (drawn(names, rng) for _ in range(3))
    ]
    assert np.ptp(gaps) < 0.003  # the grids' own error is up to a third of this


def test_a_reliability_ties_the_error_to_the_variance_of_the_true_values():
    problem = encode("y ~ me(w) + z", D, priors={"reliability[w]": "Beta(7, 3)"})
    data, model, names = prepared(problem), Regression(problem.structure), problem.parameters()
    sampled = np.array([name != "error_sd[w]" for name in names])

    @jax.jit
    def at(position):
        determinant = jax.numpy.linalg.slogdet(jax.jacfwd(model.report)(position, data)[sampled])[1]
        return model.report(position, data), determinant - model.locate(position, data)[1]

    reports, gaps = zip(
        *map(at, np.random.default_rng(0).normal(size=(4, sampled.sum()))), strict=True
    )
    assert np.ptp(gaps) < 1e-8
    p = pd.DataFrame(np.array(reports), columns=names)
    variance = p["exposure_sd[w]"] ** 2 + p["exposure[w, z]"] ** 2 * Z.var()
    np.testing.assert_allclose(variance / (variance + p["error_sd[w]"] ** 2), p["reliability[w]"])
