"""A study's folder: a manifest, and one Parquet file for each finished chunk."""

import contextlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mismeasure.engine.diagnostics import STATISTICS
from mismeasure.errors import InputError
from mismeasure.studies.design import Chunk, Design, Editions, spread
from mismeasure.studies.manifest import Manifest, checksum
from mismeasure.studies.scenarios import DIGEST_COLUMN

UNREADABLE = (pa.ArrowException, OSError, ValueError, KeyError)  # what a damaged table can raise
_CHUNK_NAME = re.compile(r"s(\d+)-r(\d+)-(\d+)(?:-(\w+))?\.parquet")
_STEM = "s{:04d}-r{:07d}-{:07d}"


@contextlib.contextmanager
def writing(path: Path, *, replace: bool = True) -> Iterator[Path]:
    """A path to write to, which becomes `path` only once it is whole and on the disk."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if not replace:
            with contextlib.suppress(OSError):  # it exists, or this file system has no links
                os.link(draft, path)
        if replace or not path.exists():
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def parquet_writer(where: Path | pa.NativeFile, schema: pa.Schema) -> pq.ParquetWriter:
    """Estimates neither repeat nor compress, and trying takes most of a writer's time."""
    others = [each.name for each in schema if each.name not in STATISTICS]
    return pq.ParquetWriter(
        where,
        schema,
        use_dictionary=others,
        compression={name: "snappy" if name in others else "none" for name in schema.names},
        write_statistics=False,
        store_schema=False,  # so that coded text is read as text
    )


def as_frame(table: pa.Table) -> pd.DataFrame:
    """With coded text spelled out."""
    fields = [
        f.with_type(pa.string()) if pa.types.is_dictionary(f.type) else f for f in table.schema
    ]
    return table.cast(pa.schema(fields)).to_pandas(ignore_metadata=True)


def damaged(path: Path) -> InputError:
    return InputError(
        f"{path} is damaged. Restore it from a copy, or delete it and run the study again."
    )


class Folder:
    """Opening a folder makes it if need be, and refuses one that holds another study."""

    def __init__(self, path: Path, design: Design, manifest: Manifest) -> None:
        self.path, self.design, self.manifest = path, design, manifest
        self.estimates, self.performance = path / "estimates.parquet", path / "performance.csv"
        self._record = path / "manifest.json"
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file. Give `out` a folder.")
        results = ("chunks/*.parquet", self.estimates.name, self.performance.name, "plot-*.png")
        others = [found for pattern in results for found in path.glob(pattern)]
        if others and not self._record.exists():
            raise InputError(
                f"{others[0]} exists, and {path} has no manifest. Choose another folder."
            )
        self.editions = design.editions  # as they are before anything runs
        self._claim()
        self.manifest = Manifest.read(self._record)
        if part := self.manifest.difference(manifest):
            raise self.another_study(f"it differs in its {part}")
        self._identity = checksum(self.manifest.identity).encode()

    def _claim(self) -> None:
        """Of shards that start together, the first one's manifest stands."""
        (self.path / "chunks").mkdir(parents=True, exist_ok=True)
        if not self._record.exists():
            with writing(self._record, replace=False) as draft:
                draft.write_text(self.manifest.text(), encoding="utf-8")

    def release_if_empty(self) -> None:
        """A run that stored nothing must not keep the corrected run out."""
        if not self.finished() and not self.estimates.exists():
            self._record.unlink(missing_ok=True)

    def another_study(self, reason: str) -> InputError:
        return InputError(
            f"{self.path} holds another study: {reason}. Nothing was changed. Choose another "
            "folder."
        )

    def finished(self) -> list[tuple[Chunk, Path]]:
        folder = self.path / "chunks"
        names = map(_CHUNK_NAME.fullmatch, os.listdir(folder))
        return sorted((Chunk(*map(int, n.groups()[:3])), folder / n[0]) for n in names if n)

    def is_from_version_1(self, chunk: Chunk, path: Path) -> bool:
        """Such a chunk has neither a checksum nor a digest."""
        return self.manifest.format_version == 1 and path.stem == _STEM.format(*chunk)

    def remaining(self, replicates: int) -> list[tuple[int, Chunk]]:
        """The chunks still to run, each with its place in the whole plan, which shards go by.

        Edges are multiples of the chunk size. Where an earlier run stopped between two, the next
        chunk starts from there.
        """
        size, reached = self.manifest.chunk_size, dict[tuple[int, int], int]()
        for (scenario, start, stop), _ in self.finished():
            edge = start - start % size
            if start <= reached.get((scenario, edge), edge):
                reached[scenario, edge] = max(stop, reached.get((scenario, edge), edge))
        plan = [
            Chunk(scenario, reached.get((scenario, edge), edge), min(edge + size, replicates))
            for edge in range(0, replicates, size)
            for scenario in range(len(self.design.scenarios))
        ]
        return [(place, chunk) for place, chunk in enumerate(plan) if chunk.start < chunk.stop]

    def _path_of(self, chunk: Chunk, content: bytes | memoryview) -> Path:
        stem = _STEM.format(*chunk)
        seal = checksum(self._identity, stem.encode(), content)
        return self.path / "chunks" / f"{stem}-{seal}.parquet"

    def write(self, chunk: Chunk, table: pa.Table) -> Path:
        self._claim()  # another shard may have failed, and released it
        stream = pa.BufferOutputStream()
        with parquet_writer(stream, table.schema) as writer:
            writer.write_table(table)
            writer.add_key_value_metadata({"editions": json.dumps(self.editions[chunk.scenario])})
        content = memoryview(stream.getvalue())
        path = self._path_of(chunk, content)
        with writing(path) as draft:
            draft.write_bytes(content)
        return path

    def load(self, chunk: Chunk, path: Path, columns: list[str]) -> pa.Table:
        """Those of the columns that the file has, if it is as it was written. Text is coded."""
        content = path.read_bytes()
        if not self.is_from_version_1(chunk, path) and path != self._path_of(chunk, content):
            raise damaged(path)
        try:
            about = pq.read_metadata(pa.BufferReader(content))
            text = [each.name for each in about.schema if each.logical_type.type == "STRING"]
            file = pq.ParquetFile(pa.BufferReader(content), metadata=about, read_dictionary=text)
            table = file.read(columns, use_threads=False)
            table.validate(full=self.is_from_version_1(chunk, path))
        except UNREADABLE as error:
            raise damaged(path) from error
        return table.replace_schema_metadata()

    def origin(self, chunk: Chunk, path: Path) -> tuple[np.ndarray, Editions]:
        """The digest of a chunk's data, by replicate, and the code that it records."""
        cell = self.load(chunk, path, [DIGEST_COLUMN])[DIGEST_COLUMN][0]
        recorded = (pq.read_metadata(path).metadata or {}).get(b"editions", "[]")
        digests = np.frombuffer(cell.as_py(), "<f8").reshape(len(chunk.replicates), -1)
        return digests, Editions(*json.loads(recorded))

    def read(
        self, scenario: int, replicates: int, columns: list[str] | None = None
    ) -> Iterator[pa.Table]:
        """One scenario's first `replicates`, a chunk at a time, and each replicate once."""
        reached, columns = 0, columns or self.design.columns
        truth = self.design.truths[scenario]
        for chunk, path in self.finished():
            if chunk.scenario == scenario and chunk.start < replicates and chunk.stop > reached:
                table = self.load(chunk, path, [name for name in columns if name != "truth"])
                if "widened" not in table.column_names:
                    table = table.append_column("widened", spread([""], np.zeros(len(table), int)))
                names = table["parameter"].combine_chunks()
                values = [truth.get(name, np.nan) for name in names.dictionary.to_pylist()]
                known = pa.array(values, pa.float64(), from_pandas=True).take(names.indices)
                table = table.append_column("truth", known).select(columns)
                numbers = table["replicate"].to_numpy()
                kept = (numbers >= reached) & (numbers < replicates)
                yield table if kept.all() else table.filter(kept)
                reached = chunk.stop

    def saved_replicates(self) -> tuple[int, int]:
        """How many replicates the saved estimates, and measures, rest on. 0 if they are lost."""
        estimates = measures = 0
        with contextlib.suppress(*UNREADABLE, TypeError):
            batches = pq.ParquetFile(self.estimates).iter_batches(columns=["replicate"])
            estimates = 1 + max(pc.max(each["replicate"]).as_py() for each in batches)
        with contextlib.suppress(*UNREADABLE, TypeError):
            counts = pd.read_csv(self.performance, usecols=["n_used", "n_failed"])
            measures = int(counts.sum(axis=1).max())
        return estimates, measures
