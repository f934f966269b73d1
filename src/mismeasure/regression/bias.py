"""Bias analysis: an estimate across a range of assumed error, and where its conclusion tips."""

import dataclasses
import itertools
import math
import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.optimize import brentq

from mismeasure.engine.batching import progress
from mismeasure.errors import ConvergenceWarning, DataWarning, InputError, warn_of
from mismeasure.posterior.prior_text import as_mapping
from mismeasure.posterior.tables import for_reading, percent, some_numbers, warn_of_failures
from mismeasure.regression.estimators.wald import STATISTICS
from mismeasure.regression.fitting import fit
from mismeasure.regression.results.fit import RegressionFit

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_FITS = 2500
ESS = 4000  # at which the Monte Carlo error of a 95% interval's end is about 0.04 SD
NEAR_ENOUGH = {True: 0.01, False: 1e-5}  # an end to the null, in SDs, by whether it is sampled
Assumed = dict[str, float]
Row = dict[str, Any]


@dataclasses.dataclass(frozen=True, repr=False)
class BiasAnalysis:
    """What `bias_analysis` found.

    Attributes:
        table: A row for each assumed value, or pair of them, with its fit's `status`. One that is
            refuted, impossible or otherwise flagged has no figures.
        tipping: A row for each value of the first key at which an end of the interval is the null.
            `includes_null` says whether the interval includes it beyond that value.
        ratio: What the exponential of the parameter is, if anything.
    """

    table: pd.DataFrame
    tipping: pd.DataFrame
    keys: list[str]
    parameter: str
    null: float
    level: float
    ratio: str | None

    @property
    def tipping_point(self) -> float | None:
        """The first value at which the conclusion tips, or None if it never does."""
        if len(self.keys) > 1:
            raise InputError(f"There is one for each value of {self.keys[1]}: see `tipping`.")
        return next(iter(self.tipping[self.keys[0]]), None)

    def _lines(self) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
        """The table and tipping points at each value of the second key, with its label."""
        if len(self.keys) == 1:
            yield "", self.table, self.tipping
        for key in self.keys[1:]:
            for value, own in self.table.groupby(key, sort=False):
                yield f"{key} = {value:g}", own, self.tipping[self.tipping[key] == value]

    def _conclusion(self, table: pd.DataFrame, tipping: pd.DataFrame) -> str:
        key, sound = self.keys[0], table[table["status"] == "ok"]
        if sound.empty:
            return "No value gives a sound fit."
        first, last = sound.iloc[0], sound.iloc[-1]
        holds = "includes" if first["lower"] <= self.null <= first["upper"] else "excludes"
        text = f"The {percent(self.level)} interval {holds} {self.null:g}"
        if tipping.empty:
            return f"{text} from {key} = {first[key]:g} to {last[key]:g}: it does not tip there."
        tips = [
            "where a fit is flagged" if math.isnan(value) else f"at {value:.4g}"
            for value in tipping[key]
        ]
        return f"{text} at {key} = {first[key]:g}, and tips {' and '.join(tips)}."

    def __repr__(self) -> str:
        shown = self.table[self.keys].map("{:g}".format)
        shown = shown.join(for_reading(self.table[list(STATISTICS)]))
        notes = {"status": self.table["status"].str.replace(":.*", "", regex=True)}
        notes |= {name: self.table[name] for name in ("widened", "notes") if any(self.table[name])}
        lines = [
            f"{label}{': ' * bool(label)}{self._conclusion(*own)}" for label, *own in self._lines()
        ]
        heading = f"{self.parameter}, by assumed {' and '.join(self.keys)}"
        return "\n\n".join(
            [heading, shown.assign(**notes).to_string(index=False), "\n".join(lines)]
        )

    def plot(self) -> "Figure":
        """The estimate and its band, with each tipping point. Ratios are on a log axis."""
        from mismeasure.posterior import plots

        def shown(values: pd.DataFrame | float) -> Any:
            with np.errstate(over="ignore"):
                return np.exp(values) if self.ratio else values

        (figure, axis), key, null = plots.single(), self.keys[0], shown(self.null)
        for place, (label, table, tipping) in enumerate(self._lines()):
            colour, sound, tips = f"C{place}", table["status"] == "ok", tipping[key].dropna()
            known = pd.concat([table, tipping.dropna()]).sort_values(key)
            plots.band(
                axis, known[key], shown(known[list(STATISTICS)]), label or "estimate", colour, ".-"
            )
            axis.plot(tips, np.full(len(tips), null), "D", color=colour, mec="black")
            for tip in tips if not label else ():
                axis.axvline(tip, color="black", ls=":", lw=1, label=f"tips at {tip:.3g}")
            if not sound.all():
                height, style = np.full(sum(~sound), 0.03 * (place + 1)), {"color": colour}
                transform = axis.get_xaxis_transform()
                axis.plot(table[key][~sound], height, "x", transform=transform, **style)
        if (self.table["status"] != "ok").any():
            axis.plot([], [], "x", color="0.3", label="refuted, impossible or not converged")
        axis.axhline(null, color="0.4", linewidth=1, zorder=0)
        if self.ratio:
            plots.ratio_scale(axis, "y")
        quantity = f"{self.ratio} for {self.parameter}" if self.ratio else self.parameter
        axis.set_xlabel(plots.plain(f"assumed {key}"))
        axis.set_ylabel(plots.plain(f"{quantity} ({percent(self.level)} band)"))
        plots.legend(axis, title="no tipping point" if self.tipping.empty else None)
        return figure


def bias_analysis(
    formula: str,
    data: object,
    *,
    vary: Mapping[str, Sequence[float]],
    parameter: str | None = None,
    null: float = 0.0,
    **arguments: Any,
) -> BiasAnalysis:
    """Fit at each assumed size of error, and find where the interval reaches the null.

    Args:
        formula: As for `fit`, leaving out the sizes that are varied.
        data: As for `fit`.
        vary: Values for one or two keys that `priors` can fix, such as
            `{"sensitivity[w]": [1, 0.9, 0.8]}`. Every pair of values is fitted.
        parameter: By default, the only coefficient, or that of the first mismeasured term.
        null: On the parameter's own scale, so 0 is a ratio of 1.
        arguments: `fit`'s. `ess` is 4,000 by default, and every fit has the same seed.
    """
    grids = _checked_grids(vary)
    if not (isinstance(null, numbers.Real) and math.isfinite(null)):
        raise InputError(f"`null` must be a number, not {null!r}.")
    refits, rows = _Refits(formula, data, arguments, grids, parameter), []
    combinations = list(itertools.product(*reversed(grids.values())))
    with progress(len(combinations), "fits") as bar:
        for values in combinations:
            rows.append(refits.at(dict(zip(grids, reversed(values), strict=True))))
            bar.update()
    if not (example := refits.example):  # so the fault is not in any one value
        raise refits.refusals[0]
    warn_of(refits.shared_notes)
    warn_of_failures(row["status"] for row in rows)
    length, tolerance = len(next(iter(grids.values()))), NEAR_ENOUGH[bool(example.draws)]
    tips = [
        tip
        for first in range(0, len(rows), length)
        for tip in _tips(rows[first : first + length], list(grids), refits.at, null, tolerance)
    ]
    notes = [" ".join(n for n in row["notes"] if n not in refits.shared_notes) for row in rows]
    figures, effects = [*grids, *STATISTICS], example._effects
    tipping = pd.DataFrame(tips, columns=[*figures, "includes_null"])
    return BiasAnalysis(
        table=pd.DataFrame(rows).assign(notes=notes),
        tipping=tipping.astype(dict.fromkeys(figures, float)),
        keys=list(grids),
        parameter=str(refits.parameter),
        null=float(null),
        level=example.level,
        ratio=effects.ratio if refits.parameter in effects.table.index else None,
    )


@dataclasses.dataclass
class _Refits:
    """One model at any assumed values. They are data to it, so it is compiled once."""

    formula: str
    data: object
    arguments: dict[str, Any]
    grids: dict[str, list[float]]
    parameter: str | None
    example: RegressionFit | None = None
    shared_notes: list[str] = dataclasses.field(default_factory=list)
    refusals: list[InputError] = dataclasses.field(default_factory=list)

    def at(self, values: Assumed) -> Row:
        fixed = {key: _inside(key, value, self.grids[key]) for key, value in values.items()}
        priors = {**as_mapping(self.arguments.get("priors")), **fixed}
        row: Row = values | dict.fromkeys(STATISTICS, np.nan)
        try:
            with warnings.catch_warnings():
                for category in (ConvergenceWarning, DataWarning):
                    warnings.simplefilter("ignore", category)
                own = fit(
                    self.formula, self.data, **{"ess": ESS, **self.arguments, "priors": priors}
                )
        except InputError as refusal:
            self.refusals.append(refusal)
            return row | {"status": f"impossible: {refusal}", "widened": "", "notes": []}
        summary = own.summary()
        if not self.example:
            self.example, self.shared_notes = own, own.notes
            names, coefficients = own._encoded.layout.formula.latent_names, own._effects.table.index
            usual = [*coefficients] if len(coefficients) == 1 else names
            self.parameter = self.parameter or next(iter(usual), None)
            if self.parameter not in summary.index:
                raise InputError(f"Give parameter= one of: {', '.join(summary.index)}.")
        self.shared_notes = [note for note in self.shared_notes if note in own.notes]
        if own.converged:
            row |= summary.reindex([self.parameter])[list(STATISTICS)].iloc[0].to_dict()
        return row | {"status": own.status, "widened": own.widened, "notes": own.notes}


def _checked_grids(vary: Mapping[str, Sequence[float]]) -> dict[str, list[float]]:
    """Each key's distinct values, in order from the end at which the user's list begins."""
    if not (isinstance(vary, Mapping) and 1 <= len(vary) <= 2):
        raise InputError(
            "`vary` must have one or two keys, as in {'error_sd[w]': [0.2, 0.4, 0.6]}."
        )
    grids = {}
    for key, given in vary.items():
        values = some_numbers(f"vary[{key!r}]", given)
        grids[key] = sorted(set(values.tolist()), reverse=bool(values[0] > values[-1]))
    if len(next(iter(grids.values()))) < 2:
        raise InputError(
            f"Give two or more values for {next(iter(vary))}, the first key of `vary`."
        )
    if (count := math.prod(map(len, grids.values()))) > MOST_FITS:
        raise InputError(f"`vary` asks for {count:,} fits, and the limit is {MOST_FITS:,}.")
    return grids


def _inside(key: str, value: float, grid: Sequence[float]) -> float:
    """No error at all is the natural start of a range, and is fitted as its limit."""
    if value == 0 and str(key).startswith(("error_sd[", "error_var[")):
        return 1e-6 * max(grid)
    if value == 1 and str(key).startswith("reliability["):
        return 1 - 1e-9
    return value


class _FlaggedError(Exception):
    """A search for a tipping point met a fit that cannot be used."""


def _tips(
    rows: Sequence[Row],
    keys: Sequence[str],
    fit_at: Callable[[Assumed], Row],
    null: float,
    tolerance: float,
) -> Iterator[Row]:
    """Where an end of the interval crosses the null between neighbouring sound fits, in order."""
    key, others = keys[0], {name: rows[0][name] for name in keys[1:]}
    fits = {row[key]: row for row in rows}

    def gap(value: float, end: str) -> float:
        row = fits[value] = fits.get(value) or fit_at({key: value} | others)
        if row["status"] != "ok":
            raise _FlaggedError
        return 0.0 if abs(row[end] - null) < tolerance * row["sd"] else row[end] - null

    for before, after in itertools.pairwise(row for row in rows if row["status"] == "ok"):
        # From above the null, the lower end gets there first.
        for end in ("lower", "upper") if before["lower"] > null else ("upper", "lower"):
            if (before[end] > null) != (after[end] > null):
                try:
                    value = brentq(
                        gap, before[key], after[key], (end,), 1e-4 * abs(after[key] - before[key])
                    )
                    tip = fits[value]
                except _FlaggedError:
                    tip = others
                yield tip | {"includes_null": (after[end] > null) == (end == "upper")}
