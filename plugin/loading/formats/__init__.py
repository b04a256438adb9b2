"""Reading the files of a model."""
