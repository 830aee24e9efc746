"""Algorithm 1 of Fonteneau and Ernst, "Voronoi model learning for batch mode reinforcement learning" (2010).

The paper has a sample of transitions (x^l, u^l, r^l, y^l). The Voronoi cell of transition l holds the pairs
(x, u^l) whose state is nearer to x^l than to that of any other transition with this action (equations 15-17).
A tie goes to the lowest l, as equation 17 says.
In the model, every pair in the cell earns r^l and moves to y^l (equations 18 and 19).

So only the states y^l are ever visited, and dynamic programming on them is exact (equations 20 and 21):

    J_0(y) = 0,    J_{N+1}(y) = max over actions u of  r^l + gamma J_N(y^l),  where l is the cell of (y, u).

The paper stores Q_{N+1, l} = r^l + J_N(y^l), which is the same thing. The last loop of Algorithm 1, which reads
off the actions from an initial state (equations 24-26), is `VoronoiPolicy.plan`.

It departs from the paper in these ways:
- gamma may be below 1, and there may then be no horizon.
- Nothing follows a transition that terminated.
- Equation 20 prints "arg max" where it needs "max".
"""

from dataclasses import dataclass

from torch import Tensor

from torchrl_fe.kernels.averaging import Averaging
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.methods.vrl.nodes import one_site_for_each_row
from torchrl_fe.methods.vrl.settings import VoronoiSettings
from torchrl_fe.methods.vrl.solving import SolvedLog, solve
from torchrl_fe.methods.vrl.stages import measure_spacing
from torchrl_fe.methods.vrl.task import LogTask
from torchrl_fe.models.base import Barrier, Model, Outcomes
from torchrl_fe.models.predictors import Predictor, at_sites


@dataclass(frozen=True)
class VoronoiModel(Model):
    """The piecewise constant model of equations 18 and 19. It numbers the states y^l, and arrives on those."""

    sample: Predictor

    @property
    def actions(self) -> Tensor:  # type: ignore[override]
        return self.sample.actions

    @property
    def work_per_state(self) -> int:
        return len(self.actions)

    def outcomes(
        self, states: Tensor, actions: Tensor, t: float = 0.0, barrier: Barrier | None = None
    ) -> Outcomes:
        cells = self.sample.sites.neighbours.search(states, 1, ordered=True)[0].index_select(1, actions)
        transitions = self.sample.steps
        return Outcomes(
            rewards=at_sites(transitions.rewards, cells)[..., 0],  # r^l
            weights=at_sites(transitions.discounts, cells),  # gamma, or 0 at an end
            arrivals=at_sites(transitions.successors, cells),  # y^l
            notes={"cells": cells[..., 0]},
        )


def algorithm_1(task: LogTask, metric: Metric, nearest: Averaging, settings: VoronoiSettings) -> SolvedLog:
    """Find the matrix V, which holds the cell of every y^l under every action, and then J by induction."""
    log_model = measure_spacing(one_site_for_each_row(task, metric, nearest))  # the spacing is only reported
    solved = solve(task, log_model, VoronoiModel(log_model.predictor), settings)
    return solved._replace(cells=solved.table.per_node(lambda rows: rows.notes["cells"][:, 0]))
