"""Writes ONNX graphs with arithmetic that reads like torch's."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, helper, numpy_helper
from torch import Tensor

from torchrl_fe.version import __version__

# Old enough for the runtimes of embedded boards.
_OPSET = 17
_IR_VERSION = 8
_MOST_BYTES = 2**31 - 2**20  # of one protobuf message
_COMPARISONS = ("Less", "LessOrEqual", "Equal")


def _onnx_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _binary(operator: str, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda self, other: self.graph.op(operator, *((other, self) if reflected else (self, other)))


class Value:
    """A tensor in a graph. Plain numbers and arrays that meet it take its type."""

    __array_ufunc__ = None  # so that NumPy leaves `array - value` to this class

    def __init__(self, graph: "Graph", name: str, dtype: Any) -> None:
        self.graph = graph
        self.name = name
        self.dtype = np.dtype(dtype)

    __add__ = _binary("Add")
    __sub__ = _binary("Sub")
    __mul__ = _binary("Mul")
    __rsub__ = _binary("Sub", reflected=True)
    __lt__ = _binary("Less")
    __and__ = _binary("And")
    __or__ = _binary("Or")
    equals = _binary("Equal")
    minimum = _binary("Min")
    maximum = _binary("Max")

    def __invert__(self) -> "Value":
        return self.graph.op("Not", self)

    def to(self, dtype: Any) -> "Value":
        return (
            self if self.dtype == dtype else self.graph.op("Cast", self, to=_onnx_type(dtype), result=dtype)
        )

    def double(self) -> "Value":
        return self.to(np.float64)

    def long(self) -> "Value":
        return self.to(np.int64)

    def where(self, condition: "Value", otherwise: Any) -> "Value":
        return self.graph.op("Where", condition, self, otherwise, dtype=self.dtype)

    def take(self, places: Any, axis: int = 0) -> "Value":
        return self.graph.op("Gather", self, self.graph.lift(places, np.int64), axis=axis)

    def _shaped_by(self, operator: str, numbers: Sequence[int], **attributes: Any) -> "Value":
        return self.graph.op(operator, self, self.graph.lift(numbers, np.int64), **attributes)

    def reshape(self, *shape: int) -> "Value":
        return self._shaped_by("Reshape", shape)

    def sum(self, axis: int, keepdim: bool = False) -> "Value":
        return self._shaped_by("ReduceSum", [axis], keepdims=int(keepdim))

    def count(self, axis: int, keepdim: bool = False) -> "Value":
        """How many flags are set."""
        return self.double().sum(axis, keepdim)

    def amax(self, axis: int, keepdim: bool = False) -> "Value":
        return self.graph.op("ReduceMax", self, axes=[axis], keepdims=int(keepdim))

    def amin(self, axis: int, keepdim: bool = False) -> "Value":
        return self.graph.op("ReduceMin", self, axes=[axis], keepdims=int(keepdim))

    def topk(self, k: int) -> tuple["Value", "Value"]:
        """The least along the last axis. Of equals the first comes first, which is this library's tie rule too."""
        count = self.graph.lift([k], np.int64)
        values, places = self.graph.node("TopK", [self, count], [self.dtype, np.int64], largest=0)
        return values, places


class Graph:
    """A list of operations, or the body of a loop in an `outer` one."""

    def __init__(self, outer: "Graph | None" = None) -> None:
        self._nodes: list[Any] = []
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._constants: list[Any] = []
        self._outermost: Graph = outer._outermost if outer else self
        self._numbers = itertools.count()
        self._constant_bytes = 0
        self._tables: dict[Any, Value] = {}

    def _fresh(self, dtype: Any) -> Value:
        return Value(self, f"v{next(self._outermost._numbers)}", dtype)

    def input(self, name: str, dtype: Any, shape: Sequence[Any] | None) -> Value:
        self._inputs.append(helper.make_tensor_value_info(name, _onnx_type(dtype), shape))
        return Value(self, name, dtype)

    def output(self, name: str, value: Value, shape: Sequence[Any] | None) -> None:
        self._nodes.append(helper.make_node("Identity", [value.name], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, _onnx_type(value.dtype), shape))

    def constant(self, data: Any) -> Value:
        array = np.asarray(data)
        self._outermost._constant_bytes += array.nbytes
        if self._outermost._constant_bytes > _MOST_BYTES:
            raise ValueError(
                "the policy is too large for an ONNX file, which holds 2.1 GB; use a smaller one"
            )
        value = self._fresh(array.dtype)
        self._constants.append(numpy_helper.from_array(array, value.name))
        return value

    def table(self, data: Tensor) -> Value:
        """A constant that the file holds once, however often it is used."""
        array = data.cpu().numpy()
        key = array.dtype, array.tobytes()
        outermost = self._outermost
        if key not in outermost._tables:
            outermost._tables[key] = outermost.constant(array)
        return Value(self, outermost._tables[key].name, array.dtype)

    def lift(self, operand: Any, dtype: Any) -> Value:
        return operand if isinstance(operand, Value) else self.constant(np.asarray(operand, dtype))

    def node(
        self, operator: str, inputs: Sequence[Value], dtypes: Sequence[Any], **attributes: Any
    ) -> list[Value]:
        results = [self._fresh(dtype) for dtype in dtypes]
        takes, gives = ([value.name for value in values] for values in (inputs, results))
        self._nodes.append(helper.make_node(operator, takes, gives, **attributes))
        return results

    def op(
        self, operator: str, *operands: Any, dtype: Any = None, result: Any = None, **attributes: Any
    ) -> Value:
        """Plain operands take `dtype`, which is by default that of the first value. So does the `result`."""
        shared = next(operand.dtype for operand in operands if isinstance(operand, Value))
        inputs = [self.lift(operand, dtype or shared) for operand in operands]
        result = np.bool_ if operator in _COMPARISONS else result or dtype or shared
        return self.node(operator, inputs, [result], **attributes)[0]

    def for_each_row(self, rows: Value, body: Callable[[Value], Sequence[Value]]) -> list[Value]:
        """The stacked results of `body` on each row in turn, so that memory does not grow with the batch."""
        inner = Graph(self)
        results = body(inner.input(inner._fresh(rows.dtype).name, rows.dtype, None))
        for result in results:
            inner.output(inner._fresh(result.dtype).name, result, None)
        return self.node(
            "Scan", [rows], [result.dtype for result in results], body=inner._proto(), num_scan_inputs=1
        )

    def _proto(self) -> Any:
        return helper.make_graph(self._nodes, "controller", self._inputs, self._outputs, self._constants)

    def model(self, notes: dict[str, str]) -> ModelProto:
        model = helper.make_model(
            self._proto(),
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
            producer_name="torchrl_fe",
            producer_version=__version__,
        )
        helper.set_model_props(model, notes)
        return model
