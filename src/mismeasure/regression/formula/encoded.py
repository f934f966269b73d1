"""From a formula and a table to batches of padded arrays, with every data set checked."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from mismeasure.engine.batching import take
from mismeasure.errors import InputError
from mismeasure.formulas.encoding import read_covariates
from mismeasure.formulas.responses import LeftSide, describe_dropped, says_nothing
from mismeasure.laws import Numbers, Response
from mismeasure.posterior.parameters import Slot
from mismeasure.posterior.settings import one_of
from mismeasure.regression.dataset import Categories, Dataset, Replicates, Rows
from mismeasure.regression.estimators.base import Estimator
from mismeasure.regression.formula.follow_up import refuse_split_follow_up
from mismeasure.regression.formula.layout import Layout
from mismeasure.regression.formula.levels import Levels, calibration_covariates, read_cells
from mismeasure.regression.formula.padding import Batch, at_rows, pad
from mismeasure.regression.formula.parser import Formula
from mismeasure.regression.formula.priors import GivenPriors, place_priors, stated_errors
from mismeasure.regression.formula.readings import read_binary, read_measured
from mismeasure.regression.outcomes import FAMILIES
from mismeasure.regression.outcomes.base import Outcome
from mismeasure.regression.parts import Check
from mismeasure.regression.structure import Structure
from mismeasure.tables.table import Table

MOST_PATTERNS = 64


@dataclasses.dataclass(frozen=True)
class Encoded:
    """Everything that the estimators need, and the names that their results need."""

    table: Table
    layout: Layout
    positions: np.ndarray  # of the table's rows that are kept, in the order of `whole`
    whole: Dataset  # all the groups' rows together, unpadded
    covariates: pd.DataFrame  # of the rows used
    notes: list[str]  # on the rows that were left out
    batches: list[Batch]

    @property
    def structure(self) -> Structure:
        return self.layout.structure

    def parameters(self, slots: Iterable[Slot] | None = None, hidden: bool = False) -> list[str]:
        """These slots' free parameters, in the order in which models report them."""
        declared, limits = self.layout.parameters, self.whole.priors.limits
        shown = [slot for slot in slots or declared if hidden or not declared[slot].is_hidden]
        return [declared[slot].names[i] for slot in shown for i in limits[slot].free]


class Columns(NamedTuple):
    """What the formula reads from each row of the table."""

    response: Response
    covariates: pd.DataFrame
    offset: np.ndarray | None
    replicates: list[Replicates]
    categories: Categories | None

    @classmethod
    def of(
        cls, formula: Formula, outcome: Outcome, table: Table, covariates: Iterable[str]
    ) -> "Columns":
        return cls(
            response=outcome.read(formula.outcome, table),
            covariates=read_covariates(table, covariates, formula.factors.values()),
            offset=formula.offset(table),
            replicates=[read_measured(term, table) for term in formula.measured],
            categories=read_binary(formula.binary, table) if formula.binary else None,
        )

    def gaps(self, formula: Formula, needs: type[Estimator]) -> dict[str, Numbers]:
        """By name, the rows that lack something without which they cannot be used."""
        xp = self.response.lower.__array_namespace__()
        gaps = {formula.outcome.text: xp.isnan(self.response.lower)}
        gaps |= {str(name): column.isna().to_numpy() for name, column in self.covariates.items()}
        if self.offset is not None:
            gaps["the offset"] = xp.isnan(self.offset)
        # A row with no reading is integrated over, if the method has a model to do it with.
        for term, own in zip(formula.measured, self.replicates, strict=True):
            if not needs.models_truth:
                gaps[term.name] = ~own.is_read
            elif not term.part().is_modelled:
                gaps[term.name] = ~own.is_read & ~own.validated
        if self.categories and formula.binary and not needs.models_truth:
            gaps[formula.binary.name] = xp.isnan(self.categories.reading)
        return gaps


def encode(
    formula: Formula,
    table: Table,
    family: str | None,
    effects: str,
    given: GivenPriors,
    estimator: Estimator,
) -> Encoded:
    name = _usual_family(formula.outcome, table) if family is None else family
    outcome = FAMILIES[one_of("family", name, FAMILIES)].configured(formula.outcome, effects)
    read = Columns.of(formula, outcome, table, formula.covariates)
    used, positions, notes = _choose_rows(formula, table, read, estimator)
    if read.response.entry is not None and formula.terms:
        values = [row for each in read.replicates for row in (*each.values, each.truth)]
        values += read.categories[:2] if read.categories else []
        refuse_split_follow_up(table, read.response, values, used)
    complete = read.covariates[used].reset_index(drop=True)
    by = _learn_levels(formula, outcome, table, read, used)
    layout = Layout(formula, outcome, complete, _best_guesses(formula, read, used), by)
    rows, replicates, described = _gather_rows(layout, table, read, complete, used, positions)

    priors = place_priors(layout, given, estimator.uses_priors)
    stated = stated_errors(layout, priors, given, estimator)
    whole = Dataset(rows, replicates, priors, stated, _patterns(layout.structure, rows), described)
    if obstacle := estimator.obstacle(layout.structure, whole):
        raise InputError(obstacle)
    batches = [
        checked
        for batch in pad(whole, table.group[positions], table)
        if len((checked := _checked(batch, layout, table, estimator)).groups)
    ]
    return Encoded(table, layout, positions, whole, complete, notes, batches)


def checks(batch: Dataset, layout: Layout, needs: type[Estimator]) -> Iterator[Check]:
    batch = batch._replace(rows=batch.rows._replace(curves=layout.curves))
    return layout.structure.checks(batch, layout.labels, not needs.models_truth, needs.models_error)


def _checked(batch: Batch, layout: Layout, table: Table, estimator: Estimator) -> Batch:
    """The data sets that can support the model. The table is told why the others cannot."""
    sound = np.ones(len(batch.groups), bool)
    with np.errstate(all="ignore"):
        for failed, message in checks(batch.datasets, layout, type(estimator)):
            for i in np.flatnonzero(failed & sound):
                table.fail(batch.groups[i], message(int(i)))
            sound &= ~failed
    return batch if sound.all() else take(batch, sound)


def _usual_family(outcome: LeftSide, table: Table) -> str:
    if outcome.kind != "plain":
        return "weibull"
    value = outcome.parts["value"]
    if value.column and table.values(value.column).dtype != float:
        return "binomial"
    values = value.spelled(table)
    distinct = np.unique(values[~np.isnan(values)])
    common = np.isin(values, (0, 1)).sum() / max(1, np.sum(~np.isnan(values)))
    if common == 1:
        return "binomial"
    if len(distinct) == 2 or (len(distinct) == 3 and common > 0.95):
        codes = ", ".join(f"{code:g}" for code in distinct)
        raise InputError(
            f"The outcome {value} takes only the values {codes}, so it may be binary or not. "
            f"Recode it as 0 and 1, write I({value.source} == {distinct[1]:g}), or give "
            "family='gaussian'."
        )
    return "gaussian"


def _choose_rows(
    formula: Formula, table: Table, read: Columns, estimator: Estimator
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Which rows are used whole, the positions of all that are kept, and notes on the rest."""
    gaps = read.gaps(formula, type(estimator))
    # Without its outcome, a validation row still shows how readings stray from the truth.
    validating = [own.validated & own.is_read for own in read.replicates]
    if read.categories and formula.binary:
        reading, truth, *_ = read.categories
        validating.append(~np.isnan(reading + truth))
    for place, by in enumerate(term.by for term in formula.terms):
        if by:
            gap = gaps[str(by)] = read_cells(by, table).isna().to_numpy()
            validating[place] = validating[place] & ~gap

    sound, empty = ~table.faulty, says_nothing(read.response)
    incomplete = np.any(list(gaps.values()), axis=0) & sound
    lacking = ", ".join(name for name, gap in gaps.items() if (gap & sound).any())
    used = sound & ~incomplete & ~empty
    if not used.any():
        cause = (
            f"Every row has a missing value, in {lacking}."
            if lacking
            else "No row has any time at risk."
        )
        raise InputError(next(iter(table.faults.values()), cause))
    kept = used | (sound & np.any(validating, axis=0) & estimator.models_error)
    return used, np.flatnonzero(kept), describe_dropped(incomplete, lacking, empty, kept)


def _learn_levels(
    formula: Formula, outcome: Outcome, table: Table, read: Columns, used: np.ndarray
) -> dict[int, Levels]:
    levels = {}
    for place, term in enumerate(formula.terms):
        binary = outcome.is_binary and formula.on_outcome(term)
        if term.by:
            levels[place] = Levels.learn(
                term.by, table, used, read.response.lower if binary else None
            )
        if binary and (levels[place].members(table)[1] != read.response.lower)[used].any():
            raise InputError(f"by={term.by} must be the outcome {formula.outcome.text} itself.")
    return levels


def _gather_rows(
    layout: Layout,
    table: Table,
    read: Columns,
    complete: pd.DataFrame,
    used: np.ndarray,
    positions: np.ndarray,
) -> tuple[Rows, tuple[Replicates, ...], np.ndarray | None]:
    """Rows that are kept only to validate borrow what they lack from a complete row."""
    whole = _checked_columns(layout, table, complete, used)
    among_used = np.maximum(np.cumsum(used) - 1, 0)[positions]
    stand_in, used = np.flatnonzero(used)[among_used], used[positions]
    columns, described = at_rows(whole, among_used), None
    if not used.all():
        described = _describe(layout, read.covariates.iloc[positions], used, columns)
    members = {j: own.members(table)[:, positions] for j, own in layout.by.items()}
    placed = [np.any(members.get(j, [True]), axis=0) for j in range(len(layout.formula.terms))]
    # A row at no level adds nothing, but needs an error SD like any other.
    levels = {
        j: own | (~placed[j] & (np.arange(len(own)) == 0)[:, None]) for j, own in members.items()
    }

    replicates = []
    for part, own in zip(
        layout.structure.measurements, at_rows(read.replicates, positions), strict=True
    ):
        own = own._replace(level=levels.get(part.term))
        counts = placed[part.term]
        if part.uses_covariates:
            own_rows = used if described is None else described
            kept = calibration_covariates(
                layout.structure.covariates, columns, own, own_rows, len(table.labels)
            )
            layout.calibrate_on(part.term, kept)
            counts = counts & (own_rows | (not kept))
        present = own.present & (used | own.validated | own.detected) & counts
        replicates.append(own._replace(present=present, detected=own.detected & present))
    if categories := at_rows(read.categories, positions):
        counts = (used | ~np.isnan(categories.truth)) & placed[len(replicates)]
        categories = categories._replace(
            reading=np.where(counts, categories.reading, np.nan),
            change=at_rows(layout.columns(complete, binary=1.0) - whole, among_used),
            level=levels.get(len(replicates)),
        )
    rows = Rows(
        used=used,
        columns=columns,
        response=at_rows(read.response, stand_in),
        offset=at_rows(read.offset, stand_in),
        readings=tuple(
            part.reduce(replicates[part.term]) for part in layout.structure.measurements
        ),
        categories=categories,
        curves=layout.curves,
    )
    return rows, tuple(replicates), described


def _describe(
    layout: Layout, frame: pd.DataFrame, used: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Put their own `columns` on validation rows that have covariates, and say which rows do."""
    own = ~used & frame.notna().all(axis=1).to_numpy(bool)
    if own.any():
        try:
            found = layout.columns(frame[own])
        except InputError:  # an external study's categories, or its range, may not be ours
            return used
        own[own] = finite = np.isfinite(found).all(axis=0)
        columns[:, own] = found[:, finite]
    return used | own


def _best_guesses(formula: Formula, read: Columns, used: np.ndarray) -> dict[str, np.ndarray]:
    guesses = {}
    for term, own in zip(formula.measured, read.replicates, strict=True):
        best, seen, *_ = term.part().reduce(own)
        if not (seen := seen & used).any():
            raise InputError(f"No complete row has a reading of {term.name!r}. Check its columns.")
        guesses[term.name] = term.part().true_value(np.where(seen, best, best[seen].mean())[used])
    if formula.binary and read.categories:
        guesses[formula.binary.name] = np.nan_to_num(read.categories.reading[used])
    return guesses


def _checked_columns(
    layout: Layout, table: Table, frame: pd.DataFrame, used: np.ndarray
) -> np.ndarray:
    columns = layout.columns(frame)
    finite, bad = np.isfinite(columns), np.zeros(len(table), bool)
    bad[used] = ~finite.all(axis=0)

    def complaint(row: int) -> str:
        name = layout.labels.columns[int(finite[:, used[:row].sum()].argmin())]
        return f"{name} is not finite. Correct the value or drop the row."

    table.reject(bad, complaint)
    return columns


def noise_of(rows: Rows) -> Numbers:
    """(term, row), with −1 where there is no reading."""
    xp = rows.used.__array_namespace__()
    noise = [xp.where(each.seen, each.noise, -1) for each in rows.readings]
    return xp.asarray(noise, float).reshape(len(noise), len(rows.used))


def _patterns(structure: Structure, rows: Rows) -> np.ndarray | None:
    """Which rows are alike in noise, if a linear model would gain from compressing them."""
    if not (structure.outcome.is_linear and structure.is_additive):
        return None
    code = np.zeros(len(rows.used), int)
    for noise in noise_of(rows):
        own, distinct = pd.factorize(noise, sort=True)
        code = pd.factorize(code * len(distinct) + own, sort=True)[0]
    count = code.max() + 1
    compressed_rows = count * (len(rows.columns) + len(rows.readings) + 1)
    if count > MOST_PATTERNS or (count > 8 and compressed_rows > len(code)):
        return None
    return code == np.arange(count)[:, None]
