"""A true value with categories: log P(x = k given z) / P(x = 0 given z) = αₖᵀz."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import block_diag

from mismeasure import laws
from mismeasure.laws import Response, log_logistic
from mismeasure.posterior.parameters import Limits, Parameters, Slot, Start, Starts, Values
from mismeasure.regression.dataset import Categories, Dataset, combine, mean_over
from mismeasure.regression.least_squares import regress
from mismeasure.regression.outcomes.binomial import Binomial
from mismeasure.regression.parts import Design, Labels, Part


@dataclasses.dataclass(frozen=True)
class Categorical(Part):
    term: int
    design: Design
    size: int = 2

    @property
    def slot(self) -> Slot:
        return Slot("prevalence", self.term)

    def parameters(self, labels: Labels) -> dict[Slot, Parameters]:
        name = labels.terms[self.term]
        later = [f"{name}={labels.categories[self.term, k]}" for k in range(1, self.size)]
        names = [
            f"exposure[{own}, {labels.columns[c]}]"
            for own in (later if self.size > 2 else [name])
            for c in self.design.columns
        ]
        return {self.slot: Parameters(names, group="coefficients")}

    def log_density(self, values: Values, columns: Array, category: int) -> Array:
        """The categories share one log."""
        slopes = values[self.slot].reshape(self.size - 1, -1)
        log_odds = [0.0, *(combine(own, self.design.columns, columns) for own in slopes)]
        if self.size == 2:
            return log_logistic(-log_odds[1]) + log_odds[category]
        top = jax.lax.stop_gradient(functools.reduce(jnp.maximum, log_odds))
        return log_odds[category] - top - laws.log(sum(jnp.exp(own - top) for own in log_odds))

    def starts(self, dataset: Dataset, categories: Categories) -> tuple[Starts, Array]:
        """Also a guess at each row's true value."""
        rows, limits, best = dataset.rows, dataset.priors.limits[self.slot], categories.best()
        seen, design = rows.among(rows.used & ~jnp.isnan(best)), self.design.of(rows.columns)
        best, found = jnp.where(seen > 0, best, mean_over(seen, best)), []
        for k, own in enumerate(np.arange(len(limits.kinds)).reshape(self.size - 1, -1), 1):
            guess = Binomial().guess(Response(1.0 * (best == k)), seen)
            kept = Limits(limits.lower[own], limits.upper[own], limits.kinds[own[0] : own[-1] + 1])
            found.append(regress(kept, design, seen, guess, self.design.levels).start)
        return {self.slot: _joined(found)}, best


def _joined(starts: list[Start]) -> Start:
    """Of independent blocks of one slot."""

    def join(*blocks: Array) -> Array:
        return block_diag(*blocks) if blocks[0].ndim == 2 else jnp.concatenate(blocks)

    joined = jax.tree.map(join, *(each._replace(prior=None) for each in starts))
    first = starts[0].prior
    assert first is not None
    rest = jax.tree.map(join, *(each.prior[1:] for each in starts))  # type: ignore[index]
    return joined._replace(prior=type(first)(first.family, *rest))
