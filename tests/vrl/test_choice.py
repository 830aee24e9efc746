"""The default's choice among a clone and the planners, scored in the true systems."""

from functools import cache

import numpy as np
import plants
import pytest
import torch
from plants import Environment, Heater, Inventory, Pendulum, at_random, following, log_of, mean_return

import torchrl_fe as fe
from torchrl_fe.identification import study


@cache
def heater():
    data = log_of(Heater(), plants.pi_controller, 6000, 0)
    return data, fe.fit_vrl(data, history=0)


@cache
def cart():
    data = log_of(Environment("CartPole-v1", 200), at_random(0.2, plants.balancer), 4000, 0)
    return data, fe.fit_vrl(data)


def test_the_heaters_cost_falls_by_a_fifth_with_continuous_output_in_the_logged_range():
    policy = fe.fit_vrl(heater()[0])
    assert policy.report["verdict"] == "better"
    assert mean_return(Heater(), following(policy), 1) > 0.8 * mean_return(Heater(), plants.pi_controller, 1)
    assert policy.runner().act([[0, 50], [90, 30]]).tolist() == [100, 0]
    assert len(policy.runner().act([[t, 40] for t in np.linspace(39.9, 40.1, 9)]).unique()) == 9
    assert policy.predict(np.array([39.7, 40.0]))[0] == pytest.approx(
        policy.runner().act([39.7, 40.0]).item()
    )


def test_a_clone_drops_the_random_actions_of_its_log():
    data, policy = cart()
    expected = plants.balancer(None, None)(data.states.numpy())
    assert (policy.act(data.states).numpy() == expected).mean() > 0.97
    assert torch.equal(policy.actions[policy.q_values(data.states).argmax(1)], policy.act(data.states))
    assert policy.value([0, 0, 0, 0]).item() == pytest.approx(100, rel=0.05)


@pytest.mark.parametrize("fitted", [heater, cart])
def test_a_network_plans_explains_saves_exports_and_is_drawn(fitted, tmp_path):
    import onnxruntime

    data, policy = fitted()
    x = data.states[::97].float()
    assert torch.equal(policy.plan(x, steps=3).actions[:, 0], policy.act(x))
    assert torch.equal(policy.explain(x).actions, policy.act(x))
    assert policy.explain(100 * x).outside.double().mean() > 0.9
    policy.save(tmp_path / "clone")
    assert torch.equal(fe.load(tmp_path / "clone").act(x), policy.act(x))
    policy.export(tmp_path / "c.onnx")
    x[0, 0] = np.nan
    actions, values, q, valid, _ = onnxruntime.InferenceSession(tmp_path / "c.onnx").run(
        None, {"state": x.numpy()}
    )
    assert valid.tolist() == [False] + [True] * (len(x) - 1)
    for found, expected in ((actions, policy.act), (values, policy.value), (q, policy.q_values)):
        np.testing.assert_allclose(found[1:], expected(x[1:]), rtol=1e-6)
    assert len(fe.plot_policy(policy, resolution=8).axes) == 4


def test_a_network_obeys_constraints():
    data, policy = heater()

    def at_most_half(x):
        return (policy.actions <= 50).expand(len(x), -1)

    for bound in (policy, fe.fit_vrl(data, history=0, allowed=at_most_half)):
        assert bound.act([[20, 50]], allowed=at_most_half).item() <= 50


def test_a_poor_controller_is_beaten_and_the_verdict_says_so(device):
    data = log_of(Inventory(), at_random(0.2, plants.base_stock), 10_000, 0)
    policy = fe.fit_vrl(data.to(device), gamma=0.95).cpu()
    assert policy.report["verdict"] == "better"
    assert mean_return(Inventory(), following(policy), 1, 500) > 3500  # its controller earns 2,450


def test_a_controller_that_cannot_be_beaten_is_kept_and_not_called_better():
    report = fe.fit_vrl(log_of(Environment("CartPole-v1", 200), plants.balancer, 3000, 0)).report
    assert (report["verdict"], report["chosen"]) == ("no better", "a clone of the log's controller")


def test_actions_with_an_unlogged_cause_get_no_verdict():
    assert fe.fit_vrl(log_of(plants.Ward(), plants.staff, 4000, 0), gamma=0.9).report["verdict"] == "unknown"


def test_explicit_options_are_not_raced():
    policy = fe.fit_vrl(cart()[0], neighbours=5)
    assert (type(policy), policy.report["neighbours"], policy.report["verdict"]) == (
        fe.VoronoiPolicy,
        5,
        "unknown",
    )


@pytest.mark.parametrize(
    ("plant", "keep", "size", "least"),
    [
        (Pendulum(noise=(0.02, 0.4)), 0, 10_000, -190),
        (Pendulum(noise=(0.002, 0.1), oversampling=10), 0.9, 40_000, -300),
    ],
)
def test_noisy_and_oversampled_rigs_are_planned_in_a_model(plant, keep, size, least):
    policy = fe.fit_vrl(log_of(plant, at_random(keep=keep), size, 0), gamma=plant.gamma)
    assert mean_return(plant, following(policy), 1, 50) > least


def test_a_large_log_chooses_on_a_sample_and_fits_on_all(monkeypatch):
    monkeypatch.setattr(study, "_LARGE", 15_000)
    report = fe.fit_vrl(log_of(Inventory(), at_random(), 40_000, 0), gamma=0.95).report
    assert report["chosen"] == "a planner that averages widely"
    assert report["sites"] > 25_000


def jumping_log(rewards=(0, 0, 0, 0)):
    """Each action was logged at one place, and leads to a place of its own."""
    return fe.Transitions([0.1, 0.1, 0.9, 0.9], [0, 1, 0, 1], rewards, [0.25, 0.75, 0.25, 0.75])


def test_a_reward_function_is_used_in_place_of_the_neighbours_rewards():
    policy = fe.fit_vrl(jumping_log(), horizon=2, reward=lambda x, u, y: x[:, 0], neighbours=1, penalty=0)
    assert policy.value([0.1]).item() == pytest.approx(0.1 + 0.75)  # the neighbour of 0.75 earned 0.9


def test_the_function_given_to_read_log_goes_with_the_log_while_it_holds():
    import pandas as pd

    frame = pd.DataFrame({"x": [0.1, 0.1, 0.9, 0.9], "action": [0, 1, 0, 1], "next_x": [0.25, 0.75] * 2})
    data = fe.read_log(frame, reward=lambda x, u, y: x[:, 0])
    options = {"horizon": 2, "neighbours": 1, "penalty": 0}
    assert fe.fit_vrl(data[:4], **options).value([0.1]).item() == pytest.approx(0.85)
    assert fe.fit_vrl(data.replace(rewards=2 * data.rewards), **options).value([0.1]).item() == pytest.approx(
        2
    )
    assert fe.fit_vrl(data, horizon=2, method="paper").value([0.1]).item() == pytest.approx(1)


class Turntable(plants.Plant):
    """A heading in degrees, whose cost has a kink at the set point."""

    actions = np.linspace(-35, 35, 5)
    steps = 100

    def start(self, rng, count):
        self.x = rng.uniform([0, -1], [360, 1], (count, 2))

    def move(self, rng, actions):
        rate = rng.normal(0.85 * self.x[:, 1] + 0.025 * actions, 0.03)
        self.x = np.stack([(self.x[:, 0] + rate) % 360, rate], 1)
        return -abs(off_course(self.x)), False


def off_course(x):
    return (x[:, 0] + 175) % 360 - 180


def test_a_planner_does_not_win_by_the_errors_of_a_fitted_reward():
    def helm(plant, rng):
        return lambda x: (-1.5 * off_course(x) - 6 * x[:, 1]).clip(-35, 35)

    data = log_of(Turntable(), helm, 6000, 1)
    policy = fe.fit_vrl(data, gamma=0.98)
    earned = mean_return(Turntable(), following(policy), 1)
    assert earned > 1.05 * mean_return(Turntable(), helm, 1)
    assert fe.estimate_return(data, policy=policy).mean == pytest.approx(earned, rel=0.2)


class Charger(plants.Plant):
    """It trips above 46 degrees, which its controller never lets happen."""

    steps = 150

    def start(self, rng, count):
        self.x = rng.uniform([0, 18], [0.5, 36], (count, 2))

    def move(self, rng, actions):
        heat = rng.normal(9e-5 * actions**2 - 0.035 * (self.x[:, 1] - 22), 0.05)
        self.x = self.x + np.stack([1.1e-4 * actions, heat], 1)
        tripped = self.x[:, 1] > 46
        return -1.0 - 300 * tripped, tripped | (self.x[:, 0] > 0.9)


def test_a_planner_may_not_go_beyond_the_range_that_the_controller_kept():
    def limiter(plant, rng):
        return lambda x: rng.normal(30 * (48.1 - x[:, 1]), 12).clip(0, 150)

    policy = fe.fit_vrl(log_of(Charger(), limiter, 6000, 0), gamma=0.995)
    assert mean_return(Charger(), following(policy), 1) > -75


def test_a_curved_controller_is_not_taken_for_a_linear_one_with_random_slips():
    x = np.random.default_rng(0).uniform(-1, 1, (3000, 2))
    actions = np.where(np.hypot(*x.T) < 0.4, 2, x[:, 0] > 0)
    policy = fe.fit_vrl(fe.Transitions(x, actions, np.zeros(3000), 0.9 * x), gamma=0.5)
    assert policy.act([[0.1, 0], [-0.1, 0.1], [0.8, 0], [-0.8, 0]]).tolist() == [2, 2, 1, 0]


def test_whole_number_pwm_is_continuous_and_many_words_are_not():
    data = heater()[0][:3000]
    policy = fe.fit_vrl(data.replace(actions=(2.55 * data.actions).round().long()), history=0)
    assert (len(policy.actions), policy.act([40.0, 41]).dtype) == (5, torch.int64)
    words = [f"word {number * 7 % 30}" for number in range(300)]
    assert len(fe.fit_vrl(data[:300].replace(actions=words), gamma=0.5).actions) == 30
