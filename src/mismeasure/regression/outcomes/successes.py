"""Successes in a number of trials, each with the chance 1 / (1 + exp(−η))."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln, logit

from mismeasure.formulas.responses import LeftSide
from mismeasure.laws import Numbers, Response, log_logistic
from mismeasure.posterior.parameters import Values
from mismeasure.regression import quadrature
from mismeasure.regression.assumptions.base import Assumption
from mismeasure.regression.assumptions.outcome import BinomialDispersion
from mismeasure.regression.least_squares import Guess
from mismeasure.regression.outcomes.base import Expectation, Outcome
from mismeasure.regression.quadrature import Rule
from mismeasure.tables.table import Table


@dataclasses.dataclass(frozen=True)
class Successes(Outcome):
    """A row's trials share its true values."""

    name = "binomial"

    def read(self, left: LeftSide, table: Table) -> Response:
        successes, trials = (left.parts[role].numbers(table) for role in ("successes", "trials"))
        table.reject(
            (successes < 0) | (successes > trials) | (successes % 1 + trials % 1 > 0),
            lambda row: (
                f"{left.text} has {successes[row]:g} successes in {trials[row]:g} trials. Both "
                "must be counts, and the second is the number of trials, not of failures."
            ),
        )
        return Response(table.xp.where(trials > 0, successes, np.nan), trials=trials)

    def log_density(self, values: Values, response: Response, eta: Array) -> Array:
        return response.lower * eta + response.trials * log_logistic(-eta)

    def log_constant(self, response: Response) -> Array:
        successes, trials = response.lower, response.trials
        return gammaln(trials + 1) - gammaln(successes + 1) - gammaln(trials - successes + 1)

    def rules(self, straight: bool) -> tuple[Rule, ...]:
        return quadrature.CENTRED_RULES

    def draw(self, key: Array, values: Values, eta: Array, response: Response) -> Array:
        return jax.random.binomial(key, response.trials, jax.nn.sigmoid(eta))

    def guess(self, response: Response, used: Array) -> Guess:
        share = (jnp.sum(used * response.lower) + 0.5) / (jnp.sum(used * response.trials) + 1)
        working = logit((response.lower + share) / (response.trials + 1))
        return Guess(working, logit(share), jnp.ones(()))

    def predict(self, values: Values, expect: Expectation) -> Array:
        return expect(jax.nn.sigmoid)

    def ratio(self, left: LeftSide) -> str:
        return "odds ratio"

    @property
    def needs_sandwich(self) -> bool:
        return True

    def one_sided(self, response: Response) -> dict[str, np.ndarray]:
        return {"no events": response.lower == 0, "only events": response.lower == response.trials}

    def is_constant(self, response: Response, used: Numbers) -> Numbers:
        ends = response.lower == 0, response.lower == response.trials
        return (ends[0] | ~used).all(axis=1) | (ends[1] | ~used).all(axis=1)

    def assumptions(self) -> list[Assumption]:
        return [BinomialDispersion()]
