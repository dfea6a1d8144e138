"""Encoding, and the data folder."""
