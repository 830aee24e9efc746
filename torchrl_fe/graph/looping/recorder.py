"""Follows a function on a batch of one row, and notes each tensor that it makes as an `Array`."""

import hashlib
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.graph.looping import naming
from torchrl_fe.graph.looping.arrays import Array, Call, Piece, View, strides_of
from torchrl_fe.graph.looping.entries import formula_of
from torchrl_fe.graph.looping.rewriting import REWRITINGS
from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.tracing import hooks
from torchrl_fe.graph.tracing.hooks import Operator
from torchrl_fe.graph.tracing.recorder import IGNORING_THE_FIRST, REFUSED_METHODS, tensors_in
from torchrl_fe.graph.tracing.refusals import TO_PLAIN_ARRAY, Untraceable, no_rule
from torchrl_fe.graph.tracing.row_graph import RowGraph
from torchrl_fe.support.tracing import current_tracer

_REDUCTIONS = ("sum", "amax", "amin", "argmax")
_COPIES = ("clone", "_to_copy")


def _same(node: Node) -> Node:
    return node


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Recorder:
    """The tracer of one call. Torch itself makes the views, so only their strides need be read.

    Attributes:
        arrays: in the order in which they were made.
    """

    keeps_loops = True

    def __init__(self, graph: RowGraph) -> None:
        self.arrays: list[Array] = []
        self._graph = graph
        self._held: dict[int, Array] = {}  # by the address of a storage
        self._alive: list[Tensor] = []  # so that no address is used again
        self._constants: dict[Any, Array] = {}
        self._made: dict[Any, list[Array]] = {}

    def run(
        self, function: Callable[..., Mapping[str, Tensor]], examples: Mapping[str, Tensor]
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """The arrays of its arguments, which it gets by name, and those of its results."""
        given = {name: example.clone() for name, example in examples.items()}
        inputs = {name: self._hold(each, self._new(each, name=name)) for name, each in given.items()}
        self._outermost = sys._getframe()
        token = current_tracer.set(self)
        try:
            with self._following():
                results = function(**given)
        finally:
            current_tracer.reset(token)
        return inputs, {name: self._as_an_array(result) for name, result in results.items()}

    def is_traced(self, value: Any) -> bool:
        with hooks.unobserved():
            return isinstance(value, Tensor) and value.numel() > 0 and _address(value) in self._held

    def as_tensor(self, value: Any) -> Any:
        return value

    def may_be_set(self, mask: Tensor, is_an_error: bool) -> bool:
        """Every row takes every branch. It is for the caller to keep out those that would be errors."""
        return not is_an_error

    def kept_whole(self, meaning: Any, work: Callable[[Tensor], Any], argument: Tensor) -> Any:
        with hooks.unobserved(), hooks.undispatched():
            results = tuple(result.clone() for result in work(argument))
            if not self.is_traced(argument):
                return results
            key = meaning, self._view(argument)
            if key not in self._made:
                call = Call(meaning, self._as_an_array(argument), [])
                call.results.extend(self._new(result, call=call, noun="found") for result in results)
                self._made[key] = call.results
            return tuple(map(self._holding, results, self._made[key]))

    def _following(self) -> AbstractContextManager[None]:
        return hooks.intercepting(self._on_function, self._on_operator)

    def _on_function(self, function: Any, arguments: tuple, options: dict[str, Any]) -> Any:
        reason = (REFUSED_METHODS | {"numpy": TO_PLAIN_ARRAY}).get(getattr(function, "__name__", ""))
        if reason is not None and self.is_traced(arguments[0]):
            raise Untraceable(reason)
        return function(*arguments, **options)

    def _on_operator(self, operator: Operator, arguments: tuple, options: dict[str, Any]) -> Any:
        with hooks.unobserved():
            read = tensors_in([*arguments[operator.name in IGNORING_THE_FIRST :], *options.values()])
            is_written = operator.is_in_place and self.is_traced(arguments[0])
            if operator.is_view or not (is_written or any(map(self.is_traced, read))):
                return operator.run(*arguments, **options)
            if operator.outs or operator.is_random:
                raise no_rule(f"aten.{operator.name} with out= or chance")
            self._note_the_names()
            if operator.is_in_place:
                return self._write(operator, arguments, options)
            if operator.name in REWRITINGS:
                with self._following():
                    return REWRITINGS[operator.name](*arguments, **options)
            result = operator.run(*arguments, **options)
            if not isinstance(result, Tensor):
                raise no_rule(f"aten.{operator.name}")
            result = result.contiguous()
            if not result.numel():
                return result
            key = operator.name, self._key_of([arguments, list(options.items())])
            if key not in self._made:
                pieces = self._pieces(operator, result, *arguments, **options)
                self._made[key] = [self._new(result, pieces=pieces, noun=naming.noun_for(operator.name))]
            return self._holding(result, self._made[key][0])

    def _key_of(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(map(self._key_of, argument))
        return self._view(argument) if isinstance(argument, Tensor) else repr(argument)

    def _pieces(self, operator: Operator, result: Tensor, /, *arguments: Any, **options: Any) -> list[Piece]:
        name = operator.name
        shape = tuple(result.shape)
        piece = partial(Piece, shape, strides_of(shape), 0)
        first = arguments[0]
        if name == "cat":
            return self._joined(result, *arguments)
        if name == "take":
            return [piece((self._view(arguments[1]),), _same, source=self._as_an_array(first))]
        if name in _REDUCTIONS:
            axes = arguments[1] if isinstance(arguments[1], Sequence) else [arguments[1]]
            if len(axes) != 1:
                raise no_rule(f"aten.{name} over several axes")
            lines = first.movedim(axes[0], -1).view(*shape, -1)
            formula = _same if name == "argmax" else self._cast_to(result.dtype)
            return [piece((self._view(lines),), formula, name)]
        if name in _COPIES:
            return [piece((self._view(first),), self._cast_to(result.dtype))]
        tensors = tensors_in([*arguments, *options.values()])
        formula = formula_of(self._graph, operator, result, tensors, (arguments, options))
        return [piece(tuple(self._view(each.expand(shape)) for each in tensors), formula)]

    def _cast_to(self, dtype: torch.dtype) -> Callable[[Node], Node]:
        return partial(self._graph.cast, dtype=dtype)

    def _joined(self, result: Tensor, parts: Sequence[Tensor], axis: int = 0) -> list[Piece]:
        parts = [part for part in parts if part.numel()]
        places = result.split([part.shape[axis] for part in parts], axis)
        return list(map(self._copied_to, places, parts))

    def _copied_to(self, place: Tensor, part: Tensor) -> Piece:
        operand = self._view(part.expand(place.shape))
        where = tuple(place.shape), place.stride(), int(place.storage_offset())
        return Piece(*where, (operand,), self._cast_to(place.dtype))

    def _write(self, operator: Operator, arguments: tuple, options: dict[str, Any]) -> Tensor:
        """A storage that is written to holds a new array from then on."""
        target = arguments[0]
        if operator.name == "copy":
            found = arguments[1]
        else:
            with self._following():
                found = operator.functional(*arguments, **options)
        if not target.numel():
            return target
        pieces = [self._copied_to(target, found)]
        stored = target.as_strided([target.untyped_storage().nbytes() // target.itemsize], [1], 0)
        before = self._held.get(_address(target))
        like = target
        if not target.is_contiguous() or target.numel() < stored.numel():
            like = stored if before is None else stored.view(before.shape)
            pieces.insert(0, self._copied_to(like, like))
        key = like.dtype, like.shape, *(piece[:4] for piece in pieces)
        if key not in self._made:
            self._made[key] = [self._new(like, pieces=pieces)]
        self._hold(target, self._made[key][0])
        return target.copy_(found)

    def _new(self, like: Tensor, **fields: Any) -> Array:
        frames = naming.calling_frames(self._outermost) if "name" not in fields else []
        self.arrays.append(Array(tuple(like.shape), like.dtype, origin=naming.origin_of(frames), **fields))
        return self.arrays[-1]

    def _hold(self, tensor: Tensor, array: Array) -> Array:
        self._alive.append(tensor)
        self._held[_address(tensor)] = array
        return array

    def _holding(self, tensor: Tensor, array: Array) -> Tensor:
        self._hold(tensor, array)
        return tensor

    def _view(self, tensor: Tensor) -> View:
        shape = tuple(tensor.shape)
        if self.is_traced(tensor):
            if tensor.dtype != self._held[_address(tensor)].dtype:
                raise Untraceable("works on the bits of a number")
            return View(self._held[_address(tensor)], shape, tensor.stride(), int(tensor.storage_offset()))
        unrepeated = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        entries = unrepeated.contiguous()
        strides = [stride * (size > 1) for size, stride in zip(entries.shape, entries.stride(), strict=True)]
        return View(self._constant(entries, tensor), shape, tuple(strides), 0)

    def _constant(self, entries: Tensor, original: Tensor) -> Array:
        flat = entries.detach().flatten()
        key = flat.dtype, hashlib.blake2b(flat.numpy().data).digest()
        if key not in self._constants:
            frames = naming.calling_frames(self._outermost)
            name, noun = (
                next((name for name, each in held if _address(each) == _address(original)), None)
                for held in (naming.fields_in(frames), naming.variables_in(frames))
            )
            self._constants[key] = self._new(flat, constant=flat.clone(), name=name, noun=noun or "fixed")
        return self._constants[key]

    def _as_an_array(self, tensor: Tensor) -> Array:
        """One whose entries are the tensor's, in order."""
        view = self._view(tensor)
        if view.is_in_order:
            return view.array
        return self._new(tensor, pieces=[Piece(view.shape, strides_of(view.shape), 0, (view,), _same)])

    def _note_the_names(self) -> None:
        for name, tensor in naming.variables_in(naming.calling_frames(self._outermost)):
            array = self._held.get(_address(tensor))
            if array is not None and array.name is None and array.size == tensor.numel():
                array.name = name
