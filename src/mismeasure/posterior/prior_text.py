"""Priors as users write and read them."""

import ast
import difflib
import functools
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from numpyro import distributions

from mismeasure.errors import InputError
from mismeasure.posterior.priors import Quantity


def as_mapping(given: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping | None):
        raise InputError("`priors` must be a dict, such as {'coefficients': 'Normal(0, 10)'}.")
    return given or {}


def unknown_key(key: Any, known: list[str], parameters: list[str]) -> InputError:
    if key in parameters:
        return InputError(f"{key} takes no prior: the formula states it, or its prior is uniform.")
    close = difflib.get_close_matches(str(key), known, 1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    listed = ", ".join(name for name in known if not name.startswith("exp("))
    return InputError(
        f"The prior {key!r} names nothing in this model.{hint} The keys are: {listed}."
    )


def narrowed(key: str, prior: Any, quantity: Quantity, lower: float, upper: float) -> tuple:
    """A parameter's range, within what its prior on `quantity` allows."""
    support = getattr(prior, "support", None)
    ends = np.array(
        [getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)]
    )
    if isinstance(prior, float):
        ends = np.array([prior, prior])
    if quantity != "itself":
        with np.errstate(divide="ignore"):
            ends = {"square": np.sqrt, "exp": np.log}[quantity](np.maximum(ends, 0))
    if not (ends[1] > lower and ends[0] <= upper):
        raise InputError(f"The prior for {key!r} allows no value that this parameter can take.")
    return max(ends[0], lower), min(ends[1], upper)


def read_prior(key: str, value: Any, event_shape: tuple[int, ...] = ()) -> Any:
    """A distribution with float64 parameters, a number that fixes the value, or None for flat."""
    if isinstance(value, str):
        try:
            value = _parse(value.strip())
        except (SyntaxError, ValueError, TypeError, AssertionError, AttributeError) as error:
            raise InputError(
                f"Cannot read the prior {value!r} for {key!r}: {error}. Write a NumPyro "
                "distribution with numbers, such as 'Normal(0, 10)', or 'flat', or a number."
            ) from error
        if value is None:
            return None
    if (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and np.isfinite(float(value))
    ):
        return float(value)
    if not isinstance(value, distributions.Distribution):
        raise InputError(
            f"The prior for {key!r} must be a NumPyro distribution, its text, 'flat' or a finite "
            f"number, not {value!r}."
        )
    if value.is_discrete or value.shape() != event_shape:
        size = f"{event_shape[0]} numbers" if event_shape else "one number"
        raise InputError(f"The prior for {key!r} must be a continuous distribution of {size}.")
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), value)


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> Any:
    if text.lower() == "flat":
        return None
    tree = ast.parse(text, mode="eval").body
    if not isinstance(tree, ast.Call):
        return float(text)
    name = ast.unparse(tree.func)
    family = getattr(distributions, name, None)
    if not (isinstance(family, type) and issubclass(family, distributions.Distribution)) and (
        name not in ("TruncatedNormal", "TruncatedCauchy")
    ):
        raise ValueError(f"NumPyro has no distribution {name}")

    def number(node: ast.expr) -> np.ndarray:
        try:
            return np.asarray(ast.literal_eval(node), float)
        except ValueError:
            raise ValueError(f"{ast.unparse(node)} is not a plain number") from None

    keywords = {str(each.arg): number(each.value) for each in tree.keywords}
    with jax.enable_x64(True):
        return family(*map(number, tree.args), **keywords, validate_args=True)  # type: ignore[misc]


def describe_distribution(distribution: Any, element: int = 0) -> str:
    if distribution is None:
        return "flat"
    name = type(distribution).__name__
    if "Truncated" in name:
        ends = [
            f"{end}={getattr(distribution, end):.4g}"
            for end in ("low", "high")
            if hasattr(distribution, end)
        ]
        return f"Truncated{describe_distribution(distribution.base_dist)[:-1]}, {', '.join(ends)})"
    arguments = [
        np.ravel(getattr(distribution, key, np.nan)) for key in distribution.arg_constraints
    ]
    return f"{name}({', '.join(f'{each[element % len(each)] + 0.0:.4g}' for each in arguments)})"
