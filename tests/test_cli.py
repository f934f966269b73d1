import io
import json
import os
import re
import signal
import subprocess
import sys

import pandas as pd
import pytest
from helpers import VALIDATED, linear_data

import mismeasure as mm
from mismeasure.cli import main


@pytest.fixture
def path(tmp_path):
    linear_data().to_csv(tmp_path / "data.csv", index=False)
    return str(tmp_path / "data.csv")


def test_each_format_holds_the_librarys_result(path, capsys):
    expected = mm.fit(VALIDATED, path, seed=3).summary()
    assert main(["fit", VALIDATED, path, "--seed", "3", "--format", "csv"]) == 0
    printed = capsys.readouterr()
    pd.testing.assert_frame_equal(
        pd.read_csv(io.StringIO(printed.out), index_col="parameter"), expected
    )
    assert printed.err == ""
    assert main(["fit", VALIDATED, path, "--seed", "3", "--format", "json"]) == 0
    assert (
        json.loads(capsys.readouterr().out)["summary"][1]["estimate"]
        == expected.loc["w", "estimate"]
    )


def test_exit_statuses(path, capsys):
    assert main(["fit", "y ~ absent", path]) == 2
    assert capsys.readouterr().err.startswith("error: The data have no column 'absent'")
    assert main(["fit", VALIDATED, path, "--prior", "z"]) == 2
    assert main(["study", "unheard-of"]) == 2
    assert main(["fit", VALIDATED, path, "--draws", "20"]) == 3
    printed = capsys.readouterr()
    assert "warning: Do not rely" in printed.err
    assert "FLAGGED" in printed.out


@pytest.mark.parametrize("role", ["id", "counts", "weights", "cluster", "strata"])
def test_each_columns_flag_reaches_the_fit(role, path, capsys):
    assert main(["fit", "y ~ z", path, f"--{role}", f"no_{role}"]) == 2
    assert f"no column 'no_{role}'" in capsys.readouterr().err


def test_the_level_reaches_the_fit(path, capsys):
    assert main(["fit", VALIDATED, path, "--level", "0.5", "--format", "json"]) == 0
    slope = json.loads(capsys.readouterr().out)["summary"][1]
    assert slope["upper"] - slope["lower"] == pytest.approx(1.349 * slope["sd"], rel=0.15)


def test_options_reach_the_method(path, capsys):
    options = ["--option", "zeta=1,2", "--option", "extrapolant=linear"]
    assert main(["fit", VALIDATED, path, "--method", "simex", *options, "--format", "json"]) == 0
    expected = mm.fit(
        VALIDATED, path, method="simex", options={"zeta": [1, 2], "extrapolant": "linear"}
    )
    assert (
        json.loads(capsys.readouterr().out)["summary"][1]["estimate"]
        == expected.summary()["estimate"]["w"]
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_out_saves_everything_and_overwrites_nothing_unasked(path, tmp_path, capsys):
    import arviz

    out = tmp_path / "result"
    command = ["fit", VALIDATED, path, "--out", str(out)]
    assert main(command) == 0
    assert {"fit.txt", "plot-trace.png", "plot-regression.png", "plot-prior.png"} < {
        p.name for p in out.iterdir()
    }
    summary = pd.read_csv(out / "summary.csv", index_col="parameter")
    with arviz.from_netcdf(out / "draws.nc").posterior["w"] as draws:
        assert float(draws.mean()) == pytest.approx(summary.loc["w", "estimate"])
    assert main([*command, "--method", "naive"]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert (out / "draws.nc").exists()


def test_a_header_cannot_become_a_spreadsheet_formula(tmp_path, capsys):
    linear_data().rename(columns={"z": "=1+2"}).to_csv(tmp_path / "data.csv")
    assert (
        main(
            [
                "fit",
                "y ~ `=1+2`",
                str(tmp_path / "data.csv"),
                "--method",
                "naive",
                "--format",
                "csv",
            ]
        )
        == 0
    )
    assert "\n'=1+2," in capsys.readouterr().out


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a pseudo-terminal")
def test_a_terminal_shows_progress_and_ctrl_c_keeps_the_finished_chunks(tmp_path):
    import pty
    import termios

    (tmp_path / "design.py").write_text(
        # A shell that runs the tests in the background tells its children to ignore Ctrl-C.
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "import dataclasses, mismeasure as mm\n"
        "study = mm.load_study('validation')\n"
        "study = dataclasses.replace(study, analyses={'naive': study.analyses['naive']})\n"
    )
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    arguments = ["study", "design.py:study", "--replicates", "1000000", "--out", "out"]
    with (
        subprocess.Popen(
            [sys.executable, "-m", "mismeasure", *arguments],
            cwd=tmp_path,
            stderr=terminal,
        ) as process,
        open(screen, "rb", buffering=0) as shown,
    ):
        os.close(terminal)
        while not re.search(rb"[1-9]\d*/4000000", shown.read(4096)):
            pass
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=60) == 130
    assert len(pd.read_parquet(tmp_path / "out" / "chunks")) >= 128


@pytest.mark.skipif(sys.platform == "win32", reason="a closed pipe is another error there")
@pytest.mark.parametrize("asked", [["--help"], ["--method", "naive", "--out", "out"]])
def test_a_reader_that_leaves_early_is_no_error_and_loses_nothing(path, tmp_path, asked):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        ended = subprocess.run(
            [sys.executable, "-m", "mismeasure", "fit", VALIDATED, path, *asked],
            cwd=tmp_path,
            stdout=closed,
            stderr=subprocess.PIPE,
        )
    assert (ended.returncode, ended.stderr) == (0, b"")
    assert (tmp_path / "out" / "summary.csv").exists() == ("--out" in asked)
