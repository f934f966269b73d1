"""Find numbers such as 999 that stand for a missing value."""

from collections.abc import Collection

import numpy as np
import pandas as pd

_REPEATED = [float(digit * count) for digit in "789" for count in range(2, 10)]
_NEARLY_NINES = [10.0**count - less for count in range(2, 10) for less in (2, 3)]  # 98, 997
_DECIMAL = [float(f"{'9' * whole}.{'9' * part}") for whole in range(2, 7) for part in (1, 2, 3)]
_LARGE = [*_REPEATED, *_NEARLY_NINES, *_DECIMAL, 666.0, 6666.0, 996.0, 9996.0, 88.8, 888.8, 77.7]
CODES = frozenset([*_LARGE, *(-code for code in _LARGE), -9.0, -9.9, -9.99, 9.0])
_SORTED = np.array(sorted(CODES))
_BESIDE_MINUS_NINE = (-7.0, -8.0)  # codes only in its company: a visit may be on day −7


def likely_codes(
    values: np.ndarray, group: np.ndarray, true: Collection[float], least_rows: int
) -> np.ndarray:
    """The rows that hold a usual code, far from every other value of their group.

    Those in `true` are not codes, and fewer than `least_rows` other values give no basis.
    """
    codes, found = _SORTED[~np.isin(_SORTED, list(true))], np.zeros(len(values), bool)
    ends = np.full((2, group.max() + 1), np.nan)
    finite = np.where(np.isinf(values), np.nan, values)
    np.fmin.at(ends[0], group, finite)
    np.fmax.at(ends[1], group, finite)
    suspect = np.isin(ends[0], codes) | np.isin(ends[1], codes)
    if suspect.any():
        rows = np.flatnonzero(suspect[group] & ~np.isnan(finite))
        for places in pd.Series(rows).groupby(group[rows]).indices.values():
            own = values[rows[places]]
            found[rows[places]] = np.isin(own, _far_codes(own, codes, least_rows))
    return found


def _far_codes(values: np.ndarray, codes: np.ndarray, least_rows: int) -> list[float]:
    distinct = np.unique(values)
    if distinct[-1] == 9:  # a code only beside a binary column's two values
        binary = distinct[:-1].tolist() in ([0, 1], [1, 2]) and len(values) > least_rows
        if binary and 9 in codes:
            return [9.0]
    codes = codes[codes != 9]
    if distinct[0] <= -9 and distinct[0] in codes:
        codes = np.append(codes, _BESIDE_MINUS_NINE)
    others = values[~np.isin(values, codes)]
    if len(others) < least_rows:
        return []
    far = []
    for sign in (1, -1):
        rest = sign * others
        beyond = np.sort(sign * distinct[sign * distinct > rest.max()])
        for place, code in enumerate(beyond):
            if _is_far(code, int(np.sum(sign * values >= code)), rest, sign):
                far += list(sign * beyond[place:])
                break
            rest = np.append(rest, sign * values[sign * values == code])  # 97 leads on to 98
    return far


def _is_far(code: float, count: int, rest: np.ndarray, sign: int) -> bool:
    """Whether `count` cells at `code` or above are out of reach of the upper tail of `rest`.

    The gap must be wide against their range, and against their tail. Measured from the first
    decile, a Pareto tail of index γ makes log(code / largest) exponential with mean γ, which Hill's
    estimator gives. So skewed counts may leave a gap that would be a code's among ages.
    """
    rest = np.sort(rest)
    gap, width = code - rest[-1], rest[-1] - rest[0]
    if sign < 0 and rest[-1] <= 0 < code and (code > 10 or len(np.unique(rest)) >= 10):
        return len(rest) >= 20 or gap > 3 * width  # the only negative value of an amount
    if gap < 0.2 * abs(code):
        return False
    if gap > (3 if count > 1 else 10) * width:
        return True
    # A common value may be a dose, or the end of follow-up.
    if count > max(1, 0.25 * len(rest)) or (len(rest) < 20 and gap < 3 * width):
        return False
    base = rest[len(rest) // 10]
    tail = rest[rest > base][-1 - np.clip(len(rest) // 5, 3, 10) :] - base
    index = np.mean(np.log(tail[1:] / tail[0])) if len(tail) > 1 else 0.0
    whole = np.mean(rest % 1 == 0) > 0.5
    if count > 1 and (whole or rest[0] >= 0):  # perhaps a cap
        widths, indices = 0.75, 4
    else:  # only whole numbers meet a code by chance
        widths, indices = (1, 6) if whole else (0.5, 3)
    reach = (rest[-1] - base) * np.exp(indices * index)
    return bool(gap > widths * width and code - base > reach)
