"""What a regression asks of its outcome's family."""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import ClassVar, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure import laws
from mismeasure.errors import InputError
from mismeasure.formulas.responses import LeftSide
from mismeasure.laws import Numbers, Response
from mismeasure.posterior.parameters import Starts, Values
from mismeasure.regression import quadrature
from mismeasure.regression.dataset import Rows
from mismeasure.regression.least_squares import Guess, is_constant
from mismeasure.regression.parts import Check, Inspection, Part
from mismeasure.regression.quadrature import Rule
from mismeasure.tables.table import Table

Expectation = Callable[[Callable[[Array], Array]], Array]  # of a function of η, given the readings


class Likelihood(NamedTuple):
    """Each row's, as exp(log)·factor. Logs are slow, so a sum of several takes only one."""

    log: Array
    factor: Array | None = None

    def logged(self) -> Array:
        return self.log if self.factor is None else self.log + laws.log(self.factor)

    def total(self) -> "Likelihood":
        """The sum along the first axis."""
        factor = 1 if self.factor is None else self.factor
        if len(self.log) <= 3:  # written out, so few terms fuse into one pass over the rows
            top = jax.lax.stop_gradient(functools.reduce(jnp.maximum, self.log))
            return Likelihood(top, functools.reduce(jnp.add, jnp.exp(self.log - top) * factor))
        top = jax.lax.stop_gradient(self.log.max(axis=0))
        return Likelihood(top, (jnp.exp(self.log - top) * factor).sum(axis=0))


class Times(Protocol):
    """What a family of times says at given points."""

    def survival(self, values: Values, eta: Array, time: Array) -> Array: ...
    def hazard(self, values: Values, eta: Array, time: Array) -> Array: ...
    def quantile(self, values: Values, eta: Array, probability: Array) -> Array: ...
    def mean(self, values: Values, eta: Array, horizon: Array) -> Array: ...


class Outcome(Part, Protocol):
    """The distribution of a response given its linear predictor η."""

    name: ClassVar[str]
    is_binary: ClassVar[bool] = False
    is_positive: ClassVar[bool] = False  # then a `Response` holds its log
    has_intercept: ClassVar[bool] = True  # else its own parameters hold one
    goes_by_row: ClassVar[bool] = True  # whether a row is read with no look at the others

    @property
    def labels(self) -> tuple[Hashable, ...]:
        """Of its categories, where a response is the number of one."""
        return ()

    @property
    def scores(self) -> np.ndarray:
        """Those categories as numbers: their own, or else 1, 2 and so on."""
        is_text = any(isinstance(each, str) for each in self.labels)
        return np.arange(1.0, len(self.labels) + 1) if is_text else np.array(self.labels, float)

    def read(self, left: LeftSide, table: Table) -> Response:
        """With NaN in `lower` where a row has no outcome."""

    def log_density(self, values: Values, response: Response, eta: Array) -> Array:
        """Less `log_constant`."""

    def draw(self, key: Array, values: Values, eta: Array, response: Response) -> Array:
        """A new `Response.lower` for each row, uncensored, and after its entry."""

    def guess(self, response: Response, used: Array) -> Guess: ...

    def predict(self, values: Values, expect: Expectation) -> Array:
        """The mean response, or the median of a time."""
        return self.times().quantile(values, expect(lambda eta: eta), jnp.asarray(0.5))

    def configured(self, left: LeftSide, effects: str) -> Self:
        """The family as this left-hand side and `effects` need it."""
        if effects == "hazard":
            raise InputError(
                f"The {self.name} family has no hazard ratios. effects='hazard' is for "
                "exponential, weibull and rayleigh."
            )
        if left.kind != "plain":
            raise InputError(
                f"{left.text} is for the binomial family."
                if left.kind == "Binomial"
                else f"The {self.name} family cannot be censored, as {left.text} is."
            )
        return self

    def with_categories(self, labels: Callable[[], tuple[Hashable, ...]]) -> Self:
        """Given a way to learn the outcome's categories, in order."""
        return self

    def with_baselines(self, strata: int, needs_density: bool) -> Self:
        """Given the number of strata, or 0, and whether the fit needs each row's likelihood."""
        if strata:
            raise InputError(
                "strata() gives each level a baseline hazard, which needs family='cox'. For a "
                "survey's strata, use the argument strata=."
            )
        return self

    def learn(self, rows: Rows) -> tuple[Response, Starts]:
        """The response as it is fitted, and the starts that need more of it than a `Guess`."""
        return rows.response, {}

    def located(self, values: Values, starts: Starts, centre: Array) -> tuple[Values, Array]:
        """With no intercept: its parameters from those for η − `centre`, and the log Jacobian."""
        return {}, jnp.zeros(())

    def ranking(self, rows: Rows) -> Array | None:
        """A number that orders the outcomes, where it is not the score of an intercept."""
        return None

    def uncensored(self) -> Self:
        return self

    def simplified(self) -> Self:
        """The family that the tests of assumptions fit."""
        return self

    @property
    def is_partial(self) -> bool:
        """Whether it is fitted by the partial likelihood, and has no density."""
        return False

    @property
    def categories(self) -> int:
        """How many it has, if the response is the number of one."""
        return len(self.labels) or 2 * self.is_binary

    def starts(self, guess: Guess, residual_sd: Array) -> Starts:
        """Of its own parameters, given the working response's residual SD."""
        return {}

    def log_constant(self, response: Response) -> Numbers:
        """The part of the log-density, in the response's own units, that no parameter changes."""
        return 0.0

    def rules(self, straight: bool) -> tuple[Rule, ...]:
        """Ever finer quadrature rules, if η is `straight` along the normal variable and if not."""
        return quadrature.GENTLE_RULES if straight else quadrature.CENTRED_RULES

    def marginal(
        self, values: Values, response: Response, mean: Array, sd: Array, rule: Rule, share: Numbers
    ) -> Likelihood | None:
        """The density averaged over a normal η, if there is a faster way than plain quadrature."""
        return None

    def complete(self, key: Array, values: Values, eta: Array, response: Response) -> Array:
        """`Response.lower`, with a draw in place of each censored value."""
        return response.lower

    def per_location(self, values: Values) -> Array | float:
        """η divided by the location that `guess` describes."""
        return 1.0

    @property
    def is_linear(self) -> bool:
        """Whether the response is η plus Gaussian noise, seen exactly. Its one slot is the SD."""
        return False

    @property
    def has_closed_form(self) -> bool:
        """Whether `marginal` is exact."""
        return False

    @property
    def needs_sandwich(self) -> bool:
        """Whether the unseen part of a true value adds variance that its model SEs leave out."""
        return self.is_linear

    @property
    def prior_scale(self) -> str:
        """Where the default priors on coefficients are, if not on η."""
        return ""

    def ratio(self, left: LeftSide) -> str | None:
        """What the exponential of a coefficient is."""
        return None

    def times(self, stratum: Numbers = None) -> Times:
        raise InputError(f"The {self.name} family does not model times. Use predict().")

    def kinds(self, left: LeftSide, response: Response) -> dict[str, np.ndarray]:
        """The kinds of row that a printed fit counts."""
        return {}

    def one_sided(self, response: Response) -> dict[str, np.ndarray]:
        """The kinds of row that bound η on one side only, as a group of nothing else has them."""
        return {}

    def checks(self, seen: Inspection) -> Iterator[Check]:
        yield Check(
            self.is_constant(seen.batch.rows.response, seen.batch.rows.used)
            & (not seen.is_misread),
            lambda _: f"The outcome {seen.labels.outcome} is constant, so there is nothing to fit.",
        )

    def is_constant(self, response: Response, used: Numbers) -> Numbers:
        return is_constant(response.lower, used)
