"""Choosing tokens on the device."""

from pagedcl.cl_kernels.sampling.sampler import MAX_TOP, Choices, Sampler, SamplingParams, UnreadToken

__all__ = ["MAX_TOP", "Choices", "Sampler", "SamplingParams", "UnreadToken"]
