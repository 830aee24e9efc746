"""From random steps to a controller: collect a log, fit, evaluate and draw."""

from pathlib import Path

import torchrl_fe as fe

ENV = "MountainCar-v0"

with fe.show_progress():
    print(f"Collecting 50,000 random steps of {ENV}")
    data = fe.collect(ENV, total_steps=50_000, seed=0, keep_action=0.9)
    print(f"The log's mean return: {data.episode_returns().mean():.1f}")
    print("Fitting (the first run also compiles the kernels)")
    policy = fe.fit_vrl(data.replace(state_names=["position", "velocity"]), gamma=0.99)
    score = fe.evaluate(policy, ENV, episodes=100, seed=1)
print(f"The policy's mean return: {score.mean:.1f} (-110 counts as solved)")

picture = Path("runs/demo/policy.png")
policy.save(picture.with_suffix(".safetensors"))
fe.plot_policy(policy, policy.plan([-0.5, 0.0], steps=200)).savefig(picture)
print(f"Saved {picture}")
