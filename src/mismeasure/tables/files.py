"""Read a data file. Cells of a text file stay text here; `cells` decides what they mean."""

import contextlib
import csv
import io
import itertools
import struct
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import charset_normalizer
import pandas as pd
from python_calamine import CalamineError

from mismeasure.errors import InputError
from mismeasure.tables import grids

_DELIMITERS = ";,\t|"  # a lone column gets the first, which leaves its decimal commas whole


def read_file(path: Path, wanted: Collection[str]) -> pd.DataFrame:
    """The table whose header holds the `wanted` columns. Its index says where each row is."""
    try:
        return _READERS.get(path.suffix.lower(), _read_text)(path, wanted)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, struct.error, zipfile.BadZipFile, CalamineError) as error:
        raise InputError(f"Cannot read {path}: {str(error).strip()}") from error


def _read_text(path: Path, wanted: Collection[str]) -> pd.DataFrame:
    decoded = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0
    ).best()
    if decoded is None or "\0" in (text := str(decoded))[:2]:
        raise InputError(
            f"{path} is not UTF-8, Windows-1252, or UTF-16 with a byte order mark. Save it as "
            "UTF-8 CSV."
        )
    delimiter, header = _find_header(text[:2_000_000], wanted)
    reader, lines, fields = _split(text, delimiter), [], list[int]()

    def rows() -> Iterator[list[str]]:
        line = 1
        try:
            for number, row in enumerate(reader):
                if number >= header:
                    lines.append(line)
                    fields.append(len(row))
                    if reader.line_num > line and _holds_rows(row, delimiter, fields[0]):
                        raise csv.Error
                    yield row
                line = reader.line_num + 1
        except csv.Error as error:  # the reader's own is for a cell of over 131,072 characters
            raise InputError(
                f"A quotation mark in line {line} takes in the rows below it, or a cell there is "
                "far too long. Remove the mark, or close it on the same line."
            ) from error

    grid = grids.as_text(rows())
    if grid.empty or not "".join(grid.iloc[0]).strip():
        raise InputError(f"{path} has no header with the columns {', '.join(wanted)}.")
    table = grids.as_table(grid.set_axis(pd.Index(lines, name="line")))
    _refuse_ragged(table, pd.Series(fields, lines))
    grids.refuse_summary_rows(table)
    table.attrs["delimiter"] = delimiter
    return table.iloc[:, : fields[0]]


def _split(text: str, delimiter: str) -> Any:
    return csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)


def _find_header(text: str, wanted: Collection[str]) -> tuple[str, int]:
    """The delimiter and the row that show the most `wanted` columns."""
    found = {}
    for delimiter in _DELIMITERS:
        rows: list[list[str]] = []
        with contextlib.suppress(csv.Error):  # under the wrong one, a wide row is too long a cell
            rows.extend(itertools.islice(_split(text, delimiter), grids.MOST_TITLE_ROWS))
        row = grids.header_row(rows, wanted)
        headers = rows[row] if rows else []
        found[delimiter, row] = grids.matches(headers, wanted), -row, len(headers)
    return max(found, key=found.__getitem__)


def _holds_rows(row: list[str], delimiter: str, width: int) -> bool:
    """Whether a cell spans lines that have about as many delimiters as the table's do."""
    breaks = [cell.rstrip("\n").count("\n") for cell in row]
    return any(
        count and cell.replace(", ", "").count(delimiter) >= 0.8 * count * (width - 1)
        for cell, count in zip(row, breaks, strict=True)
    )


def _refuse_ragged(table: pd.DataFrame, fields: pd.Series) -> None:
    """Lines may add empty fields or leave them off, but an odd one out has its values shifted."""
    width, fields = fields.iloc[0], fields[table.index]
    odd, short = (table.iloc[:, width:] != "").any(axis=1), fields.between(2, width - 1)
    if short.sum() <= max(1, 0.05 * len(table)) and (table.iloc[:, width - 1] != "")[~short].all():
        odd |= short
    if odd.any():
        line = table.index[int(odd.argmax())]
        remedy = "Give it one field for each column, and quote any that holds the delimiter."
        if (fields == width + 1).all():
            remedy = "If each line starts with R's row name, save it with row.names = FALSE."
        raise InputError(
            f"In line {line} there are {fields[line]} fields, and the header has {width}. {remedy}"
        )


def _sheets(path: Path) -> dict[str, list[Any]]:
    if path.suffix.lower() not in (".xlsx", ".xlsm"):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # pandas's own
            sheets = pd.read_excel(
                path, None, header=None, keep_default_na=False, engine="calamine"
            )
        return {name: sheet.to_numpy(object).tolist() for name, sheet in sheets.items()}
    import openpyxl  # since pandas would take a cell such as #DIV/0! for an empty one

    with contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs record them wrongly
        return {sheet.title: list(sheet.values) for sheet in book.worksheets}


def _read_workbook(path: Path, wanted: Collection[str]) -> pd.DataFrame:
    found = {}
    for name, rows in _sheets(path).items():
        if any(rows):
            header = grids.header_row(rows, wanted)
            places = pd.RangeIndex(header + 1, len(rows) + 1, name="row")
            found[name] = grids.as_table(grids.as_text(rows[header:]).set_axis(places))
    complete = [name for name in found if grids.matches(found[name], wanted) == len(wanted)]
    if len(complete) > 1:
        raise InputError(
            f"The sheets {', '.join(map(repr, complete))} of {path} all have these columns. "
            "Save the one you mean on its own."
        )
    table = max(
        found.values(), key=lambda each: grids.matches(each, wanted), default=pd.DataFrame()
    )
    grids.refuse_summary_rows(table)
    return table


def _read_sas(path: Path) -> pd.DataFrame:
    """By ReadStat: pandas reads a transport file's zeros as 5e-79, and can lose its last rows."""
    import pyreadstat

    try:
        if path.suffix.lower() == ".xpt":  # which does not record its encoding
            return pyreadstat.read_xport(path, encoding="WINDOWS-1252")[0]
        return pyreadstat.read_sas7bdat(path)[0]
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise ValueError(error) from error


def _read_stata(path: Path) -> pd.DataFrame:
    """Value labels become categories, and those of 0 and 1 are also kept as words for them."""
    frame, codes = pd.read_stata(path), pd.read_stata(path, convert_categoricals=False)
    words = {}
    for name, column in frame.select_dtypes("category").items():
        if codes[name].dropna().isin([0, 1]).all():
            labels = column.dropna().astype(str).str.strip().str.lower()
            words[name] = dict(zip(labels, codes[name].dropna(), strict=True))
        elif not all(isinstance(label, str) for label in column.cat.categories):
            # Ages with one label, for "refused", are not categories.
            frame[name] = column.astype(object)
    frame.attrs["binary_words"] = words
    return frame


def _typed(read: Callable[[Path], pd.DataFrame]) -> Callable[..., pd.DataFrame]:
    def reader(path: Path, wanted: Collection[str]) -> pd.DataFrame:
        frame = read(path)
        frame = frame.reset_index(
            [name for name in frame.index.names if name not in (None, *frame)]
        )
        return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="row"))

    return reader


_READERS: dict[str, Callable[..., pd.DataFrame]] = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], _read_workbook),
    **dict.fromkeys([".parquet", ".pq"], _typed(pd.read_parquet)),
    **dict.fromkeys([".sas7bdat", ".xpt"], _typed(_read_sas)),
    ".dta": _typed(_read_stata),
}
