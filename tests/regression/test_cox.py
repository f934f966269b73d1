"""Cox models: against R's survival 3.5-3, brute force, and the truth."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import encode, prepared
from scipy import integrate, special, stats

import mismeasure as mm
from benchmarks import cohorts
from mismeasure.regression import unit_likelihood
from mismeasure.regression.baseline import CHANGES, KNOTS, LEVELS, Spline
from mismeasure.regression.latent import FINE_RULE
from mismeasure.regression.model import Regression


def cohort(rows=300, seed=0):
    """With heavy ties, delayed entry, strata, weights and clusters."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, rows))
    site, entry = rng.integers(0, 3, rows), rng.integers(0, 3, rows)
    due = entry + np.ceil(rng.exponential(6, rows) * np.exp(-0.6 * x - 0.3 * z - 0.3 * site))
    end = entry + rng.integers(1, 15, rows)
    return pd.DataFrame(
        {
            "time": np.minimum(due, end),
            "event": 1 * (due <= end),
            "entry": entry,
            "x": x,
            "z": z + 50,
            "w": rng.normal(x, 0.7),
            "w2": rng.normal(x, 0.7),
            "site": site,
            "weight": rng.uniform(0.5, 3, rows),
            "family": np.arange(rows) // 5,
            "k": rng.integers(0, 4, rows),
            "id": np.arange(rows),
        }
    )


def split(data, at):
    """Each row that is at risk then becomes two."""
    cut = (data.entry < at) & (at < data.time)
    before = data[cut].assign(time=at, event=0)
    return pd.concat([before, data.assign(entry=data.entry.mask(cut, at))], ignore_index=True)


DATA = cohort()
LATE = "Surv(time, event, entry=entry)"


def cox(formula, data=DATA, **arguments):
    return mm.fit(formula, data, **{"family": "cox", "method": "naive"} | arguments)


# Estimates, then standard errors. Those with a design are from survey 4.1's svycoxph.
IN_R = {
    "ties": ("Surv(time, event) ~ x + z", {}, [0.4720215, 0.2399487, 0.07260735, 0.07598604]),
    "entry and strata": (
        f"{LATE} ~ x + z + strata(site)",
        {},
        [0.4949944, 0.2161076, 0.0752394, 0.07808192],
    ),
    "strata and an offset": (
        "Surv(time, event) ~ x + strata(site) + offset(z / 4)",
        {},
        [0.4488141, 0.07281443],
    ),
    "a design": (
        f"{LATE} ~ x + z",
        {"weights": "weight", "cluster": "family"},
        [0.5433556, 0.259617, 0.08184896, 0.07329358],
    ),
}


@pytest.mark.parametrize("name", IN_R)
def test_the_partial_likelihood_is_that_of_r(name):
    formula, arguments, expected = IN_R[name]
    found = cox(formula, **arguments).summary()
    np.testing.assert_allclose(found[["estimate", "sd"]].T.to_numpy().ravel(), expected, rtol=2e-5)


def test_the_test_of_proportional_hazards_is_cox_zph():
    tests = cox(f"{LATE} ~ x + z + strata(site)").assumptions()
    assert tests.assumption[1] == "the hazard ratio of z is the same at all times"
    np.testing.assert_allclose(tests.p_value, [0.5770197, 0.9141915], rtol=1e-3)


def test_crossing_hazards_are_a_misfit_that_names_the_covariate():
    data = pd.DataFrame(cohorts.survival("falling", np.random.default_rng(0), 600))
    arm = np.arange(600) % 2
    data = data.assign(arm=arm, time=data.time ** (1 - 0.6 * arm))
    with pytest.warns(mm.ConvergenceWarning):
        fit = cox("Surv(time, event) ~ me(w, w2) + arm", data, method="calibration")
    assert fit.status.startswith("misfit: the data refute that the hazard ratio of arm")
    assert "strata()" in fit.status


def test_counts_are_rows_written_out_and_ml_is_the_partial_likelihood():
    formula = "Surv(time, event) ~ x + z"
    whole = cox(formula, DATA.loc[DATA.index.repeat(DATA.k)]).summary()
    pd.testing.assert_frame_equal(cox(formula, counts="k", method="ml").summary(), whole)


@pytest.mark.slow
def test_a_spline_baseline_agrees_with_the_partial_likelihood_under_heavy_ties():
    """Efron's is itself approximate: over such data sets the two differ by 0.1 ± 0.1 SD."""
    data = split(DATA, 3.5).assign(later=lambda d: (d.entry == 3.5) & (d.k > 1))  # off the grid
    formula = f"{LATE} ~ x + later + strata(site)"
    fit, partial = cox(formula, data, method="bayes", ess=2000), cox(formula, data).summary()
    assert fit.converged
    np.testing.assert_array_less(
        (fit.summary().estimate - partial.estimate).abs(), 0.4 * partial.sd
    )
    np.testing.assert_allclose(fit.summary().sd, partial.sd, rtol=0.08)


@pytest.mark.parametrize("seed", range(3))
def test_the_spline_integrates_its_hazard_and_inverts_that(seed, float64):
    rng = np.random.default_rng(seed)
    knots = np.sort(rng.normal(size=(2, 5)), axis=1)
    changes = np.append(-np.diff(knots[0])[0], rng.normal(size=7))  # the first slope is zero
    spline = Spline.of({KNOTS: knots.ravel(), CHANGES: changes, LEVELS: jnp.zeros(2)})
    grid = np.linspace(-30, 4, 340_001)
    for stratum in (0, 1):
        height, cumulative = spline.at(stratum, grid)
        summed = integrate.cumulative_trapezoid(np.exp(height), grid, initial=0)
        np.testing.assert_allclose(cumulative[200_000:], summed[200_000:], rtol=1e-5)
        np.testing.assert_allclose(spline.inverse(stratum, cumulative), grid, atol=1e-8)


@pytest.mark.parametrize("family", ["lognormal", pytest.param("cox", marks=pytest.mark.slow)])
def test_splitting_follow_up_changes_nothing(family):
    call = {"family": family, "method": "ml", "as_written": True}
    whole = mm.fit(f"{LATE} ~ me(w, w2) + z", DATA, **call).summary()
    spells = split(split(DATA, 2.5), 6).sample(frac=1, random_state=0)
    parts = mm.fit("Surv(entry, time, event) ~ me(w, w2) + z", spells, id="id", **call).summary()
    pd.testing.assert_frame_equal(parts, whole, rtol=1e-5)


def test_a_persons_spells_share_one_true_value(float64):
    """Against a grid over each person's x, with a covariate that changes during follow-up."""
    spells = split(DATA[:40], 3.5).assign(z=lambda d: d.z - 50 + (d.entry == 3.5) * d.k)
    encoded = encode(
        f"{LATE} ~ me(w, sd=0.7) + z", spells, family="weibull", effects="hazard", id="id"
    )
    data, model = prepared(encoded), Regression(encoded.structure)
    values = model.locate(model.start(data) + 0.1, data)[0]
    ours = jax.jit(unit_likelihood.by_unit, static_argnums=(0, 1))(
        model.structure, FINE_RULE, values, data.rows
    )

    (a, b, c), [shape], mean = (
        values["coefficients", -1],
        values["shape", -1],
        values["exposure", 0],
    )
    x, expected = np.linspace(-8, 8, 1601)[:, None], 0
    for _, own in spells.sort_values("entry").groupby("id"):
        eta, time = a + b * x + c * own.z.to_numpy(), own.time.to_numpy()
        hazard = np.exp(eta) * (time**shape - own.entry.to_numpy() ** shape)
        logs = (own.event.to_numpy() * (eta + np.log(shape * time**shape)) - hazard).sum(axis=1)
        logs += stats.norm.logpdf(
            x[:, 0], mean[0] + mean[1] * own.z.iloc[0], values["exposure_sd", 0]
        )
        expected += special.logsumexp(logs + stats.norm.logpdf(own.w.iloc[0], x[:, 0], 0.7))
    assert ours.sum() == pytest.approx(expected + 40 * np.log(0.01), abs=1e-6)


def test_a_monotone_likelihood_is_flagged():
    with pytest.warns(mm.ConvergenceWarning):
        fit = cox("Surv(time, event) ~ x + z", DATA.assign(x=-DATA.time))
    assert fit.status.startswith("no finite estimate")


def test_an_event_at_time_zero_only_has_to_come_first():
    found, later = (
        cox("Surv(time, event) ~ x + z", DATA.assign(time=DATA.time - k)) for k in (1, 0)
    )
    pd.testing.assert_frame_equal(found.summary(), later.summary())


REFUSALS = {
    "site=2 has no events": (
        f"{LATE} ~ x + strata(site)",
        DATA.assign(event=DATA.event * (DATA.site < 2)),
        {},
    ),
    "constant within each stratum": (f"{LATE} ~ site + strata(site)", DATA, {}),
    "overlaps another row": (f"{LATE} ~ x", DATA.assign(id=DATA.id // 2), {"id": "id"}),
    "both start at 0": ("Surv(time, event) ~ x", split(DATA, 3), {"id": "id"}),
    "comes before the entry": (f"{LATE} ~ x", DATA.assign(entry=DATA.entry + 3), {}),
    "negative time": ("Surv(time, event) ~ x", DATA.assign(time=DATA.time - 2), {}),
    "needs a covariate": ("Surv(time, event) ~ 1", DATA, {}),
    "needs Surv": ("time ~ x", DATA, {}),
    "needs family='cox'": ("Surv(time, event) ~ x + strata(site)", DATA, {"family": "weibull"}),
    "term of its own": ("Surv(time, event) ~ x:strata(site)", DATA, {}),
    "as id=": (f"{LATE} ~ me(w, w2)", split(DATA, 3.5), {}),
    "Make them agree": (
        f"{LATE} ~ me(w, w2) + x",
        split(DATA, 3.5).assign(w=lambda d: d.w + (d.index == 0), x=lambda d: d.entry),
        {"id": "id"},
    ),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_refusals(cause):
    formula, data, arguments = REFUSALS[cause]
    with pytest.raises(mm.InputError, match=cause):
        cox(formula, data, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ml", "bayes"])
@pytest.mark.parametrize("baseline", cohorts.BASELINES)
def test_intervals_cover(baseline, method):
    found = cohorts.coverage(baseline, method, 500)
    assert found["answered"] >= 0.95
    assert 0.92 <= found["covered"] <= 0.98


def case_cohort(rng):
    whole = pd.DataFrame(cohorts.survival("falling", rng, 3000))
    event = whole.event & (whole.time < 0.02)
    whole = whole.assign(
        event=event, time=whole.time.clip(upper=0.02), weight=np.where(event, 1, 8)
    )
    return whole[event | (np.arange(3000) % 8 == 1)]


def test_a_case_cohort_sample_is_tested_with_its_weights():
    call = {"formula": "Surv(time, event) ~ w + z", "family": "cox", "method": "naive"}
    fits = [
        mm.fit(data=case_cohort(np.random.default_rng(seed)), weights="weight", **call)
        for seed in range(40)
    ]
    p_values = [fit.assumptions().p_value[1] for fit in fits]
    assert stats.kstest(p_values, "uniform").pvalue > 0.001
