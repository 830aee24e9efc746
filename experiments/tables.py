"""The table that the benchmarks of one backup share."""

import torchrl_fe as fe
from torchrl_fe.bellman.table import Table
from torchrl_fe.models.ode import OdeModel
from torchrl_fe.simulation.time_steps import TimeStep


def two_pendulums(cells, device):
    """The table, with a time step near the default's, and some values to back up."""
    problem = fe.systems.pendulum(2)
    mesh = fe.KuhnMesh(problem.domain, cells, device)
    model = OdeModel(problem.as_problem(), TimeStep(2.5 / cells**0.5, 2))
    return Table.build([model], mesh, mesh), mesh.states().sum(1)
