"""The model of a log with continuous states: an ensemble of regressions, plus what each missed."""

import math

import torch
from torch import Tensor

from torchrl_fe.geometry.neighbours import Neighbours
from torchrl_fe.identification.coverage import LogCoverage
from torchrl_fe.identification.fitted_reward import FittedReward
from torchrl_fe.identification.grouping import NEAREST
from torchrl_fe.identification.history import states_at
from torchrl_fe.identification.misses import Misses
from torchrl_fe.identification.motion import Motion
from torchrl_fe.identification.places import Dependence
from torchrl_fe.identification.regression import MEMBERS
from torchrl_fe.identification.sequences import some_of
from torchrl_fe.identification.simulators import Actor, LogSimulator, Luck, Prediction
from torchrl_fe.identification.structure import find_structure
from torchrl_fe.identification.study import Study
from torchrl_fe.models.step_rewards import StepReward
from torchrl_fe.support.devices import constant

STEPS_AHEAD = 10

_PROBES = 512
_ROWS_AT_ONCE = 4096
_EXACT = 0.05  # ten-step errors
_RANDOM = 0.02  # of the variance of a move, that nothing explains
# From a half to two, the usual gain margin of a loop. The first member is the best fit.
_GAINS_BEYOND_THE_LOG = (1.0, *(2 ** (2 * number / (MEMBERS - 2) - 1) for number in range(MEMBERS - 1)))


class FittedDynamics(LogSimulator):
    """x' = x + W phi(x, the past, u) + e, and likewise the reward.

    Args:
        reward: gives each step's reward, in place of the fitted one.
        history: how many steps back it may look, if the user said.

    Attributes:
        moved_weights: `[d]`, 1 over the spread of each variable that matters and that the action can move; else 0.
        logged_actions: `[2, c]`, their range.
    """

    members = MEMBERS

    def __init__(
        self,
        study: Study,
        reward: StepReward | None = None,
        backend: str = "auto",
        history: int | None = None,
        seed: int = 0,
    ) -> None:
        self.study = study
        self._backend = backend
        self._observed = study.data.dimension
        self.structure = find_structure(study, history, backend)
        self.memory = self.structure.memory
        self.motion = Motion(study, self.structure, backend, seed)
        self._given_reward = reward
        self._fitted_reward = FittedReward(study, seed) if reward is None else None
        self.logged_actions = torch.stack(
            study.data.actions.reshape(len(study.data), -1).double().aminmax(dim=0)
        )
        self.misses = self._find_misses()
        self.sensor_noise = self.misses.sensor_noise
        self._mean_misses = self.misses.real.mean(0)
        is_local = self.misses.is_local[:-1]
        self.replays = study.sequences.are_runs and not (is_local.any() or study.data.terminated.any())
        # Rounding would swallow the slow drift of a coarse reading, whose misses already hold its ticks.
        self._whole = study.axes.whole & is_local if (study.axes.whole & is_local).any() else None
        self._has_whole_axes = bool(study.axes.whole.any())
        self.is_linear = (
            self.motion.is_nearly_linear and not (self.misses.is_local & ~self.misses.is_by_chance)[:-1].any()
        )
        self.is_linear &= self._fitted_reward is None or self._fitted_reward.holds_beyond_the_log
        self._coverage = LogCoverage(study, self._believed_arrivals, self.is_linear, backend)
        self.moved_weights = self.sensor_noise.new_tensor(self.motion.places.metric.weights[: self._observed])
        self.moved_weights *= ~self.structure.unmoved
        by_chance = self.misses.real.var(0) > _RANDOM * study.outputs(study.sample).var(0)
        by_chance &= self.misses.is_by_chance
        self.is_random = bool((by_chance[:-1] & (self.moved_weights > 0) & (self.sensor_noise == 0)).any())
        self.error = self._held_out_error()
        self.is_exact = self.error < _EXACT

    def step(self, states: Tensor, actions: Tensor, luck: Luck) -> Prediction:
        observations = states[:, : self._observed]
        misses = self.misses.of_a_step(states, actions, luck)
        felt = self._as_felt(actions, luck.members)
        moves = self.motion.of_every_member(states, felt).take_along_dim(luck.members[:, None, None], 1)[:, 0]
        arrivals = self.confine(observations + moves + misses[:, :-1])
        rewards = self.rewards(observations, actions, arrivals, luck.members) + misses[:, -1]
        if self._fitted_reward is not None:
            # One row's miss may overshoot at another place, and a planner would go there to collect it.
            rewards = rewards.clamp(max=self._fitted_reward.ceiling)
        judged = self._coverage.judge(observations, actions, arrivals, rewards)
        return judged._replace(next_states=self.next_states(states, felt, arrivals))

    def _as_felt(self, actions: Tensor, members: Tensor) -> Tensor:
        """No refit can show what an action does beyond the log, so each member bends it in another way.

        The part above the logged range is multiplied by the member's gain, and the part below it is divided by that.
        """
        if not self.study.coding.is_continuous:
            return actions
        amounts = actions.reshape(len(actions), -1).double()
        within = amounts.clamp(*self.logged_actions)
        gains = constant(_GAINS_BEYOND_THE_LOG, actions.device)[members, None]
        return torch.lerp(within, amounts, gains.where(amounts > within, 1 / gains)).view_as(actions)

    def mean_step(self, observations: Tensor, actions: Tensor) -> Prediction:
        """To an observation, by the best fit, without noise, and after a rest under the same action."""
        memory = self.memory
        states = (
            observations
            if memory is None
            else memory.state(observations, memory.resting_at(observations, actions))
        )
        misses = self._mean_misses
        arrivals = self.study.axes.confine(observations + self.motion.mean(states, actions) + misses[:-1])
        rewards = self.rewards(
            observations, actions, arrivals, torch.zeros_like(states[:, 0], dtype=torch.long)
        )
        return self._coverage.judge(observations, actions, arrivals, rewards + misses[-1])

    def next_states(self, states: Tensor, actions: Tensor, arrivals: Tensor) -> Tensor:
        return (
            arrivals if self.memory is None else self.memory.next_states(states, actions.double(), arrivals)
        )

    def rewards(self, observations: Tensor, actions: Tensor, arrivals: Tensor, members: Tensor) -> Tensor:
        """Without their noise. Where a function has no value, as it may not beyond the log, the log's lowest."""
        if self._fitted_reward is not None:
            every = self._fitted_reward.of_every_member(observations, actions, arrivals)
            return every.gather(1, members[:, None])[:, 0]
        assert self._given_reward is not None
        return self._given_reward(observations, actions, arrivals, self.study.lowest_reward)

    def confine(self, observations: Tensor) -> Tensor:
        """The nearest that the system could give."""
        observations = self.study.axes.confine(observations)
        return observations if self._whole is None else observations.round().where(self._whole, observations)

    def readings(self, states: Tensor) -> Tensor:
        observations = states[:, : self._observed]
        if self._has_whole_axes:
            observations = observations.round().where(self.study.axes.whole, observations)
        return super().readings(observations)

    def logged_misses(self, members: Tensor, origins: Tensor, step: int) -> Tensor:
        return self.misses.logged(members, origins, step)

    @property
    def local_outputs(self) -> Tensor:
        return self.misses.is_local

    @property
    def wanders(self) -> Tensor:
        structure = self.structure
        return structure.unmoved & ~structure.stands & ~self.misses.is_serial[:-1]

    def fresh_luck(self, draws: Tensor) -> Luck:
        return Luck(torch.zeros_like(draws, dtype=torch.long), draws, self.misses.fresh(draws))

    def logged_actor(self) -> Actor:
        data = self.study.data
        generator = torch.Generator(data.device).manual_seed(1)
        index = Neighbours(data.states, None, self.study.axes.metric, self._backend)

        def act(states: Tensor, step: int, running: Tensor) -> Tensor:
            draws = torch.randint(NEAREST, (len(states), 1), generator=generator, device=data.device)
            return data.actions[index.search(states, NEAREST)[0][:, 0].gather(1, draws)[:, 0]]

        return act

    def _find_misses(self) -> Misses:
        study = self.study
        data = study.data
        series = study.sequences.series()
        states = states_at(study.sequences, series.rows, self.memory)
        parts = []
        for rows, own in zip(series.rows.split(_ROWS_AT_ONCE), states.split(_ROWS_AT_ONCE), strict=True):
            in_moves = study.moves(rows)[:, None] - self.motion.of_every_member(own, data.actions[rows])
            in_rewards = torch.zeros_like(in_moves[..., 0])
            if self._fitted_reward is not None:
                step = own[:, : self._observed], data.actions[rows], data.next_states[rows].double()
                in_rewards = data.rewards[rows, None] - self._fitted_reward.of_every_member(*step)
            parts.append(torch.cat([in_moves, in_rewards[..., None]], 2))
        values = torch.cat(parts)
        some = study.sequences.positions[study.sample]
        of_rewards = self.motion.places.dependence(
            values[some, 0, -1:], data.rewards[study.sample, None].double()
        )
        dependence = Dependence(*map(torch.cat, zip(self.motion.dependence, of_rewards, strict=True)))
        return Misses(study, series, states, values, self.motion.places, dependence)

    def _believed_arrivals(self, rows: Tensor) -> Tensor:
        """Those of the log where the model could have made them, and otherwise its own."""
        study = self.study
        moves = self.motion.mean(states_at(study.sequences, rows, self.memory), study.data.actions[rows])
        largest = self.misses.values[:, 0, :-1].abs().amax(0) + moves.abs() / 2
        logged = study.moves(rows)
        is_believed = ((logged - moves).abs() <= largest).all(1, keepdim=True) & logged.any(1, keepdim=True)
        predicted = self.confine(study.data.states[rows] + moves)
        return study.data.next_states[rows].double().where(is_believed, predicted)

    def _held_out_error(self) -> float:
        """Of the regression alone under the logged actions. It is over one step where the log holds no runs."""
        study = self.study
        data = study.data
        paths = [some_of(study.held_out & ~data.terminated, _PROBES)]
        while study.sequences.are_runs and len(paths) < STEPS_AHEAD:
            following = study.sequences.following[paths[-1]]
            goes_on = (following >= 0) & ~data.terminated[following]
            if goes_on.sum() < _PROBES // 16:
                break
            paths = [rows[goes_on] for rows in (*paths, following)]
        states = states_at(study.sequences, paths[0], self.memory)
        for rows in paths:
            arrivals = study.axes.confine(
                states[:, : self._observed] + self.motion.mean(states, data.actions[rows])
            )
            arrivals = data.next_states[rows].double().where(self.structure.unmoved, arrivals)
            states = self.next_states(states, data.actions[rows], arrivals)
        truth = data.next_states[paths[-1]].double()
        miss, change = (
            (study.axes.metric.wrap(each - truth) * self.moved_weights).square().sum(1).mean()
            for each in (arrivals, data.states[paths[0]])
        )
        # Two readings differ by their noise, which is neither a miss nor a change.
        noise = 2 * (self.sensor_noise * self.moved_weights).square().sum()
        return math.sqrt(float((miss - noise).clamp(min=0) / (change - noise).clamp(min=1e-300)))
