"""Model files. docs/formats.md describes the format."""

from typing import Any

import torch
from torch import Tensor

from pycsx import uq
from pycsx._core import archive
from pycsx._core.arguments import Device
from pycsx._core.files import PathLike
from pycsx.models import MethodKind, Model, get_method, list_methods

FORMAT_VERSION = 1
_CALIBRATION_PREFIX = "calibration."
_MODEL_KINDS = MethodKind.RECOVERY, MethodKind.CODEC, MethodKind.MODEL


def save(model: Model, path: PathLike) -> None:
    """Write a model's config, weights and calibration as a safetensors file.

    The write is atomic: if it fails, an existing file is unchanged.

    Args:
        model: A built-in model, or an instance of a registered `Model` subclass.
        path: The file to write.

    Raises:
        TypeError: If the class of `model` is not registered.
        ValueError: If `get_config()` does not rebuild the model.
        OSError: If the file cannot be written.
    """
    header = _create_header(model)
    if _find_stored_name(type(model)) is None:
        raise TypeError(
            f"model must be of a registered class, got {type(model).__name__}; give the class a "
            "unique name with pycsx.models.register_method"
        )
    state = get_stored_state(model)
    if model.calibration is not None and model.calibration.is_current():
        state |= {_CALIBRATION_PREFIX + name: t for name, t in model.calibration.state().items()}
    _rebuild_model(header, state)  # so that every saved file can be loaded
    archive.write_archive(path, "model", FORMAT_VERSION, header, state)


@torch.inference_mode(False)  # inference tensors could not be trained
def load(path: PathLike, device: Device = "cpu") -> Any:
    """Read a model that `save` wrote. Nothing that the file names is imported or run.

    Args:
        path: The model file. If it holds a user's model, that class must already be defined.
        device: The device to put the model on.

    Returns:
        The model, in evaluation mode.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the file is damaged, is not a model file, or names an unregistered class.
    """
    header, state = archive.read_archive(path, "model", FORMAT_VERSION)
    try:
        model = _rebuild_model(header, state)
    except KeyError as error:
        raise ValueError(f"{path}: cannot rebuild the model: expected an entry {error}") from None
    except (IndexError, TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(f"{path}: cannot rebuild the model: {error}") from None
    return model.to(device).eval()


def compute_fingerprint(model: Model) -> str:
    """Identify a model, as encoded files do.

    Args:
        model: Any model.

    Returns:
        The hexadecimal SHA-256 of its class name, config, metadata and weights.
    """
    return archive.compute_digest(_create_header(model), get_stored_state(model))


def get_stored_state(model: Model) -> dict[str, Tensor]:
    """Return `model.state_dict()` under the keys that model files use.

    Args:
        model: Any model.

    Returns:
        Its tensors, not copied. `model.load_state_dict` accepts these keys too.
    """
    return {model.stored_names.get(name, name): t for name, t in model.state_dict().items()}


def _create_header(model: Model) -> dict[str, Any]:
    if not isinstance(model, Model):
        raise TypeError(f"model must be a pycsx.models.Model, got {type(model).__name__}")
    name = _find_stored_name(type(model)) or type(model).__name__
    return {"model": name, "config": model.describe(), "metadata": model.metadata}


def _find_stored_name(model_class: type) -> str | None:
    methods = reversed(list_methods(*_MODEL_KINDS))
    return next((method.stored_name for method in methods if method.refers_to(model_class)), None)


def _rebuild_model(header: dict[str, Any], tensors: dict[str, Tensor]) -> Model:
    state: dict[str, Tensor] = {}
    calibration_state: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        section = calibration_state if name.startswith(_CALIBRATION_PREFIX) else state
        section[name.removeprefix(_CALIBRATION_PREFIX)] = tensor
    try:
        model_class: Any = get_method(header["model"], *_MODEL_KINDS).resolve()
    except ValueError as error:
        raise ValueError(f"{error}; define or import your own model's class first") from None
    model: Model = model_class.from_description(header["config"], state)
    model.metadata = dict(header["metadata"])
    expected, actual = _get_shapes(get_stored_state(model)), _get_shapes(state)
    if expected != actual:
        raise ValueError(f"expected a {header['model']} with tensors {expected}, got {actual}")
    model.load_state_dict(state, assign=True)
    if calibration_state and (A := model.get_calibration_operator()) is not None:
        model.calibration = uq.Calibration.restore(model, A, calibration_state)
    return model


def _get_shapes(state: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(state[name].shape) for name in sorted(state)}
