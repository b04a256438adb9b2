"""Rewrites of ov.Model: attention over a KV state becomes PagedAttention, and small ops are fused."""

from pagedcl.transformations.evaluate import constant_value, stored_data
from pagedcl.transformations.lifetime import release
from pagedcl.transformations.logit_rows import LOGIT_ROWS, select_logit_rows
from pagedcl.transformations.ops import (
    FORMAT_VERSION,
    CausalConv,
    GatedDeltaRule,
    Linear,
    PagedAttention,
    RecurrentOp,
    RMSNorm,
    RoPE,
    SelectiveScan,
    register_ops,
)
from pagedcl.transformations.pipeline import fuse, page_attention, sdpa_to_paged_attention
from pagedcl.transformations.report import (
    FURTHEST_POSITIONS,
    LEADING_MASK,
    PADDED_POSITIONS,
    STATE_SLOTS,
    TOKEN_POSITIONS,
    Cache,
    LayerReport,
    Rewrite,
    StateReport,
    TokenAxes,
)
from pagedcl.transformations.weights import describe_weight

__all__ = [
    "FORMAT_VERSION",
    "FURTHEST_POSITIONS",
    "LEADING_MASK",
    "LOGIT_ROWS",
    "PADDED_POSITIONS",
    "STATE_SLOTS",
    "TOKEN_POSITIONS",
    "Cache",
    "CausalConv",
    "GatedDeltaRule",
    "LayerReport",
    "Linear",
    "PagedAttention",
    "RMSNorm",
    "RecurrentOp",
    "Rewrite",
    "RoPE",
    "SelectiveScan",
    "StateReport",
    "TokenAxes",
    "constant_value",
    "describe_weight",
    "fuse",
    "page_attention",
    "register_ops",
    "release",
    "sdpa_to_paged_attention",
    "select_logit_rows",
    "stored_data",
]
