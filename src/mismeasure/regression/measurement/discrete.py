"""What a regression asks of the error in a term that has categories."""

import abc
import dataclasses
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import Slot, Starts, Values
from mismeasure.regression.assumptions import categories as assumed
from mismeasure.regression.assumptions.base import Assumption
from mismeasure.regression.assumptions.readings import (
    MissingIgnoresOutcome,
    ValidationIgnoresOutcome,
)
from mismeasure.regression.dataset import Categories, Rows
from mismeasure.regression.parts import Part


@dataclasses.dataclass(frozen=True)
class DiscreteError(Part, abc.ABC):
    has_pair: ClassVar[bool] = False  # whether its parameters are a sensitivity and a specificity

    term: int
    place: int  # among the discrete terms
    size: int = 2
    has_reference: bool = False
    levels: int = 1  # of `by`
    on_outcome: bool = False
    of_outcome: bool = False
    two_phase: bool = False

    @property
    def accuracy(self) -> Slot:
        return Slot("accuracy", self.term)

    @property
    def is_exact(self) -> bool:
        return False

    def of(self, rows: Rows) -> Categories:
        return rows.categories[self.place]

    def starts(self, rows: Rows) -> Starts:
        return {}

    def constrained(self, values: Values) -> tuple[Values, Array | float]:
        """Slots that are derived, and the log Jacobian."""
        return {}, 0.0

    @abc.abstractmethod
    def log_chances(self, values: Values, categories: Categories, truth: int) -> list[Numbers]:
        """Of each reading given this true category, on each row."""

    def by_moments(self, rows: Rows, weight: Numbers) -> tuple[Values, Values]:
        """Its parameters from the validation rows alone, and their variances."""
        return {}, {}

    def log_density(self, values: Values, categories: Categories, category: int) -> Array:
        """Of each row's reading, and of its true value where that is known, given `category`."""
        chances = enumerate(self.log_chances(values, categories, category))
        read = sum((categories.reading == k) * each for k, each in chances)
        return jnp.where(jnp.abs(categories.truth - category) > 0, -jnp.inf, read)

    def noisier(self, key: Array, values: Values, categories: Categories, zeta: Array) -> Array:
        """Readings misclassified again by the matrix to the power ζ (Küchenhoff et al. 2006)."""
        raise NotImplementedError

    def right_in(self, categories: Categories, weight: Numbers) -> tuple[Numbers, Numbers]:
        """At each level, from the last true category down: the validation rows, and those right."""
        tally, shape = categories.tally(self.size, weight), (*categories.truth.shape[:-1], -1)
        right = (tally * np.eye(self.size)).sum(axis=-1)
        return tally.sum(axis=-1)[..., ::-1].reshape(shape), right[..., ::-1].reshape(shape)

    def assumptions(self) -> list[Assumption]:
        applies = {
            assumed.AccuracyIgnoresOutcome: not (self.on_outcome or self.of_outcome),
            assumed.AccuracyIgnoresCovariates: True,
            ValidationIgnoresOutcome: True,
        }
        return [kind(self.term) for kind, holds in applies.items() if holds and self.has_reference]


class Missing(DiscreteError):
    """A category that is exact where it is seen."""

    @property
    def is_exact(self) -> bool:
        return True

    def log_chances(self, values: Values, categories: Categories, truth: int) -> list[Numbers]:
        return []

    def assumptions(self) -> list[Assumption]:
        return [MissingIgnoresOutcome(self.term)]
