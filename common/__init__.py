"""Errors, flags and safe files."""

from common import moved  # noqa: F401 (it starts the hook for old names)
