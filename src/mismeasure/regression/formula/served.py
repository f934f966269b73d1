"""Refuse, by name, each model whose likelihood needs more than two nested integrals a row."""

import dataclasses
import math
from typing import TYPE_CHECKING

from mismeasure.errors import InputError
from mismeasure.regression.formula.terms import Measured

if TYPE_CHECKING:
    from mismeasure.regression.formula.parser import Formula

MOST_STATES = 64


def refuse_unserved(formula: "Formula") -> None:
    for term in formula.measured:
        _refuse_term(formula, term)
    if formula.outcome_term and any(map(formula.on_outcome, formula.terms)):
        raise InputError(
            "An error cannot depend, through by=, on an outcome that has error itself."
        )
    if (states := math.prod(len(term.categories) for term in formula.discrete)) > MOST_STATES:
        raise InputError(
            f"The categories of the mc() and mi() terms make {states:,} combinations, and the "
            f"limit is {MOST_STATES}. Merge categories, or drop rows that lack one of them."
        )
    # Until the data are read, any mi() term may turn out to have categories.
    if not any(term.is_missing and term.error is None for term in formula.measured):
        _refuse_shapes(formula)


def _refuse_term(formula: "Formula", term: Measured) -> None:
    part = dataclasses.replace(term.part(), levels=1 + bool(term.by))
    if obstacle := part.obstacle(term.name):
        raise InputError(obstacle)
    if term.distribution and not (part.is_modelled and term.is_covariate):
        whose = f"{term.error} error" if term.is_covariate else "An outcome"
        raise InputError(f"{whose} has no exposure model, so no distribution=.")
    if term.has_reliability and (term.sd or term.error not in (None, "classical")):
        raise InputError(f"A reliability for {term.name!r} is of classical error, in place of sd=.")
    if term.of_outcome and (term.lod or term.noisy_reference or not part.is_modelled):
        raise InputError(
            "A mismeasured outcome takes no Berkson error and no reference that has error. For a "
            "detection limit, write Censored(y, left=...)."
        )
    for reading in term.readings if term.of_outcome else ():
        if reading.column in formula.covariates:
            raise InputError(f"{reading} is a reading of the outcome, so it cannot be a covariate.")
    if term.noisy_reference and not part.is_modelled:
        raise InputError("Berkson error takes no reference that has error.")
    measured = next((each for each in formula.measured if each.name == term.measures), None)
    if measured and (measured.part().is_curved != part.is_curved or not part.takes_noise):
        raise InputError(f"Put {measured.name!r} and its reference on one scale, such as the log.")


def _refuse_shapes(formula: "Formula") -> None:
    terms = {term.name: term for term in formula.measured if term.is_covariate}
    curved = {name for name, term in terms.items() if term.part().is_curved}
    products: list[set[str]] = []
    for term in formula.predictors:
        factors = [formula.factors[f.expr] for f in term.factors if f.expr in formula.factors]
        involved = [name for factor in factors for name in factor.columns if name in terms]
        for factor in factors:
            if factor.column or not set(factor.columns) & set(terms):
                continue
            if len(factors) > 1 or len(factor.columns) > 1:
                raise InputError(
                    f"{term} is not supported: a transformation takes one me() term and no other "
                    "column, and does not interact. For a product, write me(...) * z."
                )
            curved.update(involved)
        if len(involved) > 2:
            raise InputError(f"{term} multiplies three me() terms, which is not supported.")
        products += [set(involved)] * (len(involved) == 2)
    limited = [term for term in terms.values() if term.lod]
    if len(limited) > 1:
        raise InputError("Only one me() term may have a detection limit (lod=).")
    if limited and len(terms) > 1 and len(limited[0].readings) > 1:
        raise InputError("Replicates with a detection limit cannot stand beside another me() term.")
    needs = [*products, *({n} for n in curved), *({t.name} for t in limited if t.part().is_exact)]
    if needs and not set.intersection(*needs):
        raise InputError(
            "Transformations, multiplicative error, an exact detection limit and products of true "
            f"values must all involve one and the same me() term. Here they involve "
            f"{' and '.join(sorted(set.union(*needs)))}."
        )
