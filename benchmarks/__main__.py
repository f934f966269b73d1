"""Time each job in a process of its own, print the tables, and draw the ratios to the peers."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import pandas as pd

from benchmarks import data, jobs
from benchmarks.peers import cost
from mismeasure.posterior import plots

PEERS = Path(__file__).parent / "peers"
COMMAND = [sys.executable, "-m", "mismeasure"]
AGREEMENT = (
    "test_cases.py",
    "trajectories/test_kinetics.py",
    "regression/test_regression.py",
    "engine",
)
ROWS, SETS = (500, 5000), (16, 160)
Rows = Iterator[dict[str, Any]]
# Each job's size, its data, and on how many of its data sets each peer is timed.
COMPARISONS = {
    "linear": (
        1000,
        lambda: data.regression(250, 16, romann=True),
        {"Stan": 16, "JAGS": 8, "NumPyro": 8},
    ),
    "weibull": (1000, lambda: data.leukemia_like(64), {"Stan": 16, "JAGS": 4, "NumPyro": 64}),
    "logistic": (64, lambda: data.framingham_like(2), {"Stan": 2, "JAGS": 1, "NumPyro": 2}),
    "simex": (16, lambda: data.framingham_like(1), {"R glm": 1}),
    "kinetics": (173, lambda: data.trajectories(173), {"Stan": 1, "NumPyro": 1}),
}
INSTALLED = {
    "Stan": "CMDSTAN" in os.environ,
    "JAGS": bool(shutil.which("jags") and shutil.which("Rscript")),
    "R glm": bool(shutil.which("Rscript")),
    "NumPyro": True,
}


def output(*command: Any, **environment: str) -> str:
    arguments = list(map(str, command))
    return subprocess.check_output(arguments, text=True, env=os.environ | environment)


def seconds(*command: Any, **environment: str) -> float:
    started = time.perf_counter()
    output(*command, **environment)
    return time.perf_counter() - started


def run_job(name: str, *sizes: int, prefix: Sequence[str] = (), **environment: str) -> list[Any]:
    """Unless a job is given a cache, it compiles everything, whatever has run before."""
    environment = environment or {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [*prefix, sys.executable, "-m", "benchmarks.jobs", name, *sizes]
    return json.loads(output(*command, **environment))


def write_sets(frame: pd.DataFrame, folder: Path) -> list[Path]:
    for number, own in frame.groupby("set"):
        own.to_csv(folder / f"{number}.csv", index=False)
    return [folder / f"{number}.csv" for number in frame["set"].unique()]


def peer_cost(peer: str, name: str, files: list[Path]) -> float:
    if peer == "R glm":
        return float(output("Rscript", PEERS / "simex.R", files[0]))
    if peer == "NumPyro":
        return float(output(sys.executable, PEERS / "numpyro_models.py", "cost", name, *files))
    return sum(cost.cost(peer.lower(), name, file) for file in files) / len(files)


def beside_peers(folder: Path, only: list[str]) -> Rows:
    """CPU seconds for each converged fit."""
    for name, (size, make, peers) in COMPARISONS.items():
        if only and name not in only:
            continue
        files = write_sets(make(), folder)
        own = [job for job in jobs.BESIDE_PEERS if job.split()[0] == name]
        timed = {job: run_job(f"peers/{job}", size)[0] for job in own}
        for peer in filter(INSTALLED.get, peers):
            theirs = peer_cost(peer, name, files[: peers[peer]])
            for job, ours in timed.items():
                each = ours["cpu"] / ((1 if name == "kinetics" else size) - ours["flagged"])
                row = {"job": job, "peer": peer, "theirs": theirs, "ours": each}
                row["ratio"] = theirs / each
                yield row | {key: ours[key] for key in ("compile", "MiB", "flagged")}


def whole_processes(folder: Path, only: list[str]) -> Rows:
    """Seconds on the clock, compilation included."""
    [file] = write_sets(data.framingham_like(1), folder)
    cache = {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache")}
    imports = "import blackjax, formulaic, jax, numpyro, optax, pandas"
    timed = {
        "fit, empty cache": lambda: seconds(*COMMAND, "fit", jobs.FRAMINGHAM, file, **cache),
        "fit, warm cache": lambda: seconds(*COMMAND, "fit", jobs.FRAMINGHAM, file, **cache),
        "a NumPyro script": lambda: seconds(
            sys.executable, PEERS / "numpyro_models.py", "script", file
        ),
        "importing the dependencies": lambda: seconds(sys.executable, "-c", imports),
        "study validation": lambda: seconds(*COMMAND, "study", "validation", **cache),
        "study prior-sensitivity": lambda: seconds(*COMMAND, "study", "prior-sensitivity", **cache),
    }
    for name, measure in timed.items():
        yield {"process": name, "seconds": measure()}
    if INSTALLED["JAGS"]:
        inputs = [
            cost.linear(own, "jags")
            for _, own in data.regression(250, 4, romann=True).groupby("set")
        ]
        each = sum(sum(cost.run_jags("linear", *own, folder)) for own in inputs) / len(inputs)
        yield {"process": "JAGS, 2,400 fits of 11,000 iterations (from 4)", "seconds": 2400 * each}


def features(folder: Path, only: list[str]) -> Rows:
    """Each feature through each interface. Sizes are rows, or data sets of 250 rows."""
    cache = {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache")}
    files = {rows: folder / f"{rows}.csv" for rows in ROWS}
    for rows, file in files.items():
        data.regression(rows).to_csv(file, index=False)
    for name, arguments in jobs.FEATURES.items():
        if only and name not in only:
            continue
        # A study runs the code that fit_many compiled, and the command that of fit.
        for interface, sizes in {"fit": ROWS, "fit_many": SETS, "Study": SETS}.items():
            for size, found in zip(
                sizes, run_job(f"{interface}/{name}", *sizes, **cache), strict=True
            ):
                yield {"feature": name, "through": interface, "size": size} | found
        flags = [f"--{key}={value}" for key, value in arguments.items() if key != "formula"]
        for rows, file in files.items():
            wall = seconds(
                *COMMAND, "fit", arguments["formula"], file, *flags, "--format=csv", **cache
            )
            yield {"feature": name, "through": "command", "size": rows, "wall": wall}


def scaling(folder: Path, only: list[str]) -> Rows:
    """Jobs at two sizes, ten times apart, and a study on one core and on all."""
    sizes = {"fit/gaussian": 20_000, "fit/binomial": 20_000, "covariates": 3, "peers/kinetics": 50}
    sizes |= {"predict": 2000, "own model": 2000, "linear study": 512, "validation": 64}
    for name, size in sizes.items():
        if not only or name.split("/")[-1] in only:
            for each, found in zip((size, 10 * size), run_job(name, size, 10 * size), strict=True):
                yield {"job": name, "size": each} | found
    if shutil.which("taskset") and (not only or "linear study" in only):
        [found] = run_job("linear study", 5120, prefix=["taskset", "-c", "0"])
        yield {"job": "linear study, one core", "size": 5120} | found


def throughput(folder: Path, only: list[str]) -> Rows:
    """Converged fits for each second on the clock, in studies sized for the device."""
    sizes = {"linear study": 32_768, "logistic study": 4096}
    for name, size in sizes.items():
        if not only or name in only:
            size //= 32 if jax.default_backend() == "cpu" else 1
            found = output(sys.executable, "-m", "benchmarks.throughput", name, size)
            yield {"job": name, "replicates": size} | json.loads(found)


def host(folder: Path, only: list[str]) -> Rows:
    """Compiled calls and the host's time, in a chunk of the linear study on an accelerator."""
    yield json.loads(output(sys.executable, "-m", "benchmarks.throughput", "linear study"))


def agreement(folder: Path, only: list[str]) -> Rows:
    """The tests against reference results, on this device."""
    tests = Path(__file__).parents[1] / "tests"
    files = [tests / name for name in AGREEMENT]
    finished = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *files], capture_output=True, text=True
    )
    print(finished.stdout, file=sys.stderr)
    yield {"passed": finished.returncode == 0, "pytest": finished.stdout.splitlines()[-1]}


def draw(table: pd.DataFrame, path: Path) -> None:
    figure, axis = plots.single()
    bars = axis.barh(table["job"] + " against " + table["peer"], table["ratio"], log=True)
    axis.bar_label(bars, fmt="{:,.0f}×", padding=3)
    axis.set(xlabel="their CPU time over ours", ylim=(len(table) - 0.5, -0.5))
    figure.savefig(path, dpi=110)


SECTIONS = {
    "agreement": agreement,
    "throughput": throughput,
    "host": host,
    "peers": beside_peers,
    "processes": whole_processes,
    "features": features,
    "scaling": scaling,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    # A CPU that stands in for an accelerator needs 15 GiB, so it does so only when asked.
    usual = [name for name in SECTIONS if name != "host" or jax.default_backend() != "cpu"]
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=usual)
    parser.add_argument("--only", nargs="+", default=[], metavar="JOB")
    parser.add_argument("--without", nargs="+", choices=INSTALLED, default=[], metavar="PEER")
    parser.add_argument("--figure", type=Path, default=Path("benchmarks.png"))
    chosen = parser.parse_args()
    INSTALLED.update(dict.fromkeys(chosen.without, False))
    absent = [peer for peer, present in INSTALLED.items() if not present]
    devices = [device.device_kind for device in jax.local_devices()]
    print(f"jax {jax.__version__} on {devices}, {os.cpu_count()} cores. Peers left out: {absent}.")
    for section in chosen.sections:
        rows = []
        with tempfile.TemporaryDirectory() as folder:
            for row in SECTIONS[section](Path(folder), chosen.only):
                print(row, file=sys.stderr, flush=True)
                rows.append(row)
        table = pd.DataFrame(rows)
        print(f"\n{SECTIONS[section].__doc__}")
        print(table.to_string(index=False, float_format="{:.4g}".format))
        if section == "peers" and rows:
            draw(table, chosen.figure)


if __name__ == "__main__":
    main()
