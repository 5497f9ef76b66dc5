"""Intervals around a debiased estimate. They need no known signals."""
