"""The sensitivity is P(w = 1 given x = 1), and the specificity likewise for 0."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import UNIT, Parameters, Slot, Start, Starts, Values
from mismeasure.regression.dataset import Categories
from mismeasure.regression.parts import Check, Inspection, Labels, Part

ROLES = ("sensitivity", "specificity")


@dataclasses.dataclass(frozen=True)
class Misclassified(Part):
    term: int

    @property
    def accuracy(self) -> Slot:
        return Slot("accuracy", self.term)

    def parameters(self, labels: Labels) -> dict[Slot, Parameters]:
        names = [f"{role}[{labels.terms[self.term]}]" for role in ROLES]
        return {self.accuracy: Parameters(names, UNIT)}

    def starts(self) -> Starts:
        return {self.accuracy: Start(jnp.full(2, 0.85), jnp.full(2, 0.5))}

    def log_density(self, values: Values, categories: Categories, category: Numbers) -> Array:
        """Of each row's reading, and of its true value where that is known, given `category`."""
        sensitivity, specificity = jnp.minimum(values[self.accuracy], 1 - 1e-15)
        right, reading = jnp.where(category == 1, sensitivity, specificity), categories.reading
        read = (reading == category) * jnp.log(right) + (reading == 1 - category) * jnp.log1p(
            -right
        )
        return jnp.where(categories.truth == 1 - category, -jnp.inf, read)

    def tally(self, categories: Categories) -> tuple[Numbers, Numbers]:
        """For each parameter, how many validation rows bear on it and how many are read rightly."""
        reading, truth = (each[..., None, :] for each in categories[:2])
        among = (truth == np.array([[1], [0]])) & (reading >= 0)
        return among.sum(axis=-1), (among & (reading == truth)).sum(axis=-1)

    def noisier(self, key: Array, values: Values, categories: Categories, zeta: Array) -> Array:
        """Readings misclassified again by the matrix to the power ζ (Küchenhoff et al. 2006)."""
        (sensitivity, specificity), reading = (
            values[self.accuracy],
            jnp.nan_to_num(categories.reading),
        )
        youden = sensitivity + specificity - 1
        share = (1 - youden**zeta) / jnp.maximum(1 - youden, 1e-12)
        chance = share * (1 - jnp.where(reading == 1, sensitivity, specificity))
        return jnp.where(jax.random.uniform(key, reading.shape) < chance, 1 - reading, reading)

    def checks(self, seen: Inspection) -> Iterator[Check]:
        assert seen.batch.rows.categories is not None
        counts, _ = self.tally(seen.batch.rows.categories)

        def message(index: int, _: int) -> str:
            return (
                f"Nothing identifies the {ROLES[index]} of {seen.labels.terms[self.term]!r}: no "
                f"validation row is truly {1 - index}. Add some, or give {ROLES[index]}=."
            )

        for index in range(counts.shape[1]):
            if not seen.batch.priors.is_stated(self.accuracy, index):
                yield Check(counts[:, index] == 0, functools.partial(message, index))
