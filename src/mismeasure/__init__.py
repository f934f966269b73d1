"""Inference from imperfect measurements."""

import importlib
from typing import Any

# Names load on first use, so that importing the package starts no JAX backend.
_EXPORTS = {
    "custom.sampling": ["Model", "sample", "sample_many"],
    "errors": ["ConvergenceWarning", "DataWarning", "InputError"],
    "regression.bias": ["bias_analysis"],
    "regression.estimators.simex": ["SimexOptions"],
    "regression.fitting": ["compare", "fit", "fit_many"],
    "lifetimes.incidence": ["cumulative_incidence"],
    "lifetimes.summaries": ["kaplan_meier", "life_table", "log_rank"],
    "trajectories.model.simulator": ["simulate_kinetics"],
    "posterior.fit": ["Fit"],
    "studies": ["load_study"],
    "studies.calibration_check": ["sbc"],
    "studies.planning": ["plan"],
    "studies.study": ["Study"],
    "trajectories.fitting": ["kinetics", "kinetics_many"],
}
_SUBMODULES = ["datasets", "densities"]
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted([*_HOMES, *_SUBMODULES])


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"mismeasure.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'mismeasure' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mismeasure.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
