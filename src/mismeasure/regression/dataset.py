"""One data set's arrays, with rows on the last axis. A batch has data sets on a first one too."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mismeasure.laws import Numbers, Response
from mismeasure.posterior.priors import Priors


class Replicates(NamedTuple):
    """An `me` term as recorded, on the scale on which its errors are Gaussian. Absent is zero."""

    values: Numbers  # (replicate, row), like the next two
    present: Numbers
    detected: Numbers
    truth: Numbers
    validated: Numbers
    unit: Numbers  # one reading's error variance over τ²
    limit: Numbers = None
    level: Numbers = None  # (level, row): whether the row is at each level of `by`

    @property
    def count(self) -> Numbers:  # type: ignore[override]
        return self.detected.sum(axis=-2)

    @property
    def mean(self) -> Numbers:
        """Of the detected readings."""
        return (self.values * self.detected).sum(axis=-2) / self.count.clip(1)

    @property
    def recorded(self) -> Numbers:
        """The mean reading, non-detects and all, which is what a naive analysis uses."""
        return self.values.sum(axis=-2) / self.present.sum(axis=-2).clip(1)

    @property
    def is_read(self) -> Numbers:
        return self.present.any(axis=-2)

    @property
    def paired(self) -> Numbers:
        """Rows that have both a true value and a detected reading."""
        return self.validated & (self.count > 0)

    @property
    def df(self) -> Numbers:
        """How many errors each row shows, without an exposure model."""
        return (self.count - ~self.validated).clip(0) * (self.unit > 0)

    def errors(self, values: Numbers) -> Numbers:
        """(replicate, row) values, as far as they bear on the errors, in units of τ.

        Without a true value, only the differences between a row's readings do.
        """
        mean = (values * self.detected).sum(axis=-2) / self.count.clip(1)
        weight = (self.unit > 0) * (self.unit + (self.unit == 0)) ** -0.5
        centred = values - (mean * ~self.validated)[..., None, :]
        return centred * self.detected * weight[..., None, :]

    @property
    def squares(self) -> Numbers:
        """Each row's sum of squared errors, on `df` degrees of freedom, if they are unbiased."""
        return (self.errors(self.values - self.truth[..., None, :]) ** 2).sum(axis=-2)


class Readings(NamedTuple):
    """An `me` term, reduced to what the likelihood needs of each row."""

    best: Numbers  # the true value on validation rows, else the mean of the detected readings
    seen: Numbers  # whether there is one
    noise: Numbers  # its error variance over τ²; `seen` and this have length 1 if all rows agree
    level: Numbers = None
    shares: Numbers = None  # (later replicate, row): its share of the mean, if it is shifted
    non_detects: Numbers = None  # (replicate, row) if they are shifted, and else summed to one
    limit: Numbers = None
    unit: Numbers = None  # as in `Replicates`, where there is a limit


class Categories(NamedTuple):
    """A discrete term's readings and true values, as the numbers of its categories, or NaN."""

    reading: Numbers
    truth: Numbers
    level: Numbers = None
    known: Numbers = None  # (2, row): the sensitivity and specificity, if they differ by row

    def tally(self, size: int, weight: Numbers) -> Numbers:
        """(level, true category, category read): the weight of the validation rows."""
        reading, truth = (x[..., None, None, :] == np.arange(size)[:, None] for x in self[:2])
        return (by_level(self.level, 1.0 * weight)[..., None, :] * truth) @ (1.0 * reading).mT

    def best(self, validated: bool = True) -> Numbers:
        """As read, unless the row is `validated`."""
        xp = self.truth.__array_namespace__()
        return xp.where(xp.isnan(self.truth) | (not validated), self.reading, self.truth)


class Curves(NamedTuple):
    """Functions of a true value, as piecewise cubics. Beyond the ends, each goes on straight."""

    first: Numbers
    step: Numbers
    cubics: Numbers  # (power, from the third down; curve; interval of an even grid)
    knots: Numbers  # from `first`. A spline needs only one interval, and so no looking up
    jumps: Numbers  # (curve, knot), in the coefficient of the third power
    edges: Numbers = None  # the least latent value above each step, if there are any
    steps: Numbers = None  # (curve, edge)

    def weighted(self, weights: Numbers) -> "Curves":
        """Their sum, as one curve."""
        return self._replace(
            cubics=(weights @ self.cubics)[:, None], jumps=(weights @ self.jumps)[None]
        )

    def at(self, latent: Numbers) -> Numbers:
        """(curve, ...)."""
        xp, intervals = latent.__array_namespace__(), self.cubics.shape[-1]
        inside = xp.clip(latent, self.first, self.first + intervals * self.step)
        interval = np.zeros((1,) * latent.ndim, int)
        if intervals > 1:
            interval = xp.clip((inside - self.first) / self.step, 0, intervals - 1).astype(int)
        along = inside - self.first - interval * self.step
        a, b, c, d = xp.asarray(self.cubics)[:, :, interval]
        value, slope = (
            ((a * along + b) * along + c) * along + d,
            (3 * a * along + 2 * b) * along + c,
        )
        for knot, jump in zip(self.knots, self.jumps.T, strict=True):
            beyond, jump = xp.maximum(along - knot, 0), jump.reshape(-1, *[1] * latent.ndim)
            value, slope = value + jump * beyond**3, slope + 3 * jump * beyond**2
        if self.edges is not None:
            for edge, step in zip(self.edges, self.steps.T, strict=True):
                value = value + step.reshape(-1, *[1] * latent.ndim) * (latent >= edge)
        return value + slope * (latent - inside)


class Sampling(NamedTuple):
    """Each row's place in a survey's design. Clusters and strata are numbered from 0."""

    cluster: Numbers
    stratum: Numbers
    clusters: Numbers  # in its stratum, with those whose rows are all left out
    copies: Numbers  # how many clusters its own stands for
    df: Numbers  # the data set's clusters less its strata


class Rows(NamedTuple):
    """What the likelihood reads. Padding is a real row that is not `used`."""

    used: Numbers
    columns: Numbers  # (column, row), of the error-free terms
    response: Response
    offset: Numbers = None
    readings: tuple[Readings, ...] = ()
    categories: tuple[Categories, ...] = ()
    curves: Curves | None = None
    share: Numbers = None  # how many rows each one stands for, once compressed
    changes: Numbers = None  # (later state of the discrete covariates, column, row)
    counts: Numbers = None  # how many identical rows each one stands for
    weight: Numbers = None  # in a survey, scaled to a mean of 1. A unit's rows share theirs
    sampling: Sampling | None = None
    leader: Numbers = None  # the place of the row that stands for its unit, if units have several
    effects: Numbers = None  # (random effect, row): what each one multiplies

    @property
    def multiplicity(self) -> Numbers:
        """How many times each row counts, whether or not it is used."""
        counts, weight = (1 if each is None else each for each in (self.counts, self.weight))
        return counts * weight

    @property
    def mass(self) -> Numbers:
        """`used`, as a weight."""
        is_plain = self.counts is None and self.weight is None
        return self.used if is_plain else self.used * self.multiplicity

    def among(self, chosen: Numbers) -> Numbers:
        """These rows, as a weight."""
        return self._replace(used=chosen).mass

    @property
    def total(self) -> Numbers:
        """How many rows are used, with those that they stand for."""
        return (self.used if self.counts is None else self.used * self.counts).sum(axis=-1)

    @property
    def leads(self) -> Numbers:
        return self.leader == np.arange(self.leader.shape[-1])

    def on_design(self, design: Numbers) -> "Rows":
        """For `Structure.exact`: with these columns, and nothing left unseen."""
        return self._replace(columns=design, readings=(), categories=(), curves=None, changes=None)

    def only(self, chosen: Numbers, room: int) -> tuple[Numbers, "Rows"]:
        """The places of one data set's `chosen` rows, and those rows, padded to `room`."""
        [index] = jnp.nonzero(chosen, size=room)
        own = jax.tree.map(
            lambda x: x[..., index] if x.shape[-1] > 1 else x, self._replace(curves=None)
        )
        return index, own._replace(curves=self.curves).without(jnp.arange(room) >= chosen.sum())

    def without(self, dropped: Numbers) -> "Rows":
        """With these rows unused, and saying nothing of how often a category is misread."""
        xp = dropped.__array_namespace__()

        def silenced(own: Categories) -> Categories:
            reading, truth = (xp.where(dropped, xp.nan, each) for each in own[:2])
            return own._replace(reading=reading, truth=truth)

        categories = tuple(map(silenced, self.categories))
        return self._replace(used=self.used & ~dropped, categories=categories)


class Dataset(NamedTuple):
    """A data set as it comes from a table."""

    rows: Rows
    replicates: tuple[Replicates, ...]
    priors: Priors
    stated: tuple[Numbers, ...] = ()  # quantiles of each τ, where a number or a prior gives it
    pattern: Numbers = None  # (pattern, row): rows alike in noise, if they can be compressed
    described: Numbers = None  # whether a row's columns are its own, if some are not

    def without(self, dropped: Numbers) -> "Dataset":
        """With these rows saying nothing at all."""
        rows, kept = self.rows.without(dropped), ~dropped[..., None, :]
        readings = tuple(
            own if own.non_detects is None else own._replace(non_detects=own.non_detects * kept)
            for own in rows.readings
        )
        replicates = tuple(own._replace(detected=own.detected & kept) for own in self.replicates)
        return self._replace(rows=rows._replace(readings=readings), replicates=replicates)


def by_row(values: Numbers, level: Numbers) -> Numbers:
    """Each row's own, from one value for each level."""
    return (
        values[0] if level is None else sum(v * own for v, own in zip(values, level, strict=True))
    )


def by_level(level: Numbers, values: Numbers) -> Numbers:
    """(level, row): the rows' values, with zeros at the levels that are not theirs."""
    return values[..., None, :] if level is None else values[..., None, :] * level


def mean_over(used: Numbers, values: Numbers) -> Numbers:
    """`used` marks rows, or weights them."""
    xp = used.__array_namespace__()
    if used.dtype != bool:
        return xp.sum(xp.where(used > 0, used * values, 0), axis=-1) / used.sum(-1).clip(1e-300)
    return xp.sum(xp.where(used, values, 0), axis=-1) / xp.maximum(used.sum(axis=-1), 1)


def combine(weights: Numbers, indices: tuple[int | None, ...], columns: Numbers) -> Numbers:
    """Σ weights[k]·columns[indices[k]], leaving out each k whose index is None."""
    placing = np.array([[index == row for index in indices] for row in range(len(columns))], float)
    placed = placing.reshape(len(columns), len(indices)) @ weights
    return placed.__array_namespace__().tensordot(placed, columns, axes=1)
