"""Results under counts, categories, products and a mismeasured outcome, against sums by hand."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from test_every_result import DATA, TABLE
from test_groups import at_its_estimate

import mismeasure as mm


def by_ml(formula, data=DATA, **arguments):
    return mm.fit(formula, data, method="ml", as_written=True, **arguments)


def test_counts_give_the_results_of_the_rows_written_out():
    fit = by_ml("case ~ mc(e, sensitivity=0.78, specificity=0.99)", TABLE, counts="n")
    shares = TABLE.n / TABLE.groupby("e").n.transform("sum")  # the model is saturated
    assert fit.deviance() == pytest.approx(-2 * TABLE.n @ np.log(shares))
    risk = TABLE.n @ TABLE.case / TABLE.n.sum()
    assert fit.contrast({}, {"e": 0})["estimate"]["group"] == pytest.approx(risk)


@pytest.mark.slow
def test_a_contrast_sets_one_true_value_of_a_product():
    fit = by_ml("product ~ me(x, sd=0.001) * me(v, sd=0.5)")
    p = fit.summary()["estimate"]
    found = at_its_estimate(fit, 4).contrast({"x": 2}, {"v": -1})["estimate"]
    x, v = DATA.x.mean(), DATA.v.mean()  # which are the true values' means, to first order
    expected = [
        p["Intercept"] + p["x"] * a + p["v"] * b + p["x:v"] * a * b for a, b in ((2, v), (x, -1))
    ]
    np.testing.assert_allclose(found[:2], expected, atol=0.01)


def test_an_outcomes_true_values_are_its_readings_shrunk_to_the_line():
    fit = by_ml("me(w, w2) ~ z")
    p, drawn = fit.summary()["estimate"], at_its_estimate(fit, 500).true_values()
    line, noise = p["Intercept"] + p["z"] * DATA.z, p["error_sd[w]"] ** 2 / 2
    share = p["sigma"] ** 2 / (p["sigma"] ** 2 + noise)
    mean, sd = line + share * ((DATA.w + DATA.w2) / 2 - line), np.sqrt(share * noise)
    assert np.all(np.abs(drawn.mean() - mean) < 4.5 * sd / np.sqrt(500))
    assert drawn.std().mean() == pytest.approx(sd, rel=0.01)
    np.testing.assert_allclose(fit.predict(DATA)["estimate"], line)


def test_an_ordinal_outcome_has_its_labels_and_each_ones_chance():
    fit = by_ml("grade ~ x", family="ordinal")
    p, new = fit.summary()["estimate"], pd.DataFrame({"x": [0.5, np.nan, -1]}, list("abc"))
    found = fit.predict(new, by_category=True)["estimate"]
    below = expit(p[["cutpoint[low]", "cutpoint[mid]"]] + p["x"])
    np.testing.assert_allclose(found["c"][["low", "mid", "top"]], np.diff([0, *below, 1]))
    assert found["b"].isna().all()
    assert set(fit.replicate(draws=4).stack()) == {"low", "mid", "top"}
