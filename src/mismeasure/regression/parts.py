"""What every part of a regression has, and the Gaussians that parts pass to each other.

A part is static and hashable. Its methods are pure functions of one data set.
"""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure import laws
from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import Parameters, Slot
from mismeasure.regression.dataset import Dataset

if TYPE_CHECKING:
    from mismeasure.regression.assumptions.base import Assumption

COEFFICIENTS = Slot("coefficients")
Names = Sequence[str] | Mapping[int, str]
_BLANK: Names = collections.defaultdict(str)


class Labels(NamedTuple):
    """The user's words, which only names and messages use. Compiled code has blank ones."""

    outcome: str = ""
    coefficients: Names = _BLANK
    terms: Names = _BLANK  # the continuous terms, then the discrete ones
    columns: Names = _BLANK  # the error-free ones
    levels: Mapping[tuple[int, int], str] = collections.defaultdict(str)  # by term and level
    categories: Mapping[tuple[int, int], str] = collections.defaultdict(str)  # of a discrete term
    strata: Names = ()
    grouping: str = ""
    effects: Names = _BLANK  # the random ones

    def by_level(self, term: int, levels: int, names: Sequence[str]) -> Parameters:
        """These names for each level in turn. A prior on one as it stands covers every level."""
        if levels == 1:
            return Parameters(names)
        each = [f"{name[:-1]}, {self.levels[term, k]}]" for k in range(levels) for name in names]
        return Parameters(each, shared_keys=[*names] * levels)


class Design(NamedTuple):
    """A regression on error-free columns."""

    columns: tuple[int, ...] = ()
    levels: tuple[int, ...] = ()  # the coefficients whose columns sum to one, as an intercept does

    def of(self, columns: Numbers) -> Numbers:
        return columns[..., np.array(self.columns, int), :]

    def keeping(self, columns: Sequence[int]) -> "Design":
        levels = [self.columns[k] for k in self.levels]
        whole = set(levels) <= set(columns)
        return Design(tuple(columns), tuple(map(columns.index, levels)) if whole else ())


class Check(NamedTuple):
    """Which data sets of a batch cannot support their model. It is worded only for those."""

    failed: Numbers
    message: Callable[[int], str]


class Inspection(NamedTuple):
    """What checks look at. They take NumPy or JAX arrays, so they run on the host or traced."""

    batch: Dataset
    labels: Labels
    design: Numbers  # the outcome's, at a first guess at the true values
    columns: Numbers  # the error-free ones, likewise
    exposure: Design
    is_misread: bool = False  # whether the outcome is, so that no positives still say something


class Part(Protocol):
    def parameters(self, labels: Labels) -> dict[Slot, Parameters]:
        """In the order of the summary."""
        return {}

    def checks(self, seen: Inspection) -> Iterator[Check]:
        return iter(())

    def assumptions(self) -> "list[Assumption]":
        """Those that data can test, in the order in which to act on them."""
        return []


class Gaussian(NamedTuple):
    """Each row's true values, on the scale on which they are Gaussian: a list over the terms."""

    mean: list[Numbers]
    covariance: list[list[Numbers]]

    def given(self, link: Sequence[Numbers], variance: Array, surprise: Array) -> "Gaussian":
        """Condition on a Gaussian with this variance, and these covariances with the terms."""
        precision = jnp.where(variance > 0, 1 / jnp.where(variance > 0, variance, 1), 0)
        return Gaussian(
            [mean + own * precision * surprise for mean, own in zip(self.mean, link, strict=True)],
            [
                [entry - own * other * precision for entry, other in zip(row, link, strict=True)]
                for row, own in zip(self.covariance, link, strict=True)
            ],
        )


def safe_sqrt(variance: Array) -> Array:
    """A square root with a finite gradient on rows whose variance is zero."""
    return jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0)


def log_normal(residual: Array, variance: Array, share: Array | None = None) -> Array:
    """A compressed row counts `share` times in the normalising constant."""
    normaliser = laws.log(2 * np.pi * variance)
    return -0.5 * (normaliser * (1 if share is None else share) + residual**2 * (1 / variance))
