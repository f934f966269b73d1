"""What any analysis of a batch of data sets gives back, and how a study asks for it."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, Self

import numpy as np
import pandas as pd

from mismeasure.engine.base import Status
from mismeasure.engine.diagnostics import STATISTICS
from mismeasure.errors import InputError
from mismeasure.laws import Numbers

# A simulator's arrays, with data sets on the first axis. They may still be on an accelerator.
Replicates = Mapping[str, Numbers]


@dataclasses.dataclass
class Estimates:
    """Each data set's summary. They need not all report the same parameters."""

    parameters: list[str]
    statistics: tuple[str, ...]
    summary: np.ndarray  # (data set, parameter, statistic)
    reported: np.ndarray  # (data set, parameter): whether its model has that parameter
    status: np.ndarray  # as text, like the next
    widened: np.ndarray
    draws: np.ndarray  # of objects: each (reported parameter, chain, draw), or None unless kept

    @classmethod
    def blank(
        cls,
        count: int,
        parameters: Sequence[str],
        statistics: tuple[str, ...],
        faults: Mapping[int, str] = {},
    ) -> Self:
        """With no figures yet."""
        found = cls(
            list(parameters),
            statistics,
            np.full((count, len(parameters), len(statistics)), np.nan),
            np.ones((count, len(parameters)), bool),
            np.empty(count, object),
            np.full(count, "", object),
            np.full(count, None, object),
        )
        found.refuse(faults)
        return found

    def refuse(self, faults: Mapping[int, str]) -> None:
        """Say why these data sets cannot be fitted."""
        self.status[list(faults)] = [f"bad input: {fault}" for fault in faults.values()]

    def record(
        self,
        datasets: np.ndarray,
        parameters: Sequence[str],
        summary: np.ndarray,
        status: np.ndarray,
        draws: np.ndarray | None = None,
    ) -> None:
        """Enter what one model found for these data sets. `status` holds `Status` codes."""
        for place, name in enumerate(parameters):
            if name not in self.parameters:
                after = self.parameters.index(parameters[place - 1]) + 1 if place else 0
                self.parameters.insert(after, name)
                self.summary = np.insert(self.summary, after, np.nan, axis=1)
                self.reported = np.insert(self.reported, after, False, axis=1)
        cells = datasets[:, None], np.array([self.parameters.index(name) for name in parameters])
        self.reported[datasets] = False
        self.summary[cells], self.reported[cells] = summary, True
        self.status[datasets] = np.array([str(each) for each in Status], object)[status]
        self.draws[datasets] = draws

    def of(self, datasets: np.ndarray, parameter: str) -> np.ndarray:
        """These data sets' estimates of a parameter, with NaN where they have none."""
        if parameter not in self.parameters:
            return np.full(len(datasets), np.nan)
        return self.summary[datasets, self.parameters.index(parameter), 0]

    def frame(self, dataset: int) -> pd.DataFrame:
        """One data set's summary, by parameter."""
        table = pd.DataFrame(self.summary[dataset], self.parameters, list(self.statistics))
        return table[self.reported[dataset]]

    def stacked(self, by: str, labels: Iterable[object]) -> pd.DataFrame:
        """A row for each data set and parameter."""
        dataset, parameter = np.nonzero(self.reported)
        columns = {by: pd.Index(labels)[dataset], "parameter": pd.Index(self.parameters)[parameter]}
        columns |= zip(self.statistics, self.summary[self.reported].T, strict=True)
        columns |= {"status": self.status[dataset], "widened": self.widened[dataset]}
        return pd.DataFrame(columns)


def away_from_zero(figures: Sequence[float]) -> list[float]:
    """For a fingerprint, which is compared by ratios: a figure near 0 would be all rounding."""
    finite = np.nan_to_num(figures, posinf=0, neginf=0)
    return list(finite + 2 * np.abs(finite).sum())


def group_column(by: object) -> str:
    if not isinstance(by, str) or by in ("parameter", "status", "widened", *STATISTICS):
        raise InputError(f"by={by!r} must name a column, and not one that the result also has.")
    return by


class Analysis(Protocol):
    """A way to fit, checked once and run on any number of simulated data sets."""

    def after(self, examples: Replicates) -> Self:
        """With whatever a scenario's first data sets show of how to encode the rest."""
        return self

    def fit_replicates(
        self, data: Replicates, replicates: range, seed: str, keep_draws: bool = False
    ) -> Estimates:
        """A replicate's random numbers depend only on the seed and its number."""

    def fingerprint(self, data: Replicates) -> list[float]:
        """Numbers that change with any code of the user's that it runs, given one data set."""
        return []

    def edition(self) -> str | None:
        """What changes with code of the user's that one data set cannot show the whole of."""
        return None

    def departure(self, format_version: int) -> str | None:
        """How its results now differ from those in a folder of that version, and the remedy."""
        return None
