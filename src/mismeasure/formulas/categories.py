"""A column of categories, as the numbers 0, 1, ... of its labels."""

import ast
from collections.abc import Hashable

import numpy as np
import pandas as pd

from mismeasure.errors import InputError
from mismeasure.formulas.expressions import Expression, called
from mismeasure.tables.table import Table

Labels = tuple[Hashable, ...]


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
    return table.values(inner.column, as_factor or inner is not expression)


def labels_in(*columns: pd.Series) -> Labels:
    """In the first column's own order if it has one, and otherwise sorted."""
    found = [pd.Categorical(each).remove_unused_categories().categories for each in columns]
    labels = list(dict.fromkeys(label for each in found for label in each.tolist()))
    if not isinstance(columns[0].dtype, pd.CategoricalDtype):
        labels.sort(key=lambda label: (isinstance(label, str), label))
    return tuple(int(x) if isinstance(x, float) and x.is_integer() else x for x in labels)


def ordered_labels(expression: Expression, table: Table) -> Labels:
    cells = cells_of(expression, table)
    labels, is_ordered = labels_in(cells), getattr(cells.dtype, "ordered", False)
    if any(isinstance(each, str) for each in labels) and not is_ordered:
        raise InputError(
            f"The categories of {expression} ({', '.join(map(str, labels[:6]))}) have no order. "
            "Number them from lowest to highest, or give an ordered pandas Categorical."
        )
    return labels


def label_of(label: Hashable) -> str:
    return f"{label:g}" if isinstance(label, float) else str(label)


def numbered(expression: Expression, labels: Labels, table: Table) -> np.ndarray:
    """Each row's place among the labels, or NaN."""
    cells = cells_of(expression, table, any(isinstance(each, str) for each in labels))
    places = pd.Index(labels, object).get_indexer(pd.Index(cells.astype(object)))
    table.reject(
        (places < 0) & cells.notna().to_numpy(bool),
        lambda row: (
            f"{expression} is {cells.iloc[row]}, which is none of its categories: "
            f"{', '.join(map(label_of, labels))}."
        ),
    )
    return np.where(places < 0, np.nan, places)
