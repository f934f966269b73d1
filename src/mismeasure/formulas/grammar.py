"""formulaic's grammar, with messages that name the remedy."""

import ast
import inspect
import itertools
from collections.abc import Callable
from typing import TypeVar

import formulaic
from formulaic.errors import FormulaicError
from formulaic.parser.algos import tokenize
from formulaic.parser.types import Factor

from mismeasure.errors import InputError
from mismeasure.formulas.expressions import Expression
from mismeasure.formulas.syntax import Column, escape, parse, unescape

T = TypeVar("T")


def read_formula(text: str) -> formulaic.Formula:
    """Read its factors with `expression_of`, since their own text has names escaped."""
    try:
        for before, operator in itertools.pairwise(tokenize(text)):
            if operator.token in ("**", "^") and before.token != ")":
                raise InputError(
                    f"In a formula, {before.token}{operator.token}2 means {before.token} alone. "
                    f"For a power, write I({before.token}**2)."
                )
            if operator.token == "." and before.token in ("~", "+"):
                raise InputError("Name each term of the formula: '.' is not supported.")
        return formulaic.Formula(escape(text))
    except (FormulaicError, SyntaxError) as error:
        cause = unescape(str(error).splitlines()[0])
        raise InputError(f"Cannot read the formula {text!r}: {cause}") from error


def expression_of(factor: Factor) -> Expression:
    is_name = factor.eval_method is Factor.EvalMethod.LOOKUP
    return Expression(Column(unescape(factor.expr), ast.Load()) if is_name else parse(factor.expr))


def bind_arguments(function: Callable[..., T], call: ast.expr) -> T:
    """Call `function` with the expressions that the formula gave as arguments."""
    assert isinstance(call, ast.Call)
    signature = inspect.signature(function)
    keywords = {str(each.arg): Expression(each.value) for each in call.keywords}
    try:
        bound = signature.bind(*map(Expression, call.args), **keywords)
    except TypeError as error:
        raise InputError(
            f"In {Expression(call)}: {error}. Its arguments are {', '.join(signature.parameters)}."
        ) from None
    return function(*bound.args, **bound.kwargs)
