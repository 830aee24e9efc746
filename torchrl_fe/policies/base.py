"""The interface that every policy shares."""

import copy
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from torchrl_fe.export import Budget, export
from torchrl_fe.graph.functions import RowFunction
from torchrl_fe.interop import adapters
from torchrl_fe.interop.runner import Runner
from torchrl_fe.laws.action_table import ActionTable
from torchrl_fe.laws.base import ConstrainedLaw, Law, Time, times_of
from torchrl_fe.laws.controller import Controller
from torchrl_fe.laws.coverage import Coverage
from torchrl_fe.laws.memory import Memory
from torchrl_fe.models.constraints import Allowed, on_observations, permitted
from torchrl_fe.policies.files import version_for
from torchrl_fe.policies.module import TensorsAndSettings
from torchrl_fe.policies.traces import decision_of
from torchrl_fe.statement.compilation import spread_rows
from torchrl_fe.statement.user_functions import require_function
from torchrl_fe.support.archives import POLICY_FILE, Archive, write_archive
from torchrl_fe.support.checks import as_floats, as_plain_array, as_states
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.discounting import Discount
from torchrl_fe.support.options import refuse_options
from torchrl_fe.support.outputs import FilePath
from torchrl_fe.support.threads import yielding_the_cores
from torchrl_fe.support.tracing import current_tracer

_CLOCK_ROUNDING = 1e-6  # of a step; times are sums of durations, which round
_WORTH_A_THREAD = 1 << 14  # states
_PAIRS_PER_PART = 1 << 16
_PAIRS_PER_DEVICE_PART = 1 << 21


class Policy(TensorsAndSettings):
    """A feedback law. It holds only tensors and settings, so it acts the same after `save` and `load`.

    Methods take one state `[d]` or any batch `[..., d]`, and return tensors on the policy's device. With a
    horizon they also need the time `t` since the start: one number, or one for each state.

    Attributes:
        actions: the action set, which orders the columns of `q_values`.
        action_names: what the actions stand for, if they were words.
        bounds: `[3, d]`, the low corner, the middle and the high corner of the region it knows.
        constrained: whether it was made with `allowed=`, and so needs that function to act.
        observed: how many variables an observation has. With `history=`, a state has more.
        report: how it was made and how far to trust it.
    """

    kind: ClassVar[str]  # its name in a file
    _allowed: Allowed | None = None
    _table: ActionTable | None = None  # that it acts by, while a compact export is scored
    action_space: Any = None  # a Gymnasium space, for `predict`
    actions: Tensor
    bounds: Tensor
    values: Tensor

    def _adopt(self, settings: dict[str, Any]) -> None:
        super()._adopt(settings)
        self.dimension: int = self.bounds.shape[1]
        self.gamma: float = settings["gamma"]
        rate = settings.get("discount_rate")
        self.discount = Discount.of(self.gamma) if rate is None else Discount(self.gamma, rate)
        self.horizon: float | None = settings["horizon"]
        self.state_names: list[str] | None = settings["state_names"]
        self.action_names: list[str] | None = settings["action_names"]
        self.constrained: bool = settings.get("constrained", False)
        self.memory = Memory.from_settings(settings) if "memory" in settings else None
        self.observed = self.dimension if self.memory is None else self.memory.observed

    @property
    def device(self) -> torch.device:
        return self._buffers["actions"].device  # type: ignore[union-attr]

    @property
    def steps(self) -> int:
        """How many decisions the horizon holds."""
        raise NotImplementedError

    @property
    def free_law(self) -> Law:
        """The plain data that it acts from, before any constraint."""
        return self._derived()

    @property
    def law(self) -> Law:
        """The same under the function that it is `obeying`, if any."""
        law = self.free_law
        mask = self.mask
        return law if mask is None else ConstrainedLaw(law, mask, len(self.actions))

    @property
    def mask(self) -> Allowed | None:
        """That function, of the policy's own states."""
        return self._allowed if self.memory is None else on_observations(self._allowed, self.observed)

    @property
    def is_continuous(self) -> bool:
        """Whether it acts between `actions` too."""
        return False

    @property
    def period(self) -> float | None:
        """The time from one action to the next that it was made for. None if it may be acted on at any."""
        return self.settings.get("period")

    def covers(self, x: Any) -> Tensor:
        """Whether each state is inside the box, or the data. Outside, `act` answers all the same, from no knowledge."""
        return self._answer(lambda states, t: self._coverage.covers(states), x, 0)

    @property
    def _coverage(self) -> Coverage:
        self._derived()
        snapshot: Any = self._cache.snapshot
        snapshot.coverage = snapshot.coverage or self._derive_coverage()
        return snapshot.coverage

    def _derive_coverage(self) -> Coverage:
        raise NotImplementedError

    def runner(self) -> Runner:
        """Something to call with each observation in turn. It keeps the history and the time for you."""
        return Runner(self.obeying(None))

    def act(self, x: Any, t: Any = 0, *, allowed: Allowed | None = None) -> Tensor:
        """The best action at each state, as the user gave it. Equal values go to the first action."""
        policy = self.obeying(allowed)
        action = policy._act_on_one_state(x, t)
        return policy._answer(policy._act, x, t) if action is None else action

    def _act_on_one_state(self, x: Any, t: Any) -> Tensor | None:
        """The short way, for what a control loop passes. None sends anything else the long way, with its checks."""
        state = as_plain_array(x)
        if state is None or state.shape not in ((self.dimension,), (1, self.dimension)):
            return None
        if type(t) not in (int, float) or t < 0 or (self.horizon is not None and self.expired(t)):
            return None
        if not self._is_compiled or self.device.type != "cpu" or torch.jit.is_tracing():
            return None
        law = self._kept_trace().on_one_row
        return None if law is None else law((state, t), is_a_batch=state.ndim == 2)

    def _act(self, states: Tensor, t: Time) -> Tensor:
        if self._is_compiled and (law := self._kept_trace()).trace is not None:
            return law.on_batch(states, t)[0]
        return self.decide(states, t)

    @property
    def _is_compiled(self) -> bool:
        """Only a trace that holds none of the user's code can be kept, and another would cost more than it saves."""
        return self._holds_only_data and self.backend != "torch" and current_tracer.get() is None

    @property
    def is_traceable(self) -> bool:
        """Whether its law is arithmetic and look-ups for each state, with no search and no history."""
        return False

    @property
    def _holds_only_data(self) -> bool:
        return self._allowed is None and self._table is None and self.is_traceable

    def traced_law(self, starts: Tensor) -> RowFunction | None:
        """`decide`, for a graph. None for a kind of policy that is never traced."""
        if not self.is_traceable:
            return None
        return self._kept_trace() if self._holds_only_data else self._new_trace(spread_rows(starts).double())

    def _kept_trace(self) -> RowFunction:
        self._derived()
        snapshot: Any = self._cache.snapshot
        snapshot.compiled = snapshot.compiled or self._new_trace()
        return snapshot.compiled

    def _new_trace(self, *starts: Tensor) -> RowFunction:
        return decision_of(self._on_the_reference(), starts, self._holds_only_data)

    def value(self, x: Any, t: Any = 0, *, allowed: Allowed | None = None) -> Tensor:
        """The model's estimate of the return from each state."""
        return self._answer(self.obeying(allowed).law.values, x, t)

    def q_values(self, x: Any, t: Any = 0, *, allowed: Allowed | None = None) -> Tensor:
        """`[..., m]`: the same, for each first action. An action that is ruled out has -inf."""
        return self._answer(self.obeying(allowed).law.q_values, x, t)

    def forward(self, x: Any, t: Any = 0) -> Tensor:
        """`act`, for use as a module."""
        # The kernels are already compiled, and torch.compile cannot see into them.
        return (torch.compiler.disable(self.act) if torch.compiler.is_compiling() else self.act)(x, t)

    def obeying(self, allowed: Allowed | None) -> Self:
        """This policy, sharing its tensors, but taking only actions for which `allowed(x)` `[B, m]` is true."""
        if allowed is not None:
            require_function("allowed", allowed)
            bound = copy.copy(self)
            bound._allowed = allowed
            return bound
        if self.constrained and self._allowed is None:
            raise ValueError(
                "this policy was made with constraints; pass the same function as allowed= (--allowed)"
            )
        return self

    @ignoring_the_default_device
    def save(self, path: FilePath) -> None:
        """Write a safetensors file that `fe.load` reads. It replaces only a policy, whole or not at all."""
        self._require_only_data("saved")
        archive = self.archive()
        write_archive(path, POLICY_FILE, archive, version_for(archive))

    def archive(self) -> Archive:
        """What a file holds."""
        return Archive(
            self.kind, dict(self.named_buffers()), {"settings": self.settings, "report": self.report}
        )

    def export(
        self,
        path: FilePath,
        *,
        precision: str = "float32",
        max_bytes: int | None = None,
        score: Callable[[Any], Any] | None = None,
    ) -> dict[str, Any]:
        """Write a controller in C, with its header, or in ONNX, as the name ends. Returns a report of what it needs.

        Args:
            precision: the type of its inputs, "float32" or "float64".
            max_bytes: of flash, for C. If the policy is larger, a compact table of its actions is written.
            score: `policy -> number`, such as a mean return. The report then gives it for both of them.
        """
        return self._export(self.controller, path, precision, max_bytes, score)

    @ignoring_the_default_device
    def _export(
        self, controller: Callable[[], Controller], path: FilePath, precision: str, max_bytes: Any, score: Any
    ) -> dict[str, Any]:
        self._require_only_data("exported")
        if max_bytes is None:
            refuse_options("applies only with max_bytes", score=score)
            return export(controller(), path, precision, None)
        if score is not None and not callable(score):
            raise ValueError(f"score must be a function of a policy, got {score!r:.80}")
        scored = score and (lambda table: float(score(self._acting_by(table))))
        return export(controller(), path, precision, Budget(max_bytes, self._unconstrained().decide, scored))

    def _acting_by(self, table: ActionTable | None) -> Self:
        twin = copy.copy(self)
        twin._table = table
        return twin

    def _unconstrained(self) -> "Policy":
        twin = copy.copy(self)
        twin._allowed = None
        return twin

    def controller(self) -> Controller:
        """What an export is written from."""
        labels = {name: getattr(self, name) for name in ("state_names", "action_names", "gamma", "horizon")}
        on_the_cpu = self if self.device.type == "cpu" else copy.copy(self).cpu()
        return Controller(
            acting=on_the_cpu._for_an_export,
            law=self.free_law,
            coverage=on_the_cpu._coverage,
            actions=self.actions,
            limits=None if self.constrained else self.action_limits,
            bounds=self.bounds,
            horizon=self.horizon,
            period=self.period,
            takes_mask=self.constrained,
            labels=labels,
            memory=self.memory,
        )

    @property
    def action_limits(self) -> Tensor | None:
        """`[2, c]`, of continuous actions."""
        return None

    def _for_an_export(self, table: ActionTable | None, is_float32: bool) -> Self:
        twin = self._on_the_reference()
        twin._table = table and table.on_the_cpu()
        if is_float32:
            twin._remember(twin.free_law.for_float32())
        return twin

    def _require_only_data(self, use: str) -> None:
        """A file would silently lose a constraint that the policy was not made with."""
        if self._table is not None:
            raise ValueError(f"the compact form of a policy is only for scoring, and cannot be {use}")
        if self._allowed is not None and not self.constrained:
            raise ValueError(f"the function given to obeying cannot be {use}; make the policy with allowed=")

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[Any, Any]:
        """`act` in NumPy, shaped for Gymnasium, as Stable-Baselines3 calls it. `state` keeps time and history.

        Unless `action_space` is set, whole numbers from 0 up count as discrete and all others as continuous.
        All of its probability is on one action, so `deterministic` gives that action either way.
        """
        return adapters.predict(self, observation, state, episode_start)

    def as_tensordict_module(self, env: Any) -> torch.nn.Module:
        """An actor for a TorchRL `env`, in its action encoding. A horizon needs the `StepCounter` transform."""
        return adapters.tensordict_module(self, env)

    def decide(self, states: Tensor, t: Time, running: Tensor | None = None) -> Tensor:
        """`act` for a batch that is known to be valid. Only constraints make it wait for the device."""
        if self._table is None:
            return self._decide(states, t, running)
        mask = self.mask
        return self._table.decide(
            states, t, None if mask is None else permitted(mask, states, len(self.actions), t)
        )

    def _decide(self, states: Tensor, t: Time, running: Tensor | None = None) -> Tensor:
        law = self.law
        return self.actions.index_select(0, law.choose(states, law.scores(states, t), running))

    def expired(self, times: Any) -> Any:
        """Whether each time is at or past the horizon."""
        if self.horizon is None:
            return torch.zeros_like(times, dtype=torch.bool)
        return times >= self.horizon * (1 - _CLOCK_ROUNDING / self.steps)

    @ignoring_the_default_device
    def _answer(self, question: Callable[[Tensor, Time], Tensor], x: Any, t: Any) -> Tensor:
        if torch.jit.is_tracing():  # a trace would keep the example's answers as constants
            raise ValueError("a policy cannot be traced; use policy.export to run it without Python")
        states, batch = self._as_states("x", x)
        times = 0.0 if self.horizon is None and type(t) is int and t == 0 else self._checked_time(t, batch)
        if states.shape[0] == 1:  # a control loop asks for one state, and counts microseconds
            answer = question(states, times)
        else:
            with yielding_the_cores() if len(states) >= _WORTH_A_THREAD else nullcontext():
                answer = torch.cat([question(*part) for part in self._parts(states, times)])
        return answer.reshape(batch + answer.shape[1:])

    def _as_states(self, name: str, x: Any) -> tuple[Tensor, torch.Size]:
        try:
            return as_states(name, x, self.dimension, self.device)
        except ValueError as error:
            if self.observed == self.dimension:
                raise
            raise ValueError(
                f"{error}. The state holds a history, {self.state_names}; give observations to policy.runner(), "
                "or fit with a history of 0"
            ) from None

    def _part_size(self, states: Tensor) -> int:
        return (_PAIRS_PER_PART if states.is_cpu else _PAIRS_PER_DEVICE_PART) // self.actions.shape[0] + 1

    def _parts(self, states: Tensor, t: Time) -> Iterator[tuple[Tensor, Time]]:
        """Pieces of a batch whose working memory is bounded."""
        size = self._part_size(states)
        if states.shape[0] <= size:
            yield states, t
            return
        for start in range(0, len(states), size):
            rows = slice(start, start + size)
            yield states[rows], times_of(t, rows)

    def _checked_time(self, t: Any, batch: torch.Size) -> Time:
        times = as_floats("t", t).double()
        if times.ndim and times.shape != batch:
            raise ValueError(
                f"t has shape {list(times.shape)}; give one time, or {list(batch)} for these states"
            )
        wrong = times[(times < 0) | self.expired(times)]
        if len(wrong):
            limit = "" if self.horizon is None else f" and below the horizon, {self.horizon:g}"
            raise ValueError(f"t = {float(wrong[0]):g} must be at least 0{limit}")
        return times.flatten().to(self.device) if times.ndim else float(times)

    def extra_repr(self) -> str:
        horizon = "" if self.horizon is None else f", horizon={self.horizon:g}"
        return f"dimension={self.dimension}, actions={len(self.actions)}, gamma={self.gamma:g}{horizon}"


def require_policy(policy: Any) -> None:
    """Raise unless it is one of ours."""
    if not isinstance(policy, Policy):
        raise ValueError(
            f"policy must be a fe.Policy, got {type(policy).__name__}; fe.load opens a saved one"
        )
