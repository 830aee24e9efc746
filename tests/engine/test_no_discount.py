"""With no discount, ties, circles and long chains must neither hide a value nor invent one."""

import math

import pytest
import torch

import torchrl_fe as fe


def walk(successors, rewards):
    """A successor of -1 ends it."""
    following, earned = torch.tensor(successors), torch.tensor(rewards, dtype=torch.float64)

    def step(x, u):
        pair = x[:, 0].long(), u.long()
        return following[pair].clamp(min=0)[:, None], earned[pair], following[pair] < 0

    return fe.System(step, range(earned.shape[1]), fe.Box([0], [len(earned) - 1], "wall", integer=[0]), 1)


def test_a_round_trip_worth_nothing_is_not_taken_for_the_way_to_a_reward():
    assert fe.solve_dp(walk([[1, 2], [0, 0], [-1, -1]], [[2, 0], [-2, -2], [1, 1]])).act([0]) == 1


def test_a_long_fair_game_is_played_and_not_put_off():
    def step(x, u, w):
        purse = x[:, 0] + u * w
        return purse[:, None], (purse >= 6000).double(), (purse >= 6000) | (purse <= 0)

    box = fe.Box([0], [6000], "wall", integer=[0])
    policy = fe.solve_dp(fe.System(step, [0, 1], box, 1, shocks=fe.Shocks([1, -1], [0.5, 0.5])))
    assert policy.act(torch.arange(1, 6000)[:, None]).all()


def test_no_start_stalls_beside_the_goal():
    def step(x, u):
        return x + u[:, None], (x[:, 0] + u >= 1).double(), x[:, 0] + u >= 1

    system = fe.System(step, [0, -0.1, 0.1], fe.Box([0], [1], "wall"), 1)
    starts = torch.linspace(0.01, 0.99, 100, dtype=torch.float64)[:, None]
    assert fe.rollout(fe.solve_dp(system, 50), system, starts, steps=200).terminated.all()


@pytest.mark.parametrize("price", [90, 99.99, 99.999])
def test_any_arbitrage_is_an_error(price):
    with pytest.raises(ValueError, match="earning for ever"):
        fe.solve_dp(walk([[1, -1], [0, -1]], [[-price, 0], [100, 0]]))


def test_a_round_trip_at_cost_is_no_arbitrage():
    assert fe.solve_dp(walk([[1, -1], [0, -1]], [[-100, 0], [100, 0]])).value([[0], [1]]).tolist() == [0, 100]


def test_what_breaks_a_limit_does_not_earn_for_ever():
    stock = fe.System(
        lambda x, u: (x - u[:, None], u, x[:, 0] == u), [2, 3], fe.Box([0], [6], "limit", integer=[0]), 1
    )
    values = fe.solve_dp(stock).value(torch.arange(7)[:, None])
    assert values.tolist() == pytest.approx([-math.inf, -math.inf, 2, 3, 4, 5, 6])


def test_a_huge_penalty_does_not_make_other_costs_free():
    policy = fe.solve_dp(walk([[-1, 0, 0], [0, 1, 1], [1, 2, 2]], [[-1, -1, -1e30]] * 3))
    assert policy.value([[0], [1], [2]]).tolist() == pytest.approx([-1, -2, -3])


def test_a_change_may_travel_a_long_corridor_one_state_at_a_time():
    def step(x, u):
        place = x[:, 0] + (u > 0)
        return place[:, None], 100.0 * (place >= 700) - u / 1000, place >= 700

    policy = fe.solve_dp(fe.System(step, range(16), fe.Box([0], [700], "wall", integer=[0]), 0.999))
    assert policy.value([0]).item() == pytest.approx(100 * 0.999**699 - (1 - 0.999**700))


def test_doing_nothing_need_not_be_a_level_of_the_interval():
    regulator = fe.System(
        lambda x, u: (x + u[:, None], -(x[:, 0] ** 2) - u**2, False),
        fe.Interval(-1, 2),
        fe.Box([-1], [1], "wall"),
        1,
    )
    riccati = (1 + math.sqrt(5)) / 2
    assert fe.solve_dp(regulator, 101).value([0.8]).item() == pytest.approx(-riccati * 0.64, rel=2e-3)


@pytest.mark.parametrize("cells", [150, 151])
def test_listed_actions_land_on_a_set_point_whatever_the_cells(cells):
    problem = fe.ControlProblem(
        lambda x, u: u[:, None],
        [-1.0, 0, 2.0],
        fe.Box([0], [3], "wall"),
        1,
        lambda x, u: -(x[:, 0] - 1.2345).abs(),
    )
    result = fe.check(fe.solve_hjb(problem, cells), problem, starts=[[0.0]])
    assert result.promised.item() == pytest.approx(-(1.2345**2) / 4, rel=1e-3)
    assert result.earned.item() == pytest.approx(-(1.2345**2) / 4, rel=0.05)
