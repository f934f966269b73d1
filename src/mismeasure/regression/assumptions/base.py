"""An assumption, the result of its test, and the least squares that most tests are."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.laws import Numbers
from mismeasure.regression.dataset import mean_over

if TYPE_CHECKING:
    from mismeasure.regression.examination import Examination

OUTCOME = "the outcome"  # stands for its column in `Assumption.wider`
InSurvey = Literal["unweighted", "weighted", "untested"]


class Needs(Protocol):
    """What a method assumes, as an `Estimator` has it."""

    models_error: ClassVar[bool]
    models_truth: ClassVar[bool]
    uses_likelihood: ClassVar[bool]


class Test(NamedTuple):
    """If the assumption holds, `statistic` is the largest of `trials` draws of F(df, residual_df).

    It is NaN if the data cannot test it.
    """

    statistic: Numbers
    df: Numbers
    size: Numbers  # of the departure: roughly the share by which it could move the results
    residual_df: Numbers = 1e7
    trials: Numbers = 1.0
    widens: Numbers = True  # whether the departure is of the kind that the wider model allows
    rows: Numbers = None  # those at fault, if it is a matter of a few


@dataclasses.dataclass(frozen=True)
class Assumption:
    """Its texts may hold {term}, {coefficient}, {outcome} and {family}."""

    claim: ClassVar[str]
    remedy: ClassVar[str] = ""  # where no wider model can be written
    wider: ClassVar[Mapping[str, object]] = {}  # the arguments of its term that relax it
    least_size: ClassVar[float]  # that matters
    of_family: ClassVar[bool] = False
    of_every_row: ClassVar[bool] = False  # else it looks at one of each person's rows
    # Under a survey's design: made on the rows as they are, made with the design, or not made.
    in_survey: ClassVar[InSurvey] = "unweighted"
    rescales: ClassVar[bool] = False  # whether the wider model's own parameters have other units

    term: int = -1
    coefficient: int = -1

    def each(self, coefficients: int) -> list["Assumption"]:
        """Itself, or one for each coefficient."""
        return [self]

    def applies(self, needs: type[Needs]) -> bool:
        return needs.models_error

    def test(self, seen: "Examination") -> Test | None:
        """None if this model cannot be tested for it."""
        raise NotImplementedError

    def after_fit(self, test: Test, error_sd: np.ndarray) -> Test | None:
        """The test, if it waits for the fit's estimate of the term's error SD."""
        return None


class Sequential(NamedTuple):
    """A least-squares fit in which each regressor takes only what those before it leave."""

    slopes: Array
    squares: Array
    added: Array  # false for one that is redundant, or that would leave too few degrees of freedom
    residuals: Array
    residual_df: Array

    @classmethod
    def of(cls, regressors: list[Array], response: Array, df: Array) -> "Sequential":
        """Regressors should be centred, and zero wherever the response is not used."""
        table = jnp.stack([each.ravel() for each in (*regressors, response)])
        gram, size = table @ table.T, len(regressors)

        def sweep(carry: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], tuple]:
            matrix, left = carry
            added = (matrix[k, k] > 1e-9 * gram[k, k]) & (left > 3)
            slopes = jnp.where(added, matrix[:, k] / matrix[k, k], 0)
            found = slopes[-1], slopes[-1] * matrix[-1, k], added
            return (matrix - jnp.outer(slopes, matrix[k]), left - added), found

        start = jnp.hstack([gram, jnp.eye(size + 1)]), jnp.asarray(df, float)
        (matrix, left), (slopes, squares, added) = jax.lax.scan(sweep, start, jnp.arange(size))
        return cls(
            slopes, squares, added, (matrix[-1, size + 1 :] @ table).reshape(response.shape), left
        )

    def test(self, among: slice, per_square: Numbers) -> Test:
        """F for these regressors. The size is the root of `per_square` times their squares."""
        squares, df = self.squares[among].sum(), self.added[among].sum()
        statistic = squares / df / (jnp.sum(self.residuals**2) / self.residual_df)
        return Test(statistic, df, jnp.sqrt(squares * per_square), self.residual_df)


def centred(values: Array, used: Array) -> Array:
    return jnp.where(used, values - mean_over(used, values)[..., None], 0)


def standardised(values: Array, used: Array) -> Array:
    """By a mean and an SD that leave out values over 3 SDs away, which needs no sorting."""

    def trim(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        kept = used & (jnp.abs(values - carry[0]) <= 3 * carry[1])
        mean = mean_over(kept, values)
        sd = jnp.sqrt(mean_over(kept, (values - mean) ** 2))
        # Rounded readings may mostly agree, and then nothing more is trimmed.
        return jnp.where(sd > 0, mean, carry[0]), jnp.where(sd > 0, sd, carry[1])

    mean, sd = jax.lax.fori_loop(0, 5, trim, (jnp.zeros(()), jnp.asarray(jnp.inf)))
    return jnp.where(used, (values - mean) / sd, 0)


def variance_ratio(ratio: Numbers, df: Numbers, size: Numbers) -> Test:
    """Two-sided, for a ratio that is χ²(df) / df, by Wilson and Hilferty's cube root."""
    return Test((ratio ** (1 / 3) - 1 + 2 / (9 * df)) ** 2 * 9 * df / 2, 1 + 0 * df, size)
