"""A regression with mismeasured covariates, as the engine sees it."""

import dataclasses
import math
from typing import Self

import jax.numpy as jnp
from jax import Array

from mismeasure.engine.base import Model, Status
from mismeasure.engine.batching import map_within_memory
from mismeasure.posterior.parameters import Values
from mismeasure.regression import coordinates, likelihood, quadrature
from mismeasure.regression.outcomes.families import Binomial, Poisson
from mismeasure.regression.preparation import Data
from mismeasure.regression.quadrature import Rule
from mismeasure.regression.structure import COEFFICIENTS, Structure

# The most that quadrature error may change the log-likelihood between extreme draws. Those are
# about 7 SDs apart, so a posterior mean is then off by about 0.015 SD at most.
QUADRATURE_TOLERANCE = 0.1
# When the unseen part of η has this SD, it drowns the logistic noise: the likelihood is level.
RUNAWAY_SPREAD = 12.0


@dataclasses.dataclass(frozen=True)
class Regression(Model):
    structure: Structure
    with_priors: bool = True  # else the density is the likelihood
    with_outcome: bool = True  # else it is that of the readings alone
    fineness: int = 0

    @property
    def rules(self) -> tuple[Rule, ...]:
        """Ever finer quadrature rules, from the coarsest that is worth trying."""
        structure = self.structure
        if structure.has_curves:  # the integrand may have several peaks
            return quadrature.FIXED_RULES[1:]
        if structure.is_curved or structure.has_limit or isinstance(structure.family, Poisson):
            return quadrature.CENTRED_RULES[1:]
        if isinstance(structure.family, Binomial):  # its log is never steeper than linear
            return quadrature.FIXED_RULES
        return quadrature.CENTRED_RULES

    @property
    def rule(self) -> Rule:
        return self.rules[self.fineness]

    def refined(self) -> Self | None:
        if self.structure.needs_quadrature and self.fineness + 2 < len(self.rules):
            return dataclasses.replace(self, fineness=self.fineness + 1)
        return None

    def is_proper(self, data: Data) -> bool:
        return self.with_priors and all(
            each.distribution is not None for each in data.priors.densities
        )

    def work(self, data: Data) -> int:
        rows = data.rows.used.shape[-1]
        if data.rows.share is not None:
            return 2 * math.prod(data.rows.columns.shape[-2:])
        nodes = len(quadrature.nodes_and_weights(self.rule.order)[0])
        return rows * (nodes if self.structure.needs_quadrature else 2)

    def start(self, data: Data) -> Array:
        return jnp.zeros(
            sum(map(len, coordinates.free_slots(self.structure, data.priors).values()))
        )

    def locate(self, position: Array, data: Data) -> tuple[Values, Array]:
        return coordinates.locate(self.structure, data.priors, data.frame, position)

    def report(self, position: Array, data: Data) -> Array:
        return coordinates.pack(self.structure, data.priors, self.locate(position, data)[0])

    def unpack(self, reported: Array, data: Data) -> Values:
        return coordinates.unpack(self.structure, data.priors, reported)

    def log_density(self, position: Array, data: Data) -> Array:
        values, log_jacobian = self.locate(position, data)
        log_likelihood = self.log_likelihood(values, data)
        if not self.with_priors:
            return log_likelihood
        return log_likelihood + self.log_prior(values, data) + log_jacobian

    def log_likelihood(self, values: Values, data: Data) -> Array:
        total = likelihood.log_likelihood(
            self.structure, self.rule, values, data.rows, self.with_outcome
        )
        return total + likelihood.error_log_likelihood(values, data.evidence)

    def log_prior(self, values: Values, data: Data) -> Array:
        per_location = self.structure.family.per_location(likelihood.scale_of(values))
        densities = (
            prior.log_density(values, per_location if prior.slot == COEFFICIENTS else 1.0)
            for prior in data.priors.densities
        )
        return sum(densities, jnp.zeros(()))

    def audit(self, reported: Array, data: Data) -> Array:
        if not self.structure.needs_quadrature:
            return jnp.asarray(Status.OK)
        finer = dataclasses.replace(self, fineness=self.fineness + 1)

        def examine(vector: Array) -> tuple[Array, Array]:
            values = self.unpack(vector, data)
            error = self.log_likelihood(values, data) - finer.log_likelihood(values, data)
            return error, self._has_run_away(values, data)

        errors, runaway = map_within_memory(examine, reported, finer.work(data))
        status = jnp.where(jnp.ptp(errors) < QUADRATURE_TOLERANCE, Status.OK, Status.INEXACT)
        return jnp.where(runaway.any(), Status.RUNAWAY, status)

    def _has_run_away(self, values: Values, data: Data) -> Array:
        """Whether a slope that no prior holds has reached where the likelihood levels off."""
        structure = self.structure
        held = {
            index
            for prior in data.priors.densities
            if prior.slot == COEFFICIENTS and prior.distribution is not None and self.with_priors
            for index in prior.indices
        }
        loose = [k for k in data.priors.limits[COEFFICIENTS].free if k not in held]
        if not isinstance(structure.family, Binomial) or all(
            structure.coefficients[k].term is None for k in loose
        ):
            return jnp.array(False)
        rows = data.rows.given(0.0)
        belief, _ = likelihood.believe(structure, values, rows)
        line = likelihood.line_through(structure, values, rows, belief)
        low, high = (
            likelihood.predictor_along(structure, values, rows, line, at) for at in (-1, 1)
        )
        return jnp.sum(rows.used * jnp.abs(high - low) / 2) > RUNAWAY_SPREAD * jnp.sum(rows.used)
