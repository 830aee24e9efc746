"""A Gymnasium environment for `fe.systems.braking`."""

import gymnasium
import numpy as np


class Cart(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, action_space, force):
        self.action_space = action_space
        self.force = force

    def reset(self, *, seed=None, options=None):
        self.state = np.zeros(2)
        return self.state, {}

    def step(self, action):
        assert self.action_space.contains(action)
        push = self.force(action) + 0.3
        self.state = self.state + 0.05 * np.array([self.state[1] + 0.025 * push, push])
        return self.state, 0.0, False, False, {}
