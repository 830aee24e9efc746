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

import torch
from torch import Tensor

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
from torchrl_fe.models.base import Barrier, Outcomes, every_pair
from torchrl_fe.models.flows import Equation, StraightLines
from torchrl_fe.models.integration import Integrator
from torchrl_fe.models.ode import EquationModel, as_outcomes
from torchrl_fe.models.runge_kutta import MIDPOINT
from torchrl_fe.models.scales import measure_scales
from torchrl_fe.models.time_steps import FORGOTTEN, TimeStep, steps_in, substeps_per_time, time_step


@dataclass(frozen=True)
class SimplexCrossing(EquationModel):
    """Equation 3. The time step is a cap on tau; if it is `shared`, it is tau."""

    mesh: KuhnMesh
    shared: bool = False

    def outcomes(
        self, states: Tensor, actions: Tensor, t: float = 0.0, barrier: Barrier | None = None
    ) -> Outcomes:
        equation = self.equation
        xi, u = every_pair(states, actions)
        f = xi.new_zeros(xi.shape)
        r = xi.new_zeros(len(xi))
        free = ~equation.in_terminal_set(xi)
        f[free], r[free] = equation.rates(xi[free], u[free])
        f.masked_fill_(equation.domain.pushes_on("wall", xi, f), 0)
        dt, substeps = self.time_step
        tau = dt if self.shared else self.mesh.crossing_time(f).clamp(max=dt)
        along_a_line = Integrator(StraightLines(equation), MIDPOINT, equation.discount)
        eta = along_a_line.advance(xi, torch.cat([f, r[:, None]], 1), tau, substeps)
        return as_outcomes([(1.0, eta)], len(actions), equation.discount)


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


def _for_ever(equation: Equation, mesh: KuhnMesh, dt: float | None = None) -> Scheme:
    substeps = 2 * mesh.dimension if equation.has_terminal_set else 1  # half a cell at a time
    longest = TimeStep(dt or FORGOTTEN / equation.discount.rate, substeps)
    return Scheme(mesh.exact(), [SimplexCrossing(equation, longest, mesh)])


def _in_layers(equation: Equation, mesh: KuhnMesh, dt: float | None, horizon: float) -> Scheme:
    scales = measure_scales(equation, mesh.cells, mesh.device)
    # No vertex may pass its simplex, which it leaves soonest when its two fastest axes move opposite ways.
    crossings = float((scales.speeds * torch.tensor(mesh.cells)).topk(min(2, mesh.dimension)).values.sum())
    steps = steps_in(horizon, 1 / max(crossings, 1 / (dt or math.inf), 1e-300))
    shared = time_step(horizon / steps, substeps_per_time(scales, mesh.cells, equation.has_terminal_set))
    return Scheme(mesh.exact(), [SimplexCrossing(equation, shared, mesh, shared=True)], steps)
