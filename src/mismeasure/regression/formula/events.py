"""Find groups whose outcomes all lie on one side, so that the data bound them on one side only."""

from typing import Any

import numpy as np
import pandas as pd

from mismeasure.regression.formula.problem import Problem
from mismeasure.regression.outcomes.families import Binomial, Poisson

MOST_NAMED = 5


def eventless_groups(problem: Problem, bayes: bool) -> list[str]:
    """A sentence for each category, or whole data set, with no events."""
    rows: Any = problem.whole.rows
    family, table = problem.layout.structure.family, problem.table
    lower, upper, _ = (part if part is None else part[rows.used] for part in rows.response)
    sides = {}
    if isinstance(family, Binomial | Poisson):
        sides["no events"] = lower == 0
    if isinstance(family, Binomial):
        sides["only events"] = lower == 1
    if upper is not None:
        sides = {"no events": upper == np.inf, "only left-censored rows": lower == -np.inf}
    if not sides:
        return []

    group = table.group[problem.positions[rows.used]]
    splits = {"": (np.zeros(len(group), int), [None])}
    for name, column in problem.covariates.items():
        if name in problem.layout.categorical or column.isin((0, 1)).all():
            splits[str(name)] = pd.factorize(column)  # type: ignore[assignment]
    found, settled = [], set(table.faults)
    for name, (codes, levels) in splits.items():
        cell = group * len(levels) + codes
        for lack, one_sided in sides.items():
            for each in np.setdiff1d(cell, cell[~one_sided]):
                own, level = divmod(each, len(levels))
                if own in settled:
                    continue
                where = [f"{table.by} = {table.labels[own]}"] * (table.by is not None)
                where += [f"{name} = {levels[level]}".removesuffix(".0")] * bool(name)
                found.append(
                    f"{'The group ' + ', '.join(where) if where else 'The data set'} has {lack}"
                )
                settled |= set() if name else {own}
    if isinstance(family, Binomial) and table.by is None and not found:
        for name, column in problem.covariates.select_dtypes(float).items():
            cases, others = column[lower == 1], column[lower == 0]
            if cases.min() >= others.max() or cases.max() <= others.min():
                found.append(f"Column {name!r} separates the outcomes")
    consequence = "its estimate rests on its prior" if bayes else "it has no ML estimate"
    notes = [f"{each}, so {consequence}." for each in found[:MOST_NAMED]]
    return notes + [f"The same goes for {len(found) - MOST_NAMED} more."] * (
        len(found) > MOST_NAMED
    )
