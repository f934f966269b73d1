"""What a regression is made of: its static structure, and the arrays of one data set."""

import dataclasses
import functools
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from mismeasure.laws import Numbers, Response
from mismeasure.posterior.parameters import Slot
from mismeasure.regression.outcomes.families import Family

ErrorType = Literal["classical", "berkson", "multiplicative", "calibrated"]


COEFFICIENTS, SCALE = Slot("coefficients"), Slot("scale")
CORRELATION, ACCURACY, PREVALENCE = Slot("correlation"), Slot("accuracy"), Slot("prevalence")


class Coefficient(NamedTuple):
    """What one coefficient multiplies: the product of whichever of these it names."""

    column: int | None = None  # of the error-free columns
    term: int | None = None  # a true value
    curve: int | None = None  # a tabulated function of that true value, in its place


class Term(NamedTuple):
    error: ErrorType = "classical"
    has_limit: bool = False


class Design(NamedTuple):
    """A regression on error-free columns."""

    columns: tuple[int, ...] = ()
    levels: tuple[int, ...] = ()  # the coefficients whose columns sum to one, as an intercept does


@dataclasses.dataclass(frozen=True)
class Structure:
    family: Family
    coefficients: tuple[Coefficient, ...]
    levels: tuple[int, ...]
    terms: tuple[Term, ...] = ()
    exposure: Design = Design()  # noqa: RUF009  (it is immutable)
    prevalence: Design | None = None  # present if a covariate is misclassified

    @functools.cached_property
    def modelled(self) -> tuple[int, ...]:
        """The terms whose true values follow the exposure model."""
        return tuple(j for j, term in enumerate(self.terms) if term.error != "berkson")

    @functools.cached_property
    def sizes(self) -> dict[Slot, int]:
        """Every slot, in the order of the summary."""
        sizes = {COEFFICIENTS: len(self.coefficients), SCALE: int(bool(self.family.scale_name))}
        for j, term in enumerate(self.terms):
            sizes[Slot("error_sd", j)] = 1
            sizes[Slot("calibration", j)] = 2 * (term.error == "calibrated")
            sizes[Slot("exposure", j)] = len(self.exposure.columns) * (j in self.modelled)
            sizes[Slot("exposure_sd", j)] = int(j in self.modelled)
        sizes[CORRELATION] = len(self.modelled) * (len(self.modelled) - 1) // 2
        if self.prevalence is not None:
            sizes |= {ACCURACY: 2, PREVALENCE: len(self.prevalence.columns)}
        return {slot: size for slot, size in sizes.items() if size}

    def exact(self) -> "Structure":
        """The outcome model alone, on a design that is known."""
        columns = tuple(Coefficient(k) for k in range(len(self.coefficients)))
        return Structure(self.family, columns, self.levels)

    def own_slope(self, term: int) -> int | None:
        """The coefficient that is this term's whole effect, if there is one."""
        own = [k for k, each in enumerate(self.coefficients) if each.term == term]
        is_plain = len(own) == 1 and self.coefficients[own[0]].column is None
        return own[0] if is_plain and not self.is_curved else None

    @property
    def has_curves(self) -> bool:
        return any(coefficient.curve is not None for coefficient in self.coefficients)

    @property
    def is_curved(self) -> bool:
        """Whether η is other than linear in the Gaussian variable behind the true value."""
        return self.has_curves or any(term.error == "multiplicative" for term in self.terms)

    @property
    def has_limit(self) -> bool:
        return any(term.has_limit for term in self.terms)

    @property
    def needs_quadrature(self) -> bool:
        closed_form = self.family.is_linear and not self.is_curved and not self.has_limit
        return bool(self.terms) and not closed_form

    @property
    def is_additive(self) -> bool:
        """Whether every error is classical, and every true value has just its own slope."""
        return (
            self.prevalence is None
            and all(term == Term() for term in self.terms)
            and all(each.curve is None and None in each[:2] for each in self.coefficients)
        )


class Readings(NamedTuple):
    """One `me` term's readings, by row, on the scale on which its errors are Gaussian."""

    best: Numbers  # the true value on validation rows, else the mean of the detected readings
    seen: Numbers  # whether there is one
    noise: Numbers  # its error variance over τ²; `seen` and this have length 1 if all rows agree
    non_detects: Numbers = None
    limit: Numbers = None
    unit: Numbers = None  # one reading's error variance over τ², where there is a limit


class Replication(NamedTuple):
    """The rest of a term's readings, by row: what they say about the error alone."""

    recorded: Numbers  # the mean reading as recorded, which is what a naive analysis uses
    recorded_noise: Numbers  # its error variance over τ², or NaN where there is none
    mean: Numbers  # of the detected readings
    compared: Numbers  # how many of them can be compared with a true value
    within: Numbers  # their sum of squares about the mean
    within_df: Numbers


class Misclassified(NamedTuple):
    """A binary covariate's readings and true values: 0, 1 or NaN."""

    reading: Numbers
    truth: Numbers
    change: Numbers  # what the columns gain when the covariate goes from 0 to 1


class Curves(NamedTuple):
    """Functions of a true value, as cubics on an even grid."""

    first: Numbers
    step: Numbers
    cubics: Numbers  # (power, from the third down; curve; interval)

    def at(self, latent: Numbers) -> Array:
        """(curve, ...). Beyond the grid, each goes on in a straight line."""
        intervals = self.cubics.shape[-1]
        inside = jnp.clip(latent, self.first, self.first + intervals * self.step)
        interval = jnp.clip(jnp.floor((inside - self.first) / self.step), 0, intervals - 1)
        along = inside - self.first - interval * self.step
        a, b, c, d = jnp.asarray(self.cubics)[:, :, interval.astype(int)]
        value, slope = (
            ((a * along + b) * along + c) * along + d,
            (3 * a * along + 2 * b) * along + c,
        )
        return value + slope * (latent - inside)


class Rows(NamedTuple):
    """One data set, with rows on the last axis. Padding is a real row that is not `used`."""

    used: Numbers
    columns: Numbers
    response: Response
    offset: Numbers = None
    readings: tuple[Readings, ...] = ()
    misclassified: Misclassified | None = None
    curves: Curves | None = None
    share: Numbers = None  # how many rows each one stands for, once compressed

    def given(self, binary: Array | float) -> "Rows":
        """The rows as if the misclassified covariate were known to be `binary`."""
        if self.misclassified is None:
            return self
        columns = self.columns + binary * self.misclassified.change
        return self._replace(columns=columns, misclassified=None)


def combine(weights: Array, indices: tuple[int | None, ...], columns: Array) -> Array:
    """Σ weights[k]·columns[indices[k]], leaving out each k whose index is None."""
    placing = np.array([[index == row for index in indices] for row in range(len(columns))], float)
    return jnp.tensordot(placing.reshape(len(columns), len(indices)) @ weights, columns, 1)


def true_value(term: Term, latent: Array) -> Array:
    return jnp.exp(latent) if term.error == "multiplicative" else latent


def design_at(structure: Structure, rows: Rows, latents: list[Array]) -> Array:
    """The outcome's design, (coefficient, row), were the true values known."""
    curves: Numbers = None if rows.curves is None else rows.curves.at(latents[0])

    def column(each: Coefficient) -> Array:
        if each.term is None:
            return rows.columns[each.column]
        if each.curve is not None:
            return curves[each.curve]
        value = true_value(structure.terms[each.term], latents[each.term])
        return value if each.column is None else value * rows.columns[each.column]

    return jnp.stack([column(each) for each in structure.coefficients])
