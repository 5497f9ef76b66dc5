"""Builds the native programs of csrc/program, which run a whole model in one call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pycsx._core.linalg import as_real_parts
from pycsx.ops import backend
from pycsx.ops.message_passing import Scheme, make_native_scheme

GUARD_FAILED: int = backend.cpu.kernels.GUARD_FAILED
VECTOR_PADDING: int = backend.cpu.kernels.VECTOR_PADDING
# Beyond these sizes the batch kernels and fast operators are as fast, with negligible overhead.
_MAX_SPECTRA_BYTES, _MAX_CONVOLUTION_LENGTH, _MAX_DENSE_ENTRIES = 1 << 24, 2048, 1 << 22


class ProgramSizeError(Exception):
    """A step is too large to gain from a program."""


class Vector(NamedTuple):
    """A vector in the workspace of a program. A complex value takes two entries."""

    offset: int
    size: int

    def get_offsets(self) -> Tensor:
        """Return the workspace offset of each entry."""
        return torch.arange(self.offset, self.offset + self.size, dtype=torch.int32)


class Program:
    """A list of CPU kernel calls that are bound to private copies of their weights.

    Each `add_` method appends a step, and returns the new vector that the step writes. After
    `set_output`, any number of threads may call `run`.

    Args:
        input_size: The number of real values in one signal's input.
        dtype: The precision, float32 or float64.

    Attributes:
        input: The vector that holds the input.
        output: The vector that `run` writes.
        weight_bytes: The approximate size of the weights that one call reads.
    """

    def __init__(self, input_size: int, dtype: torch.dtype) -> None:
        self.dtype, self.weight_bytes, self._step_count = dtype, 0, 0
        self._kernels = backend.cpu.typed[dtype]
        self._native = backend.cpu.kernels.Program()
        self._address: int = self._native.get_address()
        self._referenced: list[object] = []
        self._native.input_size = input_size
        self.input = self.output = self.allocate(input_size)

    @property
    def workspace_size(self) -> int:
        """The number of values in one signal's workspace."""
        return self._native.workspace_size  # type: ignore[no-any-return]

    def allocate(self, size: int) -> Vector:
        """Return a new vector, which is zero unless a step writes it."""
        offset = self._native.workspace_size
        self._native.workspace_size += size + -size % VECTOR_PADDING
        return Vector(offset, size)

    def add_sum(
        self,
        source: Vector,
        addend: Vector | None = None,
        constant: Tensor | None = None,
        sigmoid: bool = False,
    ) -> Vector:
        """Compute `source + addend + constant`, and optionally its sigmoid."""
        if addend is not None and addend.size != source.size:
            raise ValueError(f"addend must have size {source.size}, got {addend.size}")
        target = self.allocate(source.size)
        self.add_step(
            "sum",
            source=source.offset,
            addend=-1 if addend is None else addend.offset,
            target=target.offset,
            size=source.size,
            constant=self.store(constant, "constant", (source.size,)),
            applies_sigmoid=sigmoid,
        )
        return target

    def add_product(self, matrix: Tensor, source: Vector, constant: Tensor | None = None) -> Vector:
        """Compute `matrix @ source + constant`."""
        target = self.allocate(len(matrix))
        self._add_products(matrix, source, target, constant, 1)
        return target

    def add_row_products(self, matrix: Tensor, source: Vector, target: Vector) -> int:
        """Multiply each row of `source` by `matrix`, into `target`. All the rows are padded.

        Returns:
            The step's index.
        """
        (rows, inner), pitches = matrix.shape, [n + -n % VECTOR_PADDING for n in matrix.shape]
        count = target.size // pitches[0]
        if [target.size, source.size] != [count * pitch for pitch in pitches]:
            raise ValueError(f"matrix must map {source} to {target}, got shape {(rows, inner)}")
        source, target = source._replace(size=inner), target._replace(size=rows)
        return self._add_products(matrix, source, target, None, count)

    def add_norm_ratio(self, numerator: Vector, denominator: Vector, is_l1: bool = False) -> Vector:
        """Compute the ratio of two squared 2-norms or, if `is_l1`, of two 1-norms."""
        target = self.allocate(1)
        self.add_step(
            "norm_ratio",
            numerator=numerator.offset,
            numerator_size=numerator.size,
            denominator=denominator.offset,
            denominator_size=denominator.size,
            target=target.offset,
            is_l1=is_l1,
        )
        return target

    def add_refinement(
        self,
        coarse: Vector,
        detail: Vector,
        windows: Tensor,
        layers: Sequence[Tensor],
        matrix: Tensor,
        backprojections: Tensor,
    ) -> Vector:
        """Compute `refine.refine_estimate`, with one network for each backprojection."""
        (stages, n, m), (length, count) = backprojections.shape, windows.shape
        if coarse.size != n or detail.size != n:
            raise ValueError(f"coarse and detail must have size {n}, got {coarse} and {detail}")
        first, middle, last = layers
        target, width = self.allocate(n), first.shape[1]
        weights = {
            field: self._convert(tensor, field, shape)
            for field, tensor, shape in (
                ("window_indices", windows.long(), (length, count)),
                ("first_weights", first, (stages, width, length)),
                ("middle_weights", middle, (stages, width, width)),
                ("last_weights", last, (stages, length, width)),
                ("matrix", matrix, (m, n)),
                ("backprojections", backprojections, (stages, n, m)),
            )
        }
        self.add_step(
            "refine",
            coarse_source=coarse.offset,
            detail_source=detail.offset,
            target=target.offset,
            **{field: tensor.data_ptr() for field, tensor in weights.items()},
            n=n,
            m=m,
            window_length=length,
            window_count=count,
            hidden_width=width,
            stage_count=stages,
        )
        return target

    def add_convolutions(
        self,
        source: Vector,
        layers: Sequence[tuple[Tensor, Tensor]],
        slopes: Sequence[float],
        indices: tuple[Tensor, Tensor],
        units: tuple[Tensor, Tensor],
    ) -> Vector:
        """Compute `conv_stack`, with the filters' spectra computed now.

        Args:
            source: The vector that holds the input.
            layers: Each layer's weight `[outputs, inputs, taps]` and bias.
            slopes: Each layer's slope for negative values.
            indices: `[channels, length]` each: the index in `source` of each input sample, and the
                index in the result of each output sample. An index of -1 drops that output.
            units: `[channels, 2]` each: the offset and scale of the input, and of the output.

        Raises:
            ProgramSizeError: If the spectra would be too large.
        """
        (input_indices, output_indices), length = indices, indices[0].shape[1]
        channels = [len(input_indices), *(len(bias) for _, bias in layers)]
        shapes = [tuple(weight.shape[:2]) for weight, _ in layers]
        if shapes != list(zip(channels[1:], channels, strict=False)) or len(slopes) != len(layers):
            raise ValueError(f"layers and slopes must connect channels {channels}, got {shapes}")
        if not 0 <= input_indices.min() <= input_indices.max() < source.size:
            raise IndexError(f"the input indices must be in [0, {source.size}), got others")
        # The spectra take whole vectors of output channels.
        filter_count = sum(max(8, outputs) * inputs for outputs, inputs in shapes)
        spectra_bytes = filter_count * (length + layers[0][0].shape[2] // 2) * self.dtype.itemsize
        if length > _MAX_CONVOLUTION_LENGTH or spectra_bytes > _MAX_SPECTRA_BYTES:
            raise ProgramSizeError(f"the signals are too long for one FFT, got length {length}")
        self.weight_bytes += spectra_bytes
        target, dropped = self.allocate(int(output_indices.max()) + 1), self.allocate(1)
        output_indices = output_indices.where(output_indices >= 0, dropped.offset - target.offset)
        parameters = torch.cat([part.flatten() for layer in layers for part in layer]).to(
            self.dtype
        )
        self.add_step(
            "convolution",
            source=source.offset,
            target=target.offset,
            length=length,
            channels=channels,
            taps=[weight.shape[2] for weight, _ in layers],
            slopes=slopes,
            parameters=parameters.data_ptr(),
            input_indices=self.store(input_indices.int(), "indices[0]", (channels[0], length)),
            output_indices=self.store(output_indices.int(), "indices[1]", (channels[-1], length)),
            input_units=self.store(units[0], "units[0]", (channels[0], 2)),
            output_units=self.store(units[1], "units[1]", (channels[-1], 2)),
        )
        return target

    def add_message_passing(
        self,
        scheme: Scheme,
        is_complex: bool,
        measurements: tuple[Vector, Vector],
        matrix: Tensor,
        output_scales: Tensor,
        backprojections: Tensor | None = None,
        couplings: Tensor | None = None,
    ) -> tuple[Vector, Vector]:
        """Run one iteration of `message_passing` for each row of the schedule.

        Args:
            scheme: The update rule, denoiser and schedule.
            is_complex: Whether the vectors hold complex values. The matrices are in real form.
            measurements: `y` after and before its projection onto the range of the matrix.
            matrix: The matrix `[m, n]`.
            output_scales: The factors `[n]` of the result.
            backprojections: `[m, n]` or `[iterations, m, n]`. The default is `matrix`.
            couplings: `[iterations, n, n]`.

        Returns:
            The estimate, and the noise variance in the last iteration.
        """
        (y, unprojected), count = measurements, len(scheme.schedule)
        m, n = y.size, scheme.n * (1 + is_complex)
        template = torch.empty(0, m, dtype=self.dtype)
        native_scheme, referenced = make_native_scheme(
            scheme, template.view(self.dtype.to_complex()) if is_complex else template
        )
        self._referenced.append(referenced)
        # Sharing the columns halves the memory that an iteration reads, so it may fit in L2.
        columns = back = self.store(matrix.mT, "matrix", (n, m), is_padded=True)
        is_per_iteration = backprojections is not None and backprojections.dim() == 3
        if backprojections is not None:
            shape = (count, n, m) if is_per_iteration else (n, m)
            back = self.store(backprojections.mT, "backprojections", shape, is_padded=True)
        x, variance = self.allocate(n), self.allocate(1)
        self.add_step(
            "message_passing",
            scheme=native_scheme,
            source=y.offset,
            target=x.offset,
            variance=variance.offset,
            unprojected=unprojected.offset,
            unprojected_size=unprojected.size,
            iteration_count=count,
            columns=columns,
            backprojections=back,
            has_per_iteration_backprojections=is_per_iteration,
            couplings=self.store(couplings, "couplings", (count, n, n), is_padded=True),
            output_scales=self.store(output_scales, "output_scales", (n,)),
        )
        return x, variance

    def add_step(self, name: str, **fields: Any) -> int:
        """Append the native step `name` with these fields of its struct, and return its index."""
        getattr(self._kernels, f"add_{name}_step")((1, 0, 0), program=self._address, **fields)
        self._step_count += 1
        return self._step_count - 1

    def repeat_step(self, index: int) -> None:
        """Append an earlier step again. It shares its weights, and overwrites its result."""
        self._native.repeat_step(index)
        self._step_count += 1

    def store(
        self, tensor: Tensor | None, name: str, shape: tuple[int, ...], is_padded: bool = False
    ) -> int:
        """Keep a copy of `tensor`, in the program's precision, and return its address or 0."""
        if tensor is None:
            return 0
        tensor = self._convert(tensor, name, shape)
        copy = tensor.new_zeros(*shape[:-1], shape[-1] + is_padded * (-shape[-1] % VECTOR_PADDING))
        copy[..., : shape[-1]] = tensor
        self._referenced.append(copy)
        return copy.data_ptr()

    def add_guard(self, actual: Tensor, expected: Tensor) -> None:
        """Make `run` fail if the memory of `actual` differs from that of `expected`.

        The caller must check before each run that `actual` is still at the same address.
        """
        if not (actual.is_contiguous() and expected.is_contiguous()):
            raise ValueError("actual and expected must be contiguous")
        if actual.nbytes != expected.nbytes:
            raise ValueError(f"actual must have {expected.nbytes} bytes, got {actual.nbytes}")
        self._referenced += actual, expected
        self._native.add_guard(actual.data_ptr(), expected.data_ptr(), actual.nbytes)

    def set_output(self, output: Vector) -> None:
        """Select the vector that `run` writes for each signal."""
        self.output = self._native.output, self._native.output_size = output

    def set_score_limit(self, score: Vector, max_score: float) -> None:
        """Make `run` count the signals for which `score`, of size 1, exceeds `max_score`."""
        self._native.score, self._native.max_score = score.offset, max_score

    def run(self, x_address: int, out_address: int, batch: int) -> int:
        """Run on `batch` contiguous signals, at least 1. The caller validates both arrays.

        Returns:
            The number of signals above the score limit. There is no output if it is negative:
            `GUARD_FAILED`, or -1 if the input has a value that is not finite.
        """
        return self._kernels.run_program(  # type: ignore[no-any-return]
            (backend.get_thread_count(), 0, 0),
            program=self._address,
            x=x_address,
            out=out_address,
            batch=batch,
        )

    def _add_products(
        self, matrix: Tensor, source: Vector, target: Vector, constant: Tensor | None, count: int
    ) -> int:
        matrix = self._convert(matrix, "matrix", (target.size, source.size))
        return self.add_step(
            "product",
            source=source.offset,
            target=target.offset,
            rows=target.size,
            inner=source.size,
            count=count,
            matrix=matrix.data_ptr(),
            constant=self.store(constant, "constant", (target.size,), is_padded=True),
        )

    def _convert(self, tensor: Tensor, name: str, shape: tuple[int, ...]) -> Tensor:
        """Validate weights, and return them contiguous and in the program's precision."""
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")
        tensor = tensor.detach().to(self.dtype if tensor.is_floating_point() else tensor.dtype)
        self.weight_bytes += tensor.nbytes
        return backend.make_contiguous(tensor)


def compute_real_matrix(
    function: Callable[[Tensor], Tensor], size: int, dtype: torch.dtype
) -> Tensor:
    """Return the matrix by which a real-linear `function` of `[B, size]` maps real parts.

    Raises:
        ProgramSizeError: If the matrix is too large.
    """
    real_size = size * (1 + dtype.is_complex)
    _check_dense_size(real_size * real_size)
    identity = torch.eye(real_size, dtype=dtype.to_real()).view(dtype)
    _check_dense_size(real_size * as_real_parts(function(identity[:1])).numel())
    return as_real_parts(function(identity)).mT


def _check_dense_size(entry_count: int) -> None:
    if entry_count > _MAX_DENSE_ENTRIES:
        raise ProgramSizeError(f"the matrix may have 2^22 entries, got {entry_count}")
