"""The Python expressions inside a formula: the columns that they name, and their values."""

import ast
import dataclasses
import functools

import numpy as np
import pandas as pd

from mismeasure.errors import InputError
from mismeasure.formulas.columns import read_columns
from mismeasure.formulas.evaluation import Columns, evaluate, learns
from mismeasure.formulas.syntax import Column, called, columns_in, source_of
from mismeasure.laws import Numbers
from mismeasure.tables import cells
from mismeasure.tables.codes import CODES
from mismeasure.tables.table import Learnt, Table

__all__ = ["Column", "Expression", "called"]


@dataclasses.dataclass(frozen=True)
class Expression:
    tree: ast.expr

    @functools.cached_property
    def columns(self) -> list[str]:
        return columns_in(self.tree)

    @property
    def column(self) -> str | None:
        """The column, if the expression is nothing more."""
        return self.tree.id if isinstance(self.tree, Column) else None

    @functools.cached_property
    def source(self) -> str:
        return source_of(self.tree)

    def __str__(self) -> str:
        return self.column or self.source

    @functools.cached_property
    def learns(self) -> bool:
        """Whether its value on a row may depend on other rows, as scale(w) and w.mean() do."""
        return learns(self.tree)

    def apply(self, columns: Columns, learnt: Learnt | None = None) -> object:
        """Its value. What it learns from the rows is kept in `learnt`, or is taken from there."""
        try:
            with np.errstate(all="ignore"):
                return evaluate(self.tree, columns, {} if learnt is None else learnt)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"Cannot work out {self}: {error}.") from error

    def numbers(self, table: Table, infinite: bool = False) -> np.ndarray:
        """Its value by row: NaN where a column is empty, and otherwise refused unless finite."""
        xp = table.xp
        wordy = any(isinstance(node, ast.Compare | ast.Attribute) for node in ast.walk(self.tree))
        columns = read_columns(table, self.columns, [self.tree], words=wordy)
        try:
            result = columns[self.column] if self.column else self.apply(columns, table.learnt)
            values = xp.broadcast_to(xp.asarray(result, float), (len(table),))
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            raise InputError(f"{self} must give one number for each row.") from error
        empty = xp.asarray([_is_empty(each) for each in columns.values()], bool).any(axis=0)
        bad = ~empty & (xp.isnan(values) if infinite else ~xp.isfinite(values))
        table.reject(
            bad, lambda row: f"{self} is {values[row]}. Correct the value or drop the row."
        )
        return xp.where(empty | bad, np.nan, values)

    def spelled(self, table: Table) -> np.ndarray:
        """As `numbers`, but a column may also spell 1 and 0 as yes and no, or true and false."""
        words = table.yes_or_no(self.column) if self.column else None
        return self.numbers(table) if words is None else words

    def flags(self, table: Table, role: str) -> np.ndarray:
        """1, 0 or NaN on each row."""
        xp = table.xp
        if self.column and table.yes_or_no(self.column) is None:
            # Anything but 0 and 1 is refused below, with a better remedy than a code's.
            text = table.values(self.column, true=CODES)
            if text.dtype != float and not set(text.dropna()) <= {0, 1}:
                words = [str(word) for word in text.value_counts().index]
                odd = [word for word in words if word.lower() not in cells.YES_NO]
                table.refuse_cells(
                    self.column,
                    (text.astype(str) == odd[-1]).to_numpy(bool),
                    f"As {role} it must be binary: 0 or 1, yes or no, true or false. Recode it, or "
                    f"say which value counts as 1: I({self.source} == {words[0]!r}).",
                )
            values = table.numbers(self.column, CODES)
        else:
            values = self.spelled(table)
        bad = ~xp.isnan(values) & (values != 0) & (values != 1)
        table.reject(
            bad,
            lambda row: (
                f"{self} is {values[row]:g}, but as {role} it must be binary: 0 or 1. Recode "
                f"it, or say which value counts as 1: I({self.source} == {np.nanmax(values):g})."
            ),
        )
        return xp.where(bad, np.nan, values)


def _is_empty(column: Numbers) -> Numbers:
    return column.isna() if isinstance(column, pd.Series) else column != column
