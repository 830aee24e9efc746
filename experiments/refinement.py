"""Variable resolution against a uniform mesh: the error of V, the realised return and the time."""

import harness
import torch

import torchrl_fe as fe
from torchrl_fe.systems.simple import least_time

# the problem, the uniform mesh, the roots, the reference mesh (None if V is known), and the control period
CASES = {
    "double integrator": (fe.systems.double_integrator, 128, 16, None, 0.02),
    "car on the hill": (fe.systems.continuous_car_on_the_hill, 128, 16, 640, 0.005),
    "Dubins car": (fe.systems.dubins_car, 48, 6, 96, 0.04),
    "pendulum": (fe.systems.pendulum, 128, 16, 768, 0.05),
}


def compare(device, make, cells, roots, reference, dt):
    problem = make()
    region = fe.Box([-1, -1], [1, 1], "wall") if reference is None else problem.domain
    problem = (
        problem if reference is None else problem.replace(starts=None)
    )  # so that it refines for all states
    x = region.sample(20_000, torch.Generator().manual_seed(0)).to(device)
    x = x[~problem.as_problem().is_terminal(x)]
    exact = (
        0.5 ** least_time(x)
        if reference is None
        else fe.solve_hjb(problem, reference, device=device).value(x)
    )

    def measure(**options):
        seconds, policy = harness.timed(lambda: fe.solve_hjb(problem, **options, device=device), repeats=1)
        run = fe.rollout(policy, problem.simulator(dt), x[:1000], 600, gamma=problem.gamma)
        error = float((policy.value(x) - exact).abs().mean())
        return {
            "vertices": policy.report["vertices"],
            "error": error,
            "return": float(run.returns.mean()),
            "seconds": seconds,
        }

    fe.solve_hjb(
        problem, roots, max_vertices=2 * (roots + 1) ** problem.domain.dimension, device=device
    )  # compiles
    uniform = measure(cells=cells)
    return {"uniform": uniform} | {
        f"1/{share}": measure(cells=roots, max_vertices=uniform["vertices"] // share) for share in (4, 10)
    }


if __name__ == "__main__":
    device = harness.parser(__doc__).parse_args().device
    harness.record("refinement", device, {name: compare(device, *case) for name, case in CASES.items()})
