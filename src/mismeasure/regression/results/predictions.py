"""Predictions for new rows: in a known group, in a new one, or in the population."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from mismeasure.errors import InputError
from mismeasure.posterior.settings import flag, one_of
from mismeasure.regression import predictive
from mismeasure.regression.dataset import Rows
from mismeasure.regression.estimators.base import Estimator
from mismeasure.regression.estimators.wald import STATISTICS
from mismeasure.regression.formula.encoded import Encoded
from mismeasure.regression.formula.new_rows import NewRows, read_new_rows
from mismeasure.regression.latent import Truth
from mismeasure.regression.random_effects import ROOT
from mismeasure.regression.results.draws import NORMAL_DRAWS, Draws, some_rows
from mismeasure.regression.results.steps import StepBaseline
from mismeasure.regression.structure import Structure

if TYPE_CHECKING:
    from mismeasure.regression.results.fit import RegressionFit

GROUPS = ("known", "new", "population")


class Predictions:
    """Part of a regression's fit."""

    _encoded: Encoded
    _draws: Draws
    _estimator: Estimator
    _baseline: StepBaseline
    groups: pd.Index
    _refit: Callable[[str], "RegressionFit"]
    _draw_groups: Callable[..., tuple[Draws, Truth]]

    def predict(
        self,
        new_data: object,
        *,
        given: str | None = None,
        group: str | None = None,
        by_category: bool = False,
    ) -> pd.DataFrame:
        """Each new row's mean true outcome (for times, the median), with an interval for it.

        Args:
            new_data: A row with a missing value gets NaN.
            given: With "readings" the rows hold readings, as the fitted data did, and the true
                values are integrated over. With "truth" a column named as each `me` or `mc` term
                holds its true value. The default is readings if there are any.
            group: With random effects. "known" uses those of the group that each row names, and
                takes any other label as new. "population" averages over them. "new" has that
                estimate, and an interval that one new group's own mean lies in. The default is
                "known" if the rows name their groups, and else "population".
            by_category: For an ordinal outcome, give each category's chance.
        """
        structure, effects = self._encoded.structure, self._encoded.layout.formula.effects
        if given not in (None, "readings", "truth"):
            raise InputError(f"given={given!r} must be 'readings' or 'truth'.")
        if group is not None and one_of("group", group, GROUPS) and not effects:
            raise InputError("This fit has no random effects. Leave out group=.")
        outcome, as_recorded = structure.outcome, not self._estimator.models_error
        if flag("by_category", by_category) and not outcome.labels:
            raise InputError("by_category= is for the ordinal family.")
        grouping = effects.grouping if effects and group in (None, "known") else None
        new = read_new_rows(self._encoded, new_data, given, as_recorded, grouping)
        if not self._estimator.models_truth and new.structure.exact() != new.structure:
            # SIMEX has no model of the true values, and from readings the naive fit predicts well.
            naive = self._refit("naive")
            return naive.predict(new_data, given="readings", group=group, by_category=by_category)
        if group == "known" and new.groups is None:
            raise InputError(f"For group='known', the new data need the column {grouping!r}.")

        function = predictive.chances if by_category else predictive.prediction
        categories = outcome.labels if by_category else (None,)
        found = np.full((len(new.rows.used), len(categories), len(STATISTICS)), np.nan)
        for places, own in self._predictions(function, new, group):
            found[places] = own
        table = np.full((len(new.complete), *found.shape[1:]), np.nan)
        table[new.complete], index = found, new.labels.index
        if by_category:
            index = pd.MultiIndex.from_product([index, categories], names=[index.name, "category"])
        return pd.DataFrame(table.reshape(len(index), -1), index, list(STATISTICS))

    def _predictions(
        self, function: Callable, new: NewRows, group: str | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some of the rows' places, with their (row, category, statistic)."""
        structure, rows, draws = new.structure, new.rows, self._draws.thinned(NORMAL_DRAWS)
        everyone = np.arange(len(rows.used))
        if structure.outcome.is_partial:
            yield from self._medians_from_steps(structure, rows)
        elif new.groups is None and group != "new":
            yield everyone, _summarised(draws, draws.by_rows((function,), structure, rows))
        else:
            number = np.full(len(everyone), -1)
            if new.groups is not None:
                number = _numbers_of(new.groups, self.groups)
            if len(places := everyone[number >= 0]):
                own = some_rows(rows._replace(leader=number), places)
                yield places, self._in_known_groups(function, structure, own)
            if len(places := everyone[number < 0]):
                yield places, _in_a_new_group(draws, function, structure, some_rows(rows, places))

    def _in_known_groups(self, function: Callable, structure: Structure, rows: Rows) -> np.ndarray:
        """From readings, a person's true value is drawn with their effects, given their data."""
        draws, drawn = self._draw_groups()
        if structure == structure.exact():
            drawn = Truth([], [], drawn.effects)
        found = draws.by_rows((predictive.in_groups, function), structure, rows, by_draw=(drawn,))
        if drawn.latents or drawn.state:  # of which an estimate has only a draw
            draws = dataclasses.replace(draws, estimate=None)
        return _summarised(draws, found)

    def _medians_from_steps(
        self, structure: Structure, rows: Rows
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        baseline, first = self._baseline, 0
        strata = (
            np.zeros(len(rows.used), int)
            if rows.response.stratum is None
            else rows.response.stratum
        )
        for eta in baseline.draws.by_rows((predictive.mean_predictor,), structure, rows):
            own = strata[first : first + eta.shape[1]]
            for stratum in np.unique(own):
                medians = baseline.quantile(stratum, eta[:, own == stratum], np.array(0.5))
                table = baseline.summarise(medians)
                yield first + np.flatnonzero(own == stratum), table.to_numpy()[:, None]
            first += eta.shape[1]


def _numbers_of(labels: pd.Series, groups: pd.Index) -> np.ndarray:
    """−1 for a label that is not among them. A number is the same as its text."""

    def texts(cells: pd.Index) -> pd.Index:
        return cells.astype(str).str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)

    exact = groups.astype(object).get_indexer(cells := pd.Index(labels.astype(object)))
    return exact if (exact >= 0).any() else texts(groups).get_indexer(texts(cells))


def _summarised(draws: Draws, stretches: Iterator[np.ndarray]) -> np.ndarray:
    def summarise(found: np.ndarray) -> np.ndarray:
        table = draws.summarise(np.moveaxis(found, -1, 1).reshape(len(found), -1))
        return table.to_numpy().reshape(found.shape[-1], -1, table.shape[1])

    return np.concatenate(list(map(summarise, stretches)))


def _in_a_new_group(
    draws: Draws, function: Callable, structure: Structure, rows: Rows
) -> np.ndarray:
    assert structure.effects is not None
    size, vectors = structure.effects.size, draws.flat()
    with jax.enable_x64(True):
        unpack = functools.partial(draws.priors.unpack, structure.slots)
        roots = np.asarray(jax.vmap(unpack)(jnp.asarray(vectors))[ROOT]).reshape(-1, size, size)
    drawn = Truth([], [], roots @ np.random.default_rng(1).standard_normal((len(roots), size, 1)))
    own = rows._replace(leader=np.zeros(len(rows.used), int))
    found = _summarised(
        draws, draws.by_rows((predictive.in_groups, function), structure, own, by_draw=(drawn,))
    )
    found[..., 0] = _summarised(draws, draws.by_rows((function,), structure, rows))[..., 0]
    return found
