"""Time and memory of `solve_hjb` on independent pendulums, whose value is the sum of each one's."""

import math

import harness
import torch

import torchrl_fe as fe


def measure(count, cells, device):
    before = harness.resident_gigabytes() if device.type == "cpu" else 0
    fe.solve_hjb(fe.systems.pendulum(count), 3, device=device)  # compiles
    seconds, policy = harness.timed(lambda: fe.solve_hjb(fe.systems.pendulum(count), cells, device=device), 1)
    peak = torch.cuda.max_memory_allocated() / 1e9 if device.type == "cuda" else harness.peak_gigabytes()
    scored = fe.Box([-math.pi, -2.5] * count, [math.pi, 2.5] * count, "wall")
    states = scored.sample(50_000, torch.Generator().manual_seed(0))
    exact = fe.solve_hjb(fe.systems.pendulum(), 1024, device=device).value(states.view(-1, count, 2)).sum(1)
    return {
        "vertices": policy.report["vertices"],
        "seconds": seconds,
        "sweeps": policy.report["sweeps"],
        "passes": policy.report.get("passes"),
        "time_steps": policy.report["time_steps"],
        "error_bound": policy.report["error_bound"],
        "peak_gigabytes": peak,
        "of_which_the_interpreter": before,
        "spread_of_the_values": float(exact.std()),
        "mean_error": float((policy.value(states) - exact).abs().mean()),
    }


if __name__ == "__main__":
    options = harness.parser(__doc__)
    options.add_argument("--count", type=int, default=2, help="how many pendulums")
    options.add_argument("--meshes", type=int, nargs="+", default=[27, 48])
    given = options.parse_args()
    results = {
        cells: harness.in_new_process(measure, given.count, cells, given.device) for cells in given.meshes
    }
    harness.record(f"mesh_size_{given.count}", given.device, results)
