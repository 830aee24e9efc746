"""Policies of every kind, for the tests of each export."""

import math

import numpy as np

import torchrl_fe as fe


def log(dtype, ties):
    random = np.random.default_rng(0)
    states, next_states = random.integers(-4, 5, (2, 400, 2)) / 2 if ties else random.normal(size=(2, 400, 2))
    actions = np.where(np.arange(400) < 3, 7, random.choice([-4, 4], 400))  # one is rare
    ended = random.random(400) < 0.1
    return fe.Transitions(
        states.astype(dtype), actions, random.normal(size=400), next_states.astype(dtype), ended
    )


POLICIES = {
    "default": lambda: fe.fit_vrl(log(np.float32, False), gamma=0.9),
    "repeats": lambda: fe.fit_vrl(log(np.float64, True), gamma=0.9, periods={0: 4.5}),
    "paper": lambda: fe.fit_vrl(log(np.float32, True), horizon=3, method="paper", norm=1),
    "uniform": lambda: fe.fit_vrl(log(np.float32, True), horizon=3, weighting="uniform", norm=math.inf),
    "displacement": lambda: fe.fit_vrl(log(np.float32, False), gamma=0.9, displacement=True, horizon=3),
    "periodic trend": lambda: fe.fit_vrl(
        log(np.float64, False), gamma=0.9, displacement=True, periods={1: 4}
    ),
    "mesh": lambda: fe.solve_hjb(fe.systems.pendulum(), [15, 12]),
    "tree": lambda: fe.solve_hjb(fe.systems.pendulum(), [4, 3], max_vertices=300),
    "vector actions": lambda: fe.solve_hjb(fe.systems.pendulum(2), 5),
    "mesh with a horizon": lambda: fe.solve_hjb(fe.systems.line(), 10, horizon=3),
    "learned mesh": lambda: fe.learn_ferl(fe.systems.double_integrator(), 10, 3000),
}
