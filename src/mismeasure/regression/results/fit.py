"""A fitted regression."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mismeasure.engine.base import Status
from mismeasure.errors import InputError
from mismeasure.posterior.analysis import Estimates
from mismeasure.posterior.fit import Fit
from mismeasure.posterior.tables import for_reading, percent
from mismeasure.regression.estimators import wald
from mismeasure.regression.estimators.base import Estimate, Estimator
from mismeasure.regression.results import describing
from mismeasure.regression.results.contrasts import Contrasts
from mismeasure.regression.results.curves import TimeSummaries
from mismeasure.regression.results.draws import Draws, with_true_values
from mismeasure.regression.results.effects import Effects
from mismeasure.regression.results.groups import GroupSummaries
from mismeasure.regression.results.predictions import Predictions
from mismeasure.regression.results.ratios import Ratios
from mismeasure.regression.results.rowwise import RowSummaries
from mismeasure.regression.results.simulating import PilotStudy
from mismeasure.regression.results.steps import StepBaseline
from mismeasure.regression.review import Review, Verdict

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_REMEDIES = {
    str(Status.NO_MODE): (
        "Some terms may predict the outcome perfectly (separation), or the data may put an SD at "
        "zero. Use method='bayes' with the default priors or other proper ones, or drop the term."
    ),
    str(
        Status.RUNAWAY
    ): "Under a flat prior this posterior is improper. Give the slope a proper one.",
}


class RegressionFit(
    Predictions, PilotStudy, Fit, TimeSummaries, RowSummaries, Contrasts, Ratios, GroupSummaries
):
    """A `Fit` that also predicts, and describes true values and censored times.

    Attributes:
        method: The `method` that it was fitted by.
    """

    def __init__(
        self,
        review: Review,
        estimator: Estimator,
        estimates: Estimates,
        estimate: Estimate,
        notes: list[str],
        refit: Callable[[str], "RegressionFit"],
        as_written: bool,
    ) -> None:
        """`refit` fits the same data by another method."""
        encoded, posterior = review.encoded, estimate.posterior
        shown = posterior and posterior._replace(draws=estimates.draws[0])
        super().__init__(estimates.frame(0), estimates.status[0], shown, notes, estimator.run.level)
        self.widened, self._review, self._as_written = estimates.widened[0], review, as_written
        self._estimate_of = functools.partial(estimates.of, np.zeros(1, int))
        self._encoded, self._estimator, self._estimate = encoded, estimator, estimate
        self.method, self._fineness = estimator.name, int(estimate.fineness)
        self._refit, self._refits = refit, dict[str, RegressionFit]()
        self.notes += describing.resting_on_priors(encoded, estimate.priors, self._summary)

    @functools.cached_property
    def _draws(self) -> Draws:  # type: ignore[override]
        if self._summary["estimate"].isna().any():
            raise InputError(f"This fit has no estimates. Its status is: {self.status}.")
        priors, point = self._encoded.whole.priors, self._estimate.point
        if point is None:
            assert self._estimate.posterior is not None
            return Draws(
                np.moveaxis(self._estimate.posterior.draws, 0, -1), priors, (1 - self.level) / 2
            )
        slots = self._estimator.slots(self._encoded.structure)
        return Draws.around(
            point, wald.Scales.of(self._encoded.structure, priors, slots), priors, self.level
        )

    def _summarise(
        self, evaluate: Callable[[dict[str, np.ndarray]], dict[str, Any]]
    ) -> pd.DataFrame:
        if self._estimate.point is None:
            return super()._summarise(evaluate)
        structure = self._encoded.structure
        shown = structure.shown(self._estimate.priors, self._estimator.slots(structure))
        values = evaluate(dict(zip(self._summary.index, self._draws.flat().T[shown], strict=True)))
        return self._draws.summarise(np.array(list(values.values()), float).T).set_axis(
            list(values)
        )

    @functools.cached_property
    def _baseline(self) -> StepBaseline:  # type: ignore[override]
        encoded, estimator, draws = self._encoded, self._estimator, self._draws
        corrects = estimator.models_error and bool(encoded.structure.errors)
        if corrects and not estimator.models_truth:
            draws = with_true_values(draws, encoded, estimator)
        return StepBaseline.of(encoded, draws, corrects)

    @functools.cached_property
    def _effects(self) -> Effects:  # type: ignore[override]
        return Effects.of(self._encoded, self._summary, self.level)

    @functools.cached_property
    def _verdicts(self) -> list[Verdict]:
        review = self._review
        if self._as_written:  # then nothing has needed the tests until now
            review = Review.of(self._encoded, review.batch, self._estimator)
        return review.verdicts(self._estimate_of, acted=not self._as_written)

    def assumptions(self) -> pd.DataFrame:
        """Each `assumption` that data can test, its test's `p_value`, and the `action` taken."""
        return pd.DataFrame(self._verdicts, columns=list(Verdict._fields))

    def priors(self) -> pd.Series:
        """Each parameter's prior, defaults included, as text in the data's own units."""
        return describing.describe_priors(
            self._encoded, self._estimate.priors, self._estimator.uses_priors
        )

    def _other(self, method: str) -> "RegressionFit | None":
        """The same data by a simpler method, to show beside this one, if that applies."""
        if self.method == method or not self._encoded.layout.formula.terms:
            return None
        try:
            other = self._refits[method] = self._refits.get(method) or self._refit(method)
        except InputError:
            return None
        return other if other.converged else None

    def _verdict(self) -> str:
        return f"{super()._verdict()} {_REMEDIES.get(self.status, '')}".strip()

    def _heading(self) -> list[str]:
        encoded, title = self._encoded, self._estimator.title
        title = f"{title[0].upper()}{title[1:]}; {describing.describe_family(encoded)}."
        return [
            encoded.layout.formula.text,
            title,
            *describing.describe_rows(encoded, self._estimator.uses_priors),
            *describing.resting_on_beliefs(encoded),
            *describing.describe_tests(self._verdicts),
        ]

    def _sections(self) -> Sequence[tuple[str, pd.DataFrame]]:
        [(_, table)] = super()._sections()
        title = ""
        if naive := self._other("naive"):
            if len(naive.rows) < len(self.rows):
                title = (
                    f"The naive column rests on the {len(naive.rows):,} of {len(self.rows):,} rows "
                    "that have readings."
                )
            beside = self._summary[["sd"]].assign(naive=naive._summary["estimate"])
            table.insert(0, "naive", for_reading(beside)["naive"].to_numpy())
        sections = [(title, table)]
        if (name := self._effects.ratio) and len(ratios := self.ratios().dropna(subset="estimate")):
            ratios = ratios.filter(["naive", "estimate", "lower", "upper"]).rename_axis(None)
            sections.append((f"{name.capitalize()}s", ratios.map("{:.4g}".format)))
        if len(priors := self.priors()):
            sections.append(("Priors", priors.to_frame("")))
        return sections

    def _plots(self) -> dict[str, Callable[..., "Figure"]]:
        from mismeasure.posterior import plots

        encoded, kinds = self._encoded, dict[str, Callable[..., "Figure"]]()
        structure = encoded.structure
        if path := self._estimate.path:
            shown = structure.shown(self._estimate.priors, structure.outcome_slots)
            names, lines = list(self._summary.index[: shown.sum()]), (x[:, shown] for x in path[1:])
            kinds["extrapolation"] = functools.partial(
                plots.extrapolation, names, path.zeta, *lines
            )
        if encoded.layout.formula.outcome.kind in ("Surv", "Interval"):
            kinds["survival"] = self._plot_survival
        kinds |= super()._plots()
        kinds["parameters"] = kinds["forest"]
        if len(self._effects.table):
            kinds["forest"] = self._plot_forest
        if self._effects.ratio and self._continuous():
            kinds["ratio"] = self._plot_ratio
        if structure.latent:
            kinds["regression"] = self._plot_regression
        if self._knows_groups:
            kinds |= {"groups": self._plot_groups} if self._continuous() else {}
            kinds["effects"] = self._plot_effects
        if self.draws and (densities := describing.prior_densities(encoded, self._estimate.priors)):
            kinds["prior"] = lambda: plots.prior_and_posterior(self.draws, densities)
        if self.draws and structure.exposure.modelled and not encoded.whole.rows.sampling:
            kinds["exposure"] = self._plot_exposure
        return kinds

    def _plot_regression(self) -> "Figure":
        """The outcome against the first true value, with the other covariates at usual values."""
        from mismeasure.posterior import plots

        encoded = self._encoded
        name = encoded.layout.formula.measured[0].name
        readings = encoded.layout.best[name]
        grid = np.linspace(np.quantile(readings, 0.01), np.quantile(readings, 0.99), 50)
        new = self._usual_profile(len(grid)).assign(**{name: grid})
        figure, axis = plots.single()
        plots.band(axis, grid, self.predict(new, given="truth"), self._estimator.title, "C0")
        for place, other in enumerate(filter(None, map(self._other, ("naive", "simex"))), 1):
            line = other.predict(new, given="truth")["estimate"]
            axis.plot(grid, line, "--", color=f"C{place}", label=other._estimator.title)
        plots.rug(axis, readings)
        axis.set(
            xlabel=plots.plain(f"true {name}"),
            ylabel=plots.plain(f"{self._predicted()} ({percent(self.level)} band)"),
            xlim=grid[[0, -1]],
        )
        axis.legend(frameon=False)
        return figure

    def _predicted(self) -> str:
        kind = "median" if self._encoded.structure.outcome.is_positive else "mean"
        left = self._encoded.layout.formula.outcome
        return f"{'chance' if left.kind == 'Binomial' else kind} of {left.text}"

    def _arviz_groups(self) -> dict[str, dict[str, np.ndarray]]:
        groups = super()._arviz_groups()
        with contextlib.suppress(InputError):  # `loo` says why
            groups["log_likelihood"] = {"outcome": self._to_leave_out()}
        return groups

    def loo(self) -> Any:
        """ArviZ's estimate of how well each outcome is predicted, or each of the `groups`'."""
        self._require_draws()
        self._check_leaving_out()
        return super().loo()
