"""The outcome's coefficients as a paper reports them: for a stated change, and as ratios."""

import dataclasses
import math
import numbers
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from mismeasure.errors import InputError
from mismeasure.regression.formula.encoded import Encoded
from mismeasure.regression.parts import COEFFICIENTS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Changes = Mapping[str, float] | None
_LEVEL = re.compile(r"(?:^|(?<=:))(C\()?([^:()\[\]]+)(?(1)\))\[T\.([^\]]*)\]")  # site[T.b]


@dataclasses.dataclass(frozen=True)
class Effects:
    """One fit's coefficients but for the intercept, with `estimate`, `lower` and `upper`."""

    table: pd.DataFrame
    ratio: str | None  # what the exponential of one is
    level: float
    curved: frozenset[str]  # variables that are in other terms through a function

    @classmethod
    def of(cls, encoded: Encoded, summary: pd.DataFrame, level: float) -> "Effects":
        """Ratios take posterior medians, since a ratio's mean overstates it."""
        structure, formula = encoded.structure, encoded.layout.formula
        ratio, names = structure.outcome.ratio(formula.outcome), encoded.layout.parameters
        shown = [
            name
            for k, name in enumerate(names[COEFFICIENTS].names)
            if k not in structure.levels and name in summary.index
        ]
        centre = "median" if ratio and "median" in summary else "estimate"
        table = summary.loc[shown, [centre, "lower", "upper"]].rename(columns={centre: "estimate"})
        factors = [formula.factors.get(f.expr) for term in formula.predictors for f in term.factors]
        curved = {name for each in factors if each and not each.column for name in each.columns}
        return cls(table, ratio, level, frozenset(curved))

    def changes(self, per: Changes) -> pd.Series:
        """The change that each coefficient is for. An interaction follows its variables."""
        if not isinstance(per, Mapping | None):
            raise InputError(f"`per` must be a dict, such as {{'sbp': 10}}, not {per!r}.")
        changes = pd.Series(1.0, self.table.index)
        for name, change in (per or {}).items():
            own = changes.index.str.contains(f"(?:^|:){re.escape(str(name))}(?::|$)")
            if name in self.curved:
                raise InputError(
                    f"{name!r} enters through a function, so no one coefficient gives the effect "
                    "of a change in it. Use ratio_curve() or contrast()."
                )
            if not own.any():
                known = ", ".join(changes.index)
                raise InputError(f"`per` names {name!r}, but the coefficients are: {known}.")
            if not (isinstance(change, numbers.Real) and math.isfinite(change) and change):
                raise InputError(f"`per` must give {name!r} a number other than 0, not {change!r}.")
            changes[own] *= float(change)
        return changes

    def reported(self, per: Changes) -> pd.DataFrame:
        """For those changes, and as ratios if the family has them."""
        changes = self.changes(per)
        table, ends = self.table.mul(changes, axis=0), ["lower", "upper"]
        table[ends] = np.sort(table[ends])
        with np.errstate(over="ignore"):
            return table.apply(np.exp) if self.ratio else table

    def ratios(self, per: Changes) -> pd.DataFrame:
        if not self.ratio:
            raise InputError("This family's coefficients are differences, not logs of ratios.")
        return self.reported(per)


def forest(methods: Mapping[str, Effects], per: Changes) -> "Figure":
    from mismeasure.posterior import plots

    first = next(iter(methods.values()))
    labels = {
        name: _LEVEL.sub(r"\2 = \3", str(name)) + f", per {change:g}" * (change != 1)
        for name, change in first.changes(per).items()
    }
    tables = {method: each.reported(per).rename(labels) for method, each in methods.items()}
    return plots.forest(tables, first.ratio, first.level)
