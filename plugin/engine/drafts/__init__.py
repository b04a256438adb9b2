"""Speculation: guessing a request's next tokens, so that one step can verify several.

A token is a function of its logits, the seed and its place in the answer (sampling/sample.cl). So the step
samples after each token of a draft just as plain steps would, and keeps going while it chose what the draft
had. The tokens are those of plain decoding, greedy or sampled. A draft decides only how many a step gives.
"""

from pagedcl.engine.drafts.costs import StepCosts
from pagedcl.engine.drafts.drafter import Drafter
from pagedcl.engine.drafts.lookup import PromptLookup
from pagedcl.engine.drafts.model import DraftModel, check_tokenizers
from pagedcl.engine.drafts.speculator import Speculator, most_rows

__all__ = [
    "DraftModel",
    "Drafter",
    "PromptLookup",
    "Speculator",
    "StepCosts",
    "check_tokenizers",
    "most_rows",
]
