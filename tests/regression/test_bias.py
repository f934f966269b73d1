"""Bias analysis, against the classical corrections."""

import numpy as np
import pandas as pd
import pytest
from helpers import linear_data
from scipy.optimize import brentq
from scipy.special import logit

import mismeasure as mm

CELLS = np.repeat([[1, 1], [1, 0], [0, 1], [0, 0]], [90, 210, 140, 460], axis=0)
TABLE, DATA = pd.DataFrame(CELLS, columns=["case", "w"]), linear_data(n=5000)
SPECIFICITY, SENSITIVITY = "specificity[w]", "sensitivity[w]"


def corrected(specificity, sensitivity):
    """The corrected table's log odds ratio, with Greenland's (1988) standard error."""
    sizes = np.array([300, 600])
    read, youden = np.array([90, 140]) / sizes, sensitivity + specificity - 1
    true = (read + specificity - 1) / youden
    variance = read * (1 - read) / sizes / (youden * true * (1 - true)) ** 2
    return logit(true[0]) - logit(true[1]), np.sqrt(variance.sum())


def analyse(vary, **arguments):
    return mm.bias_analysis("case ~ mc(w)", TABLE, vary=vary, **{"method": "ml"} | arguments)


def test_a_table_is_corrected_and_tips_where_the_classical_interval_does():
    found = analyse({SPECIFICITY: [1, 0.9, 0.78], SENSITIVITY: [0.8, 0.95]})
    expected = [corrected(*pair) for pair in found.table[[SPECIFICITY, SENSITIVITY]].to_numpy()]
    np.testing.assert_allclose(found.table[["estimate", "sd"]], expected, rtol=1e-3)
    points = [
        brentq(lambda sp, se: np.dot(corrected(sp, se), [1, -1.959964]), 0.78, 0.9, (sensitivity,))
        for sensitivity in (0.8, 0.95)
    ]
    np.testing.assert_allclose(found.tipping[SPECIFICITY], points, atol=5e-5)
    assert found.tipping["includes_null"].all()
    assert f"excludes 0 at specificity[w] = 1, and tips at {points[0]:.3f}" in repr(found)
    assert found.plot().axes[0].get_yscale() == "log"


def test_values_that_cannot_be_show_as_such_and_no_tip_is_said_to_be_none():
    with pytest.warns(mm.ConvergenceWarning, match="3 of 5"):
        found = analyse({SENSITIVITY: [1.2, 1, 0.7, 0.2, 0.03]}, priors={SPECIFICITY: 0.95})
    kinds = found.table["status"].str.split(":").str[0]
    assert list(kinds) == ["impossible", "ok", "ok", "misfit", "impossible"]
    assert list(found.table["estimate"].notna()) == list(kinds == "ok")
    assert found.tipping_point is None
    assert "from sensitivity[w] = 1 to 0.7: it does not tip" in repr(found)
    assert found.plot().axes[0].get_legend().get_title().get_text() == "no tipping point"


def test_both_ends_can_pass_the_null_between_two_values():
    found = mm.bias_analysis(
        "y ~ me(w) + z", DATA, vary={"error_sd[w]": [0, 0.6]}, null=0.5, method="ml"
    )
    (_, slope, _), [squares], *_ = np.linalg.lstsq(DATA.assign(one=1)[["one", "w", "z"]], DATA.y)
    spread = np.var(DATA.w - np.polyval(np.polyfit(DATA.z, DATA.w, 1), DATA.z))
    np.testing.assert_allclose(found.table["estimate"], slope / [1, 1 - 0.36 / spread], rtol=1e-4)
    assert found.table["sd"][0] == pytest.approx(np.sqrt(squares / spread) / 5000, rel=1e-3)
    assert list(found.tipping["includes_null"]) == [True, False]
    assert found.tipping_point == found.tipping["error_sd[w]"].min()
    for end, value in zip(["upper", "lower"], found.tipping["error_sd[w]"], strict=True):
        fit = mm.fit("y ~ me(w) + z", DATA, priors={"error_sd[w]": value}, method="ml")
        assert fit.summary().loc["w", end] == pytest.approx(0.5, abs=1e-4)


@pytest.mark.parametrize(
    ("vary", "arguments", "message"),
    [
        ({"sensitivty[w]": [1, 0.9]}, {}, "Did you mean 'sensitivity"),
        ({SENSITIVITY: [1, 0.9]}, {}, "Nothing identifies"),
        ({SENSITIVITY: [1]}, {}, "two or more values"),
        ({SENSITIVITY: ["high", "low"]}, {}, "one or more numbers"),
        ({}, {}, "one or two keys"),
        ({SENSITIVITY: [1, 0.9], SPECIFICITY: [1]}, {"parameter": "x"}, "one of: Intercept, w"),
    ],
)
def test_a_fault_that_no_value_mends_is_raised(vary, arguments, message):
    with pytest.raises(mm.InputError, match=message):
        analyse(vary, **arguments)


def test_a_posterior_interval_tips_near_the_classical_one_at_any_level():
    level, z = 0.9, 1.644854
    found = analyse(
        {SPECIFICITY: [1, 0.85]}, priors={SENSITIVITY: 0.9}, method="bayes", null=0.12, level=level
    )
    estimate, sd = corrected(found.tipping_point, 0.9)
    assert estimate - z * sd == pytest.approx(0.12, abs=0.15 * sd)
    assert found.tipping["lower"].item() == pytest.approx(0.12, abs=0.01 * sd)
    assert "The 90% interval includes 0.12" in repr(found)


def test_a_reliability_runs_from_none_of_the_error_to_the_classical_correction():
    rng = np.random.default_rng(0)
    w, counts = rng.normal(size=200), rng.integers(1, 5, 200)
    frame = {"w": w, "y": 0.3 * w + rng.normal(size=200), "n": counts}
    vary, naive = {"reliability[w]": [1, 0.7]}, np.polyfit(w, frame["y"], 1, w=counts**0.5)[0]
    found = mm.bias_analysis("y ~ me(w)", frame, vary=vary, counts="n", method="ml")
    np.testing.assert_allclose(found.table["estimate"], [naive, naive / 0.7], rtol=1e-4)
