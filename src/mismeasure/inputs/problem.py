"""From a formula and data to batches of padded arrays, with every data set checked."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from mismeasure.engine.batching import repeat, take
from mismeasure.errors import InputError
from mismeasure.inputs import checks
from mismeasure.inputs.design import Layout, read_covariates
from mismeasure.inputs.formula import Formula
from mismeasure.inputs.priors import only_fixed, parameter_names, read_priors
from mismeasure.inputs.readings import read_binary, read_measured
from mismeasure.inputs.responses import choose_family, read_response, says_nothing
from mismeasure.inputs.table import Table
from mismeasure.models.preparation import Sample
from mismeasure.models.priors import Priors
from mismeasure.models.structure import Misclassified, Readings, Replication, Rows, Slot

MOST_CELLS = 200_000_000  # rows times columns
MOST_PATTERNS = 64
ROWS_WORTH_A_COMPILATION = 100_000


class Batch(NamedTuple):
    groups: np.ndarray
    sample: Sample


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


def build_problem(
    formula: Formula, table: Table, family: str | None, effects: str, priors: Any, method: str
) -> Problem:
    chosen = choose_family(formula.outcome, table, family, effects)
    response = read_response(formula.outcome, table, chosen)
    frame = read_covariates(table, formula.covariates, formula.factors.values())
    offset = sum(each.numbers(table) for each in formula.offsets) if formula.offsets else None
    measured = [read_measured(term, table) for term in formula.measured]
    binary = read_binary(formula.binary, table) if formula.binary else None

    gaps = {formula.outcome.text: np.isnan(response.lower)}
    gaps |= {str(name): column.isna().to_numpy() for name, column in frame.items()}
    if offset is not None:
        gaps["the offset"] = np.isnan(offset)
    # A row with no reading is integrated over, if the method has a model to do it with.
    as_recorded = method in ("naive", "simex")
    for term, (readings, replication) in zip(formula.measured, measured, strict=True):
        if as_recorded or term.error == "berkson":
            gaps[term.name] = (
                np.isnan(replication.recorded_noise) if as_recorded else ~readings.seen
            )
    if binary and formula.binary and as_recorded:
        gaps[formula.binary.name] = np.isnan(binary[0])
    incomplete, empty = np.any(list(gaps.values()), axis=0), says_nothing(response)
    used = ~incomplete & ~empty & ~table.faulty
    # Without its outcome, a validation row still shows how readings stray from the truth.
    compared = [np.asarray(replication.compared) > 0 for _, replication in measured]
    if binary:
        compared.append(~np.isnan(binary[0] + binary[1]))
    kept = used | (np.any(compared, axis=0) & (method != "naive") & ~table.faulty)
    lacking = ", ".join(name for name, gap in gaps.items() if (gap & ~table.faulty).any())
    notes = describe_dropped(incomplete & ~table.faulty, lacking, empty, kept)
    if not used.any():
        first = next(iter(table.faults.values()), f"Every row has a missing value, in {lacking}.")
        raise InputError(first if lacking or table.faults else "No row has any time at risk.")

    complete = frame[used].reset_index(drop=True)
    layout = Layout(formula, chosen, complete, _best_guesses(formula, measured, binary, used))
    columns = _checked_columns(layout, table, complete, used)
    positions = np.flatnonzero(kept)
    # Rows kept for their readings alone borrow the rest from a complete row, and are not `used`.
    among_used = np.maximum(np.cumsum(used) - 1, 0)[positions]
    stand_in = np.flatnonzero(used)[among_used]
    misclassified = None
    if binary:
        change = layout.columns(complete, binary=1.0) - columns
        misclassified = Misclassified(
            binary[0][positions], binary[1][positions], change[:, among_used]
        )
    rows = Rows(
        used=used[positions],
        columns=columns[:, among_used],
        response=take(response, stand_in),
        offset=take(offset, stand_in),
        readings=tuple(take(readings, positions) for readings, _ in measured),
        misclassified=misclassified,
    )
    names = parameter_names(layout)
    read = read_priors(layout, names, priors)
    if method != "bayes" and read.densities:
        read = read_priors(layout, names, only_fixed(priors))
    replications = tuple(take(replication, positions) for _, replication in measured)
    whole = Sample(rows, replications, read, _patterns(layout, rows))
    checks.refuse_unstated_errors(layout, read, priors, method)

    batches = []
    for batch in _pad(whole, table.group[positions], table, layout):
        checks.check_batch(layout, table, batch.groups, batch.sample, read, priors, method)
        sound = ~np.isin(batch.groups, list(table.faults))
        if sound.any():
            batches.append(batch if sound.all() else take(batch, sound))
    return Problem(table, layout, names, read, positions, whole, complete, notes, batches)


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


def _best_guesses(
    formula: Formula, measured: list[tuple[Readings, Replication]], binary: Any, used: np.ndarray
) -> dict[str, np.ndarray]:
    guesses = {}
    for term, (readings, _) in zip(formula.measured, measured, strict=True):
        seen = readings.seen & used
        if not seen.any():
            raise InputError(f"No complete row has a reading of {term.name!r}. Check its columns.")
        best = np.where(seen, readings.best, readings.best[seen].mean())[used]
        guesses[term.name] = np.exp(best) if term.error == "multiplicative" else best
    if formula.binary:
        guesses[formula.binary.name] = np.nan_to_num(binary[0][used])
    return guesses


def _checked_columns(layout: Layout, table: Table, frame: pd.DataFrame, used: Any) -> np.ndarray:
    if len(frame) * len(layout.column_names) > MOST_CELLS:
        raise InputError(f"Rows times columns may be {MOST_CELLS:,} at most. Fit fewer at a time.")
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


def padded_length(rows: int) -> int:
    """One of four lengths in each doubling, so that a slightly different n compiles nothing."""
    step = 2 ** max(4, math.ceil(math.log2(max(rows, 1))) - 3)
    return -(-rows // step) * step


def _pad(whole: Sample, group: np.ndarray, table: Table, layout: Layout) -> list[Batch]:
    """The groups in batches of one length. Short groups join longer ones while that is cheap."""
    order = np.argsort(group, kind="stable")
    sizes = np.bincount(group, minlength=len(table.labels))
    starts = np.cumsum(sizes) - sizes
    for empty in np.flatnonzero(sizes == 0):
        table.fail(empty, "No row is complete.")
    sound = ~np.isin(np.arange(len(sizes)), list(table.faults))
    lengths = np.array([padded_length(int(size)) for size in sizes]) * sound
    members: dict[int, list[int]] = {}
    longest = 0
    for length in np.unique(lengths[sound])[::-1]:
        own = np.flatnonzero(lengths == length)
        if not longest or len(own) * (longest - length) > ROWS_WORTH_A_COMPILATION:
            longest = length
        members.setdefault(longest, []).extend(own)

    batches = []
    for length, groups in members.items():
        real = np.arange(length) < sizes[groups, None]
        index = order[starts[groups, None] + np.arange(length) * real]
        by_row = whole._replace(priors=None)  # type: ignore[arg-type]
        gathered = jax.tree.map(lambda array, i=index: np.moveaxis(array[..., i], -2, 0), by_row)
        sample = _silence_padding(gathered, real, whole)
        priors, curves = repeat((whole.priors, layout.curves), len(groups))
        sample = sample._replace(priors=priors, rows=sample.rows._replace(curves=curves))
        batches.append(Batch(np.array(groups), sample))
    return batches


def _silence_padding(sample: Sample, real: np.ndarray, whole: Sample) -> Sample:
    rows, readings = sample.rows, []
    for each, everyone in zip(rows.readings, whole.rows.readings, strict=True):
        if each.non_detects is not None:
            each = each._replace(non_detects=each.non_detects * real)
        if np.ptp(everyone.noise) == 0 and everyone.seen.all():
            each = each._replace(seen=each.seen[:, :1], noise=each.noise[:, :1])
        readings.append(each)
    rows = rows._replace(used=rows.used & real, readings=tuple(readings))
    if rows.misclassified is not None:
        reading, truth = np.where(real, rows.misclassified[:2], np.nan)
        rows = rows._replace(
            misclassified=rows.misclassified._replace(reading=reading, truth=truth)
        )
    replication = tuple(
        each._replace(
            compared=each.compared * real,
            within=each.within * real,
            within_df=each.within_df * real,
        )
        for each in sample.replication
    )
    return sample._replace(rows=rows, replication=replication)
