"""What a family assumes of the outcome.

Each is tested on a fit to the expected true values. What is unseen of those spreads the outcomes
too, so each test allows for as much of that as the readings leave possible.
"""

import dataclasses
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import xlogy

from mismeasure.laws import Response
from mismeasure.regression.assumptions.base import (
    Assumption,
    InSurvey,
    Needs,
    Test,
    centred,
    variance_ratio,
)
from mismeasure.regression.dataset import mean_over

if TYPE_CHECKING:
    from mismeasure.regression.examination import Examination
    from mismeasure.regression.outcomes.location_scale import LocationScale

EDGES = np.array([-1.4, -0.7, 0, 0.7, 1.4, 2.5])  # of bins, in SDs of the events


class OfFamily(Assumption):
    of_family = of_every_row = True
    # Sampling by outcome changes its shape, and clusters change its spread.
    in_survey: ClassVar[InSurvey] = "untested"

    def applies(self, needs: type[Needs]) -> bool:
        return True


class Dispersion(OfFamily):
    claim = "the variance of {outcome} equals its mean, as the {family} family has it"
    remedy = "Write family='negative_binomial' if it is larger, or family='gaussian' if smaller."
    least_size = 0.15

    def test(self, seen: "Examination") -> Test:
        used, count, mean = seen.rows.used, seen.rows.response.lower, jnp.exp(seen.naive.eta)
        most = mean + mean**2 * jnp.expm1(jnp.minimum(seen.unseen, 10))
        # Taking the count in place of its mean halves the noise where counts are small.
        squares, fitted = (count - mean) ** 2 - count + mean, len(seen.naive.design)

        def against(variance: Array) -> tuple[Array, Array]:
            weights = used * variance / (1 + variance)
            ratio = jnp.sum(weights * squares / variance) / weights.sum()
            df = weights.sum() ** 2 / jnp.sum(weights**2 * (1 + 3 * (variance / mean - 1) / mean))
            return ratio * used.sum() / (used.sum() - fitted), df

        (over, over_df), (under, under_df) = against(most), against(mean)
        ratio = jnp.where(under < 1, jnp.maximum(under, 0), jnp.maximum(over, 1))
        size = jnp.where(under < 1, (1 - under) / 2, over - 1)
        return variance_ratio(ratio, jnp.where(under < 1, under_df, over_df), size)


class BinomialDispersion(OfFamily):
    claim = "the trials of {outcome} are independent"
    remedy = "Add a random effect (1 | row), with a column that numbers the rows, or give cluster=."
    least_size = 0.15

    def test(self, seen: "Examination") -> Test:
        response, chance = seen.rows.response, jax.nn.sigmoid(seen.naive.eta)
        used, spread = seen.rows.used & (response.trials > 1), chance * (1 - chance)
        variance = response.trials * spread * (1 + (response.trials - 1) * spread * seen.unseen)
        weights = used * variance / (1 + variance)
        squares = (response.lower - response.trials * chance) ** 2
        df = weights.sum() ** 2 / jnp.sum(weights**2 * (1 + 0.5 / variance)) - len(
            seen.naive.design
        )
        ratio = jnp.sum(weights * squares / variance) / weights.sum()
        ratio = jnp.maximum(ratio * used.sum() / (used.sum() - len(seen.naive.design)), 1)
        return variance_ratio(ratio, jnp.where(df > 2, df, jnp.nan), ratio - 1)


class IndependentRows(Assumption):
    """The products of one person's residuals, beyond what their shared true values could give.

    The size is the correlation that is left.
    """

    claim = "the outcomes of one person's rows are independent"
    remedy = "Add a random effect for each person, as in (1 | id)."
    least_size, of_every_row = 0.05, True

    def applies(self, needs: type[Needs]) -> bool:
        return True

    def test(self, seen: "Examination") -> Test:
        rows, naive = seen.rows, seen.naive
        residuals = rows.used * naive.working * jnp.sqrt(naive.weights)
        shared = rows.used * jnp.sqrt(naive.weights * seen.unseen) * seen.structure.is_shared

        def over_pairs(values: Array) -> Array:
            totals = jax.ops.segment_sum(
                jnp.stack([values, values**2], 1), rows.leader, len(values)
            )
            return totals[:, 0] ** 2 - totals[:, 1]

        excess, pairs = over_pairs(residuals) - over_pairs(shared), over_pairs(1.0 * rows.used)
        size = excess.sum() / pairs.sum() / mean_over(rows.used, residuals**2)
        own, people = excess - pairs * excess.sum() / pairs.sum(), jnp.sum(pairs > 0)
        return Test(excess.sum() ** 2 / (own @ own), 1.0, size, people - 1.0, 0.5)


class Zeros(OfFamily):
    claim = "{outcome} has as many zeros as the {family} family gives"
    remedy = (
        "Try family='negative_binomial'. If zeros have a cause of their own, fit "
        "I({outcome} > 0) with family='binomial', and the other counts apart."
    )
    least_size = 0.04

    def test(self, seen: "Examination") -> Test:
        used, naive, outcome = seen.rows.used, seen.naive, seen.structure.outcome
        spread = jnp.sqrt(jnp.minimum(seen.unseen, 10))
        etas = jnp.stack([0 * spread, spread - spread**2 / 2, -spread - spread**2 / 2]) + naive.eta
        chances = used * jnp.exp(outcome.log_density(naive.values, Response(0 * spread), etas))
        fitted, spread_out = chances[0], chances[1:].mean(axis=0)
        ends = jnp.array([fitted.sum(), spread_out.sum()])
        zeros = jnp.sum(used & (seen.rows.response.lower == 0))
        expected, count = jnp.clip(zeros, ends.min(), ends.max()), used.sum()
        deviance = xlogy(zeros, zeros / expected) + xlogy(
            count - zeros, (count - zeros) / (count - expected)
        )
        return Test(2 * deviance, 1.0, jnp.abs(zeros - expected) / count)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Curves(OfFamily):
    """Events against those expected, in bins of time, and of the residual from the fit.

    The size is the most that their running totals differ by, as a share of all the events.
    """

    claim = "the curves of the {family} family follow the data's own"
    least_size = 0.05

    family: "LocationScale"

    @property
    def remedy(self) -> str:  # type: ignore[override]
        return (
            f"Try {self.family.alternatives}, and compare with plot('survival') or kaplan_meier()."
        )

    def test(self, seen: "Examination") -> Test:
        used, response, naive = seen.rows.used, seen.rows.response, seen.naive
        family, exit_, event = self.family, response.lower, used
        if response.upper is not None:
            event &= response.upper < jnp.inf
        if family.censoring.left:  # draws from the fit can only bring the two closer
            key = jax.random.key(0, impl="philox4x32")
            exit_ = jnp.where(event, family.complete(key, naive.values, naive.eta, response), exit_)

        sigma, location = family.sigma(naive.values), family.location(naive.values, naive.eta)
        entry = jnp.full_like(exit_, -jnp.inf) if response.entry is None else response.entry

        def in_bins(origin: Array) -> tuple[Array, Array, Array]:
            own = jnp.where(event, exit_ - origin, 0)
            edges = (
                mean_over(event, own) + jnp.sqrt(mean_over(event, centred(own, event) ** 2)) * EDGES
            )
            ends = jnp.vstack([entry, jnp.clip(origin + edges[:, None], entry, exit_)])
            hazards = -family.law.log_sf((ends - location) / sigma)
            expected = jnp.diff(jnp.where(used & (ends > -jnp.inf), hazards, 0).sum(axis=1))
            observed = jnp.diff(jnp.sum(event & (own <= edges[:, None]), axis=1), prepend=0)
            ratio = jnp.where(expected > 0, observed / expected, 1)
            deviance, df = (
                2 * jnp.sum(xlogy(observed, ratio) - observed + expected),
                jnp.sum(expected > 0) - 1.0,
            )
            return deviance / df, df, jnp.abs(jnp.cumsum(observed - expected)).max() / event.sum()

        statistics, df, gaps = jax.vmap(in_bins)(jnp.stack([0 * location, location]))
        unseen = mean_over(used, seen.unseen) / (sigma * family.per_location(naive.values)) ** 2
        # A free scale takes up most of the unseen variance.
        leeway = 0.07 if len(seen.structure.outcome_slots) > 1 else 0.3
        size, worst = gaps.max() - leeway * unseen / (1 + 0.3 * unseen), jnp.argmax(statistics)
        return Test(statistics[worst], df[worst], size, trials=2.0)
