"""Operators as JSON and tensors, so that a model's file can hold one.

The positional descriptions enter the fingerprints of stored models, so they must not change. Every
other class is described as `["operator", registered_name, config]`.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pycsx._core.arguments import as_tensor
from pycsx.sensing.bases import DCTBasis, Wavelet
from pycsx.sensing.matrices import Matrix
from pycsx.sensing.operator import OPERATOR_CLASSES, Operator, Product, Reshape, Scaled
from pycsx.sensing.subsampled import DCT, Fourier, Hadamard

_MAX_DENSE_ENTRIES = 1 << 26  # of an operator that cannot be rebuilt from its config


def serialize_operator(operator: Operator, tensors: list[Tensor]) -> list[Any]:
    """Return a JSON description of `operator`, and append the tensors it refers to to `tensors`.

    Raises:
        ValueError: If the operator has no usable config and cannot be stored as a dense matrix.
    """
    shape, name = list(operator.signal_shape), type(operator).__name__
    if (matrix := operator.get_matrix()) is not None:
        return ["matrix", _append_tensor(matrix, tensors), shape]
    match operator if operator.is_builtin else None:
        case Product(outer=outer, inner=inner):
            return ["product", *(serialize_operator(part, tensors) for part in (outer, inner))]
        case Scaled(factor=factor, inner=inner):
            return ["scaled", factor, serialize_operator(inner, tensors)]
        case Wavelet(name=wavelet, levels=levels):
            return ["wavelet", shape, wavelet, levels]
        case DCTBasis() | Reshape():
            return [name.lower(), shape]
        case Hadamard(mask=mask) | DCT(mask=mask) | Fourier(mask=mask):
            return [name.lower(), _append_tensor(mask, tensors), operator.real_signals]
    config = operator.get_config()
    if config is not None and (operator.is_builtin or _is_reproducible(operator, config)):
        return _describe(operator, config, tensors)
    if operator.real_signals or math.prod(operator.shape) > _MAX_DENSE_ENTRIES:
        raise ValueError(
            "A must be an array, an operator that from_config(get_config()) rebuilds, or a "
            f"linear operator of at most 2^26 entries without real_signals, got {name} of shape "
            f"{operator.shape}"
        )
    matrix = operator.to_dense(device=operator.get_probe_template().device)
    return ["matrix", _append_tensor(matrix, tensors), shape]


def deserialize_operator(description: Sequence[Any], tensors: Sequence[Tensor]) -> Operator:
    """Rebuild the operator that `serialize_operator` described. Nothing is imported.

    Raises:
        ValueError: If `description` is malformed, or names a class that is not defined.
    """
    match description:
        case ["product", outer, inner]:
            return Product(*(deserialize_operator(part, tensors) for part in (outer, inner)))
        case ["scaled", factor, inner]:
            return Scaled(factor, deserialize_operator(inner, tensors))
        case ["matrix", index, shape]:
            return Matrix(tensors[index], shape)
        case ["wavelet", shape, name, levels]:
            return Wavelet(shape, name, levels)
        case ["dctbasis", shape]:
            return DCTBasis(shape)
        case ["reshape", shape]:
            return Reshape(shape)
        case ["fourier", index, real]:
            return Fourier(tensors[index], real)
        case ["hadamard" | "dct" as kind, index, _]:
            return (DCT if kind == "dct" else Hadamard)(tensors[index])
        case ["operator", str(name), dict(encoded)]:
            if name not in OPERATOR_CLASSES:
                raise ValueError(
                    f"the operator class {name[:80]!r} is not defined; define or import that "
                    "subclass of pycsx.sensing.Operator before loading"
                )
            config = {key: _decode_value(value, tensors) for key, value in encoded.items()}
            # Models are loaded on the meta device, but a constructor's own tensors need values.
            device = torch.get_default_device()
            with torch.device("cpu" if device.type == "meta" else device):
                try:
                    return OPERATOR_CLASSES[name].from_config(config)
                except (TypeError, AttributeError, KeyError) as error:
                    raise ValueError(f"the config of {name} is invalid: {error}") from error
    raise ValueError(f"expected the description of an operator, got {str(description)[:80]}")


def _describe(operator: Operator, config: dict[str, Any], tensors: list[Tensor]) -> list[Any]:
    encoded = {key: _encode_value(value, tensors) for key, value in config.items()}
    return ["operator", operator.registered_name, encoded]


def _is_reproducible(operator: Operator, config: dict[str, Any]) -> bool:
    """Return whether `config` rebuilds `operator`.

    It does not if the constructor transforms an argument before storing it, or draws random values.
    """
    tensors: list[Tensor] = []
    with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):
        description = _describe(operator, config, tensors)
        rebuilt = deserialize_operator(description, [t.detach().clone() for t in tensors])
        expected, actual = operator.compute_probe_response(), rebuilt.compute_probe_response()
        return (
            rebuilt.signal_shape == operator.signal_shape
            and rebuilt.output_shape == operator.output_shape
            and bool((actual.cpu() - expected.cpu()).norm() <= 1e-5 * expected.cpu().norm())
        )
    return False


def _append_tensor(tensor: Tensor, tensors: list[Tensor]) -> int:
    tensors.append(tensor)
    return len(tensors) - 1


def _encode_value(value: object, tensors: list[Tensor]) -> object:
    match value:
        case np.generic():
            return _encode_value(value.item(), tensors)
        case None | int() | float() | str():
            return value
        case Tensor():
            return {"tensor": _append_tensor(value, tensors)}
        case np.ndarray():
            return {"array": _append_tensor(as_tensor(value, "an operator's array"), tensors)}
        case Operator():
            return {"operator": serialize_operator(value, tensors)}
        case tuple():
            return {"tuple": _encode_value(list(value), tensors)}
        case list():
            return [_encode_value(item, tensors) for item in value]
    raise TypeError(f"an operator's config cannot hold a value of type {type(value).__name__}")


def _decode_value(value: object, tensors: Sequence[Tensor]) -> object:
    match value:
        case {"tensor": int(index)}:
            return tensors[index]
        case {"array": int(index)}:
            return tensors[index].numpy(force=True)
        case {"operator": description}:
            return deserialize_operator(description, tensors)
        case {"tuple": list(items)}:
            return tuple(_decode_value(item, tensors) for item in items)
        case list():
            return [_decode_value(item, tensors) for item in value]
    return value
