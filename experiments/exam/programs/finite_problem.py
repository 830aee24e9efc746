"""A problem with finitely many states, and its exact solution by policy iteration."""

import numpy as np

import torchrl_fe as fe

from ..marking import OracleError, require
from .quantities import doubles


class FiniteProblem:
    """A finite problem. `successors` and `chances` are [n, m, k]; the successor n is the end."""

    def __init__(self, rewards, successors, chances, gamma):
        self.rewards, self.successors, self.chances, self.gamma = rewards, successors, chances, gamma
        self.n, self.m, self.k = successors.shape

    def system(self, first):
        """The same problem, with its states numbered from `first`."""
        rewards, successors, chances = map(doubles, (self.rewards, self.successors, self.chances))

        def step(x, u, w):
            state = (x[:, 0] - first).long()
            following = successors[state, u.long(), w.long()]
            ends = following == self.n
            return first + following.clamp(max=self.n - 1)[:, None], rewards[state, u.long()], ends

        shocks = fe.Shocks(range(self.k), lambda x, u: chances[(x[:, 0] - first).long(), u.long()])
        box = fe.Box([first], [first + self.n - 1], "wall", integer=[0])
        return fe.System(step, range(self.m), box, self.gamma, shocks=shocks)

    def staying_in(self, states):
        """[n, m]: the possible actions that cannot leave `states`."""
        return np.isfinite(self.rewards) & np.append(states, True)[self.successors].all(2)

    def evaluate(self, actions, states):
        """The values of a policy on `states`, and 0 elsewhere."""
        rows = np.arange(self.n)
        moves = np.zeros((self.n, self.n + 1))
        np.add.at(moves, (rows[:, None], self.successors[rows, actions]), self.chances[rows, actions])
        matrix = np.eye(states.sum()) - self.gamma * moves[:, :-1][states][:, states]
        values = np.zeros(self.n)
        values[states] = np.linalg.solve(matrix, self.rewards[rows, actions][states])
        return values

    def policy_iteration(self, actions, states):
        """V and Q on `states`, from a policy that stays in them."""
        rows = np.arange(self.n)
        usable = self.staying_in(states)
        for _ in range(1000):
            values = self.evaluate(actions, states)
            later = (self.chances * np.append(values, 0)[self.successors]).sum(2)
            q = np.where(usable, self.rewards + self.gamma * later, -np.inf)
            better = states & (q.max(1) > q[rows, actions] + 1e-12 * np.abs(values))
            if not better.any():
                require(
                    np.allclose(q.max(1)[states], values[states], rtol=1e-9, atol=0), "Bellman's equation"
                )
                return values, q
            actions = np.where(better, q.argmax(1), actions)
        raise OracleError("policy iteration did not settle")

    def mark_solver(self, values, q, states, unit, first):
        """Whether `fe.solve_dp` finds `values` and `q`, with a detail.

        Values must be right to 1e-4 of their own size plus 0.01 `unit`, and actions to 0.01 `unit`.
        The value must be -inf outside `states`, and only there.
        """
        policy = fe.solve_dp(self.system(first))
        points = first + np.arange(self.n)[:, None]
        found = policy.value(points).numpy()
        actions = policy.act(points).long().numpy()
        too_hopeful = (np.isfinite(found) & ~states).sum()
        given_up = (~np.isfinite(found) & states).sum()
        both = states & np.isfinite(found)
        error = (np.abs(found - values) / (np.abs(values) + 100 * unit))[both].max(initial=0)
        regret = (values - q[np.arange(self.n), actions])[states].max(initial=0) / unit
        passed = not too_hopeful and not given_up and error <= 1e-4 and regret <= 0.01
        return passed, (
            f"value error {error:.1e}, regret {regret:.2g} units, "
            f"{too_hopeful} finite that are -inf, {given_up} -inf that are finite"
        )
