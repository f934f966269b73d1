"""The terms me(), mc() and mi(), and their arguments."""

import ast
import dataclasses
from collections.abc import Collection
from typing import TypeVar

import numpy as np
import pandas as pd

from mismeasure.errors import InputError
from mismeasure.formulas.categories import Labels, without_c
from mismeasure.formulas.expressions import Expression
from mismeasure.laws import Numbers
from mismeasure.posterior.settings import one_of
from mismeasure.regression.exposures import DISTRIBUTIONS
from mismeasure.regression.measurement import ERRORS
from mismeasure.regression.measurement.base import Measurement
from mismeasure.regression.measurement.discrete import DiscreteError, Missing
from mismeasure.regression.measurement.exact import Exact, ExactLognormal
from mismeasure.regression.measurement.matrix import Matrix
from mismeasure.regression.measurement.misclassified import KnownByRow, Misclassified
from mismeasure.regression.measurement.published import Published

Constant = TypeVar("Constant", str, float, bool)
_ZERO = Expression(ast.Constant(0))


@dataclasses.dataclass(frozen=True)
class Measured:
    """A continuous term. What the user did not state is None, and may be widened."""

    name: str
    readings: tuple[Expression, ...]
    reference: Expression | None = None
    sd: Expression | None = None
    lod: Expression | None = None
    error: str | None = None
    distribution: str | None = None
    shifts: bool | None = None
    by: Expression | None = None
    two_phase: bool | None = None
    reliability: float | None = None
    has_reliability: bool = False  # as that number, or in `priors`
    is_missing: bool = False
    of_outcome: bool = False
    noisy_reference: tuple[Expression, ...] = ()
    measures: str | None = None  # the term whose noisy reference this is

    @property
    def expressions(self) -> list[Expression]:
        return list(filter(None, [*self.readings, self.reference, self.sd, self.lod, self.by]))

    @property
    def is_covariate(self) -> bool:
        return not self.of_outcome and self.measures is None

    def part(self, place: int = 0) -> Measurement:
        """With neither levels, covariates nor other terms' places yet."""
        kind = ERRORS[self.error or "classical"]
        has_no_error = self.sd and not self.sd.columns and self.sd.apply({}) == 0
        if self.is_missing or (has_no_error and self.lod and kind.takes_noise):
            kind = ExactLognormal if kind.is_curved else Exact
        return (Published if self.has_reliability else kind)(
            place,
            len(self.readings),
            has_reference=bool(self.reference or self.noisy_reference),
            has_limit=bool(self.lod),
            shifts=bool(self.shifts),
            of_outcome=self.of_outcome,
            two_phase=bool(self.two_phase),
        )

    def reference_term(self) -> "Measured":
        """Its noisy reference, as a second set of unbiased readings of its true value."""
        scale = "multiplicative" if self.part().is_curved else None
        name = str(self.noisy_reference[0])
        return Measured(name, self.noisy_reference, error=scale, measures=self.name)


@dataclasses.dataclass(frozen=True)
class Discrete:
    """A term with categories."""

    name: str
    reading: Expression
    reference: Expression | None = None
    sensitivity: float | Expression | None = None
    specificity: float | Expression | None = None
    by: Expression | None = None
    two_phase: bool | None = None
    is_missing: bool = False
    of_outcome: bool = False
    labels: Labels | None = None  # None is 0 and 1, however they are spelled
    is_factor: bool = False  # else the formula takes its labels as numbers

    @property
    def by_row(self) -> list[Expression]:
        return [x for x in (self.sensitivity, self.specificity) if isinstance(x, Expression)]

    @property
    def expressions(self) -> list[Expression]:
        return list(filter(None, [self.reading, self.reference, self.by, *self.by_row]))

    @property
    def is_covariate(self) -> bool:
        return not self.of_outcome

    @property
    def categories(self) -> Labels:
        return self.labels or (0, 1)

    def value(self, category: Numbers) -> Numbers:
        """What the formula sees of a category's number, or of each row's."""
        if not self.is_factor:
            return np.array(self.categories, float)[category]
        values = pd.Categorical.from_codes(np.atleast_1d(category), pd.Index(self.categories))
        return values if np.ndim(category) else values[0]

    def part(self, term: int = 0, place: int = 0) -> DiscreteError:
        size, kind = len(self.categories), KnownByRow if self.by_row else Misclassified
        return (Missing if self.is_missing else Matrix if size > 2 else kind)(
            term,
            place,
            size,
            has_reference=bool(self.reference),
            of_outcome=self.of_outcome,
            two_phase=bool(self.two_phase),
        )


Term = Measured | Discrete


def _constant(argument: Expression | None, name: str, kind: type[Constant]) -> Constant | None:
    if argument is None:
        return None
    value = None if argument.columns else argument.apply({})
    if not isinstance(value, int | float if kind is float else kind) or value == "":
        wanted = {str: "text in quotes", float: "a number", bool: "True or False"}[kind]
        raise InputError(f"{name}= takes {wanted}, not {argument}.")
    return kind(value)  # type: ignore[arg-type]


def _choice(argument: Expression | None, name: str, known: Collection[str]) -> str | None:
    return one_of(name, _constant(argument, name, str), known) if argument else None


def _by(by: Expression | None) -> Expression | None:
    if by and not by.columns:
        raise InputError(f"by= takes a column, with no quotes, not {by}.")
    return by


def _me(
    *readings: Expression,
    reference: Expression | None = None,
    sd: Expression | None = None,
    reliability: Expression | None = None,
    lod: Expression | None = None,
    error: Expression | None = None,
    distribution: Expression | None = None,
    shifts: Expression | None = None,
    by: Expression | None = None,
    two_phase: Expression | None = None,
    name: Expression | None = None,
) -> Measured:
    if not readings or not all(reading.columns for reading in readings):
        raise InputError("me() takes one or more columns of readings. Give a known error as sd=.")
    noisy: tuple[Expression, ...] = ()
    if reference and isinstance(reference.tree, ast.Tuple | ast.List):
        noisy, reference = tuple(map(Expression, reference.tree.elts)), None
        if len(noisy) < 2 or not all(each.columns for each in noisy):
            raise InputError("A reference that has error needs two or more columns of readings.")
    sources = [each.source for each in (*readings, reference, *noisy) if each]
    if len(set(sources)) < len(sources):
        raise InputError(f"me({', '.join(sources)}) has the same column twice. Use each once.")
    stated = _constant(reliability, "reliability", float)
    if stated is not None and not 0 < stated < 1:
        raise InputError(f"reliability= is var(x) / var(w), between 0 and 1, not {reliability}.")
    return Measured(
        _constant(name, "name", str) or str(readings[0]),
        readings,
        reference,
        sd,
        lod,
        _choice(error, "error", ERRORS),
        _choice(distribution, "distribution", DISTRIBUTIONS),
        _constant(shifts, "shifts", bool),
        _by(by),
        _constant(two_phase, "two_phase", bool),
        stated,
        has_reliability=stated is not None,
        noisy_reference=noisy,
    )


def _mc(
    reading: Expression,
    *,
    reference: Expression | None = None,
    sensitivity: Expression | None = None,
    specificity: Expression | None = None,
    by: Expression | None = None,
    two_phase: Expression | None = None,
    name: Expression | None = None,
) -> Discrete:
    accuracy = [
        each if each and each.columns else _constant(each, role, float)
        for role, each in (("sensitivity", sensitivity), ("specificity", specificity))
    ]
    numbers = [each if isinstance(each, float) else None for each in accuracy]
    if not all(0 < value <= 1 for value in numbers if value is not None):
        raise InputError("sensitivity= and specificity= are probabilities: above 0, and 1 at most.")
    if sum(value or 1.1 for value in numbers) <= 1:
        raise InputError("sensitivity= and specificity= must sum to more than 1, which is chance.")
    term = Discrete(
        _constant(name, "name", str) or str(without_c(reading)),
        reading,
        reference,
        accuracy[0],
        accuracy[1],
        _by(by),
        _constant(two_phase, "two_phase", bool),
    )
    if term.by_row and (by or None in accuracy):
        raise InputError(
            "Where accuracy is known row by row, give both sensitivity= and specificity=, and no "
            "by=."
        )
    return term


def _mi(
    value: Expression, *, distribution: Expression | None = None, name: Expression | None = None
) -> Measured:
    """Continuous, until the data show that it has categories."""
    if not value.columns:
        raise InputError(f"mi() takes a column, with no quotes, not {value}.")
    return Measured(
        _constant(name, "name", str) or str(without_c(value)),
        (value,),
        sd=_ZERO,
        distribution=_choice(distribution, "distribution", DISTRIBUTIONS),
        is_missing=True,
    )


MAKERS = {"me": _me, "mc": _mc, "mi": _mi}
