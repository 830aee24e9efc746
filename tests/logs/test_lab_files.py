"""MATLAB, Excel, short or missing headers, learning libraries' own layouts, and goals without code."""

import base64
import datetime
import json
import os
import pickle
import shlex

import gymnasium
import hdf5storage
import lz4.frame
import numpy as np
import openpyxl
import pytest
import scipy.io
import torch
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer

import torchrl_fe as fe
from torchrl_fe.cli import main

RANDOM = np.random.default_rng(0)
U = RANDOM.choice([-1.5, 2.5], 40)
X = np.stack([np.sin(np.arange(40) / 3), 1.002 + U.cumsum() / 10], 1)
R = RANDOM.normal(size=40)


def assert_is_the_log(data):
    for found, expected in [
        (data.states, X[:-1]),
        (data.next_states, X[1:]),
        (data.actions, U[:-1]),
        (data.rewards, R[:-1]),
    ]:
        np.testing.assert_allclose(found, expected, rtol=1e-14)


def savemat(version, path, variables):
    if version == "7.3":
        hdf5storage.savemat(str(path), variables, store_python_metadata=False)
    else:
        scipy.io.savemat(path, variables, do_compression=True)
    return path


@pytest.mark.parametrize("version", ["7", "7.3"])
@pytest.mark.parametrize(
    ("variables", "options"),
    [
        ({"obs": X, "action": U[:, None], "reward": R[None], "Ts": 0.1, "note": "rig 2"}, {}),
        ({"x": X.T, "u": U, "r": R}, {"state": "x", "action": "u", "reward": "r"}),
        ({"log": {"obs": X, "action": U, "reward": R}}, {}),
        (
            {"data": np.column_stack([U, X, R]), "pid": np.array([2, 0.5, 0.1])},
            {"state": [1, 2], "action": 0, "reward": 3},
        ),
        ({"ans": np.column_stack([U, X, R]).T}, {"names": ["action", "obs_0", "obs_1", "reward"]}),
        (
            {
                "log": np.array(
                    list(zip(X, U, R, strict=True)), [("obs", "O"), ("action", "O"), ("reward", "O")]
                )
            },
            {},
        ),
    ],
)
def test_matlab(version, variables, options, tmp_path):
    assert_is_the_log(fe.read_log(savemat(version, tmp_path / "log.mat", variables), **options))


def test_a_matlab_file_without_signals_or_damaged_says_so(tmp_path):
    with pytest.raises(ValueError, match="use writetable"):
        fe.read_log(savemat("7", tmp_path / "log.mat", {"Ts": 0.1}))
    whole = savemat("7", tmp_path / "log.mat", {"obs": X}).read_bytes()
    (tmp_path / "log.mat").write_bytes(whole[:300])
    with pytest.raises(ValueError, match="is damaged"):
        fe.read_log(tmp_path / "log.mat")


def test_a_workbook_with_notes_a_title_units_and_dates(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "log.xlsx"
    book.active.append(["gain", 3])
    sheet = book.create_sheet("Run 1")
    for row in (["Rig 2"], [], ["when", "obs_0", "obs_1", "action", "reward"], [None, "m", "m/s", "V", "J"]):
        sheet.append([None, *row])
    for step, row in enumerate(np.column_stack([X, U, R]).tolist()):
        sheet.append([None, datetime.datetime(2026, 3, 1) + datetime.timedelta(seconds=step / 4), *row])
    book.save(path)
    data = fe.read_log(path, time="when")
    assert_is_the_log(data)
    assert set(data.durations.tolist()) == {0.25}
    book.copy_worksheet(sheet)["D9"] = "broken"
    book.save(path)
    with pytest.raises(ValueError, match="choose one of the sheets 'Run 1', 'Run 1 Copy'"):
        fe.read_log(path)
    assert_is_the_log(fe.read_log(path, sheet="Run 1"))
    with pytest.raises(ValueError, match="line 9, column 'obs_1' holds 'broken'"):
        fe.read_log(path, sheet="Run 1 Copy")


LINES = [",".join(map(repr, row)) for row in np.column_stack([X, U, R]).tolist()]


def test_columns_by_position_or_by_given_names(csv, tmp_path):
    np.save(tmp_path / "log.npy", np.column_stack([X, U, R]))
    for path in (csv(*LINES), tmp_path / "log.npy", csv("a,b,c,d", *LINES, name="named.csv")):
        assert_is_the_log(fe.read_log(path, state=[0, 1], action=2, reward="3"))
        assert_is_the_log(fe.read_log(path, names=["obs_0", "obs_1", "action", "reward"]))
        with pytest.raises(ValueError, match=r"has 2 name\(s\) for 4 columns"):
            fe.read_log(path, names=["obs", "action"])


def test_a_short_header_names_the_first_columns(csv):
    data = fe.read_log(csv("obs_0,obs_1,action,", *(f"{line},7," for line in LINES)), reward=3)
    assert_is_the_log(data)
    assert data.source["ignored"] == ["4"]


@pytest.mark.parametrize(
    "rows",
    [
        [f'"{number + 1}",{line}' for number, line in enumerate(LINES)],  # as R labels them
        [f"{number / 4},{line}" for number, line in enumerate(LINES)],
        [line.replace(".", ",") for line in LINES],
        [f"Mar 1, 2026 10:00:{number:02},{line}" for number, line in enumerate(LINES)],
    ],
)
def test_longer_rows_that_may_be_shifted_are_refused(rows, csv):
    with pytest.raises(ValueError, match=r"more cells than the header.*names="):
        fe.read_log(csv("obs_0,obs_1,action,reward", *rows))


def test_imitation(npz):
    lengths = [12, 5, 12, 7]
    ends = np.cumsum(lengths)
    path = npz(
        obs=X, acts=U[:36], rews=R[:36], indices=ends[:-1], terminal=[1, 1, 1, 0], infos=np.array([{}])
    )
    data = fe.read_log(path)
    episodes = np.split(X, ends[:-1] + np.array([1, 2, 3]))
    assert data.states.tolist() == np.concatenate([each[:-1] for each in episodes]).tolist()
    assert data.next_states.tolist() == np.concatenate([each[1:] for each in episodes]).tolist()
    assert data.terminated.nonzero().flatten().tolist() == [16]  # 12 steps are the time limit


SPACES = gymnasium.spaces.Box(-999, 999, (2,)), gymnasium.spaces.Discrete(3)


def observed(step, environments):
    return np.stack([np.full(environments, step + 1.0), np.arange(environments)], 1)


@pytest.mark.parametrize("environments", [1, 3])
@pytest.mark.parametrize(("steps", "extras"), [(9, []), (26, []), (26, ["pos", "full"])])
def test_a_replay_buffer_of_stable_baselines3(environments, steps, extras, npz):
    buffer = ReplayBuffer(20 * environments, *SPACES, "cpu", environments)
    for step in range(steps):
        infos = [{"TimeLimit.truncated": step == 7}] * environments
        fields = (
            np.full(environments, step % 3),
            10 * step + np.arange(environments),
            np.full(environments, step in (7, 8)),
        )
        buffer.add(observed(step, environments), observed(step + 1, environments), *fields, infos)
    names = ["observations", "next_observations", "actions", "rewards", "dones", "timeouts", *extras]
    data = fe.read_log(npz(**{name: getattr(buffer, name) for name in names}))
    step, environment = (data.states - data.states.new_tensor([1, 0])).T
    assert sorted(step.tolist()) == sorted(list(range(steps))[-20:] * environments)
    assert data.rewards.tolist() == (10 * step + environment).tolist()
    assert data.actions.tolist() == (step % 3).tolist()
    assert data.terminated.tolist() == (step == 8).tolist()


@pytest.mark.parametrize("trained", [False, True])
def test_a_rollout_buffer_of_stable_baselines3(trained, npz):
    buffer = RolloutBuffer(8, *SPACES, "cpu", n_envs=2)
    for step in range(8):
        buffer.add(
            observed(step, 2), np.array([0, 1]), np.array([step, -step]), [step == 5, 0], *torch.zeros(2, 2)
        )
    if trained:
        next(buffer.get())
    names = ["observations", "actions", "rewards", "episode_starts"]
    data = fe.read_log(npz(**{name: getattr(buffer, name) for name in names}))
    assert data.rewards.tolist() == [0, 1, 2, 3, 5, 6, 0, -1, -2, -3, -4, -5, -6]
    assert (data.next_states - data.states).tolist() == [[1, 0]] * 13


def packed(value, protocol):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value, protocol))).decode()


@pytest.mark.parametrize("protocol", [None, 4, 5])
@pytest.mark.parametrize("multi_agent", [False, True])
def test_rllib(protocol, multi_agent, csv):
    def line(rows):
        columns = {
            "actions": U,
            "prev_actions": R,
            "action_prob": R,
            "rewards": R,
            "t": np.arange(40),
            "state_out_0": X,
        }
        columns |= {
            "eps_id": np.full(40, 241561760),
            "agent_index": np.zeros(40),
            "terminateds": np.arange(40) == 38,
        }
        batch = {name: column[rows].tolist() for name, column in columns.items()}
        for name, states in (("obs", X[rows]), ("new_obs", X[1:][rows])):
            batch[name] = packed(states, protocol) if protocol else states.tolist()
        whole = {"type": "MultiAgentBatch", "count": 9, "policy_batches": {"default_policy": batch}}
        return json.dumps(whole if multi_agent else {"type": "SampleBatch", **batch})

    data = fe.read_log(csv(line(slice(25)), line(slice(25, 39)), name="output.json"))
    assert_is_the_log(data)
    assert data.terminated.sum() == 1
    assert data.episodes.max() == 0


def test_rllib_runs_no_code(csv, tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(ValueError, match="line 1 holds a pickled 'mkdir'"):
        fe.read_log(
            csv(json.dumps({"type": "SampleBatch", "actions": [0], "obs": packed(Maker(), 4)}), name="a.json")
        )
    assert not (tmp_path / "made").exists()


def test_a_column_is_held_at_a_value_or_at_another(csv):
    path = csv("level,wanted,valve,other", *LINES)
    data = fe.read_log(path, action="valve", hold={"level": 0.5})
    np.testing.assert_allclose(data.rewards, -((X[1:, 0] - 0.5) ** 2))
    data = fe.read_log(path, action="valve", state="other", hold="level=wanted", episode=[])
    assert data.state_names == ["other", "level", "wanted"]
    np.testing.assert_allclose(data.rewards, -((X[1:, 0] - X[:-1, 1]) ** 2))
    for options, message in [
        ({"hold": "level"}, "COLUMN=VALUE"),
        ({"hold": "valve=1"}, "given twice"),
        ({"hold": "level=1", "reward": "other"}, "not both"),
    ]:
        with pytest.raises(ValueError, match=message):
            fe.read_log(path, action="valve", **options)


def test_an_angle_is_held_the_shorter_way_round(csv):
    turning = np.arange(300) * 0.11
    wrapped, unwrapped = (
        fe.read_log(
            csv("angle,torque", *(f"{angle},1" for angle in angles)),
            action="torque",
            hold="angle=3",
            episode=[],
        )
        for angles in ((turning + np.pi) % (2 * np.pi) - np.pi, turning)
    )
    expected = -(np.angle(np.exp(1j * (turning[1:] - 3))) ** 2)
    np.testing.assert_allclose(wrapped.rewards, expected, atol=1e-9)
    policy = fe.fit_vrl(unwrapped, periods=[2 * np.pi], horizon=1, method="paper")
    np.testing.assert_allclose(policy.value(unwrapped.states), expected, atol=1e-9)


def test_inspect_proposes_a_command_that_fits_one_long_run(csv, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    speed, rows = 0.0, []
    for step, volts in enumerate(np.random.default_rng(0).uniform(0, 5, 400).repeat(5)):
        rows.append(f"{0.02 * step:.2f},{speed:.5f},{volts:.3f}")
        speed += 0.1 * (2 * volts - speed)

    def run(*arguments):
        with pytest.raises(SystemExit) as exit_:
            main(arguments)
        assert exit_.value.code == 0
        return capsys.readouterr().out

    shown = run("inspect", str(csv(*rows, name="my motor.csv")), "-o", "signals.png")
    assert "0 to 39.98" in shown
    assert "▆▇▇" in shown
    assert (tmp_path / "signals.png").stat().st_size
    command = shlex.split(shown.splitlines()[-1])
    assert command[5:12] == ["--time", "0", "--state", "1", "--action", "2", "--hold"]
    estimate = json.loads(run(*command[1:], "--json"))["held_out"]
    assert estimate["the_logs_own_return"] / 5 < estimate["estimated_return"] < 0


@pytest.mark.parametrize("version", ["7", "7.3"])
def test_a_matlab_struct_for_each_trial(version, tmp_path):
    trials = np.array(
        [(X[rows], U[rows], R[rows]) for rows in (slice(20), slice(20, 40))],
        [("obs", "O"), ("action", "O"), ("reward", "O")],
    )
    data = fe.read_log(savemat(version, tmp_path / "log.mat", {"trial": trials}))
    assert data.states.tolist() == np.delete(X, [19, 39], 0).tolist()


def test_row_labels_are_not_taken_for_a_clock(csv):
    with pytest.raises(ValueError, match="more cells than the header"):
        fe.read_log(csv("time,obs,action,reward", *(f'"{n + 1}",{line}' for n, line in enumerate(LINES))))


def test_a_first_row_with_a_remark_is_no_header(csv):
    path = csv(f"{LINES[0]},WARM UP", *(f"{line}," for line in LINES[1:]))
    assert_is_the_log(fe.read_log(path, state=[0, 1], action=2, reward=3))


def test_a_first_row_with_one_bad_cell_is_no_header(csv):
    path = csv("about 0,0.5,1,-0.25", "0.1,0.6,0,-0.36", "0.2,0.7,1,-0.49")
    with pytest.raises(ValueError, match=r"line 1, column '0' holds 'about 0'"):
        fe.read_log(path, state=[0, 1], action=2, reward=3)


def test_stacked_episodes_are_not_taken_for_environments(npz):
    states = 10 * RANDOM.normal(size=(6, 1, 2)) + np.arange(9)[:, None] / 4
    data = fe.read_log(npz(observations=states, actions=np.ones((6, 9, 1)), rewards=np.ones((6, 9))))
    np.testing.assert_allclose(data.next_states - data.states, np.full((48, 2), 0.25))


def test_a_buffer_that_saves_memory_does_not_terminate_at_its_time_limit(npz):
    buffer = ReplayBuffer(80, *SPACES, "cpu", 2, optimize_memory_usage=True, handle_timeout_termination=False)
    for step in range(30):
        buffer.add(
            observed(step, 2),
            observed(step + 1, 2),
            np.ones(2),
            np.ones(2),
            np.full(2, step in (9, 13, 23)),
            [],
        )
    names = ["observations", "actions", "rewards", "dones", "timeouts", "pos", "full"]
    data = fe.read_log(npz(**{name: getattr(buffer, name) for name in names}))
    assert data.states[data.terminated, 0].tolist() == [14, 14]


@pytest.mark.parametrize(("gain", "goal"), [(0.3, "room="), (0.0, "COLUMN=VALUE")])
def test_inspect_holds_only_a_signal_that_the_action_moves(csv, capsys, gain, goal):
    random = np.random.default_rng(0)
    weather = 5 + 8 * np.sin(np.arange(2000) / 90) + random.normal(0, 0.05, 2000).cumsum()
    heater = random.integers(0, 2, 200).repeat(10)
    room = [15.0]
    for outside, heat in zip(weather, heater, strict=True):
        room.append(room[-1] + 0.02 * (outside - room[-1]) + gain * heat + random.normal(0, 0.02))
    rows = np.column_stack([np.arange(2000), weather, room[:-1], heater]).round(3)
    path = csv("time,t2,room,heater", *(",".join(map(str, row)) for row in rows))
    with pytest.raises(SystemExit, match="0"):
        main(["inspect", str(path), "--action", "heater"])
    assert f"--hold {goal}" in capsys.readouterr().out
