"""An `Interval` whose ends are functions."""

import math

import pytest
import torch

import torchrl_fe as fe
from torchrl_fe.support.archives import POLICY_FILE, read_archive, write_archive

BOX = fe.Box([0], [1], "wall")
STATES = torch.linspace(-0.2, 1.2, 5001, dtype=torch.float64)[:, None]


def with_a_jump(x):
    return 0.3 + (x[:, 0] > 0.513).double()


def with_a_kink(x):
    return 0.2 + 3 * (x[:, 0] - 0.513).abs()


def greedy(actions):
    """More is always better, so the best action is the high end."""
    return fe.System(lambda x, u: (0.5 * x + 0.01 * u[:, None], u, False), actions, BOX, 0.9)


@pytest.mark.parametrize("high", [with_a_jump, with_a_kink])
def test_act_never_breaks_a_bound_even_from_a_file(high, device, tmp_path):
    policy = fe.solve_dp(greedy(fe.Interval(0, high)), 20, device=device)
    policy.save(tmp_path / "policy")
    actions = fe.load(tmp_path / "policy").act(STATES)
    torch.testing.assert_close(actions, policy.act(STATES).cpu())
    assert (actions <= high(STATES)).all()
    vertices = torch.linspace(0, 1, 21, dtype=torch.float64)[:, None]
    torch.testing.assert_close(policy.act(vertices).cpu(), high(vertices))


def test_a_cake_needs_no_minus_infinity():
    cake = fe.System(
        lambda x, u: (x - u[:, None], u.sqrt(), False), fe.Interval(0, lambda x: x[:, 0]), BOX, 0.9
    )
    policy = fe.solve_dp(cake, 400)
    assert policy.act([[0.5], [1.0]]).tolist() == pytest.approx([0.5 * 0.19, 0.19], rel=0.02)
    assert policy.value([1.0]).item() == pytest.approx(0.19**-0.5, rel=0.005)


def test_an_end_may_depend_on_the_time():
    policy = fe.solve_dp(greedy(fe.Interval(0, lambda x, t: 1 + t)), 4, horizon=3)
    assert [policy.act([0.5], t=t).item() for t in range(3)] == pytest.approx([1, 2, 3])
    assert policy.value([0.5], t=0).item() == pytest.approx(1 + 0.9 * 2 + 0.81 * 3)


def test_an_equation_keeps_each_number_within_its_own_ends():
    """A tank that can be drained at the rate x at most, and is paid for what flows out, is worth x / (1 + 0.5)."""
    actions = fe.Interval([0, 0], lambda x: torch.cat([x, 0.5 + 0 * x], 1))
    tank = fe.ControlProblem(
        lambda x, u: -u[:, :1],
        actions,
        BOX,
        discount_rate=0.5,
        running_reward=lambda x, u: u[:, 0] - u[:, 1] ** 2,
    )
    policy = fe.solve_hjb(tank, 100, dt=0.01)
    torch.testing.assert_close(policy.act([0.6]), torch.tensor([0.6, 0.0]).double(), atol=1e-3, rtol=0)
    assert policy.value([0.6]).item() == pytest.approx(0.4, rel=0.01)


def test_ends_that_cross_are_refused():
    with pytest.raises(ValueError, match="above high"):
        fe.solve_dp(greedy(fe.Interval(0.5, with_a_jump)), 20)


def test_an_end_that_cannot_be_saved_is_refused():
    with pytest.raises(ValueError, match="write it in torch"):
        fe.solve_dp(greedy(fe.Interval(0, lambda x: [1 + math.sin(each) for each in x[:, 0].tolist()])), 20)


def test_a_learner_refuses_ends_that_are_functions():
    with pytest.raises(ValueError, match="only for solve_hjb and solve_dp"):
        greedy(fe.Interval(0, with_a_jump)).sample(10)


@pytest.mark.parametrize(
    "instruction", [["system", [0], None], ["add", [0, 99], None], ["add", [0], None], ["load", [0], 7], 5]
)
def test_a_file_whose_bound_is_no_sound_graph_is_refused(instruction, tmp_path):
    path = tmp_path / "policy"
    fe.solve_dp(greedy(fe.Interval(0, with_a_kink)), 4).save(path)
    archive = read_archive(path)
    archive.contents["settings"]["action_bounds"]["instructions"][0] = instruction
    write_archive(path, POLICY_FILE, archive, version=3)
    with pytest.raises(ValueError, match="damaged"):
        fe.load(path)


def test_a_clock_that_falls_just_short_of_a_step_reads_that_steps_bound():
    policy = fe.solve_dp(greedy(fe.Interval(0, lambda x, t: 3 - t.floor())), 4, horizon=3)
    assert policy.act([0.5], t=1 - 1e-15).item() == pytest.approx(2)
    rising = fe.solve_dp(greedy(fe.Interval(0, lambda x, t: 1 + t.floor())), 4, horizon=3)
    assert rising.act([0.5], t=1 - 1e-15).item() == pytest.approx(2)
