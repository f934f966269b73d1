"""Sums over the rows at risk at each event, with Efron's share of those tied, in O(n log n)."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.laws import Response
from mismeasure.regression.dataset import Rows

SPAN = 256.0  # of a stratum's keys, which is more than any log time needs


def exit_times(response: Response) -> tuple[Array, Array]:
    """Each row's log time, which for an interval is at its middle, and whether it had the event."""
    lower, upper = response.lower, response.lower if response.upper is None else response.upper
    event = upper < jnp.inf
    return jnp.where(event & (lower < upper), jnp.logaddexp(lower, upper) - np.log(2), lower), event


def keys_of(rows: Rows, log_time: Array) -> Array:
    """They rise with the stratum and fall with time, and put the rows that are not used last."""
    base = 0 if rows.response.stratum is None else SPAN * rows.response.stratum
    return jnp.where(rows.used, base - jnp.clip(log_time, -SPAN / 4, SPAN / 4), jnp.inf)


def _running(values: Array) -> Array:
    """The sums of the first 0, 1, ..., n."""
    return jnp.cumsum(jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(1, 0)]), axis=-1)


class RiskSets(NamedTuple):
    """Rows are sorted by stratum, and from the last exit to the first. Events end their tie."""

    order: Array  # the row at each place. The other arrays are by place
    time: Array
    event: Array
    start: Array  # the first place of the events tied with this one
    end: Array  # the place after them
    stratum: Array | None  # its first place
    entering: Array | None  # the places, by stratum and from the last entry to the first
    not_yet: Array | None  # how many of those are not at risk yet, or are of an earlier stratum

    @classmethod
    def of(cls, rows: Rows) -> Self:
        response, places = rows.response, jnp.arange(len(rows.used))
        time, event = exit_times(response)
        exits, event, order = jax.lax.sort(
            (keys_of(rows, time), event & rows.used, places), num_keys=2
        )
        changes = exits != jnp.roll(exits, 1)
        start = jax.lax.cummax(jnp.where(changes | (event != jnp.roll(event, 1)), places, 0))
        end = jnp.searchsorted(exits, exits, "right")
        entering, not_yet, stratum = None, None, None
        if response.entry is not None:
            entries, entering = jax.lax.sort(
                (keys_of(rows, response.entry)[order], places), num_keys=1
            )
            not_yet = jnp.searchsorted(entries, exits, "right")
        elif response.stratum is not None:
            own = response.stratum[order]
            stratum = jax.lax.cummax(jnp.where(own != jnp.roll(own, 1), places, 0))
        return cls(order, time[order], event, start, end, stratum, entering, not_yet)

    @property
    def first_of_tie(self) -> Array:
        """Marks one event at each distinct time of a stratum."""
        return self.event & (self.start == jnp.arange(len(self.order)))

    def by_row(self, values: Array) -> Array:
        return jnp.zeros_like(values).at[..., self.order].set(values, unique_indices=True)

    def over_tie(self, values: Array) -> Array:
        """At each event, the sum over those tied with it."""
        running = _running(values)
        return running[..., self.end] - running[..., self.start]

    def at_risk(self, values: Array, efron: bool = True) -> Array:
        """At the k-th of d tied events, the sum over the risk set less k/d of that over the d."""
        running, places = _running(values), jnp.arange(len(self.order))
        total = running[..., self.end]
        if efron:
            gone = (places - self.start) / (self.end - self.start)
            total = (1 - gone) * total + gone * running[..., self.start]
        if self.entering is not None:
            return total - _running(values[..., self.entering])[..., self.not_yet]
        return total if self.stratum is None else total - running[..., self.stratum]

    def accumulated(self, values: Array) -> Array:
        """For each row, the sum over the events that it was at risk for. It is the transpose."""
        return jax.linear_transpose(self.at_risk, values)(values)[0]


class Hazards(NamedTuple):
    """The partial likelihood at one η, by place."""

    sets: RiskSets
    weight: Array
    share: Array  # of each event: the mean weight of those tied
    risk: Array  # weight·exp(η)
    total: Array  # of that over each event's risk set, and 1 elsewhere

    @classmethod
    def of(cls, sets: RiskSets, rows: Rows, eta: Array) -> Self:
        """`eta` is by place."""
        weight, share = 1.0 * rows.mass[sets.order], 1.0 * sets.event
        if rows.mass.dtype != bool:
            share *= sets.over_tie(weight) / (sets.end - sets.start)
        risk = weight * jnp.exp(jnp.where(weight > 0, eta, 0))
        return cls(sets, weight, share, risk, jnp.where(sets.event, sets.at_risk(risk), 1))

    @property
    def expected(self) -> Array:
        """Each row's weight times its cumulative hazard."""
        return self.risk * self.sets.accumulated(self.share / self.total)

    @property
    def residuals(self) -> Array:
        """The martingale's, weighted."""
        return self.weight * self.sets.event - self.expected

    def means(self, design: Array) -> Array:
        """Of each column over each event's risk set."""
        return self.sets.at_risk(self.risk * design) / self.total

    def information(self, design: Array, means: Array, factor: Array | float = 1.0) -> Array:
        """The columns' covariance in each event's risk set, summed with this `factor` on each."""
        own = self._replace(share=self.share * factor)
        return (design * own.expected) @ design.T - (means * own.share) @ means.T

    def scores(self, design: Array, factor: Array | float = 1.0) -> Array:
        """Each row's part in the gradient, with its part in the risk sets of others."""
        sets, means = self.sets, self.means(design)
        tied, own = sets.over_tie(means * sets.event) / (sets.end - sets.start), self.share * factor
        carried = self.risk * sets.accumulated(means * own / self.total)
        expected = self._replace(share=own).expected
        return factor * self.weight * sets.event * (design - tied) - design * expected + carried
