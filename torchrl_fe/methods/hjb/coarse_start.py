"""A first guess from a coarser mesh (Munos 1996, Remark 3). It saves about a third of the sweeps.

A poor one costs sweeps, and nothing else.
"""

import math
from collections.abc import Callable
from functools import partial

from torchrl_fe.bellman.policy_iteration import PolicyIteration, Stopping
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.methods.hjb.task import EquationTask
from torchrl_fe.methods.on_mesh.scheme import Scheme
from torchrl_fe.methods.on_mesh.warm_start import Start, values_on

_COARSENING = 4  # on each of two axes; with more, the vertices fall by about as much
_WORTH_A_COARSE_START = 1 << 15  # vertices


def coarse_start(task: EquationTask, mesh: Mesh, scheme_on: Callable[[KuhnMesh], Scheme]) -> Start | None:
    """Values on `mesh`, or None where a guess does not pay."""
    coarsening = _COARSENING ** (1 / max(1, mesh.dimension // 2))
    if mesh.size < _WORTH_A_COARSE_START or task.allowed is not None:
        return None
    assert isinstance(mesh, KuhnMesh)  # one that was refined has a start
    coarse = mesh.with_counts([math.ceil(count / coarsening) for count in mesh.cells], task.anchor)
    if coarse.cells == mesh.cells:
        return None
    start = coarse_start(task, coarse, scheme_on)
    scheme = scheme_on(coarse)
    iteration = PolicyIteration(
        scheme.with_rests(scheme.table(), scheme.levels), Stopping(), start and start.values
    )
    iteration.run()
    return Start(values_on(mesh, partial(coarse.interpolate, iteration.values)))
