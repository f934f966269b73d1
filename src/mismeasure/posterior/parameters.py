"""Parameters: their slots, their ranges, and the map from unconstrained coordinates."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from mismeasure.laws import Numbers


class Slot(NamedTuple):
    """A vector of parameters that share a role, for the term with this index."""

    role: str
    term: int = -1  # the outcome's come first


Values = dict[Slot, Array]  # in the user's units
REAL, POSITIVE, UNIT = (-np.inf, np.inf), (0.0, np.inf), (0.0, 1.0)


class Parameters(NamedTuple):
    """What a part declares of one slot."""

    names: Sequence[str]
    domain: tuple[float, float] = REAL
    group: Literal["coefficients", "variances"] | None = None  # the key that covers it in `priors`
    takes_prior: bool = True
    shared_keys: Sequence[str] = ()  # for each, a further key that it may share with others
    is_hidden: bool = False  # from the summary. Its default prior then holds under every method
    is_derived: bool = False  # from other slots, so that it has no coordinates of its own
    reaches_edge: bool = False  # whether an estimate at the end of its range is an answer


def static_field(**arguments: Any) -> Any:
    return dataclasses.field(metadata={"static": True}, **arguments)


class Support(enum.Enum):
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
    kinds: tuple[Support, ...] = static_field()

    @classmethod
    def between(cls, lower: Any, upper: Any) -> "Limits":
        by_ends = {
            (0, 0): Support.REAL,
            (1, 0): Support.ABOVE,
            (0, 1): Support.BELOW,
            (1, 1): Support.BETWEEN,
        }
        kinds = tuple(
            Support.FIXED if low == high else by_ends[int(low > -np.inf), int(high < np.inf)]
            for low, high in zip(lower, upper, strict=True)
        )
        return cls(lower, upper, kinds)

    def are(self, *kinds: Support) -> np.ndarray:
        return np.array([kind in kinds for kind in self.kinds])

    @property
    def free(self) -> np.ndarray:
        return np.flatnonzero(~self.are(Support.FIXED))


class Whitening(NamedTuple):
    """Unrestricted coefficients are origin + spread @ u, less the projection of the others."""

    origin: Array
    spread: Array
    projection: Array  # of each column of the design on the unrestricted error-free ones


class DefaultPrior(NamedTuple):
    """`family(*arguments)` on each of a slot's parameters, or on each row of `centring` @ slot."""

    family: Callable[..., Distribution]
    arguments: tuple[Numbers, ...]
    centring: Array | None = None


class Start(NamedTuple):
    """Where a slot's coordinates are zero, and the change in each parameter that counts as 1."""

    value: Array
    unit: Array
    whitening: Whitening | None = None
    prior: DefaultPrior | None = None  # None is uniform

    @classmethod
    def positive(cls, value: Array, prior: DefaultPrior) -> "Start":
        return cls(jnp.atleast_1d(value), jnp.atleast_1d(value), prior=prior)


Starts = dict[Slot, Start]


def constrain(raw: Array, limits: Limits, origin: Start) -> tuple[Array, Array]:
    """Parameters that have limits, with zeros for those that have none."""
    value, log_jacobian = jnp.zeros_like(raw), jnp.zeros(())
    for kind in sorted(set(limits.kinds) - {Support.REAL}, key=lambda kind: kind.value):
        chosen = limits.are(kind)
        # Parameters of another kind get harmless ends, or their NaN would reach the gradient.
        lower = jnp.where(chosen, limits.lower, origin.value - origin.unit)
        upper = jnp.where(chosen, limits.upper, origin.value + origin.unit)
        own, change = _within(kind, raw, lower, upper, origin)
        value = jnp.where(chosen, own, value)
        log_jacobian += jnp.sum(jnp.where(chosen, change, 0))
    return value, log_jacobian


def _within(
    kind: Support, raw: Array, lower: Array, upper: Array, origin: Start
) -> tuple[Any, Any]:
    if kind is Support.FIXED:
        return lower, 0.0
    margin = jnp.minimum(origin.unit, upper - lower) / 4
    start = jnp.clip(origin.value, lower + margin, upper - margin)
    if kind is Support.BETWEEN:
        below, above = start - lower, upper - start
        stretch = jnp.minimum(1, origin.unit * (1 / below + 1 / above))
        log_odds = jnp.log(below / above) + stretch * raw
        value = lower + (upper - lower) * jax.nn.sigmoid(log_odds)
        return value, log_odds - 2 * jax.nn.softplus(log_odds)
    end = lower if kind is Support.ABOVE else upper
    growth = jnp.minimum(1, origin.unit / jnp.abs(start - end)) * raw
    return end + (start - end) * jnp.exp(growth), growth
