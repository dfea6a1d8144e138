"""What surrounds the loop: checkpoints, logs and estimates."""

from common.moved import keep_old_names

keep_old_names(__name__)
