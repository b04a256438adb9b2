"""Drafts from a small model with the same tokenizer.

It samples with the request's own options and seed. So it draws with the same noise as the large model, and
the two choose alike about as often as their distributions overlap.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pagedcl.cache.block_manager import BlockList, BlockManager, Chunk
from pagedcl.cl_kernels.device.watchdog import token_cost
from pagedcl.cl_kernels.launch import Rows
from pagedcl.cl_kernels.sampling import Choices, Sampler, UnreadToken
from pagedcl.engine.drafts.drafter import LONGEST_DRAFT, Drafter, count_right, scored
from pagedcl.engine.request import Drafts, Request
from pagedcl.engine.scheduler import Scheduler
from pagedcl.engine.steps import prepare_step
from pagedcl.errors import ModelError
from pagedcl.loading import Tokenizer
from pagedcl.runtime.decoder import PagedDecoder

_FIRST_ACCEPTANCE = 0.95  # high enough for a try on a processor, where verifying costs most
_FIRST_PATIENCE = 32
# A model's cost is its share of the weights. But launches make a tiny one cost more than that, and one that
# the user has named is tried however large it is.
_LEAST_COST, _MOST_COST = 0.1, 0.3


@dataclass
class _Progress:
    """How far the draft model has read a request, and how well it has guessed."""

    drafted_at: int  # the request's length when it last had a draft
    blocks: BlockList = field(default_factory=BlockList)
    draft: list[int] = field(default_factory=list)  # that is yet to be scored; all but its last have slots
    acceptance: float = _FIRST_ACCEPTANCE
    patience: int = _FIRST_PATIENCE  # tokens without a draft, after which it gets another try


class DraftModel(Drafter):
    """Has a cache of its own, and reads a request only to draft for it. So it costs nothing while idle."""

    def __init__(self, decoder: PagedDecoder, target: PagedDecoder, scheduler: Scheduler) -> None:
        self._decoder, self._scheduler = decoder, scheduler
        num_blocks = scheduler.blocks.pool.num_blocks // scheduler.blocks.groups * len(decoder.windows)
        decoder.resize_cache(num_blocks, 0)
        self.blocks = BlockManager(num_blocks, decoder.block_size, decoder.windows)
        # Models of one family pad their vocabularies differently.
        self._sampler = Sampler(
            decoder.device, min(decoder.vocabulary, target.vocabulary), scheduler.max_sequences
        )
        self._caches_prefixes = scheduler.prefix_caching and decoder.block_size == target.block_size
        self._progress: dict[Request, _Progress] = {}
        self.cost = min(max(decoder.weight_bytes / max(target.weight_bytes, 1), _LEAST_COST), _MOST_COST)
        self.models = [(decoder, self._sampler)]

    def acceptance(self, request: Request) -> float:
        length = len(request.prompt) + len(request.answer)
        progress = self._progress.get(request) or self._progress.setdefault(request, _Progress(length))
        if progress.draft and (actual := request.tokens(progress.drafted_at, length)):
            progress.acceptance = scored(progress.acceptance, progress.draft, actual)
            right = progress.drafted_at + count_right(progress.draft, actual)
            self.blocks.truncate(progress.blocks, min(progress.blocks.length, right, length - 1))
            progress.draft = []
        elif length - progress.drafted_at > progress.patience:
            progress.acceptance, progress.drafted_at = _FIRST_ACCEPTANCE, length
            progress.patience *= 2
        return progress.acceptance if length + LONGEST_DRAFT < self._decoder.context_limit else 0

    def draft(self, lengths: Mapping[Request, int]) -> Drafts:
        """Like the large model's steps, each is enqueued before the tokens of the last are read."""
        for request, progress in self._progress.items():
            if progress.blocks.length and not request.blocks.length:  # it was preempted
                self.blocks.release(progress.blocks)
        logits, requests = self._catch_up(lengths)
        drafts: Drafts = {request: [] for request in requests}
        while logits and requests:
            choices = self._sample(logits, requests, drafts)
            logits, going_on = self._go_on(requests, drafts, lengths)
            for request, token in zip(requests, choices.wait()["token"].tolist(), strict=True):
                drafts[request].append(token)
            requests = going_on
        for request, draft in drafts.items():
            self._progress[request].draft, self._progress[request].drafted_at = draft, request.length
        return drafts

    def forget(self, request: Request) -> None:
        if progress := self._progress.pop(request, None):
            self.blocks.release(progress.blocks)

    def restart(self) -> None:
        self._progress, self.blocks = {}, self.blocks.emptied()

    def _catch_up(self, lengths: Mapping[Request, int]) -> tuple[Rows | None, list[Request]]:
        """One step over the tokens that it has not read. Returns the logits of the requests that it ends."""
        blocks, budget, last_token = self.blocks, self._scheduler.max_tokens, self._decoder.vocabulary - 1
        chunks: dict[Request, Chunk] = {}
        token_ids: list[int] = []
        logit_rows = {}
        for request in lengths:
            progress, cost = self._progress[request], token_cost(request.length)
            if not progress.blocks.length and self._caches_prefixes:
                progress.blocks = blocks.match(
                    request.hashes.digests[: (request.length - 1) // blocks.block_size]
                )
            sequence, unread = progress.blocks, request.length - progress.blocks.length
            if blocks.blocks_kept(sequence, unread) > blocks.pool.num_free or not blocks.room_for(sequence):
                blocks.release(sequence)
            elif budget > 0:
                count = min(unread, blocks.room_for(sequence), -(-budget // cost))
                chunks[request] = chunk = blocks.append(sequence, count)
                token_ids += [min(token, last_token) for token in request.tokens(chunk.start, chunk.end)]
                budget -= count * cost
                if count == unread:
                    logit_rows[request] = len(token_ids) - 1
        if not chunks:
            return None, []
        logits = self._decoder.run(prepare_step(self._decoder, chunks, token_ids, list(logit_rows.values())))
        for request, chunk in chunks.items():
            if self._caches_prefixes:
                blocks.publish(chunk.sequence, request.hashes.digests)
            blocks.release_behind(chunk.sequence)
        return logits, list(logit_rows)

    def _sample(self, logits: Rows, requests: list[Request], drafts: Drafts) -> Choices:
        params = [
            request.sampling_params(len(drafts[request]))._replace(top_count=-1) for request in requests
        ]
        adjustments = {
            row: each
            for row, request in enumerate(requests)
            if (each := request.adjustments(drafts[request]))
        }
        return self._sampler.sample(logits, params, adjustments)

    def _go_on(
        self, requests: list[Request], drafts: Drafts, lengths: Mapping[Request, int]
    ) -> tuple[Rows | None, list[Request]]:
        """One step over the tokens that are being sampled, for the requests that want another after them."""
        chunks: dict[Request, Chunk] = {}
        unread = []
        for row, request in enumerate(requests):
            sequence = self._progress[request].blocks
            if len(drafts[request]) + 1 < lengths[request] and self.blocks.room_for(sequence):
                unread.append(UnreadToken(len(chunks), row))
                chunks[request] = self.blocks.append(sequence, 1)
        if not chunks:
            return None, []
        prepared = prepare_step(self._decoder, chunks, [0] * len(chunks), list(range(len(chunks))))
        self._sampler.feed(prepared.token_ids, unread)
        return self._decoder.run(prepared), list(chunks)


def check_tokenizers(target: Tokenizer | None, draft: Tokenizer | None) -> None:
    """With another's ids, every guess would be wrong. Added tokens may differ, as a base model's often do."""
    if target and draft:
        ours, theirs = (each.codec.get_vocab(with_added_tokens=False) for each in (target, draft))
        if sum(theirs.get(token) == id for token, id in ours.items()) < 0.99 * len(ours):
            raise ModelError("the draft_model must have the same tokenizer as the model, and has another")
