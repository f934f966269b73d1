"""Put the priors that users give on the parameters that their keys name."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, get_args

import numpy as np
from numpyro.distributions import Distribution

from mismeasure.errors import InputError
from mismeasure.posterior.parameters import Limits, Slot
from mismeasure.posterior.prior_text import narrowed, unknown_key
from mismeasure.posterior.priors import Prior, Priors, Quantity
from mismeasure.regression.estimators.base import Estimator
from mismeasure.regression.formula.layout import Layout
from mismeasure.regression.measurement.identification import stated_sds

GivenPriors = Mapping[str, Distribution | float | None]  # as `read_prior` gives them
_GROUPS: dict[str, Quantity] = {
    "coefficients": "exp",
    "variances": "square",
}  # and their other keys


class Target(NamedTuple):
    """What a key of `priors` refers to."""

    slot: Slot
    place: int
    quantity: Quantity = "itself"


def stated_in_formula(layout: Layout) -> dict[Target, float]:
    """A known error SD is part of each row's noise, which leaves τ at 1."""
    formula, structure = layout.formula, layout.structure
    known = {p.sd: [1.0] for p in structure.measurements if formula.measured[p.term].sd}
    numbers: dict[Slot, Sequence[float | None]] = dict(known)
    if formula.binary and structure.binary:
        numbers[structure.binary.error.accuracy] = (
            formula.binary.sensitivity,
            formula.binary.specificity,
        )
    return {
        Target(slot, index): value
        for slot, own in numbers.items()
        for index, value in zip(range(len(layout.parameters[slot].names)), itertools.cycle(own))
        if value
    }


def only_fixed(given: GivenPriors) -> dict[str, float]:
    """The entries that fix a parameter, which hold under every method."""
    return {key: prior for key, prior in given.items() if isinstance(prior, float)}


def place_priors(layout: Layout, given: GivenPriors, densities: bool) -> Priors:
    """Without `densities`, only the numbers that fix parameters are kept."""
    declared, stated = layout.parameters, stated_in_formula(layout)
    names = [name for own in declared.values() for name in own.names]
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise InputError(f"Two parameters would be named {name!r}. Rename that column or term.")
    keys = _keys(layout, stated)
    chosen: dict[tuple[Slot, int], tuple[str, Quantity]] = {}
    shared_keys = {
        key_for(key, q)
        for own in declared.values()
        for key in own.shared_keys
        for q in get_args(Quantity)
    }

    def rank(key: str) -> int:
        return 0 if key in _GROUPS else 1 if key in shared_keys else 2

    for key in sorted(given, key=rank):  # so that specific keys win
        if key not in keys:
            raise unknown_key(key, list(keys), names)
        for slot, index, quantity in keys[key] if densities or key in only_fixed(given) else ():
            other, _ = chosen.get((slot, index), ("coefficients", None))
            if rank(other) == rank(key) > 0:
                raise InputError(
                    f"The priors {other!r} and {key!r} are on one parameter. Keep one."
                )
            chosen[slot, index] = key, quantity

    ends = {slot: np.tile(own.domain, (len(own.names), 1)) for slot, own in declared.items()}
    for (slot, index, _), value in stated.items():
        ends[slot][index] = value
    shared: dict[tuple[Slot, str, Quantity], list[int]] = {}
    for (slot, index), (key, quantity) in sorted(chosen.items()):
        ends[slot][index] = narrowed(key, given[key], quantity, *ends[slot][index])
        if not isinstance(given[key], float):
            shared.setdefault((slot, key, quantity), []).append(index)
    return Priors(
        limits={slot: Limits.between(*each.T) for slot, each in ends.items()},
        densities=tuple(
            Prior(slot, tuple(indices), given[key], quantity)
            for (slot, key, quantity), indices in shared.items()
        ),
    )


def key_for(name: str, quantity: Quantity) -> str:
    if quantity == "square":
        return "sigma2" if name == "sigma" else name.replace("_sd[", "_var[", 1)
    return f"exp({name})" if quantity == "exp" else name


def _keys(layout: Layout, stated: Mapping[Target, float]) -> dict[str, list[Target]]:
    keys: dict[str, list[Target]] = {group: [] for group in _GROUPS}
    for slot, own in layout.parameters.items():
        for index, name in enumerate(own.names):
            if not own.takes_prior or Target(slot, index) in stated:
                continue
            itself = Target(slot, index)
            other = itself._replace(quantity=_GROUPS[own.group]) if own.group else itself
            for key, target in itertools.product(
                [name, *own.shared_keys[index : index + 1]], {itself: 0, other: 0}
            ):
                keys.setdefault(key_for(key, target.quantity), []).append(target)
            if own.group:
                keys[own.group].append(other if other.quantity == "square" else itself)
    return keys


def stated_errors(
    layout: Layout, priors: Priors, given: GivenPriors, estimator: Estimator
) -> tuple[np.ndarray | None, ...]:
    """`Dataset.stated`. A term whose error is neither stated nor could be shown is refused."""
    formula, structure, stated = layout.formula, layout.structure, []
    belief = "a prior" if estimator.uses_priors else "a number in `priors`"
    for term, part in zip(formula.measured, structure.measurements, strict=True):
        # A prior on all the variances at once states no belief about this one.
        own = layout.parameters[part.sd]
        names = [*own.shared_keys, *own.names]
        own_key = given.keys() & {*names, *(key_for(name, "square") for name in names)}
        is_stated = (term.sd or own_key) and all(
            priors.is_stated(part.sd, k) for k in range(part.levels)
        )
        stated.append(stated_sds(priors, part.sd) if is_stated else None)
        if estimator.models_error and not (is_stated or term.readings[1:] or term.reference):
            raise InputError(
                f"Nothing identifies the size of the error in {term.name!r}. Give replicates, "
                f"reference=, sd=, or {belief} for {names[0]} or {key_for(names[0], 'square')}."
            )
    if estimator.models_error and structure.binary and formula.binary:
        slot = structure.binary.error.accuracy
        names = list(layout.parameters[slot].names)
        if not (
            formula.binary.reference or all(priors.is_stated(slot, i) for i in range(len(names)))
        ):
            raise InputError(
                f"Nothing identifies how often {formula.binary.name!r} is misclassified. Give "
                f"reference=, sensitivity= and specificity=, or {belief} for {' and '.join(names)}."
            )
    return tuple(stated)
