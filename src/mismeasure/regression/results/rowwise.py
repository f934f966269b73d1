"""What a regression says about its own rows: true values, censored times, and checks of fit."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.special import ndtri

from mismeasure.engine.batching import repeat, take
from mismeasure.errors import InputError
from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import Slot
from mismeasure.regression import predictive
from mismeasure.regression.dataset import Rows
from mismeasure.regression.estimators.base import Estimator
from mismeasure.regression.formula.encoded import Encoded
from mismeasure.regression.formula.terms import Discrete
from mismeasure.regression.individuals import written_out
from mismeasure.regression.model import Regression
from mismeasure.regression.results.draws import MOST_CELLS, Draws
from mismeasure.regression.results.groups import Units, spells_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CHECK_DRAWS = 400
MOST_CHECKED = 250_000  # rows that counts= stands for


class RowSummaries:
    """Part of a regression's fit. `draws` is how many of the posterior's to use, at most."""

    _encoded: Encoded
    _draws: Draws
    level: float
    _fineness: int
    _summarise: Callable[..., pd.DataFrame]
    _estimator: Estimator
    _units: Units | None

    @property
    def rows(self) -> pd.Index:
        """The labels, in the data, of the rows that were fitted."""
        return self._encoded.table.index[
            self._encoded.positions[np.asarray(self._encoded.whole.rows.used)]
        ]

    def _over_rows(
        self,
        function: tuple,
        draws: int | None,
        seed: int = 0,
        estimate: bool = False,
        rows: Rows | None = None,
    ) -> np.ndarray:
        encoded = self._encoded
        if not self._estimator.uses_likelihood and encoded.layout.formula.terms:
            raise InputError(f"method={self._estimator.name!r} has no full model. Use bayes or ml.")
        if encoded.structure.outcome.is_partial:
            raise InputError(
                "The partial likelihood gives no row a density of its own. Use method='bayes'."
            )
        chosen = self._draws if draws is None else self._draws.thinned(draws)
        if estimate and chosen.estimate is not None:
            chosen = chosen.at_estimate()
        return chosen.over_rows(function, encoded.structure, rows or encoded.whole.rows, seed)

    def _frame(self, draws: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(draws.reshape(-1, draws.shape[-1]), columns=self.rows).rename_axis(
            "draw"
        )

    def _in_own_units(self, outcomes: np.ndarray) -> pd.DataFrame:
        if (outcome := self._encoded.structure.outcome).labels:
            return self._labelled(outcomes, outcome.labels)
        logged = outcome.is_positive
        with np.errstate(over="ignore"):
            return self._frame(np.exp(outcomes) if logged else outcomes)

    def _labelled(self, numbers: np.ndarray, labels: Sequence[Hashable]) -> pd.DataFrame:
        is_text = any(isinstance(each, str) for each in labels)
        return self._frame(np.array(labels, object if is_text else float)[numbers.astype(int)])

    @property
    def _affordable(self) -> int:
        return MOST_CELLS // len(self._encoded.positions) // 2

    def log_likelihood(self, draws: int | None = None) -> np.ndarray:
        """(chain, draw, row): each outcome's, given the row's readings. For ML, at the estimate.

        With random effects or `id=`, the last axis is of the `groups`. Each figure is multiplied by
        any count, and by any weight, scaled to a mean of 1.
        """
        rule = Regression(self._encoded.layout.structure).rules[self._fineness + 1]
        found = self._over_rows((predictive.pointwise, rule), draws, estimate=True)
        return found if self._units is None else found[..., self._units.leaders]

    def _check_leaving_out(self) -> np.ndarray | int:
        """How many people each row stands for, who are left out one at a time."""
        rows, size = self._encoded.whole.rows, self._draws.vectors[..., 0].size
        self._refuse_survey("LOO")
        is_counted = rows.counts is not None and self._units is None
        if size * (rows.total if is_counted else len(rows.used)) > MOST_CELLS:
            raise InputError(
                f"LOO takes {MOST_CELLS:,} numbers at most: draws times rows, with those that "
                "counts= stands for. Ask for fewer `draws`."
            )
        return rows.counts[rows.used].astype(int) if is_counted else 1

    def _to_leave_out(self) -> np.ndarray:
        counts = self._check_leaving_out()
        return np.repeat(self.log_likelihood() / counts, counts, axis=-1)

    def _refuse_survey(self, what: str) -> None:
        if self._encoded.layout.formula.roles.is_survey:
            raise InputError(
                f"{what} takes the rows as a simple random sample, so it does not serve weights=, "
                "cluster= or strata=. Fit without them for it."
            )

    def _rows_to_check(self) -> tuple[Rows, int]:
        """With those that counts stand for written out, and how many draws they allow."""
        self._refuse_survey("A predictive check")
        whole = self._encoded.whole
        if whole.rows.counts is not None:
            if whole.rows.total > MOST_CHECKED:
                raise InputError(
                    f"A check takes {MOST_CHECKED:,} rows at most, and counts= stands for more."
                )
            whole = take(written_out(repeat(whole, 1)), 0)
        return whole.rows, min(CHECK_DRAWS, MOST_CELLS // len(whole.rows.used) // 2)

    def _refuse_spells(self) -> None:
        if not spells_of(self._encoded)[0].all():
            raise InputError(
                "A new time needs a person's covariates beyond their follow-up, and here those "
                "change from row to row. Use survival() or plot('survival')."
            )

    def deviance(self) -> float:
        """−2 × the outcomes' log-likelihood: its posterior mean, or its value at the estimate."""
        return float(-2 * self.log_likelihood(self._affordable).sum(axis=-1).mean())

    def true_values(
        self, term: str | None = None, *, draws: int = 1000, seed: int = 0
    ) -> pd.DataFrame:
        """Draws of a term's true value given all the data, with a column per row.

        The term is an `me`, `mc` or `mi` one, and may be the outcome. Categories have their labels.
        A person's rows have one value, if they share their readings.
        """
        terms = self._encoded.layout.formula.terms
        places = {t.name: j for j, t in enumerate(terms) if t.is_covariate or t.of_outcome}
        if term not in places and not (term is None and len(places) == 1):
            raise InputError(
                f"Name one of the formula's mismeasured terms: "
                f"{', '.join(places) or 'it has none'}."
            )
        own = terms[place := places[term or next(iter(places))]]
        drawn = self._over_rows((predictive.true_values, place), draws, seed)
        return (
            self._labelled(drawn, own.categories)
            if isinstance(own, Discrete)
            else self._frame(drawn)
        )

    def true_times(self, *, draws: int | None = None, seed: int = 0) -> pd.DataFrame:
        """Draws of each censored row's true outcome, with a column per such row.

        Of a person's follow-up, only the last row can be one.
        """
        rows = self._encoded.whole.rows
        if rows.response.upper is None:
            raise InputError("The outcome is not censored.")
        drawn = self._over_rows((predictive.completed,), draws or self._affordable, seed)
        censored = (rows.response.lower < rows.response.upper)[rows.used]
        return self._in_own_units(drawn).loc[:, censored & spells_of(self._encoded)[1]]

    def replicate(self, *, draws: int = 1000, seed: int = 0) -> pd.DataFrame:
        """Posterior predictive draws of the true outcome, uncensored, with a column per row.

        Groups get new random effects. Under `counts=`, a draw is for one of a row's people.
        """
        self._refuse_spells()
        return self._in_own_units(self._over_rows((predictive.replicated,), draws, seed))

    def reliability(self) -> pd.DataFrame:
        """The share of one reading's variance, given the covariates, that is the true value's."""
        encoded = self._encoded
        layout, exposure = encoded.layout, encoded.structure.exposure
        terms = [j for j in exposure.modelled if not encoded.structure.measurements[j].is_exact]
        if not (terms and self._estimator.models_truth):
            raise InputError(
                "Reliability needs an exposure model: me(), by bayes, ml or calibration."
            )

        def evaluate(draws: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            shares: dict[str, np.ndarray] = {}
            shape, limits = (
                next(iter(draws.values())).shape,
                encoded.whole.priors.limits,
            )
            values: dict[Slot, Numbers] = {
                slot: np.stack(
                    [
                        np.broadcast_to(draws.get(name, fixed), shape)
                        for name, fixed in zip(own.names, limits[slot].lower, strict=True)
                    ]
                )
                for slot, own in layout.parameters.items()
            }
            for j in terms:
                own, variance = encoded.whole.replicates[j], values[exposure.sd(j)][0] ** 2
                part, read = (
                    encoded.structure.measurements[j],
                    encoded.whole.rows.among(own.is_read),
                )
                unit = np.average(own.unit, weights=read)
                name, found = layout.labels.terms[j], part.reliability(values, variance, unit)
                names = (
                    [f"{name}, {each}" for each in layout.by[j].names] if j in layout.by else [name]
                )
                shares |= zip(names, found, strict=True)
            return shares

        return self._summarise(evaluate)

    def check_outcome(self, *, seed: int = 0) -> pd.DataFrame:
        """Posterior predictive checks. A `p_value` near 0 or 1 marks what the model gets wrong.

        Censored or misread outcomes are completed by draws, and times are taken on the log scale.
        """
        self._refuse_spells()
        rows, draws = self._rows_to_check()
        observed = self._over_rows((predictive.completed,), draws, seed, rows=rows)
        replicated = self._over_rows((predictive.replicated,), draws, seed + 1, rows=rows)
        if (outcome := self._encoded.structure.outcome).labels:
            observed, replicated = (outcome.scores[x.astype(int)] for x in (observed, replicated))
        return _compare(observed, replicated, list(_STATISTICS), self.level)

    def _exposure_residuals(self, seed: int) -> dict[str, np.ndarray]:
        layout = self._encoded.layout
        names = [layout.formula.measured[j].name for j in layout.structure.exposure.modelled]
        if not names:
            raise InputError("This fit has no exposure model to check.")
        rows, draws = self._rows_to_check()
        draws = min(draws, self._affordable // len(names))
        residuals = np.moveaxis(
            self._over_rows((predictive.exposure_residuals,), draws, seed, rows=rows), 2, 0
        )
        return {
            name: own[..., ~np.isnan(own[0, 0])] for name, own in zip(names, residuals, strict=True)
        }

    def check_exposure(self, *, seed: int = 0) -> pd.DataFrame:
        """Whether true values look Gaussian given the covariates, read as `check_outcome` is."""
        normal, shape = np.random.default_rng(seed).standard_normal, ["skewness", "kurtosis"]
        residuals = self._exposure_residuals(seed)
        tables = {
            name: _compare(own, normal(own.shape), shape, self.level)
            for name, own in residuals.items()
        }
        return pd.concat(tables, names=["term"])

    def _plot_exposure(self) -> "Figure":
        from mismeasure.posterior import plots

        residuals = self._exposure_residuals(0)
        figure, axes = plots.panels(len(residuals), size=(4.2, 4))
        for (name, own), axis in zip(residuals.items(), axes, strict=True):
            normal = ndtri((np.arange(own.shape[-1]) + 0.5) / own.shape[-1])
            axis.plot(normal, np.sort(own).mean(axis=(0, 1)), ".")
            axis.axline((0, 0), slope=1, color="0.5", linewidth=1)
            axis.set(
                xlabel="normal quantile",
                ylabel="residual",
                title=plots.plain(f"Exposure model of {name}"),
            )
        return figure


def _moment(values: np.ndarray, power: int) -> np.ndarray:
    centred = values - values.mean(axis=-1, keepdims=True)
    return np.mean(centred**power, axis=-1) / np.maximum(centred.std(axis=-1), 1e-50) ** power


_STATISTICS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mean": lambda values: values.mean(axis=-1),
    "sd": lambda values: values.std(axis=-1),
    "skewness": lambda values: _moment(values, 3),
    "kurtosis": lambda values: _moment(values, 4) - 3,
    "minimum": lambda values: values.min(axis=-1),
    "maximum": lambda values: values.max(axis=-1),
}


def _compare(
    observed: np.ndarray, replicated: np.ndarray, statistics: list[str], level: float
) -> pd.DataFrame:
    table = {}
    for name in statistics:
        own, new = _STATISTICS[name](observed), _STATISTICS[name](replicated)
        lower, upper = np.quantile(new, [(1 - level) / 2, (1 + level) / 2])
        p_value = np.mean((new > own) + 0.5 * (new == own))
        table[name] = {"observed": own.mean(), "lower": lower, "upper": upper, "p_value": p_value}
    return pd.DataFrame(table).T.rename_axis("statistic")
