"""Each kind of controller and of plant in the one closed loop, against closed forms and plain loops."""

import dataclasses
import math

import numpy as np
import pytest
import torch

import torchrl_fe as fe

STARTS = torch.linspace(-1, 1, 7, dtype=torch.float64)[:, None]
BOX = fe.Box([-9], [9], "wall")


def integrator(**changes):
    """dx/dt = u, at the cost x^2."""
    options = {"running_reward": lambda x, u: -(x[:, 0] ** 2), "gamma": 1} | changes
    return fe.ControlProblem(lambda x, u: u[:, None], fe.Interval(-9, 9), BOX, **options)


def adder(**options):
    return fe.System(lambda x, u: (x + u[:, None], -(x[:, 0] ** 2), False), [-1.0, 1.0], BOX, 0.5, **options)


def cost_of_halving(starts, steps):
    """Under u = -x, held for 0.5, each step costs 7/24 of its first x^2."""
    return -7 / 24 * starts[:, 0] ** 2 * (1 - 0.25**steps) / 0.75


def expit(x):
    import scipy.special

    return torch.from_numpy(scipy.special.expit(x.cpu().numpy())).to(x)


class ProportionalIntegral:
    def __init__(self):
        self.total = 0.0
        self.batches = []

    def act(self, x):
        self.batches.append(len(x))
        self.total = self.total + x[:, 0]
        return -0.5 * x[:, 0] - 0.1 * self.total


@pytest.mark.parametrize("law", [lambda x: -x[:, 0], lambda x: -x.cpu().numpy()[:, 0]])
def test_a_function_is_a_compiled_controller(law, device):
    run = fe.rollout(law, integrator().simulator(0.5), STARTS.to(device), 6)
    assert run.untraced == {}
    torch.testing.assert_close(run.states.cpu()[..., 0], STARTS * 0.5 ** torch.arange(7.0).double())
    torch.testing.assert_close(run.returns.cpu(), cost_of_halving(STARTS, 6))


def test_a_function_gets_the_time_and_a_network_its_own_type():
    run = fe.rollout(lambda x, t: t, integrator().simulator(0.5), [0.0], 4)
    assert run.actions.tolist() == [0, 0.5, 1, 1.5]
    network = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False), torch.nn.Flatten(0))
    torch.nn.init.constant_(network[0].weight, -1)
    run = fe.rollout(network, integrator().simulator(0.5), STARTS, 6)
    torch.testing.assert_close(run.returns, cost_of_halving(STARTS, 6), rtol=1e-6, atol=0)


def test_an_object_keeps_its_state_and_acts_once_a_step_on_the_whole_batch(device):
    controller = ProportionalIntegral()
    run = fe.rollout(controller, adder(), STARTS.to(device), 5)
    assert controller.batches == [7] * 5
    x, by_hand = STARTS, ProportionalIntegral()
    for _ in range(5):
        x = x + by_hand.act(x)[:, None]
    torch.testing.assert_close(run.final_states.cpu(), x)


def test_a_bare_step_is_called_once_a_step_on_the_whole_batch():
    batches = []

    def step(x, u):
        batches.append(len(x))
        return x + u[:, None], 1, x[:, 0] > 0.5

    run = fe.rollout(lambda x: 0.01, step, STARTS, 4)
    assert batches == [7] * 4
    assert run.lengths.tolist() == [4, 4, 4, 4, 4, 1, 1]


@dataclasses.dataclass(slots=True)
class SlottedClock:
    now: int = 0


def functions_with_state():
    counter = {"calls": 0}
    generator = np.random.default_rng(0)

    def late_gust(x):
        counter["calls"] += 1
        return x[:, 0] + (counter["calls"] > 500)

    schedule = iter([0.0] * 500)
    hidden = {"demands": [0.0] * 5000, "clock": SlottedClock()}

    def by_the_clock(x):
        hidden["clock"].now += 1
        return x[:, 0] + hidden["demands"][hidden["clock"].now]

    return [
        ProportionalIntegral().act,
        late_gust,
        lambda x: generator.normal(size=len(x)),
        lambda x: next(schedule),
        by_the_clock,
    ]


@pytest.mark.parametrize("number", range(5))
def test_a_bare_function_that_shows_state_is_refused(number):
    with pytest.raises(ValueError, match=r"must be pure.*object with an act"):
        fe.rollout(functions_with_state()[number], adder(), STARTS, 3)


def test_actions_are_taken_in_open_loop(device):
    actions = torch.rand(7, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    run = fe.rollout(actions, adder(), STARTS.to(device), gamma=0.5)
    states = torch.cat([STARTS, STARTS + actions.cumsum(1)], 1)
    torch.testing.assert_close(run.states.cpu()[..., 0], states)
    torch.testing.assert_close(run.returns.cpu(), -(states[:, :-1] ** 2) @ 0.5 ** torch.arange(5.0).double())
    shared = fe.rollout([1, -1, 1], adder(), STARTS.to(device), 2)
    torch.testing.assert_close(shared.final_states.cpu(), STARTS)


def test_vectors_of_actions_in_open_loop():
    plane = fe.System(lambda x, u: (x + u, 0, False), [[1.0, 0]], fe.Box([-9, -9], [9, 9], "wall"), 1)
    actions = torch.arange(12.0).view(2, 3, 2) / 4
    torch.testing.assert_close(
        fe.rollout(actions, plane, torch.zeros(2, 2)).final_states.float(), actions.sum(1)
    )


@pytest.mark.parametrize(
    ("actions", "message"),
    [(torch.ones(3, 5), r"shape \[3, 5\]"), (torch.ones(7, 2), "steps = 4"), ([1, math.nan, 1, 1], "nan")],
)
def test_unfit_actions_are_refused(actions, message):
    with pytest.raises(ValueError, match=message):
        fe.rollout(actions, adder(), STARTS, 4)


def test_without_a_record_the_results_are_the_same_and_any_length_fits(device):
    problem = fe.systems.dubins_car()
    policy = fe.solve_hjb(problem, 8, device=device)
    starts = problem.domain.sample(40, torch.Generator().manual_seed(0))
    kept, bare = (
        fe.rollout(policy, problem.simulator(0.2), starts, 9, 0.9, record=each) for each in (True, False)
    )
    assert bare.states is bare.actions is bare.rewards is None
    assert 0 < kept.terminated.sum() < 40
    for name in ("returns", "lengths", "terminated", "final_states"):
        assert torch.equal(getattr(bare, name), getattr(kept, name))
    assert torch.equal(kept.final_states, kept.states[:, -1])
    ending = integrator(is_terminal=lambda x: x[:, 0] > 2).simulator(0.5)
    assert fe.rollout(lambda x: 1.5, ending, STARTS, 10**12, record=False).terminated.all()
    with pytest.raises(ValueError, match="record=False"):
        fe.rollout(lambda x: 1.5, ending, STARTS, 10**12)


def test_a_function_that_cannot_be_traced_gives_the_same_answers_and_is_named(device):
    def problem(squash):
        return fe.ControlProblem(
            lambda x, u: u[:, None] * squash(x),
            [-1.0, 1.0],
            BOX,
            0.8,
            running_reward=lambda x, u: -(x[:, 0] ** 2),
            is_terminal=lambda x: squash(x[:, 0]) > 0.75,
        )

    traced, called = (problem(squash) for squash in (torch.sigmoid, expit))
    policies = [fe.solve_hjb(each, 30, device=device) for each in (traced, called)]
    assert policies[0].report["untraced"] == {}
    assert policies[1].report["untraced"].keys() == {"dynamics", "is_terminal"}
    torch.testing.assert_close(policies[0].values, policies[1].values)
    runs = [fe.rollout(lambda x: 1.0, each.simulator(0.3), STARTS.to(device), 9) for each in (traced, called)]
    assert runs[1].untraced.keys() == {"dynamics", "is_terminal"}
    assert 0 < runs[0].terminated.sum() < 7
    torch.testing.assert_close(runs[0].states, runs[1].states, rtol=0, atol=1e-11)


def test_a_changed_closure_is_seen_by_the_next_call():
    gain = [-1.0]
    weight = torch.ones((), dtype=torch.float64)
    step = integrator(running_reward=lambda x, u: -weight * x[:, 0] ** 2).simulator(0.5)

    def returns():
        return fe.rollout(lambda x: gain[0] * x[:, 0], step, STARTS, 6).returns

    torch.testing.assert_close(returns(), cost_of_halving(STARTS, 6))
    weight.mul_(3)
    torch.testing.assert_close(returns(), 3 * cost_of_halving(STARTS, 6))
    gain[0] = 0.0
    torch.testing.assert_close(returns(), -9 * STARTS[:, 0] ** 2)


def test_a_fault_far_from_the_starts_is_the_functions_own():
    gains = torch.ones(3, dtype=torch.float64)
    with pytest.raises(ValueError, match="IndexError"):
        fe.rollout(lambda x: gains[x[:, 0].long()], adder(), [0.0], 9)


def test_a_policy_and_a_filter_may_be_used_inside_a_function():
    problem = fe.systems.pendulum()
    policy = fe.solve_hjb(problem, 16)
    starts = problem.domain.sample(20, torch.Generator().manual_seed(0))
    direct, inside = (
        fe.rollout(each, problem.simulator(0.05), starts, 20) for each in (policy, lambda x: policy.act(x))
    )
    assert inside.untraced == {}
    assert torch.equal(direct.actions, inside.actions)
    braking = fe.systems.braking()
    safe = fe.solve_safety(braking, 16)
    starts = braking.domain.sample(20, torch.Generator().manual_seed(0))
    run = fe.rollout(
        lambda x: safe.filter(x, torch.ones_like(x[:, 0])), lambda x, u: (x, 0, False), starts, 1
    )
    assert torch.equal(run.actions[:, 0], safe.filter(starts, torch.ones(20).double()))


@pytest.mark.parametrize(
    "make", [fe.systems.dubins_car, fe.systems.cart_pole, lambda: fe.systems.pendulum(1, 0.3)]
)
def test_the_compiled_loop_gives_what_eager_torch_does(make):
    problem = make()
    policy = fe.solve_hjb(problem, 6)
    starts = problem.domain.sample(30, torch.Generator().manual_seed(0))
    compiled = fe.rollout(policy, problem.simulator(0.1), starts, 6, 0.9)
    policy.backend = "torch"
    eager = fe.rollout(policy, problem.simulator(0.1), starts, 6, 0.9)
    torch.testing.assert_close(compiled.states, eager.states, rtol=0, atol=1e-10)
    torch.testing.assert_close(compiled.returns, eager.returns, rtol=0, atol=1e-10)


def test_shocks_are_independent_between_rows_and_steps_and_follow_the_seed(threads):
    shocks = fe.Shocks([0.0, 1.0], [0.75, 0.25])
    coin = fe.System(lambda x, u, w: (x, w, False), [0.0], BOX, 1, shocks=shocks)

    def draws(seed):
        return fe.rollout(lambda x: 0, coin, torch.zeros(20_000, 1), 16, seed=seed).rewards

    first = draws(0)
    assert first.mean() == pytest.approx(0.25, abs=0.004)
    assert first.sum(1).var() == pytest.approx(16 * 3 / 16, rel=0.04)
    assert (first[1:] * first[:-1]).mean() == pytest.approx(1 / 16, abs=0.003)
    assert (first * draws(1)).mean() == pytest.approx(1 / 16, abs=0.003)
    threads(2)
    assert torch.equal(first, draws(0))


def test_check_takes_a_function_which_promises_nothing(tmp_path):
    result = fe.check(lambda x: -x[:, 0], integrator(), starts=STARTS, dt=0.5, horizon=3)
    torch.testing.assert_close(result.earned, cost_of_halving(STARTS, 6))
    assert result.promised.isnan().all()
    assert "promises" not in str(result)
    assert len(fe.plot_check(result).axes[0].lines[0].get_xdata()) == 7
    for_ever = fe.check(lambda x: -0.5 * x[:, 0], adder(), starts=STARTS)
    torch.testing.assert_close(for_ever.earned, -(STARTS[:, 0] ** 2) / (1 - 0.5 * 0.25))


def test_evaluate_takes_a_function():
    gymnasium = pytest.importorskip("gymnasium")

    def law(x):
        return (x[:, 2] + 0.02 * x[:, 3] > 0).long()

    env = gymnasium.make("CartPole-v1")
    lengths = []
    for seed in range(3):
        x, _ = env.reset(seed=seed)
        lengths.append(0)
        is_over = False
        while not is_over:
            x, _, ended, cut, _ = env.step(int(law(torch.tensor(x)[None])))
            lengths[-1] += 1
            is_over = ended or cut
    assert fe.evaluate(law, "CartPole-v1", 3).returns.tolist() == lengths
    with pytest.raises(ValueError, match="not in the environment's action space"):
        fe.evaluate(lambda x: 0.5, "CartPole-v1", 3)
    with pytest.raises(ValueError, match="from one episode to the next"):
        fe.evaluate(ProportionalIntegral(), "CartPole-v1", 3)


def test_a_wall_that_holds_a_system_is_reported():
    battery = fe.System(lambda x, u: (x - u[:, None], u, False), [0.0, 1.0], fe.Box([0], [5], "wall"), 0.95)
    assert fe.check(fe.solve_dp(battery, 5), battery, starts=[[0.0]]).on_a_wall.tolist() == [1]
    assert fe.check(lambda x: 1, battery, starts=[[3.0]], horizon=10).on_a_wall.tolist() == [0.7]


def test_a_wall_that_holds_a_noisy_state_is_reported():
    def held_by_a_wall(drift):
        problem = fe.ControlProblem(
            lambda x, u: drift * x,
            [0.0],
            fe.Box([-1], [1], "wall"),
            0.5,
            lambda x, u: 1,
            noise=lambda x, u: 0.3 + 0 * x[..., None],
        )
        return fe.check(lambda x: 0, problem, starts=[[0.3]], dt=0.05, horizon=5).on_a_wall.item()

    assert held_by_a_wall(1.5) > 0.5
    assert held_by_a_wall(-3) == 0


def test_the_survey_of_many_actions_and_disturbances_is_of_bounded_size():
    sizes = []

    def dynamics(x, u, d):
        sizes.append(len(x))
        return u + d

    corners = fe.points_in_box([-1] * 4, [1] * 4)
    box = fe.Box([-1] * 4, [1] * 4, "wall")
    problem = fe.ControlProblem(dynamics, corners, box, 0.5, lambda x, u: 1, disturbances=corners / 4)
    problem.simulator(0.01)(torch.zeros(1, 4), torch.zeros(1, 4))
    assert 1000 < max(sizes) <= 1 << 16


@pytest.mark.parametrize("actions", [[-1, 0, 1], fe.Interval(-1, 1)])
def test_one_state_gets_the_action_that_it_gets_in_a_batch(actions):
    problem = fe.systems.pendulum().replace(actions=actions)
    policy = fe.solve_hjb(problem, 12, horizon=1.0)
    states = 1.5 * problem.domain.sample(30, torch.Generator().manual_seed(0)).float()
    expected = policy.act(states, 0.3)
    for convert in (torch.Tensor.clone, torch.Tensor.numpy, torch.Tensor.tolist):
        found = torch.stack([policy.act(convert(state), 0.3) for state in states])
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert policy.act(states[:1]).shape == (1,)
    for state, t, message in (
        ([0, math.inf], 0, "finite"),
        ([0, 0], 1, "horizon"),
        ([0, 0], math.nan, "finite"),
    ):
        with pytest.raises(ValueError, match=message):
            policy.act(state, t)


def test_a_network_that_calls_its_activation_act_is_still_a_function():
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.act = torch.nn.Tanh()

        def forward(self, x, t=0.0):
            return t - self.act(x[:, 0])

    run = fe.rollout(Network(), adder(), STARTS, 2)
    torch.testing.assert_close(run.actions, torch.arange(2) - run.states[:, :2, 0].tanh())


def test_a_table_of_scipys_is_called():
    import scipy.interpolate

    table = scipy.interpolate.RegularGridInterpolator([[-9, 9]], np.array([9.0, -9.0]))
    run = fe.rollout(lambda x: table(x.numpy()), integrator().simulator(0.5), STARTS, 6)
    torch.testing.assert_close(run.returns, cost_of_halving(STARTS, 6))


def test_a_row_that_the_trace_excludes_is_answered_in_a_run_that_cannot_be_repeated():
    def law(x):
        return torch.where(x[:, 0] > 0, (10 / x[:, 0]).long(), 0)

    run = fe.rollout(law, lambda x, u: (x - 1, u, False), [[2.0], [1.0]], 3)
    assert run.actions.tolist() == [[5, 10, 0], [10, 0, 0]]


def test_empty_and_unbatched_starts():
    for step in (adder(), integrator().simulator(0.5)):
        assert fe.rollout(lambda x: x[:, 0], step, torch.zeros(0, 1), 3).states.shape == (0, 4, 1)
    for actions in ([1, 2], [[1, 2]], [[[1], [2]]], [[1], [2]]):
        assert fe.rollout(actions, adder(), [0.0]).final_states.tolist() == [3]


def test_check_follows_a_function_until_the_discount_is_spent():
    box = fe.Box([0], [1000], "wall")

    def checked(gamma):
        late = fe.System(lambda x, u: (x + 1, 1 + 99 * (x[:, 0] >= 200), False), [0.0], box, gamma)
        return fe.check(lambda x: 0, late, starts=[[0.0]])

    assert checked(0.99).earned.item() == pytest.approx(100 + 9900 * 0.99**200)
    assert checked(0.9999).unfinished.all()


def test_a_wall_that_holds_a_switch_or_a_jump_is_reported():
    for modes in ({"switch": lambda x, u: (x - 1, 1)}, {"jumps": lambda x, u: (x - 1, 50)}):
        problem = integrator(**modes)
        assert fe.check(lambda x: 0, problem, starts=[[-9.0]], dt=0.5, horizon=2).on_a_wall.item() == 1


def test_substeps_follow_a_changed_parameter():
    rate = [0.1]
    step = fe.ControlProblem(lambda x, u: -rate[0] * x, [0.0], BOX, 1, lambda x, u: 0).simulator(0.1)
    fe.rollout([0], step, [1.0])
    rate[0] = 50.0
    assert fe.rollout([0], step, [1.0]).final_states.item() == pytest.approx(math.exp(-5), rel=1e-4)


def test_a_policy_of_many_axes_is_traced():
    problem = fe.systems.pendulum(3)
    assert not fe.rollout(fe.solve_hjb(problem, 2), problem.simulator(0.1), [[0.1] * 6], 2).untraced
