"""Runs a controller in the true plant, and logs it."""

from dataclasses import dataclass

import numpy as np

import torchrl_fe as fe


@dataclass
class Run:
    states: np.ndarray  # [episodes, steps + 1, n]
    measured: np.ndarray
    inputs: np.ndarray  # [episodes, steps, c]
    costs: np.ndarray


def run_episodes(plant, controller, starts, steps, seed):
    world, own = np.random.default_rng([seed, 1]), np.random.default_rng([seed, 2])
    act, states, measured, inputs, costs = controller(), [starts], [plant.measure(starts, world)], [], []
    for _ in range(steps):
        inputs.append(plant.limit(act(measured[-1], states[-1], own)))
        costs.append(plant.cost(measured[-1], inputs[-1]))
        states.append(plant.step(states[-1], inputs[-1], world).clip(-20, 20))
        measured.append(plant.measure(states[-1], world))
    return Run(*(np.stack(each, 1) for each in (states, measured, inputs, costs)))


def transitions(plant, run):
    count, steps = run.costs.shape
    x, actions = plant.readings(run.measured), plant.actions(run.inputs).reshape(count * steps, -1)
    return fe.Transitions(
        x[:, :-1].reshape(count * steps, -1),
        actions[:, 0] if plant.inputs == 1 else actions,
        -run.costs.ravel(),
        x[:, 1:].reshape(count * steps, -1),
        episodes=np.arange(count).repeat(steps),
    )
