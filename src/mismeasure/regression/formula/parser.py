"""Read a regression's formula: its terms for error, its offsets, strata and random effects."""

import ast
import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from formulaic.formula import SimpleFormula
from formulaic.parser.algos import tokenize

from mismeasure.errors import InputError
from mismeasure.formulas.expressions import Column, Expression, called
from mismeasure.formulas.grammar import bind_arguments, expression_of, read_formula
from mismeasure.formulas.responses import LeftSide
from mismeasure.formulas.syntax import escape, parse, unescape
from mismeasure.formulas.terms import columns_of, parse_covariates, rewrite, split_formula
from mismeasure.regression.formula.served import refuse_unserved
from mismeasure.regression.formula.terms import MAKERS, Discrete, Measured, Term
from mismeasure.tables.table import Table

_EFFECTS = "random_effects"  # stands for them, since formulaic's grammar has no such term
_ALONE = ("offset", "strata", _EFFECTS)


class Roles(NamedTuple):
    """The columns that say how the rows were sampled."""

    id: str | None = None
    counts: str | None = None
    weights: str | None = None
    cluster: str | None = None
    strata: str | None = None

    @property
    def is_survey(self) -> bool:
        return any((self.weights, self.cluster, self.strata))


class Effects(NamedTuple):
    """`(terms | grouping)`."""

    terms: SimpleFormula
    grouping: str


@dataclasses.dataclass(frozen=True)
class Formula:
    text: str
    outcome: LeftSide
    predictors: SimpleFormula  # with each me(), mc() and mi() replaced by a column of its name
    exposure: SimpleFormula | None
    measured: tuple[Measured, ...]  # covariates, then their noisy references, then the outcome
    discrete: tuple[Discrete, ...]  # likewise
    offsets: tuple[Expression, ...]
    factors: dict[str, Expression]  # all that the error-free columns come from, by their text
    strata: tuple[Expression, ...] = ()
    effects: Effects | None = None
    roles: Roles = Roles()  # noqa: RUF009  (it is immutable)

    @property
    def terms(self) -> list[Term]:
        return [*self.measured, *self.discrete]

    @property
    def latent_names(self) -> list[str]:
        """Of the covariates whose true values are unseen."""
        return [term.name for term in self.terms if term.is_covariate]

    @property
    def outcome_term(self) -> Term | None:
        return next((term for term in self.terms if term.of_outcome), None)

    @property
    def covariates(self) -> list[str]:
        """The columns that error-free terms use."""
        return [name for name in columns_of(self.factors.values()) if name not in self.latent_names]

    @property
    def reading_columns(self) -> list[str]:
        """The columns that the covariates' me(), mc() and mi() terms use."""
        return columns_of(e for term in self.terms if not term.of_outcome for e in term.expressions)

    @property
    def by_columns(self) -> list[str]:
        return columns_of(term.by for term in self.terms if term.by)

    @property
    def columns(self) -> list[str]:
        term = self.outcome_term
        own = columns_of(
            [*(term.expressions if term else self.outcome.parts.values()), *self.offsets]
        )
        roles = filter(None, [*self.roles, self.effects and self.effects.grouping])
        return list(dict.fromkeys([*own, *self.reading_columns, *self.covariates, *roles]))

    @property
    def learns(self) -> bool:
        """Whether a row's terms may depend on other rows, as knots and scalings do."""
        own = [*self.outcome.parts.values(), *self.offsets, *self.factors.values()]
        return any(each.learns for each in own + [e for t in self.terms for e in t.expressions])

    def on_outcome(self, term: Term) -> bool:
        return bool(term.by and set(term.by.columns) & set(self.outcome.columns))

    def with_terms(self, terms: Iterable[Term]) -> "Formula":
        """In their proper order, and refused if the model is not served."""
        ordered = sorted(terms, key=lambda term: (term.of_outcome, not term.is_covariate))
        formula = dataclasses.replace(
            self,
            measured=tuple(term for term in ordered if isinstance(term, Measured)),
            discrete=tuple(term for term in ordered if isinstance(term, Discrete)),
        )
        refuse_unserved(formula)
        return formula

    def with_term(self, place: int, term: Term) -> "Formula":
        return self.with_terms([*self.terms[:place], term, *self.terms[place + 1 :]])

    def offset(self, table: Table) -> np.ndarray | None:
        values = [each.numbers(table) for each in self.offsets]
        return sum(values[1:], values[0]) if values else None


def parse_formula(text: str, exposure: str | None = None, roles: Roles | None = None) -> Formula:
    if not isinstance(text, str) or not isinstance(exposure, str | None):
        raise InputError("The formula and `exposure` must be text, such as 'y ~ me(w1, w2) + z'.")
    for role, name in (roles := roles or Roles())._asdict().items():
        if not isinstance(name, str | None) or name == "":
            raise InputError(f"`{role}` must be the name of a column of the data.")
    return dataclasses.replace(_parse_formula(text, exposure), roles=roles)


@functools.lru_cache(maxsize=128)
def _parse_formula(text: str, exposure: str | None) -> Formula:
    rest, effects, factors = _take_effects(text)
    (left, right), finder = split_formula(rest), _TermFinder()
    finder.plain_columns.update(columns_of(factors.values()))
    left, outcome_term = _outcome_term(left)
    trees = {term: expression_of(term.factors[0]).tree for term in right if len(term.factors) == 1}
    alone = {term: tree for term, tree in trees.items() if called(tree) in _ALONE}
    predictors, own = rewrite([term for term in right if term not in alone], finder.visit)
    if not len(predictors):
        raise InputError(f"{text!r} has no coefficient to estimate.")
    strata = [x for tree in alone.values() if called(tree) == "strata" for x in _strata(tree)]
    factors = own | factors | {str(each): each for each in strata}
    finder.plain_columns.update(columns_of(strata))
    exposure_terms = None
    if exposure is not None:
        if not finder.latent:
            raise InputError("`exposure` describes an me() or mc() term, and the formula has none.")
        exposure_terms, own = parse_covariates(exposure, "exposure")
        factors |= own
        finder.plain_columns.update(columns_of(own.values()))
    for name in finder.plain_columns.intersection(finder.latent):
        raise InputError(
            f"{name!r} is both a mismeasured term and a plain one. Write the whole me() or mc() "
            "term in each place, or tell them apart with name=."
        )
    offsets = (
        bind_arguments(lambda value: value, x) for x in alone.values() if called(x) == "offset"
    )
    terms = [*finder.latent.values(), *filter(None, [outcome_term])]
    terms += [t.reference_term() for t in terms if isinstance(t, Measured) and t.noisy_reference]
    return Formula(
        text,
        left,
        predictors,
        exposure_terms,
        (),
        (),
        tuple(offsets),
        factors,
        tuple(strata),
        effects,
    ).with_terms(terms)


def _outcome_term(left: LeftSide) -> tuple[LeftSide, Term | None]:
    """A mismeasured outcome's left side is its first reading."""
    marked = [n for x in left.parts.values() for n in ast.walk(x.tree) if called(n) in MAKERS]
    if not marked:
        return left, None
    if left.kind != "plain" or marked != [left.parts["value"].tree] or called(marked[0]) == "mi":  # type: ignore[comparison-overlap]
        raise InputError(
            f"{left.text} is not supported: a mismeasured outcome is one me() or mc() term, with "
            "nothing around it. Put any transformation inside, as in me(log(y1), log(y2))."
        )
    term: Term = bind_arguments(MAKERS[str(called(marked[0]))], marked[0])  # type: ignore[arg-type]
    first = term.readings[0] if isinstance(term, Measured) else term.reading
    return LeftSide(term.name, "plain", {"value": first}), dataclasses.replace(
        term, of_outcome=True
    )


def _strata(call: ast.expr) -> list[Expression]:
    columns = bind_arguments(lambda *columns: list(columns), call)
    marked = any(called(node) in MAKERS for node in ast.walk(call))
    if marked or not columns or not all(each.columns for each in columns):
        raise InputError("strata() takes one or more error-free columns, with no quotes.")
    return columns


def _take_effects(text: str) -> tuple[str, Effects | None, dict[str, Expression]]:
    """The text with a placeholder for `(terms | grouping)`, and those with their factors."""
    if "|" not in text:
        return text, None, {}
    read_formula(text.replace("|", "+"))  # so that what follows has tokens to read
    escaped, opened, found = escape(text), list[list[int]](), []
    for token in tokenize(escaped):
        if token.token == "(":
            opened.append([token.source_start])
        elif token.token.startswith("|") and opened and token.kind is token.Kind.OPERATOR:
            opened[-1].append(token.source_start)
        elif token.token == ")" and len(marks := opened.pop()) > 1:
            found.append((marks[0], marks[1], token.source_start))
    if not found:
        return text, None, {}
    [(first, bar, last), *others] = found
    grouping = escaped[bar + 1 : last]
    if grouping.startswith("|"):
        raise InputError(
            "(terms || group) is not supported. Write one '|', for correlated effects."
        )
    if others or any(sign in grouping for sign in "/:+*|"):
        raise InputError(
            "Crossed or nested groupings, and several random terms, are not supported. Write one "
            "term, (1 | id) or (1 + t | id), and give any wider grouping as cluster=."
        )
    if not (column := Expression(parse(grouping)).column):
        raise InputError(f"A random effect's grouping is one column, not {unescape(grouping)!r}.")
    terms, factors = parse_covariates(f"~ {escaped[first + 1 : bar]}", "A random effect")
    return f"{escaped[:first]}{_EFFECTS}(){escaped[last + 1 :]}", Effects(terms, column), factors


class _TermFinder(ast.NodeTransformer):
    """Puts a column of its name in place of each me(), mc() and mi()."""

    def __init__(self) -> None:
        self.latent: dict[str, Term] = {}
        self.calls: dict[str, str] = {}
        self.plain_columns: set[str] = set()

    def visit_Column(self, node: Column) -> Column:
        self.plain_columns.add(node.id)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if (name := called(node)) in _ALONE:
            what = "A random effect" if name == _EFFECTS else f"{name}()"
            raise InputError(f"{what} must be a term of its own, added with '+'.")
        if name not in MAKERS:
            return self.generic_visit(node)
        term: Term = bind_arguments(MAKERS[name], node)  # type: ignore[arg-type]
        source = Expression(node).source
        if self.calls.setdefault(term.name, source) != source:
            raise InputError(
                f"{self.calls[term.name]} and {source} are both named {term.name!r}. Write them "
                "alike if they are one term, or tell them apart with name=."
            )
        self.latent.setdefault(term.name, term)
        return Column(term.name, ast.Load())
