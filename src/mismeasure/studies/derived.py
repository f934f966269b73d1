"""Estimands that are functions of an analysis's parameters."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Self

import numpy as np

from mismeasure.engine import diagnostics
from mismeasure.engine.batching import keys_for
from mismeasure.engine.compiling import ONE_AT_A_TIME
from mismeasure.posterior.analysis import Analysis, Estimates, Replicates, away_from_zero
from mismeasure.regression.estimands import Estimand, Estimands


class _MadeUpDraws(dict[str, np.ndarray]):
    """For any name: numbers of either sign and of all sizes."""

    def __missing__(self, name: str) -> np.ndarray:
        rng = np.random.default_rng(keys_for("derive", [name])[0])
        return self.setdefault(name, rng.laplace(size=(4, 1024)) * 10 ** rng.normal(size=(4, 1024)))


def fingerprint(derive: Mapping[str, Estimand]) -> list[float]:
    """Numbers that change with any of the functions."""
    found = []
    for name in sorted(derive):
        try:
            with ONE_AT_A_TIME, np.errstate(all="ignore"):
                values = np.asarray(derive[name](_MadeUpDraws()), float)
        except Exception:  # a fit will say what is wrong, if anything is
            continue
        bounded = np.nan_to_num(np.arctan(values))
        found += away_from_zero([bounded.mean(), bounded.std(), bounded.ravel()[::3].mean()])
    return found


@dataclasses.dataclass(frozen=True)
class FromDraws(Analysis):
    """A sampler's results, and those of functions of its draws."""

    analysis: Analysis
    estimands: Estimands

    def after(self, examples: Replicates) -> Self:
        return dataclasses.replace(self, analysis=self.analysis.after(examples))

    def fingerprint(self, data: Replicates) -> list[float]:
        return self.analysis.fingerprint(data)

    def departure(self, format_version: int) -> str | None:
        return self.analysis.departure(format_version)

    def fit_replicates(
        self, data: Replicates, replicates: range, seed: str, keep_draws: bool = False
    ) -> Estimates:
        found = self.analysis.fit_replicates(data, replicates, seed, keep_draws=True)
        shape = len(replicates), len(self.estimands.functions)
        summary = np.full((*shape, len(found.statistics)), np.nan)
        for i, draws in enumerate(found.draws):
            if draws is not None:
                names = list(itertools.compress(found.parameters, found.reported[i]))
                derived = self.estimands.evaluate(names, np.array(draws))
                with np.errstate(all="ignore"):
                    summary[i] = diagnostics.summarise(derived, self.estimands.level)
                found.draws[i] = np.concatenate([draws, derived]) if keep_draws else None
        return dataclasses.replace(
            found,
            parameters=[*found.parameters, *self.estimands.functions],
            summary=np.concatenate([found.summary, summary], axis=1),
            reported=np.hstack([found.reported, np.ones(shape, bool)]),
        )
