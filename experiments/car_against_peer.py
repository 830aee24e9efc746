"""Where we and hj_reachability disagree on the car of its quickstart, simulation says which is right.

A car with an acceleration and a curvature must come within 1 of the origin in 2 s, in a wind of 0.25. Its state is
(x, y, speed, heading). The wind only shifts the place, so the car surely arrives if, at some time t, it could be
within 1 - 0.25 t of the origin with no wind. Such paths are searched for among inputs that switch at a few times.
"""

import itertools
import math

import harness
import hj_reachability as hj
import jax
import jax.numpy as jnp
import numpy as np
import torch
from bench_safety import Affine, disc

import torchrl_fe as fe

HORIZON = 2.0
WIND = 0.25
CELLS = [20, 20, 10, 24]
PIECES = 4
STEPS = 40


def car(top_speed, faces):
    def dynamics(x, u, d):
        _, _, speed, heading = x.T
        flow = [speed * heading.cos() + d[:, 0], speed * heading.sin() + d[:, 1], u[:, 0], speed * u[:, 1]]
        return torch.stack(flow, 1)

    return fe.SafetyProblem(
        dynamics,
        fe.points_in_box([-1, -1], [1, 1]),
        fe.Box(
            [-5, -5, -top_speed, -math.pi], [5, 5, top_speed, math.pi], ["open", "open", faces, "periodic"]
        ),
        target=lambda x: 1 - x[:, :2].norm(dim=1),
        disturbances=fe.points_in_ball(WIND, count=8),
    )


def by_search(states, top_speed):
    """The best depth in the target, over every input that is constant on each quarter of the horizon."""
    levels = torch.tensor([[a, k] for a in (-1.0, 1) for k in (-1.0, 0, 1)], dtype=torch.float64)
    plans = levels[torch.tensor([*itertools.product(range(len(levels)), repeat=PIECES)])]
    x, y, speed, heading = states.T[..., None]
    best = 1 - x.hypot(y)
    h = HORIZON / STEPS
    for step in range(STEPS):
        push, curvature = plans[:, step * PIECES // STEPS].T
        later = (speed + h * push).clamp(-top_speed, top_speed)
        way = h * (speed + later) / 2
        middle = heading + way * curvature / 2
        x, y, speed, heading = (
            x + way * middle.cos(),
            y + way * middle.sin(),
            later,
            heading + way * curvature,
        )
        best = best.maximum(1 - x.hypot(y) - WIND * h * (step + 1))
    return best.amax(1)


def by_the_peer(states, accuracy):
    dynamics = Affine(
        lambda x: [x[2] * jnp.cos(x[3]), x[2] * jnp.sin(x[3]), 0, 0],
        lambda x: [[0, 0], [0, 0], [1, 0], [0, x[2]]],
        lambda x: np.eye(4, 2),
        hj.sets.Box(-jnp.ones(2), jnp.ones(2)),
        disc(WIND),
    )
    box = hj.sets.Box(np.array([-5, -5, -1, -math.pi]), np.array([5, 5, 1, math.pi]))
    shape = [count + (axis < 3) for axis, count in enumerate(CELLS)]
    grid = hj.Grid.from_lattice_parameters_and_boundary_conditions(box, shape, periodic_dims=3)
    target = 1 - jnp.linalg.norm(grid.states[..., :2], axis=-1)
    settings = hj.SolverSettings.with_accuracy(
        accuracy, value_postprocessor=lambda t, v: jnp.maximum(v, target)
    )
    values = hj.step(settings, dynamics, grid, 0.0, target, -HORIZON, progress_bar=False)
    return torch.tensor(np.array(jax.vmap(lambda state: grid.interpolate(values, state))(states.numpy())))


def main(device):
    states = car(1, "open").domain.sample(4000, torch.Generator().manual_seed(0))
    truths = {
        name: torch.cat([by_search(part, top_speed) for part in states.split(200)]) >= 0
        for name, top_speed in {"any speed": math.inf, "speed held to 1": 1}.items()
    }
    answers = {f"peer, {accuracy}": by_the_peer(states, accuracy) for accuracy in ("low", "very_high")}
    for name, problem, cells in [
        ("ours, its box", car(1, "open"), CELLS),
        ("ours, speeds to 3", car(3, "open"), [20, 20, 18, 24]),
    ]:
        safe = fe.solve_safety(problem, cells, HORIZON, device=device)
        answers[name] = safe.value(states).cpu()
    results = {
        name: {
            truth_name: {
                "wrongly_inside": float(((values >= 0) & ~truth).double().mean()),
                "wrongly_outside": float(((values < 0) & truth).double().mean()),
            }
            for truth_name, truth in truths.items()
        }
        for name, values in answers.items()
    }
    results["true_share"] = {name: float(truth.double().mean()) for name, truth in truths.items()}
    harness.record("car_against_peer", device, results, peers=["hj_reachability", "jax"])


if __name__ == "__main__":
    main(**vars(harness.parser(__doc__).parse_args()))
