"""What an `me` term assumes of its readings."""

from typing import TYPE_CHECKING, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.posterior.parameters import Support
from mismeasure.regression import two_phase
from mismeasure.regression.assumptions.base import (
    OUTCOME,
    Assumption,
    Needs,
    Sequential,
    Test,
    centred,
    standardised,
    variance_ratio,
)
from mismeasure.regression.dataset import Replicates, by_level, by_row, mean_over

if TYPE_CHECKING:
    from mismeasure.regression.examination import Examination

WILD = 5.0  # robust SDs
_CORRECT = "Correct or empty those cells."


class Errors(NamedTuple):
    """The errors that replicates and validation rows show, beside all that might bias them."""

    replicates: Replicates  # less any near a detection limit, whose errors are cut short
    fit: Sequential
    blocks: dict[str, slice]  # of its regressors
    scores: Array  # (replicate, row): residuals in robust SDs
    share: Array  # of the readings' variance given the covariates, for each unit of τ²

    @classmethod
    def of(cls, seen: "Examination", term: int) -> "Errors":
        part, own = (
            seen.structure.measurements[term],
            seen.structure.measurements[term].validation(seen.dataset),
        )
        sds = seen.guess.starts[part.sd].value
        if part.has_limit:
            level = jnp.where(own.validated, own.truth, own.mean)
            clear = level > own.limit + 2.5 * by_row(sds, own.level) * jnp.sqrt(own.unit)
            own = own._replace(detected=own.detected & clear & (own.present == own.detected).all(0))
        given = own.truth if part.is_modelled else own.mean
        if part.reference is not None:  # its second reading does not share the first's error
            given = seen.dataset.replicates[part.reference].values[1]
        given = centred(given, own.paired)
        members = by_level(own.level, jnp.ones_like(given))
        bias = [1.0, given, *seen.covariates(own.paired)] if part.has_reference else []
        groups = {
            "bias": [member * each for member in members for each in bias],
            "shifts": list(np.eye(part.replicates)[1:, :, None]),
            "outcome": [centred(seen.score, own.paired & seen.rows.used)],
        }
        order = ["shifts", "bias", "outcome"] if part.shifts else list(groups)
        ends = np.cumsum([0, *(len(groups[name]) for name in order)])
        weight = sds.mean() / by_row(sds, own.level)
        regressors = [weight * own.errors(each) for name in order for each in groups[name]]
        fit = Sequential.of(regressors, weight * own.errors(own.values - own.truth), own.df.sum())
        residuals = fit.residuals * jnp.sqrt(own.count / own.df.clip(1))
        scores = standardised(residuals.ravel(), (own.detected & (own.df > 0)).ravel())
        blocks = {name: slice(*ends[k : k + 2]) for k, name in enumerate(order)}
        proxy = seen.guess.proxies[term]
        share = proxy.noise / seen.term(term).total * jnp.minimum(1, 4 * (1 - proxy.exact))
        return cls(own, fit, blocks, scores.reshape(residuals.shape), share)

    @property
    def variance(self) -> Array:
        return jnp.sum(self.fit.residuals**2) / self.fit.residual_df

    @property
    def wild(self) -> Array:
        return (jnp.abs(self.scores) > WILD).any(axis=0)

    def test_mean(self, block: str, among: Array) -> Test:
        """The size is the bias's root mean square, in SDs of the readings given the covariates."""
        own = self.replicates
        return self.fit.test(
            self.blocks[block], self.share * mean_over(among, own.count) / (among * own.df).sum()
        )

    def test_size(self, regressors: list[Array], among: Array) -> tuple[Test, Array]:
        """Whether the errors' absolute size follows the last regressor, and its slope on that.

        The size is the variation in the error variance, as a share of the readings' variance.
        """
        own = self.replicates
        among &= own.df > 0
        sizes = among * jnp.minimum(jnp.abs(self.scores), 2.5).sum(axis=0) / own.count.clip(1)
        levels = list(by_level(own.level, 1.0 * among))
        fit = Sequential.of(
            levels + [centred(each, among) for each in regressors], sizes, among.sum()
        )
        scale = 2 * self.variance * self.share / mean_over(among, sizes)
        return fit.test(slice(-1, None), scale**2 / among.sum()), fit.slopes[-1]

    def level(self, is_modelled: bool) -> Array:
        """Each row's value, in robust SDs, by a measure that is independent of its errors."""
        own = self.replicates
        values = jnp.where(own.validated & is_modelled, own.truth, own.mean)
        return jnp.clip(standardised(values, own.df > 0), -3, 3)


class OneScale(Assumption):
    """Pitman and Morgan's test of equal variances, with a sandwich standard error."""

    claim = "the replicates of {term} are on one scale"
    remedy = "Put them in the same units, or leave out the one that is of another kind."
    least_size = np.log(1.2)

    def test(self, seen: "Examination") -> Test:
        errors = seen.errors(self.term)
        own = errors.replicates
        both = own.detected[1:] & own.detected[0] & ~errors.wild
        first, later = centred(own.values[:1], both), centred(own.values[1:], both)
        excess = later**2 - first**2
        statistics = jnp.nan_to_num(excess.sum(1) ** 2 / (excess**2).sum(1))
        sizes = jnp.abs(jnp.log((later**2).sum(1) / (first**2).sum(1))) / 2
        worst = jnp.argmax(statistics)
        # This statistic cannot exceed the number of rows, so it is turned into a squared t.
        count = both[worst].sum()
        statistic = statistics[worst] * (count - 2) / (count - statistics[worst])
        return Test(statistic, 1.0, sizes[worst], count - 2.0, len(sizes))


class OneSize(Assumption):
    claim = "the error in {term} has one size, whatever the true value"
    remedy = "Transform the readings so that it has, or give each row's SD as sd=column."
    wider: ClassVar = {"error": "multiplicative"}
    rescales, least_size = True, 0.1

    def test(self, seen: "Examination") -> Test:
        errors, part = seen.errors(self.term), seen.structure.measurements[self.term]
        test, slope = errors.test_size([errors.level(part.is_modelled)], errors.replicates.df > 0)
        return test._replace(widens=(slope > 0) & (errors.replicates.values >= 0).all())


class NoWildErrors(Assumption):
    claim = "no reading of {term} is wildly unlike the row's others"
    remedy, least_size = _CORRECT, 0.05

    def test(self, seen: "Examination") -> Test:
        errors = seen.errors(self.term)
        df, squares = errors.replicates.df, (errors.fit.residuals**2).sum(axis=0)
        tame_df = errors.fit.residual_df - (errors.wild * df).sum()
        size = (errors.variance - (~errors.wild * squares).sum() / tame_df) * errors.share
        # Trimming leaves the SD a little small, and less certain.
        return Test(
            0.9 * jnp.max(errors.scores**2), 1.0, size, 0.7 * tame_df, df.sum(), rows=errors.wild
        )


class OneMean(Assumption):
    claim = "the replicates of {term} share a mean"
    wider: ClassVar = {"shifts": True}
    least_size = 0.12  # it moves a slope only by its square

    def test(self, seen: "Examination") -> Test:
        errors = seen.errors(self.term)
        return errors.test_mean("shifts", errors.replicates.count > 1)


class Unbiased(Assumption):
    claim = "the readings of {term} are unbiased, whatever the true value and the covariates"
    remedy = (
        "Put the readings on the reference's scale, as in me(log(w), reference=log(x)). "
        "Or write error='calibrated', which needs about 15 validation rows."
    )
    wider: ClassVar = {"error": "calibrated"}
    least_size = 0.03

    def test(self, seen: "Examination") -> Test:
        errors = seen.errors(self.term)
        test = errors.test_mean("bias", errors.replicates.paired)
        # With fewer rows the wider posterior is a ridge, on which samplers are slow or fail.
        return test._replace(widens=errors.replicates.paired.sum() >= 15)


class MeanIgnoresOutcome(Assumption):
    claim = "the mean error in {term} does not depend on the outcome"
    remedy = "Give by= a column of the outcome's categories, or fit only the validation rows."
    wider: ClassVar = {"error": "calibrated", "by": OUTCOME}
    least_size = 0.02

    def test(self, seen: "Examination") -> Test:
        errors = seen.errors(self.term)
        test = errors.test_mean("outcome", errors.replicates.paired & seen.rows.used)
        return test._replace(widens=seen.structure.outcome.is_binary)


class SizeIgnoresOutcome(Assumption):
    claim = "the size of the error in {term} does not depend on the outcome"
    remedy = "Give each row's SD as sd=column."
    wider: ClassVar = {"by": OUTCOME}
    least_size = 0.05

    def test(self, seen: "Examination") -> Test | None:
        if not seen.structure.outcome.is_binary:
            return None
        errors, sd = seen.errors(self.term), seen.structure.measurements[self.term].sd
        test, _ = errors.test_size([errors.level(True), seen.score], seen.rows.used)
        return test._replace(widens=bool(len(seen.dataset.priors.limits[sd].free)))


class StatedSize(Assumption):
    claim = "the error in {term} has the size that was stated"
    remedy = "Leave out sd=, or the number in `priors`, so that the data give its size."
    least_size = 0.05

    def test(self, seen: "Examination") -> Test | None:
        limits = seen.dataset.priors.limits[seen.structure.measurements[self.term].sd]
        if not limits.are(Support.FIXED).all():
            return None
        errors, stated = seen.errors(self.term), limits.lower.mean() ** 2
        size = jnp.abs(errors.variance - stated) * errors.share
        return variance_ratio(errors.variance / stated, errors.fit.residual_df, size)


class StatedReliability(Assumption):
    claim = "the readings of {term} have the reliability that was stated"
    remedy = "Leave it out, so that the data give it."
    least_size = 0.05

    def test(self, seen: "Examination") -> Test | None:
        part, errors = seen.structure.measurements[self.term], seen.errors(self.term)
        if not seen.dataset.priors.limits[part.stated_by].are(Support.FIXED).all():
            return None
        stated = part.stated_sds(seen.dataset)[0] ** 2
        size = jnp.abs(errors.variance - stated) * errors.share
        # The readings' variance, of which `stated` is a share, is estimated too.
        df = 1 / (1 / errors.fit.residual_df + 1 / errors.replicates.is_read.sum())
        return variance_ratio(errors.variance / stated, df, size)


class OwnSize(Assumption):
    """Misfit in the outcome's model is taken up by the error SD, and from there by the slope."""

    claim = "the fitted error SD of {term} agrees with its replicates' own"
    remedy = (
        "The {family} family, or the formula's terms, may not suit the outcome. Try another, or "
        "method='calibration'."
    )
    least_size, in_survey = 0.05, "untested"

    def applies(self, needs: type[Needs]) -> bool:
        return needs.uses_likelihood

    def test(self, seen: "Examination") -> Test | None:
        """For now, the replicates' own variance and its share of the readings'."""
        part, priors = seen.structure.measurements[self.term], seen.dataset.priors
        if part.levels > 1 or priors.is_stated(part.sd, 0):
            return None
        errors = seen.errors(self.term)
        return Test(errors.variance, errors.fit.residual_df, errors.variance * errors.share)

    def after_fit(self, test: Test, error_sd: np.ndarray) -> Test:
        ratio = test.statistic / error_sd**2
        return variance_ratio(ratio, test.df, np.abs(1 / ratio - 1) * test.size)


class NoWildReadings(Assumption):
    """A score test of the slope on the other rows. A true value far out would bear it out."""

    claim = "the outcomes bear out the most extreme readings of {term}"
    remedy = f"{_CORRECT} If they are right, the effect is not a straight line."
    least_size = 0.2

    def test(self, seen: "Examination") -> Test | None:
        if (k := seen.structure.own_slope(self.term)) is None:
            return None
        own, naive = seen.term(self.term), seen.naive
        wild = jnp.abs(standardised(own.residual, own.seen)) > WILD + 1
        others = [each for place, each in enumerate(naive.design) if place != k]
        fit = naive.regress([*others, naive.effect(self.term)], naive.working, ~wild)
        statistic = jnp.where(wild.any(), fit.squares[-1], 0)
        return Test(statistic, 1.0, jnp.abs(1 + fit.slopes[-1]) - 1, rows=wild)


class ValidationIgnoresOutcome(Assumption):
    """Once the rows are weighted, what is left to refute is that each kind could be chosen."""

    claim = "the rows with a reference value for {term} were chosen without regard to the outcome"
    remedy = "Use method='bayes' or 'ml', which allow for that."
    wider: ClassVar = {"two_phase": True}
    least_size = 0.15  # SDs of the outcome, between the validated rows and the others

    def applies(self, needs: type[Needs]) -> bool:
        return needs.models_error and not needs.uses_likelihood

    def test(self, seen: "Examination") -> Test:
        test, regressors = self._unweighted(seen), seen.selection(self.term)
        chances = two_phase.chances(seen.rows, seen.validation(self.term)[0], regressors)
        can_weight = two_phase.can_weight(seen.rows.used, chances)
        if seen.structure.errors[self.term].two_phase:
            test = test._replace(size=jnp.where(can_weight, 0, test.size))
        return test._replace(widens=can_weight)

    def _unweighted(self, seen: "Examination") -> Test:
        used, (validated, _) = seen.rows.used, seen.validation(self.term)
        share, regressors = mean_over(used, validated), seen.selection(self.term)
        fit = Sequential.of(regressors, centred(1.0 * validated, used), used.sum() - 1)
        return fit.test(slice(-3, None), 1 / used.sum() / (share * (1 - share)) ** 2)


class MissingIgnoresOutcome(ValidationIgnoresOutcome):
    claim = "whether {term} is missing does not depend on the outcome"
    wider: ClassVar = {}

    def test(self, seen: "Examination") -> Test:
        return self._unweighted(seen)
