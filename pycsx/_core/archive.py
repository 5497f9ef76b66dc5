"""Tensors and a JSON header in one checksummed safetensors file. docs/formats.md has the layout."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from pycsx._core.files import PathLike, atomic_write

# safetensors has no complex128, so such a tensor is stored as pairs of float64, and listed here.
_PAIRED_NAMES_KEY = "complex128"
_DTYPE_CODES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}


def compute_digest(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    """A SHA-256 of the header and of the tensors' names, shapes, types and values."""
    names = sorted(tensors)
    layout = [(name, tensors[name].shape, str(tensors[name].dtype)) for name in names]
    hasher = hashlib.sha256(json.dumps([header, layout], sort_keys=True).encode())
    for name in names:
        hasher.update(_get_bytes(tensors[name]))
    return hasher.hexdigest()


def write_archive(
    path: PathLike, kind: str, version: int, header: dict[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """Write the tensors from their own memory.

    safetensors' `save` copies them twice, and its `save_file` resets the file's permissions.
    """
    header = {"kind": kind, "version": version, **header}
    metadata = {"pycsx": json.dumps({**header, "sha256": compute_digest(header, tensors)})}
    paired = {
        name: torch.view_as_real(tensor.resolve_conj())
        for name, tensor in tensors.items()
        if tensor.dtype is torch.complex128
    }
    if paired:
        metadata[_PAIRED_NAMES_KEY] = json.dumps(list(paired))
    # The largest elements go first, which aligns every tensor.
    entries = sorted({**tensors, **paired}.items(), key=lambda entry: -entry[1].itemsize)
    index: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, tensor in entries:
        if (code := _DTYPE_CODES.get(tensor.dtype)) is None:
            raise TypeError(f"tensor {name} must have a dtype of safetensors, got {tensor.dtype}")
        offsets = end, (end := end + tensor.nbytes)
        index[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(index, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with atomic_write(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(_get_bytes(tensor) for _, tensor in entries)


def read_archive(
    path: PathLike, kind: str, max_version: int
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"{path}: expected a pycsx {kind} file, but there is no such file")
    expected = f"{path}: expected a pycsx {kind} file"
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((metadata := file.metadata() or {})["pycsx"])
            if header["kind"] != kind:
                raise ValueError(f"{expected}, got a pycsx {header['kind']} file")
            if header["version"] > max_version:
                raise ValueError(
                    f"{expected} of format version {max_version} or lower, "
                    f"got {header['version']}; upgrade pycsx"
                )
            checksum, names = header.pop("sha256"), file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
            for name in json.loads(metadata.get(_PAIRED_NAMES_KEY, "[]")):
                tensors[name] = torch.view_as_complex(tensors[name])
    except safetensors.SafetensorError as error:
        raise ValueError(f"{expected}, got a truncated or foreign one ({error})") from None
    except KeyError, TypeError, json.JSONDecodeError, RuntimeError:
        raise ValueError(f"{expected}, got safetensors without a valid pycsx header") from None
    if checksum != compute_digest(header, tensors):
        raise ValueError(f"{expected}, got a damaged one: its checksum does not match")
    return header, tensors


def _get_bytes(tensor: Tensor) -> memoryview:
    if not tensor.numel():
        return memoryview(b"")
    values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy().data
