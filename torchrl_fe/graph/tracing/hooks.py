"""All that the tracer needs of torch's private interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_IN_PLACE_SHIFTS = {"__ilshift__": "__lshift__", "__irshift__": "__rshift__"}


class Operator(NamedTuple):
    """One overload of one of torch's operators."""

    run: Callable[..., Any]
    name: str  # of the form that writes to no argument
    is_in_place: bool
    outs: tuple[str, ...]  # the keywords that it writes to
    is_view: bool
    is_random: bool
    is_composite: bool

    def functional(self, *arguments: Any, **options: Any) -> Any:
        """The result of the form that writes to no argument."""
        return getattr(torch.ops.aten, self.name)(*arguments, **options)


@cache
def _described(overload: Any) -> Operator:
    schema = overload._schema
    name = schema.name.removeprefix("aten::")
    first = schema.arguments[0].alias_info if schema.arguments else None
    is_in_place = first is not None and first.is_write and not schema.arguments[0].is_out
    is_view = overload.is_view or torch.Tag.inplace_view in overload.tags or name in _UNDECLARED_VIEWS
    return Operator(
        run=overload._op,
        name=_IN_PLACE_SHIFTS.get(name, name.removesuffix("_")) if is_in_place else name,
        is_in_place=is_in_place,
        outs=tuple(argument.name for argument in schema.arguments if argument.is_out),
        is_view=is_view and name != "set_",
        is_random=torch.Tag.nondeterministic_seeded in overload.tags,
        is_composite=overload.has_kernel_for_dispatch_key(_COMPOSITE) and _is_only_composite(overload),
    )


def _is_only_composite(overload: Any) -> bool:
    """Other packages register composites in Python, for operators that have kernels of their own."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    name = overload.name()
    return has_kernel(name, _COMPOSITE) and not has_kernel(name, torch._C.DispatchKey.CPU)


class _Operators(TorchDispatchMode):
    def __init__(self, handle: Callable[[Operator, tuple, dict], Any]) -> None:
        super().__init__()
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import it

    def __torch_dispatch__(self, overload: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        operator = _described(overload)
        if not operator.is_composite:
            return self._handle(operator, args, kwargs or {})
        with self.pushed():  # in inference mode, autograd has not taken it apart
            return overload._op_dk(_COMPOSITE, *args, **kwargs or {})

    @contextmanager
    def pushed(self) -> Iterator[None]:
        """Unlike `with self`, this sets no flag that threads share."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)


class _Functions(TorchFunctionMode):
    def __init__(self, handle: Callable[[Any, tuple, dict], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return self._handle(function, args, kwargs or {})


@contextmanager
def intercepting(
    functions: Callable[[Any, tuple, dict], Any], operators: Callable[[Operator, tuple, dict], Any]
) -> Iterator[None]:
    """In this thread, hand over each call of a torch function, and each operator that those come down to."""
    with _Functions(functions), _Operators(operators).pushed():
        yield


def unobserved() -> Any:
    """A context in which no torch function is handed over."""
    return torch._C.DisableTorchFunction()


def undispatched() -> Any:
    """A context in which no operator is handed over."""
    return torch._C._DisableTorchDispatch()


def untraced_array(tensor: Tensor) -> Any:
    """A copy in NumPy that holds the real rows, and of which no tracer knows."""
    with unobserved(), undispatched():
        return tensor.detach().clone().numpy()


class QuietTensor(Tensor):
    """A base for subclasses that torch treats as plain tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
