"""The likelihood of a regression, with the true values integrated out.

True values given a row's readings are Gaussian in closed form. The row's likelihood is the
density of its readings times a one-dimensional integral of its outcome's.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logsumexp

from mismeasure.laws import log_ndtr
from mismeasure.posterior.parameters import Values
from mismeasure.regression import quadrature
from mismeasure.regression.outcomes.families import Binomial
from mismeasure.regression.quadrature import Rule
from mismeasure.regression.structure import (
    ACCURACY,
    COEFFICIENTS,
    CORRELATION,
    PREVALENCE,
    SCALE,
    Rows,
    Structure,
    combine,
    true_value,
)


class Belief(NamedTuple):
    """The Gaussian distribution of each row's true values (their logs, if multiplicative)."""

    mean: list[Array]
    covariance: list[list[Any]]


class ErrorEvidence(NamedTuple):
    """What replicates and validation rows say about one term's error, free of the exposure."""

    within: Array  # the sum of squares between replicates
    pairs: Array  # R, with RᵀR the Gram matrix of (1, x, w − x) on validation rows
    df: Array

    def sum_of_squares(self, calibration: Any = (0.0, 1.0)) -> Array:
        misfit = jnp.stack([-calibration[0], 1 - calibration[1], 1.0])
        return self.within + jnp.sum((self.pairs @ misfit) ** 2)


def scale_of(values: Values) -> Array:
    return values[SCALE][0] if SCALE in values else jnp.ones(())


def believe(structure: Structure, values: Values, rows: Rows) -> tuple[Belief, Array]:
    """The true values given the detected readings, and the log-density of those readings.

    x given z ~ Normal(αᵀz, λ²), and w given x ~ Normal(γ₀ + γ₁x, τ²·noise). Each term's reading
    updates all the true values, as in a Kalman filter.
    """
    mean, covariance = _before_reading(structure, values, rows)
    log_density = jnp.zeros(())
    for j in structure.modelled:
        best, seen, noise = rows.readings[j][:3]
        error_variance = values["error_sd", j][0] ** 2 * noise
        bias, gain = calibration_of(values, j, noise)
        variance = gain**2 * covariance[j][j] + error_variance
        residual = best - bias - gain * mean[j]
        log_density += seen * _log_normal(residual, variance, rows.share)

        precision = seen / variance
        link = {i: gain * covariance[i][j] for i in structure.modelled}
        # A product is exactly zero on validation rows, where a difference would leave rounding.
        remaining = jnp.where(seen, error_variance * precision, 1)
        for i in structure.modelled:
            mean[i] += link[i] * precision * residual
            for k in structure.modelled:
                if j in (i, k):
                    covariance[i][k] *= remaining
                else:
                    covariance[i][k] -= link[i] * link[k] * precision
    return Belief(mean, covariance), log_density


def calibration_of(values: Values, term: int, noise: Array) -> tuple[Any, Any]:
    """γ₀ and γ₁ for each row's best value, which on validation rows is the truth itself."""
    if ("calibration", term) not in values:
        return 0.0, 1.0
    bias, gain = values["calibration", term]
    return jnp.where(noise > 0, bias, 0), jnp.where(noise > 0, gain, 1)


def _before_reading(structure: Structure, values: Values, rows: Rows) -> Belief:
    belief = Belief([], [[0.0] * len(structure.terms) for _ in structure.terms])
    for j, readings in enumerate(rows.readings):
        if j in structure.modelled:
            belief.mean.append(
                combine(values["exposure", j], structure.exposure.columns, rows.columns)
            )
            belief.covariance[j][j] = values["exposure_sd", j][0] ** 2
        else:
            belief.mean.append(readings.best)
            belief.covariance[j][j] = values["error_sd", j][0] ** 2 * readings.noise
    for place, (i, k) in enumerate(itertools.combinations(structure.modelled, 2)):
        scale = values["exposure_sd", i][0] * values["exposure_sd", k][0]
        belief.covariance[i][k] = belief.covariance[k][i] = scale * values[CORRELATION][place]
    return belief


def _log_normal(residual: Array, variance: Array, share: Array | None) -> Array:
    normaliser = jnp.log(2 * math.pi * variance)
    return -0.5 * (normaliser * (1 if share is None else share) + residual**2 * (1 / variance))


def safe_sqrt(variance: Array) -> Array:
    """A square root with a finite gradient on rows whose variance is zero."""
    return jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0)


class Line(NamedTuple):
    """A row's η and one true value, along the standard normal ε that is integrated over.

    η = intercept + spread·ε, plus the curved part if any; the true value is centre + reach·ε,
    give or take a variance `rest` when there are other terms.
    """

    intercept: Array
    spread: Array
    centre: Array
    reach: Array
    rest: Array | float = 0.0


def slope_of(structure: Structure, values: Values, rows: Rows, term: int) -> Any:
    """How η changes with a true value, which differs by row under an interaction."""
    own = [each.term == term and each.curve is None for each in structure.coefficients]
    columns = tuple(
        c.column if o else None for c, o in zip(structure.coefficients, own, strict=True)
    )
    slope = sum(values[COEFFICIENTS][k] for k, o in enumerate(own) if o and columns[k] is None)
    if any(column is not None for column in columns):
        return slope + combine(values[COEFFICIENTS], columns, rows.columns)
    return slope


def error_free_predictor(structure: Structure, values: Values, rows: Rows) -> Array:
    columns = tuple(each.column if each.term is None else None for each in structure.coefficients)
    eta = combine(values[COEFFICIENTS], columns, rows.columns)
    return eta if rows.offset is None else eta + rows.offset


def line_through(structure: Structure, values: Values, rows: Rows, belief: Belief) -> Line:
    eta, zero = error_free_predictor(structure, values, rows), jnp.zeros(1)
    if not structure.terms:
        return Line(eta, zero, zero, zero)
    if structure.is_curved:
        return Line(eta, zero, belief.mean[0], safe_sqrt(belief.covariance[0][0]))
    slopes = [slope_of(structure, values, rows, j) for j in range(len(structure.terms))]
    eta += sum(slope * mean for slope, mean in zip(slopes, belief.mean, strict=True))
    if len(slopes) == 1:
        reach = safe_sqrt(belief.covariance[0][0])
        return Line(eta, slopes[0] * reach, belief.mean[0], reach)
    with_eta = covariances_with_predictor(structure, values, rows, belief)
    spread = safe_sqrt(jnp.asarray(sum(map(jnp.multiply, slopes, with_eta))))
    j = limited_term(structure)
    reach = with_eta[j] / jnp.where(spread > 0, spread, 1)
    return Line(eta, spread, belief.mean[j], reach, belief.covariance[j][j] - reach**2)


def covariances_with_predictor(
    structure: Structure, values: Values, rows: Rows, belief: Belief
) -> list[Any]:
    """Each true value's covariance with η."""
    slopes = [slope_of(structure, values, rows, j) for j in range(len(structure.terms))]
    return [sum(map(jnp.multiply, slopes, row)) for row in belief.covariance]


def line_of_limit(structure: Structure, belief: Belief) -> Line:
    """Along the true value that may have non-detects, when the outcome plays no part."""
    j, zero = limited_term(structure), jnp.zeros(1)
    return Line(zero, zero, belief.mean[j], safe_sqrt(belief.covariance[j][j]))


def limited_term(structure: Structure) -> int:
    """The one term that may have non-detects, or else the first."""
    return next((j for j, term in enumerate(structure.terms) if term.has_limit), 0)


def predictor_along(structure: Structure, values: Values, rows: Rows, line: Line, at: Any) -> Array:
    """η at ε = `at`."""
    if not structure.is_curved:
        return line.intercept + line.spread * at
    latent = line.centre + line.reach * at
    slope = slope_of(structure, values, rows, 0)
    eta = line.intercept + slope * true_value(structure.terms[0], latent)
    if rows.curves is None:
        return eta
    return eta + combine(
        values[COEFFICIENTS],
        tuple(each.curve for each in structure.coefficients),
        rows.curves.at(latent),
    )


def log_integrand(structure: Structure, outcome: bool, at: Array, arguments: Any) -> Array:
    """What is not Gaussian in a row's likelihood: its outcome, and its non-detects."""
    values, rows, line = arguments
    total = jnp.zeros_like(at * rows.used)
    if outcome:
        eta = predictor_along(structure, values, rows, line, at)
        total = rows.used * structure.family.log_likelihood(rows.response, eta, scale_of(values))
    if structure.has_limit:
        j = limited_term(structure)
        readings = rows.readings[j]
        gap = readings.limit - line.centre - line.reach * at
        sd = jnp.sqrt(values["error_sd", j][0] ** 2 * readings.unit + line.rest)
        total += readings.non_detects * log_ndtr(gap / sd)
    return total


def weighted_nodes(
    structure: Structure, rule: Rule, outcome: bool, values: Values, rows: Rows, line: Line
) -> tuple[Array, Array]:
    integrand = functools.partial(log_integrand, structure, outcome)
    return quadrature.weighted_nodes(integrand, (values, rows, line), rule, len(rows.used))


def row_log_likelihood(
    structure: Structure, rule: Rule, values: Values, rows: Rows, outcome: bool = True
) -> Array:
    """Each row's log-likelihood; without `outcome`, that of its readings alone."""
    logs, factors = _row_likelihood(structure, rule, values, rows, outcome)
    return logs if factors is None else logs + jnp.log(factors)


def log_likelihood(
    structure: Structure, rule: Rule, values: Values, rows: Rows, outcome: bool = True
) -> Array:
    """The sum of `row_log_likelihood`. Logs are slow, so factors share one among four."""
    logs, factors = _row_likelihood(structure, rule, values, rows, outcome)
    if factors is None:
        return logs.sum()
    return logs.sum() + jnp.log(math.prod(jnp.split(factors, math.gcd(len(factors), 4)))).sum()


def _row_likelihood(
    structure: Structure, rule: Rule, values: Values, rows: Rows, outcome: bool
) -> tuple[Array, Array | None]:
    """Each row's likelihood as exp(log)·factor."""
    if rows.misclassified is not None:
        return jnp.logaddexp(*by_class(structure, rule, values, rows, outcome)), None
    belief, readings = believe(structure, values, rows)
    if not outcome and not structure.has_limit:
        return rows.used * readings, None
    family = structure.family
    line = (
        line_through(structure, values, rows, belief)
        if outcome
        else line_of_limit(structure, belief)
    )
    if family.is_linear and not structure.needs_quadrature:
        variance = scale_of(values) ** 2 + line.spread**2
        given = _log_normal(rows.response.lower - line.intercept, variance, rows.share)
    elif not structure.terms:
        given = family.log_likelihood(rows.response, line.intercept, scale_of(values))
    elif isinstance(family, Binomial) and not structure.is_curved and not structure.has_limit:
        signed = (2 * rows.response.lower - 1) * line.intercept
        excess, factors = quadrature.logistic_normal(signed, line.spread, rule.order)
        return rows.used * (readings + excess), jnp.where(rows.used, factors, 1)
    else:
        _, terms = weighted_nodes(structure, rule, outcome, values, rows, line)
        return rows.used * readings + logsumexp(terms, axis=0), None
    return rows.used * (readings + given), None


def by_class(
    structure: Structure, rule: Rule, values: Values, rows: Rows, outcome: bool
) -> list[Array]:
    """Each row's joint log-likelihood with the misclassified covariate truly 0, and truly 1."""
    assert rows.misclassified is not None
    assert structure.prevalence is not None
    reading, truth, _ = rows.misclassified
    log_odds = combine(values[PREVALENCE], structure.prevalence.columns, rows.columns)
    joint = []
    for binary, accuracy in enumerate(jnp.minimum(values[ACCURACY][::-1], 1 - 1e-15)):
        read = (reading == binary) * jnp.log(accuracy) + (reading == 1 - binary) * jnp.log1p(
            -accuracy
        )
        chance = rows.used * jax.nn.log_sigmoid((2 * binary - 1) * log_odds) + read
        rest = row_log_likelihood(structure, rule, values, rows.given(binary), outcome)
        joint.append(jnp.where(truth == 1 - binary, -jnp.inf, chance + rest))
    return joint


def error_log_likelihood(values: Values, evidence: tuple[ErrorEvidence, ...]) -> Array:
    total = jnp.zeros(())
    for j, each in enumerate(evidence):
        sd = values["error_sd", j][0]
        squares = each.sum_of_squares(values.get(("calibration", j), (0.0, 1.0)))
        total -= each.df * jnp.log(sd) + squares / (2 * sd**2)
    return total
