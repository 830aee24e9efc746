"""The reader splits a log only on what the file states."""

import numpy as np
import pandas as pd
import pytest
from made_up_logs import swinging

from torchrl_fe import read_log


def rows_dropped(frame, **options):
    kept = read_log(frame.assign(reward=frame.index), **options).rewards.int().tolist()
    return sorted(set(range(frame.index.max())) - set(kept))


def test_no_jump_and_no_order_of_the_values_costs_a_row():
    frame = swinging([150] * 20)
    for rows in (frame, frame.sort_values("obs_0"), frame.sample(frac=1, random_state=0)):
        data = read_log(rows)
        assert data.next_states.tolist() == rows.filter(like="obs")[1:].to_numpy().tolist()


UNUSED = {
    "trajectory": lambda rows: np.round(3 * np.sin(rows / 7)),
    "Terminal (V)": lambda rows: 12 + np.sin(rows),
    "timeout": lambda rows: 30,
    "Ts": lambda rows: 60 + 5 * np.sin(rows / 9),
    "minutes": lambda rows: rows % 60,
    "shift": lambda rows: np.where(rows % 2, "day", "night"),
    "step (m)": lambda rows: 0.7 + np.random.default_rng(0).random(len(rows)),
    "lot_expiry": lambda rows: np.array(["2027-05-01", "2027-02-01", "2027-01-09"])[rows // 134],
    "countdown": lambda rows: 500 - rows,
}


@pytest.mark.parametrize("name", UNUSED)
@pytest.mark.parametrize("options", [{}, {"state": "obs", "action": "action", "reward": "reward"}])
def test_an_unused_column_changes_nothing(name, options):
    frame = swinging([400])
    data = read_log(frame.assign(**{name: UNUSED[name](frame.index.to_numpy())}), **options)
    assert data.next_states.tolist() == frame.filter(like="obs")[1:].to_numpy().tolist()
    assert (data.source["ignored"], data.terminated.any()) == ([name], False)


def test_an_average_row_without_a_label_is_refused():
    frame = swinging([300]).assign(reward=np.arange(300) % 7).astype(float)
    frame.loc[300] = frame.mean().round(3)
    with pytest.raises(ValueError, match="row 300 holds the mean of each column"):
        read_log(frame)


def test_a_count_that_lands_on_its_mean_is_a_reading():
    stock = np.array([2, 8, 5, 4, 6] * 20 + [8, 2, 5])
    assert len(read_log(pd.DataFrame({"obs": stock, "action": 10 - stock, "reward": 0}))) == 102


def test_a_unit_in_every_cell_leaves_numbers(csv):
    data = read_log(csv("obs,action,reward", *(f"{20 + row}°C,{row} %,0" for row in range(101))))
    assert (data.actions.tolist(), data.action_names) == (list(range(100)), None)
    assert data.states[:, 0].tolist() == list(range(20, 120))


def test_a_row_of_totals_is_refused(tmp_path):
    frame = swinging([200]) + 10.0
    frame.loc["Total"] = frame.sum()
    with pytest.raises(ValueError, match="row 200 holds the sum of 'obs_0'"):
        read_log(frame)
    frame.loc["Total"] = frame[:200].mean()
    frame.rename(index={"Total": "Mittel"}).to_csv(tmp_path / "a.csv")
    with pytest.raises(ValueError, match=r"line 202.*'Mittel'.*summary"):
        read_log(tmp_path / "a.csv")


CLOCKS = {
    "timestamp": 1.7e9 + np.arange(100) / 20,
    "Time (ms)": 5000 + 50 * np.arange(100),
    "logged": pd.date_range("2026-12-31 14:05", periods=100, freq="250ms"),
    "Datum": pd.date_range("2026-12-31 14:05", periods=100, freq="min").strftime("%d.%m.%Y %H:%M"),
}


@pytest.mark.parametrize("name", CLOCKS)
@pytest.mark.parametrize("shuffled", [False, True])
def test_an_unused_clock_must_agree_with_the_order(name, shuffled):
    frame = swinging([100]).assign(**{name: CLOCKS[name]})
    disordered = frame.sample(frac=1, random_state=0) if shuffled else frame[::-1]
    with pytest.raises(ValueError, match=r"runs backwards.*--time") as error:
        read_log(disordered)
    assert repr(name) in str(error.value)
    assert read_log(disordered, time=name).states.tolist() == read_log(frame).states.tolist()


def test_an_unused_clock_that_starts_again_opens_an_episode():
    frame = pd.DataFrame(
        {"obs": range(12), "action": 0, "reward": range(12), "millis": [7, 58, 109, 161] * 3}
    )
    assert rows_dropped(frame) == [3, 7]


@pytest.mark.parametrize("name", ["T", "time_left", "time"])
def test_other_columns_that_fall_are_no_clocks(name):
    falling = np.linspace(90.5, 20.5, 100)
    step_lengths = np.random.default_rng(0).normal(0.05, 0.001, 100)
    assert rows_dropped(swinging([100]).assign(**{name: step_lengths if name == "time" else falling})) == []


@pytest.mark.parametrize("name", ["created_at", "ticks", "Zeit"])
def test_the_newest_row_first_shows_under_any_name_of_a_clock(name):
    frame = swinging([300]).assign(**{name: 7000 + 50 * np.arange(300)})
    with pytest.raises(ValueError, match=f"'{name}' runs backwards"):
        read_log(frame[::-1])


def test_rows_sorted_by_the_action_are_put_back_by_their_clock():
    frame = swinging([600]).assign(timestamp=np.arange(600) / 20)
    disordered = frame.sort_values("action", kind="stable")
    assert read_log(disordered, time="timestamp").states.tolist() == read_log(frame).states.tolist()
    with pytest.raises(ValueError, match="'timestamp' runs backwards"):
        read_log(disordered)


def test_two_runs_whose_clocks_interleave_stay_apart():
    frame = swinging([100, 100]).assign(timestamp=np.append(np.arange(100) + 0.5, np.arange(100) + 1))
    assert read_log(frame, time="timestamp").episodes.bincount().tolist() == [99, 99]


@pytest.mark.parametrize("name", CLOCKS)
def test_a_pause_in_an_unused_clock_is_a_gap(name):
    frame = swinging([100]).assign(**{name: CLOCKS[name]}).drop(range(40, 60))
    assert rows_dropped(frame, episode=[]) == list(range(39, 60))


def test_a_time_of_day_runs_on_past_midnight():
    clock = pd.date_range("2026-12-31 23:59", periods=100, freq="2s").strftime("%H:%M:%S")
    assert read_log(swinging([100]).assign(clock=clock), time="clock").durations.tolist() == [2] * 99


@pytest.mark.parametrize("form", ["%H:%M:%S", "%Y-%m-%d %H:%M:%S"])
def test_every_unused_clock_has_its_say(form):
    elapsed = pd.date_range("2000-01-01", periods=50, freq="s").strftime(form)
    frame = swinging([150]).assign(
        date=np.repeat(["2026-01-05", "2026-01-06"], 75), elapsed=np.tile(elapsed, 3)
    )
    assert rows_dropped(frame) == [49, 99]
