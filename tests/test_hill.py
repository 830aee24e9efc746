import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import torchrl_fe as fe

CAR = fe.systems.car_on_the_hill()


def test_the_trajectory_of_mushroom_rl():
    state = torch.tensor([[-0.5, 0.0]], dtype=torch.float64)
    for force in (4, 4, -4, -4, 4, 4, 4, 4, 4, -4):
        state = CAR.step(state, torch.tensor([force]))[0]
    assert state[0].tolist() == pytest.approx([-0.29638141, -0.05527507], abs=2e-6)


def test_steps_follow_the_published_equation_across_the_kink():
    def rates(_, state, force):
        p, s = state
        slope, bend = (
            (2 * p + 1, 2) if p < 0 else ((1 + 5 * p * p) ** -1.5, -15 * p * (1 + 5 * p * p) ** -2.5)
        )
        return s, (force - 9.81 * slope - s * s * slope * bend) / (1 + slope**2)

    data = CAR.sample(60)
    pairs = zip(data.states.numpy(), data.actions.tolist(), strict=True)
    ends = np.array(
        [solve_ivp(rates, (0, 0.1), x, args=(u,), rtol=1e-10, atol=1e-12).y[:, -1] for x, u in pairs]
    )
    np.testing.assert_allclose(data.next_states, ends, atol=3e-4)
    lost = (ends[:, 0] < -1) | (abs(ends[:, 1]) > 3)
    np.testing.assert_array_equal(data.rewards, np.where(lost, -1, ends[:, 0] > 1))
    assert torch.equal(data.terminated, data.rewards != 0)
