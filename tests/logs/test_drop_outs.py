"""A missing reading costs its own transitions, and every row is accounted for."""

import numpy as np
import pandas as pd
import pytest

from torchrl_fe import read_log

DROP_OUT = "row with a missing reading"


def ramp(count=40, **columns):
    return pd.DataFrame({"obs": np.arange(count), "action": 1, "reward": 1.0, **columns})


def starts_lost(data, count=40):
    """The rows, other than the last, that made no transition. Those that did must have moved by one."""
    assert (data.next_states - data.states)[~data.terminated].eq(1).all()
    assert len(data) + sum(data.source["dropped"].values()) == data.source["rows"] == count
    return sorted(set(range(count - 1)) - set(data.states[:, 0].int().tolist()))


@pytest.mark.parametrize("form", ["frame", "csv", "parquet"])
@pytest.mark.parametrize(
    ("column", "lost"),
    [
        ("obs", [9, 10]),
        ("action", [10]),
        ("reward", [10]),
        ("terminated", [10]),
        ("episode", [9, 10]),
        ("step", [9, 10]),
        ("clock", [9, 10]),
    ],
)
def test_one_missing_reading(tmp_path, form, column, lost):
    source = ramp(terminated=False, episode=3, step=np.arange(40), clock=np.arange(40) / 2).convert_dtypes()
    source.loc[10, column] = pd.NA
    source.to_csv(tmp_path / "a.csv", index=False)
    source.to_parquet(tmp_path / "a.parquet")
    data = read_log(source if form == "frame" else tmp_path / f"a.{form}", time="clock")
    assert starts_lost(data) == lost
    assert data.source["dropped"][DROP_OUT] == 1
    assert data.durations.unique().tolist() == [0.5]


def test_a_masked_value_is_a_missing_reading():
    states = np.ma.masked_equal(np.arange(40).repeat(2).reshape(40, 2), 10)
    assert starts_lost(read_log(ramp().assign(obs=list(states)))) == [9, 10]


@pytest.mark.parametrize("empty", ["", "nan"])
@pytest.mark.parametrize("backwards", [False, True])
def test_empty_rows_are_a_gap(tmp_path, empty, backwards):
    frame = ramp(clock=np.arange(40)).astype(float)
    frame[10:20] = np.nan
    frame[:: -1 if backwards else 1].to_csv(tmp_path / "a.csv", index=False, na_rep=empty)
    data = read_log(tmp_path / "a.csv", **({"time": "clock", "max_gap": 100} if backwards else {}))
    assert starts_lost(data) == list(range(9, 20))
    assert data.source["dropped"][DROP_OUT] == 10


@pytest.mark.parametrize("column", ["obs", "action", "reward", "next_obs"])
def test_many_missing_readings_are_an_error(column):
    frame = ramp(next_obs=np.arange(1, 41)).astype(float)
    frame.loc[2::4, column] = np.nan
    with pytest.raises(ValueError, match=f"row 2, column '{column}' is empty.*10 of 40 rows"):
        read_log(frame)


def test_a_gap_does_not_move_the_time_limit():
    frame = ramp().astype(float)
    frame[3:5] = np.nan
    assert starts_lost(read_log(frame, time_limit=10)) == [2, 3, 4, 9, 19, 29]


@pytest.mark.parametrize("columns", [["done"], ["obs", "action", "reward", "done"]])
def test_a_lost_end_does_not_turn_time_limits_into_termination(columns):
    frame = ramp(50, done=np.arange(50) % 10 == 9).astype(float)
    frame.loc[19, columns] = np.nan
    data = read_log(frame)
    assert not data.terminated.any()
    assert {9, 19, 29, 39} <= set(starts_lost(data, 50))


def test_a_lost_action_does_not_move_termination_to_the_step_before():
    frame = ramp(terminated=np.arange(40) % 10 == 9).astype(float)
    frame.loc[19, "action"] = np.nan
    data = read_log(frame)
    assert data.states[data.terminated, 0].tolist() == [9, 29, 39]


def test_a_log_with_no_row_to_place(csv):
    with pytest.raises(ValueError, match="every row is empty, or lacks its episode"):
        read_log(csv("episode,obs,action,reward", "nan,1,0,1", *["nan,nan,nan,nan"] * 2))
