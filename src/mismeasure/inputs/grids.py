"""Find the table in a grid of cells: below its titles, above its notes, and with no stray rows."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pandas as pd

from mismeasure.errors import InputError

MOST_TITLE_ROWS = 100
MOST_FOOTER_ROWS = 20
_NOTE = r"(?s)[*#†].*|.*\pL.*: .*"
_SUMMARY = r"((grand |column )?totals?|sum|mean|average|median|(std|standard)\.? ?dev[a-z.]*):?"


def fold(header: object) -> str:
    """A header without the differences of case and spacing that creep in when people type."""
    return " ".join(str(header).split()).casefold()


def matches(cells: Iterable[object], wanted: Collection[str]) -> int:
    return len({fold(cell) for cell in cells} & {fold(name) for name in wanted})


def header_row(rows: Sequence[Iterable[object]], wanted: Collection[str]) -> int:
    candidates = range(min(len(rows), MOST_TITLE_ROWS))
    return max(candidates, key=lambda number: matches(rows[number], wanted), default=0)


def as_table(rows: Sequence[Sequence[object]], places: pd.Index) -> pd.DataFrame:
    """Text cells under the first row's headers. `places` numbers the rows as their file does."""
    width = max(map(len, rows))
    even = [row if len(row) == width else [*row, *[""] * (width - len(row))] for row in rows]
    grid = pd.DataFrame(even, places, dtype=object).astype("string[pyarrow]").fillna("")
    cells = grid.iloc[1:].set_axis(pd.Index(grid.iloc[0].tolist()), axis=1)
    filled = np.zeros(cells.shape, bool)
    for place, (_, column) in enumerate(cells.items()):
        filled[:, place] = column.str.strip() != ""
    kept = filled.any(axis=1)
    for row in np.flatnonzero(kept)[::-1][:MOST_FOOTER_ROWS]:
        first = cells.iloc[row : row + 1, filled[row].argmax()].str.strip()
        apart = row > 0 and not filled[:row][-MOST_FOOTER_ROWS:].any(axis=1).all()
        is_prose = first.str.fullmatch(r"(?s).*\pL.* .*" if apart else _NOTE).all()
        if not (is_prose and filled[row].sum() == 1 < cells.shape[1]):
            break
        kept[row] = False
    table = cells[kept]
    table.attrs["all_text"] = True
    return table


def refuse_summary_rows(table: pd.DataFrame) -> None:
    """A last row of totals or means would pass for one more person."""
    for place, row in table.tail(6).iterrows():
        words = row.str.strip().reset_index(drop=True)
        label = words[words != ""].head(1)
        if label.str.fullmatch(f"(?i){_SUMMARY}").all():
            [(column, word)] = label.items()
            if (table.iloc[:, column].str.strip() == word).sum() == 1:  # or it is a category
                raise InputError(
                    f"In {table.index.name} {place}, {word!r} looks like a summary of the rows "
                    "above. Delete the summary rows, or rename this one."
                )
