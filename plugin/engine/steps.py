"""Describing the chunks of some requests to a decoder."""

from collections.abc import Mapping

from pagedcl.cache.block_manager import Chunk
from pagedcl.engine.request import Request
from pagedcl.runtime.decoder import PagedDecoder
from pagedcl.runtime.paged_runner import Binding
from pagedcl.runtime.step import StepInputs
from pagedcl.transformations.report import FURTHEST_POSITIONS


def prepare_step(
    decoder: PagedDecoder, chunks: Mapping[Request, Chunk], token_ids: list[int], logit_rows: list[int]
) -> Binding:
    tokens = {"input_ids": token_ids}
    if decoder.position_switch:  # as if the prompt were read at once, and then a token at a time
        tokens[FURTHEST_POSITIONS] = [
            max(position, len(request.prompt) - 1)
            for request, chunk in chunks.items()
            for position in range(chunk.start, chunk.end)
        ]
    return decoder.prepare(StepInputs.of(chunks.values(), len(decoder.windows), tokens, logit_rows))
