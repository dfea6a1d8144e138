"""Read documents from files or a hub data set, and train tokenizers on them."""
