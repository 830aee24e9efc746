"""Exported C against `act`, under the strictest warnings and the undefined-behaviour sanitizer."""

import re
import subprocess
from functools import cache

import games
import numpy as np
import pytest
import torch
from compiled import STRICT, UNTOUCHED, needs, run_c
from shipped import POLICIES, log

import torchrl_fe as fe

pytestmark = needs("cc")
CORTEX_M4 = ["arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]


def controlled(control, steps=3000, seen=slice(None)):
    """A log of a mass on a spring under a controller."""
    random = np.random.default_rng(0)
    x, rows = random.normal(size=(steps // 30, 2)), []
    for _ in range(30):
        u = control(x)
        y = x + 0.2 * np.stack([x[:, 1], u - x[:, 0]], 1)
        rows.append((x[:, seen], u, -(x[:, 0] ** 2), y[:, seen]))
        x = y
    columns = [np.concatenate(np.stack(column, 1)) for column in zip(*rows, strict=True)]
    return fe.Transitions(*columns, episodes=np.arange(steps) // 30)


def steered_pendulum(**options):
    return fe.solve_hjb(fe.systems.pendulum().replace(actions=fe.Interval(-1, 1)), 14, **options)


def boat():
    problem = fe.ControlProblem(
        lambda x, u: torch.stack([u.cos(), u.sin()], 1),
        fe.Interval(-np.pi, np.pi),
        fe.Box([-1, -1], [1, 1.2], "wall"),
        1,
        lambda x, u: -1,
        is_terminal=lambda x: x.norm(dim=1) < 0.3,
    )
    return fe.solve_hjb(problem, 12)


def off_centre():
    problem = fe.ControlProblem(
        lambda x, u: u,
        fe.Interval([-1, -2], [1, 2]),
        fe.Box([-1, -1], [1, 1], "wall"),
        1,
        lambda x, u: -(x - 0.23).square().sum(1) - u.square().sum(1),
    )
    policy = fe.solve_hjb(problem, 9)
    assert policy.mesh.anchor is not None
    return policy


@cache
def brakes():
    return fe.solve_safety(fe.systems.braking(), 24)


KINDS = POLICIES | {
    "continuous": steered_pendulum,
    "continuous with a horizon": lambda: steered_pendulum(horizon=1),
    "angle as action": boat,
    "anchored": off_centre,
    "whole numbers": lambda: fe.solve_dp(fe.systems.inventory()),
    "ruled out": lambda: fe.solve_dp(fe.systems.savings(3), 30),
    "limits": lambda: fe.solve_dp(fe.systems.battery(), 20, horizon=6),
    "limits with a list": lambda: fe.solve_dp(
        fe.System(
            lambda x, u: (x + u[:, None], u - x[:, 0], False), [-0.2, 0, 0.3], fe.Box([0], [1], "limit"), 0.9
        ),
        17,
    ),
    "clone": lambda: fe.fit_vrl(controlled(lambda x: -np.tanh(x[:, 0] + 2 * x[:, 1]))),
    "clone of a relay": lambda: fe.fit_vrl(controlled(lambda x: np.where(x[:, 0] + x[:, 1] > 0, -1, 1))),
    "deep tree": lambda: fe.fit_vrl(fe.systems.car_on_the_hill().sample(9000), gamma=0.9, neighbours=5),
    "safe set": brakes,
    "guarded": lambda: brakes().guard(steered_pendulum(), 2 * brakes().report["dt"]),
    "guarded log": lambda: brakes().guard(POLICIES["displacement"]()),
}


@cache
def made(name):
    return KINDS[name]()


def inputs_for(policy, count=3000):
    random = np.random.default_rng(1)
    low, _, high = policy.bounds.numpy()[:, : policy.observed]
    inputs = {"state": (low + (high - low) * random.uniform(-0.1, 1.1, (count, len(low)))).astype(np.float32)}
    if policy.horizon is not None:
        inputs["t"] = random.uniform(0, 0.99 * policy.horizon, count).astype(np.float32)
    return inputs


def agree(found, expected):
    return np.isclose(found, np.reshape(np.asarray(expected, float), found.shape), rtol=1e-4, atol=1e-4).all(
        1
    )


@pytest.mark.parametrize("name", KINDS)
def test_it_agrees_with_act_but_for_near_ties(name, tmp_path):
    policy, path = made(name), tmp_path / "ctl.c"
    policy.export(path)
    inputs = inputs_for(policy)
    statuses, actions = run_c(path, **inputs)
    assert not statuses.any()
    same = agree(actions, policy.act(*inputs.values()))
    assert same.mean() >= 0.995
    if not policy.is_continuous and not same.all():
        best, second = policy.q_values(*inputs.values())[~same].topk(2).values.T
        assert ((best - second) < 1e-4 * (1 + best.abs())).all()


@pytest.mark.parametrize("name", ["repeats", "periodic trend", "tree", "limits", "guarded"])
def test_in_float64_it_agrees_everywhere(name, tmp_path):
    policy, path = made(name), tmp_path / "ctl.c"
    policy.export(path, precision="float64")
    inputs = {key: rows.astype(float) for key, rows in inputs_for(policy, 500).items()}
    assert agree(run_c(path, **inputs)[1], policy.act(*inputs.values())).all()


@pytest.mark.parametrize(
    "name", ["periodic trend", "tree", "continuous", "clone", "guarded log", "whole numbers"]
)
def test_a_finite_state_however_far_gets_an_action(name, tmp_path):
    policy, path = made(name), tmp_path / "ctl.c"
    policy.export(path)
    inputs = inputs_for(policy, 60)
    inputs["state"] = np.random.default_rng(0).choice(
        [-3e38, -1e20, 0, 1e-44, 1e12, 3e38], inputs["state"].shape
    )
    statuses, actions = run_c(path, **inputs)
    assert not statuses.any()
    assert (abs(actions) <= policy.actions.abs().max().item() + 0.1).all()


@pytest.mark.parametrize("flags", [["-O0"], ["-O3", "-ffast-math"]])
def test_bad_input_gets_a_code_and_no_action(flags, tmp_path):
    path = tmp_path / "ctl.c"
    fe.solve_hjb(fe.systems.line(), 8, horizon=2, allowed=lambda x: (x > -1).expand(-1, 2)).export(path)
    statuses, actions = run_c(
        path,
        flags=flags,
        state=[0.5, np.nan, -np.inf, 0.5, 0.5, 0.5, 0.5],
        t=[0, 0, 0, 2, -0.1, np.nan, 1],
        allowed=[[1, 0]] * 6 + [[0, 0]],
    )
    assert statuses.tolist() == [0, 2, 2, 3, 3, 3, 4]
    assert actions[:, 0].tolist() == [-1] + [UNTOUCHED] * 6


@pytest.mark.parametrize("max_bytes", [None, 8000])
def test_a_mask_is_obeyed(max_bytes, tmp_path):
    def allowed(x):
        return torch.stack([x[:, 0] > -0.5, x[:, 1] > 0, x[:, 0] < 0.5], 1)

    policy, path = fe.fit_vrl(log(np.float32, False), gamma=0.9, allowed=allowed), tmp_path / "ctl.c"
    policy.export(path, max_bytes=max_bytes)
    x = inputs_for(policy)["state"] / 2
    mask = allowed(torch.from_numpy(x))
    actions = run_c(path, state=x, allowed=mask)[1]
    assert mask[torch.from_numpy(actions) == policy.actions].all()
    assert agree(actions, policy.act(x, allowed=allowed)).mean() > (0.85 if max_bytes else 0.995)


def test_a_history_is_kept_and_starts_again_after_bad_input(tmp_path):
    data = controlled(lambda x: -np.tanh(x[:, 0] + 2 * x[:, 1]), seen=slice(1))
    policy, path = fe.fit_vrl(data, history=2), tmp_path / "ctl.c"
    policy.export(path)
    first, second = data.states[:30].float(), data.states[30:60].float()
    actions = run_c(path, remembers=True, state=torch.cat([first, first[:1] * np.nan, second]))[1]
    for found, states in ((actions[:30], first), (actions[31:], second)):
        runner = policy.runner()
        assert agree(found, [float(runner(x)) for x in states]).all()


@pytest.mark.parametrize(
    ("game", "holds"), [(games.braking, 1), (games.chauffeur, 3), (games.reach_avoid, 1)]
)
def test_the_filter_takes_a_proposal(game, holds, tmp_path):
    problem, horizon, _ = game()
    safe, path = fe.solve_safety(problem, 16, horizon), tmp_path / "ctl.c"
    dt = holds * safe.report["dt"]
    safe.export(path, dt=dt)
    inputs = inputs_for(safe)
    proposed = np.random.default_rng(0).normal(size=(3000, *safe.actions.shape[1:])) / 2
    expected = safe.filter(inputs["state"], proposed, dt, inputs.get("t", 0))
    assert agree(run_c(path, "filter", **inputs, proposed=proposed)[1], expected).mean() >= 0.995


def test_names_stay_text(tmp_path):
    names = ['a"b\\', "*/ int x; /* ??/\n#error é"]
    data = log(np.float32, False)
    fe.fit_vrl(data.replace(state_names=names), neighbours=2).export(tmp_path / "2 arms.c")
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "2 arms.h"\n'
        "int main(void) { const char *names[] = POLICY_2_ARMS_STATE_NAMES; "
        'printf("%s|%s|%d", names[0], names[1], policy_2_arms_act(NULL, NULL)); return 0; }\n'
    )
    subprocess.run(["cc", *STRICT, "main.c", "2 arms.c", "-lm"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"], capture_output=True).stdout.decode() == "|".join(
        [*names, "1"]
    )


def test_a_users_header_is_not_overwritten(tmp_path):
    (tmp_path / "ctl.h").write_text("/* mine */")
    with pytest.raises(ValueError, match=r"will not overwrite .*ctl\.h"):
        made("mesh").export(tmp_path / "ctl.c")
    assert [path.name for path in tmp_path.iterdir()] == ["ctl.h"]


def flash_and_stack(path, compiler, level):
    """The stack is that of all its functions at once, which no chain of calls exceeds."""
    subprocess.run([*compiler, *STRICT, level, "-fstack-usage", "-c", path.name], cwd=path.parent, check=True)
    sizes = subprocess.run(["size", path.with_suffix(".o")], capture_output=True, text=True, check=True)
    text, data, zeroed = map(int, sizes.stdout.splitlines()[1].split()[:3])
    assert data == zeroed == 0
    return text, sum(map(int, re.findall(r"\t(\d+)\t", path.with_suffix(".su").read_text())))


@needs(CORTEX_M4[0])
@pytest.mark.parametrize("name", ["tree", "limits", "clone", "periodic trend", "guarded"])
def test_it_keeps_to_its_stated_stack_and_flash_on_a_cortex_m4(name, tmp_path):
    report = made(name).export(tmp_path / "ctl.c")
    for level in ("-O0", "-O2", "-Os"):
        flash, stack = flash_and_stack(tmp_path / "ctl.c", CORTEX_M4, level)
        assert stack <= report["stack_bytes"]
    assert flash <= report["table_bytes"] + 4096


@needs(CORTEX_M4[0])
def test_the_pendulum_fits_in_32_kb_within_1_percent_of_its_return(tmp_path):
    problem, path = fe.systems.pendulum(), tmp_path / "swing.c"
    policy = fe.solve_hjb(problem, 128)
    report = policy.export(
        path, max_bytes=32_000, score=lambda each: fe.check(each, problem.replace(starts=None)).earned.mean()
    )
    assert report["is_compact"]
    assert report["score"] != report["full_score"]
    assert report["score"] == pytest.approx(report["full_score"], rel=0.01)
    for level in ("-O2", "-Os"):
        assert 30_000 < flash_and_stack(path, CORTEX_M4, level)[0] <= 32_000
    x = problem.domain.sample(20_000, torch.Generator().manual_seed(5))
    assert agree(run_c(path, state=x)[1], policy.act(x)).mean() == pytest.approx(
        report["agreement"], abs=0.003
    )
    assert report["agreement"] > 0.99


@pytest.mark.parametrize(
    ("name", "max_bytes"),
    [
        ("continuous with a horizon", 4000),
        ("angle as action", 2000),
        ("paper", 3000),
        ("clone", 2000),
        ("guarded log", 16_000),
    ],
)
def test_the_compact_table_that_is_scored_is_the_one_in_c(name, max_bytes, tmp_path):
    policy, path, scored = made(name), tmp_path / "ctl.c", []
    report = policy.export(path, max_bytes=max_bytes, score=lambda each: scored.append(each) or 0)
    assert report["is_compact"]
    assert report["table_bytes"] < max_bytes
    inputs = inputs_for(policy)
    assert agree(run_c(path, **inputs)[1], scored[1].act(*inputs.values())).mean() > 0.995
    assert not torch.equal(scored[1].act(*inputs.values()), scored[0].act(*inputs.values()))


@pytest.mark.parametrize(
    ("name", "file", "options", "message"),
    [
        ("mesh", "c.c", {"max_bytes": 100}, "needs at least"),
        ("mesh", "c.onnx", {"max_bytes": 9999}, "applies only to C"),
        ("mesh", "c.c", {"score": len}, "applies only with max_bytes"),
        ("limits", "c.c", {"max_bytes": 3000}, "would not keep its hard limits"),
        ("guarded", "c.c", {"max_bytes": 5000}, "safety filter is never approximated"),
    ],
)
def test_a_budget_that_cannot_be_met_is_refused(name, file, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        made(name).export(tmp_path / file, **options)
    assert not list(tmp_path.iterdir())
