"""What a formula's expressions name, and what they keep from the fitted rows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mismeasure as mm
from mismeasure.formulas.expressions import Expression
from mismeasure.formulas.grammar import expression_of, read_formula
from mismeasure.tables.table import Table

rng = np.random.default_rng(0)
x, z = rng.normal(1, 1, (2, 200))
DATA = pd.DataFrame(
    {
        "y": x + z + rng.normal(size=200),
        "w": x + rng.normal(0, 0.5, 200),
        "z": z,
        "dose": rng.choice([0.1, 0.3, 2.5], 200),
    }
)


def expression(text):
    return expression_of(read_formula(f"0 + {text}")[0].factors[0])


@pytest.mark.parametrize(
    "text",
    [
        "scale(w)",
        "center(log(w + 9))",
        "I(w - w.mean())",
        "I((w - np.mean(w)) / np.std(w))",
        "I(w / w[w > 0].median())",
        "I(w - w[0])",
        "I(w > np.quantile(w, 0.3))",
        "np.digitize(w, np.quantile(w, [0.2, 0.7]))",
        "I(poly(w, 2)[:, 1])",
        "I(scale(w - z.max()).clip(-1, 1))",
    ],
)
def test_new_rows_get_what_the_fitted_ones_taught(text):
    term, fitted = expression(text), Table(DATA, ["w", "z"])
    whole = term.numbers(fitted)
    assert term.learns
    for rows in ([3], [5, 6], list(range(200))[::-1]):
        new = Table(DATA.iloc[rows], ["w", "z"], learnt=fitted.learnt)
        np.testing.assert_allclose(term.numbers(new), whole[rows], rtol=1e-12)


@pytest.mark.parametrize(
    "text",
    ["w", "C(dose, contr.treatment(0.3))", "I(np.hypot(w, z) > np.mean([1, 2]))", "w.clip(0)"],
)
def test_elementwise_expressions_learn_nothing(text):
    assert not expression(text).learns


def test_prediction_keeps_the_fits_transforms():
    formula = "y ~ me(scale(w), sd=0.4) + I(z - z.mean()) + offset(center(dose))"
    fit = mm.fit(formula, DATA, method="naive")
    pd.testing.assert_frame_equal(fit.predict(DATA[:2]), fit.predict(DATA)[:2], rtol=0.02)
    by_hand = DATA.assign(
        w=(DATA.w - DATA.w.mean()) / DATA.w.std(), z=z - z.mean(), dose=DATA.dose - DATA.dose.mean()
    )
    plain = mm.fit("y ~ me(w, sd=0.4) + z + offset(dose)", by_hand, method="naive")
    pd.testing.assert_frame_equal(fit.predict(DATA[:2]), plain.predict(by_hand[:2]))


@pytest.mark.parametrize("term", ["z.rank()", "me(w.rank(), sd=1)", "np.cumsum(z)"])
def test_what_only_the_fitted_rows_have_is_not_predicted(term):
    fit = mm.fit(f"y ~ {term}", DATA, method="naive")
    assert len(fit.predict(DATA)) == 200
    with pytest.raises(mm.InputError, match=r"(rank|cumsum)\(z?\) may depend on the other rows"):
        fit.predict(DATA[:2])


@pytest.mark.parametrize("term", ["C(dose)", "C(2 * dose)", "C(np.round(dose), contr.sum)"])
def test_a_level_that_was_never_seen_is_refused(term):
    fit = mm.fit(f"y ~ {term}", DATA, method="naive")
    assert len(fit.predict({"dose": [2.5]})) == 1
    with pytest.raises(mm.InputError, match=r"has the category \d+\.0, which the fit has not seen"):
        fit.predict({"dose": [0.3, 7.0]})


def test_a_value_outside_the_declared_levels_is_refused():
    with pytest.raises(mm.InputError, match=r"has the category 2\.5"):
        mm.fit("y ~ C(dose, levels=[0.1, 0.3])", DATA, method="naive")


def test_dotted_names_work_in_every_term():
    data = DATA.assign(w2=x, e=1.0, s=0.1)
    formula = "Censored({y}, right={y} > 3) ~ me({w2}, {w}) + exp({z}) + C({dose}) + offset({s})"
    names = {"y": "y.1", "w": "sbp.1", "w2": "sbp.10", "z": "age.in.y", "dose": "dose..mg."}
    names["s"] = "int.rate"
    arguments = {"family": "gaussian", "method": "naive", "as_written": True}
    dotted = mm.fit(formula.format(**names), data.rename(columns=names), **arguments).summary()
    plain = mm.fit(formula.format(**{name: name for name in names}), data, **arguments).summary()
    assert "sbp.10" in dotted.index
    np.testing.assert_array_equal(dotted["estimate"], plain["estimate"])


@given(st.lists(st.from_regex(r"\.?[a-c]\w?\.[a-c0-9._]{0,4}", fullmatch=True), min_size=1))
def test_any_of_rs_names_is_a_column(names):
    names = [name for name in names if name.isascii()] or ["a.1"]
    term = expression(f"f({', '.join(names)}, 1.e3, 'a.1', {names[0]}.mean(), np.pi)")
    assert isinstance(term, Expression)
    assert term.columns == list(dict.fromkeys(names))


def test_exp10_is_a_power_of_ten():
    assert expression("exp10(w)").numbers(Table({"w": [2, -1]}, ["w"])).tolist() == [100, 0.1]
