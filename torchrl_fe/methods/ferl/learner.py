"""The learner: it sees a box, an action set and observed segments, and never a system's functions."""

import math
import time
from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from torchrl_fe.bellman.fixed_point import WORKING_VECTORS
from torchrl_fe.bellman.policy_iteration import Stopping
from torchrl_fe.geometry.box import Box, require_box
from torchrl_fe.geometry.kuhn import KuhnMesh, vertex_shape
from torchrl_fe.geometry.ticks import as_layout, respaced
from torchrl_fe.laws.mesh import MeshLaw
from torchrl_fe.methods.ferl.crossings import cells_moved
from torchrl_fe.methods.ferl.direct import DirectValues, apply_general_rule
from torchrl_fe.methods.ferl.paper import apply_published_rules
from torchrl_fe.methods.on_mesh.infinite_horizon import InfiniteHorizon
from torchrl_fe.methods.on_mesh.scheme import Scheme
from torchrl_fe.models.flow_statistics import FlowStatistics
from torchrl_fe.models.learned_crossing import LearnedCrossing
from torchrl_fe.models.learned_flow import replay_models
from torchrl_fe.models.segments import Segments, as_segments
from torchrl_fe.policies.files import common_settings, mesh_settings
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.statement.actions import as_action_set, holds_words, place_of_word, places_in
from torchrl_fe.statement.interval import Interval
from torchrl_fe.statement.steps import Step
from torchrl_fe.support.archives import LEARNER, LEARNER_FILE, Archive, read_archive, write_archive
from torchrl_fe.support.checkpoints import stages_in
from torchrl_fe.support.checks import Device, as_device
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.discounting import Discount, require_sensible, usual_duration
from torchrl_fe.support.memory import require_memory
from torchrl_fe.support.monitoring import entry_point
from torchrl_fe.support.options import (
    as_count,
    as_names,
    as_number,
    as_switch,
    refuse_options,
    require_choice,
)
from torchrl_fe.support.outputs import FilePath
from torchrl_fe.support.progress import chunks

LONGEST_CROSSING = 1.001  # cells
_REPLAY_BATCH = {"cpu": 30_000}  # what stays in the cache; columns of a power of two would evict each other
_DEVICE_BATCH = 1 << 22
_SMALLEST_DIRECT_BATCH = 1024
# The options of the direct rules that each method has.
_RULE_OPTIONS = {
    "replay": (),
    "online": ("step_size", "batch_size"),
    "paper": ("step_size", "batch_size", "least_coordinate"),
}


class FERL:
    """Learns Q-values on a Kuhn mesh of `domain` from segments of trajectories.

    Args:
        actions: `[m]` or `[m, c]` numbers, or words; or a `fe.Interval`, whose levels it then observes.
        gamma: the discount per unit of time, below 1.
        cells: along each axis; one number, or a number or the rising ticks for each.
        method: "replay" averages the flow and solves it; "online" applies the general rule as segments
            arrive; "paper" applies rules (5) to (7).
        step_size: alpha of rule (7), for "online" and "paper". The default, 1, is rule (6).
        least_coordinate: lambda of Hypotheses 5 and 6, for "paper"; 0.05 by default.
        batch_size: how many segments make one update of "online" and "paper"; by default half the number
            of vertex-action pairs, and at least 1,024.
    """

    @ignoring_the_default_device
    def __init__(
        self,
        domain: Box,
        actions: Any,
        gamma: float | Discount,
        cells: Any,
        *,
        method: str = "replay",
        step_size: float | None = None,
        least_coordinate: float | None = None,
        batch_size: int | None = None,
        state_names: Sequence[str] | None = None,
        action_names: Sequence[str] | None = None,
        device: Device = None,
        backend: str = "auto",
    ) -> None:
        require_box(domain)
        if domain.has_limits or domain.integer:
            raise ValueError(
                "FERL cannot honour a domain with limits or whole-number axes; use solve_hjb or solve_dp"
            )
        require_choice("method", method, _RULE_OPTIONS)
        rule = {"step_size": step_size, "least_coordinate": least_coordinate, "batch_size": batch_size}
        foreign = {name: value for name, value in rule.items() if name not in _RULE_OPTIONS[method]}
        refuse_options(f"does not apply to method {method!r}", **foreign)
        self.interval = actions if isinstance(actions, Interval) else None
        if self.interval is not None:
            if method != "replay":
                raise ValueError(f"method {method!r} needs a list of actions; list some, or use 'replay'")
            actions = self.interval.levels
        if holds_words(actions) and len(actions):
            action_names = actions
            actions = range(len(actions))
        self.domain = domain
        self.method = method
        self.device = as_device(device or "cpu")
        self.actions = as_action_set(actions, self.device)
        self.discount = (
            gamma if isinstance(gamma, Discount) else Discount.of(as_number("gamma", gamma, high=1))
        )
        self.step_size = _share("step_size", step_size, default=1.0)
        self.least_coordinate = _share("least_coordinate", least_coordinate, default=0.05)
        self.batch_size = None if batch_size is None else as_count("batch_size", batch_size)
        self.state_names = as_names("state_names", state_names, domain.dimension)
        self.action_names = as_names("action_names", action_names)
        self.mesh = self._make_mesh(cells, backend)
        self.statistics = FlowStatistics(self.mesh, len(self.actions), self.discount)
        self.direct = None if method == "replay" else DirectValues(self.mesh, len(self.actions))
        self.segments = self.skipped = 0

    @property
    def gamma(self) -> float:
        return self.discount.gamma

    @property
    def cells(self) -> list[int]:
        return self.mesh.cells

    @property
    def segments_per_update(self) -> int:
        if self.direct is None:
            return _REPLAY_BATCH.get(self.device.type, _DEVICE_BATCH)
        return self.batch_size or max(_SMALLEST_DIRECT_BATCH, self.direct.q.numel() // 2)

    @entry_point
    def observe(self, data: Transitions, *, group: Any = None) -> None:
        """Learn from more segments. Those that start outside the box, or take no time, are skipped."""
        self.absorb(data)

    def absorb(self, data: Transitions) -> None:
        """`observe`, as a part of a longer call."""
        if not isinstance(data, Transitions) or data.dimension != self.mesh.dimension:
            raise ValueError(
                f"data must be Transitions with {self.mesh.dimension} state variable(s), got {data!r:.80}"
            )
        data = data.to(self.device)
        if not self.segments:
            require_sensible(self.discount, usual_duration(data.durations, data.terminated))
        if self.method == "paper":
            data = self._ready_for_crossings(data)
        columns = self._columns(data)
        fields = [getattr(data, name) for name in Step._fields]
        for rows in chunks("Learning from segments", len(data), self.segments_per_update):
            step = Step(*(None if field is None else field[rows] for field in fields))  # type: ignore[arg-type]
            segments = as_segments(data.states[rows], columns[rows], step, self.mesh, self.discount)
            self._update(segments)
            self.segments += len(step.rewards)
            self.skipped += len(step.rewards) - len(segments.rewards)

    def _update(self, segments: Segments) -> None:
        segments = self.statistics.add(segments, LONGEST_CROSSING if self.method == "paper" else math.inf)
        if self.direct is None:
            return
        if self.method == "paper":
            apply_published_rules(
                self.direct, segments, self.statistics, self.step_size, self.least_coordinate
            )
        else:
            apply_general_rule(self.direct, segments, self.statistics, self.step_size)

    def visited(self) -> Tensor:
        """`[vertices, m]`: the pairs that have a learned value. Hypothesis 7 asks that all do."""
        if self.direct is None:
            return self.statistics.visited(self.statistics.endings())
        return self.direct.updated.clone()

    def coverage(self) -> float:
        """The share of pairs that were `visited`."""
        return float(self.visited().double().mean())

    @entry_point
    def policy(
        self, *, longer_step: bool | None = None, tol: float | None = None, group: Any = None
    ) -> MeshPolicy:
        """The policy so far. A pair that was never visited is valued below the lowest possible return.

        Replay solves its table to within `tol`, by the longer step, or by scheme (3) if `longer_step` is False.
        """
        if self.direct is not None:
            refuse_options("applies only to method 'replay'", longer_step=longer_step, tol=tol)
        longer_step = longer_step is None or as_switch("longer_step", longer_step)
        if self.interval is not None and not longer_step:
            raise ValueError("longer_step = False needs a list of actions, not an Interval; leave it out")
        return self.present_policy(longer_step, None if tol is None else as_number("tol", tol))

    def present_policy(
        self, longer_step: bool = True, tol: float | None = None, statistics: FlowStatistics | None = None
    ) -> MeshPolicy:
        """`policy`, as a part of a longer call. Replay may be given other `statistics` than its own."""
        started = time.perf_counter()
        if self.segments == self.skipped:
            raise ValueError(
                f"nothing is learned yet: observe segments that take time and start in {self.domain}"
            )
        if self.direct is None:
            law, solved = self._replay(statistics or self.statistics, longer_step, tol)
        else:
            law = MeshLaw(self.mesh, self.direct.filled(self.statistics.lowest_return())[None], None)
            solved = {"sweeps": 0, "error_bound": None}
        report = {
            "algorithm": "ferl",
            "method": self.method,
            "cells": self.cells,
            "vertices": self.mesh.size,
            "segments": self.segments,
            "skipped": self.skipped,
            "coverage": self.coverage(),
            **solved,
            "backend": self.mesh.backend,
            "device": str(self.device),
            "seconds": time.perf_counter() - started,
        }
        settings = common_settings(self.discount, None, self.state_names, self.action_names)
        return MeshPolicy.from_law(law, self.actions, settings, report, self.visited())

    def _replay(
        self, statistics: FlowStatistics, longer_step: bool, tol: float | None
    ) -> tuple[MeshLaw, dict[str, Any]]:
        crossing = LearnedCrossing(statistics, self.statistics.lowest_return())
        models = replay_models(crossing, self.interval) if longer_step else [crossing]
        scheme = Scheme(self.mesh, models, self.discount, self.interval)
        return InfiniteHorizon(scheme, scheme.table(), Stopping(tol)).solved(smooths=True)[:2]

    @ignoring_the_default_device
    def refine(self, cells: Any = None) -> Self:
        """Move to a finer mesh, by default of twice the cells, keeping what was learned (Remark 3)."""
        if cells is None:
            cells = respaced(self.mesh.layout, self.domain, [2 * count for count in self.cells])
        mesh = self._make_mesh(cells, self.mesh.backend)
        if any(new < old for new, old in zip(mesh.cells, self.cells, strict=True)):
            raise ValueError(
                f"cells = {mesh.cells} is coarser than the present {self.cells} and would lose detail"
            )
        self.statistics = self.statistics.refined(mesh)
        self.direct = self.direct and self.direct.refined(mesh)
        self.mesh = mesh
        return self

    def save(self, path: FilePath) -> None:
        """Write all that is needed to go on learning; `FERL.load` reads it. It replaces only a learner."""
        write_archive(path, LEARNER_FILE, self.state())

    @classmethod
    @ignoring_the_default_device
    def load(cls, path: FilePath, device: Device = None) -> Self:
        """Read a saved learner, or the one in a checkpoint of `learn_ferl`."""
        archive = read_archive(path)
        kind, tensors, contents = archive = next((stage.state for stage in stages_in(archive)), archive)
        if kind != LEARNER:
            raise ValueError(f"{path} holds a {kind}, not a learner; a policy opens with fe.load")
        options = dict(contents["options"])
        for name in set(_RULE_OPTIONS["paper"]) - set(_RULE_OPTIONS[options["method"]]):
            del options[name]
        if "discount_rate" in contents:
            options["gamma"] = Discount(options["gamma"], contents["discount_rate"])
        domain = Box(tensors["low"], tensors["high"], contents["boundary"])
        actions = Interval(*contents["interval"]) if "interval" in contents else tensors["actions"]
        learner = cls(domain, actions, **options, device=device)
        learner.restore(archive)
        return learner

    def state(self) -> Archive:
        """All that it is and has learned, under the names in a file."""
        tensors = {
            **self._learned(),
            "actions": self.actions,
            "low": self.domain.low,
            "high": self.domain.high,
        }
        names = ("gamma", "method", *_RULE_OPTIONS["paper"], "state_names", "action_names")
        cells = mesh_settings(self.mesh).get("ticks", self.cells)
        contents = {
            "options": {name: getattr(self, name) for name in names} | {"cells": cells},
            "discount_rate": self.discount.rate,
            "boundary": [list(faces) for faces in self.domain.faces],
            "segments": self.segments,
            "skipped": self.skipped,
        }
        if self.interval is not None:
            contents["interval"] = [self.interval.low.tolist(), self.interval.high.tolist()]
        return Archive(LEARNER, tensors, contents)

    def restore(self, state: Archive) -> None:
        """Take over the `state` of a learner with the same settings."""
        self.segments = state.contents["segments"]
        self.skipped = state.contents["skipped"]
        for name, tensor in self._learned().items():
            tensor.copy_(state.tensors[name])

    def _learned(self) -> dict[str, Tensor]:
        tensors = {"flow": self.statistics.flow, "ends": self.statistics.ends}
        if self.direct is not None:
            tensors |= {"q": self.direct.q, "updated": self.direct.updated, "fixed": self.direct.fixed}
        return tensors

    def _make_mesh(self, cells: Any, backend: str) -> KuhnMesh:
        vertices = math.prod(vertex_shape(self.domain, as_layout(cells, self.domain)))
        per_vertex = len(self.actions) * (48 * self.domain.dimension + 180) + 8 * WORKING_VECTORS
        require_memory(
            vertices * per_vertex, self.device, f"learning on {vertices:,} vertices", "lower cells"
        )
        mesh = KuhnMesh(self.domain, cells, self.device, backend)
        if self.method != "replay" and not mesh.is_even:
            raise ValueError(f"method {self.method!r} needs even cells; give counts, or use method='replay'")
        return mesh

    def _columns(self, data: Transitions) -> Tensor:
        taken = data.actions
        if data.action_names is not None and self.action_names is not None:  # each log numbers its own words
            places = [
                place_of_word(word, self.action_names, "the learner's actions") for word in data.action_names
            ]
            taken = taken.new_tensor(places)[taken.long()]
        return (
            places_in(self.actions, taken) if self.interval is None else self.interval.nearest_levels(taken)
        )

    def _ready_for_crossings(self, data: Transitions) -> Transitions:
        lengths = cells_moved(self.mesh, self.domain.displacement(data.states, data.next_states))
        if not data.terminated.all():  # the others then show where an end lies
            lengths.masked_fill_(data.terminated, 0)
        if lengths.max() > LONGEST_CROSSING:
            raise ValueError(
                f"method 'paper' must locate each crossing of a simplex, but row {int(lengths.argmax())} moves "
                f"{float(lengths.max()):.3g} cells; sample finer than a cell, or use method='replay'"
            )
        is_in_order = data.episodes is None or bool((data.episodes.diff() >= 0).all())
        return data if is_in_order else data[data.episodes.argsort(stable=True)]  # type: ignore[union-attr]


def _share(name: str, value: float | None, default: float) -> float:
    return default if value is None else as_number(name, value, high=1, ends="(]")
