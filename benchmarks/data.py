"""Simulated data for the benchmarks, in groups numbered by the column `set`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.scipy.special import logit

import mismeasure as mm
from mismeasure.engine.batching import to_host

SEED = 20270104


def simulate(key: Array, rows: int, error_sd: Any = 0.5, validated: Any = 0.2) -> dict[str, Array]:
    """Romann's design, with a column for every family and kind of error."""
    keys = jax.random.split(key, 3)
    z, exposure, first, second, residual = jax.random.normal(keys[0], (5, rows))
    case, lasting, size, flip = jax.random.uniform(keys[1], (4, rows))
    truth = 0.75 * z + 0.4375**0.5 * exposure
    eta = 0.5 * truth + 0.25 * z
    sd, wait = error_sd * (0.8 + 0.4 * size), -jnp.log(lasting)
    times = {
        "weibull": jnp.exp(eta) * wait ** (1 / 1.5),
        "exponential": jnp.exp(eta) * wait,
        "rayleigh": jnp.exp(eta) * wait**0.5,
        "lognormal": jnp.exp(eta + 0.7 * residual),
        "loglogistic": jnp.exp(eta + 0.4 * logit(lasting)),
        "logistic": eta + 0.4 * logit(lasting),
    }
    return {
        "y": eta + residual,
        "case": case < jax.nn.sigmoid(eta),
        "count": jax.random.poisson(keys[2], jnp.exp(eta)),
        **{family: jnp.minimum(time, 2) for family, time in times.items()},
        "w": truth + error_sd * first,
        "w2": truth + error_sd * second,
        "ws": truth + sd * first,
        "s": sd,
        "b": (truth > 0) ^ (flip < 0.1),
        "x": jnp.where(jnp.arange(rows) < validated * rows, truth, jnp.nan),
        "z": z,
    }


def regression(rows: int, sets: int = 1, romann: bool = False) -> pd.DataFrame:
    """With `romann`, sets take her four scenarios in turn. Else all are the easiest."""
    scenario = np.arange(sets) % 4 * romann
    settings = np.array([0.5, 1.5])[scenario % 2], np.array([0.2, 0.04])[scenario // 2]
    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.key(SEED), sets)
        columns = jax.vmap(lambda key, *own: simulate(key, rows, *own))(keys, *settings)
    frame = pd.DataFrame({name: np.ravel(each) for name, each in to_host(columns).items()})
    return frame.assign(set=frame.index // rows)


def with_covariates(count: int) -> pd.DataFrame:
    noise = np.random.default_rng(SEED).normal(size=(2000, count))
    return regression(2000).join(pd.DataFrame(noise).add_prefix("z"))


def framingham_like(sets: int) -> pd.DataFrame:
    study = mm.load_study("logistic")
    frames = (study.data(k, {"error_sd": 0.113}, seed=SEED).assign(set=k) for k in range(sets))
    frame = pd.concat(frames, ignore_index=True)
    second, third = np.exp(frame.w1) + 50, np.exp(frame.w2) + 50
    readings = {"SBP21": second, "SBP22": second, "SBP31": third, "SBP32": third}
    return frame[["set"]].assign(**readings, AGE=frame.age, FIRSTCHD=frame.y.astype(int))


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
