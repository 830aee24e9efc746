"""What is asked of a saved policy, both when its answers are stored and when they are compared."""

import torch

import torchrl_fe as fe


def allowed(x):
    """The constraint of the files that were made with one, for three actions."""
    return torch.stack([x[:, 0] > -0.5, x[:, 0] > -1e9, x[:, 0] < 0.5], 1)


def opened(path):
    if path.stem.startswith("learner"):
        return fe.FERL.load(path).policy(**({} if "rule" in path.stem else {"tol": 1e-10}))
    return fe.load(path, allowed=allowed if path.stem.endswith("allowed") else None)


def answers(policy, asked):
    """By the name of the method. `asked` holds the states `x` and times `t`, and what only some kinds need."""
    x, t = asked["x"], asked["t"]
    found = {name: getattr(policy, name)(x, t) for name in ("act", "value", "q_values")}
    if isinstance(policy, fe.MeshPolicy):
        found["is_feasible"] = policy.is_feasible(x, t)
    if isinstance(policy, fe.VoronoiPolicy):
        found["remoteness"] = policy.remoteness(x)
        found["plan"] = policy.plan(x, 3).returns
    if isinstance(policy, fe.SafeSet):
        found["contains"] = policy.contains(x, t)
        found["filter"] = policy.filter(x, asked["proposed"], t=t)
        found["filter_held"] = policy.filter(x, asked["proposed"], asked["longest_period"].item(), t)
    if "observations" in asked:
        runner = policy.runner()
        found["runner"] = torch.stack([runner(each) for each in asked["observations"]])
    return found
