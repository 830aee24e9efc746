"""Scheme (3) of Munos, "A convergent reinforcement learning algorithm in the continuous case: the
finite-element reinforcement learning" (1996), with the Q-values of (4).

Each vertex xi moves along its own velocity f(xi, u), for the time tau that it takes to reach the opposite face
of a simplex. With eta = xi + tau f(xi, u) and its barycentric coordinates lambda,

    Q(xi, u) = gamma^tau * (sum over corners i of lambda_i(eta) V(xi_i)) + tau r(xi, u),    V = max over u of Q.

The mesh supplies lambda, and the engine finds the fixed point. It departs from the paper in these ways:
- The discount is integrated exactly over tau, in place of tau r. Hypothesis 4 excludes f = 0, where tau r is
  infinite, but every equilibrium has it.
- Exits are decided for each action. V = R is wrong on a face that no action can leave through.
- Contact with the terminal set is located inside the step. The paper's mesh follows the boundary; a box's does not.
- With a horizon, all vertices share the shortest tau, so that the values form layers in time.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from torchrl_fe.bellman.fixed_point import solve_fixed_point
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.methods.hjb.coarse_start import coarse_start
from torchrl_fe.methods.hjb.settings import HjbSettings
from torchrl_fe.methods.hjb.tables import (
    Scheme,
    Solved,
    Task,
    build_checked_table,
    solve_over_time,
    stationary,
)
from torchrl_fe.models.base import Barrier, Outcomes
from torchrl_fe.models.ode import EquationModel, as_outcomes
from torchrl_fe.simulation.flows import StraightLines
from torchrl_fe.simulation.integrator import Integrator
from torchrl_fe.simulation.runge_kutta import MIDPOINT
from torchrl_fe.simulation.survey import Survey
from torchrl_fe.simulation.time_steps import FORGOTTEN, TimeStep, steps_in, substeps_per_time, time_step
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.statement.problem import Problem


@dataclass(frozen=True, eq=False)
class SimplexCrossing(EquationModel):
    """Equation 3. The time step is a cap on tau; if it is `shared`, it is tau."""

    mesh: KuhnMesh
    shared: bool = False

    def of_each(self, at: Inputs, barrier: Barrier | None) -> Outcomes:
        problem = self.problem
        xi = at.x
        f = xi.new_zeros(xi.shape)
        r = xi.new_zeros(len(xi))
        free = ~problem.is_terminal(xi)
        f[free] = problem.dynamics(*at.rows(free))
        r[free] = problem.running_reward(*at.rows(free))
        f.masked_fill_(problem.domain.pushes_on("wall", xi, f), 0)
        tau: Any = (
            self.time_step.dt if self.shared else self.mesh.crossing_time(f).clamp(max=self.time_step.dt)
        )
        along_a_line = Integrator(StraightLines(problem), MIDPOINT, problem.discount)
        eta, _ = along_a_line.advance(
            Inputs(xi, torch.cat([f, r[:, None]], 1)), self.time_step._replace(dt=tau)
        )
        return as_outcomes([(1.0, eta)], problem.discount)


def solve(task: Task, mesh: KuhnMesh, settings: HjbSettings) -> Solved:
    """The solution of scheme (3) on `mesh`."""
    equation = task.equation
    equation.require_no_noise("method 'paper'", "use the default")
    if settings.horizon is not None:
        return solve_over_time(task, _in_layers(equation, mesh, settings.dt, settings.horizon), settings)
    scheme = _for_ever(equation, mesh, settings.dt)
    table = build_checked_table(task, scheme)
    start = coarse_start(task, mesh, partial(_for_ever, equation))
    solved = stationary(
        task, scheme, table, solve_fixed_point(table.operator(), settings.tol, settings.max_sweeps, start)
    )
    return solved._replace(report=solved.report | {"dt": None})  # each row has its own


def _for_ever(equation: Problem, mesh: KuhnMesh, dt: float | None = None) -> Scheme:
    substeps = 2 * mesh.dimension if equation.has_terminal_set else 1  # half a cell at a time
    longest = TimeStep(dt or FORGOTTEN / equation.discount.rate, substeps)
    return Scheme(mesh.exact(), [SimplexCrossing(equation, longest, mesh)])


def _in_layers(equation: Problem, mesh: KuhnMesh, dt: float | None, horizon: float) -> Scheme:
    scales = Survey(equation, mesh.device).scales(mesh.cells)
    # No vertex may pass its simplex, which it leaves soonest when its two fastest axes move opposite ways.
    crossings = float((scales.speeds * torch.tensor(mesh.cells)).topk(min(2, mesh.dimension)).values.sum())
    steps = steps_in(horizon, 1 / max(crossings, 1 / (dt or math.inf), 1e-300))
    shared = time_step(horizon / steps, substeps_per_time(scales, mesh.cells, equation.has_terminal_set))
    return Scheme(mesh.exact(), [SimplexCrossing(equation, shared, mesh, shared=True)], steps)
