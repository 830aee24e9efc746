"""Errors and fitted orders against exact values, and scheme (3) against a plain statement of it."""

import itertools
import math

import numpy as np
import problems
import pytest
import torch
from oracles import policy_iteration

import torchrl_fe as fe

CASES = {
    "line": (lambda: problems.line(2), (10, 20, 40, 80)),
    "line, strict boundary": (lambda: problems.line(5), (10, 20, 40, 80)),
    "converging flow": (problems.converging_flow, (16, 32, 64, 128)),
    "double integrator": (problems.double_integrator, (32, 64, 128)),
    "manufactured 2-D": (lambda: problems.manufactured(2), (16, 32, 64, 128)),
    "manufactured 3-D": (lambda: problems.manufactured(3), (12, 24, 48)),
    "manufactured 4-D": (lambda: problems.manufactured(4), (8, 12, 18)),
}


# Scheme (3) has order 1 where V is smooth and about 1/2 where it is not Lipschitz. The longer step is sure
# of 1/2 only, since it holds an action for the square root of the cell width.
@pytest.mark.parametrize(
    ("case", "method", "order", "error"),
    [
        ("line", "paper", 1.5, 2e-4),
        ("line", "default", 1.3, 3e-4),
        ("line, strict boundary", "paper", 1.8, 1e-4),
        ("line, strict boundary", "default", 1.3, 6e-4),
        ("converging flow", "paper", 0.9, 3e-3),
        ("converging flow", "default", 1.0, 1e-3),
        ("double integrator", "paper", 0.35, 0.05),
        ("double integrator", "default", 0.5, 0.015),
        ("manufactured 2-D", "paper", 0.85, 0.025),
        ("manufactured 2-D", "default", 0.65, 0.013),
        ("manufactured 3-D", "paper", 0.85, 0.08),
        ("manufactured 3-D", "default", 0.85, 0.02),
        ("manufactured 4-D", "paper", 0.85, 0.2),
        ("manufactured 4-D", "default", 0.85, 0.065),
    ],
)
def test_order_and_final_error(real_device, case, method, order, error):
    make, meshes = CASES[case]
    problem, x, exact = make()
    values = [
        fe.solve_hjb(problem, cells, method=method, device=real_device).value(x).cpu() for cells in meshes
    ]
    errors = [(value - exact).abs().mean() for value in values]
    assert problems.fitted_order(meshes, errors) >= order
    assert errors[-1] <= error


@pytest.mark.parametrize("dimension", [2, 3])
def test_the_paper_method_solves_equations_3_and_4(dimension):
    problem, cells = problems.manufactured(dimension)[0], 4
    width, vertices = math.tau / cells, list(itertools.product(range(cells), repeat=dimension))
    x = torch.tensor(vertices).double() * width
    rewards, moves = np.zeros((len(x), 2)), np.zeros((len(x), 2, len(x)))
    # The faces opposite a vertex, in every simplex of every cell that it is a corner of.
    faces = []
    for order in itertools.permutations(np.eye(dimension, dtype=int)):
        path = np.cumsum([np.zeros(dimension, int), *order], 0)
        faces += [np.delete(path, corner, 0) - path[corner] for corner in range(dimension + 1)]
    for (number, vertex), action in itertools.product(enumerate(vertices), range(2)):
        arguments = x[number : number + 1], problem.actions[action : action + 1].double()
        solutions = (
            (np.linalg.solve(face.T * width, problem.dynamics(*arguments)[0]), face) for face in faces
        )
        rates, face = next(solution for solution in solutions if (solution[0] >= -1e-12).all())
        decay = 0.5 ** (1 / rates.sum())
        rewards[number, action] = (1 - decay) / math.log(2) * problem.running_reward(*arguments).item()
        for rate, corner in zip(rates, face, strict=True):
            moves[number, action, vertices.index(tuple((vertex + corner) % cells))] += (
                decay * rate / rates.sum()
            )
    policy = fe.solve_hjb(problem, cells, method="paper", tol=1e-11)
    np.testing.assert_allclose(
        policy.q_values(x), rewards + moves @ policy_iteration(rewards, moves), atol=1e-10
    )


def test_two_pendulums_are_worth_the_sum_of_each():
    x = problems.uniform([-3, -2.5] * 2, [3, 2.5] * 2)
    expected = fe.solve_hjb(fe.systems.pendulum(), 256).value(x.view(-1, 2, 2)).sum(1)
    errors = [(fe.solve_hjb(fe.systems.pendulum(2), n).value(x) - expected).abs().mean() for n in (10, 20)]
    assert errors[1] < min(0.65 * errors[0], 0.7)
