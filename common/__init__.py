"""Errors, flags and safe files."""

from . import moved  # noqa: F401 (it starts the hook for old names)
