"""A user's own log-density, or NumPyro model, as the engine sees it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from numpyro.infer.util import constrain_fn, potential_energy

from mismeasure.custom.tracing import traced_as
from mismeasure.engine import base

Shapes = tuple[tuple[str, tuple[int, ...]], ...]
Constants = tuple[tuple[str, int | str | None], ...]  # entries of the data that may set shapes


class Inputs(NamedTuple):
    start: Array
    arrays: Any


@dataclasses.dataclass(frozen=True)
class LogDensity(base.Model):
    function: Callable[..., Any]
    shapes: Shapes
    constants: Constants
    edition: object  # differs whenever what the function computes does
    size: int = 1

    dispersal = 1.0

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

    def log_density(self, position: Array, data: Inputs) -> Array:
        with traced_as(self.edition):
            return jnp.asarray(
                self.function(self.parameters(position), self.arguments(data)), float
            )

    def named(self, position: Array, data: Inputs) -> dict[str, Array]:
        return self.parameters(position)

    def report(self, position: Array, data: Inputs) -> Array:
        return jnp.concatenate([jnp.ravel(each) for each in self.named(position, data).values()])

    def work(self, data: Inputs) -> int:
        return self.size


class NumPyroModel(LogDensity):
    """Sampled in NumPyro's unconstrained space, and reported with its deterministic sites."""

    def log_density(self, position: Array, data: Inputs) -> Array:
        parameters = self.parameters(position)
        with traced_as(self.edition):
            return -potential_energy(self.function, (), self.arguments(data), parameters)

    def named(self, position: Array, data: Inputs) -> dict[str, Array]:
        parameters = self.parameters(position)
        with traced_as(self.edition):
            sites = constrain_fn(
                self.function, (), self.arguments(data), parameters, return_deterministic=True
            )
        return {name: sites[name] for name in dict.fromkeys([*parameters, *sites])}
