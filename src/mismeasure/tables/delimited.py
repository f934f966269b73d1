"""Read delimited text, such as CSV. Cells stay text here; `cells` decides what they mean."""

import contextlib
import csv
import io
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path

import pandas as pd
from bs4 import UnicodeDammit

from mismeasure.errors import InputError
from mismeasure.tables import grids

_DELIMITERS = ";,\t|"  # a lone column gets the first, which leaves its decimal commas whole


def read_delimited(path: Path, wanted: Collection[str]) -> pd.DataFrame:
    content = path.read_bytes() or b"\n"  # no bytes at all would count as undecodable
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    # Past those two it guesses.
    known = encoding.startswith(("utf", "windows-1252"))
    if not known or decoded.contains_replacement_characters or "\0" in text[:8]:
        raise ValueError(
            "it is not UTF-8, Windows-1252, or UTF-16 with a byte order mark, and its ending is "
            "not that of a format that can be read. Save it as UTF-8 CSV."
        )
    delimiter, header = _find_header(text[:2_000_000], wanted)
    reader = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True)
    lines, fields = list[int](), list[int]()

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
        raise ValueError(f"it has no header with the columns {', '.join(wanted)}.")
    table = grids.as_table(grid.set_axis(pd.Index(lines, name="line")))
    _refuse_ragged(table, pd.Series(fields, lines))
    grids.refuse_summary_rows(table)
    table.attrs["delimiter"] = delimiter
    return table.iloc[:, : fields[0]]


def _lines(text: str) -> io.StringIO:
    return io.StringIO(text, newline=None)


def _find_header(text: str, wanted: Collection[str]) -> tuple[str, int]:
    """The delimiter and the row that show the most `wanted` columns."""
    found = {}
    for delimiter in _DELIMITERS:
        rows: list[list[str]] = []
        reader = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True)
        with contextlib.suppress(csv.Error):  # under the wrong one, a wide row is too long a cell
            rows.extend(itertools.islice(reader, grids.MOST_TITLE_ROWS))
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
