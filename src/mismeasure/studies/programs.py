"""A user's JAX function as it was traced, so that compiled code is keyed by what it computes."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from mismeasure.engine.base import PyTree
from mismeasure.engine.tracing import fingerprint


@dataclasses.dataclass(frozen=True)
class Program:
    fingerprint: str
    results: jax.tree_util.PyTreeDef
    steps: ClosedJaxpr = dataclasses.field(compare=False)

    @classmethod
    def of(cls, function: Callable[..., PyTree], *arguments: PyTree) -> Self:
        trace = jax.make_jaxpr(lambda *own: function(*own), return_shape=True)  # so none is reused
        steps, results = trace(*arguments)
        return cls(fingerprint(steps), jax.tree.structure(results), steps)

    @property
    def numbers(self) -> int:
        """Roughly how many one data set holds while it runs."""
        steps = self.steps.jaxpr
        made = [each for step in steps.eqns for each in step.outvars]
        largest = max((getattr(each.aval, "size", 1) for each in made), default=1)
        return max(1, largest, sum(getattr(each.aval, "size", 1) for each in steps.outvars))

    @property
    def calls_back(self) -> bool:
        """Whether it calls Python, which its fingerprint does not see."""
        return "callback" in str(self.steps)

    def __call__(self, *arguments: PyTree) -> PyTree:
        found = jaxpr_as_fun(self.steps)(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(self.results, found)

    def over(self, *batch: PyTree) -> PyTree:
        return jax.vmap(self)(*batch)
