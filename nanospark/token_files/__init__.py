"""The data folder: encode documents, write and check the .bin files, and report on them."""
