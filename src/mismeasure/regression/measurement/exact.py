"""A covariate that is exact where it is seen: missing on some rows, or below a detection limit."""

import dataclasses
from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

from mismeasure.regression.assumptions.base import Assumption
from mismeasure.regression.assumptions.readings import MissingIgnoresOutcome
from mismeasure.regression.dataset import Readings
from mismeasure.regression.measurement.classical import Classical
from mismeasure.regression.measurement.multiplicative import Multiplicative
from mismeasure.regression.parts import Check, Inspection


@dataclasses.dataclass(frozen=True)
class Exact(Classical):
    name = "exact"
    is_exact = True
    takes_noise = False

    @property
    def is_plain(self) -> bool:
        return not self.has_limit

    def obstacle(self, name: str) -> str | None:
        if self.replicates > 1 or self.has_reference or self.levels > 1:
            return f"With sd=0 and lod=, {name!r} takes one reading, and no reference= or by=."
        return None

    def ceiling(self, readings: Readings) -> Array:
        return jnp.where(readings.non_detects[0] > 0, readings.limit, 1e300)

    def checks(self, seen: Inspection) -> Iterator[Check]:
        return iter(())

    def assumptions(self) -> list[Assumption]:
        return [] if self.has_limit else [MissingIgnoresOutcome(self.term)]


class ExactLognormal(Exact, Multiplicative):
    """The exposure model is for its log."""

    name = Multiplicative.name
