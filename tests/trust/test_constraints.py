import itertools
import math

import numpy as np
import pytest
import torch

import torchrl_fe as fe

both_methods = pytest.mark.parametrize("method", ["paper", "default"])


def only_the_first(x):
    return torch.tensor([True, False], device=x.device).expand(len(x), 2)


@both_methods
def test_a_forbidden_reward_is_neither_planned_for_nor_taken(device, method, tmp_path):
    data = fe.Transitions([0, 0], [0, 1], [1, 10], [0, 0], device=device)
    policy = fe.fit_vrl(data, gamma=0.5, method=method, allowed=only_the_first)
    policy.save(tmp_path / "p")
    for each in (policy, fe.load(tmp_path / "p")):
        assert each.value([0], allowed=only_the_first).item() == pytest.approx(2)
        assert each.q_values([0], allowed=only_the_first)[1] == -math.inf
        assert each.plan([0], 3, allowed=only_the_first).actions.tolist() == [0] * 3
        for use in (each.act, each.value, each.predict, lambda x, p=each: fe.rollout(p, None, x, 1)):
            with pytest.raises(ValueError, match="allowed="):
                use([0.0])
    assert fe.load(tmp_path / "p", allowed=only_the_first).act([0]) == 0


@pytest.mark.parametrize("seed", range(10))
def test_plans_are_the_best_of_the_sequences_that_obey(seed):
    random = np.random.default_rng(seed)
    moves, rewards, mask = (
        random.integers(5, size=(5, 3)),
        random.integers(-3, 4, (5, 3)),
        random.random((5, 3)) < 0.55,
    )
    data = fe.Transitions(np.repeat(range(5), 3), np.tile(range(3), 5), rewards.ravel(), moves.ravel())

    def allowed(x):
        return mask[x[:, 0].long().numpy()]

    def earned(state, sequence):
        total = 0
        for action in sequence:
            total, state = (
                total + rewards[state, action] if mask[state, action] else -math.inf,
                moves[state, action],
            )
        return total

    policy = fe.fit_vrl(data, horizon=4, method="paper", allowed=allowed).obeying(allowed)
    for start in range(5):
        best = max(earned(start, sequence) for sequence in itertools.product(range(3), repeat=4))
        if best > -math.inf:
            assert earned(start, policy.plan([start]).actions.tolist()) == best
        else:
            with pytest.raises(ValueError, match="no action is allowed at the state"):
                policy.plan([start])


def test_the_support_rule_gives_way():
    x = np.linspace(0, 1, 60)
    policy = fe.fit_vrl(fe.Transitions(x, x < 0.5, x, x, [True] * 60), neighbours=3)
    assert policy.q_values([0.0])[0] == -math.inf
    assert policy.q_values([0.0], allowed=only_the_first)[0] > -math.inf


def no_going_right_in_the_middle(x):
    return torch.stack([x[:, 0] > -1, (x[:, 0] - 0.5).abs() > 0.02], 1)


@both_methods
@pytest.mark.parametrize("horizon", [None, 2])
def test_a_long_step_does_not_pass_through_a_constraint(method, horizon):
    problem, allowed = fe.systems.line(5), no_going_right_in_the_middle
    policy = fe.solve_hjb(problem, 100, method=method, horizon=horizon, allowed=allowed).obeying(allowed)
    assert policy.value([[0.3], [0.7]]).tolist() == pytest.approx([0.3**0.3, 5 * 0.3**0.3], abs=0.01)
    assert policy.act([[0.3], [0.51], [0.7]]).tolist() == [-1, -1, 1]
    ahead = fe.lookahead(policy, problem, 0.01)
    assert fe.rollout(ahead, problem.simulator(0.01), [0.45], 100).returns == 1


def test_a_state_with_no_allowed_action_is_reported_and_avoided():
    def allowed(x):
        return ((x - 0.7).abs() > 0.03).expand(-1, 2)

    policy = fe.solve_hjb(fe.systems.line(5).replace(allowed=allowed), 50).obeying(allowed)
    assert policy.report["dead_ends"] == 3
    assert (policy.act([0.5]), policy.value([0.7])) == (-1, -math.inf)
    with pytest.raises(ValueError, match=r"no action is allowed at the state \[0.7\]"):
        policy.act([0.7])


@pytest.mark.parametrize("options", [{}, {"horizon": 2}, {"max_vertices": 80}])
def test_no_state_is_called_feasible_where_dead_ends_are_only_penalised(options, tmp_path):
    def allowed(x):
        return ((x - 0.7).abs() > 0.03).expand(-1, 2)

    policy = fe.solve_hjb(fe.systems.line(5), 50, allowed=allowed, **options)
    policy.save(tmp_path / "policy.safetensors")
    for each in policy, fe.load(tmp_path / "policy.safetensors", allowed=allowed):
        with pytest.raises(ValueError, match="state that limit as the problem's clearance"):
            each.is_feasible([0.7])
    free_of_them = fe.solve_hjb(fe.systems.line(5), 50, allowed=no_going_right_in_the_middle, **options)
    assert free_of_them.is_feasible([0.5])


@pytest.mark.parametrize("from_a_log", [True, False])
def test_an_exported_policy_asks_for_the_mask(from_a_log, tmp_path):
    import onnxruntime

    allowed, x = no_going_right_in_the_middle, torch.linspace(0, 1, 301)[:, None]
    data = fe.Transitions(x, x[:, 0] > 0.4, x[:, 0], x.flip(0))
    policy = (
        fe.fit_vrl(data, neighbours=16, allowed=allowed)
        if from_a_log
        else fe.solve_hjb(fe.systems.line(5), 50, allowed=allowed)
    )
    policy.export(tmp_path / "c.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "c.onnx")
    _, values, q, _, _ = session.run(None, {"state": x.numpy(), "allowed": allowed(x).numpy()})
    assert not session.run(["valid"], {"state": [[0.5]], "allowed": [[False, False]]})[0]
    np.testing.assert_allclose(q, policy.q_values(x, allowed=allowed), atol=1e-9)
    np.testing.assert_allclose(values, policy.value(x, allowed=allowed), atol=1e-9)


def test_a_constraint_that_a_file_would_lose_is_not_saved(tmp_path):
    policy = fe.solve_hjb(fe.systems.line(), 8).obeying(only_the_first)
    for write in (policy.save, policy.export):
        with pytest.raises(ValueError, match="make the policy with allowed="):
            write(tmp_path / "file")
