"""The sensitivity is P(w = 1 given x = 1), and the specificity likewise for 0."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import UNIT, Parameters, Slot, Start, Starts, Support, Values
from mismeasure.posterior.priors import Priors
from mismeasure.regression.assumptions import categories as assumed
from mismeasure.regression.assumptions.base import Assumption
from mismeasure.regression.dataset import Categories, Rows, by_row
from mismeasure.regression.measurement.discrete import DiscreteError
from mismeasure.regression.parts import Check, Inspection, Labels

ROLES = ("sensitivity", "specificity")


class KnownByRow(DiscreteError):
    """Each row has its own pair, which is known."""

    def pair(self, values: Values, categories: Categories) -> tuple[Numbers, Numbers]:
        return categories.known[0], categories.known[1]

    def log_chances(self, values: Values, categories: Categories, truth: int) -> list[Numbers]:
        right = jnp.minimum(self.pair(values, categories)[1 - truth], 1 - 1e-15)
        return [jnp.log1p(-right), jnp.log(right)][:: 2 * truth - 1]

    def noisier(self, key: Array, values: Values, categories: Categories, zeta: Array) -> Array:
        """The power of a 2 × 2 matrix has a closed form."""
        sensitivity, specificity = self.pair(values, categories)
        reading, youden = jnp.nan_to_num(categories.reading), sensitivity + specificity - 1
        share = (1 - youden**zeta) / jnp.maximum(1 - youden, 1e-12)
        chance = share * (1 - jnp.where(reading == 1, sensitivity, specificity))
        return jnp.where(jax.random.uniform(key, reading.shape) < chance, 1 - reading, reading)

    def at_most(self, priors: Priors, categories: Categories) -> tuple[Array, Array] | None:
        """(2, row): the most that each of the pair may be, and whether it is known to be that.

        None if nothing is stated that readings could refute.
        """
        return categories.known, jnp.ones_like(categories.known, bool)

    def assumptions(self) -> list[Assumption]:
        return [assumed.StatedAccuracy(self.term)]


class Misclassified(KnownByRow):
    """Each level has its own pair."""

    has_pair = True

    def parameters(self, labels: Labels) -> dict[Slot, Parameters]:
        names = [f"{role}[{labels.terms[self.term]}]" for role in ROLES]
        return {self.accuracy: labels.by_level(self.term, self.levels, names)._replace(domain=UNIT)}

    def starts(self, rows: Rows) -> Starts:
        return {self.accuracy: Start(*jnp.tile(jnp.array([[0.85], [0.5]]), 2 * self.levels))}

    def constrained(self, values: Values) -> tuple[Values, Array | float]:
        """A reading that is worse than chance mirrors one that is better, with every sign flipped.

        Only validation rows can tell the two apart.
        """
        if self.has_reference:
            return {}, 0.0
        return {}, jnp.where((values[self.accuracy].reshape(-1, 2).sum(1) > 1).all(), 0, -jnp.inf)

    def pair(self, values: Values, categories: Categories) -> tuple[Numbers, Numbers]:
        first, second = (by_row(values[self.accuracy][k::2], categories.level) for k in (0, 1))
        return first, second

    def log_chances(self, values: Values, categories: Categories, truth: int) -> list[Numbers]:
        """With a log for each level, and not for each row."""
        right = jnp.minimum(values[self.accuracy][1 - truth :: 2], 1 - 1e-15)
        logs = [by_row(each, categories.level) for each in (jnp.log1p(-right), jnp.log(right))]
        return logs[:: 2 * truth - 1]

    def by_moments(self, rows: Rows, weight: Numbers) -> tuple[Values, Values]:
        count, right = self.right_in(self.of(rows), weight)
        squares, _ = self.right_in(self.of(rows), weight**2)
        variance = right * (count - right) * squares / count**4
        return {self.accuracy: right / count}, {self.accuracy: variance}

    def checks(self, seen: Inspection) -> Iterator[Check]:
        counts, _ = self.right_in(self.of(seen.batch.rows), seen.batch.rows.used | True)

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

    def at_most(self, priors: Priors, categories: Categories) -> tuple[Array, Array] | None:
        limits, ones = priors.limits[self.accuracy], jnp.ones_like(categories.reading)
        if not any(priors.is_stated(self.accuracy, k) for k in range(len(limits.kinds))):
            return None
        most, is_fixed = (
            ones * jnp.stack(self.pair({self.accuracy: each}, categories)).reshape(2, -1)
            for each in (limits.upper, 1.0 * limits.are(Support.FIXED))
        )
        return most, is_fixed > 0

    def assumptions(self) -> list[Assumption]:
        own = [assumed.BetterThanChance(self.term)] * self.has_reference
        return [*own, assumed.StatedAccuracy(self.term), *DiscreteError.assumptions(self)]
