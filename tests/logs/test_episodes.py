import json

import numpy as np
import pytest

from torchrl_fe import read_log


def moves(data):
    return list(zip(data.states[:, 0].tolist(), data.next_states[:, 0].tolist(), strict=True))


def table(csv, **columns):
    count = len(columns["obs"])
    columns = {"action": [0] * count, "reward": [1] * count, **columns}
    return csv(",".join(columns), *(",".join(map(str, row)) for row in zip(*columns.values(), strict=True)))


@pytest.mark.parametrize(
    "marks",
    [
        {"timeouts": [0, 1, 0, 1]},
        {"truncated": ["no", "Yes", "no", "yes"], "terminated": [False] * 4},
        {"episode": [7, 7, 3, 3]},
        {"episode_id": ["aB", "aB", "Ab", "Ab"]},
        {"episode_starts": [True, False, True, False]},
        {"step": [0, 1, 0, 1]},
        {"t": [1, 2, 1, 2]},
        {"time": [0, 0.02, 0, 0.02]},
        {"done": [0, 1, 0, 1]},
        {"episode": [0, 0, 0, 0], "step": [0, 1, 0, 1]},
        {"episode": [0, 0, 0, 0], "env_id": [0, 0, 1, 1]},
    ],
    ids=lambda marks: "+".join(marks),
)
def test_episodes_are_never_joined(csv, npz, marks):
    obs = [0, 1, 10, 11]
    for path in (table(csv, obs=obs, **marks), npz(obs=obs, actions=[0] * 4, rewards=[1] * 4, **marks)):
        data = read_log(path)
        assert moves(data) == [(0, 1), (10, 11)]
        assert data.terminated.tolist() == [False, False]
        assert data.episodes.tolist() == [0, 1]


def test_one_step_with_its_final_observation_is_one_transition(csv, npz):
    for path in (csv("obs,action,reward", "3,1,5", "4,,"), npz(obs=[3, 4], actions=[1], rewards=[5])):
        data = read_log(path)
        assert moves(data) == [(3, 4)]
        assert (data.actions.tolist(), data.rewards.tolist()) == ([1], [5])


def test_terminated_last_row_is_kept_and_cut_off_one_is_dropped(csv):
    data = read_log(table(csv, obs=[0, 1, 10, 11], terminals=[0, 1, 0, 0], note=list("abcd")))
    assert moves(data) == [(0, 1), (1, 1), (10, 11)]
    assert data.terminated.tolist() == [False, True, False]
    source = json.loads(json.dumps(data.source))
    assert source["dropped"] == {"last step of a cut-off episode, with no next state": 1}
    assert source["columns"]["terminated"] == ["terminals"]
    assert (source["rows"], source["ignored"]) == (4, ["note"])


@pytest.mark.parametrize("flags", [[1, "", 0, ""], [0, 1, 0, 0], [1, 1, 0, 0]])
def test_end_flag_may_be_on_the_last_step_or_on_the_final_observation(csv, flags):
    data = read_log(
        table(csv, obs=[0, 1, 10, 11], action=[2, "", 1, ""], reward=[1, "", 1, ""], terminated=flags)
    )
    assert moves(data) == [(0, 1), (10, 11)]
    assert data.terminated.tolist() == [True, False]


def test_closing_rows_need_no_step(csv):
    lines = ["0,0,0,1,-1", "0,1,1,1,-1", "0,,2,,", "1,0,10,0,-3", "1,,11,,"]
    for order in (lines, lines[::-1]):
        data = read_log(csv("episode_id,transition_number,state_feature_0,action,reward", *order))
        assert moves(data) == [(0, 1), (1, 2), (10, 11)]
        assert data.episode_returns().tolist() == [-2, -3]


def test_interleaved_episodes(csv):
    data = read_log(table(csv, obs=[0, 10, 1, 11, 2, 12], episode=[0, 1] * 3))
    assert moves(data) == [(0, 1), (10, 11), (1, 2), (11, 12)]
    assert data.episodes.tolist() == [0, 1, 0, 1]


def test_reused_id_is_a_new_episode(csv):
    data = read_log(table(csv, obs=[0, 1, 10, 11, 20, 21], episode=[0, 0, 1, 1, 0, 0]))
    assert moves(data) == [(0, 1), (10, 11), (20, 21)]
    assert data.episodes.tolist() == [0, 1, 2]


def test_missing_rows_are_not_bridged(csv):
    data = read_log(table(csv, obs=[0, 1, 3, 5, 6], step=[0, 1, 3, 5, 6]))
    assert moves(data) == [(0, 1), (5, 6)]
    assert data.episodes.tolist() == [0, 0]
    assert data.source["dropped"]["step before missing rows, with no next state"] == 2


def test_shuffled_rows_are_sorted_by_episode_and_step(csv):
    episode, step = np.divmod(np.random.default_rng(0).permutation(48), 4)
    data = read_log(table(csv, obs=10 * episode + step, episode=[f"run{e}" for e in episode], step=step))
    assert moves(data) == [(10 * e + t, 10 * e + t + 1) for e in range(12) for t in range(3)]


def test_rows_that_cannot_be_ordered_are_refused(csv):
    episode, step = np.divmod(np.random.default_rng(0).permutation(60), 10)
    obs = 10 * episode + step
    for marks in ({"step": step}, {"episode": episode, "terminated": step == 9}):
        with pytest.raises(ValueError, match=r"shuffled.*--episode.*--step"):
            read_log(table(csv, obs=obs, **marks))


def test_shuffled_rows_with_next_states_need_no_order(csv):
    obs = np.random.default_rng(0).permutation(20)
    data = read_log(table(csv, obs=obs, next_obs=obs + 1, terminated=obs == 19))
    assert moves(data) == [(x, x + 1) for x in obs]
    assert data.episodes is None


def test_a_temperature_called_t_is_not_a_counter(csv):
    assert moves(read_log(table(csv, obs=[0, 1, 2], T=[21, 20, 22]))) == [(0, 1), (1, 2)]


def test_an_empty_next_state_ends_an_episode_or_costs_its_row(csv):
    columns = {"obs": [0, 1, 10, 11], "terminated": [0, 1, 0, 0]}
    assert moves(read_log(table(csv, next_obs=[1, "", 11, ""], **columns))) == [(0, 1), (1, 1), (10, 11)]
    data = read_log(table(csv, next_obs=["", 2, 11, 12], **columns))
    assert moves(data) == [(1, 2), (10, 11), (11, 12)]
    assert data.source["dropped"] == {"row with a missing reading": 1}


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"action": [0, "", 0, 0]}, [(0, 1), (2, 3)]),
        ({"action": [0, "", 0, 0], "reward": [1, "", 1, 1], "episode": [0] * 4}, [(0, 1), (2, 3)]),
        ({"action": ["", 0, 0, 0], "reward": ["", 1, 1, 1]}, [(1, 2), (2, 3)]),
    ],
)
def test_an_empty_action_inside_an_episode_does_not_end_it(csv, columns, expected):
    data = read_log(table(csv, obs=[0, 1, 2, 3], step=[0, 1, 2, 3], **columns))
    assert moves(data) == expected
    assert data.episodes.tolist() == [0, 0]


def with_done(csv, lengths, without_row=None, counted=False):
    step = np.concatenate([np.arange(length) for length in lengths])
    columns = {"obs": step, "next_obs": step + 1, "done": step + 1 == np.repeat(lengths, lengths)}
    if counted:
        columns["step"] = step
    return table(csv, **{name: np.delete(cells, without_row or []) for name, cells in columns.items()})


@pytest.mark.parametrize(
    ("lengths", "terminal_states"), [([4, 2, 4, 3], [2, 3]), ([4, 4], []), ([2, 2, 5, 3], [2, 2, 5, 3])]
)
def test_lone_done_is_a_time_limit_at_the_common_greatest_length(csv, lengths, terminal_states):
    data = read_log(with_done(csv, lengths))
    assert data.next_states[data.terminated, 0].tolist() == terminal_states
    assert data.episode_returns().tolist() == lengths


@pytest.mark.parametrize("counted", [False, True])
def test_missing_row_does_not_turn_a_time_limit_into_termination(csv, counted):
    data = read_log(with_done(csv, [4, 4, 4, 2], without_row=[1], counted=counted))
    assert data.next_states[data.terminated, 0].tolist() == [2]


def test_done_that_ends_a_single_episode_needs_an_option(csv):
    path = with_done(csv, [3])
    with pytest.raises(ValueError, match=r"--terminated done.*--truncated done"):
        read_log(path)
    assert read_log(path, terminated="done").terminated.tolist() == [False, False, True]
    assert not read_log(path, truncated="done").terminated.any()


def test_lone_done_in_shuffled_rows_needs_an_option(csv):
    obs = np.random.default_rng(0).permutation(40)
    with pytest.raises(ValueError, match="not in order of time"):
        read_log(table(csv, obs=obs, next_obs=obs + 1, done=obs % 10 == 9))


def test_explicit_terminated_is_believed(csv):
    assert read_log(with_done(csv, [2, 2]), terminated="done").terminated.tolist() == [False, True] * 2


@pytest.mark.parametrize("other", [{"truncated": [0, 0, 0, 1]}, {"terminated": [0, 1, 0, 0]}])
def test_done_beside_another_flag(csv, other):
    data = read_log(table(csv, obs=[0, 1, 10, 11], done=[0, 1, 0, 1], **other))
    assert moves(data) == [(0, 1), (1, 1), (10, 11)]
    assert data.terminated.tolist() == [False, True, False]
