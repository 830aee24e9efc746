"""What only statistics can tell of a log: rows that do not follow each other, and jumps."""

import numpy as np
import pandas as pd
import plants
import pytest
from made_up_logs import HONEST, SENSORS, sensed, simulate, spring, swinging

import torchrl_fe as fe
from torchrl_fe.identification.disorder import find_disorder
from torchrl_fe.identification.sifting import sift

LEARNERS = {
    "fit_vrl": fe.fit_vrl,
    "the paper's": lambda data: fe.fit_vrl(data, method="paper"),
    "learn_ferl": fe.learn_ferl,
    "identify": fe.identify,
    "estimate_return": lambda data: fe.estimate_return(data, policy=lambda x: 0 * x[:, 0]),
}


def paid_swinging():
    frame = swinging([200] * 15)
    return frame.assign(reward=-(frame["obs_0"] ** 2) - 0.1 * frame["obs_1"] ** 2)


@pytest.mark.parametrize("sensor", SENSORS)
@pytest.mark.parametrize("system", HONEST)
def test_honest_logs_lose_nothing(system, sensor):
    frame = sensed(HONEST[system], SENSORS[sensor])
    for length in (300, 3000):
        data = fe.read_log(frame[:length])
        jumps = sift(data, None).jumps
        assert not (jumps and jumps.are_like_resets)
        shows_no_dynamics = (system, sensor, length) == ("a battery beside junk", "coarse", 3000)
        assert shows_no_dynamics or find_disorder(data) is None


def test_a_chaotic_map_is_not_taken_for_shuffled_rows():
    frame = simulate(lambda random, x, u, t: 3.999 * x * (1 - x), lambda random: [0.3], [1000])
    assert find_disorder(fe.read_log(frame)) is None


@pytest.mark.parametrize("learn", LEARNERS.values(), ids=LEARNERS)
def test_shuffled_rows_are_refused(learn):
    with pytest.raises(ValueError, match=r"seem shuffled.*--step.*--episode ''"):
        learn(fe.read_log(paid_swinging().sample(frac=1, random_state=0)))


def test_the_users_word_or_a_clock_settles_the_order():
    shuffled = paid_swinging().sample(frac=1, random_state=0)
    assert "seem shuffled" in str(fe.diagnose(fe.read_log(shuffled)).disorder)
    assert "seem shuffled" in str(
        find_disorder(fe.read_log([shuffled, shuffled.assign(step=range(3000))[:9]]))
    )
    assert find_disorder(fe.read_log(shuffled, episode=[])) is None
    assert find_disorder(fe.read_log(shuffled.assign(timestamp=np.arange(3000) + 1e9))) is None


@pytest.mark.parametrize("ascending", [True, False])
@pytest.mark.parametrize(("column", "decimals"), [("obs_0", 9), ("obs_1", 9), ("obs_0", 1), ("reward", 9)])
def test_sorted_rows_are_refused(column, decimals, ascending):
    frame = paid_swinging().round(decimals).sort_values(column, ascending=ascending, kind="stable")
    with pytest.raises(ValueError, match=f"sorted by '{column}'"):
        fe.fit_vrl(fe.read_log(frame))


@pytest.mark.parametrize("rigs", [2, 5])
def test_rigs_that_take_turns_are_refused(rigs):
    frame = swinging([300] * rigs).assign(device=np.arange(rigs).repeat(300))
    turns = frame.iloc[np.arange(300 * rigs).reshape(rigs, -1).T.flatten()]
    with pytest.raises(ValueError, match=f"take turns between {rigs} systems.*--episode"):
        fe.fit_vrl(fe.read_log(turns))
    assert find_disorder(fe.read_log(turns, episode="device")) is None


def test_one_system_in_a_cycle_is_not_several_in_turns():
    def damped(random, x, u, t):
        return x[0] + 0.1 * x[1], x[1] + 0.1 * (u - x[0] - x[1])

    wave = iter(np.tile(np.repeat([1, -1], 20), 75))
    frame = simulate(damped, lambda random: [0, 0], [3000], lambda random, x: next(wave))
    frame[["obs_0", "obs_1"]] += np.random.default_rng(0).normal(0, 1e-3, (3000, 2))
    assert find_disorder(fe.read_log(frame)) is None


def test_the_newest_row_first_is_refused():
    with pytest.raises(ValueError, match="newest row seems to come first"):
        fe.fit_vrl(fe.read_log(swinging([2000])[::-1]))


def test_resets_at_any_time_are_found():
    lengths = np.random.default_rng(2).integers(60, 200, 30)
    data = fe.read_log(simulate(spring, lambda random: random.uniform(-3, 3, 2), lengths))
    jumps = fe.diagnose(data).jumps
    assert jumps.are_like_resets
    assert set(jumps.rows) <= set(lengths.cumsum() - 1)
    assert len(jumps.rows) >= 27
    assert "--time-limit" in str(jumps)


def test_a_log_with_unmarked_resets_gives_a_good_policy_and_no_estimate():
    plant = plants.Pendulum(noise=(0.02, 0.4))
    log = plants.log_of(plant, plants.at_random(), 20_000, 1)
    frame = pd.DataFrame(log.states.numpy()).add_prefix("obs_")
    frame = frame.assign(action=log.actions.numpy(), reward=log.rewards.numpy())
    data = fe.read_log(frame)
    policy = fe.fit_vrl(data)
    assert plants.mean_return(plant, plants.following(policy), 1, 60) > -170  # at random, about -1,200
    assert {row % 200 for row in policy.report["set_aside"]} == {199}
    assert "as if it were reset" in fe.estimate_return(data, policy=policy).doubt


def test_draws_of_hot_water_stay_and_the_estimate_counts_them():
    def tank(random, x, u, t):
        return x + 0.5 * u - 0.004 * (x - 20) - 12 * (random.random() < 0.01) + random.normal(0, 0.01)

    def paid(act, steps):
        frame = simulate(tank, lambda random: [55], [steps], act)
        return frame.assign(reward=-frame["action"] - 10.0 * (frame["obs_0"] < 45))

    data = fe.read_log(paid(lambda random, x: int(random.random() < (0.9 if x[0] < 50 else 0.4)), 8000))
    jumps = fe.diagnose(data).jumps
    assert jumps.rows == (data.next_states - data.states < -6).nonzero()[:, 0].tolist()
    assert not jumps.are_like_resets
    truth = paid(lambda random, x: int(x[0] < 47), 50_000)["reward"].mean()
    estimate = fe.estimate_return(data, policy=lambda x: (x[:, 0] < 47).long(), steps=500)
    assert estimate.mean / 500 == pytest.approx(truth, rel=0.25)
