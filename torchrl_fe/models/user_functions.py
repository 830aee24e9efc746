"""Calls the user's batched functions, and says what is wrong with them."""

import copy
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.support.checks import as_tensor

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
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # None, or a built-in
        return False
    return "t" in parameters and len(parameters) > count


def with_time(function: Callable[..., Any], count: int, t: float | Tensor) -> Callable[..., Any]:
    """A function of only those `count` batches. If it takes the time, it gets that as `[B]`."""
    if not takes_time(function, count):
        return function
    place = list(inspect.signature(function).parameters).index("t")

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
        raise ValueError(f"{name} raised {type(error).__name__}: {error}; {_batching(arguments)}") from error


def _batching(arguments: tuple[Tensor, ...]) -> str:
    shapes = " and ".join(f"{name} {list(batch.shape)}" for name, batch in zip("xu", arguments, strict=False))
    return f"it is called with a batch of states, {shapes}, so write x[:, 0] for x[0] and reduce with dim=1"


class ArgumentsChanged(Exception):
    """A function wrote to arguments that were not copies. It gets copies from now on."""


class UserFunction:
    """A function of states (and actions), whose answers come back as float64 or as flags.

    Args:
        function: None stands for zero, or false.
        shape: of one state's answer. A size of None is the function's to choose.
        dtype: what its arguments come as.
        takes_actions: whether `u` follows `x`.
        packed: makes one tensor of what the function returns, given the states.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any] | None,
        shape: tuple[int | None, ...],
        dtype: torch.dtype,
        gives_flags: bool = False,
        takes_actions: bool = False,
        packed: Callable[[Any, Tensor], Tensor] | None = None,
    ) -> None:
        if function is not None:
            require_function(name, function)
        self.name = name
        self.function = function
        self._shape = shape
        self._dtype = dtype
        self._answer_type = torch.bool if gives_flags else torch.float64
        self._packed = packed
        self.takes_time = takes_time(function, 1 + takes_actions)
        self._time = 0.0
        self._original = self
        self._tried = False
        self._is_checked = True
        self._only_reads: bool | None = None  # its arguments, as far as has been seen

    def unchecked(self) -> "UserFunction":
        """The function, for a caller that sees to it that its answers are finite, and that can start again.

        One that has never written to its arguments is given no copies, and may then raise `ArgumentsChanged`.
        """
        twin = copy.copy(self)
        twin._is_checked = False
        return twin

    def at(self, t: float) -> "UserFunction":
        """The function at that time. Without this it is the one at time 0."""
        if not self.takes_time:
            return self
        later = copy.copy(self)
        later._time = t
        return later

    def __call__(self, *arguments: Tensor) -> Tensor:
        states = arguments[0]
        if self.function is None or not states.shape[0]:
            sizes = [size or 1 for size in self._shape]
            return states.new_zeros(len(states), *sizes, dtype=self._answer_type)
        answer = self._answer(arguments)
        if not self._original._tried and len(states) > states.shape[1] + _SPARE_ROWS:
            answer = answer.clone()  # the function may write its next answer into the same tensor
            self._try_again(arguments, answer)
            self._original._tried = True
        return answer

    def _answer(self, arguments: tuple[Tensor, ...]) -> Tensor:
        assert self.function is not None
        original = self._original
        is_trusted = not self._is_checked and original._only_reads is True
        given = [_prepared(argument, self._dtype, is_trusted) for argument in arguments]
        writes = _writes(given)
        # Once it has worked on a batch, its errors are its own.
        suspects = () if original._tried else (Exception,)
        function = with_time(self.function, len(given), self._time) if self.takes_time else self.function
        returned = call_on_batch(self.name, function, *given, suspects=suspects)
        # NumPy's writes are not counted.
        only_read = writes is not None and writes == _writes(given) and isinstance(returned, Tensor)
        original._only_reads = only_read and original._only_reads is not False
        if is_trusted and writes is not None and not only_read:
            raise ArgumentsChanged
        returned = returned if self._packed is None else self._packed(returned, arguments[0])
        answer = self._shaped(as_tensor(f"the result of {self.name}", returned, given[0].device), arguments)
        if self._answer_type == torch.float64:
            return self._finite(answer.double(), arguments) if self._is_checked else answer.double()
        if (
            isinstance(returned, Tensor) and not returned.ndim
        ):  # such a test is nearly always false for a batch
            raise ValueError(f"{self.name} gave one answer for all the states; {_batching(arguments)}")
        if answer.dtype != torch.bool:
            raise ValueError(
                f"{self.name} returned {answer.dtype} at {arguments[0][0].tolist()}; it must return booleans"
            )
        return answer

    def _shaped(self, answer: Tensor, arguments: tuple[Tensor, ...]) -> Tensor:
        states = arguments[0]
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

    def _finite(self, answer: Tensor, arguments: tuple[Tensor, ...]) -> Tensor:
        if math.isfinite(answer.sum()):
            return answer
        row = int((~answer.isfinite()).reshape(len(answer), -1).any(1).int().argmax())
        action = f" under the action {arguments[1][row].tolist()}" if len(arguments) > 1 else ""
        raise ValueError(
            f"{self.name} returned {answer[row].tolist()} at the state {arguments[0][row].tolist()}{action}; "
            "it must be finite throughout the box"
        )

    def _try_again(self, arguments: tuple[Tensor, ...], answer: Tensor) -> None:
        """A few of the same states must give the same answers, each time and whatever else is in the batch."""
        total, dimension = arguments[0].shape
        count = dimension + _SPARE_ROWS
        rows = torch.arange(count, device=answer.device) * (total - 1) // (count - 1)
        few = tuple(argument[rows] for argument in arguments)
        first = self._answer(few).clone()
        if not torch.equal(first, self._answer(few)):
            raise ValueError(
                f"{self.name} is random: it gave two answers for the same states; "
                "make it deterministic, and describe random pushes with noise="
            )
        expected = answer[rows].double()
        differs = (first.double() - expected).abs() > _ROUNDING * expected.abs().max()
        if differs.reshape(count, -1).any(1).sum() > 1:  # one state may sit on a jump of the function
            raise ValueError(
                f"{self.name} gives a state another answer when other states come with it; "
                + _batching(arguments)
            )


def clearance_function(name: str, function: Any, dtype: torch.dtype = torch.float64) -> UserFunction:
    """`x -> [B]`, at least 0 where the state may be."""

    def as_numbers(returned: Any, states: Tensor) -> Tensor:
        answer = as_tensor(f"the result of {name}", returned, states.device)
        if answer.dtype == torch.bool:
            raise ValueError(
                f"{name} returned booleans, which do not say where between two vertices the edge lies; "
                "return a signed distance, such as 1 - x[:, 0] for x[:, 0] <= 1"
            )
        return answer

    return UserFunction(name, function, (), dtype, packed=as_numbers)


def _prepared(batch: Tensor, dtype: torch.dtype, is_trusted: bool) -> Tensor:
    """Contiguous, so that the function may view it as it likes, and a copy unless it is trusted not to change it."""
    if not batch.is_contiguous():  # on the CPU, stacking is the quickest
        batch = torch.stack(batch.unbind(1), 1) if batch.ndim > 1 and batch.is_cpu else batch.contiguous()
    elif batch.dtype == dtype and (not is_trusted or batch.is_inference()):
        return batch.clone()
    return batch if batch.dtype == dtype else batch.to(dtype)


def _writes(batches: list[Tensor]) -> list[int] | None:
    """Torch's count of the writes to each, if it keeps one."""
    return None if torch.is_inference_mode_enabled() else [batch._version for batch in batches]
