"""Cox models, clusters and surveys: how often intervals cover, and what fits cost."""

import argparse
import functools
import os
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit, ndtri

import mismeasure as mm
from benchmarks.misfits import Columns, fit_sets
from benchmarks.peers import cost

SLOPE = 0.5
GRID = np.geomspace(1e-9, 1e3, 20_001)
# Each baseline's times, from unit exponentials.
BASELINES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "falling": lambda hazard: hazard**2,
    "bathtub": lambda hazard: np.interp(hazard, 0.4 * GRID**0.4 + (GRID / 1.5) ** 5, GRID),
    "humped": lambda hazard: np.exp(-0.8 * ndtri(np.exp(-hazard))),
}


def survival(baseline: str, rng: Generator, rows: int = 400) -> Columns:
    """One reading has a reliability of 0.5, and half the rows have a second."""
    z, x = rng.normal(size=(2, rows))
    x = 0.4 * z + 0.84**0.5 * x
    due = BASELINES[baseline](rng.exponential(size=rows) * np.exp(-SLOPE * x - 0.3 * z))
    end, second = rng.uniform(0.3, 4, rows), np.where(np.arange(rows) % 2, rng.normal(x), np.nan)
    return {
        "time": np.minimum(due, end),
        "event": due < end,
        "w": rng.normal(x),
        "w2": second,
        "z": z,
    }


def visits(rng: Generator, people: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's person and visit. People have from 1 to 9."""
    sizes = 1 + np.arange(people) % 9
    person = np.repeat(np.arange(people), sizes)
    return person, np.arange(len(person)) - (np.cumsum(sizes) - sizes)[person]


def censored(rng: Generator, people: int = 63) -> Columns:
    person, t = visits(rng, people)
    w = rng.normal(size=len(t))
    y = rng.normal(SLOPE * w + 0.1 * t + rng.normal(size=people)[person])
    return {"y": np.maximum(y, -0.5), "below": y < -0.5, "w": w, "t": t, "id": person}


def logistic(rng: Generator, people: int = 126) -> Columns:
    (person, t), x = visits(rng, people), rng.normal(size=people)
    chance = expit(rng.normal(SLOPE * x - 0.5)[person] + 0.1 * t)
    w, w2 = rng.normal(x, 0.7, (2, people))[:, person]
    return {"y": rng.random(len(t)) < chance, "w": w, "w2": w2, "t": t, "id": person}


def survey(rng: Generator, clusters: int = 60) -> Columns:
    """Clusters differ in exposure and in outcome, and high outcomes are sampled twice as often."""
    cluster = np.repeat(np.arange(clusters), 20)
    x, rest = 0.4 * rng.normal(size=(2, clusters))[:, cluster] + 0.9 * rng.normal(
        size=(2, len(cluster))
    )
    y = SLOPE * x + rest
    weight, (w, w2) = np.where(y > 0, 1.0, 2.0), rng.normal(x, 0.7, (2, len(x)))
    found = {
        "y": y,
        "w": w,
        "w2": w2,
        "weight": weight,
        "psu": cluster % 3,
        "stratum": cluster // 3,
    }
    kept = rng.random(len(y)) < 0.6 / weight
    return {name: each[kept] for name, each in found.items()}


COX = {"formula": "Surv(time, event) ~ me(w, w2) + z", "family": "cox"}
CENSORED = {"formula": "Censored(y, left=below) ~ w + t + (1 | id)", "family": "gaussian"}
LOGISTIC = {"formula": "y ~ me(w, w2) + t + (1 | id)"}
SURVEY = {"formula": "y ~ me(w, w2)", "weights": "weight", "cluster": "psu", "strata": "stratum"}
DESIGNS: dict[str, tuple[Callable[[Generator], Columns], dict[str, str]]] = {
    **{name: (functools.partial(survival, name), COX) for name in BASELINES},
    "censored": (censored, CENSORED),
    "logistic": (logistic, LOGISTIC),
    "survey": (survey, SURVEY),
}


def coverage(name: str, method: str, sets: int) -> dict[str, float]:
    simulate, call = DESIGNS[name]
    found = fit_sets(simulate, call | {"method": method}, sets).query("parameter == 'w'")
    ok = found[found["status"] == "ok"]
    return {
        "answered": len(ok) / sets,
        "widened": (ok["widened"] != "").sum() / sets,
        "covered": ((ok["lower"] < SLOPE) & (ok["upper"] > SLOPE)).mean(),
        "mean": ok["estimate"].mean(),
    }


def seconds(data: pd.DataFrame, **call: Any) -> float:
    """On the CPU, for one converged fit once compiled: the better of two."""
    times = []
    for seed in range(3):
        started = time.process_time()
        with warnings.catch_warnings(action="ignore", category=mm.DataWarning):
            assert mm.fit(data=data, seed=seed, **call).converged
        times.append(time.process_time() - started)
    return min(times[1:])


def stan_seconds(name: str, table: pd.DataFrame) -> float:
    if name == "censored":
        table = table.sort_values("below")
        data = {"X": table[["w", "t"]].to_numpy(), "n_seen": (~table["below"]).sum(), "y": table.y}
    else:
        people = table.groupby("id").first()
        data = {"w": people.w, "w2": people.w2, "t": table.t, "y": table.y.astype(int)}
    data |= {"n": len(table), "clusters": table.id.nunique(), "cluster": table.id + 1}
    return cost.cost_of("stan", f"{name}_mixed", data, {})


def timing(rng: Generator) -> None:
    def show(job: str, ours: float, peer: float | None = None) -> None:
        beside = f"; peer {peer:.3g}, {peer / ours:.1f} times as much" if peer else ""
        print(f"{job}: {ours:.3g}{beside}", flush=True)

    for rows in (3000, 30_000):
        table, peer = pd.DataFrame(survival("bathtub", rng, rows)), None
        if rows == 3000:
            with tempfile.TemporaryDirectory() as folder:
                table.astype(float).to_csv(path := Path(folder) / "cox.csv")
                script = cost.HERE / "cox_simex.R"
                peer = float(subprocess.check_output(["Rscript", script, path]))
        for method in ("naive", "simex", "bayes"):
            ours = seconds(table, method=method, **COX)
            show(f"cox, {method}, {rows:,} rows", ours, peer if method == "simex" else None)
    for name, simulate in (("censored", censored), ("logistic", logistic)):
        for people in (200, 2000):
            table = pd.DataFrame(simulate(rng, people))
            peer = stan_seconds(name, table) if "CMDSTAN" in os.environ and people == 200 else None
            show(f"{name}, {people:,} people", seconds(table, **DESIGNS[name][1]), peer)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cohorts", description=__doc__)
    parser.add_argument("section", choices=["coverage", "timing"])
    parser.add_argument("--only", nargs="+", choices=DESIGNS, default=DESIGNS)
    parser.add_argument("--methods", nargs="+", default=["ml", "bayes"])
    parser.add_argument("--sets", type=int, default=500)
    chosen = parser.parse_args()
    if chosen.section == "timing":
        return timing(np.random.default_rng(1))
    for name in chosen.only:
        for method in chosen.methods:
            started, found = time.process_time(), coverage(name, method, chosen.sets)
            figures = ", ".join(f"{key} {value:.3f}" for key, value in found.items())
            took = time.process_time() - started
            print(f"{name}, {method}: {figures} ({took:.0f} CPU s)", flush=True)
    return None


if __name__ == "__main__":
    main()
