"""The true return of policies fitted to random logs of four Gymnasium tasks."""

from functools import partial

import harness
import peers
from matplotlib.figure import Figure

import torchrl_fe as fe

# environment, steps, probability of keeping the last action
LOGS = {
    "CartPole, 100k": ("CartPole-v1", 100_000, 0.0),
    "CartPole, 10k": ("CartPole-v1", 10_000, 0.0),
    "MountainCar, 50k": ("MountainCar-v0", 50_000, 0.9),
    "Acrobot, 20k": ("Acrobot-v1", 20_000, 0.7),
    "Pendulum, 20k": ("Pendulum-v1", 20_000, 0.0),
}


def fit(learner, log, seed):
    if learner not in peers.PEERS:
        return fe.fit_vrl(log, gamma=peers.GAMMA, method=learner)
    actions, columns = log.actions.unique(return_inverse=True)
    return peers.AsPolicy(peers.PEERS[learner](log, columns.cpu().numpy(), seed), actions, log.dimension)


def draw(results):
    figure = Figure(figsize=(3 * len(results), 3.4), dpi=100, layout="constrained")
    for axes, (name, learners) in zip(
        figure.subplots(1, len(results), sharex=True), results.items(), strict=True
    ):
        for number, (learner, runs) in enumerate(learners.items()):
            axes.plot(runs["seconds"], runs["returns"], "o", color=f"C{number}", label=learner)
        axes.set(title=name, xlabel="seconds to fit", xscale="log")
    figure.axes[0].set(ylabel="mean return")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(harness.RESULTS / "returns_on_logs.png")


def main(device, seeds, peer_seeds):
    results = {}
    for name, (env, steps, keep_action) in LOGS.items():
        logs = {
            seed: fe.collect(env, steps, seed=seed, keep_action=keep_action, device=device) for seed in seeds
        }
        results[name] = {}
        for learner in ("default", "paper", *peers.PEERS):
            used = seeds[:peer_seeds] if learner in peers.PEERS else seeds
            if not used or (learner in peers.PEERS and steps > 50_000):  # they would take many minutes
                continue
            if learner not in peers.PEERS:
                fit(learner, logs[seeds[0]][:2000], 0)  # compiles
            fits = [harness.timed(partial(fit, learner, logs[seed], seed), repeats=1) for seed in used]
            returns = [fe.evaluate(policy, env, seed=1000).mean for _, policy in fits]
            results[name][learner] = {"returns": returns, "seconds": [seconds for seconds, _ in fits]}
    harness.record(
        "returns_on_logs", device, results, ["gymnasium", *(["scikit-learn", "d3rlpy"] if peer_seeds else [])]
    )
    draw(results)


if __name__ == "__main__":
    options = harness.parser(__doc__)
    options.add_argument(
        "--seeds", type=int, nargs="+", default=[31, 32, 33, 34, 35], help="none was used for tuning"
    )
    options.add_argument(
        "--peer-seeds", type=int, default=0, help="on how many of the seeds to run the peers"
    )
    main(**vars(options.parse_args()))
