"""The passes, in the order in which they run."""

import dataclasses

import openvino as ov

from pagedcl.transformations.adopt_paged import PAGED_TYPES, AdoptPagedAttention
from pagedcl.transformations.align_causal import AlignCausalMask
from pagedcl.transformations.experts.fuse import FuseExperts
from pagedcl.transformations.fusions.attention import FuseAttention
from pagedcl.transformations.fusions.linear import FuseLinear
from pagedcl.transformations.fusions.rms_norm import FuseRMSNorm
from pagedcl.transformations.fusions.rope import FuseRoPE
from pagedcl.transformations.fusions.simplify import Simplify
from pagedcl.transformations.graph import require_model, run_passes
from pagedcl.transformations.lifetime import own_ops
from pagedcl.transformations.paged_interface import report_paged_model
from pagedcl.transformations.report import Rewrite
from pagedcl.transformations.sdpa_to_paged import SDPAToPagedAttention
from pagedcl.transformations.sink_transposes import SinkTransposes
from pagedcl.transformations.table_lookups import SliceToLookup


def page_attention(model: ov.Model, *, padded_batches: bool = False) -> Rewrite:
    """A copy of the model with its attention paged, or else unchanged, and the report that says which.

    With `padded_batches`, the paged model takes LEADING_MASK if the original's results depend on that.
    """
    require_model(model)
    paged = model.clone()
    kinds = {node.get_type_name() for node in paged.get_ops()}
    if kinds.intersection(PAGED_TYPES):
        run_passes(paged, AdoptPagedAttention())
        return report_paged_model(paged)
    if "Softmax" in kinds:
        run_passes(paged, Simplify(), FuseAttention(for_paging=True))
    rewriting = SDPAToPagedAttention(padded_batches)
    run_passes(paged, AlignCausalMask(), SliceToLookup(), rewriting)
    return dataclasses.replace(
        rewriting.rewrite, model=paged if rewriting.rewrite.paged else own_ops(model.clone())
    )


def sdpa_to_paged_attention(model: ov.Model) -> ov.Model:
    """A copy of the model with PagedAttention nodes. What cannot be proved stays SDPA: see page_attention."""
    return page_attention(model).model


def fuse(model: ov.Model) -> None:
    """Puts Experts, SDPA, Linear, RMSNorm and RoPE in place of their parts. Changes the model."""
    require_model(model)
    run_passes(
        model,
        FuseExperts(),
        Simplify(),
        SinkTransposes(),
        Simplify(),
        FuseAttention(),
        AlignCausalMask(),
        FuseLinear(),
        FuseRMSNorm(),
        FuseRoPE(),
        Simplify(),
    )
    model.validate_nodes_and_infer_types()
