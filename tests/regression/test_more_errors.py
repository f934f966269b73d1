"""Error in outcomes, categories and stated accuracies, as a user meets them."""

import numpy as np
import pandas as pd
import pytest
from helpers import encode
from scipy.special import expit

import mismeasure as mm

ROWS, ORDINAL = 2000, {"family": "ordinal"}
WORDS = {1: "never", 2: "former", 3: "current"}


def simulated():
    rng = np.random.default_rng(0)
    z, noise, other, chance, second = *rng.normal(size=(3, ROWS)), *rng.random((2, ROWS))
    x, c, validated = rng.normal(0.7 * z), rng.integers(1, 4, ROWS), np.arange(ROWS) < 600
    y, ill, arm = rng.normal(0.5 * x), chance < expit(z), 1.0 * (other > 0)
    se, latent = rng.uniform(0.7, 0.95, ROWS), rng.logistic(size=ROWS)
    return pd.DataFrame(
        {
            **{"z": z, "y": y, "arm": arm, "se": se, "w": x + noise, "w2": rng.normal(x)},
            "y_true": np.where(validated, y, np.nan),
            "told": rng.normal(0.8 * y + 0.5 * arm, 0.5),
            "c": np.where(second < 0.8, c, rng.integers(1, 4, ROWS)),
            "c_true": np.where(validated, c, np.nan),
            "ill": np.where(validated, ill, np.nan),
            "seen": second < np.where(ill, se, 0.1),
            "seen_by_arm": second < np.where(ill, 0.6 + 0.35 * arm, 0.1),
            "grade": np.digitize(z + latent, [-1, 0, 1]) + 1,
            "spread": np.digitize(latent * np.exp(0.5 * z), [-1, 0, 1]) + 1,
        }
    )


DATA, THREE = simulated(), "y ~ mc(c, reference=c_true)"


def with_cells(name, value, count=6):
    return DATA.assign(**{name: DATA[name].mask(DATA.index < count, value)})


def test_categories_are_the_same_as_numbers_words_or_a_file(tmp_path):
    expected = encode(THREE, DATA).whole.rows.categories[0][:2]
    order = pd.CategoricalDtype(list(WORDS.values()))
    words = DATA.assign(**{n: DATA[n].map(WORDS).astype(order) for n in ("c", "c_true")})
    tens = DATA.assign(c=10 * DATA.c, c_true=10 * DATA.c_true)
    DATA.to_csv(path := tmp_path / "data.csv")  # c is 1, and c_true is 1.0
    declared = "y ~ mc(C(c), reference=c_true)"
    for formula, data in [(THREE, words), (THREE, tens), (THREE, path), (declared, path)]:
        np.testing.assert_array_equal(encode(formula, data).whole.rows.categories[0][:2], expected)


def test_an_ordinal_outcome_keeps_its_order_and_its_rare_categories(tmp_path):
    labels = dict(enumerate(["poor", "fair", "good", "best"], 1))
    ordered = pd.Categorical(DATA.grade.map(labels), list(labels.values()), ordered=True)
    DATA[["grade", "z"]].to_stata(path := tmp_path / "data.dta", value_labels={"grade": labels})
    for data in (DATA.assign(grade=ordered), path):
        problem = encode("grade ~ z", data, **ORDINAL)
        assert problem.parameters()[1:] == ["cutpoint[poor]", "cutpoint[fair]", "cutpoint[good]"]
        np.testing.assert_array_equal(problem.whole.rows.response.lower, DATA.grade - 1)
    for formula, data in [
        ("grade ~ z", with_cells("grade", 6)),
        ("grade ~ z", with_cells("grade", 6, 2).eval("grade = grade + 3")),
        ("C(grade) ~ z", with_cells("grade", 9)),
    ]:
        assert encode(formula, data, **ORDINAL).structure.outcome.categories == 5


@pytest.mark.parametrize(
    ("formula", "arguments", "message"),
    [
        (THREE, {"data": with_cells("c", 9)}, "row 0, c is 9, which is none of .*: 1, 2, 3"),
        ("grade ~ z", {"data": with_cells("grade", 9)} | ORDINAL, "grade is 9, which is none"),
        ("grade ~ z", {"data": with_cells("grade", -1)} | ORDINAL, "grade is -1, which is none"),
        ("y ~ mc(c)", {}, "with no reference= it must be binary"),
        ("me(w, w2) ~ w", {}, "reading of the outcome"),
        ("me(w) ~ z", {}, "Give replicates, reference=, sd=, or a prior"),
        ("mc(seen) ~ z", {}, "Nothing identifies"),
        ("y ~ me(w, reliability=0.05) + z", {}, "reliability stated for 'w' is less than"),
        ("y ~ me(w)", {"priors": {"reliability[w]": 1.0}}, "above 0 and below 1"),
        ("y ~ me(w)", {"priors": {"reliability[w]": "Beta(7, 3)"}, "method": "ml"}, "Nothing iden"),
        ("y ~ mc(seen, sensitivity=se, specificity=0.2)", {}, "must sum to more than 1"),
    ],
)
def test_what_cannot_be_fitted_is_refused_by_name(formula, arguments, message):
    with pytest.raises(mm.InputError, match=message):
        encode(formula, **{"data": DATA} | arguments)


def test_an_outcome_may_be_reported_differently_in_each_arm():
    formula = "me(told, reference=y_true, error='calibrated', by=arm) ~ arm + z"
    found = mm.fit(formula, DATA, method="ml").summary()
    assert abs(found.loc["arm", "estimate"]) < 3 * found.loc["arm", "sd"] < 0.25  # naively 0.5


@pytest.mark.parametrize(
    ("formula", "arguments", "broken", "claim"),
    [
        ("mc(seen, reference=ill) ~ z + arm", {}, {"seen": DATA.seen_by_arm}, "on the covariates"),
        ("mc(seen, reference=ill) ~ z + arm", {}, {"ill": 1 - DATA.ill}, "more often than chance"),
        (
            "mc(seen, sensitivity=se, specificity=0.9, reference=ill) ~ z",
            {},
            {"se": DATA.se - 0.15},
            "stated sensitivity",
        ),
        ("y ~ me(w, w2, reliability=0.6)", {}, {"w2": (DATA.w + DATA.w2) / 2}, "the reliability"),
        ("grade ~ z", ORDINAL, {"grade": DATA.spread}, "same at every cutpoint"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_broken_assumption_is_found(formula, arguments, broken, claim):
    sound, fit = (
        mm.fit(formula, data, method="ml", **arguments) for data in (DATA, DATA.assign(**broken))
    )
    assert sound.converged
    assert set(sound.assumptions()["action"]) <= {"not refuted", "these data cannot test it"}
    [action] = fit.assumptions().reset_index().query("assumption.str.contains(@claim)")["action"]
    assert action in ("misfit", "refuted; a warning")
