"""Check that a folder's chunks are whole, and were computed as this study would compute them."""

import contextlib
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from mismeasure.engine.batching import in_parallel
from mismeasure.errors import InputError
from mismeasure.studies.design import Chunk, analysis_of
from mismeasure.studies.digests import ROUNDING, differing
from mismeasure.studies.simulation import Stack
from mismeasure.studies.storage import UNREADABLE, Folder, as_frame, damaged

# How many of a scenario's replicates from another release are fitted again: by a sampler, and not.
RESAMPLED, REFITTED = 128, 1024


def check_data(folder: Folder, skipped: Collection[Path], below: float = np.inf) -> set[Path]:
    """Check the chunks that start `below` a replicate, and return them.

    Whatever code is not as it was when a chunk was stored is run again, and must give the same.
    """

    def check(stored: tuple[Chunk, Path]) -> Path:
        chunk, path = stored
        (recorded, then), now = folder.origin(chunk, path), folder.editions[chunk.scenario]
        edited = [name for name, own in now.estimators.items() if own != then.estimators.get(name)]
        if now.simulator and now.simulator == then.simulator and not edited:
            return path
        stacks = folder.design.data(chunk)
        for numbers, data in stacks:
            if (places := differing(data, recorded[np.array(numbers) - chunk.start])).size:
                raise folder.another_study(
                    f"it differs in its simulator, which gave other data to replicate "
                    f"{numbers[places[0]]} of {folder.design.scenarios[chunk.scenario]}"
                )
        for name in edited:
            _check_estimator(folder, chunk, path, name, stacks)
        return path

    due = [
        (chunk, path)
        for chunk, path in folder.finished()
        if chunk.start < below and path not in skipped and not folder.is_from_version_1(chunk, path)
    ]
    return set(in_parallel(check, due))


def _check_estimator(
    folder: Folder, chunk: Chunk, path: Path, name: str, data: list[Stack]
) -> None:
    design, figures = folder.design, ["estimate", "sd", "lower", "upper"]
    kept = as_frame(folder.load(chunk, path, design.columns))
    kept, fresh = kept[kept["analysis"] == name], as_frame(design.fit(chunk.scenario, name, data))
    # A failure's message may change with the code, and it has no figures that count.
    old, new = (
        each[each["status"] == "ok"].set_index(["replicate", "parameter"])[figures]
        for each in (kept, fresh)
    )
    old, new = old.align(new)
    alike = (new - old).abs().le(ROUNDING * old.abs().sum(axis=1), axis=0).all(axis=1)
    if not alike.all():
        raise folder.another_study(
            f"it differs in its estimator {name!r}, which gives other figures for replicate "
            f"{alike.index[~alike][0][0]} of {design.scenarios[chunk.scenario]}"
        )


def check_extensible(folder: Folder, held: int) -> None:
    """Refuse to add replicates that would be computed in another way than the `held` ones."""
    for analyses in folder.design.analyses:
        for name, arguments in analyses.items():
            if departure := analysis_of(arguments).departure(folder.manifest.format_version):
                raise InputError(
                    f"{folder.path} opens with replicates={held}, but cannot be extended with the "
                    f"analysis {name!r}. Nothing was changed. {departure}"
                )
    early = [
        (chunk, path)
        for chunk, path in folder.finished()
        if chunk.start < REFITTED
        and (
            folder.is_from_version_1(chunk, path)
            or folder.origin(chunk, path)[1].release != folder.editions[chunk.scenario].release
        )
    ]
    in_parallel(lambda stored: _refit(folder, *stored), early)


def _from_version_1(folder: Folder) -> list[tuple[Chunk, Path]]:
    return [each for each in folder.finished() if folder.is_from_version_1(*each)]


def _refit(folder: Folder, chunk: Chunk, path: Path) -> None:
    """Only a chunk's estimates show how another release fitted it, or with no digest, to what."""
    design = folder.design
    table = as_frame(folder.load(chunk, path, design.columns))
    for name, kept in table.groupby("analysis"):
        sampled = kept["rhat"].notna().any()
        part = chunk._replace(stop=min(chunk.stop, RESAMPLED if sampled else REFITTED))
        if not part.replicates or name in folder.editions[chunk.scenario].estimators:
            continue
        fresh = as_frame(design.fit(part.scenario, name, design.data(part)))
        both = fresh.reindex(columns=kept.columns).merge(
            kept, on=["replicate", "parameter"], suffixes=("", "_kept")
        )
        # Rounding sends a chain another way, and an optimiser to another point near the mode.
        noise = np.hypot(both["mcse"], both["mcse_kept"]).fillna(0) if sampled else 0
        allowed = 8 * noise + 0.01 * both["sd_kept"] + 1e-9 * both["estimate"].abs()
        compared = ["estimate"] if sampled else ["estimate", "sd"]
        moved = np.any([(both[c] - both[f"{c}_kept"]).abs() > allowed for c in compared], axis=0)
        new, old = both["status"], both["status_kept"]
        unlike = moved & (new == "ok") & (old == "ok")
        for refusal in ("bad input", "misfit"):
            unlike |= new.str.startswith(refusal) != old.str.startswith(refusal)
        if "widened" in kept:
            unlike |= both["widened"] != both["widened_kept"]
        if unlike.any():
            raise folder.another_study(
                f"it differs in its simulator, or in how {name!r} is fitted, since replicate "
                f"{both['replicate'][unlike].iloc[0]} of {design.scenarios[chunk.scenario]} now "
                "gives other estimates"
            )


def check_version_1_chunks(folder: Folder) -> None:
    """They have no checksum, but a finished run left a copy of each row in the saved estimates."""
    stored = _from_version_1(folder)
    if not stored:
        return
    columns = [name for name in folder.design.columns if name not in ("truth", "widened")]

    def hashes(table: pa.Table | pa.RecordBatch) -> np.ndarray:
        frame = as_frame(table.select(columns))
        return pd.util.hash_pandas_object(frame, index=False).to_numpy()

    copies, copied = pd.Index([]), 0
    with contextlib.suppress(*UNREADABLE):
        batches = pq.ParquetFile(folder.estimates).iter_batches()
        copies = pd.Index(np.concatenate([hashes(each) for each in batches])).unique()
        copied = folder.saved_replicates()[0]
    for chunk, path in stored:
        table = folder.load(chunk, path, columns)
        try:
            rows, numbers = hashes(table), table["replicate"].to_numpy()
        except UNREADABLE as error:
            raise damaged(path) from error
        if not np.array_equal(np.unique(numbers), chunk.replicates):
            raise damaged(path)
        if (copies.get_indexer(pd.Index(rows[numbers < copied])) < 0).any():
            raise InputError(
                f"{path} disagrees with {folder.estimates.name}, so one of them is damaged. "
                "Restore them from a copy, or delete the chunk and run the study again."
            )
