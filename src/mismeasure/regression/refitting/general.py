"""Any outcome model, by its whole likelihood: for random effects, cutpoints and splines."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from mismeasure.engine.mode import by_autodiff
from mismeasure.posterior.parameters import Values
from mismeasure.posterior.priors import Priors
from mismeasure.regression.dataset import Dataset
from mismeasure.regression.model import Regression
from mismeasure.regression.preparation import Prepared, prepare
from mismeasure.regression.refitting.base import Refitter, Solution
from mismeasure.regression.structure import Structure


@dataclasses.dataclass(frozen=True)
class General(Refitter):
    model: Regression
    data: Prepared

    @classmethod
    def around(cls, structure: Structure, dataset: Dataset, design: Array) -> Self:
        rows = dataset.rows.on_design(design)
        priors = Priors({slot: dataset.priors.limits[slot] for slot in structure.slots})
        model = Regression(structure, with_priors=False, fineness=2)
        data = prepare(structure, 0, Dataset(rows, (), priors))
        return cls(structure, data.rows, model.start(data), model, data)

    def _with(self, design: Array) -> Prepared:
        return self.data._replace(rows=self.rows._replace(columns=design))

    def whiten(self, design: Array) -> Array:
        return design  # the coordinates whiten it

    def values(self, position: Array) -> Values:
        return self.model.locate(position, self.data)[0]

    def loss(self, white: Array, position: Array) -> Array:
        return -self.model.log_density(position, self._with(white))

    def derivatives(self, white: Array, position: Array) -> tuple[Array, Array]:
        found = by_autodiff(lambda at: self.loss(white, at), self.model.work(self.data))
        _, gradient, hessian = found(position, position)
        return gradient, hessian

    def scores(self, white: Array, position: Array) -> Array:
        return self.model.scores(position, self._with(white))

    def audit(self, white: Array, solution: Solution) -> Array:
        reach = 2 * solution.covariance / jnp.sqrt(jnp.diag(solution.covariance))[:, None]
        probes = jax.vmap(self.report)(solution.position + jnp.vstack([reach, -reach]))
        own = self.model.audit(probes, self._with(white))
        return jnp.where(solution.converged, own, super().audit(white, solution))
