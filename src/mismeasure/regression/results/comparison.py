"""Several methods' results in one table."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

import pandas as pd

from mismeasure.posterior.fit import Fit
from mismeasure.regression.estimators import wald

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Comparison(pd.DataFrame):
    """A frame with a row for each method and parameter, which plots as a forest."""

    @classmethod
    def of(cls, fits: Mapping[str, Fit], skipped: Mapping[str, str]) -> Self:
        tables = {
            method: each.summary()[list(wald.STATISTICS)].assign(
                status=each.status, widened=each.widened
            )
            for method, each in fits.items()
        }
        table = cls(pd.concat(tables, names=["method"]).reset_index())
        table.attrs["skipped"] = dict(skipped)
        table.attrs["level"] = next(iter(fits.values())).level
        return table

    def plot(self) -> "Figure":  # type: ignore[override]
        """Estimates and intervals, for the parameters that every method reports."""
        from mismeasure.posterior import plots

        methods = self.groupby("method", sort=False)
        return plots.by_parameter(
            {str(name): own.set_index("parameter") for name, own in methods}, self.attrs["level"]
        )
