"""What a user states is honoured, or refused with its cause."""

import math

import pytest
import torch

import torchrl_fe as fe


def regulator(**changes):
    problem = fe.ControlProblem(
        lambda x, u: torch.stack([x[:, 1], u], 1),
        [-1, 0, 1],
        fe.Box([-2, -2], [2, 2], "wall"),
        0.7,
        lambda x, u: -x.square().sum(1),
    )
    return problem.replace(**changes)


def everything(x):
    return torch.ones(len(x), 3, dtype=torch.bool)


@pytest.mark.parametrize(
    "options", [{"dt": 1, "horizon": 24}, {"dt": 0.5}, {"horizon": 2}, {}, {"method": "paper"}]
)
def test_constraints_that_allow_everything_change_nothing(options):
    free, bound = (
        fe.solve_hjb(regulator(), 16, allowed=allowed, **options) for allowed in (None, everything)
    )
    assert bound.report["dt"] == free.report["dt"]
    assert torch.equal(bound.values, free.values)


def test_with_its_own_dt_a_constrained_store_is_the_discrete_problem():
    """It holds 0 to 4 units, and may sell one an hour for 1 only while it has some."""
    store = fe.ControlProblem(
        lambda x, u: -u[:, None], [0, 1], fe.Box([0], [4], "wall"), 1, lambda x, u: u,
        allowed=lambda x: torch.stack([x[:, 0] > -1, x[:, 0] >= 1], 1),
    )  # fmt: skip
    policy = fe.solve_hjb(store, 16, dt=1, horizon=3).obeying(store.allowed)
    assert policy.report["dt"] == 1
    assert policy.value([[0], [1], [2], [4]]).tolist() == pytest.approx([0, 1, 2, 3])


def test_a_terminal_reward_that_nothing_can_pay_is_refused():
    problem = regulator(terminal_reward=lambda x: x[:, 0])
    for use in (lambda: fe.solve_hjb(problem, 8, horizon=1), lambda: fe.learn_ferl(problem, 8, 100)):
        with pytest.raises(ValueError, match="final_reward"):
            use()


def test_a_rollout_to_the_horizon_earns_the_final_reward(tmp_path):
    still = regulator(dynamics=lambda x, u: 0 * x, gamma=0.9, running_reward=None)
    fe.solve_hjb(still, 4, horizon=1, final_reward=lambda x: -10 * x[:, 0] ** 2).save(tmp_path / "policy")
    policy = fe.load(tmp_path / "policy")

    def earned(x, steps, dt=0.1, **options):
        run = fe.rollout(policy, still.simulator(dt), [x, 0], steps, **options)
        return run.returns.item(), run.rewards.sum().item()

    assert earned(1, 10, gamma=0.9) == pytest.approx((policy.value([1, 0]).item(), -10))
    assert earned(1, 9) == (0, 0)
    assert earned(1, 3, dt=0.3) == (-10, -10)
    assert earned(0.5, 10, final_reward=lambda x: -10 * x[:, 0] ** 2) == (-2.5, -2.5)


def test_looking_ahead_from_a_log_counts_down_to_the_horizon():
    problem = fe.ControlProblem(lambda x, u: 0 * x, [0], fe.Box([0], [1], "wall"), 1, lambda x, u: 1)
    ahead = fe.lookahead(fe.fit_vrl(fe.Transitions([0.5], [0], [1], [0.5]), horizon=3), problem, 1)
    assert ahead.value([[0.5]] * 3, t=[0, 1, 2]).tolist() == pytest.approx([3, 2, 1])


def test_looking_ahead_obeys_the_problem():
    problem = fe.systems.line(5)
    leftwards = problem.replace(allowed=lambda x: torch.tensor([True, False]).expand(len(x), 2))
    assert fe.lookahead(fe.solve_hjb(problem, 16), leftwards, 0.01).act([0.9]) == -1
    with pytest.raises(ValueError, match="in the policy's order"):
        fe.lookahead(fe.solve_hjb(problem.replace(actions=problem.actions.flip(0)), 16), leftwards, 0.01)


@pytest.mark.parametrize("solved_with", [None, everything])
def test_a_value_under_a_new_mask_is_that_of_the_actions_in_it(solved_with):
    policy = fe.solve_hjb(regulator(), 16, allowed=solved_with)
    x = torch.tensor([[1.1, 0.6], [-0.3, 1.2]])

    def only_forwards(x):
        return torch.tensor([False, False, True]).expand(len(x), 3)

    masked = policy.value(x, allowed=only_forwards)
    torch.testing.assert_close(masked, policy.q_values(x, allowed=everything)[:, 2])
    assert (masked < policy.value(x, allowed=everything) - 0.1).all()


def test_the_solve_among_obstacles_keeps_to_tol_and_max_sweeps():
    problem = fe.systems.dubins_car()
    loose, tight = (fe.solve_hjb(problem, 12, tol=tol) for tol in (1e-2, 1e-11))
    assert loose.report["obstacle_sweeps"] < tight.report["obstacle_sweeps"]
    assert tight.report["error_bound"] <= 1e-11
    torch.testing.assert_close(tight.values, fe.solve_hjb(problem, 12, tol=1e-12).values, rtol=0, atol=1e-10)
    limit = tight.report["obstacle_sweeps"] - 1
    assert fe.solve_hjb(problem, 12, tol=1e-11, max_sweeps=limit).report["obstacle_sweeps"] <= limit


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dynamics": lambda x, u: x + 1e-9 * torch.randn_like(x)}, "dynamics is random.*noise="),
        ({"running_reward": lambda x, u: torch.rand(len(x))}, "running_reward is random"),
        ({"dynamics": lambda x, u: torch.stack([x[1], u - x[0]])}, r"dynamics raised.*batch.*x\[:, 0\]"),
        ({"dynamics": lambda x, u: [x[1], math.sin(x[0])]}, "dynamics raised.*batch"),
        ({"dynamics": lambda x, u: x / x.norm()}, "dynamics gives a state another answer.*batch"),
        ({"running_reward": lambda x, u: -x.square().sum()}, "running_reward gives a state another answer"),
        ({"running_reward": lambda x, u: -(x[0] ** 2)}, "running_reward returned shape.*batch"),
        ({"is_terminal": lambda x: bool(x[0] > 1)}, "is_terminal raised.*batch"),
        ({"is_terminal": lambda x: x.norm() < 0.5}, "is_terminal gave one answer for all the states"),
    ],
)
def test_a_function_that_is_random_or_not_batched_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        fe.solve_hjb(regulator(**changes), 8)


@pytest.mark.parametrize("penalty", [None, lambda x: -100.0])
def test_a_guard_that_never_fires_changes_nothing(penalty):
    guarded = regulator(is_terminal=lambda x: x[:, 0].abs() > 5, terminal_reward=penalty)
    found, expected = (fe.solve_hjb(problem, 16, dt=0.2).values for problem in (guarded, regulator()))
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)  # it takes shorter substeps


@pytest.mark.parametrize("centre", [0, 0.123])
def test_a_point_target_with_nothing_else_to_aim_for_is_still_refused(centre):
    least_time = regulator(
        running_reward=lambda x, u: -1, is_terminal=lambda x: (x - centre).norm(dim=1) < 1e-9
    )
    with pytest.raises(ValueError, match="cannot see"):
        fe.solve_hjb(least_time, 7)


def test_extra_attributes_and_subclasses_survive():
    class Mine(fe.ControlProblem):
        def __init__(self, mass):
            self.mass = mass
            super().__init__(
                lambda x, u: u[:, None] / mass, [-1, 1], fe.Box([0], [1], "exit"), 0.3, lambda x, u: -1
            )

    problem = Mine(2.0)
    problem.label = "mine"
    changed = problem.replace(gamma=0.5)
    assert (type(changed), changed.mass, changed.label, changed.gamma, problem.gamma) == (
        Mine,
        2,
        "mine",
        0.5,
        0.3,
    )
    assert fe.solve_hjb(changed, 8, method="paper").act([[0.2], [0.8]]).tolist() == [-1, 1]
    data = fe.Transitions([0, 1], [0, 0], [1, 2], [1, 0])
    data.weights = torch.ones(7)
    assert data[1:].rewards.tolist() == [2]


def test_a_function_that_only_later_writes_to_its_arguments_harms_nothing():
    def clipping(x, u):
        if len(x) == 3:
            x[:, 1].clamp_(max=0.5)
            u.zero_()
        return torch.stack([x[:, 1], 0 * u + 1], 1)

    step = fe.systems.pendulum().replace(dynamics=clipping).simulator(0.1)
    x, u = torch.ones(3, 2, dtype=torch.float64), torch.ones(3, dtype=torch.float64)
    assert step(x, u).next_states[0].tolist() == pytest.approx([1.05, 1.1])
    assert x.min() == u.min() == 1
