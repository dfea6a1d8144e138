"""Files or a hub data set to documents."""
