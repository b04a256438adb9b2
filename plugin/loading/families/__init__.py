"""Building the graph of a model from its config and its weights."""
