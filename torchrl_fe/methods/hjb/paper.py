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
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchrl_fe.bellman.policy_iteration import Stopping
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.methods.hjb.coarse_start import coarse_start
from torchrl_fe.methods.hjb.discretisation import Discretisation, checked_table, completed, scheme_of
from torchrl_fe.methods.hjb.settings import HjbSettings
from torchrl_fe.methods.hjb.task import EquationTask
from torchrl_fe.methods.on_mesh.finite_horizon import solve_finite_horizon
from torchrl_fe.methods.on_mesh.infinite_horizon import InfiniteHorizon
from torchrl_fe.methods.on_mesh.results import Solved
from torchrl_fe.models.base import Barrier, Outcomes
from torchrl_fe.models.ode import EquationModel, as_outcomes
from torchrl_fe.simulation.flows import StraightLines
from torchrl_fe.simulation.integrator import Integrator
from torchrl_fe.simulation.runge_kutta import MIDPOINT
from torchrl_fe.simulation.survey import Survey
from torchrl_fe.simulation.time_steps import FORGOTTEN, TimeStep, steps_in, substeps_per_time, time_step
from torchrl_fe.statement.inputs import Inputs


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
            self.time_step.dt
            if self.shared
            else self.mesh.crossing_time(at.x, f).clamp(max=self.time_step.dt)
        )
        along_a_line = Integrator(StraightLines(problem), MIDPOINT, problem.discount)
        eta, _ = along_a_line.advance(
            Inputs(xi, torch.cat([f, r[:, None]], 1)), self.time_step._replace(dt=tau)
        )
        return as_outcomes([(1.0, eta)], problem.discount)


def solve(task: EquationTask, mesh: KuhnMesh, settings: HjbSettings) -> Solved:
    """The solution of scheme (3) on `mesh`."""
    equation = task.equation
    equation.require_no_noise("method 'paper'", "use the default")
    if settings.horizon is not None:
        layered = _in_layers(task, mesh, settings.dt, settings.horizon)
        final = task.final_values(mesh, settings.horizon)
        solved = solve_finite_horizon(
            layered.scheme, checked_table(task, layered), final, settings.max_sweeps
        )
        return completed(task, layered, solved)
    crossings = _for_ever(task, mesh, settings.dt)
    table = checked_table(task, crossings)
    start = coarse_start(task, mesh, lambda coarse: _for_ever(task, coarse).scheme)
    solution = InfiniteHorizon(crossings.scheme, table, Stopping(settings.tol, settings.max_sweeps), start)
    law, report, *_ = completed(task, crossings, solution.solved())
    return Solved(replace(law, dt=None), report | {"dt": None})  # each row has its own


def _for_ever(task: EquationTask, mesh: KuhnMesh, dt: float | None = None) -> Discretisation:
    equation = task.equation
    substeps = 2 * mesh.dimension if equation.has_terminal_set else 1  # half a cell at a time
    longest = TimeStep(dt or FORGOTTEN / equation.discount.rate, substeps)
    models = [SimplexCrossing(equation, longest, mesh)]
    return Discretisation(scheme_of(task, mesh.exact(), models), models)


def _in_layers(task: EquationTask, mesh: KuhnMesh, dt: float | None, horizon: float) -> Discretisation:
    equation = task.equation
    scales = Survey(equation, mesh.device).scales(mesh.cells)
    # No vertex may pass its simplex, which it leaves soonest when its two fastest axes move opposite ways.
    crossings = float((scales.speeds * torch.tensor(mesh.cells)).topk(min(2, mesh.dimension)).values.sum())
    steps = steps_in(horizon, 1 / max(crossings, 1 / (dt or math.inf), 1e-300))
    shared = time_step(horizon / steps, substeps_per_time(scales, mesh.cells, equation.has_terminal_set))
    models = [SimplexCrossing(equation, shared, mesh, shared=True)]
    return Discretisation(scheme_of(task, mesh.exact(), models, steps=steps), models)
