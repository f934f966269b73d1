"""Misclassification among three or more categories: a chance for each pair of truth and reading.

Validation rows often leave a cell empty. So the log odds of each wrong reading against the right
one have a weak prior under every method, and the chances are what is reported.
"""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import distributions

from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import (
    UNIT,
    DefaultPrior,
    Parameters,
    Slot,
    Start,
    Starts,
    Values,
)
from mismeasure.regression.dataset import Categories, Rows, by_row
from mismeasure.regression.measurement.discrete import DiscreteError
from mismeasure.regression.parts import Check, Inspection, Labels

LOG_ODDS_MEAN, LOG_ODDS_SD = -2.0, 2.5
TERMS_OF_POWER = 80


class Matrix(DiscreteError):
    @property
    def log_odds(self) -> Slot:
        return Slot("misreading", self.term)

    @property
    def _wrong(self) -> np.ndarray:
        return np.broadcast_to(~np.eye(self.size, dtype=bool), (self.levels, self.size, self.size))

    def _matrix(self, values: Values) -> Array:
        """(level, truth, reading)."""
        return values[self.accuracy].reshape(self._wrong.shape)

    def parameters(self, labels: Labels) -> dict[Slot, Parameters]:
        own = [labels.categories[self.term, k] for k in range(self.size)]
        names = [
            f"misclassification[{labels.terms[self.term]}, true={truth}, read={reading}]"
            for truth, reading in itertools.product(own, own)
        ]
        shown = labels.by_level(self.term, self.levels, names)
        hidden = [f"{self.log_odds.role}[{self.term}, {k}]" for k in range(self._wrong.sum())]
        return {
            self.accuracy: shown._replace(domain=UNIT, takes_prior=False, is_derived=True),
            self.log_odds: Parameters(hidden, takes_prior=False, is_hidden=True),
        }

    def starts(self, rows: Rows) -> Starts:
        logs = jnp.log(self.of(rows).tally(self.size, rows.among(rows.used | True)) + 0.5)
        start = (logs - jnp.diagonal(logs, axis1=1, axis2=2)[..., None])[self._wrong]
        prior = DefaultPrior(distributions.Normal, (LOG_ODDS_MEAN, LOG_ODDS_SD))
        return {self.log_odds: Start(start, jnp.ones_like(start), prior=prior)}

    def constrained(self, values: Values) -> tuple[Values, Array | float]:
        placed = np.eye(self._wrong.size)[:, self._wrong.ravel()] @ values[self.log_odds]
        return {self.accuracy: jax.nn.softmax(placed.reshape(self._wrong.shape)).ravel()}, 0.0

    def log_chances(self, values: Values, categories: Categories, truth: int) -> list[Numbers]:
        return [by_row(own, categories.level) for own in jnp.log(self._matrix(values)[:, truth]).T]

    def by_moments(self, rows: Rows, weight: Numbers) -> tuple[Values, Values]:
        tally, squares = (self.of(rows).tally(self.size, each) for each in (weight, weight**2))
        count = tally.sum(axis=-1, keepdims=True)
        variance = tally * (count - tally) * squares.sum(axis=-1, keepdims=True) / count**4
        return {self.accuracy: (tally / count).ravel()}, {self.accuracy: variance.ravel()}

    def noisier(self, key: Array, values: Values, categories: Categories, zeta: Array) -> Array:
        """By the binomial series, which converges if most readings are right.

        An empty cell can make a chance slightly negative, and it is then taken as 0.
        """
        step = self._matrix(values) - np.eye(self.size)

        def add(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            term = carry[1] @ step * (zeta - k) / (k + 1)
            return carry[0] + term, term

        identity = jnp.broadcast_to(jnp.eye(self.size), step.shape)
        power, last = jax.lax.fori_loop(0, TERMS_OF_POWER, add, (identity, identity))
        below = jnp.cumsum(power.clip(0), axis=-1)
        own = (below / below[..., -1:])[:, jnp.nan_to_num(categories.reading).astype(int), :-1]
        passed = jax.random.uniform(key, categories.reading.shape) > by_row(
            own.mT, categories.level
        )
        return jnp.where(jnp.abs(last).max() < 1e-3, passed.sum(axis=0), jnp.nan)

    def checks(self, seen: Inspection) -> Iterator[Check]:
        rows = seen.batch.rows
        absent = self.of(rows).tally(self.size, rows.used | True).sum(axis=-1) == 0

        def message(i: int) -> str:
            level, truth = np.argwhere(absent[i])[0]
            where = f" with {seen.labels.levels[self.term, level]}" * (self.levels > 1)
            return (
                f"Nothing identifies how {seen.labels.terms[self.term]!r} is read: no validation "
                f"row{where} is truly {seen.labels.categories[self.term, truth]}. Add some, or "
                "merge that category with another."
            )

        yield Check(absent.any(axis=(1, 2)), message)
