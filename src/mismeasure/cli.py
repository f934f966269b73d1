"""The `mismeasure` command: arguments in, tables out. Nothing heavy is imported before it runs."""

import argparse
import gc
import io
import json
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from mismeasure.errors import InputError
from mismeasure.studies import BUILT_IN, load_study

if TYPE_CHECKING:
    from mismeasure.posterior.fit import Fit

BAD_INPUT, NOT_CONVERGED, INTERRUPTED = 2, 3, 130
_COLUMNS = {
    "id": "which rows are one person's",
    "counts": "how many people each row stands for",
    "weights": "sampling weights",
    "cluster": "the sampling design's clusters",
    "strata": "the sampling design's strata",
}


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
    fit.add_argument("--family", help="gaussian, binomial, poisson, ordinal, cox, weibull, ...")
    fit.add_argument("--method", help="bayes (default), ml, naive, calibration or simex")
    fit.add_argument("--effects", help="time (default) or hazard")
    fit.add_argument("--exposure", metavar="FORMULA", help="the exposure model, such as '~ age'")
    fit.add_argument(
        "--option", dest="options", action="append", metavar="KEY=VALUE", help="such as copies=500"
    )
    fit.add_argument(
        "--as-written", action="store_true", help="only report the tests of the model's assumptions"
    )
    for name, meaning in _COLUMNS.items():
        fit.add_argument(f"--{name}", metavar="COL", help=meaning)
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
    plan = command(_plan, "plan", "Find the cheapest design that reaches a power or a width.")
    for own in (study, plan):
        own.add_argument(
            "name", metavar="NAME|FILE.py:OBJECT", help=f"built in: {', '.join(BUILT_IN)}"
        )
    study.add_argument("--replicates", type=int, metavar="N", help="data sets per scenario")
    study.add_argument("--seed", type=int, help="(0)")
    study.add_argument("--out", metavar="DIR", help="keep finished chunks and the results here")
    study.add_argument("--shard", metavar="I/N", help="do job I of N that share --out")
    study.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    formats = ["table", "csv", "markdown", "latex"]
    study.add_argument("--format", dest="style", choices=formats, default="table")
    study.add_argument(
        "--measure",
        dest="measures",
        action="append",
        metavar="NAME",
        help="for a paper's table (bias and coverage); may be repeated",
    )
    study.add_argument("--parameter", help="for a paper's table (the first in the truth)")

    plan.add_argument(
        "pilot", nargs="?", metavar="file", help="a pilot's data, after a formula in place of NAME"
    )
    plan.add_argument("--parameter", help="whose interval counts")
    plan.add_argument(
        "--vary", required=True, action="append", metavar="SETTING=LOW,HIGH", help="may be repeated"
    )
    target = plan.add_mutually_exclusive_group(required=True)
    target.add_argument("--power", type=float, help="such as 0.8")
    target.add_argument("--width", type=float, help="the interval's mean width")
    plan.add_argument("--cost", metavar="EXPRESSION", help="such as 'n + 5 * validated' (the sum)")
    plan.add_argument("--given", action="append", metavar="SETTING=VALUE", help="hold it there")
    plan.add_argument("--analysis", help="its name, if the study has several")
    plan.add_argument("--family", help="the pilot's")
    plan.add_argument("--null", type=float, help="the value that stands for no effect (0)")
    plan.add_argument("--replicates", type=int, metavar="N", help="to confirm the answer (1000)")
    plan.add_argument("--seed", type=int, help="(0)")
    plan.add_argument("--format", dest="style", choices=["table", "json"], default="table")
    plan.add_argument("--plot", type=Path, metavar="FILE", help="save the plot, as PNG, PDF or SVG")
    return parser


def _add_fitting_arguments(parser: argparse.ArgumentParser, samplers: str) -> None:
    parser.add_argument(
        "--prior",
        dest="priors",
        action="append",
        metavar="KEY=VALUE",
        help="such as 'sigma=HalfNormal(2)'; may be repeated",
    )
    parser.add_argument("--level", type=float, help="of every interval (0.95)")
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

    chosen = {key: arguments.pop(key) for key in ("measures", "parameter") if key in arguments}
    if chosen and style == "csv":
        raise InputError("--format csv gives every measure. Leave out --measure and --parameter.")
    result = load_study(name).run(**arguments)
    if result.remaining:
        _write(sys.stderr, f"This shard is done. Others have {result.remaining} chunks to go.")
        return 0
    formats = {
        "table": lambda: repr(result.table(**chosen) if chosen else result),
        "csv": lambda: to_csv(result.performance),
        "markdown": lambda: result.to_markdown(**chosen),
        "latex": lambda: result.to_latex(**chosen),
    }
    _write(sys.stdout, formats[style]().rstrip("\n"))
    return 0


def _plan(
    name: str,
    vary: Sequence[str],
    style: str,
    pilot: str | None = None,
    family: str | None = None,
    given: Sequence[str] = (),
    cost: str | None = None,
    plot: Path | None = None,
    **arguments: Any,
) -> int:
    from mismeasure.regression.fitting import fit
    from mismeasure.studies.planning import plan

    if pilot is None and ("~" in name[1:] or family):
        raise InputError(
            "A pilot takes a formula and then its file: plan 'y ~ me(w1, w2)' pilot.csv"
        )
    if plot and not (plot.suffix in (".png", ".pdf", ".svg") and plot.parent.is_dir()):
        raise InputError(f"--plot takes a .png, .pdf or .svg file in a folder that exists: {plot}.")
    found = plan(
        load_study(name) if pilot is None else fit(name, pilot, family=family).as_study(),
        vary={key: _option(x.replace(":", ",")) for key, x in _pairs("--vary", vary).items()},
        given={key: _option(text) for key, text in _pairs("--given", given).items()},
        cost=_arithmetic(cost) if cost else None,
        **arguments,
    )
    record = {
        key: getattr(found, key)
        for key in ("design", "cost", "achieved", "mcse", "replicates", "n_failed")
    }
    _write(sys.stdout, json.dumps(record, indent=2) if style == "json" else found)
    if plot:
        found.plot().savefig(plot)
    return 0


def _arithmetic(text: str) -> Callable[..., Any]:
    """A function of the settings, written as an expression in a formula is."""
    import numpy as np

    from mismeasure.formulas.expressions import Expression
    from mismeasure.formulas.syntax import parse

    expression = Expression(parse(text))

    def cost(**settings: Any) -> object:
        if unknown := [name for name in expression.columns if name not in settings]:
            raise InputError(
                f"--cost names {unknown[0]!r}. The settings are {', '.join(settings)}."
            )
        return expression.apply({name: np.asarray(settings[name]) for name in expression.columns})

    return cost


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
