"""Standardisation: the mean outcome over the fitted rows, were some variables set to given values.

A true value that is not set stays the row's own, so its distribution is the one given the row's
readings and its covariates as they were recorded. Random effects are averaged over. Rows count
by their counts, weights and trials, and a person whose follow-up is split counts as at its start.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from mismeasure.errors import InputError
from mismeasure.posterior.parameters import Values
from mismeasure.posterior.tables import some_numbers
from mismeasure.regression import latent, likelihood
from mismeasure.regression.dataset import Rows
from mismeasure.regression.estimators.base import Estimator
from mismeasure.regression.formula.encoded import Encoded
from mismeasure.regression.formula.new_rows import read_new_rows
from mismeasure.regression.likelihood import Component
from mismeasure.regression.results.draws import (
    NORMAL_DRAWS,
    ROWS_AT_ONCE,
    Draws,
    some_rows,
    with_true_values,
)
from mismeasure.regression.results.groups import spells_of
from mismeasure.regression.results.steps import StepBaseline
from mismeasure.regression.structure import Coefficient, Structure
from mismeasure.tables.cells import YES_NO

Setting = Mapping[str, object]
LEAST_ANCHORS = 63  # draws at which every row of a large data set is evaluated


class Population(NamedTuple):
    """The fitted rows under one setting."""

    structure: Structure
    rows: Rows
    fitted: Structure | None = None  # if the error depends on the outcome, and so needs its model


class Contrasts:
    """Part of a regression's fit."""

    _encoded: Encoded
    _draws: Draws
    _estimator: Estimator
    _baseline: StepBaseline

    def contrast(
        self, group: Setting, against: Setting, horizon: float | None = None
    ) -> pd.DataFrame:
        """The mean outcome were every fitted row set to `group`, and to `against`, compared.

        A setting gives true values of `me` and `mc` terms, or covariates, as in
        `contrast({"sbp": 140}, {"sbp": 120})`. What it leaves out stays as each row has it, so `{}`
        is the rows as they are. For times, the outcome is having the event by `horizon`.

        Returns:
            The rows `group`, `against`, `difference` and `ratio`. The intervals take the fitted
            rows as given. For Bayes the ratio is a posterior median, and the others are means.
        """
        limit, frame = self._horizon(horizon), self._as_fitted()
        populations = [_population(self._encoded, frame, each) for each in (group, against)]
        draws, exact = self._draws.thinned(NORMAL_DRAWS), self._encoded.structure.exact()
        levels = None
        if exact.outcome.is_partial:
            draws, levels = self._baseline.draws, self._log_cumulatives(populations, limit)
        elif not self._estimator.models_truth and any(x.structure != exact for x in populations):
            draws = with_true_values(draws, self._encoded, self._estimator)
        weights = _weights(self._encoded)
        first, second = (_average(draws, each, weights, limit, levels) for each in populations)
        with np.errstate(all="ignore"):
            ratio = first / second
            table = draws.summarise(np.column_stack([first, second, first - second, ratio]))
        table.index = pd.Index(["group", "against", "difference", "ratio"], name="measure")
        if draws.estimate is None:
            table.loc["ratio", "estimate"] = np.median(ratio)
        if table["lower"]["against"] < 0 < table["upper"]["against"]:  # as in Fieller's theorem
            table.loc["ratio", ["sd", "lower", "upper"]] = [np.inf, -np.inf, np.inf]
        return table

    def _horizon(self, horizon: object) -> float | None:
        outcome, left = self._encoded.structure.outcome, self._encoded.layout.formula.outcome
        if horizon is None:
            if left.kind == "Surv" or (left.kind == "Interval" and outcome.is_positive):
                raise InputError("For times, give horizon=: the risks by then are compared.")
            return None
        try:
            outcome.times()
        except InputError:
            raise InputError(
                f"The {outcome.name} family has no times. Leave out horizon=."
            ) from None
        limits = some_numbers("horizon", horizon)
        if len(limits) > 1 or np.isinf(limits[0]) or (outcome.is_positive and limits[0] <= 0):
            raise InputError(f"`horizon` must be one finite time after 0, not {horizon!r}.")
        return float(limits[0])

    def _as_fitted(self) -> pd.DataFrame:
        """The rows used. If the method ignores error, their readings stand for true values."""
        encoded, whole = self._encoded, self._encoded.whole
        formula, used, frame = encoded.layout.formula, whole.rows.used, encoded.covariates.copy()
        for name in {name for each in formula.offsets for name in each.columns}.difference(frame):
            frame[name] = encoded.table.columns[name].to_numpy()[encoded.positions[used]]
        if not self._estimator.models_error:
            for part, own in zip(encoded.structure.latent, whole.replicates, strict=False):
                frame[formula.latent_names[part.term]] = part.true_value(own.recorded[used])
            for term, (reading, *_) in zip(formula.discrete, whole.rows.categories, strict=True):
                if term.is_covariate:
                    frame[term.name] = term.value(reading[used].astype(int))
        return frame

    def _log_cumulatives(self, populations: list[Population], horizon: float | None) -> np.ndarray:
        """(draw, stratum): the step baseline by the horizon, in the strata that rows are in."""
        baseline, names = self._baseline, self._encoded.layout.labels.strata
        levels = np.zeros((len(baseline.draws.flat()), len(baseline.strata)))
        strata = [each.rows.response.stratum for each in populations] if names else [0]
        for stratum in np.unique(strata):
            levels[:, stratum] = baseline.log_cumulative(stratum, np.array([horizon]))[:, 0]
            if np.isnan(levels[0, stratum]):
                where = f" in the stratum {names[stratum]}" if names else ""
                raise InputError(
                    f"Follow-up{where} ends at {np.exp(baseline.strata[stratum].end):.6g}, so "
                    "nothing shows the risk by that horizon. Give an earlier one."
                )
        return levels


def _weights(encoded: Encoded) -> np.ndarray:
    """Of the rows used."""
    rows = encoded.whole.rows
    trials = 1.0 if rows.response.trials is None else rows.response.trials
    return (rows.mass * trials)[rows.used] * spells_of(encoded)[0]


def checked_setting(encoded: Encoded, setting: Setting) -> dict[str, object]:
    formula = encoded.layout.formula
    known = [*formula.latent_names, *formula.covariates]
    known += [name for each in formula.offsets for name in each.columns]
    if not isinstance(setting, Mapping):
        raise InputError(f"A setting must be a dict, such as {{'age': 50}}, not {setting!r}.")
    for name, value in setting.items():
        if name not in known:
            raise InputError(f"The model has no variable {name!r}. It has: {', '.join(known)}.")
        if not pd.api.types.is_scalar(value) or pd.isna(value):  # type: ignore[call-overload]
            raise InputError(f"Set {name!r} to one number or category, not {value!r}.")
        is_binary = any(term.name == name and not term.labels for term in formula.discrete)
        if is_binary and value not in (0, 1) and str(value).lower() not in YES_NO:
            raise InputError(f"{name!r} is binary. Set it to 0 or 1, not {value!r}.")
    return dict(setting)


def exact_rows(encoded: Encoded, frame: pd.DataFrame, setting: Setting) -> Rows:
    """The outcome's design for rows that hold true values, once `setting` is put in."""
    complaint = (
        f"The model cannot be worked out at that {', '.join(setting)}. Set it nearer the data."
    )
    for part in encoded.structure.latent:
        value = setting.get(name := encoded.layout.formula.latent_names[part.term], 1.0)
        if not np.isfinite(part.latent(some_numbers(name, value))).all():
            raise InputError(complaint)
    new = read_new_rows(encoded, frame.assign(**setting), "truth")  # type: ignore[arg-type]
    if not (new.complete.all() and np.isfinite(new.rows.columns).all()):
        raise InputError(complaint)
    return new.rows


def _population(encoded: Encoded, frame: pd.DataFrame, setting: Setting) -> Population:
    """The set design goes under the recorded columns, which the true values' model still reads."""
    setting, structure = checked_setting(encoded, setting), encoded.structure
    names, whole = encoded.layout.formula.latent_names, encoded.whole.rows
    unset = [name for name in names if name not in {*setting, *frame}]
    frame = frame.assign(**dict.fromkeys(unset, 1.0))  # which leaves what each one multiplies
    frame = frame.assign(
        **{t.name: t.value(0) for t in encoded.layout.formula.discrete if t.name in unset}
    )
    new = exact_rows(encoded, frame, setting)
    if not unset:
        return Population(structure.exact(), new)

    own = some_rows(latent.on_every_row(structure, whole), np.flatnonzero(whole.used))
    design, categories = new.columns, own.categories
    changes = own.changes
    if changes is not None:
        terms = [term for term in encoded.layout.formula.discrete if term.is_covariate]
        designs = []
        for state in itertools.product(*(range(len(term.categories)) for term in terms)):
            held = {
                t.name: t.value(k) for t, k in zip(terms, state, strict=True) if t.name in unset
            }
            designs.append(exact_rows(encoded, frame.assign(**held), setting).columns)
        design, changes = designs[0], np.hstack([changes, np.array(designs[1:]) - designs[0]])

    def moved(place: int, each: Coefficient) -> Coefficient:
        """Whatever is set, or is free of error, is in the new design's column."""
        left = [j for j in (each.term, each.other) if j is not None and names[j] in unset]
        if left and each.column is None and len(left) == len(each.terms):
            return each
        term, other, *_ = [*left, None, None]
        return Coefficient(place, term, other=other)

    coefficients = (moved(*pair) for pair in enumerate(structure.coefficients, len(own.columns)))
    changed = dataclasses.replace(structure, coefficients=tuple(coefficients), is_shared=False)
    rows = new._replace(
        columns=np.vstack([own.columns, design]),
        readings=own.readings,
        categories=categories,
        changes=changes,
        curves=own.curves if changed.has_curves else None,
    )
    if not structure.is_differential:
        return Population(changed, rows)
    pairs = (own.offset, new.offset), (own.response.stratum, new.response.stratum)
    is_moved = not all(np.array_equal(*pair) for pair in pairs)
    if len(structure.measurements) > 1 or structure.effects or is_moved:
        raise InputError(
            "With an error that depends on the outcome, and a second me() term, random effects, or "
            f"a set offset or stratum, each setting must give every true value. Add "
            f"{', '.join(unset)}."
        )
    return Population(changed, rows._replace(response=own.response, curves=own.curves), structure)


def _average(
    draws: Draws,
    population: Population,
    weights: np.ndarray,
    horizon: float | None,
    levels: np.ndarray | None,
) -> np.ndarray:
    """The weighted mean over the rows, for each of `draws.flat()` and any step baseline's `levels`.

    Many rows make the posterior narrow. A sample of them is then taken at every draw, and what it
    misses is a linear function of the parameters, fitted at a few draws that take every row.
    """
    (structure, rows, fitted), vectors = population, draws.flat()
    given = () if horizon is None else (np.float64(horizon),)

    def mean(chosen: np.ndarray, places: np.ndarray) -> np.ndarray:
        some = dataclasses.replace(draws, vectors=vectors[None, chosen], estimate=None)
        by_draw = () if levels is None else (levels[chosen],)
        own, total = weights[places] / weights[places].sum(), np.zeros(len(chosen))
        for each in some.by_rows(
            (_outcome, fitted), structure, some_rows(rows, places), given=given, by_draw=by_draw
        ):
            total, own = total + each @ own[: each.shape[1]], own[each.shape[1] :]
        return total

    every, places = np.arange(len(vectors)), np.flatnonzero(weights)
    steps = (
        vectors if levels is None else np.hstack([vectors, np.where(levels > -np.inf, levels, 0)])
    )
    needed = max(LEAST_ANCHORS, 4 * steps.shape[1])
    if len(places) <= 2 * ROWS_AT_ONCE or 2 * needed > len(vectors):
        return mean(every, places)
    rng = np.random.default_rng(0)
    rough = mean(every, np.sort(rng.choice(places, ROWS_AT_ONCE, replace=False)))
    anchors = np.append(0, 1 + rng.choice(len(vectors) - 1, needed, replace=False))
    missed = mean(anchors, places) - rough[anchors]
    steps = (steps - steps[0]) / (steps.std(axis=0) + 1e-300)
    slopes = np.linalg.pinv(np.insert(steps[anchors], 0, 1, axis=1)) @ missed
    return rough + steps @ slopes[1:] + (slopes[0] if draws.estimate is None else missed[0])


def _outcome(
    fitted: Structure | None,
    structure: Structure,
    values: Values,
    rows: Rows,
    key: Array,
    horizon: Array | None = None,
    levels: Array | None = None,
) -> Array:
    """Each row's mean outcome, or its risk by the horizon."""
    outcome, stratum = structure.outcome, rows.response.stratum
    expect = functools.partial(latent.expected_over_predictor, structure, values, rows)
    if fitted:
        expect = functools.partial(_expected_given_outcome, fitted, structure, values, rows)
    if levels is not None:
        level = levels[0 if stratum is None else stratum]
        return expect(lambda eta: -jnp.expm1(-jnp.exp(level + eta)))
    if horizon is not None:
        return 1 - expect(lambda eta: outcome.times(stratum).survival(values, eta, horizon))
    if outcome.is_positive:  # whose prediction is a median
        return expect(lambda eta: outcome.times(stratum).mean(values, eta, jnp.asarray(np.inf)))
    return outcome.predict(values, expect)


def _expected_given_outcome(
    fitted: Structure,
    structure: Structure,
    values: Values,
    rows: Rows,
    function: Callable[[Array], Array],
) -> Array:
    """E(function(η) given the row's readings and outcome), for at most one `me` term."""

    def at_nodes(component: Component) -> list[Array]:
        own = component.rows
        along, moved = (
            likelihood.predictor(each, values, component) for each in (fitted, structure)
        )
        nodes, terms = likelihood.weighted_nodes(fitted, latent.FINE_RULE, True, values, own, along)
        own = own if structure.has_curves else own._replace(curves=None)
        eta = likelihood.predictor_at(structure, values, own, moved, nodes)
        return jnp.broadcast_arrays(component.log_weight + terms, function(eta))

    logs, found = likelihood.over_components(fitted, values, rows, at_nodes)
    return jnp.sum(jax.nn.softmax(logs, axis=(0, 1)) * found, axis=(0, 1))
