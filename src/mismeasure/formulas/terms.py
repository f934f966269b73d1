"""Split a formula into its sides, and its terms into expressions."""

import ast
from collections.abc import Callable, Iterable

from formulaic.formula import SimpleFormula
from formulaic.parser.types import Factor, Term

from mismeasure.errors import InputError
from mismeasure.formulas.expressions import Expression, called
from mismeasure.formulas.grammar import expression_of, read_formula
from mismeasure.formulas.responses import LeftSide

Terms = tuple[SimpleFormula, dict[str, Expression]]  # with the factors, by their text


def split_formula(text: str) -> tuple[LeftSide, SimpleFormula]:
    parsed = read_formula(text) if isinstance(text, str) else None
    left, right = getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)
    if not isinstance(right, SimpleFormula) or not isinstance(left, SimpleFormula):
        raise InputError(f"{text!r} must have the form 'outcome ~ terms', with no '|'.")
    if [len(term.factors) for term in left] != [1]:
        raise InputError(f"{text!r} must have one outcome. For arithmetic, write I(a + b) ~ ...")
    return LeftSide.of(expression_of(left[0].factors[0])), right


def rewrite(terms: Iterable[Term], visit: Callable[[ast.expr], ast.expr] = lambda x: x) -> Terms:
    """The terms, with each factor's tree passed through `visit` and written in one standard way."""
    factors = {}

    def standard(factor: Factor) -> Factor:
        if factor.eval_method is Factor.EvalMethod.LITERAL:
            return factor
        expression = Expression(visit(expression_of(factor).tree))
        factors[str(expression)] = expression
        return Factor(str(expression), eval_method="lookup" if expression.column else "python")

    return SimpleFormula([Term(list(map(standard, term.factors))) for term in terms]), factors


def parse_covariates(text: str, argument: str) -> Terms:
    """A one-sided formula of error-free terms."""
    parsed = read_formula(text)
    if not isinstance(parsed, SimpleFormula):
        raise InputError(f"`{argument}` must be one-sided, such as '~ age + sex', not {text!r}.")
    terms, factors = rewrite(parsed)
    if {"me", "mc", "mi", "offset", "strata"} & {
        called(n) for f in factors.values() for n in ast.walk(f.tree)
    }:
        raise InputError(
            f"`{argument}` takes only error-free terms: no me(), mc(), mi() or offset()."
        )
    return terms, factors


def columns_of(expressions: Iterable[Expression]) -> list[str]:
    return list(dict.fromkeys(name for each in expressions for name in each.columns))
