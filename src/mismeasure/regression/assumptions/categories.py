"""What an `mc` term assumes of its readings."""

from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import xlogy

from mismeasure.posterior.parameters import Support
from mismeasure.regression.assumptions.base import OUTCOME, Assumption, Sequential, Test, centred
from mismeasure.regression.dataset import by_level, mean_over

if TYPE_CHECKING:
    from mismeasure.regression.examination import Examination


def _accuracy_follows(
    seen: "Examination", term: int, given: list[Array], tested: list[Array]
) -> Test:
    """A score test within each true category.

    The size is about the share of all rows whose category the difference in accuracy would change.
    """
    error = seen.structure.discrete_error(term)
    reading, truth, level, _ = error.of(seen.dataset.rows)

    def within(category: Array) -> tuple[Array, ...]:
        among = seen.rows.used & (truth == category) & (reading >= 0)
        right, count = centred(1.0 * (reading == truth), among), among.sum()
        regressors = [*by_level(level, 1.0 * among), *(centred(x, among) for x in given + tested)]
        fit = Sequential.of(regressors, right, count)
        squares, df = fit.squares[-len(tested) :].sum(), fit.added[-len(tested) :].sum()
        # With only a few wrong readings, or right ones, the statistic is far from χ².
        enough = right @ right >= 2
        statistic = count * squares / (squares + fit.residuals @ fit.residuals)
        size = jnp.sqrt(squares * count) / jnp.sum(seen.rows.used & (truth >= 0))
        return jnp.where(enough, statistic, 0), df * enough, enough * size

    statistics, df, sizes = jax.vmap(within)(jnp.arange(error.size))
    return Test(
        statistics.sum() / df.sum(),
        df.sum(),
        sizes.sum() * mean_over(seen.rows.used, ~(truth >= 0)),
    )


class AccuracyIgnoresOutcome(Assumption):
    claim = "the misclassification of {term} does not depend on the outcome"
    remedy = "Give by= a column of the outcome's categories, or fit only the validation rows."
    wider: ClassVar = {"by": OUTCOME}
    least_size = 0.005

    def test(self, seen: "Examination") -> Test:
        test = _accuracy_follows(seen, self.term, seen.covariates(seen.rows.used), [seen.score])
        return test._replace(widens=seen.structure.outcome.is_binary)


class AccuracyIgnoresCovariates(Assumption):
    claim = "the misclassification of {term} does not depend on the covariates"
    remedy = "Give by= the column that it depends on, grouped if that is continuous."
    least_size = 0.03

    def test(self, seen: "Examination") -> Test:
        # Within a true outcome, its reading is the very thing that is tested.
        given = [] if seen.structure.discrete_error(self.term).of_outcome else [seen.score]
        return _accuracy_follows(seen, self.term, given, seen.covariates(seen.rows.used))


class StatedAccuracy(Assumption):
    """Among any rows, the share that read 1 lies between 1 − specificity and the sensitivity.

    Among those known to be truly 1 or 0, it is one of those. Each is a likelihood-ratio test.
    """

    claim = "the stated sensitivity and specificity of {term} are possible"
    remedy = "Check that they are not swapped, or state a belief about each in `priors`."
    least_size = 0.005

    def test(self, seen: "Examination") -> Test | None:
        error = seen.structure.discrete_error(self.term)
        limits = seen.dataset.priors.limits[error.accuracy]
        if not (fixed := limits.are(Support.FIXED)).any():
            return None
        categories, used = error.of(seen.dataset.rows), seen.rows.used
        sides = jnp.stack([seen.score * (not error.of_outcome), *seen.covariates(used)])
        strata = 1.0 * jnp.vstack([used, sides > 0, sides < 0])
        read = by_level(categories.level, 1.0 * (categories.reading >= 0))
        count, ones = read @ strata.T, (read * (categories.reading == 1)) @ strata.T
        stated = jnp.where(fixed, limits.lower, 1).reshape(-1, 2)
        expected = jnp.clip(ones / count, 1 - stated[:, 1:], stated[:, :1])
        validated, right = error.right_in(categories, used | True)
        count, hits, chance = (
            jnp.append(by_stratum, by_truth[np.flatnonzero(fixed)])
            for by_stratum, by_truth in (
                (count, validated),
                (ones, right),
                (expected, stated.ravel()),
            )
        )
        share, chance = hits / count, jnp.clip(chance, 1e-12, 1 - 1e-12)
        deviance = xlogy(hits, share / chance) + xlogy(count - hits, (1 - share) / (1 - chance))
        worst = jnp.nanargmax(deviance)
        return Test(2 * deviance[worst], 1.0, jnp.abs(share - chance)[worst], trials=len(count) / 2)
