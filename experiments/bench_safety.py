"""Safe sets, against whichever setting of hj_reachability is fastest to the same error.

The error to reach is that of its best scheme on a usual grid. Errors are shares of the box.
"""

import itertools
import math
from functools import partial

import games
import harness
import hj_reachability as hj
import jax
import jax.numpy as jnp
import numpy as np
import torch

import torchrl_fe as fe

ACCURACIES = ["very_high", "high", "medium", "low"]
ERRORS = ["misclassified", "wrongly_safe"]
MOST_SECONDS = 8  # of one solve of ours
LADDER = 1.08  # from one grid to the next


class Affine(hj.ControlAndDisturbanceAffineDynamics):
    def __init__(self, drift, by_action, by_disturbance, actions, disturbances, modes=("max", "min")):
        self.parts = drift, by_action, by_disturbance
        super().__init__(*modes, actions, disturbances)

    def open_loop_dynamics(self, state, time):
        return jnp.array(self.parts[0](state))

    def control_jacobian(self, state, time):
        return jnp.array(self.parts[1](state))

    def disturbance_jacobian(self, state, time):
        return jnp.array(self.parts[2](state))


def line(radius):
    return hj.sets.Box(-radius * jnp.ones(1), radius * jnp.ones(1))


def disc(radius):
    return hj.sets.Ball(jnp.zeros(2), radius)


def air3d(device):
    problem = fe.systems.air3d()
    fine = fe.solve_safety(problem, [130, 100, 126], 2.8, device=device)
    return problem, 2.8, lambda x: fine.value(x).cpu(), hj.systems.Air3d(), [50, 39, 50]


def braking(device):
    problem, _, exact = games.braking()
    pushed = lambda x: [[0.0], [1.0]]  # noqa: E731
    return problem, 3.0, exact, Affine(lambda x: [x[1], 0], pushed, pushed, line(1), line(0.3)), [128, 128]


def chauffeur(device):
    problem, _, exact = games.chauffeur()
    peer = Affine(lambda x: [0.0, -1], lambda x: np.eye(2), lambda x: [[-x[1]], [x[0]]], disc(0.5), line(1))
    return problem, 0.7, exact, peer, [100, 100]


def reach_avoid(device):
    problem, horizon, exact = games.reach_avoid()
    # The peer has true balls. Our error here is mostly that of the polygons, so they get more corners.
    problem = problem.replace(
        actions=fe.points_in_ball(1, count=64), disturbances=fe.points_in_ball(0.3, count=48)
    )
    moved = lambda x: np.eye(2)  # noqa: E731
    return problem, horizon, exact, Affine(lambda x: [0.0, 0], moved, moved, disc(1), disc(0.3)), [64, 64]


def with_peer(problem, horizon, dynamics, states, accuracy, cells):
    """Its time without compilation, and its values."""
    box = problem.domain
    grid = hj.Grid.from_lattice_parameters_and_boundary_conditions(
        hj.sets.Box(box.low.numpy(), box.high.numpy()),
        [count + (not wraps) for count, wraps in zip(cells, box.periodic, strict=True)],
        periodic_dims=tuple(np.flatnonzero(box.periodic)),
    )
    vertices = torch.tensor(np.array(grid.states), dtype=torch.float64).flatten(0, -2)
    start = clearance = jnp.array(problem.clearance(vertices).view(grid.shape))
    hook = lambda t, values: jnp.minimum(values, clearance)  # noqa: E731
    if problem.target is not None:
        start = jnp.minimum(jnp.array(problem.target(vertices).view(grid.shape)), clearance)
        hook = lambda t, values: jnp.clip(values, start, clearance)  # noqa: E731
    settings = hj.SolverSettings.with_accuracy(accuracy, value_postprocessor=hook, CFL_number=1.0)

    def solve(until):
        return hj.step(settings, dynamics, grid, 0.0, start, -until, progress_bar=False).block_until_ready()

    solve(1e-3)
    seconds, values = harness.timed(lambda: solve(horizon), repeats=1 + (math.prod(cells) < 50_000))
    return seconds, np.array(jax.vmap(lambda state: grid.interpolate(values, state))(states.numpy()))


def with_ours(problem, horizon, states, device, cells, repeats=1):
    seconds, safe = harness.timed(lambda: fe.solve_safety(problem, cells, horizon, device=device), repeats)
    return seconds, safe.value(states).cpu().numpy()


def compare(make, device):
    problem, horizon, exact, dynamics, usual = make(device)
    states = problem.domain.sample(200_000, torch.Generator().manual_seed(0))
    is_safe = exact(states).numpy() >= 0

    def measure(solve, rung):
        cells = [round(count * LADDER**rung) for count in usual]
        seconds, values = solve(cells)
        wrong = (values >= 0) != is_safe
        errors = {"misclassified": wrong.mean(), "wrongly_safe": (wrong & ~is_safe).mean()}
        return {"rung": rung, "cells": cells, "seconds": seconds} | errors

    peer = partial(with_peer, problem, horizon, dynamics, states)
    fastest = aim = measure(partial(peer, ACCURACIES[0]), 0) | {"accuracy": ACCURACIES[0]}
    for accuracy in ACCURACIES[1:]:
        for rung in itertools.count(0, 2):
            tried = measure(partial(peer, accuracy), rung) | {"accuracy": accuracy}
            if tried["seconds"] > fastest["seconds"]:
                break
            if tried["misclassified"] <= aim["misclassified"]:
                fastest = tried
                break
    results = {"its_best_scheme": aim, "its_fastest": fastest}
    ours = partial(with_ours, problem, horizon, states, device)
    ours(usual if math.prod(usual) < 50_000 else [count // 2 for count in usual])  # compiled, as the peer is
    tried = []
    for rung in itertools.count(-20):
        tried.append(measure(ours, rung))
        is_enough = all(tried[-1][key] <= fastest[key] for key in ERRORS)
        if is_enough or tried[-1]["seconds"] > MOST_SECONDS:
            break
    for name, errors in {"as_few_misclassified": 1, "neither_error_worse": 2}.items():
        keys = ERRORS[:errors]
        rungs = [each["rung"] for each in tried if all(each[key] <= fastest[key] for key in keys)]
        found = measure(partial(ours, repeats=5), rungs[0]) if rungs else {"seconds": math.inf}
        results[name] = found | {"times_faster": fastest["seconds"] / found["seconds"]}
    return results | {"microseconds_to_filter_a_state": filtering(problem, horizon, usual, states, device)}


def filtering(problem, horizon, cells, states, device):
    """In a batch of states of the set, with drawn proposals, at half the solver's step."""
    safe = fe.solve_safety(problem, cells, horizon, device=device)
    states = states[safe.contains(states).cpu()][:50_000]
    drawn = torch.randint(len(safe.actions), [len(states)], generator=torch.Generator().manual_seed(0))
    proposed = 0.9 * safe.actions[drawn.to(device)]
    seconds, _ = harness.timed(lambda: safe.filter(states, proposed, safe.period / 2), repeats=3)
    return 1e6 * seconds / len(states)


def main(device, problems):
    jax.config.update("jax_platforms", device.type)
    results = {name: compare(globals()[name], device) for name in problems}
    harness.record("safety", device, results, peers=["hj_reachability", "jax"])


if __name__ == "__main__":
    options = harness.parser(__doc__)
    options.add_argument("--problems", nargs="+", default=["air3d", "braking", "chauffeur", "reach_avoid"])
    main(**vars(options.parse_args()))
