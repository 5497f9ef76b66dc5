"""Export of a model file as ONNX."""

from pathlib import Path

from pycsx._core.files import check_output
from pycsx.pipelines.arguments import prefix_errors_with_path
from pycsx.serialization import export_onnx, load


def export_file(
    model: Path, output: Path, part: str = "whole", shape: tuple[int, ...] | None = None
) -> float:
    """Run `pycsx.export_onnx` on a stored model.

    Args:
        model: The model file.
        output: The ONNX file to write.
        part: "whole" or, for a codec, "encoder" or "decoder".
        shape: The shape of one signal, if the model accepts any length.

    Returns:
        The relative difference between the outputs of ONNX Runtime and of the model.

    Raises:
        ValueError: If the model has no such `part` or cannot be exported, or `output` is `model`.
    """
    check_output(output, model)
    loaded = load(model)
    with prefix_errors_with_path(model):
        return export_onnx(loaded, output, part, shape)
