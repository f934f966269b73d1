"""Fit a regression to one data set, to many, or by every method."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from mismeasure.engine.batching import take
from mismeasure.errors import InputError, warn_of
from mismeasure.posterior.analysis import group_column
from mismeasure.posterior.settings import as_record, checked_seed, one_of
from mismeasure.posterior.tables import warn_of_failures
from mismeasure.regression.analysis import RegressionAnalysis
from mismeasure.regression.estimators import METHODS
from mismeasure.regression.estimators.simex import SimexOptions
from mismeasure.regression.results.comparison import Comparison
from mismeasure.regression.results.fit import RegressionFit
from mismeasure.regression.review import warnings_of
from mismeasure.tables.table import Table


def fit(
    formula: str,
    data: object,
    *,
    family: str | None = None,
    method: str = "bayes",
    sampler: str = "auto",
    priors: Mapping[str, Any] | None = None,
    effects: str = "time",
    exposure: str | None = None,
    options: Mapping[str, Any] | SimexOptions | None = None,
    as_written: bool = False,
    id: str | None = None,
    counts: str | None = None,
    weights: str | None = None,
    cluster: str | None = None,
    strata: str | None = None,
    level: float = 0.95,
    ess: int = 1000,
    draws: int | None = None,
    warmup: int | None = None,
    chains: int | None = None,
    seed: int = 0,
) -> RegressionFit:
    """Fit a regression whose covariates may be mismeasured and whose outcome may be censored.

    Args:
        formula: Such as `"y ~ me(w1, w2) + age"` or `"Surv(time, event) ~ treatment"`.
        data: A pandas or Polars frame, a dict of arrays, or a file's path.
        family: By default weibull for a censored outcome, binomial for a binary one, and
            otherwise gaussian.
        method: bayes, ml, naive, calibration or simex.
        sampler: auto, independence, hmc, nuts, gibbs or rwm.
        priors: By parameter or group: a NumPyro distribution, its text, "flat", or a number that
            fixes the parameter. The rest get weak priors that follow the data's scale.
        effects: "time" for log time ratios, or "hazard" for log hazard ratios.
        exposure: The exposure model's formula, such as `"~ age + sex"`.
        options: SIMEX's settings.
        as_written: Fit exactly the model that is written, and only report the tests of its
            assumptions. By default a model that the data refute is widened, or flagged.
        id: The column that tells people apart. Readings that are the same on all of each
            person's rows are of one true value.
        counts: The column of how many rows each one stands for.
        weights: The column of a survey's weights. It, `cluster` or `strata` gives design-based
            standard errors.
        cluster: The column of its clusters, which are nested in any strata.
        strata: The column of its strata.
        level: Of every interval.
        ess: Sample until every parameter has this bulk ESS, and R-hat is 1.01 at most.
        draws: Keep exactly this many draws per chain instead.
        warmup: Iterations per chain to discard first.
        chains: Four by default.
        seed: The same seed gives the same result.

    Raises:
        InputError: If the data or an argument cannot be used.
    """
    analysis = RegressionAnalysis.of(
        formula,
        family=family,
        method=method,
        sampler=sampler,
        priors=priors,
        effects=effects,
        exposure=exposure,
        options=options,
        as_written=as_written,
        id=id,
        counts=counts,
        weights=weights,
        cluster=cluster,
        strata=strata,
        level=level,
        ess=ess,
        draws=draws,
        warmup=warmup,
        chains=chains,
        alone=True,
    )
    result = _fit_table(analysis, Table(data, analysis.columns), checked_seed(seed))
    warn_of(result.notes)
    result.warn_unless_converged()
    return result


def _fit_table(analysis: RegressionAnalysis, table: Table, seed: int) -> RegressionFit:
    estimates, [review], whole = analysis.solve([analysis.encode(table)], seed)
    assert whole is not None
    refit = functools.partial(_refit, analysis, table, seed)
    notes = analysis.notes(review.encoded) + warnings_of([review], 1)
    return RegressionFit(
        review, analysis.estimator, estimates, take(whole, 0), notes, refit, analysis.as_written
    )


def _refit(analysis: RegressionAnalysis, table: Table, seed: int, method: str) -> RegressionFit:
    return _fit_table(dataclasses.replace(analysis.by(method), as_written=True), table, seed)


def fit_many(
    formula: str, data: object, *, by: str, seed: int = 0, **arguments: Any
) -> pd.DataFrame:
    """Fit every group of column `by` in one batched computation. The arguments are `fit`'s.

    Returns the summaries stacked, with `by`, `parameter`, `status` and `widened`. A group that
    cannot be fitted, or is flagged, has the cause as its status and leaves the others untouched.
    """
    analysis = RegressionAnalysis.of(formula, **arguments, alone=False)
    table = Table(data, analysis.columns, group_column(by))
    encoded = analysis.encode(table)
    warn_of(analysis.notes(encoded))
    estimates, reviews, _ = analysis.solve([encoded], checked_seed(seed))
    warn_of(warnings_of(reviews, len(table.labels)))
    warn_of_failures(estimates.status)
    return estimates.stacked(by, table.labels)


def compare(
    formula: str,
    data: object,
    *,
    methods: Sequence[str] | None = None,
    seed: int = 0,
    **arguments: Any,
) -> Comparison:
    """Fit by every method that applies, and put the results in one table.

    The arguments are `fit`'s; `priors` go to Bayes and `options` to SIMEX. The table has a row for
    each method and parameter, and `.plot()` draws it. `.attrs["skipped"]` says why any method does
    not apply.
    """
    options = as_record(arguments.pop("options", None), SimexOptions)
    if "method" in arguments:
        raise InputError("compare runs several methods. Choose them with methods=[...].")
    analysis = RegressionAnalysis.of(formula, **arguments, alone=True)
    table, fits, skipped = Table(data, analysis.columns), {}, {}
    for method in [one_of("method", each, METHODS) for each in methods or METHODS]:
        try:
            own = analysis.by(method, options if method == "simex" else None)
            fits[method] = _fit_table(own, table, checked_seed(seed))
        except InputError as refusal:
            if methods or method == "bayes":  # Bayes serves every model, so the input is at fault
                raise
            skipped[method] = str(refusal)
    warn_of(dict.fromkeys(note for each in fits.values() for note in each.notes))
    warn_of_failures([each.status for each in fits.values()])
    return Comparison.of(fits, skipped)
