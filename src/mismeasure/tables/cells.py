"""What text cells mean: numbers however they are spelled, yes and no, and missing values."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
import pandas as pd

MISSING = ("", ".", "NA", "N/A", "n/a", "#N/A", "NaN", "nan")
# In a column of words these may be categories, so they are missing only among numbers.
MISSING_NUMBER = ("na", "n/a", "nan", "null", "<na>")
SPREADSHEET_ERROR = r"#(DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC|FIELD|ERROR)!|#NAME\?|Err:\d{3}"
TRUTH = {"true": 1.0, "false": 0.0}
YES_NO = TRUTH | {"yes": 1.0, "no": 0.0, "y": 1.0, "n": 0.0, "t": 1.0, "f": 0.0}
NON_DETECT = r"(?i)^(<\s*=?\s*(lod|loq|lloq)?|≤|(n\.?d\.?|undetermined|negative|not detected)$)"

_PLAIN = r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[iI]nf(inity)?)"
_GROUPED = r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"
_EITHER = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # a decimal in one country and a thousand in another
_SPACED = "(\\d)[ \xa0\u202f'’](\\d{3})"
_BLANK = " \t\r\n\xa0\u200b\u3000\ufeff\0"

DecimalMark = Literal[".", ","]


def tidy(column: pd.Series) -> pd.Series:
    """Cells as trimmed text, with "" for a missing one."""
    text = column.astype("string[pyarrow]").fillna("").str.strip(_BLANK)
    return text.mask(text.isin(MISSING), "")


def with_plain_digits(text: pd.Series) -> pd.Series:
    """East Asian keyboards type ０．５ for 0.5."""
    return text.str.normalize("NFKC") if text.str.contains("[０-９]").any() else text


def plain_numbers(text: pd.Series) -> np.ndarray | None:
    """The numbers, at a tenth of the cost of `to_numbers`, if all are as Python writes them."""
    if not text.str.fullmatch(f"({_PLAIN})?").all():
        return None
    return text.mask(text == "").astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)


def _swap_marks(text: pd.Series) -> pd.Series:
    return text.str.replace(",", "\0").str.replace(".", ",").str.replace("\0", ".")


def marks_shown(columns: Iterable[pd.Series]) -> set[DecimalMark]:
    """The decimal marks that some number in these columns shows beyond doubt."""
    shown: set[DecimalMark] = set()
    for text in columns:
        marked = text[text.str.contains("[.,]")]
        telling = marked[~marked.str.fullmatch(_EITHER)].str.strip("<>=+ ")
        views: dict[DecimalMark, pd.Series] = {".": telling, ",": _swap_marks(telling)}
        for mark, cells in views.items():
            if cells.str.fullmatch(f"{_PLAIN}|{_GROUPED}").any():
                shown.add(mark)
    return shown


def ambiguous(text: pd.Series, mark: DecimalMark | None) -> np.ndarray:
    """Cells such as 1,234, where nothing shows whether the comma or point is a decimal mark."""
    if mark is not None:
        return np.zeros(len(text), bool)
    return text.str.fullmatch(_EITHER).to_numpy(bool)


def to_numbers(text: pd.Series, mark: DecimalMark | None) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's number or NaN, and which cells hold something else."""
    text = text.str.replace("−", "-").str.replace(_SPACED, r"\1\2", regex=True)
    if mark == ",":
        text = _swap_marks(text)
    text = text.mask(text.str.fullmatch(_GROUPED), text.str.replace(",", ""))
    readable = text.str.fullmatch(_PLAIN)
    missing = (text == "") | text.str.lower().isin(MISSING_NUMBER)
    return text.where(readable, "nan").to_numpy(float), ~(readable | missing).to_numpy(bool)
