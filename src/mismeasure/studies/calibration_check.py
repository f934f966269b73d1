"""Simulation-based calibration (Talts et al. 2018): a test of a model and its sampler together."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jax import Array
from scipy.special import chdtrc

from mismeasure.custom.sampling import element_names
from mismeasure.engine.batching import in_parallel
from mismeasure.errors import InputError
from mismeasure.posterior.settings import checked_seed, whole_number
from mismeasure.studies.design import Arguments, analysis_of
from mismeasure.studies.simulation import Stack, simulation_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DRAWS, BINS, CHUNK = 99, 10, 64
FALSE_ALARM_RATE = 0.002
MOST_FAILED_SHARE = 0.05


@dataclasses.dataclass(frozen=True, repr=False)
class CalibrationCheck:
    """`ranks` has, for each replicate that converged, how many of 99 draws lie below the truth."""

    ranks: pd.DataFrame
    n_failed: int

    def summary(self) -> pd.DataFrame:
        """Each parameter's p-value for uniform ranks, by Neyman's smooth test of order 4.

        It looks for a slope, a U or a hump, which is how bias and a wrong width show.
        """
        grid = np.linspace(-1, 1, DRAWS + 1)
        shapes = np.linalg.qr(np.vander(grid, 5, increasing=True))[0][:, 1:] * np.sqrt(DRAWS + 1)
        scores = shapes[self.ranks.to_numpy(int)].sum(axis=0) / np.sqrt(max(len(self.ranks), 1))
        columns = {"mean_rank": self.ranks.mean(), "p_value": chdtrc(4, np.sum(scores**2, axis=-1))}
        return pd.DataFrame(columns).rename_axis("parameter")

    @property
    def passed(self) -> bool:
        """A right model fails about one time in 500, however many parameters it has."""
        uniform = self.summary()["p_value"].min() > FALSE_ALARM_RATE / self.ranks.shape[1]
        return bool(
            uniform and self.n_failed <= MOST_FAILED_SHARE * (self.n_failed + len(self.ranks))
        )

    def __repr__(self) -> str:
        verdict = "Passed" if self.passed else "FAILED"
        counts = f"on {len(self.ranks):,} fits; {self.n_failed:,} more were flagged"
        return f"{verdict}, {counts}.\n{self.summary()}"

    def plot(self) -> "Figure":
        """Rank histograms, over the band that holds 99% of a uniform one's bars."""
        from scipy.stats import binom

        from mismeasure.posterior import plots

        names = self.ranks.columns[: plots.MOST_PANELS]
        figure, axes = plots.panels(len(names))
        for name, axis in zip(names, axes, strict=True):
            axis.axhspan(*binom.interval(0.99, len(self.ranks), 1 / BINS), color="0.88")
            axis.hist(
                self.ranks[name], BINS, range=(-0.5, DRAWS + 0.5), alpha=0.7, edgecolor="white"
            )
            axis.set(title=plots.plain(name), xlabel="rank of the truth")
        return figure


def sbc(
    simulate: Callable[[Array], tuple[Mapping[str, Any], Mapping[str, Any]]],
    analysis: Arguments,
    *,
    replicates: int = 500,
    seed: int = 0,
) -> CalibrationCheck:
    """Check that true values, drawn from the prior, rank uniformly among the posterior's draws.

    Args:
        simulate: From a key to (parameters, data), both dicts of JAX arrays. It must draw the
            parameters from the priors that `analysis` states. Default priors depend on the data,
            so they cannot be used.
        analysis: As in a `Study`.
    """
    replicates, seed = whole_number("replicates", replicates, 20, 10**6), checked_seed(seed)
    simulation = simulation_of(simulate, {}, seed)
    simulation.trial()

    def rank(stack: Stack) -> pd.DataFrame:
        numbers, (truth, data) = stack
        names = element_names({name: values.shape[1:] for name, values in truth.items()})
        columns = np.hstack([values.reshape(len(numbers), -1) for values in truth.values()])
        truth = dict(zip(names, columns.T, strict=True))
        outcome = analysis_of(analysis).fit_replicates(data, numbers, str(seed), keep_draws=True)
        if "rhat" not in outcome.statistics or not truth.keys() <= set(outcome.parameters):
            raise InputError(
                f"sbc needs a Bayesian analysis, and parameters among {outcome.parameters}."
            )
        ranks = {}
        for i in np.flatnonzero(outcome.status == "ok"):
            reported = list(itertools.compress(outcome.parameters, outcome.reported[i]))
            if not truth.keys() <= set(reported):  # it was widened, so the truth has no rank
                continue
            pooled = outcome.draws[i].reshape(len(reported), -1)
            spaced = dict(
                zip(
                    reported,
                    pooled[:, np.linspace(0, pooled.shape[1] - 1, DRAWS).astype(int)],
                    strict=True,
                )
            )
            ranks[numbers[i]] = [np.sum(spaced[name] < values[i]) for name, values in truth.items()]
        return pd.DataFrame(list(ranks.values()), list(ranks), list(truth), dtype=int)

    def rank_chunk(start: int) -> pd.DataFrame:
        return pd.concat(map(rank, simulation.stacks(range(replicates)[start : start + CHUNK])))

    ranks = pd.concat(in_parallel(rank_chunk, range(0, replicates, CHUNK))).rename_axis("replicate")
    return CalibrationCheck(ranks, replicates - len(ranks))
