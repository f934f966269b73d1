"""Read `Surv(time, event) ~ groups`, with any strata, and with causes in place of the event."""

import ast
import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd

from mismeasure.errors import InputError, warn_of
from mismeasure.formulas.encoding import read_covariates
from mismeasure.formulas.expressions import Expression, called
from mismeasure.formulas.responses import (
    describe_dropped,
    read_bounds,
    says_nothing,
    tie_across_rows,
)
from mismeasure.formulas.terms import columns_of, rewrite, split_formula
from mismeasure.tables.codes import CODES
from mismeasure.tables.grids import fold
from mismeasure.tables.table import MOST_LEVELS, Table

MOST_CAUSES = 30
_CENSORED = ("0", "censored", "censor")


class Lifetimes(NamedTuple):
    """The complete rows. Each is at risk in (entry, exit]."""

    exit: np.ndarray
    entry: np.ndarray
    cause: np.ndarray  # 0 if censored, and else its place among `causes`, from 1
    group: np.ndarray
    stratum: np.ndarray
    labels: list[str]  # of the groups
    causes: list[Hashable]
    time_name: str
    group_name: str

    @property
    def event(self) -> np.ndarray:
        return self.cause > 0

    def of_group(self, number: int) -> "Lifetimes":
        own = self.group == number
        fields = self._asdict().items()
        return self._replace(**{k: v[own] for k, v in fields if isinstance(v, np.ndarray)})  # type: ignore[arg-type]


def read_lifetimes(
    text: str,
    data: object,
    *,
    stratified: bool = False,
    competing: bool = False,
    censored: object = None,
) -> Lifetimes:
    """With `competing` risks, Surv's second argument is a cause, or a value that is `censored`."""
    left, right = split_formula(text)
    factors = list(rewrite(right)[1].values())
    strata = [each for each in factors if called(each.tree) == "strata"]
    factors = [each for each in factors if each not in strata]
    plain = all(each.column or each.source in map("C({})".format, each.columns) for each in factors)
    if left.kind != "Surv" or not plain or (competing and "event" not in left.parts):
        raise InputError(
            f"{text!r} must be 'Surv(time, {'cause' if competing else 'event'}) ~ 1', or have "
            "columns of groups for the 1."
        )
    if strata and not stratified:
        raise InputError("strata() is for log_rank. For a curve in each, write the column itself.")
    covariates, layers = columns_of(factors), [name for each in strata for name in _layers(each)]
    table = Table(data, [*left.columns, *covariates, *layers])
    cause, causes = np.ones(len(table), int), list[Hashable](["event"])
    if competing:
        cause, causes = _read_causes(left.parts["event"], table, censored)
        left = dataclasses.replace(
            left, parts={role: part for role, part in left.parts.items() if role != "event"}
        )
    response = read_bounds(left, table)
    table.reject(
        response.lower < 0,
        lambda row: f"the time is {response.lower[row]:g}. It cannot be negative.",
    )
    groups = read_covariates(table, covariates, factors, as_groups=True)
    sites = pd.DataFrame({name: table.values(name, true=CODES) for name in layers}, groups.index)
    missing = np.isnan(response.lower) | (cause < 0)
    missing |= pd.concat([groups, sites], axis=1).isna().any(axis=1).to_numpy(bool)
    empty = says_nothing(response)
    warn_of(describe_dropped(missing, " or ".join(table.columns), empty), depth=4)
    used = ~missing & ~empty
    if not used.any():
        raise InputError("No row is complete.")
    group, labels = _combinations(groups[used])
    if len(labels) > MOST_LEVELS:
        raise InputError(f"The formula makes {len(labels)} groups, and the limit is {MOST_LEVELS}.")
    entry = np.full(len(table), -np.inf) if response.entry is None else response.entry
    exit_, entry = tie_across_rows(response.lower[used], entry[used])
    return Lifetimes(
        exit=exit_,
        entry=entry,
        cause=(cause * response.is_exact)[used],
        group=group,
        stratum=_combinations(sites[used])[0],
        labels=labels,
        causes=causes,
        time_name=left.parts["time"].column or "time",
        group_name=", ".join(covariates),
    )


def _layers(term: Expression) -> list[str]:
    assert isinstance(term.tree, ast.Call)
    names = [Expression(each).column for each in term.tree.args]
    if not names or None in names or term.tree.keywords:
        raise InputError(f"{term} must name one or more columns, as in strata(site, sex).")
    return term.columns


def _combinations(frame: pd.DataFrame) -> tuple[np.ndarray, list[str]]:
    if frame.columns.empty:
        return np.zeros(len(frame), int), ["all"]
    codes, levels = pd.MultiIndex.from_frame(frame).factorize(sort=True)
    return codes, [", ".join(map(_written, level)) for level in levels]


def _written(value: object) -> str:
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _read_causes(
    expression: Expression, table: Table, censored: object
) -> tuple[np.ndarray, list[Hashable]]:
    """Each row's `Lifetimes.cause`, or −1 if it is missing, and the causes."""
    name = expression.column
    if name and table.yes_or_no(name) is None:
        codes, found = pd.factorize(table.values(name, true=CODES), sort=True)
    else:
        codes, found = pd.factorize(expression.spelled(table), sort=True)
    values = [int(v) if isinstance(v, float) and v.is_integer() else v for v in found.tolist()]
    listed = f"Its values are {', '.join(repr(each)[:40] for each in values[:10])}"
    listed += ", ..." if len(values) > 10 else "."
    if len(values) > MOST_CAUSES:
        raise InputError(f"{expression} has over {MOST_CAUSES} causes. Group them. {listed}")
    keys = list(map(_key, values))
    if censored is None:
        marks = set(_CENSORED).intersection(keys)
        if not marks:
            advice = f"Say which value of {expression} means censoring, with censored="
            if (codes < 0).any() or any(isinstance(each, str) for each in values):
                raise InputError(f"{advice}: '' for an empty cell, or [] for none. {listed}")
            warn_of([f"No row is censored, since {expression} is never 0. {advice}."], depth=5)
    else:
        marks = set(map(_key, np.ravel(np.array(censored, object))))
        if marks and not marks & {*keys, *([""] if (codes < 0).any() else [])} and marks != {"0"}:
            raise InputError(f"censored={censored!r} is no value of {expression}. {listed}")
    is_cause = np.array([key not in marks for key in keys], bool)
    if not is_cause.any():
        raise InputError(f"No row has an event: {expression} is always censored or empty.")
    numbers = np.append(np.cumsum(is_cause) * is_cause, 0 if "" in marks else -1)
    return numbers[codes], [value for value, own in zip(values, is_cause, strict=True) if own]


def _key(value: object) -> str:
    """The same for 0, 0.0, False and "0", and for a word in any case."""
    return fold(_written(float(value) if isinstance(value, bool | np.bool_) else value))
