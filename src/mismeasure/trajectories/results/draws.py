"""The joint draws of the population and its subjects, and what follows from them."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Self

import jax
import numpy as np
import pandas as pd
from jax import Array

from mismeasure.engine import diagnostics
from mismeasure.engine.batching import padded_length
from mismeasure.trajectories.inputs.series import Series
from mismeasure.trajectories.model.density import (
    Assay,
    chance_of_being_false,
    reading_log_density,
    triangle,
)
from mismeasure.trajectories.model.kinetics import TRAITS

MOST_CELLS = 2**20  # held at once in any one step


def summarise(draws: np.ndarray, level: float) -> np.ndarray:
    """`diagnostics.summarise` of (quantity, chain, draw), a few quantities at a time."""
    step = max(1, MOST_CELLS // 4 // draws[0].size)
    if draws.shape[-1] < 4:  # too few for split chains, and repeating them keeps the moments
        draws = draws.repeat(4, axis=-1)
    with np.errstate(all="ignore"):  # a quantity that is constant has no diagnostics
        pieces = [
            diagnostics.summarise(draws[i : i + step], level) for i in range(0, len(draws), step)
        ]
    return np.concatenate(pieces)


def interval(draws: np.ndarray, level: float) -> pd.DataFrame:
    """The mean and central interval of each row."""
    lower, upper = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=1)
    return pd.DataFrame({"estimate": draws.mean(axis=1), "lower": lower, "upper": upper})


def time_above(height: float, peak: np.ndarray, rise: np.ndarray, fall: np.ndarray) -> np.ndarray:
    return (rise + fall) * np.maximum(1 - height / peak, 0)


@jax.jit
def _chances(excess: Array, expected: Array, assay: Assay) -> Array:
    return chance_of_being_false(excess, expected, assay).mean(axis=1)


@jax.jit
def _log_densities(excess: Array, expected: Array, assay: Assay) -> Array:
    return reading_log_density(excess, expected, **assay._asdict())


@dataclasses.dataclass(frozen=True)
class JointDraws:
    """Each array ends in chain and draw, and the draws of all of them go together."""

    population: dict[str, np.ndarray]  # fixed parameters too
    subjects: dict[str, np.ndarray]  # (subject, chain, draw), as `triangle` names them

    @classmethod
    def of(
        cls, population: Mapping[str, np.ndarray], latent: np.ndarray, every: int, count: int
    ) -> Self:
        thinned = {name: each[:, ::every] for name, each in population.items()}
        latent = latent[:, :count, :, : thinned["sigma"].shape[1]]
        traits = dict(zip(TRAITS, np.exp(latent[:3]), strict=True))
        return cls(thinned, {"peak_time": latent[3], **traits})

    def at_most(self, draws: int) -> Self:
        step = -(-self.population["sigma"].size // draws)
        return type(self)(
            *(
                {name: each[..., ::step] for name, each in group.items()}
                for group in (self.population, self.subjects)
            )
        )

    def curves(self, subject: list[int] | np.ndarray, time: np.ndarray) -> np.ndarray:
        """Heights as (row, draw), for a subject and a time on each row."""
        own = {name: each[subject] for name, each in self.subjects.items()}
        return triangle(time[:, None, None], **own).reshape(len(time), -1)

    def _over_tests(self, function: Callable[..., Array], series: Series) -> Iterator[np.ndarray]:
        assay = Assay(*(self.population[name].ravel() for name in Assay._fields))
        count = len(series.time)
        step = min(max(1, MOST_CELLS // assay.sigma.size), padded_length(count))
        for first in range(0, count, step):
            rows = np.minimum(np.arange(first, first + step), count - 1)  # one shape to compile
            limit = series.limit[rows, None]
            curves = self.curves(series.subject[rows], series.time[rows])
            with jax.enable_x64(True):
                found = function(series.height[rows, None] - limit, curves - limit, assay)
            yield np.asarray(found)[: count - first]

    def chances_of_being_false(self, series: Series) -> np.ndarray:
        return np.concatenate(list(self._over_tests(_chances, series)))

    def log_likelihoods(self, series: Series) -> np.ndarray:
        """As (chain, draw, test)."""
        logs = np.concatenate(list(self._over_tests(_log_densities, series)))
        return logs.T.reshape(*self.population["sigma"].shape, -1)


def medians(
    population: Mapping[str, np.ndarray], columns: list[str], design: np.ndarray
) -> dict[str, np.ndarray]:
    """Each trait's median as (row, chain, draw). The design is (column, row), less intercept."""

    def median(trait: str) -> np.ndarray:
        slopes = np.array([population[f"{trait}[{column}]"] for column in columns])
        shift = np.tensordot(design.T, slopes.reshape(len(columns), *population[trait].shape), 1)
        return population[trait] * np.exp(shift)

    return {trait: median(trait) for trait in TRAITS}
