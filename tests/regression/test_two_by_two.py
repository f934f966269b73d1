"""A 2 × 2 table of counts whose misclassification is stated, or rests on beliefs."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, logit

import mismeasure as mm

COUNTS = np.array([[4296, 668], [1449, 215]])  # (group, reading)
BELIEFS = {"sensitivity": (78, 22), "specificity": (99, 3)}
PRIORS = {f"{role}[e]": f"Beta{each}" for role, each in BELIEFS.items()}
VAGUE = {"coefficients": "Normal(0, 3)"}


def table(counts):
    return pd.DataFrame({"case": [0, 0, 1, 1], "e": [0, 1, 0, 1], "n": np.ravel(counts)})


def as_exposure(ill, first, second):
    """From the share who are cases, and the share truly exposed among the others and among them."""
    intercept = np.log(ill * (1 - second) / ((1 - ill) * (1 - first)))
    exposed = logit((1 - ill) * first + ill * second)
    return {"Intercept": intercept, "e": logit(second) - logit(first), "exposure": exposed}


def as_outcome(first, second):
    return {"Intercept": logit(first), "case": logit(second) - logit(first)}


def posterior(counts, is_outcome=False, differs=False):
    """By importance sampling under `VAGUE`: the cells' shares from their own Beta posteriors.

    The sensitivity is from its prior. So that the tail where a true share nears 0 is reached, the
    specificity is from all over what the shares allow. The Jacobian is by differences.
    """
    rng, size = np.random.default_rng(0), 200_000
    sensitivity = rng.beta(*BELIEFS["sensitivity"], (1 + differs, size))
    shares = rng.beta(counts[:, 1:] + 1, counts[:, :1] + 1, (2, size))
    room = shares if differs else shares.min(axis=0, keepdims=True)
    place = rng.normal(0, 4, room.shape)
    specificity = 1 - room * expit(place)
    ratio = stats.beta.pdf(specificity, *BELIEFS["specificity"]) / stats.norm.pdf(place, 0, 4)
    ratio = np.prod(ratio * room * expit(place) * expit(-place), axis=0)
    if not is_outcome:
        shares = np.vstack([rng.beta(*counts.sum(axis=1)[::-1] + 1, size), shares])

    def parameters(shares):
        true = (shares[-2:] + specificity - 1) / (sensitivity + specificity - 1)
        found = as_outcome(*true) if is_outcome else as_exposure(shares[0], *true)
        return pd.DataFrame(found).where(pd.Series(((true > 0) & (true < 1)).all(axis=0)))

    with np.errstate(all="ignore"):
        draws = parameters(shares)
        slopes = [parameters(shares + h[:, None]) - draws for h in 1e-11 * np.eye(len(shares))]
        weights = np.abs(np.linalg.det(np.stack(slopes, -1))) * stats.norm.pdf(draws, 0, 3).prod(1)
    weights = np.nan_to_num(weights * ratio) / np.nansum(weights * ratio)
    draws = draws.drop(columns="exposure", errors="ignore").fillna(0)
    if not differs:
        draws = draws.assign(**dict(zip(PRIORS, (*sensitivity, *specificity), strict=True)))
    return draws, weights


@pytest.mark.parametrize(
    ("formula", "kind"),
    [
        ("case ~ mc(e)", {}),
        pytest.param("case ~ mc(e, by=case)", {"differs": True}, marks=pytest.mark.slow),
        pytest.param("mc(e) ~ case", {"is_outcome": True}, marks=pytest.mark.slow),
    ],
)
def test_the_ridge_has_the_right_posterior_whatever_the_counts(formula, kind):
    for counts in (np.array([[20, 7], [11, 12]]), COUNTS, COUNTS * 10**6):
        fit = mm.fit(formula, table(counts), counts="n", priors=PRIORS | VAGUE, ess=4000)
        assert fit.converged
        draws, weights = posterior(counts, **kind)
        ours = fit.summary().loc[draws.columns]
        mean = weights @ draws
        error = np.hypot(ours["mcse"], (weights**2 @ (draws - mean) ** 2) ** 0.5)
        np.testing.assert_array_less((ours["estimate"] - mean).abs(), 4 * error)
        # An SD is ruled by the rare draws with a true share near 0, so the ends are compared.
        beyond = [weights @ (draws < ours["lower"]), weights @ (draws > ours["upper"])]
        np.testing.assert_allclose(beyond, 0.025, atol=4 * (0.025 / 4000) ** 0.5)
    assert "rests on its prior" in str(fit)


def test_fixed_values_give_the_corrected_table():
    formula = "case ~ mc(e, sensitivity=0.78, specificity=0.99)"
    true = (COUNTS[:, 1] / COUNTS.sum(axis=1) - 0.01) / 0.77
    fit = mm.fit(formula, table(COUNTS), counts="n", method="ml")
    assert fit.summary().loc["e", "estimate"] == pytest.approx(np.diff(logit(true))[0], abs=1e-6)
    # Fewer read 1 than false positives alone would give, though by only 0.4% of the rows.
    with pytest.warns(mm.ConvergenceWarning):
        fit = mm.fit(formula, table([[49_700, 300], [19_880, 120]]), counts="n", method="ml")
    assert fit.status.startswith("misfit: the data refute that the stated sensitivity")


@pytest.mark.slow
def test_a_prevalence_is_rogan_and_gladens():
    formula = "mc(e, sensitivity=0.78, specificity=0.99) ~ 1"
    [estimate] = mm.fit(formula, table(COUNTS), counts="n", method="ml").summary()["estimate"]
    assert expit(estimate) == pytest.approx((COUNTS[:, 1].sum() / COUNTS.sum() - 0.01) / 0.77)
