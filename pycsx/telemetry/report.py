"""Error and size statistics of an encoded recording."""

import dataclasses

import numpy as np

from pycsx._core.arguments import NumPyArray
from pycsx._core.warn import CountedWarning
from pycsx.telemetry.units import FLOOR_RATIO, MIN_SCALE_IN_FLOORS


class GapWarning(CountedWarning):
    """Samples were invalid, lost or damaged, and are NaN or absent in the decoded recording.

    Attributes:
        count: The number of samples that became NaN.
    """


@dataclasses.dataclass
class Report:
    """Statistics over the frames of all leads. An error is a PRD in percent, mean removed.

    Attributes:
        samples: The number of samples.
        bytes: The encoded size.
        frames: The number of frames with at least one sample that is not missing.
        corrected_frames: The number of frames that `max_error` gave wavelet coefficients.
        flat_frames: The number of frames whose error is relative to the floor.
        mean_error: The mean frame error.
        worst_error: The largest frame error.
        worst_lead: The lead index of the frame with the largest error.
        worst_start: The index of that frame's first sample.
        invalid_samples: The number of infinite or out-of-range samples, stored as missing.
    """

    samples: int = 0
    bytes: int = 0
    frames: int = 0
    corrected_frames: int = 0
    flat_frames: int = 0
    mean_error: float = 0.0
    worst_error: float = 0.0
    worst_lead: int = 0
    worst_start: int = 0
    invalid_samples: int = 0

    def add(self, errors: NumPyArray, start: int, frame: int, first_lead: int = 0) -> None:
        """Include frame errors in the statistics.

        Args:
            errors: Errors of shape `[leads, frames]`; NaN for a frame without samples.
            start: The index of the first frame's first sample.
            frame: The number of samples in a frame.
            first_lead: The lead index of `errors[0]`.
        """
        is_valid = errors >= 0
        errors, count = np.where(is_valid, errors, 0), int(np.count_nonzero(is_valid))
        lead, frame_index = divmod(int(errors.argmax()), errors.shape[1])
        worst = errors.item(lead, frame_index), first_lead + lead, start + frame_index * frame
        self.add_summary(count, float(errors.sum()), *worst)

    def add_summary(
        self, count: int, error_sum: float, worst_error: float, worst_lead: int, worst_start: int
    ) -> None:
        """Include frames whose errors are already summarized.

        Args:
            count: The number of frames.
            error_sum: The sum of their errors.
            worst_error: The largest of their errors.
            worst_lead: The lead index of the frame with that error.
            worst_start: The index of that frame's first sample.
        """
        self.frames += count
        self.mean_error += (error_sum - count * self.mean_error) / max(self.frames, 1)
        if worst_error > self.worst_error:
            self.worst_error = worst_error
            self.worst_lead, self.worst_start = worst_lead, worst_start

    def add_signals(self, x: NumPyArray, decoded: NumPyArray, floor: float) -> None:
        """Include a batch of signals, each as a lead of one frame.

        Args:
            x: Signals of shape `[B, N]`.
            decoded: Their reconstructions, of the same shape.
            floor: The error floor. If it is 0, or above a quarter of the median standard
                deviation of `x`, which indicates other units, 5% of that median is used.
        """
        centered = np.subtract(x, x.mean(axis=1, keepdims=True, dtype=float))
        deviation, error = (
            np.sqrt(np.einsum("ij,ij->i", values, values) / x.shape[1])
            for values in (centered, np.subtract(x, decoded, dtype=float))
        )
        if (is_varying := (x != x[:, :1]).any(axis=1) & np.isfinite(deviation)).any():
            median = float(np.median(deviation[is_varying]))
            floor = floor if 0 < floor <= median / MIN_SCALE_IN_FLOORS else FLOOR_RATIO * median
        reference = np.maximum(deviation, floor or 1)
        self.samples += x.size
        self.flat_frames += int(np.count_nonzero(deviation < reference))
        self.add(100 * (error / reference)[:, None], 0, 0, self.frames)

    def __str__(self) -> str:
        lines = [
            f"{self.samples:,} samples in {self.bytes:,} bytes, "
            f"{8 * self.bytes / max(self.samples, 1):.2f} bits each",
            f"Frame error (PRD): mean {self.mean_error:.2f}%, worst {self.worst_error:.2f}% "
            f"(lead {self.worst_lead}, from sample {self.worst_start:,})",
        ]
        if self.corrected_frames:
            lines.append(f"{self.corrected_frames:,} of {self.frames:,} frames needed a residual")
        if self.flat_frames:
            lines.append(f"{self.flat_frames:,} of {self.frames:,} frames are under the floor")
        if self.invalid_samples:
            lines.append(f"{self.invalid_samples:,} infinite or out-of-range samples are missing")
        return "\n".join(lines)
