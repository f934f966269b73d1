"""What an `mc` term assumes of its readings."""

from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import xlogy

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
        error, used = seen.structure.discrete_error(self.term), seen.rows.used
        reading, truth, level, _ = categories = error.of(seen.dataset.rows)
        if (stated := error.at_most(seen.dataset.priors, categories)) is None:  # type: ignore[attr-defined]
            return None
        (sensitivity, specificity), is_known = stated
        sides = jnp.stack([seen.score * (not error.of_outcome), *seen.covariates(used)])
        validated = is_known & (truth == np.array([[1], [0]]))
        strata = jnp.vstack([validated, used, sides > 0, sides < 0]) & (reading >= 0)
        by_row = jnp.stack([sensitivity**0, reading == 1, 1 - specificity, sensitivity])
        count, ones, least, most = by_level(level, by_row) @ (1.0 * strata.T)
        expected = jnp.hstack([most[:, :1], least[:, 1:2], jnp.clip(ones, least, most)[:, 2:]])
        share, chance = ones / count, jnp.clip(expected / count, 1e-12, 1 - 1e-12)
        deviance = xlogy(ones, share / chance) + xlogy(count - ones, (1 - share) / (1 - chance))
        # Where few read 1, a small gap is enough to leave no room for any true ones.
        rarity = jnp.clip(20 * jnp.minimum(chance, 1 - chance), max=1).at[:, :2].set(1)
        sizes, worst = jnp.abs(share - chance) / rarity, jnp.nanargmax(deviance)
        return Test(2 * deviance.ravel()[worst], 1.0, sizes.ravel()[worst], trials=count.size / 2)


class BetterThanChance(Assumption):
    """Pearson's test at each level, on one side. The size is how far Youden's index is below 0."""

    claim = "the readings of {term} are right more often than chance would have them"
    remedy = (
        "Their sensitivity and specificity sum to less than 1, so correcting them reverses an "
        "effect. Check that they and the reference are coded the same way round."
    )
    least_size = 0.0

    def test(self, seen: "Examination") -> Test:
        categories = seen.structure.discrete_error(self.term).of(seen.dataset.rows)
        tally = categories.tally(2, seen.rows.used | True)
        truths, readings = tally.sum(axis=2), tally.sum(axis=1)
        excess = jnp.maximum(tally[:, 0, 1] * tally[:, 1, 0] - tally[:, 0, 0] * tally[:, 1, 1], 0)
        statistics = truths.sum(1) * excess**2 / (truths.prod(1) * readings.prod(1))
        worst = jnp.nanargmax(statistics)
        return Test(statistics[worst], 1.0, (excess / truths.prod(1))[worst], trials=len(tally))
