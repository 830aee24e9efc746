"""What a model of a log offers to those who run policies in it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.identification.study import Study
from torchrl_fe.laws.memory import Memory

Actor = Callable[[Tensor, int, Tensor], Tensor]  # from states, the step's number and who is running


class Luck(NamedTuple):
    """All that is random in B steps."""

    members: Tensor  # of the ensemble
    draws: Tensor  # between 0 and 1
    misses: Tensor  # [B, d + 1]: of each observed variable and the reward, unless they depend on the state


class Prediction(NamedTuple):
    """One step of B states."""

    next_states: Tensor
    rewards: Tensor
    terminated: Tensor
    outside: Tensor  # whether the log shows nothing like this step


class LogSimulator:
    """A free-running model: its states are never put back on logged ones.

    Attributes:
        memory: whose states it steps.
        members: how many the ensemble has.
        error: how far it misses held-out states ten steps ahead, as a share of their true change.
        is_exact: whether it predicts all but exactly.
        is_random: whether chance moves the system itself, and not only its readings.
        is_linear: whether it nearly is, with a reward that is known, and so holds between the logged states too.
        replays: whether the logged actions, with the logged luck, give the log again.
        sensor_noise: `[d]`, the standard deviation by which a reading differs from the state.
    """

    study: Study
    memory: Memory | None = None
    members: int = 1
    error: float = 0.0
    is_exact: bool
    is_random: bool
    is_linear: bool = False
    replays: bool = False
    sensor_noise: Tensor

    def step(self, states: Tensor, actions: Tensor, luck: Luck) -> Prediction:
        raise NotImplementedError

    def logged_misses(self, members: Tensor, origins: Tensor, step: int) -> Tensor:
        """What each member missed so many steps after these rows: `[B, 1]`, or one for each of `[B, d + 1]`."""
        return self.sensor_noise.new_zeros(len(origins), len(self.sensor_noise) + 1)

    @property
    def local_outputs(self) -> Tensor:
        """`[d + 1]`, those whose luck is decided by the draw, and not by the misses."""
        return self.sensor_noise.new_ones(len(self.sensor_noise) + 1, dtype=torch.bool)

    @property
    def wanders(self) -> Tensor:
        """`[d]`, the signals that drift by chance alone. They may go further another time than they did in the log."""
        return self.sensor_noise < 0

    def fresh_luck(self, draws: Tensor) -> Luck:
        """For the first member, independent of any step before, and free of the sensors' noise."""
        first = draws.new_zeros(len(draws)).long()
        return Luck(first, draws, self.logged_misses(first, first, 0))

    def readings(self, states: Tensor) -> Tensor:
        """The observations that a policy gets."""
        return states.to(self.study.data.states.dtype)

    def logged_actor(self) -> Actor:
        """Takes the action of a random row at about the same state."""
        raise NotImplementedError

    def for_a_new_episode(self, starts: Tensor, returns: Tensor, steps: int) -> Tensor:
        """The returns from these logged starts, less what a policy gains by having seen just those."""
        return returns
