"""The sensitivity is P(w = 1 given x = 1), and the specificity likewise for 0."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.posterior.parameters import UNIT, Parameters, Slot, Start, Starts, Values
from mismeasure.regression.assumptions import categories as assumed
from mismeasure.regression.assumptions.base import Assumption
from mismeasure.regression.assumptions.readings import ValidationIgnoresOutcome
from mismeasure.regression.dataset import Categories, by_row
from mismeasure.regression.parts import Check, Inspection, Labels, Part

ROLES = ("sensitivity", "specificity")


@dataclasses.dataclass(frozen=True)
class Misclassified(Part):
    """Each level has its own pair."""

    term: int
    has_reference: bool = False
    levels: int = 1
    on_outcome: bool = False

    @property
    def accuracy(self) -> Slot:
        return Slot("accuracy", self.term)

    def parameters(self, labels: Labels) -> dict[Slot, Parameters]:
        names = [f"{role}[{labels.terms[self.term]}]" for role in ROLES]
        return {self.accuracy: labels.by_level(self.term, self.levels, names)._replace(domain=UNIT)}

    def starts(self) -> Starts:
        return {self.accuracy: Start(*jnp.tile(jnp.array([[0.85], [0.5]]), 2 * self.levels))}

    def log_density(self, values: Values, categories: Categories, category: float) -> Array:
        """Of each row's reading, and of its true value where that is known, given `category`."""
        right = jnp.minimum(values[self.accuracy][int(1 - category) :: 2], 1 - 1e-15)
        hit, miss = (by_row(each, categories.level) for each in (jnp.log(right), jnp.log1p(-right)))
        read = (categories.reading == category) * hit + (categories.reading == 1 - category) * miss
        return jnp.where(categories.truth == 1 - category, -jnp.inf, read)

    def noisier(self, key: Array, values: Values, categories: Categories, zeta: Array) -> Array:
        """Readings misclassified again by the matrix to the power ζ (Küchenhoff et al. 2006)."""
        sensitivity, specificity = (
            by_row(values[self.accuracy][k::2], categories.level) for k in (0, 1)
        )
        reading, youden = jnp.nan_to_num(categories.reading), sensitivity + specificity - 1
        share = (1 - youden**zeta) / jnp.maximum(1 - youden, 1e-12)
        chance = share * (1 - jnp.where(reading == 1, sensitivity, specificity))
        return jnp.where(jax.random.uniform(key, reading.shape) < chance, 1 - reading, reading)

    def checks(self, seen: Inspection) -> Iterator[Check]:
        assert seen.batch.rows.categories is not None
        counts, _ = seen.batch.rows.categories.tally()

        def message(index: int, _: int) -> str:
            role, level = ROLES[index % 2], seen.labels.levels[self.term, index // 2]
            return (
                f"Nothing identifies the {role} of {seen.labels.terms[self.term]!r}: no validation "
                f"row{f' with {level}' if level else ''} is truly {1 - index % 2}. Add some, or "
                f"give {role}=."
            )

        for index in range(counts.shape[1]):
            if not seen.batch.priors.is_stated(self.accuracy, index):
                yield Check(counts[:, index] == 0, functools.partial(message, index))

    def assumptions(self) -> list[Assumption]:
        applies = {
            assumed.StatedAccuracy: True,
            assumed.AccuracyIgnoresOutcome: self.has_reference and not self.on_outcome,
            assumed.AccuracyIgnoresCovariates: self.has_reference,
            ValidationIgnoresOutcome: self.has_reference,
        }
        return [kind(self.term) for kind, holds in applies.items() if holds]
