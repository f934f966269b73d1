"""What every estimator is given, and what it gives back."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np

from mismeasure.engine.batching import over_datasets, take
from mismeasure.engine.driver import Posterior, Run
from mismeasure.errors import InputError
from mismeasure.laws import Numbers
from mismeasure.posterior.parameters import Slot, Support
from mismeasure.posterior.priors import Priors
from mismeasure.regression.dataset import Dataset
from mismeasure.regression.estimators import wald
from mismeasure.regression.preparation import Prepared, prepare, room_for_non_detects
from mismeasure.regression.structure import Structure

Result = TypeVar("Result")


class Path(NamedTuple):
    """SIMEX's outcome parameters at each ζ from 0 up, and the fitted curve from −1 up."""

    zeta: Numbers
    means: Numbers
    curve: Numbers


class Estimate(NamedTuple):
    """Results for a batch, with data sets on each array's first axis."""

    summary: np.ndarray  # (data set, parameter, statistic)
    status: np.ndarray
    priors: Priors  # with the defaults, if they were used
    fineness: np.ndarray  # how many times the quadrature was refined
    posterior: Posterior | None = None
    point: wald.Point | None = None  # the normal approximation, where there is no posterior
    path: Path | None = None


@dataclasses.dataclass(frozen=True)
class Estimator:
    """A way to fit. Its class attributes say what it needs, so that nothing asks for its name."""

    name: ClassVar[str]
    title: ClassVar[str]
    statistics: ClassVar[tuple[str, ...]] = wald.STATISTICS
    uses_priors: ClassVar[bool] = False
    models_error: ClassVar[bool] = True
    models_truth: ClassVar[bool] = True  # else it takes readings as recorded, and needs one a row
    uses_likelihood: ClassVar[bool] = False  # else it refits the outcome on a design taken as exact

    run: Run
    sampler: str = "auto"

    def estimate(self, structure: Structure, batch: Dataset, keys: np.ndarray) -> Estimate:
        raise NotImplementedError

    def with_options(self, options: object) -> "Estimator":
        if options:
            raise InputError(f"method={self.name!r} takes no options. They are for method='simex'.")
        return self

    def keeping_draws(self, keep: bool) -> "Estimator":
        return dataclasses.replace(self, run=dataclasses.replace(self.run, keep_draws=keep))

    def slots(self, structure: Structure) -> list[Slot]:
        """Those that it reports."""
        return list(structure.slots)

    def obstacle(self, structure: Structure, whole: Dataset) -> str | None:
        """Why it cannot serve this model, and what can."""
        if self.uses_likelihood:
            return None
        if self.models_error and not structure.errors:
            return f"method={self.name!r} corrects an me() or mc() term, and there is none."
        if any(Support.FIXED in whole.priors.limits[s].kinds for s in structure.outcome_slots):
            return (
                f"method={self.name!r} cannot fix a parameter of the outcome model. Use offset() "
                "for a known coefficient, or method='ml'."
            )
        return None

    def over(
        self, batch: Dataset, function: Callable[..., Result], *static: Hashable, repeats: int = 1
    ) -> Callable[..., Result]:
        """Map a function that reads each data set's rows, `repeats` times over, across a batch."""
        work = math.prod(batch.rows.columns.shape[1:]) + 4 * batch.rows.used.shape[1]
        return over_datasets(function, *static, work=work * repeats, alone=self.run.alone)

    def prepared(self, structure: Structure, batch: Dataset) -> Prepared:
        return self.over(batch, prepare, structure, room_for_non_detects(structure, batch))(batch)

    def from_points(self, point: wald.Point, structure: Structure, batch: Dataset) -> Estimate:
        scales = wald.Scales.of(structure, take(batch.priors, 0), self.slots(structure))
        summary = wald.summarise(point, scales, self.run.level)
        status = np.asarray(point.status)
        return Estimate(summary, status, batch.priors, np.zeros_like(status), point=point)
