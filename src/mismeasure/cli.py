"""The `mismeasure` command: arguments in, tables out. Nothing heavy is imported before it runs."""

import argparse
import gc
import io
import json
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from mismeasure.errors import InputError
from mismeasure.studies import BUILT_IN, load_study

if TYPE_CHECKING:
    from mismeasure.posterior.fit import Fit

BAD_INPUT, NOT_CONVERGED, INTERRUPTED = 2, 3, 130


def run() -> int:
    """`main`, for a process that does nothing else."""
    # Importing and tracing make millions of objects that live on, which the collector would keep
    # looking through, and once more at exit.
    gc.set_threshold(200_000, 20)
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a result must not be lost for want of a ×
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return main()
    finally:
        _write(sys.stdout, "", end="")  # argparse leaves its help unflushed
        gc.freeze()


def _write(stream: TextIO, text: object, end: str = "\n") -> None:
    """A reader that has left, as `head` does, is no error, and the work must still be saved."""
    try:
        print(text, end=end, file=stream, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main(arguments: Sequence[str] | None = None) -> int:
    chosen = vars(_parser().parse_args(arguments))
    command = chosen.pop("command")
    with warnings.catch_warnings(action="default", category=UserWarning):
        warnings.showwarning = lambda message, *_, **__: _write(sys.stderr, f"warning: {message}")
        try:
            return int(command(**chosen))
        except (InputError, OSError) as error:
            _write(sys.stderr, f"error: {error}")
            return BAD_INPUT
        except KeyboardInterrupt:
            _write(sys.stderr, "Interrupted.")
            return INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mismeasure",
        description="Inference from imperfect measurements.",
        epilog="Exit status: 0 done, 2 bad input, 3 a single fit that is flagged.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Any, name: str, summary: str) -> argparse.ArgumentParser:
        own = commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS
        )
        own.set_defaults(command=function)
        return own

    fit = command(_fit, "fit", "Fit a regression to a file.")
    fit.add_argument("formula", help="such as 'y ~ me(w1, w2) + age'")
    fit.add_argument("data", metavar="file", help="CSV, TSV, Excel, Parquet, Stata, SAS, SPSS, ...")
    fit.add_argument("--family", help="gaussian, binomial, poisson, weibull, lognormal, ...")
    fit.add_argument("--method", help="bayes (default), ml, naive, calibration or simex")
    fit.add_argument("--effects", help="time (default) or hazard")
    fit.add_argument("--exposure", metavar="FORMULA", help="the exposure model, such as '~ age'")
    fit.add_argument(
        "--option", dest="options", action="append", metavar="KEY=VALUE", help="such as copies=500"
    )
    fit.add_argument(
        "--as-written", action="store_true", help="only report the tests of the model's assumptions"
    )
    _add_fitting_arguments(fit, "auto (default), independence, hmc, nuts, gibbs or rwm")

    kinetics = command(_kinetics, "kinetics", "Fit trajectories with a detection limit to a file.")
    kinetics.add_argument("data", metavar="file", help="a row for each test")
    kinetics.add_argument("--value", required=True, metavar="COL", help="the readings")
    kinetics.add_argument("--time", required=True, metavar="COL", help="numbers or dates")
    kinetics.add_argument("--lod", required=True, type=_number_or_text, help="a number or a column")
    kinetics.add_argument("--scale", required=True, choices=["raw", "log", "ct"])
    kinetics.add_argument("--subject", metavar="COL", help="left out, all rows are one subject")
    kinetics.add_argument("--covariates", metavar="FORMULA", help="such as '~ vaccinated'")
    kinetics.add_argument("--baseline", type=float, help="the triangle's base, if not the limit")
    kinetics.add_argument(
        "--centre",
        action=argparse.BooleanOptionalAction,
        help="count time from each subject's highest reading (the default)",
    )
    kinetics.add_argument(
        "--censor",
        action=argparse.BooleanOptionalAction,
        help="--no-censor takes non-detects for readings at the limit, which is biased",
    )
    _add_fitting_arguments(kinetics, "auto (default), gibbs or nuts")

    study = command(_study, "study", "Run a simulation study, or resume one.")
    study.add_argument(
        "name", metavar="NAME|FILE.py:OBJECT", help=f"built in: {', '.join(BUILT_IN)}"
    )
    study.add_argument("--replicates", type=int, metavar="N", help="data sets per scenario")
    study.add_argument("--seed", type=int, help="(0)")
    study.add_argument("--out", metavar="DIR", help="keep finished chunks and the results here")
    study.add_argument("--shard", metavar="I/N", help="do job I of N that share --out")
    study.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    study.add_argument("--format", dest="style", choices=["table", "csv"], default="table")
    return parser


def _add_fitting_arguments(parser: argparse.ArgumentParser, samplers: str) -> None:
    parser.add_argument(
        "--prior",
        dest="priors",
        action="append",
        metavar="KEY=VALUE",
        help="such as 'sigma=HalfNormal(2)'; may be repeated",
    )
    parser.add_argument("--sampler", help=samplers)
    parser.add_argument("--ess", type=int, help="the effective sample size to reach (1000)")
    parser.add_argument("--draws", type=int, help="draws per chain, in place of --ess")
    parser.add_argument("--warmup", type=int, help="iterations per chain to discard")
    parser.add_argument("--chains", type=int, help="(4)")
    parser.add_argument("--seed", type=int, help="(0)")
    parser.add_argument("--format", dest="style", choices=["table", "csv", "json"], default="table")
    parser.add_argument("--out", type=Path, metavar="DIR", help="save the summary, plots and draws")
    parser.add_argument("--overwrite", action="store_true", help="replace a result saved in --out")


def _pairs(flag: str, entries: Sequence[str]) -> dict[str, str]:
    """KEY=VALUE, split at the first '=' outside brackets, since either side may hold more."""
    pairs = {}
    for entry in entries:
        splits = [(entry[:i], entry[i + 1 :]) for i, mark in enumerate(entry) if mark == "="]
        whole = [(k, v) for k, v in splits if sum(map(k.count, "([")) == sum(map(k.count, ")]"))]
        if not whole or whole[0][0].strip() in pairs:
            raise InputError(f"{flag} takes KEY=VALUE, with each key once, and got {entry!r}.")
        pairs[whole[0][0].strip()] = whole[0][1].strip()
    return pairs


def _option(text: str) -> Any:
    try:
        return json.loads(f"[{text}]" if "," in text and "[" not in text else text)
    except ValueError:
        return text


def _number_or_text(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _fit(options: Sequence[str] = (), **arguments: Any) -> int:
    from mismeasure.regression.fitting import fit

    read = {key: _option(text) for key, text in _pairs("--option", options).items()}
    return _run_fit(fit, options=read or None, **arguments)


def _kinetics(**arguments: Any) -> int:
    from mismeasure.trajectories.fitting import kinetics

    return _run_fit(kinetics, **arguments)


def _study(name: str, style: str, **arguments: Any) -> int:
    from mismeasure.posterior.tables import to_csv

    result = load_study(name).run(**arguments)
    if result.remaining:
        _write(sys.stderr, f"This shard is done. Others have {result.remaining} chunks to go.")
    else:
        _write(sys.stdout, to_csv(result.performance).rstrip("\n") if style == "csv" else result)
    return 0


def _run_fit(
    fitter: Any,
    style: str,
    priors: Sequence[str] = (),
    out: Path | None = None,
    overwrite: bool = False,
    **arguments: Any,
) -> int:
    from mismeasure.posterior import saving

    if out is not None:
        saving.refuse_to_overwrite(out, overwrite)
    result: Fit = fitter(priors=_pairs("--prior", priors), **arguments)
    _write(sys.stdout, saving.FORMATS[style](result).rstrip("\n"))
    if result.widened and style == "csv":
        _write(sys.stderr, f"note: the model was widened: {result.widened}.")
    if out is not None:
        saving.save(result, out)
    return 0 if result.converged else NOT_CONVERGED
