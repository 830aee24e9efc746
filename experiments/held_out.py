"""How the held-out estimate compares with the true return, for a good and a bad learner on each log."""

from pathlib import Path

import harness
from returns_on_logs import LOGS

import torchrl_fe as fe

TIME_LIMITS = {"CartPole-v1": 500, "MountainCar-v0": 200, "Acrobot-v1": 500, "Pendulum-v1": 200}


def main(device, file, seed=31):
    logs = {
        name: (env, fe.collect(env, steps, seed=seed, keep_action=keep, device=device))
        for name, (env, steps, keep) in LOGS.items()
    }
    for path, env in file:
        logs[Path(path).name] = env, fe.read_log(path, device=device)
    results = {}
    for name, (env, log) in logs.items():
        for method in ("default", "paper"):
            needs_levels = method == "paper" and log.actions.is_floating_point()
            policy = fe.fit_vrl(log.with_action_levels(5) if needs_levels else log, method=method)
            estimate = fe.estimate_return(log, policy=policy, steps=TIME_LIMITS[env])
            truth = fe.evaluate(policy, env, seed=1000).mean
            results[f"{name}, {method}"] = {
                "log": estimate.logged,
                "estimate": estimate.mean,
                "std": estimate.std,
                "truth": truth,
                "verdict": policy.report["verdict"],
            }
    harness.record("held_out", device, results)


if __name__ == "__main__":
    options = harness.parser(__doc__)
    options.add_argument(
        "--file", nargs=2, action="append", default=[], metavar=("LOG", "ENV"), help="a further log"
    )
    main(**vars(options.parse_args()))
