"""What a family assumes of the outcome.

Each is tested on a fit to the expected true values. What is unseen of those spreads the outcomes
too, so each test allows for as much of that as the readings leave possible.
"""

import dataclasses
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import xlogy

from mismeasure.laws import Response
from mismeasure.regression.assumptions.base import Assumption, Needs, Test, centred, variance_ratio
from mismeasure.regression.dataset import mean_over

if TYPE_CHECKING:
    from mismeasure.regression.examination import Examination
    from mismeasure.regression.outcomes.location_scale import LocationScale

EDGES = np.array(
    [-1.4, -0.7, 0, 0.7, 1.4, 2.5]
)  # of bins, in SDs of the events' log hazards so far


class _OfFamily(Assumption):
    of_family = True

    def applies(self, needs: type[Needs]) -> bool:
        return True


class Dispersion(_OfFamily):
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


class Zeros(_OfFamily):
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
class Curves(_OfFamily):
    """Events against those expected, in bins of each row's fitted cumulative hazard.

    The size is the widest gap between the fitted survival curve and the one that those bins give,
    as a share of the risk up to the last bin.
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

        sigma = family.sigma(naive.values)

        def so_far(bound: Array) -> Array:
            z = (bound - family.location(naive.values, naive.eta)) / sigma
            return jnp.where(used & (bound > -jnp.inf), -family.law.log_sf(z), 0)

        end, start = so_far(exit_), 0.0 if response.entry is None else so_far(response.entry)
        logs = jnp.log(jnp.where(event, end, 1).clip(1e-300))
        edges = (
            mean_over(event, logs) + jnp.sqrt(mean_over(event, centred(logs, event) ** 2)) * EDGES
        )
        edges = jnp.append(0, jnp.minimum(jnp.exp(edges), end.max()))
        low, high = edges[:-1, None], edges[1:, None]
        expected = (jnp.clip(end, low, high) - jnp.clip(start, low, high)).sum(axis=1)
        observed = (event & (low < end) & (end <= high)).sum(axis=1)
        ratio = jnp.where(expected > 0, observed / expected, 1)
        deviance = 2 * jnp.sum(xlogy(observed, ratio) - observed + expected)
        gap = jnp.abs(jnp.exp(-jnp.cumsum(ratio * jnp.diff(edges))) - jnp.exp(-edges[1:])).max()
        unseen = mean_over(used, seen.unseen) / (sigma * family.per_location(naive.values)) ** 2
        # A free scale takes up most of the unseen variance.
        leeway = 0.04 if len(seen.structure.outcome_slots) > 1 else 0.25
        size = gap / -jnp.expm1(-edges[-1]) - leeway * unseen / (1 + 0.3 * unseen)
        df = jnp.sum(expected > 0) - 1.0
        return Test(deviance / df, df, size)
