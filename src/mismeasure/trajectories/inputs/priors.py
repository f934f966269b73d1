"""Name the parameters of trajectories, give them default priors, and read the user's own."""

import ast
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from numpyro import distributions
from numpyro.distributions import Distribution
from scipy.special import logit

from mismeasure.errors import InputError
from mismeasure.posterior.parameters import POSITIVE, REAL, UNIT, Limits
from mismeasure.posterior.prior_text import narrowed, read_prior, unknown_key
from mismeasure.trajectories.inputs.series import Scales
from mismeasure.trajectories.model.density import Assay
from mismeasure.trajectories.model.kinetics import TRAITS, Kinetics
from mismeasure.trajectories.model.priors import Density, Link, Priors, VectorPrior

WEIGHTS = (18.0, 1.0, 1.0)  # the default Dirichlet, on true, false positive and false negative
SDS = tuple(f"{trait}_sd" for trait in TRAITS)
FALSE = ("false_positive", "false_negative")
_DOMAINS = {"identity": REAL, "log": POSITIVE, "logit": UNIT}
_LINKS: dict[Link, Callable[..., np.ndarray]] = {
    "identity": np.asarray,
    "log": np.log,
    "logit": logit,
}
Prior: TypeAlias = Distribution | float | None  # a number fixes the parameter, and None is flat


class Choice(NamedTuple):
    prior: Prior
    key: str = ""  # that the user gave it by, if they did
    squared: bool = False


class _Default(NamedTuple):
    link: Link
    guess: float
    unit: float
    family: Callable[..., Distribution]
    arguments: tuple[float, ...]


def _defaults(scales: Scales, columns: Sequence[str]) -> dict[str, _Default]:
    """Weak priors that follow the units of time and value. The weights' come from `weights`."""

    def within_a_factor(guess: float, sd: float) -> _Default:
        return _Default("log", guess, 1.0, distributions.LogNormal, (np.log(guess), sd))

    defaults = {}
    medians = scales.height, scales.duration / 2, scales.duration / 2
    for trait, median in zip(TRAITS, medians, strict=True):
        defaults[trait] = within_a_factor(median, 1.0)
        for column, change in zip(columns, scales.columns[1:], strict=True):
            slope = _Default("identity", 0.0, 0.5 / change, distributions.Normal, (0.0, 1 / change))
            defaults[f"{trait}[{column}]"] = slope
    defaults |= dict.fromkeys(SDS, _Default("log", 0.3, 1.0, distributions.HalfNormal, (0.5,)))
    height, (first, last) = scales.height, scales.window
    # Sparse series can be fitted exactly, so a prior with mass near σ = 0 would trap the chains.
    defaults["sigma"] = within_a_factor(height / 5, 0.75)
    defaults |= dict.fromkeys(FALSE, _Default("logit", 0.02, 1.0, distributions.Beta, ()))
    defaults["false_positive_mean"] = within_a_factor(height / 3, 0.75)
    # For one subject. It is nearly flat over the tests, and takes no notice of their results.
    timing = 3.0, (first + last) / 2, (last - first + scales.duration) / 2
    defaults["peak_time"] = _Default(
        "identity", scales.peak_time, scales.duration / 5, distributions.StudentT, timing
    )
    return defaults


@functools.lru_cache(maxsize=64)
def _distribution(family: Callable[..., Distribution], *arguments: float) -> Distribution:
    with jax.enable_x64(True):
        made = family(*map(np.float64, arguments), validate_args=False)
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), made)


@dataclasses.dataclass(frozen=True)
class Specification:
    """The user's priors, and the model that they imply."""

    model: Kinetics
    columns: list[str]  # of the design, after the intercept
    chosen: dict[str, Choice]
    weights: np.ndarray  # the Dirichlet's concentrations

    @property
    def blocks(self) -> list[list[str]]:
        """Every parameter's name, in the order of `Priors`."""
        coefficients = [
            name for trait in TRAITS for name in (trait, *(f"{trait}[{c}]" for c in self.columns))
        ]
        return [coefficients, list(SDS), list(Assay._fields), ["peak_time"]]

    @property
    def fixed(self) -> dict[str, float]:
        return {name: c.prior for name, c in self.chosen.items() if isinstance(c.prior, float)}

    @property
    def parameters(self) -> list[str]:
        """Those in the summary, as the model reports them."""
        blocks = self.blocks if self.model.single else self.blocks[:-1]
        return [name for block in blocks for name in block if name not in self.fixed]

    @property
    def learns_timing(self) -> bool:
        """Whether peak times follow `PeakTimes`, the default for a cohort."""
        return not self.model.single and "peak_time" not in self.chosen

    def choices(self, scales: Scales) -> dict[str, Choice]:
        """Every parameter's prior, for data of these scales."""
        chosen = self.chosen | ({"peak_time": Choice(None)} if self.learns_timing else {})
        return {
            name: chosen.get(name) or Choice(_distribution(default.family, *default.arguments))
            for name, default in _defaults(scales, self.columns).items()
        }

    def priors(self, scales: Scales) -> Priors:
        defaults, choices = _defaults(scales, self.columns), self.choices(scales)
        return Priors(
            *(
                _vector([defaults[name] for name in block], [choices[name] for name in block])
                for block in self.blocks
            )
        )


def _vector(defaults: list[_Default], choices: list[Choice]) -> VectorPrior:
    ends, fixed, alike = [], [], dict[tuple, list[int]]()
    for index, (default, (prior, key, squared)) in enumerate(zip(defaults, choices, strict=True)):
        is_fixed = isinstance(prior, float)
        limits = (prior, prior)
        if not is_fixed:
            limits = narrowed(
                key, prior, "square" if squared else "itself", *_DOMAINS[default.link]
            )
            # Priors of one form are evaluated together, which keeps compilation short.
            alike.setdefault((default.link, squared, jax.tree.structure(prior)), []).append(index)
        with np.errstate(divide="ignore"):
            linked = _LINKS[default.link](np.array(limits, float))
        ends.append(np.nan_to_num(linked, neginf=0) if is_fixed else linked)
        fixed.append(prior if is_fixed else 0.0)
    densities = []
    for (_, squared, _), indices in alike.items():
        priors = [choices[index].prior for index in indices]
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *priors)
        densities.append(Density(tuple(indices), stacked, squared))
    return VectorPrior(
        tuple(default.link for default in defaults),
        tuple(densities),
        Limits.between(*np.transpose(ends)),
        np.array(fixed),
        np.array([_LINKS[default.link](default.guess) for default in defaults]),
        np.array([default.unit for default in defaults]),
    )


def read_priors(
    given: Mapping[str, object], columns: list[str], *, one_subject: bool, censor: bool
) -> Specification:
    slopes = [f"{trait}[{column}]" for trait in TRAITS for column in columns]
    groups = {"coefficients": slopes, "variances": ["sigma", *SDS], "sigma2": ["sigma"]}
    own = [*TRAITS, *slopes, *SDS, *Assay._fields, "peak_time"]
    for key in given:
        if key not in (*own, *groups, "weights"):
            raise unknown_key(key, [*own, "weights", *groups], [])
    if {"sigma", "sigma2"} <= given.keys():
        raise InputError("The priors 'sigma' and 'sigma2' are on one parameter. Keep one.")

    chosen: dict[str, Choice] = {}
    for key in (key for key in (*groups, *own) if key in given):  # so that specific keys win
        prior, squared = read_prior(key, given[key]), key in ("variances", "sigma2")
        for name in groups.get(key, [key]):
            _check(name, key, prior, name in slopes)
            fixes_square = squared and isinstance(prior, float)
            chosen[name] = Choice(prior**0.5, key) if fixes_square else Choice(prior, key, squared)
    # One subject has no population, unless the user describes one.
    single = one_subject and not any(chosen[name].prior != 0.0 for name in given.keys() & SDS)
    if single:
        chosen |= dict.fromkeys(SDS, Choice(0.0))
    weights, share = _settle_weights(given.get("weights"), chosen, censor)
    is_zero = {name: choice.prior == 0.0 for name, choice in chosen.items()}
    if is_zero["false_positive"]:
        chosen["false_positive_mean"] = Choice(1.0)
    model = Kinetics(
        varies=tuple(not is_zero.get(name) for name in SDS),
        single=single,
        false_positives=not is_zero["false_positive"],
        false_negatives=not is_zero["false_negative"],
        share=share,
        censored=censor,
    )
    spec = Specification(model, columns, chosen, weights)
    if not spec.parameters:
        raise InputError("`priors` fixes every parameter, so there is nothing to estimate.")
    return spec


def _check(name: str, key: str, prior: Prior, is_slope: bool) -> None:
    if prior is None and name == "peak_time":
        raise InputError(
            "The prior for 'peak_time' cannot be flat, because a peak far from every test always "
            "fits as well as false positives do. Give it ends, as in 'Uniform(-30, 30)'."
        )
    switched_off = prior == 0.0 and name in (*SDS, *FALSE)
    if not (is_slope or name == "peak_time" or switched_off):
        narrowed(key, prior, "itself", *_DOMAINS["logit" if name in FALSE else "log"])


def _settle_weights(
    given: object, chosen: dict[str, Choice], censor: bool
) -> tuple[np.ndarray, str | None]:
    """Give both weights a prior of their own, and say which is a share of what the other leaves.

    Under Dirichlet(a₁, a₂, a₃), λ₂ is Beta(a₂, a₁ + a₃) and λ₃ / (1 − λ₂) is Beta(a₃, a₁),
    independently. A weight that has its own key keeps that, and the other follows the Dirichlet.
    """
    concentration, share = np.array(WEIGHTS), None
    if (fixed := _fixed_weights(given)) is not None or (given is None and not censor):
        for name, weight in zip(FALSE, (0.0, 0.0) if fixed is None else fixed[1:], strict=True):
            chosen.setdefault(name, Choice(float(weight), "weights"))
    elif given is not None:
        concentration = _concentration(given)
    true, positive, negative = map(float, concentration)
    key = "" if given is None else "weights"
    if "false_negative" not in chosen:
        share = "false_negative"
        chosen[share] = Choice(_distribution(distributions.Beta, negative, true), key)
    if "false_positive" not in chosen:
        rest = true + negative if share else true
        share = share or "false_positive"
        chosen["false_positive"] = Choice(_distribution(distributions.Beta, positive, rest), key)
    priors = [chosen[name].prior for name in FALSE]
    if sum(prior for prior in priors if isinstance(prior, float)) >= 1:
        raise InputError("false_positive and false_negative must sum to less than 1.")
    if not censor and priors != [0.0, 0.0]:
        raise InputError(
            "censor=False takes every result at face value, so it has no false results. Remove "
            "the priors on their weights."
        )
    return concentration, share


def _fixed_weights(given: object) -> np.ndarray | None:
    if isinstance(given, str):
        try:
            given = ast.literal_eval(given.strip())
        except (SyntaxError, ValueError):
            return None
    if not isinstance(given, list | tuple | np.ndarray | jax.Array | int | float):
        return None
    try:
        weights = np.array(given, float)
    except (TypeError, ValueError):
        weights = np.array([])
    if not (weights.shape == (3,) and weights.min() >= 0 and np.isclose(weights.sum(), 1)):
        raise InputError(
            "Fixed `weights` must be three shares that sum to 1: true, false positive and false "
            f"negative, such as [1, 0, 0]. Got {given!r}."
        )
    return weights


def _concentration(given: object) -> np.ndarray:
    prior = read_prior("weights", given, (3,))
    if prior is None:
        return np.ones(3)
    if not isinstance(prior, distributions.Dirichlet):
        raise InputError(
            "The prior for 'weights' must be a Dirichlet, as in Dirichlet([48, 1, 1])."
        )
    return np.asarray(prior.concentration)
