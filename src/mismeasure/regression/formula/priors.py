"""Put the priors that users give on the parameters that their keys name."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, get_args

import numpy as np
import pandas as pd
from numpyro.distributions import Distribution

from mismeasure.errors import InputError
from mismeasure.posterior.parameters import Limits, Slot, Support
from mismeasure.posterior.prior_text import narrowed, unknown_key
from mismeasure.posterior.priors import Prior, Priors, Quantity
from mismeasure.regression.dataset import Rows
from mismeasure.regression.estimators.base import Estimator
from mismeasure.regression.formula.layout import Layout
from mismeasure.regression.measurement.discrete import DiscreteError
from mismeasure.regression.measurement.identification import WEIGHTS, stated_sds
from mismeasure.regression.ridge import ExposureRidge, OutcomeRidge, Ridge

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
    numbers: dict[Slot, Sequence[object]] = dict(known)
    for term, part in zip(formula.measured, structure.measurements, strict=True):
        if term.reliability:
            numbers[part.stated_by] = [term.reliability]
    for discrete, (error, _) in zip(formula.discrete, structure.discrete, strict=True):
        if error.has_pair:
            numbers[error.accuracy] = discrete.sensitivity, discrete.specificity
    return {
        Target(slot, index): value
        for slot, own in numbers.items()
        for index, value in zip(range(len(layout.parameters[slot].names)), itertools.cycle(own))
        if isinstance(value, float)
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

    beliefs = {f"reliability[{term.name}]" for term in layout.formula.measured if not densities}
    for key in sorted(given, key=rank):  # so that specific keys win
        if key in beliefs and key not in only_fixed(given):
            continue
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
        slot = part.stated_by
        own = layout.parameters[slot]
        names = [*own.shared_keys, *own.names]
        own_key = given.keys() & {*names, *(key_for(name, "square") for name in names)}
        is_stated = (term.sd or term.reliability or own_key) and all(
            priors.is_stated(slot, k) for k in range(part.levels)
        )
        stated.append(stated_sds(priors, slot) if is_stated else None)
        if estimator.models_error and not (is_stated or term.readings[1:] or part.has_reference):
            keys = " or ".join(dict.fromkeys([names[0], key_for(names[0], "square")]))
            raise InputError(
                f"Nothing identifies the size of the error in {term.name!r}. Give replicates, "
                f"reference=, sd=, {'reliability=, ' * term.is_covariate}or {belief} for {keys}."
            )
        if term.has_reliability and (priors.limits[slot].lower[0] >= 1 or given.get(names[0]) == 0):
            raise InputError(f"{names[0]} is var(x) / var(w), above 0 and below 1.")
    for error, _ in structure.discrete:
        if estimator.models_error and error.has_pair:
            _check_accuracy(layout, priors, error, belief)
    return tuple(stated)


def _check_accuracy(layout: Layout, priors: Priors, error: DiscreteError, belief: str) -> None:
    slot, name = error.accuracy, layout.labels.terms[error.term]
    names, limits = list(layout.parameters[slot].names), priors.limits[slot]
    if not (error.has_reference or all(priors.is_stated(slot, i) for i in range(len(names)))):
        raise InputError(
            f"Nothing identifies how often {name!r} is misclassified. Give reference=, "
            f"sensitivity= and specificity=, or {belief} for {' and '.join(names)}."
        )
    highest = limits.upper
    if not error.has_reference:  # nothing can then overrule a belief
        highest = [stated_sds(priors, slot, i) @ WEIGHTS for i in range(len(names))]
    for first in np.flatnonzero(np.reshape(highest, (-1, 2)).sum(axis=1) <= 1 + 1e-3) * 2:
        raise InputError(
            f"{names[first]} and {names[first + 1]} must be believed to sum to more than 1, which "
            "is chance. Otherwise nothing tells an effect from its opposite."
        )


def find_ridge(layout: Layout, priors: Priors, rows: Rows) -> Ridge | None:
    """Where a lone mc() term's accuracy rests on its priors, and the outcome is binary."""
    structure, limits = layout.structure, priors.limits
    if structure.measurements or len(structure.discrete) != 1:
        return None
    if structure.is_grouped or not structure.outcome.is_binary:
        return None
    [(error, _)] = structure.discrete
    if not error.has_pair or error.has_reference:
        return None
    others = [own for slot, own in limits.items() if slot != error.accuracy]
    if not len(limits[error.accuracy].free) or not all(x.are(Support.REAL).all() for x in others):
        return None
    is_default = all(prior.slot == error.accuracy for prior in priors.densities)
    if (exposure := structure.discrete[0].exposure) is None:
        by = np.zeros(len(rows.used)) if error.levels == 1 else error.of(rows).level.argmax(axis=0)
        design = np.vstack([structure.design(rows, []), by])[:, rows.used]
        cells = pd.DataFrame(design.T).drop_duplicates().to_numpy()
        cells, levels = cells[:, :-1], cells[:, -1].astype(int)
        if rows.offset is not None or len(cells) != cells.shape[1] or np.linalg.cond(cells) > 1e9:
            return None
        return OutcomeRidge(
            error.accuracy, tuple(levels.tolist()), is_default, tuple(map(tuple, cells.tolist()))
        )
    slopes, name = sorted(layout.holding[0]), layout.labels.terms[error.term]
    is_plain = [layout.labels.coefficients[k] for k in slopes] == [name]
    has_intercepts = len(structure.levels) == len(exposure.design.levels) == 1
    if not (is_plain and has_intercepts and error.levels == 1 + error.on_outcome):
        return None
    return ExposureRidge(
        error.accuracy,
        (0, error.levels - 1),
        is_default,
        structure.levels[0],
        slopes[0],
        exposure.slot,
        exposure.design.levels[0],
    )
