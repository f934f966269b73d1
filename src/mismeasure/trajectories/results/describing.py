"""The words of a printed fit of trajectories, and of its warnings."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from mismeasure.posterior.prior_text import describe_distribution
from mismeasure.trajectories.inputs.encoded import Encoded
from mismeasure.trajectories.inputs.priors import FALSE, SDS, Specification
from mismeasure.trajectories.inputs.series import Scales
from mismeasure.trajectories.inputs.times import as_dates

MOST_NAMED = 8


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(labels: Sequence[Hashable] | pd.Index) -> str:
    more = f" and {len(labels) - MOST_NAMED:,} more" if len(labels) > MOST_NAMED else ""
    return ", ".join(str(label)[:40] for label in labels[:MOST_NAMED]) + more


def data_notes(encoded: Encoded) -> list[str]:
    """What was left out, and subjects with no positive reading, who are taken on trust."""
    total = len(encoded.table)
    notes = [f"Dropped {n:,} of {total:,} rows {why}." for why, n in encoded.dropped.items()]

    def subjects(codes: list[int] | np.ndarray) -> str:
        named = encoded.options.subject and encoded.table.by is None
        return counted(len(codes), "subject") + (
            f" ({listed(encoded.labels[codes])})" if named else ""
        )

    if len(encoded.never_positive):
        notes.append(
            f"Dropped {subjects(encoded.never_positive)} with no positive reading, and so no "
            "highest one to count time from. The fit describes infections that were detected, "
            "which run higher and longer than those that were missed."
        )
    kept = [code for each in encoded.series.values() for code in each.codes[each.positives == 0]]
    if kept:
        notes.append(
            f"Kept {subjects(kept)} with no positive reading, as infections that the tests missed. "
            "If they were never infected, remove them: they pull peak, rise and fall down."
        )
    return notes


def subject_notes(encoded: Encoded) -> list[str]:
    """On subjects whose curves the readings cannot pin down."""
    series, notes = encoded.series[0], []
    if len(once := series.codes[series.positives == 1]):
        named = f" ({listed(encoded.labels[once])})" if encoded.options.subject else ""
        notes.append(
            f"Kept {counted(len(once), 'subject')}{named} with only one positive reading. Each is "
            "taken to be infected, so any whose reading was false pull peak, rise and fall down."
        )
    return notes


def heading(encoded: Encoded) -> list[str]:
    options, series = encoded.options, encoded.series[0]
    value = options.scale.value
    low, high = np.sort(value(series.baseline + np.array([series.limit.min(), series.limit.max()])))
    limit = f"Limit {low:.6g}" if low == high else f"Limits {low:.6g} to {high:.6g}"
    clock = "times as given"
    if options.centre:
        clock = "time counts from each subject's highest reading"
    elif encoded.times.are_dates:
        clock = f"time counts from {as_dates(series.origins[:1])[0]}"
    shifted = f", shifted by {options.covariates.text}" if options.covariates else ""
    lines = [
        f"Trajectories of {options.value} over {options.time}{shifted}.",
        f"{counted(len(series.codes), 'subject')}, {counted(len(series.time), 'test')}: "
        f"{series.detected.sum():,} positive, {np.sum(~series.detected):,} non-detects"
        + ("." if options.censor else " taken as readings at the limit."),
        f"{limit}; peak is in {options.scale.unit} beyond {value(series.baseline):.6g}; rise and "
        f"fall are in {encoded.times.unit or f'units of {options.time}'}; {clock}.",
    ]
    if columns := encoded.spec.columns:
        at = [f"{name} = {x:.4g}" for name, x in zip(columns, series.centres[1:], strict=True)]
        lines.append(f"peak, rise and fall are medians at {listed(at)}; slopes are log ratios.")
    return lines


def priors(spec: Specification, scales: Scales) -> pd.Series:
    lines, model = {}, spec.model
    for name, (prior, key, squared) in spec.choices(scales).items():
        if (model.single and name in SDS) or (
            name == "false_positive_mean" and not model.false_positives
        ):
            continue
        text = f"fixed at {prior:.6g}" if isinstance(prior, float) else describe_distribution(prior)
        if name in FALSE and key in ("", "weights") and not isinstance(prior, float):
            name, text = "weights", f"Dirichlet([{', '.join(f'{a:g}' for a in spec.weights)}])"
        if name == "peak_time" and spec.learns_timing:
            text = "first test + a mixture of two normals, learnt from the cohort"
        lines[f"{name}²" if squared else name] = text + ("" if key else " (default)")
    return pd.Series(lines, dtype=object, name="prior")
