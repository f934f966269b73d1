"""A count with mean and variance exp(η)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from mismeasure.formulas.responses import LeftSide
from mismeasure.laws import Numbers, Response
from mismeasure.posterior.parameters import Values
from mismeasure.regression import quadrature
from mismeasure.regression.assumptions.base import Assumption
from mismeasure.regression.assumptions.outcome import Dispersion, Zeros
from mismeasure.regression.least_squares import Guess
from mismeasure.regression.outcomes.base import Expectation, Likelihood, Outcome
from mismeasure.regression.quadrature import Rule
from mismeasure.tables.table import Table


@dataclasses.dataclass(frozen=True)
class Counts(Outcome):
    """A Poisson count given its mean, on the log of which η acts."""

    def read(self, left: LeftSide, table: Table) -> Response:
        counts = left.parts["value"].numbers(table)
        table.reject(
            (counts < 0) | (counts % 1 > 0),
            lambda row: f"{left.text} is {counts[row]:g}. A {self.name} outcome must be a count.",
        )
        return Response(counts)

    def log_constant(self, response: Response) -> Array:
        return -gammaln(response.lower + 1)

    def draw(self, key: Array, values: Values, eta: Array, response: Response) -> Array:
        key = jax.random.wrap_key_data(jax.random.key_data(key), impl="threefry2x32")  # or it fails
        return jax.random.poisson(key, jnp.exp(eta)).astype(float)

    def guess(self, response: Response, used: Array) -> Guess:
        centre = jnp.log((jnp.sum(used * response.lower) + 0.5) / jnp.sum(used))
        return Guess(jnp.log(response.lower + 0.5), centre, jnp.ones(()))

    def predict(self, values: Values, expect: Expectation) -> Array:
        return expect(jnp.exp)

    def ratio(self, left: LeftSide) -> str:
        return "rate ratio"

    def one_sided(self, response: Response) -> dict[str, np.ndarray]:
        return {"no events": response.lower == 0}


class Poisson(Counts):
    name = "poisson"

    def log_density(self, values: Values, response: Response, eta: Array) -> Array:
        return response.lower * eta - jnp.exp(eta)

    def rules(self, straight: bool) -> tuple[Rule, ...]:
        return quadrature.POISSON_RULES if straight else super().rules(straight)

    def marginal(
        self, values: Values, response: Response, mean: Array, sd: Array, rule: Rule, share: Numbers
    ) -> Likelihood | None:
        log, factor = quadrature.poisson_normal(response.lower, jnp.exp(mean), sd, rule)
        return Likelihood(response.lower * mean + log, factor)

    @property
    def needs_sandwich(self) -> bool:
        return True

    def assumptions(self) -> list[Assumption]:
        return [Dispersion(), Zeros()]
