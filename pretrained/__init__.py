"""Model folders and GGUF files, read and written."""

from common.moved import keep_old_names

keep_old_names(__name__)
