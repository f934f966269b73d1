"""Cox's partial likelihood, with Efron's ties and R's weights for them."""

import dataclasses
from typing import Self

import jax.numpy as jnp
from jax import Array

from mismeasure import laws
from mismeasure.engine import linalg
from mismeasure.posterior.parameters import Values
from mismeasure.regression.dataset import Rows, mean_over
from mismeasure.regression.least_squares import mean_root
from mismeasure.regression.parts import COEFFICIENTS
from mismeasure.regression.refitting.base import Refitter
from mismeasure.regression.risk_sets import Hazards, RiskSets
from mismeasure.regression.structure import Structure


@dataclasses.dataclass(frozen=True)
class Partial(Refitter):
    """A whitened design is centred, and has its rows in the order of the risk sets."""

    sets: RiskSets
    means: Array
    whitener: Array

    @classmethod
    def around(cls, structure: Structure, rows: Rows, design: Array) -> Self:
        means = mean_over(rows.mass, design)[:, None]
        whitener = linalg.invert_triangle(mean_root(design - means, rows.mass))
        return cls(structure, rows, jnp.zeros(len(design)), RiskSets.of(rows), means, whitener)

    def whiten(self, design: Array) -> Array:
        white = jnp.where(self.rows.used, self.whitener.T @ (design - self.means), 0)
        return white[:, self.sets.order]

    def in_row_order(self, white: Array) -> Array:
        return self.sets.by_row(white)

    def values(self, position: Array) -> Values:
        return {COEFFICIENTS: self.whitener @ position}

    def _eta(self, white: Array, position: Array) -> Array:
        if (offset := self.rows.offset) is None:
            return position @ white
        return position @ white + (offset - mean_over(self.rows.used, offset))[self.sets.order]

    def hazards(self, white: Array, position: Array) -> Hazards:
        return Hazards.of(self.sets, self.rows, self._eta(white, position))

    def loss(self, white: Array, position: Array) -> Array:
        own = self.hazards(white, position)
        return own.share @ laws.log(own.total) - (own.weight * own.sets.event) @ self._eta(
            white, position
        )

    def derivatives(self, white: Array, position: Array) -> tuple[Array, Array]:
        own = self.hazards(white, position)
        return -white @ own.residuals, own.information(white, own.means(white))

    def scores(self, white: Array, position: Array) -> Array:
        return self.sets.by_row(self.hazards(white, position).scores(white))

    def working(self, values: Values, eta: Array) -> tuple[Array, Array]:
        """As a Poisson count at each row's cumulative hazard."""
        centred = eta - mean_over(self.rows.used, eta)
        own = Hazards.of(self.sets, self.rows, centred[self.sets.order])
        return self.sets.by_row(own.residuals), self.sets.by_row(own.expected)
