"""One data set's tests, sorted by subject and time, and what can be seen in them at a glance."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from mismeasure.engine.batching import padded_length
from mismeasure.trajectories.model.kinetics import TILE, Cohort, Tiles
from mismeasure.trajectories.model.priors import Priors
from mismeasure.trajectories.model.timing import PeakTimes


class Scales(NamedTuple):
    """Rough sizes in the data's own units, from which default priors and first guesses come."""

    height: float  # of a subject's highest reading
    duration: float  # of a run of positive tests
    peak_time: float
    window: tuple[float, float]  # the first and last times
    columns: np.ndarray  # a sizeable change in each covariate


@dataclasses.dataclass(frozen=True)
class Series:
    rows: np.ndarray  # (test,): positions in the table
    subject: np.ndarray  # (test,): numbered from 0
    time: np.ndarray  # (test,): since the subject's origin
    height: np.ndarray  # (test,): above the baseline, as is the next
    limit: np.ndarray
    codes: np.ndarray  # (subject,): numbers among the table's labels
    origins: np.ndarray  # (subject,): on the data's own clock
    design: np.ndarray  # (column, subject), less the next
    centres: np.ndarray  # (column,)
    baseline: float

    @property
    def detected(self) -> np.ndarray:
        return self.height > self.limit

    @functools.cached_property
    def positives(self) -> np.ndarray:
        return np.bincount(self.subject[self.detected], minlength=len(self.codes))

    @functools.cached_property
    def peak_tests(self) -> np.ndarray:
        """Each subject's likeliest test to be near the peak: high, with a high neighbour."""
        excess = self.height - self.limit
        same = np.diff(self.subject) == 0
        before, after = np.append(0, excess[:-1] * same), np.append(excess[1:] * same, 0)
        return highest(np.minimum(excess, np.maximum(before, after)) + 0.2 * excess, self.subject)

    @functools.cached_property
    def scales(self) -> Scales:
        seen, window = self.peak_tests[self.positives > 0], (self.time.min(), self.time.max())
        if not len(seen):  # nothing shows a peak, so the priors must have been given
            return Scales(1.0, 1.0, 0.0, window, np.ones(len(self.design)))
        excess = self.height[seen] - np.minimum(self.limit[seen], 0)
        duration, when = self._duration(), np.median(self.time[seen])
        return Scales(
            float(np.median(excess)),
            duration,
            float(when),
            window,
            np.where(is_indicator(self.design), 1.0, 2 * self.design.std(axis=1)),
        )

    def _duration(self) -> float:
        """Twice the interquartile range of a subject's positive times, plus the usual gap.

        Quartiles and medians are used because a false positive may lie anywhere.
        """
        gaps = np.diff(self.time)[np.diff(self.subject) == 0]
        gap = np.median(gaps[gaps > 0]) if (gaps > 0).any() else 1.0
        times, counts = self.time[self.detected], self.positives
        first, last = (np.cumsum(counts) - counts)[counts > 1], counts[counts > 1] - 1
        low, high = (
            np.interp(first + share * last, np.arange(len(times)), times) for share in (0.25, 0.75)
        )
        return float(gap + 2 * np.median(high - low) if len(first) else 2 * gap)

    def _timing(self) -> PeakTimes:
        """One component is sought around the usual delay, and one around the first test."""
        first = self.time[np.diff(self.subject, prepend=-1) > 0]
        delays = (self.time[self.peak_tests] - first)[self.positives > 0]
        usual, least = np.median(delays), self.scales.duration / 5
        spread = 1.25 * np.mean(np.abs(delays - usual))  # near the SD, but swayed less by outliers
        return PeakTimes(first, np.array([usual, 0]), np.array([max(spread, least), least]))

    def _tile_counts(self, chosen: np.ndarray) -> np.ndarray:
        return -(-np.bincount(self.subject[chosen], minlength=len(self.codes)) // TILE)

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        """Subjects, and tiles of detected and of undetected readings, each with its padding."""
        tiles = (self._tile_counts(each).sum() for each in (self.detected, ~self.detected))
        return tuple(padded_length(int(size)) for size in (len(self.codes), *tiles))

    def _tiles(self, chosen: np.ndarray, length: int) -> tuple[Tiles, np.ndarray]:
        """Also returns the place of each subject's first reading."""
        subject, counts = self.subject[chosen], self._tile_counts(chosen)
        first = TILE * (np.cumsum(counts) - counts)
        places = first[subject] + np.arange(len(subject)) - np.searchsorted(subject, subject)

        def laid_out(values: np.ndarray) -> np.ndarray:
            cells = np.zeros(TILE * length, values.dtype)
            cells[places] = values[chosen]
            return cells.reshape(length, TILE).T

        columns = chosen, self.time, self.limit, self.height - self.limit
        return Tiles(laid_out(self.subject.astype(np.int32))[0], *map(laid_out, columns)), first

    def cohort(self, priors: Priors, sizes: tuple[int, ...], learnt: bool) -> Cohort:
        detected, first = self._tiles(self.detected, sizes[1])
        undetected, _ = self._tiles(~self.detected, sizes[2])
        seen, scales = self.positives > 0, self.scales
        timing = self._timing() if learnt else None
        usual = scales.peak_time if timing is None else timing.first + timing.centre[0]
        heights = np.where(seen, self.height[self.peak_tests], 0)
        guess = np.broadcast_arrays(
            np.log(np.maximum(heights, scales.height / 3)),
            np.log(scales.duration / 2),
            np.log(scales.duration / 2),
            np.where(seen, self.time[self.peak_tests], usual),
        )

        def padded(values: np.ndarray) -> np.ndarray:
            padding = np.zeros((*values.shape[:-1], sizes[0] - len(seen)), values.dtype)
            return np.concatenate([values, padding], axis=-1)

        own = np.ones_like(seen), self.design, np.array(guess), first, self.positives
        timing = timing and timing._replace(first=padded(timing.first))
        return Cohort._make([detected, undetected, *map(padded, own), priors, timing])


def highest(scores: np.ndarray, subject: np.ndarray) -> np.ndarray:
    """The position of each subject's highest score, the first if tied. Subjects are sorted."""
    return np.lexsort((-scores, subject))[np.flatnonzero(np.diff(subject, prepend=-1))]


def is_indicator(design: np.ndarray) -> np.ndarray:
    return np.all(np.isin(design, (0, 1)), axis=1)
