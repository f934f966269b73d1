"""Find the table in a grid of cells: below its titles, above its notes, and with no stray rows."""

import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pandas as pd

from mismeasure.errors import InputError

MOST_TITLE_ROWS = 100
MOST_FOOTER_ROWS = 20
_WORDS, _NOTE = r"[^\W\d_] ", r"^[*†]|^```$|^# |[^\W\d_]: "
_SUMMARY = r"((grand |column )?totals?|sum|mean|average|median|(std|standard)\.? ?dev[a-z.]*):?"


def fold(header: object) -> str:
    """A header without the differences of case and spacing that creep in when people type."""
    return " ".join(unicodedata.normalize("NFKC", str(header)).split()).casefold()


def matches(cells: Iterable[object], wanted: Collection[str]) -> int:
    return len({fold(cell) for cell in cells} & {fold(name) for name in wanted})


def header_row(rows: Sequence[Iterable[object]], wanted: Collection[str]) -> int:
    candidates = range(min(len(rows), MOST_TITLE_ROWS))
    return max(candidates, key=lambda number: matches(rows[number], wanted), default=0)


def as_text(rows: Iterable[Sequence[object]]) -> pd.DataFrame:
    """Rows of any lengths as a grid of text. Python's own strings are held for a few at a time."""
    slabs, remaining = [], iter(rows)
    while slab := list(itertools.islice(remaining, 5000)):
        columns = itertools.zip_longest(*slab)
        arrays = {k: pd.array(column, "string[pyarrow]") for k, column in enumerate(columns)}
        slabs.append(pd.DataFrame(arrays, range(len(slab))))
    return pd.concat(slabs or [pd.DataFrame()], ignore_index=True).fillna("")


def as_table(grid: pd.DataFrame) -> pd.DataFrame:
    """The cells under the grid's first row, which holds their headers."""
    cells = grid.iloc[1:].set_axis(pd.Index(grid.iloc[0].tolist()), axis=1)
    filled = np.zeros(cells.shape, bool)
    for place, (_, column) in enumerate(cells.items()):
        filled[:, place] = column.str.strip() != ""
    kept = np.asarray(filled.any(axis=1))
    for row in np.flatnonzero(kept)[::-1][:MOST_FOOTER_ROWS]:
        first = str(cells.iloc[row, filled[row].argmax()]).strip()
        apart = row > 0 and not filled[:row][-MOST_FOOTER_ROWS:].any(axis=1).all()
        is_prose = re.search(_WORDS if apart else _NOTE, first)
        if not (is_prose and filled[row].sum() == 1 < cells.shape[1]):
            break
        kept[row] = False
    table = cells.loc[kept]
    table.attrs["all_text"] = True
    return table


def refuse_summary_rows(table: pd.DataFrame) -> None:
    """A last row of totals or means would pass for one more person."""
    for place, row in table.tail(6).iterrows():
        column, word = next(
            ((k, cell.strip()) for k, cell in enumerate(row) if cell.strip()), (0, "")
        )
        if not re.fullmatch(_SUMMARY, word.lower()):
            continue
        if (table.iloc[:, column].str.strip() == word).sum() == 1:  # or it is a category
            raise InputError(
                f"In {table.index.name} {place}, {word!r} looks like a summary of the rows above. "
                "Delete the summary rows, or rename this one."
            )
