"""Recovery of signals from a file of measurements."""

import dataclasses
import math
from pathlib import Path

from pycsx import io
from pycsx._core.arguments import Device, as_tensor, validate_probability
from pycsx._core.warn import emit_warning
from pycsx.models import MethodKind, get_method
from pycsx.pipelines import operators
from pycsx.pipelines.arguments import (
    ProgressCallback,
    ignore_progress,
    require_exactly_one,
    require_if_given,
)
from pycsx.pipelines.batch_recovery import BatchRecovery, SolverOptions
from pycsx.pipelines.batches import BatchWriter, compute_batch_size, iter_batches, make_sidecar_path
from pycsx.pipelines.operators import ArrayOperator, CameraSpec, OperatorSpec


@dataclasses.dataclass
class RecoverResult:
    """What `recover_file` wrote.

    Attributes:
        paths: The files by content: "x", and with intervals "lower" and "upper", or for complex
            signals "center" and "radius".
        shape: The shape of each file's array.
        method: The name of the solver, or the class name of the model.
        signals: The number of signals.
        failure_counts: The number of signals for each of "nan", "diverged", "not_converged",
            "unexplained" and "flagged".
        notes: Remarks on how the input was interpreted and the output was stored.
    """

    paths: dict[str, Path]
    shape: tuple[int, ...]
    method: str
    signals: int
    failure_counts: dict[str, int]
    notes: list[str]


def recover_file(
    measurements: Path,
    output: Path,
    operator: OperatorSpec,
    *,
    real: bool = False,
    camera: CameraSpec | None = None,
    method: str | None = None,
    options: SolverOptions | None = None,
    intervals: float | None = None,
    rate: float | None = None,
    columns: bool | None = None,
    device: Device = "cpu",
    on_progress: ProgressCallback = ignore_progress,
) -> RecoverResult:
    """Recover signals with a solver, or with the model in `operator`. Failures emit one warning.

    Args:
        measurements: A file of measurements `[..., m]`.
        output: The file for the signals `[..., *signal_shape]`.
        operator: The measurement operator. With `camera.hadamard`, only its `shape` and `order`.
        real: Whether Fourier measurements are of real signals.
        camera: The settings of a single-pixel camera.
        method: The name of a registered solver. Default: "tv" for images, unless `options` has
            more than `tol` and `max_iter`, and otherwise "lasso".
        options: The solver's options.
        intervals: The level of intervals to write next to `output`.
        rate: The sampling rate in Hz to store in the output.
        columns: Whether signals are the file's columns, if the shapes are ambiguous.
        device: The device to compute on.
        on_progress: Called with the fraction of the job that each batch completes.

    Returns:
        The files written and the failure counts.

    Raises:
        ValueError: If the arguments conflict, the shapes do not match, or every signal failed.
    """
    camera_spec, options = camera or CameraSpec(), options or SolverOptions()
    shape, order = operator.shape, operator.order
    _check_arguments(operator, real, camera_spec, method, options)
    solver = None if method is None else get_method(method, MethodKind.SOLVER)
    paths = {"x": output}
    if intervals is not None:
        validate_probability(intervals, "`intervals`")
        paths |= {n: make_sidecar_path(output, n) for n in ("lower", "upper", "center", "radius")}
    operator_file = operator.matrix or operator.mask or operator.model or camera_spec.indices
    for path in paths.values():
        io.check_output(path, measurements, operator_file, options.weights, options.groups)

    data, single_pixel, model, notes = io.read(measurements), None, None, []
    if operator.matrix is not None:
        matrix = io.read(operator.matrix)
        A = operators.make_array_operator(matrix, shape, order, device)
        if len(A.signal_shape) > 1 or camera_spec.dark is not None:
            from pycsx.pipelines.cameras import detect_camera

            single_pixel = detect_camera(A.operator, matrix.ndim == 3, camera_spec.dark)
        if matrix.either_way and matrix.ndim == len(A.signal_shape) and order == "C":
            notes.append("pixels were taken row by row; for MATLAB's x(:), pass `order=F`")
    elif operator.model is not None:
        model = operators.load_recovery_model(operator.model, shape, device)
        A = ArrayOperator(model.A, device)
    elif operator.transform is not None and operator.mask is not None:
        mask = operators.read_mask(operator.mask, shape, order)
        subsampled = operators.make_subsampled_operator(operator.transform, mask, order, real)
        A = ArrayOperator(subsampled, device)
    elif shape is not None:
        from pycsx.pipelines.cameras import detect_reading_columns, make_hadamard_camera

        if columns is None and camera_spec.indices is None:
            columns = detect_reading_columns(camera_spec, shape, data)
        single_pixel = make_hadamard_camera(camera_spec, shape, order, data, columns)
        A = ArrayOperator(single_pixel.A, device)
    require_if_given(
        single_pixel, "real patterns, from `matrix` or `hadamard`", dark=camera_spec.dark
    )
    measurement_count = single_pixel.readings if single_pixel else A.shape[0]
    data = _orient_measurements(data, (measurement_count, A.shape[1]), columns, operator_file)
    arguments = options.read_arguments(A.signal_shape, order)
    if solver is None:
        prefers_tv = len(A.signal_shape) > 1 and arguments.keys() <= {"tol", "max_iter"}
        solver = get_method("tv" if prefers_tv else "lasso", MethodKind.SOLVER)
    if single_pixel:
        from pycsx.pipelines.cameras import scale_arguments

        A, notes = ArrayOperator(single_pixel.A, device), [single_pixel.summary, *notes]
        arguments = scale_arguments(single_pixel, arguments)

    has_many_batches = data.size > compute_batch_size(A) * measurement_count
    recovery = BatchRecovery(model or solver, A, arguments, intervals, has_many_batches)
    counts = recovery.failure_counts
    with BatchWriter(data, 1, rate) as writer:
        for y in iter_batches(data, 1, A, on_progress):
            if single_pixel:
                y = single_pixel.prepare(as_tensor(y, data.source).to(device)).numpy(force=True)
            for name, values in recovery(y).items():
                if shape and shape != A.signal_shape:  # the model's signals are flat
                    values = operators.unflatten_images(values.reshape(len(y), -1), shape, order)
                writer.append(paths[name], values)
        if counts["nan"] + counts["diverged"] == recovery.signal_count:
            raise ValueError(f"{measurements}: nothing was recovered: {recovery.format_failures()}")
    if failures := recovery.format_failures():
        emit_warning(UserWarning(failures))
    return RecoverResult(
        paths={name: path for name, path in paths.items() if path in writer.appenders},
        shape=writer.stored_shape,
        method=solver.name if model is None else type(model).__name__,
        signals=recovery.signal_count,
        failure_counts=counts,
        notes=list(filter(None, [*notes, writer.appenders[output].note])),
    )


def _check_arguments(
    operator: OperatorSpec,
    real: bool,
    camera: CameraSpec,
    method: str | None,
    options: SolverOptions,
) -> None:
    transform, hadamard, model = operator.transform, camera.hadamard, operator.model
    require_exactly_one(matrix=operator.matrix, transform=transform, hadamard=hadamard, model=model)
    require_if_given(operator.mask, "`mask`", transform=transform)
    require_if_given(transform, "`transform`", mask=operator.mask)
    require_if_given(transform == "fourier", "`transform=fourier`", real=real)
    require_if_given(operator.shape, "`shape`", hadamard=hadamard)
    require_if_given(hadamard, "`hadamard`", ordering=camera.ordering, indices=camera.indices)
    require_if_given(camera.indices, "`indices`", first_index=camera.first_index)
    require_if_given(not model, "a solver, not `model`", method=method, **vars(options))
    if not math.isfinite(camera.dark or 0):
        raise ValueError(f"`dark` must be finite, got {camera.dark}")


def _orient_measurements(
    data: io.Data, operator_shape: tuple[int, int], columns: bool | None, operator_file: Path | None
) -> io.Data:
    m, n = operator_shape
    if (oriented := data.signals(m, columns)).shape[-1:] != (m,):
        hint = "; is the matrix transposed?" if n in data.shape else ""
        raise ValueError(
            f"{data.source}: its shape {data.shape} does not fit {operator_file or 'the patterns'}"
            f", which makes {m} measurements of {n} values: shape {operator_shape}{hint}"
        )
    return oriented
