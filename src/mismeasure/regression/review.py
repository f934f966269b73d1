"""Test each data set's assumptions, and choose its model: as written, wider, or a misfit."""

import collections
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np
from scipy.special import fdtrc

from mismeasure.engine.batching import take
from mismeasure.errors import InputError
from mismeasure.regression.assumptions.base import OUTCOME, Assumption, Test
from mismeasure.regression.assumptions.outcome import IndependentRows
from mismeasure.regression.estimators.base import Estimator
from mismeasure.regression.examination import examine
from mismeasure.regression.formula.encoded import Encoded
from mismeasure.regression.formula.padding import Batch
from mismeasure.regression.formula.parser import Formula
from mismeasure.regression.individuals import written_out
from mismeasure.regression.parts import Part
from mismeasure.tables.table import Table

LEVEL = 0.001  # of each test, so that sound data seldom fail any of a model's dozen or so
MOST_NAMED = 5
MOST_TESTED = 20_000  # of the rows that counts stand for
HELD, SMALL, UNTESTED = "not refuted", "too small to matter", "these data cannot test it"
MISFIT, WARNED, REPORTED = "misfit", "refuted; a warning", "refuted; fitted as written"


class Verdict(NamedTuple):
    assumption: str
    p_value: float
    action: str


@dataclasses.dataclass
class Review:
    """The tests of a batch of data sets under one model, and what was done about them."""

    encoded: Encoded
    batch: Batch
    tests: dict[Assumption, Test]
    widened: tuple[str, ...] = ()
    earlier: tuple[Verdict, ...] = ()  # the first data set's, that led to this model
    misfits: dict[int, str] = dataclasses.field(default_factory=dict)  # by group, like the next
    warnings: dict[int, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, encoded: Encoded, batch: Batch, estimator: Estimator) -> Self:
        structure, tests = encoded.structure, {}
        # Errors come first, since a fault there shows in the other tests too.
        parts: list[Part] = [*structure.errors, structure.exposure]
        # These spread the outcomes by an amount that is not known before the fit.
        if not (structure.effects or structure.outcome_error):
            parts.append(structure.outcome)
        listed = [assumption for part in parts for assumption in part.assumptions()]
        rows = batch.datasets.rows
        # A design's variance allows for dependence, but a shared true value would absorb it.
        is_allowed = rows.sampling and not (structure.is_shared and estimator.uses_likelihood)
        is_repeated = rows.leader is not None and rows.response.entry is None
        listed += [IndependentRows()] * (is_repeated and not (structure.effects or is_allowed))
        assumed = tuple(
            each
            for assumption in listed
            if assumption.applies(type(estimator))
            for each in assumption.each(len(structure.coefficients))
        )
        if assumed:
            datasets = written_out(batch.datasets, MOST_TESTED)
            found = estimator.over(datasets, examine, structure, assumed, repeats=4)(datasets)
            tests = {a: test for a, test in zip(assumed, found, strict=True) if test}
        return cls(encoded, batch, tests)

    @property
    def refuted(self) -> np.ndarray:
        """The groups that fail a test before they are fitted."""
        failing = np.zeros(len(self.batch.groups), bool)
        for assumption in self.tests:
            failing |= matters(assumption, self.completed(assumption, None))
        return self.batch.groups[failing]

    def only(self, kept: np.ndarray) -> Self:
        if kept.all():
            return self
        tests = {assumption: take(test, kept) for assumption, test in self.tests.items()}
        return dataclasses.replace(self, batch=take(self.batch, kept), tests=tests)

    def completed(
        self, assumption: Assumption, estimate: Callable[[str], np.ndarray] | None
    ) -> Test:
        """`estimate` gives each data set's, by a parameter's name, once they are fitted."""
        test, sd = self.tests[assumption], np.full(len(self.batch.groups), np.nan)
        if estimate and 0 <= assumption.term < len(parts := self.encoded.structure.measurements):
            sd = estimate(self.encoded.layout.parameters[parts[assumption.term].sd].names[0])
        with np.errstate(all="ignore"):
            return assumption.after_fit(test, sd) or test

    def say(self, assumption: Assumption, text: str) -> str:
        labels, family = self.encoded.layout.labels, self.encoded.structure.outcome.name
        term = labels.terms[assumption.term] if assumption.term >= 0 else ""
        own = labels.coefficients[assumption.coefficient]
        return text.format(term=term, coefficient=own, outcome=labels.outcome, family=family)

    def complaint(self, assumption: Assumption, i: int, remedy: str = "") -> str:
        """Why data set `i` does not fit the model, and what to write."""
        where, table, positions = "", self.encoded.table, self.encoded.positions
        wild = self.tests[assumption].rows
        if wild is not None and self.batch.datasets.rows.counts is None:
            own = positions[table.group[positions] == self.batch.groups[i]]
            rows = [table.place(row) for row in own[wild[i, : len(own)]]]
            where = f": see {', '.join(rows[:MOST_NAMED])}"
            where += f" and {len(rows) - MOST_NAMED:,} more" * (len(rows) > MOST_NAMED)
        remedy = remedy or self.say(assumption, assumption.remedy)
        return f"the data refute that {self.say(assumption, assumption.claim)}{where}. {remedy}"

    def conclude(self, estimate: Callable[[str], np.ndarray]) -> None:
        """Act on the tests that waited for the fit."""
        for assumption, test in self.tests.items():
            if (whole := self.completed(assumption, estimate)) is not test:
                for i in np.flatnonzero(matters(assumption, whole)).tolist():
                    self.misfits.setdefault(self.batch.groups[i], self.complaint(assumption, i))

    def verdicts(self, estimate: Callable[[str], np.ndarray], acted: bool) -> list[Verdict]:
        """Of the first data set."""
        verdicts, group = {each.assumption: each for each in self.earlier}, self.batch.groups[0]
        for assumption in self.tests:
            test, claim = (
                self.completed(assumption, estimate),
                self.say(assumption, assumption.claim),
            )
            p_value = float(p_values(test)[0])
            action = UNTESTED if np.isnan(p_value) else HELD if p_value >= LEVEL else SMALL
            if matters(assumption, test)[0]:
                action = REPORTED if not acted else MISFIT if group in self.misfits else WARNED
            if claim not in verdicts or action == MISFIT:
                verdicts[claim] = Verdict(claim, p_value, action)
        return list(verdicts.values())


def warnings_of(reviews: Iterable[Review], groups: int) -> list[str]:
    """On a family that the user chose, and the data refute, where no correction rests on it."""
    counts = collections.Counter(text for each in reviews for text in each.warnings.values())
    return [
        f"In {count:,} of {groups:,} groups, {text}" if groups > 1 else f"T{text[1:]}"
        for text, count in counts.items()
    ]


def p_values(test: Test) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.minimum(test.trials * fdtrc(test.df, test.residual_df, test.statistic), 1)


def matters(assumption: Assumption, test: Test) -> np.ndarray:
    """Whether the departure is both beyond chance and large enough to act on."""
    large = test.size > assumption.least_size
    return large & (p_values(test) < LEVEL) if large.any() else large


@dataclasses.dataclass(frozen=True)
class Chooser:
    estimator: Estimator
    encode: Callable[[Table, Formula], Encoded]
    prior_keys: tuple[str, ...]
    family_is_stated: bool

    def choose(self, encoded: Encoded, after: Review | None = None) -> Iterator[Review]:
        """A review for each model that some groups end with; if `after` one, only its groups.

        One assumption is relaxed at a time, and the wider model is tested in its turn.
        """
        lenient = self.family_is_stated and not encoded.layout.formula.terms
        for batch in encoded.batches:
            if after:
                batch = take(batch, np.isin(batch.groups, after.batch.groups))
            if not len(batch.groups):
                continue
            review = Review.of(encoded, batch, self.estimator)
            if after:
                review.widened, review.earlier = after.widened, after.earlier
            unsettled, staying = np.ones((2, len(batch.groups)), bool)
            for assumption in review.tests:
                failing = unsettled & matters(assumption, review.completed(assumption, None))
                if not failing.any():
                    continue
                unsettled &= ~failing
                wider, remedies = self._widen(review, assumption, failing)
                for i, remedy in remedies.items():
                    found = review.warnings if assumption.of_family and lenient else review.misfits
                    found[batch.groups[i]], failing[i] = (
                        review.complaint(assumption, i, remedy),
                        False,
                    )
                if wider and failing.any():
                    staying &= ~failing
                    yield from self.choose(wider, _moved_on(review.only(failing), assumption))
            if staying.any():
                yield review.only(staying)

    def _widen(
        self, review: Review, assumption: Assumption, failing: np.ndarray
    ) -> tuple[Encoded | None, dict[int, str]]:
        """The wider model, and what to write for each failing data set that it cannot serve."""
        formula, groups = review.encoded.layout.formula, review.batch.groups
        widening = failing & review.tests[assumption].widens & bool(assumption.wider)
        remedies = dict.fromkeys(np.flatnonzero(failing & ~widening).tolist(), "")
        if not widening.any():
            return None, remedies
        term, arguments = formula.terms[assumption.term], _arguments(formula, assumption)
        advice, wider = f"Write {_written(formula, assumption)}.", None
        in_units = any(f"[{term.name}" in key or key == "variances" for key in self.prior_keys)
        stated = {key: getattr(term, key) for key in arguments if getattr(term, key) is not None}
        if stated == arguments:  # it is that wide already
            faults = dict.fromkeys(groups, "")
        elif any(value != arguments[key] for key, value in stated.items()):
            remedy = review.say(assumption, assumption.remedy)
            faults = dict.fromkeys(groups, remedy if review.widened and remedy else advice)
        elif assumption.rescales and (in_units or getattr(term, "sd", None)):
            faults = dict.fromkeys(groups, f"{advice} Give its SDs and priors on the log scale.")
        else:
            table = copy.copy(review.encoded.table)
            table.faults, table.faulty = dict(table.faults), table.faulty.copy()
            try:
                own = dataclasses.replace(term, **arguments)  # type: ignore[arg-type]
                wider, causes = (
                    self.encode(table, formula.with_term(assumption.term, own)),
                    table.faults,
                )
            except InputError as refusal:
                causes = dict.fromkeys(groups, str(refusal))
            faults = {
                g: f"It needs {_written(formula, assumption)}. {x}" for g, x in causes.items()
            }
        unserved = np.flatnonzero(widening & np.isin(groups, list(faults))).tolist()
        return wider, remedies | {i: faults[groups[i]] for i in unserved}


def _arguments(formula: Formula, assumption: Assumption) -> Mapping[str, object]:
    pairs = assumption.wider.items()
    return {key: formula.outcome.parts["value"] if v == OUTCOME else v for key, v in pairs}


def _written(formula: Formula, assumption: Assumption) -> str:
    term, arguments = formula.terms[assumption.term], _arguments(formula, assumption)
    pairs = [(key, value) for key, value in arguments.items() if getattr(term, key) != value]
    text = ", ".join(f"{key}={v!r}" if isinstance(v, str) else f"{key}={v}" for key, v in pairs)
    return f"{text} for {term.name}"


def _moved_on(review: Review, assumption: Assumption) -> Review:
    change = _written(review.encoded.layout.formula, assumption)
    p_value = float(p_values(review.tests[assumption])[0])
    verdict = Verdict(review.say(assumption, assumption.claim), p_value, f"widened: {change}")
    return dataclasses.replace(
        review, widened=(*review.widened, change), earlier=(*review.earlier, verdict)
    )
