"""Turn files and hub data sets into documents, and split those into training and validation text."""
