"""Romann's samplers, which draw each row's true value instead of integrating it out.

For a linear outcome every step is a conjugate draw, made on the compressed rows, so a sweep costs
the same at any n. For a binary one, the true values and the coefficients take Metropolis steps.
A prior that is not flat or inverse gamma is honoured by a Metropolis correction.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import distributions

from mismeasure.engine import linalg
from mismeasure.engine.base import BLOCK_LENGTH, Block, Sampler, Status
from mismeasure.engine.batching import take
from mismeasure.engine.mode import Mode
from mismeasure.posterior.parameters import Slot, Support, Values
from mismeasure.regression import likelihood
from mismeasure.regression.dataset import Dataset, combine
from mismeasure.regression.model import Regression
from mismeasure.regression.outcomes.location_scale import SIGMA
from mismeasure.regression.parts import COEFFICIENTS, Gaussian
from mismeasure.regression.preparation import Prepared
from mismeasure.regression.structure import Structure

EXPOSURE, EXPOSURE_SD, ERROR_SD = (
    Slot(role, 0) for role in ("exposure", "exposure_sd", "error_sd")
)


def obstacle(structure: Structure, whole: Dataset) -> str | None:
    """What keeps Gibbs from serving a model, if anything."""
    priors, compressed = whole.priors, whole.pattern is not None
    if structure.is_grouped or whole.rows.sampling or whole.rows.counts is not None:
        return "clusters, counts or weights"
    if not (structure.outcome.is_linear or structure.outcome.is_binary):
        return "an outcome that is not plain gaussian or binomial"
    if len(structure.measurements) > 1 or not structure.is_additive:
        return "anything beyond one me() term with classical error and its own slope"
    if structure.outcome.is_linear and not compressed:
        return "a linear outcome whose error SD differs from row to row"
    if any(
        priors.limits[slot].are(Support.FIXED).any()
        for slot in {COEFFICIENTS, EXPOSURE} & {*priors.limits}
    ):
        return "a fixed coefficient"
    return None


@dataclasses.dataclass(frozen=True)
class LatentRegression(Regression):
    """The same model, whose quadrature serves only to find a start."""

    def refined(self) -> None:
        return None

    def audit(self, reported: Array, data: Prepared) -> Array:
        runaway = jax.vmap(lambda row: self._has_run_away(self.unpack(row, data), data))(reported)
        return jnp.where(runaway.any(), Status.RUNAWAY, Status.OK)


def _slope(structure: Structure, values: Values) -> Array:
    k = structure.own_slope(0) if structure.latent else None
    return jnp.zeros(()) if k is None else values[COEFFICIENTS][k]


class Chain(NamedTuple):
    values: Values
    latent: Array


class State(NamedTuple):
    key: Array
    chains: Chain
    step: Array  # a root of the random walk's covariance
    thinning: Array


class Noise(NamedTuple):
    """One sweep's random numbers, apart from the rows'. They are drawn for a block at a time."""

    normal: dict[Slot, Array]
    gamma: dict[Slot, Array]
    threshold: dict[Slot, Array]
    rest: Array  # χ², for the part of the true values that lies outside the compressed rows
    key: Array


def start(
    model: Regression,
    chains: int,
    data: Prepared,
    mode: Mode,
    key: Array,
    _: Array,
    thinning: Array,
) -> State:
    structure = model.structure

    def chain_at(position: Array) -> Chain:
        values, _ = model.locate(position, data)
        means = _given_readings(structure, values, data).mean
        return Chain(values, means[0] if means else data.rows.response.lower)

    key, scattering = jax.random.split(key)
    scatter = jax.random.normal(scattering, (chains, len(mode.position))) @ mode.root.T
    step = jnp.zeros(())
    if not structure.outcome.is_linear:
        # The ML covariance of the coefficients given the true values, scaled as Roberts et al. do.
        values, latent = chain_at(mode.position)
        design = structure.design(data.rows, [latent])
        chance = jax.nn.sigmoid(_predictor(structure, values, data, latent))
        root = linalg.triangle((design * jnp.sqrt(data.rows.used * chance * (1 - chance))).T)
        step = 2.4 / len(root) ** 0.5 * linalg.invert_triangle(root)
    return State(key, jax.vmap(chain_at)(mode.position + jnp.clip(scatter, -2, 2)), step, thinning)


def advance(model: Regression, data: Prepared, state: State) -> tuple[State, Block]:
    sweeper = _Sweeper(model, data, state.step)

    def run_chain(key: Array, chain: Chain) -> tuple[Chain, Array]:
        # Thinning keeps every few sweeps: stretches of a block's length are run that many times.
        def run_stretch(stretch: Array, carry: tuple[Chain, Array]) -> tuple[Chain, Array]:
            chain, kept = carry
            noise = sweeper.noise(jax.random.fold_in(key, stretch))
            chain, draws = jax.lax.scan(sweeper.sweep, chain, noise)
            sweep = (jnp.arange(BLOCK_LENGTH) + 1) * state.thinning - 1 - stretch * BLOCK_LENGTH
            here = (sweep >= 0) & (sweep < BLOCK_LENGTH)
            return chain, jnp.where(here[:, None], draws[sweep % BLOCK_LENGTH], kept)

        empty = jnp.zeros((BLOCK_LENGTH, len(model.start(data))))
        return jax.lax.fori_loop(0, state.thinning, run_stretch, (chain, empty))

    keys = jax.random.split(state.key, 1 + len(state.chains.latent))
    chains, draws = jax.vmap(run_chain)(keys[1:], state.chains)
    block = Block(jnp.moveaxis(draws, -1, 0), jnp.zeros(draws.shape[:2], bool))
    return state._replace(key=keys[0], chains=chains), block


def adapt(state: State, blocks_left: Array) -> State:
    return state


def _given_readings(structure: Structure, values: Values, data: Prepared) -> Gaussian:
    return take(likelihood.over_components(structure, values, data.rows, lambda c: c.posterior), 0)


def _predictor(structure: Structure, values: Values, data: Prepared, latent: Array) -> Array:
    eta = likelihood.error_free_predictor(structure, values, data.rows)
    return eta + _slope(structure, values) * latent


class _Sweeper:
    """The full conditionals of one data set, with everything constant worked out once."""

    def __init__(self, model: Regression, data: Prepared, step: Array) -> None:
        self.model, self.data, self.step = model, data, step
        self.structure, self.rows = model.structure, data.rows
        rows, structure = self.rows, self.structure
        self.counts = rows.used.astype(float)
        self.real: Any = rows.used
        if rows.share is not None:
            width = rows.columns.shape[1]
            self.counts = jnp.round(rows.share * width)
            self.real = jnp.arange(width)[:, None] < self.counts
        self.outside = self.counts - jnp.sum(jnp.atleast_2d(self.real), axis=0)
        df = {SIGMA: self.counts.sum(), EXPOSURE_SD: self.counts.sum()}
        if structure.measurements:
            self.noisy = rows.readings[0].seen & (rows.readings[0].noise > 0)
            df[ERROR_SD] = jnp.sum(self.counts * self.noisy) + data.evidence[0].df[0]
            self.exposure = self._solver(structure.exposure.design.columns)
        self.plain = [k for k, each in enumerate(structure.coefficients) if each.term is None]
        self.outcome = self._solver(tuple(structure.coefficients[k].column for k in self.plain))
        self.df = {slot: df[slot] for slot in df if slot in structure.slots and self._is_free(slot)}

    def _is_free(self, slot: Slot) -> bool:
        return bool(len(self.data.priors.limits[slot].free))

    def _solver(self, columns: tuple[Any, ...]) -> tuple[Array, Array]:
        """Q and R⁻¹ of these columns."""
        design = jnp.where(self.real, self.rows.columns[np.array(columns, int)], 0)
        design = design.reshape(len(columns), self.real.size).T
        inverse = linalg.invert_triangle(linalg.triangle(design))
        return design @ inverse, inverse

    def _conjugate(self, slot: Slot) -> tuple[Any, Any] | None:
        """The shape and rate of an inverse gamma prior on this SD's square."""
        for prior in self.data.priors.densities:
            inverse_gamma = isinstance(prior.distribution, distributions.InverseGamma)
            if prior.slot == slot and prior.quantity == "square" and inverse_gamma:
                return prior.distribution.concentration, prior.distribution.rate
        return None

    def noise(self, key: Array) -> Noise:
        keys = iter(jax.random.split(key, 16))

        def gamma(shape: Array) -> Array:
            return jax.random.gamma(next(keys), shape, (BLOCK_LENGTH, *jnp.shape(shape)))

        sizes = {slot: len(each.names) for slot, each in self.structure.slots.items()}
        shapes = [self.df[slot] / 2 + (self._conjugate(slot) or (0, 0))[0] for slot in self.df]
        rest = jnp.zeros((BLOCK_LENGTH, 1))
        if self.rows.share is not None and self.structure.measurements:
            rest = 2 * gamma(jnp.maximum(self.outside, 1) / 2) * (self.outside > 0)
        return Noise(
            normal={
                slot: jax.random.normal(next(keys), (BLOCK_LENGTH, sizes[slot]))
                for slot in (COEFFICIENTS, EXPOSURE)
                if slot in sizes
            },
            gamma=dict(zip(self.df, gamma(jnp.array(shapes)).T, strict=True)),
            threshold={
                slot: -jax.random.exponential(next(keys), (BLOCK_LENGTH,)) for slot in sizes
            },
            rest=rest,
            key=jax.random.split(next(keys), BLOCK_LENGTH),
        )

    def sweep(self, chain: Chain, noise: Noise) -> tuple[Chain, Array]:
        values, latent = chain
        rest = jnp.zeros(())
        if self.structure.measurements:
            latent, rest = self._draw_latent(values, latent, noise)
            values = self._draw_exposure_model(values, latent, rest, noise)
        if self.structure.outcome.is_linear:
            values = self._draw_linear_outcome(values, latent, rest.sum(), noise)
        else:
            values = self._walk_outcome(values, latent, noise)
        return Chain(values, latent), self.data.priors.pack(self.structure.slots, values)

    def _draw_latent(self, values: Values, latent: Array, noise: Noise) -> tuple[Array, Array]:
        """True values, and by pattern their sum of squares outside the compressed rows."""
        [mean], [[variance]] = _given_readings(self.structure, values, self.data)
        drawing, accepting = jax.random.split(noise.key)
        normal = self.real * jax.random.normal(drawing, latent.shape, jnp.float32)
        if self.structure.outcome.is_linear:
            slope = _slope(self.structure, values)
            gain = slope * variance / (values[SIGMA][0] ** 2 + slope**2 * variance)
            misfit = self.rows.response.lower - _predictor(self.structure, values, self.data, mean)
            variance *= 1 - gain * slope
            return mean + gain * misfit + jnp.sqrt(variance) * normal, variance * noise.rest
        # Proposed from the readings alone, so the outcome alone decides.
        proposal = mean + jnp.sqrt(variance) * normal
        change = self._outcome_log_likelihood(values, proposal)
        change -= self._outcome_log_likelihood(values, latent)
        accept = change > -jax.random.exponential(accepting, latent.shape, jnp.float32)
        return jnp.where(accept, proposal, latent), jnp.zeros(1)

    def _draw_exposure_model(
        self, values: Values, latent: Array, rest: Array, noise: Noise
    ) -> Values:
        fitted: Any = 0.0
        if EXPOSURE in values:
            basis, inverse = self.exposure
            whitened = latent.ravel() @ basis + values[EXPOSURE_SD] * noise.normal[EXPOSURE]
            values = self._offer(values, EXPOSURE, inverse @ whitened, noise)
            fitted = combine(
                values[EXPOSURE], self.structure.exposure.design.columns, self.rows.columns
            )
        squares = jnp.sum(self.real * (latent - fitted) ** 2) + rest.sum()
        values = self._draw_sd(values, EXPOSURE_SD, squares, noise)
        readings = self.rows.readings[0]
        precision = self.noisy / jnp.where(self.noisy, readings.noise, 1)
        squares = jnp.sum(self.real * precision * (latent - readings.best) ** 2)
        squares += jnp.sum(precision * rest) + jnp.sum(self.data.evidence[0].root ** 2)
        return self._draw_sd(values, ERROR_SD, squares, noise)

    def _draw_linear_outcome(
        self, values: Values, latent: Array, rest: Array, noise: Noise
    ) -> Values:
        """The slope with the other coefficients integrated out, then those given the slope."""
        (basis, inverse), response = self.outcome, self.rows.response.lower.ravel()
        shocks = values[SIGMA] * noise.normal[COEFFICIENTS]
        slope, draw = jnp.zeros(1), jnp.zeros(0)
        if self.structure.measurements:
            apart = latent.ravel() - basis @ (latent.ravel() @ basis)
            information = apart @ apart + rest
            slope = draw = apart @ response / information + shocks[-1:] / jnp.sqrt(information)
        others = inverse @ ((response - slope * latent.ravel()) @ basis + shocks[: len(inverse)])
        order = self.plain + [k for k in range(len(shocks)) if k not in self.plain]
        draw = jnp.concatenate([others, draw])[np.argsort(order)]
        values = self._offer(values, COEFFICIENTS, draw, noise)
        residual = self.rows.response.lower - _predictor(self.structure, values, self.data, latent)
        slope = _slope(self.structure, values)
        return self._draw_sd(values, SIGMA, jnp.sum(residual**2) + slope**2 * rest, noise)

    def _walk_outcome(self, values: Values, latent: Array, noise: Noise) -> Values:
        proposal = values[COEFFICIENTS] + self.step @ noise.normal[COEFFICIENTS]
        change = self._outcome_log_likelihood(values | {COEFFICIENTS: proposal}, latent)
        change -= self._outcome_log_likelihood(values, latent)
        return self._offer(values, COEFFICIENTS, proposal, noise, jnp.sum(self.real * change))

    def _outcome_log_likelihood(self, values: Values, latent: Array) -> Array:
        eta = _predictor(self.structure, values, self.data, latent)
        return self.structure.outcome.log_density(values, self.rows.response, eta)

    def _draw_sd(self, values: Values, slot: Slot, squares: Array, noise: Noise) -> Values:
        if slot not in self.df:
            return values
        conjugate = self._conjugate(slot)
        sd = jnp.sqrt((squares / 2 + (conjugate or (0, 0))[1]) / noise.gamma[slot])[None]
        if conjugate:
            return values | {slot: sd}
        # It was drawn as if the prior were 1 / sd.
        return self._offer(values, slot, sd, noise, jnp.log(sd / values[slot])[0])

    def _offer(
        self, values: Values, slot: Slot, draw: Array, noise: Noise, ratio: Any = 0
    ) -> Values:
        """Accept a draw with the log probability `ratio` plus the change in its log prior."""
        limits = self.data.priors.limits[slot]
        for prior in self.data.priors.densities:
            if prior.slot == slot:
                ratio += prior.log_density({slot: draw}) - prior.log_density(values)
        accept = (ratio > noise.threshold[slot]) & jnp.all(
            (limits.lower < draw) & (draw < limits.upper)
        )
        return values | {slot: jnp.where(accept, draw, values[slot])}


GIBBS = Sampler(
    "gibbs", start, advance, adapt, tuning=0.0, warmup_blocks=1, draws_per_ess=150, thinning=10
)
