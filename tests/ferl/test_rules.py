"""Single updates on a mesh of unit cells, against values worked out here."""

import math

import numpy as np
import pytest
import torch

import torchrl_fe as fe

GAMMA = 0.5


def field(x):
    """The values before the update. They are not linear, so the simplex matters."""
    x = torch.as_tensor(x, dtype=torch.float64)
    return (x**2).sum(-1) + x.prod(-1) + x[..., 0]


def primed(dimension, device="cpu", **options):
    domain = fe.Box([0] * dimension, [3] * dimension, "exit")
    learner = fe.FERL(domain, [0], GAMMA, 3, **{"method": "paper", "device": device} | options)
    learner.direct.q[:, 0], learner.direct.updated[:] = field(learner.mesh.states()), True
    return learner


def changes(learner):
    states, q = learner.mesh.states().cpu(), learner.direct.q[:, 0].cpu()
    return {
        tuple(state.tolist()): value.item()
        for state, value in zip(states, q, strict=True)
        if value != field(state)
    }


def segments(starts, ends, duration=0.2, rate=3.0, **more):
    count = len(starts)
    return fe.Transitions(
        np.array(starts), [0] * count, [rate * duration] * count, np.array(ends), durations=duration, **more
    )


def rule_6(simplex, entry, exit_, duration=0.2, rate=3.0):
    """For xi = simplex[0], from the barycentric coordinates of x and y."""
    values, tau = field(simplex).numpy(), duration / entry[0]
    reached = (values @ exit_ - values @ entry) / entry[0] + values[0]
    return GAMMA**tau * reached + (1 - GAMMA**tau) / math.log(1 / GAMMA) * rate


CROSSINGS = {
    "2-D": ([[1, 1], [2, 1], [2, 2]], [0.6, 0, 0.4], [0, 0.3, 0.7]),
    "2-D, middle vertex": ([[1, 2], [1, 1], [2, 2]], [0.5, 0.5, 0], [0, 0.75, 0.25]),
    "3-D": ([[1, 2, 1], [1, 1, 1], [1, 2, 2], [2, 2, 2]], [0.5, 0.2, 0, 0.3], [0, 0.3, 0.2, 0.5]),
}
every_crossing = pytest.mark.parametrize("name", CROSSINGS)


def crossing(name):
    simplex, entry, exit_ = map(np.array, CROSSINGS[name])
    return entry @ simplex, exit_ @ simplex, tuple(simplex[0]), rule_6(simplex, entry, exit_)


@every_crossing
@pytest.mark.parametrize("step_size", [1, 0.25])
def test_rules_6_and_7(device, name, step_size):
    x, y, xi, target = crossing(name)
    learner = primed(len(x), device, step_size=step_size)
    learner.observe(segments([x], [y]))
    assert changes(learner) == {xi: pytest.approx((1 - step_size) * field(xi).item() + step_size * target)}


@every_crossing
def test_the_general_rule_equals_rule_6_under_hypothesis_6(device, name):
    x, y, xi, target = crossing(name)
    learner = primed(len(x), device, method="online")
    learner.observe(segments([x], [y]))
    assert changes(learner)[xi] == pytest.approx(target, abs=1e-12)
    assert len(changes(learner)) == len(x) + 1


@pytest.mark.parametrize("dimension", [2, 3, 4])
def test_the_general_rule_equals_rule_6_on_random_crossings(dimension):
    random = np.random.default_rng(0)
    for _ in range(10):
        path = 1 + np.cumsum([np.zeros(dimension), *random.permutation(np.eye(dimension))], 0)
        simplex, gains = random.permutation(path), 0.06 + 0.3 * random.dirichlet(np.ones(dimension))
        entry = np.array([gains.sum(), 0, *(1 - gains.sum()) * random.dirichlet(np.ones(dimension - 1))])
        x, y = entry @ simplex, (entry + [-gains.sum(), *gains]) @ simplex  # noqa: RUF005
        paper, online = primed(dimension), primed(dimension, method="online")
        for learner in (paper, online):
            learner.observe(segments([x], [y]))
        ((xi, target),) = changes(paper).items()
        assert changes(online)[xi] == pytest.approx(target, abs=1e-11)


@every_crossing
def test_a_sampled_trajectory_is_cut_at_the_faces(name):
    x, y, xi, target = crossing(name)
    points = [x + share * (y - x) for share in (-0.03, 0.24, 0.51, 0.78, 1.05)]
    learner = primed(len(x))
    learner.observe(segments(points[:-1], points[1:], duration=0.2 * 0.27))
    assert changes(learner) == {xi: pytest.approx(target)}


@pytest.mark.parametrize(
    ("entry", "exit_"),
    [([0.04, 0, 0.96], [0, 0.02, 0.98]), ([0.6, 0, 0.4], [0, 0.56, 0.44]), ([0.6, 0, 0.4], [0, 0.8, 0.2])],
)
def test_crossings_that_break_hypothesis_5_or_6_change_nothing(entry, exit_):
    simplex, learner = np.array(CROSSINGS["2-D"][0]), primed(2)
    learner.observe(segments([entry @ simplex], [exit_ @ simplex]))
    assert changes(learner) == {}


@pytest.mark.parametrize(("name", "nearest"), [("2-D", (3, 2)), ("3-D", (3, 2, 2))])
def test_rule_5_sets_the_nearest_outside_vertex_and_rule_6_still_applies(name, nearest):
    simplex = np.array(
        {"2-D": [[2, 1], [3, 1], [3, 2]], "3-D": [[2, 1, 1], [3, 1, 1], [3, 2, 1], [3, 2, 2]]}[name]
    )
    entry, exit_ = (
        ([0.6, 0, 0.4], [0, 0.3, 0.7]) if name == "2-D" else ([0.5, 0.1, 0, 0.4], [0, 0.2, 0.2, 0.6])
    )
    learner = primed(len(nearest))
    learner.observe(segments([entry @ simplex], [exit_ @ simplex], terminated=[True], terminal_rewards=[-7]))
    assert changes(learner) == {nearest: -7, tuple(simplex[0]): pytest.approx(rule_6(simplex, entry, exit_))}


def test_updates_of_one_pair_merge_by_their_weighted_mean():
    simplex, learner = np.array(CROSSINGS["2-D"][0]), primed(2)
    entries, exits = np.array([[0.6, 0, 0.4], [0.3, 0.7, 0]]), np.array([[0, 0.3, 0.7], [0, 0.8, 0.2]])
    learner.observe(segments(entries @ simplex, exits @ simplex))
    first, second = (rule_6(simplex, *pair) for pair in zip(entries, exits, strict=True))
    assert changes(learner) == {(1, 1): pytest.approx((0.6 * first + 0.3 * second) / 0.9)}


def test_the_published_rule_refuses_samples_coarser_than_a_cell():
    with pytest.raises(ValueError, match=r"row 0 moves 1\.5 cells"):
        primed(2).observe(segments([[0.5, 0.5]], [[2, 0.5]]))
