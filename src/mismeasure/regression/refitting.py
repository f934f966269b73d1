"""Ordinary regression on a design taken as exact: the step that the simpler methods repeat."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.engine import linalg
from mismeasure.engine.mode import minimise
from mismeasure.posterior.parameters import POSITIVE, Values
from mismeasure.regression.dataset import Dataset, Rows
from mismeasure.regression.least_squares import mean_root
from mismeasure.regression.preparation import unit_values
from mismeasure.regression.structure import Structure


class Solution(NamedTuple):
    """In a `Refitter`'s own coordinates: whitened coefficients, then the outcome's parameters."""

    position: Array
    covariance: Array
    converged: Array


class Refitter(NamedTuple):
    """Fits designs that resemble a first one, in the coordinates that whiten that one."""

    structure: Structure
    rows: Rows
    whitener: Array
    unit: Array
    start: Array

    @classmethod
    def around(cls, structure: Structure, rows: Rows, design: Array) -> Self:
        outcome, size = structure.outcome, len(design)
        guess = outcome.guess(rows.response, rows.used)
        working = guess.working
        if rows.offset is not None:
            working -= rows.offset / outcome.per_location(unit_values(structure))
        root = mean_root(jnp.vstack([design, working]), rows.used)
        own = [
            jnp.log(start.value) if structure.slots[slot].domain == POSITIVE else start.value
            for slot, start in outcome.starts(guess, root[size, size]).items()
        ]
        start = jnp.concatenate([root[:size, size] / guess.unit, *own])
        return cls(structure, rows, linalg.invert_triangle(root[:size, :size]), guess.unit, start)

    @property
    def df(self) -> Array:
        return jnp.sum(self.rows.used) - len(self.whitener)

    def whiten(self, design: Array) -> Array:
        return jnp.where(self.rows.used, self.unit * self.whitener.T @ design, 0)

    def values(self, own: Iterable[Array]) -> Values:
        """The outcome's own parameters from their coordinates, which are logs of positive ones."""
        values, own = {}, iter(own)
        for slot in self.structure.outcome_slots[1:]:
            names, domain, *_ = self.structure.slots[slot]
            vector = jnp.stack([next(own) for _ in names])
            values[slot] = jnp.exp(vector) if domain == POSITIVE else vector
        return values

    def report(self, position: Array) -> Array:
        size = len(self.whitener)
        values = self.values(position[size:])
        scale = self.structure.outcome.per_location(values) * self.unit
        return jnp.concatenate([scale * self.whitener @ position[:size], *values.values()])

    def _row_losses(self, location: Array, *own: Array) -> Array:
        outcome, values, rows = self.structure.outcome, self.values(own), self.rows
        eta = outcome.per_location(values) * location + (0 if rows.offset is None else rows.offset)
        return -jnp.where(rows.used, outcome.log_density(values, rows.response, eta), 0)

    def _inputs(self, white: Array, position: Array) -> list[Array]:
        return [position[: len(white)] @ white, *position[len(white) :]]

    def _bases(self, white: Array) -> list[Array]:
        """How each input changes with the coordinates."""
        return [white, *[jnp.ones_like(white[:1])] * (len(self.start) - len(white))]

    def scores(self, white: Array, position: Array) -> Array:
        """Each row's gradient of the log-likelihood, (coordinate, row)."""
        inputs = self._inputs(white, position)
        bases = enumerate(self._bases(white))
        return -jnp.vstack(
            [basis * partial_derivative(self._row_losses, i)(*inputs) for i, basis in bases]
        )

    def _derivatives(self, white: Array, position: Array) -> tuple[Array, Array]:
        """The loss's gradient and Hessian. With few inputs a row, they cost little at any size."""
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
        """Where the answer is `known`, it returns at once with nothing."""
        if self.structure.outcome.is_linear:
            return self._least_squares(white)

        def loss(position: Array) -> Array:
            return self._row_losses(*self._inputs(white, position)).sum()

        mode = minimise(
            loss, lambda at, _: (loss(at), *self._derivatives(white, at)), start, tolerance, known
        )
        return Solution(mode.position, mode.root @ mode.root.T, mode.converged)

    def solve_nearby(self, white: Array, start: Array) -> Solution:
        """From a close start: Newton's steps with no line search, and `solve` only if they fail."""
        if self.structure.outcome.is_linear:
            return self._least_squares(white)

        def step(carry: tuple[Solution, Array]) -> tuple[Solution, Array]:
            (position, _, _), count = carry
            gradient, hessian = self._derivatives(white, position)
            covariance = linalg.invert_positive(hessian)
            move = -covariance @ gradient
            # Convergence is quadratic, so after a step of a tenth of an SD the error is negligible.
            small = (jnp.abs(move @ gradient) < 0.01) & (jnp.abs(move).max() < 0.02)
            return Solution(
                position + move, covariance, small & (jnp.diag(covariance) > 0).all()
            ), count + 1

        first = Solution(start, jnp.eye(len(start)), jnp.array(False)), jnp.array(0)
        quick, _ = jax.lax.while_loop(
            lambda carry: ~carry[0].converged & (carry[1] < 6), step, first
        )
        careful = self.solve(white, self.start, known=quick.converged)
        return jax.tree.map(lambda a, b: jnp.where(quick.converged, a, b), quick, careful)

    def _least_squares(self, white: Array) -> Solution:
        """With the residual variance on n − p degrees of freedom, as R's lm has it."""
        response = self.rows.response.lower - (0 if self.rows.offset is None else self.rows.offset)
        inverse = linalg.invert_positive(white @ white.T)
        coefficients = inverse @ (white @ response)
        variance = jnp.sum(self.rows.used * (response - coefficients @ white) ** 2) / self.df
        covariance = jax.scipy.linalg.block_diag(variance * inverse, 1 / (2 * self.df))
        return Solution(jnp.append(coefficients, jnp.log(variance) / 2), covariance, variance > 0)


def _cross(left: Array, weights: Array, right: Array) -> Array:
    """left @ diag(weights) @ right.T. XLA's matrix product is slow where the result is tiny."""
    if len(left) * len(right) > 25:
        return (left * weights) @ right.T
    return jnp.stack([right @ (row * weights) for row in left])


def partial_derivative(function: Callable[..., Array], index: int) -> Callable[..., Array]:
    """The derivative of an elementwise function by one of its arguments."""

    def derivative(*inputs: Array) -> Array:
        def along(value: Array) -> Array:
            return function(*inputs[:index], value, *inputs[index + 1 :])

        return jax.jvp(along, (inputs[index],), (jnp.ones_like(inputs[index]),))[1]

    return derivative


def recorded_design(structure: Structure, dataset: Dataset) -> Array:
    """The design with the readings, averaged, in place of the true values."""
    rows = dataset.rows.at_best_guess(validated=False)
    return structure.design(rows, [each.recorded for each in dataset.replicates])
