"""Read a formula: formulaic's grammar, plus the terms for error, censoring and offsets."""

import ast
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, get_args

from formulaic.formula import SimpleFormula
from formulaic.parser.types import Factor
from formulaic.parser.types import Term as FormulaicTerm

from mismeasure.errors import InputError
from mismeasure.formulas.expressions import Column, Expression, called
from mismeasure.formulas.grammar import bind_arguments, expression_of, read_formula
from mismeasure.regression.structure import ErrorType
from mismeasure.tables.table import Table


@dataclasses.dataclass(frozen=True)
class Measured:
    """An `me()` term."""

    name: str
    readings: tuple[Expression, ...]
    reference: Expression | None
    sd: Expression | None
    lod: Expression | None
    error: ErrorType


@dataclasses.dataclass(frozen=True)
class Binary:
    """An `mc()` term."""

    name: str
    reading: Expression
    reference: Expression | None
    sensitivity: float | None
    specificity: float | None


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The left-hand side: `kind` is the function called there, or "plain"."""

    text: str
    kind: str
    parts: dict[str, Expression]


@dataclasses.dataclass(frozen=True)
class Formula:
    text: str
    outcome: Outcome
    predictors: SimpleFormula  # with each me() and mc() replaced by a column of its name
    exposure: SimpleFormula | None
    measured: tuple[Measured, ...]
    binary: Binary | None
    offsets: tuple[Expression, ...]
    factors: dict[str, Expression]  # those of `predictors` and `exposure`, by their text

    @property
    def latent_names(self) -> list[str]:
        return [term.name for term in (*self.measured, self.binary) if term]

    @property
    def covariates(self) -> list[str]:
        """The columns that error-free terms use."""
        names = dict.fromkeys(name for factor in self.factors.values() for name in factor.columns)
        return [name for name in names if name not in self.latent_names]

    @property
    def reading_columns(self) -> list[str]:
        """The columns that me() and mc() terms use."""
        parts: list[Expression] = []
        for term in self.measured:
            parts += filter(None, [*term.readings, term.reference, term.sd, term.lod])
        if self.binary:
            parts += filter(None, [self.binary.reading, self.binary.reference])
        return list(dict.fromkeys(name for part in parts for name in part.columns))

    @property
    def columns(self) -> list[str]:
        own = [
            name for part in [*self.outcome.parts.values(), *self.offsets] for name in part.columns
        ]
        return list(dict.fromkeys([*own, *self.reading_columns, *self.covariates]))

    def offset(self, table: Table) -> Any:
        """Each row's offset, or None if there is none."""
        return sum(each.numbers(table) for each in self.offsets) if self.offsets else None


def parse_formula(text: str, exposure: str | None = None) -> Formula:
    if not isinstance(text, str) or not isinstance(exposure, str | None):
        raise InputError("The formula and `exposure` must be text, such as 'y ~ me(w1, w2) + z'.")
    return _parse_formula(text, exposure)


@functools.lru_cache(maxsize=128)
def _parse_formula(text: str, exposure: str | None) -> Formula:
    parsed = read_formula(text)
    left, right = getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)
    if not isinstance(right, SimpleFormula) or not isinstance(left, SimpleFormula):
        raise InputError(f"{text!r} must have the form 'outcome ~ terms', with no '|'.")
    if [len(term.factors) for term in left] != [1]:
        raise InputError(f"{text!r} must have one outcome. For arithmetic, write I(a + b) ~ ...")
    rewriter = _Rewriter()
    predictors = rewriter.rewrite(right)
    if not len(predictors):
        raise InputError(f"{text!r} has no coefficient to estimate.")
    exposure_terms = None
    if exposure is not None:
        if not rewriter.latent:
            raise InputError("`exposure` describes an me() or mc() term, and the formula has none.")
        exposure_terms = parse_covariates(exposure, "exposure")
        rewriter.factors |= exposure_terms[1]
    formula = Formula(
        text=text,
        outcome=_outcome(expression_of(left[0].factors[0])),
        predictors=predictors,
        exposure=exposure_terms[0] if exposure_terms else None,
        measured=tuple(term for term in rewriter.latent.values() if isinstance(term, Measured)),
        binary=next((term for term in rewriter.latent.values() if isinstance(term, Binary)), None),
        offsets=tuple(rewriter.offsets),
        factors=rewriter.factors,
    )
    plain = rewriter.plain_columns.union(
        *(factor.columns for factor in (exposure_terms[1].values() if exposure_terms else ()))
    )
    for name in plain.intersection(formula.latent_names):
        raise InputError(
            f"{name!r} is both a mismeasured term and a plain one. Write the whole me() or mc() "
            "term in each place, or tell them apart with name=."
        )
    _refuse_extra_integrals(formula, rewriter)
    return formula


def parse_covariates(text: str, argument: str) -> tuple[SimpleFormula, dict[str, Expression]]:
    """A one-sided formula of error-free terms, and its factors."""
    parsed, rewriter = read_formula(text), _Rewriter()
    if not isinstance(parsed, SimpleFormula):
        raise InputError(f"`{argument}` must be one-sided, such as '~ age + sex', not {text!r}.")
    terms = rewriter.rewrite(parsed)
    if rewriter.latent or rewriter.offsets:
        raise InputError(f"`{argument}` takes only error-free terms: no me(), mc() or offset().")
    return terms, rewriter.factors


class _Rewriter(ast.NodeTransformer):
    """Takes me(), mc() and offset() out of a right-hand side."""

    def __init__(self) -> None:
        self.latent: dict[str, Measured | Binary] = {}
        self.calls: dict[str, str] = {}
        self.offsets: list[Expression] = []
        self.factors: dict[str, Expression] = {}
        self.plain_columns: set[str] = set()

    def rewrite(self, formula: SimpleFormula) -> SimpleFormula:
        terms = []
        for term in formula:
            tree = expression_of(term.factors[0]).tree
            if called(tree) == "offset" and len(term.factors) == 1:
                self.offsets.append(bind_arguments(lambda value: value, tree))
            else:
                terms.append(FormulaicTerm([self._factor(factor) for factor in term.factors]))
        return SimpleFormula(terms)

    def _factor(self, factor: Factor) -> Factor:
        if factor.eval_method is Factor.EvalMethod.LITERAL:
            return factor
        expression = Expression(self.visit(expression_of(factor).tree))
        self.factors[str(expression)] = expression
        return Factor(str(expression), eval_method="lookup" if expression.column else "python")

    def visit_Column(self, node: Column) -> Column:
        self.plain_columns.add(node.id)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if called(node) == "offset":
            raise InputError("offset() must be a term of its own, added with '+'.")
        if called(node) not in ("me", "mc"):
            return self.generic_visit(node)
        term = bind_arguments(_me if called(node) == "me" else _mc, node)
        source = Expression(node).source
        if self.calls.setdefault(term.name, source) != source:
            raise InputError(
                f"{self.calls[term.name]} and {source} are both named {term.name!r}. Write them "
                "alike if they are one term, or tell them apart with name=."
            )
        self.latent.setdefault(term.name, term)
        return Column(term.name, ast.Load())


def _constant(argument: Expression | None, name: str, kind: type) -> Any:
    if argument is None:
        return None
    value = None if argument.columns else argument.apply({})
    if not isinstance(value, str if kind is str else int | float) or value == "":
        wanted = "text in quotes" if kind is str else "a number"
        raise InputError(f"{name}= takes {wanted}, not {argument}.")
    return kind(value)


def _me(
    *readings: Expression,
    reference: Expression | None = None,
    sd: Expression | None = None,
    lod: Expression | None = None,
    error: Expression | None = None,
    name: Expression | None = None,
) -> Measured:
    if not readings or not all(reading.columns for reading in readings):
        raise InputError("me() takes one or more columns of readings. Give a known error as sd=.")
    sources = [each.source for each in (*readings, reference) if each]
    if len(set(sources)) < len(sources):
        raise InputError(f"me({', '.join(sources)}) has the same column twice. Use each once.")
    kind: Any = _constant(error, "error", str) or "classical"
    term = Measured(
        _constant(name, "name", str) or str(readings[0]), readings, reference, sd, lod, kind
    )
    if kind not in get_args(ErrorType):
        raise InputError(f"error={kind!r} is not one of {', '.join(get_args(ErrorType))}.")
    if kind == "calibrated" and reference is None:
        raise InputError(f"Calibrated error in {term.name!r} needs reference=, the true values.")
    if kind == "berkson" and len(readings) > 1:
        raise InputError(
            f"Berkson error in {term.name!r} takes one assigned value, not replicates."
        )
    if kind in ("berkson", "calibrated") and lod is not None:
        raise InputError(f"lod= is not supported with {kind} error, in {term.name!r}.")
    return term


def _mc(
    reading: Expression,
    *,
    reference: Expression | None = None,
    sensitivity: Expression | None = None,
    specificity: Expression | None = None,
    name: Expression | None = None,
) -> Binary:
    accuracy = (
        _constant(sensitivity, "sensitivity", float),
        _constant(specificity, "specificity", float),
    )
    if not all(0 < value <= 1 for value in accuracy if value is not None):
        raise InputError("sensitivity= and specificity= are probabilities: above 0, and 1 at most.")
    if None not in accuracy and sum(accuracy) <= 1:
        raise InputError("sensitivity= and specificity= must sum to more than 1, which is chance.")
    return Binary(_constant(name, "name", str) or str(reading), reading, reference, *accuracy)


_OUTCOMES: dict[str | None, Callable[..., dict[str, Expression | None]]] = {
    "Surv": lambda time, event=None, *, entry=None: {"time": time, "event": event, "entry": entry},
    "Censored": lambda value, *, left=None, right=None: {
        "value": value,
        "left": left,
        "right": right,
    },
    "Interval": lambda lower, upper, *, entry=None: {
        "lower": lower,
        "upper": upper,
        "entry": entry,
    },
}


def _outcome(expression: Expression) -> Outcome:
    if any(called(node) in ("me", "mc") for node in ast.walk(expression.tree)):
        raise InputError("me() and mc() mark covariates. A mismeasured outcome is not supported.")
    kind = called(expression.tree)
    if kind is None or kind not in _OUTCOMES:
        return Outcome(str(expression), "plain", {"value": expression})
    parts = bind_arguments(_OUTCOMES[kind], expression.tree)
    return Outcome(str(expression), kind, {role: part for role, part in parts.items() if part})


def _refuse_extra_integrals(formula: Formula, rewriter: _Rewriter) -> None:
    """Refuse, by name, each model whose likelihood is not a single one-dimensional integral."""
    names = [term.name for term in formula.measured]
    if len(rewriter.latent) > len(formula.latent_names):
        raise InputError("Only one mc() term is supported.")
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
    if len(names) > 1 and any(term.error == "multiplicative" for term in formula.measured):
        raise InputError("A term with multiplicative error cannot stand beside another me() term.")
    limited = [term for term in formula.measured if term.lod]
    if len(limited) > 1:
        raise InputError("Only one me() term may have a detection limit (lod=).")
    if limited and len(names) > 1 and len(limited[0].readings) > 1:
        raise InputError("Replicates with a detection limit cannot stand beside another me() term.")
