"""The user's data: its columns by name, each read as what the formula takes it for."""

import difflib
import functools
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mismeasure.errors import InputError
from mismeasure.tables import cells
from mismeasure.tables.files import read_file
from mismeasure.tables.grids import fold

MOST_LEVELS = 200
MOST_LEVELS_WITH_UNITS = 12  # doses such as "10 mg" may be categories, but not ages such as "48 y"
_OR_CATEGORIES = "Correct or empty the cell, or write C({}) if the column holds categories."

Learnt = dict[tuple[str, str], Any]  # by the kind of fact, and the column or expression


class Table:
    """The `wanted` columns of a frame, a dict of arrays or a file.

    With `by`, the rows form groups, and a fault in one group's values is noted in `faults` and
    leaves the others usable. Without it, a fault is raised.
    """

    def __init__(
        self,
        data: Any,
        wanted: Collection[str],
        by: str | None = None,
        optional: Collection[str] = (),
        learnt: Learnt | None = None,
    ) -> None:
        """An `optional` column that the data lack is empty, and is listed in `absent`.

        New rows are given the fitted table's `learnt`, so that they are read as its rows were.
        """
        self.is_new, self.learnt = learnt is not None, dict(learnt or {})
        wanted = list(dict.fromkeys([*wanted, *([] if by is None else [by])]))
        frame = _as_frame(data, [*wanted, *optional])
        if isinstance(data, str | os.PathLike):
            _refuse_twin_headers(frame.columns, wanted)
        headers = {fold(header) for header in frame.columns}
        self.absent = [
            name for name in optional if fold(name) not in headers and name not in wanted
        ]
        self.columns = {
            name: pd.Series(np.nan, frame.index)
            if name in self.absent
            else frame.iloc[:, find_column(frame.columns, name)]
            for name in [*wanted, *optional]
        }
        self.index, self.all_text = frame.index, frame.attrs.get("all_text", False)
        if not len(frame):
            raise InputError("The data have no rows.")
        self._binary_words = frame.attrs.get("binary_words", {})
        self._delimiter = frame.attrs.get("delimiter")
        self._first_rows = frame.head(1000) if self._delimiter in (";", "\t") else pd.DataFrame()
        self._texts: dict[str, pd.Series] = {}
        self.faults: dict[int, str] = {}
        self.faulty = np.zeros(len(frame), bool)
        self.by, self.group, self.labels = by, np.zeros(len(frame), int), pd.Index([0])
        if by is not None:
            self.group, self.labels = self.factorise(by)

    def __len__(self) -> int:
        return len(self.index)

    def place(self, row: int) -> str:
        """Where the row at this position is, as its owner would look for it."""
        if self.all_text and self.index.name == "line":
            return f"line {self.index[row]} (data row {row + 1})"
        return f"row {self.index[row]}"

    def reject(self, bad: Any, complaint: Callable[[int], str]) -> None:
        """Refuse the `bad` rows. `complaint` words the cause and remedy for one of them."""
        rows = np.flatnonzero(bad)
        groups, first, counts = np.unique(self.group[rows], return_index=True, return_counts=True)
        for group, row, count in zip(groups, rows[first], counts, strict=True):
            others = f" The same goes for {count - 1} more." if count > 1 else ""
            self.fail(group, f"In {self.place(row)}, {complaint(row)}{others}")
        self.faulty |= bad

    def fail(self, group: int | np.integer, message: str) -> None:
        if self.by is None:
            raise InputError(message)
        self.faults.setdefault(int(group), message)

    def refuse_cells(self, name: str, bad: np.ndarray, remedy: str) -> None:
        """Refuse the whole table: what a column's text means is not a matter of one group."""
        if bad.any():
            row, count = int(bad.argmax()), int(bad.sum())
            others = f" (and {count - 1} more like it)" if count > 1 else ""
            cell = str(self.columns[name].iloc[row])[:60]
            raise InputError(f"Column {name!r} has {cell!r} in {self.place(row)}{others}. {remedy}")

    def is_text(self, name: str) -> bool:
        return not pd.api.types.is_numeric_dtype(self.columns[name])

    def text(self, name: str) -> pd.Series:
        if name not in self._texts:
            self._texts[name] = cells.tidy(self.columns[name])
        return self._texts[name]

    @functools.cached_property
    def decimal_mark(self) -> cells.DecimalMark | None:
        texts = [self.text(name) for name in self.columns if self.is_text(name)]
        commas = any(text.str.contains(r"\d,\d").any() for text in texts)
        if not commas and self._first_rows.empty:
            return "."
        if shown := cells.marks_shown(texts):
            return shown.pop() if len(shown) == 1 else None
        # The file's other columns may confirm a decimal mark, but are too weak to imply thousands.
        others = cells.marks_shown(cells.tidy(column) for _, column in self._first_rows.items())
        points = any(text.str.contains(r"\d\.\d").any() for text in texts)
        if commas:
            return "," if others == {","} and not points else None
        return "." if "." in others or (not others and self._delimiter != ";") else None

    def numbers(self, name: str) -> np.ndarray:
        """A column that must hold numbers, with NaN where it is empty."""
        if not self.is_text(name):
            return self.columns[name].to_numpy(float, na_value=np.nan)
        return self.parse(name, self.text(name))

    def parse(self, name: str, text: pd.Series, remedy: str = "") -> np.ndarray:
        if self.decimal_mark == "." and (plain := cells.plain_numbers(text)) is not None:
            return plain
        self.refuse_cells(
            name,
            cells.ambiguous(text, self.decimal_mark),
            "Its comma or point could mark decimals or thousands. Save the file with commas "
            "between fields, and numbers with a decimal point and no separator.",
        )
        numbers, unreadable = cells.to_numbers(text, self.decimal_mark)
        remedy = remedy or "Correct it, or empty the cell if the value is missing."
        self.refuse_cells(name, unreadable, f"That is not a number. {remedy}")
        return numbers

    def marked_numbers(self, name: str, marker: str, remedy: str = "") -> tuple[np.ndarray, ...]:
        """Numbers that may carry a marker, as 32+ and <0.5 do, and which of them do."""
        if not self.is_text(name):
            return self.numbers(name), np.zeros(len(self), bool)
        text = self.text(name)
        bare = text.str.replace(marker, "", regex=True).str.strip()
        return self.parse(name, bare, remedy), (bare != text).to_numpy(bool)

    def spelled(self, name: str, words: Mapping[str, float]) -> np.ndarray | None:
        """The column's values if each of its cells is one of these words, in any case."""
        if not self.is_text(name) or self.text(name).iloc[0].lower() not in (*words, ""):
            return None
        text = self.text(name).str.lower()
        if not text.isin([*words, ""]).all():
            return None
        return text.map(words).to_numpy(float, na_value=np.nan)

    def yes_or_no(self, name: str) -> np.ndarray | None:
        """The column as 1 and 0, if it spells them in the usual words or in the file's own."""
        return self.spelled(
            name, self._binary_words.get(self.columns[name].name, {}) | cells.YES_NO
        )

    def numbers_or_truth(self, name: str) -> np.ndarray:
        spelled = self.yes_or_no(name)
        return self.numbers(name) if spelled is None else spelled

    def values(self, name: str, as_factor: bool = False) -> pd.Series:
        """A column as numbers if that is what most of it holds, and as categories otherwise."""
        column = self.columns[name].reset_index(drop=True)
        if isinstance(column.dtype, pd.CategoricalDtype):
            return column
        if column.dtype.kind in "mM" and not as_factor:
            raise InputError(f"Column {name!r} holds dates or durations. Convert it to a number.")
        if not self.is_text(name):
            return column if as_factor else pd.Series(self.numbers(name))
        if (truth := self.spelled(name, cells.TRUTH)) is not None and not as_factor:
            return pd.Series(truth)
        text = self.text(name).reset_index(drop=True)
        if as_factor:
            return self._labels(text)
        if self.all_text and cells.plain_numbers(text.head(1000)) is not None and text.iloc[0]:
            return pd.Series(self.parse(name, text, _OR_CATEGORIES.format(name)))
        # Numbers with a sign, a unit or a mark on them are still not categories.
        counts = text.value_counts()
        kinds = counts.index.to_series()
        numerals = kinds.str.fullmatch(r"[-+−<>≤≥=~$€£ ]*[.,]?\d[\d.,eE\s+−-]*%?\*?")
        numerals &= ~kinds.str.fullmatch(r"\d+\s*(-\s*\d+|\+)|[<>≤≥]=?\s*\d+")  # age bands
        if len(kinds) > MOST_LEVELS_WITH_UNITS:
            numerals |= kinds.str.fullmatch(r"\d+([.,]\d+)? ?[a-zµ%][a-zA-Z/.²]*")
        codes = not self.all_text and len(kinds) <= 20 and kinds.str.fullmatch(r"\d{1,3}").all()
        words = ~numerals & (kinds != "")
        mostly = counts[numerals].sum() >= counts[words].sum() or numerals.sum() > 2 * words.sum()
        if mostly and not codes:
            return pd.Series(self.parse(name, text, _OR_CATEGORIES.format(name)))
        self._refuse_false_categories(name, text, kinds[words | numerals])
        return text.astype(object).where(text != "", np.nan)

    def _refuse_false_categories(self, name: str, text: pd.Series, levels: pd.Series) -> None:
        def refuse(bad: pd.Series, remedy: str) -> None:
            self.refuse_cells(name, text.isin(levels[bad]).to_numpy(bool), remedy)

        refuse(levels.isin(cells.SPREADSHEET_ERRORS), "Correct it, or empty the cell.")
        meanings = levels.str.casefold()
        if meanings.isin(cells.YES_NO).all() and not meanings.str.len().eq(1).all():
            meanings = meanings.map(cells.YES_NO)
        refuse(
            meanings.duplicated(),
            "Another of its categories differs from this only in case or spelling. Make them "
            f"agree, or write C({name}) to keep them apart.",
        )

    def _labels(self, text: pd.Series) -> pd.Series:
        """Text, unless a file's cells are whole numbers that would be written back the same."""
        if self.all_text and text.str.fullmatch(r"(0|-?[1-9]\d{0,14})?").all():
            return text.replace("", None).astype("Int64")
        return text.astype(object).where(text != "", np.nan)

    def factorise(self, name: str) -> tuple[np.ndarray, pd.Index]:
        """Each row's group number, and the groups' labels in sorted order."""
        column = self.columns[name]
        if self.all_text:
            column = self._labels(column.astype(str).str.strip())
        codes, labels = pd.factorize(column, sort=True)
        self.refuse_cells(
            name, codes < 0, "Every row needs a group. Fill the cell or drop the row."
        )
        return codes, pd.Index(labels.to_numpy() if labels.dtype == "Int64" else labels)


def as_columns(data: object) -> dict[str, np.ndarray]:
    """A simulator's arrays, each (data set, row)."""
    arrays = data if isinstance(data, Mapping) else {}
    shapes = {name: np.shape(each)[1:] for name, each in arrays.items()}
    if len(set(shapes.values())) != 1 or any(len(shape) != 1 for shape in shapes.values()):
        raise InputError(
            f"simulate must return a dict of vectors of one length, but their shapes are {shapes}. "
            "Mark absent values with NaN."
        )
    return dict(arrays)


def replicates_table(data: object, replicates: range, wanted: Collection[str]) -> Table:
    """Simulated data sets as the groups of one table."""
    columns = as_columns(data)
    numbers = np.repeat(replicates, next(iter(columns.values())).shape[1])
    flat = {name: each.ravel() for name, each in columns.items()}
    return Table(flat | {"replicate": numbers}, wanted, "replicate")


def _refuse_twin_headers(headers: pd.Index, wanted: Collection[str]) -> None:
    """People type a file's headers in any case, so even an exact match leaves doubt."""
    for name in wanted:
        twins = [header for header in headers if fold(header) == fold(name)]
        if len(twins) > 1 and not {str(twin).strip() for twin in twins} <= set(wanted):
            raise _could_be_any(name, twins)


def _could_be_any(name: str, headers: Iterable[object]) -> InputError:
    twins = " and ".join(map(repr, headers))
    return InputError(f"{name!r} could be any of the columns {twins}. Rename all but one.")


def find_column(headers: pd.Index, name: str) -> int:
    """The position of the one header that is `name`, give or take case and stray spaces."""
    exact = [i for i, header in enumerate(headers) if str(header).strip() == name]
    found = exact or [i for i, header in enumerate(headers) if fold(header) == fold(name)]
    if len(found) > 1:
        raise _could_be_any(name, headers[found])
    if not found:
        known = [str(header)[:40] for header in headers]
        close = difflib.get_close_matches(name, known, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        listed = ", ".join(known[:30]) + (", ..." if len(known) > 30 else "")
        raise InputError(f"The data have no column {name!r}.{hint} The columns are: {listed}.")
    return found[0]


def _as_frame(data: Any, wanted: Collection[str]) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, str | os.PathLike):
        return read_file(Path(data).expanduser(), wanted)
    if hasattr(data, "to_pandas"):
        return data.to_pandas()
    if not isinstance(data, Mapping):
        raise InputError(
            "`data` must be a pandas or Polars frame, a dict of arrays or a file's path, "
            f"not {type(data).__name__}."
        )
    folded = {fold(name) for name in wanted}
    names = [name for name in data if fold(name) in folded] or list(data)[:1]
    shapes = {name: np.shape(data[name]) for name in names}
    if len(set(shapes.values())) > 1 or any(len(shape) != 1 for shape in shapes.values()):
        raise InputError(
            f"The columns must be vectors of one length, but their shapes are {shapes}."
        )
    frame = pd.DataFrame({name: _as_vector(data[name]) for name in names})
    return frame.reindex(columns=list(data))  # the others are there to be named in messages


def _as_vector(column: Any) -> Any:
    if isinstance(column, pd.Series):
        return column.array  # by position, as for every other array
    return column if isinstance(column, list | pd.Categorical | np.ndarray) else np.asarray(column)
