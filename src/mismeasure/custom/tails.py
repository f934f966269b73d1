"""Find heavy tails from the density itself, far beyond where any chain would go."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.custom.model import Inputs, LogDensity, Warp
from mismeasure.engine.batching import map_within_memory
from mismeasure.engine.mode import Mode

DISTANCES = np.array([[50.0, 100.0], [-50.0, -100.0]])  # in SDs, or in units if those are larger
STEEPEST_POWER = 8


class Tails(NamedTuple):
    warp: Warp
    lacks_mean: Array  # for each parameter that is reported


def probe(model: LogDensity, data: Inputs, mode: Mode) -> Tails:
    """Along each coordinate from the mode, compare the density at a distance r with that at 2r.

    A parameter θ has no mean if |θ|·density·r does not fall, as then its integral diverges.
    """
    size = len(mode.position)
    if mode.root.ndim == 1:  # no mode was sought, so nothing says where the tails begin
        nowhere = jnp.zeros(model.report(mode.position, data).shape, bool)
        return Tails(Warp(mode.position, jnp.zeros(size)), nowhere)
    shifts = DISTANCES[..., None, None] * jnp.diag(jnp.maximum(mode.sds, 1))
    heights, reported = map_within_memory(
        lambda at: (model.log_density(at, data), model.report(at, data)),
        mode.position + shifts.reshape(-1, size),
        model.work(data),
    )
    sizes = jnp.log2(jnp.abs(reported - model.report(mode.position, data)))
    power = jnp.diff(heights.reshape(2, 2, size, 1), axis=1) / np.log(2)
    growth = jnp.diff(sizes.reshape(2, 2, size, -1), axis=1)
    # A density that falls more slowly than 1/r is not yet in its tail.
    is_power = mode.converged & (power < -1) & (power > -np.inf)
    diverges = is_power & (growth > 0.01) & (growth < np.inf) & (power + growth + 1 > -0.03)
    is_heavy = (is_power & (power > -STEEPEST_POWER)).any(axis=(0, 1, 3))
    warp = Warp(mode.position, jnp.where(is_heavy, 2 * mode.sds, 0))
    return Tails(warp, diverges.any(axis=(0, 1, 2)))
