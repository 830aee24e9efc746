import json

import numpy as np
import pandas as pd
import pytest
import torch

from torchrl_fe import Transitions, load, read_log
from torchrl_fe.cli import main


def timed(csv, times, **options):
    rows = [f"{time},{x},0,1" for x, time in enumerate(times)]
    return read_log(csv("clock,obs,action,reward", *rows), time="clock", **options)


def taking(actions):
    zeros = np.zeros(len(actions))
    return Transitions(zeros, actions, zeros, zeros)


def test_functions_give_rewards_and_termination(csv):
    path = csv("time,x,u", "0,0,1", "0.5,1,2", "1,3,4", "1.25,7,0")
    options = {"state": "x", "action": "u", "reward": lambda x, u, y: (y.sub_(x))[:, 0] * u}
    data = read_log(path, **options, terminated=lambda x, u, y: y[:, 0] > 5)
    assert (data.rewards.tolist(), data.durations) == ([1, 4, 16], None)
    assert (data.terminated.tolist(), data.next_states.tolist()) == ([False, False, True], [[1], [3], [7]])
    data = read_log(path, **options, time="time")
    assert (data.rewards.tolist(), data.durations.tolist()) == ([0.5, 2, 4], [0.5, 0.5, 0.25])
    with pytest.raises(ValueError, match=r"no reward column.*--reward file.py:function"):
        read_log(path, state="x", action="u")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": lambda x: x}, r"reward function raised TypeError.*x \[2, 1\], u \[2\]"),
        ({"reward": lambda x, u, y: x + u}, r"returned shape \[2, 2\]"),
        ({"reward": lambda x, u, y: x.log()}, "holds -inf in row 0"),
        ({"terminated": lambda x, u, y: y}, "holds 2.0 in row 1; use true/false"),
        ({"duration": "reward", "time": "obs"}, "not both"),
    ],
)
def test_bad_options(csv, options, message):
    with pytest.raises(ValueError, match=message):
        read_log(csv("obs,action,reward", "0,0,0", "1,0,0", "2,0,0"), **options)


def test_a_clock_that_runs_back_starts_an_episode(csv):
    data = timed(csv, [0.25, 1, 2, 0.5, 1.5, 2.5])
    assert (data.next_states[:, 0].tolist(), data.episodes.tolist()) == ([1, 2, 4, 5], [0, 0, 1, 1])
    assert (data.durations.tolist(), data.rewards.tolist()) == ([0.75, 1, 1, 1], [1] * 4)


def test_shuffled_rows_are_sorted_by_the_clock(csv):
    times = np.random.default_rng(0).permutation(50)
    assert timed(csv, times).states[:, 0].tolist() == times.argsort()[:-1].tolist()


def test_pauses_and_repeated_rows_are_not_steps(csv):
    times = [0, 1, 2, 2, 3, 60, 61]
    data = timed(csv, times)
    assert data.states[:, 0].tolist() == [0, 1, 3, 5]
    assert data.source["dropped"]["step before a pause of over 10, see max_gap= (--max-gap)"] == 1
    assert timed(csv, times, max_gap=100).durations.tolist() == [1, 1, 1, 57, 1]
    with pytest.raises(ValueError, match=r"line 3, column 'clock' holds 0.1.*--duration clock"):
        timed(csv, [0.1, 0.1, 0.1])


@pytest.mark.parametrize("form", ["2024-01-31 12:{}", "2024-01-31T12:{}+01:00", "2024/01/31 12:{}", "12:{}"])
def test_dates_count_in_seconds(csv, form):
    times = [form.format(time) for time in ("00:59.5", "01:00", "01:02")]
    assert timed(csv, times).durations.tolist() == [0.5, 2]
    with pytest.raises(ValueError, match="line 5, column 'clock' holds 'noon'"):
        timed(csv, [*times, "noon"])


def test_a_last_step_lasts_the_usual_time_unless_durations_are_given():
    index = pd.date_range("2024-01-31", periods=3, freq="250ms", name="at")
    frame = pd.DataFrame(
        {"obs": [0, 1, 2], "next_obs": [1, 2, 3], "action": 0, "reward": 1, "dt": [1, 2, 3]}, index
    )
    assert read_log(frame, time="at").durations.tolist() == [0.25] * 3
    assert read_log(frame, duration="dt").durations.tolist() == [1, 2, 3]


def test_levels_span_the_range_without_its_outliers():
    torques = np.random.default_rng(0).normal(size=2000).clip(-2, 2).astype(np.float32)
    torques[:3] = 999, -50, 0.6
    actions = taking(torques).with_action_levels(5).actions
    assert (actions.unique().tolist(), actions.dtype) == ([-2, -1, 0, 1, 2], torch.float32)
    assert actions[:3].tolist() == [2, -2, 1]


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        (3, [[0, 1], [0, 1], [5, 7], [10, 8]]),
        ([10, 0], [[0, 0], [0, 0], [0, 10], [10, 10]]),
        ([[2], [0, 7.5]], [[0, 0], [0, 0], [0, 7.5], [10, 7.5]]),
    ],
)
def test_levels_for_each_column(levels, expected):
    assert taking([[0, 1], [1.5, 1], [4, 7], [10, 8]]).with_action_levels(levels).actions.tolist() == expected


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        (1, "at least 2"),
        (10**9, "at most"),
        ([3, 5], "counts or levels"),
        ([[3]], "2 action column"),
        ([], "count"),
    ],
)
def test_bad_levels(levels, message):
    with pytest.raises(ValueError, match=message):
        taking([[0.5, 1]]).with_action_levels(levels)


def test_one_command_fits_a_rig(csv, tmp_path, monkeypatch, capsys):
    def command(line):
        with pytest.raises(SystemExit) as end:
            main(line.split())
        return end.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    csv("def one(x, u, next_x):", "    return 1.0", name="task.py")
    for name, power in (("a.txt", 3.5), ("b.txt", 96.5)):
        rows = [f"{0.1 * i}, {power + i / 100}, 0, {20 + i % 3}" for i in range(20)]
        csv("Time (sec), Heater 1 (%), Heater 2 (%), Temperature (degC)", *rows, name=name)
    reading = "a.txt b.txt --state temperature --action Heater --time Time --action-levels 0,100 --reward"
    assert command(f"fit {reading} task.py:one --gamma 0.9 --penalty 0 -o policy")[0] == 0
    assert load("policy").actions.tolist() == [[0, 0], [100, 0]]
    assert float(load("policy").value([21.0])) == pytest.approx(9.49122, rel=1e-5)
    assert json.loads(command(f"inspect {reading} task.py:one --json")[1])["transitions"] == 38
    csv("", "1 / 0", name="task.py")
    assert command(f"inspect {reading} task.py:one")[2].startswith(
        "error: task.py, line 2, raised ZeroDivision"
    )


@pytest.mark.parametrize(
    ("times", "durations"),
    [
        (["31.12.2026 23:58", "31.12.2026 23:59", "01.01.2027 00:01"], [60, 120]),
        (["12/31/2026 11:59:59 PM", "1/1/2027 12:00:00 AM", "1/1/2027 12:00:02.5 am"], [1, 2.5]),
        (["2026-12-31 11:59 AM", "2026-12-31 12:00 PM", "2026-12-31 12:02 PM"], [60, 120]),
        (["12:58 PM", "12:59 PM", "1:01 PM"], [60, 120]),
        (["30 Dec 2026", "31 Dec 2026", "2 Jan 2027"], [86400, 172800]),
        (["01/02/2026 14:05", "01/02/2026 14:06", "01/02/2026 14:08"], [60, 120]),
        (["00:59.5", "01:00.0", "01:01.0"], [0.5, 1]),
        (["46386.5", "46386.75", "46387.25"], [0.25, 0.5]),
        (["23:59:59", "24:00:00", "24:00:02"], [1, 2]),
    ],
)
def test_dates_and_times_as_people_write_them(csv, times, durations):
    assert timed(csv, times).durations.tolist() == durations


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["01/02/2026", "02/02/2026", "03/02/2026"], "line 3.*'02/02/2026'.*day or the month"),
        (["00:02", "00:03", "00:04"], "line 3.*'00:03'.*minutes and seconds"),
        (["46386.58681713", "46386.58684028", "46386.58686343"], "line 2.*spreadsheet's dates"),
        (["30.12.2026", "31.12.2026", "32.12.2026"], "line 4.*'32.12.2026'"),
    ],
)
def test_times_in_doubt_are_refused(csv, times, message):
    with pytest.raises(ValueError, match=message):
        timed(csv, times)


def test_a_time_limit_needs_rows_in_order():
    obs = np.random.default_rng(0).permutation(20)
    frame = pd.DataFrame({"obs": obs, "next_obs": obs + 1, "action": 0, "reward": 1})
    with pytest.raises(ValueError, match=r"shuffled.*--time-limit"):
        read_log(frame, time_limit=5)
