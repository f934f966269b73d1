"""From a formula and a table to batches of padded arrays, with every data set checked."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from mismeasure.engine.batching import take
from mismeasure.errors import InputError
from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import Slot
from mismeasure.posterior.priors import Priors
from mismeasure.regression.dataset import Dataset, Rows
from mismeasure.regression.estimators.base import Estimator
from mismeasure.regression.formula import kinds
from mismeasure.regression.formula.columns import Columns, choose_rows
from mismeasure.regression.formula.gathering import gather_rows
from mismeasure.regression.formula.layout import Layout
from mismeasure.regression.formula.levels import Levels, Strata
from mismeasure.regression.formula.padding import Batch, pad
from mismeasure.regression.formula.parser import Formula
from mismeasure.regression.formula.priors import (
    GivenPriors,
    find_ridge,
    only_fixed,
    place_priors,
    stated_errors,
)
from mismeasure.regression.formula.units import find_units
from mismeasure.regression.outcomes.base import Outcome
from mismeasure.regression.parts import Check
from mismeasure.regression.random_effects import SDS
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


def encode(
    formula: Formula,
    table: Table,
    family: str | None,
    effects: str,
    given: GivenPriors,
    estimator: Estimator,
) -> Encoded:
    formula = kinds.settled(formula, table, given if estimator.uses_priors else only_fixed(given))
    outcome = kinds.family_of(formula, table, family, effects)
    read = Columns.of(formula, outcome, table, formula.covariates)
    units, read, chosen = find_units(
        formula, table, read, choose_rows(formula, table, read, estimator)
    )
    used, positions = chosen.used, np.flatnonzero(chosen.kept)
    complete = read.covariates[used].reset_index(drop=True)
    strata = Strata.learn(formula.strata, complete)
    needs_density = estimator.uses_likelihood and bool(formula.terms or only_fixed(given))
    layout = Layout(
        formula,
        outcome.with_baselines(
            len(strata.labels) if strata else 0,
            needs_density or estimator.uses_priors or bool(formula.effects),
        ),
        complete,
        _best_guesses(formula, read, used),
        _learn_levels(formula, outcome, table, read, used),
        strata,
        functools.partial(units.summarised, used) if units.is_shared else None,
    )
    whole = gather_rows(layout, table, read, complete, chosen, units, estimator)

    priors = place_priors(layout, given, estimator.uses_priors)
    if estimator.uses_priors:
        layout.structure = _given_priors(layout, priors, whole.rows)
    whole = whole._replace(
        priors=priors,
        stated=stated_errors(layout, priors, given, estimator),
        pattern=_patterns(layout.structure, whole.rows),
    )
    if obstacle := estimator.obstacle(layout.structure, whole):
        raise InputError(obstacle)
    batches = [
        checked
        for batch in pad(whole, table.group[positions], table)
        if len((checked := _checked(batch, layout, table, estimator)).groups)
    ]
    return Encoded(table, layout, positions, whole, complete, chosen.notes, batches)


def _given_priors(layout: Layout, priors: Priors, rows: Rows) -> Structure:
    """With the coordinates that depend on which priors were given."""
    effects = layout.structure.effects
    if effects and effects.has_intercept and effects.size == 2:
        is_given = any(priors.on(SDS, k) or priors.is_stated(SDS, k) for k in range(2))
        effects = dataclasses.replace(effects, is_centred=not is_given)
    ridge = find_ridge(layout, priors, rows)
    return dataclasses.replace(layout.structure, effects=effects, ridge=ridge)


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


def _best_guesses(formula: Formula, read: Columns, used: np.ndarray) -> dict[str, Numbers]:
    guesses = {}
    for term, own in zip(formula.measured, read.replicates, strict=True):
        best, seen, *_ = term.part().reduce(own)
        if not (seen := seen & used).any():
            raise InputError(f"No complete row has a reading of {term.name!r}. Check its columns.")
        guesses[term.name] = term.part().true_value(np.where(seen, best, best[seen].mean())[used])
    for discrete, categories in zip(formula.discrete, read.categories, strict=True):
        known = categories.best() if discrete.labels else categories.reading
        guesses[discrete.name] = discrete.value(np.nan_to_num(known[used]).astype(int))
    return {name: guesses[name] for name in formula.latent_names}


def noise_of(rows: Rows) -> Numbers:
    """(term, row), with −1 where there is no reading."""
    xp = rows.used.__array_namespace__()
    noise = [xp.where(each.seen, each.noise, -1) for each in rows.readings]
    return xp.asarray(noise, float).reshape(len(noise), len(rows.used))


def _patterns(structure: Structure, rows: Rows) -> np.ndarray | None:
    """Which rows are alike in noise, if a linear model would gain from compressing them."""
    is_weighted = rows.sampling or rows.counts is not None
    if is_weighted or not (structure.outcome.is_linear and structure.is_additive):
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
