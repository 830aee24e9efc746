"""The one closed loop: a controller acts, a plant steps, and an observer takes notes. All that is traced is fused."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.graph.control import repeat, require, store, when
from torchrl_fe.graph.kernel import Kernel, Retraced, Whole
from torchrl_fe.graph.nodes import Buffer, Node
from torchrl_fe.graph.randomness import stream_of
from torchrl_fe.graph.trees import Vector, all_finite, leaves, vector, where
from torchrl_fe.simulation.plants import Move, Plant
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.statement.user_functions import NotFinite
from torchrl_fe.support.discounting import Discount
from torchrl_fe.support.memory import require_memory
from torchrl_fe.support.pages import on_huge_pages


class Feedback:
    """Chooses the action of one row.

    Attributes:
        action_shape, action_type: of one action.
        untraced: the functions that are called as they are, each with the reason.
        has_effects: whether acting changes something, so that a run cannot be repeated.
    """

    action_shape: tuple[int, ...]
    action_type = torch.float64
    has_effects = False

    def __init__(self) -> None:
        self.untraced: dict[str, str] = {}

    def act(self, x: Vector, t: Node, number: Node, running: Node) -> Any:
        """At the step of that number."""
        raise NotImplementedError

    def restart(self) -> None:
        """Forget the last run."""


class Observer:
    """Keeps notes on each trajectory, as a nest of nodes. This one keeps none."""

    def begin(self, x: Vector, t: Node) -> Any:
        return ()

    def update(self, notes: Any, at: Inputs, move: Move) -> Any:
        return notes

    def goes_on(self, notes: Any, x: Vector) -> Any:
        """Whether the trajectory is still of interest."""
        return True


class Records(NamedTuple):
    """Of the first rows, `[rows, T + 1, d]`, `[rows, T, ...]` and `[rows, T]`; or the buffers for them."""

    states: Any
    actions: Any
    rewards: Any


class Trajectory(NamedTuple):
    """How far a trajectory has come: the nodes of one row, and after the run a tensor for each field."""

    x: Any
    t: Any
    ended: Any
    notes: Any
    total: Any = 0.0  # the discounted return
    decay: Any = 1.0  # the discount on what follows
    length: Any = 0.0  # in steps
    lasted: Any = 0.0  # the duration of the last step
    u: Any = None  # its action
    move: Any = None  # and the step itself, unfinished


class ClosedLoop:
    """It is compiled on the first run, and may then be run again from other states."""

    def __init__(
        self, feedback: Feedback, plant: Plant, discount: Discount, observer: Observer | None = None
    ) -> None:
        self._feedback = feedback
        self._plant = plant
        self._discount = discount
        self._observer = observer or Observer()
        self._kernel = Kernel(self._run_row, plant.backend)
        self._has_effects = feedback.has_effects or plant.has_effects
        plant.feedback = feedback
        wanted = plant.action_shape
        if wanted is not None and math.prod(wanted) != math.prod(feedback.action_shape):
            given, needed = (", ".join(map(str, ["B", *shape])) for shape in (feedback.action_shape, wanted))
            raise ValueError(f"u has shape [{given}]; this problem's actions need [{needed}]")

    @property
    def untraced(self) -> dict[str, str]:
        return self._feedback.untraced | self._plant.untraced

    def run(
        self, starts: Tensor, steps: int, recorded: int = 0, t: float = 0.0, ended: Tensor | None = None
    ) -> tuple[Trajectory, Records | None]:
        """Up to `steps` steps from the time `t`, but for the rows that have `ended`. It records the first rows."""
        buffers = self._buffers(starts, steps, recorded)
        seeding = self._plant.seeding
        seeding.steps += steps
        while True:
            try:
                given = [None if each is None else Whole(each) for each in buffers]
                trajectory = self._kernel(
                    starts, t, ended, steps, seeding.seed, seeding.steps - steps, *given
                )
                break
            except (Retraced, NotFinite) as fault:
                if self._has_effects or (isinstance(fault, NotFinite) and not self._plant.finer()):
                    raise
                self._feedback.restart()
                self._kernel = Kernel(self._run_row, self._plant.backend)
        if buffers.states is None:
            return trajectory, None
        states, actions, rewards = (each.movedim(-1, 0) for each in buffers)
        return trajectory, Records(
            states.to(self._plant.state_type), actions.to(self._feedback.action_type), rewards
        )

    def _buffers(self, starts: Tensor, steps: int, rows: int) -> Records:
        if not rows and len(starts):
            return Records(None, None, None)
        shapes = (steps + 1, starts.shape[1]), (steps, *self._feedback.action_shape), (steps,)
        work = f"recording {rows:,} trajectories of {steps:,} steps"
        needed = 8 * rows * sum(map(math.prod, shapes))
        require_memory(needed, starts.device, work, "pass record=False, or the initial states in parts")
        return Records(
            *(on_huge_pages(starts.new_empty(*shape, rows, dtype=torch.float64)) for shape in shapes)
        )

    def _run_row(
        self,
        x: Vector,
        t: Node,
        ended: Node | None,
        steps: Node,
        seed: Node,
        drawn: Node,
        *buffers: Buffer | None,
    ) -> Trajectory:
        t.graph.has_effects = self._has_effects
        records = None if buffers[0] is None else Records(*buffers)
        was_over = t.graph.operand(False if ended is None else ended)
        if records is not None:
            store(records.states, 0, x)

        def advanced(number: Node, trajectory: Trajectory) -> Trajectory:
            u = self._feedback.act(trajectory.x, trajectory.t, number, t.graph.mask)
            shape = self._plant.action_shape
            at = Inputs(trajectory.x, u if shape is None else vector(leaves(u), tuple(shape)), t=trajectory.t)
            move = self._plant.begin(at, stream_of(seed, drawn + number))
            is_sound = _checked(move, trajectory.x)
            noted = trajectory._replace(
                ended=move.ended,
                notes=self._observer.update(trajectory.notes, at, move),
                length=trajectory.length + 1,
                u=u,
                move=move,
            )
            trajectory = where(move.ended | ~is_sound, noted, self._credited(noted, move))
            if records is not None:
                _record(records, number, trajectory, move.reward)
            return trajectory

        trajectory = Trajectory(x, t, was_over, self._observer.begin(x, t))
        trajectory = repeat(steps, advanced, trajectory, self._goes_on)
        last = trajectory.move

        def finished(state: tuple[Trajectory, Any]) -> tuple[Trajectory, Any]:
            move = self._plant.finish(last)
            return self._credited(state[0], move), move.reward + move.terminal_reward

        trajectory, paid = when(
            trajectory.ended & ~was_over, finished, (trajectory._replace(move=None), last.reward)
        )
        if records is not None:
            when(~self._goes_on(trajectory), lambda _: _fill_the_rest(records, steps, trajectory, paid), ())
        return trajectory._replace(length=trajectory.length.long(), u=None)

    def _goes_on(self, trajectory: Trajectory) -> Node:
        return ~trajectory.ended & self._observer.goes_on(trajectory.notes, trajectory.x)

    def _credited(self, trajectory: Trajectory, move: Move) -> Trajectory:
        worth, decay = move.worth(self._discount)
        return trajectory._replace(
            x=move.next_state,
            t=trajectory.t + move.duration,
            total=trajectory.total + trajectory.decay * worth,
            decay=trajectory.decay * decay,
            lasted=move.duration,
        )


def _checked(move: Move, start: Vector) -> Node:
    """Whether all that a step reports is finite and takes no negative time, or else it rules the action out."""
    graph = start[0].graph
    fields = move.reward, move.ended, move.duration, move.terminal_reward
    reward, ended, duration, paid = map(graph.operand, fields)
    is_sound = all_finite([move.next_state, reward, duration, paid.where(ended, 0.0)]) & (duration >= 0)
    require(is_sound | (ended & (reward == -math.inf)), [start], _refuse_the_step)
    return is_sound


def _refuse_the_step(states: Tensor) -> None:
    raise ValueError(
        f"step returned NaN, infinity or a negative duration from the state {states[0].tolist()}"
    )


def _record(records: Records, number: Node, trajectory: Trajectory, reward: Any, mask: Any = True) -> None:
    store(records.states, number + 1, trajectory.x, mask)
    store(records.actions, number, trajectory.u, mask)
    store(records.rewards, number, reward, mask)


def _fill_the_rest(records: Records, steps: Node, trajectory: Trajectory, paid: Node) -> tuple[()]:
    """The last step as it was finished, and then the same state and action with no reward."""
    last = trajectory.length - 1

    def fill(number: Node, _: tuple[()]) -> tuple[()]:
        _record(records, number, trajectory, paid.where(number == last, 0.0), number >= last)
        return ()

    return repeat(steps, fill, ())
