"""Validation, array conversion, files and other support code that every package shares."""
