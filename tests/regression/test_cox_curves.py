"""Curves from the partial likelihood, against R's survival package and the truth."""

import numpy as np
import pandas as pd
import pytest

import mismeasure as mm

PROFILES = {"z": [1, -0.5], "site": [1, 3]}
FORMULA = "Surv(time, event, entry=entry) ~ z + strata(site)"


def cohort(n=300):
    """With ties, strata and delayed entry."""
    rng = np.random.default_rng(5)
    z, site, entry = rng.normal(size=n).round(2), rng.integers(1, 4, n), rng.integers(0, 3, n)
    time, end = np.ceil(rng.exponential(4 * site * np.exp(-0.6 * z))), rng.integers(1, 14, n)
    times = {"entry": entry, "time": entry + np.minimum(time, end), "event": 1 * (time <= end)}
    return pd.DataFrame({"z": z, "site": site} | times)


DATA = cohort()


@pytest.fixture(scope="module")
def fit():
    return mm.fit(FORMULA, DATA, method="ml", as_written=True)


def test_curves_and_their_errors_are_those_of_survfit(fit):
    found = fit.survival(PROFILES, [2, 5, 9])
    survival = [0.4582504911, 0.1440625415, 0.0313146228, 0.800234568, 0.66708356, 0.52392205]
    errors = [0.0756235138, 0.0399800855, 0.0217973575, 0.0574034984, 0.059064384, 0.0653496373]
    np.testing.assert_allclose(found["estimate"], survival, rtol=1e-6)
    # The bands are R's log-log ones. From 2,000 pairs of draws, their width is good to 2.2%.
    sd = np.array(errors) / survival / -np.log(survival)
    width = np.log(np.log(found["lower"]) / np.log(found["upper"]))
    np.testing.assert_allclose(width, 2 * 1.96 * sd, rtol=0.07)


def test_quantiles_and_restricted_means_are_those_of_survfit(fit):
    found = fit.quantile(PROFILES, [0.2, 0.5])
    np.testing.assert_allclose(found["estimate"], [1, 2, 3, 10])
    np.testing.assert_allclose(found["lower"], [1, 2, 1, 6])
    np.testing.assert_allclose(found["upper"], [2, 3, 4, np.nan])
    np.testing.assert_allclose(fit.predict(PROFILES)["estimate"], [2, 10])
    np.testing.assert_allclose(fit.mean(PROFILES, 9)["estimate"], [3.041711766, 6.54669697], 1e-6)


def test_nothing_is_invented_beyond_the_follow_up(fit):
    found = fit.survival(PROFILES, [0, 14])["estimate"]  # the sites end at 13 and 15
    assert list(found.isna()) == [False, True, False, False]
    assert found[0] == 1
    assert fit.quantile(PROFILES, 0.99)["estimate"].isna()[1]
    with pytest.raises(mm.InputError, match="stratum site=1 ends at 13"):
        fit.contrast({"z": 1}, {"z": 0}, horizon=14)
    with pytest.raises(mm.InputError, match="give horizon="):
        fit.mean()
    with pytest.raises(mm.InputError, match="no hazard"):
        fit.hazard()


def test_a_contrast_averages_each_rows_own_stratum(fit):
    usual = fit.survival(times=5)
    assert list(usual["site"]) == [1, 2, 3]
    sites = fit.survival({"z": 1, "site": [1, 2, 3]}, 5)
    risk = 1 - sites["estimate"] @ DATA.site.value_counts(normalize=True).sort_index().to_numpy()
    found = fit.contrast({"z": 1}, {"z": 1, "site": 2}, horizon=5)
    np.testing.assert_allclose(found["estimate"][:2], [risk, 1 - sites["estimate"][1]])
    assert found["sd"]["against"] == pytest.approx(sites["sd"][1])


def test_a_person_counts_once_however_their_follow_up_is_split():
    people = DATA.assign(id=DATA.index)
    long = people[people.time > people.entry + 1]
    first, later = long.assign(time=long.entry + 1, event=0), long.assign(entry=long.entry + 1)
    split = pd.concat([later.assign(z=later.z + 1), people.drop(long.index), first])
    fit = mm.fit(FORMULA, split, method="ml", id="id", as_written=True)
    sites = fit.survival({"z": 0, "site": [1, 2, 3]}, 5)["estimate"].to_numpy()
    risks = 1 - sites[DATA.site - 1] ** np.exp(fit.summary()["estimate"]["z"] * DATA.z)
    assert fit.contrast({}, {"z": 0}, 5)["estimate"]["group"] == pytest.approx(risks.mean())


def test_copies_of_a_row_in_one_cluster_add_no_precision():
    rng, n = np.random.default_rng(2), 800
    z = rng.normal(size=n)
    time = rng.exponential(np.exp(-0.5 * z))
    once = pd.DataFrame({"z": z, "time": time.clip(max=2), "event": time < 2, "id": range(n)})
    plain, robust = (
        mm.fit("Surv(time, event) ~ z", frame, family="cox", method="naive", as_written=True, **own)
        for frame, own in ((once, {}), (pd.concat([once] * 4), {"cluster": "id"}))
    )
    sds = [each.survival({"z": [0, 1.5]}, [0.2, 1])["sd"] for each in (plain, robust)]
    np.testing.assert_allclose(*sds, rtol=0.12)  # ignoring the clusters would halve them


@pytest.mark.parametrize("method", ["calibration", "simex"])
@pytest.mark.slow
def test_a_corrected_baseline_is_that_of_the_true_values(method):
    """Events are rare, as calibration needs. From E(x) alone, the hazard would be 12% too high."""
    rng, n = np.random.default_rng(4), 30_000
    x = rng.normal(size=n)
    time, w = rng.exponential(10 * np.exp(-0.8 * x)), x + 0.75 * rng.normal(size=n)
    frame = {"w": w, "time": time.clip(max=1), "event": time < 1}
    options = {"copies": 2} if method == "simex" else None
    formula = "Surv(time, event) ~ me(w, sd=0.75)"
    fit = mm.fit(formula, frame, family="cox", method=method, options=options, as_written=True)
    whole = fit.contrast({}, {"w": 0}, 0.5)
    assert whole["estimate"]["group"] == pytest.approx(np.mean(time < 0.5), rel=0.03)
    if method == "calibration":
        assert abs(whole["estimate"]["against"] - (1 - np.exp(-0.05))) < 3 * whole["sd"]["against"]
