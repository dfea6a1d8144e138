"""Score a model on a corpus and on zero-shot tasks."""
