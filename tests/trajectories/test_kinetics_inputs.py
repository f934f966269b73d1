"""What a laboratory's table of tests is taken to mean. Nothing here is sampled."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mismeasure as mm
from mismeasure.engine.batching import take
from mismeasure.tables.table import Table
from mismeasure.trajectories.fitting import KineticsAnalysis

CLEAN = pd.DataFrame(
    {
        "id": ["007"] * 5 + ["7"] * 4 + ["é"] * 3,
        "day": [0, 1.5, 3, 5, 19, 2, 4, 6, 15, 1, 3, 14],
        "load": [0.5, 250.5, 9000, 40.25, 0.5, 3.5, 700, 12, 0.5, 85, 20, 0.5],
        "jab": ["yes"] * 5 + ["no"] * 7,
    }
)
CALL = {"value": "load", "time": "day", "subject": "id", "lod": 0.5, "scale": "raw"}
DATES = pd.Timestamp("2021-03-01") + pd.to_timedelta(CLEAN["day"], unit="D")


def encode(data=CLEAN, by=None, **changes):
    analysis = KineticsAnalysis.of(**CALL | changes)
    return analysis.encode(Table(data, analysis.columns, by))


def notes(data, **changes):
    return " ".join(KineticsAnalysis.of(**CALL | changes).notes(encode(data, **changes)))


def assert_same(encoded, other):
    """The sampler would be given the same numbers."""
    first, second = (jax.tree.leaves(each.batches()) for each in (encoded, other))
    for ours, theirs in zip(first, second, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-9)


def with_cell(cell, column="load", row=4, data=CLEAN):
    data = data.astype({column: object})
    data.loc[row, column] = cell
    return data


@given(
    word=st.sampled_from(["<0.5", "< 0.5", "<=0.5", "<LOD", "ND", "Undetermined", "negative"]),
    capitals=st.lists(st.booleans(), min_size=12, max_size=12),
    padding=st.sampled_from(["", " ", "\t"]),
)
def test_non_detects_in_any_letter_case(word, capitals, padding):
    cell = "".join(c.upper() if up else c.lower() for c, up in zip(word, capitals, strict=False))
    series = encode(with_cell(padding + cell + padding, row=2)).series[0]
    assert series.detected.tolist()[:5] == [False, True, False, True, False]
    assert not series.limit.any()


@given(st.text("abdeln<>+-.,0 ", min_size=1, max_size=6))
def test_any_cell_is_read_or_refused_by_row(cell):
    try:
        series = encode(with_cell(cell)).series[0]
    except mm.InputError as refusal:
        assert "row 4" in str(refusal)  # noqa: PT017
    else:
        assert np.isfinite(series.height).all()
        assert (series.height >= series.limit).all()


@pytest.mark.parametrize("cell", [None, "", " ", "NA", "."])
def test_an_empty_cell_is_dropped_and_counted_and_is_no_non_detect(cell):
    assert_same(encode(with_cell(cell)), encode(CLEAN.drop(index=4)))
    assert "Dropped 1 of 12 rows with no result in load" in notes(with_cell(cell))


@pytest.mark.parametrize(
    ("cell", "changes", "message"),
    [
        ("inconclusive", {}, "'inconclusive' in row 4.*ND"),
        (">100", {}, "'>100' in row 4"),
        ("<", {}, "'<' in row 4"),
        (-999, {}, "row 4.*cannot be negative"),
        (np.inf, {}, "row 4.*infinite"),
        (0, {"scale": "ct", "lod": 40}, "row 4.*not a Ct.*ND"),
        ("<15", {"scale": "ct", "lod": 40}, "row 4.*stronger"),
    ],
)
def test_bad_cells_are_refused_by_row_with_the_remedy(cell, changes, message):
    with pytest.raises(mm.InputError, match=message):
        encode(with_cell(cell), **changes)


def test_the_three_scales_describe_the_same_heights():
    logs = np.log10(CLEAN["load"] / 0.5)
    assert_same(encode(), encode(CLEAN.assign(load=logs - 2), scale="log", lod=-2))
    cycles = CLEAN.assign(load=40 - logs)
    for cell in (40, 45, ">40", "Undetermined"):
        assert_same(encode(), encode(with_cell(cell, data=cycles), scale="ct", lod=40))
    assert_same(encode(), encode(with_cell(0)))


@pytest.mark.slow
def test_a_limit_in_single_precision_is_still_the_limit():
    data = CLEAN.assign(load=(CLEAN["load"] / 5).astype("float32"))
    assert encode(data, lod=0.1).series[0].detected.tolist() == (CLEAN["load"] > 0.5).tolist()


def on_scale(scale, subjects=16):
    """A cohort's readings, and a limit that single precision cannot hold."""
    with jax.enable_x64(True):
        tests = mm.simulate_kinetics(jax.random.key(0), subjects=subjects, times=np.arange(-8, 17))
    height, lod = np.array(tests["value"]), {"raw": 0.3, "log": 0.3, "ct": 38.1}[scale]
    load = {"raw": lod * 10**height, "log": lod + height, "ct": lod - height}[scale]
    data = pd.DataFrame({"id": tests["subject"], "day": tests["time"], "load": load})
    return data, {"scale": scale, "lod": lod}, height > 0


@pytest.mark.parametrize("scale", ["raw", "log", "ct"])
@pytest.mark.parametrize("single", [["load"], ["limit"], ["load", "limit"]])
def test_single_precision_on_each_scale_and_in_a_column_of_limits(scale, single):
    data, call, detected = on_scale(scale)
    data = data.assign(limit=call["lod"]).astype(dict.fromkeys(single, "float32"))
    for lod in ("limit", call["lod"], np.float32(call["lod"])):
        assert encode(data, scale=scale, lod=lod).series[0].detected.tolist() == detected.tolist()


@pytest.mark.parametrize("scale", ["raw", "log", "ct"])
@pytest.mark.parametrize("subjects", [1, 3, 40])
def test_non_detects_left_blank_are_refused(scale, subjects):
    data, call, detected = on_scale(scale, subjects)
    with pytest.raises(mm.InputError, match=r"stop short at the limit.*write ND.*drop the rows"):
        mm.kinetics(data.assign(load=data["load"].where(detected)), **CALL | call)
    assert len(encode(data[detected], **call).series[0].rows) == detected.sum()


@pytest.mark.parametrize("subjects", [1, 3, 40])
def test_missed_tests_are_not_taken_for_non_detects(subjects):
    data, call, detected = on_scale("ct", subjects)
    missed = (data.index % 5 == 0) | (data["day"] > 13)
    gaps = data.assign(load=data["load"].mask(missed))
    assert_same(encode(gaps, **call), encode(data[~missed], **call))
    strong = gaps[detected | missed]  # and no non-detects, under a limit that is far away
    assert_same(*(encode(each, scale="ct", lod=50) for each in (strong, strong.dropna())))


@pytest.mark.parametrize(("scale", "lod"), [("raw", 0.1), ("log", 0), ("ct", 45)])
def test_a_floor_short_of_the_limit_is_refused(scale, lod):
    with pytest.raises(mm.InputError, match=r"share its weakest.*give it as lod"):
        mm.kinetics(on_scale(scale)[0], **CALL | {"scale": scale, "lod": lod})


def test_a_limit_that_misses_the_non_detects_is_refused_in_its_own_group():
    data = pd.concat([CLEAN.assign(g=0, limit=0.5), CLEAN.assign(g=1, limit=0.49)])
    [(group, fault)] = encode(data, by="g", lod="limit").table.faults.items()
    assert group == 1
    assert "4 readings of load share its weakest" in fault
    assert not notes(CLEAN)


def test_limits_by_row_and_the_baseline():
    limits = CLEAN.assign(limit=np.where(CLEAN.index == 4, 5, 0.5))
    assert_same(encode(with_cell("<5")), encode(limits, lod="limit"))
    series = encode(limits, lod="limit", baseline=0.05).series[0]
    np.testing.assert_allclose(series.limit, np.log10(limits["limit"] / 0.05))
    assert series.height[2] == pytest.approx(np.log10(9000 / 0.05))
    with pytest.raises(mm.InputError, match="row 4, limit is empty"):
        encode(with_cell(None, "limit", data=limits), lod="limit")


def test_a_marked_cell_with_a_decimal_comma(tmp_path):
    text = CLEAN.to_csv(index=False, sep=";", decimal=",").replace(";0,5;", ";<0,5;")
    (tmp_path / "a.csv").write_text(text, encoding="utf-8")
    assert_same(encode(tmp_path / "a.csv"), encode())


@pytest.mark.parametrize(
    "day",
    [
        *(
            DATES.dt.strftime(f"{form} %H:%M")
            for form in ("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y")
        ),
        DATES.dt.tz_localize("Asia/Tokyo"),
        DATES - DATES[0],
    ],
)
def test_dates_count_in_days(day):
    assert_same(encode(CLEAN.assign(day=day), centre=False), encode(centre=False))


@pytest.mark.parametrize(
    ("day", "message"),
    [
        ([f"0{1 + i % 9}/04/2021" for i in range(12)], "01/04/2021.*ambiguous.*day first.*month"),
        (["25/03/2021"] * 11 + ["03/26/2021"], "row 11.*not a date with the day first"),
        (["2021-03-01"] * 11 + ["2021-02-30"], "row 11.*not a date"),
        (["2021-03-01"] * 11 + ["4"], "row 11.*not a date"),
        (["3 March"] * 12, "row 0"),
        ([20210228] * 6 + [20210301] * 6, "looks like a date"),
        ([1] * 11 + ["day 2"], "row 11.*not a number"),
    ],
)
def test_doubtful_times_are_refused_with_the_cause(day, message):
    with pytest.raises(mm.InputError, match=message):
        encode(CLEAN.assign(day=day))


def test_the_order_of_rows_does_not_matter():
    assert_same(encode(CLEAN.sample(frac=1, random_state=1)), encode())


def test_centring_counts_from_the_highest_reading():
    assert encode().series[0].origins.tolist() == [3, 4, 1]
    assert encode(centre=False).series[0].time.tolist() == CLEAN["day"].tolist()


def test_default_priors_follow_the_units():
    data = CLEAN.assign(load=np.log10(CLEAN["load"] / 0.5))
    other = data.assign(load=3 * data["load"], day=24 * data["day"])
    cases = [encode(each, scale="log", lod=0) for each in (data, other)]
    first, second = (each.spec.choices(each.series[0].scales) for each in cases)
    for name, factor in {"peak": 3, "sigma": 3, "rise": 24, "fall": 24}.items():
        assert second[name].prior.loc - first[name].prior.loc == pytest.approx(np.log(factor))
    assert second["rise_sd"].prior.scale == first["rise_sd"].prior.scale
    days, hours = (each.batches()[0][1].timing for each in cases)
    np.testing.assert_allclose(np.hstack(hours), 24 * np.hstack(days))


def test_the_default_peak_times_take_no_notice_of_where_a_clock_starts():
    moved = CLEAN.assign(day=CLEAN["day"] + CLEAN["id"].map({"007": 100, "7": -3.5, "é": 0}))
    cases = encode(), encode(centre=False), encode(moved, centre=False)
    for each in cases:
        cohort = take(each.batches()[0][1], 0)
        np.testing.assert_allclose((cohort.guess[3] - cohort.timing.first)[:3], [3, 2, 0])
        np.testing.assert_allclose(cohort.timing.centre, [2, 0])


def test_only_the_default_peak_times_depart_from_the_first_format():
    assert "new folder" in KineticsAnalysis.of(**CALL, as_written=True).departure(1)
    assert KineticsAnalysis.of(**CALL).departure(2) is None
    assert KineticsAnalysis.of(**CALL, priors={"peak_time": "Normal(0, 2)"}).departure(1) is None


def test_a_subject_with_no_positive_reading_is_never_passed_over_in_silence():
    data = pd.concat([CLEAN, pd.DataFrame({"id": "z", "day": [1, 2], "load": 0.5})])
    assert_same(encode(data), encode())
    assert "Dropped 1 subject (z) with no positive reading" in notes(data)
    assert "Kept 1 subject (z) with no positive reading" in notes(data, centre=False)


def test_one_long_series_does_not_pad_the_others():
    subject = np.append(np.repeat(np.arange(1000), 4), np.full(4000, 1000))
    data = {"id": subject, "day": np.arange(8000.0), "load": np.tile([9, 3, 0, 0.0], 2000)}
    [(_, cohort)] = encode(data).batches()
    assert cohort.detected.time.size + cohort.undetected.time.size < 2 * len(subject)


def test_a_covariate_given_once_holds_for_the_subject():
    once = CLEAN.assign(jab=CLEAN["jab"].mask(CLEAN["id"].duplicated()))
    assert_same(encode(once, covariates="~ jab"), encode(covariates="~ jab"))
    with pytest.raises(mm.InputError, match="row 4, jab differs"):
        encode(with_cell("no", "jab"), covariates="~ jab")


def test_a_fault_in_one_group_leaves_the_others_usable():
    groups = [CLEAN.assign(g=0), CLEAN.assign(g=1, load=0.5), with_cell(-1).assign(g=2)]
    encoded = encode(pd.concat(groups, ignore_index=True), by="g")
    assert list(encoded.series) == [0]
    assert "No reading of load is above the limit" in encoded.table.faults[1]
    assert "cannot be negative" in encoded.table.faults[2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scale": "linear"}, "raw, log, ct"),
        ({"lod": 0}, "lod must be a positive number"),
        ({"lod": None}, "lod must be"),
        ({"lod": 1e6}, "No reading of load is above the limit"),
        ({"baseline": 1e6}, "beyond the baseline"),
        ({"value": "lode"}, "Did you mean 'load'"),
        ({"centre": "no"}, "True or False"),
        ({"as_written": "yes"}, "True or False"),
        ({"sampler": "rwm"}, "auto, gibbs, nuts"),
        ({"covariates": "~ jab", "subject": None}, "needs `subject`"),
        ({"covariates": "~ 0 + jab"}, "intercept"),
        ({"covariates": "~ jab + C(jab)"}, "repeats the terms"),
        ({"priors": {"peek": 1}}, "Did you mean 'peak'"),
        ({"priors": {"rise": -1}}, "allows no value"),
        ({"priors": {"rise": "Uniform(-2, -1)"}}, "allows no value"),
        ({"priors": {"peak_time": "flat"}}, "cannot be flat"),
        ({"priors": {"weights": [1, 1, 1]}}, "sum to 1"),
        ({"priors": {"weights": "Dirichlet([1, 1])"}}, "3 numbers"),
        ({"priors": {"false_positive": 0.6, "false_negative": 0.5}}, "less than 1"),
        ({"priors": {"false_positive": 0.1}, "censor": False}, "face value"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    with pytest.raises(mm.InputError, match=message):
        encode(**changes)


def test_labels_that_differ_only_in_case_are_refused():
    assert len(encode(CLEAN).labels) == 3
    with pytest.raises(mm.InputError, match=r"'É' in row 10.*'é' only in case"):
        encode(with_cell("É", "id", row=10))
