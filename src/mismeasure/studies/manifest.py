"""A folder's manifest: the record of whose results it holds, and the check that a study is that."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Self

import numpy as np

from mismeasure.engine.batching import take
from mismeasure.errors import InputError
from mismeasure.studies import derived
from mismeasure.studies.design import Design, analysis_of, estimands_of
from mismeasure.studies.digests import ROUNDING, numeric_columns, weights
from mismeasure.studies.scenarios import Json, canonical

FORMAT_VERSION = 2
# Arguments that version 1 did not have, with their defaults. Whether its results are those of
# either value is for `Analysis.departure` to say.
_ADDED_IN_2 = {"as_written": False}


def checksum(*parts: bytes | memoryview) -> str:
    found = hashlib.sha256()
    for part in parts:
        found.update(part)
    return found.hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Code is known by the numbers that it gives: `code` and `signs`, which are never near 0."""

    chunk_size: int
    seed: str
    scenarios: Json
    truth: list[dict[str, float]]  # by scenario, like the next
    analyses: list[list[tuple[str, dict[str, Json]]]]
    code: list[float]
    signs: list[float] | None = None
    format_version: int = FORMAT_VERSION

    @classmethod
    def of(cls, design: Design, chunk_size: int) -> Self:
        code, signs = [], []
        for scenario, analyses in enumerate(design.analyses):
            data = take(design.simulations[scenario].trial(), slice(8))
            for column in numeric_columns(data):
                x = np.nan_to_num(column.astype(float).ravel(), posinf=0, neginf=0)
                size = np.abs(x).mean()
                code += [size, np.abs(x - x[::-1] / 2 - np.roll(x, 1)).mean()]
                signs.append(np.abs(x - size * weights(len(x))).mean())
            for arguments in analyses.values():
                code += analysis_of(arguments).fingerprint(take(data, 0))
                code += derived.fingerprint(estimands_of(arguments).functions)
        recorded = {
            "seed": str(design.seed),
            "scenarios": design.scenarios,
            "truth": design.truths,
            "analyses": [list(each.items()) for each in design.analyses],
            "code": code,
            "signs": signs,
        }
        return cls(chunk_size, **json.loads(json.dumps(canonical(recorded))))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            record = json.loads(path.read_bytes())
            version = record["format_version"]
            if version <= FORMAT_VERSION:
                if version != 1 and record.pop("checksum") != checksum(json.dumps(record).encode()):
                    raise ValueError("its checksum is wrong")
                manifest = cls(**record)
                if manifest.chunk_size < 1:
                    raise ValueError("its chunks are empty")
                return manifest
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} is damaged, or is not a study's manifest. Restore it from a copy, or "
                "choose another folder."
            ) from error
        raise InputError(
            f"{path.parent} has format version {version}. Upgrade mismeasure to open it."
        )

    def text(self) -> str:
        record = dataclasses.asdict(self)
        return json.dumps(record | {"checksum": checksum(json.dumps(record).encode())})

    @property
    def identity(self) -> bytes:
        """What a chunk's checksum starts from, so that another study's chunk fails it."""
        return json.dumps([self.seed, self.scenarios, self.analyses, self.code]).encode()

    def difference(self, other: Self) -> str | None:
        """The first part in which `other` is another study.

        Estimates do not rest on the truth, so it may gain and lose keys.
        """

        def analyses(manifest: Manifest) -> str:
            def counts(key: str, value: Json) -> bool:
                return key not in _ADDED_IN_2 or (
                    self.format_version > 1 and value != _ADDED_IN_2[key]
                )

            return json.dumps(
                [
                    [(name, [each for each in given.items() if counts(*each)]) for name, given in s]
                    for s in manifest.analyses
                ]
            )

        truths = zip(self.truth, other.truth, strict=False)
        same = {
            "analyses": analyses(self) == analyses(other),
            "seed": self.seed == other.seed,
            "truth": all(
                np.allclose(a[key], b[key], rtol=ROUNDING, atol=0, equal_nan=True)
                for a, b in truths
                for key in a.keys() & b.keys()
            ),
            "simulator or model": _close(self.code, other.code)
            and (self.format_version == 1 or _close(self.signs or [], other.signs or [])),
        }
        if json.dumps(self.scenarios) != json.dumps(other.scenarios):
            return "scenarios"
        part = next((part for part in same if not same[part]), None)
        own = any(given.keys() & {"estimator", "derive"} for s in self.analyses for _, given in s)
        if own and part == "simulator or model" and _close(self.signs or [], other.signs or []):
            return "estimator, estimand or model"
        return part


def _close(kept: list[float], found: list[float]) -> bool:
    return len(kept) == len(found) and np.allclose(kept, found, rtol=ROUNDING, atol=0)
