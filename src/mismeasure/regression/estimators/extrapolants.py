"""SIMEX's curves in ζ. Each is linear in the estimates once its pole, if any, is chosen."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.engine import linalg

EXTRAPOLANTS = ("linear", "quadratic", "nonlinear")
MOST_CURVATURE = 0.97  # at 1 the rational curve's pole reaches ζ = −1


def basis(extrapolant: str, zeta: Any, curvature: Array, tangent: bool = False) -> Array:
    """(point, function). The nonlinear curve is a + b·ζ/(1 + curvature·ζ).

    `tangent` adds its derivative by the curvature, which a variance needs.
    """
    zeta = jnp.asarray(zeta, float)
    if extrapolant == "nonlinear":
        zeta = zeta / (1 + curvature * zeta)
    powers = 3 if extrapolant == "quadratic" or (tangent and extrapolant == "nonlinear") else 2
    return jnp.stack([zeta**power for power in range(powers)], axis=-1)


def weights(extrapolant: str, zeta: Any, at: Any, curvature: Array, tangent: bool = False) -> Array:
    """What to multiply the estimates at `zeta` by, for the least-squares curve's values `at`."""
    fitted = basis(extrapolant, zeta, curvature, tangent)
    return basis(extrapolant, at, curvature, tangent) @ linalg.inverse(fitted.T @ fitted) @ fitted.T


def fit_curvature(extrapolant: str, zeta: Any, estimates: Array) -> Array:
    """One curvature for all the (ζ, parameter) estimates, as in a linear model it exactly is.

    A parameter that the error hardly moves would otherwise get a pole from its noise.
    """
    if extrapolant != "nonlinear":
        return jnp.zeros(())
    centred = estimates - estimates.mean(axis=0)

    def explained(curvature: Array) -> Array:
        curve = basis(extrapolant, zeta, curvature)[:, 1]
        curve -= curve.mean()
        return jnp.sum((curve @ centred) ** 2) / (curve @ curve)

    def zoom(level: Array, best: Array) -> Array:
        grid = jnp.clip(best + jnp.linspace(-0.5, 0.5, 33) / 16.0**level, 0, MOST_CURVATURE)
        return grid[jnp.argmax(jax.vmap(explained)(grid))]

    return jax.lax.fori_loop(0, 3, zoom, jnp.asarray(0.5))
