"""The values by which a stored calibration identifies its weights, operator and basis."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

from pycsx.sensing import Matrix, Operator
from pycsx.sensing.external import SciPyOperator, SparseMatrix
from pycsx.sensing.operator import Product, Scaled
from pycsx.sensing.subsampled import Subsampled
from pycsx.uq.change_detection import is_close
from pycsx.uq.conformal.recovery_method import RecoveryMethod


def compute_identity(method: RecoveryMethod) -> dict[str, Tensor]:
    """Return the entries of a calibration's state that `check_identity` reads."""
    if method.is_defined_by_model:
        return {"digest": _compute_digest(method, [])}
    response = _compute_response(method)
    return {"digest": _compute_digest(method, [response]), "response": response}


def check_identity(method: RecoveryMethod, state: Mapping[str, Tensor]) -> None:
    """Raise ValueError unless `state` belongs to `method`. Its response is optional."""
    responses = [state["response"]] if "response" in state else []
    if state["digest"].tolist() != _compute_digest(method, responses).tolist():
        raise ValueError("it was made for other weights or another A")
    if not all(is_close(_compute_response(method), response) for response in responses):
        raise ValueError("it was made for another A or another basis")


def _compute_digest(method: RecoveryMethod, responses: list[Tensor]) -> Tensor:
    """Return a SHA-256 of the tensors' values, independent of their order and precision."""
    tensors = method.get_weights() + responses
    if not method.uses_model_operator:
        tensors += _get_hashed_tensors(method.system.sensing)
    digests = []
    for tensor in tensors:
        values = tensor.detach().to("cpu", torch.cfloat if tensor.is_complex() else torch.float)
        digests.append(hashlib.sha256(values.numpy(force=True).tobytes()).digest())
    digest = hashlib.sha256(b"".join(sorted(digests))).digest()
    return torch.tensor(list(digest), dtype=torch.uint8)


def _compute_response(method: RecoveryMethod) -> Tensor:
    """Return the response of `A @ basis` to a fixed signal, which covers what the digest omits.

    It is stored in single precision and compared up to rounding, which differs between machines.
    """
    response = method.system.operator.compute_probe_response().cpu()
    parts = torch.view_as_real(response.resolve_conj()) if response.is_complex() else response
    return parts.float()


def _get_hashed_tensors(operator: Operator) -> list[Tensor]:
    """The file format fixes these cases, so they must not follow `Operator.get_tensors`."""
    match operator:
        case Product():
            return _get_hashed_tensors(operator.outer) + _get_hashed_tensors(operator.inner)
        case Scaled():
            return [torch.tensor(operator.factor), *_get_hashed_tensors(operator.inner)]
        case Matrix():
            return [operator.matrix]
        case Subsampled():
            return [operator.indices]
        case SciPyOperator() | SparseMatrix():
            return [operator.compute_probe_response()]
    return []
