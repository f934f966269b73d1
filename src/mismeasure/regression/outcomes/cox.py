"""Proportional hazards: h(t) = h₀(t)·exp(η), with a baseline for each stratum and no intercept.

Where a fit needs each row's likelihood, h₀ is a spline. Otherwise it is left out, as Cox did.
"""

import dataclasses
from collections.abc import Iterator
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import distributions

from mismeasure import laws
from mismeasure.errors import InputError
from mismeasure.formulas.responses import LeftSide, read_bounds, tie_across_rows
from mismeasure.laws import Censoring, Numbers, Response
from mismeasure.posterior.parameters import DefaultPrior, Parameters, Slot, Start, Starts, Values
from mismeasure.regression import quadrature
from mismeasure.regression.assumptions.base import Assumption
from mismeasure.regression.assumptions.proportions import ProportionalHazards
from mismeasure.regression.baseline import CHANGES, KNOTS, LEVELS, Spline, SplineTimes
from mismeasure.regression.dataset import Rows
from mismeasure.regression.least_squares import Guess
from mismeasure.regression.outcomes.base import Likelihood, Outcome, Times
from mismeasure.regression.outcomes.weibull import Exponential
from mismeasure.regression.parts import Check, Inspection, Labels
from mismeasure.regression.quadrature import Rule
from mismeasure.regression.risk_sets import SPAN, Hazards, RiskSets, exit_times, keys_of
from mismeasure.tables.table import Table

MOST_KNOTS, LEAST_KNOTS, KNOTS_IN_ALL = 10, 4, 32
MOST_SPLINES = 60
CHANGE_SD = 1.0  # of the log hazard between two knots; more if they are far apart in log t

# After the last event it may fall freely, or the covariates would have to explain that follow-up.
TAIL_SD = 4.0


@dataclasses.dataclass(frozen=True)
class Cox(Outcome):
    name = "cox"
    is_positive = True
    has_intercept = goes_by_row = False

    censoring: Censoring = Censoring()  # noqa: RUF009  (it is immutable)
    strata: int = 0  # with splines, how many

    def configured(self, left: LeftSide, effects: str) -> Self:
        if left.kind not in ("Surv", "Interval"):
            raise InputError(f"The cox family needs Surv() or Interval(), not {left.text}.")
        return dataclasses.replace(self, censoring=left.censoring)

    def with_baselines(self, strata: int, needs_density: bool) -> Self:
        if not (needs_density or self.censoring.left):
            return self
        if strata > MOST_SPLINES:
            raise InputError(
                f"This fit has a spline for each stratum, and takes {MOST_SPLINES} at most, not "
                f"{strata:,}. Use method='calibration', 'simex' or 'naive', or merge strata."
            )
        return dataclasses.replace(self, strata=max(strata, 1))

    @property
    def is_partial(self) -> bool:
        return not self.strata

    def simplified(self) -> Self:
        return dataclasses.replace(self, strata=0)

    def read(self, left: LeftSide, table: Table) -> Response:
        lower, upper, entry, *_ = read_bounds(left, table)
        times = np.array([lower, upper] if entry is None else [lower, upper, entry])
        table.reject(
            np.sum((times < 0) & (times > -np.inf), axis=0) > 0,
            lambda _: f"{left.text} has a negative time. Correct it, or count from an earlier day.",
        )
        times = np.where(
            np.isnan(times),
            times,
            tie_across_rows(*np.nan_to_num(times, False, 0, np.inf, -np.inf)),
        )
        if entry is None and left.kind == "Surv":  # an exit at 0 only has to come first
            least = np.ones(len(table.labels))
            np.fmin.at(least, table.group, np.where(times[0] > 0, times[0], np.inf))
            times = np.where(times == 0, least[table.group] / 2, times)
        table.reject(
            (times[1] == 0) & (entry is None),
            lambda _: f"{left.text} ends at time 0. Correct the row or drop it.",
        )
        with np.errstate(divide="ignore"):
            return Response(*np.log(times.clip(0)))

    @property
    def knots(self) -> int:
        return int(np.clip(KNOTS_IN_ALL // max(self.strata, 1), LEAST_KNOTS, MOST_KNOTS))

    def parameters(self, labels: Labels) -> dict[Slot, Parameters]:
        def hidden(slot: Slot, size: int) -> Parameters:
            names = [f"{slot.role}[{k}]" for k in range(self.strata * size)]
            return Parameters(names, takes_prior=False, is_hidden=True, is_derived=slot == KNOTS)

        sizes = {LEVELS: 1, CHANGES: self.knots - 1, KNOTS: self.knots}
        return {slot: hidden(slot, size) for slot, size in sizes.items()}

    def learn(self, rows: Rows) -> tuple[Response, Starts]:
        """Knots are at quantiles of each stratum's distinct event times, closer in the tails.

        The last is at its last exit.
        """
        if self.is_partial:
            return rows.response, {}
        sets, response = RiskSets.of(rows), rows.response
        member = jnp.zeros_like(sets.order) + _strata(response) == jnp.arange(self.strata)[:, None]
        if not self.censoring.left:
            response = _spread_ties(sets, rows, member)
        time = exit_times(response)[0][sets.order]
        distinct = sets.first_of_tie
        counts = jnp.sum(member[:, sets.order] & distinct, axis=1, keepdims=True)
        shares = (1 + np.cos(np.linspace(0, np.pi, self.knots - 1))) / 2
        ranks = jnp.cumsum(counts, axis=0) - counts + jnp.round(shares * (counts - 1))
        descending = time[jnp.nonzero(distinct, size=len(time))[0]]
        knots = descending[ranks.astype(int)]
        last = jnp.max(jnp.where(member & rows.used, sets.by_row(time), -jnp.inf), axis=1)
        knots = jnp.column_stack([knots, last])
        knots = knots[:, :1] + jnp.cumsum(jnp.diff(knots, prepend=knots[:, :1]).clip(1e-6), axis=1)

        weights, middle = rows.mass * member, knots[:, self.knots // 2]
        followed = jnp.exp(jnp.minimum(sets.by_row(time), knots[_strata(response), -2]))
        if response.entry is not None:
            followed = jnp.maximum(followed - jnp.exp(response.entry), 0)
        level = jnp.log((weights @ (1.0 * sets.by_row(sets.event))) / (weights @ followed)) + middle
        # With few distinct times some knots coincide, and the hazard must not jump there.
        sd = jnp.where(
            jnp.diff(knots) > 2e-6, CHANGE_SD * jnp.hypot(1, 1.5 * jnp.diff(knots)), 1e-3
        )
        sd = sd.at[:, -1].set(0.01 + TAIL_SD * jnp.tanh(5 * jnp.diff(knots)[:, -1])).ravel()
        prior = DefaultPrior(distributions.Normal, (0.0, sd))
        return response, {
            LEVELS: Start(level, jnp.ones(self.strata)),
            CHANGES: Start(0 * sd, jnp.minimum(sd, 2) / 2, prior=prior),
            KNOTS: Start(knots.ravel(), knots.ravel()),
        }

    def located(self, values: Values, starts: Starts, centre: Array) -> tuple[Values, Array]:
        if self.is_partial:
            return {}, jnp.zeros(())
        return {LEVELS: values[LEVELS] - centre, KNOTS: starts[KNOTS].value}, jnp.zeros(())

    def _spline(self, values: Values) -> Spline:
        if self.is_partial:
            raise InputError(
                "The partial likelihood gives no row a density of its own. Use method='bayes'."
            )
        return Spline.of(values)

    def _hazards(self, values: Values, response: Response) -> tuple[Array, Array, Array]:
        """The level, log(t·h(t)) and the hazard since entry, at the lower bound."""
        spline, stratum = self._spline(values), _strata(response)
        height, cumulative = spline.at(stratum, response.lower)
        if response.entry is not None:
            cumulative -= spline.at(stratum, response.entry)[1]
        return spline.levels[stratum], height, cumulative

    def log_density(self, values: Values, response: Response, eta: Array) -> Array:
        level, height, cumulative = self._hazards(values, response)
        risk = jnp.exp(level + eta)
        total = response.is_exact * (level + eta + height) - risk * cumulative
        if not self.censoring.left:
            return total
        inside = (response.lower < response.upper) & (response.upper < jnp.inf)
        upper = jnp.where(inside, response.upper, 0)
        within = self._hazards(values, response._replace(lower=upper))[2] - cumulative
        return total + inside * laws.log1mexp(-jnp.where(inside, risk * within, 1))

    def log_constant(self, response: Response) -> Numbers:
        return -jnp.where(response.is_exact, response.lower, 0)

    def rules(self, straight: bool) -> tuple[Rule, ...]:
        return Exponential(self.censoring).rules(straight)

    def marginal(
        self, values: Values, response: Response, mean: Array, sd: Array, rule: Rule, share: Numbers
    ) -> Likelihood | None:
        """An event is a count of 1, and a censored time one of 0, at the cumulative hazard."""
        if self.censoring.left:
            return None
        (level, height, cumulative), event = self._hazards(values, response), response.is_exact
        rate = jnp.exp(level + mean) * cumulative
        log, factor = quadrature.poisson_normal(1.0 * event, rate, sd, rule)
        return Likelihood(event * (level + mean + height) + log, factor)

    def guess(self, response: Response, used: Array) -> Guess:
        return Guess(jnp.zeros(len(used)), jnp.zeros(()), jnp.ones(()))

    def ranking(self, rows: Rows) -> Array:
        sets = RiskSets.of(rows)
        hazards = Hazards.of(sets, rows, jnp.zeros(len(rows.used)))
        return sets.by_row(hazards.residuals / jnp.where(hazards.weight > 0, hazards.weight, 1))

    def draw(self, key: Array, values: Values, eta: Array, response: Response) -> Array:
        entry = jnp.full_like(eta, -jnp.inf) if response.entry is None else response.entry
        return self.complete(
            key, values, eta, response._replace(lower=entry, upper=jnp.full_like(eta, jnp.inf))
        )

    def complete(self, key: Array, values: Values, eta: Array, response: Response) -> Array:
        spline, stratum = self._spline(values), _strata(response)
        ends = response.lower, jnp.minimum(response.upper, SPAN)
        (_, lower), (_, upper) = (spline.at(stratum, end) for end in ends)
        risk = jnp.exp(spline.levels[stratum] + eta)
        chance = jax.random.uniform(key, eta.shape) * jnp.expm1(risk * (lower - upper))
        drawn = spline.inverse(stratum, lower - jnp.log1p(chance) / risk)
        return jnp.where(response.is_exact, response.lower, drawn)

    def times(self, stratum: Numbers = None) -> Times:
        return SplineTimes(stratum)

    def ratio(self, left: LeftSide) -> str:
        return "hazard ratio"

    def kinds(self, left: LeftSide, response: Response) -> dict[str, np.ndarray]:
        return Exponential().kinds(left, response)

    def one_sided(self, response: Response) -> dict[str, np.ndarray]:
        return Exponential().one_sided(response)

    def checks(self, seen: Inspection) -> Iterator[Check]:
        rows, names = seen.batch.rows, seen.labels.strata
        stratum = np.broadcast_to(_strata(rows.response), rows.used.shape)
        eventless = np.ones((len(stratum), max(len(names), 1)), bool)
        dataset, row = np.nonzero(rows.used & (rows.response.upper < np.inf))
        eventless[dataset, stratum[dataset, row]] = False
        if self.is_partial:  # then a data set need not have each stratum of its table
            present = np.zeros_like(eventless)
            dataset, row = np.nonzero(rows.used)
            present[dataset, stratum[dataset, row]] = True
            eventless &= present
        yield Check(
            eventless.any(axis=1),
            lambda i: (
                f"The stratum {names[int(eventless[i].argmax())]} has no events, so it has no "
                "baseline hazard. Merge it with another, or drop its rows."
                if names
                else f"{seen.labels.outcome} has no events, so there is nothing to fit."
            ),
        )

    def assumptions(self) -> list[Assumption]:
        return [] if self.censoring.left else [ProportionalHazards()]


def _strata(response: Response) -> Numbers:
    return 0 if response.stratum is None else response.stratum


def _spread_ties(sets: RiskSets, rows: Rows, member: Array) -> Response:
    """Give each row the share of the gap before d tied events for which Efron counts it at risk.

    The events move to their mean time, were they spread over the gap. Entries and censored times
    within it move (d − 1)/d of the way to its start. So times with no ties stay as they are.
    """
    response, count = rows.response, len(rows.used)
    tied = sets.end - sets.start if rows.counts is None else sets.over_tie(rows.counts[sets.order])
    [places] = jnp.nonzero(sets.first_of_tie, size=count, fill_value=-1)
    keys = jnp.where(places < 0, jnp.inf, keys_of(rows, response.lower)[sets.order][places])
    origin = jnp.full(count, -jnp.inf)
    if response.entry is not None:
        origin = jnp.min(jnp.where(member & rows.used, response.entry, jnp.inf), axis=1)
        origin = origin[_strata(response)]

    def moved(time: Array, is_event: Numbers) -> Array:
        own = keys_of(rows, time)
        start = jnp.searchsorted(keys, own) + is_event

        def in_stratum(place: Array) -> Array:
            return (jnp.abs(keys[place] - own) < SPAN / 2) & (place >= 0) & (place < count)

        before = jnp.where(in_stratum(start), sets.time[places[start]], origin)
        share = jnp.where(in_stratum(start - 1), 1 - 1 / tied[places[start - 1]], 0) / (
            1 + is_event
        )
        is_moved = (share > 0) & (time > before)
        return jnp.where(is_moved, time + jnp.log1p(share * jnp.expm1(before - time)), time)

    lower = moved(response.lower, response.is_exact)
    return response._replace(
        lower=lower,
        upper=jnp.where(response.is_exact, lower, response.upper),
        entry=None if response.entry is None else moved(response.entry, 0),
    )
