"""The interface that every policy shares."""

import copy
import json
import os
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from torchrl_fe.archives import write_archive
from torchrl_fe.checks import as_floats, as_states
from torchrl_fe.inputs.constraints import Allowed, permitted, require_a_way_on
from torchrl_fe.policies import adapters

Time = float | Tensor  # since the start: one for all states, or one for each

_CLOCK_ROUNDING = 1e-6  # of a step; times are sums of durations, which round


class Policy(torch.nn.Module):
    """A feedback law. It holds only tensors and settings, so it acts the same after `save` and `load`.

    Methods take one state `[d]` or any batch `[..., d]`, and return tensors on the policy's device. With a
    horizon they also need the time `t` since the start: one number, or one for each state.

    Attributes:
        actions: the action set, which orders the columns of `q_values`.
        action_names: what the actions stand for, if they were words.
        bounds: `[3, d]`, the low corner, the middle and the high corner of the region it knows.
        constrained: whether it was made with `allowed=`, and so needs that function to act.
        report: how it was made and how far to trust it.
    """

    kind: ClassVar[str]  # its name in a file
    _allowed: Allowed | None = None
    action_space: Any = None  # a Gymnasium space, for `predict`
    actions: Tensor
    bounds: Tensor
    values: Tensor

    def __init__(self, tensors: dict[str, Tensor], settings: dict[str, Any], report: dict[str, Any]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)
        self.report, self.backend = report, "auto"
        self.dimension: int = self.bounds.shape[1]
        self._adopt(settings)

    def _adopt(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.gamma: float = settings["gamma"]
        self.horizon: float | None = settings["horizon"]
        self.state_names: list[str] | None = settings["state_names"]
        self.action_names: list[str] | None = settings["action_names"]
        self.constrained: bool = settings.get("constrained", False)
        self._derived: dict[str, Any] = {}  # built from the tensors on first use, such as search trees

    @property
    def device(self) -> torch.device:
        return self.actions.device

    def act(self, x: Any, t: Any = 0, *, allowed: Allowed | None = None) -> Tensor:
        """The best action at each state, as the user gave it. Equal values go to the first action."""
        return self._answer(self.obeying(allowed).decide, x, t)

    def value(self, x: Any, t: Any = 0, *, allowed: Allowed | None = None) -> Tensor:
        """The model's estimate of the return from each state."""
        return self._answer(self.obeying(allowed)._permitted_value, x, t)

    def q_values(self, x: Any, t: Any = 0, *, allowed: Allowed | None = None) -> Tensor:
        """`[..., m]`: the same, for each first action. An action that is ruled out has -inf."""
        return self._answer(self.obeying(allowed)._permitted_q_values, x, t)

    def forward(self, x: Any, t: Any = 0) -> Tensor:
        return self.act(x, t)

    def obeying(self, allowed: Allowed | None) -> Self:
        """This policy, sharing its tensors, but taking only actions for which `allowed(x)` `[B, m]` is true."""
        if allowed is not None:
            bound = copy.copy(self)
            vars(bound).update(_allowed=allowed, _buffers=dict(self._buffers))
            return bound
        if self.constrained and self._allowed is None:
            raise ValueError(
                "this policy was made with constraints; pass the same function as allowed= (--allowed)"
            )
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file that `fe.load` reads. An existing file is replaced whole or not at all."""
        self.require_no_bound_function("saved")
        write_archive(
            path, self.kind, dict(self.named_buffers()), {"settings": self.settings, "report": self.report}
        )

    def require_no_bound_function(self, use: str) -> None:
        """A file would silently lose a constraint that the policy was not made with."""
        if self._allowed is not None and not self.constrained:
            raise ValueError(f"the function given to obeying cannot be {use}; make the policy with allowed=")

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX file that takes float32 `state` `[B, d]` and gives `action`, `value` and `q_values`."""
        from torchrl_fe.export import export_onnx

        export_onnx(self, path)

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[Any, Any]:
        """`act` in NumPy, shaped for Gymnasium, as Stable-Baselines3 calls it. `state` counts a horizon's steps.

        Unless `action_space` is set, whole numbers from 0 up count as discrete and all others as continuous.
        """
        return adapters.predict(self, observation, state, episode_start)

    def as_tensordict_module(self, env: Any) -> torch.nn.Module:
        """An actor for a TorchRL `env`, in its action encoding. A horizon needs the `StepCounter` transform."""
        from tensordict.nn import TensorDictModule

        keys = ["observation"] if self.horizon is None else ["observation", "step_count"]
        return TensorDictModule(adapters.SpecActor(self, env), keys, ["action"], strict=True)

    def decide(self, states: Tensor, t: Time, running: Tensor | None = None) -> Tensor:
        """`act` for a batch that is known to be valid. Only constraints make it wait for the device."""
        return self.actions.index_select(0, self._best(states, self._permitted_q_values(states, t), running))

    def _best(self, states: Tensor, q: Tensor, running: Tensor | None = None) -> Tensor:
        if self._allowed is not None:
            stuck = q.amax(1) == -torch.inf
            require_a_way_on(states, stuck if running is None else stuck & running)
        return q.argmax(1)

    def _permitted(self, states: Tensor) -> Tensor | None:
        return None if self._allowed is None else permitted(self._allowed, states, len(self.actions))

    def _permitted_q_values(self, states: Tensor, t: Time) -> Tensor:
        q, mask = self._q_values(states, t), self._permitted(states)
        return q if mask is None else q.where(mask, -torch.inf)

    def _permitted_value(self, states: Tensor, t: Time) -> Tensor:
        values, mask = self._value(states, t), self._permitted(states)
        return values if mask is None else values.where(mask.any(1), -torch.inf)

    def expired(self, times: Tensor) -> Tensor:
        if self.horizon is None:
            return torch.zeros_like(times, dtype=torch.bool)
        return times >= self.horizon * (1 - _CLOCK_ROUNDING / self.steps)

    @property
    def steps(self) -> int:
        """How many decisions the horizon holds."""
        raise NotImplementedError

    def _q_values(self, states: Tensor, t: Time) -> Tensor:
        raise NotImplementedError

    def _value(self, states: Tensor, t: Time) -> Tensor:
        return self._q_values(states, t).amax(1)

    def _answer(self, question: Callable[[Tensor, Time], Tensor], x: Any, t: Any) -> Tensor:
        states, batch = as_states("x", x, self.dimension, self.device)
        times = 0.0 if self.horizon is None else self._checked_time(t, batch)
        answers = [question(*part) for part in self._parts(states, times)]
        answer = answers[0] if len(answers) == 1 else torch.cat(answers)
        return answer.reshape(batch + answer.shape[1:])

    def _parts(self, states: Tensor, t: Time) -> Iterator[tuple[Tensor, Time]]:
        """Pieces of a batch whose working memory is bounded."""
        size = (1 << 16 if states.is_cpu else 1 << 21) // self.actions.shape[0] + 1
        if states.shape[0] <= size:
            yield states, t
            return
        for start in range(0, len(states), size):
            yield states[start : start + size], t[start : start + size] if isinstance(t, Tensor) else t

    def _checked_time(self, t: Any, batch: torch.Size) -> Time:
        times = as_floats("t", t).double()
        if times.ndim and times.shape != batch:
            raise ValueError(
                f"t has shape {list(times.shape)}; give one time, or {list(batch)} for these states"
            )
        wrong = times[(times < 0) | self.expired(times)]
        if len(wrong):
            raise ValueError(
                f"t = {float(wrong[0]):g} must be at least 0 and below the horizon, {self.horizon:g}"
            )
        return times.flatten().to(self.device) if times.ndim else float(times)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a change of device but not of type: rounding would merge states and corrupt the values."""

        def move(tensor: Tensor) -> Tensor:
            probe = fn(tensor.new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        before = self.device
        super()._apply(move, recurse)
        if self.device != before:
            self._derived = {}
            self.backend = "torch" if self.backend == "torch" else "auto"
        return self

    def get_extra_state(self) -> Tensor:
        """The settings belong in the state dict, since the tensors mean nothing without them."""
        return torch.tensor(list(json.dumps(self.settings).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self._adopt(json.loads(bytes(state.tolist())))

    def extra_repr(self) -> str:
        horizon = "" if self.horizon is None else f", horizon={self.horizon:g}"
        return f"dimension={self.dimension}, actions={len(self.actions)}, gamma={self.gamma:g}{horizon}"
