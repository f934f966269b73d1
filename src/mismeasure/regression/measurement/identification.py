"""Checks that the size of an error is shown by the data, or is stated and possible."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from mismeasure.posterior.parameters import Slot, Support
from mismeasure.posterior.priors import Prior, Priors
from mismeasure.regression.dataset import by_level, mean_over
from mismeasure.regression.least_squares import roots
from mismeasure.regression.measurement.base import Measurement
from mismeasure.regression.parts import Check, Inspection

IMPLAUSIBLE = 1e-4  # a chance this small means that the stated error is wrong, not unlucky
_EDGES = scipy.special.expit(np.linspace(-12, 12, 26))
SHARES, WEIGHTS = (_EDGES[1:] + _EDGES[:-1]) / 2, np.diff(_EDGES)


def stated_sds(priors: Priors, slot: Slot, index: int = 0) -> np.ndarray:
    """Quantiles of a fixed or believed positive parameter, with `WEIGHTS` of belief in each."""
    limits = priors.limits[slot]
    if limits.kinds[index] is Support.FIXED:
        return np.full(len(WEIGHTS), limits.lower[index])
    ends = np.clip([1e-15, 1e15], limits.lower[index], limits.upper[index])
    for _ in range(2):  # the first pass finds the prior, and the second resolves it
        edges = np.geomspace(ends[0], ends[1], 2001)
        sds = np.sqrt(edges[1:] * edges[:-1])
        with jax.enable_x64(True):
            logs = np.nan_to_num(_log_prior(priors.on(slot, index), sds), nan=-np.inf) + np.log(sds)
        below = np.append(0, np.cumsum(scipy.special.softmax(logs)))
        ends = edges[[np.argmax(below > 1e-8) - 1, np.argmax(below > 1 - 1e-8)]]
    return np.interp(SHARES, below, edges)


@jax.jit
def _log_prior(prior: Prior, sds: jax.Array) -> jax.Array:
    size = max(prior.indices) + 1
    return jax.vmap(lambda sd: prior.log_density({prior.slot: jnp.full(size, sd)}) / size)(sds)


def error_is_shown(term: int, seen: Inspection) -> Iterator[Check]:
    name, own = seen.labels.terms[term], seen.batch.replicates[term]
    fewest = by_level(own.level, own.df).sum(axis=-1).min(axis=-1)
    where = "" if own.level is None else "at one of its levels, "
    yield Check(
        fewest == 0,
        lambda _: (
            f"Nothing identifies the size of the error in {name!r}: {where}no row has two "
            "readings, or a reading and a reference value. Add some, or give sd= or a prior for "
            f"error_sd[{name}]."
        ),
    )
    yield Check(
        own.squares.sum(axis=1) <= 1e-24 * ((own.df > 0) * own.mean**2).sum(axis=1),
        lambda _: (
            f"The readings of {name!r} never differ from each other or the reference, so they "
            "show no error. Check for a copied column, or drop me()."
        ),
    )


def shifts_are_shown(term: int, seen: Inspection) -> Check:
    own = seen.batch.replicates[term]
    beside = own.detected[:, 1:] & (own.validated | own.detected[:, 0])[:, None]
    return Check(
        beside.sum(axis=-1).min(axis=-1) < 2,
        lambda _: (
            f"Shifts in {seen.labels.terms[term]!r} need each later replicate beside the first, or "
            "beside a reference value, on two or more rows."
        ),
    )


def reference_is_shown(part: Measurement, seen: Inspection) -> Check:
    return Check(
        (part.validation(seen.batch).paired * seen.batch.rows.multiplicity).sum(axis=1) < 4,
        lambda _: (
            f"Too few rows have a reading of {seen.labels.terms[part.term]!r} and the first two of "
            "its reference. Four are the least."
        ),
    )


def error_is_possible(part: Measurement, seen: Inspection) -> Check:
    """Readings vary at least as much as their errors do, whatever the true values."""
    term, rows, xp = part.term, seen.batch.rows, seen.columns.__array_namespace__()
    best, is_seen, noise, *_ = rows.readings[term]
    noisy = rows._replace(used=rows.used & is_seen & (noise > 0), weight=None).mass
    design = xp.concatenate([seen.exposure.of(seen.columns), best[:, None]], axis=1)
    df = noisy.sum(axis=1) - len(seen.exposure.columns)
    squares = roots(design * xp.where(noisy, (noisy / noise) ** 0.5, 0)[:, None])[:, -1, -1] ** 2
    gammainc = (scipy if xp is np else jax.scipy).special.gammainc
    chance = gammainc(df[:, None] / 2, squares[:, None] / part.stated_sds(seen.batch) ** 2 / 2)
    most = xp.sqrt(squares / df * mean_over(noisy, seen.batch.replicates[term].unit))

    def message(i: int) -> str:
        if part.stated_by != part.sd:
            return (
                f"The reliability stated for {seen.labels.terms[term]!r} is less than its readings "
                "allow: the covariates alone explain more of their variance. Check that it is "
                "var(x) / var(w), and is not given the covariates."
            )
        return (
            f"The error stated for {seen.labels.terms[term]!r} is more than its readings allow: "
            f"their spread given the covariates leaves room for an error SD of about {most[i]:.3g} "
            "at most. Check that sd= or the prior is an SD in the readings' units, and not a "
            "variance; or if true values scatter about the readings, use error='berkson'."
        )

    return Check((df > 0) & (chance @ WEIGHTS < IMPLAUSIBLE), message)
