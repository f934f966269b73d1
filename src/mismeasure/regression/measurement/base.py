"""What a regression asks of the error in a continuous covariate."""

from typing import ClassVar, NamedTuple, Protocol

from jax import Array

from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import Slot, Starts, Values
from mismeasure.regression.dataset import Dataset, Readings, Replicates
from mismeasure.regression.parts import Design, Gaussian, Part


class Evidence(NamedTuple):
    """What replicates and validation rows say about the error, free of the exposure model."""

    root: Array  # R, with RᵀR the Gram matrix of the bias's regressors and, last, the errors
    df: Array


class Proxy(NamedTuple):
    """A first guess at each row's true value, and at how far it errs."""

    value: Array
    seen: Array
    exact: Array  # the share of those seen that have no error
    noise: Array  # the others' mean error variance over τ²
    error_variance: Array  # τ²
    blend: Array  # how much of what fixes the scale of τ and the exposure's SD is their sum


class Measurement(Part, Protocol):
    """The error in one `me` term. Its latent value is the true one, on a scale that is Gaussian."""

    name: ClassVar[str]
    is_modelled: ClassVar[bool] = True  # whether the true values follow the exposure model
    is_curved: ClassVar[bool] = False  # whether the true value is other than the latent one
    takes_noise: ClassVar[bool] = True  # whether added noise is more of the same error, for SIMEX

    term: int
    has_limit: bool

    def __init__(
        self, term: int, replicates: int, has_reference: bool, has_limit: bool
    ) -> None: ...

    @property
    def sd(self) -> Slot:
        """τ, the SD of one reading's error."""
        return Slot("error_sd", self.term)

    @property
    def is_plain(self) -> bool:
        """Whether each reading is the true value plus Gaussian noise, and nothing more."""

    def obstacle(self, name: str) -> str | None:
        """Why it cannot serve the term as that is written."""

    def latent(self, true_value: Numbers) -> Numbers:
        """NaN where this error allows no such value."""
        return true_value

    def true_value(self, latent: Numbers) -> Numbers:
        return latent

    def reduce(self, replicates: Replicates) -> Readings: ...

    def evidence(self, replicates: Replicates) -> Evidence: ...

    def log_evidence(self, values: Values, evidence: Evidence) -> Array: ...

    def starts(
        self, dataset: Dataset, evidence: Evidence, exposure: Design
    ) -> tuple[Starts, Proxy]: ...

    def update(
        self, values: Values, prior: Gaussian, readings: Readings, share: Numbers
    ) -> tuple[Gaussian, Numbers]:
        """All the true values given this term's detected readings, and their log-density."""

    def log_remainder(
        self, values: Values, readings: Readings, mean: Array, variance: Numbers
    ) -> Array:
        """What is not Gaussian in the readings' likelihood, given a normal latent value."""

    def draw_remainder(
        self, key: Array, values: Values, prior: Gaussian, readings: Readings
    ) -> Gaussian:
        """The true values given a draw of what `log_remainder` leaves unseen."""

    def residuals(self, values: Values, prior: Gaussian, readings: Readings) -> Array:
        """The readings, standardised as if the true values followed `prior`."""

    def reliability(self, values: Values, variance: Numbers, unit: float) -> Numbers:
        """The share of one reading's variance that is due to a true value of this variance."""
