"""The passes, in the order in which they run."""

import dataclasses

import openvino as ov

from pagedcl.transformations.align_causal import AlignCausalMask
from pagedcl.transformations.fusions.attention import FuseAttention
from pagedcl.transformations.fusions.linear import FuseLinear
from pagedcl.transformations.fusions.rms_norm import FuseRMSNorm
from pagedcl.transformations.fusions.rope import FuseRoPE, MergeRoPE
from pagedcl.transformations.fusions.simplify import Simplify
from pagedcl.transformations.graph import run_passes
from pagedcl.transformations.ops import PagedAttention
from pagedcl.transformations.paged_interface import report_paged_layer, stored_context_limit
from pagedcl.transformations.report import Rewrite
from pagedcl.transformations.sdpa_to_paged import SDPAToPagedAttention


def page_attention(model: ov.Model) -> Rewrite:
    """A copy of the model with its attention paged, or else unchanged, and the report that says which."""
    paged = model.clone()
    nodes = paged.get_ordered_ops()
    if layers := [report_paged_layer(node) for node in nodes if isinstance(node, PagedAttention)]:
        return Rewrite(paged, tuple(layers), stored_context_limit(model))
    is_decomposed = any(node.get_type_name() == "Softmax" for node in nodes)
    del nodes  # a node that is replaced must die, or it still counts as a consumer
    rewriting = SDPAToPagedAttention()
    run_passes(paged, *([Simplify(), FuseAttention()] if is_decomposed else []), AlignCausalMask(), rewriting)
    return dataclasses.replace(rewriting.rewrite, model=paged if rewriting.rewrite.paged else model.clone())


def sdpa_to_paged_attention(model: ov.Model) -> ov.Model:
    """A copy of the model with PagedAttention nodes. What cannot be proved stays SDPA: see page_attention."""
    return page_attention(model).model


def fuse(model: ov.Model) -> None:
    """Puts SDPA, Linear, RMSNorm and RoPE in place of their parts. Changes the model."""
    run_passes(
        model,
        Simplify(),
        FuseAttention(),
        AlignCausalMask(),
        FuseLinear(),
        FuseRMSNorm(),
        FuseRoPE(),
        Simplify(),
        MergeRoPE(),
    )
    model.validate_nodes_and_infer_types()
