"""Priors as data, so that changing their numbers compiles nothing."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution, Gamma, InverseGamma

from mismeasure.posterior.parameters import Limits, Slot, Values, static_field

Quantity = Literal["itself", "square", "exp"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _ByName:
    """A NumPyro distribution whose leaves have a fixed order.

    NumPyro's own order changes from one process to the next, which defeats the compilation cache.
    """

    fields: dict[str, Any]
    kind: Any = static_field()
    rest: Any = static_field()

    @classmethod
    def wrap(cls, value: Any) -> Any:
        if not isinstance(value, Distribution):
            return value
        children, rest = value.tree_flatten()
        names = value.gather_pytree_data_fields()
        return cls(dict(zip(names, map(cls.wrap, children), strict=True)), type(value), rest)

    @classmethod
    def unwrap(cls, value: Any) -> Any:
        if not isinstance(value, cls):
            return value
        children = [cls.unwrap(value.fields[n]) for n in value.kind.gather_pytree_data_fields()]
        return value.kind.tree_unflatten(value.rest, children)


class HoldsDistribution:
    """For a dataclass whose field `held` is given a NumPyro distribution, or None for flat."""

    held: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "held", _ByName.wrap(self.held))

    @property
    def distribution(self) -> Any:
        return _ByName.unwrap(self.held)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prior(HoldsDistribution):
    """A density on a quantity of some of a slot's parameters, each on its own."""

    slot: Slot = static_field()
    indices: tuple[int, ...] = static_field()
    held: Any = None
    quantity: Quantity = static_field(default="itself")
    # Default priors put an intercept at the covariates' means: the quantity is centring @ slot.
    centring: Array | None = None

    def log_density(
        self, values: Values, per_location: Array | float = 1.0, normalised: bool = False
    ) -> Array:
        """On the parameters themselves, so with the Jacobian of the quantity.

        Default priors on coefficients describe the location, whatever the scale of η.
        """
        vector, log_jacobian = values[self.slot], jnp.zeros(())
        if self.centring is not None:
            value = self.centring @ vector / per_location
            log_jacobian = -jnp.log(jnp.abs(per_location))
        else:
            value = vector if len(self.indices) == len(vector) else vector[np.array(self.indices)]
        if self.quantity == "square":
            value, log_jacobian = value**2, jnp.log(2 * value)
        elif self.quantity == "exp":
            value, log_jacobian = jnp.exp(value), value
        if normalised and self.distribution is not None:
            return jnp.sum(self.distribution.log_prob(value) + log_jacobian)
        return jnp.sum(log_kernel(self.distribution, value) + log_jacobian)


def log_kernel(distribution: Any, value: Array) -> Array:
    """The log-density up to a constant. None is flat.

    XLA works the gammas' constant out again for every draw, at a fifth of a linear fit's cost.
    """
    if type(distribution) is Gamma:
        return (distribution.concentration - 1) * jnp.log(value) - distribution.rate * value
    if type(distribution) is InverseGamma:
        return -(distribution.concentration + 1) * jnp.log(value) - distribution.rate / value
    return jnp.zeros_like(value) if distribution is None else distribution.log_prob(value)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Priors:
    limits: dict[Slot, Limits]
    densities: tuple[Prior, ...] = ()

    def undecided(self, slot: Slot) -> tuple[int, ...]:
        """The slot's parameters that have neither a density nor a fixed value."""
        given = {i for prior in self.densities if prior.slot == slot for i in prior.indices}
        return tuple(int(i) for i in self.limits[slot].free if i not in given)
