"""Checking and tuning the kernels on the device at hand: float64 references, cases, and the search."""
