"""A baseline hazard whose log is a linear spline in log t, and is level beyond its knots.

Between two knots it is a Weibull hazard, so its integral and that one's inverse are closed forms.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure import laws
from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import Slot, Values
from mismeasure.regression.outcomes.base import Times
from mismeasure.regression.quadrature import tanh_sinh

KNOTS, LEVELS, CHANGES = (Slot(f"baseline_{role}") for role in ("knots", "levels", "changes"))


def _growth(slope: Array, along: Array) -> Array:
    """∫ exp(slope·s) ds from 0 to `along`."""
    x = slope * along
    small = jnp.abs(x) < 1e-3
    series = along * (1 + x / 2 * (1 + x / 3 * (1 + x / 4)))
    return jnp.where(small, series, (jnp.exp(x) - 1) / jnp.where(small, 1, slope))


class Spline(NamedTuple):
    """By (stratum, knot), in s = log t. Hazards are relative to the middle knot's t·h(t)."""

    knots: Array
    heights: Array  # log(t·h(t))
    slopes: Array  # of that, from each knot on
    cumulative: Array
    levels: Array  # by stratum: the log of what they are relative to

    @classmethod
    def of(cls, values: Values) -> Self:
        strata = len(values[LEVELS])
        knots, changes = values[KNOTS].reshape(strata, -1), values[CHANGES].reshape(strata, -1)
        size, widths = knots.shape[1], jnp.diff(knots)
        summing = np.tri(size, size - 1, -1).T
        heights = (changes + widths) @ (summing - summing[:, size // 2, None])
        slopes = 1 + changes / widths
        pieces = jnp.exp(heights[:, :-1]) * _growth(slopes, widths)
        cumulative = jnp.exp(heights[:, :1]) + pieces @ summing
        slopes = jnp.pad(slopes, ((0, 0), (0, 1)), constant_values=1)
        return cls(knots, heights, slopes, cumulative, values[LEVELS])

    def _piece(self, stratum: Numbers, bounds: Array, at: Array) -> tuple[Array, ...]:
        """The knot below `at`, with its height, slope and cumulative hazard."""
        passed = sum(at >= bounds[stratum, k] for k in range(bounds.shape[1]))
        index = stratum * (bounds.shape[1] + 1) + passed
        # Before the first knot the hazard is level, which is a slope of 1.
        first = self._replace(slopes=jnp.ones_like(self.slopes))[:4]
        return tuple(
            jnp.hstack([own[:, :1], each]).ravel()[index]
            for own, each in zip(first, self[:4], strict=True)
        )

    def at(self, stratum: Numbers, log_time: Array) -> tuple[Array, Array]:
        """log(t·h(t)) and H(t), both relative. The time may be 0."""
        finite = jnp.where(log_time > -jnp.inf, log_time, self.knots[stratum, 0])
        knot, height, slope, before = self._piece(stratum, self.knots, finite)
        along = finite - knot
        cumulative = before + jnp.exp(height) * _growth(slope, along)
        # So far down, the difference has no digits left.
        cumulative = jnp.where(along < -1, jnp.exp(height + jnp.minimum(along, 0)), cumulative)
        return height + slope * along, jnp.where(log_time > -jnp.inf, cumulative, 0)

    def inverse(self, stratum: Numbers, cumulative: Array) -> Array:
        """The log time at which the relative H reaches this."""
        knot, height, slope, before = self._piece(stratum, self.cumulative, cumulative)
        excess = (cumulative - before) * jnp.exp(-height)
        along = jnp.where(jnp.abs(slope) < 1e-9, excess, jnp.log1p(slope * excess) / slope)
        return knot + jnp.where(cumulative < before, jnp.log(cumulative) - height, along)


class SplineTimes(Times):
    def __init__(self, stratum: Numbers) -> None:
        self.stratum = 0 if stratum is None else stratum

    def _risk(self, values: Values, eta: Array) -> Array:
        return jnp.exp(values[LEVELS][self.stratum] + eta)

    def survival(self, values: Values, eta: Array, time: Array) -> Array:
        _, cumulative = Spline.of(values).at(self.stratum, jnp.log(jnp.minimum(time, 1e100)))
        return jnp.exp(-self._risk(values, eta) * cumulative)

    def hazard(self, values: Values, eta: Array, time: Array) -> Array:
        log_time = laws.log(jnp.clip(1.0 * time, 1e-100, 1e100))
        height, _ = Spline.of(values).at(self.stratum, log_time)
        return self._risk(values, eta) * jnp.exp(height - log_time)

    def quantile(self, values: Values, eta: Array, probability: Array) -> Array:
        cumulative = -jnp.log1p(-probability) / self._risk(values, eta)
        return jnp.exp(Spline.of(values).inverse(self.stratum, cumulative))

    def mean(self, values: Values, eta: Array, horizon: Array) -> Array:
        """E min(T, horizon) = ∫ quantile up to F(horizon) + horizon·S(horizon), by tanh-sinh."""
        (shares, weights), left = tanh_sinh(3, 193), self.survival(values, eta, horizon)
        times = jax.lax.map(lambda share: self.quantile(values, eta, share * (1 - left)), shares)
        before = jnp.tensordot(weights, times, 1)
        return (1 - left) * before + jnp.where(left > 0, left * horizon, 0)
