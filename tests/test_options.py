"""Every option of every entry point changes the result or is refused. A new option fails here until it has a case."""

import dataclasses
import inspect
import math
from functools import cache

import numpy as np
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import torchrl_fe as fe


class Refused:
    """A value that must raise an error which names the option."""

    def __init__(self, value):
        self.value = value


class Given:
    """A value that matters only beside these other options."""

    def __init__(self, value, **others):
        self.value, self.others = value, others


def summary(result):
    """What can be compared, without the times."""
    if isinstance(result, fe.Policy):
        kept = {name: result.report.get(name) for name in ("backend", "curve")}
        return summary([dict(result.named_buffers()), result.settings, kept])
    if isinstance(result, fe.FERL):
        return summary([result.state(), result.mesh.backend])
    if isinstance(result, Figure):
        canvas = FigureCanvasAgg(result)
        canvas.draw()
        return bytes(canvas.buffer_rgba())
    if dataclasses.is_dataclass(result) or isinstance(result, fe.Transitions):
        return summary(vars(result))
    if isinstance(result, dict):
        return {name: summary(value) for name, value in result.items() if name != "source"}
    if isinstance(result, list | tuple):
        return [summary(value) for value in result]
    return result.tolist() if isinstance(result, torch.Tensor | np.ndarray) else result


def smooth_step(x, u):
    return (0.8 * x + 0.2 * u[:, None]).clamp(-1, 1), -(x[:, 0] - 0.3).abs() - 0.1 * x[:, 1].abs(), False


def first_only(x):
    return torch.tensor([True, False]).expand(len(x), 2)


BOX = fe.Box([-1, -1], [1, 1], "wall")
SYSTEM = fe.System(smooth_step, [-1.0, 1.0], BOX, 0.9)
LOG = SYSTEM.sample(400)
REPEATS = LOG[list(range(400)) + list(range(50))]
NOISY = LOG.replace(next_states=LOG.next_states + 0.1 * LOG.states.flip(0))
LINE = fe.systems.line()
X = LOG.states[:9]
SHARED = {"device": Refused("tpu"), "group": Refused("world")}
SOLVING = {
    **SHARED,
    "backend": "torch",
    "checkpoint": Refused(__file__),
    "tol": 1.0,
    "max_sweeps": Refused(1),
}


@cache
def policy(horizon=None):
    return fe.fit_vrl(LOG, gamma=0.9, horizon=horizon)


@cache
def balancer():
    return fe.fit_vrl(fe.collect("CartPole-v1", 300))


def learner(**options):
    made = fe.FERL(**{"domain": BOX, "actions": [-1.0, 1.0], "gamma": 0.9, "cells": 3} | options)
    made.observe(LOG)
    return made


def solved(**options):
    arguments = {"dynamics": LINE.dynamics, "actions": [-1, 1], "domain": LINE.domain, "gamma": 0.5}
    problem = fe.ControlProblem(**arguments | {"running_reward": lambda x, u: x[:, 0].sin()} | options)
    return fe.solve_hjb(problem, 4), problem.starts


def fenced(**options):
    options = {"disturbances": [0]} | options
    return fe.SafetyProblem(lambda x, u, d: (u + d)[:, None], [-1, 1], fe.Box([0], [1], "limit"), **options)


@cache
def brakes():
    return fe.solve_safety(fe.systems.braking(), 24, 2, dt=0.1)


def saved(tmp_path):
    policy().save(tmp_path / "policy")
    return tmp_path / "policy"


def exported(tmp_path, **options):
    return policy().export(tmp_path / "c.c", **options), (tmp_path / "c.c").read_bytes()


def question(name):
    return (
        getattr(fe.VoronoiPolicy, name),
        lambda _, **o: getattr(policy(5), name)(X, **o),
        {"t": 4, "allowed": first_only},
    )


# For each entry point: what to inspect, how to call it, and a value for each of its options.
ENTRY_POINTS = {
    "fit_vrl": (
        fe.fit_vrl,
        lambda _, data=REPEATS, **o: (made := fe.fit_vrl(data, **o), made.report["race"]),
        {
            **SOLVING,
            "gamma": 0.5,
            "horizon": 3,
            "reward": lambda x, u, y: y[:, 1],
            "history": Refused(1),
            "seed": Given(1, data=NOISY),
            "method": "paper",
            "neighbours": 3,
            "weighting": "uniform",
            "penalty": 1,
            "support": 1,
            "merge_repeats": 0,
            "displacement": np.False_,
            "trend": False,
            "scale": [1, 9],
            "periods": {0: 2},
            "norm": 1,
            "actions": [1, -1],
            "allowed": first_only,
        },
    ),
    "solve_hjb": (
        fe.solve_hjb,
        lambda _, **o: fe.solve_hjb(fe.systems.pendulum().replace(actions=[-1, 1]), **{"cells": 8} | o),
        {
            **SOLVING,
            "cells": 9,
            "accuracy": Refused(0.1),
            "seconds": Refused(1),
            "max_vertices": 200,
            "average": True,
            "start": Refused("policy.safetensors"),
            "method": "paper",
            "dt": 0.1,
            "horizon": 1,
            "final_reward": Given(lambda x: x[:, 0], horizon=1),
            "final_clearance": Given(lambda x: x[:, 0], horizon=1),
            "allowed": first_only,
        },
    ),
    "solve_dp": (
        fe.solve_dp,
        lambda _, **o: fe.solve_dp(fe.System(smooth_step, [-1, 1], BOX, 0.999), **{"cells": 8} | o),
        {
            **SOLVING,
            "tol": 1e3,
            "average": True,
            "start": Refused("policy.safetensors"),
            "cells": 9,
            "accuracy": Refused(0.1),
            "seconds": Refused(1),
            "horizon": 1,
            "final_reward": Given(lambda x: x[:, 0], horizon=1),
            "final_clearance": Given(lambda x: x[:, 0], horizon=1),
        },
    ),
    "long_run": (
        fe.long_run,
        lambda _, **o: fe.long_run(lambda x: -x[:, 0].sign(), SYSTEM, **{"cells": 8} | o),
        {"cells": 9, "starts": Refused([[0.5]])},
    ),
    "solve_safety": (
        fe.solve_safety,
        lambda _, **o: fe.solve_safety(fe.systems.braking(), 8, **o),
        {name: case for name, case in SOLVING.items() if name != "tol"} | {"horizon": 1, "dt": 0.1},
    ),
    "SafetyProblem": (
        fe.SafetyProblem,
        lambda _, **o: [fe.solve_safety(made := fenced(**o), 4, 1), made.starts],
        {
            "clearance": lambda x: x[:, 0] - 0.5,
            "disturbances": [-3, 3],
            "target": lambda x: x[:, 0] - 0.5,
            "starts": [[0.5]],
            "state_names": ["a"],
        },
    ),
    "points_in_ball": (
        fe.points_in_ball,
        lambda _, **o: fe.points_in_ball(1, **o),
        {"centre": [1, 0], "count": 5, "enclosing": True},
    ),
    "filter": (
        fe.SafeSet.filter,
        lambda _, **o: fe.solve_safety(fenced(target=lambda x: x[:, 0] - 0.5), 9, 2).filter(
            LOG.states[:, :1], -0.9, **o
        ),
        {"dt": Refused(9), "t": 1.9, "listed": True, "tell": True},
    ),
    "plot_safe_set": (
        fe.plot_safe_set,
        lambda _, **o: fe.plot_safe_set(brakes(), **o),
        {"trajectories": policy(5).plan(X), "axes": [1], "at": Given([0, 1], axes=[0]), "t": 1.9},
    ),
    "Box": (
        fe.Box,
        lambda _, **o: fe.Box([0], [3], "wall", **o).confined(torch.tensor([0.3])),
        {"integer": [0]},
    ),
    "learn_ferl": (
        fe.learn_ferl,
        lambda _, source=LINE, **o: fe.learn_ferl(source, **{"cells": 4, "total_steps": 300} | o),
        {
            **SHARED,
            "backend": "torch",
            "checkpoint": Refused(__file__),
            "cells": 5,
            "total_steps": 200,
            "method": "online",
            "gamma": 0.5,
            "domain": fe.Box([0], [0.5], "wall"),
            "actions": [-1, 0.5],
            "periods": Given({0: 2}, source=LOG),
            "dt": 0.1,
            "starts": [[0.5]],
            "trajectories": 7,
            "episode_steps": 5,
            "seed": 1,
            "score": lambda policy: 1,
            "learner": Refused(fe.FERL(BOX, [0], 0.9, 2)),
            "step_size": Given(0.5, method="online"),
        },
    ),
    "FERL": (
        fe.FERL,
        lambda _, **o: learner(**o),
        {
            "method": "online",
            "step_size": Given(0.5, method="online", batch_size=50),
            "least_coordinate": Given(0.5, method="paper"),
            "batch_size": Given(50, method="online"),
            "state_names": ["a", "b"],
            "action_names": ["a", "b"],
            "device": Refused("tpu"),
            "backend": "torch",
        },
    ),
    "FERL.observe": (fe.FERL.observe, lambda _, **o: learner().observe(LOG, **o), {"group": Refused(1)}),
    "FERL.policy": (
        fe.FERL.policy,
        lambda _, **o: learner().policy(**o),
        {"longer_step": False, "tol": 9, "group": Refused(1)},
    ),
    "FERL.refine": (fe.FERL.refine, lambda _, **o: learner().refine(**o), {"cells": 4}),
    "ControlProblem": (
        fe.ControlProblem,
        lambda _, **o: solved(**o),
        {
            "gamma": 0.7,
            "discount_rate": Refused(1),
            "running_reward": None,
            "terminal_reward": lambda x: 9,
            "is_terminal": lambda x: x[:, 0] > 0.7,
            "noise": lambda x, u: x[..., None],
            "allowed": first_only,
            "clearance": lambda x: x[:, 0] - 0.3,
            "switch": lambda x, u: (x, u),
            "jumps": lambda x, u: (1 - x, 1.0),
            "disturbances": Given([-1, 2], dynamics=lambda x, u, d=0: (u + d)[:, None]),
            "dtype": torch.float32,
            "starts": [[0.5]],
            "state_names": ["a"],
        },
    ),
    "simulator": (
        fe.ControlProblem.simulator,
        lambda _, **o: fe.systems.pendulum(gusts=1).simulator(0.1, **o)(X, X[:, 0]),
        {"substeps": 1, "seed": 1},
    ),
    "System": (
        fe.System,
        lambda _, **o: [
            (
                made := fe.System(lambda x, u, d=0: smooth_step(x, u + d), [0], BOX, **{"gamma": 0.9} | o)
            ).starts,
            made.gamma,
            made.sample(3),
            fe.solve_dp(made, 2),
        ],
        {
            "gamma": 0.5,
            "discount_rate": Refused(1),
            "shocks": fe.Shocks([1]),
            "disturbances": [-1, 2],
            "clearance": lambda x: x[:, 0],
            "starts": X,
            "state_names": ["a", "b"],
        },
    ),
    "sample": (fe.System.sample, lambda _, **o: SYSTEM.sample(3, **o), {"seed": 1, "device": Refused("tpu")}),
    "Transitions": (
        fe.Transitions,
        lambda _, **o: [made := fe.Transitions([0], [0], [1], [0], **o), list(made.source)],
        {
            "terminated": [1],
            "durations": 2,
            "terminal_rewards": [2],
            "episodes": [0],
            "state_names": ["a"],
            "action_names": ["a"],
            "source": {"file": "a"},
            "device": Refused("tpu"),
        },
    ),
    "collect": (
        fe.collect,
        lambda _, **o: fe.collect("CartPole-v1", 20, **o),
        {
            "seed": 1,
            "actions": [1],
            "keep_action": 0.9,
            "device": Refused("tpu"),
            "policy": lambda x: x[:, 2] > 0,
            "epsilon": Given(0.9, policy=lambda x: x[:, 2] > 0),
        },
    ),
    "diagnose": (fe.diagnose, lambda _, **o: fe.diagnose(LOG, **o), {"periods": Refused([1])}),
    "identify": (
        fe.identify,
        lambda _, **o: [(made := fe.identify(NOISY, **o)).gamma, made.sample(9)],
        {
            "gamma": 0.5,
            "periods": {0: 2},
            "reward": lambda x, u, y: y[:, 1],
            "history": Refused(-1),
            "seed": 1,
        },
    ),
    "evaluate": (
        fe.evaluate,
        lambda _, **o: fe.evaluate(balancer(), "CartPole-v1", **{"episodes": 2} | o),
        {
            "episodes": 3,
            "seed": 5,
            "gamma": 0.5,
            "max_steps": 2,
            "action_names": Refused(["a", "b"]),
            "allowed": first_only,
            "group": Refused(1),
        },
    ),
    "rollout": (
        fe.rollout,
        lambda _, **o: fe.rollout(policy(), smooth_step, X, **{"steps": 3} | o),
        {
            "steps": 4,
            "record": False,
            "gamma": 0.5,
            "final_reward": lambda x: 1,
            "allowed": first_only,
            "seed": Refused(1),
            "group": Refused(1),
        },
    ),
    **{name: question(name) for name in ("act", "value", "q_values", "explain")},
    "plan": (
        fe.VoronoiPolicy.plan,
        lambda _, **o: policy(5).plan(X, **o),
        {"steps": 2, "allowed": first_only},
    ),
    "export": (
        fe.Policy.export,
        exported,
        {"precision": "float64", "max_bytes": 2000, "score": Given(lambda policy: 1, max_bytes=2000)},
    ),
    "load": (
        fe.load,
        lambda folder, **o: fe.load(saved(folder), **o).act(X),
        {"device": Refused("tpu"), "allowed": first_only},
    ),
    "certify": (
        fe.certify,
        lambda _, slope=1, **o: fe.certify(
            LOG, X, horizon=3, lipschitz_dynamics=slope, lipschitz_reward=3 * slope, **o
        ),
        {"gamma": 0.5, "norm": 1, "scale": 2, "periods": Given({1: 1}, slope=999), "neighbours": 1},
    ),
    "sparsity": (
        fe.sparsity,
        lambda _, **o: fe.sparsity(LOG, BOX, **{"probes": 100} | o),
        {"norm": 1, "scale": 2, "probes": 200, "suggestions": 2},
    ),
    "estimate_return": (
        fe.estimate_return,
        lambda _, **o: fe.estimate_return(
            NOISY, **{"steps": 9} | o | ({} if "policy" in o else {"gamma": 0.5})
        ),
        {"learn": fe.learn_ferl, "policy": lambda x: -x[:, 0].sign(), "steps": 3, "seed": 1},
    ),
    "plot_policy": (
        fe.plot_policy,
        lambda _, **o: fe.plot_policy(policy(5), **{"resolution": 8} | o),
        {
            "trajectories": Given(fe.rollout(fe.fit_vrl(LOG, horizon=3), smooth_step, X, 3), axes=[0]),
            "axes": [1],
            "at": [0.1, 0.2],
            "t": 4,
            "resolution": 9,
        },
    ),
    "plot_coverage": (
        fe.plot_coverage,
        lambda _, **o: fe.plot_coverage(learner().policy(), **o),
        {"axes": [1], "at": [0.1, 0.2]},
    ),
    "check": (
        fe.check,
        lambda _, **o: fe.check(fe.solve_hjb(LINE, 4, horizon=0.3), LINE, **o),
        {
            "starts": [[0.2]],
            "dt": 0.1,
            "final_reward": lambda x: 5,
            "final_clearance": lambda x: -x[:, 0],
            "seed": 1,
            "seconds": Refused(1),
            "horizon": Refused(1),
        },
    ),
    "plot_over_time": (
        fe.plot_over_time,
        lambda _, **o: fe.plot_over_time(policy(5), policy(5).plan(X), **o),
        {"dt": 2, "axis": 1, "at": Given([0.9, 0.9], axis=1)},
    ),
    "plot_check": (
        fe.plot_check,
        lambda _, **o: fe.plot_check(fe.check(policy(5), SYSTEM), **o),
        {"state_names": ["a", "b"]},
    ),
    "plot_trajectories": (
        fe.plot_trajectories,
        lambda _, **o: fe.plot_trajectories(policy(5).plan(X), **o),
        {"state_names": ["a", "b"]},
    ),
}
# The options of read_log are in tests/logs.
ELSEWHERE = {"read_log"}


def options_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.default is not inspect.Parameter.empty]


def test_every_public_function_with_options_is_listed():
    functions = {name for name in fe.__all__ if inspect.isfunction(getattr(fe, name))}
    assert {name for name in functions if options_of(getattr(fe, name))} <= ENTRY_POINTS.keys() | ELSEWHERE


@pytest.mark.parametrize(
    ("name", "option"),
    [(name, option) for name, entry in ENTRY_POINTS.items() for option in options_of(entry[0])],
)
def test_an_option_changes_the_result_or_is_refused(name, option, tmp_path):
    _, call, cases = ENTRY_POINTS[name]
    case = cases[option]
    if isinstance(case, Refused):
        with pytest.raises((ValueError, fe.NotConverged), match=option):
            call(tmp_path, **{option: case.value})
        return
    case = case if isinstance(case, Given) else Given(case)
    assert summary(call(tmp_path, **case.others)) == summary(call(tmp_path, **case.others))
    assert summary(call(tmp_path, **case.others, **{option: case.value})) != summary(
        call(tmp_path, **case.others)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fe.fit_vrl(LOG, displacement="false"), "displacement must be True or False"),
        (lambda: fe.fit_vrl(LOG, merge_repeats="no"), "merge_repeats must be True or False"),
        (lambda: fe.fit_vrl(LOG, trend=2), "trend must be True or False"),
        (lambda: fe.fit_vrl(LOG, method="paper", trend=True), "trend applies only with displacement"),
        (lambda: policy().act(X, t=-5), "t = -5 must be at least 0"),
        (lambda: policy().save("folder/"), "is a folder"),
        (lambda: fe.learn_ferl(LOG, starts="x"), "starts does not apply to a log"),
        (lambda: fe.learn_ferl(LOG, episode_steps=-3), "episode_steps must be"),
        (lambda: fe.learn_ferl(LOG, trajectories=3), "trajectories does not apply to a log"),
        (lambda: fe.learn_ferl(LOG, step_size=0.5), "step_size does not apply to method 'replay'"),
        (lambda: fe.learn_ferl(LOG, score=1), "score must be a function"),
        (lambda: fe.learn_ferl("MountainCar-v0", 4, 9, starts=X), "starts does not apply to an environment"),
        (lambda: learner(method="online", least_coordinate=0.1), "least_coordinate does not apply"),
        (lambda: learner(batch_size=9), "batch_size does not apply"),
        (lambda: learner(method="online").policy(tol=1), "tol applies only to method 'replay'"),
        (lambda: learner().policy(longer_step="no"), "longer_step must be True or False"),
        (lambda: learner(state_names="ab"), "state_names needs 2"),
        (lambda: LINE.replace(gama=0.5), "no 'gama' to replace"),
        (
            lambda: fe.Transitions(np.ma.masked_invalid([0, math.nan]), [0, 0], [0, 0], [0, 0]),
            "states has masked",
        ),
        (lambda: policy().act([np.ma.array([0.0, 1], mask=[0, 1])]), "x has masked"),
    ],
)
def test_what_would_be_ignored_or_misread_is_refused(call, message):
    with pytest.raises((ValueError, IsADirectoryError), match=message):
        call()


@pytest.mark.parametrize("off", [0, np.False_, torch.tensor(False)])
def test_a_switch_is_off_in_any_type(off):
    assert fe.fit_vrl(LOG).report["displacement"]
    assert not fe.fit_vrl(LOG, displacement=off).report["displacement"]


def test_max_sweeps_holds_with_a_horizon_too():
    with pytest.raises(fe.NotConverged, match="max_sweeps is 3"):
        fe.fit_vrl(LOG, horizon=9, max_sweeps=3)
