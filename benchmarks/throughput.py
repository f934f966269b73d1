"""`python -m benchmarks.throughput NAME SIZE` times a study, its engine alone, and its host."""

import json
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import numpy as np

import mismeasure as mm
from benchmarks import jobs
from mismeasure.engine import assessment, batching, driver
from mismeasure.engine.base import Status
from mismeasure.studies.design import Design


class Stopwatch:
    """Counts the calls of functions, and the seconds until their results are ready."""

    def __init__(self) -> None:
        self.calls, self.seconds = 0, 0.0

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = jax.block_until_ready(function(*arguments))
            self.calls, self.seconds = self.calls + 1, self.seconds + time.perf_counter() - started
            return result

        return timed


def host_share(name: str, size: int) -> dict[str, float]:
    """On one thread, what is left of a study's time without its compiled calls and diagnostics."""
    whole, chunks, programs, diagnostics = (Stopwatch() for _ in range(4))
    compiled = batching.compiled
    with (
        mock.patch.object(batching, "workers", return_value=1),
        mock.patch.object(batching, "compiled", lambda each: programs.around(compiled(each))),
        mock.patch.object(assessment, "_examine", diagnostics.around(assessment._examine)),
        mock.patch.object(Design, "run", chunks.around(Design.run)),
    ):
        whole.around(jobs.JOBS[name](size))()
    # On an accelerator the diagnostics are among the compiled calls.
    host = whole.seconds - programs.seconds - diagnostics.seconds * batching.on_cpu()
    return {
        "calls a chunk": programs.calls / chunks.calls,
        "host microseconds a fit": 1e6 * host / size,
    }


def engine_alone(name: str, size: int) -> float:
    """Converged fits a second, from prepared data on the host to summaries on the host.

    The data sets are those of one chunk of a study, over and over with new keys.
    """
    with mock.patch.object(driver, "sample", wraps=driver.sample) as sample:
        jobs.JOBS[name](min(size, 4096))()
    model, data, keys, *settings = sample.call_args_list[0].args
    data, keys = batching.take(data, np.arange(size) % len(keys)), batching.keys_for(0, range(size))
    for _ in range(2):  # the first may compile
        watch = Stopwatch()
        found = watch.around(driver.sample)(model, data, keys, *settings)
    return np.sum(found.status == Status.OK) / watch.seconds


def measure(name: str, size: int) -> dict[str, float]:
    found = jobs.measure(name, size)
    rate = (size - found["flagged"]) / found["wall"]
    rates = {"fits a second": rate, "engine alone": engine_alone(name, size)}
    return rates | host_share(name, size) | found


if __name__ == "__main__":
    warnings.simplefilter("ignore", mm.ConvergenceWarning)
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
