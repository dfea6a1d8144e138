"""Using a model: decoding, talking, measuring its loss and scoring tasks."""
