"""Errors, flags and safe files."""
