"""Finds mixtures of experts, and proves which op each one is."""
