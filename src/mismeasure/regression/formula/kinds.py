"""Settle what a formula leaves to the data: its family, and which terms have categories."""

import dataclasses
from collections.abc import Collection

import numpy as np

from mismeasure.errors import InputError
from mismeasure.formulas.categories import Labels, cells_of, labels_in, ordered_labels, without_c
from mismeasure.formulas.encoding import declared_categorical
from mismeasure.posterior.settings import one_of
from mismeasure.regression.formula.parser import Formula
from mismeasure.regression.formula.terms import Discrete, Measured, Term
from mismeasure.regression.outcomes import FAMILIES
from mismeasure.regression.outcomes.base import Outcome
from mismeasure.tables.codes import CODES
from mismeasure.tables.table import Table


def settled(formula: Formula, table: Table, prior_keys: Collection[str]) -> Formula:
    declared = declared_categorical(formula.factors.values())

    def settle(term: Term) -> Term:
        if isinstance(term, Discrete):
            return _with_labels(term, table)
        if term.is_missing:
            return _missing(term, table, term.name in declared)
        is_given = f"reliability[{term.name}]" in prior_keys
        return (
            dataclasses.replace(term, has_reliability=True, reliability=None) if is_given else term
        )

    return formula.with_terms(map(settle, formula.terms))


def _missing(term: Measured, table: Table, is_declared: bool) -> Term:
    [value] = term.readings
    cells = cells_of(value, table, is_declared)
    is_factor = is_declared or cells.dtype != float or without_c(value) is not value
    if not is_factor and cells.nunique() > 2:
        return dataclasses.replace(term, error="classical")
    if len(labels := labels_in(cells)) < 2:
        raise InputError(f"{value} is constant, or always empty. Remove it from the formula.")
    if term.distribution:
        raise InputError(f"{term.name!r} has categories, so it takes no distribution=.")
    return Discrete(term.name, value, is_missing=True, labels=labels, is_factor=is_factor)


def _with_labels(term: Discrete, table: Table) -> Discrete:
    """Numbers are categories only if they are evenly spaced: 0, 1 and 9 hold a code."""
    if term.labels or not term.reference:
        return term
    is_declared = without_c(term.reading) is not term.reading
    columns = []
    for each in (term.reference, term.reading):
        if each.column and table.yes_or_no(each.column) is not None:
            return term
        is_plain = each.column and not is_declared
        columns.append(
            table.values(str(each), true=CODES) if is_plain else cells_of(each, table, is_declared)
        )
    labels = labels_in(*columns)
    if not (is_declared or any(isinstance(each, str) for each in labels)):
        labels = _longest_run(labels)
    if min(len(labels), *(each.nunique() for each in columns)) < 3:
        return term
    if term.sensitivity or term.specificity:
        raise InputError(f"{term.name!r} has {len(labels)} categories, so it has no sensitivity.")
    return dataclasses.replace(term, labels=labels, is_factor=True)


def _longest_run(labels: Labels) -> Labels:
    gaps = np.diff(np.array(labels, float))
    runs = np.split(np.arange(len(labels)), np.flatnonzero(gaps > gaps.min(initial=np.inf)) + 1)
    return tuple(labels[k] for k in max(runs, key=len))


def family_of(formula: Formula, table: Table, family: str | None, effects: str) -> Outcome:
    left, term = formula.outcome, formula.outcome_term
    name = one_of("family", _usual_family(formula, table) if family is None else family, FAMILIES)
    outcome = FAMILIES[name].configured(left, effects)

    def labels() -> tuple:
        own = term.reference if isinstance(term, Discrete) else None
        found = ordered_labels(own or left.parts["value"], table)
        return term.categories if isinstance(term, Discrete) else found

    outcome = outcome.with_categories(labels)
    if isinstance(term, Discrete) and outcome.categories != len(term.categories):
        raise InputError(
            f"mc() on the left is for family='binomial', or with three or more categories for "
            f"family='ordinal', and not for {name}."
        )
    if isinstance(term, Measured) and name != (
        "lognormal" if term.part().is_curved else "gaussian"
    ):
        raise InputError(
            "me() on the left is for family='gaussian', or with multiplicative error for "
            f"family='lognormal', and not for {name}."
        )
    return outcome


def _usual_family(formula: Formula, table: Table) -> str:
    outcome = formula.outcome
    if formula.outcome_term:
        return "gaussian" if isinstance(formula.outcome_term, Measured) else "binomial"
    if outcome.kind != "plain":
        return "binomial" if outcome.kind == "Binomial" else "cox" if formula.strata else "weibull"
    value = outcome.parts["value"]
    if value.column and table.values(value.column).dtype != float:
        return "binomial"
    values = value.spelled(table)
    distinct = np.unique(values[~np.isnan(values)])
    common = np.isin(values, (0, 1)).sum() / max(1, np.sum(~np.isnan(values)))
    if common == 1:
        return "binomial"
    if len(distinct) == 2 or (len(distinct) == 3 and common > 0.95):
        codes = ", ".join(f"{code:g}" for code in distinct)
        raise InputError(
            f"The outcome {value} takes only the values {codes}, so it may be binary or not. "
            f"Recode it as 0 and 1, write I({value.source} == {distinct[1]:g}), or give "
            "family='gaussian'."
        )
    return "gaussian"
