"""A system's step as a simulator: with its shocks drawn, and with what the faces of its box do."""

import math
from typing import Any

import torch

from torchrl_fe.geometry.box import Box
from torchrl_fe.models.shocks import Shocks
from torchrl_fe.models.steps import Step, StepFunction, take_step
from torchrl_fe.support.checks import as_floats, as_states
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.options import as_count
from torchrl_fe.support.ranks import current_ranks


class Stepper:
    """A limit does not hold the state back, so that crossing one shows. An action that is ruled out ends the run."""

    def __init__(
        self, step: StepFunction, domain: Box, shocks: Shocks | None, takes_time: bool, seed: int
    ) -> None:
        self.takes_time = takes_time
        self._step = step
        self._domain = domain
        self._shocks = shocks
        self._seed = as_count("seed", seed, least=0)
        self._generator: torch.Generator | None = None

    @ignoring_the_default_device
    def __call__(self, x: Any, u: Any, w: Any = None, t: Any = 0.0) -> Step:
        """`w` takes the place of drawn shocks."""
        states = as_states("x", x, self._domain.dimension, None)[0].double()
        actions = as_floats("u", u, states.device).double()
        if w is None and self._shocks is not None:
            seed = self._seed + (current_ranks.get().rank << 20)  # or every rank would draw the same
            self._generator = self._generator or torch.Generator().manual_seed(seed)
            w = self._shocks.draw(states, actions, t, self._generator)
        step = take_step(
            self._step, states, actions, t, None if w is None else as_floats("w", w, states.device)
        )
        ruled_out = step.rewards == -math.inf
        arrivals = states.where(ruled_out[:, None], step.next_states)
        ended = step.terminated | ruled_out | self._domain.has_left(arrivals)
        return step._replace(next_states=self._domain.held(arrivals), terminated=ended)
