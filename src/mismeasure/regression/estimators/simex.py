"""Simulation extrapolation (Cook and Stefanski 1994), and its form for misclassification.

Each copy adds Normal(0, ζτ²/k) noise to the mean of a row's k readings. Copies come in pairs with
opposite noise, and use the same standard noise at every ζ. That leaves the estimator's expectation
alone and takes most of the Monte Carlo error out of the extrapolation.
"""

import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import chdtri

from mismeasure.engine.batching import map_within_memory, take
from mismeasure.errors import InputError
from mismeasure.posterior.parameters import Kind, Slot
from mismeasure.regression.estimators import extrapolants, wald
from mismeasure.regression.estimators.base import (
    Estimates,
    Method,
    Settings,
    from_points,
    over_rows,
    refuse_fixed_outcome,
)
from mismeasure.regression.estimators.naive import Refitter, recorded_design
from mismeasure.regression.preparation import Sample
from mismeasure.regression.structure import ACCURACY, Structure, design_at

INTERVALS = ("jackknife", "asymptotic", "bootstrap")
BOOTSTRAP_DRAWS = 1000
CURVE_POINTS = 61
MOST_NOISE = 1_000_000_000


@dataclasses.dataclass(frozen=True)
class SimexOptions:
    """`copies` is B. `interval` is jackknife, asymptotic, or Romann's added-variance bootstrap."""

    copies: int = 100
    zeta: Sequence[float] = (0.5, 1.0, 1.5, 2.0)
    extrapolant: str = "quadratic"
    interval: str = "jackknife"

    def __post_init__(self) -> None:
        if not isinstance(self.copies, numbers.Integral) or not 2 <= self.copies <= 100_000:
            raise InputError(
                f"copies must be a whole number from 2 to 100,000, not {self.copies!r}."
            )
        if self.extrapolant == "rational":
            object.__setattr__(self, "extrapolant", "nonlinear")
        for name, known in (("extrapolant", extrapolants.EXTRAPOLANTS), ("interval", INTERVALS)):
            if getattr(self, name) not in known:
                raise InputError(
                    f"{name}={getattr(self, name)!r} is not one of {', '.join(known)}."
                )
        try:
            zeta = sorted({float(value) for value in np.ravel(self.zeta)} - {0.0})
        except (TypeError, ValueError):
            zeta = []
        least = 1 if self.extrapolant == "linear" else 2
        if len(zeta) < least or not all(0 < value < np.inf for value in zeta):
            raise InputError(
                f"zeta needs at least {least} distinct positive numbers: {self.zeta!r}."
            )
        object.__setattr__(self, "zeta", tuple(zeta))


class Path(NamedTuple):
    """The outcome's parameters at each ζ from 0 up, and the fitted curve from −1 up."""

    means: Array
    curve: Array


class _Errors(NamedTuple):
    """Each term's τ with its degrees of freedom, and the sensitivity and specificity."""

    sd: Array
    df: Array
    accuracy: Array
    validated: Array  # how many rows each accuracy rests on


def _squares_by_row(sample: Sample) -> tuple[list[Array], list[Array]]:
    pairs = list(zip(sample.rows.readings, sample.replication, strict=True))
    squares = [each.within + each.compared * (each.mean - own.best) ** 2 for own, each in pairs]
    return squares, [each.within_df + (each.compared > 0) for _, each in pairs]


def _estimate_errors(sample: Sample) -> _Errors:
    def unless_fixed(slot: Slot, estimate: Array) -> Array:
        limits = sample.priors.limits[slot]
        return jnp.where(limits.are(Kind.FIXED), limits.lower, estimate)

    squares, df = (jnp.array([jnp.sum(each) for each in part]) for part in _squares_by_row(sample))
    sd = [
        unless_fixed(Slot("error_sd", j), jnp.sqrt(squares[j] / df[j]))[0] for j in range(len(df))
    ]
    accuracy, validated = jnp.zeros(0), jnp.zeros(0)
    if sample.rows.misclassified is not None:
        reading, truth, _ = sample.rows.misclassified
        classes = (truth == jnp.array([[1], [0]])) & ~jnp.isnan(reading)
        validated = classes.sum(axis=1)
        accuracy = unless_fixed(ACCURACY, jnp.sum(classes & (reading == truth), axis=1) / validated)
    return _Errors(jnp.array(sd), df, accuracy, validated)


def _noisier_design(
    structure: Structure, sample: Sample, errors: _Errors, key: Array, normals: Array, zeta: Array
) -> Array:
    """`normals` blur the `me` terms, and `key` flips the `mc` term."""
    rows = sample.rows
    latents = [
        each.recorded + sd * jnp.sqrt(zeta) * jnp.sqrt(jnp.nan_to_num(each.recorded_noise)) * normal
        for each, sd, normal in zip(sample.replication, errors.sd, normals, strict=True)
    ]
    if rows.misclassified is not None:
        # The misclassification matrix to the power ζ (Küchenhoff, Mwalili and Lesaffre 2006).
        reading, youden = jnp.nan_to_num(rows.misclassified.reading), errors.accuracy.sum() - 1
        share = (1 - youden**zeta) / jnp.maximum(1 - youden, 1e-12)
        chance = share * (1 - jnp.where(reading == 1, errors.accuracy[0], errors.accuracy[1]))
        flipped = jax.random.uniform(key, reading.shape) < chance
        rows = rows.given(jnp.where(flipped, 1 - reading, reading))
    return design_at(structure, rows, latents)


def _extrapolate(
    structure: Structure, options: SimexOptions, sample: Sample, key: Array, errors: _Errors
) -> tuple[wald.Point, Path]:
    design = recorded_design(structure, sample)
    refitter = Refitter.around(structure.family, sample.rows, design)
    naive = refitter.solve(refitter.whiten(design), refitter.start)
    asymptotic = options.interval == "asymptotic"
    blurring, flipping = jax.random.split(key)
    pairs = (options.copies + 1) // 2
    normals = jax.random.normal(
        blurring, (pairs, len(structure.terms), design.shape[1]), jnp.float32
    )

    def at(starts: Array, zeta: Array) -> tuple[Array, tuple[Array, ...]]:
        def refit(pair: tuple[Array, Array]) -> tuple[Any, Any]:
            copy, start = pair
            noise = jax.random.fold_in(flipping, copy), (1 - 2 * (copy % 2)) * normals[copy // 2]
            white = refitter.whiten(_noisier_design(structure, sample, errors, *noise, zeta))
            found = refitter.solve_nearby(white, start)
            return found, found.covariance @ refitter.scores(
                white, found.position
            ) if asymptotic else 0

        found, influence = map_within_memory(
            refit, (jnp.arange(len(starts)), starts), 4 * design.size
        )
        between = jnp.atleast_2d(jnp.cov(found.position.T, bias=bool(structure.terms)))
        variance = influence.mean(0) if asymptotic else found.covariance.mean(0) - between
        return found.position, (found.position.mean(0), variance, found.converged.all())

    first = naive.covariance
    if asymptotic:
        first = first @ refitter.scores(refitter.whiten(design), naive.position)
    means, variances, converged = jax.tree.map(
        lambda own, noisy: jnp.concatenate([own[None], noisy]),
        (naive.position, first, naive.converged),
        jax.lax.scan(at, jnp.tile(naive.position, (options.copies, 1)), jnp.array(options.zeta))[1],
    )

    kind, zeta, size = options.extrapolant, np.array([0, *options.zeta]), len(design)
    curvature = extrapolants.fit_curvature(kind, zeta, means[:, :size])
    curve = (
        extrapolants.weights(kind, zeta, np.linspace(-1, zeta[-1], CURVE_POINTS), curvature) @ means
    )
    variance = jnp.tensordot(extrapolants.weights(kind, zeta, -1, curvature, True), variances, 1)
    covariance = variance @ variance.T if asymptotic else variance
    path = Path(jax.vmap(refitter.report)(means), jax.vmap(refitter.report)(curve))
    return refitter.point(curve[0], covariance, converged.all()), path


def _bootstrap_ends(most: int, sample: Sample, key: Array) -> Array:
    """(end, term): percentile bootstrap limits for τ, from up to `most` rows that show it."""
    ends = []
    for j, (squares, df) in enumerate(zip(*_squares_by_row(sample), strict=True)):
        count, (showing,) = jnp.sum(df > 0), jnp.nonzero(df > 0, size=most)
        own = jax.random.fold_in(jax.random.split(key)[1], j)
        picks = jax.random.uniform(own, (BOOTSTRAP_DRAWS, most), jnp.float32)
        rows, real = showing[(picks.astype(float) * count).astype(int)], jnp.arange(most) < count
        sds = jnp.sqrt((squares[rows] * real).sum(1) / (df[rows] * real).sum(1))
        ends.append(jnp.quantile(sds, jnp.array([0.025, 0.975])))
    return jnp.stack(ends, axis=1)


def _simex(
    structure: Structure, options: SimexOptions, sample: Sample, key: Array, sd: Array
) -> tuple[wald.Point, Path, Array]:
    """With each free τ at `sd`, or as estimated where that is NaN. Also gives their df."""
    errors = _estimate_errors(sample)
    slots = [slot for slot in structure.sizes if slot.role in ("error_sd", "accuracy")]
    free = np.array([k is not Kind.FIXED for s in slots for k in sample.priors.limits[s].kinds])
    sd = jnp.where(free[: len(sd)] & ~jnp.isnan(sd), sd, errors.sd)
    copying = jax.random.split(key)[0]
    point, path = _extrapolate(structure, options, sample, copying, errors._replace(sd=sd))
    binomial = errors.accuracy * (1 - errors.accuracy) / errors.validated
    variance = jnp.append(sd**2 / (2 * errors.df), binomial)[free]
    point = point._replace(
        estimate=jnp.append(point.estimate, jnp.append(sd, errors.accuracy)[free]),
        covariance=jax.scipy.linalg.block_diag(point.covariance, jnp.diag(variance)),
    )
    return wald.checked(point), path, errors.df[free[: len(sd)]]


def estimate(
    structure: Structure, sample: Sample, keys: np.ndarray, settings: Settings
) -> Estimates:
    options, over = settings.options, functools.partial(over_rows, run=settings.run, sample=sample)
    _refuse_undefined(structure, options)
    refuse_fixed_outcome("simex", sample)
    if options.copies * sample.rows.used.shape[1] * max(1, len(structure.terms)) > MOST_NOISE:
        raise InputError(
            f"Copies times rows times me() terms may be {MOST_NOISE:,} at most. Lower `copies`."
        )
    ends: Any = []
    if options.interval == "bootstrap":
        most = max(int(np.sum(df > 0, axis=1).max()) for df in _squares_by_row(sample)[1])
        bootstrap = over(_bootstrap_ends, 1 << max(4, (most - 1).bit_length()), repeats=100)
        ends = bootstrap(sample, keys).swapaxes(0, 1)
        options = dataclasses.replace(options, interval="jackknife")
    fit = over(_simex, structure, options, repeats=options.copies)
    point, paths, df = fit(sample, keys, np.full((len(keys), len(structure.terms)), np.nan))
    path = np.array([0, *options.zeta]), take(paths, 0)
    found = from_points(point, structure, sample, SIMEX.roles, path)

    summary, status = found.summary, found.status
    sds = slice(paths.means.shape[-1], paths.means.shape[-1] + df.shape[1])
    df = df[..., None]
    summary[:, sds, 2:] = summary[:, sds, :1] * np.sqrt(df / chdtri(df, [0.025, 0.975]))
    if len(ends):
        low, high = (
            from_points(fit(sample, keys, end)[0], structure, sample, SIMEX.roles) for end in ends
        )
        both = np.array([low.summary, high.summary])
        summary[..., 2], summary[..., 3] = both[..., 2].min(0), both[..., 3].max(0)
        summary[:, sds, 2:] = np.moveaxis(both[:, :, sds, 0], 0, -1)
        status = np.max([status, low.status, high.status], axis=0)
    return found._replace(status=status)


def _refuse_undefined(structure: Structure, options: SimexOptions) -> None:
    for term in structure.terms:
        if term.error in ("berkson", "calibrated") or term.has_limit:
            what = "a detection limit" if term.has_limit else f"{term.error} error"
            raise InputError(
                f"method='simex' is not defined for {what}. Use bayes, ml or calibration."
            )
    if structure.prevalence is not None and options.interval == "bootstrap":
        raise InputError("SIMEX's interval='bootstrap' is not defined for mc(). Use jackknife.")


SIMEX = Method(
    "SIMEX", estimate, wald.STATISTICS, ("coefficients", "scale", "error_sd", "accuracy")
)
