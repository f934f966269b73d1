"""What every estimator is given, and what it gives back."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from mismeasure.engine.batching import batch_size, batched, in_chunks, lanes, on_cpu
from mismeasure.engine.driver import Run
from mismeasure.models.preparation import Sample


@dataclasses.dataclass(frozen=True)
class Settings:
    sampler: str = "auto"
    run: Run = Run()  # noqa: RUF009  (it is immutable)
    options: Any = None


class Estimates(NamedTuple):
    """Results for a batch, with data sets on each array's first axis."""

    summary: np.ndarray  # (data set, parameter, statistic)
    status: np.ndarray
    details: Any = None  # whatever else a single fit's results need


def over_rows(function: Any, *static: Any, run: Run, sample: Sample, repeats: int = 1) -> Any:
    """Map a function that reads each data set's rows, `repeats` times over, across the batch."""
    work = sample.rows.columns[0].size + 4 * sample.rows.used.shape[1]
    width = 1 if run.alone else lanes(work * repeats, 64 if on_cpu() else 4096)
    call = batched(function, *static, width=width)
    return lambda *batch: in_chunks(call, width * min(4, -(-batch_size(batch) // (2 * width))), *batch)
