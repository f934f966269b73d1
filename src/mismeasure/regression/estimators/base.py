"""What every estimator is given, and what it gives back."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mismeasure.engine.batching import batch_size, batched, in_chunks, lanes, on_cpu, take
from mismeasure.engine.compiling import Effort
from mismeasure.engine.driver import Run
from mismeasure.errors import InputError
from mismeasure.posterior.parameters import Kind
from mismeasure.regression.estimators import wald
from mismeasure.regression.preparation import Sample
from mismeasure.regression.structure import COEFFICIENTS, SCALE, Structure


@dataclasses.dataclass(frozen=True)
class Settings:
    sampler: str = "auto"
    run: Run = Run()  # noqa: RUF009  (it is immutable)
    options: Any = None


class Estimates(NamedTuple):
    """Results for a batch, with data sets on each array's first axis."""

    summary: np.ndarray  # (data set, parameter, statistic)
    status: np.ndarray
    details: Any = None  # what else a single fit's results need
    draws: np.ndarray | None = None


class Method(NamedTuple):
    title: str
    estimate: Callable[[Structure, Sample, np.ndarray, Settings], Estimates]
    statistics: tuple[str, ...]
    roles: tuple[str, ...] | None = None  # of the parameters that it reports, if not all


def over_rows(
    function: Callable[..., Any], *static: Any, run: Run, sample: Sample, repeats: int = 1
) -> Callable[..., Any]:
    """Map a function that reads each data set's rows, `repeats` times over, across a batch."""
    work = sample.rows.columns[0].size + 4 * sample.rows.used.shape[1]
    width = 1 if run.alone else lanes(work * repeats, 32 if on_cpu() else 4096)
    light = work * repeats < (30_000 if run.alone else 15_000)
    effort = Effort.LEAST if light else Effort.SOME
    call = batched(function, *static, width=width, effort=effort, alone=run.alone)

    def over(*batch: Any) -> Any:
        return in_chunks(call, width * min(4, -(-batch_size(batch) // (2 * width))), *batch)

    return over


def from_points(
    point: wald.Point, structure: Structure, sample: Sample, roles: Any = None, extra: Any = None
) -> Estimates:
    slots = [slot for slot in structure.sizes if roles is None or slot.role in roles]
    scales = wald.Scales.of(take(sample.priors, 0), slots)
    return Estimates(
        wald.summarise(point, scales), np.asarray(point.status), (take(point, 0), scales, extra)
    )


def refuse_fixed_outcome(method: str, sample: Sample) -> None:
    for slot in {COEFFICIENTS, SCALE} & sample.priors.limits.keys():
        if sample.priors.limits[slot].are(Kind.FIXED).any():
            raise InputError(
                f"method={method!r} cannot fix a parameter of the outcome model. Use offset() for "
                "a known coefficient, or method='ml'."
            )
