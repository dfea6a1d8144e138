"""Devices and ranks, and the fast kernels, each beside the plain lines that it must equal."""

from common.moved import keep_old_names

keep_old_names(__name__)
