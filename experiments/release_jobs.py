"""The jobs that `against_release.py` times. They use only released names, so any version can run them.

Prints, for each job whose name holds one of the arguments, its answer, its first time and its best later one.
"""

import json
import sys
import time
from functools import partial

import own_plants as own
import torch

import torchrl_fe as fe

systems = fe.systems


def starts_of(problem, count):
    return problem.domain.sample(count, torch.Generator().manual_seed(0))


def rollouts(make, cells, count, steps, wrap=lambda step: step):
    problem = make()
    is_a_system = isinstance(problem, fe.System)
    policy = (fe.solve_dp if is_a_system else fe.solve_hjb)(problem, cells)
    step = problem if is_a_system else wrap(problem.simulator(0.05))
    starts = starts_of(problem, count)
    return lambda: fe.rollout(policy, step, starts, steps, problem.gamma).returns.mean()


def bare(step):
    return lambda x, u: step(x, u)


def checks(make, cells):
    problem = make()
    policy = fe.solve_hjb(problem, cells)
    return lambda: fe.check(policy, problem).earned.mean()


def acts(make, cells):
    policy = fe.solve_hjb(make(), cells)
    states = starts_of(make(), 1000).unbind()
    return lambda: torch.stack([policy.act(state) for state in states]).double().mean()


def solves(make, cells, horizon=None):
    problem = make()
    solve = fe.solve_dp if isinstance(problem, fe.System) else fe.solve_hjb
    starts = starts_of(problem, 1000)
    return lambda: solve(problem, cells, horizon=horizon).value(starts).mean()


def learns(make, cells, steps):
    problem = make()
    starts = starts_of(problem, 1000)
    return lambda: fe.learn_ferl(problem, cells, steps, method="paper").value(starts).mean()


def log_rollouts(count, steps):
    hill = systems.car_on_the_hill()
    policy = fe.fit_vrl(hill.sample(20_000), gamma=hill.gamma)
    starts = starts_of(hill, count)
    return lambda: fe.rollout(policy, hill.step, starts, steps, hill.gamma).returns.mean()


steered_crane = partial(own.crane, fe.Interval(-1, 1))
JOBS = {
    "rollout, 100 x 1,000: pendulum": (rollouts, systems.pendulum, 64, 100, 1000),
    "rollout, 100 x 1,000: crane": (rollouts, own.crane, 20, 100, 1000),
    "rollout, 100 x 1,000: crane with an Interval": (rollouts, steered_crane, 16, 100, 1000),
    "rollout among obstacles, 10,000 x 100: Dubins": (rollouts, systems.dubins_car, 24, 10_000, 100),
    "rollout among obstacles, 10,000 x 100: ferry": (rollouts, own.ferry, 24, 10_000, 100),
    "rollout among obstacles, 100 x 100: ferry": (rollouts, own.ferry, 24, 100, 100),
    "rollout, 30,000 x 100: pendulum": (rollouts, systems.pendulum, 64, 30_000, 100),
    "rollout, 30,000 x 100: crane": (rollouts, own.crane, 20, 30_000, 100),
    "rollout with shocks, 10,000 x 200: inventory": (rollouts, systems.inventory, 20, 10_000, 200),
    "rollout with shocks, 10,000 x 200: reservoir": (rollouts, own.reservoir, 40, 10_000, 200),
    "check: pendulum": (checks, systems.pendulum, 64),
    "check: Dubins": (checks, systems.dubins_car, 32),
    "check: crane": (checks, own.crane, 20),
    "check: ferry": (checks, own.ferry, 32),
    "act, 1,000 times: pendulum": (acts, systems.pendulum, 128),
    "act, 1,000 times: crane with an Interval": (acts, steered_crane, 16),
    "FERL's published rule: pendulum": (learns, systems.pendulum, 32, 300_000),
    "FERL's published rule: ferry": (learns, own.ferry, 12, 200_000),
    "solve among obstacles: Dubins": (solves, systems.dubins_car, 48),
    "solve among obstacles: ferry": (solves, own.ferry, 40),
    "solve with an Interval: crane": (solves, steered_crane, 24),
    "solve with an Interval: reservoir": (solves, partial(own.reservoir, fe.Interval(0, 2)), 64),
    "solve with an Interval: savings": (solves, partial(systems.savings, 15), 399),
    "solve with an Interval: battery": (solves, systems.battery, 200, 48),
    "solve with an Interval: crane, finer": (solves, steered_crane, 48),
    "solve: two pendulums": (solves, partial(systems.pendulum, 2), 24),
    "solve: a small pendulum": (solves, systems.pendulum, 64),
    "untraced rollout, 100 x 300: crane": (rollouts, own.crane_that_calls_scipy, 20, 100, 300),
    "untraced rollout, 20,000 x 30: crane": (rollouts, own.crane_that_calls_scipy, 20, 20_000, 30),
    "untraced rollout, 1,000 x 100: ferry": (rollouts, own.ferry_that_calls_scipy, 24, 1000, 100),
    "untraced rollout, 100 x 300: a bare step": (rollouts, own.crane, 20, 100, 300, bare),
    "untraced rollout, 20,000 x 30: a bare step": (rollouts, own.crane, 20, 20_000, 30, bare),
    "untraced rollout, 1,000 x 100: a policy from a log": (log_rollouts, 1000, 100),
    "untraced check: crane": (checks, own.crane_that_calls_scipy, 20),
    "untraced solve: crane": (solves, own.crane_that_calls_scipy, 32),
    "untraced solve: ferry": (solves, own.ferry_that_calls_scipy, 32),
}


def measured(prepare, *arguments):
    run = prepare(*arguments)
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        answer = float(run())
        seconds.append(time.perf_counter() - started)
    return {"answer": answer, "first": seconds[0], "seconds": min(seconds[1:])}


if __name__ == "__main__":
    chosen = [name for name in JOBS if any(word in name for word in sys.argv[1:] or [""])]
    print(json.dumps({name: measured(*JOBS[name]) for name in chosen}))
