"""Ordinary regression on a design taken as exact: the step that the simpler methods repeat."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.engine import linalg
from mismeasure.engine.base import Status
from mismeasure.engine.mode import minimise
from mismeasure.regression.estimators import wald
from mismeasure.regression.estimators.base import (
    Estimates,
    Method,
    Settings,
    from_points,
    over_rows,
    refuse_fixed_outcome,
)
from mismeasure.regression.outcomes.families import Family
from mismeasure.regression.preparation import Sample
from mismeasure.regression.structure import Rows, Structure, design_at


class Solution(NamedTuple):
    """In a `Refitter`'s own coordinates: whitened coefficients, then the log scale if any."""

    position: Array
    covariance: Array
    converged: Array


class Refitter(NamedTuple):
    """Fits designs that resemble a first one, in the coordinates that whiten that one."""

    family: Family
    rows: Rows
    whitener: Array
    unit: Array
    start: Array

    @classmethod
    def around(cls, family: Family, rows: Rows, design: Array) -> Self:
        guess, size = family.guess(rows.response, rows.used), len(design)
        working = guess.working
        if rows.offset is not None:
            working -= rows.offset / family.per_location(jnp.ones(()))
        root = linalg.triangle(jnp.where(rows.used, jnp.vstack([design, working]), 0).T)
        root /= jnp.sqrt(jnp.sum(rows.used))
        start = root[:size, size] / guess.unit
        if family.scale_name:
            log_sigma = jnp.log(jnp.maximum(root[size, size], guess.unit / 2))
            start = jnp.append(start, -log_sigma if family.scale_name == "shape" else log_sigma)
        return cls(family, rows, linalg.invert_triangle(root[:size, :size]), guess.unit, start)

    @property
    def df(self) -> Array:
        return jnp.sum(self.rows.used) - len(self.whitener)

    def whiten(self, design: Array) -> Array:
        return jnp.where(self.rows.used, self.unit * self.whitener.T @ design, 0)

    def report(self, position: Array) -> Array:
        size = len(self.whitener)
        scale = jnp.exp(position[size:])
        per_location = self.family.per_location(scale[0] if len(scale) else jnp.ones(()))
        return jnp.append(per_location * self.unit * self.whitener @ position[:size], scale)

    def point(self, position: Array, covariance: Array, converged: Array) -> wald.Point:
        jacobian = jax.jacfwd(self.report)(position)
        status = jnp.where(converged, Status.OK, Status.NO_MODE)
        return wald.Point(self.report(position), jacobian @ covariance @ jacobian.T, status)

    def _row_losses(self, location: Array, log_scale: Array) -> Array:
        scale = jnp.exp(log_scale)
        eta = self.family.per_location(scale) * location
        eta += 0 if self.rows.offset is None else self.rows.offset
        return -jnp.where(
            self.rows.used, self.family.log_likelihood(self.rows.response, eta, scale), 0
        )

    def _inputs(self, white: Array, position: Array) -> tuple[Array, Array]:
        log_scale = position[-1] if self.family.scale_name else jnp.zeros(())
        return position[: len(white)] @ white, log_scale

    def _bases(self, white: Array) -> list[Array]:
        """How the location, and the log scale, change with the coordinates."""
        return [white, jnp.ones_like(white[:1])] if self.family.scale_name else [white]

    def scores(self, white: Array, position: Array) -> Array:
        """Each row's gradient of the log-likelihood, (coordinate, row)."""
        inputs = self._inputs(white, position)
        bases = enumerate(self._bases(white))
        return -jnp.vstack([basis * _partial(self._row_losses, i)(*inputs) for i, basis in bases])

    def _derivatives(self, white: Array, position: Array) -> tuple[Array, Array]:
        """The loss's gradient and Hessian. With two inputs a row, they cost little at any size."""
        inputs, bases = self._inputs(white, position), list(enumerate(self._bases(white)))
        gradients = [a @ _partial(self._row_losses, i)(*inputs) for i, a in bases]
        blocks = [
            [_cross(a, _partial(_partial(self._row_losses, i), k)(*inputs), b) for k, b in bases]
            for i, a in bases
        ]
        return jnp.concatenate(gradients), jnp.block(blocks)

    def solve(self, white: Array, start: Array, known: Array | bool = False) -> Solution:
        """Where the answer is `known`, it returns at once with nothing."""
        if self.family.is_linear:
            return self._least_squares(white)

        def loss(position: Array) -> Array:
            return self._row_losses(*self._inputs(white, position)).sum()

        mode = minimise(
            loss, lambda at, _: (loss(at), *self._derivatives(white, at)), start, skip=known
        )
        return Solution(mode.position, mode.root @ mode.root.T, mode.converged)

    def solve_nearby(self, white: Array, start: Array) -> Solution:
        """From a close start: Newton's steps with no line search, and `solve` only if they fail."""
        if self.family.is_linear:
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


def _partial(function: Callable[..., Array], index: int) -> Callable[..., Array]:
    """The derivative of an elementwise function by one of its arguments."""

    def derivative(*inputs: Array) -> Array:
        def along(value: Array) -> Array:
            return function(*inputs[:index], value, *inputs[index + 1 :])

        return jax.jvp(along, (inputs[index],), (jnp.ones_like(inputs[index]),))[1]

    return derivative


def recorded_design(structure: Structure, sample: Sample) -> Array:
    """The design with the readings, averaged, in place of the true values."""
    rows = sample.rows
    if rows.misclassified is not None:
        rows = rows.given(jnp.nan_to_num(rows.misclassified.reading))
    return design_at(structure, rows, [each.recorded for each in sample.replication])


def _naive(structure: Structure, sample: Sample) -> wald.Point:
    design = recorded_design(structure, sample)
    refitter = Refitter.around(structure.family, sample.rows, design)
    point = refitter.point(*refitter.solve(refitter.whiten(design), refitter.start))
    return wald.checked(point._replace(df=refitter.df) if structure.family.is_linear else point)


def estimate(
    structure: Structure, sample: Sample, keys: np.ndarray, settings: Settings
) -> Estimates:
    refuse_fixed_outcome("naive", sample)
    points = over_rows(_naive, structure, run=settings.run, sample=sample)(sample)
    return from_points(points, structure, sample, NAIVE.roles)


NAIVE = Method("naive (error ignored)", estimate, wald.STATISTICS, ("coefficients", "scale"))
