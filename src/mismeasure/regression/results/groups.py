"""What a fit with random effects says about each of its groups."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from mismeasure.errors import InputError
from mismeasure.posterior.tables import percent
from mismeasure.regression import predictive, shared_values
from mismeasure.regression.dataset import Rows
from mismeasure.regression.estimators.base import Estimator
from mismeasure.regression.formula.encoded import Encoded
from mismeasure.regression.latent import Truth
from mismeasure.regression.refitting import recorded_design
from mismeasure.regression.results.draws import MOST_CELLS, Draws
from mismeasure.regression.structure import Structure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

EFFECT_DRAWS = 2000
MOST_LINES = 60
MOST_NAMED = 30  # groups on an axis


class Units(NamedTuple):
    """The groups, or the people, that have a row in the fit."""

    labels: pd.Index
    member: np.ndarray  # the number of each used row's
    leaders: np.ndarray  # each one's leading row, among those used

    @classmethod
    def of(cls, encoded: Encoded) -> "Units | None":
        formula, rows = encoded.layout.formula, encoded.whole.rows
        if not (name := formula.effects.grouping if formula.effects else formula.roles.id):
            return None
        codes, labels = encoded.table.factorise(name)
        present, member = np.unique(codes[encoded.positions[rows.used]], return_inverse=True)
        leaders = np.flatnonzero(rows.leads[rows.used])
        return cls(labels[present].rename(name), member, leaders[np.argsort(member[leaders])])


def spells_of(encoded: Encoded) -> tuple[np.ndarray, np.ndarray]:
    """Which of the used rows begin a person's follow-up, and which end it."""
    rows, name = encoded.whole.rows, encoded.layout.formula.roles.id
    if name is None or rows.response.entry is None:
        return (np.ones(rows.used.sum(), bool),) * 2  # type: ignore[return-value]
    person = encoded.table.factorise(name)[0][encoded.positions[rows.used]]
    entries = pd.Series(rows.response.entry[rows.used]).groupby(person)
    return entries.rank("first").to_numpy() == 1, entries.rank("first", False).to_numpy() == 1


class GroupSummaries:
    """Part of a regression's fit."""

    level: float
    _encoded: Encoded
    _draws: Draws
    _estimator: Estimator
    predict: Callable[..., pd.DataFrame]
    _usual_profile: Callable[[int], pd.DataFrame]
    _along: Callable[[str | None, object], tuple[str, np.ndarray, float]]
    _continuous: Callable[[], dict[str, np.ndarray]]
    _predicted: Callable[[], str]

    @functools.cached_property
    def _units(self) -> Units | None:
        return Units.of(self._encoded)

    @property
    def groups(self) -> pd.Index:
        """The labels of the random effects' groups, or else of the people in `id`, sorted."""
        if self._units is None:
            raise InputError("This fit has no groups. Write (1 | id), or give id=.")
        return self._units.labels

    @property
    def _knows_groups(self) -> bool:
        estimator, structure = self._estimator, self._encoded.structure
        return bool(structure.effects) and (estimator.uses_likelihood or not estimator.models_error)

    def _grouped_model(self) -> tuple[Structure, Rows]:
        structure, whole = self._encoded.structure, self._encoded.whole
        if not structure.effects:
            raise InputError("This fit has no random effects. Write (1 | id) in its formula.")
        if not self._knows_groups:
            raise InputError(
                f"method={self._estimator.name!r} has no full model, so it gives no group its own "
                "effects. Use bayes or ml, or predict with group='population' or 'new'."
            )
        if self._estimator.models_error:
            return structure, whole.rows
        return structure.exact(), whole.rows.on_design(recorded_design(structure, whole))

    def _draw_groups(self, most: int = EFFECT_DRAWS, seed: int = 0) -> tuple[Draws, Truth]:
        """Each array is (draw, ..., group), and follows `flat`. An estimate has mean effects."""
        (structure, rows), units = self._grouped_model(), self._units
        assert units
        assert structure.effects
        draws = self._draws.thinned(min(most, MOST_CELLS // len(rows.used) // 2))
        places = np.flatnonzero(rows.used)[units.leaders]
        [found] = draws.by_rows((predictive.unseen,), structure, rows, seed)
        found, size = found[..., places], structure.effects.size
        if draws.estimate is not None:
            [means] = draws.at_estimate().by_rows((shared_values.mean_effects,), structure, rows)
            found[0, -size:] = means[0][:, places]
        shared, count = list(found[:, :-size].swapaxes(0, 1)), len(structure.latent)
        return draws, Truth(shared[:count], shared[count:], found[:, -size:])  # type: ignore[arg-type]

    def _effect_labels(self) -> pd.MultiIndex:
        names = self._encoded.layout.labels.effects
        return pd.MultiIndex.from_product([names, self.groups], names=["effect", self.groups.name])

    def true_effects(self, *, draws: int = 1000, seed: int = 0) -> pd.DataFrame:
        """Draws of the random effects given all the data, with a column per effect and group."""
        chosen, (*_, effects) = self._draw_groups(draws, seed)
        drawn = np.asarray(effects)[chosen.estimate is not None :]
        frame = pd.DataFrame(drawn.reshape(len(drawn), -1), columns=self._effect_labels())
        return frame.rename_axis("draw")

    def random_effects(self, *, seed: int = 0) -> pd.DataFrame:
        """Each effect in each group: its mean given the data, which is its BLUP, and an interval.

        The interval allows for the uncertainty of the parameters.
        """
        draws, (*_, effects) = self._draw_groups(seed=seed)
        drawn = np.asarray(effects)
        return draws.summarise(drawn.reshape(len(drawn), -1)).set_axis(self._effect_labels())

    def _plot_effects(self) -> "Figure":
        from mismeasure.posterior import plots

        table, names = self.random_effects(), self._encoded.layout.labels.effects
        figure, axes = plots.panels(len(names), size=(4.4, 4.6))
        for name, axis in zip(names, axes, strict=True):
            own = table.loc[name].sort_values("estimate")  # type: ignore[call-overload]
            ranks = np.arange(len(own))
            axis.hlines(ranks, own["lower"], own["upper"], alpha=0.4, linewidth=1)
            axis.plot(own["estimate"], ranks, ".")
            axis.axvline(0, color="0.6", linewidth=1, zorder=0)
            named = len(own) * (len(own) <= MOST_NAMED)
            axis.set_yticks(ranks[:named], map(plots.plain, own.index[:named]))
            axis.set_xlabel(plots.plain(f"effect on {name} ({percent(self.level)} interval)"))
        axes[0].set_ylabel(plots.plain(f"{self.groups.name}, in order of effect"))
        return figure

    def _plot_groups(self, term: str | None = None) -> "Figure":
        """Each group's fitted line along `term`: by default that of its slope, or the first."""
        from mismeasure.posterior import plots

        columns, units = self._continuous(), self._units
        assert units
        slopes = [name for name in self._encoded.layout.labels.effects if name in columns]
        term, seen, _ = self._along(term or next(iter(slopes), None), 0)
        shown = np.unique(np.linspace(0, len(units.labels) - 1, MOST_LINES).astype(int))
        spans = pd.Series(seen).groupby(units.member).agg(["min", "max"]).to_numpy()[shown]
        spans[spans[:, 0] == spans[:, 1]] = seen.min(), seen.max()
        grids = np.linspace(spans[:, 0], spans[:, 1], 15, axis=1)
        labels = {str(units.labels.name): units.labels[shown].repeat(grids.shape[1])}
        new = self._usual_profile(grids.size).assign(**{term: grids.ravel()}, **labels)
        lines = self.predict(new, given="truth", group="known")["estimate"].to_numpy()
        grid = np.linspace(seen.min(), seen.max(), 50)
        new = self._usual_profile(len(grid)).assign(**{term: grid})
        figure, axis = plots.single()
        drawn = axis.plot(grids.T, lines.reshape(grids.shape).T, color="0.5", alpha=0.5, lw=0.7)
        some = f", {len(shown)} of {len(units.labels):,}" * (len(shown) < len(units.labels))
        drawn[0].set_label(plots.plain(f"each {units.labels.name}{some}"))
        population = self.predict(new, given="truth", group="population")
        plots.band(axis, grid, population, f"population ({percent(self.level)} band)", "C0")
        is_true = self._estimator.models_error and term in self._encoded.layout.best
        axis.set(
            xlabel=plots.plain("true " * is_true + term), ylabel=plots.plain(self._predicted())
        )
        axis.legend(frameon=False)
        return figure
