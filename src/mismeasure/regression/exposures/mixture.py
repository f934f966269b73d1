"""x given z is αᵀz + λ·ξ, where ξ is a mixture of three Gaussians with mean 0 and variance 1.

So α and λ keep their meanings. Several true values share the components, and are jointly normal
within each. The components themselves are barely identified: they are held by weak priors under
every method, and what is reported in their place is the skewness and the excess kurtosis.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import distributions

from mismeasure.posterior.parameters import (
    REAL,
    DefaultPrior,
    Parameters,
    Slot,
    Start,
    Starts,
    Values,
)
from mismeasure.regression.assumptions.base import Assumption
from mismeasure.regression.dataset import Dataset, mean_over
from mismeasure.regression.exposures.base import GaussianMixture
from mismeasure.regression.exposures.normal import Normal
from mismeasure.regression.measurement.base import Proxy
from mismeasure.regression.parts import Design, Gaussian, Labels

# Orthonormal, so that independent priors on two contrasts treat the three components alike.
CONTRASTS = np.array([[-1, 0, 1], [1, -2, 1]]) / np.sqrt([[2], [6]])
LOG_WEIGHT_SD, MEAN_SD, LOG_SD_SD = 2.0, 4.0, 0.7  # means are in units of a component's usual SD
# A right-skewed shape to start from.
_LOG_WEIGHTS, _MEANS, _LOG_SDS = np.log([0.5, 0.35, 0.15]), [-1, 0.5, 3], np.log([0.6, 1, 1.7])


@dataclasses.dataclass(frozen=True)
class Mixture(Normal):
    mixed: tuple[int, ...] = ()  # the terms whose means and SDs differ between components

    @classmethod
    def of(cls, stated: Sequence[str | None], modelled: tuple[int, ...], design: Design) -> Self:
        return cls(
            len(stated), modelled, design, tuple(j for j in modelled if stated[j] != "normal")
        )

    @property
    def components(self) -> int:
        return CONTRASTS.shape[1]

    @property
    def log_weights(self) -> Slot:
        return Slot("log_weights", self.terms - 1)

    @property
    def vine(self) -> Slot:
        return Slot("correlation_within", self.terms - 1)

    def parameters(self, labels: Labels) -> dict[Slot, Parameters]:
        def hidden(slot: Slot, size: int, domain: tuple[float, float] = REAL) -> None:
            names = [f"{slot.role}[{slot.term}, {k}]" for k in range(size)]
            declared[slot] = Parameters(names, domain, takes_prior=False, is_hidden=True)

        declared = super().parameters(labels)
        declared[self.correlation] = declared[self.correlation]._replace(is_derived=True)
        for j in self.mixed:
            names = [f"exposure_{each}[{labels.terms[j]}]" for each in ("skewness", "kurtosis")]
            declared[Slot("shape", j)] = Parameters(names, takes_prior=False, is_derived=True)
            hidden(Slot("components", j), 2 * len(CONTRASTS))
        hidden(self.log_weights, len(CONTRASTS))
        hidden(self.vine, len(self.pairs), (-1.0, 1.0))
        return declared

    def _standard(self, values: Values) -> tuple[Array, dict[int, tuple[Array, Array]]]:
        """The weights, and each modelled term's means and SDs of ξ."""
        weights = jax.nn.softmax(values[self.log_weights] @ CONTRASTS)
        shapes = dict.fromkeys(self.modelled, (0 * weights, weights**0))
        for j in self.mixed:
            means, log_sds = values[Slot("components", j)].reshape(2, -1) @ CONTRASTS
            means, variances = means - weights @ means, jnp.exp(2 * log_sds)
            total = 1 + weights @ means**2
            shapes[j] = means / jnp.sqrt(total), jnp.sqrt(variances / (weights @ variances) / total)
        return weights, shapes

    def given_covariates(self, values: Values, columns: Array) -> GaussianMixture:
        within = values | {self.correlation: values.get(self.vine, jnp.zeros(0))}
        (mean, covariance), (weights, shapes) = (
            self.moments(within, columns),
            self._standard(values),
        )
        ones = jnp.ones_like(weights)
        means = [ones[:, None] * each for each in mean]
        scales = [shapes[j][1] if j in shapes else ones for j in range(self.terms)]
        for j in self.mixed:
            means[j] += (values[self.sd(j)] * shapes[j][0])[:, None]
        covariance = [
            [entry * own * other for entry, other in zip(row, scales, strict=True)]
            for row, own in zip(covariance, scales, strict=True)
        ]
        return GaussianMixture(jnp.log(weights), Gaussian(means, covariance))

    def constrained(self, values: Values) -> tuple[Values, Array]:
        (found, log_jacobian), (weights, shapes) = (
            super().constrained(values),
            self._standard(values),
        )
        for j in self.mixed:
            mean, sd = shapes[j]
            third, fourth = mean**3 + 3 * mean * sd**2, mean**4 + 6 * (mean * sd) ** 2 + 3 * sd**4
            found[Slot("shape", j)] = jnp.stack([third, fourth - 3]) @ weights
        if self.pairs:
            products = [
                shapes[i][0] * shapes[k][0] + within * shapes[i][1] * shapes[k][1]
                for (i, k), within in zip(self.pairs, found[self.vine], strict=True)
            ]
            found[self.correlation] = jnp.stack(products) @ weights
        return found, log_jacobian

    def starts(self, dataset: Dataset, proxies: Sequence[Proxy]) -> tuple[Starts, dict[int, Array]]:
        def start(value: Array, sd: np.ndarray) -> Start:
            return Start(
                value, jnp.asarray(sd / 2), prior=DefaultPrior(distributions.Normal, (0.0, sd))
            )

        starts, filled = super().starts(dataset, proxies)
        starts[self.log_weights] = start(
            jnp.asarray(CONTRASTS @ _LOG_WEIGHTS), np.full(2, LOG_WEIGHT_SD)
        )
        for j in self.mixed:
            residuals = filled[j] - starts[self.mean(j)].value @ self.design.of(
                dataset.rows.columns
            )
            side = jnp.where(mean_over(proxies[j].seen, residuals**3) < 0, -1, 1)
            value = jnp.append(side * (CONTRASTS @ _MEANS), CONTRASTS @ _LOG_SDS)
            starts[Slot("components", j)] = start(value, np.repeat([MEAN_SD, LOG_SD_SD], 2))
        return starts, filled

    def assumptions(self) -> list[Assumption]:
        return [each for each in super().assumptions() if each.term not in self.mixed]
