"""Budgets of launches and waits on a pretend GPU, and the choice of device and kernels."""

import subprocess
import sys
from functools import cache, partial

import pytest
import torch

import torchrl_fe as fe
from torchrl_fe import kernels
from torchrl_fe.support.ranks import Ranks

pytest.importorskip("triton")
from pretend_cuda import counting, pretend_cuda

GPU = torch.device("cuda", 0)


def cost(work):
    """Once its constants are on the device."""
    work()
    with counting() as tally:
        work()
    return tally.launches.total(), tally.waits.total()


@cache
def cart_pole_log():
    return fe.collect("CartPole-v1", 1000)


@pytest.mark.parametrize(
    "system", [fe.systems.pendulum, fe.systems.double_integrator, fe.systems.dubins_car, fe.systems.inventory]
)
@pytest.mark.parametrize("record", [True, False])
def test_a_whole_traced_rollout_takes_a_few_launches(system, record, pretended):
    problem = system()
    is_a_system = isinstance(problem, fe.System)
    policy = (fe.solve_dp if is_a_system else fe.solve_hjb)(problem, 8, device=pretended)
    step = problem if is_a_system else problem.simulator(0.05)
    starts = problem.domain.sample(9, torch.Generator().manual_seed(0)).to(pretended)
    short, long = (cost(partial(fe.rollout, policy, step, starts, steps, record=record)) for steps in (2, 60))
    assert short == long
    assert long[0] <= 20


def test_a_rollout_with_calls_seldom_waits(pretended):
    policy = fe.fit_vrl(fe.Transitions([[0.0, 0]], [1.0], [0], [[0.0, 0]])).to(pretended)
    step = fe.systems.double_integrator().simulator(0.01)
    short, long = (cost(partial(fe.rollout, policy, step, [[1.0, 0.1]], steps)) for steps in (16, 48))
    assert long[1] - short[1] <= 1


@pytest.mark.parametrize(
    "system", [fe.systems.double_integrator, fe.systems.dubins_car, fe.systems.cart_pole]
)
def test_masks_and_fixed_shapes_give_the_rollouts_of_the_cpu(system, pretended):
    problem = system()
    policy = fe.solve_hjb(problem, 8)
    starts = problem.domain.sample(50, torch.Generator().manual_seed(0))
    expected = fe.rollout(policy, problem.simulator(0.1), starts, 35, problem.gamma)
    found = fe.rollout(policy.to(pretended), problem.simulator(0.1), starts, 35, problem.gamma)
    assert expected.terminated.sum() > 0
    assert found.lengths.tolist() == expected.lengths.tolist()
    torch.testing.assert_close(found.returns.cpu(), expected.returns, rtol=0, atol=1e-9)


def test_a_fault_is_still_named_when_nothing_waits_for_it(pretended):
    policy = fe.solve_hjb(fe.systems.pendulum(), 8, device=pretended)
    broken = fe.systems.pendulum().replace(running_reward=lambda x, u: 0 / (x[:, 1] - 0.12345))
    with pytest.raises(ValueError, match=r"running_reward returned nan at the state \[1.0, 0.12345\]"):
        fe.rollout(policy, broken.simulator(0.05), [[2, 1], [1, 0.12345]], 40)


def to_the_right(device, dynamics, **ends):
    """Returns from 41 starts, which all end within three steps."""
    box = fe.Box([0], [1], ends.pop("face", "wall"))
    problem = fe.ControlProblem(dynamics=dynamics, actions=[1.0], domain=box, gamma=0.6, **ends)
    policy = fe.fit_vrl(fe.Transitions([[0.0]], [1.0], [0], [[0.0]])).to(device)
    starts = torch.linspace(0.4, 0.6, 41, dtype=torch.float64)
    return starts, fe.rollout(policy, problem.simulator(0.21), starts[:, None], 3, 0.6).returns.cpu()


@pytest.mark.parametrize(
    ("edge", "ends"),
    [
        (0.71, {"is_terminal": lambda x: x[:, 0] >= 0.71}),
        (1.0, {"face": "exit"}),
    ],
)
def test_the_terminal_reward_is_asked_only_about_ends(edge, ends, device):
    def prize(x):
        assert (x >= edge).all()
        return torch.ones_like(x[:, 0])

    starts, returns = to_the_right(device, lambda x, u: u[:, None], terminal_reward=prize, **ends)
    torch.testing.assert_close(returns, 0.6 ** (edge - starts))


def test_a_flow_may_be_singular_inside_the_terminal_set(pretended):
    ends = {"is_terminal": lambda x: x[:, 0] >= 0.71, "terminal_reward": lambda x: 1}
    found, expected = (
        to_the_right(device, lambda x, u: 1 + 0.1 * (0.72 - x).sqrt(), **ends)[1]
        for device in (pretended, "cpu")
    )
    torch.testing.assert_close(found, expected)


def test_a_function_may_reuse_its_output():
    buffer = torch.empty(1000, dtype=torch.float64)
    starts, returns = to_the_right(
        "cpu",
        lambda x, u: u[:, None],
        is_terminal=lambda x: x[:, 0] >= 0.3,
        terminal_reward=lambda x: torch.mul(x[:, 0], 2, out=buffer[: len(x)]),
    )
    torch.testing.assert_close(returns, 2 * starts)


def test_acting_and_planning_from_a_log(pretended):
    data = cart_pole_log().to(pretended)
    policy = fe.fit_vrl(data, neighbours=16)
    assert cost(lambda: policy.act(data.states[0])) <= (30, 1)
    for each in (policy, fe.fit_vrl(data, neighbours=16, periods={2: 6.3})):
        assert cost(lambda each=each: each.plan(data.states[:9], 20))[1] == 1


def test_a_solve_among_obstacles(pretended):
    assert cost(lambda: fe.solve_hjb(fe.systems.dubins_car(), 20, device=pretended))[0] <= 2269


def test_an_estimate_is_small_work_for_the_cpu(pretended):
    data = cart_pole_log().to(pretended)
    with counting() as tally:
        estimate = fe.estimate_return(data, neighbours=16, steps=9)
    assert tally.launches.total() < 100
    assert estimate.returns.device == GPU
    assert estimate.mean == fe.estimate_return(cart_pole_log(), neighbours=16, steps=9).mean


def test_the_choice_for_a_small_log_is_work_for_the_cpu(pretended):
    data = cart_pole_log().to(pretended)
    with counting() as tally:
        policy = fe.fit_vrl(data)
        fe.diagnose(data)
    assert tally.launches.total() < 200
    assert policy.device == GPU
    assert (
        policy.act(data.states).tolist() == fe.fit_vrl(cart_pole_log()).act(cart_pole_log().states).tolist()
    )


STEERED = fe.systems.double_integrator().replace(actions=fe.Interval(-1, 1))
METHODS = {
    "paper": partial(fe.solve_hjb, fe.systems.double_integrator(), 12, method="paper"),
    "noise": partial(fe.solve_hjb, fe.systems.pendulum(gusts=0.3), 12),
    "refined": partial(fe.solve_hjb, fe.systems.pendulum(), 4, max_vertices=100),
    "interval": partial(fe.solve_hjb, STEERED, 12),
    "least time": partial(fe.solve_hjb, STEERED.replace(gamma=1, running_reward=lambda x, u: -1), 12),
    "horizon": partial(fe.solve_hjb, fe.systems.cart_pole(), 4, horizon=0.2),
    "replay": partial(fe.learn_ferl, fe.systems.car_on_the_hill().sample(900), 6),
}


@pytest.mark.parametrize("name", METHODS)
def test_each_method_gives_the_values_of_the_cpu(name, device):
    found, expected = METHODS[name](device=device), METHODS[name]()
    assert found.device.type == device
    torch.testing.assert_close(found.values.amax(2).cpu(), expected.values.amax(2), rtol=1e-3, atol=1e-3)


def test_what_a_log_shows_and_the_choice_of_a_policy(device):
    data = fe.systems.car_on_the_hill().sample(1500).to(device)
    policy = fe.fit_vrl(data, gamma=0.9, device=device)
    assert policy.device == fe.identify(data).sample(3, device=device).device == data.device
    assert policy.report["chosen"] == fe.fit_vrl(data.to("cpu"), gamma=0.9).report["chosen"]
    assert not fe.diagnose(data).closed_loop


def test_a_policy_on_a_gpu_is_exported_and_drawn(device, tmp_path):
    safe = fe.solve_safety(fe.systems.braking(), 8, device=device)
    data = fe.systems.car_on_the_hill().sample(300, device=device)
    for policy in (
        safe.guard(fe.solve_hjb(fe.systems.pendulum(), 32, device=device)),
        fe.fit_vrl(data, neighbours=4),
    ):
        policy.export(tmp_path / "c.onnx")
        assert policy.export(tmp_path / "c.c", max_bytes=16_000)["is_compact"]
    assert len(fe.plot_safe_set(safe, fe.check(safe, fe.systems.braking())).axes) == 1


def test_a_function_with_tensors_on_the_cpu_is_explained(pretended):
    matrix = torch.eye(2, dtype=torch.float64)
    problem = fe.systems.pendulum().replace(dynamics=lambda x, u: x @ matrix.T)
    with pytest.raises(ValueError, match=r"move its own there with \.to\(x\)"):
        fe.solve_hjb(problem, 4, device=pretended)


def test_a_noisy_simulator_and_a_learner_follow_the_device(pretended):
    step = fe.systems.pendulum(gusts=1).simulator(0.1)
    for device in ("cpu", pretended):
        assert step(torch.zeros(3, 2, device=device), [0, 0, 0]).next_states.device.type == device
    assert fe.FERL(fe.Box([0], [1], "wall"), [0], 0.9, 2, device="cuda").mesh.device == GPU


def test_triton_is_passed_over_aloud_where_it_cannot_run(caplog, monkeypatch):
    kernels._falling_back.cache_clear()
    with pretend_cuda(capability=(7, 5)):
        assert kernels.resolve_backend("auto", GPU) == "torch"
    assert "compute capability 8" in caplog.text
    with pretend_cuda():
        assert kernels.resolve_backend("auto", GPU) == "triton"
        monkeypatch.setenv("CC", "no-such-compiler")
        with pytest.raises(ValueError, match="needs a C compiler"):
            kernels.resolve_backend("triton", GPU)


@pytest.mark.parametrize(
    ("backends", "wire"),
    [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu"), ("cpu:gloo,cuda:gloo", "cpu")],
)
def test_tensors_of_the_cpu_travel_by_a_backend_that_takes_them(backends, wire, monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group: backends)
    assert Ranks()._wire(torch.zeros(1)).type == wire


def test_a_device_without_kernels_is_refused():
    with pytest.raises(ValueError, match="neither the CPU nor a CUDA GPU"):
        fe.solve_hjb(fe.systems.line(), 4).to("mps")


def test_torchs_default_device_changes_nothing(tmp_path):
    def everything():
        problem, hill = fe.systems.double_integrator(), fe.systems.car_on_the_hill()
        data = hill.sample(600)
        safe = fe.solve_safety(fe.systems.braking(), 8)
        policies = [
            fe.fit_vrl(data),
            fe.solve_hjb(problem.replace(actions=fe.Interval(-1, 1)), 12),
            fe.learn_ferl(problem, 8, 500),
            safe.guard(fe.learn_ferl(data, 4)),
        ]
        for policy in policies:
            policy.save(tmp_path / "policy")
        return [
            *(policy.act([0.1, 0.2]).item() for policy in (*policies, fe.load(tmp_path / "policy"))),
            policies[0].plan([0.1, 0.2], 3).returns.item(),
            fe.solve_dp(fe.systems.savings(3), 9).value([1, 1]).item(),
            fe.solve_dp(fe.systems.inventory()).value([1]).item(),
            fe.check(policies[1], problem, starts=[[1, 0]]).earned.item(),
            safe.filter([0.1, 0.2], 1).item(),
        ]

    with torch.device("meta"):
        found = everything()
    assert found == everything()


def test_help_loads_no_torch():
    lines = [
        "import sys, torchrl_fe.cli as cli",
        "try: cli.main(['fit', '--help'])",
        "finally: assert 'torch' not in sys.modules",
    ]
    program = "\n".join(lines)
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0
