"""Systems that move in steps: what a step function returns, and the checks on it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.statement.user_functions import Adapted, call_on_batch, with_time
from torchrl_fe.support.checks import as_tensor
from torchrl_fe.support.ranks import current_ranks


class Step(NamedTuple):
    """One step of a batch. A step function may return this, or just its first three fields as a tuple."""

    next_states: Tensor  # [B, d]
    rewards: Tensor  # [B]: paid at once, or evenly over the duration if there is one
    terminated: Tensor  # [B]
    durations: Tensor | None = None  # [B]; 1 if not given
    terminal_rewards: Tensor | None = None  # [B]: paid on arrival where terminated


StepFunction = Callable[..., Any]


class UserStep(Adapted):
    """A system's step, as a function of `Inputs` that are tensors."""

    def __call__(self, x: Tensor, u: Tensor, d: Any = None, w: Any = None, t: Any = 0.0) -> Step:
        return as_step(self.called(self.batches(Inputs(x, u, d, w, t))), x)


def take_step(step: StepFunction, states: Tensor, actions: Tensor, t: float | Tensor = 0.0) -> Step:
    """Call a bare step function, on a copy of the states that it may change, with the types that they have."""
    return as_step(call_on_batch("step", with_time(step, 2, t), states.clone(), actions), states)


def as_step(answer: Any, states: Tensor) -> Step:
    """What a step function returned for the states, with its shapes checked."""
    if not isinstance(answer, tuple | list) or not (len(answer) == 3 or isinstance(answer, Step)):
        raise ValueError("step must return (next states, rewards, terminated) or a fe.Step")
    fields: list[Any] = []
    for name, field in zip(Step._fields, Step(*answer), strict=True):
        if field is None and name in Step._field_defaults:
            fields.append(None)
            continue
        field = as_tensor(f"{name} from step", field, states.device)
        shape = states.shape if name == "next_states" else states.shape[:1]
        if name != "next_states" and field.shape in ((), (len(states), 1)):
            field = field.reshape(-1).expand(shape)
        if field.shape != shape:
            raise ValueError(f"step returned {name} of shape {list(field.shape)}; it must be {list(shape)}")
        if name == "terminated":
            fields.append(field.bool())
        else:
            fields.append(field if field.is_floating_point() else field.double())
    return Step(*fields)


def take_shared_step(step: StepFunction, states: Tensor, actions: Tensor) -> Step:
    """`take_step`, with the batch divided among the ranks of the call."""
    return Step(*current_ranks.get().divided(partial(take_step, step), states, actions))


def is_sound(step: Step) -> Tensor:
    """`[B]`: whether all that the step reports is finite, and takes no negative time."""
    sound = step.next_states.isfinite().all(-1) & step.rewards.isfinite()
    if step.durations is not None:
        sound &= (step.durations >= 0) & (step.durations < torch.inf)
    if step.terminal_rewards is not None:
        sound &= step.terminal_rewards.isfinite() | ~step.terminated
    return sound
