"""Newton's method on designs that resemble a first one, in coordinates that suit that one."""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.engine import linalg
from mismeasure.engine.base import Status
from mismeasure.engine.mode import minimise
from mismeasure.posterior.parameters import Values
from mismeasure.regression.dataset import Rows
from mismeasure.regression.structure import Structure


class Solution(NamedTuple):
    """In a `Refitter`'s own coordinates, where the coefficients come first."""

    position: Array
    covariance: Array
    converged: Array


@dataclasses.dataclass(frozen=True)
class Refitter(abc.ABC):
    structure: Structure
    rows: Rows
    start: Array

    @abc.abstractmethod
    def whiten(self, design: Array) -> Array:
        """The design as the other methods take it."""

    @abc.abstractmethod
    def values(self, position: Array) -> Values:
        """The outcome model's parameters, in the order of its slots."""

    @abc.abstractmethod
    def loss(self, white: Array, position: Array) -> Array: ...

    @abc.abstractmethod
    def derivatives(self, white: Array, position: Array) -> tuple[Array, Array]:
        """The loss's gradient and Hessian."""

    @abc.abstractmethod
    def scores(self, white: Array, position: Array) -> Array:
        """Each unit's gradient of the log-likelihood, weighted: (coordinate, row)."""

    @property
    def df(self) -> Array:
        return self.rows.total - len(self.structure.coefficients)

    def with_outcome(self, outcome: Array) -> Self:
        response = self.rows.response._replace(lower=outcome)
        return dataclasses.replace(self, rows=self.rows._replace(response=response))

    def in_row_order(self, white: Array) -> Array:
        return white

    def report(self, position: Array) -> Array:
        values = self.values(position)
        return jnp.concatenate([values[slot] for slot in self.structure.slots])

    def audit(self, white: Array, solution: Solution) -> Array:
        return jnp.where(solution.converged, Status.OK, Status.NO_MODE)

    def working(self, values: Values, eta: Array) -> tuple[Array, Array]:
        """The log-likelihood's slope in each row's η, and its curvature there."""
        slope = partial_derivative(self.structure.outcome.log_density, 2)
        arguments = values, self.rows.response, eta
        return slope(*arguments), -partial_derivative(slope, 2)(*arguments)

    def solve(
        self, white: Array, start: Array, known: Array | bool = False, tolerance: float = 1e-6
    ) -> Solution:
        """Where the answer is `known`, it returns at once with nothing."""

        def loss(position: Array) -> Array:
            return self.loss(white, position)

        mode = minimise(
            loss, lambda at, _: (loss(at), *self.derivatives(white, at)), start, tolerance, known
        )
        return Solution(mode.position, mode.root @ mode.root.T, mode.converged)

    def solve_nearby(self, white: Array, start: Array) -> Solution:
        """From a close start: Newton's steps with no line search, and `solve` only if they fail."""

        def step(carry: tuple[Solution, Array]) -> tuple[Solution, Array]:
            (position, _, _), count = carry
            gradient, hessian = self.derivatives(white, position)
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


def partial_derivative(function: Callable[..., Array], index: int) -> Callable[..., Array]:
    """The derivative of an elementwise function by one of its arguments."""

    def derivative(*inputs: Array) -> Array:
        def along(value: Array) -> Array:
            return function(*inputs[:index], value, *inputs[index + 1 :])

        return jax.jvp(along, (inputs[index],), (jnp.ones_like(inputs[index]),))[1]

    return derivative
