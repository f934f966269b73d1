"""Standard distributions, and the log-likelihood of a censored draw from any of them.

Tails are written out, not clipped, so that values and gradients hold far beyond the data.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln, logit, ndtri

Numbers: TypeAlias = Any  # an array: NumPy's as it is read from a table, JAX's in compiled code
_FAR_TAIL = {4: -8.0, 8: -25.0}  # by bytes in a float: short of where erfc squared underflows


class Law(NamedTuple):
    """A distribution with location 0 and scale 1."""

    log_pdf: Callable[[Array], Array]
    log_cdf: Callable[[Array], Array]
    log_sf: Callable[[Array], Array]
    quantile: Callable[[Array], Array]
    invert_log_sf: Callable[[Array], Array]  # the quantile, for the far upper tail
    mgf: Callable[[Any], Array]  # E exp(σ·ε)


@jax.custom_jvp
def log(x: Array) -> Array:
    """XLA's float64 log is a library call, which keeps a whole loop from being vectorised.

    This is 2·atanh((m − 1) / (m + 1)) as a series, for x = m·2ᵏ with m within √2 of 1.
    """
    if jnp.result_type(x) != jnp.float64:
        return jnp.log(x)
    bits = jax.lax.bitcast_convert_type(x, jnp.int64)
    power = jnp.minimum((bits - np.sqrt(0.5).view(np.int64)) >> 52, 1022)
    # A product keeps its slope, which a Hessian through a loop takes in place of the rule below.
    mantissa = x * jax.lax.bitcast_convert_type((1023 - power) << 52, jnp.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _polynomial([2 / (2 * k + 1) for k in range(10)], ratio**2)
    value = jnp.where(x < jnp.inf, power.astype(jnp.int32) * math.log(2) + series, x)
    return jnp.where(x > 0, value, jnp.where(x == 0, -jnp.inf, jnp.nan))


log.defjvps(lambda tangent, _, x: tangent / x)


def log1mexp(x: Array) -> Array:
    """log(1 − eˣ) for x < 0, by Mächler's two branches."""
    near = x > -math.log(2)
    return jnp.where(
        near,
        jnp.log(-jnp.expm1(jnp.where(near, x, -1.0))),
        jnp.log1p(-jnp.exp(jnp.where(near, -1.0, x))),
    )


@jax.custom_jvp
def log_logistic(x: Array) -> Array:
    """−log(1 + exp(−x)), with derivatives that need no log."""
    small = jnp.exp(-jnp.abs(x))
    # Where 1 + small would lose its digits, the log is a short series.
    series = _polynomial([0, 1, -1 / 2, 1 / 3, -1 / 4, 1 / 5], small)
    return jnp.minimum(x, 0) - jnp.where(small < 1e-3, series, log(1 + small))


log_logistic.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(-x))


@jax.custom_jvp
def log_ndtr(z: Array) -> Array:
    """log Φ(z), from one erfc and one log. JAX's is slower, with three whole branches."""
    edge = _FAR_TAIL[jnp.result_type(z, 0.0).itemsize]
    tail, far = jax.lax.erfc(jnp.abs(z) * math.sqrt(0.5)) / 2, jnp.minimum(z, edge)
    within = jnp.where(z < edge, _mills_ratio(far) / math.sqrt(2 * math.pi), tail)
    logged = log(jnp.where(z > 0, 1 - tail, within)) - jnp.where(z < edge, far**2 / 2, 0)
    # Where 1 − tail would lose the tail's digits, log(1 − tail) is a short series.
    return jnp.where(z > 3, -_polynomial([0, 1, 1 / 2, 1 / 3, 1 / 4, 1 / 5], tail), logged)


def _mills_ratio(z: Array) -> Array:
    """Φ(z) / φ(z) far below zero, by its asymptotic series."""
    return _polynomial([1, -1, 3, -15, 105, -945], z**-2) / -z


def _polynomial(coefficients: list[Any], at: Array) -> Any:
    return functools.reduce(lambda total, each: total * at + each, reversed(coefficients))


@log_ndtr.defjvp
def _log_ndtr_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    [z], [tangent] = primals, tangents
    edge = _FAR_TAIL[jnp.result_type(z, 0.0).itemsize]
    # Not `maximum`, which at a tie gives each side half the derivative.
    near, far = jnp.where(z < edge, edge, z), jnp.where(z < edge, z, edge)
    slope = jnp.exp(-(near**2) / 2) * math.sqrt(2 / math.pi) / jax.lax.erfc(-near * math.sqrt(0.5))
    return log_ndtr(z), tangent * jnp.where(z < edge, 1 / _mills_ratio(far), slope)


def _extreme_log_cdf(z: Array) -> Array:
    # Below −36, 1 − exp(−eᶻ) is eᶻ to the last digit; above 7 it is 1.
    return jnp.where(z < -36, z, log1mexp(-jnp.exp(jnp.clip(z, -37, 7))))


NORMAL = Law(
    log_pdf=lambda z: -0.5 * (z**2 + math.log(2 * math.pi)),
    log_cdf=log_ndtr,
    log_sf=lambda z: log_ndtr(-z),
    quantile=ndtri,
    invert_log_sf=lambda log_sf: -ndtri(jnp.exp(log_sf)),
    mgf=lambda sigma: jnp.exp(sigma**2 / 2),
)
LOGISTIC = Law(
    log_pdf=lambda z: z + 2 * log_logistic(-z),  # which shares its log with log_sf
    log_cdf=log_logistic,
    log_sf=lambda z: log_logistic(-z),
    quantile=logit,
    invert_log_sf=lambda log_sf: log1mexp(log_sf) - log_sf,
    mgf=lambda sigma: jnp.where(sigma < 1, 1 / jnp.sinc(sigma), jnp.inf),
)
EXTREME_VALUE = Law(  # of the minimum: the log of a unit exponential
    log_pdf=lambda z: z - jnp.exp(z),
    log_cdf=_extreme_log_cdf,
    log_sf=lambda z: -jnp.exp(z),
    quantile=lambda p: jnp.log(-jnp.log1p(-p)),
    invert_log_sf=lambda log_sf: jnp.log(-log_sf),
    mgf=lambda sigma: jnp.exp(gammaln(1 + sigma)),
)


class Response(NamedTuple):
    """Each row's outcome lies in (lower, upper], or equals both, and exceeds `entry`.

    Open ends and no delayed entry are ±inf. A part that no row needs is None.
    """

    lower: Numbers
    upper: Numbers = None
    entry: Numbers = None
    trials: Numbers = None  # of a count of successes
    stratum: Numbers = None  # the number of the row's baseline hazard

    @property
    def is_exact(self) -> Numbers:
        return self.lower == (self.lower if self.upper is None else self.upper)


class Censoring(NamedTuple):
    """The kinds of row that may occur, so that the others cost nothing."""

    right: bool = False
    left: bool = False
    interval: bool = False


def censored_log_likelihood(
    law: Law, censoring: Censoring, response: Response, location: Array, scale: Array | float
) -> Array:
    """log f(t), log S(a), log F(b) or log(F(b) − F(a)), less log S(entry), for each row."""

    def standard(bound: Array) -> Array:
        # An open end gets a harmless value, or its NaN would reach the gradient.
        closed = jnp.isfinite(bound)
        return jnp.where(closed, (jnp.where(closed, bound, 0) - location) * (1 / scale), 0)

    lower, upper, entry, *_ = response
    low = standard(lower)
    total = law.log_pdf(low) - log(1.0 * jnp.asarray(scale))
    if upper is not None:
        right, left = upper == jnp.inf, lower == -jnp.inf
        if censoring.right:
            total = jnp.where(right, law.log_sf(low), total)
        if censoring.left:
            total = jnp.where(left, law.log_cdf(standard(upper)), total)
        if censoring.interval:
            inside = (lower < upper) & ~right & ~left
            ends = jnp.where(inside, low, 0), jnp.where(inside, standard(upper), 1)
            total = jnp.where(right & left, 0, jnp.where(inside, _log_between(law, *ends), total))
    if entry is not None:
        total -= jnp.where(entry > -jnp.inf, law.log_sf(standard(entry)), 0)
    return total


def draw_between(law: Law, key: Array, lower: Array, upper: Array) -> Array:
    """A draw truncated to (lower, upper), by inverting whichever tail keeps its digits."""
    uniform = jax.random.uniform(key, jnp.broadcast_shapes(lower.shape, upper.shape), minval=1e-300)

    def partway(log_tail: Callable[[Array], Array]) -> Array:
        return jnp.logaddexp(
            jnp.log(uniform) + log_tail(upper), jnp.log1p(-uniform) + log_tail(lower)
        )

    low = law.quantile(jnp.exp(partway(law.log_cdf)))
    return jnp.clip(jnp.where(lower < 0, low, law.invert_log_sf(partway(law.log_sf))), lower, upper)


def _log_between(law: Law, lower: Array, upper: Array) -> Array:
    """log(F(upper) − F(lower)), from whichever tail keeps its digits."""
    low = lower < 0
    whole = jnp.where(low, law.log_cdf(upper), law.log_sf(lower))
    beyond = jnp.where(low, law.log_cdf(lower), law.log_sf(upper))
    return whole + log1mexp(beyond - whole)
