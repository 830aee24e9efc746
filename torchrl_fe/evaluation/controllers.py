"""The controllers that a closed loop takes: a policy, a pure function, an object that acts, or listed actions."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.graph.control import call, require
from torchrl_fe.graph.functions import RowFunction
from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.operations import REAL, kind_of
from torchrl_fe.graph.trees import Vector, all_finite, vector
from torchrl_fe.policies.base import Policy
from torchrl_fe.simulation.closed_loop import Feedback
from torchrl_fe.simulation.plants import Plant
from torchrl_fe.statement.compilation import preferring_the_cpu, spread_rows
from torchrl_fe.statement.user_functions import call_on_batch, with_time
from torchrl_fe.support.checks import as_tensor, first_row_not_finite, require_finite

_TRIED_STATES = 64


def is_a_sequence(controller: Any) -> bool:
    """Whether it is actions to take in open loop."""
    return isinstance(controller, Tensor | np.ndarray | list | tuple | range)


def has_act(controller: Any) -> bool:
    """A network may keep its activation under that name, so on a callable only a method counts."""
    return callable(getattr(type(controller) if callable(controller) else controller, "act", None))


def feedback_of(controller: Any, starts: Tensor, plant: Plant) -> Feedback:
    """For a run from these states. Listed actions must be `[B, T, ...]` or `[1, T, ...]` by now."""
    if isinstance(controller, Policy):
        return PolicyFeedback(controller, starts, plant)
    if isinstance(controller, Tensor):
        return OpenLoop(controller)
    if has_act(controller):
        return Actor(controller.act, starts, plant)
    return FunctionFeedback(controller, starts)


def require_controller(controller: Any) -> None:
    """Raise unless it chooses actions."""
    if not (callable(controller) or has_act(controller)):
        raise ValueError(
            "policy must be a fe.Policy, a function of a batch of states or an object with act, "
            f"got {type(controller).__name__}; fe.load opens a saved one"
        )


def actions_from(function: Callable[..., Any], states: Tensor, t: float | Tensor = 0.0) -> Tensor:
    """`[B]` or `[B, c]`: what a user's controller gives for states that it may change."""
    with torch.no_grad():
        returned = call_on_batch("the controller", with_time(function, 1, t), states)
    actions = as_tensor("the result of the controller", returned, states.device)
    actions = actions if actions.ndim else actions.expand(len(states))
    if actions.ndim > 2 or len(actions) != len(states):
        raise ValueError(
            f"the controller returned shape {list(actions.shape)} for {len(states)} states; "
            "it must return [B] or [B, c], a row for each state of the batch"
        )
    return actions


def type_of_the_states(function: Any, starts: Tensor) -> torch.dtype:
    """A network's own. Any other function gets float64, unless it works only in float32."""
    if isinstance(function, torch.nn.Module):
        return next(function.parameters(), starts.double()).dtype
    for dtype in (torch.float64, torch.float32):
        with suppress(ValueError):
            actions_from(function, starts[:_TRIED_STATES].to(dtype, copy=True))
            return dtype
    return torch.float64


def _refuse_the_action(states: Tensor, *_: Tensor) -> None:
    raise ValueError(f"the controller returned NaN or infinity at the state {states[0].tolist()}")


class PolicyFeedback(Feedback):
    """A law on a mesh is traced. Any other decides for the whole batch, and a history is kept beside the loop."""

    def __init__(self, policy: Policy, starts: Tensor, plant: Plant) -> None:
        super().__init__()
        self._policy = policy
        self._plant = plant
        self._remembered: Tensor | None = None
        self._law = policy.traced_law(starts[:, : policy.observed])
        self.untraced = self.untraced if self._law is None else self._law.untraced
        self.action_shape = tuple(policy.actions.shape[1:])
        self.action_type = policy.actions.dtype

    def act(self, x: Vector, t: Node, number: Node, running: Node) -> Any:
        policy = self._policy
        x = x[: policy.observed]
        if policy.horizon is not None:
            require(~policy.expired(t), [t], self._refuse_the_time)
        if self._law is not None and t.graph.may_trace and self._law.trace is not None:
            return self._law(x, t)[0]
        results = [(kind_of(self.action_type), self.action_shape)]
        return call(self._decided, [x, t, running], results, is_pure=policy.memory is None)[0]

    def restart(self) -> None:
        self._remembered = None

    def _decided(self, states: Tensor, t: Tensor, running: Tensor) -> list[Tensor]:
        policy = self._policy
        memory = policy.memory
        states = states.to(self._plant.state_type)
        if memory is None:
            return [policy.decide(states, t, running)]
        remembered = t.new_zeros(len(t), memory.size) if self._remembered is None else self._remembered
        actions = policy.decide(memory.state(states, remembered), t, running)
        self._remembered = memory.after(states, actions, remembered)
        return [actions]

    def _refuse_the_time(self, t: Tensor) -> None:
        raise ValueError(
            f"a step at t = {float(t):g} goes past the policy's horizon, {self._policy.horizon:g}; take fewer steps"
        )


class FunctionFeedback(Feedback):
    """A bare function is promised to be pure, so it is traced."""

    def __init__(self, function: Callable[..., Any], starts: Tensor) -> None:
        super().__init__()
        self._function = function
        states = starts.to(type_of_the_states(function, starts))
        examples = spread_rows(states)
        times = examples.new_zeros(len(examples), dtype=torch.float64)
        self._state_type = states.dtype
        self._traced = RowFunction(
            "the controller", self._actions, lambda: [examples, times], self.untraced, device=starts.device
        )
        self._traced.require_finite = self._require_finite
        tried = (
            states if self._traced.trace is None else examples
        )  # a function that is called gets the whole batch
        first = preferring_the_cpu(lambda device: self._pure_answer(tried.to(device)), starts.device)
        self._traced.results = [(kind_of(first.dtype), tuple(first.shape[1:]))]
        self.action_shape = tuple(first.shape[1:])
        self.action_type = first.dtype

    def act(self, x: Vector, t: Node, number: Node, running: Node) -> Any:
        return self._traced(x, t)[0]

    def _actions(self, states: Tensor, t: Tensor) -> list[Tensor]:
        return [actions_from(self._function, states.to(self._state_type), t)]

    def _require_finite(self, states: Tensor, t: Tensor) -> None:
        if (
            self._traced.trace is None
            or first_row_not_finite(self._actions(states.clone(), t)[0]) is not None
        ):
            _refuse_the_action(states)

    def _pure_answer(self, states: Tensor) -> Tensor:
        return pure_answer(self._function, states, self._traced.keeps_state)


def pure_answer(function: Callable[..., Any], states: Tensor, keeps_state: bool = False) -> Tensor:
    """A function's actions for the states, which must be the same again after it has seen others."""
    first = None if keeps_state else actions_from(function, states.clone()).clone()
    if first is not None:
        actions_from(function, states.roll(1, 0))
        if torch.equal(first.nan_to_num(), actions_from(function, states.clone()).nan_to_num()):
            return first
    raise ValueError(
        "the controller keeps state or is random, but a bare function must be pure, since it is compiled; "
        "make it an object with an act(x) method, which is called once a step with the whole batch"
    )


class Actor(Feedback):
    """An object's `act` may keep state, so it is called exactly once a step. The first call shows its actions' form."""

    has_effects = True

    def __init__(self, act: Callable[..., Any], starts: Tensor, plant: Plant) -> None:
        super().__init__()
        self._act = act
        self._plant = plant
        self._first: Tensor | None = actions_from(act, starts.to(plant.state_type, copy=True))
        self.action_shape = tuple(self._first.shape[1:])
        self.action_type = self._first.dtype

    def act(self, x: Vector, t: Node, number: Node, running: Node) -> Any:
        (u,) = call(self._actions, [x, t, running], [(REAL, self.action_shape)], is_pure=False)
        require(all_finite(u), [x], _refuse_the_action)
        return u

    def _actions(self, states: Tensor, t: Tensor, running: Tensor) -> list[Tensor]:
        actions, self._first = self._first, None
        if actions is None:
            actions = actions_from(self._act, states.to(self._plant.state_type), t.where(running, t.max()))
        if actions.shape[1:] != self.action_shape:
            raise ValueError(
                f"act returned shape {list(actions.shape)}, after {[len(t), *self.action_shape]}"
            )
        self.action_type = torch.promote_types(self.action_type, actions.dtype)
        return [actions]


class OpenLoop(Feedback):
    """Actions `[B, T, ...]`, or `[1, T, ...]` for all rows, whatever the states are."""

    def __init__(self, actions: Tensor) -> None:
        super().__init__()
        self._table = actions.double().contiguous()
        self.action_shape = tuple(actions.shape[2:])
        self.action_type = actions.dtype

    def act(self, x: Vector, t: Node, number: Node, running: Node) -> Any:
        graph = t.graph
        width = math.prod(self.action_shape)
        stride = self._table[0].numel() if len(self._table) > 1 else 0
        first = graph.row() * graph.setting(stride) + number * width
        table = graph.table(self._table)
        return vector((table[first + place] for place in range(width)), self.action_shape)


def as_sequence(given: Any, batch: torch.Size, steps: int | None, device: torch.device) -> Tensor:
    """`[B, T, ...]`, from actions with the starts' batch axes; or `[1, T, ...]`, from one sequence for them all."""
    actions = as_tensor("the actions", given, device)
    require_finite("the actions", actions)
    if actions.ndim == 1 or (not batch and actions.ndim == 2 and len(actions) > 1):
        actions = actions[None]
    elif batch and actions.shape[: len(batch)] == batch and actions.ndim > len(batch):
        actions = actions.flatten(0, len(batch) - 1)
    if not 2 <= actions.ndim <= 3 or len(actions) not in (1, batch.numel()):
        raise ValueError(
            f"the actions have shape {list(np.shape(given))}; these starts need {[*batch, 'T']} or "
            f"{[*batch, 'T', 'c']}, or [1, T] or [1, T, c] for one sequence for all".replace("'", "")
        )
    if actions.shape[1] < (steps or 1):
        raise ValueError(
            f"steps = {steps or 1} needs as many actions for each start, but there are {actions.shape[1]}"
        )
    return actions
