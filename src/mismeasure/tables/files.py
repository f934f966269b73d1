"""Read a data file by its ending."""

import bz2
import datetime
import functools
import gzip
import lzma
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from io import BufferedIOBase
from pathlib import Path, PurePath
from typing import IO

import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook, CellError

from mismeasure.errors import InputError
from mismeasure.tables import grids
from mismeasure.tables.delimited import read_delimited

MOST_UNPACKED = 1_000_000_000  # bytes
_COMPRESSED: dict[str, Callable[[Path], BufferedIOBase]] = {
    ".gz": gzip.GzipFile,
    ".bz2": bz2.BZ2File,
    ".xz": lzma.LZMAFile,
}
_DAMAGED = (ValueError, EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, CalamineError)

Reader = Callable[[Path, Collection[str]], pd.DataFrame]


def read_file(path: Path, wanted: Collection[str]) -> pd.DataFrame:
    """The table whose header holds the `wanted` columns. Its index says where each row is."""
    ending = path.suffix.lower()
    try:
        if ending in _COMPRESSED:
            with _COMPRESSED[ending](path) as stream:
                return _read_unpacked(stream, path.stem, wanted)
        if ending == ".zip":
            return _read_zip(path, wanted)
        return _READERS.get(ending, read_delimited)(path, wanted)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except _DAMAGED as error:
        raise InputError(f"Cannot read {path}: {str(error).strip()}") from error


def _refuse_size(unpacked: int) -> None:
    if unpacked > MOST_UNPACKED:
        raise ValueError(
            f"it unpacks to more than the limit of {MOST_UNPACKED:,} bytes. Save only the columns "
            "that you need, or unpack it yourself."
        )


def _read_unpacked(
    stream: BufferedIOBase | IO[bytes], name: str, wanted: Collection[str]
) -> pd.DataFrame:
    ending = PurePath(name).suffix.lower()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"table{ending}")
        with path.open("wb") as file:
            while block := stream.read(1 << 20):
                _refuse_size(file.tell() + len(block))
                file.write(block)
        return _READERS.get(ending, read_delimited)(path, wanted)


def _read_zip(path: Path, wanted: Collection[str]) -> pd.DataFrame:
    with zipfile.ZipFile(path) as archive:
        files = [each.filename for each in archive.infolist() if not each.is_dir()]
        files = [name for name in files if not PurePath(name).name.startswith(".")]  # macOS's own
        endings = (*_READERS, ".csv", ".tsv")
        tables = [name for name in files if name.lower().endswith(endings)] or files
        if len(tables) != 1:
            raise ValueError(
                f"it must hold one table, and holds {', '.join(tables[:5]) or 'nothing'}. Unpack "
                "the one you mean."
            )
        try:
            stream = archive.open(tables[0])
        except RuntimeError as error:
            raise ValueError("it has a password or a rare compression. Unpack it first.") from error
        with stream:
            return _read_unpacked(stream, tables[0], wanted)


def _as_shown(cell: object) -> object:
    match cell:
        case CellError():
            return cell.value or "#VALUE!"
        case float() if cell.is_integer() and abs(cell) < 1e15:
            return int(cell)
        case datetime.timedelta():
            return cell / datetime.timedelta(days=1)
    return cell


def _sheets(path: Path) -> Iterator[tuple[str, list[list[object]]]]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _refuse_size(sum(each.file_size for each in archive.infolist()))
    with CalamineWorkbook.from_path(path) as book:
        for name in book.sheet_names:
            rows = book.get_sheet_by_name(name, load_merged_cells=False).to_python(
                False, preserve_errors=True
            )
            yield name, [[_as_shown(cell) for cell in row] for row in rows]


def _read_workbook(path: Path, wanted: Collection[str]) -> pd.DataFrame:
    found = {}
    for name, rows in _sheets(path):
        if any(rows):
            header = grids.header_row(rows, wanted)
            places = pd.RangeIndex(header + 1, len(rows) + 1, name="row")
            found[name] = grids.as_table(grids.as_text(rows[header:]).set_axis(places))
    complete = [name for name in found if grids.matches(found[name], wanted) == len(wanted)]
    if len(complete) > 1:
        raise ValueError(
            f"the sheets {', '.join(map(repr, complete))} all have these columns. "
            "Save the one you mean on its own."
        )
    table = max(
        found.values(), key=lambda each: grids.matches(each, wanted), default=pd.DataFrame()
    )
    grids.refuse_summary_rows(table)
    return table


def _read_statistical(path: Path) -> pd.DataFrame:
    """SAS, SPSS and Stata, by ReadStat. Values that a file declares to be missing are empty."""
    import pyreadstat

    readers: dict[str, Callable[..., tuple]] = {
        ".dta": pyreadstat.read_dta,
        ".sas7bdat": pyreadstat.read_sas7bdat,
        ".xpt": functools.partial(pyreadstat.read_xport, encoding="WINDOWS-1252"),  # has none
        ".por": pyreadstat.read_por,
    }
    try:
        frame, about = readers.get(path.suffix.lower(), pyreadstat.read_sav)(path)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise ValueError(error) from error
    stored = {"float": "float32", "int8": "Int64", "int16": "Int64", "int32": "Int64"}
    words = {}
    for name, column in frame.items():
        present = sorted(column.dropna().unique())
        labels = about.variable_value_labels.get(name, {})
        labels = {code: labels[code] for code in present if code in labels}
        if labels and len(labels) == len(present):
            levels = pd.Index(list(dict.fromkeys(labels.values())))  # codes may share a label
            frame[name] = column.map(labels).astype(pd.CategoricalDtype(levels, ordered=True))
        elif labels:  # ages with one label, for "refused", are not categories
            frame[name] = column.map({code: labels.get(code, _as_shown(code)) for code in present})
        elif (kind := about.readstat_variable_types[name]) in stored and _is_numeric(column):
            frame[name] = column.astype(stored[kind])
        if labels and set(present) <= {0, 1}:
            words[name] = {str(labels.get(c, int(c))).strip().lower(): c for c in present}
    frame.attrs["binary_words"] = words
    return frame


def _is_numeric(column: pd.Series) -> bool:
    return pd.api.types.infer_dtype(column) in ("integer", "floating", "integer-na")


def _typed(read: Callable[[Path], pd.DataFrame]) -> Reader:
    def reader(path: Path, wanted: Collection[str]) -> pd.DataFrame:
        frame = read(path)
        frame = frame.reset_index(
            [name for name in frame.index.names if name not in (None, *frame)]
        )
        return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="row"))

    return reader


_READERS: dict[str, Reader] = {
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], _read_workbook),
    **dict.fromkeys([".parquet", ".pq"], _typed(pd.read_parquet)),
    **dict.fromkeys([".feather", ".arrow"], _typed(pd.read_feather)),
    **dict.fromkeys(
        [".dta", ".sas7bdat", ".xpt", ".sav", ".zsav", ".por"], _typed(_read_statistical)
    ),
}
