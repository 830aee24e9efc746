"""Theorem 4.4 of Fonteneau and Ernst (2010): the true return of the open-loop plan approaches the optimum."""

import itertools

import harness
import torch

import torchrl_fe as fe

HORIZON, ACTIONS = 7, [-1.0, 0.0, 1.0]
SIZES = [30, 300, 3000, 30_000, 300_000]


def step(x, u):
    """Lipschitz in x, and it keeps [-1, 1]^2."""
    y = torch.stack([x[:, 0] + 0.3 * x[:, 1], 0.8 * x[:, 1] + 0.3 * (3 * x[:, 0]).sin() + 0.3 * u], 1)
    return y.clamp(-1, 1), (4 * x[:, 0]).cos() * x[:, 1] - 0.1 * u.abs(), False


def true_returns(x, sequences):
    total = 0
    for u in sequences.T:
        x, reward, _ = step(x, u)
        total = total + reward
    return total


def main(device, seeds=range(8)):
    system = fe.System(step, ACTIONS, fe.Box([-1, -1], [1, 1], "wall"), gamma=1)
    starts = system.domain.sample(100, torch.Generator().manual_seed(99)).to(device)
    sequences = torch.tensor(list(itertools.product(ACTIONS, repeat=HORIZON)), device=device).double()
    best = torch.stack([true_returns(start.expand(len(sequences), 2), sequences).max() for start in starts])
    curves = {"open loop": (SIZES, []), "closed loop": (SIZES, [])}
    for seed in seeds:
        policies = [
            fe.fit_vrl(system.sample(size, seed, device), horizon=HORIZON, method="paper") for size in SIZES
        ]
        opened = [true_returns(starts, policy.plan(starts).actions) for policy in policies]
        closed = [fe.rollout(policy, step, starts, HORIZON).returns for policy in policies]
        for (_, runs), returns in zip(curves.values(), (opened, closed), strict=True):
            runs.append([float((best - earned).mean()) for earned in returns])
    title = f"Against the best of all {len(sequences):,} sequences"
    harness.draw("theorem_voronoi", [(title, "transitions", "mean loss of return", curves, ("log", "log"))])
    harness.record("theorem_voronoi", device, {"mean_optimum": float(best.mean()), **harness.summary(curves)})


if __name__ == "__main__":
    main(harness.parser(__doc__).parse_args().device)
