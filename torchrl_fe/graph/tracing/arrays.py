"""NumPy arrays that stand for traced tensors.

NumPy runs each call on the real rows, which settles the type and the shape of its result. The entries come from
the same call in torch, which is traced. `np.asarray` must give a true array, so that one holds traced scalars.
"""

import dis
import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any, Protocol, cast

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor

from torchrl_fe.graph.tracing import hooks
from torchrl_fe.graph.tracing.refusals import TO_PLAIN_ARRAY, Untraceable, no_rule
from torchrl_fe.graph.tracing.rules.translations import TRANSLATIONS, Call, torch_type
from torchrl_fe.graph.tracing.symbols import require_few
from torchrl_fe.support.tracing import Tracer, current_tracer

_METHODS = {
    "all",
    "any",
    "argmax",
    "argmin",
    "clip",
    "copy",
    "cumprod",
    "cumsum",
    "dot",
    "max",
    "mean",
    "min",
}
_METHODS |= {"prod", "ravel", "repeat", "round", "squeeze", "std", "sum", "swapaxes", "var"}
_OPERATORS: dict[Any, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.power: operator.pow,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
}


class _Recorder(Tracer, Protocol):
    def refuse(self, error: Exception) -> Exception: ...

    def lend(self, tensor: Tensor) -> None: ...


def _recorder() -> _Recorder | None:
    """None once the trace is over. A function may have kept an array, which must then act as a plain one."""
    return cast(_Recorder | None, current_tracer.get())


def _refuse(error: Exception) -> Exception:
    recorder = _recorder()
    return error if recorder is None else recorder.refuse(error)


def _lend(*tensors: Tensor) -> None:
    if recorder := _recorder():
        for tensor in tensors:
            recorder.lend(tensor)


class _SeenByNumPy:
    def __array_function__(self, function: Any, types: Any, arguments: tuple, options: dict[str, Any]) -> Any:
        return _called(function, *arguments, **options)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        if isinstance(self, Tensor) and ufunc in _OPERATORS and _is_left_to_torch(inputs, sys._getframe(1)):
            return _OPERATORS[ufunc](inputs[0].item(), self)
        if out is None or method != "__call__":
            return _called(ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **options)
        (target,) = out
        if type(target) is not TracedArray:
            if _recorder():
                raise _refuse(Untraceable(TO_PLAIN_ARRAY))
            return ufunc(*_real(inputs), out=out, **_real(options))
        mask = options.pop("where", True)
        result = _called(ufunc, *inputs, **options)
        if not target.ndim:
            return result  # a scalar does not change in place
        target[...] = result if mask is True else np.where(mask, result, target)
        return target


def _is_left_to_torch(inputs: tuple, caller: FrameType) -> bool:
    """For a plain tensor, `np.float64(2) * x` follows torch's rules, but `np.multiply` follows NumPy's."""
    is_scalar_first = isinstance(inputs[0], np.generic | np.ndarray) and not inputs[0].ndim
    return is_scalar_first and "CALL" not in dis.opname[caller.f_code.co_code[caller.f_lasti]]


class TracedTensor(_SeenByNumPy, hooks.QuietTensor):
    """A tensor that depends on the arguments."""


def _to_python(name: str) -> Callable[["TracedArray"], Any]:
    def method(self: "TracedArray") -> Any:
        recorder = _recorder()
        if recorder and recorder.is_traced(self.tensor):
            raise recorder.refuse(Untraceable(TO_PLAIN_ARRAY))
        return getattr(self.tensor, name)()

    return method


class TracedArray(_SeenByNumPy, NDArrayOperatorsMixin):
    """Stands for `tensor.numpy()`, or for a NumPy scalar. It is no true array, since NumPy reads those unseen."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        with hooks.unobserved():
            self.shape = tuple(tensor.shape)
        self.ndim = len(self.shape)

    __bool__ = _to_python("__bool__")
    __int__ = _to_python("__int__")
    __float__ = _to_python("__float__")
    __index__ = _to_python("__index__")
    item = _to_python("item")
    tolist = _to_python("tolist")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` sends a function down the branch that it takes for a true array."""
        return np.ndarray if self.ndim else self.dtype.type

    @property
    def dtype(self) -> np.dtype:
        return _real(self).dtype

    @property
    def size(self) -> int:
        return self.tensor.numel()

    @property
    def T(self) -> Any:
        return _called(np.transpose, self)

    def transpose(self, *axes: Any) -> Any:
        return _called(np.transpose, self, *([axes] if len(axes) > 1 else axes))

    def reshape(self, *shape: Any) -> Any:
        return _called(np.reshape, self, shape if len(shape) > 1 else shape[0])

    def flatten(self) -> Any:
        return self.ravel().copy()

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    def astype(self, dtype: Any, copy: bool = True) -> "TracedArray":
        return TracedArray(self.tensor.to(torch_type(dtype), copy=copy))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "tensor":
            raise AttributeError(name)
        if _recorder() is None:
            return getattr(self.tensor.numpy(), name)
        function = getattr(np, name, None)
        is_asked_by_a_ufunc = isinstance(function, np.ufunc) and not self.ndim  # over an array of objects
        if name in _METHODS or is_asked_by_a_ufunc:
            return partial(_called, function, self)
        if hasattr(np.ndarray, name):
            raise _refuse(no_rule(f"numpy.ndarray.{name}"))
        raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")

    def __repr__(self) -> str:
        return repr(_real(self))

    def __format__(self, specification: str) -> str:
        return format(_real(self), specification)

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy:
            return self.tensor.clone().__array__(dtype).copy()
        return self.tensor.__array__(dtype)

    def __getitem__(self, key: Any) -> Any:
        parts = key if type(key) is tuple else (key,)
        if not (all(map(_is_basic, parts)) or any(map(_is_seen, parts))):
            return _called(operator.getitem, self, key)
        view = TracedArray(self.tensor[_torch_key(parts)])
        return view if view.ndim else TracedArray(view.tensor.clone())

    def __setitem__(self, key: Any, value: Any) -> None:
        parts = key if type(key) is tuple else (key,)
        try:
            self.tensor[_torch_key(parts)] = _tensor_of(value, self.dtype).clone()  # since they may overlap
        except Exception as error:
            raise _refuse(error) from None


def _is_basic(part: Any) -> bool:
    """Whether both torch and NumPy take a view for this part of a key."""
    if type(part) is slice:
        return part.step is None or part.step > 0
    return part is None or part is Ellipsis or type(part) is int or issubclass(type(part), np.integer)


def _torch_key(parts: tuple) -> tuple:
    def converted(part: Any) -> Any:
        if _is_basic(part) or type(part) is slice:
            return part
        index = _tensor_of(part)
        return index if index.dtype == torch.bool else index.long()

    if all(map(_is_basic, parts)):
        return parts
    picking = [place for place, part in enumerate(parts) if not isinstance(part, slice | None | type(...))]
    if picking and picking[-1] - picking[0] >= len(picking):  # torch may then order the axes otherwise
        raise _refuse(no_rule("NumPy indices with a slice between them"))
    return tuple(map(converted, parts))


def _is_seen(value: Any) -> bool:
    return isinstance(value, Tensor) or holds_traced(value)


def holds_traced(value: Any) -> bool:
    """Whether it is a traced array, or a list or an array of objects that holds one."""
    if type(value) is np.ndarray:
        return value.dtype == object and any(map(holds_traced, value.flat))
    if type(value) in (list, tuple):
        return any(map(holds_traced, value))
    return type(value) is TracedArray


def as_tensor(value: Any) -> Tensor:
    """The tensor that it stands for."""
    tensor = _tensor_of(value)
    if type(value) is np.ndarray:
        _lend(tensor)  # a write would not reach the array
    return tensor


def _tensor_of(value: Any, dtype: Any = None) -> Tensor:
    """In NumPy's type for it, unless another is given."""
    if type(value) is TracedArray:
        tensor = value.tensor
    elif isinstance(value, Tensor):
        tensor = value
    elif type(value) is np.ndarray and holds_traced(value):
        tensor = torch.stack([_tensor_of(entry, np.float64) for entry in value.flat]).view(value.shape)
    elif type(value) in (list, tuple) and any(map(_is_seen, value)):
        common = np.asarray(_real(value)).dtype
        tensor = torch.stack([_tensor_of(entry, common) for entry in value])
    else:
        return torch.from_numpy(np.array(value, dtype, order="C"))
    return tensor if dtype is None else tensor.to(torch_type(dtype))


def entries_of(tensor: Tensor) -> np.ndarray:
    """An array of traced scalars. They act as the entries of a true array only if they are float64."""
    if tensor.dtype != torch.float64:
        raise _refuse(Untraceable(TO_PLAIN_ARRAY))
    require_few(tensor.numel())
    entries = np.fromiter(map(TracedArray, tensor.reshape(-1).unbind()), object).reshape(tensor.shape)
    entries.flags.writeable = False  # a write would not reach the tensor
    return entries


def _real(value: Any, tensors: list[Tensor] | None = None) -> Any:
    """What the function would hold if it were not traced. Tensors become arrays, unless a list is to collect them."""
    if type(value) in (list, tuple):
        return type(value)([_real(each, tensors) for each in value])
    if type(value) is dict:
        return {name: _real(each, tensors) for name, each in value.items()}
    if type(value) is np.ndarray and holds_traced(value):
        return np.array([_real(entry) for entry in value.flat], np.float64).reshape(value.shape)
    if type(value) is TracedArray:
        return hooks.untraced_array(value.tensor)[()]
    if not isinstance(value, Tensor):
        return value
    if tensors is None:
        return hooks.untraced_array(value)
    tensors.append(torch.from_numpy(hooks.untraced_array(value)))
    return tensors[-1]


def _called(function: Any, *arguments: Any, **options: Any) -> Any:
    """A function of NumPy's, on arguments of which some are traced."""
    if _recorder() is None:
        return function(*_real(arguments), **_real(options))
    try:
        return _translated(function, arguments, options)
    except Exception as error:
        raise _refuse(error) from None


def _translated(function: Any, arguments: tuple, options: dict[str, Any]) -> Any:
    name = f"numpy.{function.__name__}"
    tensors: list[Tensor] = []
    with hooks.unobserved(), hooks.undispatched():
        given, named = _real((arguments, options), tensors)
        if function in (np.shape, np.ndim, np.size):
            return function(*given, **named)
        if function not in TRANSLATIONS or options.get("out") is not None:
            raise no_rule(name)
        expected = plain = function(*given, **named)
        if tensors:  # NumPy may hand back a tensor, and then one of bytes for flags
            given, named = _real((given, named))
            plain = function(*given, **named)
    try:
        call = Call(function, given, np.asarray(plain).dtype, _tensor_of, _lend)
        result = TRANSLATIONS[function](call, *arguments, **options)
    except TypeError as error:
        raise no_rule(f"{name} with these arguments") from error
    is_of_a_subclass = isinstance(expected, np.ndarray) and type(expected) is not np.ndarray
    if result.shape != expected.shape or is_of_a_subclass:
        raise no_rule(f"{name} with these arguments")
    if isinstance(expected, Tensor):
        return result.to(expected.dtype)
    return TracedArray(result.to(torch_type(expected.dtype)))
