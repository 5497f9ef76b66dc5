"""Model files and ONNX export."""

from pycsx.serialization.model_file import compute_fingerprint, get_stored_state, load, save
from pycsx.serialization.onnx_export import convert_to_onnx, export_onnx

__all__ = [
    "compute_fingerprint",
    "convert_to_onnx",
    "export_onnx",
    "get_stored_state",
    "load",
    "save",
]
