"""From a formula and data to batches of padded arrays, with every data set checked."""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mismeasure.engine.batching import take
from mismeasure.errors import InputError
from mismeasure.formulas.encoding import read_covariates
from mismeasure.laws import Response
from mismeasure.posterior.parameters import Slot
from mismeasure.posterior.priors import Priors
from mismeasure.regression.formula import checks
from mismeasure.regression.formula.design import Layout
from mismeasure.regression.formula.follow_up import refuse_split_follow_up
from mismeasure.regression.formula.padding import Batch, pad
from mismeasure.regression.formula.parser import Formula
from mismeasure.regression.formula.priors import only_fixed, parameter_names, read_priors
from mismeasure.regression.formula.readings import read_binary, read_measured
from mismeasure.regression.formula.responses import choose_family, read_response, says_nothing
from mismeasure.regression.preparation import Sample
from mismeasure.regression.structure import Misclassified, Readings, Replication, Rows
from mismeasure.tables.table import Table

MOST_PATTERNS = 64


@dataclasses.dataclass(frozen=True)
class Problem:
    """Everything that the estimators need, and the names that their results need."""

    table: Table
    layout: Layout
    names: dict[Slot, list[str]]
    priors: Priors
    positions: np.ndarray  # of the table's rows that are kept, in the order of `whole`
    whole: Sample  # all the groups' rows together, unpadded
    covariates: pd.DataFrame  # of the rows used
    notes: list[str]  # on the rows that were left out
    batches: list[Batch]

    def parameters(self, roles: Collection[str] | None = None) -> list[str]:
        """The free parameters that have these roles, in the order in which models report them."""
        slots = [slot for slot in self.names if roles is None or slot.role in roles]
        return [self.names[slot][i] for slot in slots for i in self.priors.limits[slot].free]


class _Parts(NamedTuple):
    """What the formula reads from each row of the table."""

    response: Response
    covariates: pd.DataFrame
    offset: Any
    measured: list[tuple[Readings, Replication]]
    binary: tuple[np.ndarray, np.ndarray] | None


def build_problem(
    formula: Formula, table: Table, family: str | None, effects: str, priors: Any, method: str
) -> Problem:
    chosen = choose_family(formula.outcome, table, family, effects)
    parts = _Parts(
        response=read_response(formula.outcome, table, chosen),
        covariates=read_covariates(table, formula.covariates, formula.factors.values()),
        offset=formula.offset(table),
        measured=[read_measured(term, table) for term in formula.measured],
        binary=read_binary(formula.binary, table) if formula.binary else None,
    )
    used, positions, notes = _choose_rows(formula, table, parts, method)
    if parts.response.entry is not None and formula.latent_names:
        readings = [each.recorded + 0 * each.recorded_noise for _, each in parts.measured]
        readings += [each.best for each, _ in parts.measured] + list(parts.binary or ())
        refuse_split_follow_up(table, parts.response, readings, used)
    complete = parts.covariates[used].reset_index(drop=True)
    layout = Layout(formula, chosen, complete, _best_guesses(formula, parts, used))
    rows = _gather_rows(layout, table, parts, complete, used, positions)

    names = parameter_names(layout)
    read = read_priors(layout, names, priors)
    if method != "bayes" and read.densities:
        read = read_priors(layout, names, only_fixed(priors))
    checks.refuse_unstated_errors(layout, read, priors, method)
    replications = tuple(take(replication, positions) for _, replication in parts.measured)
    whole = Sample(rows, replications, read, _patterns(layout, rows))

    batches = []
    for batch in pad(whole, table.group[positions], table, layout.curves):
        checks.check_batch(layout, table, batch.groups, batch.sample, read, priors, method)
        sound = ~np.isin(batch.groups, list(table.faults))
        if sound.any():
            batches.append(batch if sound.all() else take(batch, sound))
    return Problem(table, layout, names, read, positions, whole, complete, notes, batches)


def _validates(readings: Readings, replication: Replication) -> np.ndarray:
    """Rows that have both a true value and a reading, even if that is a non-detect."""
    unread = readings.non_detects is not None and readings.seen & (readings.noise == 0) & (
        readings.non_detects > 0
    )
    return (replication.compared > 0) | unread


def _choose_rows(
    formula: Formula, table: Table, parts: _Parts, method: str
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Which rows are used whole, the positions of all that are kept, and notes on the rest."""
    gaps = {formula.outcome.text: np.isnan(parts.response.lower)}
    gaps |= {str(name): column.isna().to_numpy() for name, column in parts.covariates.items()}
    if parts.offset is not None:
        gaps["the offset"] = np.isnan(parts.offset)
    # A row with no reading is integrated over, if the method has a model to do it with.
    as_recorded = method in ("naive", "simex")
    for term, (readings, replication) in zip(formula.measured, parts.measured, strict=True):
        if as_recorded:
            gaps[term.name] = np.isnan(replication.recorded_noise)
        elif term.error == "berkson":
            gaps[term.name] = ~readings.seen
    # Without its outcome, a validation row still shows how readings stray from the truth.
    validating = [_validates(*each) for each in parts.measured]
    if parts.binary and formula.binary:
        reading, truth = parts.binary
        validating.append(~np.isnan(reading + truth))
        gaps[formula.binary.name] = np.isnan(reading) & as_recorded

    sound, empty = ~table.faulty, says_nothing(parts.response)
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
    kept = used | (sound & np.any(validating, axis=0) & (method != "naive"))
    return used, np.flatnonzero(kept), describe_dropped(incomplete, lacking, empty, kept)


def _gather_rows(
    layout: Layout,
    table: Table,
    parts: _Parts,
    complete: pd.DataFrame,
    used: np.ndarray,
    positions: np.ndarray,
) -> Rows:
    """Rows that are kept only to validate borrow the rest from a complete row."""
    columns = _checked_columns(layout, table, complete, used)
    among_used = np.maximum(np.cumsum(used) - 1, 0)[positions]
    stand_in = np.flatnonzero(used)[among_used]
    all_readings, misclassified = [], None
    for readings, replication in parts.measured:
        if readings.non_detects is not None:
            counted = used | _validates(readings, replication)
            readings = readings._replace(non_detects=readings.non_detects * counted)
        all_readings.append(take(readings, positions))
    if parts.binary:
        reading, truth = parts.binary
        reading = np.where(used | ~np.isnan(truth), reading, np.nan)
        change = layout.columns(complete, binary=1.0) - columns
        misclassified = Misclassified(reading[positions], truth[positions], change[:, among_used])
    return Rows(
        used=used[positions],
        columns=columns[:, among_used],
        response=take(parts.response, stand_in),
        offset=take(parts.offset, stand_in),
        readings=tuple(all_readings),
        misclassified=misclassified,
    )


def describe_dropped(
    incomplete: np.ndarray, lacking: str, empty: np.ndarray, kept: Any
) -> list[str]:
    """`kept` marks the rows that still validate readings."""
    notes, total = [], len(incomplete)
    missing, validating = incomplete.sum(), np.sum(incomplete & kept)
    if missing and not validating:
        notes.append(f"Dropped {missing:,} of {total:,} rows for missing values in {lacking}.")
    elif missing:
        fate = (
            "they"
            if missing == validating
            else f"{missing - validating:,} were dropped, and {validating:,}"
        )
        notes.append(
            f"{missing:,} of {total:,} rows have missing values in {lacking}: {fate} serve only to "
            "validate readings."
        )
    if count := np.sum(empty & ~incomplete):
        notes.append(f"Dropped {count:,} of {total:,} rows for having no time at risk.")
    return notes


def _best_guesses(formula: Formula, parts: _Parts, used: np.ndarray) -> dict[str, np.ndarray]:
    guesses = {}
    for term, (readings, _) in zip(formula.measured, parts.measured, strict=True):
        seen = readings.seen & used
        if not seen.any():
            raise InputError(f"No complete row has a reading of {term.name!r}. Check its columns.")
        best = np.where(seen, readings.best, readings.best[seen].mean())[used]
        guesses[term.name] = np.exp(best) if term.error == "multiplicative" else best
    if formula.binary and parts.binary:
        guesses[formula.binary.name] = np.nan_to_num(parts.binary[0][used])
    return guesses


def _checked_columns(layout: Layout, table: Table, frame: pd.DataFrame, used: Any) -> np.ndarray:
    columns = layout.columns(frame)
    finite, bad = np.isfinite(columns), np.zeros(len(table), bool)
    bad[used] = ~finite.all(axis=0)

    def complaint(row: int) -> str:
        name = layout.column_names[finite[:, used[:row].sum()].argmin()]
        return f"{name} is not finite. Correct the value or drop the row."

    table.reject(bad, complaint)
    return columns


def _patterns(layout: Layout, rows: Rows) -> Any:
    """Which rows are alike in noise, if a linear model would gain from compressing them."""
    if not (layout.structure.family.is_linear and layout.structure.is_additive):
        return None
    code = np.zeros(len(rows.used), int)
    for readings in rows.readings:
        own, distinct = pd.factorize(np.where(readings.seen, readings.noise, -1), sort=True)
        code = pd.factorize(code * len(distinct) + own, sort=True)[0]
    count = code.max() + 1
    compressed_rows = count * (len(rows.columns) + len(rows.readings) + 1)
    if count > MOST_PATTERNS or (count > 8 and compressed_rows > len(code)):
        return None
    return code == np.arange(count)[:, None]
