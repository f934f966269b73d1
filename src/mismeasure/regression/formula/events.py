"""Find groups whose outcomes all lie on one side, so that the data bound them on one side only."""

import numpy as np
import pandas as pd

from mismeasure.engine.batching import take
from mismeasure.formulas.terms import columns_of
from mismeasure.regression.formula.encoded import Encoded

MOST_NAMED = 5


def eventless_groups(encoded: Encoded, bayes: bool) -> list[str]:
    """A sentence for each category, or whole data set, with no events."""
    rows, outcome, table = encoded.whole.rows, encoded.structure.outcome, encoded.table
    response = take(rows.response, rows.used)
    lower, sides = response.lower, outcome.one_sided(response)
    if not sides:
        return []

    group = table.group[encoded.positions[rows.used]]
    splits = {"": (np.zeros(len(group), int), [None])}
    for name, column in encoded.covariates.items():
        is_factor = name in encoded.layout.categorical or column.isin((0, 1)).all()
        if is_factor and name not in columns_of(encoded.layout.formula.strata):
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
    if outcome.is_binary and table.by is None and not found:
        for name, column in encoded.covariates.select_dtypes(float).items():
            cases, others = column[lower == 1], column[lower == 0]
            if cases.min() >= others.max() or cases.max() <= others.min():
                found.append(f"Column {name!r} separates the outcomes")
    consequence = "its estimate rests on its prior" if bayes else "it has no ML estimate"
    notes = [f"{each}, so {consequence}." for each in found[:MOST_NAMED]]
    return notes + [f"The same goes for {len(found) - MOST_NAMED} more."] * (
        len(found) > MOST_NAMED
    )
