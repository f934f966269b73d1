"""A study's results, read from its folder a scenario at a time so that memory stays flat."""

import functools
import html
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa

from mismeasure.errors import InputError
from mismeasure.posterior.tables import to_csv
from mismeasure.studies import performance
from mismeasure.studies.design import Design
from mismeasure.studies.storage import Folder, as_frame, parquet_writer, writing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN = ("bias", "empirical_se", "model_se", "mse", "coverage", "width")
ZIPPED_REPLICATES = 500


class StudyResult:
    """What `Study.run` returns.

    Attributes:
        remaining: How many chunks other shards have still to finish.
    """

    def __init__(self, design: Design, folder: Folder, replicates: int) -> None:
        self._design, self._folder, self._replicates = design, folder, replicates
        self.remaining = len(folder.remaining(replicates))

    def _read(
        self, scenario: int, replicates: int, columns: list[str] | None = None
    ) -> pd.DataFrame:
        tables = list(self._folder.read(scenario, min(replicates, self._replicates), columns))
        if not tables:
            return pd.DataFrame(columns=columns)
        return as_frame(pa.concat_tables(tables, promote_options="permissive"))

    @functools.cached_property
    def estimates(self) -> pd.DataFrame:
        """A row for each scenario, analysis, replicate and parameter, with failed fits included."""
        tables = [self._read(s, self._replicates) for s in range(len(self._design.scenarios))]
        return pd.concat([each for each in tables if len(each)] or tables, ignore_index=True)

    @functools.cached_property
    def performance(self) -> pd.DataFrame:
        """A row for each scenario, analysis, parameter and measure, with its Monte Carlo SE."""
        tables = []
        for scenario in range(len(self._design.scenarios)):
            chunks = self._folder.read(scenario, self._replicates, performance.NEEDED)
            known = [each.filter(each["truth"].is_valid()) for each in chunks]
            if known:
                estimates = pa.concat_tables(known, promote_options="permissive").to_pandas()
                tables.append(
                    performance.measure(estimates).assign(**self._design.labels(scenario))
                )
        columns = [*self._settings, *performance.COLUMNS]
        return (
            pd.concat(tables, ignore_index=True)[columns]
            if tables
            else pd.DataFrame(columns=columns)
        )

    @property
    def _settings(self) -> list[str]:
        return list(self._design.scenarios[0])

    @property
    def _parameters(self) -> list[str]:
        named = dict.fromkeys(name for truth in self._design.truths for name in truth)
        return [name for name in named if name in set(self.performance["parameter"])]

    @property
    def _naive(self) -> str | None:
        analyses = self._design.analyses[0].items()
        return next(
            (name for name, arguments in analyses if arguments.get("method") == "naive"), None
        )

    def _wide(self, parameter: str) -> pd.DataFrame:
        """A row for each scenario and analysis, and a (value or mcse, measure) column."""
        own = self.performance[self.performance["parameter"] == parameter]
        keys = [*self._settings, "analysis", *performance.COUNTS]
        order = pd.MultiIndex.from_frame(own[keys].drop_duplicates())
        return own.pivot(index=keys, columns="measure", values=["value", "mcse"]).reindex(order)

    def _mse_ratios(self, parameter: str) -> pd.Series | None:
        """The naive MSE over each analysis's own: below 1, correcting does harm."""
        mse = self._wide(parameter)["value", "mse"]
        naive = mse.where(mse.index.get_level_values("analysis") == self._naive)
        if naive.isna().all():
            return None
        return (
            naive.groupby(self._settings).transform("max") if self._settings else naive.max()
        ) / mse

    def _tables(self) -> dict[str, pd.DataFrame]:
        tables = {}
        for parameter in self._parameters:
            wide = self._wide(parameter)
            text = {name: _with_errors(wide["value", name], wide["mcse", name]) for name in SHOWN}
            table = pd.DataFrame(text, wide.index)
            if (ratios := self._mse_ratios(parameter)) is not None:
                table["naive/mse"] = ratios.map("{:.2f}".format)
            for count in performance.COUNTS:
                table[count.removeprefix("n_")] = wide.index.get_level_values(count)
            tables[parameter] = table.droplevel(performance.COUNTS)
        return tables

    def _heading(self) -> str:
        heading = (
            f"{self._replicates:,} replicates of {len(self._design.scenarios)} scenarios, seed "
            f"{self._design.seed}. In brackets: the Monte Carlo SE, in the last digits."
        )
        return heading + f"\nINCOMPLETE: {self.remaining:,} chunks are still to run." * bool(
            self.remaining
        )

    def __repr__(self) -> str:
        tables = [
            f"Parameter {name}\n{table.to_string()}" for name, table in self._tables().items()
        ]
        return "\n\n".join([self._heading(), *tables])

    def _repr_html_(self) -> str:
        tables = [
            f"<p><b>{html.escape(n)}</b></p>{table.to_html()}"
            for n, table in self._tables().items()
        ]
        return f"<div><p>{html.escape(self._heading())}</p>{''.join(tables)}</div>"

    def _plots(self, parameter: str) -> dict[str, Callable[[], "Figure"]]:
        from mismeasure.studies import plots

        design, scenarios = self._design, range(len(self._design.scenarios))

        def zipped() -> "Figure":
            shown = (self._read(s, ZIPPED_REPLICATES, performance.NEEDED) for s in scenarios)
            fits = [
                each[(each["parameter"] == parameter) & (each["status"] == "ok")] for each in shown
            ]
            return plots.zipped(parameter, [(design.labels(s), fits[s]) for s in scenarios])

        kinds = {
            "measures": lambda: plots.measures(parameter, self._wide(parameter)),
            "zip": zipped,
        }
        error_sd, ratios = f"error_sd[{parameter}]", self._mse_ratios(parameter)
        if (
            ratios is not None
            and self._settings
            and all(error_sd in each for each in design.truths)
        ):
            errors = pd.DataFrame(
                [design.labels(s) | {"truth": design.truths[s][error_sd] ** 2} for s in scenarios]
            )
            table = ratios.rename("value").reset_index().merge(errors)
            table = table[table["analysis"] != self._naive]
            if len(table):
                kinds["ratio"] = lambda: plots.mse_ratio(parameter, table, self._settings)
        return kinds

    def plot(self, kind: str = "measures", parameter: str | None = None) -> "Figure":
        """The `measures`, a `zip` plot of coverage, or the `ratio` of naive to corrected MSE.

        `parameter` is by default the first that `truth` names.
        """
        parameter = parameter or next(iter(self._parameters), "")
        if parameter not in self._parameters:
            raise InputError(f"{parameter!r} is not one of {', '.join(self._parameters)}.")
        kinds = self._plots(parameter)
        if kind not in kinds:
            raise InputError(
                f"The plots of {parameter!r} are {', '.join(kinds)}. 'ratio' needs a naive "
                f"analysis, and error_sd[{parameter}] in the truth."
            )
        return kinds[kind]()

    def save(self) -> None:
        """Write the estimates, the measures and the plots beside the chunks.

        Those of a run with more replicates are left as they are.
        """
        folder, scenarios = self._folder, range(len(self._design.scenarios))
        holds_more = any(chunk.stop > self._replicates for chunk, _ in folder.finished())
        if holds_more and max(folder.saved_replicates()) > self._replicates:
            return
        schema = next(folder.read(0, self._replicates)).schema
        with (
            writing(folder.estimates) as draft,
            parquet_writer(draft, schema) as writer,
        ):
            for scenario in scenarios:
                for table in folder.read(scenario, self._replicates):
                    writer.write_table(table.cast(schema))
        with writing(folder.performance) as draft:
            draft.write_text(to_csv(self.performance), encoding="utf-8")
        plots = self._plots(self._parameters[0]) if self._parameters else {}
        for kind, draw in plots.items():
            with writing(folder.path / f"plot-{kind}.png") as draft:
                draw().savefig(draft, format="png", dpi=110)


def _with_errors(values: pd.Series, errors: pd.Series) -> list[str]:
    """As 0.052(12), with one number of decimals for the column."""
    typical = errors[errors > 0].median()
    if not 1e-7 < typical < 1e3:
        return [f"{value:.3g}" for value in values]
    decimals = max(0, 1 - int(np.floor(np.log10(typical * 1.5))))
    return [
        f"{value:.{decimals}f}({error * 10**decimals:.0f})" if np.isfinite(value + error) else ""
        for value, error in zip(values, errors, strict=True)
    ]
