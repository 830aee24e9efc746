"""Many steps of a backward induction in one call, for a small mesh, where the time would go into Python."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.bellman.induction import Layer
from torchrl_fe.bellman.judging import Following
from torchrl_fe.bellman.search import score_of
from torchrl_fe.graph.control import repeat, repeat_in_step, store
from torchrl_fe.graph.kernel import Kernel, Whole
from torchrl_fe.graph.nodes import Buffer, Node
from torchrl_fe.graph.trees import Vector, entry_of, where
from torchrl_fe.methods.on_mesh.edges import backed_off
from torchrl_fe.methods.on_mesh.results import retreat_of
from torchrl_fe.methods.on_mesh.scheme import Scheme
from torchrl_fe.methods.on_mesh.viability import Viability
from torchrl_fe.simulation.limits import TOUCHING

_MOST_VERTICES = 2048
_FEWEST_STEPS = 256  # that repay the compiling
_LONGEST_BLOCK = 1024  # steps


class _Block(NamedTuple):
    """Each field is `[step, vertex, ...]`, backwards in time."""

    values: Tensor
    q: Tensor  # of the levels
    clearances: Tensor | None  # likewise
    commands: Tensor | None
    kept: Tensor | None  # the clearance of the commands


class _Values(NamedTuple):
    """One layer of a table of values."""

    table: Buffer
    start: Node

    def __getitem__(self, vertex: Node) -> Node:  # type: ignore[override]
        return self.table[self.start + vertex]


def suits_blocks(scheme: Scheme) -> bool:
    """Whether they can be used, and would pay."""
    is_long = scheme.steps >= _FEWEST_STEPS and scheme.mesh.size <= _MOST_VERTICES
    is_whole = scheme.shard == slice(0, scheme.mesh.size) and scheme.chain is None
    has_timed_limits = scheme.limits is not None and scheme.limits.problem.clearance.takes_time
    return is_long and is_whole and not has_timed_limits and scheme.judges[0].is_compiled


def is_steady(layer: Layer, later: Layer, viability: Viability | None) -> bool:
    """Whether a step has left C as it was, with every vertex feasible."""
    if viability is None:
        return "lasting" not in layer
    return torch.equal(viability.lasting, later["lasting"]) and bool((viability.most >= TOUCHING).all())


class Blocks:
    """Runs of steps after a steady one. They are kept for as long as they prove to be steady too."""

    def __init__(self, scheme: Scheme) -> None:
        self._scheme = scheme
        self._kernel = Kernel(self._row, scheme.judges[0].backend)
        self._steady_steps = 0

    def steady_layers(self, first: int, later: Layer, viability: Viability | None) -> Layer | None:
        """Stacked, from the one with `first` steps to go. None if not even that is steady."""
        scheme = self._scheme
        # At most as much is wasted as has been gained.
        count = min(2 * self._steady_steps + 1, _LONGEST_BLOCK, scheme.steps + 1 - first)
        block = self._run(count, first, later, viability)
        self._steady_steps = count = int(_are_steady(block, viability).cumprod(0).sum())
        if not count:
            return None
        block = _Block(*(None if field is None else field[:count] for field in block))  # type: ignore[arg-type]
        layers = {name: field.expand(count, *field.shape) for name, field in later.items()}
        layers |= {"values": block.values, "q": block.q}
        if block.commands is not None:
            layers["commands"] = self._off_the_edges(block, block.commands, first)
        if viability is not None and block.kept is not None:
            layers["retreat"] = retreat_of(viability, block.kept)
        return layers

    def _off_the_edges(self, block: _Block, commands: Tensor, first: int) -> Tensor:
        scheme = self._scheme
        has_edges = (block.q == -math.inf).flatten(1).any(1)
        if not (scheme.is_sampled and has_edges.any()):
            return commands
        times = (scheme.steps - first - torch.arange(len(commands)).to(commands)) * scheme.dt
        moved = backed_off(scheme, commands.transpose(0, 1), Following(block.values[0]), times)
        return moved.transpose(0, 1).where(has_edges[:, None, None], commands)

    def _run(self, count: int, first: int, later: Layer, viability: Viability | None) -> _Block:
        scheme = self._scheme
        states = scheme.states
        is_guarded = viability is not None
        values = states.new_empty(count + 1, len(states))
        values[0] = later["values"]
        levels = states.new_empty(count, len(scheme.levels), 1 + is_guarded, len(states))
        found = states.new_empty(count, scheme.levels.shape[1] + is_guarded, len(states))
        following = Following(values[0], None if viability is None else viability.following)
        is_constrained = scheme.judges[0].arguments(following)[-1]
        needed, safest = (None, None) if viability is None else (viability.needed, viability.safest)
        outputs = map(Whole, (values, levels, found))
        self._kernel(states, needed, later.get("commands"), safest, count, first, is_constrained, *outputs)
        q, *clearances = levels.permute(2, 0, 3, 1)
        block = _Block(values[1:], q, clearances[0] if is_guarded else None, None, None)
        if scheme.interval is None:
            return block
        commands = found[:, : scheme.levels.shape[1]].transpose(1, 2)
        return block._replace(commands=commands, kept=found[:, -1] if is_guarded else None)

    def _row(
        self,
        x: Vector,
        needed: Node | None,
        later: Any,
        safest: Any,
        count: Node,
        first: Node,
        is_constrained: Node | None,
        values: Buffer,
        levels: Buffer,
        found: Buffer,
    ) -> tuple[()]:
        scheme = self._scheme
        graph = count.graph
        level_count = graph.setting(len(scheme.levels))
        actions = scheme.models[0].actions

        def step(number: Node, later: Any) -> Any:
            t = (graph.setting(scheme.steps) - first - number) * scheme.dt
            after: Any = t, _Values(values, number * graph.setting(scheme.mesh.size)), is_constrained

            def with_a_level(level: Node, best: tuple[Any, ...]) -> tuple[Any, ...]:
                options = scheme.judges[0].on_nodes(x, entry_of(actions, level), *after)
                store(levels, number * level_count + level, options)
                score = score_of(options, needed)
                return where(score > best[0], (score, options.q, level), best)

            nothing: tuple[Any, ...] = (-math.inf, -math.inf, 0)
            _, q, level = repeat(level_count, with_a_level, nothing)
            if scheme.interval is None:
                store(values, number + 1, q)
                return later
            guesses = [entry_of(scheme.levels, level), later, safest]
            best = scheme.searches[0].thoroughly(x, guesses, needed, *after)
            store(values, number + 1, best.q)
            store(found, number, [best.commands, best.clearance])
            return best.commands

        repeat_in_step(count, step, () if later is None else later)
        return ()


def _are_steady(block: _Block, viability: Viability | None) -> Tensor:
    """`[step]`"""
    holds = block.values.isfinite()
    if viability is not None and block.clearances is not None:
        holds &= (block.clearances - viability.doubts[:, None] == viability.levels).all(2)
    if viability is not None and block.kept is not None:
        holds &= block.kept >= viability.needed
    return holds.all(1)
