"""`fit_vrl`: its options, and the order of the work."""

import math
import time
from typing import Any

from torch import Tensor

from torchrl_fe import kernels
from torchrl_fe.bellman import Table, close_dead_ends, solve_backwards, solve_fixed_point
from torchrl_fe.bellman.fixed_point import WORKING_VECTORS
from torchrl_fe.checks import Device, as_count, as_number, require_choice
from torchrl_fe.geometry.voronoi import choose_metric
from torchrl_fe.inputs.actions import as_action_set, holds_words, infer_actions, place_of_word, places_in
from torchrl_fe.inputs.constraints import Allowed
from torchrl_fe.inputs.transitions import Transitions
from torchrl_fe.kernels.averaging import Averaging
from torchrl_fe.memory import require_memory
from torchrl_fe.methods.vrl.model import Recipe, build_model, build_rows
from torchrl_fe.methods.vrl.relevance import learn_metric
from torchrl_fe.methods.vrl.timing import choose_timing
from torchrl_fe.policies.voronoi import VoronoiPolicy
from torchrl_fe.team import ALONE, cooperative, current_team, run_as

_PRESETS: dict[str, dict[str, Any]] = {
    "default": {
        "neighbours": 16,
        "scale": "learned",
        "displacement": None,
        "penalty": 0.2,
        "support": 3.0,
        "merge_repeats": True,
    },
    "paper": {
        "neighbours": 1,
        "scale": 1.0,
        "displacement": False,
        "penalty": 0.0,
        "support": math.inf,
        "merge_repeats": False,
    },
}


@cooperative
def fit_vrl(
    data: Transitions,
    *,
    gamma: float | None = None,
    horizon: float | None = None,
    method: str = "default",
    neighbours: int | None = None,
    weighting: str = "inverse",
    penalty: float | None = None,
    support: float | None = None,
    merge_repeats: bool | None = None,
    displacement: bool | None = None,
    trend: bool = True,
    scale: Any = None,
    periods: Any = None,
    norm: float | str = 2,
    actions: Any = None,
    allowed: Allowed | None = None,
    tol: float | None = None,
    max_sweeps: int | None = None,
    device: Device = None,
    backend: str = "auto",
    group: Any = None,
    checkpoint: Any = None,
) -> VoronoiPolicy:
    """Learn a controller from a log by Voronoi reinforcement learning.

    Args:
        data: the log.
        gamma: the discount per unit of time. It is 1 with a horizon and 0.99 without, unless given.
        horizon: how long the task lasts; in steps, unless the log has durations.
        method: "paper" is Algorithm 1 of Fonteneau and Ernst (2010). It only sets the six options below
            that show two values, the default method's and the paper's.
        neighbours: how many logged transitions of each action are averaged (16, 1).
        weighting: "inverse" distance, or "uniform".
        penalty: the cost of straying one typical spacing from the data, in mean |reward| (0.2, 0).
        support: rule out an action whose neighbours are this many times further away than the best
            action's (3, infinity).
        merge_repeats: average the outcomes of a state-action pair that was logged more than once
            (True, False).
        displacement: predict x + (y - x) of the neighbours rather than their y. By default, wherever
            that is clearly more accurate on the log itself (that test, False).
        trend: with displacement, first fit a quadratic in the state and the action to the whole log.
        scale: what to divide each state variable by: one number, one for each, "std", or "learned",
            which then shrinks the axes that the value depends on least ("learned", 1).
        periods: the periods of the axes that wrap, as `{axis: period}` or a list with None elsewhere.
        norm: 1, 2 or infinity.
        actions: the action set, in the order of the columns of `q_values`; by default the log's, sorted.
        allowed: `x [B, d] -> bool [B, m]`, the actions that may be taken. Acting then needs it too.
        tol: a bound on the distance to the fixed point; by default 1e-6 of the largest |value|.
        max_sweeps: raise `NotConverged` rather than sweep more often.
        device: where to compute; by default where the log lives.
        group: a torch.distributed process group whose ranks all make this call, and share the work.
        checkpoint: a path or a `fe.Checkpoint`, to resume from after a kill.
        backend: "torch" selects the reference kernels.
    """
    started = time.perf_counter()
    if not isinstance(data, Transitions):
        raise ValueError(
            f"data must be Transitions, got {type(data).__name__}; see fe.read_log and fe.collect"
        )
    require_choice("method", method, _PRESETS)
    require_choice("weighting", weighting, ("inverse", "uniform"))
    given = {
        "neighbours": neighbours,
        "scale": scale,
        "displacement": displacement,
        "penalty": penalty,
        "support": support,
        "merge_repeats": merge_repeats,
    }
    options = _PRESETS[method] | {name: value for name, value in given.items() if value is not None}
    tol = None if tol is None else as_number("tol", tol)
    max_sweeps = None if max_sweeps is None else as_count("max_sweeps", max_sweeps)
    data = data if device is None else data.to(device)
    backend = kernels.resolve_backend(backend, data.device)
    gamma, horizon, steps = choose_timing(data, gamma, horizon)
    action_set, columns = _action_columns(data, actions)
    counts = columns.bincount().tolist()
    k = min(as_count("neighbours", options["neighbours"]), max(counts))
    require_memory(
        len(data)
        * (
            len(counts) * (12 + 12 * k) / current_team().size
            + 8 * (steps or WORKING_VECTORS)
            + 40 * data.dimension
            + 64
        ),
        data.device,
        f"fitting {len(data):,} transitions" + (f" over {steps:,} steps" if steps else ""),
        "use fewer transitions or neighbours" + (", or gamma in place of the horizon" if steps else ""),
    )

    metric = choose_metric(data.states, options["scale"], periods, norm)
    averaging = Averaging(
        k,
        weighting == "uniform",
        as_number("penalty", options["penalty"], ends="[)") * _reward_size(data),
        as_number("support", options["support"], low=1, ends="[]"),
    )
    recipe = Recipe(gamma, averaging, backend, bool(options["merge_repeats"]), options["displacement"], trend)
    if isinstance(options["scale"], str) and options["scale"] == "learned":
        metric = run_as(ALONE, learn_metric, data, action_set, columns, metric, recipe, horizon)
    model = build_model(data, action_set, columns, metric, recipe)
    rows, cells = build_rows(model, len(counts), allowed)
    table = Table(rows, model.mixtures, backend, len(model.node_states))
    coverage = float(table.whole(rows.rewards.isfinite()).count_nonzero()) / (table.node_count * len(counts))
    dead_ends = {} if allowed is None else {"dead_ends": int(table.whole(close_dead_ends(rows, steps)).sum())}
    solution = solve_backwards(table, steps) if steps else solve_fixed_point(table, tol, max_sweeps)

    report = {
        "algorithm": "vrl",
        "method": method,
        "transitions": len(data),
        "transitions_per_action": counts,
        "sites": len(model.sites.states),
        "nodes": table.node_count,
        "neighbours": k,
        "displacement": model.sites.moves is not None,
        "scale": [1 / weight if weight else None for weight in metric.weights],
        "spacing": model.sites.averaging.spacing,
        "coverage": coverage,
        **dead_ends,
        **solution.footprint,
        "sweeps": solution.sweeps,
        "error_bound": solution.error_bound,
        "backend": backend,
        "device": str(data.device),
    }
    policy = VoronoiPolicy.from_sites(
        model.sites,
        solution.values,
        table.whole(cells) if model.sites.is_plain and model.mixtures is None else None,
        action_set,
        report,
        gamma=gamma,
        horizon=horizon,
        constrained=allowed is not None,
        state_names=data.state_names,
        action_names=data.action_names,
    )
    policy.report["seconds"] = time.perf_counter() - started
    return policy


def _action_columns(data: Transitions, actions: Any) -> tuple[Tensor, Tensor]:
    if actions is None:
        return infer_actions(data.actions)
    if data.action_names is not None and holds_words(actions):
        actions = [place_of_word(word, data.action_names, "the log's actions") for word in actions]
    actions = as_action_set(actions, data.device)
    columns = places_in(actions, data.actions)
    untried = columns.bincount(minlength=len(actions)) == 0
    if untried.any():  # equation 14
        raise ValueError(
            f"the log never takes the action {actions[untried][0].tolist()}; remove it from actions"
        )
    return actions, columns


def _reward_size(data: Transitions) -> float:
    """Mean |r|. Where nothing ends, adding a constant to every reward changes nothing, so it must not here."""
    rewards = data.total_rewards()
    variation = (
        0.0
        if data.terminated.any() or rewards.min() == rewards.max()
        else (rewards - rewards.mean()).abs().mean()
    )
    return float(variation or rewards.abs().mean())
