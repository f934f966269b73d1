"""Plan a study: the cheapest design that reaches a power, or an interval's width."""

import dataclasses
import difflib
import math
import numbers
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa
from tqdm import tqdm

from mismeasure.engine.batching import in_parallel, on_cpu, progress, workers
from mismeasure.errors import InputError
from mismeasure.posterior.settings import checked_seed, one_of, whole_number
from mismeasure.studies.design import Chunk, Design, level_of
from mismeasure.studies.scenarios import Scenario, expand
from mismeasure.studies.search import Answer, Point, Search
from mismeasure.studies.space import Space
from mismeasure.studies.storage import as_frame
from mismeasure.studies.study import Study
from mismeasure.studies.targets import Intervals, Power, Target, Width

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Plan:
    """What `plan` returns.

    Attributes:
        design: The values of the settings that were varied.
        scenario: Those, with the settings that were held.
        cost: The design's.
        achieved: Its power or width, on replicates that had no part in choosing it.
        mcse: The Monte Carlo SE of that.
        replicates: How many those were.
        n_failed: How many of their fits were flagged, and so were misses.
        tried: A row for each design that was simulated, with all its replicates.
    """

    def __init__(self, search: Search, answer: Answer, parameter: str, analysis: str) -> None:
        self._analysis = analysis
        self._search, self._point, self._parameter = search, answer.design, parameter
        space, target = search.space, search.target
        self.design, self.cost = space.named(answer.design), space.cost(answer.design)
        self.scenario = space.held | self.design
        self.achieved, self.mcse = map(float, target.measure(answer.fresh))
        self.replicates, self.n_failed = len(answer.fresh.lower), int(answer.fresh.flagged.sum())
        columns = ["cost", "achieved", "mcse", "replicates", "n_failed"]
        figures = [
            (space.cost(point), *target.measure(own), len(own.lower), own.flagged.sum())
            for point, own in search.seen.items()
        ]
        designs = pd.DataFrame(map(space.named, search.seen))
        self.tried = pd.concat([designs, pd.DataFrame(figures, columns=columns)], axis=1)

    def _outcome(self) -> str:
        flagged = f", of which {self.n_failed:,} were flagged, and so missed" * bool(self.n_failed)
        return (
            f"{self._search.target.name} for {self._parameter} by {self._analysis} is "
            f"{self.achieved:.3g} (Monte Carlo SE {self.mcse:.2g}) on {self.replicates:,} "
            f"fresh replicates{flagged}."
        )

    def __repr__(self) -> str:
        space, target = self._search.space, self._search.target
        lines = [
            f"The cheapest design with a {target.name} of {target.value:g}: {_spelled(self.design)}"
            f", at a cost of {self.cost:,.6g}.",
            f"Its {self._outcome()}",
        ]
        if space.held:
            lines.append(f"Held fixed: {_spelled(space.held)}.")
        edges = {
            n: x for n, x in self.design.items() if x in (space.axes[n].low, space.axes[n].high)
        }
        if edges:
            lines.append(f"At the end of its range: {_spelled(edges)}.")
        return "\n".join(lines)

    def plot(self) -> "Figure":
        """The power or width against each setting; for several, also the designs that suffice."""
        from mismeasure.studies import plots

        return plots.planned(self._search, self._point, self._parameter)


def _spelled(settings: Mapping[str, object]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in settings.items())


def plan(
    study: Study,
    parameter: str | None = None,
    vary: Mapping[str, tuple[float, float] | range] | None = None,
    cost: Callable[..., float] | None = None,
    analysis: str | None = None,
    *,
    power: float | None = None,
    width: float | None = None,
    given: Mapping[str, object] | None = None,
    null: float = 0.0,
    replicates: int = 1000,
    seed: int = 0,
) -> Plan:
    """Find the cheapest design that reaches a power, or an interval's mean width.

    Args:
        study: Such as a pilot's `fit.as_study()`.
        parameter: Whose interval counts. It may be left out if `truth` names only one.
        vary: Each setting's least and greatest value, or a `range` of them.
        cost: `cost(**settings)`. By default, the sum of those that vary.
        analysis: One's name, if the study has several.
        power: The chance that the interval leaves out `null`. A flagged fit is a miss.
        width: The interval's mean width, divided by the share of fits that are not flagged.
        given: Values for the settings that do not vary, in place of the study's.
        null: The value that stands for no effect, such as 1 for a ratio.
        replicates: How many confirm the answer. The search takes a few times as many.
        seed: The same seed gives the same plan.

    Raises:
        InputError: Also if no design in the ranges reaches the target.
    """
    if not isinstance(study, Study):
        raise InputError("`study` must be a Study. From a fit, use fit.as_study().")
    if not isinstance(given or {}, Mapping):
        raise InputError("`given` must be a dict of settings, as in {'error_sd': 0.5}.")
    if analysis is None and len(study.analyses) > 1:
        raise InputError(f"Name one of the study's analyses: {', '.join(study.analyses)}.")
    name = one_of("analysis", analysis or next(iter(study.analyses)), study.analyses)
    scenarios = [each | dict(given or {}) for each in expand(study.scenarios)]
    space = Space.of(vary, scenarios, cost, getattr(study.simulate, "allows", None))
    study = dataclasses.replace(study, analyses={name: study.analyses[name]})
    replicates = whole_number("replicates", replicates, 20, 10**6)
    with progress(0, "data sets") as bar:
        trials = _Trials(study, space, name, checked_seed(seed), bar)
        first = trials.design(tuple(space.everywhere[0][-1]))
        trials.parameter = _parameter(parameter, first.truths[0])
        target = _target(power, width, null, level_of(first.analyses[0][name]))
        search = Search(space, target, replicates, trials.run)
        answer = search.run()
    found = Plan(search, answer, trials.parameter, name)
    if not answer.is_reached:
        raise InputError(
            f"A {target.name} of {target.value:g} cannot be reached in these ranges. At best, with "
            f"{_spelled(found.design)}, the {found._outcome()} Widen `vary`, or ask for less."
            + f" The commonest flag: {trials.flag}"
            * (found.n_failed > found.replicates / 20)
        )
    return found


def _parameter(named: str | None, truth: Mapping[str, float]) -> str:
    if named is None and len(truth) == 1:
        return next(iter(truth))
    if not isinstance(named, str):
        raise InputError(f"Name the `parameter` to plan for, such as one of {', '.join(truth)}.")
    return named


def _target(power: object, width: object, null: object, level: float) -> Target:
    def is_between(value: object, low: float, high: float) -> bool:
        return isinstance(value, numbers.Real) and low < float(value) < high

    if (power is None) == (width is None):
        raise InputError("Give one target: either power=, such as 0.8, or width=.")
    if width is not None:
        if not is_between(width, 0, math.inf):
            raise InputError(f"width must be a positive number, not {width!r}.")
        return Width(float(width))  # type: ignore[arg-type]
    if not is_between(power, 0, 1):
        raise InputError(f"power must be between 0 and 1, such as 0.8, not {power!r}.")
    if not is_between(null, -math.inf, math.inf):
        raise InputError(f"null must be a number, not {null!r}.")
    return Power(float(power), float(null), level)  # type: ignore[arg-type]


@dataclasses.dataclass
class _Trials:
    """Runs designs, each time on replicates that it has not used."""

    study: Study
    space: Space
    name: str  # of the analysis
    seed: int
    bar: tqdm
    parameter: str = ""
    flag: str = ""  # the commonest of the last design that had any
    _designs: dict[Point, Design] = dataclasses.field(default_factory=dict)
    _used: dict[Point, int] = dataclasses.field(default_factory=dict)

    def design(self, point: Point) -> Design:
        if point not in self._designs:
            scenario: Scenario = self.space.held | self.space.named(point)
            own = dataclasses.replace(self.study, scenarios=[scenario])
            self._designs[point] = own.design(self.seed)
        return self._designs[point]

    def run(self, counts: dict[Point, int]) -> dict[Point, Intervals]:
        is_first, jobs = not self._used, []
        for point, count in counts.items():
            if point not in self._used:
                self.design(point).simulations[0].trial()
            start = self._used.get(point, 0)
            self._used[point] = stop = start + count
            size = min(32 * math.ceil(count / 32 / workers()), 128) if on_cpu() else 4096
            jobs += [(point, Chunk(0, i, min(i + size, stop))) for i in range(start, stop, size)]
        self.bar.total += sum(counts.values())
        self.bar.set_postfix_str(_spelled(self.space.named(next(iter(counts)))), refresh=False)
        found = in_parallel(lambda job: self._fit(*job, is_first), jobs)
        by_point = {
            p: [t for (own, _), t in zip(jobs, found, strict=True) if own == p] for p in counts
        }
        return {point: self._intervals(pd.concat(own), is_first) for point, own in by_point.items()}

    def _fit(self, point: Point, chunk: Chunk, is_first: bool) -> pd.DataFrame:
        design = self._designs[point]
        try:
            table = design.fit(0, self.name, design.data(chunk))
        except InputError as refusal:
            if is_first:
                raise
            # Another design was fitted, so this one is too small: it may have no validation row.
            status, count = f"bad input: {refusal}", len(chunk.replicates)
            columns = {
                "parameter": self.parameter,
                "status": status,
                "lower": np.nan,
                "upper": np.nan,
            }
            table = pa.table(
                {"replicate": list(chunk.replicates)} | {k: [x] * count for k, x in columns.items()}
            )
        self.bar.update(len(chunk.replicates))
        return as_frame(table.select(["replicate", "parameter", "status", "lower", "upper"]))

    def _intervals(self, fits: pd.DataFrame, is_first: bool) -> Intervals:
        own, names = fits[fits["parameter"] == self.parameter], list(fits["parameter"].unique())
        if own.empty and is_first:
            [nearest] = difflib.get_close_matches(self.parameter, names, 1, cutoff=0)
            raise InputError(
                f"The analysis {self.name!r} does not report {self.parameter!r}. The nearest is "
                f"{nearest!r}, of: {', '.join(names)}."
            )
        if len(flags := own["status"][own["status"] != "ok"]):
            self.flag = flags.mode()[0]
        ends = own[own["status"] == "ok"].set_index("replicate")[["lower", "upper"]]
        return Intervals(*ends.reindex(fits["replicate"].unique()).to_numpy(float).T)
