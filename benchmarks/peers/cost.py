#!/usr/bin/env python3
"""Print what a peer pays for a fit: CPU seconds to a smallest bulk ESS of 1,000, with warm-up.

    cost.py {jags,stan} {linear,logistic,weibull,kinetics} FILE.csv [FILE.csv ...]

Several files give their mean cost. Compilation, start-up and summaries are left out, in the peer's
favour. Files carry the columns of validation_*.csv, framingham_1615.csv, leukemia.csv or
nba_variants.csv. docs/benchmarks.md says how to install the peers.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from blackjax.diagnostics import ess_bulk

HERE = Path(__file__).parent
BUILD = Path(tempfile.gettempdir()) / "peer-models"
TARGET_ESS = 1000
MONITORED = r"^(a|b|precision|variance|shape|log_median|spread|sigma|weights)\b"


def linear(table, peer):
    if peer == "jags":
        return {**table[["y", "w", "z", "x"]].to_dict("list"), "n": len(table)}, {}
    rows = np.column_stack([np.ones(len(table)), table[["z", "w", "y", "x"]]])
    main, validated = rows[table.x.isna(), :4], rows[table.x.notna()]
    counts = {"n_main": len(main), "n_validated": len(validated)}
    return {**counts, "main": main.T @ main, "validated": validated.T @ validated}, {}


def logistic(table, peer):
    w1 = np.log((table.SBP21 + table.SBP22) / 2 - 50)
    w2 = np.log((table.SBP31 + table.SBP32) / 2 - 50)
    centre = (w1 + w2).mean() / 2
    z = (table.AGE - table.AGE.mean()) / table.AGE.std()
    data = {"n": len(table), "w1": w1 - centre, "w2": w2 - centre, "z": z, "y": table.FIRSTCHD}
    if peer == "jags":
        return data, {"x": (w1 + w2) / 2 - centre}
    nodes, weights = np.polynomial.hermite_e.hermegauss(5)
    return {**data, "n_nodes": 5, "nodes": nodes, "weights": weights / weights.sum()}, {}


def weibull(table, peer):
    covariates = pd.get_dummies(table[["treatment", "remission"]], drop_first=True, dtype=float)
    design = np.column_stack([np.ones(len(table)), covariates - covariates.mean()])
    time = table.time / np.exp(np.log(table.time).mean())
    data = {"n": len(table), "p": design.shape[1], "X": design}
    if peer == "stan":
        return {**data, "log_time": np.log(time), "event": table.event}, {}
    seen = table.event == 1
    data |= {"t": time.where(seen), "limit": time.where(~seen, 1e6), "censored": 1 - table.event}
    return data, {"shape": 1, "b": [0] * design.shape[1], "t": (time * 1.1).where(~seen)}


def kinetics(table, peer):
    if peer == "jags":
        raise SystemExit("kinetics has a Stan peer only")
    table = table[table.TestDateIndex.between(-14, 30)]
    subject = pd.factorize(table.PersonID)[0] + 1
    time, y = table.TestDateIndex.to_numpy(), 40 - table.CtT1.to_numpy()
    seen, n = y > 0, subject.max()
    data = {"n_subjects": n, "n_negative": (~seen).sum(), "n_positive": seen.sum(), "y": y[seen]}
    data |= {"negative": subject[~seen], "negative_time": time[~seen]}
    data |= {"positive": subject[seen], "positive_time": time[seen]}
    start = {"log_median": np.log([18, 4, 8]), "spread": [0.2, 0.4, 0.4], "sigma": 3}
    return data, {
        **start,
        "weights": [0.9, 0.05, 0.05],
        "peak_time": [0] * n,
        "u": np.zeros((n, 3)),
    }


def write_json(path, value):
    path.write_text(json.dumps(value, default=lambda array: array.tolist()).replace("NaN", "null"))


def run_jags(model, data, inits, folder):
    monitor = ["b", "shape"] if model == "weibull" else ["a", "b", "precision"]
    draws = 3000 if model == "logistic" else 10_000
    write_json(
        folder / "job.json", {"data": data, "inits": inits, "monitor": monitor, "draws": draws}
    )
    command = ["Rscript", HERE / "run_jags.R", HERE / f"{model}.jags", "job.json", "draws.csv"]
    printed = subprocess.run(
        command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    return [float(seconds) for seconds in printed.split()[-2:]]


def run_stan(model, data, inits, folder):
    program = BUILD / model
    if not program.exists():
        BUILD.mkdir(exist_ok=True)
        shutil.copyfile(HERE / f"{model}.stan", program.with_suffix(".stan"))
        make = ["make", "STANCFLAGS=--O1", program]
        subprocess.run(make, cwd=os.environ["CMDSTAN"], check=True, stdout=subprocess.DEVNULL)
    write_json(folder / "data.json", data)
    write_json(folder / "inits.json", inits)
    metric = "dense_e" if model in ("linear", "logistic", "weibull") else "diag_e"
    arguments = f"sample algorithm=hmc metric={metric} data file=data.json init=inits.json"
    arguments += " random seed=1 output file=draws.csv refresh=0"
    before = os.times()
    subprocess.run([program, *arguments.split()], cwd=folder, check=True, capture_output=True)
    cpu = sum(os.times()[2:4]) - sum(before[2:4])
    clocks = re.findall(
        r"([\d.]+) seconds \((?:Warm-up|Sampling)", (folder / "draws.csv").read_text()
    )
    # Stan's clocks also run while it waits for a core.
    clocks = np.array(clocks, float)
    return list(clocks * min(1, cpu / clocks.sum()))


def cost(peer, model, path):
    return cost_of(peer, model, *MODELS[model](pd.read_csv(path), peer))


def cost_of(peer, model, data, inits):
    with tempfile.TemporaryDirectory() as name:
        warmup, sampling = PEERS[peer](model, data, inits, Path(name))
        draws = pd.read_csv(Path(name) / "draws.csv", comment="#").filter(regex=MONITORED)
    smallest_ess = float(ess_bulk(draws.to_numpy()[None]).min())
    return warmup + sampling * TARGET_ESS / smallest_ess


MODELS = {"linear": linear, "logistic": logistic, "weibull": weibull, "kinetics": kinetics}
PEERS = {"jags": run_jags, "stan": run_stan}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("files", nargs="+", type=Path)
    chosen = parser.parse_args()
    print(f"{np.mean([cost(chosen.peer, chosen.model, path) for path in chosen.files]):.4g}")
