"""Closed loops of the pendulum without a record: beside a JAX scan of the same law and integrator, and at scale."""

import math
import tempfile
from pathlib import Path

import harness
import numpy as np
import torch

import torchrl_fe as fe

CELLS = 64
DT = 0.05
SUBSTEPS = 2


def jax_returns(policy, steps):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    q = jnp.asarray(policy.values[0].cpu().numpy()).reshape(CELLS, CELLS + 1, -1)
    torques = jnp.asarray(policy.actions.cpu().numpy())
    rate = policy.discount.rate

    def confined(angle, speed):
        return (angle + math.pi) % (2 * math.pi) - math.pi, jnp.clip(speed, -4, 4)

    def act(angle, speed):
        across = (angle + math.pi) * CELLS / (2 * math.pi)
        up = (speed + 4) * CELLS / 8
        i, j = (jnp.clip(each.astype(int), 0, CELLS - 1) for each in (across, up))
        a, b = (across - i)[:, None], (up - j)[:, None]
        middle = jnp.where(a >= b, q[(i + 1) % CELLS, j], q[i, j + 1])
        mixed = (1 - jnp.maximum(a, b)) * q[i, j] + abs(a - b) * middle
        return torques[jnp.argmax(mixed + jnp.minimum(a, b) * q[(i + 1) % CELLS, j + 1], 1)]

    def rates(point, torque):
        angle, speed = point[0], jnp.clip(point[1], -4, 4)
        return speed, jnp.sin(angle) + 0.5 * torque - 0.1 * speed, jnp.cos(angle) - 0.05 * speed**2

    def substep(point, torque, h=DT / SUBSTEPS):
        slopes = [rates(point, torque)]
        for share in (0.5, 0.5, 1):
            slopes.append(rates([x + share * h * v for x, v in zip(point, slopes[-1], strict=True)], torque))
        ends = [x + h / 6 * (a + 2 * b + 2 * c + d) for x, a, b, c, d in zip(point, *slopes, strict=True)]
        return *confined(*ends[:2]), ends[2]

    def step(carried, number):
        angle, speed, total = carried
        torque = act(angle, speed)
        point = angle, speed, 0.0
        for _ in range(SUBSTEPS):
            point = substep(point, torque)
        worth = jnp.exp(-rate * DT * number) * -math.expm1(-rate * DT) / (rate * DT)
        return (*point[:2], total + worth * point[2]), None

    @jax.jit
    def returns(starts):
        return jax.lax.scan(step, (*starts.T, 0 * starts[:, 0]), jnp.arange(steps))[0][2]

    return lambda starts: np.asarray(returns(starts))


def our_returns(policy, steps):
    problem = fe.systems.pendulum()
    step = problem.simulator(DT, substeps=SUBSTEPS)
    return lambda starts: fe.rollout(policy, step, starts, steps, problem.gamma, record=False).returns


def starts_of(count):
    return fe.systems.pendulum().domain.sample(count, torch.Generator().manual_seed(0))


def beside_jax(policy, count, steps):
    starts = starts_of(count)
    ours, theirs = our_returns(policy, steps), jax_returns(policy, steps)
    seconds, found = harness.timed(lambda: ours(starts), 4)
    jax_seconds, expected = harness.timed(lambda: theirs(starts.numpy()), 4)
    # Paths that chatter part by a rounding, so a few differ.
    assert np.quantile(abs(found.cpu().numpy() - expected), 0.99) < 1e-6
    return {"seconds": seconds, "jax": jax_seconds, "times_faster": jax_seconds / seconds}


def in_a_new_process(path, device):
    policy = fe.load(path, device=device)
    first, later = (harness.timed(lambda: our_returns(policy, 1000)(starts_of(100)), 1)[0] for _ in range(2))
    seconds = harness.timed(lambda: our_returns(policy, 1000)(starts_of(10**6)), 1)[0]
    return {
        "first call, with imports and compiling": first,
        "second call": later,
        "1M x 1,000": {"seconds": seconds, "peak_gigabytes": harness.peak_gigabytes()},
    }


def main(device):
    policy = fe.solve_hjb(fe.systems.pendulum(), CELLS, device=device)
    with tempfile.TemporaryDirectory() as folder:
        policy.save(Path(folder, "policy.safetensors"))
        results = harness.in_new_process(in_a_new_process, Path(folder, "policy.safetensors"), device)
    for count, steps in ((100, 1000), (50_000, 100), (50_000, 1000)):
        results[f"{count:,} x {steps:,}"] = beside_jax(policy, count, steps)
    harness.record("rollouts", device, results, peers=["jax"])


if __name__ == "__main__":
    main(harness.parser(__doc__).parse_args().device)
