"""A user's own log-density, or NumPyro model, as the engine sees it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer import init_to_sample
from numpyro.infer.util import constrain_fn, potential_energy

from mismeasure.engine import base
from mismeasure.engine.base import PyTree
from mismeasure.engine.mode import Mode
from mismeasure.engine.tracing import traced_as

Shapes = tuple[tuple[str, tuple[int, ...]], ...]
Constants = tuple[tuple[str, int | str | None], ...]  # entries of the data that may set shapes


class Warp(NamedTuple):
    """x = centre + scale·sinh((u − centre)/scale), which makes a power tail in x exponential in u.

    A coordinate whose scale is 0 stays as it is.
    """

    centre: Array
    scale: Array

    def __call__(self, position: Array) -> tuple[Array, Array]:
        """x, and the log of the Jacobian."""
        standard = self._standard(position)
        warped = jnp.where(self.scale > 0, self.centre + self.scale * jnp.sinh(standard), position)
        return warped, jnp.log(jnp.cosh(standard)).sum()

    def inverse(self, warped: Array) -> Array:
        position = self.centre + self.scale * jnp.arcsinh(self._standard(warped))
        return jnp.where(self.scale > 0, position, warped)

    def _standard(self, values: Array) -> Array:
        return (values - self.centre) * jnp.where(self.scale > 0, 1 / self.scale, 0)


class Inputs(NamedTuple):
    start: Array
    arrays: PyTree
    mode: Mode | None = None
    warp: Warp | None = None


@dataclasses.dataclass(frozen=True)
class LogDensity(base.Model):
    """It equals any that computes the same, so a copy sent to a worker compiles nothing."""

    function: Callable[..., Any] = dataclasses.field(compare=False)
    shapes: Shapes
    constants: Constants
    edition: object  # differs whenever what the function computes does
    size: int = 1

    may_lack_means = True

    def parameters(self, position: Array) -> dict[str, Array]:
        parameters, first = {}, 0
        for name, shape in self.shapes:
            parameters[name] = position[first : first + math.prod(shape)].reshape(shape)
            first += math.prod(shape)
        return parameters

    def arguments(self, data: Inputs) -> Any:
        return {**data.arrays, **dict(self.constants)} if self.constants else data.arrays

    def start(self, data: Inputs) -> Array:
        return data.start

    def known_mode(self, data: Inputs) -> Mode | None:
        if data.warp and data.mode and data.mode.origins is not None:
            return data.mode._replace(origins=jax.vmap(data.warp.inverse)(data.mode.origins))
        return data.mode

    def draw(self, key: Array, data: Inputs) -> Array:
        """A position from the prior. A bare log-density has none, so a wide Gaussian stands in."""
        return data.start + 2 * jax.random.normal(key, data.start.shape, jnp.float32)

    def evaluate(self, parameters: dict[str, Array], arguments: Any) -> Array:
        return self.function(parameters, arguments)

    def log_density(self, position: Array, data: Inputs) -> Array:
        position, log_jacobian = data.warp(position) if data.warp else (position, 0.0)
        with traced_as(self.edition):
            value = self.evaluate(self.parameters(position), self.arguments(data))
        return jnp.asarray(value, float) + log_jacobian

    def named(self, position: Array, data: Inputs) -> dict[str, Array]:
        return self.parameters(position)

    def report(self, position: Array, data: Inputs) -> Array:
        position = data.warp(position)[0] if data.warp else position
        return jnp.concatenate([jnp.ravel(each) for each in self.named(position, data).values()])

    def work(self, data: Inputs) -> int:
        return self.size


class NumPyroModel(LogDensity):
    """Sampled in NumPyro's unconstrained space, and reported with its deterministic sites."""

    def draw(self, key: Array, data: Inputs) -> Array:
        with traced_as(self.edition):
            sites = latent_sites(self.function, self.arguments(data), key, init_to_sample)
        drawn = [biject_to(site["fn"].support).inv(site["value"]) for site in sites.values()]
        return jnp.concatenate([jnp.ravel(each) for each in drawn], dtype=float)

    def evaluate(self, parameters: dict[str, Array], arguments: Any) -> Array:
        return -potential_energy(self.function, (), arguments, parameters)

    def named(self, position: Array, data: Inputs) -> dict[str, Array]:
        parameters = self.parameters(position)
        with traced_as(self.edition):
            sites = constrain_fn(
                self.function, (), self.arguments(data), parameters, return_deterministic=True
            )
        return {name: sites[name] for name in dict.fromkeys([*parameters, *sites])}


def latent_sites(
    function: Callable[..., Any], arguments: dict[str, Any], key: Array | int, fill: Callable
) -> dict[str, dict[str, Any]]:
    """NumPyro's record of each site that is sampled, with a value by its strategy `fill`."""
    filled = handlers.substitute(handlers.seed(function, key), substitute_fn=fill)
    sites = handlers.trace(filled).get_trace(**arguments)
    return {n: s for n, s in sites.items() if s["type"] == "sample" and not s["is_observed"]}
