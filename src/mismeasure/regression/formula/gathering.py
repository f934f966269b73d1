"""Gather the rows that are kept into the arrays of one data set."""

import numpy as np
import pandas as pd

from mismeasure.errors import InputError
from mismeasure.posterior.priors import Priors
from mismeasure.regression.dataset import Categories, Dataset, Replicates, Rows
from mismeasure.regression.estimators.base import Estimator
from mismeasure.regression.formula.columns import Chosen, Columns
from mismeasure.regression.formula.design import places_in
from mismeasure.regression.formula.layout import Layout
from mismeasure.regression.formula.levels import calibration_covariates
from mismeasure.regression.formula.padding import at_rows
from mismeasure.regression.formula.units import Units
from mismeasure.regression.parts import Names
from mismeasure.tables.table import Table


def gather_rows(
    layout: Layout,
    table: Table,
    read: Columns,
    complete: pd.DataFrame,
    chosen: Chosen,
    units: Units,
    estimator: Estimator,
) -> Dataset:
    """With no priors yet. Rows that only validate borrow what they lack from a complete row."""
    whole = _checked(layout.columns(complete), layout.labels.columns, table, chosen.used)
    changes, positions = layout.changes(complete, whole), np.flatnonzero(chosen.kept)
    if last := len(layout.summarised):
        for each in (whole, *([] if changes is None else changes)):
            each[-last:] = units.summarised(chosen.used, each[-last:])
    among_used = np.maximum(np.cumsum(chosen.used) - 1, 0)[positions]
    stand_in, used = np.flatnonzero(chosen.used)[among_used], chosen.used[positions]
    columns, described = at_rows(whole, among_used), None
    if not used.all():
        described = _describe(layout, read.covariates.iloc[positions], used, columns)
    response, effects = at_rows(read.response, stand_in), None
    if layout.strata:
        response = response._replace(stratum=layout.strata.of(complete)[among_used])
    if layout.effects:
        effects = _checked(layout.effects(complete), layout.effects.names, table, chosen.used)
    rows = Rows(
        used,
        columns,
        response,
        at_rows(read.offset, stand_in),
        curves=layout.curves,
        changes=at_rows(changes, among_used),
        effects=at_rows(effects, among_used),
        counts=at_rows(read.survey.counts, positions),
    )
    blank = Dataset(rows, (), Priors({}), described=described)
    dataset = _with_readings(layout, table, read, positions, blank)

    leads = np.ones(len(used), bool)
    if units.person is not None:
        leaders = units.leaders(table, chosen)
        leads = (leaders == np.arange(len(used))) | (not layout.structure.is_grouped)
        rows = dataset.rows._replace(leader=places_in(table.group[positions])[leaders])
        dataset = _counted_once(layout, dataset._replace(rows=rows), leads)
    rows = dataset.rows._replace(weight=read.survey.scaled_weights(table, positions, leads))
    # What is unseen of a shared true value ties a person's outcomes, unless they make up one time.
    is_tied = units.is_shared and not (layout.effects or units.entry is not None)
    roles = layout.formula.roles
    if roles.is_survey or (is_tied and estimator.models_error and not estimator.uses_likelihood):
        rows = rows._replace(sampling=read.survey.sampling(roles, table, positions, units.person))
    return dataset._replace(rows=rows)


def _with_readings(
    layout: Layout, table: Table, read: Columns, positions: np.ndarray, dataset: Dataset
) -> Dataset:
    used, count = dataset.rows.used, len(layout.formula.measured)
    members = {j: own.members(table)[:, positions] for j, own in layout.by.items()}
    placed = [np.any(members.get(j, [True]), axis=0) for j in range(len(layout.formula.terms))]
    # A row at no level adds nothing, but needs an error SD like any other.
    levels = {
        j: own | (~placed[j] & (np.arange(len(own)) == 0)[:, None]) for j, own in members.items()
    }
    dataset = dataset._replace(replicates=tuple(at_rows(read.replicates, positions)))
    replicates: list[Replicates] = []
    for part, own in zip(layout.structure.measurements, dataset.replicates, strict=True):
        own, counts = own._replace(level=levels.get(part.term)), placed[part.term]
        if part.uses_covariates:
            own_rows = used if dataset.described is None else dataset.described
            shown = part.validation(dataset)._replace(level=own.level)
            kept = calibration_covariates(
                layout.structure.covariates,
                dataset.rows.columns,
                shown,
                own_rows,
                len(table.labels),
            )
            layout.calibrate_on(part.term, kept)
            counts = counts & (own_rows | (not kept))
        present = own.present & (used | own.validated | own.detected) & counts
        replicates.append(own._replace(present=present, detected=own.detected & present))
    categories: list[Categories] = []
    for j, each in enumerate(at_rows(read.categories, positions), count):
        counts = (used | ~np.isnan(each.truth)) & placed[j]
        reading = np.where(counts, each.reading, np.nan)
        categories.append(each._replace(reading=reading, level=levels.get(j)))
    readings = (part.reduce(replicates[part.term]) for part in layout.structure.measurements)
    rows = dataset.rows._replace(readings=tuple(readings), categories=tuple(categories))
    return dataset._replace(rows=rows, replicates=tuple(replicates))


def _counted_once(layout: Layout, dataset: Dataset, leads: np.ndarray) -> Dataset:
    """Each of a person's rows knows their readings, but only one counts them as evidence."""
    if not layout.structure.is_shared:
        return dataset
    once, count = dataset.without(~leads), sum(not x.of_outcome for x in layout.formula.measured)
    readings = *once.rows.readings[:count], *dataset.rows.readings[count:]
    return dataset._replace(
        rows=dataset.rows._replace(readings=readings),
        replicates=(*once.replicates[:count], *dataset.replicates[count:]),
    )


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


def _checked(columns: np.ndarray, names: Names, table: Table, used: np.ndarray) -> np.ndarray:
    finite, bad = np.isfinite(columns), np.zeros(len(table), bool)
    bad[used] = ~finite.all(axis=0)

    def complaint(row: int) -> str:
        name = names[int(finite[:, used[:row].sum()].argmin())]
        return f"{name} is not finite. Correct the value or drop the row."

    table.reject(bad, complaint)
    return columns
