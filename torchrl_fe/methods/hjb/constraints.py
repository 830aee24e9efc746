"""Action constraints at the vertices of a mesh."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from torchrl_fe.bellman import close_dead_ends
from torchrl_fe.equations.problem import ControlProblem
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.kernels.rows import Rows
from torchrl_fe.team import current_team


class Restriction:
    """Attributes: `marks` for the policy and a `report`, both empty if the problem has no constraints."""

    def __init__(self, problem: ControlProblem, mesh: Mesh, steps: int) -> None:
        self.marks: dict[str, Tensor] = {}
        self.report: dict[str, int] = {}
        self.steps = steps
        if problem.allowed is not None:
            states = mesh.states()
            self.permitted = problem.permitted(states) | problem.in_terminal_set(states)[:, None]
            dead = ~self.permitted.any(1, keepdim=True)
            self.marks, self.report = {"permitted": self.permitted | dead}, {"dead_ends": int(dead.sum())}

    @contextmanager
    def applied(self, rows: Rows) -> Iterator[None]:
        """Rule forbidden pairs out while solving. They then get their Q back, because the states between
        vertices may allow them."""
        if not self.marks:
            yield
            return
        free, holds = rows.rewards.clone(), rows.rewards.shape[1] // self.permitted.shape[1]
        rows.rewards.masked_fill_(
            ~self.permitted[current_team().share(len(self.permitted))].repeat(1, holds), -torch.inf
        )
        dead = close_dead_ends(rows, self.steps)
        yield
        rows.rewards[~dead] = free[~dead]
