"""That true values are Gaussian given the covariates."""

from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure import laws
from mismeasure.engine import linalg
from mismeasure.regression.assumptions.base import Assumption, Needs, Test, centred
from mismeasure.regression.dataset import mean_over

if TYPE_CHECKING:
    from mismeasure.regression.examination import Examination

LEAST_SHIFT = 0.4  # standard errors


class GaussianTruth(Assumption):
    """D'Agostino's K² on the readings' residuals.

    It matters by how far the coefficients would move if the expected true values followed the
    readings' own distribution. A straight line in a linear model does not move at all.
    """

    claim = "the true values of {term} are Gaussian given the covariates"
    wider: ClassVar = {"distribution": "mixture"}
    least_size = 0.03

    def applies(self, needs: type[Needs]) -> bool:
        return needs.models_truth

    def test(self, seen: "Examination") -> Test:
        own, naive = seen.term(self.term), seen.naive
        part = seen.structure.measurements[self.term]
        if part.has_limit:
            # What lies below the limit is known only through the exposure model.
            scores, used, hidden = _completed_residuals(seen, self.term)
            return Test(_k_squared(scores, used) / 2, 2.0, mean_over(used, hidden) / 2)
        if part.is_exact and seen.structure.own_slope(self.term) is None:
            # So are missing values, and anything but a straight line rests on their shape.
            size = mean_over(seen.rows.used, ~own.seen) / 4
            return Test(_k_squared(own.residual, own.seen) / 2, 2.0, size)
        sd = jnp.sqrt(own.signal + own.error)
        scores = 0 * sd
        for kind in (own.seen & (own.error > 0), own.seen & (own.error == 0)):
            each = centred(own.residual / sd, kind)
            scores += each * jnp.sqrt(kind.sum() / jnp.maximum(each @ each, 1e-300))
        # By Tweedie, E(x given w) is w plus the error variance times the score of w's density.
        change = own.seen * own.error / sd * (_density_score(scores, own.seen) + scores)
        moved = naive.regress(list(naive.design), naive.effect(self.term, change))
        signal = naive.regress(list(naive.design), naive.effect(self.term))
        shift, whole = (jnp.sqrt(each.squares[1:].sum()) for each in (moved, signal))
        size = jnp.where(shift > LEAST_SHIFT, shift / whole, 0)
        return Test(_k_squared(scores, own.seen) / 2, 2.0, size)


def _density_score(scores: Array, used: Array) -> Array:
    """The derivative of the log-density at each value, by score matching with straight tails."""
    root = jnp.sqrt(1 + scores**2)
    basis = jnp.stack([scores**0, scores, root, scores / root]) * used
    slopes = jnp.stack([0 * scores, scores**0, scores / root, root**-3]) * used
    gram = basis @ basis.T + 1e-9 * used.sum() * jnp.eye(len(basis))
    return -slopes.sum(axis=1) @ linalg.invert_positive(gram) @ basis


def _k_squared(values: Array, used: Array) -> Array:
    """The sum of D'Agostino's squared z for skewness, and Anscombe and Glynn's for kurtosis."""
    values, n = centred(values, used), jnp.where(used.sum() >= 20, used.sum(), jnp.nan)
    second, third, fourth = (jnp.sum(values**power) / n for power in (2, 3, 4))
    y = third / second**1.5 * jnp.sqrt((n + 1) * (n + 3) / (6 * (n - 2)))
    beta = 3 * (n**2 + 27 * n - 70) * (n + 1) * (n + 3) / ((n - 2) * (n + 5) * (n + 7) * (n + 9))
    w = jnp.sqrt(2 * (beta - 1)) - 1
    skewness = jnp.arcsinh(y * jnp.sqrt((w - 1) / 2)) / jnp.sqrt(jnp.log(w) / 2)

    variance = 24 * n * (n - 2) * (n - 3) / ((n + 1) ** 2 * (n + 3) * (n + 5))
    x = (fourth / second**2 - 3 * (n - 1) / (n + 1)) / jnp.sqrt(variance)
    lean = 6 * (n**2 - 5 * n + 2) / ((n + 7) * (n + 9))
    lean *= jnp.sqrt(6 * (n + 3) * (n + 5) / (n * (n - 2) * (n - 3)))
    a = 6 + 8 / lean * (2 / lean + jnp.sqrt(1 + 4 / lean**2))
    cube = (1 - 2 / a) / jnp.maximum(1 + x * jnp.sqrt(2 / (a - 4)), 1e-9)
    kurtosis = (1 - 2 / (9 * a) - cube ** (1 / 3)) / jnp.sqrt(2 / (9 * a))
    return skewness**2 + kurtosis**2


def _completed_residuals(seen: "Examination", term: int) -> tuple[Array, Array, Array]:
    """The first reading's residuals, with non-detects drawn from a Tobit fit by EM.

    Also which rows have that reading, and on which it is a non-detect.
    """
    own = seen.dataset.replicates[term]
    used = own.present[0] & seen.rows.used
    hidden = used & ~own.detected[0]
    design = jnp.stack([1.0 * used, *seen.covariates(used)])
    gram = design @ design.T
    inverse = linalg.invert_positive(gram + jnp.diag(1e-9 * jnp.diag(gram) + 1e-300))
    values = jnp.where(hidden, own.limit, own.values[0]) * used

    def step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        mean, sd = carry
        z = (values - mean) / sd
        ratio = jnp.exp(laws.NORMAL.log_pdf(z) - laws.log_ndtr(z))
        expected = jnp.where(hidden, mean - sd * ratio, values)
        mean = design @ expected @ inverse @ design
        unseen = jnp.where(hidden, sd**2 * (1 - ratio * (z + ratio)), 0)
        return mean, jnp.sqrt(mean_over(used, (expected - mean) ** 2 + unseen))

    first = values, jnp.sqrt(mean_over(used, centred(values, used) ** 2))
    mean, sd = jax.lax.fori_loop(0, 50, step, first)
    scores, even = (values - mean) / sd, (0.5 + jnp.arange(len(used)) * (5**0.5 - 1) / 2) % 1
    drawn = laws.NORMAL.quantile(even * jnp.exp(laws.log_ndtr(scores)))
    return jnp.where(hidden, drawn, scores), used, hidden
