"""Fit trajectories that rise and fall around a detection limit, to one data set or to many."""

import dataclasses
import inspect
import types
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from mismeasure.engine import driver
from mismeasure.engine.base import BLOCK_LENGTH, Sampler
from mismeasure.engine.batching import keys_for, take
from mismeasure.engine.compiling import ONE_AT_A_TIME
from mismeasure.engine.diagnostics import STATISTICS
from mismeasure.engine.markov import CAUTIOUS_COLD_NUTS, COLD_NUTS
from mismeasure.errors import InputError, warn_of
from mismeasure.formulas.terms import parse_covariates
from mismeasure.posterior import settings
from mismeasure.posterior.analysis import Analysis, Estimates, Replicates, group_column
from mismeasure.posterior.prior_text import as_mapping
from mismeasure.posterior.tables import warn_of_failures
from mismeasure.tables.table import Table, replicates_table
from mismeasure.trajectories.inputs.encoded import Covariates, Encoded, Options, encode
from mismeasure.trajectories.inputs.values import SCALES, Scale
from mismeasure.trajectories.model.blocked import BLOCKED, PATIENT_BLOCKED
from mismeasure.trajectories.results import describing
from mismeasure.trajectories.results.fit import KineticsFit

# Each is tried on the data sets that the one before it failed.
SAMPLERS: dict[str, Sequence[Sampler]] = {
    "auto": (BLOCKED, PATIENT_BLOCKED),
    "gibbs": (BLOCKED, PATIENT_BLOCKED),
    "nuts": (COLD_NUTS, CAUTIOUS_COLD_NUTS),
}
MOST_SUBJECT_DRAWS = 8_000_000  # subjects times draws, in a run that goes to its cap


@dataclasses.dataclass(frozen=True)
class KineticsAnalysis(Analysis):
    """One way to fit trajectories, checked once and run on any number of tables."""

    options: Options
    priors: Mapping[str, object]
    sampler: str
    run: driver.Run

    @classmethod
    def of(cls, *, alone: bool = False, **arguments: object) -> "KineticsAnalysis":
        """The arguments and their defaults are those of `kinetics`, less the data and the seed."""
        bound = inspect.signature(kinetics).bind(None, seed=0, **arguments)
        bound.apply_defaults()
        given = types.SimpleNamespace(**bound.arguments)
        for name in ("value", "time", "subject"):
            column = bound.arguments[name]
            if not isinstance(column, str) and (name != "subject" or column is not None):
                raise InputError(f"{name}={column!r} must be the name of a column.")
        settings.flag("as_written", given.as_written)
        if given.sampler in ("rwm", "independence"):
            raise InputError(
                f"sampler={given.sampler!r} cannot serve trajectories. Use {', '.join(SAMPLERS)}."
            )
        covariates, baseline = given.covariates, given.baseline
        if covariates is not None and (given.subject is None or not isinstance(covariates, str)):
            raise InputError(
                "`covariates` must be a formula such as '~ vaccinated'. It compares subjects, so "
                "it needs `subject` too."
            )
        units = Scale(settings.one_of("scale", given.scale, SCALES))
        options = Options(
            value=given.value,
            time=given.time,
            lod=given.lod if isinstance(given.lod, str) else units.checked("lod", given.lod),
            scale=units,
            subject=given.subject,
            covariates=None
            if covariates is None
            else Covariates(covariates, *parse_covariates(covariates, "covariates")),
            baseline=None if baseline is None else units.checked("baseline", baseline),
            centre=settings.flag("centre", given.centre),
            censor=settings.flag("censor", given.censor),
        )
        lengths = given.ess, given.draws, given.warmup, given.chains
        run = settings.make_run(*lengths, alone=alone, level=given.level)
        sampler = settings.one_of("sampler", given.sampler, SAMPLERS)
        return cls(options, as_mapping(given.priors), sampler, run)

    @property
    def columns(self) -> list[str]:
        return self.options.columns

    def fit_replicates(
        self, data: Replicates, replicates: range, seed: str, keep_draws: bool = False
    ) -> Estimates:
        with ONE_AT_A_TIME:
            encoded = self.encode(replicates_table(data, replicates, self.columns))
        run = dataclasses.replace(self.run, keep_draws=keep_draws)
        return dataclasses.replace(self, run=run).solve(encoded, seed)[0]

    def departure(self, format_version: int) -> str | None:
        if format_version > 1 or "peak_time" in self.priors:
            return None
        return (
            "Its stored fits centred the prior on peak_time on the highest readings, which "
            "lengthens the rise, and the default no longer does. Run the study in a new folder."
        )

    def encode(self, table: Table) -> Encoded:
        return encode(self.options, table, self.priors)

    def notes(self, encoded: Encoded) -> list[str]:
        """What the user should know was left out, or taken on trust."""
        return describing.data_notes(encoded)

    def solve(
        self, encoded: Encoded, seed: int | str
    ) -> tuple[Estimates, tuple[driver.Posterior, int] | None]:
        """Also the posterior of a fit that is alone, and how its subjects' draws are thinned."""
        table, parameters = encoded.table, encoded.spec.parameters
        keys = keys_for(seed, table.labels)
        estimates, details = Estimates.blank(len(keys), parameters, STATISTICS, table.faults), None
        for groups, cohorts in encoded.batches():
            keep_every = self._keep_every(cohorts.real.shape[1]) if self.run.alone else None
            model = dataclasses.replace(encoded.spec.model, keep_every=keep_every)
            found = driver.sample(model, cohorts, keys[groups], SAMPLERS[self.sampler], self.run)
            estimates.record(groups, parameters, found.summary, found.status, found.draws)
            details = (take(found, 0), keep_every) if keep_every else None
        return estimates, details

    def _keep_every(self, subjects: int) -> int:
        """How to thin the subjects' draws so that they fit in memory."""
        run, nuts = self.run, self.sampler == "nuts"
        most = max(run.ess, 1000) * max(each.draws_per_ess for each in SAMPLERS[self.sampler])
        total = subjects * (run.draws * run.chains if run.draws else most)
        allowed = [4] if nuts else [2**power for power in range(BLOCK_LENGTH.bit_length())]
        for every in allowed:
            if total / every <= MOST_SUBJECT_DRAWS * (4 if nuts else 1):
                return every
        raise InputError(
            f"The draws of {subjects:,} subjects would not fit in memory. Ask for a smaller ess or "
            "fewer draws" + (", or use sampler='auto'." if nuts else ".")
        )


def kinetics(
    data: object,
    *,
    value: str,
    time: str,
    lod: float | str,
    scale: str,
    subject: str | None = None,
    covariates: str | None = None,
    baseline: float | None = None,
    centre: bool = True,
    censor: bool = True,
    priors: Mapping[str, object] | None = None,
    sampler: str = "auto",
    ess: int = 1000,
    draws: int | None = None,
    warmup: int | None = None,
    chains: int | None = None,
    seed: int = 0,
    as_written: bool = False,
    level: float = 0.95,
) -> KineticsFit:
    """Fit serial test results that rise and fall, vanish below a limit, and are sometimes false.

    Args:
        data: A pandas or Polars frame, a dict of arrays, or a file's path, with a row a test.
        value: The column of results. <0.5, <LOD, ND, Undetermined and negative are non-detects,
            and an empty cell is a missing test.
        time: The column of times: numbers in any unit, or dates, which count in days.
        lod: The detection limit in the units of `value`, or a column of limits.
        scale: "raw" for concentrations (modelled as log10), "log", or "ct" (lower means more).
        subject: The column that says whose test it is. Left out, all rows are one subject's.
        covariates: Such as `"~ vaccinated"`. They shift log peak, log rise and log fall.
        baseline: The level from which peak, rise and fall are measured, in the units of `value`.
            By default it is the limit, or the most sensitive limit if they differ.
        centre: Count each subject's time from their highest reading, in the results and in any
            prior that you give `peak_time`. A subject with no positive reading is then dropped.
        censor: False takes each non-detect for a reading equal to the limit, and every result
            for true. That is biased, and is there to be compared with.
        priors: By parameter, or `weights` or `peak_time`: a NumPyro distribution, its text,
            "flat", or a number that fixes it. `{"weights": [1, 0, 0]}` rules out false results.
            The rest get weak priors that follow the data's scales.
        sampler: auto or gibbs for the blocked sampler, or nuts.
        ess: Sample until every parameter of the summary has this bulk ESS, and R-hat is 1.01 at
            most.
        draws: Keep exactly this many draws per chain instead.
        warmup: Iterations per chain to discard first.
        chains: Four by default.
        seed: The same seed gives the same result.
        as_written: Changes nothing, since a model of trajectories is never widened.
        level: Of every interval and band that the fit gives.

    Raises:
        InputError: If the data or an argument cannot be used.
    """
    analysis = KineticsAnalysis.of(
        value=value,
        time=time,
        lod=lod,
        scale=scale,
        subject=subject,
        covariates=covariates,
        baseline=baseline,
        centre=centre,
        censor=censor,
        priors=priors,
        sampler=sampler,
        ess=ess,
        draws=draws,
        warmup=warmup,
        chains=chains,
        as_written=as_written,
        level=level,
        alone=True,
    )
    seed = settings.checked_seed(seed)
    encoded = analysis.encode(Table(data, analysis.columns))
    notes = analysis.notes(encoded)
    warn_of(notes)
    found, details = analysis.solve(encoded, seed)
    assert details
    result = KineticsFit(
        encoded, found.frame(0), found.status[0], *details, notes, analysis.run.level
    )
    result.warn_unless_converged()
    return result


def kinetics_many(data: object, *, by: str, seed: int = 0, **arguments: Any) -> pd.DataFrame:
    """Fit every group of column `by` in one batched computation. The arguments are `kinetics`'s.

    Returns the summaries stacked, with `by`, `parameter` and `status` added. A group that cannot
    be fitted, or does not converge, has the cause as its status and leaves the others untouched.
    """
    analysis = KineticsAnalysis.of(**arguments, alone=False)
    seed = settings.checked_seed(seed)
    table = Table(data, analysis.columns, group_column(by))
    encoded = analysis.encode(table)
    warn_of(analysis.notes(encoded))
    outcome, _ = analysis.solve(encoded, seed)
    warn_of_failures(outcome.status)
    return outcome.stacked(by, table.labels)
