"""A regression with mismeasured covariates, as the engine sees it."""

import dataclasses
import functools
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.engine import linalg
from mismeasure.engine.base import Model, Status
from mismeasure.engine.batching import map_within_memory
from mismeasure.posterior.parameters import Values
from mismeasure.regression import clusters, likelihood, quadrature, unit_likelihood
from mismeasure.regression.dataset import Rows, mean_over
from mismeasure.regression.likelihood import Component
from mismeasure.regression.parts import COEFFICIENTS
from mismeasure.regression.preparation import Prepared
from mismeasure.regression.quadrature import Rule
from mismeasure.regression.random_effects import ROOT
from mismeasure.regression.structure import PINNED_ORDERS, Structure

# The most that quadrature error may change the log-likelihood between extreme draws. Those are
# about 7 SDs apart, so a posterior mean is then off by about 0.015 SD at most.
QUADRATURE_TOLERANCE = 0.05  # half of what is allowed, since the finer rule has an error too
# When the unseen part of η has this SD, it drowns the logistic noise: the likelihood is level.
RUNAWAY_SPREAD = 12.0
# How far `_hidden_collinearity` may range over the draws. Past 1.5, a fit can miss half an SD.
FUNNEL_RANGE = 1.0


@dataclasses.dataclass(frozen=True)
class Regression(Model):
    structure: Structure
    with_priors: bool = True  # else only hidden parameters have theirs
    with_outcome: bool = True  # else it is that of the readings alone
    fineness: int = 0

    @property
    def rules(self) -> tuple[Rule, ...]:
        """Ever finer quadrature rules, from the coarsest that is worth trying."""
        if (
            self.structure.has_curves and self.structure.is_curved
        ):  # the integrand may have several peaks
            return quadrature.FIXED_RULES[1:]
        if self.structure.limited:
            return quadrature.CENTRED_RULES
        return self.structure.outcome.rules(self.structure.is_straight)

    @property
    def rule(self) -> Rule:
        return self.rules[self.fineness]

    @functools.cached_property
    def at_fineness(self) -> Structure:
        return dataclasses.replace(self.structure, fineness=self.fineness)

    def refined(self) -> Self | None:
        finest = min(len(self.rules), len(clusters.RULES), len(PINNED_ORDERS))
        if self.structure.needs_quadrature and self.fineness + 2 < finest:
            return dataclasses.replace(self, fineness=self.fineness + 1)
        return None

    def is_proper(self, data: Prepared) -> bool:
        return self.with_priors and all(
            each.distribution is not None for each in data.priors.densities
        )

    def _by_rows(self, data: Prepared) -> list[tuple["Regression", Rows]]:
        """Each set of rows, with the model that it needs."""
        if data.below is None:
            return [(self, data.rows)]
        plain = dataclasses.replace(self, structure=self.structure.without_limit())
        return [(plain, data.rows), (self, data.below)]

    def work(self, data: Prepared) -> int:
        if data.rows.share is not None:
            return 2 * math.prod(data.rows.columns.shape[-2:])
        return sum(rows.used.shape[-1] * own.work_for_a_row for own, rows in self._by_rows(data))

    @property
    def work_for_a_row(self) -> int:
        structure, nodes = self.at_fineness, 1
        if structure.needs_row_integral:
            nodes = len(quadrature.nodes_and_weights(self.rule.order)[0])
        if structure.is_grouped:
            size = structure.is_shared + (structure.effects.size if structure.effects else 0)
            order = clusters.RULES[self.fineness].order if structure.needs_unit_integral else 2
            nodes = max(nodes, order**size) + 4 * size
        return max(2, structure.components * nodes)

    def start(self, data: Prepared) -> Array:
        return jnp.zeros(sum(len(data.priors.limits[slot].free) for slot in self.structure.sampled))

    def locate(self, position: Array, data: Prepared) -> tuple[Values, Array]:
        return data.coordinates.locate(self.structure, data.priors, position, self.with_priors)

    def report(self, position: Array, data: Prepared) -> Array:
        if data.adjustment:
            centre, matrix = data.adjustment
            position = centre + matrix @ (position - centre)
        values, effects = self.locate(position, data)[0], self.structure.effects
        if effects and effects.is_centred:
            values |= effects.from_root(values[ROOT].reshape(effects.size, -1))
        return data.priors.pack(self.structure.slots, values)

    def monitored(self, data: Prepared) -> np.ndarray:
        return self.structure.shown(data.priors)

    def unpack(self, reported: Array, data: Prepared) -> Values:
        return data.priors.unpack(self.structure.slots, reported)

    def log_density(self, position: Array, data: Prepared) -> Array:
        values, log_jacobian = self.locate(position, data)
        total = self.log_likelihood(values, data) + self.log_prior(values, data)
        return total + log_jacobian if self.with_priors else total

    def log_likelihood(self, values: Values, data: Prepared) -> Array:
        pairs = zip(self.structure.measurements, data.evidence, strict=True)
        terms = [part.log_evidence(values, evidence) for part, evidence in pairs]
        terms += [own.by_unit(values, rows).sum() for own, rows in self._by_rows(data)]
        return sum(terms, jnp.zeros(()))

    def by_unit(self, values: Values, rows: Rows) -> Array:
        found = unit_likelihood.by_unit(
            self.at_fineness, self.rule, values, rows, self.with_outcome
        )
        return found if rows.weight is None else rows.weight * found

    def scores(self, position: Array, data: Prepared) -> Array:
        """(coordinate, row): each unit's gradient of the log-likelihood, with its evidence's."""

        def by_row(position: Array) -> Array:
            values, rows = self.locate(position, data)[0], data.rows
            pairs = zip(self.structure.measurements, data.evidence, strict=True)
            evidence = sum(part.log_evidence_by_row(values, own, rows) for part, own in pairs)
            return self.by_unit(values, rows) + rows.multiplicity * evidence

        along = jax.linearize(by_row, position)[1]
        return map_within_memory(along, jnp.eye(len(position)), self.work(data))

    def log_prior(self, values: Values, data: Prepared) -> Array:
        per_location = self.structure.outcome.per_location(values)
        densities = (
            prior.log_density(values, per_location if prior.slot == COEFFICIENTS else 1.0)
            for prior in data.priors.densities
            if self.with_priors or self.structure.slots[prior.slot].is_hidden
        )
        return sum(densities, jnp.zeros(()))

    def audit(self, reported: Array, data: Prepared) -> Array:
        shape = jnp.asarray(Status.OK)
        if self.with_priors and len(data.coordinates.attenuations) > 1:
            hidden = jax.vmap(lambda own: self._hidden_collinearity(own, data))(reported)
            shape = jnp.where(jnp.ptp(hidden) < FUNNEL_RANGE, Status.OK, Status.FUNNEL)
        if not self.structure.needs_quadrature:
            return shape
        finer = dataclasses.replace(self, fineness=self.fineness + 1)

        def examine(vector: Array) -> tuple[Array, Array]:
            values = self.unpack(vector, data)
            error = self.log_likelihood(values, data) - finer.log_likelihood(values, data)
            return error, self._has_run_away(values, data)

        errors, runaway = map_within_memory(examine, reported, finer.work(data))
        status = jnp.where(jnp.ptp(errors) < QUADRATURE_TOLERANCE, shape, Status.INEXACT)
        return jnp.where(runaway.any(), Status.RUNAWAY, status)

    def _hidden_collinearity(self, reported: Array, data: Prepared) -> Array:
        """log(|C| / |Cw|), for the correlations C of the true values and Cw of their readings.

        As it falls the slopes spread without end, which the coordinates do not allow for.
        """
        values, structure = self.unpack(reported, data), self.structure
        exposure, attenuations = structure.exposure, data.coordinates.attenuations
        covariance = exposure.moments(values, data.rows.columns).covariance
        true = jnp.array([[covariance[i][k] for k in attenuations] for i in attenuations])
        reliabilities = jnp.array(
            [
                each.at(values[exposure.sd(j)], values[structure.measurements[j].sd])
                for j, each in attenuations.items()
            ]
        )
        read = true + jnp.diag(jnp.diag(true) * (1 / reliabilities - 1))
        ratios = jnp.diag(linalg.cholesky(true)) / jnp.diag(linalg.cholesky(read))
        return jnp.log(ratios**2 / reliabilities).sum()

    def _has_run_away(self, values: Values, data: Prepared) -> Array:
        """Whether a slope that no prior holds has reached where the likelihood levels off."""
        structure, rows, priors = self.structure, data.rows, data.priors
        loose = [
            k
            for k in map(int, priors.limits[COEFFICIENTS].free)
            if structure.coefficients[k].term is not None
            if not (self.with_priors and priors.is_stated(COEFFICIENTS, k))
        ]
        if not (loose and structure.outcome.is_binary and structure.is_spread):
            return jnp.array(False)

        def spread(component: Component) -> Array:
            along = likelihood.predictor(structure, values, component)
            low, high = (
                likelihood.predictor_at(structure, values, component.rows, along, at)
                for at in (-1, 1)
            )
            return mean_over(rows.used, jnp.abs(high - low) / 2)

        return likelihood.over_components(structure, values, rows, spread).min() > RUNAWAY_SPREAD
