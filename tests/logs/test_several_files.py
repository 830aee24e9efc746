import numpy as np
import pytest

from torchrl_fe import read_log


def test_episodes_are_never_joined_across_files_or_formats(save):
    steps = {"action": [0, 0], "reward": [1, 1], "episode": [0, 0]}
    data = read_log([save("a.csv", obs=[0, 1], **steps), save("b.parquet", state=[10, 11], **steps)])
    assert (data.next_states.tolist(), data.episodes.tolist()) == ([[1], [11]], [0, 1])
    assert (data.source["rows"], list(data.source["dropped"].values())) == (4, [2])


def test_columns_and_words_are_matched_by_name(csv):
    first = csv("obs_x,obs_v,action,reward", "0,1,right,0", "2,3,stay,0", "4,5,,", name="a.csv")
    second = csv("Obs_V,Obs_X,action,reward", "7,6,left,0", "9,8,RIGHT,0", "11,10,,", name="b.csv")
    data = read_log([first, second])
    assert data.states.tolist() == [[0, 1], [2, 3], [6, 7], [8, 9]]
    assert (data.action_names, data.actions.tolist()) == (["left", "right", "stay"], [1, 2, 0, 1])


def test_an_action_is_the_same_in_either_precision(save):
    steps = {"obs": [0, 1], "reward": [1, 1]}
    files = [save("a.csv", action=[0.1, 0.1], **steps), save("b.npz", action=np.float32([0.1, 0.1]), **steps)]
    assert len(read_log(files).actions.unique()) == 1


def test_a_lone_done_is_judged_over_all_files(save):
    def episode(name, length):
        steps = np.arange(length)
        return save(
            name, obs=steps, next_obs=steps + 1, action=0 * steps, reward=steps, done=steps == length - 1
        )

    data = read_log([episode("a.csv", 3), episode("b.npz", 2), episode("c.jsonl", 3)])
    assert data.terminated.nonzero().tolist() == [[4]]
    assert "time limit of 3 steps in 2 episodes and termination in 1" in data.source["ends"]
    assert not read_log(episode("a.csv", 3), time_limit=3).terminated.any()


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            ["obs_y,action,reward", "0,0,0", "1,0,0"],
            r"b.csv: the state is 'obs_y', but in .*a.csv it is 'obs_x'",
        ),
        (["obs_x,action,reward", "0,up,0", "1,up,0"], "words in only one"),
        (["obs_x,action_0,action_1,reward", "0,0,0,0", "1,0,0,0"], "the action is 'action_0', 'action_1'"),
    ],
)
def test_files_that_disagree(csv, lines, message):
    with pytest.raises(ValueError, match=message):
        read_log([csv("obs_x,action,reward", "0,0,0", "1,0,0", name="a.csv"), csv(*lines, name="b.csv")])


@pytest.mark.parametrize(
    "headings",
    [
        [["obs (rad),action,reward"], ["obs (deg),action,reward"]],
        [["obs,action,reward"], ["obs [rad],action,reward"], ["obs (deg),action,reward"]],
        [["obs,action (rad),reward"], ["obs,action,reward", "-,deg,-"]],
    ],
)
def test_files_in_different_units_are_not_merged(csv, headings):
    files = [csv(*heading, "0,0,0", "1,0,0", name=f"{i}.csv") for i, heading in enumerate(headings)]
    with pytest.raises(ValueError, match=r"is in 'deg', but in .* it is in 'rad'"):
        read_log(files)
    assert len(read_log([files[-1], files[-1]])) == 2
