"""Which state variables the reward depends on."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.identification.features import Features
from torchrl_fe.identification.sequences import some_of
from torchrl_fe.support.least_squares import ridge

_PROBES = 512
_IRRELEVANT = 0.02  # of an output's spread, that an axis must be able to cause


class Relevance(NamedTuple):
    """Masks of the axes."""

    in_the_reward: Tensor
    matters: Tensor  # at once, through other axes, or by ending an episode


def find_relevance(
    features: Features, states: Tensor, actions: Tensor, outputs: Tensor, can_end: bool
) -> Relevance:
    """Shuffle each axis in turn, and see which `outputs` of a quadratic fit change. The last is the reward."""
    dimension = states.shape[1]
    size = features.quadratic_size
    design = features(states, actions, size)
    weights = ridge(design, outputs, 1e-4)
    unexplained = (outputs - design @ weights).std(0)
    chance = 3 * unexplained * math.sqrt(2 * dimension / len(states))  # what fitting noise would show
    few = some_of(torch.ones_like(states[:, 0], dtype=torch.bool), _PROBES)
    effects = []
    for axis in range(dimension):
        shuffled = states[few].clone()
        shuffled[:, axis] = shuffled[:, axis].roll(len(few) // 2)
        effects.append(((features(shuffled, actions[few], size) - design[few]) @ weights).std(0))
    causes = torch.stack(effects) > _IRRELEVANT * outputs.std(0) + chance
    matters = in_the_reward = causes[:, -1]
    if can_end or not matters.any():
        return Relevance(in_the_reward, torch.ones_like(matters))
    for _ in range(dimension):
        matters = matters | (causes[:, :-1] & matters).any(1)
    return Relevance(in_the_reward, matters)
