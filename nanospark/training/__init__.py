"""What surrounds the loop: checkpoints, logs and estimates."""
