"""Each cluster adds Zb to η, with b ~ Normal(0, RRᵀ): an intercept, a slope, or both."""

import dataclasses
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import distributions

from mismeasure.engine import linalg
from mismeasure.posterior.parameters import (
    POSITIVE,
    DefaultPrior,
    Parameters,
    Slot,
    Start,
    Starts,
    Values,
)
from mismeasure.regression.dataset import Rows
from mismeasure.regression.least_squares import PRIOR_WIDTH, dependent, mean_root
from mismeasure.regression.parts import Check, Inspection, Labels, Part

SDS, CORRELATION, ROOT = (Slot(f"effect_{role}") for role in ("sds", "correlation", "root"))


@dataclasses.dataclass(frozen=True)
class RandomEffects(Part):
    size: int
    has_intercept: bool
    beside_noise: (
        bool  # whether the outcome has an SD of its own, which lone rows cannot tell apart
    )
    # Whether the default priors hold. They are for the intercept at the slope's mean.
    is_centred: bool = False

    def parameters(self, labels: Labels) -> dict[Slot, Parameters]:
        names = [labels.effects[k] for k in range(self.size)]
        pairs = [f"corr[{labels.grouping}, {', '.join(names)}]"] * (self.size - 1)
        sds = [f"sd[{labels.grouping}, {name}]" for name in names]
        entries = [f"{ROOT.role}[{k}]" for k in range(self.size**2)]
        return {
            SDS: Parameters(sds, POSITIVE, "variances", reaches_edge=True),
            CORRELATION: Parameters(pairs, (-1.0, 1.0), takes_prior=False),
            ROOT: Parameters(entries, takes_prior=False, is_hidden=True, is_derived=True),
        }

    def starts(self, rows: Rows, unit: Array, residual_sd: Array) -> Starts:
        """Effects on orthonormal columns start independent, and of one size.

        The root's `unit` is what takes centred effects to those that are reported.
        """
        whitener = linalg.invert_triangle(mean_root(rows.effects, rows.mass))
        size = jnp.clip(residual_sd, unit / 4, unit) / 2 if self.beside_noise else 0.7 * unit
        shear = jnp.eye(self.size)
        if self.is_centred:
            shear = shear.at[0, 1].set(whitener[0, 1] / whitener[1, 1])
        centred = (2 * jnp.eye(self.size) - shear) @ whitener
        own, prior = (
            self.from_root(size * centred),
            PRIOR_WIDTH * unit * jnp.linalg.norm(centred, axis=1),
        )
        starts = {
            SDS: Start.positive(own[SDS], DefaultPrior(distributions.HalfNormal, (prior,))),
            ROOT: Start(size * whitener.ravel(), shear),
        }
        if self.size > 1:
            starts[CORRELATION] = Start(own[CORRELATION], 1 - own[CORRELATION] ** 2)
        return starts

    def from_root(self, root: Array) -> Values:
        sds = jnp.sqrt(jnp.sum(root**2, axis=1) + 1e-300)
        found = {SDS: sds, ROOT: root.ravel()}
        if self.size > 1:
            found[CORRELATION] = (root[0] @ root[1] / sds.prod()).clip(-1 + 1e-12, 1 - 1e-12)[None]
        return found

    def unbounded(self, raw: Values, starts: Starts) -> Values:
        """From the entries of a triangle, of either sign.

        An SD of 0 or a correlation of 1 is then a maximum like any other, and not an edge.
        """
        triangle = jnp.diag(1 + raw[SDS])
        if self.size > 1:
            triangle = triangle.at[1, 0].set(raw[CORRELATION][0])
        return self.from_root(starts[ROOT].value.reshape(self.size, -1) @ triangle)

    def with_root(self, values: Values, starts: Starts) -> Values:
        if self.size == 1:
            return {ROOT: values[SDS]}
        [first, second], [correlation] = values[SDS], values[CORRELATION]
        rest = second * jnp.sqrt(1 - correlation**2)
        return {
            ROOT: (
                starts[ROOT].unit @ jnp.array([[first, 0], [second * correlation, rest]])
            ).ravel()
        }

    def loadings(self, values: Values, rows: Rows) -> list[Array]:
        """What each row's η gains from each of the standard normals behind its effects."""
        root = values[ROOT].reshape(self.size, -1)
        if self.size == 1 and self.has_intercept:
            return [root[0]]
        return [sum(map(jnp.multiply, column, rows.effects)) for column in root.T]  # type: ignore[misc]

    def checks(self, seen: Inspection) -> Iterator[Check]:
        rows, name = seen.batch.rows, seen.labels.grouping
        clusters = np.sum(rows.leads & rows.used, axis=1)
        yield Check(
            clusters < 2,
            lambda _: (
                f"{name} has a single group, so nothing shows how groups differ. Remove the random "
                "effect."
            ),
        )
        yield Check(
            (rows.total == clusters) & self.beside_noise,
            lambda _: (
                f"Each {name} has one row, so its effect cannot be told from the row's own noise. "
                "Remove the random effect."
            ),
        )
        yield Check(
            dependent(rows.effects, rows.used).any(axis=1),
            lambda _: f"The random slope's column is constant. Write (1 | {name}).",
        )
