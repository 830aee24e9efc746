"""A step function as a plant. It may hold a generator or a real system, so it is called once a step, as it is."""

import torch
from torch import Tensor

from torchrl_fe.graph.control import call
from torchrl_fe.graph.randomness import Stream
from torchrl_fe.graph.trees import graph_of
from torchrl_fe.simulation.plants import Move, Plant, Seeding, as_fields, fields_of_a_move
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.statement.steps import StepFunction, take_step
from torchrl_fe.statement.user_functions import require_function, takes_time


class BareStep(Plant):
    """The step gets the whole batch: the states in the widest type that they have had, and the actions in theirs."""

    has_effects = True

    def __init__(self, step: StepFunction, starts: Tensor, backend: str) -> None:
        require_function("step", step)
        super().__init__({}, Seeding(0), backend)
        self._step = step
        self._takes_time = takes_time(step, 2)
        self.state_type = starts.dtype

    def begin(self, at: Inputs, stream: Stream) -> Move:
        clock = [at.t, graph_of(at).mask] if self._takes_time else []
        return Move(*call(self._fields, [at.x, at.u, *clock], fields_of_a_move(len(at.x)), is_pure=False))

    def _fields(
        self, x: Tensor, u: Tensor, t: Tensor | None = None, running: Tensor | None = None
    ) -> list[Tensor]:
        # Rows that have ended get the time of the others, so that a step may read it from any row.
        times = 0.0 if t is None or running is None else t.where(running, t.max())
        step = take_step(self._step, x.to(self.state_type), u.to(self.feedback.action_type), times)
        self.state_type = torch.promote_types(self.state_type, step.next_states.dtype)
        return as_fields(step)
