"""Least squares, for starting values, default priors and checks of rank.

Starts and priors follow the data's location and scale, so a change of units changes no conclusion.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import distributions

from mismeasure.engine import linalg
from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import DefaultPrior, Limits, Start, Support, Whitening
from mismeasure.regression.dataset import Rows, mean_over
from mismeasure.regression.parts import Check

PRIOR_WIDTH = 2.5  # in units of the data's own spread


class Guess(NamedTuple):
    """What a response alone says about its linear predictor."""

    working: Array  # a response whose least-squares fit is a fair start
    centre: Array
    unit: Array  # a large but plausible change in the predictor

    @classmethod
    def of(cls, values: Array, used: Array) -> "Guess":
        centre = mean_over(used, values)
        return cls(values, centre, jnp.sqrt(mean_over(used, (values - centre) ** 2)))


class LeastSquares(NamedTuple):
    start: Start
    residual_sd: Array
    projection: Array  # of each `extra` column, as in `Whitening`


def mean_root(columns: Array, used: Array) -> Array:
    """Upper triangular R, with RᵀR the columns' mean products over the rows used."""
    columns = columns if used.dtype == bool else columns * jnp.sqrt(used)
    return linalg.triangle(jnp.where(used, columns, 0).T) / jnp.sqrt(jnp.sum(used))


def regress(
    limits: Limits,
    design: Array,
    used: Array,
    guess: Guess,
    levels: Sequence[int],
    slopes: np.ndarray | bool = False,
    extra: Sequence[Array] = (),
    widening: Array | float = 1.0,
) -> LeastSquares:
    """Start coefficients at least squares, and give them independent normal priors.

    A coefficient's prior SD is `PRIOR_WIDTH` units of the response per SD of the part of its
    column that the other columns do not explain. The intercept's prior is at their means.
    """
    size, free = len(design), limits.are(Support.REAL)
    groups = [np.flatnonzero(each) for each in (free & ~np.array(slopes), free & slopes, ~free)]
    order, plain = np.concatenate(groups), len(groups[0])
    undo, group = np.argsort(order), np.repeat(np.arange(3), list(map(len, groups)))
    root = mean_root(jnp.vstack([design[order], guess.working, *extra]), used)
    whole = linalg.invert_triangle(root[:size, :size])
    # A triangle's diagonal blocks invert on their own.
    inverse = whole * ((group[:, None] == group) & (group < 2))
    projection = (inverse[:, :plain] @ root[:plain].at[:, :plain].set(0))[undo]
    whitening = Whitening(
        origin=(inverse @ root[:size, size])[undo],
        spread=guess.unit * inverse[undo][:, undo],
        projection=projection[:, undo],
    )
    is_level = np.isin(np.arange(size), levels)
    centring = jnp.eye(size) + is_level[:, None] * mean_over(used, design) * ~is_level
    unit = guess.unit if len(levels) else jnp.hypot(guess.unit, guess.centre)
    sd = unit * widening * jnp.linalg.norm(centring @ whole[undo], axis=1)
    arguments = guess.centre * is_level, PRIOR_WIDTH * (1 + is_level) * sd
    prior = DefaultPrior(distributions.Normal, arguments, centring)
    start = Start((whole @ root[:size, size])[undo], sd, whitening, prior)
    return LeastSquares(start, root[size, size], projection[:, size + 1 :])


def roots(design: Numbers) -> Numbers:
    """R of each data set's (column, row) design, square however few the rows."""
    xp = design.__array_namespace__()
    if isinstance(design, Array):
        return jax.vmap(linalg.triangle)(xp.nan_to_num(design).mT)
    root = xp.linalg.qr(xp.nan_to_num(design).mT, mode="r")
    return xp.pad(root, ((0, 0), (0, root.shape[2] - root.shape[1]), (0, 0)))


def dependent(design: Numbers, used: Numbers) -> Numbers:
    """Whether the columns before it explain each column, to the precision that files hold."""
    xp = design.__array_namespace__()
    root = roots(xp.where(used[:, None], design, 0))
    own = xp.abs(xp.diagonal(root, axis1=1, axis2=2))
    whole, centred = xp.linalg.norm(root, axis=1), xp.linalg.norm(root[:, 1:], axis=1)
    return ~((own > 1e-11 * whole) & (own > 1e-9 * centred))


def is_constant(values: Numbers, used: Numbers) -> Numbers:
    return values.max(1, where=used, initial=-np.inf) == values.min(1, where=used, initial=np.inf)


def check_rank(design: Numbers, used: Numbers, names: Sequence[str], where: str = "") -> Check:
    explained = dependent(design, used)

    def message(i: int) -> str:
        k, own = int(explained[i].argmax()), np.asarray(design[i][:, used[i]])
        if not np.isfinite(np.sum(own[k] ** 2)):
            return f"{names[k]!r} has values too large to square. Correct or rescale them."
        if np.ptp(own[k]) <= 1e-10 * np.abs(own[k]).max():
            return f"{names[k]!r} is constant{where}. Remove it from the formula."
        scaled = own[: k + 1] / np.linalg.norm(own[: k + 1], axis=1, keepdims=True)
        weights = np.linalg.lstsq(scaled[:k].T, scaled[k])[0]
        others = ", ".join(repr(names[int(c)]) for c in np.flatnonzero(np.abs(weights) > 1e-7))
        return f"{names[k]!r} is collinear with {others}{where}. Remove one of them."

    return Check(explained.any(axis=1), message)


def differenced(design: np.ndarray, rows: Rows) -> np.ndarray:
    """A batch's design less that of one row in each stratum, which takes out their intercepts."""
    stratum = 0 * rows.used if rows.response.stratum is None else rows.response.stratum
    reference, (dataset, row) = np.zeros((len(design), stratum.max() + 1), int), rows.used.nonzero()
    reference[dataset, stratum[dataset, row]] = row
    return design - np.take_along_axis(
        design, np.take_along_axis(reference, stratum, 1)[:, None], 2
    )
