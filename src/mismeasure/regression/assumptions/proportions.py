"""That each coefficient is the same at all times, or at all cutpoints."""

import dataclasses
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.engine import linalg
from mismeasure.posterior.parameters import Slot
from mismeasure.regression import sandwich
from mismeasure.regression.assumptions.base import Assumption, Test, centred
from mismeasure.regression.assumptions.outcome import OfFamily
from mismeasure.regression.dataset import mean_over
from mismeasure.regression.parts import COEFFICIENTS
from mismeasure.regression.risk_sets import Hazards, RiskSets

if TYPE_CHECKING:
    from mismeasure.regression.examination import Examination


class _OfEachCoefficient(OfFamily):
    def each(self, coefficients: int) -> list[Assumption]:
        return [dataclasses.replace(self, coefficient=k) for k in range(coefficients)]

    def test(self, seen: "Examination") -> Test:
        statistics, sizes = seen.once(type(self), lambda: self.test_all(seen))
        df = jnp.minimum(sandwich.degrees_of_freedom(seen.rows), 1e7)
        return Test(statistics[self.coefficient], 1.0, sizes[self.coefficient], df)

    def test_all(self, seen: "Examination") -> tuple[Array, Array]:
        raise NotImplementedError


def _standard_design(seen: "Examination") -> tuple[Array, Array]:
    """The columns in their SDs, and the size of each one's effect."""
    used = seen.rows.used
    design = centred(seen.structure.design(seen.rows, seen.latents), used)
    sds = jnp.sqrt(mean_over(used, design**2))
    return design / sds[:, None], jnp.abs(seen.naive.values[COEFFICIENTS]) * sds


class ProportionalHazards(_OfEachCoefficient):
    """Grambsch and Therneau's score test of a trend in 1 − Kaplan–Meier, as in R's cox.zph.

    The size is the trend's SD over the events, in log hazard for an SD of the covariate. Unseen
    parts of true values wear every effect down with time, and that much is taken off.
    """

    claim = "the hazard ratio of {coefficient} is the same at all times"
    remedy = (
        "If it is not the exposure, put it in strata(). Otherwise split each person's follow-up "
        "at a time into rows, with entry= and id=, and let its effect differ between the periods."
    )
    least_size, in_survey = 0.1, "weighted"

    def test_all(self, seen: "Examination") -> tuple[Array, Array]:
        rows, (design, effects) = seen.rows, _standard_design(seen)
        sets = RiskSets.of(rows)
        eta = centred(seen.naive.eta, rows.used)
        hazards, design = Hazards.of(sets, rows, eta[sets.order]), design[:, sets.order]
        trend = centred(_failed_before(seen)[sets.order], sets.event)
        means = hazards.means(design)
        plain, mixed, square = jax.lax.map(
            lambda factor: hazards.information(design, means, factor),
            jnp.stack([trend**0, trend, trend**2]),
        )
        score = (design * hazards.weight * sets.event - means * hazards.share) @ trend
        carried = mixed @ linalg.invert_positive(plain)
        variance = jnp.diag(square - carried @ mixed)
        variance = jnp.where(variance > 1e-9 * jnp.diag(square), variance, jnp.nan)
        worn = mean_over(sets.event, seen.unseen[sets.order] * hazards.expected / hazards.weight)
        sizes = jnp.abs(score) / variance * jnp.sqrt(mean_over(sets.event, trend**2))
        if rows.sampling:
            scores = hazards.scores(design, trend) - carried @ hazards.scores(design)
            variance = 0 * variance + jnp.diag(sandwich.covariance(sets.by_row(scores), rows))
        return score**2 / variance, sizes - effects * worn / (1 + 2 * worn)


def _failed_before(seen: "Examination") -> Array:
    """By row: 1 − Kaplan–Meier just before its exit, over all strata."""
    rows = seen.rows._replace(response=seen.rows.response._replace(stratum=None))
    sets = RiskSets.of(rows)
    at_risk = sets.at_risk(1.0 * rows.used[sets.order])
    left = jax.lax.cumprod(jnp.where(sets.event, 1 - 1 / at_risk, 1), reverse=True)
    return sets.by_row(1 - jnp.append(left, 1)[sets.end])


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProportionalOdds(_OfEachCoefficient):
    """A score test of a trend in the coefficient along the cutpoints, with its expected variance.

    The size is the trend's SD over the cutpoints, in log odds for an SD of the covariate.
    """

    claim = "the odds ratio of {coefficient} is the same at every cutpoint"
    remedy = "Fit I({outcome} > k) with family='binomial' at each cutpoint k, or merge categories."
    least_size = 0.1

    cutpoints: Slot

    def test_all(self, seen: "Examination") -> tuple[Array, Array]:
        rows, (design, effects) = seen.rows, _standard_design(seen)
        cutpoints, size = seen.naive.values[self.cutpoints], len(design)
        below = jax.nn.sigmoid(cutpoints[:, None] - seen.naive.eta)
        density = below * (1 - below)
        weights = mean_over(rows.used, density) / mean_over(rows.used, density).sum()
        trend = cutpoints - weights @ cutpoints
        trend /= jnp.sqrt(weights @ trend**2)
        # How each cumulative chance, and so each category's, moves with each parameter.
        moves = density * jnp.vstack(
            [
                jnp.eye(len(cutpoints))[..., None] * jnp.ones_like(design[0]),
                design[:, None] * jnp.ones_like(trend)[:, None],
                design[:, None] * trend[:, None],
            ]
        )
        moves = jnp.diff(moves, axis=1, prepend=0, append=0) * rows.used
        chances = jnp.diff(below, axis=0, prepend=0, append=1).clip(1e-12)
        observed = rows.response.lower == jnp.arange(len(chances))[:, None]
        flat = moves.reshape(len(moves), -1)
        score, information = flat[-size:] @ (observed / chances).ravel(), flat / chances.ravel()
        information = information @ flat.T
        mixed, rest = information[-size:, :-size], information[:-size, :-size]
        variance = jnp.diag(information[-size:, -size:] - mixed @ linalg.inverse(rest) @ mixed.T)
        unseen = mean_over(rows.used, seen.unseen)
        return score**2 / variance, jnp.abs(score) / variance - 0.05 * effects * unseen
