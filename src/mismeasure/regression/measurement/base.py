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
    by_row: tuple[Array, Array] | None = None  # that table and its df, for a survey's scores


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
    is_exact: ClassVar[bool] = False  # whether a detected reading is the true value

    term: int = 0
    replicates: int = 1
    has_reference: bool = False
    has_limit: bool = False
    shifts: bool = False
    levels: int = 1  # of `by`
    on_outcome: bool = False  # whether those are the outcome's, which makes the error differential
    covariates: tuple[int, ...] = ()  # the columns that it may depend on, if it `uses_covariates`
    of_outcome: bool = False  # whether its true value is the outcome
    measures: int | None = None  # the term whose true value it reads, if it is a noisy reference
    reference: int | None = None  # the term that is its noisy reference
    two_phase: bool = False  # whether validation depends on the outcome, where that matters

    @property
    def has_true_value(self) -> bool:
        """Whether it brings a latent value of its own."""
        return not self.of_outcome and self.measures is None

    @property
    def latent_term(self) -> int:
        return self.term if self.measures is None else self.measures

    def validation(self, dataset: Dataset) -> Replicates:
        """Its replicates, with the first of a noisy reference's in place of the true value."""
        own = dataset.replicates[self.term]
        if self.reference is None:
            return own
        other = dataset.replicates[self.reference]
        both = other.detected[..., 0, :] & other.detected[..., 1, :]
        return own._replace(truth=other.values[..., 0, :] * both, validated=both)

    def stated_sds(self, dataset: Dataset) -> Numbers:
        """Quantiles of τ, if a number or a prior gives it."""
        return dataset.stated[self.term]

    @property
    def stated_by(self) -> Slot:
        """The slot whose prior states the error's size."""
        return self.sd

    def located(
        self, values: Values, starts: Starts, exposure: tuple[Slot, Slot], covariance: Array
    ) -> tuple[Values, Array | float]:
        """Its derived parameters, given its exposure's mean and SD, and its columns' covariance."""
        return {}, 0.0

    def ceiling(self, readings: Readings) -> Array:
        """What a true value with no detected reading lies below, if it `is_exact`."""
        raise NotImplementedError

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
    def log_evidence_by_row(self, values: Values, evidence: Evidence, rows: Rows) -> Array:
        """Not yet weighted."""

    @abc.abstractmethod
    def as_outcome(self, values: Values, rows: Rows) -> tuple[Array, Array, Numbers]:
        """Each row's unbiased reading, its error's variance, and the log Jacobian of that."""

    @abc.abstractmethod
    def by_moments(self, dataset: Dataset, weight: Numbers) -> tuple[Array, Array]:
        """τ with no model of the true values, and its degrees of freedom."""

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
