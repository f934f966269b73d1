import dataclasses
import errno
import functools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mismeasure as mm
from mismeasure.cli import main
from mismeasure.studies.design import Design


def simulate(key, slope, gaps):
    """With `gaps`, a quarter of the data sets have a constant covariate, and cannot be fitted."""
    z, noise = jax.random.normal(key, (2, 20))
    return {"y": slope * z + noise, "z": jnp.where(gaps & (z[0] > 0.674), 1.0, z)}


STUDY = mm.Study(
    simulate=simulate,
    scenarios={"slope": [0, 0.5], "gaps": [False, True]},
    analyses={"ols": {"formula": "y ~ z", "method": "naive"}},
    truth=lambda slope, gaps: {"z": slope},
)
REPLICATES = 400


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return STUDY.run(REPLICATES, out=folder), folder


def performance_of(folder):
    return (folder / "performance.csv").read_text()


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*.*")}


def test_measures_match_the_exact_ones_for_least_squares(uninterrupted):
    result, folder = uninterrupted
    table = result.performance.query("slope == 0 and not gaps").set_index("measure")
    variance = 1 / 17  # E 1/χ²₁₉
    width = 2 * stats.t.ppf(0.975, 18) * stats.f(18, 19).expect(np.sqrt) / 19**0.5
    exact = {"bias": 0, "mse": variance, "coverage": 0.95, "power": 0.05, "width": width}
    exact |= {"empirical_se": variance**0.5, "model_se": variance**0.5}
    exact |= {"bias_eliminated_coverage": 0.95, "relative_se_error": 0, "mean_variance": variance}
    exact |= {"mean_estimate": 0, "median_estimate": 0}
    exact |= {"median_variance": stats.f(18, 19).median() / 19}
    np.testing.assert_array_less(
        (table["value"] - pd.Series(exact)).abs().loc[table.index], 4 * table["mcse"]
    )
    assert table.loc["bias", "mcse"] == pytest.approx((variance / REPLICATES) ** 0.5, rel=0.15)
    assert performance_of(folder).startswith(
        "slope,gaps,analysis,parameter,measure,value,mcse,n_used,n_failed,n_widened\n"
    )
    pd.testing.assert_frame_equal(pd.read_parquet(folder / "estimates.parquet"), result.estimates)
    assert {path.name for path in folder.glob("*.png")} == {"plot-measures.png", "plot-zip.png"}


def test_failed_fits_are_counted_and_kept(uninterrupted):
    result, _ = uninterrupted
    counts = result.performance.query("gaps")
    assert (counts["n_used"] + counts["n_failed"] == REPLICATES).all()
    assert counts["n_failed"].between(60, 140).all()
    assert result.estimates["status"].str.contains("'z' is constant").any()


def test_a_replicate_depends_on_its_seed_scenario_and_number_alone(uninterrupted):
    scenario = {"gaps": False, "slope": 0.5}
    kept = uninterrupted[0].estimates.query("slope == 0.5 and not gaps and replicate == 137")
    refitted = mm.fit("y ~ z", STUDY.data(137, scenario), method="naive").summary()
    np.testing.assert_allclose(refitted["estimate"], kept["estimate"], rtol=1e-10)
    other = dataclasses.replace(STUDY, scenarios={"gaps": [False], "slope": [2, 0.5]})
    again = other.run(140, chunk_size=50).estimates.query("slope == 0.5 and replicate == 137")
    np.testing.assert_array_equal(again["estimate"], kept["estimate"])
    assert not STUDY.data(137, scenario, seed=1).equals(STUDY.data(137, scenario))


def test_extending_recomputes_nothing_and_matches(uninterrupted, tmp_path, monkeypatch):
    STUDY.run(150, out=tmp_path)
    chunks, run = [], Design.run
    monkeypatch.setattr(Design, "run", lambda self, chunk: chunks.append(chunk) or run(self, chunk))
    STUDY.run(REPLICATES, out=tmp_path)
    assert min(chunk.start for chunk in chunks) == 150
    assert performance_of(tmp_path) == performance_of(uninterrupted[1])
    assert STUDY.run(100, out=tmp_path).estimates["replicate"].max() == 99


def test_shards_share_a_folder(uninterrupted, tmp_path):
    remaining = [STUDY.run(REPLICATES, out=tmp_path, shard=f"{i}/3").remaining for i in (2, 3, 1)]
    assert remaining == [11, 5, 0]
    assert performance_of(tmp_path) == performance_of(uninterrupted[1])


def test_a_full_disk_loses_no_finished_chunk(uninterrupted, tmp_path, monkeypatch):
    write = Path.write_bytes

    def fill_up(path, content):
        if len(list(tmp_path.glob("chunks/*.parquet"))) < 5:
            return write(path, content)
        write(path, b"PAR1")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_up)
        with pytest.raises(OSError, match="No space"):
            STUDY.run(REPLICATES, out=tmp_path)
    before = contents(tmp_path)
    STUDY.run(REPLICATES, out=tmp_path)
    assert before.items() <= contents(tmp_path).items()
    assert performance_of(tmp_path) == performance_of(uninterrupted[1])


def test_the_command_resumes_after_being_killed(uninterrupted, tmp_path, capsys):
    arguments = ["study", f"{__file__}:STUDY", "--out", str(tmp_path), "--replicates"]
    with subprocess.Popen([sys.executable, "-m", "mismeasure", *arguments, "1000000"]) as process:
        while len(list(tmp_path.glob("chunks/*.parquet"))) < 3 and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert process.returncode != 0
    assert main([*arguments, str(REPLICATES)]) == 0
    assert "coverage" in capsys.readouterr().out
    assert performance_of(tmp_path) == performance_of(uninterrupted[1])


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.slow
def test_a_dask_cluster_survives_losing_a_worker(uninterrupted, tmp_path, monkeypatch):
    from distributed import Client, LocalCluster

    from mismeasure.studies.storage import Folder

    study = mm.load_study(f"{__file__}:STUDY")  # as the command loads it, so workers need no import
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):
        doomed, write = list(client.run(os.getpid).values())[:1], Folder.write

        def kill_one_then_write(*arguments):
            if doomed:
                os.kill(doomed.pop(), signal.SIGKILL)
            write(*arguments)

        monkeypatch.setattr(Folder, "write", kill_one_then_write)
        study.run(REPLICATES, out=tmp_path, scheduler=cluster.scheduler_address)
    assert not doomed
    assert performance_of(tmp_path) == performance_of(uninterrupted[1])


@pytest.mark.parametrize(
    ("change", "seed", "part"),
    [
        ({}, 1, "seed"),
        ({"scenarios": {"slope": [0, 0.6], "gaps": [False, True]}}, 0, "scenarios"),
        ({"analyses": {"ols": {"formula": "y ~ 0 + z", "method": "naive"}}}, 0, "analyses"),
        ({"simulate": lambda key, slope, gaps: simulate(key, slope + 0.01, gaps)}, 0, "simulator"),
    ],
)
def test_a_folder_of_another_study_is_refused_and_left_alone(uninterrupted, change, seed, part):
    before = contents(uninterrupted[1])
    with pytest.raises(mm.InputError, match=f"differs in its {part}"):
        dataclasses.replace(STUDY, **change).run(REPLICATES, seed, uninterrupted[1])
    assert contents(uninterrupted[1]) == before


def test_a_folder_in_format_version_1_opens_whole(tmp_path):
    shutil.copytree(
        Path(__file__).parents[1] / "stored" / "study-version-1", tmp_path, dirs_exist_ok=True
    )
    kept, before = pd.read_csv(tmp_path / "performance.csv"), contents(tmp_path / "chunks")
    found = STUDY.run(8, out=tmp_path).performance
    found = found[found["measure"].isin(kept["measure"])].reset_index(drop=True)
    pd.testing.assert_frame_equal(found, kept.assign(n_widened=0), check_dtype=False)
    assert contents(tmp_path / "chunks") == before


def test_an_own_model_serves_as_an_analysis(tmp_path):
    def density(params, data):
        return -jnp.sum((data["y"] - params["z"] * data["z"]) ** 2) / 2

    analyses = {"own": {"model": mm.Model(density, {"z": 0.0})}}
    study = dataclasses.replace(STUDY, scenarios={"slope": [1], "gaps": [False]}, analyses=analyses)
    fit, frame = (
        study.run(4, out=tmp_path).estimates.iloc[3],
        study.data(3, {"slope": 1, "gaps": False}),
    )
    assert fit["estimate"] == pytest.approx(
        frame.y @ frame.z / (frame.z @ frame.z), abs=4 * fit["mcse"]
    )
    edited = functools.wraps(density)(lambda params, data: 2 * density(params, data))
    with pytest.raises(mm.InputError, match="simulator or model"):
        dataclasses.replace(study, analyses={"own": {"model": mm.Model(edited, {"z": 0.0})}}).run(
            4, out=tmp_path
        )


@pytest.mark.parametrize(
    ("name", "replicates"),
    [
        ("validation", 100),
        ("prior-sensitivity", 50),
        pytest.param("validation", 1000, marks=pytest.mark.slow),
        pytest.param("prior-sensitivity", 250, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_romanns_studies_agree_with_the_reference(shared, name, replicates, tmp_path):
    mm.load_study(name).run(replicates, out=tmp_path)
    reference = pd.read_csv(shared / "tables" / f"{name}.csv").rename(columns={"mcse": "theirs"})
    both = reference.merge(pd.read_csv(tmp_path / "performance.csv"), how="left")
    allowed = 4 * np.hypot(both["mcse"], both["theirs"]) + 0.01 * (both["measure"] == "coverage")
    assert both[~((both["value"] - both["reference"]).abs() <= allowed)].to_dict("records") == []
    assert (tmp_path / "plot-ratio.png").exists()


def test_the_survival_study_shows_what_ignoring_censoring_costs():
    study = mm.load_study("survival")
    assert 1 - study.data(0, {"censored": 0.6})["event"].mean() == pytest.approx(0.6, abs=0.15)
    study = dataclasses.replace(
        study,
        scenarios={"censored": [0.6]},
        analyses={k: study.analyses[k] for k in ("ignoring", "ml")},
    )
    bias = (
        study.run(200)
        .performance.query("parameter == 'Intercept' and measure == 'bias'")
        .set_index("analysis")
    )
    assert abs(bias.loc["ml", "value"]) < 4 * bias.loc["ml", "mcse"]
    assert bias.loc["ignoring", "value"] == pytest.approx(
        np.log(0.4) / 1.5, abs=4 * bias.loc["ignoring", "mcse"]
    )


def test_priors_are_recorded_and_flattened_alike_in_every_process():
    program = """
import jax
from numpyro.distributions import TruncatedNormal
from mismeasure.posterior.priors import Prior
from mismeasure.studies.scenarios import canonical
prior = TruncatedNormal(1.0, 2.0, low=0.5)
print(canonical(prior), jax.tree.leaves(Prior(("scale", 0), (0,), prior)))
"""
    environments = (os.environ | {"PYTHONHASHSEED": seed} for seed in "123")
    command = [sys.executable, "-c", program]
    assert len({subprocess.check_output(command, env=each) for each in environments}) == 1
