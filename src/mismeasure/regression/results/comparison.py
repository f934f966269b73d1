"""Several methods' results in one table."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

import pandas as pd

from mismeasure.posterior.settings import one_of
from mismeasure.regression.estimators import wald
from mismeasure.regression.results import effects
from mismeasure.regression.results.effects import Changes, Effects
from mismeasure.regression.results.fit import RegressionFit

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Comparison(pd.DataFrame):
    """A frame with a row for each method and parameter, which plots as a forest."""

    _metadata = ["_effects"]  # noqa: RUF012  (pandas's way to keep an attribute)
    _effects: dict[str, Effects]

    @classmethod
    def of(cls, fits: Mapping[str, RegressionFit], skipped: Mapping[str, str]) -> Self:
        tables = {
            method: each.summary()[list(wald.STATISTICS)].assign(
                status=each.status, widened=each.widened
            )
            for method, each in fits.items()
        }
        table = cls(pd.concat(tables, names=["method"]).reset_index())
        table.attrs["skipped"] = dict(skipped)
        table._effects = {method: each._effects for method, each in fits.items()}
        return table

    def ratios(self, per: Changes = None) -> pd.DataFrame:
        """Each method's ratios, as `Fit.ratios` gives them, with its status."""
        tables = {method: each.ratios(per) for method, each in self._effects.items()}
        table = pd.concat(tables, names=["method"]).reset_index()
        return table.merge(self[["method", "parameter", "status"]])

    def plot(self, kind: str = "forest", *, per: Changes = None) -> "Figure":  # type: ignore[override]
        """The outcome's coefficients as a `forest`, or a panel for each of the `parameters`."""
        from mismeasure.posterior import plots

        first, flagged = next(iter(self._effects.values())), self["method"][self["status"] != "ok"]
        names = {method: f"{method} (flagged)" for method in flagged}
        if one_of("kind", kind, ("forest", "parameters")) == "forest" and len(first.table):
            return effects.forest({names.get(m, m): own for m, own in self._effects.items()}, per)
        methods = self.set_index("parameter").groupby("method", sort=False)
        return plots.by_parameter({names.get(m, str(m)): own for m, own in methods}, first.level)
