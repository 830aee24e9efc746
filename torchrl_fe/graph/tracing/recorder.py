"""Follows a call of a function: runs each operator on the real rows, and its rule on their codes."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.graph.tracing import arrays, hooks
from torchrl_fe.graph.tracing.hooks import Operator
from torchrl_fe.graph.tracing.memory import PLAIN, ROW_BITS, STALE, TAG_BITS, UNKNOWN, Codes, overlap_in_part
from torchrl_fe.graph.tracing.refusals import (
    MIXES_ROWS,
    RANDOM,
    SHAPED_BY_DATA,
    TO_PLAIN_ARRAY,
    TO_PYTHON,
    VARIES,
    KeepsState,
    Untraceable,
    no_rule,
    raised,
)
from torchrl_fe.graph.tracing.row_graph import DTYPES, NARROW
from torchrl_fe.graph.tracing.rules import RULES
from torchrl_fe.graph.tracing.rules.step import Step
from torchrl_fe.graph.tracing.symbols import Symbols
from torchrl_fe.support.tracing import current_tracer

# Operators that do not read the entries of their first argument.
IGNORING_THE_FIRST = {
    *("empty_like", "zeros_like", "ones_like", "full_like", "copy", "fill", "zero"),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
    "_linalg_check_errors",  # the rules exclude the rows that would fail
}
_REFUSED_OPERATORS = {
    **dict.fromkeys(("_local_scalar_dense", "equal", "allclose"), TO_PYTHON),
    **dict.fromkeys(("nonzero", "masked_select", "masked_scatter", "bincount"), SHAPED_BY_DATA),
    **dict.fromkeys(("_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"), SHAPED_BY_DATA),
}
# Methods that get at a tensor's entries without an operator.
REFUSED_METHODS = {
    **dict.fromkeys(("item", "tolist", "__bool__", "__int__", "__float__", "__index__"), TO_PYTHON),
    **dict.fromkeys(("apply_", "map_", "map2_"), TO_PYTHON),
    **dict.fromkeys(
        ("data_ptr", "untyped_storage", "storage", "__dlpack__", "__reduce_ex__"),
        "hands the memory of a tensor to other code",
    ),
}
_SEQUENCES = (list, tuple)
_PLACE_OF_THE_DATA = {"tensor": 0, "as_tensor": 0, "asarray": 0, "new_tensor": 1}


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Those among the values, and in any lists of them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            found += tensors_in(value)
    return found


def one_row(codes: Codes) -> Any:
    """The numbers of the nodes that every row of a batch has, each made from that row alone."""
    own_bits = (1 << np.arange(len(codes))).reshape(-1, *[1] * (codes.ndim - 1))
    if STALE in codes:
        raise KeepsState
    if np.count_nonzero(codes & (ROW_BITS ^ own_bits)):
        raise Untraceable(MIXES_ROWS)
    numbers = codes >> TAG_BITS
    if np.count_nonzero(numbers != numbers[0]):
        raise Untraceable(VARIES)
    return numbers[0]


class Recorder:
    """The tracer of one call. It remembers a refusal, since the function's own `try` may swallow it."""

    keeps_loops = False

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._memory = symbols.memory
        self._refusal: Untraceable | None = None
        self._marked: list[weakref.ref[Tensor]] = []
        self._special: dict[str, Callable[..., Any]] = {
            "numpy": self._numpy,
            "__array__": self._array,
            "one_hot": self._one_hot,
        }
        self._special |= {"__setitem__": self._assign, "tensor_split": self._split}
        self._special |= dict.fromkeys(_PLACE_OF_THE_DATA, self._from_data)
        self._special |= dict.fromkeys(REFUSED_METHODS, self._refused_method)

    def run(self, function: Callable[..., Sequence[Any]], arguments: list[Tensor]) -> list[Any]:
        """The function's results, with tensors in place of traced arrays."""
        token = current_tracer.set(self)
        try:
            with hooks.intercepting(self._on_function, self._on_operator):
                results = [self.as_tensor(result) for result in function(*map(self._mark, arguments))]
        except Exception as error:
            self.refuse(error)
        finally:
            current_tracer.reset(token)
            for reference in self._marked:  # the function may have kept some
                if (tensor := reference()) is not None:
                    tensor.__class__ = Tensor
            self._special.clear()
        if self._refusal is not None:
            raise self._refusal
        return results

    def refuse(self, error: Exception) -> Exception:
        """Remember the first reason to give up."""
        if self._refusal is None:
            self._refusal = error if isinstance(error, Untraceable) else raised(error)
        return error

    def is_traced(self, value: Any) -> bool:
        with hooks.unobserved():
            return self._symbols.is_traced(value)

    def kept_whole(self, meaning: Any, work: Callable[[Tensor], Any], argument: Tensor) -> Any:
        return work(argument)

    def may_be_set(self, mask: Tensor, is_an_error: bool) -> bool:
        """No, since the graph does not hold for the rows in which it is."""
        flags = mask.reshape(len(mask), -1).any(1)
        try:
            with hooks.unobserved():
                (flag,) = self._symbols.nodes([int(one_row(self._symbols.codes(flags)))])
        except Untraceable as error:
            raise self.refuse(error) from None
        self._symbols.graph.require(~flag)
        return False

    def as_tensor(self, value: Any) -> Any:
        return arrays.as_tensor(value) if arrays.holds_traced(value) else value

    def lend(self, tensor: Tensor) -> None:
        """Refuse any later write to its storage."""
        with hooks.unobserved():
            self._memory.lend(tensor)

    def _mark(self, tensor: Tensor) -> Tensor:
        """NumPy asks the class of a tensor, not torch, what to do with it."""
        if type(tensor) is Tensor:
            tensor.__class__ = arrays.TracedTensor
            self._marked.append(weakref.ref(tensor))
        return tensor

    def _on_function(self, function: Any, arguments: tuple, options: dict[str, Any]) -> Any:
        special = self._special.get(getattr(function, "__name__", ""))
        return (
            function(*arguments, **options) if special is None else special(function, *arguments, **options)
        )

    def _refused_method(self, method: Any, *arguments: Any, **options: Any) -> Any:
        if any(map(self.is_traced, arguments)):
            raise self._refusal_for(Untraceable(REFUSED_METHODS[method.__name__]), arguments)
        return method(*arguments, **options)

    def _assign(self, method: Any, tensor: Tensor, *arguments: Any) -> None:
        method(tensor, *arguments)
        if self.is_traced(tensor):
            self._mark(tensor)  # the operators saw only a view of it

    def _split(self, function: Any, *arguments: Any, **options: Any) -> Any:
        """Torch reads the places of the cuts with no operator."""
        if any(map(self.is_traced, [*arguments[1:], *options.values()])):
            raise self.refuse(Untraceable(SHAPED_BY_DATA))
        return function(*arguments, **options)

    def _numpy(self, method: Any, tensor: Tensor, **options: Any) -> Any:
        if self.is_traced(tensor):
            return arrays.TracedArray(tensor.detach())
        self._memory.lend(tensor)
        return method(tensor, **options)

    def _array(self, method: Any, tensor: Tensor, dtype: Any = None) -> Any:
        self._memory.lend(tensor)
        if not self.is_traced(tensor):
            return method(tensor, dtype)
        if dtype not in (None, object):
            raise self.refuse(Untraceable(TO_PLAIN_ARRAY))
        return arrays.entries_of(tensor)

    def _from_data(self, factory: Any, *arguments: Any, **options: Any) -> Any:
        def unwrapped(value: Any) -> Any:
            if isinstance(value, list | tuple) and any(map(self.is_traced, tensors_in(value))):
                raise self.refuse(Untraceable("makes a tensor from a list of tensors; use torch.stack"))
            return self.as_tensor(value)

        given = [unwrapped(argument) for argument in arguments]
        options = {name: unwrapped(value) for name, value in options.items()}
        place = _PLACE_OF_THE_DATA[factory.__name__]
        if factory.__name__.endswith("as_tensor") or factory is torch.asarray or len(given) <= place:
            return factory(*given, **options)
        if given[place] is arguments[place]:
            return factory(*given, **options)
        like = given[0]  # torch would warn of copying a tensor, which the function did not do
        return given[place].to(
            options.get("device", like.device), options.get("dtype") or like.dtype, copy=True
        )

    def _one_hot(self, function: Any, index: Tensor, num_classes: int = -1) -> Tensor:
        if not self.is_traced(index):
            return function(index, num_classes)
        if num_classes < 0:
            raise self.refuse(Untraceable(SHAPED_BY_DATA))
        zeros = index.new_zeros(*index.shape, num_classes)
        return zeros.scatter_(-1, index.unsqueeze(-1), 1)

    def _refusal_for(self, error: Exception, arguments: Iterable[Any]) -> Exception:
        """State often shows first as a clash of shapes, or as a question in Python."""
        with hooks.unobserved():
            reads_state = any(map(self._memory.is_stale, tensors_in(arguments)))
        return self.refuse(KeepsState() if reads_state else error)

    def _on_operator(self, operator: Operator, arguments: tuple, options: dict[str, Any]) -> Any:
        try:
            with hooks.unobserved():
                if not operator.is_view:
                    return self._follow(operator, arguments, options)
                result = operator.run(*arguments, **options)
                if self._memory.is_shadowed(arguments[0]):
                    for view in tensors_in([result]):
                        self._mark(view)
                return result
        except Exception as error:
            self._refusal_for(error, arguments)
            raise

    def _follow(self, operator: Operator, arguments: tuple, options: dict[str, Any]) -> Any:
        memory = self._memory
        if operator.is_random:
            raise Untraceable(RANDOM)
        if operator.name == "set":
            raise no_rule("aten.set_")
        inputs = options
        written = tensors_in(arguments[:1]) if operator.is_in_place else []
        if operator.outs:
            inputs = {name: value for name, value in options.items() if name not in operator.outs}
            written = tensors_in(map(options.get, operator.outs))
        read = tensors_in([*arguments[operator.name in IGNORING_THE_FIRST :], *inputs.values()])
        for tensor in written:
            memory.require_writable(tensor)
        if not any(map(memory.is_shadowed, read)):
            result = operator.run(*arguments, **options)
            for tensor in filter(memory.is_shadowed, written):
                memory.write(tensor, np.array(PLAIN))
            return result

        rule = RULES.get(operator.name)
        if rule is None:
            reason = _REFUSED_OPERATORS.get(operator.name)
            raise no_rule(f"aten.{operator.name}") if reason is None else Untraceable(reason)
        for tensor in written:
            _require_a_clean_write(tensor, read)
        before = self._kept(arguments, written) if written else arguments
        dtype = _type_before_writing(operator, arguments, inputs, read, written) if written else None
        result = operator.run(*arguments, **options)
        outputs = tensors_in([result])
        for output in outputs:
            if output.dtype not in DTYPES:
                raise Untraceable(f"computes in {output.dtype}")
        if outputs[0].numel():
            step = Step(self._symbols, operator, dtype or outputs[0].dtype, tuple(outputs[0].shape))
            self._write(step, outputs, rule(step, *before, **inputs))
        return result

    def _kept(self, arguments: tuple, written: list[Tensor]) -> list[Any]:
        """The arguments, with copies of those whose constants are about to be overwritten."""
        storages = [tensor.untyped_storage() for tensor in written]

        def kept(argument: Any) -> Any:
            if not isinstance(argument, Tensor) or argument.untyped_storage() not in storages:
                return argument
            codes = self._memory.read(argument)
            if codes is not None and np.count_nonzero(codes) == codes.size:
                return argument
            copy = argument.clone()
            if codes is not None:
                self._memory.write(copy, codes)
            return copy

        return [kept(argument) for argument in arguments]

    def _write(self, step: Step, outputs: list[Tensor], found: Any) -> None:
        found = found if isinstance(found, list) else [found]
        for place, output in enumerate(outputs):
            codes = found[place] if place < len(found) else UNKNOWN
            if isinstance(codes, int):
                codes = np.full(output.shape, codes)
            else:
                codes = codes.reshape(output.shape)
                if output.dtype in NARROW or (not place and output.dtype != step.dtype):
                    codes = self._symbols.cast(codes, output.dtype)
            self._memory.write(self._mark(output), codes)


def _require_a_clean_write(target: Tensor, read: list[Tensor]) -> None:
    if not target.untyped_storage().resizable():  # NumPy shares that memory, and reads it unseen
        raise Untraceable(TO_PLAIN_ARRAY)
    if any(overlap_in_part(target, source) for source in read):  # the result then depends on torch's order
        raise Untraceable("writes over entries that the same operation reads")


def _type_before_writing(
    operator: Operator, arguments: tuple, inputs: dict[str, Any], read: list[Tensor], written: list[Tensor]
) -> torch.dtype:
    """An operator that writes to an argument still computes in the type that its inputs promote to."""
    dtype = written[0].dtype
    if operator.name in IGNORING_THE_FIRST or all(tensor.dtype == dtype for tensor in read):
        return dtype
    return tensors_in([operator.functional(*arguments, **inputs)])[0].dtype
