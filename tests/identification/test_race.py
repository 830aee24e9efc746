"""The rule that picks a winner, on results that are made up."""

from functools import cache

import numpy as np
import pytest
import torch

import torchrl_fe as fe
from torchrl_fe.identification.diagnosis import Examination
from torchrl_fe.identification.race import Race
from torchrl_fe.identification.study import Study
from torchrl_fe.identification.trials import Runs
from torchrl_fe.support.discounting import Discount

EPISODES = 40


@cache
def race():
    """Every episode of its log costs 100."""
    rng = np.random.default_rng(0)
    u = rng.choice([-1.0, 1.0], (EPISODES, 50)) * np.tile([0, 1], 25)
    x = rng.normal(size=(EPISODES, 51))
    for t in range(50):
        x[:, t + 1] = 0.9 * x[:, t] + u[:, t]
    rewards = -4 * u.ravel() ** 2
    data = fe.Transitions(x[:, :-1].ravel(), u.ravel(), rewards, x[:, 1:].ravel())
    return Race(Examination(Study(data)).model, Discount.of(0.99), 0, 0)


def runs(cost, luck=0.0, deviation=0.0, lost=0.0):
    """A `luck` of 1 gives the mean a standard error of 0.16."""
    returns = -cost + luck * torch.tensor([1.0, -1.0], dtype=torch.float64).repeat(EPISODES // 2)
    return Runs(returns, torch.arange(EPISODES) < lost * EPISODES, returns > 0, torch.zeros(3), deviation)


@pytest.mark.parametrize(
    ("challenger", "wins"),
    [
        (runs(90), True),
        (runs(97), False),
        (runs(90, luck=30), False),
        (runs(90, deviation=4), False),
        (runs(50, lost=0.2), False),
    ],
)
def test_only_an_assured_and_worthwhile_lead_displaces_the_clone(challenger, wins):
    results = {"clone": runs(100), "other": challenger}
    winner = race().winner(results, {"clone": 0.05, "other": 0}, True)
    assert (winner, race().verdict(results, winner).verdict) == (
        ("other", "better") if wins else ("clone", "no better")
    )


def test_a_clone_that_is_shown_to_fail_loses_its_place():
    in_hand = {"clone": 0.05, "other": 0}
    assert race().winner({"clone": runs(108), "other": runs(99)}, in_hand, True) == "clone"
    assert race().winner({"clone": runs(130), "other": runs(99)}, in_hand, True) == "other"


@pytest.mark.parametrize(
    ("result", "is_fit"), [(runs(105), True), (runs(115), False), (runs(95, deviation=10), False)]
)
def test_a_winner_that_may_be_far_worse_than_the_log_is_unfit(result, is_fit):
    assert (race().shortcoming({"only": result}, "only") is None) == is_fit
