"""What is timed. `python -m benchmarks.jobs NAME SIZE...` runs one job and prints its figures."""

import json
import re
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import pandas as pd

import mismeasure as mm
from benchmarks import data
from mismeasure.studies import built_in

Job = Callable[[int], Callable[[], Any]]  # from a size to the call to time

BATCH_ROWS = 250
ROMANN = built_in.ROMANN_PRIORS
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
}
AS_THE_PEERS = {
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


def _many(make: Callable[[int], pd.DataFrame], formula: str, **arguments: Any) -> Job:
    return _job(make, lambda frame: mm.fit_many(formula, frame, by="set", **arguments))


def _study(simulate: Any, scenario: dict[str, Any], arguments: dict[str, Any]) -> Job:
    truth = {"Intercept": 0.0}
    study = mm.Study(simulate=simulate, scenarios=scenario, analyses={"": arguments}, truth=truth)
    return _job(int, study.run)


def _through_python(arguments: dict[str, Any]) -> dict[str, Job]:
    return {
        "fit": _job(data.regression, lambda frame: mm.fit(data=frame, **arguments)),
        "fit_many": _many(lambda sets: data.regression(BATCH_ROWS, sets), **arguments),
        "Study": _study(data.simulate, {"rows": BATCH_ROWS}, arguments),
    }


def _with_covariates(frame: pd.DataFrame) -> Any:
    return mm.fit(" + ".join([VALIDATED, *frame.filter(regex=r"z\d")]), frame)


def _fitted(rows: int) -> tuple[Any, pd.DataFrame]:
    return mm.fit("case ~ me(w, w2) + z", data.regression(250)), data.regression(rows)


_MEAN = mm.Model(lambda p, y: -jnp.sum((y - p["mean"]) ** 2) / 2, {"mean": 0.0})

# These have the peers' data and, but for the last, their priors. The size is the number of data
# sets, or of subjects.
BESIDE_PEERS: dict[str, Job] = {
    "linear": _many(lambda sets: data.regression(250, sets, romann=True), VALIDATED, priors=ROMANN),
    "weibull": _many(
        data.leukemia_like,
        "Surv(time, event) ~ treatment + remission",
        effects="hazard",
        priors={"coefficients": "flat", "shape": "Gamma(0.01, 0.01)"},
    ),
    "logistic": _many(data.framingham_like, FRAMINGHAM, priors=ROMANN),
    "simex": _many(data.framingham_like, FRAMINGHAM, method="simex"),
    "kinetics": _job(
        data.trajectories, lambda frame: mm.kinetics(frame, **TRAJECTORIES, **AS_THE_PEERS)
    ),
    "kinetics by default": _job(
        data.trajectories, lambda frame: mm.kinetics(frame, **TRAJECTORIES)
    ),
}

# The arguments of `fit`.
FEATURES: dict[str, dict[str, Any]] = {
    "gaussian": {"formula": VALIDATED},
    "binomial": {"formula": "case ~ me(w, w2) + z"},
    "poisson": {"formula": "count ~ me(w, w2) + z", "family": "poisson"},
    **{
        family: {"formula": f"Surv({family}, {family} < 2) ~ me(w, w2) + z", "family": family}
        for family in ("weibull", "exponential", "rayleigh", "lognormal", "loglogistic", "logistic")
    },
    "sd by row": {"formula": "y ~ me(ws, sd=s) + z"},
    "berkson": {"formula": "case ~ me(w, sd=0.5, error='berkson') + z"},
    "multiplicative": {"formula": "case ~ me(exp(w), exp(w2), error='multiplicative') + z"},
    "calibrated": {"formula": "y ~ me(w, reference=x, error='calibrated') + z"},
    "detection limit": {"formula": "y ~ me(w, w2, lod=-1) + z"},
    "misclassified": {"formula": "y ~ mc(b, sensitivity=0.9, specificity=0.9) + z"},
    "spline": {"formula": "y ~ bs(me(w, w2), df=4) + z"},
    **{m: {"formula": VALIDATED, "method": m} for m in ("naive", "ml", "calibration", "simex")},
    **{s: {"formula": VALIDATED, "sampler": s} for s in ("nuts", "gibbs", "rwm")},
}

JOBS: dict[str, Job] = {
    **{f"peers/{name}": job for name, job in BESIDE_PEERS.items()},
    **{
        f"{interface}/{name}": job
        for name, arguments in FEATURES.items()
        for interface, job in _through_python(arguments).items()
    },
    "covariates": _job(data.with_covariates, _with_covariates),
    "predict": _job(_fitted, lambda both: both[0].predict(both[1])),
    "own model": _job(data.regression, lambda frame: mm.sample(_MEAN, frame["y"].to_numpy())),
    "validation": _job(int, lambda replicates: mm.load_study("validation").run(replicates)),
    "linear study": _study(
        built_in.simulate_linear,
        {"m": 50, "error_sd": 0.5},
        {"formula": VALIDATED, "priors": ROMANN},
    ),
    "logistic study": _study(
        built_in.simulate_logistic,
        {"error_sd": 0.113},
        {"formula": "y ~ me(w1, w2) + age", "priors": ROMANN},
    ),
}


def flagged(result: Any) -> int:
    if hasattr(result, "performance"):
        return int(
            result.performance.query("measure == 'bias'")
            .groupby("parameter")["n_failed"]
            .sum()
            .max()
        )
    if isinstance(result, pd.DataFrame) and "status" in result:
        return int(result.groupby("set")["status"].first().ne("ok").sum())
    return int(not getattr(result, "converged", True))


def peak_mebibytes() -> float:
    """Linux's own count, since `getrusage` carries over the peak of the parent process."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) / 1024 if found else float("nan")


def measure(name: str, size: int) -> dict[str, float]:
    """A call that compiled anything is made again, and what it took beyond that is compilation."""
    call, compiled, walls = JOBS[name](size), [], []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append(event)
    )
    while not walls or (len(walls) == 1 and compiled):
        started = time.process_time(), time.perf_counter()
        result = call()
        cpu = time.process_time() - started[0]
        walls.append(time.perf_counter() - started[1])
    return {
        "cpu": cpu,
        "wall": walls[-1],
        "compile": walls[0] - walls[-1],
        "MiB": peak_mebibytes(),
        "flagged": flagged(result),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", mm.ConvergenceWarning)
    print(json.dumps([measure(sys.argv[1], int(size)) for size in sys.argv[2:]]))
