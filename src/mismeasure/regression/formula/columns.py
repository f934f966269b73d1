"""What a formula reads from each row of a table, and which rows can be used."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from mismeasure.errors import InputError
from mismeasure.formulas.encoding import read_covariates
from mismeasure.formulas.responses import describe_dropped, says_nothing
from mismeasure.laws import Numbers, Response
from mismeasure.regression.dataset import Categories, Replicates
from mismeasure.regression.estimators.base import Estimator
from mismeasure.regression.formula.design import SurveyColumns
from mismeasure.regression.formula.levels import read_cells
from mismeasure.regression.formula.parser import Formula
from mismeasure.regression.formula.readings import read_discrete, read_measured
from mismeasure.regression.formula.terms import Discrete
from mismeasure.regression.outcomes.base import Outcome
from mismeasure.tables.table import Table

MANY_DROPPED = 0.05  # of the rows


class Columns(NamedTuple):
    response: Response
    covariates: pd.DataFrame
    offset: np.ndarray | None
    replicates: list[Replicates]
    categories: list[Categories]
    survey: SurveyColumns

    @classmethod
    def of(
        cls, formula: Formula, outcome: Outcome, table: Table, covariates: Iterable[str]
    ) -> "Columns":
        """An outcome that has error is as it was read, or failing that as it was validated."""
        term, xp = formula.outcome_term, table.xp
        response = None if term else outcome.read(formula.outcome, table)
        frame = read_covariates(table, covariates, formula.factors.values())
        replicates = [read_measured(each, table) for each in formula.measured]
        categories = [read_discrete(each, table) for each in formula.discrete]
        if isinstance(term, Discrete):
            reading, truth, *_ = categories[-1]
            response = Response(xp.where(xp.isnan(reading), truth, reading))
        elif response is None:
            own = replicates[-1]
            truth = xp.where(own.validated, own.truth, np.nan)
            response = Response(xp.where(own.is_read, own.recorded, truth))
        survey = SurveyColumns.of(formula.roles, table)
        return cls(response, frame, formula.offset(table), replicates, categories, survey)

    def gaps(self, formula: Formula, needs: type[Estimator]) -> dict[str, Numbers]:
        """By name, the rows that lack something without which they cannot be used."""
        xp = self.response.lower.__array_namespace__()
        gaps = {formula.outcome.text: xp.isnan(self.response.lower)}
        gaps |= {str(name): column.isna().to_numpy() for name, column in self.covariates.items()}
        if self.offset is not None:
            gaps["the offset"] = xp.isnan(self.offset)
        # A row with no reading is integrated over, if the method has a model to do it with.
        for term, own in zip(formula.measured, self.replicates, strict=True):
            if not needs.models_truth and term.measures is None:
                gaps[term.name] = ~own.is_read
            elif not term.part().is_modelled:
                gaps[term.name] = ~own.is_read & ~own.validated
        if not needs.models_truth:
            pairs = zip(formula.discrete, self.categories, strict=True)
            gaps |= {term.name: xp.isnan(own.reading) for term, own in pairs}
        return gaps


class Chosen(NamedTuple):
    used: np.ndarray  # the rows that are used whole
    kept: np.ndarray  # with those that only validate readings
    notes: list[str]  # on the rest


def choose_rows(formula: Formula, table: Table, read: Columns, estimator: Estimator) -> Chosen:
    gaps = read.gaps(formula, type(estimator))
    # Without its outcome, a validation row still shows how readings stray from the truth.
    validating = [own.validated & own.is_read for own in read.replicates]
    for term, (reading, truth, *_) in zip(formula.discrete, read.categories, strict=True):
        validating.append(~np.isnan(reading + truth) & bool(term.reference))
    for place, by in enumerate(term.by for term in formula.terms):
        if by:
            gap = gaps[str(by)] = read_cells(by, table).isna().to_numpy()
            validating[place] = validating[place] & ~gap

    sound = ~table.faulty & ~read.survey.stand_for_none(len(table))
    empty, incomplete = says_nothing(read.response) & sound, np.any(list(gaps.values()), 0) & sound
    lacking = ", ".join(name for name, gap in gaps.items() if (gap & sound).any())
    used = sound & ~incomplete & ~empty
    if not used.any():
        cause = "No row has any time at risk." if sound.any() else "Every count or weight is 0."
        cause = f"Every row has a missing value, in {lacking}." if lacking else cause
        raise InputError(next(iter(table.faults.values()), cause))
    kept = used | (sound & np.any(validating, axis=0) & estimator.models_error)
    notes = describe_dropped(incomplete, lacking, empty, kept)
    lost = ~kept & sound & ~gaps[formula.outcome.text]
    many = [f"mi({n})" for n in read.covariates if np.mean(gaps[str(n)] & lost) > MANY_DROPPED]
    if many and estimator.models_truth:
        notes[0] += f" To keep them, write {' and '.join(many)}."
    return Chosen(used, kept, notes)
