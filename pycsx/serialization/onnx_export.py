"""Models as ONNX files, for devices without Python."""

import copy
import json
import logging
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pycsx._core.arguments import as_shape
from pycsx._core.files import PathLike, atomic_write, check_output
from pycsx._core.precision import use_full_precision
from pycsx.models import Model
from pycsx.serialization.model_file import compute_fingerprint

_OPSET_VERSION = 18
_TOLERANCE = 1e-3
# The start of each logger's message that does not concern the user.
_IGNORED_NOTICES = {
    "torch.onnx._internal.exporter._registration": "torchvision is not installed",
    "onnxscript.optimizer._constant_folding": "Skipping constant folding",
}


@torch.no_grad()
@use_full_precision
def export_onnx(
    model: Model, path: PathLike, part: str = "whole", shape: int | Sequence[int] | None = None
) -> float:
    """Write a model as an ONNX graph in float32, for any batch size.

    The file is written only if ONNX Runtime agrees with the model on test signals. It needs
    `pycsx[onnx]`.

    Args:
        model: A codec, or a recovery model with a real `A`.
        path: The file to write.
        part: "whole" or, for a codec, "encoder" or "decoder".
        shape: The shape of one signal, for a model that accepts several. By default the graph of
            an image codec accepts any height and width.

    Returns:
        The median relative difference between ONNX Runtime and the model.

    Raises:
        TypeError: If `model` is not a `Model`, or its `A` is complex.
        ValueError: If the model has no such `part`, or the difference exceeds 0.001.
    """
    import onnx
    import onnxruntime

    check_output(path)
    fingerprint = compute_fingerprint(model)
    if part not in model.export_parts:
        raise ValueError(
            f"part must be {' or '.join(model.export_parts)} for a {type(model).__name__}, "
            f"got {part!r}"
        )
    method, input_name, output_name = model.export_parts[part]
    source: Any = copy.deepcopy(model).cpu().float().eval().requires_grad_(False)
    signals = source.create_example_signals(5, None if shape is None else as_shape(shape))
    example = source.encode(signals) if method == "decode" else source.create_input(signals)
    if example.is_complex():
        raise TypeError("model must have a real A: ONNX has no arithmetic on complex numbers")
    source.prepare_fit(signals)  # the test signals must not trigger an UnexplainedWarning
    expected = getattr(source, method)(example)
    module = _MethodModule(source.to_torch(), method)
    any_size = shape is None and model.requires_images and model.signal_shape is None
    data = convert_to_onnx(module, example[:2], input_name, output_name, dynamic_size=any_size)
    graph = onnx.load_from_string(data)
    metadata = {"model": type(model).__name__, "fingerprint": fingerprint, **model.metadata}
    onnx.helper.set_model_props(graph, {"pycsx": json.dumps(metadata)})
    data = graph.SerializeToString()

    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    actual = torch.from_numpy(session.run(None, {input_name: example.numpy()})[0])
    # The median, because a threshold can turn rounding into a large change of one signal.
    errors, norms = (t.double().flatten(1).norm(dim=1) for t in (actual - expected, expected))
    difference = float((errors / norms.clamp_min(1e-300)).median())
    if not difference <= _TOLERANCE:
        raise ValueError(
            f"ONNX Runtime must agree with the model to {_TOLERANCE:g}, got {difference:.2g}"
        )
    with atomic_write(path) as file:
        file.write(data)
    return difference


def convert_to_onnx(
    module: nn.Module,
    example: Tensor,
    input_name: str = "x",
    output_name: str = "output",
    dynamic_batch: bool = True,
    dynamic_size: bool = False,
) -> bytes:
    """Convert a module, such as the result of `model.to_torch()`, to ONNX opset 18.

    Args:
        module: A module in standard torch ops, with one input and one output.
        example: An input. With `dynamic_batch`, its first axis must have a size of at least 2.
        input_name: The name of the graph's input.
        output_name: The name of the graph's output.
        dynamic_batch: Whether the graph accepts any size of the first axis.
        dynamic_size: Whether it accepts any sizes of the last two axes.

    Returns:
        The serialized graph.
    """
    import onnxscript

    op: Any = onnxscript.opset18

    def translate_index_add(x: Any, dim: int, index: Any, source: Any, alpha: float = 1) -> Any:
        # torch's translation uses ScatterND, which races on repeated indices in ONNX Runtime.
        other_axes = [axis for axis in range(len(x.shape)) if axis != dim % len(x.shape)]
        indices = op.Expand(op.Unsqueeze(index, other_axes), op.Shape(source))
        source = source if alpha == 1 else op.Mul(source, op.CastLike(alpha, source))
        return op.ScatterElements(x, indices, source, axis=dim, reduction="add")

    axes = {0: "batch"} if dynamic_batch else {}
    if dynamic_size:
        axes |= {example.dim() - 2: "height", example.dim() - 1: "width"}
    for name in _IGNORED_NOTICES:
        logging.getLogger(name).addFilter(_is_relevant_record)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # torch's own deprecations
        program = torch.onnx.export(
            module,
            (example,),
            input_names=[input_name],
            output_names=[output_name],
            dynamic_shapes=(axes,) if axes else None,
            opset_version=_OPSET_VERSION,
            custom_translation_table={torch.ops.aten.index_add.default: translate_index_add},
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    return program.model_proto.SerializeToString()  # type: ignore[no-any-return]


def _is_relevant_record(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(_IGNORED_NOTICES[record.name])


class _MethodModule(nn.Module):
    def __init__(self, module: nn.Module, method: str) -> None:
        super().__init__()
        self.module, self.method = module, method
        self.training = False

    def forward(self, values: Tensor) -> Any:
        return getattr(self.module, self.method)(values)
