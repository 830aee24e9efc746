import copy
import math
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from shipped import KINDS, agree, asked, inputs_for, made

import torchrl_fe as fe


@pytest.mark.parametrize("name", KINDS)
def test_onnx_runtime_gives_the_same_answers(name, tmp_path):
    policy, path, random = copy.deepcopy(made(name)), tmp_path / "controller.onnx", np.random.default_rng(2)
    policy.export(path)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    for count in (1, 400):
        inputs = inputs_for(policy, count)
        states = torch.from_numpy(inputs["state"])
        if policy.memory is not None:
            inputs["memory"] = random.normal(size=(count, policy.memory.size)).astype(np.float32)
            states = policy.memory.state(states, torch.from_numpy(inputs["memory"]))
        actions = asked(policy.act, inputs, states)
        if isinstance(policy, fe.SafeSet):
            inputs["proposed"] = random.normal(size=actions.shape).astype(np.float32)
            actions = policy.filter(states, inputs["proposed"], t=inputs.get("t", 0))
            # Where the time does not matter, the export holds only the layer that looks furthest ahead.
            policy._remember(policy.filter_for(None).law)
        found = dict(
            zip((each.name for each in session.get_outputs()), session.run(None, inputs), strict=True)
        )
        assert found["valid"].all()
        assert found["covers"].tolist() == policy.covers(states).tolist()
        q = asked(policy.q_values, inputs, states).numpy()
        np.testing.assert_allclose(found["q_values"], q, rtol=1e-9, atol=1e-9)
        np.testing.assert_allclose(found["value"], asked(policy.value, inputs, states), rtol=1e-9, atol=1e-9)
        is_a_near_tie = np.diff(np.sort(q.clip(-1e9))[:, -2:])[:, 0] < 1e-10
        assert (
            agree(found["action"], actions, 1e-6) | is_a_near_tie & (np.ptp(q.clip(-1e9), axis=1) > 0)
        ).all()
        assert (found["action"].dtype, found["action"].shape) == (actions.numpy().dtype, actions.shape)
        if policy.memory is not None:
            given = (torch.from_numpy(each) for each in (inputs["state"], found["action"], inputs["memory"]))
            assert agree(found["next_memory"], policy.memory.after(*given)).all()


@pytest.mark.parametrize("runtime", [onnxruntime.InferenceSession, ReferenceEvaluator])
@pytest.mark.parametrize(("name", "blank"), [("mesh with a horizon", math.nan), ("paper", -(2**31))])
def test_bad_rows_are_marked_and_get_no_action(runtime, name, blank, tmp_path):
    policy = made(name)
    policy.export(tmp_path / "c.onnx")
    x, t = np.full((7, policy.dimension), 0.25, np.float32), np.float32([1, 0, 0, 0, 3, -1, math.nan])
    x[1:4, -1] = math.nan, math.inf, -math.inf
    with np.errstate(all="ignore"):
        actions, values, q, valid, covered = runtime(str(tmp_path / "c.onnx")).run(None, {"state": x, "t": t})
    assert valid.tolist() == [True] + [False] * 6
    np.testing.assert_array_equal(actions, [policy.act(x[0], 1)] + [blank] * 6)
    assert not covered[1:].any()
    assert np.isnan(values[1:]).all()
    assert np.isnan(q[1:]).all()


@pytest.mark.parametrize("from_a_log", [False, True])
def test_states_far_from_zero_are_refused_in_float32_and_agree_in_float64(from_a_log, tmp_path):
    centre = 5e6
    box = fe.Box([centre - 1], [centre + 1], "wall")
    problem = fe.ControlProblem(lambda x, u: u[:, None], [-1, 1], box, 0.5, lambda x, u: (9 * x[:, 0]).sin())
    data = fe.System(problem.simulator(0.05), [-1, 1], box, 0.5).sample(500)
    policy = fe.fit_vrl(data, gamma=0.5) if from_a_log else fe.solve_hjb(problem, 64)
    with pytest.raises(ValueError, match=r"too coarse for state variable 0.*precision='float64'"):
        policy.export(tmp_path / "c.onnx")
    policy.export(tmp_path / "c.onnx", precision="float64")
    x = np.random.default_rng(0).uniform(centre - 0.9, centre + 0.9, (500, 1))
    actions = onnxruntime.InferenceSession(tmp_path / "c.onnx").run(["action"], {"state": x})[0]
    np.testing.assert_array_equal(actions, policy.act(x))


def test_the_file_needs_no_torch(tmp_path):
    fe.solve_hjb(fe.systems.line(1), 8).export(tmp_path / "c.onnx")
    code = (
        "import sys; sys.modules['torch'] = None; import onnxruntime as rt;"
        "print(rt.InferenceSession('c.onnx').run(None, {'state': [[0.25], [0.75]]})[0].tolist())"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == "[-1.0, 1.0]", done.stderr


def test_the_horizon_is_too_late_even_where_float32_rounds_it_down(tmp_path):
    fe.solve_hjb(fe.systems.line(), 4, horizon=0.7).export(tmp_path / "c.onnx")
    inputs = {"state": np.zeros((2, 1), np.float32), "t": np.array([0.6999, 0.7], np.float32)}
    assert onnxruntime.InferenceSession(tmp_path / "c.onnx").run(["valid"], inputs)[0].tolist() == [
        True,
        False,
    ]


def test_equal_values_go_to_the_first_action_in_any_batch(tmp_path):
    box = fe.Box([0, 0, 0], [1, 1, 1], "wall")
    policy = fe.solve_dp(
        fe.System(lambda x, u: (0.5 * x, (3 * x).sin().sum(1), False), range(7), box, 0.9), 5
    )
    policy.export(tmp_path / "c.onnx")
    inputs = {"state": inputs_for(policy, 501)["state"]}
    assert not onnxruntime.InferenceSession(tmp_path / "c.onnx").run(["action"], inputs)[0].any()
