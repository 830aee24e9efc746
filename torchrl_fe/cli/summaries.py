"""What the commands say about logs, policies and returns."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from torchrl_fe.cli.output import words
from torchrl_fe.evaluation.sparsity import sparsity
from torchrl_fe.geometry.box import Box
from torchrl_fe.identification.race import BEHAVIOUR
from torchrl_fe.methods.held_out import Estimate
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.voronoi import VoronoiPolicy
from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.statement.actions import distinct_actions

_MOST_LISTED = 32


def spelled(actions: Tensor, names: list[str] | None) -> list[Any]:
    """Actions as the user wrote them."""
    return actions.tolist() if names is None else [names[action] for action in actions.tolist()]


def describe_returns(returns: Tensor) -> dict[str, Any]:
    """Their number, mean, spread and range."""
    return {
        "episodes": len(returns),
        "mean_return": float(returns.mean()),
        "std_return": float(returns.std(correction=0)),
        "min_return": float(returns.min()),
        "max_return": float(returns.max()),
    }


def _ranges(names: list[str] | None, low: Tensor, high: Tensor) -> dict[str, list[float]]:
    names = names or [f"x{axis}" for axis in range(len(low))]
    return {name: ends for name, *ends in zip(names, low.tolist(), high.tolist(), strict=True)}


def describe_log(data: Transitions) -> dict[str, Any]:
    """Its size and ranges, and how it was read."""
    actions, places = distinct_actions(data.actions)
    listed = len(actions) <= _MOST_LISTED
    returns = data.episode_returns()
    return {
        "transitions": len(data),
        "terminations": int(data.terminated.sum()),
        **({} if returns is None else describe_returns(returns)),
        "dimension": data.dimension,
        "state_ranges": _ranges(data.state_names, *data.states.aminmax(dim=0)),
        "distinct_actions": len(actions),
        "actions": spelled(actions, data.action_names) if listed else None,
        "transitions_per_action": places.bincount().tolist() if listed else None,
        "reward_range": [float(end) for end in data.rewards.aminmax()],
        "source": data.source,
    }


def describe_policy(policy: Policy) -> dict[str, Any]:
    """Its settings and its report."""
    return {
        "kind": policy.kind,
        "dimension": policy.dimension,
        "state_ranges": _ranges(policy.state_names, policy.bounds[0], policy.bounds[2]),
        "actions": spelled(policy.actions, policy.action_names),
        "gamma": policy.gamma,
        "horizon": policy.horizon,
        "constrained": policy.constrained,
        "report": policy.report,
    }


def describe_decision(policy: Policy, state: list[float], t: float) -> dict[str, Any]:
    """The action at one state, and the evidence for each of the others."""
    options = [{"q_value": q} for q in policy.q_values(state, t).tolist()]
    decision = {"state": state, "action": spelled(policy.act([state], t), policy.action_names)[0]}
    if isinstance(policy, VoronoiPolicy):
        why = policy.explain(state, t)
        decision["outside_the_data"] = bool(why.outside)
        for option, *evidence in zip(options, why.rows, why.distances, why.weights, strict=True):
            real = evidence[0] >= 0
            option |= {
                name: field[real].tolist()
                for name, field in zip(("rows", "distances", "weights"), evidence, strict=True)
            }
    names = (f"action {name}" for name in spelled(policy.actions, policy.action_names))
    return decision | dict(zip(names, options, strict=True))


def describe_sparsity(data: Transitions) -> dict[str, Any]:
    """The gaps in a log."""
    found = sparsity(data, Box.around(data.states), scale="std", suggestions=5)
    places = zip(
        found.suggested_states.tolist(), spelled(found.suggested_actions, data.action_names), strict=True
    )
    return {
        "units": "standard deviations, over the box around the log",
        "estimate": found.estimate,
        "upper_bound": found.upper_bound,
        "sample_next": {str(rank): {"state": x, "action": u} for rank, (x, u) in enumerate(places, 1)},
    }


def fit_in_words(result: dict[str, Any]) -> Iterator[str]:
    """The few lines that say what `fit` chose, against what, and how sure it is."""
    log = result["log"]
    report = result["policy"]["report"]
    if "verdict" in report:
        race = report["race"] or {"returns": {}}
        others = [name for name in race["returns"] if name not in (report["chosen"], BEHAVIOUR)]
        yield f"Chosen: {report['chosen']}" + (f", over {len(others)} other candidate(s)." if others else ".")
        yield f"Verdict against the log's controller: {report['verdict']}. {report['reason']}"
    estimate = result["held_out"] or {}
    if "no_estimate" in estimate:
        yield f"No estimate of its return: {estimate['no_estimate']}."
    elif estimate:
        yield (
            f"Estimated return in up to {estimate['over_at_most_steps']} steps: {estimate['estimated_return']:.4g}, "
            f"between {estimate['interval'][0]:.4g} and {estimate['interval'][1]:.4g}. "
            f"The log earned {estimate['the_logs_own_return']:.4g}."
        )
    findings = report.get("diagnosis", {})
    for name, finding in findings.items():
        yield f"{name.replace('_', ' ').capitalize()}: {finding}."
    if report.get("set_aside") and not findings:
        yield f"Outliers: these rows are set aside: {words(report['set_aside'])}."
    dropped = sum(log["source"].get("dropped", {}).values())
    yield f"Read {log['transitions']:,} transitions; {dropped:,} row(s) made none. --details says more."


def describe_estimate(estimate: Estimate) -> dict[str, Any]:
    """A held-out estimate, beside the log's own return."""
    if estimate.doubt is not None:
        return {"the_logs_own_return": estimate.logged, "no_estimate": estimate.doubt}
    return {
        "the_logs_own_return": estimate.logged,
        "over_mean_steps": estimate.logged_steps,
        "estimated_return": estimate.mean,
        "interval": list(estimate.interval),
        "over_at_most_steps": estimate.steps,
        "share_that_ran_so_long": estimate.unfinished,
        "std_over_episodes": estimate.std,
        "from_each_half": list(estimate.halves),
    }
