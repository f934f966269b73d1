"""A regression's parts, and what each of its coefficients multiplies. It keys the compiled code."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mismeasure.engine.batching import padded_length
from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import Parameters, Slot
from mismeasure.posterior.priors import Priors
from mismeasure.regression.dataset import Dataset, Rows, mean_over
from mismeasure.regression.exposures.base import Exposure
from mismeasure.regression.exposures.categorical import Categorical
from mismeasure.regression.exposures.normal import Normal
from mismeasure.regression.least_squares import check_rank, differenced
from mismeasure.regression.measurement.base import Measurement
from mismeasure.regression.measurement.discrete import DiscreteError
from mismeasure.regression.outcomes.base import Outcome
from mismeasure.regression.parts import COEFFICIENTS, Check, Inspection, Labels, Part
from mismeasure.regression.random_effects import RandomEffects
from mismeasure.regression.ridge import Ridge

PINNED_ORDERS = (7, 15, 41, 101, 241)  # by fineness


class Coefficient(NamedTuple):
    """What one coefficient multiplies: the product of whichever of these it names."""

    column: int | None = None  # of the error-free columns
    term: int | None = None  # a true value
    curve: int | None = None  # a tabulated function of that true value, in its place
    other: int | None = None  # a second true value

    @property
    def terms(self) -> set[int]:
        return {each for each in (self.term, self.other) if each is not None}


class DiscreteTerm(NamedTuple):
    error: DiscreteError
    exposure: Categorical | None  # None for the outcome, which comes last


@dataclasses.dataclass(frozen=True)
class Structure:
    outcome: Outcome
    coefficients: tuple[Coefficient, ...]
    levels: tuple[int, ...]  # the coefficients whose columns sum to one, as an intercept does
    measurements: tuple[Measurement, ...] = ()  # those with a true value of their own come first
    exposure: Exposure = Normal()  # noqa: RUF009  (it is immutable)
    discrete: tuple[DiscreteTerm, ...] = ()
    covariates: tuple[int, ...] = ()  # the columns of the error-free terms
    effects: RandomEffects | None = None
    is_shared: bool = False  # whether a unit's rows share their true values
    steps: int = 0  # in the curves
    is_stepwise: bool = False  # whether η changes with their true value only at those
    ridge: Ridge | None = None
    fineness: int = 2  # of the sums over a pinned true value and over a unit's effects
    units: int = 0  # the most that a data set has, where a batch has been counted
    censored_rows: int = 0  # likewise, if it pays to integrate its other rows in closed form

    @property
    def errors(self) -> list[Measurement | DiscreteError]:
        """By term."""
        return [*self.measurements, *(each.error for each in self.discrete)]

    def discrete_error(self, term: int) -> DiscreteError:
        return self.discrete[term - len(self.measurements)].error

    @property
    def parts(self) -> list[Part]:
        discrete = filter(None, itertools.chain(*self.discrete))
        return [
            self.outcome,
            *filter(None, [self.effects]),
            *self.measurements,
            self.exposure,
            *discrete,
        ]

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
        return any(each.on_outcome for each in self.errors)

    @property
    def outcome_slots(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.term == COEFFICIENTS.term]

    @property
    def latent(self) -> list[Measurement]:
        """The continuous covariates."""
        return [each for each in self.measurements if each.has_true_value]

    @property
    def outcome_error(self) -> Measurement | DiscreteError | None:
        return next((each for each in self.errors if each.of_outcome), None)

    @property
    def outcome_measurement(self) -> Measurement | None:
        """The outcome's error, if that is continuous."""
        return next((each for each in self.measurements if each.of_outcome), None)

    @property
    def is_grouped(self) -> bool:
        """Whether a unit may have several rows."""
        return bool(self.effects) or self.is_shared

    @property
    def is_linear(self) -> bool:
        """Whether the outcome's model is one of least squares."""
        return self.outcome.is_linear and not self.effects

    def exact(self) -> "Structure":
        """The outcome model alone, on a design that is known."""
        columns = tuple(Coefficient(k) for k in range(len(self.coefficients)))
        return Structure(self.outcome, columns, self.levels, effects=self.effects, units=self.units)

    def counting_units(self, batch: Dataset) -> "Structure":
        if not self.is_grouped:
            return self
        rows, room = batch.rows, 0
        is_normal = self.outcome.has_closed_form and self.is_straight and self.components == 1
        if is_normal and self.needs_unit_integral and not self.is_shared:
            step = rows.used.shape[1] // 8
            room = (int((rows.used & ~rows.response.is_exact).sum(1).max()) // step + 1) * step
            room *= room <= 6 * step
        units = padded_length(int(rows.leads.sum(1).max()))
        return dataclasses.replace(self, units=units, censored_rows=room)

    def without_limit(self) -> "Structure":
        """The model of the rows that have no non-detect."""
        parts = tuple(dataclasses.replace(each, has_limit=False) for each in self.measurements)
        return dataclasses.replace(self, measurements=parts)

    def own_slope(self, term: int) -> int | None:
        """The coefficient that is this term's whole effect, if there is one."""
        own = [k for k, each in enumerate(self.coefficients) if term in each.terms]
        is_plain = len(own) == 1 and self.coefficients[own[0]] == Coefficient(term=term)
        return own[0] if is_plain and self.curved != term else None

    @property
    def has_curves(self) -> bool:
        return any(coefficient.curve is not None for coefficient in self.coefficients)

    @property
    def curved(self) -> int | None:
        """The one term in whose latent value η may be other than linear."""
        terms = [each.term for each in self.coefficients if each.curve is not None]
        return next(iter(terms + [each.term for each in self.latent if each.is_curved]), None)

    @functools.cached_property
    def pinned(self) -> int | None:
        """The term whose values are summed over, where one integral along η would not do."""
        if exact := [each.term for each in self.latent if each.has_limit and each.is_exact]:
            return exact[0]
        if self.curved is not None and (self.steps or len(self.latent) > 1):
            return self.curved
        products = [each.terms for each in self.coefficients if each.other is not None]
        return min(set.intersection(*products)) if products else None

    @property
    def pinned_order(self) -> int:
        """A fit needs only each piece's chance, if η is level on it. Draws need their spread."""
        is_level = self.is_stepwise and len(self.latent) == 1 and not self.limited
        return 1 if is_level and self.fineness < 2 else PINNED_ORDERS[self.fineness]

    @property
    def is_spread(self) -> bool:
        """Whether η still varies within a component."""
        return len(self.latent) > (self.pinned is not None)

    @property
    def is_curved(self) -> bool:
        """Whether η is other than linear in the latent values, within a component."""
        return self.curved is not None and self.pinned is None

    @property
    def censored(self) -> Measurement | None:
        """The one term that may have non-detects."""
        return next((each for each in self.measurements if each.has_limit), None)

    @property
    def limited(self) -> Measurement | None:
        """That term, if its non-detects have error."""
        return None if self.censored is None or self.censored.is_exact else self.censored

    @property
    def is_straight(self) -> bool:
        """Whether η given the readings is normal, within each component."""
        return not self.is_curved and not self.limited

    @property
    def needs_row_integral(self) -> bool:
        is_closed = self.outcome.has_closed_form and self.is_straight
        return self.is_spread and not is_closed and not self.is_shared

    @property
    def needs_unit_integral(self) -> bool:
        is_mixed = self.components > 1 and not self.is_shared
        is_closed = self.outcome.is_linear and self.is_straight and not is_mixed
        return (bool(self.effects) or (self.is_shared and self.is_spread)) and not is_closed

    @property
    def needs_quadrature(self) -> bool:
        return self.needs_row_integral or self.needs_unit_integral or self.pinned is not None

    @property
    def states(self) -> list[tuple[int, ...]]:
        """Every combination of the discrete terms' categories."""
        return list(itertools.product(*(range(each.error.size) for each in self.discrete)))

    @property
    def covariate_states(self) -> list[tuple[int, ...]]:
        """Those with a misclassified outcome, which comes last, held at its first category."""
        is_misread = bool(self.discrete) and self.discrete[-1].exposure is None
        return [each for each in self.states if not (is_misread and each[-1])]

    @property
    def components(self) -> int:
        nodes = 1 if self.pinned is None else (self.steps + 1) * self.pinned_order
        return self.exposure.components * len(self.states) * nodes

    @property
    def is_additive(self) -> bool:
        """Whether true values are Gaussian, have plain errors, and have just their own slopes."""
        return (
            self.components == 1
            and not self.is_grouped
            and all(each.is_plain and each.reference is None for each in self.measurements)
            and all(each.curve is None and None in each[:2] for each in self.coefficients)
        )

    def given(self, rows: Rows, state: Sequence[Numbers]) -> Rows:
        """The rows as if each discrete term's category were known. One between two mixes them."""
        if not rows.categories:
            return rows
        if self.discrete[-1].exposure is None:
            *state, outcome = state
            lower = outcome + 0 * rows.response.lower
            rows = rows._replace(response=rows.response._replace(lower=lower))
        columns = rows.columns
        sizes = [range(each.error.size) for each in self.discrete[: len(state)]]
        for place, later in enumerate(list(itertools.product(*sizes))[1:]):
            nearness = [1 - abs(own - k) for own, k in zip(state, later, strict=True)]
            weight: Numbers = math.prod((each + abs(each)) / 2 for each in nearness)
            if np.ndim(weight) or not isinstance(weight, float) or weight:
                by_row = weight[..., None, :] if np.ndim(weight) else weight
                columns = columns + by_row * rows.changes[..., place, :, :]
        return rows._replace(columns=columns, categories=(), changes=None)

    def at_best_guess(self, rows: Rows, validated: bool = True) -> Rows:
        """With each discrete term as read, unless it is `validated`, or else at its first."""
        xp = rows.used.__array_namespace__()
        return self.given(rows, [xp.nan_to_num(each.best(validated)) for each in rows.categories])

    def design(self, rows: Rows, latents: Sequence[Numbers]) -> Numbers:
        """The outcome's design, (coefficient, row), were the true values known."""
        curves: Numbers = rows.curves.at(latents[self.curved]) if self.has_curves else None  # type: ignore[union-attr, index]

        def column(each: Coefficient) -> Numbers:
            if each.curve is not None:
                return curves[each.curve]
            factors = [self.measurements[j].true_value(latents[j]) for j in sorted(each.terms)]
            if each.column is not None:
                factors.append(rows.columns[..., each.column, :])
            return math.prod(factors[1:], start=factors[0])

        columns = list(map(column, self.coefficients))
        return columns[0].__array_namespace__().stack(columns, axis=-2)

    def checks(
        self, batch: Dataset, labels: Labels, as_recorded: bool, with_error: bool
    ) -> Iterator[Check]:
        """Every part's, or if not `with_error` the outcome's alone. The batch shares its curves."""
        rows = self.at_best_guess(batch.rows, validated=with_error)
        xp, count, size = rows.used.__array_namespace__(), rows.total, len(self.coefficients)
        shown = (self.slots[slot] for slot in self.outcome_slots)
        needed = sum(len(own.names) for own in shown if not own.is_hidden)
        needed += self.outcome.is_linear or bool(self.measurements)
        yield Check(
            count < needed,
            lambda i: (
                f"Too few rows: {count[i]:.0f} are complete, and this model needs at least "
                f"{needed}. Add rows, or remove terms."
            ),
        )
        latents = [each.recorded for each in batch.replicates]
        if not as_recorded:
            latents = [
                xp.where(each.seen, each.best, mean_over(rows.used & each.seen, each.best)[:, None])
                for each in rows.readings
            ]
        design, names = self.design(rows, latents), [labels.coefficients[k] for k in range(size)]
        if self.outcome.has_intercept:
            yield check_rank(design, rows.used, names)
        else:
            where = " within each stratum" * (rows.response.stratum is not None)
            yield check_rank(differenced(design, rows), rows.used, names, where)
        is_misread = with_error and any(each.error.of_outcome for each in self.discrete)
        seen = Inspection(batch, labels, design, rows.columns, self.exposure.design, is_misread)
        for part in self.parts if with_error else self.exact().parts:
            yield from part.checks(seen)
