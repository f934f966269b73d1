"""Parameters: their slots, their ranges, and the map from unconstrained coordinates."""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.laws import Numbers


class Slot(NamedTuple):
    """A vector of parameters that share a role, for the `me` term with this index."""

    role: str
    term: int = 0


Values = dict[tuple[str, int], Array]  # by slot, in the user's units


def static_field(**arguments: Any) -> Any:
    return dataclasses.field(metadata={"static": True}, **arguments)


class Kind(enum.Enum):
    """The values that a parameter may take."""

    REAL = enum.auto()
    ABOVE = enum.auto()
    BELOW = enum.auto()
    BETWEEN = enum.auto()
    FIXED = enum.auto()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Limits:
    """The range of each of a slot's parameters. A fixed one has both ends at its value."""

    lower: Numbers
    upper: Numbers
    kinds: tuple[Kind, ...] = static_field()

    @classmethod
    def between(cls, lower: Any, upper: Any) -> "Limits":
        by_ends = {(0, 0): Kind.REAL, (1, 0): Kind.ABOVE, (0, 1): Kind.BELOW, (1, 1): Kind.BETWEEN}
        kinds = tuple(
            Kind.FIXED if low == high else by_ends[int(low > -np.inf), int(high < np.inf)]
            for low, high in zip(lower, upper, strict=True)
        )
        return cls(lower, upper, kinds)

    def are(self, *kinds: Kind) -> np.ndarray:
        return np.array([kind in kinds for kind in self.kinds])

    @property
    def free(self) -> np.ndarray:
        return np.flatnonzero(~self.are(Kind.FIXED))


class Whitening(NamedTuple):
    """Unrestricted coefficients are origin + spread @ u, less the projection of the others."""

    origin: Array
    spread: Array
    projection: Array  # of each column of the design on the unrestricted error-free ones


class Anchor(NamedTuple):
    """Where a slot's coordinates are zero, and the change in each parameter that counts as 1."""

    start: Array
    unit: Array
    whitening: Whitening | None = None


def restrict(raw: Array, limits: Limits, anchor: Anchor) -> tuple[Array, Array]:
    """Parameters that have limits, with zeros for those that have none."""
    value, log_jacobian = jnp.zeros_like(raw), jnp.zeros(())
    for kind in sorted(set(limits.kinds) - {Kind.REAL}, key=lambda kind: kind.value):
        chosen = limits.are(kind)
        # Parameters of another kind get harmless ends, or their NaN would reach the gradient.
        lower = jnp.where(chosen, limits.lower, anchor.start - anchor.unit)
        upper = jnp.where(chosen, limits.upper, anchor.start + anchor.unit)
        own, change = _within(kind, raw, lower, upper, anchor)
        value = jnp.where(chosen, own, value)
        log_jacobian += jnp.sum(jnp.where(chosen, change, 0))
    return value, log_jacobian


def _within(kind: Kind, raw: Array, lower: Array, upper: Array, anchor: Anchor) -> tuple[Any, Any]:
    if kind is Kind.FIXED:
        return lower, 0.0
    margin = jnp.minimum(anchor.unit, upper - lower) / 4
    start = jnp.clip(anchor.start, lower + margin, upper - margin)
    if kind is Kind.BETWEEN:
        below, above = start - lower, upper - start
        stretch = jnp.minimum(1, anchor.unit * (1 / below + 1 / above))
        log_odds = jnp.log(below / above) + stretch * raw
        value = lower + (upper - lower) * jax.nn.sigmoid(log_odds)
        return value, log_odds - 2 * jax.nn.softplus(log_odds)
    end = lower if kind is Kind.ABOVE else upper
    growth = jnp.minimum(1, anchor.unit / jnp.abs(start - end)) * raw
    return end + (start - end) * jnp.exp(growth), growth
