"""`fit_vrl`: its options, and the order of the work."""

import time
from collections.abc import Callable
from typing import Any

from torchrl_fe import kernels
from torchrl_fe.identification.coding import ActionCoding
from torchrl_fe.identification.diagnosis import Diagnosis, Examination
from torchrl_fe.identification.disorder import require_order
from torchrl_fe.identification.history import require_trajectories, whole_memory
from torchrl_fe.identification.jumps import Jumps
from torchrl_fe.identification.race import unknown
from torchrl_fe.identification.rewards import with_reward_function
from torchrl_fe.identification.sifting import Sifted, sift
from torchrl_fe.identification.small_logs import on_the_cpu_if_small
from torchrl_fe.identification.structure import find_structure
from torchrl_fe.identification.study import Study
from torchrl_fe.laws.memory import Memory
from torchrl_fe.methods.vrl.candidates import PLANNER
from torchrl_fe.methods.vrl.choice import choose
from torchrl_fe.methods.vrl.planner import plan
from torchrl_fe.methods.vrl.settings import VoronoiSettings
from torchrl_fe.methods.vrl.task import LogTask, action_columns, choose_timing
from torchrl_fe.models.constraints import Allowed
from torchrl_fe.policies.voronoi import VoronoiPolicy
from torchrl_fe.problems.transitions import Transitions, require_transitions
from torchrl_fe.support.checks import Device
from torchrl_fe.support.monitoring import entry_point


@entry_point
def fit_vrl(
    data: Transitions,
    *,
    gamma: float | None = None,
    horizon: float | None = None,
    reward: Callable[..., Any] | None = None,
    history: int | None = None,
    seed: int = 0,
    method: str = "default",
    neighbours: int | None = None,
    weighting: str | None = None,
    penalty: float | None = None,
    support: float | None = None,
    merge_repeats: bool | None = None,
    displacement: bool | None = None,
    trend: bool | None = None,
    scale: Any = None,
    periods: Any = None,
    norm: float | str | None = None,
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

    By default it chooses among planners, Riccati laws and clones of the log's own controller, and `report["verdict"]`
    says whether the result is "better" than that controller, "no better" or "unknown". It raises `ValueError` if the
    log shows that none is fit for the goal. `method="paper"`, or any of the options from `neighbours` to `norm`, gives
    just the planner that they describe.

    Args:
        data: the log.
        gamma: the discount per unit of time. Unless given, it is 1 with a horizon, and otherwise what
            makes 0.99 for each usual step.
        horizon: how long the task lasts; in steps, unless the log has durations.
        reward: a function of the batches `(x, u, next x)`, in place of the logged rewards. With durations it is a
            rate. One that `read_log` was given is used unasked.
        history: the most earlier steps that the state may draw on. The default finds how many it needs, and a planner
            that the options fix uses none. Run a policy that has a history with `policy.runner()`.
        seed: of the model's ensemble, and of the race.
        method: "paper" is Algorithm 1 of Fonteneau and Ernst (2010). It changes the defaults below, and sets
            no row aside.
        neighbours: how many logged transitions of each action are averaged: 16, or 1 in the paper.
        weighting: "inverse" distance, or "uniform".
        penalty: the cost of straying one typical spacing from the data, in mean |reward|: 0.2, or 0.
        support: rule out an action whose neighbours are this many times further away than the best
            action's: 3, or infinity.
        merge_repeats: average the outcomes of a state-action pair that was logged more than once:
            true, or false.
        displacement: predict x + (y - x) of the neighbours rather than their y. By default, wherever
            that is clearly more accurate on the log itself; never in the paper.
        trend: with displacement, first fit a quadratic in the state and the action to the whole log; true by default.
        scale: what to divide each state variable by: one number, one for each, "std", or "learned",
            which then shrinks the axes that the value depends on least: "learned", or 1.
        norm: 1, 2 (the default) or infinity.
        periods: the periods of the axes that wrap, as `{axis: period}` or a list with None elsewhere.
        actions: the action set, in the order of the columns of `q_values`; by default the log's, sorted,
            or some levels that span them if they are continuous. A `fe.Interval` states the actuator's range;
            without one, actions keep to the logged range.
        allowed: `x [B, d] -> bool [B, m]`, the actions that may be taken. Acting then needs it too.
        tol: a bound on the distance to the fixed point; by default 1e-6 of the largest |value|.
        max_sweeps: raise `NotConverged` rather than sweep more often.
        device: where to compute; by default where the log lives, or the CPU for a small log, where that is faster.
            The policy comes back on the log's device.
        group: a torch.distributed process group whose ranks all make this call, and share the work.
        checkpoint: a path or a `fe.Checkpoint`, to resume from after a kill.
        backend: "torch" selects the reference kernels.
    """
    started = time.perf_counter()
    require_transitions(data)
    settings = VoronoiSettings.of(
        method,
        gamma=gamma,
        horizon=horizon,
        history=history,
        seed=seed,
        neighbours=neighbours,
        weighting=weighting,
        penalty=penalty,
        support=support,
        merge_repeats=merge_repeats,
        displacement=displacement,
        trend=trend,
        scale=scale,
        periods=periods,
        norm=norm,
        tol=tol,
        max_sweeps=max_sweeps,
    )
    data = data if device is None else data.to(device)
    home = data.device
    if settings.chooses and (device, group, backend) == (None, None, "auto"):
        data = on_the_cpu_if_small(data, reward, allowed)
    backend = kernels.resolve_backend(backend, data.device)
    require_order(data)
    data, step_reward = with_reward_function(data, reward, periods)
    timing = choose_timing(data, settings.gamma, settings.horizon)
    sifted = Sifted(data) if method == "paper" else sift(data, periods)
    levels, columns, limits = action_columns(sifted.data, actions, settings)
    task = LogTask(
        sifted.data,
        levels,
        columns,
        timing,
        allowed,
        backend,
        None if method == "paper" else step_reward,
        log_rows=sifted.rows,
        limits=limits,
    )
    policy, found = _fit(task, settings, sifted.jumps)
    policy.report |= {
        "transitions": len(data),
        "transitions_per_action": columns.bincount(minlength=len(levels)).tolist(),
        "set_aside": sifted.set_aside,
        "diagnosis": found.with_findings_of(sifted).in_words(),
        "seconds": time.perf_counter() - started,
    }
    return policy if policy.device == home else policy.to(home)


def _fit(task: LogTask, settings: VoronoiSettings, jumps: Jumps | None) -> tuple[VoronoiPolicy, Diagnosis]:
    if settings.history or settings.chooses:
        coding = ActionCoding.of(task.data.actions, task.actions, task.limits is not None)
        study = Study(task.data, settings.periods, coding)
    if settings.history:
        require_trajectories(study.sequences, settings.history)
        if study.is_table or not (
            settings.chooses and study.is_large_enough
        ):  # no candidate would bring its own
            task = task.remembering(_helpful_memory(study, settings.history))
            study = Study(task.data, task.periods(study.periods), coding)
    if settings.chooses:
        examination = Examination(study, task.reward, task.backend, settings.history, settings.seed, jumps)
        policy, verdict = choose(task, settings, examination)
        found = examination.diagnosis
    else:
        policy = plan(task._replace(limits=None), settings)
        verdict = unknown(PLANNER, "the options fix the method, so it was not put to a race")
        found = Diagnosis()
    policy.report = verdict._asdict() | policy.report
    return policy, found


def _helpful_memory(study: Study, steps: int) -> Memory | None:
    if not study.is_large_enough:
        return whole_memory(study, steps)
    return find_structure(study.of_a_sample(), steps).memory
