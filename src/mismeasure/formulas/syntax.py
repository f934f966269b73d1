"""The Python inside a formula as a tree, in which columns are told from functions."""

import ast
import copy
import re
from collections.abc import Callable

from mismeasure.errors import InputError

_MODULES = ("np", "contr")
_NOT_COLUMNS = {*_MODULES, "Treatment", "Poly", "Sum", "Helmert", "Diff", "str", "int", "float"}
_NAMES = re.compile(
    r"""'[^']*'|"[^"]*"|`(?P<quoted>[^`]*)`"""
    r"|(?<![\w.)\]`])(?P<plain>\.?[^\W\d][\w.]*)(?P<call>\s*\()?"
)


class Column(ast.Name):
    """A name in an expression that stands for a column."""


def quote(name: str) -> str:
    return name if name.isidentifier() else f"`{name}`"


def escape(text: str) -> str:
    """The text with an identifier for each `quoted` name, and for each of R's, such as sbp.1."""

    def replace(match: re.Match[str]) -> str:
        name, rest = match["quoted"], ""
        if name is None:
            name = match["plain"] or ""
            if match["call"]:  # its last part is a method
                name = name.rpartition(".")[0]
            if "." not in name or name.split(".")[0] in _MODULES:
                return match[0]
            rest = match[0][len(name) :]
        return f"_escaped_{name.encode().hex()}_{rest}"

    return _NAMES.sub(replace, text)


def unescape(text: str) -> str:
    return re.sub(r"_escaped_([0-9a-f]*)_", lambda match: bytes.fromhex(match[1]).decode(), text)


class _FindColumns(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return node if node.id in _NOT_COLUMNS else Column(unescape(node.id), ast.Load())

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if called(node) == "Q":
            return Column(ast.literal_eval(node.args[0]), ast.Load())
        if called(node) == "factor":
            raise ValueError("write C() where R has factor()")
        if isinstance(node.func, ast.Attribute):
            node.func.value = self.visit(node.func.value)
        node.args = [self.visit(each) for each in node.args]
        node.keywords = [self.visit(each) for each in node.keywords]
        return node


def parse(text: str) -> ast.expr:
    """The expression's tree, with a `Column` for each plain, dotted or `quoted` column name."""
    try:
        return _FindColumns().visit(ast.parse(escape(text).strip(), mode="eval").body)
    except (SyntaxError, ValueError, IndexError) as error:
        raise InputError(
            f"Cannot read {unescape(text)!r} in the formula: {error.args[0]}."
        ) from error


def columns_in(tree: ast.AST) -> list[str]:
    return list(dict.fromkeys(node.id for node in ast.walk(tree) if isinstance(node, Column)))


def renamed(tree: ast.expr, rename: Callable[[str], str]) -> ast.expr:
    class Rename(ast.NodeTransformer):
        def visit_Column(self, node: Column) -> ast.Name:
            return ast.Name(rename(node.id), ast.Load())

    return ast.fix_missing_locations(Rename().visit(copy.deepcopy(tree)))


def source_of(tree: ast.expr) -> str:
    return ast.unparse(renamed(tree, quote))


def called(tree: ast.AST) -> str | None:
    """The function's name, if this is a plain call."""
    return tree.func.id if isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name) else None


def last_name(call: ast.Call) -> str:
    """What is called: clip, in each of clip(w), np.clip(w) and w.clip()."""
    return call.func.attr if isinstance(call.func, ast.Attribute) else called(call) or ""
