"""Imports point one way, and nothing outside a part asks which one it is."""

import ast
from pathlib import Path

import pytest

import mismeasure

SOURCE = Path(mismeasure.__file__).parent
# Each may import only from those before it.
LAYERS = [
    "errors",
    "engine",
    "laws",
    "tables",
    "formulas",
    "posterior",
    "lifetimes",
    "custom",
    "trajectories",
    "regression",
    "densities",
    "datasets",
    "studies",
    "cli",
    "__main__",
]
MODELS = {"custom", "trajectories", "regression"}
REGRESSION = ["outcomes", "measurement", "exposures", "structure", "likelihood"]
REGRESSION += [
    "unit_likelihood",
    "model",
    "estimators",
    "formula",
    "results",
    "analysis",
    "fitting",
]


def name_of(path):
    return path.relative_to(SOURCE).with_suffix("").parts


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("mismeasure"):
            yield from ((*node.module.split(".")[1:], each.name) for each in node.names)


FILES = [path for path in sorted(SOURCE.rglob("*.py")) if name_of(path) != ("__init__",)]


def test_imports_point_down():
    for path in FILES:
        own = name_of(path)
        for other in imports(path):
            assert LAYERS.index(other[0]) <= LAYERS.index(own[0]), (own, other)
            assert len({own[0], other[0]} & MODELS) < 2, (own, other)
            if own[0] == other[0] == "regression" and {own[1], other[1]} <= set(REGRESSION):
                assert REGRESSION.index(other[1]) <= REGRESSION.index(own[1]), (own, other)


@pytest.mark.parametrize("folder", ["outcomes", "measurement", "exposures", "estimators"])
def test_no_regression_code_tests_the_type_of_a_part(folder):
    def nodes(files):
        return [n for each in files for n in ast.walk(ast.parse(each.read_text(encoding="utf-8")))]

    own = nodes((SOURCE / "regression" / folder).glob("*.py"))
    parts = {node.name for node in own if isinstance(node, ast.ClassDef)}
    assert parts
    for node in nodes((SOURCE / "regression").rglob("*.py")):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass"):
            assert not parts & {getattr(name, "id", "") for name in ast.walk(node.args[1])}
