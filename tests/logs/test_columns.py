import pandas as pd
import pytest
import torch

from torchrl_fe import read_log
from torchrl_fe.logs.columns import names


@pytest.mark.parametrize(
    ("state", "next_state"),
    [
        ("obs_{}", "next_obs_{}"),
        ("obs{}", "obs{}_next"),
        ("state_{}", "next_state_{}"),
        ("Observation[{}]", "NextObservation[{}]"),
        ("obs_{}", "next_state_{}"),
        ("q{}", "next_q{}"),
    ],
)
def test_numbered_columns_are_ordered_and_paired(csv, state, next_state):
    header = [state.format(i) for i in (10, 2, 1)] + [next_state.format(i) for i in (2, 1, 10)]
    data = read_log(csv(",".join([*header, "action", "reward"]), "10,2,1,102,101,110,0,1"))
    assert data.states.tolist() == [[1, 2, 10]]
    assert data.next_states.tolist() == [[101, 102, 110]]
    assert data.state_names == [state.format(i) for i in (1, 2, 10)]
    assert data.episodes is None


@pytest.mark.parametrize(
    "options",
    [
        {"state": "s_*", "next_state": "sp_*"},
        {"state": "s", "next_state": "SP"},
        {"state": ["s_x", "s_v"], "next_state": ["sp_x", "sp_v"]},
    ],
)
def test_options_take_names_globs_and_prefixes(csv, options):
    data = read_log(csv("s_x,s_v,sp_v,sp_x,u,pay", "1,2,4,3,-4,7"), action="u", reward="pay", **options)
    assert (data.states.tolist(), data.next_states.tolist()) == ([[1, 2]], [[3, 4]])
    assert (data.actions.tolist(), data.rewards.tolist()) == ([-4], [7])


def test_part_of_the_state_keeps_its_own_next_state(csv):
    data = read_log(csv("obs_0,obs_1,next_obs_0,next_obs_1,action,reward", "1,2,3,4,0,0"), state="obs_1")
    assert (data.states.tolist(), data.next_states.tolist()) == ([[2]], [[4]])


def test_empty_list_turns_a_usual_name_off(csv):
    data = read_log(csv("obs,step,action,reward", "0,5,0,0", "1,5,0,0"), step=[])
    assert (len(data), data.source["ignored"]) == (1, ["step"])


@pytest.mark.parametrize(
    ("header", "options", "message"),
    [
        ("x,v,u,action,reward", {}, r"no state column.*--state.*'x', 'v', 'u'"),
        ("obs_0,state_0,x,action,reward", {}, r"could be 'obs_0' or 'state_0'.*--state"),
        ("obs_0,obs_1,next_obs_0,action,reward", {}, r"cannot pair.*--next-state"),
        ("obs_0,next_obs_0,next_obs_1,action,reward", {}, r"cannot pair.*--next-state"),
        ("x,v,next_obs_0,action,reward", {"state": "x"}, r"cannot pair.*--next-state"),
        ("obs,x,action,reward,rewards", {}, r"could each be the reward.*--reward"),
        ("obs,x,action,action_0,reward", {}, r"could each be the action.*--action"),
        ("obs,x,action,reward,reward", {}, r"several columns are called 'reward'"),
        ("obs,x,y,action,reward", {"state": "z*"}, r"no column matches 'z\*'.*'obs', 'x'"),
        ("obs,x,y,action,reward", {"state": "x", "reward": "x"}, r"'x' is given twice"),
        ("obs,x,y,action,reward", {"next_state": ["x", "y"]}, r"1 variable.*next state has 2"),
        ("obs,x,y,action,reward", {"state": 1.5}, r"takes a name or a list"),
    ],
)
def test_unclear_columns_name_the_option(csv, header, options, message):
    with pytest.raises(ValueError, match=message) as error:
        read_log(csv(header, "1,2,3,4,5", "2,3,4,5,6"), **options)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("blank", ["", "NaN", "NA", "None"])
def test_integer_actions_survive_blanks(csv, blank):
    actions = read_log(csv("obs,action,reward", "0,-4,0", "1,4,0", f"2,{blank},{blank}")).actions
    assert (actions.tolist(), actions.dtype) == ([-4, 4], torch.int64)


def test_words_become_action_names(csv):
    data = read_log(csv("obs,action,reward", "0,right,0", "1,None,0", "2, left ,0", "3,\uff32IGHT.,0", "4,,"))
    assert data.action_names == ["None", "left", "right"]
    assert data.actions.tolist() == [2, 0, 1, 2]


def test_the_commonest_spelling_names_an_action(csv):
    data = read_log(csv("obs,action,reward", "0,UP,0", "1,up,0", "2,down,0", "3,up,0", "4,,"))
    assert (data.action_names, data.actions.tolist()) == (["down", "up"], [1, 1, 0, 1])


def test_several_action_columns(csv):
    data = read_log(csv("obs,action_1,action_0,reward", "0,0.5,1,0", "1,,,"))
    assert data.actions.tolist() == [[1, 0.5]]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("Env (C)", [21, 22, 21, 22]),
        ("env", [21.5, 21.5, 22.25, 22.25]),
        ("Ep (J)", [4, 3, 2, 1]),
        ("Step", ["heat", "heat", "cool", "cool"]),
        ("Step", [5, 5, 5, 5]),
    ],
)
def test_a_usual_name_over_other_values_is_ignored(csv, name, cells):
    data = read_log(csv(f"obs,action,reward,{name}", *(f"{x},0,0,{cell}" for x, cell in enumerate(cells))))
    assert (data.next_states[:, 0].tolist(), data.source["ignored"]) == ([1, 2, 3], [name])


@pytest.mark.parametrize("name", ["Step", "T"])
@pytest.mark.parametrize("cells", [[0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 0, 0, 0, 1]])
def test_a_counter_that_does_not_count_is_ignored(csv, name, cells):
    path = csv(f"obs,action,reward,{name}", *(f"{x},0,0,{cell}" for x, cell in enumerate(cells)))
    data = read_log(path)
    assert (len(data), data.source["ignored"]) == (7, [name])
    with pytest.raises(ValueError, match=f"'{name}' does not count the steps.*--step ''"):
        read_log(path, step=name)


def test_episode_1_10_is_not_episode_1_1(csv):
    data = read_log(csv("episode,obs,action,reward", "1.1,0,0,0", "1.1,1,0,0", "1.10,7,0,0", "1.10,8,0,0"))
    assert (data.next_states.tolist(), data.episodes.tolist()) == ([[1], [8]], [0, 1])


@pytest.mark.parametrize("listed", [False, True])
def test_names_are_matched_in_linear_time(monkeypatch, listed):
    words = names.words

    def count_comparisons(width):
        calls = []
        monkeypatch.setattr(names, "words", lambda name: calls.append(name) or words(name))
        states = [f"q_{i}" for i in range(width)]
        frame = pd.DataFrame(
            [[0] * (2 * width + 2)], columns=[*states, *(f"next_{q}" for q in states), "action", "reward"]
        )
        data = read_log(frame, state=[f"Q {i}" for i in range(width)] if listed else None)
        assert data.state_names == states
        return len(calls)

    assert count_comparisons(200) <= 4 * count_comparisons(50)
