"""The learner: it sees a box, an action set and observed segments, and never a system's functions."""

import math
import os
import time
from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from torchrl_fe.archives import read_archive, write_archive
from torchrl_fe.bellman import Table, solve_fixed_point
from torchrl_fe.bellman.fixed_point import WORKING_VECTORS
from torchrl_fe.checks import Device, as_count, as_device, as_number, require_choice
from torchrl_fe.equations.schemes import best_hold
from torchrl_fe.geometry.kuhn import KuhnMesh, as_cells, vertex_shape
from torchrl_fe.inputs.actions import as_action_set, holds_words, place_of_word, places_in
from torchrl_fe.inputs.box import Box
from torchrl_fe.inputs.transitions import Transitions
from torchrl_fe.memory import require_memory
from torchrl_fe.methods.ferl.crossings import cells_moved
from torchrl_fe.methods.ferl.ledger import Ledger
from torchrl_fe.methods.ferl.replay import replay_rows
from torchrl_fe.methods.ferl.rules import DirectValues
from torchrl_fe.methods.ferl.segments import read_segments
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.progress import chunks
from torchrl_fe.team import cooperative

LONGEST_CROSSING = 1.001  # cells
KIND = "FERL learner"
_REPLAY_BATCH = {"cpu": 30_000}  # what stays in the cache; columns of a power of two would evict each other
_DEVICE_BATCH = 1 << 22
_OPTIONS = ("gamma", "method", "step_size", "least_coordinate", "batch_size", "state_names", "action_names")


class FERL:
    """Learns Q-values on a Kuhn mesh of `domain` from segments of trajectories.

    Args:
        actions: `[m]` or `[m, c]` numbers, or words.
        gamma: the discount per unit of time, below 1.
        cells: along each axis; one number, or one for each.
        method: "replay" averages the flow and solves it; "online" applies the general rule as segments
            arrive; "paper" applies rules (5) to (7).
        step_size: alpha of rule (7), for "online" and "paper". 1 is rule (6).
        least_coordinate: lambda of Hypotheses 5 and 6, for "paper".
        batch_size: how many segments make one update of "online" and "paper"; by default half the number
            of vertex-action pairs, and at least 1,024.
    """

    def __init__(
        self,
        domain: Box,
        actions: Any,
        gamma: float,
        cells: Any,
        *,
        method: str = "replay",
        step_size: float = 1.0,
        least_coordinate: float = 0.05,
        batch_size: int | None = None,
        state_names: Sequence[str] | None = None,
        action_names: Sequence[str] | None = None,
        device: Device = None,
        backend: str = "auto",
    ) -> None:
        if not isinstance(domain, Box):
            raise ValueError(f"domain must be a fe.Box(low, high, boundary), got {domain!r:.80}")
        require_choice("method", method, ("replay", "online", "paper"))
        if holds_words(actions) and len(actions):
            action_names, actions = actions, range(len(actions))
        self.domain, self.method, self.device = domain, method, as_device(device or "cpu")
        self.actions, self.gamma = as_action_set(actions, self.device), as_number("gamma", gamma, high=1)
        self.step_size = as_number("step_size", step_size, high=1, ends="(]")
        self.least_coordinate = as_number("least_coordinate", least_coordinate, high=1, ends="(]")
        self.batch_size = None if batch_size is None else as_count("batch_size", batch_size)
        self.state_names = None if state_names is None else list(state_names)
        self.action_names = None if action_names is None else list(action_names)
        self.mesh = self._make_mesh(cells, backend)
        self.ledger = Ledger(self.mesh, len(self.actions), self.gamma)
        direct = self.mesh, len(self.actions), self.gamma, self.step_size, self.least_coordinate
        self.direct = None if method == "replay" else DirectValues(*direct)
        self.segments = self.skipped = 0

    @property
    def cells(self) -> list[int]:
        return self.mesh.cells

    @property
    def segments_per_update(self) -> int:
        if self.direct is None:
            return _REPLAY_BATCH.get(self.device.type, _DEVICE_BATCH)
        return self.batch_size or max(1024, self.direct.q.numel() // 2)

    @cooperative
    def observe(self, data: Transitions, *, group: Any = None) -> None:
        """Learn from more segments. Those that start outside the box, or take no time, are skipped."""
        if not isinstance(data, Transitions) or data.dimension != self.mesh.dimension:
            raise ValueError(
                f"data must be Transitions with {self.mesh.dimension} state variable(s), got {data!r:.80}"
            )
        data = data.to(self.device)
        if self.method == "paper":
            data = self._ready_for_crossings(data)
        columns = self._columns(data)
        for rows in chunks("Learning from segments", len(data), self.segments_per_update):
            segments = read_segments(data, columns, rows, self.mesh, self.gamma)
            self.ledger.add(segments)
            if self.direct is not None:
                rule = (
                    self.direct.apply_published_rules
                    if self.method == "paper"
                    else self.direct.apply_general_rule
                )
                rule(segments, self.ledger)
            self.segments += rows.stop - rows.start
            self.skipped += rows.stop - rows.start - len(segments.durations)

    def visited(self) -> Tensor:
        """`[vertices, m]`: the pairs that have a learned value. Hypothesis 7 asks that all do."""
        return (
            self.ledger.visited(self.ledger.endings()) if self.direct is None else self.direct.updated.clone()
        )

    def coverage(self) -> float:
        return float(self.visited().double().mean())

    @cooperative
    def policy(self, *, longer_step: bool = True, tol: float | None = None, group: Any = None) -> MeshPolicy:
        """The policy so far. A pair that was never visited is valued below the lowest possible return.

        Replay solves its table to within `tol`, by the longer step or else by scheme (3).
        """
        started, lowest = time.perf_counter(), self.ledger.lowest_return()
        if self.segments == self.skipped:
            raise ValueError(
                f"nothing is learned yet: observe segments that take time and start in {self.domain}"
            )
        solved: dict[str, Any] = {"sweeps": 0, "error_bound": None}
        if self.direct is None:
            rows = replay_rows(self.ledger, self.ledger.endings(), lowest, longer_step)
            table = Table(rows, backend=self.mesh.backend, node_count=self.mesh.size)
            solution = solve_fixed_point(table, None if tol is None else as_number("tol", tol))
            table.q_values(solution.values[0], rows.rewards)
            q = table.whole(best_hold(rows.rewards, len(self.actions)))
            solved = {"sweeps": solution.sweeps, "error_bound": solution.error_bound, **solution.footprint}
        else:
            q = self.direct.filled(lowest)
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
        settings = {name: getattr(self, name) for name in ("gamma", "state_names", "action_names")}
        return MeshPolicy.from_mesh(
            self.mesh, q[None], self.actions, report, {"visited": self.visited()}, horizon=None, **settings
        )

    def refine(self, cells: Any = None) -> Self:
        """Move to a finer mesh, by default of twice the cells, keeping what was learned (Remark 3)."""
        mesh = self._make_mesh(
            [2 * count for count in self.cells] if cells is None else cells, self.mesh.backend
        )
        if any(new < old for new, old in zip(mesh.cells, self.cells, strict=True)):
            raise ValueError(
                f"cells = {mesh.cells} is coarser than the present {self.cells} and would lose detail"
            )
        self.mesh, self.ledger, self.direct = (
            mesh,
            self.ledger.refined(mesh),
            self.direct and self.direct.refined(mesh),
        )
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that is needed to go on learning; `FERL.load` reads it."""
        write_archive(path, KIND, *self.state())

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: Device = None) -> Self:
        kind, tensors, contents = read_archive(path)
        if kind != KIND:
            raise ValueError(f"{path} holds a {kind}, not a learner; a policy opens with fe.load")
        domain = Box(tensors["low"], tensors["high"], contents["boundary"])
        learner = cls(domain, tensors["actions"], **contents["options"], device=device)
        learner.restore(tensors, contents)
        return learner

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors = {name: getattr(part, name) for part in self._parts() for name in part.TENSORS}
        tensors |= {"actions": self.actions, "low": self.domain.low, "high": self.domain.high}
        options = {name: getattr(self, name) for name in (*_OPTIONS, "cells")}
        boundary = [list(faces) for faces in self.domain.faces]
        return tensors, {
            "options": options,
            "boundary": boundary,
            "segments": self.segments,
            "skipped": self.skipped,
        }

    def restore(self, tensors: dict[str, Tensor], contents: dict[str, Any]) -> None:
        """Take over the `state` of a learner with the same settings."""
        own_tensors, own = self.state()
        differing = [name for name in ("options", "boundary") if own[name] != contents[name]]
        differing += [n for n in ("actions", "low", "high") if own_tensors[n].tolist() != tensors[n].tolist()]
        if differing:
            raise ValueError(
                f"the checkpoint is of a learner with other {differing[0]}; delete it, or choose another"
            )
        self.segments, self.skipped = contents["segments"], contents["skipped"]
        for part in self._parts():
            for name in part.TENSORS:
                getattr(part, name).copy_(tensors[name])

    def _parts(self) -> list[Ledger | DirectValues]:
        return [self.ledger] if self.direct is None else [self.ledger, self.direct]

    def _make_mesh(self, cells: Any, backend: str) -> KuhnMesh:
        vertices = math.prod(vertex_shape(self.domain, as_cells(cells, self.domain)))
        per_vertex = len(self.actions) * (48 * self.domain.dimension + 180) + 8 * WORKING_VECTORS
        require_memory(
            vertices * per_vertex, self.device, f"learning on {vertices:,} vertices", "lower cells"
        )
        return KuhnMesh(self.domain, cells, self.device, backend)

    def _columns(self, data: Transitions) -> Tensor:
        taken = data.actions
        if data.action_names is not None and self.action_names is not None:  # each log numbers its own words
            places = [
                place_of_word(word, self.action_names, "the learner's actions") for word in data.action_names
            ]
            taken = taken.new_tensor(places)[taken.long()]
        return places_in(self.actions, taken)

    def _ready_for_crossings(self, data: Transitions) -> Transitions:
        lengths = cells_moved(self.mesh, self.domain.displacement(data.states, data.next_states))
        if lengths.max() > LONGEST_CROSSING:
            raise ValueError(
                f"method 'paper' must locate each crossing of a simplex, but row {int(lengths.argmax())} moves "
                f"{float(lengths.max()):.3g} cells; sample finer than a cell, or use method='replay'"
            )
        return data if data.episodes is None else data[data.episodes.argsort(stable=True)]
