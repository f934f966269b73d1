"""Whatever holds the user's data as one frame, and its columns by name."""

import difflib
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from mismeasure.errors import InputError
from mismeasure.tables.files import read_file
from mismeasure.tables.grids import fold


def as_frame(data: object, wanted: Collection[str], optional: Collection[str]) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, str | os.PathLike):
        frame = read_file(Path(data).expanduser(), [*wanted, *optional])
        _refuse_twin_headers(frame.columns, wanted)
        return frame
    if hasattr(data, "to_pandas"):
        return data.to_pandas()
    if not isinstance(data, Mapping):
        raise InputError(
            "`data` must be a pandas or Polars frame, a dict of arrays or a file's path, "
            f"not {type(data).__name__}."
        )
    folded = {fold(name) for name in [*wanted, *optional]}
    names = [name for name in data if fold(name) in folded] or list(data)[:1]
    shapes = {name: np.shape(data[name]) for name in names}
    if len(set(shapes.values())) > 1 or any(len(shape) != 1 for shape in shapes.values()):
        raise InputError(
            f"The columns must be vectors of one length, but their shapes are {shapes}."
        )
    frame = pd.DataFrame({name: _as_vector(data[name]) for name in names})
    return frame.reindex(columns=list(data))  # the others are there to be named in messages


def _as_vector(column: object) -> object:
    if isinstance(column, pd.Series):
        return column.array  # by position, as for every other array
    return column if isinstance(column, list | pd.Categorical | np.ndarray) else np.asarray(column)


def _refuse_twin_headers(headers: pd.Index, wanted: Collection[str]) -> None:
    """People type a file's headers in any case, so even an exact match leaves doubt."""
    for name in wanted:
        twins = [header for header in headers if fold(header) == fold(name)]
        if len(twins) > 1 and not {str(twin).strip() for twin in twins} <= set(wanted):
            raise _could_be_any(name, twins)


def _could_be_any(name: str, headers: Iterable[object]) -> InputError:
    twins = " and ".join(map(repr, headers))
    return InputError(f"{name!r} could be any of the columns {twins}. Rename all but one.")


def find_column(frame: pd.DataFrame, name: str) -> pd.Series:
    """The one column whose header is `name`, give or take case and stray spaces."""
    headers = frame.columns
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
    column = frame.iloc[:, found[0]]
    if column.dtype == object and pd.api.types.infer_dtype(column) == "timedelta":
        return pd.to_timedelta(column)
    return widened(column)


def widened(column: pd.Series) -> pd.Series:
    """Narrow floats as the shortest decimals that they stand for: 0.3, not 0.30000001192."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.rename_categories(pd.Index(widened(pd.Series(column.cat.categories))))
    size = getattr(column.dtype, "itemsize", 8)
    if column.dtype.kind != "f" or size >= 8:
        return column
    narrow = column.to_numpy(f"f{size}", na_value=np.nan)
    if size == 2:  # which Arrow would print in full
        distinct, back = np.unique(narrow, return_inverse=True)
        wide = distinct.astype(str).astype(float)[back]
    else:
        wide = pa.array(narrow).cast(pa.string()).cast(pa.float64()).to_numpy()
    return pd.Series(wide, column.index, name=column.name)
