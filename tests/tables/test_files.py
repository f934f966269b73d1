"""Files as people save them give the clean file's arrays, or a message."""

import bz2
import functools
import gzip
import io
import lzma
import struct
import zipfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pyreadstat
import pytest
from helpers import encode
from hypothesis import given
from hypothesis import strategies as st

import mismeasure as mm
from mismeasure.formulas import encoding
from mismeasure.tables import cells, files
from mismeasure.tables.table import Table
from mismeasure.trajectories.fitting import KineticsAnalysis

# Simulated. pandas cannot write its twins, which were saved by xlwt and by R's haven.
FILES = Path(__file__).parents[1] / "files"
CLEAN = pd.read_csv(
    FILES / "clean.csv",
    dtype={"id": str},
    parse_dates=["date"],
    keep_default_na=False,
    na_values="",
)
TEXT = CLEAN.to_csv(index=False)


def csv(frame=CLEAN, **options):
    return frame.to_csv(index=False, **options).encode()


def spelled(no, yes):
    return csv(CLEAN.assign(**{name: np.where(CLEAN[name], yes, no) for name in ("sick", "jab")}))


def labelled_stata(path):
    labels = {"sick": {0: "Well", 1: "Ill"}, "jab": {0: "Never", 1: "Vaccinated"}}
    CLEAN.to_stata(path, version=118, value_labels=labels, convert_dates={"date": "td"})


def zipped(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def labelled_spss(path):
    """Its missing true values have a code of their own, with a label."""
    labels = {"sick": {0: "Well", 1: "Ill"}, "x": {-1: "Not measured"}}
    frame = CLEAN.fillna({"x": -1})
    pyreadstat.write_sav(frame, path, variable_value_labels=labels, missing_ranges={"x": [-1]})


def strict_workbook(path):
    CLEAN.to_excel(content := io.BytesIO(), index=False)
    with zipfile.ZipFile(content) as book:
        members = {name: book.read(name) for name in book.namelist()}
    for kind, end in [(b"spreadsheetml", b"main"), (b"officeDocument", b"relationships")]:
        usual = b"schemas.openxmlformats.org/%s/2006/%s" % (kind, end)
        strict = b"purl.oclc.org/ooxml/%s/%s" % (kind, end)
        members = {name: member.replace(usual, strict) for name, member in members.items()}
    path.write_bytes(zipped(members))


WIDE = str.maketrans("0123456789.-", "０１２３４５６７８９．－")
SINGLE = CLEAN.astype(dict.fromkeys(CLEAN.select_dtypes(float), "float32"))
FORMS = {
    "packed.csv.gz": gzip.compress(csv()),
    "packed.tsv.bz2": bz2.compress(csv(sep="\t")),
    "packed.csv.xz": lzma.compress(csv()),
    "packed.xls.gz": gzip.compress((FILES / "clean.xls").read_bytes()),
    "folder.zip": zipped({"a/data.csv": csv(), "__MACOSX/a/._data.csv": "", "a/README.txt": ""}),
    "plain.feather": CLEAN.to_feather,
    "plain.sav": lambda path: pyreadstat.write_sav(CLEAN, path),
    "labelled.sav": labelled_spss,
    "strict.xlsx": strict_workbook,
    "single precision.parquet": SINGLE.to_parquet,
    "single precision.dta": lambda path: SINGLE.to_stata(path, version=118),
    "plain.csv": csv(),
    "tabs.tsv": csv(sep="\t"),
    "decimal commas.csv": csv(sep=";", decimal=","),
    "quoted decimal commas.csv": csv(decimal=","),
    "all quoted.csv": csv(quoting=1),
    "byte order mark.csv": TEXT.encode("utf-8-sig"),
    "Windows-1252.csv": TEXT.replace("\n", "\r\n").encode("cp1252"),
    "UTF-16.txt": CLEAN.to_csv(index=False, sep="\t").encode("utf-16"),
    "old Mac.csv": TEXT.replace("\n", "\r").encode(),
    "titles.csv": b'The "sick" study of w and load\n\nExported, 2024,,,,,,\n' + csv(),
    "empty rows.csv": TEXT.replace("\n", "\n\n,,,,\n", 3).encode() + b"\n\n",
    "comma in a header.csv": csv(CLEAN.assign(**{"weight, kg": 70}), sep=";", decimal=","),
    "lines in cells.csv": csv(CLEAN.assign(**{"a\nremark": "fine, thanks,\nand, you"})),
    "trailing commas.csv": TEXT.replace("\n", ",\n").replace(",\n", "\n", 1).encode(),
    "trimmed lines.csv": csv(CLEAN.assign(remark=["x", *[""] * 35])).replace(b",\n", b"\n"),
    "footnotes.csv": csv(CLEAN.iloc[:, ::-1]) + b"Source: the lab\n\nAll loads are per mL,,\n",
    "pasted.csv": b"```csv\n" + csv() + b"```\n",
    "full-width digits.csv": csv(CLEAN.assign(z=CLEAN["z"].astype(str).str.translate(WIDE))),
    "NA.csv": csv(na_rep="NA"),
    "dots.csv": csv(na_rep="."),
    "yes and no.csv": spelled("no", "yes"),
    "TRUE and FALSE.csv": spelled("FALSE", "TRUE"),
    "untidy headers.csv": csv(CLEAN.rename(columns=lambda name: f" {name.upper()} ")),
    "titles.xlsx": lambda path: CLEAN.to_excel(path, index=False, startrow=2, startcol=1),
    "old.xls": (FILES / "clean.xls").read_bytes(),
    "plain.parquet": CLEAN.to_parquet,
    "indexed.parquet": CLEAN.set_index(["id", "sick"]).to_parquet,
    "plain.dta": lambda path: CLEAN.to_stata(path, version=118),
    "labelled.dta": labelled_stata,
    "plain.sas7bdat": (FILES / "clean.sas7bdat").read_bytes(),
    "transport.XPT": (FILES / "clean.xpt").read_bytes(),
}


def as_regression(data):
    problem = encode("sick ~ me(w, reference=x) + z + region", data)
    return problem.parameters(), problem.whole


def as_trajectories(data, time):
    call = {"value": "load", "subject": "id", "lod": 0.5, "scale": "raw", "covariates": "~ jab"}
    analysis = KineticsAnalysis.of(time=time, **call)
    problem = analysis.encode(Table(data, analysis.columns))
    return problem.labels.tolist(), jax.tree.leaves(problem.batches())


READERS = {
    "fit": as_regression,
    "kinetics": functools.partial(as_trajectories, time="day"),
    "kinetics by date": functools.partial(as_trajectories, time="date"),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_names_and_numbers(form, reader, tmp_path):
    path, content = tmp_path / form, FORMS[form]
    content(path) if callable(content) else path.write_bytes(content)
    (names, numbers), (clean_names, clean_numbers) = map(READERS[reader], (str(path), CLEAN))
    assert names == clean_names
    jax.tree.map(np.testing.assert_array_equal, numbers, clean_numbers)


def test_a_transport_file_keeps_its_zeros_and_its_last_rows(tmp_path):
    frame = pd.DataFrame({"dose": np.arange(6.0), "remark": ["sixteen letters.", *[""] * 5]})
    pyreadstat.write_xport(frame, tmp_path / "data.xpt", file_format_version=5)
    assert Table(tmp_path / "data.xpt", ["dose"]).numbers("dose").tolist() == [0, 1, 2, 3, 4, 5]


def test_one_stata_label_among_numbers_makes_no_factor(tmp_path):
    ages = CLEAN.assign(age=[*range(30, 65), 99])
    ages.to_stata(tmp_path / "data.dta", version=118, value_labels={"age": {99: "Refused"}})
    with pytest.raises(mm.InputError, match="'Refused' in row 36"):
        encode("w ~ age", tmp_path / "data.dta")


@pytest.mark.parametrize(
    "suffix", ["xlsx", "xls", "parquet", "dta", "sas7bdat", "xpt", "sav", "feather", "zip", "gz"]
)
@pytest.mark.parametrize("content", [b"", b"y,dose\n1,2\n" * 40], ids=["empty", "text"])
def test_a_file_that_is_not_what_its_ending_says_is_named(suffix, content, tmp_path):
    (tmp_path / f"data.{suffix}").write_bytes(content)
    with pytest.raises(mm.InputError, match=f"Cannot read .*data.{suffix}"):
        encode("y ~ dose", tmp_path / f"data.{suffix}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('y,dose\n1,"1,234"\n0,"2,500"\n', r"'1,234' in line 2.*decimals or thousands"),
        ("y,Dose,DOSE\n1,2,3\n", "any of the columns 'Dose' and 'DOSE'"),
        ("y,dose,dose\n1,2,3\n", "any of the columns"),
        ("y,dose\n1,2\n2,5\n\n3,n.k.\n4,7\n", r"'n.k.' in line 5"),
        ("y,dose\n1,2\n2,5,7\n", "line 3"),
        ("y,dose,DOSE\n1,2,3\n", "any of the columns 'dose' and 'DOSE'"),
        ("y;dose\n1;961\n0;1.261\n", r"'1.261' in line 3.*decimals or thousands"),
        ('y,dose,note\n1,2,a\n2,5,"\n3,6,b\n4,7,"\n5,9,c\n', "quotation mark in line 3"),
        ('y,dose,note\n1,2,"tall\n2,5,a\n3,6,b\n', "quotation mark in line 2"),
        ("y,dose,z\n1,2,3\n2,5\n3,6,7\n", "line 3 there are 2 fields"),
        ("y,dose\na,1,2\nb,2,5\n", "row.names = FALSE"),
        ("id,y,dose\na,1,2\nb,2,5\nc,4,4\nTotal,7,11\n", "line 5, 'Total' looks like a summary"),
        ("y,dose\n" + "1,unknown\n" * 9 + "2,30\n3,41\n5,52\n", "'unknown' in line 2"),
        ("y,dose\n" + "".join(f"{k % 5},{k} mg\n" for k in range(30)), "'0 mg' in line 2"),
        ("y,dose\n1,low\n2,high\n3,#VALUE!\n", "'#VALUE!' in line 4"),
        ("y,dose\n1,yes\n2,no\n3,Y\n5,yes\n", "'Y' in line 4.*case or spelling"),
        ("y,dose\n1,(2.5)\n2,(1.5)\n3,4\n", r"'\(2.5\)' in line 2"),
        ("", "no header"),
    ],
)
def test_ambiguous_files_are_refused(content, message, tmp_path):
    (tmp_path / "data.csv").write_text(content)
    with pytest.raises(mm.InputError, match=message):
        encode("y ~ dose", tmp_path / "data.csv")


def test_an_unused_column_may_show_the_decimal_mark(tmp_path):
    (tmp_path / "data.csv").write_text("metres;dose;y\n961;1,250;8,49\n1.261;2,500;7,68\n")
    assert Table(tmp_path / "data.csv", ["dose"]).numbers("dose").tolist() == [1.25, 2.5]
    assert Table(tmp_path / "data.csv", ["metres", "y"]).numbers("metres").tolist() == [961, 1261]
    with pytest.raises(mm.InputError, match="decimals or thousands"):
        Table(tmp_path / "data.csv", ["metres"]).numbers("metres")


def test_a_very_wide_file_is_read(tmp_path):
    filler = "x" * 70_000
    (tmp_path / "data.csv").write_text(f"dose,a,b\n1,{filler},{filler}\n2,,\n")
    assert Table(tmp_path / "data.csv", ["dose"]).numbers("dose").tolist() == [1, 2]


def test_a_workbooks_error_is_not_an_empty_cell(tmp_path):
    pd.DataFrame({"y": [1, 2, 4], "dose": [1, "#DIV/0!", 3]}).to_excel(tmp_path / "data.xlsx")
    with pytest.raises(mm.InputError, match="'#DIV/0!' in row 3"):
        encode("y ~ dose", tmp_path / "data.xlsx")


def ods_with_an_error():
    """As LibreOffice writes one."""
    number = '<table:table-cell office:value-type="float" office:value="{}"/>'.format
    word = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    error = (
        '<table:table-cell table:formula="of:=1/0" office:value-type="string" '
        'office:string-value="" calcext:value-type="error"><text:p>#DIV/0!</text:p>'
        "</table:table-cell>"
    )
    rows = [word.format("y") + word.format("dose"), number(1) * 2, number(2) + error, number(4) * 2]
    table = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    content = (
        '<office:document-content><office:body><office:spreadsheet><table:table table:name="a">'
        f"{table}</table:table></office:spreadsheet></office:body></office:document-content>"
    )
    kind = "application/vnd.oasis.opendocument.spreadsheet"
    return zipped({"mimetype": kind, "META-INF/manifest.xml": "<a/>", "content.xml": content})


def xlsb_with_an_error():
    """The fewest records that make a binary workbook."""

    def record(kind, body=b""):
        return (
            bytes([kind] if kind < 128 else [kind % 128 + 128, kind // 128])
            + bytes([len(body)])
            + body
        )

    def wide(text):
        return struct.pack("<I", len(text)) + text.encode("utf-16-le")

    sheet = record(129) + record(148, struct.pack("<4I", 0, 3, 0, 1)) + record(145)
    for row, values in enumerate([["y", "dose"], [1, 1], [2, None], [4, 4]]):
        sheet += record(0, struct.pack("<I13x", row))
        for column, value in enumerate(values):
            place = struct.pack("<I4x", column)
            if value is None:
                sheet += record(3, place + b"\x07")
            elif row:
                sheet += record(5, place + struct.pack("<d", value))
            else:
                sheet += record(6, place + wide(value))
    book = record(156, bytes(8) + wide("rId1") + wide("a")) + record(144) + record(132)
    link = '<Relationships><Relationship Id="rId1" Target="worksheets/a.bin"/></Relationships>'
    members = {"workbook.bin": book, "_rels/workbook.bin.rels": link}
    members["worksheets/a.bin"] = sheet + record(146) + record(130)
    return zipped({f"xl/{name}": member for name, member in members.items()})


ERRORS = {
    "xls": (FILES / "error.xls").read_bytes(),
    "ods": ods_with_an_error(),
    "xlsb": xlsb_with_an_error(),
}


@pytest.mark.parametrize("term", ["dose", "C(dose)"])
@pytest.mark.parametrize("suffix", ERRORS)
def test_nor_is_it_in_other_workbooks(suffix, term, tmp_path):
    (tmp_path / f"data.{suffix}").write_bytes(ERRORS[suffix])
    with pytest.raises(mm.InputError, match="'#DIV/0!' in row 3"):
        encode(f"y ~ {term}", tmp_path / f"data.{suffix}")


@pytest.mark.parametrize(
    ("word", "encoding"), [("β", "utf-8"), ("µg", "utf-8"), ("âge_œil", "cp1252"), ("é", "utf-16")]
)
def test_a_short_file_keeps_its_letters(word, encoding, tmp_path):
    (tmp_path / "data.csv").write_bytes(f"y,{word}\n1,2\n2,3\n4,4\n3,7\n".encode(encoding))
    assert len(encode(f"y ~ log({word})", tmp_path / "data.csv").parameters()) == 3


@given(st.text("abeéèêëàçœ€’«»ÉÀ", min_size=1), st.sampled_from(["utf-8", "cp1252"]))
def test_french_survives_either_encoding(tmp_path_factory, word, encoding):
    path, word = tmp_path_factory.getbasetemp() / "french.csv", f"é{word[:1]}a{word}"
    path.write_bytes(f"mot,y\n{word},1\n".encode(encoding))
    assert Table(path, ["mot"]).text("mot").tolist() == [word]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("two.zip", zipped({"a.csv": csv(), "b.csv": csv()}), "one table, and holds a.csv, b.csv"),
        ("large.zip", zipped({"a.csv": csv() * 100}), "more than the limit of 50,000"),
        ("large.csv.gz", gzip.compress(csv() * 100), "more than the limit of 50,000"),
        ("large.xlsx", zipped({"xl/workbook.xml": csv() * 100}), "more than the limit of 50,000"),
        ("cut.csv.gz", gzip.compress(csv())[:-40], "ended before"),
        ("data.rds", gzip.compress(csv(), mtime=0), "not UTF-8.*ending"),
        ("Shift JIS.csv", "y,dose\n1,あ、\n".encode("cp932"), "not UTF-8"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_unpacked_or_decoded_is_named(name, content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MOST_UNPACKED", 50_000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(mm.InputError, match=f"{name}.*{message}"):
        encode("y ~ dose", tmp_path / name)


@pytest.mark.parametrize("write", [pyreadstat.write_dta, pyreadstat.write_sav])
def test_codes_that_share_a_label_are_one_category(write, tmp_path):
    path, codes = tmp_path / f"data.{write.__name__[-3:]}", [4, 1, 2, 3, 1]
    labels = {"race": {1: "White", 2: "Other", 3: "Black", 4: "Other"}}
    write(pd.DataFrame({"race": codes}), path, variable_value_labels=labels)
    race = Table(path, ["race"]).values("race")
    assert race.tolist() == [labels["race"][code] for code in codes]
    assert race.cat.categories.tolist() == ["White", "Other", "Black"]


def test_too_many_columns_are_refused_before_they_are_built(monkeypatch):
    monkeypatch.setattr(encoding.Encoder, "_apply", None)
    number = np.arange(2000)
    frame = {"y": np.sin(number), "a": number % 150, "b": [f"b{k % 149}" for k in number]}
    with pytest.raises(mm.InputError, match="at least 22,350 columns"):
        encode("y ~ C(a) * b", frame)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(mm.InputError, match=r"absent\.csv"):
        encode("y ~ dose", tmp_path / "absent.csv")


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
    read, unreadable = cells.to_numbers(text, *cells.marks_shown([text]))
    assert not unreadable.any()
    assert list(read) == [float(each.replace(",", "")) for each in written]


def test_a_file_keeps_every_digit(tmp_path):
    values = np.random.default_rng(0).normal(size=2000) * 10.0 ** np.arange(-10, 10).repeat(100)
    pd.DataFrame({"v": values}).to_csv(tmp_path / "data.csv")
    np.testing.assert_array_equal(Table(tmp_path / "data.csv", ["v"]).numbers("v"), values)
