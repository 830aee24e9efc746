"""Wrote `version_2/` with the code of commit e5b5e1d: a file of every kind, and `answers/` under the same names.

It shows how each was made. Later code must open these files, so never write them again.
"""

import math
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from questions import allowed, answers, opened
from safetensors.torch import save_file

import torchrl_fe as fe
from torchrl_fe.identification import cloning
from torchrl_fe.methods.vrl import candidates

STATES = 24
CANDIDATES = 400
LEAST_GAP = 1e-6  # between the two best Q
NUDGE = 1e-7  # of the box; no discrete answer may change over it
PUSH = fe.Interval(-1, 1)
WORDS = np.array(["left", "stay", "right"])


def pendulum(**changes):
    return fe.systems.pendulum().replace(**changes)


def regulator(actions, **changes):
    """No discount, and a set point that is off the grid."""
    problem = fe.ControlProblem(
        lambda x, u: u,
        actions,
        fe.Box([-1, -1], [1, 1], "wall"),
        1,
        lambda x, u: -(x - 0.23).square().sum(1) - u.square().sum(1),
    )
    return problem.replace(**changes)


def boat():
    return fe.ControlProblem(
        lambda x, u: torch.stack([u.cos(), u.sin()], 1),
        fe.Interval(-math.pi, math.pi),
        fe.Box([-1, -1], [1, 1.2], "wall"),
        1,
        lambda x, u: -1,
        is_terminal=lambda x: x.norm(dim=1) < 0.3,
    )


def drifting(actions=(-1.0, 0.0, 1.0), face="wall", gamma=0.5, **changes):
    problem = fe.ControlProblem(
        lambda x, u: torch.stack([x[:, 1], u], 1),
        actions,
        fe.Box([-1, -1], [1, 1], face),
        gamma,
        lambda x, u: x[:, 0] - 0.3 * x[:, 1] ** 2 - 0.1 * u**2,
    )
    return problem.replace(**changes)


def swept_away():
    """No discount, and right of 0.5 the current is stronger than the motor."""
    return fe.ControlProblem(
        lambda x, u: 2 * x + u[:, None],
        [-1.0, 0.0, 1.0],
        fe.Box([-1], [1], "wall"),
        1,
        lambda x, u: -1 - 0.1 * u,
        is_terminal=lambda x: x[:, 0].abs() < 0.1,
    )


def against_a_push():
    return fe.ControlProblem(
        lambda x, u, d: torch.stack([x[:, 1], u + d], 1),
        [-1.0, 0.0, 1.0],
        fe.Box([-1, -1], [1, 1], "wall"),
        0.5,
        lambda x, u: -(x - 0.1).square().sum(1),
        disturbances=[-0.3, 0.3],
    )


def tank(actions, face="limit", **options):
    def step(x, u):
        return x + u[:, None], u - x[:, 0] - u**2, False

    return fe.System(step, actions, fe.Box([0], [1], face), 0.9, **options)


def tank_against_a_leak():
    def step(x, u, d):
        return x + (u + d)[:, None], -((x[:, 0] - 0.4) ** 2) - 0.1 * u, False

    return fe.System(step, [-0.2, 0, 0.3], fe.Box([0], [1], "limit"), 0.9, disturbances=[-0.05, 0.05])


def no_debt():
    def step(x, u):
        return x + 0.1 - u[:, None], u.sqrt().where(u <= x[:, 0], -math.inf), False

    return fe.System(step, [0.05, 0.2, 0.4], fe.Box([0], [1], "wall"), 0.9)


def learner(actions=(-1.0, 0.0, 1.0), **options):
    problem = drifting(actions)
    learning = fe.FERL(problem.domain, actions, problem.gamma, 3, **options)
    learning.observe(fe.System(problem.simulator(0.2), actions, problem.domain, problem.gamma).sample(3000))
    return learning


def learner_of_words():
    data = scattered(words=True)
    learning = fe.FERL(fe.Box([-2, -2], [2, 2], "wall"), list(WORDS), 0.9, 3)
    learning.observe(data)
    return learning


def scattered(dtype=np.float64, words=False, size=60, **fields):
    random = np.random.default_rng(0)
    x = random.normal(size=(size, 2))
    u = random.integers(-1, 2, size)
    y = x + 0.3 * np.stack([x[:, 1], u - np.sin(x[:, 0])], 1)
    rewards = -(x**2).sum(1) + random.normal(size=size)
    ended = random.random(size) < 0.1
    actions = WORDS[u + 1] if words else u
    return fe.Transitions(x.astype(dtype), actions, rewards, y.astype(dtype), ended, **fields)


def repeated():
    data = scattered(size=90)
    return data.replace(states=data.states.round(), next_states=data.next_states.round())


def ids(known):
    random = np.random.default_rng(0)
    x, y = random.choice(known, (2, 150))
    return fe.Transitions(x, random.integers(0, 3, 150), random.normal(size=150), y)


def controlled(control, seen=slice(None), episodes=30, steps=12):
    """A mass on a spring under a controller."""
    x, rows = np.random.default_rng(0).normal(size=(episodes, 2)), []
    for _ in range(steps):
        u = control(x)
        y = x + 0.2 * np.stack([x[:, 1], u.reshape(episodes, -1).sum(1) - x[:, 0]], 1)
        rows.append((x[:, seen], u, -(x[:, 0] ** 2), y[:, seen]))
        x = y
    columns = [np.concatenate(np.stack(column, 1)) for column in zip(*rows, strict=True)]
    return fe.Transitions(*columns, episodes=np.arange(episodes * steps) // steps)


def smooth(x):
    return -np.tanh(x[:, 0] + 2 * x[:, 1])


def relay(x):
    return np.where(x[:, 0] + x[:, 1] > 0, -1, 1)


def three_levels(x):
    return -(x[:, 0] + x[:, 1]).round().clip(-1, 1).astype(int)


def planner(data=None, **options):
    return fe.fit_vrl(scattered() if data is None else data, **{"gamma": 0.9, "neighbours": 4} | options)


def chosen(data, **options):
    """By the default choice, with few sites and a narrow network so that the file is small."""
    with (
        patch.multiple(candidates, _ROWS_FOR_VALUES=40, _MODELLED_PAIRS=60),
        patch.object(cloning, "_HIDDEN", (8, 8)),
    ):
        return fe.fit_vrl(data, **options)


def planner_in_the_model():
    """The candidate, whether or not it wins."""
    made = []
    make = candidates.planner_in_the_model

    def keeping(*arguments):
        made.append(make(*arguments))
        return made[-1]

    with patch.object(candidates, "planner_in_the_model", keeping):
        chosen(controlled(relay))
    return made[0]


def brakes(horizon=None, **changes):
    box = fe.Box([-1.2, -1], [1.2, 1], "open")
    return fe.solve_safety(fe.systems.braking().replace(domain=box, **changes), [10, 6], horizon)


def reach_avoid():
    problem = fe.SafetyProblem(
        lambda x, u, d: u + d,
        fe.points_in_ball(1, count=6),
        fe.Box([-2, -2], [2.4, 2.2], "open"),
        clearance=lambda x: (x + 1).norm(dim=1) - 0.5,
        disturbances=fe.points_in_box([-0.1, -0.1], [0.1, 0.1]),
        target=lambda x: 1.4 - (x - 0.7).norm(dim=1),
    )
    return fe.solve_safety(problem, 8, 1.5)


def parking():
    return brakes(1.0, target=lambda x: 0.7 - x[:, 1].abs())


def held(safe, policy):
    return safe.guard(policy, 2 * safe.report["dt"])


KINDS = {
    "mesh": lambda: fe.solve_hjb(pendulum(), [7, 6]),
    "mesh_paper": lambda: fe.solve_hjb(fe.systems.double_integrator(), 6, method="paper"),
    "mesh_horizon": lambda: fe.solve_hjb(drifting(), 4, horizon=1.5, final_reward=lambda x: x[:, 1]),
    "mesh_discount_rate": lambda: fe.solve_hjb(drifting(discount_rate=2.0), 4),
    "mesh_anchor": lambda: fe.solve_hjb(regulator(fe.Interval([-1, -2], [1, 2])), 5),
    "mesh_tree": lambda: fe.solve_hjb(pendulum(), [4, 3], max_vertices=70),
    "mesh_tree_interval": lambda: fe.solve_hjb(pendulum(actions=PUSH), [4, 3], max_vertices=50),
    "mesh_allowed": lambda: fe.solve_hjb(drifting(allowed=allowed), 5),
    "mesh_vector_actions": lambda: fe.solve_hjb(regulator([[1, 0], [-1, 0.5], [0, -1]], gamma=0.5), 4),
    "mesh_interval": lambda: fe.solve_hjb(pendulum(actions=PUSH), 6),
    "mesh_interval_horizon": lambda: fe.solve_hjb(drifting(PUSH), 4, horizon=1),
    "mesh_interval_ended_angle": lambda: fe.solve_hjb(boat(), 6),
    "mesh_no_discount_clearance": lambda: fe.solve_hjb(swept_away(), 24),
    "mesh_limits": lambda: fe.solve_hjb(drifting(face="limit"), 6),
    "mesh_limits_interval": lambda: fe.solve_hjb(drifting(PUSH, "limit"), 6),
    "mesh_disturbances": lambda: fe.solve_hjb(against_a_push(), 5),
    "steps_integer": lambda: fe.solve_dp(fe.systems.inventory(8, 5, 2.0)),
    "steps_integer_interval": lambda: fe.solve_dp(fe.systems.savings(2), 8),
    "steps_ruled_out": lambda: fe.solve_dp(no_debt(), 12),
    "steps_horizon": lambda: fe.solve_dp(tank([-0.2, 0, 0.3], "wall"), 9, horizon=4),
    "steps_limits": lambda: fe.solve_dp(tank([-0.2, 0, 0.3]), 17),
    "steps_limits_horizon": lambda: fe.solve_dp(
        tank([-0.2, 0, 0.3]), 11, horizon=3, final_clearance=lambda x: x[:, 0] - 0.6
    ),
    "steps_limits_interval": lambda: fe.solve_dp(tank(fe.Interval(-0.2, 0.3)), 11),
    "steps_limits_interval_horizon": lambda: fe.solve_dp(fe.systems.battery(), 8, horizon=4),
    "steps_disturbances": lambda: fe.solve_dp(tank_against_a_leak(), 13),
    "ferl": lambda: learner().policy(),
    "ferl_online": lambda: learner(method="online").policy(),
    "ferl_interval": lambda: learner(PUSH).policy(),
    "ferl_words": lambda: learner_of_words().policy(),
    "learner": learner,
    "learner_interval": lambda: learner(PUSH),
    "learner_words": learner_of_words,
    "learner_general_rule": lambda: learner(method="online"),
    "learner_paper_rule": lambda: learner(method="paper"),
    "voronoi_jumps": lambda: planner(displacement=False),
    "voronoi_float32": lambda: planner(scattered(np.float32), displacement=False),
    "voronoi_displacement": lambda: planner(displacement=True, periods={1: 7}),
    "voronoi_no_trend_horizon": lambda: planner(displacement=True, trend=False, horizon=4),
    "voronoi_uniform": lambda: planner(weighting="uniform", norm=math.inf, displacement=False),
    "voronoi_paper": lambda: fe.fit_vrl(scattered(), horizon=4, method="paper", norm=1),
    "voronoi_repeats": lambda: planner(repeated(), displacement=False),
    "voronoi_durations": lambda: planner(scattered(durations=np.linspace(0.2, 0.4, 60))),
    "voronoi_allowed": lambda: planner(allowed=allowed),
    "voronoi_words": lambda: planner(scattered(words=True, state_names=["angle", "speed"])),
    "voronoi_history": lambda: planner(controlled(relay, slice(1), 6), history=2),
    "voronoi_in_the_model": planner_in_the_model,
    "tabular": lambda: fe.fit_vrl(ids(range(6)), gamma=0.9),
    "tabular_unseen_ids": lambda: fe.fit_vrl(ids([0, 1, 2, 4, 5, 7, 8, 9, 11]), gamma=0.9),
    "clone_discrete": lambda: chosen(controlled(relay)),
    "clone_allowed": lambda: chosen(controlled(three_levels), allowed=allowed),
    "clone_continuous": lambda: chosen(controlled(lambda x: -0.3 * x[:, 0] - x[:, 1])),
    "clone_network": lambda: chosen(controlled(smooth)),
    "clone_quadratic": lambda: chosen(controlled(lambda x: 0.1 * x[:, 0] * x[:, 1] - x[:, 1])),
    "clone_vector_actions": lambda: chosen(controlled(lambda x: x * [-0.2, -0.8])),
    "clone_history": lambda: chosen(controlled(lambda x: -x[:, 0] - x[:, 1], slice(1)), history=1),
    "safe_for_ever": brakes,
    "safe_horizon": lambda: brakes(1.0),
    "safe_target": reach_avoid,
    "guarded_mesh": lambda: brakes().guard(fe.solve_hjb(drifting(), 4)),
    "guarded_interval_held": lambda: held(brakes(), fe.solve_hjb(drifting(PUSH), 4)),
    "guarded_target": lambda: parking().guard(fe.solve_hjb(drifting(), 4)),
    "guarded_voronoi_allowed": lambda: brakes().guard(planner(allowed=allowed)),
    "guarded_history": lambda: brakes().guard(planner(controlled(relay, episodes=4), history=1)),
}


def questions_for(name, policy):
    """States in the box and up to 15% beyond it, with whole numbers where the policy has them."""
    random = np.random.default_rng(1)
    low, _, high = policy.bounds.numpy()
    x = low + (high - low) * random.uniform(-0.15, 1.15, (CANDIDATES, len(low)))
    whole = [0] if name.startswith("tabular") else list(policy.settings.get("integer", ()))
    x[:, whole] = x[:, whole].round()
    asked = {"x": x, "t": random.uniform(0, 0.99, CANDIDATES) * (policy.horizon or 0)}
    if name.startswith("steps"):
        asked["t"] = asked["t"].round().clip(0, (policy.horizon or 1) - 1)
    if isinstance(policy, fe.SafeSet):
        asked["proposed"] = random.normal(size=(CANDIDATES, *policy.actions.shape[1:])) / 2
    return {key: torch.from_numpy(rows) for key, rows in asked.items()}, whole


def off_ties(policy, asked, whole):
    """Where the best action is clear, and no answer jumps nearby."""
    found = answers(policy, asked)
    best, second = found["q_values"].topk(2).values.T
    is_clear = best - second > LEAST_GAP
    nudge = NUDGE * (policy.bounds[2] - policy.bounds[0])
    nudge[whole] = 0
    for sign in (-1, 1):
        nearby = answers(policy, asked | {"x": asked["x"] + sign * nudge})
        for name, answer in found.items():
            is_same = torch.isclose(nearby[name].double(), answer.double(), rtol=1e-4, atol=1e-4)
            is_clear &= is_same.view(CANDIDATES, -1).all(1)
    return is_clear


def write(name, folder):
    path = folder / f"{name}.safetensors"
    KINDS[name]().save(path)
    policy = opened(path)
    asked, whole = questions_for(name, policy)
    fixed = {}
    if isinstance(policy, fe.SafeSet):
        fixed["longest_period"] = torch.tensor(policy.report["longest_period"], dtype=torch.float64)
    rows = off_ties(policy, asked | fixed, whole).nonzero()[:STATES, 0]
    assert len(rows) == STATES, name
    asked = {key: field[rows] for key, field in asked.items()} | fixed
    if policy.memory is not None:
        asked["observations"] = asked["x"][:, : policy.observed].reshape(8, -1, policy.observed).clone() / 2
    stored = {key: field.contiguous() for key, field in (asked | answers(policy, asked)).items()}
    save_file(stored, folder / "answers" / path.name)


if __name__ == "__main__":
    target = Path(sys.argv[1])
    (target / "answers").mkdir(parents=True, exist_ok=True)
    for each in sys.argv[2:] or KINDS:
        write(each, target)
