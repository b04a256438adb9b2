"""Rewrites of ov.Model: attention over a KV state becomes PagedAttention, and small ops are fused."""

from pagedcl.transformations.ops import (
    FORMAT_VERSION,
    Linear,
    PagedAttention,
    RMSNorm,
    RoPE,
    register_ops,
    release,
)
from pagedcl.transformations.report import (
    PADDED_POSITIONS,
    TOKEN_POSITIONS,
    Cache,
    LayerReport,
    Rewrite,
    TokenAxes,
)
from pagedcl.transformations.weights import Weight, constant_value, describe_weight, stored_data

__all__ = [
    "FORMAT_VERSION",
    "PADDED_POSITIONS",
    "TOKEN_POSITIONS",
    "Cache",
    "LayerReport",
    "Linear",
    "PagedAttention",
    "RMSNorm",
    "Rewrite",
    "RoPE",
    "TokenAxes",
    "Weight",
    "constant_value",
    "describe_weight",
    "register_ops",
    "release",
    "stored_data",
]
