"""Competing risks, strata and plots. R's figures are from survival 3.5.3, on `COHORT` as a CSV."""

import numpy as np
import pandas as pd
import pytest

import mismeasure as mm


def cohort(n=200):
    rng = np.random.default_rng(0)
    arm, site, sex = rng.integers(2, size=n), rng.integers(3, size=n), rng.integers(2, size=n)
    latent = rng.exponential([[20], [12], [25]], (3, n)) * [np.ones(n), 1 + arm, 1 + site / 2]
    time = np.ceil(latent.min(axis=0))
    entry = np.floor(time * rng.uniform(size=n) * (rng.uniform(size=n) < 0.5))
    columns = {"time": time, "cause": latent.argmin(axis=0), "entry": entry, "arm": arm}
    return pd.DataFrame(columns | {"site": np.array(list("abc"))[site], "sex": sex})


COHORT = cohort()
WORDED = COHORT.assign(cause=np.array(["alive", "cancer", "heart"])[COHORT.cause])
ARMS, TIMES = "Surv(time, cause) ~ arm", [3, 8, 15]


def test_cumulative_incidence_matches_r():
    # summary(survfit(Surv(time, factor(cause)) ~ arm, conf.int = 0.9), times = c(3, 8, 15))
    found = mm.cumulative_incidence(ARMS, COHORT, level=0.9).summary(TIMES)
    first = [
        [64, 0.1788085510, 0.04201779246, 0.12148556850, 0.2631793908],
        [33, 0.4060347303, 0.05732549260, 0.32189073285, 0.5121744287],
        [10, 0.6625243529, 0.05891387756, 0.57237332224, 0.7668745225],
        [91, 0.1027182161, 0.02937933144, 0.06416966329, 0.1644239876],
        [44, 0.3215651124, 0.05015659843, 0.24879805668, 0.4156146670],
        [21, 0.4608464431, 0.05905315821, 0.37326637077, 0.5689755647],
    ]
    np.testing.assert_allclose(found.xs(1, level="cause").drop(columns="events"), first, rtol=1e-8)
    second = found.xs((2, 15), level=("cause", "time"))[["incidence", "sd"]]
    expected = [[0.13812355576, 0.04141039089], [0.17796379973, 0.04198978844]]
    np.testing.assert_allclose(second, expected, rtol=1e-8)


def test_cumulative_incidence_with_delayed_entry_matches_r():
    # survfit(Surv(entry, time, factor(cause)) ~ 1, id = id). Its SDs are a jackknife's, which
    # equal the delta method's only if everyone enters at once.
    found = mm.cumulative_incidence("Surv(time, cause, entry=entry) ~ 1", COHORT).summary(TIMES)
    chances = [0.1810871467, 0.4154268218, 0.5950054168, 0.09813229868, 0.14613824785, 0.1853584664]
    sds = [0.032345268, 0.041226940, 0.041658457, 0.024874231, 0.029620480, 0.033135135]
    np.testing.assert_allclose(found["incidence"], chances, rtol=1e-8)
    np.testing.assert_allclose(found["sd"], sds, rtol=0.03)


def test_one_cause_is_the_complement_of_kaplan_meier_and_splitting_rows_changes_nothing():
    formula = "Surv(time, cause > 0, entry=entry) ~ arm"
    curve = mm.kaplan_meier(formula, COHORT).table
    found = mm.cumulative_incidence(formula, COHORT).table
    np.testing.assert_allclose(found["incidence"], 1 - curve["survival"])
    np.testing.assert_allclose(found["sd"], curve["sd"].fillna(0), atol=1e-7)
    middle = (COHORT.entry + COHORT.time) / 2
    split = pd.concat([COHORT.assign(time=middle, cause=0), COHORT.assign(entry=middle)])
    pd.testing.assert_frame_equal(mm.cumulative_incidence(formula, split).table, found)


def test_incidence_is_zero_before_any_event_and_unknown_after_follow_up():
    data = {"time": [1, 2, 3, 4, 5, 6], "cause": [1, 2, 0, 1, 2, 0], "arm": list("aaabbc")}
    found = mm.cumulative_incidence(ARMS, data).summary([0.5, 3, 9]).xs(1, level="cause")
    np.testing.assert_allclose(found["incidence"], [0, 1 / 3, np.nan, 0, 0, 0.5, 0, 0, np.nan])


@pytest.mark.parametrize(
    ("labels", "censored"),
    [
        (["alive", "cancer", "heart"], "Alive"),
        (["Censored", "cancer", "heart"], None),
        (["0", "cancer", "heart"], None),
        ([None, "cancer", "heart"], ""),
        ([9, 1, 2], 9),
        ([999, 1, 2], [999, 0]),
    ],
)
def test_each_way_to_mark_censoring_gives_the_same_curves(labels, censored, tmp_path):
    frame = COHORT.assign(cause=[labels[k] for k in COHORT.cause])
    frame.to_csv(tmp_path / "cohort.csv", index=False)
    expected = mm.cumulative_incidence(ARMS, COHORT).table
    for data in (frame, tmp_path / "cohort.csv"):
        found = mm.cumulative_incidence(ARMS, data, censored=censored).table
        assert list(found["cause"].unique()) == labels[1:]
        pd.testing.assert_frame_equal(found.drop(columns="cause"), expected.drop(columns="cause"))


def test_censoring_is_never_guessed():
    with pytest.raises(mm.InputError, match=r"censored=.*'alive', 'cancer', 'heart'"):
        mm.cumulative_incidence(ARMS, WORDED)
    with pytest.raises(mm.InputError, match="'lost' is no value of cause"):
        mm.cumulative_incidence(ARMS, WORDED, censored="lost")
    with pytest.raises(mm.InputError, match="'' for an empty cell"):
        mm.cumulative_incidence(ARMS, COHORT.assign(cause=COHORT.cause.replace(0, np.nan)))
    with pytest.warns(mm.DataWarning, match="No row is censored"):
        mm.cumulative_incidence(ARMS, COHORT.assign(cause=COHORT.cause + 1))
    whole = mm.cumulative_incidence(ARMS, WORDED, censored=[]).summary()
    np.testing.assert_allclose(whole["incidence"].groupby("group").sum(), 1)


def test_the_stratified_log_rank_test_matches_r():
    # survdiff(...)$chisq, and with entry the score test of coxph on times without ties.
    test = mm.log_rank("Surv(time, cause > 0) ~ arm + strata(site)", COHORT)
    assert test[:2] == pytest.approx((2.577049459, 1))
    for strata in ("strata(arm, sex)", "strata(arm) + strata(sex)"):
        test = mm.log_rank(f"Surv(time, cause == 'cancer') ~ site + {strata}", WORDED)
        assert test[:2] == pytest.approx((0.09833298105, 2))
    untied = COHORT.assign(time=COHORT.time + np.arange(200) / 1000)
    test = mm.log_rank("Surv(time, cause > 0, entry=entry) ~ site + strata(arm)", untied)
    assert test.statistic == pytest.approx(2.583399299)


def test_matched_pairs_as_strata_give_the_sign_test():
    times = np.random.default_rng(1).exponential([1, 1.3], (1000, 2))
    pair = [f"pair {k}" for k in np.repeat(range(1000), 2)]
    data = {"time": times.ravel(), "arm": np.tile([0, 1], 1000), "pair": pair}
    wins = np.sum(times[:, 0] < times[:, 1])
    found = mm.log_rank("Surv(time) ~ arm + strata(pair)", data)
    assert found.statistic == pytest.approx((2 * wins - 1000) ** 2 / 1000)


@pytest.mark.parametrize(
    ("function", "right", "message"),
    [
        (mm.log_rank, "arm + site + strata(site)", "in the same stratum"),
        (mm.log_rank, "strata(site)", "two or more groups"),
        (mm.log_rank, "arm + strata(sex + 1)", "must name one or more columns"),
        (mm.kaplan_meier, "strata(site)", "write the column itself"),
    ],
)
def test_strata_that_cannot_serve_are_refused(function, right, message):
    with pytest.raises(mm.InputError, match=message):
        function(f"Surv(time, cause > 0) ~ {right}", COHORT)


def test_intervals_follow_the_level():
    # summary(survfit(Surv(time, cause > 0) ~ 1, conf.int = 0.8), times = 8)
    curve = mm.kaplan_meier("Surv(time, cause > 0) ~ 1", COHORT, level=0.8).table.set_index("time")
    np.testing.assert_allclose(
        curve.loc[8, ["lower", "upper"]].astype(float), [0.4749935680, 0.5764566292]
    )
    [lower] = mm.life_table([50], entering=100, level=0.5)["lower"]
    assert lower == pytest.approx(0.5 * np.exp(-0.67449 * 0.1))


def test_plots_count_those_at_risk():
    [axis] = mm.kaplan_meier("Surv(time, cause > 0) ~ arm", COHORT).plot(times=[0, *TIMES]).axes
    sizes = np.bincount(COHORT.arm)
    counts = ["arm = 0", sizes[0], 64, 33, 10, "arm = 1", sizes[1], 91, 44, 21]
    assert [text.get_text() for text in axis.texts] == ["Number at risk", *map(str, counts)]
    curves = mm.cumulative_incidence(ARMS, WORDED, censored="alive", level=0.9)
    assert [axis.get_title() for axis in curves.plot().axes] == ["cancer", "heart"]
    [axis] = curves.plot("heart", at_risk=False).axes
    assert "90%" in axis.get_ylabel()
    assert not axis.texts
    assert axis.lines[0].get_ydata()[-1] == curves.summary().loc["0", "heart"]["incidence"].item()
