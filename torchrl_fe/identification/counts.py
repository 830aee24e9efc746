"""The model of a tabular log: each step does what it did one time in the log."""

import torch
from torch import Tensor

from torchrl_fe.geometry.metrics import choose_metric
from torchrl_fe.geometry.neighbours import Neighbours
from torchrl_fe.identification.simulators import Actor, LogSimulator, Luck, Prediction
from torchrl_fe.identification.study import Study
from torchrl_fe.identification.tables import state_ids


class Counts(LogSimulator):
    """A state and an action that the log never pairs are outside it."""

    def __init__(self, study: Study, backend: str = "auto") -> None:
        data = study.data
        self.study = study
        self.sensor_noise = torch.zeros(data.dimension, dtype=torch.float64, device=data.device)
        self._rewards = data.total_rewards()
        ids, next_ids = state_ids(data)
        count = len(study.coding.levels)
        pairs, self._rows = (ids * count + study.columns).sort(stable=True)
        self._sizes = pairs.unique_consecutive(return_counts=True)[1]
        self._offsets = self._sizes.cumsum(0) - self._sizes
        firsts = self._rows[self._offsets]
        outcomes = torch.stack([next_ids, data.terminated, self._rewards], 1)[self._rows]
        same = (outcomes == outcomes[self._offsets].repeat_interleave(self._sizes, 0)).all()
        self.is_exact = bool(same)
        self.is_random = not self.is_exact
        self._usual_reward = float(self._rewards.median())
        self._taken, groups = study.columns[firsts].unique(return_inverse=True)
        self._pairs = Neighbours(data.states[firsts], groups, choose_metric(data.states, 1, None, 2), backend)

    def for_a_new_episode(self, starts: Tensor, returns: Tensor, steps: int) -> Tensor:
        """As often as a start was seen only once, the next will be unknown, and a policy will get nowhere."""
        if not self.is_exact or not self.study.sequences.are_runs:  # another half of the log judges those
            return returns
        found, separations = (field[..., 0] for field in self._pairs.search(starts, 1))
        wasted = min(steps, 2 * int(self.study.sequences.ages.max()))
        visits = (self._sizes[found] * (separations == 0)).sum(1)
        return returns.where(visits > 1, returns.clamp(max=wasted * self._usual_reward))

    def logged_actor(self) -> Actor:
        data = self.study.data
        generator = torch.Generator(data.device).manual_seed(1)
        actions = self.study.coding.levels[self._taken]

        def act(states: Tensor, step: int, running: Tensor) -> Tensor:
            found, separations = (field[..., 0] for field in self._pairs.search(states, 1))
            counts = self._sizes[found] * (separations == separations.amin(1, keepdim=True))
            return actions[counts.double().multinomial(1, generator=generator)[:, 0]]

        return act

    def step(self, states: Tensor, actions: Tensor, luck: Luck) -> Prediction:
        data = self.study.data
        columns = self.study.coding.columns(actions)
        groups = torch.searchsorted(self._taken, columns).clamp(max=len(self._taken) - 1)
        found, separations = (
            field[..., 0].gather(1, groups[:, None])[:, 0]
            for field in self._pairs.search(states.to(data.states.dtype), 1)
        )
        rows = self._rows[self._offsets[found] + (luck.draws * self._sizes[found]).long()]
        unknown = (separations > 0) | (self._taken[groups] != columns)
        # Another id says nothing of this one, so an unknown step goes nowhere.
        arrivals = states.where(unknown[:, None], data.next_states[rows].double())
        rewards = self._rewards[rows].where(~unknown, min(self._usual_reward, 0.0))
        return Prediction(arrivals, rewards, data.terminated[rows] & ~unknown, unknown)
