"""Log-densities to build your own models from. Each is a JAX function, elementwise in its rows."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from mismeasure.laws import Censoring, Response, censored_log_likelihood
from mismeasure.posterior.settings import one_of
from mismeasure.regression.outcomes import FAMILIES
from mismeasure.regression.outcomes.location_scale import LocationScale
from mismeasure.regression.parts import Labels
from mismeasure.trajectories.model.density import Assay, reading_log_density, triangle

__all__ = ["Assay", "censored", "reading_log_density", "triangle"]


def censored(
    family: str,
    lower: ArrayLike,
    upper: ArrayLike,
    *,
    location: ArrayLike = 0.0,
    sigma: ArrayLike = 1.0,
    entry: ArrayLike | None = None,
) -> Array:
    """log P(lower < T ≤ upper given T > entry), or the log-density where the bounds are equal.

    T, or log T for a positive family, is location + sigma·ε, as in survreg. A Weibull's shape is
    1/sigma; the exponential and Rayleigh families fix sigma. Open ends are ±inf, or 0 for the lower
    end of a time.
    """
    known = {name: each for name, each in FAMILIES.items() if isinstance(each, LocationScale)}
    chosen = known[one_of("family", family, known)]

    def on_own_scale(bound: ArrayLike) -> Array:
        value = 1.0 * jnp.asarray(bound)
        if not chosen.is_positive:
            return value
        return jnp.where(value <= 0, -jnp.inf, jnp.log(jnp.where(value <= 0, 1, value)))

    start = None if entry is None else on_own_scale(entry)
    low, high = on_own_scale(lower), on_own_scale(upper)
    response = Response(low if start is None else jnp.maximum(low, start), high, start)
    every_kind = Censoring(right=True, left=True, interval=True)
    scale = jnp.asarray(sigma) if chosen.parameters(Labels()) else chosen.sigma({})
    value = censored_log_likelihood(chosen.law, every_kind, response, jnp.asarray(location), scale)
    return value - jnp.where(low == high, low, 0) if chosen.is_positive else value
