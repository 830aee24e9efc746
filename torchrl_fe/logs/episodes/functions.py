"""Rewards and termination from the user's functions of (x, u, next x)."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from torchrl_fe.logs.recording import Recording, UserCode
from torchrl_fe.logs.table import one_line
from torchrl_fe.support.checks import as_flags, as_floats

StepFunction = Callable[[Tensor, Tensor, Tensor], Any]
Log = TypeVar("Log", bound=Recording)


def with_rewards(data: Log, reward: StepFunction) -> Log:
    """With durations the function is a rate, so that the values do not depend on the sampling period."""
    rewards = _call("reward", reward, data, as_floats)
    paid = data.replace(rewards=rewards if data.durations is None else rewards * data.durations)
    paid.reward_function = UserCode(reward)
    return paid


def with_terminations(data: Recording, terminated: StepFunction) -> Recording:
    """The log with the function's verdict in place of its own terminations."""
    return data.replace(terminated=_call("terminated", terminated, data, as_flags))


def _call(role: str, function: StepFunction, data: Recording, convert: Callable[..., Tensor]) -> Tensor:
    # Copies, so that a function which works in place cannot change the log.
    x = data.states.double().clone()
    next_x = data.next_states.double().clone()
    u = (data.actions if data.action_names else data.actions.double()).clone()
    subject = f"the {role} function"
    try:
        result = function(x, u, next_x)
    except Exception as error:
        raise ValueError(
            f"{subject} raised {type(error).__name__}: {one_line(error)}; it is called with the tensors "
            f"x {list(x.shape)}, u {list(u.shape)} and next x"
        ) from error
    values = convert(f"the result of {subject}", result, data.device)
    if values.shape not in ((), (len(data),), (len(data), 1)):
        raise ValueError(
            f"{subject} returned shape {list(values.shape)} for x {list(x.shape)}; "
            "return one value for each row, as x[:, 0] does"
        )
    return values.reshape(-1).expand(len(data)).clone()
