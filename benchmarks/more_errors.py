"""Coverage and cost of error in outcomes, missing covariates, and the rarer kinds of error.

    python -m benchmarks.more_errors coverage [--sets N] [--rows N] [--method M] [NAME...]
    python -m benchmarks.more_errors timing [--rows N...] [--method M] [NAME...]

Every assumption holds in these data. Where a fit has a prior on an error's size, each data set
draws that size from it. Times are CPU seconds for one fit, once it is compiled.
"""

import argparse
import time
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit

import mismeasure as mm

BELIEF = {"sensitivity": (85, 15), "specificity": (90, 10)}
LOGISTIC = "logistic"  # what the others' times are set against


class Part(NamedTuple):
    formula: str
    parameter: str
    truth: float
    call: dict[str, object] = {}  # noqa: RUF012


def believed(name: str) -> dict[str, object]:
    return {"priors": {f"{role}[{name}]": f"Beta{each}" for role, each in BELIEF.items()}}


ORDINAL, LOGNORMAL = {"family": "ordinal"}, {"family": "lognormal"}
PARTS = {
    LOGISTIC: Part("case ~ me(w, w2) + z", "w", 0.8),
    "outcome-replicates": Part("me(y1, y2) ~ x + z", "x", 0.5),
    "outcome-sd": Part("me(y1, sd=0.6) ~ x + z", "sigma", 1),
    "outcome-calibrated": Part("me(said, reference=y_v, error='calibrated') ~ x + z", "x", 0.5),
    "outcome-by": Part("me(told, reference=y_v, error='calibrated', by=b) ~ x + z + b", "b", 0),
    "outcome-multiplicative": Part(
        "me(exp(y1), exp(y2), error='multiplicative') ~ x + z", "x", 0.5, LOGNORMAL
    ),
    "outcome-validated": Part("mc(seen, reference=case_v) ~ x + z", "x", 0.8),
    "outcome-fixed": Part("mc(seen, sensitivity=0.85, specificity=0.9) ~ x + z", "x", 0.8),
    "outcome-believed": Part("mc(unsure) ~ x + z", "x", 0.8, believed("unsure")),
    "outcome-differential": Part("mc(recalled, reference=ill_v, by=b) ~ b + z", "b", 0.8),
    "outcome-ordinal": Part("mc(graded, reference=grade_v) ~ x + z", "x", 0.8, ORDINAL),
    "prevalence": Part("mc(test) ~ 1", "Intercept", -0.8, believed("test")),
    "mi-continuous": Part("case ~ mi(x_m) + z", "x_m", 0.8),
    "mi-several": Part("u ~ mi(x_m) + mi(c_m) + z", "c_m[T.c]", 0),
    "three-levels": Part("risk ~ mc(c_w, reference=c_v) + z", "c_w[T.2]", 1),
    "two-mc": Part(
        "both ~ mc(b_w, reference=b_v) + mc(d_w, sensitivity=0.85, specificity=0.9) + z", "b_w", 0.8
    ),
    "by-row": Part("ill ~ mc(b_r, sensitivity=se, specificity=0.9) + z", "b_r", 0.8),
    "reliability": Part(f"case ~ me(w, reliability={1.25 / 1.74:.4f}) + z", "w", 0.8),
    "reliability-prior": Part(
        "y ~ me(w_r) + z", "w_r", 0.5, {"priors": {"reliability[w_r]": "Beta(72, 28)"}}
    ),
    "noisy-reference": Part("y ~ me(q, reference=(r1, r2), error='calibrated') + z", "q", 0.5),
    "exact-limit": Part("case ~ me(x_l, sd=0, lod=-0.5) + z", "x_l", 0.8),
    "step": Part("high ~ I(me(w, w2) >= 0.5) + z", "I(w >= 0.5)", 1),
    "step-and-slope": Part("u ~ I(me(w, w2) >= 0.5) + me(w, w2) + z", "I(w >= 0.5)", 0),
    "steps": Part("stairs ~ I(me(w, w2) >= -0.5) + I(me(w, w2) >= 0.5) + z", "I(w >= 0.5)", 1),
    "product": Part("joint ~ me(w, w2) * me(v, sd=0.5) + z", "w:v", 0.4),
    "curve-beside": Part("bent ~ I(me(w, w2) ** 2) + me(v, sd=0.5) + z", "I(w ** 2)", 0.3),
    "multiplicative-beside": Part(
        "grown ~ me(m, m2, error='multiplicative') + me(v, sd=0.5) + z", "m", 0.5
    ),
    "ordinal": Part("grade ~ me(w, w2) + z", "w", 0.8, ORDINAL),
    "table": Part("sick ~ mc(e)", "e", 0.7, believed("e") | {"counts": "n"}),
}


def simulate(rng: Generator, rows: int) -> dict[str, np.ndarray]:
    """A column for each part. A name that ends in _v is seen on validation rows, and _m on most."""

    def chance(log_odds: np.ndarray | float) -> np.ndarray:
        return 1.0 * (rng.random(rows) < expit(log_odds))

    def misread(truth: np.ndarray, sensitivity: object, specificity: object) -> np.ndarray:
        return 1.0 * (rng.random(rows) < np.where(truth, sensitivity, np.subtract(1, specificity)))

    def mixed_up(truth: np.ndarray) -> np.ndarray:
        return np.where(rng.random(rows) < 0.75, truth, rng.integers(3, size=rows))

    z = rng.normal(size=rows)
    x = rng.normal(0.5 * z)
    other, b = rng.normal(0.3 * x), chance(0.5 * z - 0.3)
    d, c = chance(b - 0.5), np.argmax(rng.gumbel(size=(rows, 3)) + np.outer(z, [0, 0.3, 0.6]), 1)
    y, case, ill = rng.normal(0.5 * x + 0.3 * z), chance(0.8 * x - 0.3 * z), chance(0.8 * b - 0.5)
    grade, se = np.digitize(rng.logistic(0.8 * x), [-0.8, 0.8]), rng.uniform(0.7, 0.95, rows)
    accuracy, reliability = [rng.beta(*each) for each in BELIEF.values()], rng.beta(72, 28)
    validated, u = np.where(rng.random(rows) < 0.3, 1, np.nan), rng.normal(0.5 * x + 0.3 * z)
    return {
        **{"z": z, "x": x, "b": b, "y": y, "u": u, "case": case, "ill": ill, "grade": grade},
        **{name: rng.normal(x, 0.7) for name in ("w", "w2")},
        **{name: rng.normal(y, 0.6) for name in ("y1", "y2")},
        **{name: validated * rng.normal(x, 0.6) for name in ("r1", "r2")},
        **{name: rng.lognormal(0.5 * x, 0.3) for name in ("m", "m2")},
        **{"y_v": validated * y, "case_v": validated * case, "ill_v": validated * ill},
        **{"b_v": validated * b, "c_v": validated * c, "grade_v": validated * grade},
        "v": rng.normal(other, 0.5),
        "q": rng.normal(1 + 0.7 * x, 0.5),
        "w_r": rng.normal(x, np.sqrt(1.25 * (1 / reliability - 1))),
        "said": rng.normal(1 + 0.7 * y + 0.3 * z, 0.5),
        "told": rng.normal(0.5 * b + (0.9 - 0.2 * b) * y, 0.4 + 0.3 * b),
        "seen": misread(case, 0.85, 0.9),
        "unsure": misread(case, *accuracy),
        "recalled": misread(ill, 0.75 + 0.15 * b, 0.9 - 0.1 * b),
        "graded": mixed_up(grade),
        "test": misread(chance(-0.8), *accuracy),
        "x_m": np.where(chance(1 + 0.5 * z), x, np.nan),
        "c_m": np.where(chance(1 + u), np.array([*"abc"])[c], None),
        "x_l": np.maximum(x, -0.5),
        "c_w": mixed_up(c),
        "b_w": misread(b, 0.85, 0.9),
        "d_w": misread(d, 0.85, 0.9),
        "b_r": misread(b, se, 0.9),
        "se": se,
        "risk": chance(0.5 * c - 0.5),
        "both": chance(0.8 * b + 0.5 * d - 0.7),
        "high": chance((x >= 0.5) - 0.5),
        "stairs": rng.normal(0.5 * (x >= -0.5) + (x >= 0.5)),
        "joint": rng.normal(0.5 * x + 0.3 * other + 0.4 * x * other),
        "bent": rng.normal(0.3 * x**2 + 0.5 * other),
        "grown": rng.normal(0.5 * np.exp(0.5 * x) + 0.5 * other),
    }


def table(rng: Generator, rows: int) -> dict[str, np.ndarray]:
    """Half are cases, and the log odds ratio is 0.7."""
    sensitivity, specificity = (rng.beta(*each) for each in BELIEF.values())
    exposed = expit(np.array([-0.8, -0.1]))
    ones = rng.binomial(rows // 2, exposed * sensitivity + (1 - exposed) * (1 - specificity))
    cells = {"sick": np.array([0, 1, 0, 1]), "e": np.array([1, 1, 0, 0])}
    return cells | {"n": np.append(ones, rows // 2 - ones)}


def data_for(part: Part, rng: Generator, rows: int) -> pd.DataFrame:
    if "counts" in part.call:
        return pd.DataFrame(table(rng, rows))
    columns = simulate(rng, rows)
    return pd.DataFrame({name: own for name, own in columns.items() if name in part.formula})


def coverage(part: Part, sets: int, rows: int, method: str) -> str:
    """A data set with no answer counts as one that is not covered."""
    rng = np.random.default_rng(0)
    data = pd.concat([data_for(part, rng, rows).assign(set=k) for k in range(sets)])
    found = mm.fit_many(part.formula, data, by="set", method=method, **part.call)
    own = found[found["parameter"] == part.parameter]
    ok = own["status"] == "ok"
    covered = ok & (own["lower"] <= part.truth) & (part.truth <= own["upper"])
    flags = own.loc[~ok, "status"].str[:80].value_counts().to_dict()
    return (
        f"covered {covered.sum() / sets:.1%}, flagged {1 - ok.sum() / sets:.1%}, widened "
        f"{(own['widened'] != '').sum() / sets:.1%}, mean {own.loc[ok, 'estimate'].mean():.3f} "
        f"for {part.truth} {flags or ''}"
    )


def seconds(part: Part, rows: int, method: str) -> float:
    data = data_for(part, np.random.default_rng(0), rows)
    mm.fit(part.formula, data, method=method, **part.call)
    started = time.process_time()
    fit = mm.fit(part.formula, data, method=method, **part.call)
    return time.process_time() - started if fit.converged else np.nan


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.more_errors", description=__doc__)
    parser.add_argument("task", choices=["coverage", "timing"])
    parser.add_argument("names", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--sets", type=int, default=500)
    parser.add_argument("--rows", type=int, nargs="+")
    parser.add_argument("--method", default="bayes")
    chosen = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    for rows in chosen.rows or ([400] if chosen.task == "coverage" else [400, 5000]):
        unit = seconds(PARTS[LOGISTIC], rows, chosen.method) if chosen.task == "timing" else 0
        for name in chosen.names or PARTS:
            started = time.process_time()
            if chosen.task == "coverage":
                figures = coverage(PARTS[name], chosen.sets, rows, chosen.method)
            else:
                own = seconds(PARTS[name], rows, chosen.method)
                figures = f"{own:.3f} s, {own / unit:.1f}× a logistic fit"
            spent = time.process_time() - started
            print(f"{name}, {rows:,} rows: {figures} ({spent:.0f} CPU s in all)", flush=True)


if __name__ == "__main__":
    main()
