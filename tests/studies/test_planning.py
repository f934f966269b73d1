"""Plans find the designs that exact formulas give."""

import json

import numpy as np
import pytest
from scipy import stats
from test_own_code import NAIVE, least_squares

import mismeasure as mm
from mismeasure.cli import main

EXACT_N = 130  # the t test's power, averaged over the design's χ²(n − 1), is then 0.80


def line(rng, n):
    z = rng.normal(size=n)
    return {"y": 0.25 * z + rng.normal(size=n), "z": z}


def arms(rng, treated, controls=10**6, effect=0.5):
    """The difference of two means, and its SE."""
    sd = np.sqrt(1 / treated + 1 / controls)
    return {"gap": [rng.normal(effect, sd)], "sd": [sd], "luck": [rng.random()]}


def gap(data):
    return {"gap": (float(data["gap"][0]), data["sd"][0])}


def fragile(data):
    return None if data["luck"][0] < 0.3 else gap(data)


ARMS = mm.Study(
    simulate=arms,
    analyses={"gap": {"estimator": gap}, "fragile": {"estimator": fragile}},
    truth={"gap": 0.5},
)


def power_of(treated, controls):
    return stats.norm.cdf(0.5 / np.sqrt(1 / treated + 1 / controls) - 1.96)


@pytest.mark.parametrize(
    "analysis", [{"estimator": least_squares}, pytest.param(NAIVE, marks=pytest.mark.slow)]
)
def test_the_size_for_a_slope(analysis):
    spreads = stats.chi2.ppf((np.arange(400) + 0.5) / 400, EXACT_N - 1)
    critical = stats.t.ppf(0.975, EXACT_N - 2)
    exact = stats.nct.sf(critical, EXACT_N - 2, 0.25 * spreads**0.5).mean()
    assert exact == pytest.approx(0.8, abs=0.003)
    study = mm.Study(
        simulate=line, scenarios={"n": [50]}, analyses={"a": analysis}, truth={"z": 0.25}
    )
    found = mm.plan(study, parameter="z", vary={"n": (20, 2000)}, power=0.8)
    assert found.design["n"] == pytest.approx(EXACT_N, rel=0.1)
    assert found.achieved == pytest.approx(0.8, abs=4 * found.mcse)
    near = found.tried["n"].between(EXACT_N / 1.5, EXACT_N * 1.5)
    assert found.tried["replicates"][near].sum() > 0.8 * found.tried["replicates"].sum()
    assert len(found.tried) <= 8


def test_a_cost_trades_one_setting_against_another():
    found = mm.plan(
        ARMS,
        vary={"treated": (5, 2000), "controls": (5, 2000)},
        cost=lambda treated, controls: 9 * treated + controls,
        analysis="gap",
        power=0.8,
    )
    # Arms in the ratio of the roots of their costs need 16 (2.8 / 0.5)² in all.
    assert found.cost == pytest.approx(502.3, rel=0.1)
    assert power_of(**found.design) == pytest.approx(0.8, abs=0.035)
    assert len(found.plot().axes) == 3


def test_a_width_in_steps_with_a_setting_held():
    vary, given = {"treated": range(10, 1000, 10)}, {"controls": 400}
    found = mm.plan(ARMS, vary=vary, given=given, analysis="gap", width=0.5, replicates=50)
    assert found.design == {"treated": 80}  # 73 would do
    assert found.achieved == pytest.approx(3.91993 * (1 / 80 + 1 / 400) ** 0.5, rel=1e-5)


def test_a_flagged_fit_is_a_miss():
    given = {"vary": {"treated": (5, 2000)}, "analysis": "fragile", "replicates": 400}
    found = mm.plan(ARMS, power=0.35, **given)
    assert 0.7 * power_of(found.design["treated"], 10**6) == pytest.approx(0.35, abs=0.06)
    assert found.n_failed == pytest.approx(120, abs=37)
    with pytest.raises(mm.InputError, match=r"cannot be reached.*flagged.*returned None"):
        mm.plan(ARMS, power=0.85, **given)


def test_targets_beyond_either_end_of_the_range():
    given = {"analysis": "gap", "power": 0.8, "replicates": 200}
    with pytest.raises(mm.InputError, match=r"cannot be reached.*treated = 15"):
        mm.plan(ARMS, vary={"treated": (5, 15)}, **given)
    assert mm.plan(ARMS, vary={"treated": (60, 900)}, **given).design == {"treated": 60}


def test_a_size_below_which_every_fit_is_refused():
    def choosy(data):
        return gap(data) if data["sd"][0] < 300**-0.5 else None

    study = mm.Study(simulate=arms, analyses={"a": {"estimator": choosy}}, truth={"gap": 0.5})
    found = mm.plan(study, vary={"treated": (5, 2000)}, power=0.8, replicates=100)
    assert 300 <= found.design["treated"] <= 330


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"power": 80}, "between 0 and 1"),
        ({"width": 1}, "one target"),
        ({"power": None}, "one target"),
        ({"analysis": None}, "Name one"),
        ({"parameter": "gaps"}, "nearest is 'gap'"),
        ({"vary": {"treated": (50, 5)}}, "least and the greatest"),
        ({"vary": {}}, "range of 1 to"),
        ({"vary": {"treatd": (5, 50)}}, "treatd"),
        ({"cost": lambda people: people}, "people"),
        ({"cost": lambda treated: np.inf}, "finite cost"),
    ],
)
def test_bad_input(change, message):
    given = {"vary": {"treated": (5, 50)}, "analysis": "gap", "power": 0.8}
    with pytest.raises(mm.InputError, match=message):
        mm.plan(ARMS, **given | change)


def test_the_commands(capsys, tmp_path):
    asked = ["plan", f"{__file__}:ARMS", "--analysis", "gap", "--vary", "treated=5,500"]
    asked += ["--width", "0.5", "--replicates", "50", "--format", "json"]
    assert main([*asked, "--cost", "3 * treated", "--plot", str(tmp_path / "plan.png")]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["design"], found["cost"]) == ({"treated": 62}, 186)
    assert (tmp_path / "plan.png").exists()
    assert main([*asked, "--cost", "3 * n"]) == 2
    assert "--cost names 'n'" in capsys.readouterr().err
    asked = ["study", f"{__file__.replace('planning', 'measures')}:STUDY", "--replicates", "20"]
    assert main([*asked, "--format", "latex", "--measure", "mse"]) == 0
    assert r"\multicolumn{2}{c}{MSE}" in capsys.readouterr().out
