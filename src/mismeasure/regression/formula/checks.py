"""Refuse data sets that cannot support their model, saying why. Each check covers a whole batch."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from scipy.special import chdtr, logsumexp

from mismeasure.errors import InputError
from mismeasure.posterior.parameters import Kind, Slot
from mismeasure.posterior.priors import Priors
from mismeasure.regression.formula.design import Layout
from mismeasure.regression.outcomes.families import LocationScale
from mismeasure.regression.preparation import Sample
from mismeasure.regression.structure import ACCURACY
from mismeasure.tables.table import Table

IMPLAUSIBLE = 1e-4  # a chance this small means that the stated error is wrong, not unlucky


def _is_stated(priors: Priors, slot: Slot, index: int, method: str) -> bool:
    """Whether a number, or for Bayes a proper prior, gives this parameter."""
    if priors.limits[slot].kinds[index] is Kind.FIXED:
        return True
    return method == "bayes" and any(
        prior.slot == slot and index in prior.indices and prior.distribution is not None
        for prior in priors.densities
    )


def _error_is_stated(layout: Layout, priors: Priors, given: Any, j: int, method: str) -> bool:
    """A prior on all the variances at once states no belief about this one."""
    term = layout.formula.measured[j]
    own_key = {f"error_sd[{term.name}]", f"error_var[{term.name}]"} & set(given or ())
    return bool(term.sd or own_key) and _is_stated(priors, Slot("error_sd", j), 0, method)


def refuse_unstated_errors(layout: Layout, priors: Priors, given: Any, method: str) -> None:
    if method == "naive":
        return
    belief = "a prior" if method == "bayes" else "a number in `priors`"
    for j, term in enumerate(layout.formula.measured):
        alone = len(term.readings) == 1 and term.reference is None
        if alone and not _error_is_stated(layout, priors, given, j, method):
            raise InputError(
                f"Nothing identifies the size of the error in {term.name!r}. Give replicates, "
                f"reference=, sd=, or {belief} for error_sd[{term.name}] or error_var[{term.name}]."
            )
    binary = layout.formula.binary
    if (
        binary
        and not binary.reference
        and not all(_is_stated(priors, ACCURACY, i, method) for i in (0, 1))
    ):
        raise InputError(
            f"Nothing identifies how often {binary.name!r} is misclassified. Give reference=, "
            f"sensitivity= and specificity=, or {belief} for sensitivity[{binary.name}] and "
            f"specificity[{binary.name}]."
        )


def check_batch(
    layout: Layout,
    table: Table,
    groups: np.ndarray,
    sample: Sample,
    priors: Priors,
    given: Any,
    method: str,
) -> None:
    checker = _Checker(layout, table, groups, sample, method)
    with np.errstate(all="ignore"):
        checker.check_outcome()
        if method == "naive":
            return
        for j in range(len(layout.formula.measured)):
            if _error_is_stated(layout, priors, given, j, method):
                checker.check_stated_error(j, priors)
            else:
                checker.check_error_evidence(j)
            if j in layout.structure.modelled:
                checker.check_exposure(j)
        if layout.formula.binary:
            checker.check_validation_of_binary(priors)


class _Checker:
    def __init__(
        self, layout: Layout, table: Table, groups: np.ndarray, sample: Sample, method: str
    ) -> None:
        self.layout, self.table, self.groups, self.method = layout, table, groups, method
        self.structure, self.formula = layout.structure, layout.formula
        self.sample: Any = sample
        self.rows: Any = sample.rows
        self.columns = self.rows.columns
        if self.rows.misclassified is not None:
            reading, truth, change = self.rows.misclassified
            best = np.nan_to_num(np.where(np.isnan(truth) | (method == "naive"), reading, truth))
            self.columns = self.columns + best[:, None] * change

    def refuse(self, bad: Any, message: Callable[[int], str]) -> None:
        for i in np.flatnonzero(bad):
            if self.groups[i] not in self.table.faults:
                self.table.fail(self.groups[i], message(int(i)))

    def check_outcome(self) -> None:
        family, used, outcome = self.structure.family, self.rows.used, self.formula.outcome.text
        count, size = used.sum(axis=1), len(self.structure.coefficients)
        needed = size + bool(family.scale_name) + (family.is_linear or bool(self.structure.terms))
        self.refuse(
            count < needed,
            lambda i: (
                f"Too few rows: {count[i]} are complete, and this model needs at least {needed}. "
                "Add rows, or remove terms."
            ),
        )
        design = np.stack(
            [self._naive_column(each) for each in self.structure.coefficients], axis=1
        )
        self.check_rank(design, used, self.layout.names, "")
        response = self.rows.response
        values = np.where(np.isfinite(response.lower), response.lower, _or(response.upper, 0))
        if not (isinstance(family, LocationScale) and family.logged and not family.scale_name):
            exact = used & (response.lower == _or(response.upper, response.lower))
            constant = _is_constant(values, used)
            if isinstance(family, LocationScale) and family.logged:
                constant &= exact.sum(axis=1) == count
            self.refuse(
                constant,
                lambda _: f"The outcome {outcome} is constant, so there is nothing to fit.",
            )
        if family.is_linear:
            both = np.concatenate([design, (values - _or(self.rows.offset, 0))[:, None]], axis=1)
            self.refuse(
                _dependent(both, used)[:, -1],
                lambda _: (
                    f"The outcome {outcome} is an exact linear function of the terms. Remove the "
                    "term that repeats it."
                ),
            )

    def _naive_column(self, coefficient: Any) -> np.ndarray:
        if coefficient.term is None:
            return self.columns[:, coefficient.column]
        readings = self.rows.readings[coefficient.term]
        value = np.where(
            readings.seen, readings.best, _mean(readings.best, self._seen(coefficient.term))
        )
        if self.method in ("naive", "simex"):
            value = self.sample.replication[coefficient.term].recorded
        if coefficient.curve is not None:
            assert self.layout.curves is not None
            with jax.enable_x64(True):
                return np.asarray(self.layout.curves.at(value)[coefficient.curve])
        if self.structure.terms[coefficient.term].error == "multiplicative":
            value = np.exp(value)
        return value if coefficient.column is None else value * self.columns[:, coefficient.column]

    def _seen(self, j: int) -> np.ndarray:
        return self.rows.used & self.rows.readings[j].seen

    def check_rank(
        self, design: np.ndarray, used: np.ndarray, names: Sequence[str], where: str
    ) -> None:
        dependent = _dependent(design, used)

        def message(i: int) -> str:
            k, own = int(dependent[i].argmax()), design[i][:, used[i]]
            if not np.isfinite(np.sum(own[k] ** 2)):
                return f"{names[k]!r} has values too large to square. Correct or rescale them."
            if np.ptp(own[k]) <= 1e-10 * np.abs(own[k]).max():
                return f"{names[k]!r} is constant{where}. Remove it from the formula."
            scaled = own[: k + 1] / np.linalg.norm(own[: k + 1], axis=1, keepdims=True)
            weights = np.linalg.lstsq(scaled[:k].T, scaled[k])[0]
            others = ", ".join(repr(names[int(c)]) for c in np.flatnonzero(np.abs(weights) > 1e-7))
            return f"{names[k]!r} is collinear with {others}{where}. Remove one of them."

        self.refuse(dependent.any(axis=1), message)

    def _exposure_design(self, j: int) -> np.ndarray:
        columns = self.columns[:, list(self.structure.exposure.columns)]
        return np.concatenate([columns, self.rows.readings[j].best[:, None]], axis=1)

    def check_exposure(self, j: int) -> None:
        name, seen = self.formula.measured[j].name, self._seen(j)
        count, needed = seen.sum(axis=1), len(self.structure.exposure.columns) + 2
        self.refuse(
            count < needed,
            lambda i: (
                f"Too few rows have a reading of {name!r}: {count[i]}, and its exposure model "
                f"needs at least {needed}."
            ),
        )
        names = [*self.layout.exposure_names, name]
        self.check_rank(
            self._exposure_design(j), seen, names, f" in the rows with a reading of {name!r}"
        )

    def check_error_evidence(self, j: int) -> None:
        term, each, best = (
            self.formula.measured[j],
            self.sample.replication[j],
            self.rows.readings[j].best,
        )
        pairs = each.compared > 0
        self.refuse(
            each.within_df.sum(axis=1) + pairs.sum(axis=1) == 0,
            lambda _: (
                f"Nothing identifies the size of the error in {term.name!r}: no row has two "
                f"readings, or a reading and a reference value. Add some, or give sd= or a prior "
                f"for error_sd[{term.name}]."
            ),
        )
        squares = np.sum(each.within + each.compared * (each.mean - best) ** 2, axis=1)
        self.refuse(
            squares <= 1e-24 * np.sum((pairs | (each.within_df > 0)) * each.mean**2, axis=1),
            lambda _: (
                f"The readings of {term.name!r} never differ from each other or the reference, "
                "so they show no error. Check for a copied column, or drop me()."
            ),
        )
        if term.error == "calibrated":
            self.refuse(
                (pairs.sum(axis=1) < 4) | _is_constant(best, pairs),
                lambda _: (
                    f"Calibrated error in {term.name!r} needs 4 or more distinct validation rows."
                ),
            )

    def check_stated_error(self, j: int, priors: Priors) -> None:
        """Readings vary at least as much as their errors do, whatever the true values."""
        term, readings = self.formula.measured[j], self.rows.readings[j]
        if term.error in ("berkson", "calibrated") or term.lod:
            return
        noisy = self._seen(j) & (readings.noise > 0)
        design = self._exposure_design(j)
        df = noisy.sum(axis=1) - (design.shape[1] - 1)
        weights = np.where(noisy, readings.noise**-0.5, 0)
        squares = _triangle(design * weights[:, None])[:, -1, -1] ** 2
        taus, log_weights = _error_belief(
            priors, Slot("error_sd", j), np.nanmedian(squares / df) ** 0.5
        )
        chance = chdtr(df[:, None], squares[:, None] / taus**2) @ np.exp(log_weights)
        typical = _mean(np.broadcast_to(readings.noise, noisy.shape), noisy)[:, 0] if term.sd else 1
        most = np.sqrt(squares / df * typical)
        self.refuse(
            (df > 0) & (chance < IMPLAUSIBLE),
            lambda i: (
                f"The error stated for {term.name!r} is more than its readings allow: their spread "
                f"given the covariates leaves room for an error SD of about {most[i]:.3g} at most. "
                "Check that sd= or the prior is an SD in the readings' units, and not a variance; "
                "or if true values scatter about the readings, use error='berkson'."
            ),
        )

    def check_validation_of_binary(self, priors: Priors) -> None:
        assert self.formula.binary is not None
        name, (reading, truth, _) = self.formula.binary.name, self.rows.misclassified
        for index, (role, value) in enumerate([("sensitivity", 1), ("specificity", 0)]):
            if not _is_stated(priors, ACCURACY, index, self.method):
                self.refuse(
                    ~np.any((truth == value) & ~np.isnan(reading), axis=1),
                    lambda _, role=role, value=value: (  # type: ignore[misc]
                        f"Nothing identifies the {role} of {name!r}: no validation row is truly "
                        f"{value}. Add some, or give {role}=."
                    ),
                )


def _error_belief(priors: Priors, slot: Slot, typical: float) -> tuple[np.ndarray, np.ndarray]:
    """The stated error SD as weighted values: one if it is fixed, and else a grid."""
    limits = priors.limits[slot]
    if limits.kinds == (Kind.FIXED,):
        return np.asarray(limits.lower), np.zeros(1)
    prior = next(prior for prior in priors.densities if prior.slot == slot)
    typical = typical if 0 < typical < np.inf else 1.0
    ends = np.clip([1e-6 * typical, 1e6 * typical], limits.lower, limits.upper)
    taus = np.geomspace(ends[0], ends[1], 2002)[1:-1]
    with jax.enable_x64(True):
        log_weights = np.nan_to_num(_log_prior_on_grid(prior, taus), nan=-np.inf) + np.log(taus)
    return taus, log_weights - logsumexp(log_weights)


@jax.jit
def _log_prior_on_grid(prior: Any, taus: Any) -> Any:
    return jax.vmap(lambda tau: prior.log_density({prior.slot: tau[None]}))(taus)


def _or(value: Any, otherwise: Any) -> Any:
    return otherwise if value is None else value


def _mean(values: np.ndarray, used: np.ndarray) -> np.ndarray:
    return np.sum(values, axis=-1, where=used, keepdims=True) / used.sum(axis=-1, keepdims=True)


def _is_constant(values: np.ndarray, used: np.ndarray) -> np.ndarray:
    return values.max(1, where=used, initial=-np.inf) == values.min(1, where=used, initial=np.inf)


def _triangle(design: np.ndarray) -> np.ndarray:
    """R of each data set's (column, row) design, square however few the rows."""
    root: Any = np.linalg.qr(np.nan_to_num(design).mT, mode="r")
    return np.pad(root, ((0, 0), (0, root.shape[2] - root.shape[1]), (0, 0)))


def _dependent(design: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Whether the columns before it explain each column, to the precision that files hold."""
    root = _triangle(np.where(used[:, None], design, 0))
    own = np.abs(np.diagonal(root, axis1=1, axis2=2))
    whole, centred = np.linalg.norm(root, axis=1), np.linalg.norm(root[:, 1:], axis=1)
    return ~((own > 1e-11 * whole) & (own > 1e-9 * centred))
