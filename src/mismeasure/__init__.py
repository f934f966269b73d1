"""Inference from imperfect measurements."""

import importlib
from typing import Any

# Names load on first use, so that importing the package starts no JAX backend.
_HOMES = {
    "ConvergenceWarning": "errors",
    "DataWarning": "errors",
    "Fit": "results.fit",
    "InputError": "errors",
    "SimexOptions": "estimators.simex",
    "compare": "fitting",
    "fit": "fitting",
    "fit_many": "fitting",
    "kinetics": "trajectories",
    "kinetics_many": "trajectories",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mismeasure' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mismeasure.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
