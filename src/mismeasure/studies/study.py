"""A simulation study, run in chunks on this machine, in shards, or on a Dask cluster."""

import contextlib
import dataclasses
import itertools
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from mismeasure.engine.batching import in_parallel, on_cpu, progress, take
from mismeasure.errors import InputError
from mismeasure.posterior.settings import checked_seed, whole_number
from mismeasure.studies.design import (
    Chunk,
    Design,
    expand,
    identify,
    simulate_replicates,
)
from mismeasure.studies.result import StudyResult
from mismeasure.studies.storage import Folder
from mismeasure.tables.table import as_columns

MOST_REPLICATES = 10**7 - 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study:
    """A design to simulate. `dataclasses.replace` makes a variant of one.

    Attributes:
        simulate: `simulate(key, **scenario)` gives a dict of JAX arrays, one a column.
        scenarios: Each setting's values. Every combination is run.
        analyses: By name, the arguments of `fit`, `kinetics` or `sample` other than the data, or a
            function of the scenario that gives them. Every analysis sees the same data sets.
        truth: `truth(**scenario)` gives the parameters' true values; or a dict of them.
        replicates: How many data sets a scenario gets unless `run` is told otherwise.
    """

    simulate: Callable[..., Mapping[str, Any]]
    scenarios: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    analyses: Mapping[str, Mapping[str, Any] | Callable[..., Mapping[str, Any]]]
    truth: Callable[..., Mapping[str, float]] | Mapping[str, float]
    replicates: int = 1000

    def __post_init__(self) -> None:
        expand(self.scenarios)
        if not isinstance(self.analyses, Mapping) or not self.analyses:
            raise InputError("`analyses` must map one or more names to the arguments of a fit.")

    def data(
        self, replicate: int, scenario: Mapping[str, Any] | None = None, *, seed: int = 0
    ) -> pd.DataFrame:
        """The data set that this replicate of this scenario was given, to look at or refit."""
        known = {identify(each): each for each in expand(self.scenarios)}
        chosen = known.get(identify(dict(scenario or {})))
        if chosen is None:
            raise InputError(
                f"{scenario} is not a scenario of this study, whose settings are {self.scenarios}."
            )
        replicate = whole_number("replicate", replicate, 0, MOST_REPLICATES)
        data = simulate_replicates(
            self.simulate, chosen, checked_seed(seed), replicate, replicate + 1
        )
        return pd.DataFrame(take(as_columns(data), 0))

    def _design(self, seed: int) -> Design:
        scenarios = expand(self.scenarios)
        analyses = [
            {name: _for(s, each) for name, each in self.analyses.items()} for s in scenarios
        ]
        truths = [
            {name: float(value) for name, value in _for(s, self.truth).items()} for s in scenarios
        ]
        return Design(self.simulate, scenarios, analyses, truths, seed)

    def run(
        self,
        replicates: int | None = None,
        seed: int = 0,
        out: str | os.PathLike[str] | None = None,
        *,
        shard: str | None = None,
        scheduler: Any = None,
        chunk_size: int | None = None,
    ) -> StudyResult:
        """Run whatever `out` does not hold yet.

        Args:
            replicates: Data sets per scenario. More than `out` holds extends it.
            seed: With a scenario's values and a replicate's number, it fixes that data set.
            out: A folder for finished chunks and the results.
            shard: "I/N", for job I of N that share `out`. The last to finish writes the results.
            scheduler: A Dask scheduler's address, or a Dask client.
            chunk_size: Replicates per chunk. A folder keeps the size that it was made with.
        """
        replicates = whole_number(
            "replicates", self.replicates if replicates is None else replicates, 1, MOST_REPLICATES
        )
        chunk_size = whole_number("chunk_size", chunk_size or (128 if on_cpu() else 4096), 1, 10**6)
        index, shards = _read_shard(shard, out)
        design = self._design(checked_seed(seed))
        description = design.describe()
        folder = Folder(
            Path(tempfile.mkdtemp() if out is None else out).expanduser(), description, chunk_size
        )
        if out is None:
            weakref.finalize(folder, shutil.rmtree, folder.path, ignore_errors=True)
        remaining = folder.remaining(len(design.scenarios), replicates)
        chunks = [chunk for place, chunk in remaining if place % shards == index]

        total = sum(chunk.stop - chunk.start for chunk in chunks)
        with progress(total, "data sets") as bar:

            def keep(chunk: Chunk, table: pd.DataFrame) -> None:
                folder.write(chunk, table)
                bar.update(chunk.stop - chunk.start)

            if scheduler is None:
                in_parallel(lambda chunk: keep(chunk, design.run(chunk)), chunks)
            else:
                _run_on_dask(scheduler, design, chunks, keep)
        result = StudyResult(design, folder, replicates)
        if out is not None and not result.remaining:
            result.save()
        return result


def _for(scenario: Mapping[str, Any], given: Any) -> Any:
    try:
        return given(**scenario) if callable(given) else given
    except TypeError as error:
        raise InputError(
            f"`truth` and analyses are called with {scenario} as keywords: {error}."
        ) from error


def _read_shard(shard: str | None, out: Any) -> tuple[int, int]:
    """Job arrays count from 0 or from 1, so 0/N and N/N are the same shard."""
    if shard is None:
        return 0, 1
    match = re.fullmatch(r"(\d+)/([1-9]\d*)", str(shard))
    if not match or int(match[1]) > int(match[2]):
        raise InputError(f"shard={shard!r} must be I/N, with I from 1 to N (or from 0 to N − 1).")
    if out is None:
        raise InputError("Shards need a folder to share. Give `out`.")
    return int(match[1]) % int(match[2]), int(match[2])


def _run_on_dask(
    scheduler: Any, design: Design, chunks: list[Chunk], keep: Callable[[Chunk, pd.DataFrame], None]
) -> None:
    """Results come back to this process, so the workers need not see the folder."""
    try:
        from distributed import Client, as_completed
    except ImportError as error:
        raise InputError("`scheduler` needs Dask, which the `dask` extra installs.") from error

    with (
        Client(scheduler)
        if isinstance(scheduler, str)
        else contextlib.nullcontext(scheduler) as client
    ):
        waiting, finishing = iter(chunks), as_completed()
        running: dict[Any, Chunk] = {}

        def top_up() -> None:
            # Only a few wait at a time, which bounds the memory that their results hold.
            room = 4 + 2 * sum(client.nthreads().values()) - len(running)
            for chunk in itertools.islice(waiting, max(room, 0)):
                future = client.submit(design.run, chunk, pure=False)
                running[future] = chunk
                finishing.add(future)

        top_up()
        for future in finishing:
            keep(running.pop(future), future.result())
            top_up()
