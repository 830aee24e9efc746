"""A torch function of batches, as a function of nodes: traced into the graph, or else called as it is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from torchrl_fe.graph.control import call, require
from torchrl_fe.graph.kernel import Kernel, Retraced
from torchrl_fe.graph.one_row import OneRow
from torchrl_fe.graph.operations import Kind, kind_of
from torchrl_fe.graph.subroutines import as_a_subroutine
from torchrl_fe.graph.tracing import KeepsState, Trace, Untraceable, trace
from torchrl_fe.graph.trees import all_finite, graph_of
from torchrl_fe.support.tracing import current_tracer

Results = list[tuple[Kind, tuple[int, ...]]]


@dataclass(eq=False)
class RowFunction:
    """A function whose answer for each row depends on that row alone.

    Attributes:
        function: from tensors `[B, ...]`, which it may change, to a tuple of them.
        examples: gives real arguments, on which the trace is made and compared with the function.
        untraced: where its `name` is entered, with the reason, if it has to be called as it is.
        results: the kind and shape of each. If not given, the examples show them.
        require_finite: raises for arguments at which a result is not finite. Without it, any number is an answer.
        device: where the function is tried next, if it fails on the examples' own.
        fails_where_excluded: whether the rows that its trace excludes are faults for the function too.
    """

    name: str
    function: Callable[..., Sequence[Tensor]]
    examples: Callable[[], Sequence[Tensor]]
    untraced: dict[str, str] = field(default_factory=dict)
    results: Results | None = None
    require_finite: Callable[..., object] | None = None
    device: Any = None
    fails_where_excluded: bool = False
    keeps_state: bool = False

    @cached_property
    def trace(self) -> Trace | None:
        """None if it cannot be traced."""
        examples = self.examples()
        if not len(examples[0]):
            self.untraced[self.name] = "has no state to be tried on"
            return None
        for device in dict.fromkeys([examples[0].device, self.device or examples[0].device]):
            try:
                return trace(self.function, [each.to(device) for each in examples])
            except Untraceable as refusal:
                reason = str(refusal)
                self.keeps_state |= isinstance(refusal, KeepsState)
        self.untraced[self.name] = reason
        return None

    def __call__(self, *arguments: Any) -> list[Any]:
        """The results for nodes."""
        graph = graph_of(arguments)
        traced = self.trace if graph.may_trace else None
        if (
            traced is not None
            and graph.has_effects
            and traced.excludes_rows
            and not self.fails_where_excluded
        ):
            # A kernel of its own can begin again without the trace.
            return call(
                self.on_batch, arguments, [(kind_of(p.dtype), p.shape) for p in traced.recipe.results]
            )
        if traced is not None:
            results, excluded = traced.applied(arguments)
            holds = ~excluded if self.require_finite is None else ~excluded & all_finite(results)
            require(holds, arguments, self._give_up)
            return results
        results = call(self.function, arguments, self.results or self._shown_results)
        if self.require_finite is not None:
            require(all_finite(results), arguments, self._name_the_fault)
        return results

    def on_batch(self, *arguments: Any) -> Sequence[Tensor]:
        """The results for tensors, from a kernel if the function can be traced."""
        if current_tracer.get() is not None or self.trace is None:
            return self.function(*arguments)
        return self._kernel(*arguments)

    def as_a_subroutine(self, *arguments: Tensor) -> Sequence[Tensor]:
        """`on_batch`, which an export writes only once."""
        return as_a_subroutine(self.name, self.on_batch, *arguments)

    @cached_property
    def on_one_row(self) -> OneRow | None:
        """None unless it can be traced."""
        return None if self.trace is None else OneRow(self.trace)

    @cached_property
    def _kernel(self) -> Kernel:
        return Kernel(self)

    @cached_property
    def _shown_results(self) -> Results:
        found = self.function(*(each.to(self.device, copy=True) for each in self.examples()))
        return [(kind_of(result.dtype), tuple(result.shape[1:])) for result in found]

    def _ask(self, row: Sequence[Tensor]) -> None:
        """Lets the function raise its own error. It gets two rows, since `squeeze` would spoil a batch of one."""
        pairs = zip(row, self.examples(), strict=True)
        batch = [each.to(example.dtype).repeat_interleave(2, 0) for each, example in pairs]
        (self.require_finite or self.function)(*batch)

    def _name_the_fault(self, *row: Tensor) -> None:
        self._ask(row)
        raise ValueError(
            f"{self.name} was not finite at {row[0][0].tolist()}, and then was; make it deterministic"
        )

    def _give_up(self, *row: Tensor) -> None:
        self._ask(row)
        self.trace = None
        self.untraced[self.name] = f"leaves the range of the compiled operations at {row[0][0].tolist()}"
        raise Retraced(f"{self.name} {self.untraced[self.name]}")
