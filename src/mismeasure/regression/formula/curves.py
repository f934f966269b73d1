"""Tabulate a formula's functions of one true value, so that compiled code can work them out."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import ndimage
from scipy.interpolate import CubicSpline

from mismeasure.errors import InputError
from mismeasure.regression.dataset import Curves

_POINTS, _MOST_KNOTS, MOST_STEPS = 513, 12, 9
Functions = Callable[[np.ndarray], np.ndarray]  # of latent values, as (curve, value)


def tabulate(functions: Functions, latent: np.ndarray, names: Sequence[str]) -> Curves:
    """Over the range of these best guesses, and 2 SDs beyond."""
    margin = 2 * latent.std() or 1.0
    grid = np.linspace(latent.min() - margin, latent.max() + margin, _POINTS)
    table = functions(grid)
    is_sound = np.isfinite(table).all(axis=1)
    if is_sound.all():
        edges, steps = _find_steps(functions, grid, table)
        is_sound = np.all(np.abs(steps) <= 2 * np.ptp(table, axis=1, keepdims=True), axis=1)
        is_sound &= (len(edges) <= MOST_STEPS) | ~steps.any(axis=1)
    if not is_sound.all():
        name = names[int(is_sound.argmin())]
        raise InputError(
            f"{name} must be finite, and continuous but for {MOST_STEPS} steps "
            f"at most, for every true value that the error allows, {grid[0]:.3g} to "
            f"{grid[-1]:.3g}. Transform the readings instead, as in me(log(w)) or mi(log(z)), "
            "or use error='multiplicative'."
        )
    table = table - steps @ (grid >= edges[:, None])
    smooth = _as_spline(grid, table) or Curves(
        grid[0],
        grid[1] - grid[0],
        CubicSpline(grid, table.T).c.transpose(0, 2, 1),
        grid[:0],
        table[:, :0],
    )
    return smooth._replace(edges=edges, steps=steps) if len(edges) else smooth


def is_level(curves: Curves) -> bool:
    """Whether they change only at their steps."""
    return bool(np.abs(curves.cubics[:3]).max() < 1e-12 and not len(curves.knots))


def _find_steps(
    functions: Functions, grid: np.ndarray, table: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A change far larger than its neighbours' is narrowed down. If it stays, it is a step."""
    size = np.ptp(table, axis=1, keepdims=True) + 1e-300
    changes = np.pad(np.abs(np.diff(table / size)), ((0, 0), (1, 1)), "edge")
    beside = np.maximum(changes[:, :-2], changes[:, 2:])
    [places] = np.nonzero((changes[:, 1:-1] > 2 * beside + 1e-6).any(axis=0))
    if not len(places):
        return grid[:0], table[:, :0]
    ends, each = np.array([grid[places], grid[places + 1]]), np.arange(len(places))
    for _ in range(7):
        points = np.linspace(ends[0], ends[1], 513, axis=1)
        changes = np.diff(functions(points.ravel()).reshape(-1, *points.shape))
        worst = np.nan_to_num(np.abs(changes) / size[..., None], nan=np.inf).max(0).argmax(axis=1)
        ends, steps = points[each, [worst, worst + 1]], changes[:, each, worst]
    # A round number is likely the edge itself, and a reference value may equal it.
    rounded = np.round(ends[1], 12 - int(np.log10(np.abs(grid).max())))
    is_above = np.isclose(functions(rounded), functions(ends[1])).all(axis=0)
    edges = np.where(is_above, np.minimum(rounded, ends[1]), ends[1])
    steps = np.where(np.abs(steps) <= 1e-7 * size, 0, steps)
    return edges[steps.any(axis=0)], steps[:, steps.any(axis=0)]


def _as_spline(grid: np.ndarray, table: np.ndarray) -> Curves | None:
    """The tabulated curves as cubic splines, if they are and have few knots.

    Fourth differences vanish but for a bump at each knot, whose centre of mass is the knot.
    """
    size, span = np.ptp(table, axis=1, keepdims=True) + 1e-300, grid[-1] - grid[0]
    bumps, along = np.abs(np.diff(table / size, 4)).sum(axis=0), (grid - grid[0]) / span
    runs, count = ndimage.label(bumps > 1e-12)
    if count > _MOST_KNOTS:
        return None
    knots = (np.ravel(ndimage.center_of_mass(bumps, runs, range(1, count + 1))) + 2) * along[1]
    basis = np.hstack([np.vander(along, 4), np.maximum(along[:, None] - knots, 0) ** 3])
    weights = np.linalg.lstsq(basis, table.T)[0]
    if np.any(1e-7 * size + 1e-13 * np.abs(table).max() < np.abs(basis @ weights - table.T).T):
        return None
    cubic = weights[:4] / span ** np.arange(3, -1, -1)[:, None]
    return Curves(grid[0], span, cubic[..., None], span * knots, weights[4:].T / span**3)
