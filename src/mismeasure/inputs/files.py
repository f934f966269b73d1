"""Read a data file. Cells of a text file stay text here; `cells` decides what they mean."""

import csv
import io
import re
import struct
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

import charset_normalizer
import pandas as pd
from python_calamine import CalamineError

from mismeasure.errors import InputError

MOST_TITLE_ROWS = 100
_DELIMITERS = ",;\t|"


def fold(header: object) -> str:
    """A header without the differences of case and spacing that creep in when people type."""
    return " ".join(str(header).split()).casefold()


def read_file(path: Path, wanted: Collection[str]) -> pd.DataFrame:
    """The table whose header holds the `wanted` columns. Its index says where each row is."""
    try:
        return _READERS.get(path.suffix.lower(), _read_text)(path, wanted)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, csv.Error, struct.error, CalamineError) as error:
        raise InputError(f"Cannot read {path}: {str(error).strip()}") from error


def _matches(cells: Iterable[object], wanted: Collection[str]) -> int:
    return len({fold(cell) for cell in cells} & {fold(name) for name in wanted})


def _header_row(rows: Sequence[Iterable[object]], wanted: Collection[str]) -> int:
    return max(range(len(rows)), key=lambda number: _matches(rows[number], wanted), default=0)


def _read_text(path: Path, wanted: Collection[str]) -> pd.DataFrame:
    decoded = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0
    ).best()
    if decoded is None:
        raise InputError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8 CSV.")
    *lines, rest = re.split(r"\r\n|\r|\n", f"{decoded}\n", maxsplit=MOST_TITLE_ROWS)
    header = _header_row([re.split(f'[{_DELIMITERS}"]', line) for line in lines], wanted)
    if not lines[header].strip():
        raise InputError(f"{path} has no header with the columns {', '.join(wanted)}.")
    # The header alone has no decimal commas to mislead; a lone column has no delimiter at all.
    delimiter = ";"
    if re.search(f"[{_DELIMITERS}]", lines[header]):
        delimiter = csv.Sniffer().sniff(lines[header].replace('"', ""), _DELIMITERS).delimiter
    grid = pd.read_csv(
        io.StringIO("\n".join([*["title"] * header, *lines[header:], rest])),
        skiprows=header,  # not cut off, so that the parser's errors give the file's own lines
        sep=delimiter,
        header=None,
        dtype=str,
        keep_default_na=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    return _below_header(grid, header, "line")


def _read_workbook(path: Path, wanted: Collection[str]) -> pd.DataFrame:
    found = {}
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of pandas's call
        sheets = pd.read_excel(path, None, header=None, keep_default_na=False, engine="calamine")
    for name, sheet in sheets.items():
        if not sheet.empty:
            header = _header_row(sheet.head(MOST_TITLE_ROWS).to_numpy().tolist(), wanted)
            found[name] = _below_header(sheet.iloc[header:], header, "row")
    complete = [name for name, sheet in found.items() if _matches(sheet, wanted) == len(wanted)]
    if len(complete) > 1:
        raise InputError(
            f"The sheets {', '.join(map(repr, complete))} of {path} all have these columns. "
            "Save the one you mean on its own."
        )
    return max(found.values(), key=lambda sheet: _matches(sheet, wanted), default=pd.DataFrame())


def _below_header(grid: pd.DataFrame, rows_above: int, unit: str) -> pd.DataFrame:
    cells = grid.iloc[1:].fillna("").astype(str)
    cells.columns = pd.Index(grid.iloc[0].fillna("").astype(str)).rename(None)
    cells.index = pd.RangeIndex(rows_above + 2, rows_above + 2 + len(cells), name=unit)
    filled = pd.Series(False, cells.index)
    for _, column in cells.items():
        filled |= column.str.strip() != ""
    cells.attrs["all_text"] = True
    return cells[filled]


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
        return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="row"))

    return reader


_READERS: dict[str, Callable[..., pd.DataFrame]] = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], _read_workbook),
    **dict.fromkeys([".parquet", ".pq"], _typed(pd.read_parquet)),
    **dict.fromkeys([".sas7bdat", ".xpt"], _typed(_read_sas)),
    ".dta": _typed(_read_stata),
}
