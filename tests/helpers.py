"""Simulated data and shortcuts that several test files share."""

import jax
import numpy as np
import pandas as pd

from mismeasure.engine.batching import take
from mismeasure.regression.analysis import RegressionAnalysis
from mismeasure.tables.table import Table

ROMANN = {"coefficients": "flat", "variances": "InverseGamma(0.5, 0.5)"}
VALIDATED = "y ~ me(w, reference=x) + z"


def linear_data(n=250, m=50, error_sd=0.5, seed=0, groups=1):
    """Romann's design, with a second reading, a binary outcome and a factor beside it."""
    rng = np.random.default_rng(seed)
    z, exposure, first, second, residual = rng.normal(size=(5, groups * n))
    truth = 0.75 * z + 0.4375**0.5 * exposure
    return pd.DataFrame(
        {
            "y": 0.5 * truth + 0.25 * z + residual,
            "w": truth + error_sd * first,
            "w2": truth + error_sd * second,
            "z": z,
            "x": np.where(np.arange(groups * n) % n < m, truth, np.nan),
            "truth": truth,
            "case": (rng.logistic(size=groups * n) < truth - 0.3 * z).astype(int),
            "site": rng.choice(["a", "b", "c"], groups * n),
            "group": np.repeat(np.arange(groups), n),
        }
    )


def encode(formula, data, **arguments):
    """The checked problem, with nothing fitted."""
    analysis = RegressionAnalysis.of(formula, **arguments)
    return analysis.encode(Table(data, analysis.columns))


def prepared(problem, compressed=True):
    from mismeasure.regression.preparation import prepare, room_for_non_detects

    sample = take(problem.batches[0].datasets, 0)
    sample = sample if compressed else sample._replace(pattern=None)
    room = room_for_non_detects(problem.structure, problem.batches[0].datasets) * compressed
    return jax.jit(prepare, static_argnums=(0, 1))(problem.structure, room, sample)


def assert_same_posterior(ours, reference, sd_tolerance=0.15):
    """Means within 4 combined Monte Carlo SEs, and SDs within the tolerance."""
    ours = ours.loc[reference.index]
    error = np.hypot(ours["mcse"], reference.get("mcse", 0))
    np.testing.assert_array_less((ours["estimate"] - reference["estimate"]).abs(), 4 * error)
    np.testing.assert_allclose(ours["sd"], reference["sd"], rtol=sd_tolerance)
