"""What is timed. `python -m benchmarks.jobs NAME SIZE` runs one job and prints its figures."""

import json
import resource
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import pandas as pd

import mismeasure as mm
from benchmarks import data

Job = Callable[[int], Callable[[], Any]]  # from a size to the call to time

ROMANN = {"coefficients": "flat", "variances": "InverseGamma(0.5, 0.5)"}
VALIDATED = "y ~ me(w, reference=x) + z"
FRAMINGHAM = (
    "FIRSTCHD ~ me(log((SBP21 + SBP22)/2 - 50), log((SBP31 + SBP32)/2 - 50), name='sbp') + AGE"
)
TRAJECTORIES = {
    "value": "CtT1",
    "time": "TestDateIndex",
    "subject": "PersonID",
    "lod": 40,
    "scale": "ct",
    "centre": False,
    "priors": {
        "peak": "LogNormal(2.890372, 0.5)",
        "rise": "LogNormal(1.386294, 0.5)",
        "fall": "LogNormal(2.079442, 0.5)",
        **dict.fromkeys(["peak_sd", "rise_sd", "fall_sd"], "HalfNormal(0.5)"),
        "sigma": "HalfNormal(5)",
        "weights": "Dirichlet([48, 1, 1])",
        "peak_time": "Normal(0, 2)",
        "false_positive_mean": 4.0,
    },
}


def _job(make: Callable[[int], Any], call: Callable[[Any], Any]) -> Job:
    def ready(size: int) -> Callable[[], Any]:
        made = make(size)
        return lambda: call(made)

    return ready


def _one(formula: str, **arguments: Any) -> Job:
    return _job(data.regression, lambda frame: mm.fit(formula, frame, **arguments))


def _many(make: Callable[[int], pd.DataFrame], formula: str, **arguments: Any) -> Job:
    return _job(make, lambda frame: mm.fit_many(formula, frame, by="set", **arguments))


def _with_covariates(frame: pd.DataFrame) -> Any:
    return mm.fit(" + ".join([VALIDATED, *frame.filter(regex=r"z\d")]), frame)


def _fitted(rows: int) -> tuple[Any, pd.DataFrame]:
    return mm.fit("case ~ me(w, w2) + z", data.regression(250)), data.regression(rows)


_MEAN = mm.Model(lambda p, y: -jnp.sum((y - p["mean"]) ** 2) / 2, {"mean": 0.0})

# These have the peers' priors and data. The size is the number of data sets, or of subjects.
BESIDE_PEERS: dict[str, Job] = {
    "linear": _many(lambda sets: data.regression(250, sets), VALIDATED, priors=ROMANN),
    "weibull": _many(
        data.leukemia_like,
        "Surv(time, event) ~ treatment + remission",
        effects="hazard",
        priors={"coefficients": "flat", "shape": "Gamma(0.01, 0.01)"},
    ),
    "logistic": _many(data.framingham_like, FRAMINGHAM, priors=ROMANN),
    "simex": _many(data.framingham_like, FRAMINGHAM, method="simex"),
    "kinetics": _job(data.trajectories, lambda frame: mm.kinetics(frame, **TRAJECTORIES)),
}

# The size is the number of rows.
BY_ROWS: dict[str, Job] = {
    "gaussian": _one(VALIDATED),
    "binomial": _one("case ~ me(w, w2) + z"),
    "poisson": _one("count ~ me(w, w2) + z", family="poisson"),
    **{
        family: _one("Surv(time, event) ~ me(w, w2) + z", family=family)
        for family in ("weibull", "exponential", "rayleigh", "lognormal", "loglogistic", "logistic")
    },
    "sd by row": _one("y ~ me(w, sd=s) + z"),
    "berkson": _one("case ~ me(w, sd=0.5, error='berkson') + z"),
    "multiplicative": _one("case ~ me(exp(w), exp(w2), error='multiplicative') + z"),
    "calibrated": _one("y ~ me(w, reference=x, error='calibrated') + z"),
    "detection limit": _one("y ~ me(w, w2, lod=-1) + z"),
    "misclassified": _one("y ~ mc(b, sensitivity=0.9, specificity=0.9) + z"),
    "spline": _one("y ~ bs(me(w, w2), df=4) + z"),
    **{
        method: _one(VALIDATED, method=method) for method in ("naive", "ml", "calibration", "simex")
    },
    **{sampler: _one(VALIDATED, sampler=sampler) for sampler in ("nuts", "gibbs", "rwm")},
    "predict": _job(_fitted, lambda both: both[0].predict(both[1])),
    "own model": _job(data.regression, lambda frame: mm.sample(_MEAN, frame["y"].to_numpy())),
}

JOBS: dict[str, Job] = {
    **{f"peers/{name}": job for name, job in BESIDE_PEERS.items()},
    **{f"rows/{name}": job for name, job in BY_ROWS.items()},
    "covariates": _job(lambda count: data.regression(2000, covariates=count), _with_covariates),
    "study": _job(
        lambda replicates: replicates, lambda size: mm.load_study("validation").run(size)
    ),
}


def converged(result: Any) -> int:
    if isinstance(result, pd.DataFrame) and "status" in result:
        return int(result.groupby("set")["status"].first().eq("ok").sum())
    return int(getattr(result, "converged", True))


def measure(name: str, size: int) -> dict[str, float]:
    """The second call is the one timed. What the first took beyond that is compilation."""
    call, cpu, wall = JOBS[name](size), [], []
    for _ in range(2):
        started = time.process_time(), time.perf_counter()
        result = call()
        cpu.append(time.process_time() - started[0])
        wall.append(time.perf_counter() - started[1])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        2**20 if sys.platform == "darwin" else 2**10
    )
    return {
        "cpu": cpu[1],
        "wall": wall[1],
        "compile": wall[0] - wall[1],
        "MiB": peak,
        "ok": converged(result),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", mm.ConvergenceWarning)
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
