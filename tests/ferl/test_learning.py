import math

import numpy as np
import problems
import pytest
import torch

import torchrl_fe as fe

every_method = pytest.mark.parametrize("method", ["replay", "online", "paper"])


def errors(case, method, meshes, per_vertex, device="cpu"):
    problem, x, exact = case
    budgets = [per_vertex * (cells + 1) ** x.shape[1] for cells in meshes]
    policies = [
        fe.learn_ferl(problem, *size, method=method, device=device)
        for size in zip(meshes, budgets, strict=True)
    ]
    return [(policy.value(x).cpu() - exact).abs().mean() for policy in policies], policies[-1].report[
        "coverage"
    ]


def slanted_square():
    """Four actions that each cross the mesh's edges, as Hypothesis 6 needs."""
    problem, x, _ = problems.leaving_a_cube()
    actions = [[1, 0.5], [-1, -0.5], [-0.5, 1], [0.5, -1]]
    return problem.replace(actions=actions), x, 0.3 ** x.minimum(1 - x).amin(1)


def test_theorem_4_bounds_the_largest_error():
    problem, x, exact = slanted_square()
    meshes = (4, 8, 16)
    policies = [fe.learn_ferl(problem, cells, 300 * (cells + 1) ** 2, method="paper") for cells in meshes]
    misses = torch.stack([(policy.value(x) - exact).abs() for policy in policies]).numpy()
    assert policies[-1].report["coverage"] > 0.95
    assert problems.fitted_order(meshes, misses.mean(1)) > 0.9
    assert misses[-1].mean() < 0.005
    assert problems.fitted_order(meshes, misses.max(1)) > 0.5
    assert misses[-1].max() < math.log(1 / 0.3) / 16  # what V changes by over one cell


@pytest.mark.parametrize("method", ["replay", "online"])
@pytest.mark.parametrize(
    ("make", "dimension", "meshes", "error"),
    [
        (problems.converging_flow, 2, (6, 12, 24), 0.02),
        (problems.converging_flow, 3, (4, 8, 12), 0.07),
        (problems.converging_flow, 4, (3, 6), 0.2),
        (problems.leaving_a_cube, 2, (6, 12, 24), 0.001),
        (problems.leaving_a_cube, 3, (4, 8, 12), 0.005),
        (problems.leaving_a_cube, 4, (3, 6), 0.015),
    ],
)
def test_the_other_methods_converge(real_device, method, make, dimension, meshes, error):
    found, _ = errors(make(dimension), method, meshes, 150, real_device)
    assert problems.fitted_order(meshes, found) > 0.75
    assert found[-1] < error


def test_replay_without_the_longer_step_approaches_scheme_3_and_with_it_does_better():
    problem, x = fe.systems.pendulum(), problems.uniform([-math.pi, -2.5], [math.pi, 2.5])
    learner = fe.FERL(problem.domain, problem.actions, problem.gamma, 32)
    longer = fe.learn_ferl(problem, total_steps=16_000, learner=learner).value(x)
    scheme, exact = fe.solve_hjb(problem, 32, method="paper").value(x), fe.solve_hjb(problem, 256).value(x)
    assert (learner.policy(longer_step=False).value(x) - scheme).abs().mean() < 0.1
    assert (longer - exact).abs().mean() < 0.6 * (scheme - exact).abs().mean()


@every_method
def test_the_line(method):
    policy = fe.learn_ferl(fe.systems.line(1, gamma=0.9), 16, 6000, method=method)
    assert policy.act([[0.25], [0.75]]).tolist() == [-1, 1]
    assert policy.value([0.5]).item() == pytest.approx(0.948683, abs=1e-4)


@pytest.mark.parametrize("method", ["replay", "online"])
@pytest.mark.parametrize(
    ("more", "expected"), [({}, 10), ({"terminated": [True]}, 1), ({"durations": 1}, 9.49122)]
)
def test_a_step_pays_a_lump_unless_it_has_a_duration(method, more, expected):
    learner = fe.FERL(fe.Box([0], [1], "wall"), [0], 0.9, 4, method=method)
    learner.observe(fe.Transitions([0.5], [0], [1], [0.5], **more))
    assert learner.policy().value([0.5]).item() == pytest.approx(expected, abs=1e-4)


def corridor(x, u):
    """A goal inside the box, which only the flag reveals."""
    y = (x + 0.01 * u[:, None]).clamp(0, 1)
    return y, -1, y[:, 0] > 0.81


@every_method
@pytest.mark.parametrize("starts", [None, [[0.1]]])
def test_the_terminal_set_is_learned_from_flags(method, starts):
    box = fe.Box([0], [1], "wall")
    policy = fe.learn_ferl(
        corridor, 40, 40_000, method=method, domain=box, actions=[-1, 1], gamma=0.98, starts=starts
    )
    x = torch.linspace(0.05, 0.79, 38)[:, None]
    assert (policy.act(x) == 1).all()
    exact = -(1 - 0.98 ** (81.5 - 100 * x[:, 0])) / 0.02
    assert (policy.value(x) - exact).abs().max() < 5  # the steps in two cells


@every_method
@pytest.mark.parametrize("reward", [-1, 0, 1])
def test_an_unvisited_action_never_attracts(method, reward):
    x = torch.linspace(0, 0.99, 100, dtype=torch.float64)
    data = fe.Transitions(x, [1] * 100, [reward] * 100, x + 0.01)
    policy = fe.learn_ferl(
        data, 10, method=method, actions=[0, 1], domain=fe.Box([0], [1], "periodic"), gamma=0.9
    )
    assert (policy.act(x[:, None]) == 1).all()
    assert policy.report["coverage"] == 0.5


@pytest.mark.parametrize("method", ["replay", "online"])
def test_a_log_with_uneven_sampling_times(method):
    problem, x, exact = problems.converging_flow()
    starts = problems.uniform([0, 0], [1, 1], 20_000)
    actions = 2.0 * (torch.arange(20_000) % 2) - 1
    step = problem.simulator(0.15)(starts, actions, 0.15 * (torch.arange(20_000) % 17) / 16)
    policy = fe.learn_ferl(fe.Transitions(starts, actions, **step._asdict()), 24, gamma=0.3, method=method)
    assert (policy.value(x) - exact).abs().mean() < 0.04


@every_method
def test_a_saved_learner_resumes_to_the_bit_and_a_refined_one_keeps_its_values(device, method, tmp_path):
    problem, x, exact = slanted_square()
    learner = fe.FERL(problem.domain, problem.actions, 0.3, 6, method=method, device=device)
    fe.learn_ferl(problem, total_steps=8000, learner=learner)
    learner.save(tmp_path / "learner")
    resumed = fe.FERL.load(tmp_path / "learner", device)
    first, second = (fe.learn_ferl(problem, total_steps=1001, learner=each) for each in (learner, resumed))
    assert torch.equal(first.values, second.values)
    assert first.report["segments"] == 9001
    before, after = (
        (policy.value(x).cpu() - exact).abs().mean() for policy in (first, learner.refine().policy())
    )
    assert learner.cells == [12, 12]
    assert after < before + 0.002 < 0.03


def test_what_rule_5_has_set_stays_set_on_a_finer_mesh():
    problem = slanted_square()[0]
    learner = fe.FERL(problem.domain, problem.actions, 0.3, 6, method="paper")
    fe.learn_ferl(problem, total_steps=8000, learner=learner)
    coarse = learner.direct
    fine = learner.refine().direct
    same_places = torch.cdist(coarse.mesh.states(), fine.mesh.states()).argmin(1)
    assert coarse.fixed.any()
    assert torch.equal(fine.fixed[same_places], coarse.fixed)


@every_method
def test_the_learner_uses_a_problem_only_through_its_simulator(method):
    """The problem's own functions say nothing true. They are read only for a default dt, which is given."""
    true = fe.systems.line(1, gamma=0.9)

    def forbidden(*arguments):
        raise AssertionError("the learner looked at the equation")

    disguised = true.replace(dynamics=forbidden, running_reward=forbidden, terminal_reward=forbidden)
    disguised.simulator = true.simulator
    policy = fe.learn_ferl(disguised, 16, 6000, method=method, dt=1 / 16)
    assert policy.value([0.5]).item() == pytest.approx(0.9**0.5, abs=1e-4)


def test_observing_in_parts_is_observing_the_whole():
    problem = fe.systems.pendulum()
    data = fe.System(problem.simulator(0.1), problem.actions, problem.domain, 0.8).sample(3000)
    learner = fe.FERL(problem.domain, [-1, 0, 1], 0.8, 12)
    learner.observe(data[:1000])
    learner.observe(data[1000:])
    whole = fe.learn_ferl(data, 12, gamma=0.8, domain=problem.domain)
    torch.testing.assert_close(learner.policy().values, whole.values)
    assert whole.value([0, 0]) > 3 > 0 > whole.value([math.pi, 0])


def test_mountain_car_is_explored_from_its_own_starts():
    import gymnasium

    env = gymnasium.make_vec("MountainCar-v0", 64)
    policy = fe.learn_ferl(env, 64, 300_000, gamma=0.99, score=lambda policy: policy.value([-0.5, 0]))
    assert fe.evaluate(policy, "MountainCar-v0").mean > -115
    curve = policy.report["curve"]
    assert curve[-1]["segments"] == 300_000
    assert curve[-1]["score"] > curve[0]["score"]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("CartPole-v1", {}, "pass domain="),
        (corridor, {}, "needs domain= and actions="),
        ("MountainCar-v0", {"dt": 0.1}, "dt only applies"),
        ("MountainCar-v0", {"method": "paper", "cells": 512}, "finer than a cell"),
        (fe.systems.pendulum(4), {"cells": 50}, "GB of memory"),
        (fe.systems.line(), {"gamma": 1}, "gamma must be"),
    ],
)
def test_bad_requests_are_named(source, options, message):
    with pytest.raises(ValueError, match=message):
        fe.learn_ferl(source, **{"cells": 8, "total_steps": 100} | options)


@pytest.mark.parametrize("durations", [None, 0.02])
def test_a_reward_on_the_last_row_is_collected_only_once(durations):
    x, u = problems.uniform([0], [0.8])[:, 0], 2.0 * (torch.arange(4000) % 2) - 1
    y = (x + 0.02 * u).clamp(min=0)
    policy = fe.learn_ferl(fe.Transitions(x, u, y >= 0.8, y, y >= 0.8, durations=durations), 20, gamma=0.9)
    assert (policy.act(x[:, None]) == 1).all()
    assert policy.value([0.5]).item() == pytest.approx(0.9 ** (14.5 * (durations or 1)), abs=0.03)


def test_one_row_of_almost_no_duration_spoils_nothing():
    x, durations = problems.uniform([0], [0.8])[:, 0], torch.full((4000,), 0.02)
    durations[0] = 1e-9
    data = fe.Transitions(x, [0] * 4000, durations.where(durations > 1e-8, -1e-3), x, durations=durations)
    policy = fe.learn_ferl(data, 20, gamma=0.9, domain=fe.Box([0], [1], "wall"))
    assert policy.value([0.4]).item() == pytest.approx(9.49122, abs=0.01)
    assert policy.value([1]) > 9


@pytest.mark.parametrize("method", ["replay", "online"])
def test_the_next_state_of_a_terminated_row_does_not_matter(method):
    data = fe.collect("MountainCar-v0", 30_000, keep_action=0.95)
    assert data.terminated.sum() > 5
    clean = fe.learn_ferl(data, 32, 150_000, method=method)
    for garbage in ([-0.5, 0], [0, 0], [-999, -999]):
        spoiled = data.next_states.where(~data.terminated[:, None], torch.tensor(garbage))
        policy = fe.learn_ferl(data.replace(next_states=spoiled), 32, 150_000, method=method)
        assert torch.equal(policy.bounds, clean.bounds)
        assert (policy.value(data.states) - clean.value(data.states)).abs().mean() < 0.2


@pytest.mark.parametrize("seed", [3, 4])
def test_a_log_of_a_thermostat_is_steered_back_to_and_gets_a_verdict(seed):
    from exam.logs.cases import on_off_case
    from exam.logs.controllers import from_policy

    case = on_off_case(seed)
    policy = fe.learn_ferl(case.data)
    assert case.costs(from_policy(case.plant, policy)).mean() < 0.5 * case.costs(case.controller).mean()
    assert policy.report["verdict"] == "better"
    assert fe.learn_ferl(case.data[:100]).report["verdict"] == "unknown"


def test_a_log_of_continuous_actions_takes_an_interval():
    x, u = np.random.default_rng(0).uniform(-1, 1, (2, 3000))
    policy = fe.learn_ferl(fe.Transitions(x, u, -(x**2), x + u / 20), actions=fe.Interval(-1, 1))
    assert policy.act([[-0.5], [0.5]]).tolist() == pytest.approx([1, -1], abs=0.05)
