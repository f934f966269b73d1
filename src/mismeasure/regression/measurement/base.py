"""What a regression asks of the error in a continuous covariate."""

import abc
import dataclasses
from typing import ClassVar, NamedTuple

from jax import Array

from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import Slot, Starts, Values
from mismeasure.regression.dataset import Dataset, Readings, Replicates, Rows
from mismeasure.regression.parts import Design, Gaussian, Part


class Evidence(NamedTuple):
    """What replicates and validation rows say about the error, free of the exposure model."""

    root: Array  # by level, like the next: R, with RᵀR the Gram matrix of (regressors, errors)
    df: Array


class Proxy(NamedTuple):
    """A first guess at each row's true value, and at how far it errs."""

    value: Array
    seen: Array
    exact: Array  # the share of those seen that have no error
    noise: Array  # the others' mean error variance over τ²
    error_variance: Array  # τ²
    blend: Array  # how much of what fixes the scale of τ and the exposure's SD is their sum


@dataclasses.dataclass(frozen=True)
class Measurement(Part, abc.ABC):
    """The error in one `me` term. Its latent value is the true one, on a scale that is Gaussian."""

    name: ClassVar[str]
    is_modelled: ClassVar[bool] = True  # whether the true values follow the exposure model
    is_curved: ClassVar[bool] = False  # whether the true value is other than the latent one
    takes_noise: ClassVar[bool] = True  # whether added noise is more of the same error, for SIMEX
    uses_covariates: ClassVar[bool] = False

    term: int = 0
    replicates: int = 1
    has_reference: bool = False
    has_limit: bool = False
    shifts: bool = False
    levels: int = 1  # of `by`
    on_outcome: bool = False  # whether those are the outcome's, which makes the error differential
    covariates: tuple[int, ...] = ()  # the columns that it may depend on, if it `uses_covariates`

    @property
    def sd(self) -> Slot:
        """τ, the SD of one reading's error."""
        return Slot("error_sd", self.term)

    @property
    @abc.abstractmethod
    def is_plain(self) -> bool:
        """Whether each reading is the true value plus Gaussian noise, and nothing more."""

    @abc.abstractmethod
    def obstacle(self, name: str) -> str | None:
        """Why it cannot serve the term as that is written."""

    def latent(self, true_value: Numbers) -> Numbers:
        """NaN where this error allows no such value."""
        return true_value

    def true_value(self, latent: Numbers) -> Numbers:
        return latent

    @abc.abstractmethod
    def reduce(self, replicates: Replicates) -> Readings: ...

    @abc.abstractmethod
    def evidence(self, dataset: Dataset) -> Evidence: ...

    @abc.abstractmethod
    def log_evidence(self, values: Values, evidence: Evidence) -> Array: ...

    @abc.abstractmethod
    def starts(
        self, dataset: Dataset, evidence: Evidence, exposure: Design
    ) -> tuple[Starts, Proxy]: ...

    @abc.abstractmethod
    def update(self, values: Values, prior: Gaussian, rows: Rows) -> tuple[Gaussian, Numbers]:
        """All the true values given this term's detected readings, and their log-density."""

    @abc.abstractmethod
    def log_remainder(self, values: Values, rows: Rows, mean: Array, variance: Numbers) -> Array:
        """What is not Gaussian in the readings' likelihood, given a normal latent value."""

    @abc.abstractmethod
    def draw_remainder(self, key: Array, values: Values, prior: Gaussian, rows: Rows) -> Gaussian:
        """The true values given a draw of what `log_remainder` leaves unseen."""

    @abc.abstractmethod
    def residuals(self, values: Values, prior: Gaussian, rows: Rows) -> Array:
        """The readings, standardised as if the true values followed `prior`."""

    @abc.abstractmethod
    def reliability(self, values: Values, variance: Numbers, unit: float) -> Numbers:
        """The share of one reading's variance that is due to a true value of this variance."""
