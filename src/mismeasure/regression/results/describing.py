"""The words of a printed regression: what was fitted, to which rows, and with which priors."""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
import pandas as pd

from mismeasure.posterior.parameters import Slot, Support
from mismeasure.posterior.prior_text import describe_distribution
from mismeasure.posterior.priors import Prior, Priors, transformed
from mismeasure.regression.formula.encoded import Encoded
from mismeasure.regression.formula.priors import key_for
from mismeasure.regression.parts import COEFFICIENTS
from mismeasure.regression.random_effects import SDS
from mismeasure.regression.review import HELD, MISFIT, REPORTED, SMALL, UNTESTED, WARNED, Verdict

PRIOR_SHARE = 0.4  # of the prior's SD; separation leaves about 0.6


def describe_family(encoded: Encoded) -> str:
    outcome = encoded.structure.outcome
    ratio = outcome.ratio(encoded.layout.formula.outcome)
    return f"{outcome.name} family" + (f"; coefficients are log {ratio}s" if ratio else "")


def describe_rows(encoded: Encoded, is_bayesian: bool) -> list[str]:
    rows, formula = encoded.whole.rows, encoded.layout.formula
    used, counts = rows.used, encoded.structure.outcome.kinds(formula.outcome, rows.response)
    used = rows._replace(weight=None).mass
    lines = [
        f"{used.sum():,.0f} rows{_listed(counts, used)}.",
        *_describe_design(encoded, is_bayesian),
    ]
    once = used * rows.leads if encoded.structure.is_shared else used
    for term, own in zip(formula.measured, encoded.whole.replicates, strict=True):
        counts = {
            "validated": own.paired,
            "with replicates": own.count > 1,
            "with non-detects": (own.present & ~own.detected).any(axis=0),
            "with no reading": ~own.is_read & ~own.validated,
        }
        kind = f"{term.part().name} error" + (f" of SD {term.sd}" if term.sd else "")
        kind = "exact where it is seen" if term.part().is_exact else kind
        kind = f"a reference for {term.measures}, with {kind}" if term.measures else kind
        lines.append(f"{term.name}: {kind}{_listed(counts, once, '; rows')}.")
    for discrete, (reading, truth, *_) in zip(formula.discrete, rows.categories, strict=True):
        counts = {"validated": ~np.isnan(truth), "with no reading": np.isnan(reading)}
        kind = "misclassified"
        if discrete.is_missing:
            counts, kind = {"missing": np.isnan(truth)}, "exact where it is seen"
        lines.append(f"{discrete.name}: {kind}{_listed(counts, once, '; rows')}.")
    return lines


def _describe_design(encoded: Encoded, is_bayesian: bool) -> Iterator[str]:
    rows, structure, formula = encoded.whole.rows, encoded.structure, encoded.layout.formula
    if structure.is_grouped:
        name = formula.effects.grouping if formula.effects else formula.roles.id
        shared = ", each with one true value of each term" * structure.is_shared
        yield f"{np.sum(rows.leads & rows.used):,} groups of {name}{shared}."
    if design := rows.sampling:
        what = "Design-based standard errors"
        what = "A pseudo-posterior, adjusted to the design's variance" if is_bayesian else what
        yield f"{what}, on {design.df[0]:,.0f} degrees of freedom."
    if structure.ridge and structure.ridge.has_default_priors:
        yield "Beside the default priors, each cell's true share has a uniform one."


def describe_tests(verdicts: Sequence[Verdict]) -> list[str]:
    """A line for each refuted assumption that is not in the status, and one for the rest."""

    def chance(p_value: float) -> str:
        return "p < 1e-9" if p_value < 1e-9 else f"p = {p_value:.1g}"

    lines = [
        f"The data refute that {claim} ({chance(p_value)}). "
        + ("It is fitted as written." if action == REPORTED else f"The model was {action}.")
        for claim, p_value, action in verdicts
        if action not in (HELD, SMALL, UNTESTED, MISFIT, WARNED)
    ]
    actions = [each.action for each in verdicts]
    if passed := actions.count(HELD) + actions.count(SMALL):
        tested = len(actions) - actions.count(UNTESTED)
        lines.append(f"{passed} of {tested} tested assumptions stand: see assumptions().")
    return lines


def _listed(kinds: dict[str, np.ndarray], used: np.ndarray, lead: str = "") -> str:
    counts = [
        f"{count:,.0f} {kind}" for kind, rows in kinds.items() if (count := np.sum(rows * used))
    ]
    return f"{lead}: {', '.join(counts)}" if counts else ""


def describe_priors(encoded: Encoded, priors: Priors, bayes: bool) -> pd.Series:
    """Each parameter's prior or fixed value. `priors` has the defaults too."""
    structure, lines = encoded.structure, {}
    in_formula = {
        p.sd for p in structure.measurements if encoded.layout.formula.measured[p.term].sd
    }
    for slot, own in encoded.layout.parameters.items():
        if own.is_hidden or own.is_derived:
            continue
        for index, name in enumerate(own.names):
            limits, prior = priors.limits[slot], priors.on(slot, index)
            if limits.kinds[index] is Support.FIXED:
                if slot not in in_formula:
                    lines[name] = f"fixed at {limits.lower[index]:.6g}"
            elif bayes and prior is None:
                lines[name] = "uniform (default)"
            elif bayes and prior is not None:
                place = prior.indices.index(index)
                remarks = [] if encoded.whole.priors.on(slot, index) else ["default"]
                if prior.centring is not None and np.count_nonzero(prior.centring[place]) > 1:
                    remarks.append("at the covariates' means")
                if _is_centred_effect(encoded, slot, index):
                    remarks.append("at the slope's mean")
                if remarks and slot == COEFFICIENTS and structure.outcome.prior_scale:
                    remarks.append(structure.outcome.prior_scale)
                text = describe_distribution(prior.distribution, place)
                lines[key_for(name, prior.quantity)] = text + f" ({', '.join(remarks)})" * bool(
                    remarks
                )
    return pd.Series(lines, dtype=object, name="prior")


def _is_centred_effect(encoded: Encoded, slot: Slot, index: int) -> bool:
    effects = encoded.structure.effects
    return bool(effects and effects.is_centred) and (slot, index) == (SDS, 0)


def _own_priors(encoded: Encoded, priors: Priors) -> Iterator[tuple[str, Prior, int]]:
    """Each parameter that has a proper prior on itself alone, with its place in that."""
    for prior in priors.densities:
        if encoded.structure.slots[prior.slot].is_hidden:
            continue
        for place, index in enumerate(prior.indices):
            if _is_centred_effect(encoded, prior.slot, index):
                continue
            if prior.distribution is not None and (
                prior.centring is None
                or (
                    np.count_nonzero(prior.centring[place]) == 1
                    and not encoded.structure.outcome.prior_scale
                )
            ):
                yield encoded.layout.parameters[prior.slot].names[index], prior, place


def resting_on_beliefs(encoded: Encoded) -> list[str]:
    """A note on each error that no reading shows, and that a prior alone describes."""
    structure, labels, limits = (
        encoded.structure,
        encoded.layout.labels,
        encoded.whole.priors.limits,
    )
    slots = [
        p.stated_by for p in structure.measurements if p.replicates == 1 and not p.has_reference
    ]
    slots += [error.accuracy for error, _ in structure.discrete if not error.has_reference]
    return [
        f"No reading shows the error in {labels.terms[slot.term]}, so the correction rests on its "
        "prior."
        for slot in slots
        if slot in limits and len(limits[slot].free)
    ]


def resting_on_priors(encoded: Encoded, priors: Priors, summary: pd.DataFrame) -> list[str]:
    """A note on coefficients that the data hardly narrowed from their default priors."""
    wide = ", ".join(
        name
        for name, prior, place in _own_priors(encoded, priors)
        if prior.slot == COEFFICIENTS and prior.centring is not None
        if summary["sd"][name] > PRIOR_SHARE * prior.distribution.scale[place]
    )
    return [f"The data say little about {wide}: the estimate rests largely on its prior."] * bool(
        wide
    )


def prior_densities(
    encoded: Encoded, priors: Priors
) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    def density(prior: Prior, place: int, grid: np.ndarray) -> np.ndarray:
        limits, index = priors.limits[prior.slot], prior.indices[place]
        inside = (grid > limits.lower[index]) & (grid < limits.upper[index])
        grid = np.where(inside, grid, grid[inside.argmax()])
        with jax.enable_x64(True):
            quantity, log_jacobian = transformed(prior.quantity, grid[:, None])
            logs = np.asarray(prior.distribution.log_prob(quantity) + log_jacobian)
        return np.where(inside, np.exp(logs[:, place % logs.shape[1]]), 0)

    own = _own_priors(encoded, priors)
    return {name: functools.partial(density, prior, place) for name, prior, place in own}
