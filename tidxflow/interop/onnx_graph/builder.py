"""Builds ONNX graphs whose weights lie in one file, each once."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET, IR_VERSION = 23, 11
DATA_FILE = "weights.bin"
FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
_ALIGNMENT = 64  # Bytes. A tensor of no more stays in the graph.
Shape = Sequence[int | str]


@dataclass
class Store:
    """Tensors by their content, so that equal ones are one."""

    data: bytearray = field(default_factory=bytearray)
    tensors: dict[tuple[Any, ...], onnx.TensorProto] = field(default_factory=dict)

    def add(self, array: np.ndarray) -> onnx.TensorProto:
        content = array.tobytes()
        key = (array.dtype, array.shape, hashlib.sha256(content).digest())
        if key not in self.tensors:
            tensor = self.tensors[key] = numpy_helper.from_array(array, f"w{len(self.tensors)}")
            if len(content) > _ALIGNMENT:
                onnx.external_data_helper.set_external_data(
                    tensor, DATA_FILE, len(self.data), len(content)
                )
                tensor.ClearField("raw_data")
                self.data += content + bytes(-len(content) % _ALIGNMENT)
        return self.tensors[key]


@dataclass(frozen=True)
class Value:
    graph: "Graph"
    name: str

    def __add__(self, other: Any) -> "Value":
        return self.graph.op("Add", self, other)

    def __sub__(self, other: Any) -> "Value":
        return self.graph.op("Sub", self, other)

    def __mul__(self, other: Any) -> "Value":
        return self.graph.op("Mul", self, other)

    def __truediv__(self, other: Any) -> "Value":
        return self.graph.op("Div", self, other)


class Graph:
    def __init__(self, store: Store, prefix: str = "v") -> None:
        self._store, self._prefix = store, prefix
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, onnx.TensorProto] = {}
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []

    def _name(self, operand: Any) -> str:
        """Numbers become constants: float32, unless they are whole or a NumPy type says else."""
        if operand is None or isinstance(operand, Value):
            return operand.name if operand else ""
        array = np.asarray(operand)
        tensor = self._store.add(array.astype("f4") if isinstance(operand, float) else array)
        return self._constants.setdefault(tensor.name, tensor).name

    def ops(self, kind: str, count: int, *operands: Any, **attributes: Any) -> list[Value]:
        names = [f"{self._prefix}{len(self._nodes)}" + "'" * i for i in range(count)]
        self._nodes.append(
            helper.make_node(kind, list(map(self._name, operands)), names, **attributes)
        )
        return [Value(self, name) for name in names]

    def op(self, kind: str, *operands: Any, **attributes: Any) -> Value:
        return self.ops(kind, 1, *operands, **attributes)[0]

    def input(self, name: str, shape: Shape, kind: int = FLOAT) -> Value:
        self._inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return Value(self, name)

    def output(self, name: str, value: Value, shape: Shape, kind: int = FLOAT) -> None:
        self._nodes.append(helper.make_node("Identity", [value.name], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, kind, shape))

    def proto(self) -> onnx.GraphProto:
        constants = list(self._constants.values())
        return helper.make_graph(self._nodes, "tidxflow", self._inputs, self._outputs, constants)

    def serialised(self) -> bytes:
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(
            self.proto(), producer_name="tidxflow", opset_imports=opsets, ir_version=IR_VERSION
        ).SerializeToString()
