"""Bad input is refused with its cause, before anything is compiled."""

import contextlib

import numpy as np
import pandas as pd
import pytest
from helpers import ROMANN, VALIDATED, encode, linear_data
from hypothesis import given
from hypothesis import strategies as st
from numpyro import distributions

import mismeasure as mm
from mismeasure.posterior.parameters import Slot
from mismeasure.posterior.prior_text import read_prior
from mismeasure.regression.formula.parser import parse_formula

DATA = linear_data().assign(time=lambda d: np.exp(d.y), status=lambda d: d.case + 1)


def with_cell(column, value, row=7):
    frame = DATA.astype({column: object if isinstance(value, str) else float})
    frame.loc[row, column] = value
    return frame


REFUSALS = [
    ("y ~ me(w, reference=xx) + z", DATA, {}, "no column 'xx'. Did you mean 'x'"),
    (VALIDATED, with_cell("w", "high"), {}, "'w' has 'high' in row 7"),
    (VALIDATED, with_cell("z", "refused"), {}, r"'z' has 'refused' in row 7.*C\(z\)"),
    (VALIDATED, with_cell("y", "<0.5"), {}, "'y' has '<0.5' in row 7"),
    (VALIDATED, with_cell("z", np.inf), {}, "row 7, z is infinite"),
    ("y ~ log(z)", DATA, {}, r"row \d+, log\(z\) is not finite"),
    ("y ~ me(log(w), sd=1)", DATA, {}, r"row \d+, log\(w\) is nan"),
    ("y ~ site", with_cell("site", "A"), {}, "only in case"),
    ("status ~ z", DATA, {"family": "binomial"}, r"must be binary.*I\(status == 2\)"),
    ("status ~ z", DATA, {}, "may be binary or not"),
    ("site ~ z", DATA, {}, "must be binary"),
    ("y ~ z", DATA, {"family": "poisson"}, "must be a count"),
    ("case ~ z", DATA, {"family": "logistic"}, "binomial"),
    ("case ~ z", DATA.assign(case=0), {}, "case is constant"),
    (
        "y ~ z + twice",
        DATA.assign(twice=2 * DATA.z + 1),
        {},
        "'twice' is collinear with 'Intercept', 'z'",
    ),
    ("y ~ z + one", DATA.assign(one=7), {}, "'one' is constant"),
    ("y ~ site", DATA.assign(site="a"), {}, "'site' is constant"),
    ("y ~ me(w, sd=0.1)", DATA.assign(w=3.0), {}, "'w' is constant"),
    ("y ~ z + copy", DATA.assign(copy=DATA.y), {}, "exact linear function"),
    (VALIDATED, DATA[:3], {}, "Too few rows: 3"),
    (VALIDATED, DATA[:0], {}, "no rows"),
    (VALIDATED, DATA.assign(z=np.nan), {}, "Every row has a missing value, in z"),
    ("y ~ me(w) + z", DATA, {}, "Nothing identifies"),
    ("y ~ me(w) + z", DATA, {"priors": ROMANN}, "Nothing identifies"),
    ("y ~ me(w) + z", DATA, {"priors": {"error_sd[w]": "flat"}}, "Nothing identifies"),
    ("y ~ me(w)", DATA, {"priors": {"error_sd[w]": "HalfNormal(1)"}, "method": "ml"}, "a number"),
    (VALIDATED, DATA.assign(x=np.nan), {}, "Nothing identifies"),
    ("y ~ me(w, w2)", DATA.assign(w2=DATA.w), {}, "never differ"),
    ("y ~ me(w, sd=3) + z", DATA, {}, "more than its readings allow.*berkson"),
    (
        "y ~ me(w) + z",
        DATA,
        {"priors": {"error_var[w]": "InverseGamma(50, 500)"}},
        "more than its readings",
    ),
    ("y ~ me(w, sd=-1)", DATA, {}, "0 or more"),
    ("y ~ me(w, 0.5)", DATA, {}, "sd="),
    ("y ~ me(w, se=0.5)", DATA, {}, "unexpected keyword argument 'se'"),
    ("y ~ me(w, sd=1)**2", DATA, {}, r"I\("),
    ("y ~ me(w, sd=0.1) + w", DATA, {}, "both a mismeasured term and a plain one"),
    ("y ~ me(w, sd=0.1) * me(w2, sd=0.1) * me(z, sd=0.1)", DATA, {}, "three me"),
    (
        "y ~ me(time, sd=0.1, error='multiplicative') + I(me(w2, sd=0.1)**2)",
        DATA,
        {},
        "multiplicative",
    ),
    ("y ~ me(w, sd=0.1, lod=0) + me(w2, sd=0.1, lod=0)", DATA, {}, "detection limit"),
    ("y ~ me(w, sd=0.1, error='multiplicative')", DATA, {}, "not positive"),
    ("y ~ me(w, w2, error='calibrated')", DATA, {}, "needs reference="),
    ("y ~ log(me(time, sd=0.1))", DATA, {}, "finite, and continuous"),
    ("y ~ mc(case)", DATA, {}, "Nothing identifies how often"),
    ("y ~ mc(case, sensitivity=0.4, specificity=0.5)", DATA, {}, "more than 1"),
    ("y ~ (z", DATA, {}, "Cannot read the formula"),
    ("z + y", DATA, {}, "outcome ~ terms"),
    ("Surv(time, status) ~ z", DATA, {}, "status == 2"),
    ("Surv(time, case) ~ z", with_cell("time", -1), {}, "row 7.*positive"),
    (
        "Interval(time, upper) ~ z",
        with_cell("time", 99).assign(upper=DATA.time),
        {},
        "row 7.*above the upper",
    ),
    (
        "Surv(time, case, entry=start) ~ z",
        DATA.assign(start=0.2),
        {},
        r"row \d+, the exit.*before the entry",
    ),
    (
        "Surv(time, case) ~ z",
        DATA,
        {"family": "lognormal", "effects": "hazard"},
        "no hazard ratios",
    ),
    (VALIDATED, DATA, {"priors": {"error_sd[x]": 1}}, r"Did you mean 'error_sd\[w\]'"),
    (VALIDATED, DATA, {"priors": {"sigma": 1, "sigma2": 1}}, "one parameter"),
    (VALIDATED, DATA, {"priors": {"sigma": -1}}, "no value"),
    (VALIDATED, DATA, {"priors": {"z": "Normal(0, -1)"}}, "Cannot read the prior"),
    (VALIDATED, DATA, {"priors": {"z": "Normal(0, len('ab'))"}}, "not a plain number"),
    (VALIDATED, DATA, {"priors": {"z": distributions.Poisson(2.0)}}, "continuous"),
    (VALIDATED, DATA, {"method": "mle"}, "not one of"),
    (VALIDATED, DATA, {"ess": 0}, "ess must be"),
    (VALIDATED, DATA, {"method": "simex", "options": {"B": 5}}, "copies"),
    (VALIDATED, DATA, {"method": "simex", "options": {"zeta": [1]}}, "zeta needs"),
    ("Surv(time, case) ~ z", DATA, {"sampler": "gibbs"}, "Use auto, nuts"),
    (VALIDATED, {"y": [1, 2], "w": [1], "x": [1], "z": [1]}, {}, "one length"),
    ("y ~ name", DATA.assign(name=[f"p{i}" for i in range(250)]), {}, "250 categories"),
]


@pytest.mark.parametrize(
    ("formula", "data", "arguments", "message"), REFUSALS, ids=[r[3][:30] for r in REFUSALS]
)
def test_refusals(formula, data, arguments, message):
    with pytest.raises(mm.InputError, match=message):
        mm.fit(formula, data, **arguments)


@pytest.mark.parametrize(
    ("formula", "names"),
    [
        ("y ~ z + me(w, w2) + site", ["Intercept", "z", "w", "site[T.b]", "site[T.c]"]),
        ("y ~ 0 + me(w - 1, w2 - 1) + C(case)", ["w - 1", "C(case)[0]", "C(case)[1]"]),
        ("y ~ me(CT.Mean, `second reading`) * z", ["Intercept", "CT.Mean", "z", "CT.Mean:z"]),
        (
            "y ~ me(w, w2, name='sbp') + I(me(w, w2, name='sbp')**2)",
            ["Intercept", "sbp", "I(sbp ** 2)"],
        ),
        ("y ~ bs(me(w, w2), df=3)", ["Intercept", *(f"bs(w, df=3)[{k}]" for k in (1, 2, 3))]),
    ],
)
def test_coefficient_names(formula, names):
    frame = DATA.assign(**{"CT.Mean": DATA.w, "second reading": DATA.w2})
    assert encode(formula, frame).parameters([Slot("coefficients")]) == names


def test_a_specific_prior_beats_its_group_and_a_number_fixes():
    problem = encode(
        VALIDATED, DATA, priors={"z": 0.25, "coefficients": "Normal(0, 1)", "sigma2": 4}
    )
    assert problem.parameters([Slot("coefficients"), Slot("sigma")]) == ["Intercept", "w"]
    assert problem.whole.priors.limits[Slot("sigma")].lower == [2]


def test_the_frame_that_was_passed_is_left_alone():
    frame = with_cell("z", "NA", row=70)
    before = frame.copy()
    assert encode(VALIDATED, frame).notes == ["Dropped 1 of 250 rows for missing values in z."]
    pd.testing.assert_frame_equal(frame, before)


PIECES = [
    "y",
    "~",
    "me(",
    "mc(",
    "Surv(",
    "offset(",
    "w",
    "z",
    ")",
    ",",
    "+",
    "*",
    ":",
    "**",
    "2",
    "sd=",
    "`",
    "'",
    "-",
    "I(",
]


@given(st.lists(st.sampled_from(PIECES), max_size=9))
def test_any_formula_is_read_or_refused(pieces):
    with contextlib.suppress(mm.InputError):
        assert "y" in parse_formula("y ~ " + " ".join(pieces)).columns


@given(st.floats(-1e9, 1e9), st.floats(1e-9, 1e9))
def test_a_prior_in_text_keeps_every_digit(mean, sd):
    prior = read_prior("z", f"Normal({mean!r}, scale={sd!r})")
    assert (prior.loc, prior.scale) == (mean, sd)
