"""Ordered categories: logit P(y ≤ k) = cutpoint[k] − η, with no intercept."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logit

from mismeasure.errors import InputError
from mismeasure.formulas.categories import label_of, numbered
from mismeasure.formulas.responses import LeftSide
from mismeasure.laws import Response, log_logistic
from mismeasure.posterior.parameters import Parameters, Slot, Start, Starts, Values
from mismeasure.regression.assumptions.base import Assumption
from mismeasure.regression.assumptions.proportions import ProportionalOdds
from mismeasure.regression.dataset import Rows, mean_over
from mismeasure.regression.least_squares import Guess
from mismeasure.regression.outcomes.base import Expectation, Outcome
from mismeasure.regression.parts import Check, Inspection, Labels
from mismeasure.tables.table import Table

CUTPOINTS = Slot("cutpoints")
MOST_CATEGORIES = 30


@dataclasses.dataclass(frozen=True)
class Ordinal(Outcome):
    """A `Response` holds the category's number, from 0. The cutpoints' prior is flat."""

    name = "ordinal"
    has_intercept = goes_by_row = False

    labels: tuple[Hashable, ...] = (1, 2, 3)

    def with_categories(self, labels: Callable[[], tuple[Hashable, ...]]) -> Self:
        if not 2 <= len(found := labels()) <= MOST_CATEGORIES:
            raise InputError(
                f"An ordinal outcome has from 2 to {MOST_CATEGORIES} categories, and this has "
                f"{len(found):,}. Group them, or choose another family."
            )
        return dataclasses.replace(self, labels=found)

    def read(self, left: LeftSide, table: Table) -> Response:
        return Response(numbered(left.parts["value"], self.labels, table))

    def parameters(self, labels: Labels) -> dict[Slot, Parameters]:
        names = [f"cutpoint[{label_of(each)}]" for each in self.labels[:-1]]
        return {CUTPOINTS: Parameters(names, takes_prior=False)}

    def learn(self, rows: Rows) -> tuple[Response, Starts]:
        below = rows.response.lower <= np.arange(len(self.labels) - 1)[:, None]
        cutpoints = logit(mean_over(rows.mass, below).clip(1e-9, 1 - 1e-9))
        start = jnp.append(cutpoints[0], jnp.log(jnp.diff(cutpoints).clip(1e-9)))
        return rows.response, {CUTPOINTS: Start(start, jnp.ones_like(start))}

    def located(self, values: Values, starts: Starts, centre: Array) -> tuple[Values, Array]:
        """From the first cutpoint, and the logs of the gaps."""
        first, log_gaps = values[CUTPOINTS][0], values[CUTPOINTS][1:]
        above = np.tri(len(log_gaps) + 1, len(log_gaps), -1) @ jnp.exp(log_gaps)
        return {CUTPOINTS: centre + first + above}, log_gaps.sum()

    def log_density(self, values: Values, response: Response, eta: Array) -> Array:
        """σ(b) − σ(a) is σ(b)·σ(−a)·(1 − exp(a − b)), which keeps its digits in both tails."""
        cutpoints, k = values[CUTPOINTS], jnp.asarray(response.lower).astype(int)
        ends = jnp.concatenate([cutpoints[:1] - 1e3, cutpoints, cutpoints[-1:] + 1e3])
        gaps = jnp.log(-jnp.expm1(-jnp.diff(ends)))
        return log_logistic(ends[k + 1] - eta) + log_logistic(eta - ends[k]) + gaps[k]

    def draw(self, key: Array, values: Values, eta: Array, response: Response) -> Array:
        latent = eta + jax.random.logistic(key, eta.shape)
        return jnp.sum(latent[..., None] > values[CUTPOINTS], axis=-1).astype(float)

    def guess(self, response: Response, used: Array) -> Guess:
        own = Guess.of(response.lower, used)
        return Guess(1.7 * (own.working - own.centre) / own.unit, jnp.zeros(()), jnp.ones(()))

    def ranking(self, rows: Rows) -> Array:
        return rows.response.lower

    def predict(self, values: Values, expect: Expectation) -> Array:
        """The mean of the `scores`."""
        steps, cutpoints = np.diff(self.scores), values[CUTPOINTS]
        return self.scores[0] + expect(
            lambda eta: jax.nn.sigmoid(eta[..., None] - cutpoints) @ steps
        )

    def ratio(self, left: LeftSide) -> str:
        return "odds ratio"

    def kinds(self, left: LeftSide, response: Response) -> dict[str, np.ndarray]:
        return {f"at {label_of(each)}": response.lower == k for k, each in enumerate(self.labels)}

    def one_sided(self, response: Response) -> dict[str, np.ndarray]:
        return {
            "only the lowest category": response.lower == 0,
            "only the highest category": response.lower == len(self.labels) - 1,
        }

    def checks(self, seen: Inspection) -> Iterator[Check]:
        rows = seen.batch.rows
        at = rows.response.lower[:, None] == np.arange(len(self.labels))[:, None]
        absent = ~(at & rows.used[:, None]).any(axis=-1)
        yield Check(
            absent.any(axis=1),
            lambda i: (
                f"No complete row has {seen.labels.outcome} = "
                f"{label_of(self.labels[absent[i].argmax()])}. Merge that category with the next."
            ),
        )

    def assumptions(self) -> list[Assumption]:
        return [ProportionalOdds(cutpoints=CUTPOINTS)] if len(self.labels) > 2 else []
