"""A binary outcome: P(y = 1) = 1 / (1 + exp(−η))."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logit

from mismeasure.formulas.responses import LeftSide
from mismeasure.laws import Numbers, Response, log_logistic
from mismeasure.posterior.parameters import Values
from mismeasure.regression import quadrature
from mismeasure.regression.least_squares import Guess
from mismeasure.regression.outcomes.base import Expectation, Likelihood, Outcome
from mismeasure.regression.outcomes.successes import Successes
from mismeasure.regression.quadrature import Rule
from mismeasure.tables.table import Table


@dataclasses.dataclass(frozen=True)
class Binomial(Outcome):
    name = "binomial"
    is_binary = True

    def configured(self, left: LeftSide, effects: str) -> Outcome:  # type: ignore[override]
        if left.kind == "Binomial":
            return Successes().configured(dataclasses.replace(left, kind="plain"), effects)
        return super().configured(left, effects)

    def read(self, left: LeftSide, table: Table) -> Response:
        return Response(left.parts["value"].flags(table, "a binomial outcome"))

    def log_density(self, values: Values, response: Response, eta: Array) -> Array:
        return log_logistic((2 * response.lower - 1) * eta)

    def rules(self, straight: bool) -> tuple[Rule, ...]:
        return quadrature.FIXED_RULES  # its log is never steeper than linear

    def marginal(
        self, values: Values, response: Response, mean: Array, sd: Array, rule: Rule, share: Numbers
    ) -> Likelihood:
        signed = (2 * response.lower - 1) * mean
        return Likelihood(*quadrature.logistic_normal(signed, sd, rule.order))

    def draw(self, key: Array, values: Values, eta: Array, response: Response) -> Array:
        return jax.random.bernoulli(key, jax.nn.sigmoid(eta)).astype(float)

    def guess(self, response: Response, used: Array) -> Guess:
        share = (jnp.sum(used * response.lower) + 0.5) / (jnp.sum(used) + 1)
        return Guess(logit(share) + 4 * (response.lower - share), logit(share), jnp.ones(()))

    def predict(self, values: Values, expect: Expectation) -> Array:
        return expect(jax.nn.sigmoid)

    def ratio(self, left: LeftSide) -> str:
        return "odds ratio"

    def kinds(self, left: LeftSide, response: Response) -> dict[str, np.ndarray]:
        return {"with outcome 1": response.lower == 1}

    def one_sided(self, response: Response) -> dict[str, np.ndarray]:
        return {"no events": response.lower == 0, "only events": response.lower == 1}
