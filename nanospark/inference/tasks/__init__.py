"""Evaluation tasks: loading them, and scoring a model on them."""
