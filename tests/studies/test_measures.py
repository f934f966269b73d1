"""Performance measures are rsimsum's, and their tables are fit for a paper."""

import numpy as np
import pandas as pd
import pytest

import mismeasure as mm
from mismeasure.studies.performance import measure

# Value and MCSE of the estimates below, from the formulas of rsimsum's R/performance.R, run in R.
RSIMSUM = {
    "mean_estimate": (0.6240163166, np.nan),
    "median_estimate": (0.6365159301, np.nan),
    "mean_variance": (0.0304637969, np.nan),
    "median_variance": (0.02433195836, np.nan),
    "bias": (0.1240163166, 0.0201843056),
    "relative_bias": (0.2480326332, 0.0403686112),
    "empirical_se": (0.1563469589, 0.01439290419),
    "mse": (0.03941701214, 0.005986041525),
    "precision_gain": (85.94897051, 35.03909338),
    "model_se": (0.174538812, 0.008480321904),
    "relative_se_error": (11.6355657, 11.62043953),
    "coverage": (0.75, 0.05590169944),
    "bias_eliminated_coverage": (0.9, 0.03872983346),
    "power": (0.9166666667, 0.03568120161),
}


def estimates_of(analysis, estimate, sd):
    margin = 1.959963984540054 * sd
    columns = {"analysis": analysis, "parameter": "b", "truth": 0.5, "status": "ok", "widened": ""}
    columns |= {"estimate": estimate, "sd": sd, "median": np.nan}
    columns |= {"lower": estimate - margin, "upper": estimate + margin}
    return pd.DataFrame(columns | {"replicate": range(len(estimate))})


def measured(*frames):
    found = measure(pd.concat(frames), reference="a")
    return found[found["analysis"] == "b"].set_index("measure")


def test_every_measure_and_error_is_rsimsums():
    i = np.arange(60)
    first = estimates_of("a", 0.5 + 0.3 * np.sin(i), 0.2)
    own = 0.62 + 0.15 * np.sin(i) + 0.2 * np.cos(2.3 * i) ** 3
    second = estimates_of("b", own, 0.16 + 0.1 * np.sin(1.7 * i))
    found = measured(first, second[::-1]).loc[list(RSIMSUM), ["value", "mcse"]]
    expected = np.array(list(RSIMSUM.values()))
    np.testing.assert_allclose(found.mask(np.isnan(expected)), expected, rtol=1e-8)


def test_the_gain_in_precision_pairs_the_replicates_that_both_fitted():
    estimate = np.random.default_rng(0).normal(size=200)
    first, second = estimates_of("a", estimate, 1.0), estimates_of("b", estimate / 2, 1.0)
    first.loc[abs(estimate) > 1, "status"] = "failed"
    gain = measured(first, second).loc["precision_gain"]
    assert (gain["value"], gain["mcse"]) == pytest.approx((300, 0), abs=1e-5)


def test_the_medians_error_is_that_of_a_normal_samples():
    estimate = np.random.default_rng(0).normal(size=40_000)
    found = measured(estimates_of("b", estimate, 1.0))
    assert found.loc["median_estimate", "mcse"] == pytest.approx(1.2533 / 200, rel=0.15)


def mean(data):
    return {"mu": (np.asarray(data["y"]).mean(), 0.5)}


def halved(data):
    return None if data["y"][0] > 3 else {"mu": (data["y"].mean() / 2, 0.25)}


ODD = "a|b & 50% <c> _d_ $e$ \\f{}"
STUDY = mm.Study(
    simulate=lambda rng, law, sd: {"y": rng.normal(1, sd, 4)},
    scenarios=[{"law": "[plain]", "sd": 1}, {"sd": 2, "law": ODD}],
    analyses={"mean": {"estimator": mean, "level": 0.8}, "my_half": {"estimator": halved}},
    truth={"mu": 1},
)


@pytest.fixture(scope="module")
def result():
    return STUDY.run(400)


def test_listed_scenarios_words_and_levels(result):
    table = result.performance.query("measure == 'coverage' and analysis == 'mean'")
    assert table[["law", "sd"]].to_numpy().tolist() == [["[plain]", 1], [ODD, 2]]
    exact = [0.8, 0.4783]  # P(|Z| < 1.2816), and with half the SE that it needs
    np.testing.assert_array_less((table["value"] - exact).abs(), 4 * table["mcse"])
    assert set(result.estimates["scenario_sd"]) == {1, 2}
    assert set(result.estimates["sd"].dropna()) == {0.5, 0.25}


@pytest.mark.parametrize(
    ("scenarios", "message"),
    [
        ([], "list the scenarios"),
        ([50, 80], "list the scenarios"),
        ([{"n": 1}, {"n": 2, "m": 3}], "same settings"),
        ([{"n": 1}, {"n": 1.0}], "twice"),
        ([{"measure": 1}], "clash"),
    ],
)
def test_scenarios_that_cannot_be_run(scenarios, message):
    with pytest.raises(mm.InputError, match=message):
        mm.Study(simulate=STUDY.simulate, scenarios=scenarios, analyses=STUDY.analyses, truth={})


def test_any_analysis_may_be_the_reference(result):
    def gains(own):
        return own.performance.query("measure == 'precision_gain' and sd == 1")["value"].tolist()

    assert gains(result) == pytest.approx([0, 300])
    assert gains(result.relative_to("my_half")) == pytest.approx([-75, 0])


def test_a_table_rounds_to_the_error_and_counts_what_failed(result):
    cells = result.table(["bias", "coverage"]).cells
    own = result.performance.query("analysis == 'mean' and measure == 'bias'")
    for text, value, error in zip(cells["Bias", "mean"], own["value"], own["mcse"], strict=True):
        assert text == f"{value:z.3f} ({error:.3f})"
    failed = result.estimates.query("status != 'ok'").groupby("scenario_sd").size()
    assert cells["Flagged", "my_half"].astype(int).tolist() == failed.tolist()
    with pytest.raises(mm.InputError, match="not one of bias"):
        result.table("biass")


def test_users_text_stays_text(result):
    header, rule, _, row = result.to_markdown("bias").splitlines()[:4]
    assert row.startswith(r"| a\|b \& 50% \<c\> \_d\_ \$e\$ \\f{} | 2 ")
    assert len({line.replace(r"\|", "").count("|") for line in (header, rule, row)}) == 1
    latex = result.to_latex("bias")
    assert r"law & sd & mean & my\_half & mean & my\_half \\" in latex
    assert "\n{}[plain] & 1 & " in latex
    escaped = r"a\textbar{}b \& 50\% \textless{}c\textgreater{} \_d\_ \$e\$ \textbackslash{}f\{\}"
    assert f"\n{escaped} & 2 & " in latex
    assert "& $-$0.5" in latex


def test_a_nested_loop_plot_has_a_step_for_each_scenario(result):
    top, _ = result.plot("nested", measure="coverage").axes
    steps = [each.get_data().values for each in top.patches if not each.get_fill()]
    expected = result.performance.query("measure == 'coverage'")["value"]
    np.testing.assert_array_equal(np.transpose(steps).ravel(), expected)
    assert [line.get_ydata()[0] for line in top.lines] == [0.8, 0.95]
