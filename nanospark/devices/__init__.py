"""Devices and precision, several ranks, CUDA graphs and XLA."""
