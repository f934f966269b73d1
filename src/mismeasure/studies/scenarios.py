"""A study's scenarios, and the form in which they and its other settings are recorded."""

import dataclasses
import hashlib
import itertools
import json
import numbers
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
import pandas as pd

from mismeasure.engine.diagnostics import STATISTICS
from mismeasure.errors import InputError

ESTIMATE_COLUMNS = ("analysis", "replicate", "parameter", "truth", *STATISTICS, "status", "widened")
DIGEST_COLUMN = "data_digest"
RESERVED = (*ESTIMATE_COLUMNS, DIGEST_COLUMN, "measure", "value", "n_used", "n_failed", "n_widened")
# Natural names for settings, which the estimates have for other things. There they are renamed.
RENAMED = {name: f"scenario_{name}" for name in ("sd", "lower", "upper", "median")}

Scenario = dict[str, object]
Json: TypeAlias = "bool | float | str | list[Json] | dict[str, Json] | None"


def canonical(value: Any) -> Json:
    """As JSON holds it, and the same for equal values: 1 and 1.0, a list and a tuple."""
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, Mapping):
        return {str(key): canonical(each) for key, each in sorted(value.items())}
    if isinstance(value, list | tuple | range):
        return [canonical(each) for each in value]
    if hasattr(value, "tolist"):
        return canonical(value.tolist())
    if hasattr(value, "log_prob"):
        # Sorted, because NumPyro orders its leaves differently in each process.
        leaves = sorted(map(canonical, jax.tree.leaves(value)), key=str)
        named = {name: getattr(value, name, None) for name in value.arg_constraints}
        return [type(value).__name__, canonical(named), leaves]
    if dataclasses.is_dataclass(value):
        return canonical({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    if callable(value):
        return getattr(value, "__qualname__", type(value).__name__)
    raise InputError(f"A study cannot record {value!r}. Use numbers, text, lists or dicts.")


def identify(scenario: Scenario) -> str:
    return hashlib.blake2b(json.dumps(canonical(scenario)).encode(), digest_size=8).hexdigest()


def expand(given: object) -> list[Scenario]:
    """The scenarios that are listed, or every combination of the settings' values."""
    if hasattr(given, "columns"):
        given = pd.DataFrame({name: list(given[name]) for name in given.columns}).to_dict("records")  # type: ignore[index]
    scenarios = _combinations(given) if isinstance(given, Mapping) else _listed(given)
    for name in scenarios[0]:
        if not isinstance(name, str):
            raise InputError(f"A setting's name must be text, not {name!r}.")
        if name in RESERVED and (name not in RENAMED or RENAMED[name] in scenarios[0]):
            raise InputError(
                f"The setting {name!r} would clash with a column of the results. Rename it."
            )
    return scenarios


def _combinations(settings: Mapping[str, Any]) -> list[Scenario]:
    values = {}
    for name, given in settings.items():
        given = given.tolist() if hasattr(given, "tolist") else given
        values[name] = list(given) if isinstance(given, list | tuple | range) else [given]
        distinct = {json.dumps(canonical(each)) for each in values[name]}
        if not distinct or len(distinct) < len(values[name]):
            raise InputError(f"The setting {name!r} needs one or more values, each of them once.")
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


def _listed(given: object) -> list[Scenario]:
    if not (
        isinstance(given, list | tuple) and given and all(isinstance(s, Mapping) for s in given)
    ):
        raise InputError(
            "`scenarios` must map each setting to its values, as in {'n': [50, 200]}, or list "
            "the scenarios, as in [{'n': 50, 'sd': 1}, {'n': 80, 'sd': 2}]."
        )
    scenarios: dict[str, Scenario] = {}
    for each in given:
        if each.keys() != given[0].keys():
            raise InputError(
                f"Every listed scenario needs the same settings, and {each} differs from "
                f"{given[0]}. Give each its value."
            )
        if identify(each) in scenarios:
            raise InputError(f"The scenario {each} is listed twice. List it once.")
        scenarios[identify(each)] = {
            name: each[name].item() if isinstance(each[name], np.generic) else each[name]
            for name in given[0]
        }
    return list(scenarios.values())
