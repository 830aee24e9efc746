"""Rows are checked against each other: faults must be found, and honest jumps left alone."""

import numpy as np
import pandas as pd
import pytest

from torchrl_fe import read_log


def simulate(step, reset, lengths, act=lambda random, x: random.integers(-1, 2)):
    """A log that does not mark its episodes. Each row is paid plus or minus its own number."""
    random = np.random.default_rng(0)
    rows = []
    for length in lengths:
        x = np.array(reset(random), float)
        for t in range(length):
            u = act(random, x)
            rows.append([*x, u])
            x = np.array(step(random, x, u, t), float)
    frame = pd.DataFrame(rows, columns=[*(f"obs_{i}" for i in range(len(x))), "action"])
    return frame.assign(reward=frame.index * (-1) ** (frame.index % 2))


def rows_dropped(frame, **options):
    kept = read_log(frame, **options).rewards.abs().int().tolist()
    return sorted(set(range(len(frame) - 1)) - set(kept))


def pendulum(random, x, u, t):
    speed = np.clip(x[1] + 0.05 * (15 * np.sin(x[0]) + 6 * u), -8, 8)
    return (x[0] + 0.05 * speed + np.pi) % (2 * np.pi) - np.pi, speed


def swinging(lengths):
    return simulate(pendulum, lambda random: random.uniform([-np.pi, -1], [np.pi, 1]), lengths)


def spring(random, x, u, t):
    return x[0] + 0.02 * x[1], x[1] + 0.02 * (u - x[0] - 0.2 * x[1])


def ball(random, x, u, t):
    speed = x[1] + 0.02 * (3 * u - 9.8)
    height = x[0] + 0.02 * speed
    return (height, speed) if height > 0 else (-height, 0.5 - 0.9 * speed)


def heater(random, x, u, t):
    goal = random.uniform(20, 80) if t % 100 == 99 else x[1]
    return x[0] + 0.05 * (x[1] - x[0] + u), goal


def servo_error(random, x, u, t):
    goal = random.uniform(20, 80) if t % 100 == 99 else x[1]
    return 0.95 * x[0] + 0.05 * u + goal - x[1], goal


def epidemic(random, x, u, t):
    infected = (0.3 - 0.1 * u) * x[0] * x[1] * random.gamma(2, 0.5)
    return x[0] - infected + 0.005 * (1 - x[0]), 0.95 * x[1] + infected


HONEST = {
    "an angle that wraps": (pendulum, (3, 0)),
    "a ball that bounces": (ball, (2, 0)),
    "a set point that steps": (heater, (30, 50)),
    "an error that steps with its set point": (servo_error, (0, 50)),
    "noise with a heavy tail": (lambda random, x, u, t: 0.99 * x + random.standard_t(2, 1), (0,)),
    "noise that all variables share": (epidemic, (0.9, 0.01)),
    "a battery beside junk": (
        lambda random, x, u, t: (x[0] - (u + 2) * random.exponential(), random.normal()),
        (1e4, 0),
    ),
    "wear that an action undoes": (
        lambda random, x, u, t: x / 4 + 9 if u else x + random.gamma(4, 1, 2),
        (9, 9),
        lambda random, x: int(random.random() < 0.01),
    ),
}
SENSORS = {
    "exact": lambda states, random: states,
    "noisy": lambda states, random: (
        states + 0.02 * random.normal(size=states.shape) * states.std().to_numpy()
    ),
    "coarse": lambda states, random: (20 * states / states.std()).round() * states.std() / 20,
}


@pytest.mark.parametrize("sensor", SENSORS.values(), ids=SENSORS)
@pytest.mark.parametrize("system", HONEST.values(), ids=HONEST)
def test_honest_logs_lose_nothing(system, sensor):
    step, start, *act = system
    frame = simulate(step, lambda random: start, [3000], *act)
    states = frame.filter(like="obs")
    frame[states.columns] = sensor(states, np.random.default_rng(1))
    for length in (20, 300, 3000):
        assert rows_dropped(frame[:length]) == []


def test_ids_may_jump():
    frame = simulate(
        lambda random, x, u, t: (5,) if t % 80 == 79 else x + (u >= 0), lambda random: [20], [3000]
    )
    frame.loc[1000, "obs_0"] = 95
    assert rows_dropped(frame) == []


def test_resets_at_a_time_limit_are_all_found():
    frame = swinging([150] * 20)
    assert rows_dropped(frame) == list(range(149, 2999, 150))
    data = read_log(frame)
    assert data.episodes.bincount().tolist() == [149] * 20
    assert [count for reason, count in data.source["dropped"].items() if "reset" in reason] == [19]
    assert rows_dropped(frame, episode=[]) == []


@pytest.mark.parametrize(("step", "low"), [(spring, -3), (ball, 0.5)])
def test_resets_at_any_time_are_found_and_bounces_kept(step, low):
    lengths = np.random.default_rng(2).integers(60, 200, 30)
    frame = simulate(step, lambda random: random.uniform(low, 3, 2), lengths)
    dropped = set(rows_dropped(frame))
    assert dropped <= set(lengths.cumsum() - 1)
    assert len(dropped) >= 0.8 * 29


def test_two_runs_of_one_variable_are_not_joined():
    starts = iter([20, 35])
    frame = simulate(
        lambda random, x, u, t: x + 0.01 * (80 - x + 9 * u), lambda random: [next(starts)], [300, 200]
    )
    assert rows_dropped(frame) == [299]


@pytest.mark.parametrize("filler", [0, -999])
def test_what_follows_a_termination_is_no_jump(filler):
    frame = swinging([400])
    ends = frame.index % 70 == 69
    arrivals = frame.filter(like="obs").shift(-1).add_prefix("next_")
    arrivals[ends] = filler
    data = read_log(frame.join(arrivals).assign(terminated=ends)[:-1])
    assert (len(data), data.source["dropped"]) == (399, {})
    assert data.episodes.bincount().tolist() == [70] * 5 + [49]


@pytest.mark.parametrize("ascending", [True, False])
@pytest.mark.parametrize(("column", "decimals"), [("obs_0", 9), ("obs_1", 9), ("obs_0", 1), ("reward", 9)])
def test_sorted_rows_are_refused(column, decimals, ascending):
    frame = swinging([200] * 15)
    frame["reward"] = -(frame["obs_0"] ** 2) - 0.1 * frame["obs_1"] ** 2
    frame = frame.round(decimals).sort_values(column, ascending=ascending, kind="stable")
    with pytest.raises(ValueError, match=f"sorted by '{column}'"):
        read_log(frame)
    assert len(read_log(frame.assign(step=frame.index), episode=[])) == 2999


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
def test_the_newest_row_first_shows_under_any_name(name):
    frame = swinging([300]).assign(**{name: 7000 + 50 * np.arange(300)})
    with pytest.raises(ValueError, match=f"'{name}' runs backwards"):
        read_log(frame[::-1])
    assert rows_dropped(frame.assign(**{name: -frame[name]})) == []  # here the actions show that time runs on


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
    kept = read_log(frame, episode=[]).rewards.abs().tolist()
    assert kept == [*range(39), *range(60, 99)]


def test_a_time_of_day_runs_on_past_midnight():
    clock = pd.date_range("2026-12-31 23:59", periods=100, freq="2s").strftime("%H:%M:%S")
    assert read_log(swinging([100]).assign(clock=clock), time="clock").durations.tolist() == [2] * 99


def test_shuffled_rows_are_refused():
    frame = swinging([200] * 10)
    frame["reward"] = -(frame["obs_0"] ** 2)
    shuffled = frame.sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match="seem shuffled"):
        read_log(shuffled)
    assert len(read_log(shuffled, episode=[])) == 1999


def test_a_chaotic_map_is_not_taken_for_shuffled_rows():
    frame = simulate(lambda random, x, u, t: 3.999 * x * (1 - x), lambda random: [0.3], [1000])
    assert len(read_log(frame.assign(reward=frame["obs_0"]))) == 999


def test_two_rigs_that_take_turns_are_refused():
    frame = swinging([300, 300]).assign(device=["left"] * 300 + ["right"] * 300)
    turns = frame.iloc[np.arange(600).reshape(2, -1).T.flatten()]
    with pytest.raises(ValueError, match=r"take turns.*episode='device'"):
        read_log(turns)
    assert len(read_log(turns, episode="device")) == 598
    assert rows_dropped(frame[:300].assign(device=["left", "right"] * 150)) == []
