"""A model of a small log is thousands of tiny operations, which a GPU would only wait through."""

from typing import Any

from torchrl_fe.logs.recording import UserCode
from torchrl_fe.problems.transitions import Transitions

_SMALL_LOG_ROWS = 60_000  # a larger log is modelled on a sample of this size, and then planned on in full


def may_leave_the_device(data: Transitions, *arguments: Any) -> bool:
    """Not with any code of the user's, whose own tensors may be there."""
    return not any(
        callable(each) or isinstance(each, UserCode) for each in (data.reward_function, *arguments)
    )


def on_the_cpu_if_small(data: Transitions, *arguments: Any) -> Transitions:
    """The log where its model is fastest. `arguments` are whatever else of the call may be code."""
    is_small = len(data) <= _SMALL_LOG_ROWS
    return data.to("cpu") if is_small and may_leave_the_device(data, *arguments) else data
