"""Simulated data as a table that compiled code can read."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Self

from mismeasure.laws import Numbers
from mismeasure.tables.table import Table


class NumericTable(Table):
    """Columns of floats, all NumPy's or all JAX's. It words no fault, and only marks its rows."""

    def __init__(self, arrays: Mapping[str, Numbers]) -> None:
        first = next(iter(arrays.values()))
        self.arrays, self.learnt, self.xp = dict(arrays), {}, first.__array_namespace__()
        self.faulty = self.xp.zeros(len(first), bool)

    def __len__(self) -> int:
        return len(self.faulty)

    def assign(self, **constants: float) -> Self:
        other = copy.copy(self)
        other.arrays = self.arrays | {n: self.xp.full(len(self), x) for n, x in constants.items()}
        return other

    def reject(self, bad: Numbers, complaint: Callable[[int], str] | None = None) -> None:
        self.faulty = self.faulty | bad

    def is_text(self, name: str) -> bool:
        return False

    def yes_or_no(self, name: str) -> None:
        return None

    def numbers(self, name: str, true: Collection[float] = ()) -> Numbers:
        return self.arrays[name]

    def values(self, name: str, as_factor: bool = False, true: Collection[float] = ()) -> Numbers:
        return self.arrays[name]
