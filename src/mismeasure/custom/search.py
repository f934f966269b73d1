"""Look across a user's prior for feasible points and for modes, and say where chains should start.

The points tried are the same for every seed, so no sampler in turn gets a lucky second look.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from mismeasure.custom.model import Inputs, LogDensity
from mismeasure.custom.tails import Tails, probe
from mismeasure.engine import linalg
from mismeasure.engine.assessment import NEGLIGIBLE_WEIGHT
from mismeasure.engine.base import PyTree, Status
from mismeasure.engine.batching import map_within_memory, take
from mismeasure.engine.mode import Mode, by_autodiff, minimise

GROUPS, DRAWS = 4, 16  # of candidates, and how many of each kind are in a group
SCAN_POINTS, SCAN_REACH = 2048, 4.5  # a scan goes sinh(reach) either side
PROBES = 512
SIDE_BY_SIDE = 512  # evaluations, about
MOST_LOSS = 3.0  # of draws for each effective one, if the independence sampler is to be tried


def explore(model: LogDensity, climbs: bool, choosy: bool, data: Inputs) -> tuple[Mode, Tails]:
    """Unless it `climbs` to the modes, it finds only feasible points that lie well apart."""
    if climbs:
        mode = _find_modes(model, choosy, data)
    else:
        mode = _without_mode(*_candidates(model, data)[:2])
    return mode, probe(model, data, mode)


def _find_modes(model: LogDensity, choosy: bool, data: Inputs) -> Mode:
    """The mode with most mass, by Laplace's approximation. Its status is OK if it has no rival.

    Otherwise chains start in both modes, so that R-hat shows whether they can cross. If `choosy`,
    the density must also be near enough to Gaussian for the independence sampler.
    """
    points, heights, centre = _candidates(model, data)
    found, starts = _climb(model, data, points, centre)
    masses = _log_masses(found)
    best = take(found, jnp.argmax(masses))
    apart = (jnp.abs(found.position - best.position) > best.sds).any(axis=1)
    rivals = jnp.where(apart, masses - masses.max(), -jnp.inf)
    has_rival = rivals.max() > np.log(NEGLIGIBLE_WEIGHT)
    second = jnp.where(has_rival, found.position[jnp.argmax(rivals)], best.position)
    # A search that climbs for ever, as into a funnel, or stops at an edge, has no mass to compare.
    lost = ~found.converged & apart & (found.log_density > best.log_density - 6)
    is_clear = best.converged & ~lost.any()
    is_simple = ~has_rival & (_loss(model, data, best) < MOST_LOSS if choosy else True)
    clear = best._replace(
        status=jnp.where(is_simple, Status.OK, Status.NO_MODE),
        origins=jnp.stack([best.position, second] * (GROUPS // 2)),
    )
    unclear = _without_mode(points, heights)
    highest = starts[jnp.argmax(found.log_density)]
    unclear = unclear._replace(root=jnp.diag(unclear.root), origins=points[1:].at[0].set(highest))
    return jax.tree.map(lambda this, other: jnp.where(is_clear, this, other), clear, unclear)


def _heights(model: LogDensity, data: Inputs, points: Array) -> Array:
    rows = points.reshape(-1, points.shape[-1])
    heights = map_within_memory(lambda at: model.log_density(at, data), rows, model.work(data))
    is_feasible = jnp.isfinite(heights) & jnp.isfinite(rows).all(axis=1)
    return jnp.where(is_feasible, heights, -jnp.inf).reshape(points.shape[:-1])


def _candidates(model: LogDensity, data: Inputs) -> tuple[Array, Array, Array]:
    """The best point of all and of each group, their log-densities, and the prior's centre.

    A group has draws from the prior and points around the start. In case those are all absurd or
    infeasible, it also has points much nearer the start and much further off.
    """
    keys, size = jax.random.split(jax.random.key(0), 1 + GROUPS * DRAWS), len(data.start)
    around = jax.random.uniform(keys[0], (GROUPS // 2, DRAWS, size), jnp.float32, -2, 2)
    # In opposite pairs, so that chains reach the modes on either side.
    around = jnp.stack([around, -around], axis=1).reshape(GROUPS, DRAWS, size)
    drawn = map_within_memory(lambda key: model.draw(key, data), keys[1:], model.work(data))
    near = np.append(0, np.geomspace(1e-6, 0.5, DRAWS - 1))[:, None] * around
    ways = jnp.sign(around).at[:2].set(np.array([1, -1])[:, None, None])
    far = np.geomspace(3, 1e9, DRAWS)[:, None] * ways
    points = data.start + jnp.concatenate([around, near, far], axis=1)
    points = jnp.concatenate([drawn.reshape(GROUPS, DRAWS, size), points], axis=1)
    heights = _heights(model, data, points)
    is_spare = np.repeat([False, False, True, False], DRAWS)
    ranks = jnp.where(is_spare, jnp.minimum(heights, heights.max() - 1000 * size), heights)
    own = jnp.arange(GROUPS), jnp.argmax(ranks, axis=1)
    best = jnp.unravel_index(jnp.argmax(heights), heights.shape)
    is_absurd = ranks.max(axis=1) <= heights.max() - 2000 * size
    chosen = tuple(
        jnp.append(b, jnp.where(is_absurd, b, c)) for b, c in zip(best, own, strict=True)
    )
    return points[chosen], heights[chosen], jnp.nanmedian(drawn, axis=0)


def _without_mode(points: Array, heights: Array) -> Mode:
    status = jnp.where(jnp.isfinite(heights[0]), Status.NO_MODE, Status.NOT_FINITE)
    root = jnp.full_like(points[0], 0.1)
    return Mode(points[0], root, heights[0], jnp.array(False), status, points[1:])


def _log_masses(found: Mode) -> Array:
    triangles = jax.vmap(linalg.triangle)(found.root)
    log_volumes = jnp.log(jnp.diagonal(triangles, axis1=1, axis2=2)).sum(axis=1)
    return jnp.where(found.converged, found.log_density + log_volumes, -jnp.inf)


def _climb(model: LogDensity, data: Inputs, points: Array, centre: Array) -> tuple[Mode, Array]:
    """Newton's method from several starts, and those starts.

    The first are candidates. The next is opposite the highest point so far, where a symmetric
    density has a twin. The last are from scans through the highest point.
    """

    def loss(position: Array) -> Array:
        return -model.log_density(position, data)

    given = jnp.stack([points[0], data.start, points[1], points[2]])

    def search(best: tuple[Array, Array], turn: Array) -> tuple[tuple[Array, Array], PyTree]:
        (peak, height), late = best, turn - len(given)
        start = jax.lax.switch(
            jnp.clip(late + 1, 0, 2),
            [
                lambda: given[turn],
                lambda: 2 * centre - peak,
                lambda: _other_peak(model, data, peak, late / 2),
            ],
        )
        skip = (turn > 0) & (start == given[0]).all() | jnp.isnan(start).any()
        mode = minimise(loss, by_autodiff(loss, model.work(data)), start, skip=skip)
        skip |= ~jnp.isfinite(mode.log_density)
        mode = mode._replace(
            converged=mode.converged & ~skip,
            log_density=jnp.where(skip, -jnp.inf, mode.log_density),
        )
        peak = jnp.where(mode.log_density > height, mode.position, peak)
        return (peak, jnp.maximum(height, mode.log_density)), (mode, start)

    return jax.lax.scan(search, (points[0], jnp.array(-jnp.inf)), jnp.arange(len(given) + 3))[1]


def _other_peak(model: LogDensity, data: Inputs, peak: Array, offset: Array) -> Array:
    """The highest other local maximum along any one coordinate, or NaN if there is none.

    A frequency's or a change point's right mode may be too narrow for any draw to fall in.
    """
    size = len(peak)
    count = 2 * max(SCAN_POINTS // size // 2, 16)
    places = jnp.arange(count) - count // 2 + offset
    lines = peak + jnp.eye(size)[:, None] * jnp.sinh(places * 2 * SCAN_REACH / count)[:, None]
    heights = _heights(model, data, lines)
    inner = heights[:, 1:-1]
    stands_out = inner > jnp.maximum(heights[:, :-2], heights[:, 2:]) + 1e-9 * jnp.abs(inner)
    others = jnp.where(stands_out & (jnp.abs(places[1:-1]) > 1), inner, -jnp.inf)
    chosen = lines[:, 1:-1].reshape(-1, size)[jnp.argmax(others)]
    return jnp.where(others.max() > -jnp.inf, chosen, jnp.nan)


def _loss(model: LogDensity, data: Inputs, mode: Mode) -> Array:
    """E[w²]/E[w]², for the weights w of a t fitted at the mode: its draws per effective draw.

    It is estimated from a wider t. A run's own weights would look best when it missed a tail.
    """
    size, rng = len(mode.position), np.random.default_rng(0)
    wide, narrow = (2 + size / 2, 1 + size**-0.5), (6 + 2 * size, 1.1)
    spread = wide[0] * wide[1] / rng.chisquare(wide[0], (PROBES, 1))
    white = rng.normal(size=(PROBES, size)) * np.sqrt(spread)
    heights = _heights(model, data, mode.position + white @ mode.root.T)
    log_weights = heights - _log_t(white, *wide)
    log_square = logsumexp(log_weights + heights - _log_t(white, *narrow))
    return PROBES * jnp.exp(log_square - 2 * logsumexp(log_weights))


def _log_t(rows: np.ndarray, df: float, variance: float) -> np.ndarray:
    size = rows.shape[1]
    constant = math.lgamma((df + size) / 2) - math.lgamma(df / 2)
    constant -= size / 2 * math.log(math.pi * df * variance)
    return constant - (df + size) / 2 * np.log1p(np.sum(rows**2, axis=1) / (df * variance))
