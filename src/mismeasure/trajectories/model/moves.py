"""The updates of one chain of the blocked sampler. Each leaves the posterior as it is.

Given the population, subjects are independent, so one pass over the readings tries a proposal
for every subject. Given the subjects, the population's medians and SDs need no readings at all.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri

from mismeasure.engine import linalg
from mismeasure.trajectories.model.kinetics import TILE, Cohort, Kinetics, Parameters, combine
from mismeasure.trajectories.model.proposals import (
    LOGISTIC_SCALE,
    accepted,
    logistic,
    logistic_log_density,
    tuned,
)
from mismeasure.trajectories.model.timing import log_hyperpriors

Proposal = tuple[Array, Array]  # subjects' parameters, and each one's log Hastings ratio


class Blocks(NamedTuple):
    """One of something for each block of parameters that has a proposal of its own."""

    subjects: Any  # (4, subject)
    assay: Any  # (4, 1)
    population: Any  # (column + 1, trait): coefficients, then the log SD

    @classmethod
    def of(cls, at: Parameters) -> "Blocks":
        return cls(at.subjects, at.assay[:, None], jnp.vstack([at.coefficients.T, at.spreads]))


class Chain(NamedTuple):
    at: Parameters
    log_likelihoods: Array  # (subject,)
    log_steps: Blocks  # of random walks, one a vector


class StandIns(NamedTuple):
    """Gaussians close to the priors. They shape proposals, and so affect only speed."""

    mean: Array  # (trait, column), as is the next
    sd: Array
    # A root of the prior's covariance in whose coordinates XᵀX is diagonal, and that diagonal.
    basis: Array  # (trait, direction, column)
    information: Array  # (trait, direction)
    spread_sd: Array
    peak_time: tuple[Array, Array]  # mean and SD

    @classmethod
    def of(cls, data: Cohort) -> "StandIns":
        mean, sd = (each.reshape(3, -1) for each in data.priors.coefficients.gaussian())
        gram = sd[:, :, None] * (data.design @ data.design.T) * sd[:, None]
        information, directions = jax.vmap(linalg.eigh)(gram)
        return cls(
            mean,
            sd,
            directions.mT * sd[:, None],
            jnp.maximum(information, 0),
            data.priors.spreads.gaussian()[1],
            data.priors.peak_time.gaussian(),
        )


def movable(model: Kinetics, data: Cohort) -> Blocks:
    coefficients, spreads, assay, peak_time = (prior.free for prior in data.priors)
    own = np.append(coefficients if model.lone else model.varies, peak_time)
    return Blocks(own[:, None], assay[:, None], np.vstack([coefficients.reshape(3, -1).T, spreads]))


def _choose(condition: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


@dataclasses.dataclass(frozen=True)
class Moves:
    """Each method takes a chain and uniform random numbers."""

    model: Kinetics
    data: Cohort
    stand_ins: StandIns
    guides: Blocks
    gain: Array  # of the step sizes' adaptation, which is 0 after warm-up

    def redraw_subjects(self, chain: Chain, uniform: Array) -> Chain:
        """Propose each subject afresh from the shape that warm-up found. Takes (5, subject)."""
        proposal = self.guides.subjects.redraw(chain.at.subjects, uniform[:4])
        return self._try_subjects(chain, proposal, uniform[4])[0]

    def shift_subjects(self, chain: Chain, uniform: Array, turn: Array) -> Chain:
        """Walk, slide or leap, according to the turn. Takes (7, subject)."""
        kinds = (self._walk, self._slide, self._leap)
        chain, moved = self._try_subjects(
            chain, jax.lax.switch(turn, kinds, chain, uniform[:6]), uniform[6]
        )
        log_step = tuned(chain.log_steps.subjects, moved, self.gain * (turn == 0))
        return chain._replace(log_steps=chain.log_steps._replace(subjects=log_step))

    def _walk(self, chain: Chain, uniform: Array) -> Proposal:
        step = jnp.exp(chain.log_steps.subjects) * self.guides.subjects.step(uniform[:4])
        return chain.at.subjects + step, jnp.zeros(len(self.data.real))

    def _slide(self, chain: Chain, uniform: Array) -> Proposal:
        """Move the peak along one side's line, a curved ridge when only that side was seen.

        The other side's duration takes a step too. The Jacobian is 1.
        """
        old, free = chain.at.subjects, self.guides.subjects.free
        _, sd = self._expected(chain.at)
        rising = uniform[0] < 0.3  # it is mostly the rise that tests miss
        along = logistic(uniform[1]) * uniform[2] * LOGISTIC_SCALE * sd[0]
        across = logistic(uniform[3]) * LOGISTIC_SCALE * jnp.where(rising, sd[2], sd[1])
        steps = [along, jnp.where(rising, along, across), jnp.where(rising, across, along)]
        traits = old[:3] + free[:3] * jnp.stack(steps)
        longer = jnp.exp(traits[1:]) - jnp.exp(old[1:3])
        peak_time = old[3] + free[3] * jnp.where(rising, longer[0], -longer[1])
        return jnp.vstack([traits, peak_time]), jnp.zeros_like(peak_time)

    def _leap(self, chain: Chain, uniform: Array) -> Proposal:
        """Reach another mode: redraw some traits from the population, and mostly move the peak."""
        old, free = chain.at.subjects, self.guides.subjects.free
        mean, sd = self._expected(chain.at)
        scale = jnp.where(free[:3], LOGISTIC_SCALE * sd, 1)
        # One uniform's leading bits choose what changes, and the rest are a uniform of their own.
        choices, rest = jnp.divmod(uniform[3] * 32, 1)
        bits = ((choices.astype(int) >> np.arange(5)[:, None]) & 1) == 1
        chosen, noise = free[:3] & bits[:3], logistic(uniform[:3])
        log_ratio = logistic_log_density((old[:3] - mean) / scale, chosen)
        log_ratio -= logistic_log_density(noise, chosen)

        step = (2 * rest - 1) / (1 - jnp.abs(2 * rest - 1))  # of density ½ / (1 + |step|)²
        centre, spread = self._likely_peak_time(chain.at)
        afresh, across = free[3] & bits[3], free[3] & bits[4]
        hop = old[3] + across * (self._gaps(uniform[4:]) + 0.3 * spread * step)
        back = jnp.log((1 + jnp.abs(step)) / (1 + jnp.abs(old[3] - centre) / spread))
        traits = jnp.where(chosen, mean + scale * noise, old[:3])
        new = jnp.vstack([traits, jnp.where(afresh, centre + spread * step, hop)])
        return new, log_ratio + jnp.where(afresh, 2 * back, 0)

    def _likely_peak_time(self, at: Parameters) -> tuple[Array, Array]:
        """A centre and a scale for proposing each subject's afresh."""
        data = self.data
        if data.timing is None:
            return self.stand_ins.peak_time
        mean, sd = data.timing.moments(at.timing)
        near_the_readings = data.guess[3], data.priors.peak_time.unit
        return _choose(data.count_detected > 0, near_the_readings, (mean[0], sd[0]))

    def _gaps(self, uniform: Array) -> Array:
        """The time between two of each subject's positive tests, taken at random."""
        data = self.data
        places = data.first_detected + (uniform * data.count_detected).astype(int)
        ends = data.detected.time.at[places % TILE, places // TILE].get(mode="clip")
        return jnp.where(data.count_detected > 0, ends[0] - ends[1], 0)

    def _expected(self, at: Parameters) -> tuple[Array, Array]:
        """The mean and SD of subjects' traits before their readings are seen."""
        if self.model.lone:
            return self.stand_ins.mean, jnp.minimum(self.stand_ins.sd, 2)
        return self.model.population(at, self.data)

    def _subject_log_priors(self, subjects: Array, at: Parameters) -> Array:
        priors = self.data.priors
        timing = self.model.timing_log_priors(subjects[3], at.timing, self.data)
        if self.model.lone:
            return timing + priors.coefficients.log_densities(subjects[:3, 0]).sum()
        mean, sd = self.model.population(at, self.data)
        varying = np.flatnonzero(self.model.varies)
        return timing - 0.5 * sum(((subjects[k] - mean[k]) / sd[k]) ** 2 for k in varying)

    def _try_subjects(
        self, chain: Chain, proposal: Proposal, uniform: Array
    ) -> tuple[Chain, Array]:
        at, (new, log_ratio) = chain.at, proposal
        log_likelihoods = self.model.log_likelihoods(new, at.assay, self.data)
        log_ratio += log_likelihoods - chain.log_likelihoods
        log_ratio += self._subject_log_priors(new, at) - self._subject_log_priors(at.subjects, at)
        moved = accepted(log_ratio, uniform)
        at = at._replace(subjects=jnp.where(moved, new, at.subjects))
        if self.model.lone:
            at = at._replace(coefficients=at.subjects[:3])
        log_likelihoods = jnp.where(moved, log_likelihoods, chain.log_likelihoods)
        return Chain(at, log_likelihoods, chain.log_steps), moved

    def update_assay(self, chain: Chain, uniform: Array, walking: Array) -> Chain:
        """σ and the mixture together. Takes (5,).

        Which results are false is summed out, since sampling that would slow the weights.
        """
        guide, old, log_step = self.guides.assay, chain.at.assay[:, None], chain.log_steps.assay
        walk = old + jnp.exp(log_step) * guide.step(uniform[:4, None])
        new, log_ratio = _choose(walking, (walk, 0.0), guide.redraw(old, uniform[:4, None]))
        log_ratio += self.model.assay_log_prior(new[:, 0], self.data)
        log_ratio -= self.model.assay_log_prior(old[:, 0], self.data)
        at = chain.at._replace(assay=new[:, 0])
        chain, moved = self._try_all(chain, at, log_ratio[0], uniform[4])
        log_step = tuned(log_step, moved, self.gain * walking)
        return chain._replace(log_steps=chain.log_steps._replace(assay=log_step))

    def carry_subjects(self, chain: Chain, uniform: Array) -> Chain:
        """Move one trait's coefficients and SD, and the subjects with them. Takes (column + 3,).

        Each subject keeps its standard score under `_conditional`, so one whose readings say
        little follows the population and one that they pin down stays. That is what mixes when
        an SD is small. Its other parameters follow by regression, which keeps volume.
        """
        old, log_step, priors = chain.at, chain.log_steps.population, self.data.priors
        trait = self._pick_trait(uniform[-2])
        chosen, guide = jnp.arange(3) == trait, self.guides.subjects
        step = chosen * jnp.exp(log_step) * self.guides.population.step(uniform[:-2, None])
        # The SD itself takes the step, because its logarithm would wander for long near zero.
        growth = jnp.log1p(step[-1] * jnp.exp(self.guides.population.mean[-1] - old.spreads))
        new = old._replace(
            coefficients=old.coefficients + step[:-1].T, spreads=old.spreads + growth
        )
        (mean, sd), (new_mean, new_sd) = (self._conditional(at, trait) for at in (old, new))
        change = new_mean + new_sd / sd * (old.subjects[trait] - mean) - old.subjects[trait]
        slopes = guide.covariance[trait] / guide.covariance[trait, trait]
        slopes = jnp.where(guide.free & guide.free[trait], slopes, 0).at[trait].set(1)
        new = new._replace(subjects=old.subjects + slopes * change)
        log_ratio = -growth.sum()
        if (timing := self.data.timing) is not None:  # the peak times' means go with them
            shift = jnp.mean(slopes[3] * change, where=self.data.real) / timing.unit
            new = new._replace(timing=old.timing.at[0].add(shift))
            log_ratio += jnp.sum(log_hyperpriors(new.timing) - log_hyperpriors(old.timing))

        def log_prior(at: Parameters) -> Array:
            scatter = jnp.sum(np.array(self.model.varies) * at.spreads)
            subjects = self._subject_log_priors(at.subjects, at) - scatter
            return (
                jnp.where(self.data.real, subjects, 0).sum()
                + priors.coefficients.log_densities(at.coefficients.ravel()).sum()
                + priors.spreads.log_densities(at.spreads).sum()
            )

        log_ratio += (
            log_prior(new) - log_prior(old) + jnp.sum(self.data.real * jnp.log(new_sd / sd))
        )
        new = new._replace(subjects=jnp.where(self.data.real, new.subjects, old.subjects))
        chain, moved = self._try_all(chain, new, log_ratio, uniform[-1])
        log_step = tuned(log_step, moved, self.gain * chosen)
        return chain._replace(log_steps=chain.log_steps._replace(population=log_step))

    def _pick_trait(self, uniform: Array) -> Array:
        """Mostly those whose posterior is far wider than it would be if the subjects were known."""
        guide = self.guides.population
        variances = jnp.diagonal(guide.covariance).T * guide.free
        need = variances[0] * jnp.exp(-2 * guide.mean[-1]) + 2 * variances[-1]
        # A trait that all subjects share has no other update.
        need = jnp.where(np.array(self.model.varies), need, 2 * need.max()) * guide.free.any(axis=0)
        edges = jnp.cumsum(need + 0.05 * need.max())
        return jnp.sum(uniform * edges[-1] > edges[:-1])

    def _conditional(self, at: Parameters, trait: Array) -> tuple[Array, Array]:
        """Roughly the mean and SD of each subject's trait, given the population and its readings.

        The readings' part is the Gaussian that warm-up saw, divided by the usual population's.
        """
        subjects, population = self.guides.subjects, self.guides.population
        usual_mean = combine(population.mean[:-1, trait], self.data.design)
        usual = jnp.exp(-2 * (population.mean[-1, trait] + population.covariance[-1, -1, trait]))
        own = jnp.maximum(1 / subjects.covariance[trait, trait] - usual, 0)
        pull = (own + usual) * subjects.mean[trait] - usual * usual_mean
        mean = combine(at.coefficients[trait], self.data.design)
        precision = jnp.exp(-2 * at.spreads[trait])
        varies = jnp.array(self.model.varies)[trait]
        return (
            jnp.where(varies, (pull + precision * mean) / (own + precision), mean),
            jnp.where(varies, jax.lax.rsqrt(own + precision), 1),
        )

    def _try_all(
        self, chain: Chain, at: Parameters, log_ratio: Array, uniform: Array
    ) -> tuple[Chain, Array]:
        log_likelihoods = self.model.log_likelihoods(at.subjects, at.assay, self.data)
        moved = accepted(log_ratio + jnp.sum(log_likelihoods - chain.log_likelihoods), uniform)
        return _choose(moved, Chain(at, log_likelihoods, chain.log_steps), chain), moved

    def update_coefficients(self, chain: Chain, uniform: Array, memory: Array) -> Chain:
        """Regress the subjects' traits on the design. Takes (column + 1, trait).

        The proposal is the conjugate posterior under the stand-in, corrected for the real prior.
        With a `memory` near 1 it stays close by, which serves where the stand-in is poor.
        """
        at, design, like = chain.at, self.data.design, self.stand_ins
        varies = np.array(self.model.varies)
        variance = jnp.where(varies, self.data.priors.spreads.values(at.spreads) ** 2, 1)[:, None]
        residuals = at.subjects[:3] - combine(like.mean, design)
        evidence = (like.basis * (residuals[:, None] * design).sum(-1)[:, None]).sum(-1) / variance
        precision = 1 + like.information / variance
        centre = like.mean + combine(evidence / precision, like.basis)
        noise = combine(ndtri(uniform[:-1].T).astype(float) / jnp.sqrt(precision), like.basis)
        new = centre + memory * (at.coefficients - centre) + jnp.sqrt(1 - memory**2) * noise

        def excess(coefficients: Array) -> Array:
            real = self.data.priors.coefficients.log_densities(coefficients.ravel()).reshape(3, -1)
            scores = (coefficients - like.mean) / jnp.where(like.sd > 0, like.sd, 1)
            return (real + 0.5 * scores**2).sum(axis=1)

        moved = varies & accepted(excess(new) - excess(at.coefficients), uniform[-1])
        coefficients = jnp.where(moved[:, None], new, at.coefficients)
        return chain._replace(at=at._replace(coefficients=coefficients))

    def update_spreads(self, chain: Chain, uniform: Array) -> Chain:
        """A few steps of each log SD, given the subjects' scatter. Takes (step, 2, trait)."""
        at, prior, count = chain.at, self.data.priors.spreads, self.data.real.sum()
        scatter = at.subjects[:3] - combine(at.coefficients, self.data.design)
        squares = (self.data.real * scatter**2).sum(axis=1)
        size = 1.4 / jnp.sqrt(2 * count + self.stand_ins.spread_sd**-2)  # 0 where one is fixed

        def log_density(spreads: Array) -> Array:
            scatter = -count * spreads - 0.5 * squares * jnp.exp(-2 * spreads)
            return prior.log_densities(spreads) + scatter

        current = at.spreads, log_density(at.spreads)
        for step, threshold in uniform:
            new = current[0] + size * logistic(step)
            density = log_density(new)
            current = _choose(accepted(density - current[1], threshold), (new, density), current)
        return chain._replace(at=at._replace(spreads=current[0]))

    def update_timing(self, chain: Chain, uniform: Array) -> Chain:
        """The distribution of peak times, if it is learnt."""
        at, timing = chain.at, self.data.timing
        if timing is None:
            return chain
        hyper = timing.update(at.subjects[3], self.data.real, at.timing, uniform)
        return chain._replace(at=at._replace(timing=hyper))
