"""Standardisation: the mean outcome over the fitted rows, were some variables set to given values.

A true value that is not set stays the row's own, so its distribution is the one given the row's
readings and its covariates as they were recorded.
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

from mismeasure.engine.base import Status
from mismeasure.engine.batching import keys_for
from mismeasure.errors import InputError
from mismeasure.posterior.parameters import Values
from mismeasure.posterior.tables import some_numbers
from mismeasure.regression import latent, likelihood
from mismeasure.regression.dataset import Rows
from mismeasure.regression.estimators.base import Estimator
from mismeasure.regression.estimators.maximum_likelihood import MaximumLikelihood
from mismeasure.regression.formula.encoded import Encoded
from mismeasure.regression.formula.new_rows import read_new_rows
from mismeasure.regression.formula.padding import at_rows
from mismeasure.regression.likelihood import Component
from mismeasure.regression.results.draws import NORMAL_DRAWS, ROWS_AT_ONCE, Draws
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
        if not self._estimator.models_truth and any(
            each.structure != exact for each in populations
        ):
            draws = self._with_true_values(draws)
        first, second = (_average(draws, each, limit) for each in populations)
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

    def _with_true_values(self, draws: Draws) -> Draws:
        """SIMEX has no model of the true values, so it borrows that of maximum likelihood."""
        structure, [batch] = self._encoded.structure, self._encoded.batches
        estimator = MaximumLikelihood(self._estimator.run)
        point = estimator.estimate(structure, batch.datasets, keys_for(0, [0])).point
        if point is None or point.status[0] != Status.OK:
            raise InputError("Set every me() and mc() term in both settings, or use bayes.")
        size = sum(len(draws.priors.limits[slot].free) for slot in structure.outcome_slots)
        vectors = np.tile(point.estimate[0], (len(draws.flat()), 1))
        vectors[:, :size] = draws.flat()[:, :size]
        return dataclasses.replace(draws, vectors=vectors[None, 1:], estimate=vectors[0])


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

    own = _at(whole, np.flatnonzero(whole.used))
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
        if each.term is None or names[each.term] not in unset:
            return Coefficient(place)
        return each if each.column is None else each._replace(column=place)

    coefficients = (moved(*pair) for pair in enumerate(structure.coefficients, len(own.columns)))
    changed = dataclasses.replace(structure, coefficients=tuple(coefficients))
    rows = new._replace(
        columns=np.vstack([own.columns, design]),
        readings=own.readings,
        categories=categories,
        changes=changes,
        curves=own.curves if changed.has_curves else None,
    )
    if not structure.is_differential:
        return Population(changed, rows)
    if len(structure.measurements) > 1 or not np.array_equal(own.offset, new.offset):
        raise InputError(
            "With an error that depends on the outcome, and a second me() term or a set offset, "
            f"each setting must give every true value. Add {', '.join(unset)}."
        )
    return Population(changed, rows._replace(response=own.response, curves=own.curves), structure)


def _at(rows: Rows, index: np.ndarray) -> Rows:
    return at_rows(rows._replace(curves=None), index)._replace(curves=rows.curves)


def _average(draws: Draws, population: Population, horizon: float | None) -> np.ndarray:
    """The mean over the rows, for each of `draws.flat()`.

    Many rows make the posterior narrow. A sample of them is then taken at every draw, and what it
    misses is a linear function of the parameters, fitted at a few draws that take every row.
    """
    structure, rows, fitted = population
    given = () if horizon is None else (np.float64(horizon),)

    def mean(draws: Draws, rows: Rows) -> np.ndarray:
        stretches = draws.by_rows((_outcome, fitted), structure, rows, given=given)
        return sum(each.sum(axis=-1) for each in stretches) / len(rows.used)  # type: ignore[return-value]

    vectors, count = draws.flat(), len(rows.used)
    needed = max(LEAST_ANCHORS, 4 * vectors.shape[1])
    if count <= 2 * ROWS_AT_ONCE or 2 * needed > len(vectors):
        return mean(draws, rows)
    rng = np.random.default_rng(0)
    rough = mean(draws, _at(rows, np.sort(rng.choice(count, ROWS_AT_ONCE, replace=False))))
    anchors = np.append(0, 1 + rng.choice(len(vectors) - 1, needed, replace=False))
    exact = mean(dataclasses.replace(draws, vectors=vectors[None, anchors], estimate=None), rows)
    missed, steps = exact - rough[anchors], (vectors - vectors[0]) / (vectors.std(axis=0) + 1e-300)
    slopes = np.linalg.pinv(np.insert(steps[anchors], 0, 1, axis=1)) @ missed
    return rough + steps @ slopes[1:] + (slopes[0] if draws.estimate is None else missed[0])


def _outcome(
    fitted: Structure | None,
    structure: Structure,
    values: Values,
    rows: Rows,
    key: Array,
    horizon: Array | None = None,
) -> Array:
    """Each row's mean outcome, or its risk by the horizon."""
    outcome = structure.outcome
    expect = functools.partial(latent.expected_over_predictor, structure, values, rows)
    if fitted:
        expect = functools.partial(_expected_given_outcome, fitted, structure, values, rows)
    if horizon is not None:
        return 1 - expect(lambda eta: outcome.times().survival(values, eta, horizon))
    if outcome.is_positive:  # whose prediction is a median
        return expect(lambda eta: outcome.times().mean(values, eta, jnp.asarray(np.inf)))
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
