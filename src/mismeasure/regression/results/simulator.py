"""Draw new data sets from a fitted regression.

Covariates are resampled from the pilot's rows, and all else is drawn from the fitted parts. What
they say of each row is worked out once, so a new size compiles nothing.
"""

import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self, cast

import numpy as np
from jax import Array

from mismeasure.engine.batching import on_device, to_host
from mismeasure.errors import InputError
from mismeasure.formulas.encoding import read_covariates
from mismeasure.formulas.terms import columns_of
from mismeasure.laws import Numbers, Response
from mismeasure.posterior.parameters import Values
from mismeasure.posterior.settings import one_of, whole_number
from mismeasure.regression.dataset import Dataset, Rows
from mismeasure.regression.formula.encoded import Encoded
from mismeasure.regression.formula.padding import at_rows
from mismeasure.regression.measurement.classical import Classical
from mismeasure.regression.measurement.discrete import DiscreteError
from mismeasure.regression.parts import COEFFICIENTS
from mismeasure.regression.results.restating import Counts, Restated
from mismeasure.regression.structure import Structure

BLOCK = 2048  # outcomes are drawn this many at a time
MOST_ROWS = 10**7
Columns = dict[str, np.ndarray]


class Censoring(NamedTuple):
    """When rows are lost, whatever their covariates: Kaplan–Meier, with the roles reversed."""

    times: np.ndarray
    cumulative_hazard: np.ndarray

    @classmethod
    def of(cls, exits: np.ndarray, lost: np.ndarray, entries: np.ndarray) -> Self:
        times, counts = np.unique(exits[lost], return_counts=True)
        if not len(times):
            return cls(np.array([np.inf]), np.array([np.inf]))
        # An event at a time of loss came first, so that row was not at risk of it.
        gone = np.searchsorted(np.sort(exits), times, "right") - counts
        at_risk = np.searchsorted(np.sort(entries), times) - gone
        hazards = -np.log1p(-np.minimum(counts / at_risk.clip(1), 1 - 1e-12))
        # Follow-up ends where the pilot's did.
        return cls(np.append(times, exits.max()), np.append(hazards.cumsum(), np.inf))

    def draw(self, rng: np.random.Generator, entries: np.ndarray) -> np.ndarray:
        passed = np.append(0, self.cumulative_hazard)[np.searchsorted(self.times, entries, "right")]
        due = passed + rng.exponential(size=len(entries))
        return self.times[np.searchsorted(self.cumulative_hazard, due)]


class Term(NamedTuple):
    """What the pilot shows of an `me` or `mc` term."""

    is_read: np.ndarray
    counts: Counts  # for the settings that it can have
    error: np.ndarray  # (outcome or 1, ..., row): me's bias, gain and SD; mc's P(reading given x)


class Simulator:
    """`simulator(rng, n, validated, replicated)` gives a data set's columns."""

    def __init__(self, encoded: Encoded, values: Values) -> None:
        whole, structure, self.restated = encoded.whole, encoded.structure, Restated(encoded)
        self._structure, self._values, self._priors = structure, values, whole.priors
        used, self._curves = np.flatnonzero(whole.rows.used), whole.rows.curves
        self._rows = at_rows(whole.rows._replace(curves=None), used)
        self._replicates = at_rows(whole.replicates, used)
        others = self.restated.resampled
        frame = read_covariates(encoded.table, columns_of(others), others)
        columns = [*frame.iloc[encoded.positions[used]].items(), *encoded.covariates.items()]
        self._resampled = {str(name): np.array(column.tolist()) for name, column in columns}
        self._terms = [self._measured(j, whole) for j in range(len(structure.measurements))]
        self._terms += [self._discrete(error, whole) for error, _ in structure.discrete]
        self._labels = [np.array(term.categories) for term in encoded.layout.formula.discrete]
        self.pilot = {"n": len(used)} | {
            setting: max((term.counts.get(setting, 0) for term in self._terms), default=0)
            for setting in ("validated", "replicated")
        }
        # Validation rows that have no outcome are those of another study, beside the n.
        self._is_external = 2 * np.sum(~whole.rows.used) > self.pilot["validated"] > 0
        self._states = structure.covariate_states  # a misclassified outcome is drawn later
        given = [structure.given(self._rows, state) for state in self._states]
        self._exposures = [self._exposure(rows) for rows in given]
        self._chances = np.array(list(map(self._chance, self._states, given)))
        self._shift = 0.0
        self._censoring = self._learn_censoring(self._rows.response)

    def _levels(self, own: Numbers, on_outcome: bool) -> Sequence[Numbers]:
        """The rows' levels of `by`: their own, or those were the outcome 0, and 1."""
        shape = 2, 2, len(self._rows.used)
        return list(np.broadcast_to(np.eye(2)[..., None], shape)) if on_outcome else [own]

    def _measured(self, j: int, whole: Dataset) -> Term:
        part, own = cast(Classical, self._structure.measurements[j]), self._replicates[j]
        errors = []
        for level in self._levels(own.level, part.on_outcome):
            readings = tuple(each._replace(level=level) for each in self._rows.readings)
            rows = self._rows._replace(readings=readings)
            sd = np.sqrt(part.variance(self._values, rows) * own.unit)
            errors.append(np.broadcast_arrays(*part.calibration(self._values, rows), sd))
        counts = {"validated": int(whole.replicates[j].validated.sum())}
        if part.is_modelled:
            counts["replicated"] = int(np.sum(own.present.sum(axis=0) > 1))
        return Term(own.is_read, {} if part.is_exact else counts, np.array(errors))

    def _discrete(self, part: DiscreteError, whole: Dataset) -> Term:
        own, shape = part.of(self._rows), (part.size, part.size, len(self._rows.used))
        if part.is_exact:
            return Term(
                own.reading >= 0, {}, np.broadcast_to(np.eye(part.size)[..., None], shape)[None]
            )
        levels = self._levels(own.level, part.on_outcome)
        chances = np.empty((len(levels), *shape))
        for (k, level), x in itertools.product(enumerate(levels), range(part.size)):
            logs = part.log_chances(self._values, own._replace(level=level), x)
            chances[k, x] = np.exp(np.broadcast_arrays(*logs, own.reading)[:-1])
        return Term(
            own.reading >= 0, {"validated": int(np.sum(part.of(whole.rows).truth >= 0))}, chances
        )

    def _chance(self, state: tuple[int, ...], rows: Rows) -> np.ndarray:
        """Of these true categories, on each row."""
        pairs = zip(self._structure.discrete, state, strict=True)
        logs = [own.log_density(self._values, rows.columns, x) for (_, own), x in pairs if own]
        return np.exp(sum(logs, np.zeros(len(rows.used))))

    def _exposure(self, rows: Rows) -> tuple[np.ndarray, ...]:
        """The components' weights, means (component, term, row), and roots of their covariances."""
        found = self._structure.exposure.given_covariates(self._values, rows.columns)
        weights, (means, covariances) = np.exp(found.log_weights), to_host(found.components)
        count, terms = len(weights), len(means)
        mean = np.zeros((count, terms, len(rows.used)))
        for j, own in enumerate(means):
            mean[:, j] = own.reshape(count, -1)
        sizes, axes = np.linalg.eigh(np.reshape(covariances, (terms, terms, count)).T)
        root = axes * np.sqrt(sizes.clip(0))[:, None] @ axes.mT
        return weights / weights.sum(), mean, root

    def _learn_censoring(self, response: Response) -> dict[int, Censoring]:
        """By side: 1 for the right, and −1 for the left, which is the right of the negatives."""
        if response.upper is None:
            return {}
        lower, upper = np.asarray(response.lower), np.asarray(response.upper)
        exits, never = np.where(np.isfinite(lower), lower, upper), np.full(len(lower), -np.inf)
        entries = never if response.entry is None else response.entry
        return {
            1: Censoring.of(exits, upper == np.inf, entries),
            -1: Censoring.of(-exits, lower == -np.inf, never),
        }

    def allows(self, n: float = np.inf, **counts: float) -> bool:
        """Whether a plan may choose these settings."""
        inside = {k: x for k, x in counts.items() if k != "validated" or not self._is_external}
        return all(count <= n for count in inside.values())

    def _counts(self, scenario: Mapping[str, object]) -> tuple[int, list[dict[str, int]]]:
        """n, and each term's counts. One that is not given is the pilot's share of n."""
        for name in scenario:
            one_of("setting", name, self.pilot)
        n = whole_number("n", scenario.get("n", self.pilot["n"]), 1, MOST_ROWS)
        counts: list[dict[str, int]] = [{} for _ in self._terms]
        for setting in ("validated", "replicated"):
            most = self.pilot[setting]
            asked = scenario.get(setting, round(most * n / self.pilot["n"]))
            asked = whole_number(setting, asked, 0, MOST_ROWS)
            if asked and not any(setting in term.counts for term in self._terms):
                raise InputError(f"The pilot has no term that can be {setting}. Leave that at 0.")
            for own, term in zip(counts, self._terms, strict=True):
                share = term.counts.get(setting, 0) / most if most else setting in term.counts
                own[setting] = round(asked * share)
        return n, counts

    def analysis(self, arguments: dict[str, object], /, **scenario: int) -> dict[str, object]:
        return {"formula": self.restated.formula(self._counts(scenario)[1])} | arguments

    def __call__(self, rng: np.random.Generator, **scenario: int) -> Columns:
        n, counts = self._counts(scenario)
        outside = max(each["validated"] for each in counts) if self._is_external else 0
        picked = rng.integers(len(self._rows.used), size=n + outside)
        rows, latents, state = self._truths(rng, picked)
        eta = self._values[COEFFICIENTS] @ self._structure.design(rows, latents) + self._shift
        drawn = self._draw_outcomes(rng, eta if rows.offset is None else eta + rows.offset, picked)
        columns = {name: each[picked] for name, each in self._resampled.items()}
        for name, each in self._observe(rng, drawn, rows.response).items():
            columns[name] = _only(np.arange(len(picked)) < n, each)
        for j, (term, part) in enumerate(zip(self._terms, self._structure.errors, strict=True)):
            error = term.error[drawn.astype(int) if len(term.error) > 1 else 0, ..., picked]
            if (k := j - len(self._structure.measurements)) < 0:
                truth, readings = self._read(
                    rng, j, picked, drawn if part.of_outcome else latents[j], error.T
                )
            else:
                category = drawn.astype(int) if part.of_outcome else state[k]
                read = _choose(rng, error[np.arange(len(picked)), category].T)
                truth, readings = self._labels[k][category], self._labels[k][read][None]
            validated, first, later = self._assign(term.is_read[picked], n, counts[j])
            names, reference = self.restated.columns(j, counts[j])
            for place, name in enumerate(names):
                columns[name] = _only(later if place else first, readings[place])
            if reference:
                columns[reference] = _only(validated, truth)
        return columns

    def _assign(self, is_read: np.ndarray, n: int, counts: Counts) -> tuple[np.ndarray, ...]:
        """The rows that have a true value, a first reading, and later ones.

        Those that the pilot read stand in a line, whose head is validated and tail replicated.
        """
        place = np.arange(len(is_read))
        place[:n] = np.argsort(np.argsort(~is_read[:n], kind="stable"))
        head = n * self._is_external
        validated = (head <= place) & (place < head + counts["validated"])
        tail = min(n, max(is_read[:n].sum(), counts["replicated"]))
        replicated = (tail - counts["replicated"] <= place) & (place < tail)
        return validated, validated | (place < tail), replicated

    def _truths(
        self, rng: np.random.Generator, picked: np.ndarray
    ) -> tuple[Rows, list[np.ndarray], np.ndarray]:
        """The rows given their true categories, the latent values, and those categories."""
        rows, count = at_rows(self._rows, picked)._replace(curves=self._curves), len(picked)
        place = _choose(rng, self._chances[:, picked])
        latents = noise = rng.normal(size=(self._exposures[0][1].shape[1], count))
        for k, (weights, mean, root) in enumerate(self._exposures):
            which = _choose(rng, np.broadcast_to(weights[:, None], (len(weights), count)))
            own = mean[which, :, picked].T + np.einsum("ijk,ki->ji", root[which], noise)
            latents = np.where(place == k, own, latents)
        for j, part in enumerate(self._structure.latent):
            if not part.is_modelled:  # the reading is assigned, and the truth strays from it
                assigned = self._replicates[j].values[0, picked]
                latents[j] = assigned + self._terms[j].error[0, -1, picked] * noise[j]
        state = np.array(self._states, int)[place].T
        return self._structure.given(rows, list(state)), list(latents), state

    def _read(
        self,
        rng: np.random.Generator,
        j: int,
        picked: np.ndarray,
        latent: np.ndarray,
        error: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """An `me` term's true values, and its readings (replicate, row)."""
        part, own = cast(Classical, self._structure.measurements[j]), self._replicates[j]
        (bias, gain, sd), readings = error, own.values[:1, picked]
        if part.is_modelled:
            noise = rng.normal(size=(len(self.restated.readings[j]), len(picked)))
            readings = bias + gain * latent + sd * noise
            readings[1:] += np.reshape(self._values.get(part.shift, 0.0), (-1, 1))
        if part.has_limit:
            readings = np.maximum(readings, own.limit[picked])
        return part.true_value(latent), part.true_value(readings)

    def _draw_outcomes(
        self, rng: np.random.Generator, eta: np.ndarray, picked: np.ndarray
    ) -> np.ndarray:
        draw, blocks = on_device(_draw, self._structure), []
        for first in range(0, len(eta), BLOCK):
            index = np.minimum(np.arange(first, first + BLOCK), len(eta) - 1)
            key = rng.integers(2**32, size=2, dtype=np.uint32)
            blocks.append(
                draw(key, self._values, eta[index], at_rows(self._rows.response, picked[index]))
            )
        return np.concatenate(to_host(blocks))[: len(eta)]

    def _observe(self, rng: np.random.Generator, drawn: np.ndarray, response: Response) -> Columns:
        """The outcome's columns, censored as the pilot's were."""
        found, never = {}, np.full(len(drawn), -np.inf)
        for side, censoring in self._censoring.items():
            limit = side * censoring.draw(
                rng, never if response.entry is None or side < 0 else response.entry
            )
            lost = found["right" if side > 0 else "left"] = side * drawn > side * limit
            drawn = np.where(lost, limit, drawn)
        outcome = self._structure.outcome
        if outcome.labels:  # it drew the numbers of its categories
            drawn = outcome.scores[drawn.astype(int)]
        found |= dict.fromkeys(
            ("time", "value", "successes"), np.exp(drawn) if outcome.is_positive else drawn
        )
        if self._censoring:
            found["right"] &= ~found["left"]
            found["event"] = ~found["right"]
        return {name: found[role] for role, name in self.restated.outcome.items()}

    def assume(self, coefficients: Mapping[str, float]) -> None:
        """Take these values in place of the estimates."""
        before = self._values[COEFFICIENTS]
        names = [self.restated.parameter(COEFFICIENTS, k) for k in range(len(before))]
        after = before.copy()
        for name, value in coefficients.items():
            if not isinstance(value, numbers.Real) or not np.isfinite(float(value)):
                raise InputError(f"`truth` must give {name!r} a number, not {value!r}.")
            after[names.index(one_of("coefficient", name, names))] = value
        levels = [k for k in self._structure.levels if names[k] not in coefficients]
        if coefficients and len(levels) == len(self._structure.levels):
            rng = np.random.default_rng(0)
            rows, latents, _ = self._truths(rng, rng.integers(len(self._rows.used), size=20_000))
            shift = (before - after) @ self._structure.design(rows, latents).mean(axis=1)
            after[levels] += shift
            self._shift = 0.0 if self._structure.outcome.has_intercept else shift
        self._values = self._values | {COEFFICIENTS: after}

    def truth(self) -> dict[str, float]:
        """The outcome's parameters, which every method reports, with the slopes first."""
        structure = self._structure
        slots = structure.outcome_slots if structure.outcome.has_intercept else [COEFFICIENTS]
        free = [(slot, int(k)) for slot in slots for k in self._priors.limits[slot].free]
        # The first is what tables and plots show unless they are told otherwise.
        rank = {
            (COEFFICIENTS, k): 2 if k in structure.levels else each.term is None
            for k, each in enumerate(structure.coefficients)
        }
        free.sort(key=lambda each: rank.get(each, 3))
        return {self.restated.parameter(slot, k): float(self._values[slot][k]) for slot, k in free}


def _draw(
    structure: Structure, key: Array, values: Values, eta: Array, response: Response
) -> Array:
    return structure.outcome.draw(key, values, eta, response)


def _choose(rng: np.random.Generator, chances: np.ndarray) -> np.ndarray:
    """A place on the first axis, for each row."""
    return np.sum(rng.random(chances.shape[1]) > chances.cumsum(axis=0)[:-1], axis=0)


def _only(kept: np.ndarray, cells: np.ndarray) -> np.ndarray:
    return np.where(kept, cells.astype(object) if cells.dtype.kind == "U" else cells, np.nan)
