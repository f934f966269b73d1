"""What a plan aims for: a power, or an interval's width. A flagged fit is a miss for either.

The search works with a score that is about the log of the estimate's precision, and so near
linear in the log of a sample's size.
"""

import abc
import dataclasses
import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from mismeasure.studies import performance
from mismeasure.studies.performance import Measure


class Intervals(NamedTuple):
    """One for each replicate, with NaN where its fit was flagged."""

    lower: np.ndarray
    upper: np.ndarray

    @property
    def flagged(self) -> np.ndarray:
        return np.isnan(self.lower + self.upper)


@dataclasses.dataclass(frozen=True)
class Target(abc.ABC):
    value: float

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def goal(self) -> float:
        """The target's own score."""
        return self.score_of(self.value)

    @abc.abstractmethod
    def measure(self, seen: Intervals) -> Measure: ...

    @abc.abstractmethod
    def score(self, seen: Intervals) -> Measure:
        """Higher is better."""

    @abc.abstractmethod
    def score_of(self, value: float) -> float: ...

    @abc.abstractmethod
    def value_of(self, score: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def shortfall(self, seen: Intervals) -> float:
        """How far these intervals fall short of it, in Monte Carlo SEs."""

    @property
    @abc.abstractmethod
    def noise(self) -> float:
        """About the SD that one replicate adds to a score near the goal."""


@dataclasses.dataclass(frozen=True)
class Power(Target):
    """power = Φ(exp(score) − z), so that exp(score) is about the effect over its SE."""

    null: float
    level: float

    @property
    def _z(self) -> float:
        return ndtri((1 + self.level) / 2)

    def measure(self, seen: Intervals) -> Measure:
        return performance.share((seen.lower > self.null) | (seen.upper < self.null))

    def score_of(self, value: float) -> float:
        return math.log(max(self._z + ndtri(value), 0.2))

    def value_of(self, score: np.ndarray) -> np.ndarray:
        return ndtr(np.exp(score) - self._z)

    def _noise_at(self, power: float) -> float:
        density = math.exp(-(ndtri(power) ** 2) / 2) / math.sqrt(2 * math.pi)
        return math.sqrt(power * (1 - power)) / density / math.exp(self.score_of(power))

    @property
    def noise(self) -> float:
        return self._noise_at(self.value)

    def score(self, seen: Intervals) -> Measure:
        count, (found, _) = len(seen.lower), self.measure(seen)
        power = (found * count + 0.5) / (count + 1)
        score, error = self.score_of(power), self._noise_at(power) / math.sqrt(count)
        if found == 1:  # then only the intervals show how much there is to spare
            with np.errstate(all="ignore"):
                ratio = abs(seen.lower + seen.upper - 2 * self.null) / (seen.upper - seen.lower)
            score = max(score, min(math.log(self._z * np.median(ratio)), score + 3))
        return score, error

    def shortfall(self, seen: Intervals) -> float:
        error = math.sqrt(self.value * (1 - self.value) / len(seen.lower))
        return (self.value - self.measure(seen)[0]) / error


class Width(Target):
    """The mean width, divided by the share of fits that are not flagged."""

    noise = 0.2

    def measure(self, seen: Intervals) -> Measure:
        widths = (seen.upper - seen.lower)[~seen.flagged]
        if len(widths) < 2 or not np.isfinite(widths).all():
            return math.inf, math.nan
        (mean, error), (share, its_error) = (
            performance.mean(widths),
            performance.share(~seen.flagged),
        )
        return mean / share, math.hypot(error, mean * its_error / share) / share

    def score_of(self, value: float) -> float:
        return -math.log(max(value, 1e-300))

    def value_of(self, score: np.ndarray) -> np.ndarray:
        return np.exp(-score)

    def score(self, seen: Intervals) -> Measure:
        width, error = self.measure(seen)
        if not 0 < width < math.inf:
            return self.goal + (3 if width == 0 else -3), 0.5
        return self.score_of(width), min(error / width, 0.5)

    def shortfall(self, seen: Intervals) -> float:
        width, error = self.measure(seen)
        return math.inf if width == math.inf else (width - self.value) / (error + 1e-9 * self.value)
