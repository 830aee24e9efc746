"""Segments per second through `FERL.observe`, on the pendulum with 128 cells, and its memory."""

import harness
import torch

import torchrl_fe as fe

CELLS = 128


def main(device):
    problem = fe.systems.pendulum()
    system = fe.System(problem.simulator(0.01), problem.actions, problem.domain, problem.gamma)
    data, results, sums = system.sample(10**6, device=device), {}, []
    if device.type == "cpu":
        torch.set_num_threads(1)
    for method, backend in (("replay", "auto"), ("replay", "torch"), ("online", "auto"), ("paper", "auto")):
        options = {"method": method, "backend": backend, "device": device}
        options["batch_size"] = None if device.type == "cpu" or method == "replay" else len(data)
        learner = fe.FERL(problem.domain, problem.actions, problem.gamma, CELLS, **options)
        learner.observe(data[:1000])
        seconds = harness.timed(
            lambda learner=learner: learner.observe(data), 10 if method == "replay" else 3
        )[0]
        results[f"{method}, {backend}"] = {"million_segments_per_second": len(data) / seconds / 1e6}
        sums.append(learner.statistics.flow)
    torch.testing.assert_close(sums[0], sums[1])
    learner, sizes = fe.FERL(problem.domain, problem.actions, problem.gamma, CELLS, device=device), {}
    for millions in range(1, 101):
        learner.observe(data)
        if millions in (1, 10, 100):
            sizes[f"{millions}M segments"] = harness.resident_gigabytes()
    harness.record("ferl_speed", device, results | {"resident_gigabytes": sizes})


if __name__ == "__main__":
    main(harness.parser(__doc__).parse_args().device)
