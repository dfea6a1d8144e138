"""Encoding, and the data folder."""

from common.moved import keep_old_names

keep_old_names(__name__)
