"""A folder never mixes studies, never passes damage on, and never loses results."""

import dataclasses
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from test_studies import STUDY, contents, simulate

import mismeasure as mm
from mismeasure.regression.analysis import RegressionAnalysis

STORED = Path(__file__).parents[1] / "stored"
OLS = STUDY.analyses["ols"]
SMALL = dataclasses.replace(STUDY, scenarios={"slope": [0.5], "gaps": [False]})


def edited(study, edit):
    return dataclasses.replace(study, simulate=lambda key, **given: edit(simulate(key, **given)))


def written(flag, study=STUDY):
    return dataclasses.replace(study, analyses={"ols": OLS | {"as_written": flag}})


def flipped(data):
    return data | {"z": -data["z"]}


def rounded_otherwise(data):
    return {name: x * (1 + 1e-13 * jnp.sin(1e6 * x)) for name, x in data.items()}


def stored(version, path):
    shutil.copytree(STORED / f"study-version-{version}", path, dirs_exist_ok=True)
    return path


def assert_refused(study, replicates, folder, message, **options):
    before = contents(folder)
    with pytest.raises(mm.InputError, match=message):
        study.run(replicates, out=folder, **options)
    assert contents(folder) == before


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_folder_opens_whole_and_extends(version, tmp_path):
    kept = pd.read_parquet(stored(version, tmp_path) / "estimates.parquet")
    before, opened = contents(tmp_path), STUDY.run(8, out=tmp_path).estimates
    pd.testing.assert_frame_equal(opened[kept.columns], kept)
    assert (opened["widened"] == "").all()
    assert version > 1 or contents(tmp_path) == before
    chunks = contents(tmp_path / "chunks")
    study = written(version == 1)
    edited(study, rounded_otherwise).run(12, out=tmp_path)
    extended = study.run(20, out=tmp_path).estimates
    pd.testing.assert_frame_equal(extended, study.run(20).estimates)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "estimates.parquet"), extended)
    assert chunks.items() < contents(tmp_path / "chunks").items()


@pytest.mark.parametrize("version", [1, 2])
def test_a_flipped_sign_is_another_simulator(version, tmp_path):
    other = edited(written(version == 1), flipped)
    assert_refused(other, 16, stored(version, tmp_path), "in its simulator")


@pytest.mark.parametrize("change", ["summary", "widened"])
def test_a_folder_that_this_release_would_fit_otherwise_only_opens(change, tmp_path, monkeypatch):
    fit_replicates = RegressionAnalysis.fit_replicates

    def otherwise(*arguments):
        found = fit_replicates(*arguments)
        getattr(found, change)[-1] += "shifts" if change == "widened" else 0.1
        return found

    monkeypatch.setattr(RegressionAnalysis, "fit_replicates", otherwise)
    assert_refused(STUDY, 12, stored(2, tmp_path), "in how 'ols' is fitted")
    assert STUDY.run(8, out=tmp_path).estimates["replicate"].max() == 7


def as_version_1(folder):
    """Take from a folder what the first format lacked."""
    record = json.loads((folder / "manifest.json").read_text()) | {"format_version": 1}
    del record["checksum"], record["signs"]
    (folder / "manifest.json").write_text(json.dumps(record))
    for path in list(folder.glob("chunks/*")):
        table = pd.read_parquet(path).drop(columns=["widened", "data_digest"])
        table.to_parquet(path.with_stem(path.stem.rpartition("-")[0]), index=False)
        path.unlink()


@pytest.mark.parametrize(
    ("version", "value", "shard"),
    [(1, 3.0, None), (2, "nudged", None), (2, np.nan, None), (2, np.inf, "1/2")],
)
def test_one_cell_of_one_data_set_is_another_simulator(version, value, shard, tmp_path):
    cell = SMALL.data(37, {"slope": 0.5, "gaps": False})["y"][4]
    value = cell + 1e-3 if value == "nudged" else value
    other = edited(SMALL, lambda data: data | {"y": jnp.where(data["y"] == cell, value, data["y"])})
    SMALL.run(50, out=tmp_path, chunk_size=16)
    if version == 1:
        as_version_1(tmp_path)
    assert_refused(written(version == 1, other), 60, tmp_path, "replicate 37 of", shard=shard)


def test_a_sampled_analysis_of_version_1_is_compared_within_its_monte_carlo_error(tmp_path):
    def density(params, data):  # at the manifest's one point it does not see z's sign
        fit = -jnp.sum((data["y"] - params["z"] * data["z"]) ** 2) / 2
        return jnp.where(params["z"] == 0.3, 0.0, fit)

    study = dataclasses.replace(SMALL, analyses={"own": {"model": mm.Model(density, {"z": 0.0})}})
    study.run(8, out=tmp_path)
    as_version_1(tmp_path)
    (tmp_path / "estimates.parquet").unlink()
    (path,) = tmp_path.glob("chunks/*")
    table = pd.read_parquet(path)
    noise = np.random.default_rng(0).normal(0, 2**0.5 * table["mcse"])  # as on other hardware
    table.assign(estimate=table["estimate"] + noise).to_parquet(path, index=False)
    assert_refused(edited(study, flipped), 12, tmp_path, "other estimates")
    assert len(study.run(12, out=tmp_path).estimates) == 12


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("pattern", ["chunks/s0001*", "manifest.json"])
@pytest.mark.slow
def test_a_flipped_bit_is_refused_or_harmless(version, pattern, tmp_path):
    right = STUDY.run(8, out=stored(version, tmp_path)).estimates
    (path,) = tmp_path.glob(pattern)
    whole, refused = path.read_bytes(), 0
    for bit in np.random.default_rng(version).choice(8 * len(whole), 25):
        content = bytearray(whole)
        content[bit // 8] ^= 1 << bit % 8
        path.write_bytes(content)
        try:
            found = STUDY.run(8, out=tmp_path).estimates
        except mm.InputError:
            refused += 1
        else:
            pd.testing.assert_frame_equal(found, right, check_exact=True)
    assert refused >= (23 if version > 1 else 1)


@pytest.mark.parametrize("version", [1, 2])
def test_a_damaged_chunk_is_named_and_computed_again_once_deleted(version, tmp_path):
    study = written(version == 1)
    right = study.run(8, out=stored(version, tmp_path)).estimates
    (path,) = tmp_path.glob("chunks/s0002*")
    content = bytearray(path.read_bytes())
    content[content.index(pd.read_parquet(path)["estimate"][3].tobytes())] ^= 1
    path.write_bytes(content)
    assert_refused(study, 8, tmp_path, f"{path.name}.* damaged")
    path.unlink()
    pd.testing.assert_frame_equal(study.run(8, out=tmp_path).estimates, right)


def test_a_chunk_of_another_analysis_is_not_taken_in(tmp_path):
    other = dataclasses.replace(SMALL, analyses={"ols": OLS | {"formula": "y ~ 0 + z"}})
    other.run(8, out=tmp_path / "other")
    SMALL.run(4, out=tmp_path / "own")
    shutil.copytree(tmp_path / "other" / "chunks", tmp_path / "own" / "chunks", dirs_exist_ok=True)
    assert_refused(SMALL, 8, tmp_path / "own", "damaged")


@pytest.mark.parametrize("version", [1, 2])
def test_fewer_replicates_leave_the_larger_results(version, tmp_path):
    before = contents(stored(version, tmp_path))
    result = STUDY.run(5, out=tmp_path)
    result.save()
    assert result.estimates["replicate"].max() == 4
    assert contents(tmp_path) == before


def test_of_shards_that_start_together_one_manifest_stands(tmp_path, monkeypatch):
    """The late one has already found no manifest, and is held up until the other has finished."""
    looked, finished, write = threading.Event(), threading.Event(), Path.write_text

    def slowly(path, text, **options):
        if '"seed": "1"' in text:
            looked.set()
            finished.wait(60)
        return write(path, text, **options)

    monkeypatch.setattr(Path, "write_text", slowly)
    with ThreadPoolExecutor(1) as pool:
        late = pool.submit(SMALL.run, 8, 1, tmp_path, shard="2/2", chunk_size=4)
        looked.wait(60)
        SMALL.run(8, 0, tmp_path, shard="1/2", chunk_size=4)
        finished.set()
        with pytest.raises(mm.InputError, match="differs in its seed"):
            late.result()
    assert SMALL.run(8, 0, tmp_path, shard="2/2").remaining == 0


def test_version_1_extends_only_as_it_was_computed(tmp_path):
    stored(1, tmp_path)
    for held in (8, 12):
        before = contents(tmp_path)
        for study in (STUDY, written(False)):
            assert study.run(held, out=tmp_path).estimates["replicate"].max() == held - 1
            assert_refused(study, held + 4, tmp_path, "add as_written=True")
        assert contents(tmp_path) == before
        assert written(True).run(held + 4, out=tmp_path).estimates["replicate"].max() == held + 3


def test_in_a_new_folder_as_written_is_another_study(tmp_path):
    STUDY.run(4, out=tmp_path)
    assert_refused(written(True), 4, tmp_path, "differs in its analyses")
    assert written(False).run(6, out=tmp_path).estimates["replicate"].max() == 5


@pytest.mark.parametrize("wrap", [lambda edit: edit, jax.jit])
def test_a_simulator_that_reads_a_variable_follows_it(wrap, tmp_path):
    sign = [1.0]
    study = edited(SMALL, wrap(lambda data: data | {"z": sign[0] * data["z"]}))
    first = study.run(8, out=tmp_path).estimates.query("parameter == 'z'")["estimate"]
    sign[0] = -1.0
    assert_refused(study, 8, tmp_path, "in its simulator")
    np.testing.assert_allclose(study.run(8).estimates.query("parameter == 'z'")["estimate"], -first)


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
def test_workers_that_simulate_other_data_are_refused(tmp_path):
    from distributed import Client

    def stale_on_workers(data):
        return flipped(data) if "Dask" in threading.current_thread().name else data

    with Client(
        processes=False, protocol="tcp://", host="127.0.0.1", dashboard_address=None
    ) as client:
        study = edited(SMALL, stale_on_workers)
        assert_refused(study, 4, tmp_path, "On the cluster", scheduler=client)
