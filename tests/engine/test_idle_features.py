"""A feature that does nothing changes nothing, alone or in a pair."""

import inspect
from itertools import combinations_with_replacement

import pytest
import torch

import torchrl_fe as fe

STATES = fe.Box([-1, -1], [1, 1], "wall").sample(200, torch.Generator().manual_seed(0))
EITHER = ["clearance", "limit faces", "disturbance", "time", "bounds", "no table"]
FEATURES = {
    "equation": [*EITHER, "allowed", "noise", "jumps", "switch", "terminal set"],
    "step": [*EITHER, "shocks", "ruling out", "ending"],
}
REFUSED_TOGETHER = [{"noise", "clearance"}, {"noise", "limit faces"}]


def flow(x, u):
    """It points into the box on every face."""
    return torch.stack([-x[:, 0] + 0.5 * x[:, 1], -x[:, 1] + 0.6 * u], 1)


def reward(x, u):
    return -(x[:, 0] ** 2) - x[:, 1] ** 2 - 0.3 * u**2


def anything(x):
    return torch.ones(len(x), 5, dtype=torch.bool)


def with_parameters(function, names):
    """A function of x, u and those further parameters, which it adds to x times nothing."""

    def of_more(x, u, *others, **named):
        return function(x + 0 * sum([*others, *named.values()], u)[:, None], u)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    of_more.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in ["x", "u", *names]])
    return of_more


def statement(features, is_continuous):
    """What equations and steps have in common."""
    actions = fe.Interval(-0.5, 0.5) if is_continuous else [-0.5, -0.2, 0.0, 0.2, 0.5]
    if "bounds" in features:
        actions = fe.Interval(lambda x: 0 * x[:, 0] - 0.5, 0.5)
    return {
        "actions": actions,
        "domain": fe.Box([-1, -1], [1, 1], "limit" if "limit faces" in features else "wall"),
        "clearance": (lambda x: 9 - x[:, 0]) if "clearance" in features else None,
        "disturbances": [0.0] if "disturbance" in features else None,
    }


def parameters_of(features):
    return [
        name
        for feature, name in [("disturbance", "d"), ("shocks", "w"), ("time", "t")]
        if feature in features
    ]


def solve_the_equation(features, is_continuous, gamma, horizon):
    idle = {
        "allowed": {"allowed": anything},
        "noise": {"noise": lambda x, u: 0 * x[:, :, None]},
        "jumps": {"jumps": lambda x, u: (-x, 0 * u)},
        "switch": {"switch": lambda x, u: (x, 0 * u)},
        "terminal set": {"is_terminal": lambda x: x[:, 0] > 9},
    }
    options = statement(features, is_continuous)
    for feature in features & idle.keys():
        options |= idle[feature]
    problem = fe.ControlProblem(
        with_parameters(flow, parameters_of(features)), gamma=gamma, running_reward=reward, **options
    )
    return fe.solve_hjb(problem, 9, horizon=horizon)


def solve_the_step(features, is_continuous, gamma, horizon):
    def step(x, u):
        earned = reward(x, u).where(u < 9, -torch.inf) if "ruling out" in features else reward(x, u)
        return x + 0.4 * flow(x, u), earned, "ending" in features and x[:, 0] > 9

    shocks = fe.Shocks([-1.0, 1.0], [0.3, 0.7]) if "shocks" in features else None
    options = statement(features, is_continuous)
    system = fe.System(with_parameters(step, parameters_of(features)), gamma=gamma, shocks=shocks, **options)
    return fe.solve_dp(system, 9, horizon=horizon)


def cases():
    """Each feature with every kind of action and of return, and each pair with one kind in turn."""
    for form, names in FEATURES.items():
        for number, pair in enumerate(map(set, combinations_with_replacement(names, 2))):
            kinds = [
                (is_continuous, gamma, horizon)
                for is_continuous in sorted(
                    {False, True} - {name == "allowed" for name in pair & {"allowed", "bounds"}}
                )
                for gamma, horizon in [(0.8, 3), (0.8, None), (1, None)][: 1 if "time" in pair else 3]
            ]
            if kinds and pair not in REFUSED_TOGETHER:
                for kind in kinds if len(pair) == 1 else [kinds[number % len(kinds)]]:
                    yield pytest.param(form, pair, kind, id=f"{form}: {', '.join(sorted(pair))}; {kind}")


@pytest.mark.parametrize(("form", "features", "kind"), list(cases()))
def test_features_that_do_nothing_change_nothing(form, features, kind, store_no_table):
    solve = solve_the_equation if form == "equation" else solve_the_step
    plain = solve(set(), *kind)
    if "no table" in features:
        store_no_table()
    idle = solve(features, *kind)
    when = {} if kind[2] is None else {"t": 1}
    when |= {"allowed": anything} if "allowed" in features else {}
    assert not idle.report["untraced"]
    assert (idle.report["table_bytes_per_rank"] == 0) == ("no table" in features)
    torch.testing.assert_close(idle.value(STATES, **when), plain.value(STATES, **when), rtol=0, atol=1e-4)
    torch.testing.assert_close(idle.act(STATES, **when), plain.act(STATES, **when), rtol=0, atol=5e-3)
