"""Numbers, dates and words that are not what they seem."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyreadstat
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mismeasure as mm
from mismeasure.formulas.encoding import read_covariates
from mismeasure.tables.table import Table, replicates_table

N = 300
rng = np.random.default_rng(1)
x = rng.normal(1, 1, N)
DATA = pd.DataFrame(
    {
        "y": x + rng.normal(size=N),
        "w": x + rng.normal(0, 0.5, N),
        "w2": x + rng.normal(0, 0.5, N),
        "days": rng.integers(1, 400, N),
        "event": rng.integers(0, 2, N),
        "arm": rng.choice(["placebo", "B"], N),
        "start": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 30, N), "D"),
        "group": np.arange(N) % 3,
    }
)
DATA["end"] = DATA["start"] + pd.to_timedelta(DATA["days"], "D")


def fit(formula, data=DATA):
    return mm.fit(formula, data, method="naive", as_written=True)  # the days are of no family


def assert_same(first, second):
    np.testing.assert_allclose(first.summary()["estimate"], second.summary()["estimate"], rtol=1e-9)


def with_cells(values, *cells):
    return np.concatenate([cells, values[len(cells) :]])


CODED = {
    "five": with_cells(x, *[999] * 5),
    "one": with_cells(x, -99),
    "minus nine": with_cells(x, -9),
    "several": with_cells(x, 7777, 9999, 888, -999),
    "most": with_cells(x, *[9999] * 250),
    "body mass": with_cells(rng.normal(27, 5, N).round(1), 99.9),
    "pressure": with_cells(rng.normal(130, 20, N).round(), 888),
    "schooling": with_cells(rng.integers(0, 21, N), 97, 98, 99),
    "income": with_cells(rng.lognormal(10, 1, N).round(), -7, -8, -9),
    "skewed": with_cells(rng.lognormal(4, 0.7, N).round(), 9999, 9999),
    "binary": with_cells(DATA["event"].to_numpy(), 9),
    "few rows": np.array([999, 1.2, 3.1, 0.7, 2.2, 1.9]),
}
REAL = {
    "ages": with_cells(rng.integers(18, 91, N), 99, 99),
    "one old person": with_cells(rng.integers(18, 70, N), 99),
    "counts": with_cells(rng.negative_binomial(0.5, 0.08, N).clip(max=45), 99),
    "top of a range": rng.normal(95, 3, N).clip(max=99.9),
    "end of follow-up": rng.exponential(900, N).round().clip(max=999),
    "cured": np.where(np.arange(N) % 2, 999, rng.exponential(100, N).round()),
    "numbering": np.arange(1.0, 100),
    "changes": with_cells(rng.normal(0, 2.5, N).round().clip(-6), -9),
    "saturation": rng.choice([94, 95, 96, 97, 98, 99], N),
    "doses": rng.choice([0, 11, 33, 99], N),
    "two doses": rng.choice([0, 1, 3, 9], N),
    "visits": rng.choice([-7, 0, 1, 2], N),
    "floor": rng.lognormal(9, 2, N).clip(999),
}


@pytest.mark.parametrize("name", CODED)
def test_a_likely_code_is_refused(name):
    values = CODED[name]
    with pytest.raises(mm.InputError, match=rf"row 0, v is {values[0]:g}, .*missing.*I\(v\)"):
        Table({"v": values}, ["v"]).numbers("v")


@pytest.mark.parametrize("name", REAL)
def test_real_values_that_reach_a_code_are_kept(name):
    np.testing.assert_array_equal(Table({"v": REAL[name]}, ["v"]).numbers("v"), REAL[name])


@pytest.mark.parametrize(
    "formula",
    [
        "v ~ w",
        "y ~ v",
        "y ~ I(v > 1)",
        "y ~ me(w, v)",
        "y ~ me(w, reference=v)",
        "y ~ me(exp(v / 999), sd=0.1)",
        "y ~ w + offset(v)",
    ],
)
@pytest.mark.parametrize("in_file", [False, True])
def test_codes_are_refused_in_every_part_of_a_formula(formula, in_file, tmp_path):
    data = DATA.assign(v=CODED["five"])
    data.to_csv(tmp_path / "data.csv")
    with pytest.raises(mm.InputError, match=r"v is 999, .* 4 more"):
        fit(formula, tmp_path / "data.csv" if in_file else data)


@pytest.mark.parametrize("column", ["load", "day"])
def test_codes_are_refused_in_trajectories(column):
    tests = pd.DataFrame({"day": np.arange(12.0), "load": [0, 1, 3, 5, 6, 5, 4, 3, 2, 1, 0, 0]})
    tests.loc[3, column] = 999
    with pytest.raises(mm.InputError, match=f"row 3, {column} is 999"):
        mm.kinetics(tests, value="load", time="day", lod=0, scale="log")


@pytest.mark.parametrize("term", ["I({})", "me(I({}), sd=0.1)"])
def test_a_true_value_can_be_kept(term):
    data = DATA.assign(v=CODED["five"], shifted=CODED["five"] + 0.001)
    kept, shifted = (fit(f"y ~ {term.format(name)}", data) for name in ("v", "shifted"))
    assert kept.summary()["estimate"].iloc[1] == pytest.approx(
        shifted.summary()["estimate"].iloc[1]
    )
    assert len(kept.predict(data)) == N


def test_labels_and_a_few_new_rows_are_not_codes():
    data = DATA.assign(site=DATA["group"].replace(2, 999))
    assert_same(fit("y ~ C(site)", data), fit("y ~ C(group)"))
    assert_same(fit("y ~ I(site == 999)", data), fit("y ~ I(group == 2)"))
    assert set(mm.fit_many("y ~ w", data, by="site", method="naive")["status"]) == {"ok"}
    line = fit("y ~ w")
    assert len(line.predict({"w": [0, 1, 2, 3, 4, 99]})) == 6
    with pytest.raises(mm.InputError, match="w is 999"):
        line.predict({"w": CODED["five"]})


def test_numbers_that_name_groups_or_are_simulated_are_not_codes():
    sites = DATA["group"].replace(2, 999).to_numpy()
    table = Table({"site": sites}, ["site"])
    assert read_covariates(table, ["site"], [], as_groups=True)["site"].max() == 999
    assert replicates_table({"v": sites[None]}, range(1), ["v"]).numbers("v").max() == 999


def test_a_code_faults_only_its_own_group():
    data = DATA.assign(w=with_cells(DATA["w"] + 1000 * (DATA["group"] == 2), 999))
    with pytest.warns(mm.ConvergenceWarning):
        found = mm.fit_many("y ~ w", data, by="group", method="naive")
    status = found.groupby("group")["status"].first()
    assert "w is 999" in status[0]
    assert status[1] == status[2] == "ok"


@given(st.integers(-999_999, 999_999), st.integers(-12, 12))
def test_single_precision_gives_the_decimal_that_was_stored(digits, power):
    value = float(f"{digits}e{power}")
    assert Table({"v": np.float32([value])}, ["v"]).numbers("v")[0] == value


@pytest.mark.parametrize(
    "narrow",
    [
        np.float16,
        jnp.float32,
        lambda values: pd.Series(values, dtype="Float32"),
        lambda values: pd.Series(values, dtype="float32[pyarrow]"),
        lambda values: pd.Categorical(np.float32(values)),
    ],
)
def test_so_does_any_narrow_column(narrow):
    values = np.array([0.3, np.nan, 0.1, 2.5])
    np.testing.assert_array_equal(Table({"v": narrow(values)}, ["v"]).numbers("v"), values)


@pytest.mark.slow
def test_a_floor_in_single_precision_is_at_its_limit():
    data = DATA.assign(w=DATA["w"].clip(0.3).round(3), limit=0.3)
    for formula in ("y ~ me(w, sd=0.5, lod=limit)", "y ~ I(w <= 0.3)"):
        single = data.astype({"w": "float32"})
        assert_same(*(mm.fit(formula, each, method="ml") for each in (data, single)))


@pytest.mark.parametrize("column", ["w", "event", "arm"])
def test_a_masked_value_is_missing(column):
    values = np.array(DATA[column].tolist())
    data = {"y": DATA["y"], column: np.ma.masked_array(values, np.arange(N) < 20)}
    with pytest.warns(mm.DataWarning, match="Dropped 20 "):
        assert_same(fit(f"y ~ {column}", data), fit(f"y ~ {column}", DATA[20:]))


SAVED = {
    "csv": DATA.to_csv,
    "day first.csv": lambda path: DATA.to_csv(path, date_format="%d/%m/%Y"),
    "named month.csv": lambda path: DATA.to_csv(path, date_format="%d%b%Y"),
    "xlsx": DATA.to_excel,
    "parquet": DATA.assign(start=DATA["start"].dt.date).to_parquet,
    "dta": lambda path: pyreadstat.write_dta(DATA, path),
}


@pytest.mark.parametrize("form", SAVED)
def test_dates_serve_only_as_differences(form, tmp_path):
    SAVED[form](path := tmp_path / f"data.{form}")
    for formula in ("y ~ start", "Surv(start) ~ w", "y ~ log(start)", "y ~ me(start, sd=1)"):
        with pytest.raises(mm.InputError, match=r"'start' holds dates.*I\(start - "):
            fit(formula, path)
    assert_same(fit("Surv(end - start, event) ~ w", path), fit("Surv(days, event) ~ w"))
    in_years = fit("y ~ log((end - start) / 365.25)", path)
    pd.testing.assert_frame_equal(
        in_years.predict(DATA[:3]), fit("y ~ log(days / 365.25)").predict(DATA[:3])
    )


def test_durations_and_quoted_dates_are_in_days():
    data = DATA.assign(stay=DATA["end"] - DATA["start"], day=DATA["start"].dt.day - 1)
    assert_same(fit("Surv(stay, event) ~ w", data), fit("Surv(days, event) ~ w"))
    assert_same(fit("y ~ stay", data.astype({"stay": object})), fit("y ~ days"))
    assert_same(fit("y ~ I(start - '2020-01-01')"), fit("y ~ day", data))
    assert_same(fit("y ~ I(start > '2020-01-11')"), fit("y ~ I(day > 10)", data))
    assert fit("y ~ w + I(end - start)").plot().axes
    assert_same(fit("y ~ C(start)"), fit("y ~ C(day)", data))


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (DATA["end"].dt.strftime("%Y%m%d").astype(int), "looks like a date"),
        (["25/03/65"] * N, "century"),
    ],
)
def test_dates_that_would_give_wrong_days_are_refused(end, message):
    with pytest.raises(mm.InputError, match=message):
        fit("y ~ I(end - w)", DATA.assign(end=end))


def test_labels_that_only_resemble_dates_are_categories():
    labels = np.array(["Decile 1 (0-10)", "Decile 2 (10-20)", "Marker 3 or 4"])
    assert_same(fit("y ~ band", DATA.assign(band=labels[DATA["group"]])), fit("y ~ C(group)"))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("Censored(days, right=arm == 1) ~ w", "arm holds words and meets numbers.*'placebo'"),
        ("y ~ I(1 != arm)", "arm holds words and meets numbers"),
        ("y ~ mc(arm.isin([1, 2]), sensitivity=0.9, specificity=0.9)", "arm holds words"),
        ("y ~ me(w, sd=0.1 + (arm == event))", "arm holds words"),
        ("Surv(days, event == 'dead') ~ w", "event holds numbers and meets words"),
        ("y ~ I(days > '2020-01-01')", "days holds numbers"),
        ("y ~ I((end - start).dt.days > 5)", "already a number of days"),
        ("y ~ I(start > 5)", "start holds dates and meets numbers"),
        ("Surv(days, arm != 'Placebo') ~ w", "no cell of arm is 'Placebo'. Did you mean 'placebo'"),
        ("y ~ np.where(arm == 'plcebo', w, 2 * w)", "Did you mean 'placebo'"),
        ("Surv(days, arm != 'control') ~ w", "no cell of arm is 'control'"),
        ("y ~ I(w * arm.isin(['B', 'Placebo']))", "Did you mean 'placebo'"),
    ],
)
def test_a_comparison_that_cannot_match_is_refused(formula, message):
    with pytest.raises(mm.InputError, match=message):
        fit(formula)


def test_a_word_may_be_absent_from_new_rows_or_among_kinds_of_censoring():
    data = DATA.assign(how=np.where(DATA["event"], "none", "right"))
    both = fit("Censored(days, left=how == 'left', right=how == 'right') ~ I(arm == 'B')", data)
    assert_same(both, fit("Surv(days, event) ~ I(arm != 'placebo')"))
    assert len(both.predict({"arm": ["placebo"]})) == 1


@pytest.mark.parametrize("dtype", [str, "category"])
@pytest.mark.parametrize("term", ["arm", "C(arm)", "I(arm == 'B')"])
def test_unicode_forms_are_one_category(term, dtype):
    mixed = DATA["arm"].mask((DATA["arm"] == "B") & (DATA["event"] == 1), "Ｂ").astype(dtype)
    found, clean = fit(f"y ~ {term}", DATA.assign(arm=mixed)), fit(f"y ~ {term}")
    pd.testing.assert_frame_equal(found.summary(), clean.summary())
    np.testing.assert_array_equal(found.predict({"arm": ["Ｂ"]}), clean.predict({"arm": ["B"]}))


def test_a_levels_number_may_come_as_text_or_as_a_number(tmp_path):
    data = DATA.assign(dose=DATA["group"] / 2)
    data.to_csv(path := tmp_path / "data.csv")
    np.testing.assert_allclose(
        fit("y ~ C(dose)", path).predict(data), fit("y ~ C(dose)", data).predict(path)
    )


@pytest.mark.parametrize("slip", ["placebo.", "Placebo", "placebo ,"])
def test_a_slip_makes_no_category_or_group(slip):
    data = DATA.assign(arm=with_cells(DATA["arm"].to_numpy(), slip))
    with pytest.raises(mm.InputError, match=r"row 0.*'placebo' only in case or spelling"):
        fit("y ~ arm", data)
    with pytest.raises(mm.InputError, match=r"row 0.*'placebo' only in case or spelling"):
        mm.fit_many("y ~ w", data, by="arm", method="naive")


@pytest.mark.parametrize("labels", [["A+", "A-", "A"], ["I-II", "III"], ["x10²", "x102"]])
def test_signs_tell_categories_apart(labels):
    assert Table({"v": labels}, ["v"]).values("v").tolist() == labels
