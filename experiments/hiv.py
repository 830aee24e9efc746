"""HIV treatment (Adams et al. 2004; Ernst et al. 2006): six state variables, with data gathered in rounds.

The aim is the healthy equilibrium, which is out of reach of any constant treatment.
"""

import itertools

import harness
import numba
import numpy as np
import torch

import torchrl_fe as fe

DOSES = torch.tensor(list(itertools.product([0.0, 0.7], [0.0, 0.3])), dtype=torch.float64)
START = torch.tensor([163573, 5, 11945, 46, 63919, 24], dtype=torch.float64).log10()
DAYS, SUBSTEPS, STEPS, GAMMA = 5.0, 400, 200, 0.98
NEVER_TREATING = 3.4328e6


@numba.njit(cache=True)
def rates(state, e1, e2):
    t1, t2, i1, i2, v, e = state
    a, b, infected = 8e-7 * (1 - e1) * v * t1, 1e-4 * (1 - 0.34 * e1) * v * t2, i1 + i2
    immune = 1 + (0.3 * infected / (infected + 100) - 0.25 * infected / (infected + 500) - 0.1) * e
    death = 0.7 + 1e-5 * e
    virus = 70 * (1 - e2) * infected - 13 * v - a - b
    return 1e4 - 0.01 * t1 - a, 31.98 - 0.01 * t2 - b, a - death * i1, b - death * i2, virus, immune


@numba.njit(cache=True)
def along(x, k, h):
    return (
        x[0] + h * k[0],
        x[1] + h * k[1],
        x[2] + h * k[2],
        x[3] + h * k[3],
        x[4] + h * k[4],
        x[5] + h * k[5],
    )


@numba.njit(cache=True)
def integrate(states, doses):
    """The equations are stiff, and thousands of tiny torch operations a step would take minutes."""
    h = DAYS / SUBSTEPS
    for row, (e1, e2) in zip(states, doses):  # noqa: B905
        x = row[0], row[1], row[2], row[3], row[4], row[5]
        for _ in range(SUBSTEPS):
            k1 = rates(x, e1, e2)
            k2 = rates(along(x, k1, h / 2), e1, e2)
            k3 = rates(along(x, k2, h / 2), e1, e2)
            k4 = rates(along(x, k3, h), e1, e2)
            x = along(along(along(along(x, k1, h / 6), k2, h / 3), k3, h / 3), k4, h / 6)
        row[:] = np.array(x)
    return states


def step(x, u):
    """On log10 of the state."""
    counts = 10**x
    reward = 1e3 * counts[:, 5] - 0.1 * counts[:, 4] - 2e4 * u[:, 0] ** 2 - 2e3 * u[:, 1] ** 2
    return (
        torch.from_numpy(integrate(counts.cpu().numpy(), u.cpu().numpy())).log10().to(x.device),
        reward,
        False,
    )


def treat(policy, patients, randomness, generator):
    """The states, doses, rewards and next states of some patients under a policy with random lapses."""
    x, rows = START.repeat(patients, 1), []
    for _ in range(STEPS):
        u = DOSES[torch.randint(len(DOSES), (patients,), generator=generator)]
        if policy is not None:
            u = u.where(torch.rand(patients, 1, generator=generator) < randomness, policy.act(x).cpu())
        y, reward, _ = step(x, u)
        rows.append((x, u, reward, y))
        x = y
    return [torch.cat(column) for column in zip(*rows, strict=True)]


def learn(seed, rounds, device):
    generator, policy, log, returns = torch.Generator().manual_seed(seed), None, [], []
    for _ in range(rounds):
        log.append(treat(policy, 30, 0.15, generator))
        data = fe.Transitions(*(torch.cat(column) for column in zip(*log, strict=True)), device=device)
        # The planner alone. No model of this log can judge a new policy, so the default would keep the last one.
        policy = fe.fit_vrl(data, gamma=GAMMA, neighbours=16)
        returns.append(float(fe.rollout(policy, step, START, STEPS).returns))
    return returns


def main(device, rounds=10, seeds=range(3)):
    untreated = fe.fit_vrl(fe.Transitions(START[None], DOSES[:1], [0], START[None]))
    np.testing.assert_allclose(fe.rollout(untreated, step, START, STEPS).returns, NEVER_TREATING, rtol=1e-3)
    numbers = list(range(1, rounds + 1))
    curves = {
        "Voronoi RL": (numbers, [learn(seed, rounds, device) for seed in seeds]),
        "never treating": (numbers, [[NEVER_TREATING] * rounds]),
    }
    harness.draw(
        "hiv",
        [("HIV treatment", "rounds of 6,000 transitions", "undiscounted return", curves, ("linear", "log"))],
    )
    harness.record("hiv", device, {"returns": curves["Voronoi RL"][1]})


if __name__ == "__main__":
    main(harness.parser(__doc__).parse_args().device)
