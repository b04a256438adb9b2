"""Attention on Intel's GPUs, whose subgroups multiply keys and values as they lie in memory."""
