"""Files as people save them give the clean file's arrays, or a message."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import linear_data, pose
from hypothesis import given
from hypothesis import strategies as st

import mismeasure as mm
from mismeasure.inputs import cells
from mismeasure.inputs.table import Table

FORMULA = "sick ~ me(w, reference=x) + z + région"
CLEAN = (
    linear_data(n=40, m=12)
    .round(4)[["case", "w", "x", "z", "site"]]
    .rename(columns={"site": "région", "case": "sick"})
)
CLEAN["région"] = CLEAN["région"].map({"a": "Île", "b": "None", "c": "Sud, Est"})
TEXT = CLEAN.to_csv(index=False)


def csv(frame=CLEAN, **options):
    return frame.to_csv(index=False, **options).encode()


FORMS = {
    "plain": csv(),
    "tabs": csv(sep="\t"),
    "decimal commas": csv(sep=";", decimal=","),
    "quoted decimal commas": csv(decimal=","),
    "all quoted": csv(quoting=1),
    "byte order mark": TEXT.encode("utf-8-sig"),
    "Windows-1252": TEXT.replace("\n", "\r\n").encode("cp1252"),
    "UTF-16": CLEAN.to_csv(index=False, sep="\t").encode("utf-16"),
    "old Mac": TEXT.replace("\n", "\r").encode(),
    "titles": b'The "sick" study of w and z\n\nExported, 2024,,,,,,\n' + csv(),
    "empty rows": TEXT.replace("\n", "\n\n,,,,\n", 3).encode() + b"\n\n",
    "NA": csv(na_rep="NA"),
    "dots": csv(na_rep="."),
    "yes and no": csv(CLEAN.assign(sick=CLEAN.sick.map({1: "Yes", 0: "no"}))),
    "TRUE and FALSE": csv(CLEAN.assign(sick=CLEAN.sick.map({1: "TRUE", 0: "FALSE"}))),
    "untidy headers": csv(CLEAN.rename(columns=lambda name: f" {name.upper()} ")),
}


def assert_reads_as_clean(path):
    ours, clean = pose(FORMULA, path), pose(FORMULA, CLEAN)
    assert ours.parameters() == clean.parameters()
    jax.tree.map(np.testing.assert_array_equal, ours.whole, clean.whole)


@pytest.mark.parametrize("form", FORMS)
def test_text_files(form, tmp_path):
    (tmp_path / "data.csv").write_bytes(FORMS[form])
    assert_reads_as_clean(tmp_path / "data.csv")


@pytest.mark.parametrize(
    ("suffix", "write"),
    [
        (".xlsx", lambda path: CLEAN.to_excel(path, index=False, startrow=2, startcol=1)),
        (".parquet", CLEAN.to_parquet),
        (".dta", lambda path: CLEAN.to_stata(path, version=118)),
    ],
)
def test_binary_files(suffix, write, tmp_path):
    write(tmp_path / f"data{suffix}")
    assert_reads_as_clean(str(tmp_path / f"data{suffix}"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('y,dose\n1,"1,234"\n0,"2,500"\n', r"'1,234' in line 2.*decimals or thousands"),
        ("y,Dose,DOSE\n1,2,3\n", "any of the columns 'Dose' and 'DOSE'"),
        ("y,dose,dose\n1,2,3\n", "any of the columns"),
        ("y,dose\n1,2\n2,5\n\n3,n.k.\n4,7\n", r"'n.k.' in line 5"),
        ("y,dose\n1,2\n2,5,7\n", "line 3"),
        ("", "no header"),
    ],
)
def test_ambiguous_files_are_refused(content, message, tmp_path):
    (tmp_path / "data.csv").write_text(content)
    with pytest.raises(mm.InputError, match=message):
        pose("y ~ dose", tmp_path / "data.csv")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(mm.InputError, match=r"absent\.csv"):
        pose("y ~ dose", tmp_path / "absent.csv")


def test_labels_stay_as_they_were_written(tmp_path):
    (tmp_path / "data.csv").write_text("id,number\n007,7\n7,10\nNA,7\n")
    assert list(Table(tmp_path / "data.csv", [], "id").labels) == ["007", "7", "NA"]
    assert list(Table(tmp_path / "data.csv", [], "number").labels) == [7, 10]


@given(
    st.lists(st.floats(-1e12, 1e12), min_size=1, max_size=5),
    st.sampled_from(["{!r}", "{:,.2f}", "{:.6e}"]),
    st.booleans(),
)
def test_numbers_survive_any_notation(numbers, style, commas):
    written = [style.format(number) for number in [*numbers, 0.25]]
    text = pd.Series(written, dtype="string")
    text = text.str.translate(str.maketrans(",.", ".,")) if commas else text
    read, unreadable = cells.to_numbers(text, cells.decimal_mark([text]))
    assert not unreadable.any()
    assert list(read) == [float(each.replace(",", "")) for each in written]


def test_a_file_keeps_every_digit(tmp_path):
    values = np.random.default_rng(0).normal(size=2000) * 10.0 ** np.arange(-10, 10).repeat(100)
    pd.DataFrame({"v": values}).to_csv(tmp_path / "data.csv")
    np.testing.assert_array_equal(Table(tmp_path / "data.csv", ["v"]).numbers("v"), values)
