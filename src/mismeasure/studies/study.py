"""A simulation study, run in chunks on this machine, in shards, or on a Dask cluster."""

import contextlib
import dataclasses
import itertools
import math
import os
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pandas as pd
import pyarrow as pa

from mismeasure.engine.batching import in_parallel, on_cpu, progress, take
from mismeasure.errors import InputError
from mismeasure.posterior.settings import checked_seed, whole_number
from mismeasure.studies import resuming
from mismeasure.studies.design import Arguments, Chunk, Design
from mismeasure.studies.manifest import Manifest
from mismeasure.studies.result import StudyResult
from mismeasure.studies.scenarios import Scenario, expand, identify
from mismeasure.studies.simulation import simulation_of
from mismeasure.studies.storage import Folder
from mismeasure.studies.truth import TruthCheck
from mismeasure.tables.table import as_columns

if TYPE_CHECKING:
    from distributed import Client, Future

Given = TypeVar("Given")

MOST_REPLICATES = 10**7 - 1
# A shard starts by checking this many of each scenario's stored replicates. The last checks all.
CHECKED_BY_EACH_SHARD = 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study:
    """A design to simulate. `dataclasses.replace` makes a variant of one.

    Attributes:
        simulate: `simulate(key, **scenario)` gives a dict of JAX arrays, one a column. A first
            parameter named `rng` gets a NumPy Generator instead.
        scenarios: Each setting's values, of which every combination is run; or a list of dicts.
        analyses: By name, the arguments of `fit`, `kinetics` or `sample` other than the data, or
            `{"estimator": function}`; or a function of the scenario that gives them. `"derive"`
            adds estimands. Every analysis sees the same data sets.
        truth: `truth(**scenario)` gives the parameters' true values; or a dict of them.
        replicates: How many data sets a scenario gets unless `run` is told otherwise.
    """

    simulate: Callable[..., Mapping[str, Any]]
    scenarios: Mapping[str, object] | Sequence[Scenario] = dataclasses.field(default_factory=dict)
    analyses: Mapping[str, Arguments | Callable[..., Arguments]]
    truth: Callable[..., Mapping[str, float]] | Mapping[str, float]
    replicates: int = 1000

    def __post_init__(self) -> None:
        expand(self.scenarios)
        if not callable(self.simulate):
            raise InputError("`simulate` must be a function: simulate(key or rng, **scenario).")
        if not isinstance(self.analyses, Mapping) or not self.analyses:
            raise InputError("`analyses` must map one or more names to the arguments of a fit.")

    def data(
        self, replicate: int, scenario: Mapping[str, object] | None = None, *, seed: int = 0
    ) -> pd.DataFrame:
        """The data set that this replicate of this scenario was given, to look at or refit."""
        known = {identify(each): each for each in expand(self.scenarios)}
        if scenario is None and len(known) == 1:
            [scenario] = known.values()
        chosen = known.get(identify(dict(scenario or {})))
        if chosen is None:
            raise InputError(
                f"{scenario} is not a scenario of this study, whose settings are {self.scenarios}."
            )
        replicate = whole_number("replicate", replicate, 0, MOST_REPLICATES)
        simulation = simulation_of(self.simulate, chosen, checked_seed(seed))
        simulation.trial()
        [(_, data)] = simulation.stacks(range(replicate, replicate + 1))
        return pd.DataFrame(take(as_columns(data), 0))

    def design(self, seed: int) -> Design:
        """With every scenario's analyses and true values spelled out."""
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
        scheduler: "str | Client | None" = None,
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
        design = self.design(checked_seed(seed))
        truth, manifest = TruthCheck(design), Manifest.of(design, chunk_size)
        path = Path(tempfile.mkdtemp() if out is None else out).expanduser()
        folder = Folder(path, design, manifest)
        if out is None:
            weakref.finalize(folder, shutil.rmtree, path, ignore_errors=True)
        remaining = folder.remaining(replicates)
        resuming.check_version_1_chunks(folder)
        if remaining:
            resuming.check_extensible(folder, min(chunk.start for _, chunk in remaining))
        checked = resuming.check_data(folder, (), CHECKED_BY_EACH_SHARD if shards > 1 else math.inf)
        chunks = [chunk for place, chunk in remaining if place % shards == index]
        try:
            checked |= _compute(folder, chunks, truth, scheduler)
        except BaseException as error:
            if shards == 1 or isinstance(error, InputError):  # else other shards will go on
                folder.release_if_empty()
            raise
        result = StudyResult(design, folder, replicates)
        if result.remaining:
            return result
        resuming.check_data(folder, checked)
        old = folder.manifest.format_version == 1 and folder.manifest.truth == manifest.truth
        if old and not chunks and min(folder.saved_replicates()) >= replicates:
            return result  # it was only opened, and stays as it is
        for scenario in range(len(design.scenarios)):
            for table in folder.read(scenario, replicates) if truth.unknown else ():
                truth.see(scenario, table)
        truth.refuse_unknown(finished=True)
        if out is not None:
            result.save()
        return result


def _compute(
    folder: Folder, chunks: list[Chunk], truth: TruthCheck, scheduler: "str | Client | None"
) -> set[Path]:
    """Run the chunks, and return the files that they were stored in."""
    design, written, lock = folder.design, set(), threading.Lock()
    with progress(sum(len(chunk.replicates) for chunk in chunks), "data sets") as bar:

        def keep(chunk: Chunk, table: pa.Table) -> None:
            with lock:
                truth.see(chunk.scenario, table)
                truth.refuse_unknown(finished=False)
            written.add(folder.write(chunk, table))
            bar.update(len(chunk.replicates))

        if scheduler is None:
            in_parallel(lambda chunk: keep(chunk, design.run(chunk)), chunks)
        else:
            _run_on_dask(scheduler, folder, chunks, keep)
    return written


def _for(scenario: Scenario, given: Given | Callable[..., Given]) -> Given:
    try:
        return given(**scenario) if callable(given) else given
    except TypeError as error:
        raise InputError(
            f"`truth` and analyses are called with {scenario} as keywords: {error}. An estimator "
            "of your own is given as {'estimator': function}."
        ) from error


def _read_shard(shard: str | None, out: object) -> tuple[int, int]:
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
    scheduler: "str | Client",
    folder: Folder,
    chunks: list[Chunk],
    keep: Callable[[Chunk, pa.Table], None],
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
        design = folder.design
        # Workers import a module afresh, and so miss any change made to its variables here.
        if part := folder.manifest.difference(
            client.submit(Manifest.of, design, 1, pure=False).result()
        ):
            raise InputError(
                f"On the cluster this study differs in its {part}. Give the workers the same code, "
                "and pass values as settings, not as a module's variables."
            )
        waiting, finishing = iter(chunks), as_completed()
        running: dict[Future, Chunk] = {}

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
