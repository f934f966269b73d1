"""Read a regression's formula: its terms for error, and its offsets."""

import ast
import dataclasses
import functools
from collections.abc import Collection
from typing import TypeVar

import numpy as np
from formulaic.formula import SimpleFormula

from mismeasure.errors import InputError
from mismeasure.formulas.expressions import Column, Expression, called
from mismeasure.formulas.grammar import bind_arguments, expression_of
from mismeasure.formulas.responses import LeftSide
from mismeasure.formulas.terms import columns_of, parse_covariates, rewrite, split_formula
from mismeasure.posterior.settings import one_of
from mismeasure.regression.exposures import DISTRIBUTIONS
from mismeasure.regression.measurement import ERRORS
from mismeasure.regression.measurement.base import Measurement
from mismeasure.tables.table import Table

Constant = TypeVar("Constant", str, float, bool)


@dataclasses.dataclass(frozen=True)
class Measured:
    """An `me()` term. What the user did not state is None, and may be widened."""

    name: str
    readings: tuple[Expression, ...]
    reference: Expression | None
    sd: Expression | None
    lod: Expression | None
    error: str | None
    distribution: str | None
    shifts: bool | None
    by: Expression | None

    @property
    def expressions(self) -> list[Expression]:
        return list(filter(None, [*self.readings, self.reference, self.sd, self.lod, self.by]))

    def part(self, place: int = 0) -> Measurement:
        """With neither levels nor covariates yet, which the data give."""
        flags = map(bool, (self.reference, self.lod, self.shifts))
        return ERRORS[self.error or "classical"](place, len(self.readings), *flags)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class Binary:
    """An `mc()` term."""

    name: str
    reading: Expression
    reference: Expression | None
    sensitivity: float | None
    specificity: float | None
    by: Expression | None

    @property
    def expressions(self) -> list[Expression]:
        return list(filter(None, [self.reading, self.reference, self.by]))


@dataclasses.dataclass(frozen=True)
class Formula:
    text: str
    outcome: LeftSide
    predictors: SimpleFormula  # with each me() and mc() replaced by a column of its name
    exposure: SimpleFormula | None
    measured: tuple[Measured, ...]
    binary: Binary | None
    offsets: tuple[Expression, ...]
    factors: dict[str, Expression]  # those of `predictors` and `exposure`, by their text

    @property
    def terms(self) -> list[Measured | Binary]:
        return [term for term in (*self.measured, self.binary) if term]

    @property
    def latent_names(self) -> list[str]:
        return [term.name for term in self.terms]

    @property
    def covariates(self) -> list[str]:
        """The columns that error-free terms use."""
        return [name for name in columns_of(self.factors.values()) if name not in self.latent_names]

    @property
    def reading_columns(self) -> list[str]:
        """The columns that me() and mc() terms use."""
        return columns_of(each for term in self.terms for each in term.expressions)

    @property
    def by_columns(self) -> list[str]:
        return columns_of(term.by for term in self.terms if term.by)

    @property
    def columns(self) -> list[str]:
        own = columns_of([*self.outcome.parts.values(), *self.offsets])
        return list(dict.fromkeys([*own, *self.reading_columns, *self.covariates]))

    @property
    def learns(self) -> bool:
        """Whether a row's terms may depend on other rows, as knots and scalings do."""
        own = [*self.outcome.parts.values(), *self.offsets, *self.factors.values()]
        return any(each.learns for each in own + [e for t in self.terms for e in t.expressions])

    def on_outcome(self, term: Measured | Binary) -> bool:
        return bool(term.by and set(term.by.columns) & set(self.outcome.columns))

    def with_term(self, place: int, term: Measured | Binary) -> "Formula":
        if isinstance(term, Binary):
            return dataclasses.replace(self, binary=term)
        measured = *self.measured[:place], term, *self.measured[place + 1 :]
        return _served(dataclasses.replace(self, measured=measured))

    def offset(self, table: Table) -> np.ndarray | None:
        values = [each.numbers(table) for each in self.offsets]
        return sum(values[1:], values[0]) if values else None


def parse_formula(text: str, exposure: str | None = None) -> Formula:
    if not isinstance(text, str) or not isinstance(exposure, str | None):
        raise InputError("The formula and `exposure` must be text, such as 'y ~ me(w1, w2) + z'.")
    return _parse_formula(text, exposure)


@functools.lru_cache(maxsize=128)
def _parse_formula(text: str, exposure: str | None) -> Formula:
    (left, right), finder = split_formula(text), _TermFinder()
    if any(called(n) in ("me", "mc") for each in left.parts.values() for n in ast.walk(each.tree)):
        raise InputError("me() and mc() mark covariates. A mismeasured outcome is not supported.")
    trees = {term: expression_of(term.factors[0]).tree for term in right if len(term.factors) == 1}
    offsets = {term: tree for term, tree in trees.items() if called(tree) == "offset"}
    predictors, factors = rewrite([term for term in right if term not in offsets], finder.visit)
    if not len(predictors):
        raise InputError(f"{text!r} has no coefficient to estimate.")
    exposure_terms = None
    if exposure is not None:
        if not finder.latent:
            raise InputError("`exposure` describes an me() or mc() term, and the formula has none.")
        exposure_terms, own = parse_covariates(exposure, "exposure")
        factors |= own
        finder.plain_columns.update(columns_of(own.values()))
    binary = [term for term in finder.latent.values() if isinstance(term, Binary)]
    if len(binary) > 1:
        raise InputError("Only one mc() term is supported.")
    formula = Formula(
        text=text,
        outcome=left,
        predictors=predictors,
        exposure=exposure_terms,
        measured=tuple(term for term in finder.latent.values() if isinstance(term, Measured)),
        binary=binary[0] if binary else None,
        offsets=tuple(bind_arguments(lambda value: value, tree) for tree in offsets.values()),
        factors=factors,
    )
    for name in finder.plain_columns.intersection(formula.latent_names):
        raise InputError(
            f"{name!r} is both a mismeasured term and a plain one. Write the whole me() or mc() "
            "term in each place, or tell them apart with name=."
        )
    return _served(formula)


class _TermFinder(ast.NodeTransformer):
    """Puts a column of its name in place of each me() and mc()."""

    def __init__(self) -> None:
        self.latent: dict[str, Measured | Binary] = {}
        self.calls: dict[str, str] = {}
        self.plain_columns: set[str] = set()

    def visit_Column(self, node: Column) -> Column:
        self.plain_columns.add(node.id)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if called(node) == "offset":
            raise InputError("offset() must be a term of its own, added with '+'.")
        if called(node) not in ("me", "mc"):
            return self.generic_visit(node)
        term = bind_arguments(_me, node) if called(node) == "me" else bind_arguments(_mc, node)
        source = Expression(node).source
        if self.calls.setdefault(term.name, source) != source:
            raise InputError(
                f"{self.calls[term.name]} and {source} are both named {term.name!r}. Write them "
                "alike if they are one term, or tell them apart with name=."
            )
        self.latent.setdefault(term.name, term)
        return Column(term.name, ast.Load())


def _constant(argument: Expression | None, name: str, kind: type[Constant]) -> Constant | None:
    if argument is None:
        return None
    value = None if argument.columns else argument.apply({})
    if not isinstance(value, int | float if kind is float else kind) or value == "":
        wanted = {str: "text in quotes", float: "a number", bool: "True or False"}[kind]
        raise InputError(f"{name}= takes {wanted}, not {argument}.")
    return kind(value)  # type: ignore[arg-type]


def _me(
    *readings: Expression,
    reference: Expression | None = None,
    sd: Expression | None = None,
    lod: Expression | None = None,
    error: Expression | None = None,
    distribution: Expression | None = None,
    shifts: Expression | None = None,
    by: Expression | None = None,
    name: Expression | None = None,
) -> Measured:
    if not readings or not all(reading.columns for reading in readings):
        raise InputError("me() takes one or more columns of readings. Give a known error as sd=.")
    sources = [each.source for each in (*readings, reference) if each]
    if len(set(sources)) < len(sources):
        raise InputError(f"me({', '.join(sources)}) has the same column twice. Use each once.")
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
    )


def _choice(argument: Expression | None, name: str, known: Collection[str]) -> str | None:
    return one_of(name, _constant(argument, name, str), known) if argument else None


def _by(by: Expression | None) -> Expression | None:
    if by and not by.columns:
        raise InputError(f"by= takes a column, with no quotes, not {by}.")
    return by


def _mc(
    reading: Expression,
    *,
    reference: Expression | None = None,
    sensitivity: Expression | None = None,
    specificity: Expression | None = None,
    by: Expression | None = None,
    name: Expression | None = None,
) -> Binary:
    accuracy = (
        _constant(sensitivity, "sensitivity", float),
        _constant(specificity, "specificity", float),
    )
    if not all(0 < value <= 1 for value in accuracy if value is not None):
        raise InputError("sensitivity= and specificity= are probabilities: above 0, and 1 at most.")
    if sum(value or 1.1 for value in accuracy) <= 1:
        raise InputError("sensitivity= and specificity= must sum to more than 1, which is chance.")
    return Binary(
        _constant(name, "name", str) or str(reading), reading, reference, *accuracy, _by(by)
    )


def _served(formula: Formula) -> Formula:
    """Refuse, by name, each model whose likelihood is not a single one-dimensional integral."""
    names, parts = [t.name for t in formula.measured], [t.part() for t in formula.measured]
    for name, part in zip(names, parts, strict=True):
        if obstacle := part.obstacle(name):
            raise InputError(obstacle)
        if len(names) > 1 and part.is_curved:
            raise InputError(
                f"A term with {part.name} error cannot stand beside another me() term."
            )
    for each in formula.measured:
        if each.distribution and not each.part().is_modelled:
            raise InputError(f"{each.error} error has no exposure model, so no distribution=.")
    for term in formula.predictors:
        factors = [formula.factors[f.expr] for f in term.factors if f.expr in formula.factors]
        involved = [name for factor in factors for name in factor.columns if name in names]
        if len(involved) > 1:
            raise InputError(
                f"{term} multiplies or combines two me() terms, which is not supported."
            )
        for factor in factors:
            if factor.column or not set(factor.columns) & set(formula.latent_names):
                continue
            if not involved or len(factors) > 1 or len(factor.columns) > 1:
                raise InputError(
                    f"{term} is not supported: a transformation takes one me() term and no other "
                    "column, and does not interact. For a product, write me(...) * z."
                )
            if len(names) > 1:
                raise InputError(
                    f"The transformation {term} cannot stand beside another me() term."
                )
    limited = [term for term in formula.measured if term.lod]
    if len(limited) > 1:
        raise InputError("Only one me() term may have a detection limit (lod=).")
    if limited and len(names) > 1 and len(limited[0].readings) > 1:
        raise InputError("Replicates with a detection limit cannot stand beside another me() term.")
    return formula
