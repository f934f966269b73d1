"""Inputs that could pass for something else give the right result, or are refused by name."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import encode
from scipy import special, stats

import mismeasure as mm

RNG = np.random.default_rng(12)
X = RNG.normal(1, 1, 500)
DATA = pd.DataFrame(
    {"y": RNG.normal(X), "w": RNG.normal(X, 0.5), "w2": RNG.normal(X, 0.5), "x": X}
).assign(x=lambda d: d.x.where(d.index < 100))
LIMITED = "y ~ me(w, sd=0.5, lod=0.3)"


def slope(formula, data, **arguments):
    fit = mm.fit(formula, data, method="ml", **arguments)
    assert fit.converged
    return fit.summary()["estimate"].iloc[1]


@pytest.mark.parametrize("formula", [LIMITED, "y ~ me(w, sd=0.5, lod=limit)"])
@pytest.mark.slow
def test_a_limit_in_single_precision_is_still_the_limit(formula):
    floored = DATA.assign(w=DATA.w.clip(lower=0.3), limit=0.3)
    expected = slope(LIMITED, floored)
    assert expected == pytest.approx(1, abs=0.15)
    narrow = floored.astype({"w": "float32"})
    for data in (narrow, narrow.astype(float), floored.astype({"limit": "float32"})):
        assert slope(formula, data) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("formula", [LIMITED, "y ~ me(w, w2, lod=0.3)"])
def test_non_detects_left_blank_or_put_above_the_limit_are_refused(formula):
    readings = DATA[["w", "w2"]]
    for changed in (readings.where(readings > 0.3), readings.clip(lower=0.5)):
        with pytest.raises(mm.InputError, match="non-detect"):
            encode(formula, DATA.assign(**changed))


def test_an_empty_replicate_beside_a_limit_is_ordinary():
    partly = DATA.assign(w=DATA.w.clip(lower=0.3), w2=DATA.w2.clip(lower=0.3)[:100])
    assert encode("y ~ me(w, w2, lod=0.3)", partly).whole.rows.used.all()


def test_times_that_differ_by_round_off_are_tied():
    data = {"time": [0.1 + 0.2, 0.3, 1, 2], "event": [1, 0, 1, 1], "arm": list("abab")}
    exact = data | {"time": [0.3, 0.3, 1, 2]}
    assert mm.kaplan_meier("Surv(time, event) ~ 1", data).table["survival"][0] == 0.75
    assert mm.log_rank("Surv(time, event) ~ arm", data) == mm.log_rank(
        "Surv(time, event) ~ arm", exact
    )
    late = data | {"start": [0, 0, 0.3, 0]}  # who enters at an event was not at risk of it
    assert mm.kaplan_meier("Surv(time, event, entry=start) ~ 1", late).table["at_risk"][0] == 3
    late = encode("Surv(time, event, entry=start) ~ 1", data | {"start": [0, 0.1 + 0.2, 0, 0]})
    assert late.notes == ["Dropped 1 of 4 rows for having no time at risk."]
    bounds = encode("Interval(time, end) ~ 1", data | {"end": [0.3, 0.1 + 0.2, 2, 3]}).whole.rows
    assert (bounds.response.lower == bounds.response.upper).tolist() == [True, True, False, False]


def test_calibrated_error_of_a_known_size():
    biased = DATA.assign(w=DATA.w - 0.4 * X + 2)
    known = "y ~ me(w, reference=x, sd=0.5, error='calibrated')"
    fixed = "y ~ me(w, reference=x, error='calibrated')"
    expected = slope(fixed, biased, priors={"error_sd[w]": 0.5})
    assert slope(known, biased) == pytest.approx(expected, rel=1e-5)
    assert expected == pytest.approx(1, abs=0.2)


def cohort(decimals):
    entry = RNG.uniform(0, 3, 500).round(decimals)
    time = entry + (1 + RNG.exponential(4, 500)).round(decimals)
    columns = {"start": entry, "stop": time, "event": RNG.random(500) < 0.4, "b": X > 1}
    return DATA.round(decimals).assign(**columns)


@pytest.mark.parametrize(
    ("term", "decimals", "shuffle"),
    [
        ("me(w, w2)", 6, True),
        ("me(w, w2)", 0, False),
        ("mc(b, sensitivity=0.9, specificity=0.9)", 0, False),
    ],
)
def test_follow_up_split_into_rows_is_refused(term, decimals, shuffle):
    whole, formula = cohort(decimals), f"Surv(stop, event, entry=start) ~ {term}"
    assert encode(formula, whole).whole.rows.used.all()
    long = whole[(whole.start < 3) & (whole.stop > 3)]
    pieces = whole.drop(long.index), long.assign(stop=3, event=False), long.assign(start=3)
    split = pd.concat(pieces).sort_index(kind="stable")
    with pytest.raises(mm.InputError, match="one row"):
        encode(formula, split.sample(frac=1, random_state=0) if shuffle else split)
    assert encode("Surv(stop, event, entry=start) ~ w", split).whole.rows.used.all()


def test_the_naive_column_says_when_it_rests_on_fewer_rows():
    half = DATA.assign(w=DATA.w.where(DATA.index % 2 == 0))
    assert "250 of 500 rows" in repr(mm.fit("y ~ me(w, sd=0.5)", half, method="ml"))


def test_coefficients_named_as_arviz_names_its_axes_are_exported():
    fit = mm.fit("y ~ draw + chain", DATA.rename(columns={"w": "draw", "w2": "chain"}))
    for name in ("draw", "chain"):
        np.testing.assert_array_equal(fit.to_arviz().posterior[f"{name}_"], fit.draws[name])


@pytest.mark.parametrize("family", ["gaussian", "logistic", "weibull", "lognormal", "loglogistic"])
def test_derivatives_are_smooth_where_branches_meet(family, float64):
    seams = np.array([-37, -36, -25, -8, np.log(np.log(2)), 0, 3, 7, 8, 25])
    end = 0.0 if family in ("gaussian", "logistic") else 1.0

    @jax.jit
    @jax.vmap
    def derivatives(z):
        def rows(z):
            lower, upper = np.array([[end, -np.inf, end], [np.inf, end, end + 1]])
            return mm.densities.censored(family, lower, upper, location=-z)

        return jax.jacfwd(rows)(z), jax.jacfwd(jax.jacfwd(rows))(z)

    for step in (-1e-7, 1e-7):
        np.testing.assert_allclose(
            derivatives(seams), derivatives(seams + step), rtol=1e-4, atol=1e-5
        )
    if family == "gaussian":
        ratio = np.exp(stats.norm.logpdf(seams) - special.log_ndtr(seams))
        np.testing.assert_allclose(derivatives(seams)[1][:, 1], -ratio * (seams + ratio), atol=1e-6)


def simulate(key):
    z, residual = jax.random.normal(key, (2, 40))
    return {"y": z + residual, "z": z**3}


@pytest.mark.parametrize("term", ["scale(z)", "bs(z, df=4)", "I(z - z.mean())"])
def test_a_replicate_of_a_study_learns_its_terms_from_itself(term):
    call = {"formula": f"y ~ {term}", "method": "naive"}
    study = mm.Study(simulate=simulate, analyses={"own": call}, truth={"Intercept": 0})
    found = study.run(5).estimates.query("replicate == 3").set_index("parameter")
    expected = mm.fit(data=study.data(3), **call).summary()
    np.testing.assert_allclose(found["estimate"], expected["estimate"], rtol=1e-8)
