"""A model of a log with continuous states: a regression, plus what it missed at a nearby row."""

import dataclasses
import math

import torch
from torch import Tensor

from torchrl_fe.geometry.neighbours import Neighbours
from torchrl_fe.identification.coverage import Coverage
from torchrl_fe.identification.features import Features
from torchrl_fe.identification.fitted_reward import KinkedReward
from torchrl_fe.identification.regression import fit_nested, ridge
from torchrl_fe.identification.sensors import separate_sensor_noise
from torchrl_fe.identification.sequences import some_of
from torchrl_fe.identification.simulators import LogSimulator, Prediction
from torchrl_fe.identification.study import Study
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.models.step_rewards import StepReward

_WAVES = 120
_MOST_ROWS = 40_000  # whose residuals are kept
_NEAREST = 8  # rows that a residual is drawn from
_NEAREST_IN_NOISE = 48  # where nearness says nothing of it
_PROBES = 512
_STEPS_AHEAD = 10
_MOST_STEPS_AHEAD = 3000
_BARELY = 0.1  # changes of state, in standard deviations
_CLEARLY = 0.3
_EXACT = 0.05  # ten-step errors
_ROUGH = 0.5
_IRRELEVANT = 0.02  # of an output's spread, that an axis must be able to cause
_KINKED = 0.02  # of the rewards' spread; a smooth fit that misses by more is corrected
_RANDOM = 0.02  # of the variance of a move, that neither the fit nor near rows explain
_HEAVY_TAILS = 12.0  # a kurtosis above this is that of rare events, such as contacts, and not of noise
_FEW_EVENTS = 100.0  # and above this they are too rare to tell from a wall


class FittedDynamics(LogSimulator):
    """x' = x + W phi(x, u) + e, and likewise the reward. It ends where the nearest logged arrival did.

    Args:
        reward: gives each step's reward, in place of the fitted one.
    """

    def __init__(self, study: Study, reward: StepReward | None = None, backend: str = "auto") -> None:
        data = study.data
        self.study = study
        self.axes = study.axes
        self._reward = reward
        self._dtype = data.states.dtype  # of every search, so that one compiled kernel serves them all
        rows = study.sample
        relevance = _relevance(study)
        self._features = Features(data.states[rows], study.codes(rows), self.axes.metric, _WAVES, relevance)
        design = self._features(data.states[rows], study.codes(rows))
        fit = fit_nested(design, study.outputs(rows), self._features.sizes, study.held_out[rows])
        weights, self.sensor_noise, real_share = separate_sensor_noise(study, self._features, fit)
        # An axis that nearly always stands still, such as a set point or a flag, moves only as a neighbour did.
        moves = study.moves(rows)
        stands = ((moves == 0).double().mean(0) > 0.8) & (fit.errors[:-1] > moves.abs().mean(0) / 2)
        self._whole = self.axes.whole if self.axes.whole.any() else None
        quadratic = design[:, : self._features.sizes[:2][-1]]
        self._kinked = None
        spread = float(data.rewards[rows].double().std())
        if reward is None and fit.errors[-1] > _KINKED * spread:
            kinked = KinkedReward(study, quadratic)
            self._kinked = kinked if kinked.error < 0.9 * fit.errors[-1] else None
        self._size = max(fit.sizes if self._kinked is None else fit.sizes[:-1])
        self._weights = weights[: self._size] * torch.nn.functional.pad(~stands, (0, 1), value=True)
        real_share = torch.nn.functional.pad(real_share, (0, 1), value=1.0)
        self._keep_residuals(relevance, real_share, backend)
        steps = _STEPS_AHEAD
        self.error, change = self._held_out_error(steps)
        is_slow = self._is_rough and change < _BARELY
        if is_slow:  # the drift may then lie wholly in rare ticks of a sensor, which a robust fit passes over
            many = some_of(~data.terminated & ~study.held_out, _MOST_ROWS)
            self._weights[:, :-1] = ridge(self.design(many), study.moves(many))
            self._keep_residuals(relevance, real_share, backend)
            while change < _CLEARLY and 4 * steps < min(len(data) / 5, _MOST_STEPS_AHEAD):
                steps *= 4
                self.error, change = self._held_out_error(steps)
        self._keep_arrivals(relevance, backend)
        self.is_exact = self.error < _EXACT and not is_slow
        self._coverage = Coverage(study, self._arrivals, quadratic, self.is_exact)
        self.doubt = None
        if self._is_rough:
            self.doubt = f"the model of the log misses {self.error:.0%} of the change over {steps} steps"

    @property
    def _is_rough(self) -> bool:
        return self.error > _ROUGH and not self._misses_are_noise

    def step(self, states: Tensor, actions: Tensor, draws: Tensor) -> Prediction:
        coding = self.study.coding
        columns = coding.columns(actions)
        design = self._features(
            states, coding.features(actions, columns), max(self._size, self._coverage.size)
        )
        found = self._sites.search(states.to(self._dtype), self._nearest)[0]
        own = found[torch.arange(len(states), device=states.device), columns]
        row = own.gather(1, (draws * (own >= 0).sum(1)).long()[:, None])[:, 0]
        residuals = self._residuals[row]
        outputs = torch.addmm(residuals, design[:, : self._size], self._weights)
        arrivals = self.confine(states + outputs[:, :-1])
        rewards = outputs[:, -1]
        if self._kinked is not None:
            rewards = self._kinked(design, states, actions, arrivals) + residuals[:, -1]
        rewards = rewards.clamp(*self._reward_range)
        nearest, separations = self._arrivals.search(arrivals.to(self._dtype), 1)
        outside = self._coverage.excludes(design, arrivals, separations[:, 0, 0])
        terminated = torch.zeros_like(outside)
        if self._reward is not None:
            rewards = self._reward(states, actions, arrivals, rewards)
        # An end pays what the logged one did, since that often differs from any step.
        if self._ends is not None:
            stops = self._always_ends[columns]
            ending = nearest[:, 0, 0].long()
            terminated = self._ends[ending] | stops
            rewards = self._paid[ending].where(~stops, self._site_rewards[row]).where(terminated, rewards)
        return Prediction(arrivals, rewards, terminated, outside, self._site_rows[row])

    def confine(self, states: Tensor) -> Tensor:
        """The nearest states that the system could be in."""
        states = self.axes.confine(states)
        return states if self._whole is None else states.round().where(self._whole, states)

    def predicted(self, states: Tensor, rows: Tensor) -> Tensor:
        """The regression's outputs for `states`, under the actions of these rows."""
        return self._features(states, self.study.codes(rows), self._size) @ self._weights

    def design(self, rows: Tensor) -> Tensor:
        """The features of these rows that the regression uses."""
        return self._features(self.study.data.states[rows], self.study.codes(rows), self._size)

    @property
    def inverse_spreads(self) -> Tensor:
        """`[d]`: 1 over each axis's standard deviation, or 0 if the axis does not matter."""
        return self.sensor_noise.new_tensor(self._sites.metric.weights)

    def _misses(self, rows: Tensor) -> Tensor:
        data = self.study.data
        states = data.states[rows]
        misses = self.study.outputs(rows) - self.predicted(states, rows)
        if self._kinked is not None:
            design = self._features(states, self.study.codes(rows), self._features.sizes[:2][-1])
            misses[:, -1] = data.rewards[rows] - self._kinked(
                design, states, data.actions[rows], data.next_states[rows]
            )
        return misses

    def _keep_residuals(self, relevance: Tensor, real_share: Tensor, backend: str) -> None:
        study = self.study
        data = study.data
        count = len(study.coding.levels)
        going_on = study.columns[~data.terminated].bincount(minlength=count)
        self._always_ends = (going_on == 0) & (study.columns.bincount(minlength=count) > 0)
        rows = some_of(~data.terminated | self._always_ends[study.columns], _MOST_ROWS)
        residuals = torch.cat([self._misses(part) for part in rows.split(4096)])
        residuals *= ~data.terminated[rows, None]
        # An action that these rows never took borrows one row, and its leverage marks it as unknown.
        absent = (study.columns[rows].bincount(minlength=count) == 0).nonzero()[:, 0]
        groups = torch.cat([study.columns[rows], absent])
        places = torch.cat([torch.arange(len(rows), device=rows.device), torch.zeros_like(absent)])
        self._sites = Neighbours(data.states[rows[places]], groups, self._metric(relevance), backend)
        self._site_rows = rows[places]
        self._site_rewards = data.total_rewards()[self._site_rows]
        low, high = data.rewards[~data.terminated].double().aminmax()
        self._reward_range = (float(low), float(high))
        residuals = residuals[places]
        self._judge_residuals(residuals)
        if self.sensor_noise.any():  # the unbiased fit leaves a trend in them, which is the noise's own
            residuals = residuals.where(real_share == 1, residuals.roll(len(residuals) // 2, 0) * real_share)
        self._residuals = residuals

    def _judge_residuals(self, residuals: Tensor) -> None:
        """Noise is what near rows do not share, and what is not concentrated in a few events."""
        sites = self._sites
        assert sites.groups is not None
        probes = some_of(torch.ones_like(sites.groups, dtype=torch.bool), _PROBES)
        around = sites.search(sites.points[probes], _NEAREST + 1)[0]
        around = around[torch.arange(len(probes), device=probes.device), sites.groups[probes], 1:]
        sizes = residuals.square().mean(0)
        variances = self.study.outputs(self.study.sample).var(0)
        matters = sizes > 1e-3 * variances
        left = (residuals[probes] - residuals[around].mean(1)).square().mean(0)
        shared = left < 0.8 * residuals[probes].square().mean(0)
        kurtosis = residuals.pow(4).mean(0) / sizes.square()
        self._nearest = _NEAREST if (shared & matters).any() or not matters.any() else _NEAREST_IN_NOISE
        self._misses_are_noise = not ((kurtosis > _HEAVY_TAILS) & matters)[:-1].any()
        by_chance = (sizes > _RANDOM * variances) & ~shared & (kurtosis < _FEW_EVENTS)
        self.is_random = bool((by_chance[:-1] & (self.inverse_spreads > 0) & (self.sensor_noise == 0)).any())

    def _keep_arrivals(self, relevance: Tensor, backend: str) -> None:
        study = self.study
        data = study.data
        rows = some_of(~self._always_ends[study.columns], _MOST_ROWS)
        arrivals = data.next_states[rows].clone()
        ended = data.terminated[rows]
        self._ends = ended if data.terminated.any() else None
        self._paid = data.total_rewards()[rows]
        if ended.any():  # a log may hold anything as the next state of its last step
            last = rows[ended]
            starts = data.states[last].double()
            moves = self.predicted(starts, last)[:, :-1]
            misses = (study.moves(last) - moves).abs()
            largest = self._residuals[:, :-1].abs().amax(0) + 6 * self.sensor_noise + moves.abs() / 2
            believed = (misses <= largest).all(1, keepdim=True) & study.moves(last).any(1, keepdim=True)
            arrivals[ended] = arrivals[ended].where(believed, self.confine(starts + moves).to(arrivals.dtype))
            relevance = torch.ones_like(relevance)  # an axis that moves nothing may still end an episode
        self._arrivals = Neighbours(arrivals, None, self._metric(relevance), backend)

    def _metric(self, relevance: Tensor) -> Metric:
        weights = relevance * relevance.new_tensor(self.axes.metric.weights)
        return dataclasses.replace(self.axes.metric, weights=tuple(weights.tolist()))

    def _held_out_error(self, steps: int) -> tuple[float, float]:
        """Of the regression alone under the logged actions, as a share of the change of state; and that change.

        It is over one step where the log holds no trajectories.
        """
        study = self.study
        data = study.data
        paths = [some_of(study.held_out & ~data.terminated, _PROBES)]
        while study.sequences.are_runs and len(paths) < steps:
            following = study.sequences.following[paths[-1]]
            goes_on = (following >= 0) & ~data.terminated[following]
            if goes_on.sum() < _PROBES // 16:
                break
            paths = [*paths, following] if goes_on.all() else [rows[goes_on] for rows in (*paths, following)]
        starts = states = data.states[paths[0]].double()
        for rows in paths:
            states = self.axes.confine(states + self.predicted(states, rows)[:, :-1])
        metric = self._sites.metric
        truth = metric.wrap(data.next_states[paths[-1]].double())
        miss, change = (metric.separation(metric.wrap(each), truth).mean() for each in (states, starts))
        # Two readings differ by their noise, which is neither a miss nor a change.
        noise = 2 * (self.sensor_noise * self.sensor_noise.new_tensor(metric.weights)).square().sum()
        return math.sqrt(float((miss - noise).clamp(min=0) / (change - noise).clamp(min=1e-300))), math.sqrt(
            change
        )


def _relevance(study: Study) -> Tensor:
    """1 for each axis that the reward depends on, at once or through other axes, and 0 for the rest."""
    rows = study.sample
    states = study.data.states[rows]
    codes = study.codes(rows)
    features = study.polynomials
    size = features.sizes[:2][-1]
    outputs = study.outputs(rows)
    design = features(states, codes, size)
    weights = ridge(design, outputs, 1e-4)
    unexplained = (outputs - design @ weights).std(0)
    chance = (
        3 * unexplained * math.sqrt(2 * study.data.dimension / len(rows))
    )  # what fitting noise would show
    few = some_of(torch.ones_like(rows, dtype=torch.bool), _PROBES)
    effects = []
    for axis in range(study.data.dimension):
        shuffled = states[few].clone()
        shuffled[:, axis] = shuffled[:, axis].roll(len(few) // 2)
        effects.append(((features(shuffled, codes[few], size) - design[few]) @ weights).std(0))
    causes = torch.stack(effects) > _IRRELEVANT * outputs.std(0) + chance
    relevant = causes[:, -1]
    if study.data.terminated.any() or not relevant.any():
        return torch.ones_like(relevant, dtype=torch.float64)
    for _ in range(study.data.dimension):
        relevant = relevant | (causes[:, :-1] & relevant).any(1)
    return relevant.double()
