"""Intervals that are calibrated on signals whose true values are known."""
