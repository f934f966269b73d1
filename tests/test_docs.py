"""The manual's examples and notebooks run, and its table of what works with what is true."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import linear_data

import mismeasure as mm
from mismeasure.engine import batching

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)


def fits_in(cells, tmp_path, monkeypatch):
    """Run the cells, and return every fit and study result that they name."""
    monkeypatch.chdir(tmp_path)
    names = {}
    for cell in cells:
        exec(cell, names)
    return [
        each for each in names.values() if hasattr(each, "converged") or hasattr(each, "remaining")
    ]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{name}.md" for name in ("guide", "own-models", "studies", "trajectories")),
        pytest.param("docs/planning.md", marks=pytest.mark.slow),  # a notebook does much the same
    ],
)
def test_examples(page, tmp_path, monkeypatch):
    results = fits_in(
        EXAMPLE.findall((ROOT / page).read_text(encoding="utf-8")), tmp_path, monkeypatch
    )
    assert results
    assert all(getattr(each, "converged", True) for each in results)


NOTEBOOKS = [
    pytest.param(
        path, id=path.stem, marks=[pytest.mark.slow] * (path.stem in ("own-model", "trajectories"))
    )
    for path in sorted(ROOT.glob("notebooks/*.ipynb"))
]


@pytest.mark.parametrize("path", NOTEBOOKS)
def test_notebooks(path, tmp_path, monkeypatch):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    results = fits_in(
        ["".join(c["source"]) for c in cells if c["cell_type"] == "code"], tmp_path, monkeypatch
    )
    assert results
    assert all(getattr(each, "converged", True) for each in results)


def read_table():
    page = (ROOT / "docs/models.md").read_text(encoding="utf-8")
    lines = page[page.index("| Term |") :].split("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines)
    return [
        (row[0], column, cell)
        for row in rows
        for column, cell in zip(header[1:], row[1:], strict=True)
    ]


class Served(Exception):
    """The call got past every refusal, and its first program could be traced."""


def trace_only(signature):
    function, static, structure, shapes, *_ = signature
    leaves = [jax.ShapeDtypeStruct(shape[1:], dtype) for shape, dtype in shapes]
    jax.eval_shape(lambda leaves: function(*static, *jax.tree.unflatten(structure, leaves)), leaves)
    raise Served


DATA = linear_data(n=200).assign(s=np.linspace(0.2, 0.6, 200), b=lambda d: d.site == "a")


@pytest.mark.parametrize(("term", "column", "cell"), read_table())
def test_what_works_with_what(term, column, cell, monkeypatch):
    monkeypatch.setattr(batching, "compiled", trace_only)
    arguments = {"sampler": "gibbs"} if column == "gibbs" else {"method": column}
    with pytest.raises(Served if cell == "yes" else mm.InputError):
        mm.fit(f"y ~ {term}", DATA, **arguments)
    if cell == "binomial":
        with pytest.raises(Served):
            mm.fit(f"case ~ {term}", DATA, **arguments)
