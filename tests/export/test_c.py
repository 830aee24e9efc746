"""Exported C against `act`, under the strictest warnings and the sanitizers."""

import copy
import subprocess

import games
import numpy as np
import pytest
import torch
from compiled import STRICT, UNTOUCHED, needs, run_c
from shipped import KINDS, agree, asked, bounded, inputs_for, log, made, states_with_a_history

import torchrl_fe as fe

pytestmark = needs("cc")


@pytest.mark.parametrize("name", KINDS)
def test_it_agrees_with_act_but_for_near_ties(name, tmp_path):
    policy, path = made(name), tmp_path / "ctl.c"
    report = policy.export(path)
    inputs = inputs_for(policy)
    statuses, actions, covered = run_c(path, **inputs)
    assert not statuses.any()
    states = states_with_a_history(policy, inputs, actions)
    same = agree(actions, asked(policy.act, inputs, states))
    if policy.is_continuous:
        assert same.mean() >= 0.99
    elif not same.all():
        q = asked(policy.q_values, inputs, states)[~same]
        is_taken = (
            policy.actions.view(q.shape[1], -1) - torch.from_numpy(actions[~same])[:, None]
        ).abs().sum(2) < 1e-4
        best = q.amax(1)
        loses = best - q.where(is_taken, -torch.inf).amax(1) > 1e-4 * (1 + best.abs())
        assert loses.sum() <= 0.005 * len(same)  # where a neighbour or a face is a near tie instead
    assert (covered == policy.covers(states).numpy()).mean() >= (
        0.995 if report["covers_agreement"] == 1 else 0.95
    )


@pytest.mark.parametrize("name", ["repeats", "periodic trend", "tree", "limits", "guarded", "curved bound"])
def test_in_float64_it_agrees_everywhere(name, tmp_path):
    policy, path = made(name), tmp_path / "ctl.c"
    policy.export(path, precision="float64")
    inputs = inputs_for(policy, 500, np.float64)
    assert agree(run_c(path, **inputs)[1], asked(policy.act, inputs), 1e-9).all()


@pytest.mark.parametrize(
    "name", ["periodic trend", "tree", "version 2/clone_quadratic", "guarded log", "ruled out"]
)
def test_a_finite_state_however_far_gets_an_action(name, tmp_path):
    policy, path = made(name), tmp_path / "ctl.c"
    policy.export(path)
    states = np.random.default_rng(0).choice([-3e38, -1e20, 0, 1e-44, 1e12, 3e38], (60, policy.dimension))
    statuses, actions, _ = run_c(path, state=states)
    assert not statuses.any()
    assert (abs(actions) <= 2 * policy.actions.abs().max().item()).all()


@pytest.mark.parametrize("flags", [["-O0"], ["-O3", "-ffast-math"]])
def test_bad_input_gets_a_code_and_no_action(flags, tmp_path):
    path = tmp_path / "ctl.c"
    fe.solve_hjb(fe.systems.line(), 8, horizon=2, allowed=lambda x: (x > -1).expand(-1, 2)).export(path)
    statuses, actions, covered = run_c(
        path,
        flags=flags,
        state=[0.5, np.nan, -np.inf, 0.5, 0.5, 0.5, 0.5],
        t=[0, 0, 0, 2, -0.1, np.nan, 1],
        allowed=[[1, 0]] * 6 + [[0, 0]],
    )
    assert statuses.tolist() == [0, 2, 2, 3, 3, 3, 4]
    assert actions[:, 0].tolist() == [-1] + [UNTOUCHED] * 6
    assert covered[:3].tolist() == [True, False, False]


@pytest.mark.parametrize("name", ["version 2/voronoi_allowed", "version 2/steps_limits", "ruled out"])
def test_fast_math_loses_no_rule(name, tmp_path):
    policy, path = made(name), tmp_path / "ctl.c"
    policy.export(path)
    inputs = inputs_for(policy)
    assert agree(run_c(path, flags=["-Ofast"], **inputs)[1], asked(policy.act, inputs)).mean() >= 0.99


def test_a_history_is_kept_and_starts_again_after_bad_input(tmp_path):
    policy, path = made("version 2/clone_history"), tmp_path / "ctl.c"
    policy.export(path)
    first, second = torch.from_numpy(inputs_for(policy, 60)["state"] / 9).chunk(2)
    actions = run_c(path, state=torch.cat([first, first[:1] * np.nan, second]))[1]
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
    inputs = inputs_for(safe, 3000)
    proposed = np.random.default_rng(0).normal(size=(3000, *safe.actions.shape[1:])) / 2
    expected = safe.filter(inputs["state"], proposed, dt, inputs.get("t", 0))
    assert agree(run_c(path, "filter", **inputs, proposed=proposed)[1], expected).mean() >= 0.995


def test_the_filter_distrusts_the_whole_cell_that_holds_a_jump(tmp_path):
    """An action is worth 1 up to a vertex and -0.2 from the next, so just past the first it reads well above 0."""
    safe, path = copy.deepcopy(made("safe set")), tmp_path / "ctl.c"
    mesh = safe.free_law.mesh
    middle = mesh.states()[:, 0].unique()[12]
    safe.values[..., : len(safe.actions)] = 2.0
    safe.values[..., len(safe.actions) - 1] = torch.where(mesh.states()[:, 0] <= middle, 1.0, -0.2)
    safe.export(path, listed=True)
    states = [[middle + cells * mesh.widths[0], 0.0] for cells in (-3, 0.02)]
    expected = safe.actions[[-1, 0]].tolist()
    assert safe.filter(states, safe.actions[-1], listed=True).tolist() == expected
    assert run_c(path, "filter", state=states, proposed=[expected[0]] * 2)[1][:, 0].tolist() == expected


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


def test_a_header_and_a_source_from_different_exports_do_not_compile(tmp_path):
    made("mesh").export(tmp_path / "ctl.c")
    (tmp_path / "other").mkdir()
    fe.solve_hjb(fe.systems.pendulum().replace(gamma=0.5), [15, 12]).export(tmp_path / "other" / "ctl.c")
    (tmp_path / "other" / "ctl.h").replace(tmp_path / "ctl.h")
    done = subprocess.run(["cc", "-c", "ctl.c"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode
    assert "different exports" in done.stderr


def logged_every(period):
    return fe.fit_vrl(log(np.float64, False).replace(durations=np.full(400, period)), neighbours=2)


def cart_within_limits():
    problem = fe.systems.pendulum().replace(clearance=lambda x: 2 - x[:, 1])
    return fe.solve_hjb(problem, 12, dt=0.125)


@pytest.mark.parametrize(
    ("make", "period"),
    [
        (cart_within_limits, 0.125),
        (lambda: logged_every(0.02), 0.02),
        (lambda: made("ruled out"), 1),
        (lambda: made("safe set").guard(made("mesh"), 0.001), 0.001),
        (lambda: made("mesh"), None),
        (lambda: made("default"), None),
    ],
)
def test_the_header_gives_any_period(make, period, tmp_path):
    make().save(tmp_path / "policy")
    policy = fe.load(tmp_path / "policy")
    policy.export(tmp_path / "ctl.c")
    lines = [line.split() for line in (tmp_path / "ctl.h").read_text().splitlines() if "CTL_PERIOD" in line]
    assert [float(words[2].rstrip("f")) for words in lines] == [period] * (period is not None)
    assert policy.period == period


@pytest.mark.parametrize(
    "actions", [[1e7 - 0.4, 1e7, 1e7 + 0.4], fe.Interval(1e7 - 0.4, 1e7 + 0.4), [0, 1e7, 1e7 + 0.4]]
)
def test_actions_that_float32_would_merge_are_refused(actions, tmp_path):
    tuner = fe.System(
        lambda x, u: (x, -(u - 1e7 - x[:, 0]).abs(), False), actions, fe.Box([-1], [1], "wall"), 0.5
    )
    policy, path = fe.solve_dp(tuner, 8), tmp_path / "ctl.c"
    with pytest.raises(ValueError, match=r"too coarse.*precision='float64'"):
        policy.export(path)
    policy.export(path, precision="float64")
    assert run_c(path, state=[0.0, 1.0])[1][:, 0] - 1e7 == pytest.approx([0, 0.4], abs=1e-3)


def test_a_bound_keeps_the_digits_of_a_small_logarithm(tmp_path):
    policy = bounded(0, lambda x: 1e7 * (1e-7 * x[:, 0]).log1p() * (x[:, 0] > 0.5))
    policy.export(tmp_path / "ctl.c")
    assert run_c(tmp_path / "ctl.c", state=[0.602])[1].item() == pytest.approx(0.602, rel=1e-5)


@pytest.mark.parametrize(
    "changes", [{"rewards": 1e37}, {"rewards": 1e-45}, {"states": 1e30, "next_states": 1e30}]
)
def test_units_beyond_float32_are_refused(changes, tmp_path):
    data = log(np.float64, False)
    data = data.replace(**{name: getattr(data, name).double() * factor for name, factor in changes.items()})
    with pytest.raises(ValueError, match="cannot compute with"):
        fe.fit_vrl(data, neighbours=2).export(tmp_path / "ctl.c")


def test_names_that_would_clash_are_told_apart_or_refused(tmp_path):
    for name in ("电机", "阀门"):
        made("mesh").export(tmp_path / f"{name}.c")
    (tmp_path / "main.c").write_text("int main(void) { return 0; }\n")
    subprocess.run(["cc", "main.c", "电机.c", "阀门.c", "-lm"], cwd=tmp_path, check=True)
    with pytest.raises(ValueError, match="standard header"):
        made("mesh").export(tmp_path / "math.c")
