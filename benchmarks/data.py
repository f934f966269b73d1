"""Simulated data for the benchmarks, in groups numbered by the column `set`."""

import jax
import numpy as np
import pandas as pd
from scipy.special import expit

import mismeasure as mm

SEED = 20270102


def regression(rows: int, sets: int = 1, covariates: int = 0) -> pd.DataFrame:
    """Romann's design, with a column for every family and kind of error.

    Sets take her four scenarios in turn, starting from 50 validation rows and an error SD of 0.5.
    """
    rng, size = np.random.default_rng(SEED), rows * sets
    number = np.arange(size) // rows
    z, exposure, first, second, residual = rng.normal(size=(5, size))
    error_sd = np.array([0.5, 1.5])[number % 2]
    validated = np.arange(size) % rows < rows // np.array([5, 25])[number // 2 % 2]
    truth = 0.75 * z + 0.4375**0.5 * exposure
    eta = 0.5 * truth + 0.25 * z
    time, binary = np.exp(eta) * rng.weibull(1.5, size), truth > 0
    columns = {
        "set": number,
        "y": eta + residual,
        "case": rng.random(size) < expit(eta),
        "count": rng.poisson(np.exp(eta)),
        "time": np.minimum(time, 2),
        "event": time < 2,
        "w": truth + error_sd * first,
        "w2": truth + error_sd * second,
        "s": error_sd * rng.uniform(0.8, 1.2, size),
        "b": binary ^ (rng.random(size) < 0.1),
        "x": np.where(validated, truth, np.nan),
        "z": z,
    }
    return pd.DataFrame(columns | {f"z{k}": rng.normal(size=size) for k in range(covariates)})


def framingham_like(sets: int) -> pd.DataFrame:
    study = mm.load_study("logistic")
    frames = (study.data(k, {"error_sd": 0.113}, seed=SEED).assign(set=k) for k in range(sets))
    frame = pd.concat(frames, ignore_index=True)
    second, third = np.exp(frame.w1) + 50, np.exp(frame.w2) + 50
    readings = {"SBP21": second, "SBP22": second, "SBP31": third, "SBP32": third}
    return frame.assign(**readings, AGE=frame.age, FIRSTCHD=frame.y.astype(int))


def leukemia_like(sets: int) -> pd.DataFrame:
    rng, frame = np.random.default_rng(SEED), mm.datasets.leukemia()
    frame = pd.concat([frame.assign(set=k) for k in range(sets)], ignore_index=True)
    time = np.exp(2.25 + 1.3 * (frame.treatment != "control")) * rng.weibull(1.37, len(frame))
    limit = rng.uniform(6, 50, len(frame))
    return frame.assign(time=np.minimum(time, limit), event=(time < limit).astype(int))


def trajectories(subjects: int) -> pd.DataFrame:
    """Cycle thresholds every other day, much as in the NBA's testing programme."""
    truth = {"peak": 16.4, "rise": 2.8, "fall": 9.1, "rise_sd": 0.55, "fall_sd": 0.4, "sigma": 3.6}
    false = {"false_positive": 0.01, "false_negative": 0.005, "false_positive_mean": 4.0}
    tests = mm.simulate_kinetics(
        jax.random.key(SEED), subjects=subjects, times=np.arange(-14, 31, 2), **truth, **false
    )
    columns = {
        "PersonID": tests["subject"],
        "TestDateIndex": tests["time"],
        "CtT1": 40 - tests["value"],
    }
    return pd.DataFrame({name: np.asarray(each) for name, each in columns.items()}).assign(set=0)
