"""Check the arguments that every way of fitting shares."""

import dataclasses
import numbers
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from mismeasure.engine.driver import Run
from mismeasure.errors import InputError

MOST_ESS = 100_000
MOST_DRAWS = 4_000_000  # over all chains


def one_of(name: str, value: Any, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise InputError(f"{name}={value!r} is not one of {', '.join(known)}.")
    return value


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and least <= value <= most and value == int(value)):
        raise InputError(
            f"{name} must be a whole number from {least:,} to {most:,}, not {value!r}."
        )
    return int(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name}={value!r} must be True or False.")
    return bool(value)


def checked_seed(seed: Any) -> int:
    return whole_number("seed", seed, 0, 2**64 - 1)


def checked_level(level: object) -> float:
    share = float(level) if isinstance(level, numbers.Real) else np.nan
    if not 0 < share < 1:
        raise InputError(
            f"level must be a number between 0 and 1, such as 0.95, not {level!r}."
            + (f" For {share:g}% intervals, give {share / 100:g}." if 1 < share < 100 else "")
        )
    return share


def make_run(
    ess: Any, draws: Any, warmup: Any, chains: Any, *, alone: bool, level: object = 0.95
) -> Run:
    """`alone` is for a single fit, which keeps its draws."""
    chains = 4 if chains is None else whole_number("chains", chains, 1, 64)
    return Run(
        ess=whole_number("ess", ess, 1, MOST_ESS),
        chains=chains,
        draws=None if draws is None else whole_number("draws", draws, 4, MOST_DRAWS // chains),
        warmup=None if warmup is None else whole_number("warmup", warmup, 0, 1_000_000),
        keep_draws=alone,
        alone=alone,
        level=checked_level(level),
    )


def as_record(options: Any, record: type) -> Any:
    if isinstance(options, record):
        return options
    known = [field.name for field in dataclasses.fields(record)]
    if not isinstance(options, Mapping | None):
        raise InputError(f"`options` must be a dict or a {record.__name__}.")
    for key in options or ():
        one_of("option", key, known)
    return record(**(options or {}))
