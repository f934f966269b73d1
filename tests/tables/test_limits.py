"""Non-detects that were written as something else, and ordinary readings that resemble them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mismeasure as mm
from mismeasure.tables.limits import at_or_below, refuse_hidden_non_detects
from mismeasure.tables.table import Table

GROUPS = 100


def faults(values, limit):
    """Of readings that are ([replicate,] group, row), with NaN for a blank."""
    groups, rows = values.shape[-2:]
    table = Table({"g": np.repeat(np.arange(groups), rows)}, [], "g")
    flat = values.reshape(*values.shape[:-2], -1)
    limits = np.broadcast_to(limit, (groups, rows)).ravel()
    refuse_hidden_non_detects(table, "w", flat, limits, np.isnan(flat))
    return table.faults


def readings(rng, rows=500):
    """Two replicates."""
    return rng.normal(1, 1, (GROUPS, rows)) + rng.normal(0, 0.5, (2, GROUPS, rows))


def blanked(values, limit):
    return np.where(values <= limit, np.nan, values)


@given(st.floats(-1e30, 1e30).filter(lambda limit: abs(limit) > 1e-30))
def test_single_precision_does_not_move_a_reading_off_its_limit(limit):
    assert at_or_below(np.float32(limit), limit)
    assert at_or_below(limit, np.float32(limit))
    assert not at_or_below(limit + 1e-5 * abs(limit), limit)
    assert not at_or_below(np.nan, limit)


BY_ROW = np.tile([0.3, 0.8], 250)


@pytest.mark.parametrize(
    ("written", "limit", "message"),
    [
        (lambda w: blanked(w[0], 0.3), 0.3, "stop short.*write ND.*drop the rows"),
        (lambda w: blanked(w, 0.3), 0.3, "stop short"),
        (lambda w: blanked(w[0], -0.8), -0.8, "stop short"),
        (lambda w: blanked(w[0], BY_ROW), BY_ROW, "stop short"),
        (lambda w: blanked(w[0], 0.3).round(1), 0.3, "stop short"),
        (lambda w: np.stack([w[0], blanked(w[1], 0.3)]), 0.3, "stop short"),
        (lambda w: np.maximum(w[0], 0.5), 0.3, "share its weakest.*row.*give it as lod"),
        (lambda w: np.maximum(w[0], 0.5).round(1), 0.3, "share its weakest"),
        (lambda w: np.stack([w[0], np.maximum(w[1], 0.5)]), 0.3, "share its weakest"),
    ],
)
def test_hidden_non_detects_are_refused(written, limit, message):
    values = written(readings(np.random.default_rng(0)))
    assert len(faults(values, limit)) >= 0.97 * GROUPS
    one = values[..., 0, :]
    with pytest.raises(mm.InputError, match=message):
        refuse_hidden_non_detects(
            Table({"g": np.zeros(500)}, []), "w", one, np.broadcast_to(limit, 500), np.isnan(one)
        )


@pytest.mark.parametrize("rows", [1, 10, 60, 500])
@pytest.mark.parametrize(
    ("written", "limit"),
    [
        (lambda w: w, -6),
        (lambda w: w, -2),
        (lambda w: w, 0.3),
        (lambda w: w, 9),
        (lambda w: np.maximum(w, 0.3).astype("float32"), 0.3),
        (lambda w: w.round(1), 0.3),
        (lambda w: w.round(), 1),
        (lambda w: w.round(), -6),
        (np.exp, 0.001),
    ],
)
def test_ordinary_readings_with_blanks_are_not_refused(written, limit, rows):
    rng = np.random.default_rng(1)
    values = written(readings(rng, rows)).astype(float)
    values[rng.random(values.shape) < np.array([0.1, 0.7])[:, None, None]] = np.nan
    assert not faults(values, limit)


def test_each_group_is_judged_by_itself():
    values = readings(np.random.default_rng(2))[0]
    values[3], values[5], values[7] = blanked(values[3], 0.3), values[5].clip(0.5), np.nan
    assert set(faults(values, 0.3)) == {3, 5}
