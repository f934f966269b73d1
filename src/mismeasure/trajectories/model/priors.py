"""Independent priors on a vector of parameters, each held on a scale that has no natural ends."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import Limits, Start, Support, constrain, static_field
from mismeasure.posterior.priors import HoldsDistribution, log_kernel

Link = Literal["identity", "log", "logit"]
_GRID = np.sinh(np.linspace(-9, 9, 2001))  # fine near its centre, and thousands of units wide


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Density(HoldsDistribution):
    """A NumPyro distribution on each of some parameters, or on their squares. None is flat."""

    indices: tuple[int, ...] = static_field()
    held: object = None
    squared: bool = static_field(default=False)

    def log_density(self, linked: Array, link: Link) -> Array:
        """Of the linked values, up to a constant."""
        value, log_jacobian = linked, jnp.zeros_like(linked)
        if link == "log":
            log_jacobian = (1 + self.squared) * linked
            value = jnp.exp(log_jacobian)
        elif link == "logit":
            value, log_jacobian = jax.nn.sigmoid(linked), linked - 2 * jax.nn.softplus(linked)
        return log_jacobian + log_kernel(self.distribution, value)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class VectorPrior:
    """Its methods take linked values, with the parameters on the last axis."""

    links: tuple[Link, ...] = dataclasses.field(metadata={"static": True})
    densities: tuple[Density, ...]
    limits: Limits  # linked
    fixed: Numbers  # as users see them, since a fixed 0 has no logarithm
    guess: Numbers  # linked, as is the next
    unit: Numbers  # a step that is large but not absurd

    @property
    def free(self) -> np.ndarray:
        return ~self.limits.are(Support.FIXED)

    def values(self, linked: Array) -> Array:
        links = np.array(self.links)
        logged = links == "log"
        values = jnp.where(logged, jnp.exp(jnp.where(logged, linked, 0)), linked)
        if "logit" in self.links:
            values = jnp.where(links == "logit", jax.nn.sigmoid(linked), values)
        return jnp.where(self.free, values, self.fixed)

    def log_densities(self, linked: Array) -> Array:
        """Each parameter's own: 0 if it is fixed, and −∞ beyond its limits."""
        parts = [jnp.zeros_like(linked[..., 0])] * len(self.links)
        for each in self.densities:
            own = jnp.stack([linked[..., i] for i in each.indices], axis=-1)
            logs = each.log_density(own, self.links[each.indices[0]])
            for place, i in enumerate(each.indices):
                parts[i] = logs[..., place]
        inside = ~self.free | ((linked > self.limits.lower) & (linked < self.limits.upper))
        return jnp.where(inside, jnp.stack(parts, axis=-1), -jnp.inf)

    def constrain(self, raw: Array, guess: Array | None = None) -> tuple[Array, Array]:
        """Linked values within the limits, near the guess if `raw` is 0, and the log Jacobian."""
        guess = self.guess if guess is None else guess
        limited, log_jacobian = constrain(raw, self.limits, Start(guess, self.unit, None))
        unlimited = self.limits.are(Support.REAL)
        return jnp.where(unlimited, guess + self.unit * raw, limited), log_jacobian

    def quantiles(self, probabilities: Array) -> Array:
        """Linked, by quadrature, as (probability, parameter). A flat prior's mean nothing."""

        def on_grid(centre: Array, unit: Array, wanted: Array) -> Array:
            edges = centre + unit * _GRID[:, None]
            logs = self.log_densities((edges[1:] + edges[:-1]) / 2)
            logs = jnp.where(logs < jnp.inf, logs, -jnp.inf)  # NaN, where a far tail overflows
            below = jnp.cumsum(jax.nn.softmax(logs + np.log(np.diff(_GRID))[:, None], axis=0), 0)
            return jax.vmap(jnp.interp, (None, 1, 1), 1)(wanted, below, edges[1:])

        # The first pass finds the prior, which may be narrow and far from the guess.
        start, _ = self.constrain(jnp.zeros_like(self.guess))
        low, high = on_grid(start, self.unit / 10, jnp.array([0.25, 0.75]))
        return on_grid((low + high) / 2, (high - low) / 2, probabilities)

    def gaussian(self) -> tuple[Array, Array]:
        """The mean and SD of a Gaussian near each prior in proposals."""
        low, high = self.quantiles(jnp.array([0.158655, 0.841345]))
        mean, sd = (low + high) / 2, (high - low) / 2
        proper = np.zeros(len(self.links), bool)
        for each in self.densities:
            proper[list(each.indices)] = each.distribution is not None
        usable = proper & jnp.isfinite(mean + sd)
        mean, sd = jnp.where(usable, mean, self.guess), jnp.where(usable, sd, 100 * self.unit)
        return jnp.where(self.free, mean, self.limits.lower), sd * self.free


class Priors(NamedTuple):
    """Traits are log peak, log rise and log fall, in that order."""

    coefficients: VectorPrior  # each trait's log median, then its slopes
    sds: VectorPrior  # of each trait between subjects
    assay: VectorPrior  # in the order of `Assay`
    peak_time: VectorPrior  # of one parameter, which holds for every subject
