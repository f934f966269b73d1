"""What a regression asks of the distribution of its continuous true values."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

from jax import Array

from mismeasure.posterior.parameters import Slot, Starts, Values
from mismeasure.regression.dataset import Dataset
from mismeasure.regression.measurement.base import Proxy
from mismeasure.regression.parts import Design, Gaussian, Part


class GaussianMixture(NamedTuple):
    """Each array has the components on its first axis. A Gaussian has one."""

    log_weights: Array
    components: Gaussian


class Exposure(Part, Protocol):
    """The joint distribution of the `modelled` terms among `terms`. The others' are left at 0."""

    terms: int
    modelled: tuple[int, ...]
    design: Design

    @classmethod
    def of(cls, stated: Sequence[str | None], modelled: tuple[int, ...], design: Design) -> Self:
        """`stated` holds each term's `distribution=`."""

    def mean(self, term: int) -> Slot:
        return Slot("exposure", term)

    def sd(self, term: int) -> Slot:
        return Slot("exposure_sd", term)

    @property
    def components(self) -> int:
        return 1

    def given_covariates(self, values: Values, columns: Array) -> GaussianMixture: ...

    def moments(self, values: Values, columns: Array) -> Gaussian:
        """The Gaussian with its mean and covariance."""

    def starts(self, dataset: Dataset, proxies: Sequence[Proxy]) -> tuple[Starts, dict[int, Array]]:
        """Also each modelled term's proxy, filled in on the rows that have none."""

    def constrained(self, values: Values) -> tuple[Values, Array]:
        """Slots that are derived, or whose parameters restrict each other, and the log Jacobian."""
