"""Data that break an assumption, and sound data, with how default fits fare on each.

    python -m benchmarks.misfits [--sets N] [--method M] [NAME...]

A fit is wrong when its status is "ok" and its 95% interval misses the truth.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit

import mismeasure as mm

Columns = dict[str, np.ndarray]


class Scenario(NamedTuple):
    simulate: Callable[[Generator], Columns]
    call: dict[str, str]
    parameter: str
    truth: float


SCENARIOS: dict[str, Scenario] = {}


def scenario(formula: str, truth: float, parameter: str = "w", **call: str) -> Callable[..., None]:
    def register(simulate: Callable[[Generator], Columns]) -> None:
        own = Scenario(simulate, {"formula": formula, **call}, parameter, truth)
        SCENARIOS[simulate.__name__] = own

    return register


def read(rng: Generator, x: np.ndarray, sd: float, times: int = 2) -> Columns:
    return {name: rng.normal(x, sd) for name in ("w", "w2", "w3")[:times]}


def first(count: int, values: np.ndarray) -> np.ndarray:
    return np.where(np.arange(len(values)) < count, values, np.nan)


def cases(rng: Generator, eta: np.ndarray) -> np.ndarray:
    return rng.random(len(eta)) < expit(eta)


@scenario("y ~ me(w, w2) + I(me(w, w2)**2)", 0, "I(w ** 2)", method="ml")
def mostly_unexposed(rng: Generator) -> Columns:
    x = (rng.random(800) < 0.3) * rng.gamma(4, 0.5, 800)
    return read(rng, x, 0.9) | {"y": rng.normal(x, 0.7)}


@scenario("y ~ me(w, w2, lod=0.5)", 0.6, method="ml")
def lognormal_below_a_limit(rng: Generator) -> Columns:
    x = rng.lognormal(0, 0.8, 600)
    readings = {name: np.maximum(each, 0.5) for name, each in read(rng, x, 0.4).items()}
    return readings | {"y": rng.normal(0.6 * x)}


@scenario("y ~ me(w, sd=1)", 1.2, method="ml")
def two_humps(rng: Generator) -> Columns:
    x = rng.normal(np.where(rng.random(2000) < 0.2, 2, -0.5), 0.3)
    return read(rng, x, 1, 1) | {"y": cases(rng, 1.2 * x - 1)}


@scenario("y ~ me(w, w2, w3) + z", 0.8)
def drifting_visits(rng: Generator) -> Columns:
    z = rng.normal(size=600)
    x = rng.normal(0.3 * z)
    w, w2, w3 = read(rng, x, 0.8, 3).values()
    return {
        "w": w,
        "w2": w2 + 0.6,
        "w3": first(300, w3 + 1.5),
        "z": z,
        "y": rng.normal(0.8 * x + z),
    }


@scenario("Surv(time, event) ~ me(w, reference=x) + z", -0.05)
def self_reported_weight(rng: Generator) -> Columns:
    z = 1.0 * (rng.random(800) < 0.5)
    x = rng.normal(72 + 10 * z, 12)
    time, end = np.exp(6 - 0.05 * x) * rng.weibull(1.3, 800), rng.uniform(2, 20, 800)
    reading = rng.normal(10 + 0.8 * x + 3 * z, 4)
    return {
        "time": np.minimum(time, end),
        "event": time < end,
        "w": reading,
        "x": first(120, x),
        "z": z,
    }


@scenario("y ~ me(w, reference=x)", 0.5)
def cases_overstate(rng: Generator) -> Columns:
    x = rng.normal(size=1200)
    y = cases(rng, 0.5 * x - 0.5)
    return {"y": y, "w": rng.normal(x + 0.5 * y, 0.6), "x": first(250, x)}


@scenario("y ~ me(w, reference=x)", 0.5)
def error_follows_a_continuous_outcome(rng: Generator) -> Columns:
    x = rng.normal(size=600)
    y = rng.normal(0.5 * x)
    return {"y": y, "w": rng.normal(x + 0.4 * y, 0.6), "x": first(100, x)}


@scenario("y ~ me(w, w2)", 0.5)
def second_reading_in_other_units(rng: Generator) -> Columns:
    x = rng.normal(5.5, 1, 400)
    w, w2 = read(rng, x, 0.5).values()
    return {"y": rng.normal(0.5 * x), "w": w, "w2": 2.2 * w2}


@scenario("y ~ me(w, w2)", 0.04)
def slipped_decimal_points(rng: Generator) -> Columns:
    x = rng.normal(130, 18, 500)
    readings = read(rng, x, 9)
    readings["w2"][:3] *= 10
    return readings | {"y": rng.normal(0.04 * x)}


@scenario("y ~ me(w, sd=9)", 0.04)
def slipped_points_in_a_lone_reading(rng: Generator) -> Columns:
    x = rng.normal(130, 18, 800)
    reading = rng.normal(x, 9) * np.where(np.arange(800) < 4, 10, 1)
    return {"w": reading, "y": cases(rng, 0.04 * x - 6)}


@scenario("y ~ me(w, w2)", 0.4, family="poisson")
def excess_zeros(rng: Generator) -> Columns:
    x = rng.normal(size=500)
    return read(rng, x, 0.7) | {"y": rng.poisson(np.exp(1 + 0.4 * x)) * (rng.random(500) < 0.7)}


@scenario("Surv(time, event) ~ me(w, w2)", 0.5)
def humped_hazard(rng: Generator) -> Columns:
    x = rng.normal(size=1000)
    time = np.exp(rng.logistic(0.5 * x, 0.5))
    return read(rng, x, 0.7) | {"time": np.minimum(time, 15), "event": time < 15}


@scenario("y ~ mc(w, sensitivity=0.85, specificity=0.88)", 0.7)
def impossible_specificity(rng: Generator) -> Columns:
    x = rng.random(1500) < 0.06
    return {"y": cases(rng, 0.7 * x - 1), "w": rng.random(1500) < np.where(x, 0.85, 0.02)}


@scenario("y ~ me(w, w2, sd=0.4)", 1)
def error_understated(rng: Generator) -> Columns:
    x = rng.normal(size=400)
    return read(rng, x, 0.9) | {"y": rng.normal(x)}


@scenario("y ~ me(w, reference=x)", 0.4)
def error_in_proportion(rng: Generator) -> Columns:
    x = rng.lognormal(0.5, 0.5, 1000)
    return {
        "y": rng.normal(0.4 * x, 0.5),
        "w": x * rng.lognormal(0, 0.35, 1000),
        "x": first(200, x),
    }


@scenario("y ~ mc(w, reference=x)", 0.8, method="simex")
def only_cases_validated(rng: Generator) -> Columns:
    x = rng.random(1500) < 0.3
    y = cases(rng, 0.8 * x - 1.5)
    reading = rng.random(1500) < np.where(x, 0.8, 0.1)
    return {"y": y, "w": reading, "x": np.where(y | (rng.random(1500) < 0.1), x, np.nan)}


def sound(rng: Generator, rows: int) -> Columns:
    """A column for each family, with every assumption true."""
    z = rng.normal(size=rows)
    x = rng.normal(0.4 * z)
    eta, category, validated = 0.5 * x + 0.3 * z, rng.random(rows) < expit(z), rows // 5
    time, end = np.exp(eta) * rng.weibull(1.5, rows), rng.exponential(3, rows)
    return read(rng, x, 0.7) | {
        "z": z,
        "x": first(validated, x),
        "y": rng.normal(eta),
        "case": cases(rng, eta - 1),
        "count": rng.poisson(np.exp(eta + 0.5)),
        "time": np.minimum(time, end),
        "event": time < end,
        "b": category ^ (rng.random(rows) < 0.15),
        "true_b": first(2 * validated, category),
        "ill": cases(rng, category + 0.3 * z - 1),
    }


SOUND = {
    "gaussian": {"formula": "y ~ me(w, w2, reference=x) + z"},
    "binomial": {"formula": "case ~ me(w, w2, reference=x) + z"},
    "poisson": {"formula": "count ~ me(w, w2) + z", "family": "poisson"},
    "weibull": {"formula": "Surv(time, event) ~ me(w, w2) + z"},
    "misclassified": {"formula": "ill ~ mc(b, reference=true_b) + z"},
}


def fit_sets(
    simulate: Callable[[Generator], Columns], call: dict[str, str], sets: int
) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    data = pd.concat(
        (pd.DataFrame(simulate(rng)).assign(set=k) for k in range(sets)), ignore_index=True
    )
    with warnings.catch_warnings(action="ignore"):
        return mm.fit_many(data=data, by="set", **call)


def score(own: Scenario, sets: int) -> dict[str, float]:
    found = fit_sets(own.simulate, own.call, sets).query("parameter == @own.parameter")
    ok = found[found["status"] == "ok"]
    return {
        "answered": len(ok) / sets,
        "widened": (ok["widened"] != "").sum() / sets,
        "wrong": ((ok["lower"] > own.truth) | (ok["upper"] < own.truth)).sum() / sets,
        "mean": ok["estimate"].mean(),
        "truth": own.truth,
    }


def false_alarms(call: dict[str, str], rows: int, sets: int) -> float:
    """The share of sound data sets that are widened, or called misfits."""
    found = fit_sets(lambda rng: sound(rng, rows), call, sets).groupby("set").first()
    return ((found["widened"] != "") | found["status"].str.startswith("misfit")).mean()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.misfits", description=__doc__)
    parser.add_argument("names", nargs="*", help="scenarios, or numbers of rows of sound data")
    parser.add_argument("--sets", type=int, default=200)
    parser.add_argument("--method", help="for those that name none")
    chosen = parser.parse_args()
    method = {"method": chosen.method} if chosen.method else {}
    for name in chosen.names or [*SCENARIOS, "100", "1000"]:
        started = time.process_time()
        if name.isdigit():
            found = {
                k: false_alarms(method | call, int(name), chosen.sets) for k, call in SOUND.items()
            }
        else:
            found = score(SCENARIOS[name]._replace(call=method | SCENARIOS[name].call), chosen.sets)
        figures = ", ".join(f"{key} {value:.3f}" for key, value in found.items())
        print(f"{name}: {figures} ({time.process_time() - started:.0f} CPU s)", flush=True)


if __name__ == "__main__":
    main()
