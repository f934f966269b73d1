"""The built-in study of what identifies a trajectory's rates, and what simpler models cost."""

import jax.numpy as jnp
from jax import Array

from mismeasure.studies.study import Study
from mismeasure.trajectories.model.simulator import simulate_kinetics

TRUTH = {
    "peak": 6.0,
    "rise": 3.0,
    "fall": 8.0,
    "peak_sd": 0.2,
    "rise_sd": 0.4,
    "fall_sd": 0.3,
    "sigma": 0.7,
    "false_positive": 0.02,
    "false_negative": 0.02,
}


def simulate(key: Array, subjects: int, interval: int) -> dict[str, Array]:
    """A test every `interval` days, from 10 days before the usual peak to 18 days after."""
    tests = simulate_kinetics(key, subjects=subjects, times=jnp.arange(-10, 19, interval), **TRUTH)
    return {name: tests[name] for name in ("subject", "time", "value")}


# A study needs each fit's mean and interval only roughly, since it averages over them.
_FULL = {
    "value": "value",
    "time": "time",
    "subject": "subject",
    "lod": 0,
    "scale": "log",
    "ess": 400,
}

STUDY = Study(
    simulate=simulate,
    scenarios={"subjects": [10, 40], "interval": [1, 2, 4]},
    analyses={
        "full": _FULL,
        "no-false-results": {**_FULL, "priors": {"weights": [1, 0, 0]}},
        # Without the limit there are no false results either, so compare this with the last.
        "no-limit": {**_FULL, "censor": False},
    },
    truth=TRUTH,
    replicates=16,
)
