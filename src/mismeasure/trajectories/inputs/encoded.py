"""From a table of tests to batches of padded cohorts, with every data set checked."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from formulaic import SimpleFormula

from mismeasure.errors import InputError
from mismeasure.formulas.encoding import Encoder, read_covariates
from mismeasure.formulas.expressions import Expression
from mismeasure.tables.table import Table
from mismeasure.trajectories.inputs.priors import Specification, read_priors
from mismeasure.trajectories.inputs.series import Series, highest, is_indicator
from mismeasure.trajectories.inputs.times import Times, read_times
from mismeasure.trajectories.inputs.values import (
    Results,
    Scale,
    read_results,
    refuse_disguised_non_detects,
)
from mismeasure.trajectories.model.kinetics import TRAITS, Cohort

MOST_COLUMNS = 30
MOST_SUBJECTS = 20_000
TILES_WORTH_A_COMPILATION = 10_000
_NEEDED_WITHOUT_POSITIVES = (*TRAITS, "sigma", "false_positive_mean", "peak_time")


class Covariates(NamedTuple):
    text: str
    terms: SimpleFormula
    factors: dict[str, Expression]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.factors.values() for name in each.columns))


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user said about the data."""

    value: str
    time: str
    lod: float | str  # a level, or a column
    scale: Scale
    subject: str | None
    covariates: Covariates | None
    baseline: float | None  # a level
    centre: bool
    censor: bool

    @property
    def columns(self) -> list[str]:
        named = [self.value, self.time, self.lod, self.subject]
        named += self.covariates.columns if self.covariates else []
        return list(dict.fromkeys(name for name in named if isinstance(name, str)))


@dataclasses.dataclass(frozen=True)
class Encoded:
    table: Table
    options: Options
    times: Times
    labels: pd.Index  # of subjects
    encoder: Encoder | None
    covariates: pd.DataFrame  # one row for each of the table's
    spec: Specification
    series: dict[int, Series]  # of each sound group
    dropped: dict[str, int]  # rows, by cause
    never_positive: np.ndarray  # the code of each subject left out for having no highest reading

    def batches(self) -> list[tuple[np.ndarray, Cohort]]:
        """Groups that share a shape. Small ones join larger ones while that is cheap."""
        members: list[list[int]] = []
        largest = wasted = 0
        for group in sorted(self.series, key=lambda group: -sum(self.series[group].sizes)):
            size = sum(self.series[group].sizes)
            wasted += largest - size
            if not members or (wasted > TILES_WORTH_A_COMPILATION and 2 * size < largest):
                members.append([])
                largest, wasted = size, 0
            members[-1].append(group)
        return [(np.array(groups), self._stack(groups)) for groups in members]

    def _stack(self, groups: list[int]) -> Cohort:
        members = [self.series[group] for group in groups]
        sizes = tuple(np.max([series.sizes for series in members], axis=0))
        if self.spec.model.single:
            sizes = (1, *sizes[1:])
        spec = self.spec
        cohorts = [
            one.cohort(spec.priors(one.scales), sizes, spec.learns_timing) for one in members
        ]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *cohorts)


def encode(options: Options, table: Table, priors: Mapping[str, object]) -> Encoded:
    results = read_results(table, options.value, options.lod, options.scale)
    times = read_times(table, options.time)
    codes, labels = _read_subjects(table, options.subject)
    units = pd.factorize(table.group * (len(labels) + 1) + codes, sort=True)[0]
    tested = np.where(codes >= 0, times.values, np.nan)
    refuse_disguised_non_detects(table, options.value, results, tested, units)
    frame = _subjects_covariates(table, options.covariates, units, codes >= 0)

    gaps = {
        f"with no result in {options.value}, as missing tests": np.isnan(results.level),
        f"with no {options.time}": np.isnan(times.values),
        f"with no {options.subject}": codes < 0,
    }
    gaps |= {f"of subjects with no {name}": each.isna().to_numpy() for name, each in frame.items()}
    used, dropped = ~table.faulty, {}
    for cause, gap in gaps.items():
        if count := int(np.sum(gap & used)):
            dropped[cause] = count
        used = used & ~gap
    if not used.any():
        causes = "; ".join(f"{count:,} {cause}" for cause, count in dropped.items())
        raise InputError(next(iter(table.faults.values()), f"No row is complete: {causes}."))
    unseen = np.zeros(len(table), bool)
    if options.centre:  # then a subject with no highest reading has no clock
        unseen = used & ~np.isin(units, units[used & (results.level > results.limit)])
    never_positive = codes[unseen][np.unique(units[unseen], return_index=True)[1]]

    rows = np.flatnonzero(used & ~unseen)
    rows = rows[np.lexsort((results.level[rows], times.values[rows], units[rows]))]
    encoder, design = _design(table, options.covariates, frame, rows, units)
    by_group = np.split(rows, np.searchsorted(table.group[rows], range(1, len(table.labels))))
    spec = read_priors(
        priors,
        encoder.names[1:] if encoder else [],
        one_subject=all(len(np.unique(codes[own])) <= 1 for own in by_group),
        censor=options.censor,
    )
    series = {}
    for group, own in enumerate(by_group):
        if not len(own):
            table.fail(
                group, _no_positives(options) if used[table.group == group].any() else _EMPTY
            )
        if group not in table.faults:
            series[group] = _series(options, own, codes, results, times, design)
            if fault := _fault(options, series[group], spec):
                table.fail(group, fault)
                del series[group]
    return Encoded(
        table, options, times, labels, encoder, frame, spec, series, dropped, never_positive
    )


_EMPTY = "No row is complete."


def _read_subjects(table: Table, name: str | None) -> tuple[np.ndarray, pd.Index]:
    """Each row's subject as a number, which is −1 where the cell is empty, and their labels."""
    if name is None:
        return np.zeros(len(table), int), pd.Index([0])
    subjects = table.values(name, as_factor=True)
    table.refuse_twins(name, subjects, "Make them agree, or rename one if they are two people.")
    codes, labels = pd.factorize(subjects, sort=True)
    return codes, pd.Index(list(labels), name=name)


def _subjects_covariates(
    table: Table, covariates: Covariates | None, units: np.ndarray, known: np.ndarray
) -> pd.DataFrame:
    """A subject's covariates on each of their rows, though the data may give them on only one."""
    if covariates is None:
        return pd.DataFrame(index=pd.RangeIndex(len(table)))
    frame = read_covariates(table, covariates.columns, covariates.factors.values())
    first = frame.groupby(units).transform("first")
    for name, column in frame.items():
        table.reject(
            known & (column.notna() & (column != first[name])).to_numpy(bool, na_value=False),
            lambda _, name=name: (  # type: ignore[misc]
                f"{name} differs from the same subject's earlier rows, but a covariate shifts a "
                "whole trajectory. Give it one value for each subject, or give each infection its "
                "own subject label."
            ),
        )
    return first


def _design(
    table: Table,
    covariates: Covariates | None,
    frame: pd.DataFrame,
    rows: np.ndarray,
    units: np.ndarray,
) -> tuple[Encoder | None, np.ndarray]:
    """The design, as (column, row of the table). Splines and scalings count each subject once."""
    if covariates is None or not len(rows):
        return None, np.ones((1, len(table)))
    _, first, back = np.unique(units[rows], return_index=True, return_inverse=True)
    encoder, columns = Encoder.learn(covariates.terms, frame.iloc[rows[first]])
    if encoder.names[:1] != ["Intercept"]:
        raise InputError("`covariates` shift peak, rise and fall, so they need their intercept.")
    if len(columns) > MOST_COLUMNS:
        raise InputError(
            f"`covariates` gives {len(columns)} columns, and the limit is {MOST_COLUMNS}. Group "
            "categories, or remove terms."
        )
    design = np.zeros((len(columns), len(table)))
    design[:, rows] = columns[:, back]
    for name, column in zip(encoder.names, design, strict=True):
        table.reject(
            ~np.isfinite(column),
            lambda _, name=name: f"{name} is not finite. Correct it or drop the subject.",  # type: ignore[misc]
        )
    return encoder, design


def _series(
    options: Options,
    rows: np.ndarray,
    codes: np.ndarray,
    results: Results,
    times: Times,
    design: np.ndarray,
) -> Series:
    own, first, subject = np.unique(codes[rows], return_index=True, return_inverse=True)
    level, limit, time = results.level[rows], results.limit[rows], times.values[rows]
    origins = np.full(len(own), time.min() if times.are_dates else 0.0)
    if options.centre:
        origins = time[highest(np.where(level > limit, level, -np.inf), subject)]
    baseline = results.stated_limit[rows].min() if options.baseline is None else options.baseline
    design = design[:, rows[first]]
    centres = np.where(is_indicator(design), 0, design.mean(axis=1))
    return Series(
        rows=rows,
        subject=subject,
        time=time - origins[subject],
        height=level - baseline,
        limit=limit - baseline,
        codes=own,
        origins=origins,
        design=design - centres[:, None],
        centres=centres,
        baseline=float(baseline),
    )


def _no_positives(options: Options) -> str:
    value, scale = options.value, options.scale.name
    side = "below" if scale == "ct" else "above"
    return (
        f"No reading of {value} is {side} the limit, so there is no trajectory to fit. Check "
        f"that lod is in the units of {value}, and that scale={scale!r} is right."
    )


def _fault(options: Options, series: Series, spec: Specification) -> str | None:
    if not series.detected.any():  # then only the user's priors can give the trajectory's size
        given = spec.chosen.keys() >= set(_NEEDED_WITHOUT_POSITIVES)
        return None if given else _no_positives(options)
    if series.height[series.detected].max() <= 0:
        return (
            "No reading goes beyond the baseline, from which trajectories rise. Check that "
            f"baseline is in the units of {options.value}."
        )
    if len(series.codes) > MOST_SUBJECTS:
        return (
            f"There are {len(series.codes):,} subjects, and the limit is {MOST_SUBJECTS:,}. Check "
            "the subject column, or fit them in groups with kinetics_many."
        )
    lengths = np.linalg.norm(series.design, axis=1, keepdims=True)
    design = series.design / np.where(lengths > 0, lengths, 1)
    for size, name in enumerate(spec.columns, 2):
        if np.linalg.matrix_rank(design[:size], tol=1e-8) < size:
            return (
                f"Among these subjects {name} is constant, or repeats the terms before it. Remove "
                "it from `covariates`."
            )
    return None
