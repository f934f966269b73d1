"""The updates of one chain of the blocked sampler. Each leaves the posterior as it is.

Given the population, subjects are independent, so one pass over the readings tries a proposal
for every subject. Given the subjects, the population's medians and SDs need no readings at all.
"""

import dataclasses
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri

from mismeasure.engine import linalg
from mismeasure.trajectories.model.kinetics import TILE, Cohort, Kinetics, Parameters, combine
from mismeasure.trajectories.model.proposals import (
    LOGISTIC_SCALE,
    Proposal,
    accepted,
    logistic,
    logistic_log_density,
    tuned,
)
from mismeasure.trajectories.model.timing import log_hyperpriors

T = TypeVar("T")
Candidates = tuple[Array, Array]  # subjects' parameters, and each one's log Hastings ratio


class Blocks(NamedTuple, Generic[T]):
    """One of something for each block of parameters that has a proposal of its own."""

    subjects: T  # (4, subject)
    assay: T  # (4, 1)
    population: T  # (column + 1, trait): coefficients, then the log SD

    @staticmethod
    def of(at: Parameters) -> "Blocks[Array]":
        return Blocks(at.subjects, at.assay[:, None], jnp.vstack([at.coefficients.T, at.sds]))


class Chain(NamedTuple):
    at: Parameters
    log_likelihoods: Array  # (subject,)
    log_steps: Blocks[Array]  # of random walks, one a vector


class GaussianPriors(NamedTuple):
    """Gaussians close to the priors. They shape proposals, and so affect only speed."""

    mean: Array  # (trait, column), as is the next
    sd: Array
    # A root of the prior's covariance in whose coordinates XᵀX is diagonal, and that diagonal.
    basis: Array  # (trait, direction, column)
    information: Array  # (trait, direction)
    log_sd_sd: Array  # (trait,)
    peak_time: tuple[Array, Array]  # mean and SD

    @classmethod
    def of(cls, data: Cohort) -> "GaussianPriors":
        mean, sd = (each.reshape(3, -1) for each in data.priors.coefficients.gaussian())
        gram = sd[:, :, None] * (data.design @ data.design.T) * sd[:, None]
        information, directions = jax.vmap(linalg.eigh)(gram)
        return cls(
            mean,
            sd,
            directions.mT * sd[:, None],
            jnp.maximum(information, 0),
            data.priors.sds.gaussian()[1],
            data.priors.peak_time.gaussian(),
        )


def movable(model: Kinetics, data: Cohort) -> Blocks[np.ndarray]:
    coefficients, sds, assay, peak_time = (prior.free for prior in data.priors)
    own = np.append(coefficients if model.single else model.varies, peak_time)
    return Blocks(own[:, None], assay[:, None], np.vstack([coefficients.reshape(3, -1).T, sds]))


def _choose(condition: Array, new: T, old: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


@dataclasses.dataclass(frozen=True)
class Moves:
    """Each method takes a chain and uniform random numbers."""

    model: Kinetics
    data: Cohort
    gaussians: GaussianPriors
    proposals: Blocks[Proposal]
    gain: Array  # of the step sizes' adaptation, which is 0 after warm-up

    def redraw_subjects(self, chain: Chain, uniform: Array) -> Chain:
        """Propose each subject afresh from the shape that warm-up found. Takes (5, subject)."""
        candidates = self.proposals.subjects.redraw(chain.at.subjects, uniform[:4])
        return self._try_subjects(chain, candidates, uniform[4])[0]

    def shift_subjects(self, chain: Chain, uniform: Array, turn: Array) -> Chain:
        """Walk, slide or jump, according to the turn. Takes (7, subject)."""
        kinds = (self._walk, self._slide, self._jump)
        chain, moved = self._try_subjects(
            chain, jax.lax.switch(turn, kinds, chain, uniform[:6]), uniform[6]
        )
        log_step = tuned(chain.log_steps.subjects, moved, self.gain * (turn == 0))
        return chain._replace(log_steps=chain.log_steps._replace(subjects=log_step))

    def _walk(self, chain: Chain, uniform: Array) -> Candidates:
        step = jnp.exp(chain.log_steps.subjects) * self.proposals.subjects.step(uniform[:4])
        return chain.at.subjects + step, jnp.zeros(len(self.data.real))

    def _slide(self, chain: Chain, uniform: Array) -> Candidates:
        """Move the peak along one side's line, a curved ridge when only that side was seen.

        The other side's duration takes a step too. The Jacobian is 1.
        """
        old, free = chain.at.subjects, self.proposals.subjects.free
        _, sd = self._expected(chain.at)
        rising = uniform[0] < 0.3  # it is mostly the rise that tests miss
        along = logistic(uniform[1]) * uniform[2] * LOGISTIC_SCALE * sd[0]
        across = logistic(uniform[3]) * LOGISTIC_SCALE * jnp.where(rising, sd[2], sd[1])
        steps = [along, jnp.where(rising, along, across), jnp.where(rising, across, along)]
        traits = old[:3] + free[:3] * jnp.stack(steps)
        longer = jnp.exp(traits[1:]) - jnp.exp(old[1:3])
        peak_time = old[3] + free[3] * jnp.where(rising, longer[0], -longer[1])
        return jnp.vstack([traits, peak_time]), jnp.zeros_like(peak_time)

    def _jump(self, chain: Chain, uniform: Array) -> Candidates:
        """Reach another mode: redraw some traits from the population, and mostly move the peak."""
        old, free = chain.at.subjects, self.proposals.subjects.free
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
            return self.gaussians.peak_time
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
        if self.model.single:
            return self.gaussians.mean, jnp.minimum(self.gaussians.sd, 2)
        return self.model.population(at, self.data)

    def _subject_log_priors(self, subjects: Array, at: Parameters) -> Array:
        priors = self.data.priors
        timing = self.model.timing_log_priors(subjects[3], at.timing, self.data)
        if self.model.single:
            return timing + priors.coefficients.log_densities(subjects[:3, 0]).sum()
        mean, sd = self.model.population(at, self.data)
        varying = np.flatnonzero(self.model.varies)
        return timing - 0.5 * sum(((subjects[k] - mean[k]) / sd[k]) ** 2 for k in varying)

    def _try_subjects(
        self, chain: Chain, candidates: Candidates, uniform: Array
    ) -> tuple[Chain, Array]:
        at, (new, log_ratio) = chain.at, candidates
        log_likelihoods = self.model.log_likelihoods(new, at.assay, self.data)
        log_ratio += log_likelihoods - chain.log_likelihoods
        log_ratio += self._subject_log_priors(new, at) - self._subject_log_priors(at.subjects, at)
        moved = accepted(log_ratio, uniform)
        at = at._replace(subjects=jnp.where(moved, new, at.subjects))
        if self.model.single:
            at = at._replace(coefficients=at.subjects[:3])
        log_likelihoods = jnp.where(moved, log_likelihoods, chain.log_likelihoods)
        return Chain(at, log_likelihoods, chain.log_steps), moved

    def update_assay(self, chain: Chain, uniform: Array, walking: Array) -> Chain:
        """σ and the mixture together. Takes (5,).

        Which results are false is summed out, since sampling that would slow the weights.
        """
        proposal, old, log_step = (
            self.proposals.assay,
            chain.at.assay[:, None],
            chain.log_steps.assay,
        )
        walk = old + jnp.exp(log_step) * proposal.step(uniform[:4, None])
        new, log_ratio = _choose(
            walking, (walk, jnp.zeros(1)), proposal.redraw(old, uniform[:4, None])
        )
        log_ratio += self.model.assay_log_prior(new[:, 0], self.data)
        log_ratio -= self.model.assay_log_prior(old[:, 0], self.data)
        at = chain.at._replace(assay=new[:, 0])
        chain, moved = self._try_all(chain, at, log_ratio[0], uniform[4])
        log_step = tuned(log_step, moved, self.gain * walking)
        return chain._replace(log_steps=chain.log_steps._replace(assay=log_step))

    def update_noncentred(self, chain: Chain, uniform: Array) -> Chain:
        """Move one trait's coefficients and SD, and the subjects with them. Takes (column + 3,).

        Each subject keeps its standard score under `_conditional`, so one whose readings say
        little follows the population and one that they pin down stays. That is what mixes when
        an SD is small. Its other parameters follow by regression, which keeps volume.
        """
        old, log_step, priors = chain.at, chain.log_steps.population, self.data.priors
        trait = self._pick_trait(uniform[-2])
        chosen, proposal = jnp.arange(3) == trait, self.proposals.subjects
        step = chosen * jnp.exp(log_step) * self.proposals.population.step(uniform[:-2, None])
        # The SD itself takes the step, because its logarithm would wander for long near zero.
        growth = jnp.log1p(step[-1] * jnp.exp(self.proposals.population.mean[-1] - old.sds))
        new = old._replace(coefficients=old.coefficients + step[:-1].T, sds=old.sds + growth)
        (mean, sd), (new_mean, new_sd) = (self._conditional(at, trait) for at in (old, new))
        change = new_mean + new_sd / sd * (old.subjects[trait] - mean) - old.subjects[trait]
        slopes = proposal.covariance[trait] / proposal.covariance[trait, trait]
        slopes = jnp.where(proposal.free & proposal.free[trait], slopes, 0).at[trait].set(1)
        new = new._replace(subjects=old.subjects + slopes * change)
        log_ratio = -growth.sum()
        if (timing := self.data.timing) is not None:  # the peak times' means go with them
            shift = jnp.mean(slopes[3] * change, where=self.data.real) / timing.unit
            new = new._replace(timing=old.timing.at[0].add(shift))
            log_ratio += jnp.sum(log_hyperpriors(new.timing) - log_hyperpriors(old.timing))

        def log_prior(at: Parameters) -> Array:
            scatter = jnp.sum(np.array(self.model.varies) * at.sds)
            subjects = self._subject_log_priors(at.subjects, at) - scatter
            return (
                jnp.where(self.data.real, subjects, 0).sum()
                + priors.coefficients.log_densities(at.coefficients.ravel()).sum()
                + priors.sds.log_densities(at.sds).sum()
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
        proposal = self.proposals.population
        variances = jnp.diagonal(proposal.covariance).T * proposal.free
        need = variances[0] * jnp.exp(-2 * proposal.mean[-1]) + 2 * variances[-1]
        # A trait that all subjects share has no other update.
        need = jnp.where(np.array(self.model.varies), need, 2 * need.max()) * proposal.free.any(
            axis=0
        )
        edges = jnp.cumsum(need + 0.05 * need.max())
        return jnp.sum(uniform * edges[-1] > edges[:-1])

    def _conditional(self, at: Parameters, trait: Array) -> tuple[Array, Array]:
        """Roughly the mean and SD of each subject's trait, given the population and its readings.

        The readings' part is the Gaussian that warm-up saw, divided by the usual population's.
        """
        subjects, population = self.proposals.subjects, self.proposals.population
        usual_mean = combine(population.mean[:-1, trait], self.data.design)
        usual = jnp.exp(-2 * (population.mean[-1, trait] + population.covariance[-1, -1, trait]))
        own = jnp.maximum(1 / subjects.covariance[trait, trait] - usual, 0)
        pull = (own + usual) * subjects.mean[trait] - usual * usual_mean
        mean = combine(at.coefficients[trait], self.data.design)
        precision = jnp.exp(-2 * at.sds[trait])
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

        The proposal is the conjugate posterior under a Gaussian, corrected for the real prior.
        With a `memory` near 1 it stays close by, which serves where the Gaussian is poor.
        """
        at, design, prior = chain.at, self.data.design, self.gaussians
        varies = np.array(self.model.varies)
        variance = jnp.where(varies, self.data.priors.sds.values(at.sds) ** 2, 1)[:, None]
        residuals = at.subjects[:3] - combine(prior.mean, design)
        evidence = (prior.basis * (residuals[:, None] * design).sum(-1)[:, None]).sum(-1) / variance
        precision = 1 + prior.information / variance
        centre = prior.mean + combine(evidence / precision, prior.basis)
        noise = combine(ndtri(uniform[:-1].T).astype(float) / jnp.sqrt(precision), prior.basis)
        new = centre + memory * (at.coefficients - centre) + jnp.sqrt(1 - memory**2) * noise

        def excess(coefficients: Array) -> Array:
            real = self.data.priors.coefficients.log_densities(coefficients.ravel()).reshape(3, -1)
            scores = (coefficients - prior.mean) / jnp.where(prior.sd > 0, prior.sd, 1)
            return (real + 0.5 * scores**2).sum(axis=1)

        moved = varies & accepted(excess(new) - excess(at.coefficients), uniform[-1])
        coefficients = jnp.where(moved[:, None], new, at.coefficients)
        return chain._replace(at=at._replace(coefficients=coefficients))

    def update_sds(self, chain: Chain, uniform: Array) -> Chain:
        """A few steps of each log SD, given the subjects' scatter. Takes (step, 2, trait)."""
        at, prior, count = chain.at, self.data.priors.sds, self.data.real.sum()
        scatter = at.subjects[:3] - combine(at.coefficients, self.data.design)
        squares = (self.data.real * scatter**2).sum(axis=1)
        size = 1.4 / jnp.sqrt(2 * count + self.gaussians.log_sd_sd**-2)  # 0 where one is fixed

        def log_density(sds: Array) -> Array:
            scatter = -count * sds - 0.5 * squares * jnp.exp(-2 * sds)
            return prior.log_densities(sds) + scatter

        current = at.sds, log_density(at.sds)
        for step, threshold in uniform:
            new = current[0] + size * logistic(step)
            density = log_density(new)
            current = _choose(accepted(density - current[1], threshold), (new, density), current)
        return chain._replace(at=at._replace(sds=current[0]))

    def update_timing(self, chain: Chain, uniform: Array) -> Chain:
        """The distribution of peak times, if it is learnt."""
        at, timing = chain.at, self.data.timing
        if timing is None:
            return chain
        hyper = timing.update(at.subjects[3], self.data.real, at.timing, uniform)
        return chain._replace(at=at._replace(timing=hyper))
