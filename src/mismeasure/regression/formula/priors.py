"""Name a model's parameters, and read the priors that users put on them."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mismeasure.errors import InputError
from mismeasure.posterior.parameters import Limits, Slot
from mismeasure.posterior.prior_text import as_mapping, narrowed, read_prior, unknown_key
from mismeasure.posterior.priors import Prior, Priors, Quantity
from mismeasure.regression.formula.design import Layout
from mismeasure.regression.structure import ACCURACY, COEFFICIENTS, CORRELATION, PREVALENCE, SCALE

_DOMAINS = {
    **dict.fromkeys(["scale", "error_sd", "exposure_sd"], (0.0, np.inf)),
    "accuracy": (0.0, 1.0),
    "correlation": (-1.0, 1.0),
}
_GROUPS = ("coefficients", "variances")


class Target(NamedTuple):
    """What a key of `priors` refers to."""

    slot: Slot
    place: int
    quantity: Quantity = "itself"


def parameter_names(layout: Layout) -> dict[Slot, list[str]]:
    formula, structure = layout.formula, layout.structure
    names = {COEFFICIENTS: layout.names, SCALE: [structure.family.scale_name or ""]}
    for j, term in enumerate(formula.measured):
        names[Slot("error_sd", j)] = [f"error_sd[{term.name}]"]
        names[Slot("calibration", j)] = [
            f"calibration[{term.name}, {part}]" for part in ("Intercept", "slope")
        ]
        names[Slot("exposure", j)] = [f"exposure[{term.name}, {z}]" for z in layout.exposure_names]
        names[Slot("exposure_sd", j)] = [f"exposure_sd[{term.name}]"]
    pairs = itertools.combinations([formula.measured[j].name for j in structure.modelled], 2)
    names[CORRELATION] = [f"exposure_corr[{first}, {second}]" for first, second in pairs]
    if formula.binary:
        name = formula.binary.name
        names[ACCURACY] = [f"sensitivity[{name}]", f"specificity[{name}]"]
        names[PREVALENCE] = [f"exposure[{name}, {z}]" for z in layout.prevalence_names]
    names = {slot: names[slot] for slot in structure.sizes}
    everything = [name for group in names.values() for name in group]
    for name in {name for name in everything if everything.count(name) > 1}:
        raise InputError(f"Two parameters would be named {name!r}. Rename that column or term.")
    return names


def stated_in_formula(layout: Layout) -> dict[Target, float]:
    """A known error SD is part of each row's noise, which leaves τ at 1."""
    formula = layout.formula
    stated = {Target(Slot("error_sd", j), 0): 1.0 for j, t in enumerate(formula.measured) if t.sd}
    if formula.binary:
        accuracy = enumerate([formula.binary.sensitivity, formula.binary.specificity])
        stated |= {Target(ACCURACY, i): value for i, value in accuracy if value is not None}
    return stated


def read_priors(layout: Layout, names: dict[Slot, list[str]], given: Any) -> Priors:
    given = as_mapping(given)
    stated = stated_in_formula(layout)
    keys = _keys(names, stated)
    chosen: dict[tuple[Slot, int], tuple[str, Quantity]] = {}
    for key in sorted(given, key=lambda key: key not in _GROUPS):  # so that specific keys win
        if key not in keys:
            raise unknown_key(key, list(keys), [n for group in names.values() for n in group])
        for slot, index, quantity in keys[key]:
            other, _ = chosen.get((slot, index), ("coefficients", None))
            if other not in _GROUPS:
                raise InputError(
                    f"The priors {other!r} and {key!r} are on one parameter. Keep one."
                )
            chosen[slot, index] = key, quantity

    ends = {
        slot: np.tile(_DOMAINS.get(slot.role, (-np.inf, np.inf)), (len(group), 1))
        for slot, group in names.items()
    }
    for (slot, index, _), value in stated.items():
        ends[slot][index] = value
    priors = {key: read_prior(key, value) for key, value in given.items()}
    shared: dict[tuple[Slot, str, Quantity], list[int]] = {}
    for (slot, index), (key, quantity) in sorted(chosen.items()):
        ends[slot][index] = narrowed(key, priors[key], quantity, *ends[slot][index])
        if not isinstance(priors[key], float):
            shared.setdefault((slot, key, quantity), []).append(index)
    return Priors(
        limits={slot: Limits.between(*each.T) for slot, each in ends.items()},
        densities=tuple(
            Prior(slot, tuple(indices), priors[key], quantity)
            for (slot, key, quantity), indices in shared.items()
        ),
    )


def only_fixed(given: Any) -> dict[str, float]:
    """The entries that fix a parameter, which hold under every method."""
    priors = {key: read_prior(key, value) for key, value in as_mapping(given).items()}
    return {key: prior for key, prior in priors.items() if isinstance(prior, float)}


def key_for(name: str, quantity: Quantity) -> str:
    if quantity == "square":
        return "sigma2" if name == "sigma" else name.replace("_sd[", "_var[", 1)
    return f"exp({name})" if quantity == "exp" else name


def _keys(names: dict[Slot, list[str]], stated: Mapping[Target, float]) -> dict[str, list[Target]]:
    keys: dict[str, list[Target]] = {group: [] for group in _GROUPS}
    for slot, group in names.items():
        for index, name in enumerate(group):
            if slot == CORRELATION or Target(slot, index) in stated:
                continue
            keys[name] = [Target(slot, index)]
            if slot.role not in _DOMAINS:
                keys[key_for(name, "exp")] = [Target(slot, index, "exp")]
                keys["coefficients"].append(Target(slot, index))
            elif slot.role.endswith("_sd") or name == "sigma":
                keys[key_for(name, "square")] = [Target(slot, index, "square")]
                keys["variances"].append(Target(slot, index, "square"))
    return keys
