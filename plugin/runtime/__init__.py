"""Running lowered models: their buffers, their bound launches, and the steps of a paged decoder."""
