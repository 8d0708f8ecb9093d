"""Other engines, which take the same default-layout tensor and return one.

Each yields the ways in which it can do a trial, and is credited with its fastest. It raises if it has none.
"""

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from flashpool._bench.trial import Engine, WindowTrial

COMPILE = "torch.compile"


class PeerWindow(NamedTuple):
    """A sliding pool in the terms that inference engines share."""

    maximum: bool
    kernel: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    ceil_mode: bool = False
    count_padding: bool = True


def window_of(trial: WindowTrial) -> PeerWindow:
    case, settings = trial.case, trial.case.settings
    sizes, outputs = case.shape[2:], trial.forward_results[0].shape[2:]
    if case.family in ("adaptive_max", "adaptive_avg"):
        if any(size % count for size, count in zip(sizes, outputs, strict=True)):
            raise NotImplementedError("it has no windows of unequal sizes")
        kernel = [size // count for size, count in zip(sizes, outputs, strict=True)]
        return PeerWindow(case.selects, kernel, kernel, [0] * case.rank, [1] * case.rank)
    if case.family not in ("max", "avg"):
        raise NotImplementedError("it lacks the operator")
    kernel, stride, padding, dilation = (
        [value] * case.rank if isinstance(value, int) else list(value or ())
        for value in map(settings.get, ("kernel_size", "stride", "padding", "dilation"))
    )
    flags = settings["ceil_mode"], settings.get("count_include_pad", True)
    return PeerWindow(case.selects, kernel, stride or kernel, padding, dilation, *flags)


def reduced_axes(trial: WindowTrial) -> list[int] | None:
    """If the pool reduces whole axes and leaves the rest as they are, the axes that it reduces."""
    pairs = list(enumerate(zip(trial.case.shape, trial.forward_results[0].shape, strict=True)))[2:]
    if trial.case.family.startswith("adaptive") and all(count in (1, size) for _, (size, count) in pairs):
        return [axis for axis, (_, count) in pairs if count == 1]
    return None


def onednn(trial: WindowTrial) -> Iterator[Engine]:
    window = window_of(trial)
    # PyTorch reaches oneDNN's pooling in two and three dimensions only.
    missing = int(trial.case.rank == 1)
    kernel, stride, dilation = (
        [1] * missing + values for values in (window.kernel, window.stride, window.dilation)
    )
    options = (dilation, window.ceil_mode) if window.maximum else (window.ceil_mode, window.count_padding)
    arguments = kernel, stride, [0] * missing + window.padding, *options
    pool = getattr(F, f"{'max' if window.maximum else 'avg'}_pool{len(kernel)}d")
    shape = trial.forward_results[0].shape
    yield (
        lambda input: (
            pool((input.unsqueeze(2) if missing else input).to_mkldnn(), *arguments).to_dense().view(shape)
        )
    )


def onnx_runtime(trial: WindowTrial) -> Iterator[Engine]:
    # It reports to its maker over the network unless this is set before it loads.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from onnx import TensorProto, helper

    window, axes = window_of(trial), reduced_axes(trial)
    attributes: dict[str, Any] = {"kernel_shape": window.kernel, "strides": window.stride}
    attributes |= {"pads": window.padding * 2, "ceil_mode": window.ceil_mode}
    attributes |= (
        {"dilations": window.dilation} if window.maximum else {"count_include_pad": window.count_padding}
    )
    name = "MaxPool" if window.maximum else "AveragePool"
    nodes = [helper.make_node(name, ["x"], ["y"], **attributes)]
    if axes:
        nodes.append(
            helper.make_node("ReduceMax" if window.maximum else "ReduceMean", ["x"], ["y"], axes=axes)
        )
    if axes and len(axes) == trial.case.rank:
        nodes[0] = helper.make_node(f"Global{name}", ["x"], ["y"])
    input = helper.make_tensor_value_info("x", TensorProto.FLOAT, trial.case.shape)
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    levels = onnxruntime.GraphOptimizationLevel

    def pool_by(session: onnxruntime.InferenceSession) -> Engine:
        return lambda input: torch.from_numpy(session.run(None, {"x": input.numpy()})[0])

    for node in nodes:
        graph = helper.make_graph([node], "pool", [input], [output])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        # The top level moves 2-D pooling into a blocked layout, which sometimes costs more than it saves.
        blocked = trial.case.rank == 2 and node.op_type.endswith("Pool")
        for level in (levels.ORT_ENABLE_EXTENDED, levels.ORT_ENABLE_ALL)[: 1 + blocked]:
            options = onnxruntime.SessionOptions()
            options.graph_optimization_level, options.log_severity_level = level, 4
            options.intra_op_num_threads = torch.get_num_threads()
            yield pool_by(
                onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
            )


def openvino(trial: WindowTrial) -> Iterator[Engine]:
    # It reports each import over the network if it can import this package.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino
    from openvino import opset13 as opset

    case, axes = trial.case, reduced_axes(trial)
    input = opset.parameter(list(case.shape), openvino.Type.f32)
    nodes = []
    if axes:
        nodes.append((opset.reduce_max if case.selects else opset.reduce_mean)(input, axes, keep_dims=True))
    try:
        window = window_of(trial)
    except NotImplementedError:
        if not case.family.startswith("adaptive"):
            raise
        outputs = opset.constant(list(trial.forward_results[0].shape[2:]))
        if case.selects:
            nodes.append(opset.adaptive_max_pool(input, outputs, "i32"))
        else:
            nodes.append(opset.adaptive_avg_pool(input, outputs))
    else:
        extent = window.padding, window.padding, window.kernel
        rounding = "ceil" if window.ceil_mode else "floor"
        if window.maximum:
            nodes.append(opset.max_pool(input, window.stride, window.dilation, *extent, rounding))
        else:
            nodes.append(opset.avg_pool(input, window.stride, *extent, not window.count_padding, rounding))
    options = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    options |= {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_HYPER_THREADING": True}

    def pool_by(request: openvino.InferRequest) -> Engine:
        return lambda input: torch.from_numpy(
            request.infer([input.numpy()], share_inputs=True, share_outputs=True)[0]
        )

    for node in nodes:
        model = openvino.Model([node.output(0)], [input])
        yield pool_by(openvino.Core().compile_model(model, "CPU", options).create_infer_request())


def opencv(trial: WindowTrial) -> Iterator[Engine]:
    import cv2

    window, shape = window_of(trial), trial.case.shape
    if len(shape) != 4 or shape[:2] != (1, 1) or trial.forward_results[0].shape != shape:
        raise NotImplementedError("it filters single planes, keeping their size")
    cv2.setNumThreads(torch.get_num_threads())
    element = torch.ones(window.kernel, dtype=torch.uint8).numpy()

    def pool(input: torch.Tensor) -> torch.Tensor:
        plane = input.numpy()[0, 0]
        if window.maximum:
            return torch.from_numpy(cv2.dilate(plane, element)[None, None])
        return torch.from_numpy(
            cv2.blur(plane, window.kernel[::-1], borderType=cv2.BORDER_CONSTANT)[None, None]
        )

    yield pool


def compiled(trial: WindowTrial) -> Iterator[Engine]:
    # Every trial's function has the same code, and past a few recompiles Dynamo would run it eagerly.
    torch.compiler.reset()
    yield torch.compile(trial.bind(getattr(F, trial.case.operator)), fullgraph=True, dynamic=False)


class Peer(NamedTuple):
    ways: Callable[[WindowTrial], Iterator[Engine]]
    modules: tuple[str, ...] = ()

    @property
    def missing(self) -> list[str]:
        return [module for module in self.modules if importlib.util.find_spec(module) is None]


PEERS = {
    "oneDNN": Peer(onednn),
    "ONNX Runtime": Peer(onnx_runtime, ("onnx", "onnxruntime")),
    "OpenVINO": Peer(openvino, ("openvino", "numpy")),
    "OpenCV": Peer(opencv, ("cv2",)),
    COMPILE: Peer(compiled),
}
