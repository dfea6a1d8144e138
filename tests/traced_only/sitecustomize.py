"""On a test's PYTHONPATH: torch.compile traces forward and backward, but builds no kernels."""

import functools

import torch

torch.compile = functools.partial(torch.compile, backend="aot_eager")
