"""Runs a program on a batch: launches its segments, and runs the loops and calls between them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.graph.control import as_one_row
from torchrl_fe.graph.nodes import Buffer, Node
from torchrl_fe.graph.operations import OPERATIONS
from torchrl_fe.graph.program import Batch, HostCall, HostLoop, Program, Segment
from torchrl_fe.graph.trees import map_parts
from torchrl_fe.support.progress import counted

# Takes the number of rows, a tensor for each of a segment's buffers, and the parameters and counters.
Launch = Callable[[int, Sequence[Tensor], dict[Node, Any]], None]

_ROUNDS_BETWEEN_WAITS = 32  # on a GPU, before the host asks whether a loop is still going
_MOST_ROWS_SIDE_BY_SIDE = {"cpu": 1 << 15}


def value_on_the_host(node: Node, values: dict[Node, Any]) -> Any:
    """The value of a loop's count, or of a part of one, given those of the parameters and counters."""
    if not node.operands:
        return values.get(node, node.detail)
    operation = OPERATIONS[node.op]
    numbers = [value_on_the_host(each, values) for each in node.operands]
    if operation.fold is not None:
        return operation.fold(*numbers)
    types = [each.kind.value for each in node.operands]
    return operation.eager(
        *(torch.tensor(n, dtype=own, device="cpu") for n, own in zip(numbers, types, strict=True))
    ).item()


def laid_out_for(buffer: Buffer, tensor: Tensor, rows: int) -> Tensor:
    """A batch as a kernel can read it through that buffer. A kernel itself checks no bounds."""
    if tensor.numel() != rows * (buffer.width or 0):
        raise ValueError(
            f"expected {rows} rows of {buffer.width} numbers; got the shape {tuple(tensor.shape)}"
        )
    is_ready = tensor.dtype == buffer.dtype and tensor.is_contiguous()
    return tensor if is_ready else tensor.to(buffer.dtype).contiguous()


class Run:
    """One run, with the tensors that stand for the program's buffers and the values of its parameters."""

    def __init__(
        self,
        program: Program,
        launches: dict[Segment, Launch],
        memory: dict[Buffer, Tensor],
        values: dict[Node, Any],
        device: torch.device,
    ) -> None:
        self._program = program
        self._launches = launches
        self._memory = memory
        self._values = values
        self._device = device
        self._may_wait = device.type == "cpu"
        self.had_effects = False

    def results(self, rows: int) -> Any:
        """The program's results for so many rows, unless one of them fails a check."""
        program = self._program
        memory = self._memory
        if program.slot_count:
            memory[program.slab] = torch.empty(
                program.slot_count, rows, dtype=torch.int64, device=self._device
            )
        if program.checks:
            faults = torch.empty(program.witness_size, rows, dtype=torch.float64, device=self._device)
            self._labels = faults[0].zero_()
            memory[program.faults] = faults
        results = map_parts(lambda batch: self._allocated(batch, rows), program.results)
        if rows:
            self._steps(program.steps, rows)
            self._raise_any_fault()
        return results

    def _allocated(self, batch: Batch, rows: int) -> Tensor:
        tensor = torch.empty((rows, *batch.shape), dtype=batch.buffer.dtype, device=self._device)
        self._memory[batch.buffer] = tensor
        return tensor

    def _steps(self, steps: list[Any], rows: int) -> None:
        for step in steps:
            if isinstance(step, Segment):
                for batch in step.arguments:
                    self._allocated(batch, rows)
                self._launches[step](rows, [self._memory[buffer] for buffer in step.buffers], self._values)
            elif isinstance(step, HostCall):
                self._call(step, rows)
            else:
                self._loop(step, rows)

    def _call(self, step: HostCall, rows: int) -> None:
        if not step.call.is_pure:
            self.had_effects = True
            if self._may_wait:
                self._raise_any_fault()
        arguments = [None if batch is None else self._memory.pop(batch.buffer) for batch in step.arguments]
        for batch, result in zip(step.results, step.call.function(*arguments), strict=True):
            result = laid_out_for(batch.buffer, result, rows)
            # The next function may write its own answer into the same tensor.
            self._memory[batch.buffer] = result if step.is_last else result.clone()

    def _loop(self, step: HostLoop, rows: int) -> None:
        """Only the rows that enter it go round, where finding them costs no wait or saves a whole branch."""
        slab = self._memory[self._program.slab]
        if step.going is None or step.needs_every_row or not (self._may_wait or step.loop.is_branch):
            self._rounds(step, rows)
            return
        count = int(slab[step.going].count_nonzero())
        if count == rows or (step.contest and 2 * count > rows):  # a score may be asked of any row
            self._rounds(step, rows)
        elif count:
            entering = slab[step.going].nonzero()[:, 0]
            with ExitStack() as stack:
                stack.enter_context(self._narrowed(self._program.slab, entering, step.read, step.carried))
                if step.has_checks:
                    slots = range(self._program.witness_size)
                    stack.enter_context(self._narrowed(self._program.faults, entering, slots, slots))
                self._rounds(step, count)

    @contextmanager
    def _narrowed(
        self, buffer: Buffer, rows: Tensor, read: Iterable[int], written: Iterable[int]
    ) -> Iterator[None]:
        """Meanwhile a buffer `[slots, B]` holds only those rows."""
        whole = self._memory[buffer]
        fewer = self._memory[buffer] = whole.new_empty(len(whole), len(rows))
        for slot in read:
            torch.index_select(whole[slot], 0, rows, out=fewer[slot])
        yield
        for slot in written:
            whole[slot].index_copy_(0, rows, fewer[slot])
        self._memory[buffer] = whole

    def _rounds(self, step: HostLoop, rows: int) -> None:
        count = value_on_the_host(step.loop.count, self._values)
        if (
            step.contest
            and count > 1
            and count * rows <= _MOST_ROWS_SIDE_BY_SIDE.get(self._device.type, 1 << 22)
        ):
            self._side_by_side(step, rows, count)
            return
        going = None if step.going is None else self._memory[self._program.slab][step.going]
        is_outermost = step.loop.counter.block.depth == 1
        for number in counted("Simulating", count) if is_outermost else range(count):
            may_ask = number and (self._may_wait or not number % _ROUNDS_BETWEEN_WAITS)
            if going is not None and may_ask and not going.count_nonzero():
                return
            self._values[step.loop.counter] = number
            self._steps(step.steps, rows)

    def _side_by_side(self, step: HostLoop, rows: int, count: int) -> None:
        """All the rounds of a contest as one, on so many times the rows, which takes far fewer calls."""
        program = self._program
        outer = {buffer: self._memory.get(buffer) for buffer in (program.slab, program.faults)}
        slab, faults = outer.values()
        assert slab is not None
        wider = slab.new_empty(len(slab), count, rows)
        wider[step.read] = slab[step.read, None]
        number, score, winner = step.contest
        wider[number].view(torch.float64).copy_(torch.arange(count, device=self._device)[:, None])
        self._memory[program.slab] = wider.view(len(slab), -1)
        if faults is not None and step.has_checks:
            self._memory[program.faults] = faults.new_zeros(len(faults), count * rows)
        self._steps(step.steps, count * rows)
        best, place = wider[score].view(torch.float64).max(0)
        slab[score] = best.view(torch.int64)
        slab[winner].view(torch.float64).copy_(place)
        if faults is not None and step.has_checks:
            found = self._memory[program.faults]
            first = found.index_select(1, (found[0] != 0).byte().argmax()[None])
            faults[:, :1] = first.where(faults[0, 0] == 0, faults[:, :1])
        self._memory.update(outer)  # type: ignore[arg-type]

    def _raise_any_fault(self) -> None:
        if not self._program.checks or not self._labels.count_nonzero():
            return
        numbers = self._memory[self._program.faults][:, int(self._labels.nonzero()[0])]
        check = self._program.checks[int(numbers[0]) - 1]
        check.explain(*as_one_row(check.witness, numbers[1:]))
        raise AssertionError("a failed check was not explained")
