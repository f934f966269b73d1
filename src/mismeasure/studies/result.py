"""A study's results, read from its folder a scenario at a time so that memory stays flat."""

import functools
import html
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mismeasure.errors import InputError
from mismeasure.posterior.settings import one_of
from mismeasure.posterior.tables import percent, to_csv
from mismeasure.studies import paper, performance
from mismeasure.studies.design import Design, level_of
from mismeasure.studies.storage import Folder, as_frame, parquet_writer, writing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN = ("bias", "empirical_se", "model_se", "mse", "coverage", "width")
ZIPPED_REPLICATES = 500
MANY_SCENARIOS = 9  # from which a folder gets a nested-loop plot too


class StudyResult:
    """What `Study.run` returns.

    Attributes:
        remaining: How many chunks other shards have still to finish.
        reference: The analysis that `precision_gain` is over: the first, if there are several.
    """

    def __init__(
        self, design: Design, folder: Folder, replicates: int, reference: str | None = None
    ) -> None:
        self._design, self._folder, self._replicates = design, folder, replicates
        self.remaining = len(folder.remaining(replicates))
        first, *others = design.analyses[0]
        self.reference = reference or (first if others else None)

    def relative_to(self, analysis: str) -> "StudyResult":
        """The same results, with the gain in precision measured over this analysis."""
        reference = one_of("analysis", analysis, self._design.analyses[0])
        return StudyResult(self._design, self._folder, self._replicates, reference)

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
    def _measures(self) -> pd.DataFrame:
        """With the scenario's number as the index."""
        tables, columns = [], [*self._settings, *performance.COLUMNS]
        for scenario in range(len(self._design.scenarios)):
            chunks = self._folder.read(scenario, self._replicates, performance.NEEDED)
            known = [each.filter(each["truth"].is_valid()) for each in chunks]
            if known:
                estimates = pa.concat_tables(known, promote_options="permissive").to_pandas()
                own = performance.measure(estimates, self.reference)
                own.index = pd.Index([scenario] * len(own), int)
                tables.append(own.assign(**self._design.labels(scenario)))
        tables = [each for each in tables if len(each)]
        return pd.concat(tables)[columns] if tables else pd.DataFrame(columns=columns)

    @functools.cached_property
    def performance(self) -> pd.DataFrame:
        """A row for each scenario, analysis, parameter and measure, with its Monte Carlo SE."""
        return self._measures.reset_index(drop=True)

    def table(
        self, measures: str | Sequence[str] = ("bias", "coverage"), parameter: str | None = None
    ) -> paper.Table:
        """Scenarios down and analyses across, each figure rounded to its Monte Carlo SE.

        It has `.to_markdown()` and `.to_latex()`. `parameter` is by default the first in `truth`.
        """
        parameter = self._chosen(parameter)
        own = self._measures[self._measures["parameter"] == parameter]
        measures = [measures] if isinstance(measures, str) else list(measures) or [""]
        measures = [one_of("measure", each, own["measure"].unique()) for each in measures]
        note = (
            f"{'; '.join(map(paper.title_of, measures))} for {parameter}, from "
            f"{self._replicates:,} replicates{' (INCOMPLETE)' * bool(self.remaining)}, with Monte "
            "Carlo SEs in brackets."
        )
        if any(name.endswith(("coverage", "width", "power")) for name in measures):
            note += f" Intervals are {' and '.join(map(percent, self._levels))}."
        if "precision_gain" in measures:
            note += f" The gain is over {self.reference}."
        return paper.Table.of(own, self._scenarios, measures, note)

    def to_markdown(self, *arguments: Any, **options: Any) -> str:
        """`table(...)` as Markdown."""
        return self.table(*arguments, **options).to_markdown()

    def to_latex(self, *arguments: Any, **options: Any) -> str:
        """`table(...)` as LaTeX."""
        return self.table(*arguments, **options).to_latex()

    def _chosen(self, parameter: str | None) -> str:
        return one_of("parameter", parameter or next(iter(self._parameters), ""), self._parameters)

    @property
    def _scenarios(self) -> pd.DataFrame:
        numbers = range(len(self._design.scenarios))
        return pd.DataFrame(list(map(self._design.labels, numbers)), numbers)

    @property
    def _levels(self) -> list[float]:
        return sorted({level_of(each) for own in self._design.analyses for each in own.values()})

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

    def _plots(self, parameter: str, measure: str = "bias") -> dict[str, Callable[[], "Figure"]]:
        design, scenarios = self._design, range(len(self._design.scenarios))

        def zipped() -> "Figure":
            shown = (self._read(s, ZIPPED_REPLICATES, performance.NEEDED) for s in scenarios)
            fits = [
                each[(each["parameter"] == parameter) & (each["status"] == "ok")] for each in shown
            ]
            levels = [{n: level_of(x) for n, x in design.analyses[s].items()} for s in scenarios]
            return _plots().zipped(
                parameter, [(design.labels(s), fits[s], levels[s]) for s in scenarios]
            )

        def nested() -> "Figure":
            own = self._measures[self._measures["parameter"] == parameter]
            own = own[own["measure"] == one_of("measure", measure, own["measure"].unique())]
            return _plots().nested_loop(parameter, own, self._scenarios, self._levels)

        kinds = {
            "measures": lambda: _plots().measures(parameter, self._wide(parameter), self._levels),
            "zip": zipped,
            "nested": nested,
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
                kinds["ratio"] = lambda: _plots().mse_ratio(parameter, table, self._settings)
        return kinds

    def plot(
        self, kind: str = "measures", parameter: str | None = None, measure: str = "bias"
    ) -> "Figure":
        """The main `measures`, a `nested` loop plot of one `measure` over many scenarios, a `zip`
        plot of coverage, or the `ratio` of naive to corrected MSE.

        `parameter` is by default the first that `truth` names.
        """
        parameter = self._chosen(parameter)
        kinds = self._plots(parameter, measure)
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
        text = to_csv(self.performance)
        is_new = not folder.performance.exists() or folder.performance.read_bytes() != text.encode()
        plots = self._plots(self._parameters[0]) if self._parameters else {}
        for kind, draw in plots.items():
            path = folder.path / f"plot-{kind}.png"
            wanted = kind != "nested" or len(scenarios) >= MANY_SCENARIOS
            if wanted and (is_new or not path.exists()):
                with writing(path) as draft:
                    draw().savefig(draft, format="png", dpi=110)
        with writing(folder.performance) as draft:  # last, since it vouches for the plots
            draft.write_bytes(text.encode())


def _plots() -> ModuleType:
    """Matplotlib takes longer to import than a folder does to open."""
    return importlib.import_module("mismeasure.studies.plots")


def _with_errors(values: pd.Series, errors: pd.Series) -> list[str]:
    """As 0.052(12), with one number of decimals for the column."""
    if (decimals := paper.decimals_for(errors)) is None:
        return [f"{value:.3g}" for value in values]
    return [
        f"{value:.{decimals}f}({error * 10**decimals:.0f})" if np.isfinite(value + error) else ""
        for value, error in zip(values, errors, strict=True)
    ]
