"""x given z ~ Normal(αᵀz, λ²). Several true values are jointly normal."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import distributions

from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import (
    POSITIVE,
    DefaultPrior,
    Parameters,
    Slot,
    Start,
    Starts,
    Values,
)
from mismeasure.regression.assumptions.base import Assumption
from mismeasure.regression.assumptions.exposure import GaussianTruth
from mismeasure.regression.dataset import Dataset, combine
from mismeasure.regression.exposures.base import Exposure, GaussianMixture
from mismeasure.regression.least_squares import Guess, check_rank, regress
from mismeasure.regression.measurement.base import Proxy
from mismeasure.regression.parts import Check, Design, Gaussian, Inspection, Labels

LEAST_RELIABILITY = 0.1  # for starting values and the scale of priors only


@dataclasses.dataclass(frozen=True)
class Normal(Exposure):
    terms: int = 0
    modelled: tuple[int, ...] = ()
    design: Design = Design()  # noqa: RUF009  (it is immutable)

    @classmethod
    def of(cls, stated: Sequence[str | None], modelled: tuple[int, ...], design: Design) -> Self:
        return cls(len(stated), modelled, design)

    @property
    def correlation(self) -> Slot:
        return Slot("correlation", self.terms - 1)

    @property
    def vine(self) -> Slot:
        """The correlations that are sampled."""
        return self.correlation

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return list(itertools.combinations(self.modelled, 2))

    def parameters(self, labels: Labels) -> dict[Slot, Parameters]:
        declared, terms = {}, labels.terms
        for j in self.modelled:
            names = [f"exposure[{terms[j]}, {labels.columns[c]}]" for c in self.design.columns]
            declared[self.mean(j)] = Parameters(names, group="coefficients")
            declared[self.sd(j)] = Parameters([f"exposure_sd[{terms[j]}]"], POSITIVE, "variances")
        names = [f"exposure_corr[{terms[i]}, {terms[k]}]" for i, k in self.pairs]
        return declared | {self.correlation: Parameters(names, (-1.0, 1.0), takes_prior=False)}

    def moments(self, values: Values, columns: Array) -> Gaussian:
        mean: list[Numbers] = [0.0] * self.terms
        covariance: list[list[Numbers]] = [[0.0] * self.terms for _ in mean]
        for j in self.modelled:
            mean[j] = combine(values[self.mean(j)], self.design.columns, columns)
            covariance[j][j] = values[self.sd(j)][0] ** 2
        for place, (i, k) in enumerate(self.pairs):
            scale = values[self.sd(i)][0] * values[self.sd(k)][0]
            covariance[i][k] = covariance[k][i] = scale * values[self.correlation][place]
        return Gaussian(mean, covariance)

    def given_covariates(self, values: Values, columns: Array) -> GaussianMixture:
        one = jax.tree.map(lambda each: jnp.asarray(each)[None], self.moments(values, columns))
        return GaussianMixture(jnp.zeros(1), one)

    def starts(self, dataset: Dataset, proxies: Sequence[Proxy]) -> tuple[Starts, dict[int, Array]]:
        starts, filled, design = {}, {}, self.design.of(dataset.rows.columns)
        for j in self.modelled:
            value, seen, exact, noise, error_variance, _ = proxies[j]
            weights = dataset.rows.among(seen)
            guess, limits = Guess.of(value, weights), dataset.priors.limits[self.mean(j)]
            starts[self.mean(j)], spread, _ = regress(
                limits, design, weights, guess, self.design.levels
            )
            filled[j] = jnp.where(seen, value, starts[self.mean(j)].value @ design)
            variance = spread**2 - (1 - exact) * noise * error_variance
            variance = jnp.maximum(variance, LEAST_RELIABILITY * spread**2)
            # A true value with no spread is no exposure, so this prior keeps away from zero.
            prior = DefaultPrior(distributions.Gamma, (2.0, 1 / jnp.maximum(guess.unit, spread)))
            starts[self.sd(j)] = Start.positive(jnp.sqrt(variance), prior)
        if size := len(self.pairs):
            starts[self.vine] = Start(jnp.zeros(size), jnp.ones(size))
        return starts, filled

    def constrained(self, values: Values) -> tuple[Values, Array]:
        """Correlations from the partial ones of a C-vine (Lewandowski, Kurowicka and Joe 2009)."""
        if not self.pairs:
            return {}, jnp.zeros(())
        size, partial, correlations = len(self.modelled), values[self.vine], []
        vine = dict(zip(itertools.combinations(range(size), 2), partial, strict=True))
        for (i, k), value in vine.items():
            for given in reversed(range(i)):
                a, b = vine[given, i], vine[given, k]
                value = value * jnp.sqrt((1 - a**2) * (1 - b**2)) + a * b
            correlations.append(value)
        powers = np.array([(size - i - 2) / 2 for i, _ in vine])
        return {self.vine: jnp.stack(correlations)}, powers @ jnp.log1p(-(partial**2))

    def assumptions(self) -> list[Assumption]:
        return [GaussianTruth(j) for j in self.modelled]

    def checks(self, seen: Inspection) -> Iterator[Check]:
        for j in self.modelled:
            yield from self._check_term(j, seen)

    def _check_term(self, term: int, seen: Inspection) -> Iterator[Check]:
        name, readings = seen.labels.terms[term], seen.batch.rows.readings[term]
        used, needed = seen.batch.rows.used & readings.seen, len(self.design.columns) + 2
        yield Check(
            seen.batch.rows._replace(used=used).total < needed,
            lambda i: (
                f"Too few rows have a reading of {name!r}: {used[i].sum()}, and its exposure model "
                f"needs at least {needed}."
            ),
        )
        columns = [self.design.of(seen.columns), readings.best[:, None]]
        yield check_rank(
            used.__array_namespace__().concatenate(columns, axis=1),
            used,
            [*(seen.labels.columns[c] for c in self.design.columns), name],
            f" in the rows with a reading of {name!r}",
        )
