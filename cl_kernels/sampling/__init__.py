"""Choosing tokens on the device."""

from pagedcl.cl_kernels.sampling.sampler import MAX_TOP, Choices, Sampler, UnreadToken
from pagedcl.cl_kernels.sampling.tables import Adjustments, SamplingParams, bias_table

__all__ = ["MAX_TOP", "Adjustments", "Choices", "Sampler", "SamplingParams", "UnreadToken", "bias_table"]
