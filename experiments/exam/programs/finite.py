"""Families with finitely many states, which the library should solve exactly."""

import itertools

import numpy as np

import torchrl_fe as fe

from ..marking import require
from .finite_problem import FiniteProblem
from .quantities import DISCOUNTS, doubles, log_uniform


def finite_mdp(seed):
    """A discounted table with ruled-out actions, dead ends and ends, against policy iteration.

    Half the seeds have a state of ruin that costs 1e3 to 1e9 units a step and can be avoided.
    The limits are those of `FiniteProblem.mark_solver`, where a unit is the spread of the ordinary rewards.
    """
    rng = np.random.default_rng([1, seed])
    n, m, k = rng.integers(20, 300), rng.choice([2, 5, 20]), rng.integers(1, 4)
    gamma, unit = rng.choice(DISCOUNTS), log_uniform(rng, 1e-8, 1e8)
    offset = rng.choice([0, 10, -1000])
    rewards = unit * (rng.normal(size=(n, m)) + offset)
    reach = rng.choice([2, n])
    successors = (np.arange(n)[:, None, None] + rng.integers(-reach, reach + 1, (n, m, k))) % (n - 1)
    successors[rng.random((n, m, k)) < rng.choice([0, 0.01])] = n
    rewards[:, 1:][rng.random((n, m - 1)) < 0.3] = -np.inf
    rewards[rng.random(n) < rng.choice([0, 0.02])] = -np.inf
    ruin = log_uniform(rng, 1e3, 1e9) if seed % 2 else 0
    if ruin:
        successors[:, -1, 0][rng.random(n) < 0.2] = n - 1
        successors[-1], rewards[-1] = n - 1, -ruin * unit
    table = FiniteProblem(rewards, successors, rng.dirichlet(np.ones(k), (n, m)), gamma)
    alive = np.ones(n, bool)
    for _ in range(n):
        alive = table.staying_in(alive).any(1)
    values, q = table.policy_iteration(table.staying_in(alive).argmax(1), alive)
    passed, detail = table.mark_solver(values, q, alive, unit, int(rng.choice([0, -7, 2000])))
    return passed, f"{n}x{m}x{k}, gamma {gamma}, offset {offset}, ruin {ruin:.0e}: {detail}"


def shortest_path(seed):
    """A stochastic shortest path with no discount, against policy iteration from a policy that ends.

    Costs span up to three decades. Half the seeds have a trap that costs for ever, so that a state
    which cannot avoid it is worth -inf. The limits are those of `FiniteProblem.mark_solver`, in median costs.
    """
    rng = np.random.default_rng([2, seed])
    n, m, k = rng.integers(20, 200), rng.integers(2, 5), rng.integers(2, 4)
    span = rng.choice([2, 1000])
    rewards = -log_uniform(rng, 1e-6, 1e6) * log_uniform(rng, 1, span, (n, m))
    successors = np.clip(np.arange(n)[:, None, None] + rng.integers(-2, 5, (n, m, k)), 1, n)
    successors[:, 0, 0] = np.arange(1, n + 1)
    has_trap = seed % 2
    if has_trap:
        successors[:, 1:, -1][rng.random((n, m - 1)) < 0.3] = 0
        successors[rng.integers(1, n // 2), :, -1] = 0
        successors[0] = 0
    chances = 0.001 + (1 - 0.001 * k) * rng.dirichlet(np.full(k, 0.7), (n, m))
    table = FiniteProblem(rewards, successors, chances, 1.0)
    arrives = np.ones(n, bool)
    while True:
        usable, reached, actions = table.staying_in(arrives), np.zeros(n, bool), np.zeros(n, int)
        for _ in range(n):
            progress = (chances * np.append(reached, True)[successors]).sum(2) * usable
            new = ~reached & arrives & (progress.max(1) > 0)
            new &= progress.max(1) >= progress[new].max(initial=0)
            actions[new] = progress.argmax(1)[new]
            reached |= new
        if (reached == arrives).all():
            break
        arrives = reached
    values, q = table.policy_iteration(actions, arrives)
    passed, detail = table.mark_solver(values, q, arrives, -np.median(rewards), 0)
    return passed, f"{n}x{m}x{k}, costs span {span}, trap {bool(has_trap)}: {detail}"


def worst_case_game(seed):
    """A table with an adversary and shocks, against enumeration of both players' policies.

    Values must be right to 1e-4 of their size plus 0.01 reward units, and actions to 0.01 units.
    """
    rng = np.random.default_rng([3, seed])
    n, m, d, k = rng.integers(3, 6), rng.integers(2, 4), rng.integers(2, 4), 2
    gamma, unit = rng.choice(DISCOUNTS), log_uniform(rng, 1e-8, 1e8)
    rewards = unit * (rng.normal(size=(n, m, d)) + rng.choice([0, 100]))
    rewards[:, 1:][rng.random((n, m - 1, d)) < 0.1] = -np.inf
    successors = rng.integers(0, n, (n, m, d, k))
    chances = rng.dirichlet(np.ones(k))
    moves = (np.eye(n)[successors] * chances[:, None]).sum(3)
    rows, answers = np.arange(n), np.array(list(itertools.product(range(d), repeat=n)))
    values = np.full(n, -np.inf)
    for actions in itertools.product(range(m), repeat=n):
        paid = rewards[rows, actions, answers]
        if np.isfinite(paid).all():
            totals = np.linalg.solve(np.eye(n) - gamma * moves[rows, actions, answers], paid[..., None])
            values = np.maximum(values, totals[..., 0].min(0))
    q = (rewards + gamma * moves @ values).min(2)
    require(np.allclose(q.max(1), values, rtol=1e-8, atol=0), "minimax equation")

    def step(x, u, answer, w):
        place = (x[:, 0].long(), u.long(), answer.long())
        return doubles(successors)[(*place, w.long())][:, None], doubles(rewards)[place], False

    box = fe.Box([0], [n - 1], "wall", integer=[0])
    shocks = fe.Shocks(range(k), chances)
    policy = fe.solve_dp(fe.System(step, range(m), box, gamma, shocks=shocks, disturbances=range(d)))
    error = (np.abs(policy.value(rows[:, None]).numpy() - values) / (np.abs(values) + 100 * unit)).max()
    regret = (values - q[rows, policy.act(rows[:, None]).long().numpy()]).max() / unit
    detail = f"{n}x{m}x{d}, gamma {gamma}: value error {error:.1e}, regret {regret:.2g} units"
    return error <= 1e-4 and regret <= 0.01, detail
