"""Devices and ranks, and the fast kernels, each beside the plain lines that it must equal."""
