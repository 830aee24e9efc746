"""Logs from working controllers and from faulty rigs: what the default earns and says, beside two peers."""

from functools import partial

import harness
import numpy as np
import peers
import plants
import torch
from plants import Environment, Heater, Inventory, Pendulum, at_random

import torchrl_fe as fe

RANDOM = at_random()
LANDER = partial(Environment, "LunarLander-v3", 400)
BEST_OR_RANDOM = at_random(0.2, plants.best_of_the_table)
# The plant, its controller, and the size of the log.
LOGS = {
    "lander": (LANDER, at_random(0.2, plants.landing_heuristic), 30_000),
    "lander_pure": (LANDER, plants.landing_heuristic, 30_000),
    "heater": (Heater, plants.pi_controller, 12_000),
    "heater_full": (partial(Heater, shows_element=True), plants.pi_controller, 12_000),
    "cartpole_expert": (partial(Environment, "CartPole-v1", 500), plants.balancer, 20_000),
    "taxi": (partial(Environment, "Taxi-v4", 200), BEST_OR_RANDOM, 10_000),
    "lake": (partial(Environment, "FrozenLake8x8-v1", 200), BEST_OR_RANDOM, 20_000),
    "inventory": (Inventory, RANDOM, 20_000),
    "inventory_base_stock": (Inventory, at_random(0.2, plants.base_stock), 20_000),
    "pendulum": (Pendulum, RANDOM, 20_000),
    "pendulum_noise": (partial(Pendulum, noise=(0.02, 0.4)), RANDOM, 20_000),
    "pendulum_junk": (partial(Pendulum, junk=3), RANDOM, 20_000),
    "pendulum_outliers": (Pendulum, RANDOM, 20_000),
    "pendulum_delay": (partial(Pendulum, is_delayed=True), RANDOM, 20_000),
    "pendulum_positions": (partial(Pendulum, shows_speed=False), RANDOM, 20_000),
    "pendulum_fast": (partial(Pendulum, noise=(0.002, 0.1), oversampling=10), at_random(keep=0.9), 60_000),
    "puddle": (plants.Puddles, RANDOM, 20_000),
    "ward": (plants.Ward, plants.staff, 20_000),
}
WITH_HISTORY = ("pendulum_delay", "pendulum_positions")


def peer_returns(plant, log, seed, score):
    """Both peers need a finite set of actions."""
    log = log.with_action_levels(5) if len(log.actions.unique()) > 16 else log
    actions, columns = (field.cpu().numpy() for field in log.actions.unique(return_inverse=True))
    choosers = {
        "fitted Q": peers.extra_trees(log, columns, seed, iterations=60, gamma=plant.gamma),
        "plain clone": peers.plain_clone(log, columns, seed),
    }
    return {name: score(lambda *_, c=choose: lambda x: actions[c(x)]) for name, choose in choosers.items()}


def trial(name, seed, device, with_peers):
    make_plant, controller, size = LOGS[name]
    plant = make_plant()
    log = plants.log_of(plant, controller, size, seed).to(device)
    if name == "pendulum_outliers":
        wrong = torch.from_numpy(np.random.default_rng(seed).choice(size, 10)).to(device)
        log = log.replace(rewards=log.rewards.index_fill(0, wrong, 9999))
    score = partial(plants.mean_return, plant, seed=seed, count=60 if name.startswith("lander") else 200)
    policy = fe.fit_vrl(log, gamma=plant.gamma, history=1 if name in WITH_HISTORY else None)
    result = {
        "random": score(RANDOM),
        "controller": score(controller),
        "default": score(plants.following(policy.cpu())),
        "estimate": fe.estimate_return(log, policy=policy, steps=plant.steps).mean,
        **{key: policy.report[key] for key in ("verdict", "chosen", "seconds")},
    }
    return result | (peer_returns(plant, log, seed, score) if with_peers else {})


def main(device, logs, seeds, peer_seeds):
    results = {}
    for name in logs:
        trials = [trial(name, seed, device, number < peer_seeds) for number, seed in enumerate(seeds)]
        results[name] = {key: [each[key] for each in trials if key in each] for key in trials[0]}
    harness.record("working_logs", device, results, ["gymnasium", *["scikit-learn"] * bool(peer_seeds)])


if __name__ == "__main__":
    options = harness.parser(__doc__)
    options.add_argument("--logs", nargs="+", choices=LOGS, default=list(LOGS))
    options.add_argument(
        "--seeds", type=int, nargs="+", default=[47, 48, 49], help="none was used for tuning"
    )
    options.add_argument(
        "--peer-seeds", type=int, default=0, help="on how many of the seeds to run the peers"
    )
    main(**vars(options.parse_args()))
