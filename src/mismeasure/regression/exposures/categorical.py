"""A binary true value: logit P(x = 1 given z) = αᵀz."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from mismeasure.laws import Numbers, Response, log_logistic
from mismeasure.posterior.parameters import Parameters, Slot, Starts, Values
from mismeasure.regression.dataset import Dataset, combine, mean_over
from mismeasure.regression.least_squares import regress
from mismeasure.regression.outcomes.binomial import Binomial
from mismeasure.regression.parts import Design, Labels, Part


@dataclasses.dataclass(frozen=True)
class Categorical(Part):
    term: int
    design: Design

    @property
    def slot(self) -> Slot:
        return Slot("prevalence", self.term)

    def parameters(self, labels: Labels) -> dict[Slot, Parameters]:
        name = labels.terms[self.term]
        names = [f"exposure[{name}, {labels.columns[c]}]" for c in self.design.columns]
        return {self.slot: Parameters(names, group="coefficients")}

    def log_density(self, values: Values, columns: Array, category: Numbers) -> Array:
        log_odds = combine(values[self.slot], self.design.columns, columns)
        return log_logistic(log_odds) - (1 - category) * log_odds  # so both share one log

    def starts(self, dataset: Dataset) -> tuple[Starts, Array]:
        """Also a guess at each row's true value."""
        rows, limits = dataset.rows, dataset.priors.limits[self.slot]
        assert rows.categories is not None
        reading, truth, *_ = rows.categories
        best = jnp.where(jnp.isnan(truth), reading, truth)
        seen = rows.used & ~jnp.isnan(best)
        best = jnp.where(seen, best, mean_over(seen, best))
        guess = Binomial().guess(Response(best), seen)
        fit = regress(limits, self.design.of(rows.columns), seen, guess, self.design.levels)
        return {self.slot: fit.start}, best
