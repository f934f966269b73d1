"""A study's folder: a manifest, and one Parquet file for each finished chunk."""

import contextlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from mismeasure.errors import InputError
from mismeasure.studies.design import Chunk

FORMAT_VERSION = 1
_CHUNK_NAME = re.compile(r"s(\d+)-r(\d+)-(\d+)\.parquet")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes `path` only once it is whole and on the disk."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class Folder:
    """Opening a folder makes it if need be, and refuses one that holds another study."""

    def __init__(self, path: Path, description: dict[str, Any], chunk_size: int) -> None:
        self.path, manifest = path, path / "manifest.json"
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file. Give `out` a folder.")
        results = ("chunks/*", "estimates.parquet", "performance.csv", "plot-*.png")
        others = [found for pattern in results for found in path.glob(pattern)]
        if not manifest.exists():
            if others:
                raise InputError(
                    f"{others[0]} exists, and {path} has no manifest. Choose another folder."
                )
            path.mkdir(parents=True, exist_ok=True)
            record = {"format_version": FORMAT_VERSION, "chunk_size": chunk_size, **description}
            with replacing(manifest) as draft:
                draft.write_text(json.dumps(record), encoding="utf-8")
        self.chunk_size = self._check(manifest, description)
        (path / "chunks").mkdir(exist_ok=True)

    def _check(self, manifest: Path, description: dict[str, Any]) -> int:
        try:
            stored = json.loads(manifest.read_text(encoding="utf-8"))
            version, chunk_size = stored["format_version"], stored["chunk_size"]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{manifest} is not a study's manifest. Choose another folder."
            ) from error
        if version != FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {version}. Upgrade mismeasure to open it."
            )
        for part, value in description.items():
            kept = stored.get(part)
            same = json.dumps(kept) == json.dumps(value)
            if part == "code" and np.shape(kept) == np.shape(value):
                same = np.allclose(
                    kept, value, rtol=1e-6, atol=0
                )  # other hardware rounds otherwise
            if not same:
                part = "simulator or model" if part == "code" else part
                raise InputError(
                    f"{self.path} holds another study: it differs in its {part}. Nothing was "
                    "changed. Choose another folder."
                )
        return int(chunk_size)

    def _path_of(self, chunk: Chunk) -> Path:
        return self.path / "chunks" / "s{:04d}-r{:07d}-{:07d}.parquet".format(*chunk)

    def finished(self) -> list[Chunk]:
        names = map(_CHUNK_NAME.fullmatch, os.listdir(self.path / "chunks"))
        return sorted(Chunk(*map(int, name.groups())) for name in names if name)

    def remaining(self, scenarios: int, replicates: int) -> list[tuple[int, Chunk]]:
        """The chunks still to run, each with its place in the whole plan, which shards go by.

        Edges are multiples of the chunk size. Where an earlier run stopped between two, the next
        chunk starts from there.
        """
        reached: dict[tuple[int, int], int] = {}
        for scenario, start, stop in self.finished():
            edge = start - start % self.chunk_size
            if start <= reached.get((scenario, edge), edge):
                reached[scenario, edge] = max(stop, reached.get((scenario, edge), edge))
        plan = [
            Chunk(
                scenario,
                reached.get((scenario, edge), edge),
                min(edge + self.chunk_size, replicates),
            )
            for edge in range(0, replicates, self.chunk_size)
            for scenario in range(scenarios)
        ]
        return [(place, chunk) for place, chunk in enumerate(plan) if chunk.start < chunk.stop]

    def write(self, chunk: Chunk, table: pd.DataFrame) -> None:
        with replacing(self._path_of(chunk)) as draft:
            table.to_parquet(draft, index=False)

    def read(
        self, scenario: int, replicates: int, columns: list[str] | None = None
    ) -> Iterator[pa.Table]:
        """One scenario's first `replicates`, a chunk at a time, and each replicate once."""
        reached = 0
        for chunk in self.finished():
            if chunk.scenario == scenario and chunk.start < replicates and chunk.stop > reached:
                try:
                    table = pq.ParquetFile(self._path_of(chunk)).read(columns, use_threads=False)
                except pa.ArrowInvalid as error:
                    raise InputError(
                        f"{self._path_of(chunk)} is damaged. Delete it, and run the study again."
                    ) from error
                numbers = table["replicate"].to_numpy()
                yield table.filter((numbers >= reached) & (numbers < replicates))
                reached = chunk.stop
