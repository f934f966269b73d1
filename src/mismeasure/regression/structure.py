"""A regression's parts, and what each of its coefficients multiplies. It keys the compiled code."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import Parameters, Slot
from mismeasure.posterior.priors import Priors
from mismeasure.regression.dataset import Dataset, Rows, mean_over
from mismeasure.regression.exposures.base import Exposure
from mismeasure.regression.exposures.categorical import Categorical
from mismeasure.regression.exposures.normal import Normal
from mismeasure.regression.least_squares import check_rank
from mismeasure.regression.measurement.base import Measurement
from mismeasure.regression.measurement.misclassified import Misclassified
from mismeasure.regression.outcomes.base import Outcome
from mismeasure.regression.parts import COEFFICIENTS, Check, Inspection, Labels, Part


class Coefficient(NamedTuple):
    """What one coefficient multiplies: the product of whichever of these it names."""

    column: int | None = None  # of the error-free columns
    term: int | None = None  # a true value
    curve: int | None = None  # a tabulated function of that true value, in its place


class BinaryTerm(NamedTuple):
    error: Misclassified
    exposure: Categorical


@dataclasses.dataclass(frozen=True)
class Structure:
    outcome: Outcome
    coefficients: tuple[Coefficient, ...]
    levels: tuple[int, ...]  # the coefficients whose columns sum to one, as an intercept does
    measurements: tuple[Measurement, ...] = ()
    exposure: Exposure = Normal()  # noqa: RUF009  (it is immutable)
    binary: BinaryTerm | None = None
    covariates: tuple[int, ...] = ()  # the columns of the error-free terms

    @property
    def parts(self) -> list[Part]:
        return [self.outcome, *self.measurements, self.exposure, *(self.binary or ())]

    def parameters(self, labels: Labels) -> dict[Slot, Parameters]:
        """In the order of the summary: the outcome's, then each term's together."""
        names = [labels.coefficients[k] for k in range(len(self.coefficients))]
        declared = {COEFFICIENTS: Parameters(names, group="coefficients")}
        for part in self.parts:
            declared |= part.parameters(labels)
        by_term = sorted(declared.items(), key=lambda pair: pair[0].term)
        return {slot: own for slot, own in by_term if own.names}

    @functools.cached_property
    def slots(self) -> dict[Slot, Parameters]:
        return self.parameters(Labels())

    @property
    def sampled(self) -> list[Slot]:
        return [slot for slot, own in self.slots.items() if not own.is_derived]

    def shown(self, priors: Priors, slots: Iterable[Slot] | None = None) -> np.ndarray:
        """Which of these slots' free parameters are in the summary."""
        own = [(self.slots[s].is_hidden, len(priors.limits[s].free)) for s in slots or self.slots]
        return ~np.repeat(*map(np.array, zip(*own, strict=True)))

    @property
    def is_differential(self) -> bool:
        errors: list[Measurement | Misclassified] = [*self.measurements, *(self.binary or ())[:1]]
        return any(each.on_outcome for each in errors)

    @property
    def outcome_slots(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.term == COEFFICIENTS.term]

    def exact(self) -> "Structure":
        """The outcome model alone, on a design that is known."""
        columns = tuple(Coefficient(k) for k in range(len(self.coefficients)))
        return Structure(self.outcome, columns, self.levels)

    def without_limit(self) -> "Structure":
        """The model of the rows that have no non-detect."""
        parts = tuple(dataclasses.replace(each, has_limit=False) for each in self.measurements)
        return dataclasses.replace(self, measurements=parts)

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
        """Whether η is other than linear in the latent values."""
        return self.has_curves or any(each.is_curved for each in self.measurements)

    @property
    def limited(self) -> Measurement | None:
        """The one term that may have non-detects."""
        return next((each for each in self.measurements if each.has_limit), None)

    @property
    def is_straight(self) -> bool:
        """Whether η given the readings is normal, within each component."""
        return not self.is_curved and not self.limited

    @property
    def needs_quadrature(self) -> bool:
        return bool(self.measurements) and not (self.outcome.has_closed_form and self.is_straight)

    @property
    def components(self) -> int:
        return self.exposure.components * (2 if self.binary else 1)

    @property
    def is_additive(self) -> bool:
        """Whether true values are Gaussian, have plain errors, and have just their own slopes."""
        return (
            self.components == 1
            and all(each.is_plain for each in self.measurements)
            and all(each.curve is None and None in each[:2] for each in self.coefficients)
        )

    def design(self, rows: Rows, latents: Sequence[Numbers]) -> Numbers:
        """The outcome's design, (coefficient, row), were the true values known."""
        curves: Numbers = None if rows.curves is None else rows.curves.at(latents[0])

        def column(each: Coefficient) -> Numbers:
            if each.term is None:
                return rows.columns[..., each.column, :]
            if each.curve is not None:
                return curves[each.curve]
            value = self.measurements[each.term].true_value(latents[each.term])
            return value if each.column is None else value * rows.columns[..., each.column, :]

        columns = list(map(column, self.coefficients))
        return columns[0].__array_namespace__().stack(columns, axis=-2)

    def checks(
        self, batch: Dataset, labels: Labels, as_recorded: bool, with_error: bool
    ) -> Iterator[Check]:
        """Every part's, or if not `with_error` the outcome's alone. The batch shares its curves."""
        rows = batch.rows.at_best_guess(validated=with_error)
        xp, count, size = rows.used.__array_namespace__(), rows.used.sum(1), len(self.coefficients)
        own = sum(len(self.slots[slot].names) for slot in self.outcome_slots)
        needed = own + (self.outcome.is_linear or bool(self.measurements))
        yield Check(
            count < needed,
            lambda i: (
                f"Too few rows: {count[i]} are complete, and this model needs at least {needed}. "
                "Add rows, or remove terms."
            ),
        )
        latents = [each.recorded for each in batch.replicates]
        if not as_recorded:
            latents = [
                xp.where(each.seen, each.best, mean_over(rows.used & each.seen, each.best)[:, None])
                for each in rows.readings
            ]
        design = self.design(rows, latents)
        yield check_rank(design, rows.used, [labels.coefficients[k] for k in range(size)])
        seen = Inspection(batch, labels, design, rows.columns, self.exposure.design)
        for part in self.parts if with_error else [self.outcome]:
            yield from part.checks(seen)
