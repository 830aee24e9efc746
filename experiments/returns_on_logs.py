"""The true return of policies fitted to random logs of four Gymnasium tasks."""

import harness
import numpy as np

import torchrl_fe as fe

# environment, steps, probability of keeping the last action
LOGS = {
    "CartPole, 100k": ("CartPole-v1", 100_000, 0.0),
    "CartPole, 10k": ("CartPole-v1", 10_000, 0.0),
    "MountainCar, 50k": ("MountainCar-v0", 50_000, 0.9),
    "Acrobot, 20k": ("Acrobot-v1", 20_000, 0.7),
    "Pendulum, 20k": ("Pendulum-v1", 20_000, 0.0),
}


def main(device, seeds=(0, 1, 2)):
    results = {}
    for name, (env, steps, keep_action) in LOGS.items():
        logs = [fe.collect(env, steps, seed=seed, keep_action=keep_action, device=device) for seed in seeds]
        for method in ("default", "paper"):
            policies = [fe.fit_vrl(log, gamma=0.99, method=method) for log in logs]
            results[f"{name}, {method}"] = {
                "returns": [fe.evaluate(policy, env, seed=1000).mean for policy in policies],
                "seconds": np.median([policy.report["seconds"] for policy in policies]),
            }
    harness.record("returns_on_logs", device, results, peers=["gymnasium"])


if __name__ == "__main__":
    main(harness.parser(__doc__).parse_args().device)
