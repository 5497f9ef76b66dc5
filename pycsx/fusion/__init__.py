"""Fused kernels for the convolutions of an existing network."""

from pycsx.fusion.acceleration import accelerate, format_report, undo_acceleration

__all__ = ["accelerate", "format_report", "undo_acceleration"]
