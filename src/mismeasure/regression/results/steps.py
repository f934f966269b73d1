"""The step baseline of a partial likelihood, with Efron's ties, as R's survfit.coxph has it.

A draw is log H(t) = log Ĥ(t) − x̄(t)·(θ − θ̂) + noise(t) / Ĥ(t), where x̄ is the mean over risk sets
of the gradient of η. The noise has a normal factor for each block of events. Its variance is exact
at every time, and its covariance at the blocks' ends. In a survey, the blocks' covariance is the
design's.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from mismeasure.engine.batching import take
from mismeasure.errors import InputError
from mismeasure.formulas.responses import ROUND_OFF
from mismeasure.regression import latent, sandwich
from mismeasure.regression.dataset import Dataset, Rows, mean_over
from mismeasure.regression.estimators.calibration import for_each_step
from mismeasure.regression.formula.encoded import Encoded
from mismeasure.regression.individuals import written_out
from mismeasure.regression.refitting import recorded_design
from mismeasure.regression.results.draws import Draws
from mismeasure.regression.risk_sets import Hazards, RiskSets
from mismeasure.regression.structure import Structure

BLOCKS = 32  # in a stratum
SURVEY_BLOCKS = 128  # in all
CELLS_AT_ONCE = 2_000_000


class Steps(NamedTuple):
    """One stratum's, at each distinct time of an event."""

    log_times: np.ndarray
    cumulative: np.ndarray  # Ĥ
    means: np.ndarray  # (parameter, time): x̄
    block: np.ndarray
    accrued: np.ndarray  # the share of its block's variance that has come by then
    sds: np.ndarray  # of each block's increment
    end: float  # the log of the last exit


@dataclasses.dataclass(frozen=True)
class StepBaseline:
    """Each method's result has a first axis that follows `draws.flat()`."""

    draws: Draws
    strata: dict[int, Steps]
    centre: float  # the η that they are for
    noise: dict[int, np.ndarray]  # (draw, block) by stratum, in a survey

    @classmethod
    def of(cls, encoded: Encoded, draws: Draws, corrects: bool) -> Self:
        """If the fit `corrects` error, `draws` hold a model of the true values."""
        dataset = take(written_out(encoded.batches[0].datasets), 0)
        rows, estimate = dataset.rows, draws.flat()[0]
        with jax.enable_x64(True):
            found = _sums(encoded.structure, corrects, dataset, estimate)
        hazards, centre, gradient, means = jax.device_get(found)
        sets, strata = hazards.sets, dict[int, Steps]()
        stratum = 0 * sets.order if rows.response.stratum is None else rows.response.stratum
        stratum = np.where(rows.used, stratum, np.inf)[sets.order]
        blocks = np.full(len(stratum), -1)  # by place, and numbered through all the strata
        count = int(stratum[rows.used[sets.order]].max()) + 1
        most = min(BLOCKS, max(SURVEY_BLOCKS // count, 1)) if rows.sampling else BLOCKS
        ends, first = np.searchsorted(stratum, np.arange(count + 1)), 0
        for number in range(count):
            places = np.arange(ends[number], ends[number + 1])
            places = places[sets.event[places]][::-1]
            own = strata[number] = _steps(hazards, means, places, most, sets.time[ends[number]])
            blocks[places] = first + own.block[np.searchsorted(own.log_times, sets.time[places])]
            first += len(own.sds)
        noise = {}
        if rows.sampling:
            design = gradient[: len(encoded.structure.coefficients)]
            sizes = np.cumsum([len(each.sds) for each in strata.values()])
            by_block = _survey_noise(rows, hazards, design, blocks, draws.flat() - estimate)
            noise = dict(enumerate(np.split(by_block, sizes[:-1], axis=1)))
        return cls(draws, strata, float(centre), noise)

    def summarise(self, values: np.ndarray) -> pd.DataFrame:
        """With NaN for a time that is not reached."""
        return self.draws.summarise(values).replace(np.inf, np.nan)

    def _paths(
        self, stratum: int, places: np.ndarray, smooth: bool = False
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """log H at η = 0, as (draw, place), for some draws at a time. The place −1 is the start.

        `smooth` noise has a single factor, so that quantiles invert the pointwise band.
        """
        own, vectors = self.strata[stratum], self.draws.flat()
        if (noise := self.noise.get(stratum)) is None:
            noise = own.sds * _normals(len(vectors), len(own.sds), stratum)
        before, block = np.cumsum(noise, axis=1) - noise, own.block[places]
        accrued, step = own.accrued[places], max(1, CELLS_AT_ONCE // len(places))
        for some in (slice(first, first + step) for first in range(0, len(vectors), step)):
            if smooth and not self.noise:
                variance = np.cumsum(own.sds**2)[block] - own.sds[block] ** 2 * (1 - accrued)
                drawn = np.outer(noise[some].sum(axis=1), np.sqrt(variance / (own.sds @ own.sds)))
            else:
                drawn = before[some, block] + noise[some, block] * np.sqrt(accrued)
            moved = (
                drawn / own.cumulative[places] - (vectors[some] - vectors[0]) @ own.means[:, places]
            )
            yield (
                some,
                np.where(places < 0, -np.inf, np.log(own.cumulative[places]) + moved - self.centre),
            )

    def _is_followed(self, stratum: int, times: np.ndarray) -> np.ndarray:
        return times <= np.exp(self.strata[stratum].end + ROUND_OFF)

    def log_cumulative(self, stratum: int, times: np.ndarray) -> np.ndarray:
        """At η = 0, and NaN beyond the stratum's last exit."""
        places = np.searchsorted(np.exp(self.strata[stratum].log_times - ROUND_OFF), times) - 1
        found = np.vstack([paths for _, paths in self._paths(stratum, places)])
        return np.where(self._is_followed(stratum, times), found, np.nan)

    def survival(self, stratum: int, eta: np.ndarray, times: np.ndarray) -> np.ndarray:
        return _left(self.log_cumulative(stratum, times) + eta)

    def hazard(self, stratum: int, eta: np.ndarray, times: np.ndarray) -> np.ndarray:
        raise InputError(
            "The partial likelihood's baseline is a step at each event, so it has no hazard in "
            "between. Use method='bayes', whose baseline is smooth."
        )

    def quantile(self, stratum: int, eta: np.ndarray, probability: np.ndarray) -> np.ndarray:
        """The first event by which the share is reached, or inf if there is none."""
        times = np.append(np.exp(self.strata[stratum].log_times), np.inf)
        needed = np.log(-np.log1p(-probability)) - eta
        places = [
            np.searchsorted(path, own)
            for some, paths in self._paths(stratum, np.arange(len(times) - 1), smooth=True)
            for path, own in zip(np.maximum.accumulate(paths, axis=1), needed[some], strict=True)
        ]
        return times[np.array(places)]

    def mean(self, stratum: int, eta: np.ndarray, horizons: np.ndarray) -> np.ndarray:
        """The area under the steps, and NaN beyond the stratum's last exit."""
        if np.isinf(horizons).any():
            raise InputError(
                "The partial likelihood's curve ends with the follow-up, so it has no mean. For a "
                "restricted mean, give horizon=."
            )
        starts = np.append(0, np.exp(self.strata[stratum].log_times))
        widths, last = (
            np.diff(starts, append=np.inf),
            np.searchsorted(starts, horizons, "right") - 1,
        )
        areas = []
        for some, paths in self._paths(stratum, np.arange(-1, last.max())):
            left = _left(paths + eta[some])
            before = np.cumsum(np.pad(left[:, :-1] * widths[: last.max()], ((0, 0), (1, 0))), 1)
            areas.append(before[:, last] + left[:, last] * (horizons - starts[last]))
        return np.where(self._is_followed(stratum, horizons), np.vstack(areas), np.nan)


def _left(log_cumulative: np.ndarray) -> np.ndarray:
    return np.exp(-np.exp(np.minimum(log_cumulative, 700)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sums(
    structure: Structure, corrects: bool, dataset: Dataset, estimate: Array
) -> tuple[Hazards, Array, Array, Array]:
    """With the mean η, and by place the gradient of η and its means over the risk sets."""
    rows = for_each_step(structure, dataset)[1] if corrects else dataset.rows

    def log_risk(vector: Array) -> Array:
        """log E exp(η) given the readings, so that the baseline is that of the true values."""
        if not corrects:
            eta = vector @ recorded_design(structure, dataset)
            return eta if rows.offset is None else eta + rows.offset
        values = dataset.priors.unpack(structure.slots, vector)
        expect = functools.partial(latent.expected_over_predictor, structure, values, rows)
        mean = expect(lambda eta: eta)
        return mean + expect(lambda eta: (eta - mean) ** 2) / 2

    sets, (eta, along) = RiskSets.of(rows), jax.linearize(log_risk, estimate)
    gradient = jnp.where(rows.used, jax.lax.map(along, jnp.eye(len(estimate))), 0)[:, sets.order]
    centre = mean_over(rows.mass, eta)
    hazards = Hazards.of(sets, rows, (eta - centre)[sets.order])
    return hazards, centre, gradient, hazards.means(gradient)


def _steps(hazards: Hazards, means: np.ndarray, places: np.ndarray, most: int, end: float) -> Steps:
    """From the events at these `places`, in order of time."""
    times, total = np.asarray(hazards.sets.time[places]), np.asarray(hazards.total[places])
    jumps, last = hazards.share[places] / total, np.append(times[1:] != times[:-1], True)
    cumulative, variance, moments = (
        np.cumsum(each, axis=-1)[..., last]
        for each in (jumps, jumps / total, jumps * means[:, places])
    )
    block = np.arange(len(variance)) * min(most, len(variance)) // len(variance)
    totals = np.bincount(block, np.diff(variance, prepend=0))
    accrued = np.clip((variance - (np.cumsum(totals) - totals)[block]) / totals[block], 0, 1)
    return Steps(times[last], cumulative, moments / cumulative, block, accrued, totals**0.5, end)


def _normals(draws: int, size: int, seed: int) -> np.ndarray:
    """Zeros for the estimate, and then pairs of opposites."""
    half = np.random.default_rng([1, seed]).standard_normal((draws // 2, size))
    return np.vstack([np.zeros(size), half, -half])[:draws]


def _survey_noise(
    rows: Rows, hazards: Hazards, design: np.ndarray, blocks: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """(draw, block), from the design's covariance of the blocks and the coefficients."""
    if (count := blocks.max() + 1) > SURVEY_BLOCKS:
        raise InputError(f"A survey's curves take {SURVEY_BLOCKS} baseline hazards at most.")
    with jax.enable_x64(True):
        joint = np.asarray(_covariance(rows, hazards, design, blocks == np.arange(count)[:, None]))
    size = len(design)
    slopes = np.linalg.lstsq(joint[:size, :size], joint[:size, size:])[0]
    values, vectors = np.linalg.eigh(joint[size:, size:] - joint[size:, :size] @ slopes)
    own = _normals(len(steps), count, 0) @ (vectors * np.sqrt(values.clip(0))).T
    return own + steps[:, :size] @ slopes


@jax.jit
def _covariance(rows: Rows, hazards: Hazards, design: Array, member: Array) -> Array:
    """A row's influence on a block is its martingale's steps there, each over its risk set."""
    sets, inverse = hazards.sets, member / hazards.total
    own = hazards.weight * sets.over_tie(inverse) / (sets.end - sets.start) * sets.event
    on_blocks = own - hazards.risk * sets.accumulated(hazards.share * inverse / hazards.total)
    information = hazards.information(design, hazards.means(design))
    on_coefficients = jnp.linalg.solve(information, hazards.scores(design))
    return sandwich.covariance(sets.by_row(jnp.vstack([on_coefficients, on_blocks])), rows)
