"""The default fit's mean error over large cohorts, however their tests are timed."""

import jax
import numpy as np
import pandas as pd
import pytest

import mismeasure as mm
from mismeasure.trajectories import fitting

COHORTS, SUBJECTS = 12, 400
TRUTH = {"rise": 2.5, "fall": 9.0}


def windows(design, interval, rng):
    """Each subject's first test and the end of their tests, in days from the usual peak."""

    def between(low, high):
        return rng.uniform(low, high, SUBJECTS)

    if design == "own":
        return between(-12, interval - 12), 24
    if design == "ragged":  # about a sixth peak before their first test
        return between(-15, 3), between(8, 30)
    if design == "screening":
        length = between(10, 80)
        first = -between(-4, length)
        return first, first + length
    if design == "mixed":  # half are screened, and half are first tested near the peak
        first = np.where(between(0, 1) < 0.5, between(-40, -5), between(-3, 4))
        return first, np.maximum(first, 0) + between(8, 35)
    return np.full(SUBJECTS, -12.0), 24


def cohort(design, interval, seed):
    first, end = windows(design, interval, np.random.default_rng(seed))
    times = first[:, None] + np.arange(0, 80, interval)
    spread = {"narrow": 0.5, "wide": 10.0}.get(design, 2.0)
    with jax.enable_x64(True):
        tests = mm.simulate_kinetics(
            jax.random.key(seed), subjects=SUBJECTS, times=times, peak_time_sd=spread, **TRUTH
        )
    return pd.DataFrame(jax.device_get(tests))[(end > times.T).T.ravel()].assign(cohort=seed)


@pytest.mark.slow
@pytest.mark.parametrize("interval", [2, 4, 5])
@pytest.mark.parametrize("design", ["one", "own", "narrow", "wide", "ragged", "screening", "mixed"])
def test_the_rise_and_fall_are_unbiased(design, interval, monkeypatch):
    """Against each cohort's own geometric means. One short chain is enough for a mean."""
    data = pd.concat([cohort(design, interval, 100 + seed) for seed in range(COHORTS)])
    subjects = data.groupby(["cohort", "subject"])[list(TRUTH)].first()
    truth = np.exp(np.log(subjects).groupby("cohort").mean())
    monkeypatch.setitem(fitting.SAMPLERS, "auto", fitting.SAMPLERS["auto"][:1])  # no second try
    call = {"value": "value", "time": "time", "subject": "subject", "lod": 0, "scale": "log"}
    with pytest.warns((mm.ConvergenceWarning, mm.DataWarning)):
        table = mm.kinetics_many(data, by="cohort", **call, chains=1, draws=512)
    errors = table.pivot(index="cohort", columns="parameter")["estimate"][list(TRUTH)] / truth - 1
    print(design, interval, *(f"{n} {e.mean():+.1%} ({e.sem():.1%})" for n, e in errors.items()))
    assert abs(errors["rise"].mean()) < 0.10
    assert abs(errors["fall"].mean()) < 0.03
