"""Data simulated from a fit give that fit back."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from helpers import VALIDATED, linear_data

import mismeasure as mm


def pilot(n=1500):
    data, rng = linear_data(n, m=n // 4), np.random.default_rng(1)
    truth, early = data["truth"], np.arange(n) < n // 3
    time, leaving = np.exp(0.4 * truth) * rng.weibull(1.5, n), rng.uniform(0.2, 2.5, n)
    smokes = rng.random(n) < 0.4
    wrong = rng.random(n) < np.where(data["case"], 0.25, 0.08)
    skewed = rng.gamma(2, size=n)
    return data.assign(
        arm=pd.Categorical(data["site"], ["c", "a", "b"]),
        time=np.minimum(time, leaving),
        died=time <= leaving,
        entry=rng.uniform(0, 0.1, n) * np.minimum(time, leaving),
        count=rng.poisson(leaving * np.exp(0.4 * truth)),
        years=leaving,
        said=np.where(wrong, ~smokes, smokes),
        smokes=np.where(early, smokes, np.nan),
        biased=1 + 0.6 * data["w"] + 0.3 * data["z"],
        later=data["w2"] + 0.4,
        floored=data["y"].clip(-0.5),
        below=data["y"] <= -0.5,
        clipped=data["w"].clip(-0.7),
        outside=data["y"].where(data["x"].isna()),
        grade=np.digitize(truth + rng.logistic(size=n), [-1, 1]),
        place=data["site"].where(rng.random(n) < 0.6),
        guess=data["site"].where(rng.random(n) < 0.7, rng.choice(["a", "b", "c"], n)),
        tries=5,
        hits=rng.binomial(5, 1 / (1 + np.exp(-truth))),
        s1=skewed + rng.normal(0, 0.5, n),
        s2=skewed + rng.normal(0, 0.5, n),
    )


DATA = pilot()


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("formula", "arguments"),
    [
        (VALIDATED, {}),
        slow("y ~ me(w, later, shifts=True) * z + arm", {"exposure": "~ z"}),
        slow("outside ~ me(biased, reference=x, error='calibrated') + z", {}),
        slow("y ~ me(w, sd=0.5, error='berkson') + C(site)", {"priors": {"sigma": 1.1}}),
        slow("y ~ me(exp(w), exp(w2), error='multiplicative', name='e')", {}),
        slow("y ~ me(clipped, sd=0.5, lod=-0.7) + I(me(clipped, sd=0.5, lod=-0.7)**2)", {}),
        slow("y ~ me(s1, s2, distribution='mixture')", {}),
        slow("y ~ me(w, w2, by=site) + me(z, sd=0.3)", {}),
        slow("case ~ mc(said, reference=smokes, by=case) + z", {}),
        slow("count ~ me(w, w2) + offset(log(years))", {"family": "poisson"}),
        slow("Surv(time, died, entry=entry) ~ me(w, w2)", {"effects": "hazard"}),
        slow("Censored(floored, left=below) ~ z", {"family": "gaussian"}),
        slow("Surv(time, died) ~ me(w, w2) + strata(site)", {"family": "cox"}),
        slow("grade ~ mi(x) + mi(place)", {"family": "ordinal"}),
        slow("Binomial(hits, tries) ~ me(w, reliability=0.8)", {}),
        slow("mc(said, reference=smokes) ~ z", {}),
        slow("me(w, w2) ~ mc(guess, reference=place)", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*serve only to validate")
def test_a_large_simulated_data_set_gives_back_every_parameter(formula, arguments):
    fit = mm.fit(formula, DATA, method="ml", as_written=True, **arguments)
    study = fit.as_study()
    data = pd.concat([study.data(i) for i in range(4)], ignore_index=True)
    analysis = study.analyses["ml"](**{name: x for name, [x] in study.scenarios.items()})
    again, first = mm.fit(data=data, **analysis).summary(), fit.summary()
    np.testing.assert_array_less(abs(again["estimate"] - first["estimate"].array), 4 * again["sd"])
    # Four times the rows, censored, validated and replicated alike, halve the SDs.
    slopes = again.index.isin(study.truth)
    np.testing.assert_allclose(2 * again["sd"][slopes], first["sd"][slopes], rtol=0.15)
    assert sorted(study.truth.values()) == pytest.approx(sorted(first["estimate"][slopes]))


@pytest.fixture(scope="module")
def fit():
    return mm.fit(VALIDATED, DATA, method="ml", as_written=True)


def test_settings_count_rows_and_may_add_replicates(fit):
    study = fit.as_study()
    assert study.scenarios == {"n": [1500], "validated": [375], "replicated": [0]}
    scenarios = [
        {"n": 90, "validated": 7, "replicated": 30},
        {"n": 9, "validated": 20, "replicated": 0},
    ]
    study = dataclasses.replace(study, scenarios=scenarios)
    assert study.data(0, scenarios[0]).count().to_dict() == dict(y=90, z=90, w=90, w_2=30, x=7)  # noqa: C408
    assert study.data(0, scenarios[1]).count().to_dict() == dict.fromkeys("yzwx", 9)
    assert "me(w, w_2, reference=x" in study.analyses["ml"](**scenarios[0])["formula"]
    only_n = dataclasses.replace(study, scenarios={"n": [100]})
    assert only_n.data(0)["x"].count() == 25


def test_a_smaller_effect_keeps_the_mean(fit):
    study = dataclasses.replace(fit.as_study({"w": -1.0}), scenarios={"n": [40_000]})
    data = study.data(0)
    slopes = np.linalg.lstsq(data.dropna().assign(one=1)[["x", "z", "one"]], data.dropna()["y"])[0]
    assert (study.truth["w"], slopes[0]) == pytest.approx((-1, -1), abs=0.06)
    assert data["y"].mean() == pytest.approx(DATA["y"].mean(), abs=0.04)


def test_what_cannot_be_simulated_is_named(fit):
    with pytest.raises(mm.InputError, match="no full model"):
        mm.fit(VALIDATED, DATA, method="naive").as_study()
    with pytest.raises(mm.InputError, match="cannot simulate rows that were fitted with counts="):
        mm.fit("y ~ z", DATA, method="naive", counts="tries").as_study()
    with pytest.raises(mm.InputError, match="coefficient='ww'"):
        fit.as_study({"ww": 1})
    with pytest.raises(mm.InputError, match="setting='size'"):
        mm.plan(fit.as_study(), "w", {"size": (10, 100)}, power=0.8)


@pytest.mark.slow
def test_framingham_trades_people_against_replicates(shared):
    fit = mm.fit(
        "FIRSTCHD ~ me(log((SBP21 + SBP22)/2 - 50), log((SBP31 + SBP32)/2 - 50), name='sbp') + AGE",
        shared / "data" / "public" / "framingham_1615.csv",
    )
    vary, study = {"n": (200, 5000), "replicated": (10, 5000)}, fit.as_study()
    cheap, dear = (
        mm.plan(study, "sbp", vary, lambda n, replicated, c=c: n + c * replicated, power=0.8).design
        for c in (0.02, 5)
    )
    assert cheap["n"] < dear["n"]
    assert cheap["replicated"] > 2 * dear["replicated"]
