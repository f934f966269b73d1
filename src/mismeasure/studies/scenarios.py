"""A study's scenarios, and the form in which they and its other settings are recorded."""

import dataclasses
import hashlib
import itertools
import json
import numbers
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax

from mismeasure.engine.diagnostics import STATISTICS
from mismeasure.errors import InputError

ESTIMATE_COLUMNS = ("analysis", "replicate", "parameter", "truth", *STATISTICS, "status", "widened")
DIGEST_COLUMN = "data_digest"
RESERVED = (*ESTIMATE_COLUMNS, DIGEST_COLUMN, "measure", "value", "n_used", "n_failed", "n_widened")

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


def expand(settings: Mapping[str, object]) -> list[Scenario]:
    """Every combination of the settings' values."""
    if not isinstance(settings, Mapping):
        raise InputError("`scenarios` must map each setting to its values, as in {'n': [50, 200]}.")
    values = {}
    for name, given in settings.items():
        if name in RESERVED:
            raise InputError(
                f"The setting {name!r} would clash with a column of the results. Rename it."
            )
        given = given.tolist() if hasattr(given, "tolist") else given
        values[name] = list(given) if isinstance(given, list | tuple | range) else [given]
        distinct = {json.dumps(canonical(each)) for each in values[name]}
        if not distinct or len(distinct) < len(values[name]):
            raise InputError(f"The setting {name!r} needs one or more values, each of them once.")
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]
