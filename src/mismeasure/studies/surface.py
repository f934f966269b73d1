"""What a search has learnt of how a design's score varies: a Gaussian process, on the host."""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

SLOPE_SD = 0.3  # of the trend, about the slopes that are expected
# (SD, length) of the bends about that trend. The data choose among them.
BENDS = list(itertools.product((0.15, 0.4, 1.0), (4.0, 2.0, 1.0)))


class Observations(NamedTuple):
    places: np.ndarray  # (design, axis)
    scores: np.ndarray
    variances: np.ndarray


@dataclasses.dataclass(frozen=True)
class Surface:
    """score = level + slopes · place + a Matérn 5/2 process."""

    seen: Observations
    level: float
    slopes: np.ndarray
    bend: tuple[float, float]

    @classmethod
    def through(cls, seen: Observations, level: float, slopes: np.ndarray) -> "Surface":
        return max((cls(seen, level, slopes, bend) for bend in BENDS), key=cls._log_evidence)

    def _kernel(self, these: np.ndarray, those: np.ndarray) -> np.ndarray:
        size, length = self.bend
        r = 5**0.5 * cdist(these, those) / length
        return 4 + SLOPE_SD**2 * these @ those.T + size**2 * (1 + r + r**2 / 3) * np.exp(-r)

    def _whitened(self, columns: np.ndarray) -> np.ndarray:
        places, _, variances = self.seen
        root = np.linalg.cholesky(self._kernel(places, places) + np.diag(variances + 1e-8))
        return np.linalg.inv(root) @ columns

    @property
    def _residuals(self) -> np.ndarray:
        return self._whitened(self.seen.scores - self.level - self.seen.places @ self.slopes)

    def _log_evidence(self) -> float:
        scales = np.diag(self._whitened(np.eye(len(self.seen.scores))))
        return np.log(scales).sum() - self._residuals @ self._residuals / 2

    def at(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The score's mean and SD."""
        links = self._whitened(self._kernel(self.seen.places, places))
        before = 4 + SLOPE_SD**2 * (places**2).sum(axis=1) + self.bend[0] ** 2
        mean = self.level + places @ self.slopes + self._residuals @ links
        return mean, np.sqrt(np.maximum(before - (links**2).sum(axis=0), 0))

    def gains(self, place: np.ndarray, probes: np.ndarray, noise: float) -> np.ndarray:
        """By how much each probe, seen with this variance, would cut the variance at `place`."""
        here, there = (
            self._whitened(self._kernel(self.seen.places, x)) for x in (place[None], probes)
        )
        covariance = (self._kernel(place[None], probes) - here.T @ there)[0]
        return covariance**2 / (self.at(probes)[1] ** 2 + noise)
