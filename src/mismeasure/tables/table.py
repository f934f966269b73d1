"""The user's data: its columns by name, each read as what the formula takes it for."""

import functools
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mismeasure.errors import InputError
from mismeasure.tables import categories, cells, codes, dates
from mismeasure.tables.frames import as_frame, find_column
from mismeasure.tables.grids import fold

MOST_LEVELS = 200
_OR_CATEGORIES = "Correct or empty the cell, or write C({}) if the column holds categories."

Learnt = dict[tuple[str, str], Any]  # by the kind of fact, and the column or expression


class Table:
    """The `wanted` columns of a frame, a dict of arrays or a file.

    With `by`, the rows form groups, and a fault in one group's values is noted in `faults` and
    leaves the others usable. Without it, a fault is raised.
    """

    xp: ModuleType = np  # the library whose arrays it gives

    def __init__(
        self,
        data: object,
        wanted: Collection[str],
        by: str | None = None,
        optional: Collection[str] = (),
        learnt: Learnt | None = None,
        simulated: bool = False,
    ) -> None:
        """An `optional` column that the data lack is empty, and is listed in `absent`.

        New rows are given the fitted table's `learnt`, so that they are read as its rows were.
        `simulated` data have no codes for missing values: refusing extremes would bias a study.
        """
        self.simulated = simulated
        self.is_new, self.learnt = learnt is not None, dict(learnt or {})
        wanted = list(dict.fromkeys([*wanted, *([] if by is None else [by])]))
        frame = as_frame(data, wanted, optional)
        headers = {fold(header) for header in frame.columns}
        self.absent = [
            name for name in optional if fold(name) not in headers and name not in wanted
        ]
        self.columns = {
            name: pd.Series(np.nan, frame.index)
            if name in self.absent
            else find_column(frame, name)
            for name in [*wanted, *optional]
        }
        self.index, self.all_text = frame.index, frame.attrs.get("all_text", False)
        if not len(frame):
            raise InputError("The data have no rows.")
        self._binary_words = frame.attrs.get("binary_words", {})
        self._delimiter = frame.attrs.get("delimiter")
        self._first_rows = frame.head(1000) if self._delimiter in (";", "\t") else pd.DataFrame()
        self._texts: dict[str, pd.Series] = {}
        self._dated: dict[str, bool] = {}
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

    def reject(self, bad: np.ndarray, complaint: Callable[[int], str]) -> None:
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
        column = self.columns[name]
        return not pd.api.types.is_numeric_dtype(column) and column.dtype.kind != "m"

    def holds_dates(self, name: str) -> bool:
        if name not in self._dated:
            self._dated[name] = self.columns[name].dtype.kind == "M" or (
                self.is_text(name) and dates.are_dates(self.text(name))
            )
        return self._dated[name]

    def days(self, name: str) -> np.ndarray:
        """A column of dates, as days since 1970."""
        self.learnt["dates", name] = True
        if not self.is_text(name):  # rows that were made from the fitted ones, as for a plot
            return self.columns[name].to_numpy(float, na_value=np.nan)
        if self.columns[name].dtype.kind == "M":
            return dates.since_epoch(self.columns[name])
        return dates.read_dates(self.text(name), functools.partial(self.refuse_cells, name))

    def text(self, name: str) -> pd.Series:
        if name not in self._texts:
            self._texts[name] = cells.tidy(self.columns[name])
        return self._texts[name]

    @functools.cached_property
    def decimal_mark(self) -> cells.DecimalMark | None:
        texts = [cells.with_plain_digits(self.text(n)) for n in self.columns if self.is_text(n)]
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

    def numbers(self, name: str, true: Collection[float] = ()) -> np.ndarray:
        """A column that must hold numbers, with NaN where it is empty. Durations are in days.

        A likely code for a missing value is refused, unless it is among those known to be `true`.
        """
        column = self.columns[name]
        if column.dtype.kind == "m":
            return (pd.to_timedelta(column) / dates.DAY).to_numpy(float, na_value=np.nan)
        if self.is_text(name):
            return self._without_codes(name, self._parse(name, self.text(name)), true)
        return self._without_codes(name, column.to_numpy(float, na_value=np.nan), true)

    def _without_codes(
        self, name: str, numbers: np.ndarray, true: Collection[float] = ()
    ) -> np.ndarray:
        if self.simulated:
            return numbers
        if self.is_new and ("range", name) in self.learnt:
            low, high = self.learnt["range", name]
            true = [*true, *(code for code in codes.CODES if low <= code <= high)]
        coded = codes.likely_codes(numbers, self.group, true, 10 if self.is_new else 4)
        if coded.any():
            self.reject(
                coded,
                lambda row: (
                    f"{name} is {numbers[row]:.10g}, far from its other values, which looks like a "
                    "code for a missing value. If so, empty the cell. To keep a true value, write "
                    f"I({name}) in a formula, or C({name}) for categories, or add 0.001 to it."
                ),
            )
            numbers = np.where(coded, np.nan, numbers)
        self.learnt.setdefault(("range", name), (np.fmin.reduce(numbers), np.fmax.reduce(numbers)))
        return numbers

    def _parse(self, name: str, text: pd.Series, remedy: str = "") -> np.ndarray:
        if self.decimal_mark == "." and (plain := cells.plain_numbers(text)) is not None:
            return plain
        if self.holds_dates(name):
            raise dates.not_numbers(name)
        text = cells.with_plain_digits(text)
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
            return self.numbers(name), self.xp.zeros(len(self), bool)
        text = self.text(name)
        bare = text.str.replace(marker, "", regex=True).str.strip()
        numbers, marked = self._parse(name, bare, remedy), (bare != text).to_numpy(bool)
        unmarked = self._without_codes(name, np.where(marked, np.nan, numbers))
        return np.where(marked, numbers, unmarked), marked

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
        """For new rows, a column that the fit took for numbers, or for dates."""
        if ("dates", name) in self.learnt:
            return self.days(name)
        spelled = self.yes_or_no(name)
        return self.numbers(name) if spelled is None else spelled

    def values(self, name: str, as_factor: bool = False, true: Collection[float] = ()) -> pd.Series:
        """A column as numbers if that is what most of it holds, and as categories otherwise."""
        if as_factor or isinstance(self.columns[name].dtype, pd.CategoricalDtype):
            return self._labels(name)
        if not self.is_text(name):
            return pd.Series(self.numbers(name, true))
        if (truth := self.spelled(name, cells.TRUTH)) is not None:
            return pd.Series(truth)
        if self.holds_dates(name):
            raise dates.not_numbers(name)
        text = self.text(name)
        plain = self.all_text and text.iloc[0] and cells.plain_numbers(text.head(1000)) is not None
        if plain or categories.are_numbers(text, self.all_text):
            numbers = self._parse(name, text, _OR_CATEGORIES.format(name))
            return pd.Series(self._without_codes(name, numbers, true))
        labels = self._labels(name)
        remedy = f"Make them agree, or write C({name}) to keep them apart."
        self.refuse_twins(name, labels, remedy, synonyms=True)
        return labels

    def _labels(self, name: str) -> pd.Series:
        column = self.columns[name]
        if column.dtype.kind == "m":
            column = pd.Series(self.numbers(name))
        elif self.is_text(name) and not isinstance(column.dtype, pd.CategoricalDtype):
            errors = self.text(name).str.fullmatch(cells.SPREADSHEET_ERROR).to_numpy(bool)
            self.refuse_cells(name, errors, "Correct it, or empty the cell.")
            column = self._as_written(self.text(name))
        column = categories.respell(column, self.learnt.get(("labels", name), ()))
        self.learnt.setdefault(("labels", name), categories.distinct(column))
        return column.reset_index(drop=True)

    def _as_written(self, text: pd.Series) -> pd.Series:
        """Text, unless a file's cells are whole numbers that would be written back the same."""
        if self.all_text and text.str.fullmatch(r"(0|-?[1-9]\d{0,14})?").all():
            return text.replace("", None).astype("Int64")
        return text.astype(object).where(text != "", np.nan)

    def refuse_twins(
        self, name: str, labels: pd.Series, remedy: str, synonyms: bool = False
    ) -> None:
        """Refuse labels that are probably one, typed in two ways."""
        if twins := categories.first_twins(
            labels.value_counts().loc[lambda n: n > 0].index, synonyms
        ):
            self.refuse_cells(
                name,
                (labels == twins[1]).to_numpy(bool, na_value=False),
                f"That differs from {twins[0]!r} only in case or spelling. {remedy}",
            )

    def factorise(self, name: str) -> tuple[np.ndarray, pd.Index]:
        """Each row's group number, and the groups' labels in sorted order."""
        column = self.columns[name]
        if self.all_text:
            column = self._as_written(column.astype(str).str.strip())
        if self.is_text(name):
            column = categories.respell(column)
            self.refuse_twins(name, column, "Make them agree, or rename one of the groups.")
        group, labels = pd.factorize(column, sort=True)
        self.refuse_cells(
            name, group < 0, "Every row needs a group. Fill the cell or drop the row."
        )
        return group, pd.Index(labels.to_numpy() if labels.dtype == "Int64" else labels)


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


def replicates_table(data: object, replicates: ArrayLike, wanted: Collection[str]) -> Table:
    """Simulated data sets as the groups of one table. Each numbers its own rows."""
    columns = as_columns(data)
    count, rows = next(iter(columns.values())).shape
    flat = {name: np.ravel(np.asarray(each)) for name, each in columns.items()}
    flat["replicate"] = np.repeat(replicates, rows)
    table = Table(flat, wanted, "replicate", simulated=True)
    table.index = pd.Index(np.tile(np.arange(rows), count))
    return table
