"""`python -m benchmarks.throughput NAME SIZE` times a study, or with no size its host."""

import json
import sys
import time
import warnings
from typing import Any
from unittest import mock

import jax
import numpy as np

import mismeasure as mm
from benchmarks import jobs
from mismeasure.engine import batching, driver
from mismeasure.engine.base import Status
from mismeasure.studies.design import Chunk
from mismeasure.studies.storage import Folder

CHUNK = 4096


def host_share(name: str, repeats: int = 5) -> dict[str, float]:
    """The CPU time of a chunk of a study, from simulating to storing, less its compiled calls.

    The chunk runs once, and then again with each call's results played back. A CPU takes the
    accelerator's path here, so that the host has only the host's work.
    """
    with mock.patch.object(Folder, "write", autospec=True, side_effect=Folder.write) as write:
        jobs.JOBS[name](8)()
    folder, chunk = write.call_args.args[0], Chunk(0, 0, CHUNK)
    call, recorded, seconds = batching._call, [], []

    def record(*arguments: Any) -> Any:
        recorded.append(jax.block_until_ready(call(*arguments)))
        return recorded[-1]

    memory = 2**36 if batching.on_cpu() else batching._device_memory()
    with (
        mock.patch.multiple(jax, default_backend=lambda: "gpu"),
        mock.patch.multiple(
            batching, _device_memory=lambda: memory, workers=lambda: 1, _call=record
        ),
    ):
        folder.design.run(chunk)
        for _ in range(repeats):
            results = iter(recorded)
            with mock.patch.object(batching, "_call", lambda *_, own=results: next(own)):
                started = time.process_time()
                folder.write(chunk, folder.design.run(chunk))
                seconds.append(time.process_time() - started)
    return {"calls a chunk": len(recorded), "host microseconds a fit": 1e6 * min(seconds) / CHUNK}


def engine_alone(name: str, size: int) -> float:
    """Converged fits a second, from prepared data on the host to summaries on the host.

    The data sets are those of one chunk of a study, over and over with new keys.
    """
    with mock.patch.object(driver, "sample", wraps=driver.sample) as sample:
        jobs.JOBS[name](min(size, CHUNK))()
    model, data, keys, *settings = sample.call_args_list[0].args
    data, keys = batching.take(data, np.arange(size) % len(keys)), batching.keys_for(0, range(size))
    for _ in range(2):  # the first may compile
        started = time.perf_counter()
        found = driver.sample(model, data, keys, *settings)
    return np.sum(found.status == Status.OK) / (time.perf_counter() - started)


def measure(name: str, size: int) -> dict[str, float]:
    found = jobs.measure(name, size)
    rate = (size - found["flagged"]) / found["wall"]
    return {"fits a second": rate, "engine alone": engine_alone(name, size)} | found


if __name__ == "__main__":
    warnings.simplefilter("ignore", mm.ConvergenceWarning)
    name, *size = sys.argv[1:]
    print(json.dumps(measure(name, int(size[0])) if size else host_share(name)))
