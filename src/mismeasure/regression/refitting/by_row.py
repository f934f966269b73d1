"""A family whose rows are independent, and whose likelihood has few inputs a row."""

import dataclasses
from collections.abc import Iterable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.engine import linalg
from mismeasure.posterior.parameters import POSITIVE, Values
from mismeasure.regression.dataset import Rows
from mismeasure.regression.least_squares import mean_root
from mismeasure.regression.parts import COEFFICIENTS
from mismeasure.regression.preparation import unit_values
from mismeasure.regression.refitting.base import Refitter, Solution, partial_derivative
from mismeasure.regression.structure import Structure


@dataclasses.dataclass(frozen=True)
class ByRow(Refitter):
    """Its coordinates are whitened coefficients, and then the outcome's own parameters."""

    whitener: Array
    unit: Array

    @classmethod
    def around(cls, structure: Structure, rows: Rows, design: Array) -> Self:
        outcome, size = structure.outcome, len(design)
        guess = outcome.guess(rows.response, rows.mass)
        working = guess.working
        if rows.offset is not None:
            working -= rows.offset / outcome.per_location(unit_values(structure))
        root = mean_root(jnp.vstack([design, working]), rows.mass)
        own = [
            jnp.log(start.value) if structure.slots[slot].domain == POSITIVE else start.value
            for slot, start in outcome.starts(guess, root[size, size]).items()
        ]
        start = jnp.concatenate([root[:size, size] / guess.unit, *own])
        return cls(structure, rows, start, linalg.invert_triangle(root[:size, :size]), guess.unit)

    def whiten(self, design: Array) -> Array:
        return jnp.where(self.rows.used, self.unit * self.whitener.T @ design, 0)

    def _own_values(self, own: Iterable[Array]) -> Values:
        """The outcome's own parameters from their coordinates, which are logs of positive ones."""
        values, own = {}, iter(own)
        for slot in self.structure.outcome_slots[1:]:
            names, domain, *_ = self.structure.slots[slot]
            vector = jnp.stack([next(own) for _ in names])
            values[slot] = jnp.exp(vector) if domain == POSITIVE else vector
        return values

    def values(self, position: Array) -> Values:
        size = len(self.whitener)
        values = self._own_values(position[size:])
        scale = self.structure.outcome.per_location(values) * self.unit
        return values | {COEFFICIENTS: scale * self.whitener @ position[:size]}

    def loss(self, white: Array, position: Array) -> Array:
        return self._row_losses(*self._inputs(white, position)).sum()

    def _row_losses(self, location: Array, *own: Array) -> Array:
        outcome, values, rows = self.structure.outcome, self._own_values(own), self.rows
        eta = outcome.per_location(values) * location + (0 if rows.offset is None else rows.offset)
        return -jnp.where(
            rows.used, rows.multiplicity * outcome.log_density(values, rows.response, eta), 0
        )

    def _inputs(self, white: Array, position: Array) -> list[Array]:
        return [position[: len(white)] @ white, *position[len(white) :]]

    def _bases(self, white: Array) -> list[Array]:
        """How each input changes with the coordinates."""
        return [white, *[jnp.ones_like(white[:1])] * (len(self.start) - len(white))]

    def scores(self, white: Array, position: Array) -> Array:
        inputs = self._inputs(white, position)
        bases = enumerate(self._bases(white))
        return -jnp.vstack(
            [basis * partial_derivative(self._row_losses, i)(*inputs) for i, basis in bases]
        )

    def derivatives(self, white: Array, position: Array) -> tuple[Array, Array]:
        """With few inputs a row, they cost little at any size."""
        inputs, bases = self._inputs(white, position), list(enumerate(self._bases(white)))
        gradients = [a @ partial_derivative(self._row_losses, i)(*inputs) for i, a in bases]
        blocks = [
            [
                _cross(
                    a, partial_derivative(partial_derivative(self._row_losses, i), k)(*inputs), b
                )
                for k, b in bases
            ]
            for i, a in bases
        ]
        return jnp.concatenate(gradients), jnp.block(blocks)

    def solve(
        self, white: Array, start: Array, known: Array | bool = False, tolerance: float = 1e-6
    ) -> Solution:
        if self.structure.is_linear:
            return self._least_squares(white)
        return super().solve(white, start, known, tolerance)

    def solve_nearby(self, white: Array, start: Array) -> Solution:
        if self.structure.is_linear:
            return self._least_squares(white)
        return super().solve_nearby(white, start)

    def _least_squares(self, white: Array) -> Solution:
        """With the residual variance on n − p degrees of freedom, as R's lm has it."""
        response = self.rows.response.lower - (0 if self.rows.offset is None else self.rows.offset)
        weighted = white * self.rows.multiplicity
        inverse = linalg.invert_positive(weighted @ white.T)
        coefficients = inverse @ (weighted @ response)
        variance = jnp.sum(self.rows.mass * (response - coefficients @ white) ** 2) / self.df
        covariance = jax.scipy.linalg.block_diag(variance * inverse, 1 / (2 * self.df))
        return Solution(jnp.append(coefficients, jnp.log(variance) / 2), covariance, variance > 0)


def _cross(left: Array, weights: Array, right: Array) -> Array:
    """left @ diag(weights) @ right.T. XLA's matrix product is slow where the result is tiny."""
    if len(left) * len(right) > 25:
        return (left * weights) @ right.T
    return jnp.stack([right @ (row * weights) for row in left])
