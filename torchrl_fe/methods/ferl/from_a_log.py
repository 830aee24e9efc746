"""What the model of a log adds to FERL: a flow where the log shows little or none, and a verdict."""

import copy

import torch

from torchrl_fe.identification.diagnosis import Examination
from torchrl_fe.identification.dynamics import FittedDynamics
from torchrl_fe.identification.race import Race, Verdict, unknown
from torchrl_fe.identification.trials import Contender
from torchrl_fe.methods.ferl.learner import FERL
from torchrl_fe.models.flow_statistics import FlowStatistics
from torchrl_fe.models.segments import as_segments
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.statement.steps import Step
from torchrl_fe.support.discounting import usual_duration
from torchrl_fe.support.monitoring import on_one_rank
from torchrl_fe.support.progress import chunks

_FERL = "FERL"
# How many segments the model's step counts for. Where it misses only noise, it knows more than a few segments do.
_AMONG_NOISE = 30.0
_OTHERWISE = 1e-3
_PAIRS_AT_ONCE = 1 << 14


def with_the_models_flow(learner: FERL, found: Examination) -> FlowStatistics:
    """The learner's statistics, with a step of the model for each pair.

    Outside the log that step earns the least, so the best way from there is the quickest one back.
    """
    seen = learner.statistics
    model = None if found.doubt else found.model
    if not isinstance(model, FittedDynamics):
        return seen
    data = model.study.data
    mesh, count = learner.mesh, len(learner.actions)
    duration = usual_duration(data.durations, data.terminated)
    lowest_reward = seen.lowest_return() * learner.discount.rate * (duration or 1.0)
    is_noise = model.is_random and bool(model.misses.is_by_chance[:-1].all())
    endings = seen.endings()
    weights = (_AMONG_NOISE if is_noise else _OTHERWISE * (seen.times == 0)) * (
        (endings.hazards == 0) & ~endings.exits
    )
    pairs = weights.flatten().nonzero()[:, 0]
    guessed = copy.copy(seen)
    guessed.flow = seen.flow.clone()
    for part in chunks("Filling in from the model", len(pairs), _PAIRS_AT_ONCE):
        own = pairs[part]
        vertices, actions = mesh.states(own // count), learner.actions[own % count]
        # A segment speaks for its middle.
        starts = (
            vertices - mesh.domain.displacement(vertices, model.mean_step(vertices, actions).next_states) / 2
        )
        arrivals, rewards, ends, outside = model.mean_step(starts, actions)
        durations = None if duration is None else torch.full_like(rewards, duration)
        step = Step(
            vertices + arrivals - starts,
            rewards.where(~outside, lowest_reward),
            torch.zeros_like(ends),
            durations,
        )
        segments = as_segments(vertices, own % count, step, mesh, learner.discount)
        amounts = torch.column_stack([segments.durations, segments.rewards, segments.moves])
        guessed.flow.flatten(0, 1)[own] += amounts * (weights.flatten()[own] * ~ends)[:, None]
    return guessed


def verdict_on(policy: MeshPolicy, found: Examination, seed: int) -> Verdict:
    """As `fit_vrl` gives it."""
    model = found.model
    if model is None or found.doubt:
        return unknown(_FERL, found.doubt or "")
    if found.is_table and not model.is_exact:
        return unknown(_FERL, "the counts of a random table flatter a policy that was fitted to them")

    def decide() -> Verdict:
        race = Race(model, policy.discount, 0, seed, is_lone=True)
        return race.verdict(
            race.run({_FERL: Contender.of(policy)}), _FERL, found.caveat(policy.action_limits)
        )

    return on_one_rank(decide)
