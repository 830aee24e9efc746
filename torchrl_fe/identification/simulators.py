"""What a model of a log offers to those who run policies in it."""

from typing import NamedTuple

from torch import Tensor


class Prediction(NamedTuple):
    """One step of B states."""

    next_states: Tensor
    rewards: Tensor
    terminated: Tensor
    outside: Tensor  # whether the log shows nothing like this step
    rows: Tensor  # of the log, that each step is modelled on


class LogSimulator:
    """A free-running model: its states are never put back on logged ones.

    Attributes:
        error: how far it misses held-out states ten steps ahead, as a share of their true change.
        doubt: why its returns cannot be believed, or None.
        is_exact: whether it predicts so well that it needs no check against the log's own return.
        sensor_noise: `[d]`, the standard deviation by which a reading differs from the state.
    """

    error: float
    doubt: str | None
    is_exact: bool
    sensor_noise: Tensor

    def step(self, states: Tensor, actions: Tensor, draws: Tensor) -> Prediction:
        """`draws` `[B]` lie between 0 and 1, and decide all that is random."""
        raise NotImplementedError

    def for_a_new_episode(self, starts: Tensor, returns: Tensor, steps: int) -> Tensor:
        """The returns from these logged starts, less what a policy gains by having seen just those."""
        return returns
