"""States a plant whose numbers are of order 1 to the library in awkward units."""

from dataclasses import dataclass

import numpy as np

import torchrl_fe as fe


@dataclass
class Units:
    """From the plant's own state z, action v, time s and cost to those that the library sees.

    x = origin + scale z, u = bias + gain v, t = second s, and a cost of 1 is a return of -worth.
    A disturbance w is listed as gain w.
    """

    scale: np.ndarray
    origin: np.ndarray
    gain: float
    bias: float
    second: float
    worth: float

    @classmethod
    def draw(cls, rng, d):
        scale = 10 ** rng.uniform(-3, 3, d)
        gain = 10 ** rng.uniform(-3, 3)
        origin = scale * rng.uniform(-30, 30, d) * (rng.random(d) < 0.7)
        bias = gain * rng.uniform(-10, 10) * (rng.random() < 0.5)
        return cls(scale, origin, gain, bias, 10 ** rng.uniform(-4, 4), 10 ** rng.uniform(-6, 6))

    def x(self, z):
        return self.origin + self.scale * np.asarray(z)

    def z(self, x):
        return (np.asarray(x) - self.origin) / self.scale

    def u(self, v):
        return self.bias + self.gain * np.asarray(v)

    def v(self, u):
        return (np.asarray(u) - self.bias) / self.gain

    def box(self, low, high, faces):
        ends = np.sort([self.x(low), self.x(high)], axis=0)
        return fe.Box(ends[0], ends[1], faces)

    def interval(self, low, high):
        return fe.Interval(*sorted(self.u([low, high])))

    def dynamics(self, flow):
        return lambda x, u: flow(self.z(x), self.v(u)) * self.scale / self.second

    def reward(self, cost):
        return lambda x, u: -cost(self.z(x), self.v(u)) * self.worth / self.second

    def law(self, policy):
        return lambda z, s: self.v(policy.act(self.x(z), t=s * self.second if policy.horizon else 0))

    def cost_to_go(self, policy, z):
        return -policy.value(self.x(z)).numpy() / self.worth

    def filtered(self, safe, z, v, period):
        return self.v(safe.filter(self.x(z), self.u(v), dt=period * self.second))

    def safety_problem(self, flow, actions, box, clearance, disturbances):
        return fe.SafetyProblem(
            lambda x, u, d: flow(self.z(x), self.v(u), np.asarray(d) / self.gain) * self.scale / self.second,
            self.u(actions),
            box,
            clearance=lambda x: clearance(self.z(x)),
            disturbances=self.gain * np.asarray(disturbances),
        )

    def constrained_problem(self, flow, actions, box, clearance, cost, rate):
        """A control problem with a clearance, for `flow(z, v, w)` with no disturbance."""
        return fe.ControlProblem(
            self.dynamics(lambda z, v: flow(z, v, 0.0)),
            actions,
            box,
            discount_rate=rate / self.second,
            running_reward=self.reward(cost),
            clearance=lambda x: clearance(self.z(x)),
        )
