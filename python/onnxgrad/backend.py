"""ONNX's standard backend interface. It needs the `onnx` package."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from ._core import Error, Model, load


class Prepared(BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a mapping, a list in the model's order, or the one array that it takes."""
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, Sequence) else [inputs]
            names = [info.name for info in self.model.inputs]
            if len(given) > len(names):
                raise Error(f"the model has {len(names)} inputs, but {len(given)} were given")
            inputs = dict(zip(names, given, strict=False))
        results = self.model.run(inputs)
        names = [info.name for info in self.model.outputs]
        kind: Any = namedtupledict("Outputs", names)
        outputs: tuple[Any, ...] = kind(*map(results.get, names))
        return outputs


class OnnxgradBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        value = onnx.helper.make_empty_tensor_value_info("x")
        empty = onnx.helper.make_model(onnx.helper.make_graph([], "empty", [value], [value]))
        try:
            load(empty, device=device.lower())
        except Error:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        return Prepared(load(model, device=device.lower()))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`opset_version` is that of the node's domain, by default the newest."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(names, inputs, strict=False))
        ends = (
            [onnx.helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(each) if name]
            for each in (names, node.output)
        )
        version = kwargs.get("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], "node", next(ends), next(ends)),
            opset_imports=[onnx.helper.make_opsetid(node.domain, version)],
        )
        return cls.prepare(model, device).run(inputs)


is_compatible = OnnxgradBackend.is_compatible
prepare = OnnxgradBackend.prepare
run_model = OnnxgradBackend.run_model
run_node = OnnxgradBackend.run_node
supports_device = OnnxgradBackend.supports_device
