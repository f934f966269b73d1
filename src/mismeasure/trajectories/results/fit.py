"""A fit of trajectories."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from mismeasure.engine.diagnostics import STATISTICS
from mismeasure.engine.driver import Posterior
from mismeasure.errors import InputError
from mismeasure.posterior.fit import Fit
from mismeasure.posterior.tables import for_reading
from mismeasure.tables.table import Table
from mismeasure.trajectories.inputs.encoded import Encoded
from mismeasure.trajectories.inputs.times import as_dates, read_times
from mismeasure.trajectories.model.density import triangle
from mismeasure.trajectories.results import describing, narrowing
from mismeasure.trajectories.results.draws import (
    MOST_CELLS,
    JointDraws,
    interval,
    medians,
    summarise,
    time_above,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_SUBJECT_RHAT = 1.05
LEAST_SUBJECT_ESS = 100
MOST_GROUPS = 8
MOST_PANELS = 48
_ESS, _RHAT = map(STATISTICS.index, ("ess_bulk", "rhat"))


class KineticsFit(Fit):
    """A `Fit` that also describes each subject and each test, and compares groups.

    Attributes:
        poorly_mixed: The subjects whose own parameters have an R-hat above 1.05 or an ESS below
            100. `converged` is about the summary, and says nothing of these.
    """

    def __init__(
        self,
        encoded: Encoded,
        summary: pd.DataFrame,
        status: str,
        posterior: Posterior,
        keep_every: int,
        notes: Iterable[str],
        level: float,
    ) -> None:
        notes = [*notes, *describing.subject_notes(encoded)]
        super().__init__(summary, status, posterior, notes, level)
        self._encoded, self._series = encoded, encoded.series[0]
        self._latent, self._keep_every = posterior.latent, keep_every
        self._labels = encoded.labels[self._series.codes].rename("subject")
        self.poorly_mixed: list[Hashable] = []
        if not self.draws:
            return
        own = np.array(list(self._summaries.values()))
        poor = (own[..., _RHAT] > MOST_SUBJECT_RHAT) | (own[..., _ESS] < LEAST_SUBJECT_ESS)
        self.poorly_mixed = self._labels[np.flatnonzero(poor.any(axis=0))].tolist()
        if self.poorly_mixed and not encoded.spec.model.single:
            self.notes.append(
                f"The own parameters of {describing.counted(len(self.poorly_mixed), 'subject')} "
                "mixed badly, so do not rely on their curves (see poorly_mixed): "
                f"{describing.listed(self.poorly_mixed)}."
            )
        if len(resting := self.identifiability().query("rests_on_prior").index):
            rest = "it rests on its prior" if len(resting) == 1 else "each rests on its prior"
            self.notes.append(f"The data say little about {', '.join(resting)}: {rest}.")

    @functools.cached_property
    def _population(self) -> dict[str, np.ndarray]:
        shape = next(iter(self._require_draws().values())).shape
        fixed = self._encoded.spec.fixed
        return {name: np.full(shape, value) for name, value in fixed.items()} | self.draws

    @functools.cached_property
    def _joint(self) -> JointDraws:
        return JointDraws.of(self._population, self._latent, self._keep_every, len(self._labels))

    @functools.cached_property
    def _summaries(self) -> dict[str, np.ndarray]:
        return {name: summarise(each, self.level) for name, each in self._joint.subjects.items()}

    @functools.cached_property
    def _chances(self) -> np.ndarray:
        return self._joint.at_most(2000).chances_of_being_false(self._series)

    @functools.cached_property
    def _prior_quantiles(self) -> dict[str, np.ndarray]:
        return narrowing.prior_quantiles(self._encoded.spec, self._series.scales)

    @property
    def subject_draws(self) -> dict[str, np.ndarray]:
        """peak_time, peak, rise and fall as chain × draw × subject, thinned in a large cohort."""
        return {name: np.moveaxis(each, 0, -1) for name, each in self._joint.subjects.items()}

    def priors(self) -> pd.Series:
        """Each parameter's prior, defaults included, as text in the data's own units."""
        return describing.priors(self._encoded.spec, self._series.scales)

    def identifiability(self) -> pd.DataFrame:
        """Each parameter's central 90% interval before and after the data.

        `narrowing` is 1 less the ratio of their widths (on the log scale for peak, rise, fall and
        false_positive_mean). A parameter `rests_on_prior` if that is below 0.3 and its median has
        stayed within the prior's interval.
        """
        return narrowing.compare(self._require_draws(), self._prior_quantiles)

    def _height(self, threshold: float | None) -> float:
        if threshold is None:
            return self._series.limit.min()
        level = self._encoded.options.scale.checked("threshold", threshold)
        return level - self._series.baseline

    def subjects(self, threshold: float | None = None) -> pd.DataFrame:
        """Each subject's peak_time, peak, rise, fall and time_above, summarised.

        `threshold` is in the units of the readings, and is the limit by default. On the Ct scale,
        above it means a lower Ct. `peak_time` is on the model's clock; see also `peaks`.
        """
        traits = {name: each for name, each in self._joint.subjects.items() if name != "peak_time"}
        above = summarise(time_above(self._height(threshold), **traits), self.level)
        summaries = self._summaries | {"time_above": above}
        index = pd.MultiIndex.from_product(
            [self._labels, list(summaries)], names=["subject", "parameter"]
        )
        table = np.stack(list(summaries.values()), axis=1).reshape(len(index), -1)
        return pd.DataFrame(table, index, list(STATISTICS))

    def peaks(self) -> pd.DataFrame:
        """When and how high each subject peaked, as the data give times and values.

        The estimates are posterior medians, each with its interval.
        """
        encoded, columns = self._encoded, {}
        quantiles = [STATISTICS.index(each) for each in ("median", "lower", "upper")]
        times = self._series.origins + self._summaries["peak_time"][:, quantiles].T
        heights = self._summaries["peak"][:, quantiles].T
        values = encoded.options.scale.value(self._series.baseline + heights)
        values[1:] = np.sort(values[1:], axis=0)
        ends = ("", "_lower", "_upper")
        for end, time in zip(ends, times, strict=True):
            columns[f"time{end}"] = as_dates(time) if encoded.times.are_dates else time
        columns |= {f"value{end}": value for end, value in zip(ends, values, strict=True)}
        return pd.DataFrame(columns, self._labels)

    def readings(self) -> pd.DataFrame:
        """Each test used, with its chance of being a false positive or a false negative.

        The rows have the data's own index and order. A non-detect's value is its limit. Far from
        the infection it is no evidence either way, so its chance is the false-negative rate.
        """
        encoded, series = self._encoded, self._series
        time = encoded.times.values[series.rows]
        columns = {
            "subject": self._labels[series.subject],
            "time": as_dates(time) if encoded.times.are_dates else time,
            "value": encoded.options.scale.value(series.baseline + series.height),
            "detected": series.detected,
            "false_positive": np.where(series.detected, self._chances, 0),
            "false_negative": np.where(series.detected, 0, self._chances),
        }
        return pd.DataFrame(columns, encoded.table.index[series.rows]).iloc[np.argsort(series.rows)]

    def _design(self, rows: object, columns: list[str]) -> np.ndarray:
        """New rows' covariates as (column, row), without the intercept."""
        table = Table(rows, columns, learnt=self._encoded.table.learnt)
        encoder = self._encoded.encoder
        if encoder is None:
            return np.zeros((0, len(table)))
        frame = pd.DataFrame(
            {
                name: table.values(name, as_factor=True)
                if name in encoder.categories
                else table.numbers_or_truth(name)
                for name in map(str, self._encoded.covariates)
            },
            pd.RangeIndex(len(table)),
        )
        for name, column in frame.items():
            table.refuse_cells(str(name), column.isna().to_numpy(), "Give every covariate a value.")
        return (encoder(frame) - self._series.centres[:, None])[1:]

    def _medians(self, profile: Mapping[str, object]) -> dict[str, np.ndarray]:
        """Each trait's median at these covariates, with the others at their usual values."""
        usual = self._usual
        if not isinstance(profile, Mapping) or profile.keys() - usual.keys():
            raise InputError(
                f"A group is a dict of values for some of the fit's covariates, not {profile!r}. "
                f"They are: {', '.join(usual) or 'none; fit again with covariates'}."
            )
        design = np.zeros((0, 1))
        if usual:
            design = self._design(pd.DataFrame([usual | dict(profile)]), list(usual))
        found = medians(self._population, self._encoded.spec.columns, design)
        return {trait: each[0] for trait, each in found.items()}

    @functools.cached_property
    def _profiles(self) -> pd.DataFrame:
        _, first = np.unique(self._series.subject, return_index=True)
        return self._encoded.covariates.iloc[self._series.rows[first]]

    @functools.cached_property
    def _levels(self) -> dict[str, list[Hashable]]:
        """The values of each covariate that is a factor or has only two, the reference first."""
        encoder = self._encoded.encoder
        levels = {str(name): sorted(each.unique()) for name, each in self._profiles.items()}
        pairs = {name: each for name, each in levels.items() if len(each) == 2}
        return pairs | encoder.categories if encoder else {}

    @functools.cached_property
    def _usual(self) -> dict[str, object]:
        return {
            str(name): self._levels[name][0] if name in self._levels else column.mean()
            for name, column in self._profiles.items()
        }

    def contrast(
        self,
        group: Mapping[str, object],
        against: Mapping[str, object],
        threshold: float | None = None,
    ) -> pd.DataFrame:
        """Compare two groups' median curves, as in `contrast({"dose": 2}, {"dose": 0})`.

        For peak, rise, fall and time_above the `threshold`, it gives each group's value, their
        difference and their ratio. `p_greater` is the chance that `group`'s is the greater. A
        covariate that is left out is at its reference level, or its mean.
        """
        first, second = self._medians(group), self._medians(against)
        for each in (first, second):
            each["time_above"] = time_above(self._height(threshold), **each)
        rows = {}
        for name in first:
            a, b = first[name], second[name]
            with np.errstate(all="ignore"):  # a curve may never reach the threshold
                measures = {"group": a, "against": b, "difference": a - b, "ratio": a / b}
            summary = summarise(np.array(list(measures.values())), self.level)[:, :4]
            for measure, row in zip(measures, summary, strict=True):
                compares = measure in ("difference", "ratio")
                rows[name, measure] = (*row, np.mean(a > b) if compares else np.nan)
        index = pd.MultiIndex.from_tuples(rows, names=["parameter", "measure"])
        return pd.DataFrame(list(rows.values()), index, [*STATISTICS[:4], "p_greater"])

    def contrasts(self, threshold: float | None = None) -> pd.DataFrame:
        """`contrast` of each level of each factor, or two-valued covariate, with its first."""
        tables = {
            f"{name}: {_shown(level)} against {_shown(first)}": self.contrast(
                {name: level}, {name: first}, threshold
            )
            for name, (first, *others) in self._levels.items()
            for level in others
        }
        if not tables:
            raise InputError(
                "This fit has no covariate that makes groups. Fit again with one, or compare "
                "values of a continuous one with contrast()."
            )
        return pd.concat(tables, names=["contrast"])

    def predict(self, new_data: object) -> pd.DataFrame:
        """The true curve at each new row's time, in the readings' units, with an interval.

        If the rows name a fitted subject it is that subject's curve, and times are as in the data.
        Otherwise it is the median curve at the rows' covariates, and times count from its peak.
        The curve continues beyond the limit. A row with no time gets NaN.
        """
        encoded, options = self._encoded, self._encoded.options
        if isinstance(new_data, dict):
            size = max((len(each) for each in new_data.values() if np.ndim(each)), default=1)
            new_data = {k: each if np.ndim(each) else [each] * size for k, each in new_data.items()}
        table = Table(
            new_data, [options.time], optional=[options.subject] if options.subject else []
        )
        times = read_times(table, options.time)
        own = (options.subject not in table.absent) if options.subject else True
        if times.are_dates != (own and encoded.times.are_dates):
            kind = "dates" if own and encoded.times.are_dates else "numbers"
            whose = "as in the fitted data" if own else "counted from the peak, or name subjects"
            raise InputError(f"Column {options.time!r} must hold {kind}, {whose}.")
        draws = self._joint.at_most(2000)
        if own:
            subject = self._find(table) if options.subject else np.zeros(len(table), int)
            time = times.values - self._series.origins[subject]
        else:
            design = self._design(new_data, [options.time, *encoded.covariates])

        def heights(rows: np.ndarray) -> np.ndarray:
            if own:
                return draws.curves(subject[rows], time[rows])
            traits = medians(draws.population, encoded.spec.columns, design[:, rows])
            since = times.values[rows, None, None]
            return triangle(since, **traits, peak_time=0).reshape(len(rows), -1)

        stretches = np.array_split(np.arange(len(table)), 1 + len(table) * 2000 // MOST_CELLS)
        found = pd.concat([interval(heights(rows), self.level) for rows in stretches])
        found = options.scale.value(self._series.baseline + found.set_axis(table.index))
        found[["lower", "upper"]] = np.sort(found[["lower", "upper"]], axis=1)
        return found

    def _find(self, table: Table) -> np.ndarray:
        """The place among the fitted subjects of each row's."""
        name = str(self._encoded.options.subject)
        given = table.values(name, as_factor=True)
        places = self._labels.get_indexer(pd.Index(list(given)))
        as_text = self._labels.astype(str).get_indexer(pd.Index(given.astype(str)))
        places = np.where(places < 0, as_text, places)
        table.refuse_cells(name, places < 0, "The fit has no such subject.")
        return places

    def _verdict(self) -> str:
        advice = (
            " Several curves may fit these readings. See plot('trace') and poorly_mixed; firmer "
            "priors or a longer run may settle it."
        )
        return super()._verdict() + ("" if self.converged or not self.draws else advice)

    def _heading(self) -> list[str]:
        return describing.heading(self._encoded)

    def _sections(self) -> Sequence[tuple[str, pd.DataFrame]]:
        [(_, table)] = super()._sections()
        sections = [("", table)]
        if self.draws:
            shares = self.identifiability()["narrowing"]
            table["narrowing"] = ["" if np.isnan(x) else f"{round(100 * x)}%" for x in shares]
        if self.draws and 0 < sum(len(each) - 1 for each in self._levels.values()) <= MOST_GROUPS:
            differences = self.contrasts().xs("difference", level="measure")
            for title, own in differences.groupby(level="contrast", sort=False):
                text = for_reading(own.droplevel("contrast").drop(columns="p_greater"))
                text["p_greater"] = own["p_greater"].map("{:.3f}".format).to_numpy()
                sections.append((f"Differences in the median curve, {title}", text))
        return [*sections, ("Priors", self.priors().to_frame(""))]

    def _plots(self) -> dict[str, Callable[..., "Figure"]]:
        from mismeasure.posterior import plots

        if not self.draws:
            return super()._plots()
        kinds: dict[str, Callable[..., Figure]] = {"subjects": self._plot_subjects}
        if not self._encoded.spec.model.single:
            kinds["population"] = self._plot_population
        if densities := {n: narrowing.prior_density(q) for n, q in self._prior_quantiles.items()}:
            kinds["prior"] = lambda: plots.prior_and_posterior(self.draws, densities)
        return kinds | super()._plots()

    def _plot_subjects(self, subjects: Iterable[Hashable] | None = None) -> "Figure":
        """By default the first twelve."""
        from mismeasure.trajectories.results import plots

        chosen = np.arange(min(12, len(self._labels)))
        if subjects is not None and (name := self._encoded.options.subject):
            named = list(subjects) if pd.api.types.is_list_like(subjects) else [subjects]
            if not 0 < len(named) <= MOST_PANELS:
                raise InputError(f"Name from 1 to {MOST_PANELS} subjects to plot.")
            chosen = self._find(Table({name: named}, [name]))
        return plots.subjects(
            self._encoded, self._joint.at_most(2000), self._chances, chosen, self.level
        )

    def _plot_population(self) -> "Figure":
        """A curve for each level of the first factor, if there is one."""
        from mismeasure.trajectories.results import plots

        groups = {"all subjects": self._medians({})}
        for name, levels in list(self._levels.items())[:1]:
            groups = {f"{name} {_shown(x)}": self._medians({name: x}) for x in levels[:MOST_GROUPS]}
        return plots.population(self._encoded, self._joint, groups, self.level)

    def _arviz_groups(self) -> dict[str, dict[str, np.ndarray]]:
        groups, series = super()._arviz_groups(), self._series
        cells = self._population["sigma"].size * len(series.time)
        if self._keep_every == 1 and cells <= 32 * MOST_CELLS and self._encoded.options.censor:
            logs = self._joint.log_likelihoods(series)
            groups["log_likelihood"] = {"reading": logs[..., np.argsort(series.rows)]}
        return groups


def _shown(level: object) -> str:
    return f"{level:g}" if isinstance(level, float) else str(level)
