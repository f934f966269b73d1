"""Find a density's mode, and the Gaussian that matches its curvature there."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from mismeasure.engine import linalg
from mismeasure.engine.base import Model, PyTree, Status
from mismeasure.engine.batching import map_within_memory

MOST_STEPS = 60
LONGEST_STEP = 3.0
FLAT_SD = 20.0  # coordinates are of size 1, so a density this wide has levelled off
MOST_FOR_DIFFERENCES = 16

Loss = Callable[[Array], Array]
# From a position and the last root, to the value, gradient and Hessian.
Derivatives = Callable[[Array, Array], tuple[Array, ...]]


class Mode(NamedTuple):
    position: Array
    root: Array  # the inverse of the negative Hessian is root @ root.T; a vector is a diagonal
    log_density: Array
    converged: Array
    status: Array  # OK even when not converged, as at a kink, since a sampler may still start here
    origins: Array | None = None  # feasible points for the chains to start at, in turn

    @property
    def sds(self) -> Array:
        return self.root if self.root.ndim == 1 else jnp.linalg.norm(self.root, axis=1)

    def scattered(self, key: Array, chains: int) -> Array:
        """Where chains start."""
        if self.origins is not None:
            return self.origins[np.arange(chains) % len(self.origins)]
        noise = jax.random.normal(key, (chains, len(self.position)))
        shifts = noise @ self.root.T if self.root.ndim == 2 else noise * self.root
        return self.position + jnp.clip(shifts, -2, 2)


def find_mode(model: Model, data: PyTree, exact: bool = False) -> tuple[Mode, Array]:
    """The mode, and the model's parameters where each coordinate is 2 SDs either side of it.

    Unless it must be `exact`, a small model's derivatives are finite differences. They cost about
    as much to run, and a quarter as much to compile.
    """
    start, work = model.start(data), model.work(data)

    def loss(position: Array) -> Array:
        return -model.log_density(position, data)

    if (known := model.known_mode(data)) is not None:
        mode = known
    elif exact or len(start) > MOST_FOR_DIFFERENCES:
        mode = minimise(loss, by_autodiff(loss, work), start)
    else:
        mode = minimise(loss, _by_differences(loss, work), start, tolerance=5e-4)
    if model.is_proper(data):
        lost = mode.status == Status.NO_MODE
        root = jnp.where(lost, 0.1 * jnp.eye(len(start)), mode.root)
        mode = mode._replace(root=root, status=jnp.where(lost, Status.OK, mode.status))
    reach = 2 * (mode.root / jnp.linalg.norm(mode.root, axis=1, keepdims=True)) @ mode.root.T
    reach /= jnp.maximum(1, jnp.abs(reach).max(axis=1, keepdims=True) / LONGEST_STEP)
    probes = mode.position + jnp.concatenate([reach, -reach])
    return mode, jax.vmap(lambda position: model.report(position, data))(probes)


def stay_at_start(model: Model, data: PyTree) -> tuple[Mode, Array]:
    """In place of `find_mode`, for models too large or too hierarchical for a mode to help."""
    if (mode := model.known_mode(data)) is None:
        start = model.start(data)
        value = model.log_density(start, data)
        mode = Mode(start, jnp.full_like(start, 0.1), value, jnp.array(False), jnp.array(0))
    status = jnp.where(jnp.isfinite(mode.log_density), Status.OK, Status.NOT_FINITE)
    return mode._replace(root=mode.sds, status=status), model.report(mode.position, data)[None]


def minimise(
    loss: Loss,
    derivatives: Derivatives,
    start: Array,
    tolerance: float = 1e-6,
    skip: Array | bool = False,
) -> Mode:
    """Newton's method with Optax's line search.

    It stops on the size of the step, not of the gain: under separation the gain vanishes while
    the steps go on for ever. `skip` takes the place of a branch, which `vmap` would run anyway.
    """
    # The slack lets steps through that differ from the last only by rounding or quadrature error.
    line_search = optax.scale_by_backtracking_linesearch(30, decrease_factor=0.5, atol=1e-4)

    def step(carry: tuple[Mode, Array, Array]) -> tuple[Mode, Array, Array]:
        last, position, count = carry
        value, gradient, hessian = derivatives(position, last.root)
        root, curved = _inverse_root(hessian)
        white = root.T @ gradient
        move = -root @ white
        length, widest = jnp.max(jnp.abs(move)), jnp.max(jnp.linalg.norm(root, axis=1))
        move, _ = line_search.update(
            move * jnp.minimum(1, LONGEST_STEP / length),
            line_search.init(position),
            position,
            value=value,
            grad=gradient,
            value_fn=loss,
        )
        converged = (
            curved & (length < tolerance) & (white @ white < 0.01) & (widest < 1 / tolerance)
        )
        status = jnp.where(converged | (widest < FLAT_SD), Status.OK, Status.NO_MODE)
        status = jnp.where(jnp.isfinite(value) | (count > 0), status, Status.NOT_FINITE)
        return Mode(position, root, -value, converged, status), position + move, count + 1

    def unfinished(carry: tuple[Mode, Array, Array]) -> Array:
        mode, position, count = carry
        return ~mode.converged & (count < MOST_STEPS) & jnp.isfinite(position).all()

    nothing = Mode(start, 0.1 * jnp.eye(len(start)), jnp.zeros(()), jnp.asarray(skip), jnp.array(0))
    return jax.lax.while_loop(unfinished, step, (nothing, start, jnp.array(0)))[0]


def by_autodiff(loss: Loss, work: int) -> Derivatives:
    def derivatives(position: Array, _: Array) -> tuple[Array, ...]:
        (value, gradient), along = jax.linearize(jax.value_and_grad(loss), position)
        hessian = map_within_memory(lambda way: along(way)[1], jnp.eye(len(position)), work)
        return value, gradient, hessian

    return derivatives


def _by_differences(loss: Loss, work: int) -> Derivatives:
    """Central differences along the axes of the last root, where the loss is nearly round."""

    def derivatives(position: Array, root: Array) -> tuple[Array, ...]:
        size = len(position)
        axes = root * jnp.minimum(0.02, 0.02 / jnp.abs(root).max(axis=0))
        first, second = np.array([*itertools.combinations_with_replacement(range(size), 2)]).T
        ways = np.maximum(np.eye(size)[first], np.eye(size)[second])
        points = position + np.vstack([np.zeros(size), ways, -ways]) @ axes.T
        values = map_within_memory(loss, points, work)
        ahead, behind = (values[1:] - values[0]).reshape(2, -1)
        place = np.zeros((size, size), int)
        place[first, second] = place[second, first] = np.arange(len(ways))
        bends, own = (ahead + behind)[place], (ahead + behind)[np.diag(place)]
        hessian = jnp.where(np.eye(size, dtype=bool), bends, (bends - own - own[:, None]) / 2)
        back = linalg.inverse(axes)
        return values[0], (ahead - behind)[np.diag(place)] @ back / 2, back.T @ hessian @ back

    return derivatives


def _inverse_root(hessian: Array) -> tuple[Array, Array]:
    """A root of the inverse, with negative curvature flipped, and whether none needed flipping."""
    scale = jnp.maximum(jnp.abs(jnp.diag(hessian)), 1e-100) ** -0.5
    values, vectors = linalg.eigh(scale[:, None] * hessian * scale)
    root = (vectors * jnp.maximum(jnp.abs(values), 1e-12) ** -0.5) @ vectors.T
    return scale[:, None] * root, values[0] > 1e-11
