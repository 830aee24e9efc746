"""`identify`, `diagnose` and `estimate_return`, against systems whose answers are known."""

import math

import numpy as np
import plants
import pytest
import torch
from plants import Heater, Pendulum, at_random, log_of

import torchrl_fe as fe


class Drift(plants.Plant):
    """x' = 0.9 x + 0.5 u + noise, with the reward -x^2."""

    actions = np.array([-1.0, 0.0, 1.0])
    steps = 40

    def __init__(self, noise=0.0, sensor_noise=0.0):
        self.noise = noise
        self.sensor_noise = sensor_noise

    def start(self, rng, count):
        self.x = rng.uniform(-2, 2, (count, 1))

    def move(self, rng, actions):
        rewards = -(self.x[:, 0] ** 2)
        self.x = rng.normal(0.9 * self.x + 0.5 * actions[:, None], self.noise)
        return rewards, False

    def read(self, rng):
        return rng.normal(self.x, self.sensor_noise)


def test_a_linear_system_is_found_exactly(device):
    system = fe.identify(log_of(Drift(), at_random(), 2000, 0).to(device), gamma=0.9)
    x = torch.tensor([[0.3], [-1.1]], dtype=torch.float64, device=device)
    step = system.step(x, x.new_tensor([1.0, 0.0]))
    assert step.next_states[:, 0].tolist() == pytest.approx([0.77, -0.99], abs=1e-5)
    assert step.rewards.tolist() == pytest.approx([-0.09, -1.21], abs=1e-5)
    assert isinstance(system, fe.System)
    assert (system.gamma, system.doubt) == (0.9, None)
    assert system.error < 1e-4


def test_the_systems_noise_is_drawn_and_the_sensors_is_told_apart():
    x = torch.zeros(4000, 1)
    shaken = fe.identify(log_of(Drift(noise=0.3), at_random(), 8000, 0))
    assert shaken.step(x, x[:, 0]).next_states.std().item() == pytest.approx(0.3, rel=0.25)
    assert shaken.sensor_noise.item() == 0
    misread = fe.identify(log_of(Drift(sensor_noise=0.3), at_random(), 8000, 0))
    assert misread.sensor_noise.item() == pytest.approx(0.3, rel=0.1)
    assert misread.step(x + 1, x[:, 0]).next_states.mean().item() == pytest.approx(0.9, abs=0.03)


def test_the_tails_of_a_sensors_noise_are_not_jumps_of_the_system():
    class Crackling(Drift):
        def read(self, rng):
            return self.x + 0.03 * rng.standard_t(3, self.x.shape)

    x = torch.zeros(4000, 1)
    system = fe.identify(log_of(Crackling(), at_random(), 8000, 0))
    assert system.step(x, x[:, 0]).next_states.std() < 0.035  # the sensor adds 0.052


def test_a_rough_reward_is_never_modelled_above_the_best_in_the_log():
    system = fe.identify(log_of(plants.Puddles(), at_random(), 8000, 47))
    x = torch.rand(20_000, 2, generator=torch.Generator().manual_seed(0))
    assert system.step(x, torch.arange(len(x)) % 4).rewards.max() <= -1


def test_a_users_controller_is_estimated_at_its_closed_form():
    data = log_of(Drift(noise=0.3), at_random(), 8000, 0)
    estimate = fe.estimate_return(data, policy=lambda x: 0 * x[:, 0])
    variances = [4 / 3 * 0.81**t + 0.09 * (1 - 0.81**t) / 0.19 for t in range(40)]
    assert estimate.mean == pytest.approx(-sum(variances), rel=0.12)
    assert estimate.logged == pytest.approx(data.episode_returns().mean().item())


def test_a_policy_that_leaves_the_log_gets_no_figure():
    data = log_of(plants.Environment("CartPole-v1", 500), plants.balancer, 4000, 0)
    assert fe.estimate_return(data, policy=balance).mean == 500
    reckless = fe.estimate_return(data, policy=lambda x: 1 - balance(x))
    assert math.isnan(reckless.mean)
    assert "where the log never did" in reckless.doubt


def balance(x):
    return (x @ x.new_tensor([0.1, 0.3, 3.0, 0.8]) > 0).long()


def test_a_speed_that_is_not_measured_is_recovered_from_the_past():
    plant = Pendulum(shows_speed=False)
    data = log_of(plant, at_random(), 4000, 0)
    estimate = fe.estimate_return(data, policy=lambda x: 0 * x[:, 0])
    low, high = estimate.interval
    assert low < plants.mean_return(plant, lambda *_: lambda x: 0 * x[:, 0], 1, 1000) < high < 0.7 * low
    assert fe.identify(data).state_names[2:] == ["change of x0 (1 back)", "change of x1 (1 back)"]


def test_the_interval_covers_the_closed_form_nine_times_in_ten():
    variances = [4 / 3 * 0.25**t + 0.09 * (1 - 0.25**t) / 0.75 for t in range(40)]
    logs = (log_of(Drift(noise=0.3), at_random(), 1200, seed) for seed in range(20))
    intervals = np.array(
        [fe.estimate_return(data, policy=lambda x: -0.8 * x[:, 0]).interval for data in logs]
    )
    assert ((intervals[:, 0] < -sum(variances)) & (-sum(variances) < intervals[:, 1])).sum() >= 18
    assert np.median(intervals[:, 1] - intervals[:, 0]) < 0.6 * sum(variances)


def test_solve_dp_takes_the_model_with_its_noise():
    plant = plants.Inventory()
    policy = fe.solve_dp(fe.identify(log_of(plant, at_random(), 20_000, 0), gamma=0.95), 24)
    assert plants.mean_return(plant, plants.following(policy), 1, 500) > 3550  # the best is about 3,780


def test_a_policy_that_sees_only_the_observation_rolls_out_in_a_model_with_a_delay():
    actions = np.random.default_rng(0).uniform(-1, 1, 2002)
    x = np.zeros(2001)
    for t in range(2000):
        x[t + 1] = 0.8 * x[t] + actions[t]
    data = fe.Transitions(x[:-1], actions[2:], -(x[:-1] ** 2), x[1:])
    system = fe.identify(data)
    assert system.state_names == ["x0", "action (1 back)", "action (2 back)"]
    step = system.step(torch.tensor([[1.0, 0.25, 0.5]]), torch.tensor([-0.75]))
    assert step.next_states[0].tolist() == pytest.approx([1.3, -0.75, 0.25], abs=1e-4)
    run = fe.rollout(fe.fit_vrl(data), system.step, [[1.0, 0, 0]], 8)
    assert run.states[0, -1, 0].abs() < 0.02  # left alone, it would be 0.17


def test_rare_draws_are_counted_in_the_estimate_and_planned_for():
    tank = plants.HotWater()
    data = log_of(tank, plants.fickle_thermostat, 8000, 0)

    def thrifty(x):
        return 1 * (x[:, 0] < 47)

    truth = plants.mean_return(tank, lambda *_: thrifty, 1, 400)
    assert fe.estimate_return(data, policy=thrifty).mean == pytest.approx(truth, rel=0.25)
    earned = plants.mean_return(tank, plants.following(fe.fit_vrl(data)), 1, 400)
    assert earned > plants.mean_return(tank, plants.fickle_thermostat, 1, 400) > truth


@pytest.mark.parametrize(
    ("plant", "controller", "expected"),
    [
        (Pendulum(), at_random(), []),
        (Pendulum(), at_random(keep=0.9), []),
        (Pendulum(noise=(0.02, 0.4), junk=1), at_random(), []),
        (plants.Inventory(), at_random(), []),
        (plants.Environment("Acrobot-v1", 500), at_random(keep=0.7), []),
        (plants.Environment("FrozenLake-v1", 100), at_random(), []),
        (plants.Environment("FrozenLake-v1", 100), at_random(0.5, plants.best_of_the_table), ["closed_loop"]),
        (plants.Inventory(), at_random(0.5, plants.base_stock), ["closed_loop"]),
        (Heater(shows_element=True), plants.pi_controller, ["closed_loop"]),
        (Pendulum(is_delayed=True), at_random(), ["hidden_state"]),
        (Pendulum(shows_speed=False), at_random(), ["hidden_state"]),
        (Pendulum(noise=(0.002, 0.1), oversampling=10), at_random(keep=0.9), ["oversampled"]),
    ],
)
def test_a_diagnosis_finds_what_is_there_and_no_more(plant, controller, expected):
    found = fe.diagnose(log_of(plant, controller, 8000, 0))
    assert [
        name for name in ("closed_loop", "hidden_state", "oversampled", "outliers") if getattr(found, name)
    ] == expected


def test_a_small_log_has_no_model():
    data = log_of(Drift(), at_random(), 60, 0)
    with pytest.raises(ValueError, match="a model needs about 200"):
        fe.identify(data)
    assert fe.fit_vrl(data).report["verdict"] == "unknown"
    assert "too small" in fe.estimate_return(data).doubt


def test_an_unlogged_load_is_hidden_state():
    class Loaded(plants.Plant):
        def start(self, rng, count):
            self.x = rng.uniform(-2, 2, (count, 2))
            self.load = rng.uniform(-1, 1, count)

        def move(self, rng, actions):
            speed, current = self.x.T
            self.x = np.stack([speed + 0.1 * (current - self.load), 0.7 * current + 0.3 * actions], 1)
            return -abs(speed), False

        def read(self, rng):
            return rng.normal(self.x, 0.01)

    def integrating(plant, rng):
        integral = np.zeros(len(plant.x))
        return lambda x: -2 * x[:, 0] - np.add(integral, 0.1 * x[:, 0], out=integral)

    assert fe.diagnose(log_of(Loaded(), integrating, 8000, 0)).hidden_state


def test_one_slow_run_read_by_a_sticking_sensor_gets_a_model():
    random, speed, reading, readings = np.random.default_rng(0), 1.0, 1.0, []
    inputs = 1 + np.sin(np.arange(12_000) / 900) + np.sin(np.arange(12_000) / 370) / 2
    for drive in inputs:
        speed += (drive - speed) / 400
        reading = speed if random.random() < 0.02 else reading
        readings.append(reading)
    readings = np.array(readings)
    data = fe.Transitions(
        readings[:-1], inputs[:-1], readings[1:] / 1000, readings[1:], episodes=np.zeros(11_999, int)
    )
    system = fe.identify(data)
    x = torch.ones(4000, 1, dtype=torch.float64)
    assert system.doubt is None
    assert (system.step(x, 1.4 * x[:, 0])[0] - x).mean().item() == pytest.approx(0.4 / 400, rel=0.4)


def test_a_recording_that_was_stopped_early_is_no_end():
    data = log_of(Drift(noise=0.3), at_random(), 4000, 0)
    ages = torch.arange(4000) % 40
    cut = data[(data.episodes % 3 > 0) | (ages < 5 + data.episodes % 25)]
    assert fe.estimate_return(cut, policy=lambda x: 0 * x[:, 0]).unfinished == 1
