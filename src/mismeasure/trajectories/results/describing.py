"""The words of a printed fit of trajectories, and of its warnings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mismeasure.posterior.prior_text import describe_distribution
from mismeasure.trajectories.inputs.priors import FALSE, SPREADS, Beliefs
from mismeasure.trajectories.inputs.problem import KineticsProblem
from mismeasure.trajectories.inputs.series import Scales
from mismeasure.trajectories.inputs.times import as_dates

MOST_NAMED = 8


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(labels: Sequence[Any]) -> str:
    more = f" and {len(labels) - MOST_NAMED:,} more" if len(labels) > MOST_NAMED else ""
    return ", ".join(str(label)[:40] for label in labels[:MOST_NAMED]) + more


def cautions(problem: KineticsProblem) -> list[str]:
    """What was left out, and subjects with no positive reading, who are taken on trust."""
    total = len(problem.table)
    notes = [f"Dropped {n:,} of {total:,} rows {why}." for why, n in problem.dropped.items()]

    def subjects(codes: Any) -> str:
        named = problem.description.subject and problem.table.by is None
        return counted(len(codes), "subject") + (
            f" ({listed(problem.labels[codes])})" if named else ""
        )

    if len(problem.never_positive):
        notes.append(
            f"Dropped {subjects(problem.never_positive)} with no positive reading, and so no "
            "highest one to count time from. The fit describes infections that were detected, "
            "which run higher and longer than those that were missed."
        )
    kept = [code for each in problem.series.values() for code in each.codes[each.positives == 0]]
    if kept:
        notes.append(
            f"Kept {subjects(kept)} with no positive reading, as infections that the tests missed. "
            "If they were never infected, remove them: they pull peak, rise and fall down."
        )
    return notes


def remarks(problem: KineticsProblem) -> list[str]:
    """On subjects whose curves the readings cannot pin down."""
    series, notes = problem.series[0], []
    if len(once := series.codes[series.positives == 1]):
        named = f" ({listed(problem.labels[once])})" if problem.description.subject else ""
        notes.append(
            f"Kept {counted(len(once), 'subject')}{named} with only one positive reading. Each is "
            "taken to be infected, so any whose reading was false pull peak, rise and fall down."
        )
    return notes


def heading(problem: KineticsProblem) -> list[str]:
    asked, series = problem.description, problem.series[0]
    value = asked.scale.value
    low, high = np.sort(value(series.baseline + np.array([series.limit.min(), series.limit.max()])))
    limit = f"Limit {low:.6g}" if low == high else f"Limits {low:.6g} to {high:.6g}"
    clock = "times as given"
    if asked.centre:
        clock = "time counts from each subject's highest reading"
    elif problem.times.are_dates:
        clock = f"time counts from {as_dates(series.origins[:1])[0]}"
    shifted = f", shifted by {asked.covariates.text}" if asked.covariates else ""
    lines = [
        f"Trajectories of {asked.value} over {asked.time}{shifted}.",
        f"{counted(len(series.codes), 'subject')}, {counted(len(series.time), 'test')}: "
        f"{series.detected.sum():,} positive, {np.sum(~series.detected):,} non-detects"
        + ("." if asked.censor else " taken as readings at the limit."),
        f"{limit}; peak is in {asked.scale.unit} beyond {value(series.baseline):.6g}; rise and "
        f"fall are in {problem.times.unit or f'units of {asked.time}'}; {clock}.",
    ]
    if columns := problem.beliefs.columns:
        at = [f"{name} = {x:.4g}" for name, x in zip(columns, series.centres[1:], strict=True)]
        lines.append(f"peak, rise and fall are medians at {listed(at)}; slopes are log ratios.")
    return lines


def priors(beliefs: Beliefs, scales: Scales) -> pd.Series:
    lines, model = {}, beliefs.model
    for name, (prior, key, squared) in beliefs.choices(scales).items():
        if (model.lone and name in SPREADS) or (
            name == "false_positive_mean" and not model.false_positives
        ):
            continue
        text = f"fixed at {prior:.6g}" if isinstance(prior, float) else describe_distribution(prior)
        if name in FALSE and key in ("", "weights") and not isinstance(prior, float):
            name, text = "weights", f"Dirichlet([{', '.join(f'{a:g}' for a in beliefs.weights)}])"
        if name == "peak_time" and beliefs.learns_timing:
            text = "first test + a mixture of two normals, learnt from the cohort"
        lines[f"{name}²" if squared else name] = text + ("" if key else " (default)")
    return pd.Series(lines, dtype=object, name="prior")
