"""The pendulum's value function, against hj_reachability at equal error."""

import math

import harness
import hj_reachability as hj
import jax
import jax.numpy as jnp
import numpy as np
import torch

import torchrl_fe as fe

DISCOUNT_RATE = 0.25
SETTLING_TIME = 33.0  # the peer solves a finite horizon; after this the rest is worth 3e-4 of the whole


class Pendulums(hj.ControlAndDisturbanceAffineDynamics):
    def __init__(self, count):
        self.count = count
        torques, nothing = (
            hj.sets.Box(-jnp.ones(count), jnp.ones(count)),
            hj.sets.Box(jnp.zeros(1), jnp.zeros(1)),
        )
        super().__init__("max", "min", torques, nothing)

    def open_loop_dynamics(self, state, time):
        angle, speed = state[::2], state[1::2]
        return jnp.stack([speed, jnp.sin(angle) - 0.1 * speed], 1).ravel()

    def control_jacobian(self, state, time):
        return 0.5 * jnp.eye(2 * self.count)[:, 1::2]

    def disturbance_jacobian(self, state, time):
        return jnp.zeros((2 * self.count, 1))

    def hamiltonian(self, state, time, value, grad_value):
        reward = (jnp.cos(state[::2]) - 0.05 * state[1::2] ** 2).sum()
        return super().hamiltonian(state, time, value, grad_value) + reward - DISCOUNT_RATE * value


def solve_with_peer(count, cells, accuracy, states):
    """Its time without compilation, and its values at `states`."""
    corner = np.array([math.pi, 4.0] * count)
    grid = hj.Grid.from_lattice_parameters_and_boundary_conditions(
        hj.sets.Box(-corner, corner), (cells, cells + 1) * count, periodic_dims=tuple(range(0, 2 * count, 2))
    )
    settings, dynamics = hj.SolverSettings.with_accuracy(accuracy), Pendulums(count)

    def solve(until):
        start = jnp.zeros(grid.shape)
        return hj.step(settings, dynamics, grid, 0.0, start, -until, progress_bar=False).block_until_ready()

    solve(0.01)
    seconds, values = harness.timed(lambda: solve(SETTLING_TIME), repeats=1)
    return seconds, np.array(jax.vmap(lambda state: grid.interpolate(values, state))(states.numpy()))


def main(device, count, meshes, accuracies):
    jax.config.update("jax_platforms", device.type)
    problem, corner = fe.systems.pendulum(count), [math.pi, 2.5] * count
    states = fe.Box(np.negative(corner), corner, "wall").sample(50_000, torch.Generator().manual_seed(0))
    reference = fe.solve_hjb(fe.systems.pendulum(), 1536, device=device)
    exact = reference.value(states.view(-1, count, 2)).sum(1).cpu().numpy()
    del reference

    def measure(cells, repeats):
        seconds, policy = harness.timed(lambda: fe.solve_hjb(problem, cells, device=device), repeats)
        return {
            "cells": cells,
            "error": abs(policy.value(states).cpu().numpy() - exact).mean(),
            "seconds": seconds,
        }

    results = {}
    for cells in meshes:
        results[f"ours on {cells}"] = measure(cells, 10)
        for accuracy in accuracies:
            seconds, values = solve_with_peer(count, cells, accuracy, states)
            error = abs(values - exact).mean()
            ours = next(size for size in range(8, 4 * cells, 4) if measure(size, 1)["error"] <= error)
            matched = measure(ours, 20)
            results[f"{accuracy} on {cells}"] = {
                "error": error,
                "seconds": seconds,
                "ours_at_that_error": matched,
                "times_faster": seconds / matched["seconds"],
            }
    harness.record(f"pendulums_{count}", device, results, peers=["hj_reachability", "jax"])


if __name__ == "__main__":
    options = harness.parser(__doc__)
    options.add_argument("--count", type=int, default=1, help="how many independent pendulums")
    options.add_argument("--meshes", type=int, nargs="+", default=[128, 256])
    options.add_argument("--accuracies", nargs="+", default=["very_high"])
    main(**vars(options.parse_args()))
