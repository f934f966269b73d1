"""Priors as data, so that changing their numbers compiles nothing."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution, Gamma, InverseGamma, TransformedDistribution

from mismeasure.engine.compiling import ONE_AT_A_TIME
from mismeasure.engine.tracing import current_fingerprint
from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import Limits, Slot, Starts, Support, Values, static_field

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
    edition: str = static_field(default="")  # of a user's own class, which may read variables

    @classmethod
    def wrap(cls, value: Any) -> Any:
        if not isinstance(value, Distribution):
            return value
        children, rest = value.tree_flatten()
        names = value.gather_pytree_data_fields()
        held = cls(dict(zip(names, map(cls.wrap, children), strict=True)), type(value), rest)
        if held.kind.__module__.startswith("numpyro.") and held.kind is not TransformedDistribution:
            return held
        with ONE_AT_A_TIME, jax.enable_x64(True):
            edition = current_fingerprint(
                lambda own, at: cls.unwrap(own).log_prob(at), held, np.ones(value.shape())
            )
        return dataclasses.replace(held, edition=edition)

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

    def log_density(self, values: Values, per_location: Array | float = 1.0) -> Array:
        """Up to a constant, on the parameters themselves: so with the Jacobian of the quantity.

        Default priors on coefficients describe the location, whatever the scale of η.
        """
        vector = values[self.slot]
        if self.centring is not None:
            logs = log_kernel(self.distribution, self.centring @ vector / per_location)
            return jnp.sum(logs - jnp.log(jnp.abs(per_location)))
        own = vector if len(self.indices) == len(vector) else vector[np.array(self.indices)]
        quantity, log_jacobian = transformed(self.quantity, own)
        return jnp.sum(log_kernel(self.distribution, quantity) + log_jacobian)


def transformed(quantity: Quantity, value: Numbers) -> tuple[Array, Array | float]:
    """The quantity that a prior is on, and the log of its derivative."""
    if quantity == "square":
        return value**2, jnp.log(2 * value)
    return (jnp.exp(value), value) if quantity == "exp" else (value, 0.0)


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

    def on(self, slot: Slot, index: int) -> Prior | None:
        return next((p for p in self.densities if p.slot == slot and index in p.indices), None)

    def is_stated(self, slot: Slot, index: int) -> bool:
        """Whether a number or a proper prior gives this parameter."""
        prior = self.on(slot, index)
        is_fixed = self.limits[slot].kinds[index] is Support.FIXED
        return is_fixed or (prior is not None and prior.distribution is not None)

    def with_defaults(self, starts: Starts) -> "Priors":
        """A default prior for each parameter that has neither a density nor a fixed value."""
        densities = list(self.densities)
        for slot, start in starts.items():
            index = np.array([i for i in self.limits[slot].free if not self.on(slot, int(i))])
            if start.prior and index.size:
                family, arguments, centring = start.prior
                own = family(*(jnp.broadcast_to(a, start.value.shape)[index] for a in arguments))
                centring = None if centring is None else centring[index]
                densities.append(Prior(slot, tuple(map(int, index)), own, centring=centring))
        return dataclasses.replace(self, densities=tuple(densities))

    def pack(self, slots: Iterable[Slot], values: Values) -> Array:
        """These slots' free parameters as one vector."""
        free = {slot: self.limits[slot].free for slot in slots}
        return jnp.concatenate(
            [values[s] if len(own) == len(values[s]) else values[s][own] for s, own in free.items()]
        )

    def unpack(self, slots: Iterable[Slot], vector: Array, fixed: bool = True) -> Values:
        """The inverse of `pack`, with `fixed` values filled in, or zeros."""
        values, first = {}, 0
        for slot in slots:
            limits = self.limits[slot]
            values[slot] = vector[first : first + len(limits.free)]
            first += len(limits.free)
            if len(limits.free) < len(limits.kinds):
                placed = np.eye(len(limits.kinds))[:, limits.free] @ values[slot]
                values[slot] = jnp.where(limits.are(Support.FIXED) & fixed, limits.lower, placed)
        return values
