"""Translates the built-in models into native programs, with their weights folded in float64."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pycsx.models.base import Model
from pycsx.models.codecs.codec import Codec
from pycsx.models.codecs.deepcodec import DeepCodec
from pycsx.models.codecs.deepcodec_2d import CodecHalf, DeepCodec2d
from pycsx.models.codecs.pca import PCA
from pycsx.models.inference.image_compilers import add_image_codec, add_unrolled
from pycsx.models.layers.denoiser import Denoiser
from pycsx.models.layers.filter_bank import FilterBank
from pycsx.models.layers.window_mlp import WindowMLPs
from pycsx.models.recovery.base import WARNING_FACTOR, Recovery
from pycsx.models.recovery.baselines import SDA, LinearMMSE
from pycsx.models.recovery.deepinverse import SLOPES, DeepInverse
from pycsx.models.recovery.lista import LISTA
from pycsx.models.recovery.lmmse_base import LmmseRecovery
from pycsx.models.recovery.refiner import Refiner
from pycsx.models.recovery.unrolled import Unrolled
from pycsx.ops import reference
from pycsx.ops.message_passing import as_real_matrix
from pycsx.ops.program import Program, ProgramSizeError, Vector, compute_real_matrix

_MAX_FAST_OPERATOR_ENTRIES = 1 << 19


class Signature(NamedTuple):
    """A method of a model, and one signal's input as the model computes with it."""

    method: str
    dtype: torch.dtype
    input_shape: tuple[int, ...]
    output_size: int = 0  # needed only for a `DeepCodec`, whose `decode` takes a length

    @property
    def input_size(self) -> int:
        return math.prod(self.input_shape)


def has_compiler(model: Any) -> bool:
    """Return whether `model` is a built-in class, without hooks or replaced parts."""
    if type(model) not in _COMPILERS or not _SUBMODULE_TYPES.issuperset(
        map(type, list(model.modules())[1:])
    ):
        return False
    if isinstance(model, SDA) and list(map(type, model.layers)) != _SDA_LAYER_TYPES:
        return False
    if isinstance(model, Unrolled) and (model.has_complex_operator or not model.has_matrix):
        return False
    return not any(
        module._forward_hooks
        or module._forward_pre_hooks
        or vars(module).get("uses_reference")
        or (type(module) is nn.Conv2d and (module.kernel_size != (3, 3) or module.bias is not None))
        or any(callable(getattr(type(module), name, None)) for name in vars(module))
        for module in model.modules()
    )


def count_input_values(model: Any, method: str, shape: tuple[int, ...]) -> int:
    """Return the size of one signal's input to `method`, in an array of a valid `shape`."""
    if isinstance(model, Recovery):
        return model.operator_shape[0]
    if model.accepts_any_length:
        return int(model.channels * math.prod(shape[-1:]))
    return int(model.measurements if method == "decode" else model.length)


def list_unused_tensors(model: Model, method: str) -> list[Tensor]:
    """Return the large tensors of `model` on which the result of `method` does not depend."""
    if isinstance(model, DeepCodec2d):
        return list((model.decoder if method == "encode" else model.encoder).parameters())
    if not (isinstance(model, Codec) and method == "encode"):
        return []
    return [model.decoder_deltas, *([] if model.nonlinear_encoder else model.networks.parameters())]


def create_program(signature: Signature) -> Program:
    """Return an empty program that takes the input of `signature`."""
    dtype = signature.dtype
    return Program(signature.input_size * (1 + dtype.is_complex), dtype.to_real())


def add_model_steps(program: Program, model: Model, signature: Signature) -> Vector:
    """Append the steps of a model for which `has_compiler` holds, and return their result.

    Raises:
        ProgramSizeError: If the signals or the operator are too large for a program.
    """
    return _COMPILERS[type(model)](program, model, signature)


def _add_pca(program: Program, model: PCA, signature: Signature) -> Vector:
    axes, mean, values = model.axes.double(), model.mean.double(), program.input
    if signature.method != "decode":
        values = program.add_product(axes, values)
    if signature.method != "encode":
        centered = program.add_sum(values, constant=-axes @ mean)
        values = program.add_product(axes.mT, centered, mean)
    return values


def _add_codec(program: Program, model: Codec, signature: Signature) -> Vector:
    # The networks are equivariant to scaling, so `error_scale` cancels.
    axes, mean, delta = model.axes.double(), model.mean.double(), model.encoder_delta.double()
    encoder, values = axes + delta - delta @ axes.mT @ axes, program.input
    if signature.method != "decode":
        values = program.add_sum(values, constant=-mean)
        if model.nonlinear_encoder:
            no_rows = axes[:0], axes[None, :0].mT
            values = _add_networks(program, model.networks, slice(-1, None), values, None, *no_rows)
        values = program.add_product(encoder, values, encoder @ mean)
    if signature.method != "encode":
        deltas = model.decoder_deltas.double()
        centered = program.add_sum(values, constant=-encoder @ mean)
        coarse = program.add_product(axes.mT, centered)
        detail = program.add_product(deltas[0] / model.measurement_scales.mT, centered)
        matrices = model.axes + model.encoder_delta, axes.mT + deltas[1:]
        stages = slice(model.stages)
        values = _add_networks(program, model.networks, stages, coarse, detail, *matrices)
        values = program.add_sum(values, constant=mean)
    return values


def _add_networks(
    program: Program,
    networks: WindowMLPs,
    stages: slice,
    coarse: Vector,
    detail: Vector | None,
    matrix: Tensor,
    backprojections: Tensor,
) -> Vector:
    first = networks.first.double() @ networks.whitening.double()
    layers = [weight[stages] for weight in (first, networks.middle, networks.last)]
    detail = detail or program.allocate(coarse.size)
    return program.add_refinement(coarse, detail, networks.windows, layers, matrix, backprojections)


def _add_deepcodec(program: Program, model: DeepCodec, signature: Signature) -> Vector:
    encodes, decodes = signature.method != "decode", signature.method != "encode"
    channels, ratio = model.channels, model.ratio
    fold, unfold = ratio if encodes else 1, ratio if decodes else 1
    selected = slice(0 if encodes else 3, 6 if decodes else 3)
    sources = torch.arange(signature.input_size).view(channels, -1)
    # The last sample repeats up to a multiple of the ratio, and the output is cut to its length.
    sources = torch.cat([sources, sources[:, -1:].expand(-1, -sources.shape[1] % fold)], dim=1)
    targets = torch.full((channels, sources.shape[1] // fold * unfold), -1)
    output_indices = torch.arange(signature.output_size).view(channels, -1)
    targets[:, : output_indices.shape[1]] = output_indices
    identity = torch.tensor([[0.0, 1.0]]).expand(channels, 2)
    normalization = model.normalization.repeat_interleave(ratio, dim=0)
    return program.add_convolutions(
        program.input,
        model.layers()[selected],
        model._round_trip.slopes[selected],
        (
            reference.rearrange(sources, fold).flatten(0, 1),
            reference.rearrange(targets, unfold).flatten(0, 1),
        ),
        (normalization if encodes else identity, normalization if decodes else identity),
    )


def _add_centering(program: Program, model: LmmseRecovery, signature: Signature) -> Vector:
    """Append the residual check, and return the measurements less their mean."""
    if (threshold := float(model.residual_threshold)) < math.inf and signature.method == "forward":
        whitened = program.add_product(model.whitening.mT, program.input)
        score = program.add_norm_ratio(whitened, program.input)
        program.set_score_limit(score, WARNING_FACTOR * threshold)
    return program.add_sum(program.input, constant=-model.mean_y)


def _add_linear_mmse(program: Program, model: LmmseRecovery, signature: Signature) -> Vector:
    centered = _add_centering(program, model, signature)
    return program.add_product(model.gain.mT, centered, model.mean)


def _add_sda(program: Program, model: SDA, signature: Signature) -> Vector:
    values = _add_centering(program, model, signature)
    layers: list[Any] = list(model.layers)[::2]
    (first, middle, last), (input_scale, output_scale) = layers, model.scales.double()
    for weight, bias in ((first.weight / input_scale, first.bias), (middle.weight, middle.bias)):
        values = program.add_sum(program.add_product(weight, values), constant=bias, sigmoid=True)
    constant = last.bias * output_scale + model.mean
    return program.add_product(last.weight * output_scale, values, constant)


def _add_refiner(program: Program, model: Refiner, signature: Signature) -> Vector:
    coarse = program.add_product(model.gain.mT, _add_centering(program, model, signature))
    matrices = model.row_basis, model.backprojection + model.backprojection_deltas
    refined = _add_networks(program, model.networks, slice(None), coarse, None, *matrices)
    return program.add_sum(refined, constant=model.mean)


def _add_deepinverse(program: Program, model: DeepInverse, signature: Signature) -> Vector:
    matrix, indices = model.compute_real_matrix(), torch.arange(len(model.mean))[None]
    if model.first_step == "mmse":
        estimate = _add_linear_mmse(program, model, signature)
    else:
        _add_centering(program, model, signature)
        estimate = program.add_product(matrix.mT, program.input)
    units = model.normalization[:1], model.normalization[1:]
    output = program.add_convolutions(estimate, model.layers(), SLOPES, (indices, indices), units)
    if model.first_step != "mmse":
        return output
    correction = program.add_product(-model.gain.mT, program.add_product(matrix, output))
    return program.add_sum(estimate, program.add_sum(output, correction))


def _add_lista(program: Program, model: LISTA, signature: Signature) -> Vector:
    """A small fast operator becomes a matrix too, because its calls cost more than its work."""
    whitened, scheme, learned = model.get_iteration(signature.dtype)
    (m, n), y = whitened.operator.shape, program.input
    example, _, removed_count = whitened.project(
        torch.zeros(1, signature.input_size, dtype=signature.dtype)
    )
    dtype = example.dtype
    entry_count = m * n * (1 + dtype.is_complex) ** 2
    if whitened.operator.get_matrix() is None and entry_count > _MAX_FAST_OPERATOR_ENTRIES:
        raise ProgramSizeError(f"A is faster as an operator than as {entry_count} entries")
    adjoint = compute_real_matrix(whitened.operator.apply_adjoint, m, dtype)
    projection = compute_real_matrix(
        lambda rows: whitened.project(rows)[0], signature.input_size, signature.dtype
    )
    if not projection.equal(torch.eye(y.size, dtype=projection.dtype)):
        y = program.add_product(projection, y)
    if not learned and whitened.backprojection is not None:
        learned = [whitened.backprojection]
    if dtype.is_complex:
        learned = [as_real_matrix(matrix.to(dtype)) for matrix in learned]
    scales = torch.as_tensor(whitened.scales, dtype=torch.float64).expand(n)
    x, variance = program.add_message_passing(
        scheme._replace(power=whitened.power, out_of_range_dimensions=removed_count),
        dtype.is_complex,
        (y, program.input),
        adjoint.mT * whitened.gain,
        scales.reciprocal().repeat_interleave(1 + dtype.is_complex),
        *learned,
    )
    program.set_score_limit(variance, (WARNING_FACTOR * float(model.residual_threshold)) ** 2)
    if model.basis is not None:
        x = program.add_product(compute_real_matrix(model.basis.apply, n, dtype), x)
    return x


# By exact class, because a subclass may override any method.
_COMPILERS: dict[type[Model], Callable[[Program, Any, Signature], Vector]] = {
    PCA: _add_pca,
    Codec: _add_codec,
    DeepCodec: _add_deepcodec,
    LinearMMSE: _add_linear_mmse,
    SDA: _add_sda,
    Refiner: _add_refiner,
    DeepInverse: _add_deepinverse,
    LISTA: _add_lista,
    DeepCodec2d: lambda program, model, s: add_image_codec(program, model, s.method, s.input_shape),
    Unrolled: lambda program, model, s: add_unrolled(program, model, s.input_shape),
}
_SDA_LAYER_TYPES = [nn.Linear, nn.Sigmoid, nn.Linear, nn.Sigmoid, nn.Linear]
_SUBMODULE_TYPES = {
    *(nn.Sequential, nn.ModuleList, nn.ParameterList, nn.Conv2d, *_SDA_LAYER_TYPES),
    *(WindowMLPs, Denoiser, FilterBank, CodecHalf),
}
