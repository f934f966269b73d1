"""The words of a printed regression: what was fitted, to which rows, and with which priors."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pandas as pd

from mismeasure.posterior.parameters import Kind
from mismeasure.posterior.prior_text import describe_distribution
from mismeasure.posterior.priors import Prior, Priors
from mismeasure.regression.formula.priors import key_for, stated_in_formula
from mismeasure.regression.formula.problem import Problem
from mismeasure.regression.outcomes.families import Binomial, LocationScale, Poisson
from mismeasure.regression.structure import COEFFICIENTS

PRIOR_SHARE = 0.4  # of the prior's SD; separation leaves about 0.6


def describe_family(problem: Problem) -> str:
    family = problem.layout.structure.family
    ratio = ratio_name(problem)
    return f"{family.name} family" + (f"; coefficients are log {ratio}s" if ratio else "")


def ratio_name(problem: Problem) -> str | None:
    """What the exponential of a coefficient is."""
    family = problem.layout.structure.family
    if isinstance(family, LocationScale) and family.logged:
        if family.hazard:
            return "hazard ratio"
        return "ratio" if problem.layout.formula.outcome.kind == "Censored" else "time ratio"
    return {Binomial: "odds ratio", Poisson: "rate ratio"}.get(type(family))


def describe_rows(problem: Problem) -> list[str]:
    rows: Any = problem.whole.rows
    used, (lower, upper, entry) = rows.used, rows.response
    counts = {}
    if isinstance(problem.layout.structure.family, Binomial):
        counts["with outcome 1"] = lower == 1
    if upper is not None:
        is_time = problem.layout.formula.outcome.kind == "Surv"
        counts = {
            "events" if is_time else "exact": lower == upper,
            "right-censored": upper == np.inf,
            "left-censored": lower == -np.inf,
            "interval-censored": (lower < upper) & np.isfinite(lower) & np.isfinite(upper),
        }
    if entry is not None:
        counts["with delayed entry"] = entry > -np.inf
    lines = [f"{used.sum():,} rows{_listed(counts, used)}."]
    for term, readings, replication in zip(
        problem.layout.formula.measured, rows.readings, problem.whole.replication, strict=True
    ):
        counts = {
            "validated": replication.compared > 0,
            "with replicates": replication.within_df > 0,
            "with non-detects": readings.non_detects is not None and readings.non_detects > 0,
            "with no reading": np.isnan(replication.recorded_noise) & ~readings.seen,
        }
        known = f" of SD {term.sd}" if term.sd else ""
        lines.append(f"{term.name}: {term.error} error{known}{_listed(counts, used, '; rows')}.")
    if binary := problem.layout.formula.binary:
        reading, truth, _ = rows.misclassified
        counts = {"validated": ~np.isnan(truth), "with no reading": np.isnan(reading)}
        lines.append(f"{binary.name}: misclassified{_listed(counts, used, '; rows')}.")
    return lines


def _listed(kinds: dict[str, Any], used: np.ndarray, lead: str = "") -> str:
    counts = [f"{count:,} {kind}" for kind, rows in kinds.items() if (count := np.sum(rows & used))]
    return f"{lead}: {', '.join(counts)}" if counts else ""


def describe_priors(problem: Problem, priors: Priors, bayes: bool) -> pd.DataFrame:
    """Each parameter's prior or fixed value. `priors` has the defaults too."""
    family, lines = problem.layout.structure.family, {}
    in_formula = {
        each.slot for each in stated_in_formula(problem.layout) if each.slot.role == "error_sd"
    }
    chosen = {(prior.slot, i): prior for prior in priors.densities for i in prior.indices}
    given = {(prior.slot, i) for prior in problem.priors.densities for i in prior.indices}
    for slot, names in problem.names.items():
        for index, name in enumerate(names):
            limits, prior = priors.limits[slot], chosen.get((slot, index))
            if limits.kinds[index] is Kind.FIXED:
                if slot not in in_formula:
                    lines[name] = f"fixed at {limits.lower[index]:.6g}"
            elif bayes and prior is None:
                lines[name] = "uniform (default)"
            elif bayes and prior is not None:
                place = prior.indices.index(index)
                remarks = [] if (slot, index) in given else ["default"]
                if prior.centring is not None and np.count_nonzero(prior.centring[place]) > 1:
                    remarks.append("at the covariates' means")
                if (
                    prior.centring is not None
                    and slot == COEFFICIENTS
                    and getattr(family, "hazard", False)
                ):
                    remarks.append("on the log-time scale")
                text = describe_distribution(prior.distribution, place)
                lines[key_for(name, prior.quantity)] = text + (
                    f" ({', '.join(remarks)})" if remarks else ""
                )
    return pd.DataFrame({"": pd.Series(lines, dtype=object)})


def resting_on_priors(problem: Problem, priors: Priors, summary: pd.DataFrame) -> list[str]:
    """A note on coefficients that the data hardly narrowed from their default priors."""
    names, wide = problem.names[COEFFICIENTS], []
    for prior in priors.densities:
        if prior.slot == COEFFICIENTS and prior.centring is not None:
            for index, row, sd in zip(
                prior.indices, prior.centring, prior.distribution.scale, strict=True
            ):
                if np.count_nonzero(row) == 1 and summary["sd"][names[index]] > PRIOR_SHARE * sd:
                    wide.append(names[index])
    if not wide or getattr(problem.layout.structure.family, "hazard", False):
        return []
    return [
        f"The data say little about {', '.join(wide)}: the estimate rests largely on its prior."
    ]


def prior_densities(problem: Problem, priors: Priors) -> dict[str, Callable[[np.ndarray], Any]]:
    """The prior density of each parameter that has a proper one of its own."""
    hazard = getattr(problem.layout.structure.family, "hazard", False)

    def density(prior: Prior, place: int) -> Callable[[np.ndarray], Any]:
        limits, index = priors.limits[prior.slot], prior.indices[place]
        own = prior.distribution
        if prior.centring is not None:
            own = type(own)(np.ravel(own.loc)[place], np.ravel(own.scale)[place])
        alone = Prior(prior.slot, (0,), own, prior.quantity)

        def on_grid(grid: np.ndarray) -> np.ndarray:
            with jax.enable_x64(True):
                logs = jax.vmap(
                    lambda value: alone.log_density({prior.slot: value[None]}, normalised=True)
                )(grid)
            inside = (grid > limits.lower[index]) & (grid < limits.upper[index])
            return np.where(inside, np.exp(np.asarray(logs)), 0)

        return on_grid

    return {
        problem.names[prior.slot][index]: density(prior, place)
        for prior in priors.densities
        for place, index in enumerate(prior.indices)
        if prior.distribution is not None
        if prior.centring is None or (np.count_nonzero(prior.centring[place]) == 1 and not hazard)
    }
