"""Runs controllers side by side in a model of a log, from the same starts and with the same luck."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.identification.history import states_at
from torchrl_fe.identification.sequences import Sequences, some_of
from torchrl_fe.identification.simulators import Actor, LogSimulator, Luck
from torchrl_fe.interop.runner import time_of_step
from torchrl_fe.laws.memory import Memory
from torchrl_fe.models.constraints import Allowed, permitted
from torchrl_fe.policies.base import Policy
from torchrl_fe.problems.transitions import Transitions

_FEWEST_EPISODES = 4
_STRETCHES = 10  # at least, that a log with fewer episodes is cut into
_STARTS_FOR_ONE_SHARED = 10  # by the other members
_FEWEST_SHARED = 2
_MOST_SHARED = 8
_COMPARED = 20_000
_EXTREME = 0.05  # of the rows, at each end of a variable
_MOST_STOPS = 0.75
_PATIENCE = 5  # steps outside the log, after which the model has lost the episode
_RECOVERY = 0.25  # of such a step is forgiven for each one inside
_STEPS_BETWEEN_WAITS = 32


class Contender(NamedTuple):
    """A controller, as a simulation calls it with the states of its `memory`."""

    act: Actor
    memory: Memory | None = None

    @classmethod
    def of(cls, policy: Policy) -> "Contender":
        return cls(
            lambda states, step, running: policy.decide(states, time_of_step(policy, step), running),
            policy.memory,
        )


class Runs(NamedTuple):
    """One controller's episodes in the best fit, undiscounted, and how far the other members disagree."""

    returns: Tensor
    lost: Tensor  # whether it left the log, so that its return is a guess
    finished: Tensor
    shifts: Tensor  # [members]: of the mean return in each member, from that in the best fit
    deviation: float = 0.0  # the standard deviation of those, less what the luck of the episodes explains

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def lost_share(self) -> float:
        return float(self.lost.double().mean())


def joined(parts: Sequence[Runs]) -> Runs:
    """The episodes in models of different rows. Each model's mean counts as a member's."""
    returns, lost, finished = (torch.cat([part[field] for part in parts]) for field in range(3))  # type: ignore[misc]
    return Runs(
        returns, lost, finished, returns.new_tensor([0.0, *(part.mean - returns.mean() for part in parts)])
    )


class Course(NamedTuple):
    """The episodes of a log, as something to repeat."""

    starts: Tensor  # the rows
    steps: int
    returns: Tensor  # what the log earned from each, in at most that many steps
    lengths: Tensor
    ended: Tensor  # whether each terminated within them

    def some(self, count: int) -> "Course":
        """Exactly so many, with repeats if there are too few."""
        places = spread_over(torch.arange(len(self.starts), device=self.starts.device), count)
        return Course(self.starts[places], self.steps, *(field[places] for field in self[2:]))  # type: ignore[index]


def course_of(sequences: Sequences, steps: Callable[[int, bool], int]) -> Course:
    """`steps` chooses their number from the longest episode, and from whether a time limit ended that."""
    data = sequences.data
    order = sequences.order
    ages = sequences.ages[order]
    if data.episodes is None and not sequences.are_runs:
        ages = torch.arange(len(order), device=order.device)
    firsts = (ages == 0).nonzero()[:, 0]
    stops = torch.cat([firsts[1:], firsts.new_tensor([len(order)])])
    longest = int((stops - firsts).max())
    if len(firsts) < _FEWEST_EPISODES:
        stretch = min(longest, max(1, len(order) // _STRETCHES))
        count = steps(stretch, sequences.are_runs)
        stops = stops.repeat_interleave(stops - firsts)
        firsts = (ages % min(stretch, count) == 0).nonzero()[:, 0]
        stops = stops[firsts]
    else:
        is_cut = ~data.terminated[order[stops - 1]] & (stops - firsts >= longest - 1)
        count = steps(longest, sequences.are_runs and bool(is_cut.any()))
    lengths = (stops - firsts).clamp(max=count)
    ended = data.terminated[order[firsts + lengths - 1]]
    whole = ended | (2 * lengths > lengths[~ended].max()) if not ended.all() else ended
    rewards = data.total_rewards()[order].cpu()  # on CUDA a long running sum rounds differently in each run
    totals = torch.nn.functional.pad(rewards.cumsum(0), (1, 0)).to(data.device)
    returns = totals[firsts + lengths] - totals[firsts]
    return Course(order[firsts][whole], count, returns[whole], lengths[whole], ended[whole])


def with_early_stops_as_ends(data: Transitions) -> Transitions:
    """Where nothing is flagged, returns compare only if a model stops where the log did, short of its limit."""
    if data.episodes is None or data.terminated.any():
        return data
    ids, order = data.episodes.sort(stable=True)
    lengths = ids.unique_consecutive(return_counts=True)[1]
    if (lengths == lengths.max()).sum() < 2:
        return data
    is_another_limit = lengths.bincount()[lengths] >= max(3, len(lengths) / 4)
    is_early = (lengths < 0.9 * lengths.max()) & ~is_another_limit
    stopped = order[(lengths.cumsum(0) - 1)[:-1][is_early[:-1]]]
    # A task ends at a goal or a failure, which are extremes. A recording may be stopped anywhere.
    outcomes = torch.column_stack([data.next_states, data.rewards])
    low, high = outcomes[some_of(~data.terminated, _COMPARED)].quantile(
        outcomes.new_tensor([_EXTREME, 1 - _EXTREME]), dim=0
    )
    is_extreme = ((outcomes[stopped] < low) | (outcomes[stopped] > high)).any(1)
    if not len(stopped) or is_extreme.double().mean() < _MOST_STOPS:
        return data
    return data.replace(terminated=data.terminated.index_fill(0, stopped, True))


def spread_over(rows: Tensor, count: int) -> Tensor:
    """Exactly so many of these rows, with repeats if there are too few."""
    places = some_of(torch.ones_like(rows, dtype=torch.bool), count)
    return rows[places[torch.arange(count, device=rows.device) % len(places)]]


def can_act_under(allowed: Allowed | None, actions: int) -> Callable[[Tensor], Tensor] | None:
    """Whether any of so many actions is allowed at each state, as `simulate` asks."""
    return None if allowed is None else lambda states: permitted(allowed, states, actions).any(1)


def simulate(
    model: LogSimulator,
    contenders: Sequence[Contender],
    starts: Tensor,
    limits: Tensor,
    seed: int = 0,
    can_act: Callable[[Tensor], Tensor] | None = None,
    sequences: Sequences | None = None,
    wanders_afresh: bool = False,
) -> list[Runs]:
    """The episodes of each contender: from every start in the best fit, and from a few of them in the other members.

    Args:
        starts: rows of the log that has these `sequences`, by default the model's own.
        limits: the most steps from each.
        can_act: of a reading. An episode also ends where it is false.
        wanders_afresh: whether signals that drift get the luck of another time than their start's.
    """
    sequences = sequences or model.study.sequences
    every = torch.arange(len(starts), device=starts.device)
    shared = spread_over(every, min(max(_FEWEST_SHARED, len(starts) // _STARTS_FOR_ONE_SHARED), _MOST_SHARED))
    episodes = torch.cat([every, shared.repeat(model.members - 1)])
    others = torch.arange(1, model.members, device=starts.device).repeat_interleave(len(shared))
    members = torch.cat([torch.zeros_like(every), others])
    generator = torch.Generator(starts.device).manual_seed(seed)
    origins = starts[:, None]
    if wanders_afresh and model.wanders.any():
        elsewhere = torch.randint(
            len(sequences.data), origins.shape, generator=generator, device=starts.device
        )
        origins = elsewhere.where(torch.nn.functional.pad(model.wanders, (0, 1)), origins)
    fields = origins[episodes], episodes, members, limits[episodes]
    trial = _Trial(model, contenders, sequences, starts[episodes], *fields)
    steps = int(limits.max())
    for step in range(steps):
        draws = torch.rand(len(starts), generator=generator, dtype=torch.float64, device=starts.device)
        trial.advance(step, draws, can_act)
        if step % _STEPS_BETWEEN_WAITS == _STEPS_BETWEEN_WAITS - 1 and not trial.drop_those_that_ended():
            break
    trial.drop_those_that_ended()
    observations = sequences.data.states[starts[episodes]]
    results = []
    for returns, lost, finished in trial.results.view(3, len(contenders), -1).unbind(1):
        returns = model.for_a_new_episode(observations, returns, steps)
        crossed = torch.cat([returns[shared], returns[len(starts) :]]).view(model.members, -1)
        own = slice(len(starts))
        shifts = crossed.mean(1) - crossed[0].mean()
        results.append(Runs(returns[own], lost[own] > 0, finished[own] > 0, shifts, _deviation(crossed)))
    return results


def _deviation(returns: Tensor) -> float:
    """Of the rows' means, by an analysis of variance of `[members, starts]`."""
    members, starts = returns.shape
    if members == 1:
        return 0.0
    centred = returns - returns.mean(0)
    effects = centred.mean(1, keepdim=True)
    by_luck = (centred - effects).square().sum() / ((members - 1) * (starts - 1))
    return math.sqrt(float((effects.var() - by_luck / starts).clamp(min=0)))


class _Lanes(NamedTuple):
    """The episodes that still run, of one contender after another."""

    numbers: Tensor  # in the results
    origins: Tensor  # the rows from which the logged misses go on
    episodes: Tensor  # which share their draws
    members: Tensor
    limits: Tensor
    states: Tensor
    returns: Tensor
    strayed: Tensor
    lost: Tensor
    finished: Tensor


class _Trial:
    """Attributes: `results` `[3, episodes]` are the returns, which were lost, and which finished."""

    def __init__(
        self,
        model: LogSimulator,
        contenders: Sequence[Contender],
        sequences: Sequences,
        starts: Tensor,
        *fields: Tensor,
    ) -> None:
        self._model = model
        self._contenders = contenders
        self._counts = [len(starts)] * len(contenders)
        self._own_states = [
            None if each.memory is None else states_at(sequences, starts, each.memory) for each in contenders
        ]
        states = states_at(sequences, starts, model.memory).repeat(len(contenders), 1)
        zeros = torch.zeros_like(states[:, 0])
        numbers = torch.arange(len(states), device=starts.device)
        repeated = [torch.cat([field] * len(contenders)) for field in fields]
        self._lanes = _Lanes(numbers, *repeated, states, zeros, zeros, zeros > 0, zeros > 0)  # type: ignore[call-arg]
        self._running = zeros == 0
        self._readings = model.readings(states)
        self.results = zeros.repeat(3, 1)

    def advance(self, step: int, draws: Tensor, can_act: Callable[[Tensor], Tensor] | None) -> None:
        lanes, model, running = self._lanes, self._model, self._running
        readings = self._readings
        is_stuck = torch.zeros_like(running) if can_act is None else running & ~can_act(readings)
        running = running & ~is_stuck
        parts = zip(
            self._contenders,
            self._own_states,
            readings.split(self._counts),
            running.split(self._counts),
            strict=True,
        )
        taken = [
            act(seen if own is None else own.to(seen.dtype), step, going).double() if len(seen) else None
            for (act, _), own, seen, going in parts
        ]
        actions = torch.cat([each for each in taken if each is not None])
        misses = model.logged_misses(lanes.members, lanes.origins, step)
        prediction = model.step(lanes.states, actions, Luck(lanes.members, draws[lanes.episodes], misses))
        strayed = (lanes.strayed + (1 + _RECOVERY) * prediction.outside - _RECOVERY).clamp_(min=0)
        self._readings = model.readings(prediction.next_states)
        parts = zip(
            self._contenders, self._own_states, taken, self._readings.split(self._counts), strict=True
        )
        self._own_states = [
            own
            if memory is None or own is None or action is None
            else memory.next_states(own, action, seen.double())
            for (_, memory), own, action, seen in parts
        ]
        self._running = running & ~prediction.terminated & (lanes.limits > step + 1)
        self._lanes = lanes._replace(
            states=prediction.next_states.where(self._running[:, None], lanes.states),
            returns=lanes.returns + prediction.rewards.where(running, 0),
            strayed=strayed,
            lost=lanes.lost | (running & (strayed >= _PATIENCE)),
            finished=lanes.finished | is_stuck | (running & prediction.terminated),
        )

    def drop_those_that_ended(self) -> bool:
        """Returns whether any still runs. It waits for the device."""
        lanes, running = self._lanes, self._running
        self.results[:, lanes.numbers] = torch.stack([lanes.returns, lanes.lost, lanes.finished])
        parts = running.split(self._counts)
        self._own_states = [
            own if own is None else own[part] for own, part in zip(self._own_states, parts, strict=True)
        ]
        self._counts = torch.stack([part.sum() for part in parts]).tolist()
        self._lanes = _Lanes(*(field[running] for field in lanes))
        self._readings = self._readings[running]
        self._running = running[running]
        return any(self._counts)
