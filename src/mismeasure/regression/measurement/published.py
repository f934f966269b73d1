"""Classical error of a stated reliability r = var(x) / var(w), not given the covariates.

So τ² = var(x)·(1 − r) / r, where var(x) is λ² plus the variance of the exposure model's means.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array

from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import UNIT, Parameters, Slot, Start, Starts, Values
from mismeasure.regression.assumptions.base import Assumption
from mismeasure.regression.assumptions.readings import OwnSize, StatedReliability, StatedSize
from mismeasure.regression.dataset import Dataset, mean_over
from mismeasure.regression.measurement.base import Evidence, Proxy
from mismeasure.regression.measurement.classical import Classical
from mismeasure.regression.measurement.identification import WEIGHTS
from mismeasure.regression.parts import Design, Labels


@dataclasses.dataclass(frozen=True)
class Published(Classical):
    @property
    def stated_by(self) -> Slot:
        return Slot("reliability", self.term)

    @property
    def is_plain(self) -> bool:
        return False  # Gibbs's steps do not know of the tie between τ and λ

    def obstacle(self, name: str) -> str | None:
        if self.has_limit or self.levels > 1 or not self.has_true_value:
            return f"A reliability for {name!r} serves a covariate, with no lod= or by=."
        return super().obstacle(name)

    def parameters(self, labels: Labels) -> dict[Slot, Parameters]:
        declared = super().parameters(labels)
        declared[self.sd] = declared[self.sd]._replace(is_derived=True, takes_prior=False)
        own = Parameters([f"reliability[{labels.terms[self.term]}]"], UNIT)
        return {self.stated_by: own} | declared

    def assumptions(self) -> list[Assumption]:
        kept = super().assumptions()
        own = [each for each in kept if not isinstance(each, StatedSize | OwnSize)]
        return own + [StatedReliability(self.term)] * (len(own) < len(kept))

    def stated_sds(self, dataset: Dataset) -> Numbers:
        """`Dataset.stated` holds quantiles of r."""
        own = dataset.replicates[self.term]
        read = dataset.rows.among(own.present[..., 0, :] & dataset.rows.used)
        first = own.values[..., 0, :]
        variance = mean_over(read, (first - mean_over(read, first)[..., None]) ** 2)
        return (variance[..., None] * (1 - dataset.stated[self.term][..., ::-1])) ** 0.5

    def by_moments(self, dataset: Dataset, weight: Numbers) -> tuple[Array, Array]:
        return self.stated_sds(dataset) @ WEIGHTS / WEIGHTS.sum(), jnp.asarray(jnp.inf)

    def starts(
        self, dataset: Dataset, evidence: Evidence, exposure: Design
    ) -> tuple[Starts, Proxy]:
        starts, proxy = super().starts(dataset, evidence, exposure)
        sd, usual = self.by_moments(dataset, 1)[0], dataset.stated[self.term] @ WEIGHTS
        starts[self.sd] = Start(sd[None], sd[None])
        starts[self.stated_by] = Start(usual[None], (usual * (1 - usual))[None])
        return starts, proxy._replace(error_variance=sd**2)

    def located(
        self, values: Values, starts: Starts, exposure: tuple[Slot, Slot], covariance: Array
    ) -> tuple[Values, Array | float]:
        """λ's coordinate is that of its value at the first r, since the data fix var(w)."""
        [reliability], (mean, sd) = values[self.stated_by], exposure
        first, explained = (
            starts[sd].value[0] ** 2,
            starts[mean].value @ covariance @ starts[mean].value,
        )
        growth = (first + explained) / first * (reliability / starts[self.stated_by].value[0] - 1)
        scale = jnp.sqrt((1 + growth + jnp.hypot(1 + growth, 0.1)) / 2)
        variance = (values[sd] * scale) ** 2 + values[mean] @ covariance @ values[mean]
        found = {sd: values[sd] * scale, self.sd: jnp.sqrt(variance * (1 / reliability - 1))}
        return found, jnp.log(scale)
