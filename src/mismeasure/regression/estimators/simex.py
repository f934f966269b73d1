"""Simulation extrapolation (Cook and Stefanski 1994), and its form for misclassification.

Each copy adds Normal(0, ζτ²/k) noise to the mean of a row's k readings. Copies come in pairs with
opposite noise, and use the same standard noise at every ζ. That leaves the estimator's expectation
alone and takes most of the Monte Carlo error out of the extrapolation.
"""

import dataclasses
import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import chdtri

from mismeasure.engine.batching import map_within_memory
from mismeasure.errors import InputError
from mismeasure.posterior.parameters import Slot, Support, Values
from mismeasure.posterior.settings import as_record
from mismeasure.regression import sandwich
from mismeasure.regression.dataset import Dataset
from mismeasure.regression.estimators import extrapolants, wald
from mismeasure.regression.estimators.base import Estimate, Estimator, Path
from mismeasure.regression.examination import validation_weights
from mismeasure.regression.individuals import written_out
from mismeasure.regression.refitting import recorded_design, refitter_for
from mismeasure.regression.refitting.base import Solution
from mismeasure.regression.structure import Structure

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


def _estimate_errors(structure: Structure, dataset: Dataset, sds: Array) -> tuple[Values, Values]:
    """Each τ, and the sensitivity and specificity, with their variances.

    A τ is as estimated where its entry in `sds` is NaN.
    """
    values, variances, rows = {}, {}, dataset.rows
    weight = rows.among(rows.leads if structure.is_shared else rows.used | True) * 1.0
    if (chosen := validation_weights(structure, dataset)) is not None:
        weight *= chosen
    for part, sd in zip(structure.measurements, sds, strict=True):
        own, df = part.by_moments(dataset, weight)
        values[part.sd] = jnp.where(jnp.isnan(sd), own, sd)[None]
        variances[part.sd] = values[part.sd] ** 2 / (2 * df)
    for error, _ in structure.discrete:
        found, variance = error.by_moments(rows, weight)
        values, variances = values | found, variances | variance
    for slot, limits in dataset.priors.limits.items():
        if slot in values:
            values[slot] = jnp.where(limits.are(Support.FIXED), limits.lower, values[slot])
    return values, variances


def _noisier(
    structure: Structure, dataset: Dataset, errors: Values, key: Array, normals: Array, zeta: Array
) -> tuple[Array, Array]:
    """The design and the outcome. `normals` blur the `me` terms, and `key` flips the `mc` terms."""
    rows, latents, state = dataset.rows, [], []
    place = rows.leader if structure.is_shared else slice(None)  # a person's rows share their noise
    for part, own, normal in zip(structure.measurements, dataset.replicates, normals, strict=True):
        sd = errors[part.sd][0] * jnp.sqrt(own.unit / own.present.sum(axis=0).clip(1))
        latents.append(own.recorded + sd * jnp.sqrt(zeta) * normal[place])
    for error, _ in structure.discrete:
        own_key = jax.random.fold_in(key, error.place) if error.place else key
        state.append(error.noisier(own_key, errors, error.of(rows), zeta)[place])
    rows = structure.given(rows, state)
    return structure.design(rows, latents), rows.response.lower


def _extrapolate(
    structure: Structure, options: SimexOptions, dataset: Dataset, key: Array, errors: Values
) -> tuple[wald.Point, Path]:
    design = recorded_design(structure, dataset)
    refitter = refitter_for(structure, dataset, design)
    naive = refitter.solve(refitter.whiten(design), refitter.start)
    asymptotic = options.interval == "asymptotic" or bool(dataset.rows.sampling)
    blurring, flipping = jax.random.split(key)
    pairs = (options.copies + 1) // 2
    normals = jax.random.normal(
        blurring, (pairs, len(structure.measurements), design.shape[1]), jnp.float32
    )

    def at(starts: Array, zeta: Array) -> tuple[Array, tuple[Array, ...]]:
        def refit(pair: tuple[Array, Array]) -> tuple[Solution, Array | int]:
            copy, start = pair
            noise = jax.random.fold_in(flipping, copy), (1 - 2 * (copy % 2)) * normals[copy // 2]
            noisy, outcome = _noisier(structure, dataset, errors, *noise, zeta)
            own = refitter.with_outcome(outcome) if structure.outcome_error else refitter
            found = own.solve_nearby(white := own.whiten(noisy), start)
            return found, found.covariance @ own.scores(white, found.position) if asymptotic else 0

        found, influence = map_within_memory(
            refit, (jnp.arange(len(starts)), starts), 4 * design.size
        )
        between = jnp.atleast_2d(jnp.cov(found.position.T, bias=bool(structure.measurements)))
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
    covariance = sandwich.covariance(variance, dataset.rows) if asymptotic else variance
    path = Path(
        jnp.asarray(zeta), jax.vmap(refitter.report)(means), jax.vmap(refitter.report)(curve)
    )
    point = wald.refitted(
        refitter, refitter.whiten(design), Solution(curve[0], covariance, converged.all())
    )
    return point, path


def _bootstrap_ends(most: int, tails: tuple[float, ...], dataset: Dataset, key: Array) -> Array:
    """(end, term): percentile bootstrap limits for τ, from up to `most` rows that show it."""
    ends = []
    for j, (squares, df) in enumerate((each.squares, each.df) for each in dataset.replicates):
        count, (showing,) = jnp.sum(df > 0), jnp.nonzero(df > 0, size=most)
        own = jax.random.fold_in(jax.random.split(key)[1], j)
        picks = jax.random.uniform(own, (BOOTSTRAP_DRAWS, most), jnp.float32)
        rows, real = showing[(picks.astype(float) * count).astype(int)], jnp.arange(most) < count
        sds = jnp.sqrt((squares[rows] * real).sum(1) / (df[rows] * real).sum(1))
        ends.append(jnp.quantile(sds, jnp.array(tails)))
    return jnp.stack(ends, axis=1)


def _simex(
    structure: Structure, options: SimexOptions, dataset: Dataset, key: Array, sds: Array
) -> tuple[wald.Point, Path]:
    errors, variances = _estimate_errors(structure, dataset, sds)
    point, path = _extrapolate(structure, options, dataset, jax.random.split(key)[0], errors)
    if not errors:
        return wald.checked(point), path
    estimate, variance = (dataset.priors.pack(errors, each) for each in (errors, variances))
    point = point._replace(
        estimate=jnp.append(point.estimate, estimate),
        covariance=jax.scipy.linalg.block_diag(point.covariance, jnp.diag(variance)),
    )
    return wald.checked(point), path


@dataclasses.dataclass(frozen=True)
class Simex(Estimator):
    name, title = "simex", "SIMEX"
    models_truth = False

    options: SimexOptions = SimexOptions()

    def with_options(self, options: object) -> "Simex":
        return dataclasses.replace(self, options=as_record(options, SimexOptions))

    def slots(self, structure: Structure) -> list[Slot]:
        own = [each.sd for each in structure.measurements]
        own += [error.accuracy for error, _ in structure.discrete]
        return [*structure.outcome_slots, *filter(structure.slots.__contains__, own)]

    def obstacle(self, structure: Structure, whole: Dataset) -> str | None:
        for part in structure.measurements:
            unserved = {
                "a detection limit": part.has_limit,
                "mi()": part.is_exact,
                f"{part.name} error": not part.takes_noise,
                "a mismeasured outcome": part.of_outcome,
                "a reference that has error": not part.has_true_value,
                "shifts": part.shifts,
                "me() with by=": part.levels > 1,
            }
            for what in filter(unserved.get, unserved):
                return f"method='simex' is not defined for {what}. Use bayes, ml or calibration."
        if any(error.is_exact for error, _ in structure.discrete):
            return "method='simex' is not defined for mi(). Use bayes, ml or calibration."
        if structure.discrete and self.options.interval == "bootstrap":
            return "SIMEX's interval='bootstrap' is not defined for mc(). Use jackknife."
        return super().obstacle(structure, whole)

    def estimate(self, structure: Structure, batch: Dataset, keys: np.ndarray) -> Estimate:
        options, terms, batch = self.options, len(structure.measurements), written_out(batch)
        if options.copies * batch.rows.used.shape[1] * max(1, terms) > MOST_NOISE:
            raise InputError(
                f"Copies times rows times me() terms may be {MOST_NOISE:,} at most. Lower `copies`."
            )
        if options.interval == "bootstrap":
            options = dataclasses.replace(options, interval="jackknife")
        fit = self.over(batch, _simex, structure, options, repeats=options.copies)
        point, path = fit(batch, keys, np.full((len(keys), terms), np.nan))
        found = self.from_points(point, structure, batch)._replace(path=path)
        summary, first = found.summary, path.means.shape[-1]
        tails = tuple(np.round([(1 - self.run.level) / 2, (1 + self.run.level) / 2], 15).tolist())
        free = [
            each.term for each in structure.measurements if len(batch.priors.limits[each.sd].free)
        ]
        for place, j in enumerate(free, first):
            if structure.measurements[j].stated_by != structure.measurements[j].sd:
                continue
            df = batch.replicates[j].df.sum(axis=1, keepdims=True)
            summary[:, place, 2:] = summary[:, place, :1] * np.sqrt(df / chdtri(df, tails))
        if self.options.interval != "bootstrap":
            return found

        most = max(int(np.sum(each.df > 0, axis=1).max()) for each in batch.replicates)
        bootstrap = self.over(
            batch, _bootstrap_ends, 1 << max(4, (most - 1).bit_length()), tails, repeats=100
        )
        low, high = (
            self.from_points(fit(batch, keys, end)[0], structure, batch)
            for end in bootstrap(batch, keys).swapaxes(0, 1)
        )
        both, sds = np.array([low.summary, high.summary]), slice(first, first + len(free))
        summary[..., 2], summary[..., 3] = both[..., 2].min(0), both[..., 3].max(0)
        summary[:, sds, 2:] = np.moveaxis(both[:, :, sds, 0], 0, -1)
        return found._replace(status=np.max([found.status, low.status, high.status], axis=0))
