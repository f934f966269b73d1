"""Agreement with reference results from JAGS, Stan and R."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import mismeasure as mm
from mismeasure.cli import main

MISMEASURED = [f"validation_m{m}_sd{sd}" for m in (10, 50) for sd in (0.5, 1.5)] + ["framingham"]
# How far the estimate may lie, in reference SDs, and how far the SD, as a share.
BOUNDS = {
    "bayes": (0.12, 0.15),
    "simex": (0.2, 0.05),
    "ml": (0.002, 0.002),
    "naive": (0.002, 0.002),
}


WIDER = [
    *("negative_binomial", "overdispersed", "differential"),
    *("cox_strata", "cox_bayes", "cox_entry"),
    *("random_slopes", "binomial_herds", "survey", "clustered_logistic"),
    *("ordinal_counts", "misclassified_outcome", "missing_binary"),
]
WIDER_BOUNDS = {"bayes": (0.2, 0.15), "ml": (0.02, 0.05), "naive": (0.002, 0.005)}


def read_case(shared, name, file="cases.json"):
    case = json.loads((shared / file).read_text())[name]
    return (
        case["call"] | {"as_written": True},
        shared / case["data"],
        pd.DataFrame(case["expected"]).T,
    )


def assert_agrees(summary, expected, method="bayes", bounds=BOUNDS):
    ours, (distance, share) = summary.loc[expected.index], bounds[method]
    allowed = distance * expected["sd"] + 3 * expected.get("mcse", 0)
    np.testing.assert_array_less((ours["estimate"] - expected["estimate"]).abs(), allowed)
    np.testing.assert_allclose(ours["sd"], expected["sd"], rtol=share)


@pytest.mark.parametrize("name", MISMEASURED)
@pytest.mark.parametrize("sampler", ["auto", "independence", "nuts", "rwm", "gibbs"])
def test_mismeasured_cases_under_every_sampler(shared, name, sampler):
    call, path, expected = read_case(shared, name)
    fit = mm.fit(
        data=path, **call, sampler=sampler, ess=1000 if sampler in ("rwm", "gibbs") else 4000
    )
    assert fit.converged
    assert_agrees(fit.summary(), expected)


@pytest.mark.parametrize(
    "name",
    [
        "framingham_naive",
        "framingham_simex",
        "leukemia",
        "immunoperoxidase",
        "interval_censored",
        "nhanes",
    ],
)
def test_other_cases(shared, name):
    call, path, expected = read_case(shared, name)
    fit = mm.fit(data=path, **call, ess=4000)
    assert fit.converged
    assert_agrees(fit.summary(), expected, call.get("method", "bayes"))


@pytest.mark.filterwarnings("ignore:Dropped 4 of 462 rows")  # as R drops them
@pytest.mark.parametrize("name", WIDER)
def test_wider_cases(shared, name):
    call, path, expected = read_case(shared, name, "wider-cases.json")
    fit = mm.fit(data=path, **call, ess=4000)
    assert fit.converged
    assert_agrees(fit.summary(), expected, call.get("method", "bayes"), WIDER_BOUNDS)


@pytest.mark.slow
def test_framingham_from_the_command_line(shared, capsys):
    call, path, expected = read_case(shared, "framingham")
    command = ["fit", call["formula"], str(path), "--family", "binomial", "--ess", "4000"]
    command += ["--as-written"]
    command += [f"--prior={key}={value}" for key, value in call["priors"].items()]
    assert main([*command, "--format", "csv"]) == 0
    assert_agrees(
        pd.read_csv(io.StringIO(capsys.readouterr().out), index_col="parameter"), expected
    )
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert "Sampler: independence" in printed
    assert "1.708" in printed  # the naive slope
