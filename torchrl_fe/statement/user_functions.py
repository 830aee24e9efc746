"""Calls the user's batched functions, and says what is wrong with them."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.graph.columns import filled
from torchrl_fe.graph.operations import kind_of
from torchrl_fe.graph.trees import vector
from torchrl_fe.statement.compilation import Compilation
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.support.checks import as_tensor, first_row_not_finite
from torchrl_fe.support.tracing import current_tracer

_ROUNDING = 1e-4  # relative; float32 products may round differently in a batch of another size
_SPARE_ROWS = 5  # so that a trial batch is never square, which would let x[0] pass for x[:, 0]


def require_function(name: str, function: Any) -> None:
    """Raise unless it can be called."""
    if not callable(function):
        raise ValueError(f"{name} must be a function of a batch of states, got {function!r:.80}")


def takes_time(function: Any, count: int) -> bool:
    """Whether it has a parameter named t, besides the `count` that it is always called with."""
    if hasattr(function, "takes_time"):
        return bool(function.takes_time)
    if type(function) is FunctionType and "t" not in function.__code__.co_varnames and not vars(function):
        return False  # far sooner than a signature would say so
    try:
        parameters = _parameters(function)
    except (TypeError, ValueError):  # None, or a built-in
        return False
    return "t" in parameters and len(parameters) > count


def _parameters(function: Any) -> Any:
    return inspect.signature(
        function.forward if isinstance(function, torch.nn.Module) else function
    ).parameters


def with_time(function: Callable[..., Any], count: int, t: float | Tensor) -> Callable[..., Any]:
    """A function of only those `count` batches. If it takes the time, it gets that as `[B]`."""
    if not takes_time(function, count):
        return function
    place = list(_parameters(function)).index("t")

    def timed(*batches: Tensor) -> Any:
        states = batches[0]
        dtype = states.dtype if states.is_floating_point() else torch.float64
        times = torch.as_tensor(t, dtype=dtype, device=states.device).expand(len(states)).clone()
        return (
            function(*batches, t=times)
            if place >= count
            else function(*batches[:place], times, *batches[place:])
        )

    return timed


def require_horizon(timed_functions: list[str], horizon: float | None) -> None:
    """Time is the layer of a backward induction, so there must be one."""
    if timed_functions and horizon is None:
        raise ValueError(
            f"{timed_functions[0]} takes the time t, which needs a horizon; give horizon=, or for a cycle that "
            "never ends, make the time a periodic axis of the state"
        )


def call_on_batch(
    name: str,
    function: Callable[..., Any],
    *arguments: Tensor,
    suspects: tuple[type[Exception], ...] = (RuntimeError, IndexError, TypeError),
) -> Any:
    """`function(*arguments)`. The errors that a function written for one state raises get an explanation."""
    try:
        return function(*arguments)
    except suspects as error:
        if not arguments[0].is_cpu and "cuda" in str(error).lower():
            raise ValueError(
                f"{name} raised {type(error).__name__}: {error}; it gets tensors on {arguments[0].device}, so move "
                "its own there with .to(x), or work on the CPU"
            ) from error
        is_about_types = "dtype" in str(error) or "scalar type" in str(error)
        hint = f"it gets {arguments[0].dtype}, so convert that" if is_about_types else _batching(arguments)
        raise ValueError(f"{name} raised {type(error).__name__}: {error}; {hint}") from error


def _batching(arguments: Sequence[Tensor]) -> str:
    shapes = " and ".join(f"{name} {list(batch.shape)}" for name, batch in zip("xu", arguments, strict=False))
    return f"it is called with a batch of states, {shapes}, so write x[:, 0] for x[0] and reduce with dim=1"


class NotFinite(ValueError):
    """A function returned NaN or infinity."""


@dataclass(frozen=True)
class _OfBatches:
    function: Callable[[Inputs], Sequence[Tensor]]

    def __call__(self, x: Tensor, u: Tensor, d: Tensor, t: Tensor) -> Sequence[Tensor]:
        return self.function(Inputs(x, u, d, t=t))


class Adapted:
    """A user's function, as one of `Inputs`.

    Args:
        function: None if it was not given.
        roles: the batches that it takes, in order, as letters of "xudw". It gets `t` if it has that parameter.
        dtype: what they come as.
        calm: the disturbance that it gets if there is no other.
        bounds: those of an `Interval`, to which its action is clipped.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any] | None,
        roles: str = "x",
        dtype: torch.dtype = torch.float64,
        calm: Tensor | None = None,
        compilation: Compilation | None = None,
        bounds: Any = None,
    ) -> None:
        if function is not None:
            require_function(name, function)
        self.name = name
        self.function = function
        self.is_given = function is not None
        self._bounds = bounds if "u" in roles and self.is_given else None
        self.takes_time = takes_time(function, len(roles)) or bool(self._bounds and bounds.takes_time)
        self.roles = roles + "t" * self.takes_time
        self._dtype = dtype
        self._calm = calm
        self._compilation = compilation

    def batches(self, at: Inputs) -> list[Tensor]:
        """Contiguous copies of those that it takes, which it may view and change as it likes."""
        states = at.x
        if at.d is None and self._calm is not None and "d" in self.roles:
            at = at._replace(d=self._calm.to(states.device).expand(len(states), *self._calm.shape))
        if self.takes_time and not isinstance(at.t, Tensor):
            at = at._replace(t=states.new_full((len(states),), at.t, dtype=torch.float64))
        return [_copied(getattr(at, role), self._dtype) for role in self.roles]

    @property
    def calm_nodes(self) -> Any:
        """The disturbance in the middle, for a graph."""
        assert self._calm is not None
        return vector(self._calm.flatten().tolist(), tuple(self._calm.shape))

    def through(self, function: Callable[[Inputs], Sequence[Tensor]], at: Inputs) -> list[Any]:
        """For the nodes of one row, the results of a torch function that is built round this one."""
        assert self._compilation is not None
        traced = self._compilation.on_nodes(self.name, _OfBatches(function), "xudt")
        return traced(at.x, at.u, self.calm_nodes if at.d is None else at.d, at.t)

    def called(self, batches: Sequence[Tensor], **options: Any) -> Any:
        """What the function returns for batches of its own."""
        assert self.function is not None
        given = [each if each.dtype == self._dtype else each.to(self._dtype) for each in batches]
        t = given.pop() if self.takes_time else 0.0
        if self._bounds is not None:
            given[1] = self._bounds.clipped(given[0], given[1], t)
        function = with_time(self.function, len(given), t) if self.takes_time else self.function
        return call_on_batch(self.name, function, *given, **options)


class UserFunction(Adapted):
    """One whose answers come back as float64 or as flags, for tensors or for the nodes of one row.

    Args:
        shape: of one state's answer. A size of None is the function's to choose.
        packed: makes one tensor of what the function returns, given its name and the states.
        among: the states that it may be asked about, as in `Compilation.on_nodes`.
    """

    def __init__(
        self,
        *adapted: Any,
        shape: tuple[int | None, ...] = (),
        gives_flags: bool = False,
        packed: Callable[[str, Any, Tensor], Tensor] | None = None,
        among: str = "free",
    ) -> None:
        super().__init__(*adapted)
        self._shape = shape
        self._answer_type = torch.bool if gives_flags else torch.float64
        self._packed = packed
        self._among = among
        self._tried = False

    def __call__(self, x: Any, u: Any = None, d: Any = None, w: Any = None, t: Any = 0.0) -> Any:
        at = Inputs(x, u, d, w, t)
        if not isinstance(x, Tensor):
            return self._on_nodes(at)
        if not self.is_given or not x.shape[0]:
            return x.new_zeros(len(x), *[size or 1 for size in self._shape], dtype=self._answer_type)
        return self._finite(self._answers(*self.batches(at))[0], at)

    def _on_nodes(self, at: Inputs) -> Any:
        if not self.is_given:
            return filled(at.x, 0, self._answer_type)
        assert self._compilation is not None
        at = at._replace(d=self.calm_nodes) if at.d is None else at
        shape: Any = self._shape
        function = self._compilation.on_nodes(
            self.name,
            self._answers,
            self.roles,
            self._among,
            results=None if None in shape else [(kind_of(self._answer_type), shape)],
            require_finite=None if self._answer_type == torch.bool else self._require_finite,
        )
        return function(*(getattr(at, role) for role in self.roles))[0]

    def _require_finite(self, *batches: Tensor) -> None:
        self(**dict(zip(self.roles, batches, strict=True)))

    def _answers(self, *batches: Tensor) -> tuple[Tensor]:
        """The first large batch also shows whether the function is fit for its job."""
        total, dimension = batches[0].shape
        if self._tried or total <= dimension + _SPARE_ROWS or current_tracer.get() is not None:
            return (self._answer(batches),)
        count = dimension + _SPARE_ROWS
        rows = torch.arange(count, device=batches[0].device) * (total - 1) // (count - 1)
        few = [batch[rows] for batch in batches]
        answer = self._answer(batches).clone()  # the function may write its next answer into the same tensor
        self._try_again(few, answer[rows].double())
        self._tried = True
        return (answer,)

    def _answer(self, batches: Sequence[Tensor]) -> Tensor:
        states = batches[0]
        # Once it has worked on a batch, its errors are its own.
        returned = self.called(batches, suspects=() if self._tried else (Exception,))
        returned = returned if self._packed is None else self._packed(self.name, returned, states)
        answer = self._shaped(as_tensor(f"the result of {self.name}", returned, states.device), states)
        if self._answer_type == torch.float64:
            return answer.double()
        if (
            isinstance(returned, Tensor) and not returned.ndim
        ):  # such a test is nearly always false for a batch
            raise ValueError(f"{self.name} gave one answer for all the states; {_batching(batches)}")
        if answer.dtype != torch.bool:
            raise ValueError(
                f"{self.name} returned {answer.dtype} at {states[0].tolist()}; it must return booleans"
            )
        return answer

    def _shaped(self, answer: Tensor, states: Tensor) -> Tensor:
        wanted = (states.shape[0], *self._shape)
        if answer.shape == wanted:
            return answer
        if not answer.ndim and not self._shape:
            return answer.expand(len(states))
        sizes = zip(wanted, answer.shape, strict=False)
        if answer.ndim == len(wanted) and all(found == (size or found or 1) for size, found in sizes):
            return answer
        raise ValueError(
            f"{self.name} returned shape {list(answer.shape)} for {len(states)} states such as "
            f"{states[0].tolist()}; it must return {str(list(wanted)).replace('None', 'q')}, "
            "a row for each state of the batch"
        )

    def _finite(self, answer: Tensor, at: Inputs) -> Tensor:
        row = None if self._answer_type == torch.bool else first_row_not_finite(answer)
        if row is None:
            return answer
        action = f" under the action {at.u[row].tolist()}" if "u" in self.roles else ""
        raise NotFinite(
            f"{self.name} returned {answer[row].tolist()} at the state {at.x[row].tolist()}{action}; "
            "it must be finite throughout the box"
        )

    def _try_again(self, few: list[Tensor], expected: Tensor) -> None:
        """A few of the same states must give the same answers, each time and whatever else is in the batch."""
        first, second = (self._answer([each.clone() for each in few]).double().nan_to_num() for _ in range(2))
        if not torch.equal(first, second):
            raise ValueError(
                f"{self.name} is random: it gave two answers for the same states; "
                "make it deterministic, and describe random pushes with noise="
            )
        differs = (first - expected).abs() > _ROUNDING * expected.abs().max()
        if differs.reshape(len(first), -1).any(1).sum() > 1:  # one state may sit on a jump of the function
            raise ValueError(
                f"{self.name} gives a state another answer when other states come with it; " + _batching(few)
            )


def as_signed_distance(name: str, returned: Any, states: Tensor) -> Tensor:
    """The answer of a clearance or a target, which must be numbers."""
    answer = as_tensor(f"the result of {name}", returned, states.device)
    if answer.dtype == torch.bool:
        raise ValueError(
            f"{name} returned booleans, which do not say where between two vertices the edge lies; "
            "return a signed distance, such as 1 - x[:, 0] for x[:, 0] <= 1"
        )
    return answer


def final_clearance_function(function: Any, dtype: torch.dtype = torch.float64) -> UserFunction:
    """`x -> [B]`, at least 0 where the state may be at the horizon."""
    return UserFunction("final_clearance", function, "x", dtype, packed=as_signed_distance)


def _copied(batch: Tensor, dtype: torch.dtype) -> Tensor:
    if batch.ndim == 2 and batch.is_cpu and not batch.is_contiguous():  # there, stacking is the quickest
        return torch.stack(batch.unbind(1), 1).to(dtype)
    return batch.to(dtype, copy=True, memory_format=torch.contiguous_format)
