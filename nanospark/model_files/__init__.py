"""Model folders and GGUF files, read and written."""
