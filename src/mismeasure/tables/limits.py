"""Which readings are non-detects, and the signs that some were written as something else."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from mismeasure.tables.table import Table

_ROUND_OFF = 2 * float(np.finfo(np.float32).eps)
_NEIGHBOURS = 10  # distinct values above the weakest, which show how often rounding ties readings


def at_or_below(values: ArrayLike, limit: ArrayLike) -> np.ndarray:
    """Whether values ≤ limit, where either may have been stored in single precision."""
    values, limit = np.asarray(values, float), np.asarray(limit, float)
    return (values <= limit) | np.isclose(values, limit, rtol=_ROUND_OFF, atol=0)


def refuse_hidden_non_detects(
    table: Table, name: str, values: np.ndarray, limit: np.ndarray, empty: np.ndarray
) -> None:
    """Fault each group whose non-detects seem to be blank, or to sit at a floor above the limit.

    `values` is (replicate, row) or (row,), higher meaning more and NaN where absent. `empty` is
    like it, and marks the blank cells that could be non-detects. Pass logarithms where the model
    takes them, since readings are compared with a normal tail.
    """
    values, empty, size = np.atleast_2d(values), np.atleast_2d(empty), len(table.labels)
    # Replicates are pooled for power, and then taken singly, as they may be written differently.
    everyone = np.arange(len(values))
    for chosen in [everyone, *everyone[:, None]] if len(values) > 1 else [everyone]:
        read = np.isfinite(values[chosen]) & np.isfinite(limit)
        rows, level = np.nonzero(read)[1], values[chosen][read]
        excess = np.where(at_or_below(level, limit[rows]), 0, level - limit[rows])
        group = table.group[rows]
        for each, pile in _floors(group, level, excess, size).items():
            table.fail(
                each,
                f"{len(pile):,} readings of {name} share its weakest detected value, as in "
                f"{table.place(rows[pile].min())}, yet that value is not the limit. If it stands "
                "for a non-detect, give it as lod or write ND in its place. If it is a true "
                "reading that was rounded, give it more digits.",
            )
        blanks = np.bincount(table.group, empty[chosen].sum(axis=0), size)
        for each in _cut_short(group, excess, limit[rows], blanks):
            table.fail(each, blank_non_detects(name, int(blanks[each])))


def blank_non_detects(name: str, blanks: int) -> str:
    return (
        f"The readings of {name} stop short at the limit, with no non-detects beyond it, and "
        f"{blanks:,} of its cells are empty. If those are non-detects, write ND or the limit in "
        "them. If they are missing, add any non-detects that were left out, or drop the rows with "
        "empty cells."
    )


def _distinct(group: np.ndarray, values: np.ndarray) -> pd.DataFrame:
    """Each group's distinct values in order: their `ties`, `rank` and `gap` to the next."""
    pairs = pd.DataFrame({"group": group, "value": values})
    found = pairs.groupby(["group", "value"]).size().reset_index(name="ties")
    by_group = found.groupby("group")["value"]
    return found.assign(rank=by_group.cumcount(), gap=-by_group.diff(-1)).set_index("group")


def _floors(
    group: np.ndarray, level: np.ndarray, excess: np.ndarray, size: int
) -> dict[int, np.ndarray]:
    """Groups whose weakest detected level is repeated far more than the next few, and where."""
    lowest, detected = np.full(size, np.inf), excess > 0
    np.minimum.at(lowest, group[detected], level[detected])
    piled = np.flatnonzero(detected & (level == lowest[group]))
    suspect = detected & (np.bincount(group[piled], minlength=size) > 3)[group]
    if not suspect.any():
        return {}
    found = _distinct(group[suspect], level[suspect])
    near = found[found["rank"].between(1, _NEIGHBOURS)].groupby("group")["ties"]
    count, piles = near.size(), pd.Series(excess[piled]).groupby(group[piled])
    own = found[found["rank"] == 0].loc[count.index]
    # The chance of so many of the repeats, were the lowest value half as likely again as another.
    repeats = own["ties"] - 1
    chance = special.bdtrc(repeats - 1, repeats + near.sum() - count, 1.5 / (1.5 + count))
    # Coarse readings may fall away steeply from the first step above their non-detects.
    first_step = piles.min()[count.index] < 1.5 * own["gap"]
    first_step &= count.index.isin(group[~detected])
    alpha = np.where(count > 4, 0.005, 1e-5)  # a few values may well differ in frequency
    floored = (chance < alpha) & (own["ties"] > 3 * near.max()) & ~first_step
    return {each: piled[piles.indices[each]] for each in count.index[floored]}


def _cut_short(
    group: np.ndarray, excess: np.ndarray, limit: np.ndarray, blanks: np.ndarray
) -> np.ndarray:
    """Groups with blanks whose readings run up to the limit, and do not go on as non-detects.

    `excess` is the distance above the limit. Two signs must agree. A normal curve through the
    readings expects many more non-detects than there are, as it also does of skewed readings. And
    the readings do not thin out towards the limit: near it their distribution function goes as
    excess^α, where α (by Hill's estimator) is 1 at a cut and 2 or more in a tail.
    """
    at_limit = np.bincount(group[excess == 0], minlength=len(blanks))
    suspect = (blanks > 2 * at_limit)[group]
    group, excess, limit = group[suspect], excess[suspect], limit[suspect]
    if not np.any(excess > 0):
        return np.zeros(0, int)
    whole = pd.Series(excess).groupby(group).agg(["size", "mean", "std"])
    expected = whole["size"] * special.ndtr(-whole["mean"] / whole["std"])
    too_few = special.pdtr(at_limit[whole.index], expected) < 1 / np.maximum(whole["size"], 50)

    found = _distinct(group[excess > 0], excess[excess > 0])
    # Rounding can put readings at the limit itself, about as often as at the values beside it.
    repeats = found[found["rank"] < _NEIGHBOURS].groupby("group")["ties"].max() - 1
    none_written = at_limit[repeats.index] <= 2 * repeats

    tail = np.log(_nearest(found)).groupby("group").agg(["size", "min", "mean", "max"])
    abrupt = 1.8 * (tail["max"] - tail["mean"]) > 1 - 1 / tail["size"]
    density = tail["size"] / np.exp(tail["max"])
    reached = density * np.exp(tail["min"]) < 8
    # Concentrations end at 0, which leaves no room for non-detects under a limit just above it.
    room = pd.Series(np.where(limit > 0, limit, np.inf)).groupby(group).max()
    cut = too_few & none_written & abrupt & reached & (density * room > 3)
    return cut.index[cut].to_numpy()


def _nearest(found: pd.DataFrame) -> pd.Series:
    """The least 2√n of each group's n values, with ties spread over the step of their rounding."""
    below = found.groupby("group")["value"].diff().where(found["rank"] > 0, found["value"])
    found = found.assign(step=np.fmin(below, found["gap"]) / found["ties"])
    each = found.iloc[np.repeat(np.arange(len(found)), found["ties"])]
    later = each.groupby(["group", "rank"]).cumcount(ascending=False)
    by_group = each.groupby("group")["ties"]
    nearest = by_group.cumcount() < 2 * np.sqrt(by_group.transform("size"))
    return (each["value"] - later * each["step"])[nearest]
