"""Work out an expression, and keep what it learns from the rows, so that new rows get the same."""

import ast
import copy
from collections.abc import Callable, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from mismeasure.errors import InputError
from mismeasure.formulas.syntax import Column, called, columns_in, last_name, renamed, source_of
from mismeasure.tables.dates import is_date, since_epoch
from mismeasure.tables.table import Learnt

Columns: TypeAlias = Mapping[str, pd.Series] | pd.DataFrame

FUNCTIONS = TRANSFORMS | {
    "sqrt": np.sqrt,
    "log1p": np.log1p,
    "abs": np.abs,
    "exp10": lambda x: 10.0**x,  # formulaic's is x**10
}
_TRACED = {"np": jnp} | {
    name: getattr(jnp, each.__name__)
    for name, each in FUNCTIONS.items()
    if isinstance(each, np.ufunc)
}
_STATEFUL = {"scale", "center", "standardize", "poly", "bs", "cr", "cs", "cc"}
_ELEMENTWISE = {
    *("I", "C", "hashed", "exp10", "where", "select", "clip", "round", "around", "nan_to_num"),
    *("astype", "between", "fillna", "isna", "notna", "isnull", "notnull", "mask", "replace"),
    *("eq", "ne", "lt", "le", "gt", "ge", "sub", "mul", "div", "isclose", "column_stack"),
    *("array", "asarray", "to_numpy", "float64", "int64", "ones_like", "zeros_like"),
}
_LOOKUPS = {"isin", "map", "digitize", "interp"}  # elementwise, unless they look in a column


def _is_elementwise(node: ast.AST) -> bool:
    """Whether this one step gives each row a value from that row's operands alone."""
    match node:
        case ast.Call():
            name = last_name(node)
            if name in _LOOKUPS:
                tables = node.args[ast.unparse(node.func).startswith("np.") :]
                return not any(isinstance(each, Column) for each in tables)
            function = getattr(np, name, None)
            return name in _ELEMENTWISE or (
                isinstance(function, np.ufunc) and not function.signature
            )
        case ast.Subscript(slice=ast.Tuple(elts=[ast.Slice(lower=None, upper=None, step=None), _])):
            return True
        case ast.BinOp(op=ast.MatMult()) | ast.Subscript():
            return False
    return True


def _learns_here(node: ast.AST) -> bool:
    return not _is_elementwise(node) and bool(columns_in(node))


def learns(tree: ast.expr) -> bool:
    return any(map(_learns_here, ast.walk(tree)))


class _Remember(ast.NodeTransformer):
    """Gives each transform its state, and passes any other step that learns through `_kept`."""

    def visit(self, node: ast.AST) -> ast.AST:
        if not (isinstance(node, ast.expr) and _learns_here(node)):
            return self.generic_visit(node)
        source = ast.Constant(source_of(node))
        if isinstance(node, ast.Call) and called(node) in _STATEFUL:
            self.generic_visit(node)
            state = ast.Call(ast.Name("_state", ast.Load()), [source], [])
            node.keywords.append(ast.keyword("_state", state))
            return node
        delayed = ast.Lambda(ast.arguments([], [], None, [], [], None, []), node)
        return ast.Call(ast.Name("_kept", ast.Load()), [source, delayed], [])


class _DatesAsDays(ast.NodeTransformer):
    """Columns of dates come as days, so a date in quotes that meets one is put in days too."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns

    def visit(self, node: ast.AST) -> ast.AST:
        names = columns_in(node)
        if not names or called(node) == "C" or any(self.columns[n].dtype != float for n in names):
            return self.generic_visit(node)
        for each in ast.walk(node):
            if isinstance(each, ast.Constant) and is_date(each.value):
                each.value = float(since_epoch(pd.Series([each.value]))[0])
        return node


def evaluate(tree: ast.expr, columns: Columns, learnt: Learnt) -> object:
    names = columns_in(tree)

    def kept(source: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """A summary such as w.mean() stays the fit's. Ranks and lags exist only for its rows."""
        if ("summary", source) in learnt:
            return learnt["summary", source]
        value = compute()
        if ("rows", source) not in learnt and np.shape(value)[:1] != (len(columns[names[0]]),):
            return learnt.setdefault(("summary", source), value)
        if not pd.DataFrame(np.asarray(value)).equals(
            learnt.setdefault(("rows", source), pd.DataFrame(np.asarray(value)))
        ):
            raise InputError(
                f"{source} may depend on the other rows, so it has no value for new ones. Work it "
                "out as a column of the data, and use that in the formula."
            )
        return value

    # Only the formula's own text is compiled. Headers and cells are never more than values.
    scope = {f"_column_{i}": columns[name] for i, name in enumerate(names)}
    helpers = {"_kept": kept, "_state": lambda source: learnt.setdefault(("state", source), {})}
    traced = any(isinstance(each, jax.Array) for each in scope.values())
    functions = FUNCTIONS | _TRACED if traced else FUNCTIONS
    code = _Remember().visit(_DatesAsDays(columns).visit(copy.deepcopy(tree)))
    assert isinstance(code, ast.expr)
    code = renamed(code, lambda name: f"_column_{names.index(name)}")
    return eval(compile(ast.Expression(code), "<formula>", "eval"), functions | helpers | scope)
