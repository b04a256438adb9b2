"""Passes that put fused ops in place of the small ones that exporters write. They suit any model."""
