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
        log = fe.read_log(path, device=device)
        logs[Path(path).name] = env, log.with_action_levels(5) if log.actions.is_floating_point() else log
    results = {}
    for name, (env, log) in logs.items():
        for method in ("default", "paper"):
            estimate = fe.estimate_return(log, steps=TIME_LIMITS[env], method=method)
            truth = fe.evaluate(fe.fit_vrl(log, method=method), env, seed=1000).mean
            results[f"{name}, {method}"] = {
                "log": estimate.logged,
                "estimate": estimate.mean,
                "std": estimate.std,
                "truth": truth,
            }
    harness.record("held_out", device, results)


if __name__ == "__main__":
    options = harness.parser(__doc__)
    options.add_argument(
        "--file", nargs=2, action="append", default=[], metavar=("LOG", "ENV"), help="a further log"
    )
    main(**vars(options.parse_args()))
