"""Principal component analysis as a codec."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from pycsx._core.arguments import ArrayT, as_tensor, flatten_batch, match_array_type
from pycsx._core.dask_arrays import is_dask, map_chunks
from pycsx._core.precision import use_full_precision
from pycsx.models.codecs.base import CodecModel, cast_input
from pycsx.models.layers.statistics import compute_covariance
from pycsx.ops.matmul import matmul


class PCA(CodecModel):
    """The best linear codec: it measures along the principal axes of the training signals.

    It computes in the precision of its input. Every `fit` replaces the axes.

    Args:
        length: The number of samples of a signal, or the shape of a gray or color patch.
        measurements: The number of principal axes.

    Raises:
        ValueError: If `measurements` exceeds the signal's size.

    Examples:
        >>> import pycsx
        >>> x = torch.randn(200, 3) @ torch.randn(3, 40)
        >>> codec = PCA(length=40, measurements=3)
        >>> _ = pycsx.fit(codec, x)
        >>> torch.allclose(codec.decode(codec.encode(x)), x, atol=1e-4)
        True
    """

    accepts_any_precision = True
    max_program_batch: ClassVar[float] = 16
    max_guarded_bytes = 1 << 19

    mean: Tensor
    axes: Tensor

    def __init__(self, length: int | Sequence[int] = 512, measurements: int = 64) -> None:
        super().__init__(length, measurements)
        self.register_buffer("mean", torch.zeros(self.length))
        self.register_buffer("axes", torch.zeros(self.measurements, self.length))
        if not self.axes.is_meta:
            self.axes.fill_diagonal_(1)

    def matrix(self) -> Tensor:
        """Return the `[measurements, length]` matrix for which `encode(x) = x @ matrix().T`."""
        return self.axes.clone()

    def forward(self, x: ArrayT) -> ArrayT:
        return self._map_signals("forward", x, "x", self.shape, None)

    def encode(self, x: ArrayT) -> ArrayT:
        return self._map_signals("encode", x, "x", self.shape, (self.measurements,))

    def decode(self, y: ArrayT, length: int | None = None) -> ArrayT:
        if length not in (None, self.length):
            raise ValueError(f"length must be the model's, {self.length}, got {length}")
        return self._map_signals("decode", y, "y", (self.measurements,), self.shape)

    def measure(self, x: Tensor) -> Tensor:
        """Encode a flat batch, without validation.

        Args:
            x: Signals `[B, length]`.

        Returns:
            Measurements `[B, measurements]`.
        """
        return matmul(x, self.axes.to(x.dtype).mT)

    def recover(self, y: Tensor) -> Tensor:
        """Decode a flat batch, without validation.

        Args:
            y: Measurements `[B, measurements]`.

        Returns:
            Signals `[B, length]`.
        """
        axes, mean = self.axes.to(y.dtype), self.mean.to(y.dtype)
        return matmul(y - axes @ mean, axes).add_(mean)

    def run_method(self, method: str, batch: Tensor) -> Tensor:
        # Runs "forward", "encode" or "decode" on a flat batch, without validation or a program.
        y = batch if method == "decode" else self.measure(batch)
        return y if method == "encode" else self.recover(y)

    def batch_signals(self, x: Tensor) -> Tensor:
        return flatten_batch(x, self.shape, "x")[0]

    def initialize_from_data(self, x: Tensor, y: Tensor) -> None:
        self._fit_axes(x)

    def _fit_axes(self, x: Tensor) -> Tensor:
        """Set the mean and the principal axes. Return all the variances, largest first."""
        if len(x) <= self.measurements:
            raise ValueError(
                f"x must hold more training signals than the {self.measurements} measurements, "
                f"got {len(x)}"
            )
        mean, covariance = compute_covariance(x)
        variances, axes = torch.linalg.eigh(covariance)
        self.mean.copy_(mean)
        self.axes.copy_(axes.flip(1).mT[: self.measurements])
        return variances.flip(0).clamp_min(0)  # type: ignore[no-any-return]

    @use_full_precision
    def _map_signals(
        self,
        method: str,
        values: ArrayT,
        name: str,
        input_shape: tuple[int, ...],
        output_shape: tuple[int, ...] | None,
    ) -> ArrayT:
        """Validate `values` and run `method`. With no `output_shape`, the shape is kept."""
        cache, call = self._program_cache, (method, None)
        if (result := cache.repeat_call(self, call, values)) is not None:
            return result  # type: ignore[no-any-return]
        if (
            len(input_shape) > 1
            and self.length not in input_shape
            and getattr(values, "shape", ())[-1:] == (self.length,)
        ):
            input_shape = (self.length,)  # flattened patches
        if type(values) is not Tensor and is_dask(values):
            return map_chunks(  # type: ignore[no-any-return]
                lambda chunk: self._map_signals(method, chunk, name, input_shape, output_shape),
                values,
                len(input_shape),
            )
        if self.has_unused_autograd(values):
            with torch.no_grad():
                return self._map_signals(method, values, name, input_shape, output_shape)
        tensor = cast_input(as_tensor(values, name), name, self._get_tensor("mean"))
        if tensor.dim() == 2 and tensor.shape[1:] == input_shape and len(output_shape or ()) < 2:
            batch, shape = tensor, None
        else:
            batch, batch_shape = flatten_batch(tensor, input_shape, name)
            shape = tensor.shape if output_shape is None else batch_shape + output_shape
        result, _ = cache.run(self, method, batch) or (self.run_method(method, batch), 0)
        result = result if shape is None else result.reshape(shape)
        cache.record_call(call, values, batch, result)
        return match_array_type(values, result)
