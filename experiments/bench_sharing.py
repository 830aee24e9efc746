"""How much longer a job takes when another process runs the same job on the same cores."""

import multiprocessing
import time

import harness
import torch

import torchrl_fe as fe


def jobs():
    def balancing(x):
        return (x[:, 2] + 0.3 * x[:, 3] > 0).long()

    steered = fe.collect("CartPole-v1", 4000, policy=balancing, epsilon=0.2)
    sampled = fe.systems.car_on_the_hill().sample(100_000)
    pendulum = fe.systems.pendulum()
    policy = fe.solve_hjb(pendulum, 64)
    starts = pendulum.domain.sample(50_000, torch.Generator().manual_seed(0))
    return {
        "fit_vrl, from a controller": lambda: fe.fit_vrl(steered),
        "fit_vrl, 100,000 samples": lambda: fe.fit_vrl(sampled, gamma=0.95),
        "solve_hjb": lambda: fe.solve_hjb(pendulum),
        "solve_dp": lambda: fe.solve_dp(fe.systems.savings(), 3000),
        "solve_safety": lambda: fe.solve_safety(fe.systems.air3d(), 40),
        "learn_ferl": lambda: fe.learn_ferl(pendulum, 64, 300_000),
        "rollout": lambda: fe.rollout(policy, pendulum.simulator(0.05), starts, 200, record=False),
        "value": lambda: [policy.value(starts) for _ in range(50)],
    }


def serve(pipe):
    own = jobs()
    pipe.send(list(own))
    while name := pipe.recv():
        started = time.perf_counter()
        own[name]()
        pipe.send(time.perf_counter() - started)


def seconds(name, pipes):
    for pipe in pipes:
        pipe.send(name)
    return max(pipe.recv() for pipe in pipes)


def main(device):
    context = multiprocessing.get_context("spawn")
    pipes = []
    for _ in range(2):
        pipe, other_end = context.Pipe()
        context.Process(target=serve, args=(other_end,), daemon=True).start()
        names = pipe.recv()
        pipes.append(pipe)
    results = {}
    for name in names:
        alone = min(seconds(name, [pipe]) for pipe in pipes * 2)
        together = seconds(name, pipes)
        results[name] = {"alone": alone, "together": together, "ratio": together / alone}
    for pipe in pipes:
        pipe.send(None)
    harness.record("sharing", device, results)


if __name__ == "__main__":
    main(harness.parser(__doc__).parse_args().device)
