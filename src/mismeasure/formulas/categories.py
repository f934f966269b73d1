"""A column of categories, as the numbers 0, 1, ... of its labels."""

import ast
import re
from collections.abc import Hashable

import numpy as np
import pandas as pd

from mismeasure.errors import InputError
from mismeasure.formulas.expressions import Expression, called
from mismeasure.tables.codes import CODES
from mismeasure.tables.table import Table

Labels = tuple[Hashable, ...]
_WHOLE = re.compile(r"(0|-?[1-9]\d*)\.0")
_CODES = CODES | {-8, -7, -2, -1, 7, 8}


def without_c(expression: Expression) -> Expression:
    """z, for C(z)."""
    tree = expression.tree
    return (
        Expression(tree.args[0])
        if isinstance(tree, ast.Call) and called(tree) == "C"
        else expression
    )


def cells_of(expression: Expression, table: Table, as_factor: bool = False) -> pd.Series:
    """Numbers, unless the column holds words or is declared to hold categories."""
    inner = without_c(expression)
    if inner.column is None or table.holds_dates(inner.column):
        return pd.Series(inner.numbers(table))
    cells = table.values(inner.column, as_factor or inner is not expression)
    # Whole numbers are often saved as 1.0 in a column that has empty cells, and as 1 in another.
    is_whole = (isinstance(x, str) and _WHOLE.fullmatch(x) for x in cells.dropna().unique())
    return cells.astype(float) if table.all_text and all(is_whole) else cells


def labels_in(*columns: pd.Series) -> Labels:
    """In the first column's own order if it has one, and otherwise sorted."""
    found = [pd.Categorical(each).remove_unused_categories().categories for each in columns]
    labels = list(dict.fromkeys(label for each in found for label in each.tolist()))
    if not isinstance(columns[0].dtype, pd.CategoricalDtype):
        labels.sort(key=lambda label: (isinstance(label, str), label))
    return tuple(int(x) if isinstance(x, float) and x.is_integer() else x for x in labels)


def ordered_labels(expression: Expression, table: Table) -> Labels:
    """Less any codes for a missing value, whose rows `numbered` then refuses."""
    cells = cells_of(expression, table)
    labels, is_ordered = labels_in(cells), getattr(cells.dtype, "ordered", False)
    if any(isinstance(each, str) for each in labels) and not is_ordered:
        raise InputError(
            f"The categories of {expression} ({', '.join(map(str, labels[:6]))}) have no order. "
            "Number them from lowest to highest, or give an ordered pandas Categorical."
        )
    return labels if is_ordered or not expression.column else _without_codes(labels, cells)


def _without_codes(labels: Labels, cells: pd.Series) -> Labels:
    """Usual codes that lie apart from a run of whole numbers, as 9 does from 1 to 5.

    A rare category may lie beyond one that happens to be empty, as 9 may on a scale to 10.
    """
    values = np.array(labels, float)
    runs = np.split(values, np.flatnonzero(np.diff(values) != 1) + 1)
    main = max(runs, key=lambda run: cells.isin(run).sum())
    others = np.setdiff1d(values, main)
    if len(main) < 2 or not len(others) or not _CODES.issuperset(others):
        return labels
    is_far = np.abs(others[:, None] - main).min() > 2 or cells.isin(others).sum() >= 5
    return tuple(x for x in labels if x in main) if is_far else labels


def label_of(label: Hashable) -> str:
    return f"{label:g}" if isinstance(label, float) else str(label)


def numbered(expression: Expression, labels: Labels, table: Table) -> np.ndarray:
    """Each row's place among the labels, or NaN."""
    cells = cells_of(expression, table, any(isinstance(each, str) for each in labels))
    places = pd.Index(labels, object).get_indexer(pd.Index(cells.astype(object)))
    table.reject(
        (places < 0) & cells.notna().to_numpy(bool),
        lambda row: (
            f"{expression} is {label_of(cells.iloc[row])}, which is none of its categories: "
            f"{', '.join(map(label_of, labels))}. Correct it, or empty it if it stands for a "
            f"missing value. To fit it as a category, write C({without_c(expression)})."
        ),
    )
    return np.where(places < 0, np.nan, places)
