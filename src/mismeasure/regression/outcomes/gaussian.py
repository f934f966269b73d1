"""y, or log t, is η + σ·ε with ε standard normal."""

from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

from mismeasure import laws
from mismeasure.laws import Numbers, Response
from mismeasure.posterior.parameters import Values
from mismeasure.regression.least_squares import dependent
from mismeasure.regression.outcomes.base import Likelihood
from mismeasure.regression.outcomes.location_scale import LocationScale
from mismeasure.regression.parts import Check, Inspection, log_normal
from mismeasure.regression.quadrature import Rule


class _Normal(LocationScale):
    law = laws.NORMAL

    @property
    def has_closed_form(self) -> bool:
        return not self.truncated  # the chance of entering divides inside the integral

    def marginal(
        self, values: Values, response: Response, mean: Array, sd: Array, rule: Rule, share: Numbers
    ) -> Likelihood | None:
        variance = self.sigma(values) ** 2 + sd**2
        if self.truncated:
            return None
        if not any(self.censoring):
            return Likelihood(log_normal(response.lower - mean, variance, share))
        return Likelihood(
            laws.censored_log_likelihood(
                self.law, self.censoring, response, mean, jnp.sqrt(variance)
            )
        )


class Gaussian(_Normal):
    name = "gaussian"
    alternatives = "family='lognormal' or 'logistic'"

    @property
    def is_linear(self) -> bool:
        return not any(self.censoring) and not self.truncated

    def checks(self, seen: Inspection) -> Iterator[Check]:
        yield from super().checks(seen)
        if self.is_linear:
            xp, rows = seen.design.__array_namespace__(), seen.batch.rows
            response = rows.response.lower - (0 if rows.offset is None else rows.offset)
            yield Check(
                dependent(xp.concatenate([seen.design, response[:, None]], 1), rows.used)[:, -1],
                lambda _: (
                    f"The outcome {seen.labels.outcome} is an exact linear function of the terms. "
                    "Remove the term that repeats it."
                ),
            )


class LogNormal(_Normal):
    name = "lognormal"
    alternatives = "family='weibull' or 'loglogistic'"
    is_positive = True
