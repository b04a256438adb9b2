"""Which tokens each step computes. Requests are served oldest first, and the youngest gives way."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field

from pagedcl.cache.block_manager import BlockList, BlockManager, Chunk
from pagedcl.cl_kernels.device.watchdog import token_cost
from pagedcl.engine.request import Drafts, Request


@dataclass
class Scheduler:
    blocks: BlockManager
    max_tokens: int  # in one step
    max_cost: int  # the same, for the device's watchdog: a token far into its sequence counts for several
    max_sequences: int
    max_rows: int  # of logits: one for each sequence, and one for each drafted or scored token
    prefix_caching: bool
    running: list[Request] = field(default_factory=list)
    waiting: OrderedDict[Request, None] = field(default_factory=OrderedDict)  # a queue that any can leave
    preemptions: int = 0

    def schedule(self) -> dict[Request, Chunk]:
        """The next step's tokens."""
        chunks: dict[Request, Chunk] = {}
        budget, cost_budget, preemptions, index = self.max_tokens, self.max_cost, self.preemptions, 0
        rows = self.max_rows
        while budget and rows and cost_budget > 0 and len(chunks) < self.max_sequences:
            if index == len(self.running) and (self.preemptions > preemptions or not self._admit()):
                break
            request = self.running[index]
            if request.followers:
                self._start_followers(request)
            ready, cost = request.ready, token_cost(request.blocks.length)
            if ready == 1 and (chunk := self.blocks.append_in_place(request.blocks)):  # as most decodes can
                chunks[request] = chunk
                budget, cost_budget, rows, index = budget - 1, cost_budget - cost, rows - 1, index + 1
                continue
            room = self.blocks.room_for(request.blocks)
            # A fork that lacks a state slot waits for one of the older requests to end.
            if ready and not room and not (chunks and self.blocks.lacks_slot(request.blocks)):
                self._preempt(self.running.pop())
                continue
            is_scored = request.first_unscored is not None
            if count := min(ready, room, budget, -(-cost_budget // cost), rows if is_scored else ready):
                rows -= count if is_scored else 1
                chunks[request] = self.blocks.append(request.blocks, count)
                budget, cost_budget = budget - count, cost_budget - count * cost
            index += 1
        return chunks

    def add_drafts(self, chunks: dict[Request, Chunk], drafts: Drafts) -> Drafts:
        """Lengthen these chunks by as much of their drafts as there is room for, and return that much."""
        counts = [(chunk.end - chunk.start, token_cost(chunk.start)) for chunk in chunks.values()]
        budget = min(self.max_tokens - sum(count for count, _ in counts), self.max_rows - len(chunks))
        cost_budget, taken = self.max_cost - sum(count * cost for count, cost in counts), {}
        for request, draft in drafts.items():
            chunk, cost = chunks[request], token_cost(request.length)
            count = min(len(draft), self.blocks.room_for(request.blocks), budget, cost_budget // cost)
            if count > 0:  # its last block is its own by now, so this needs no copy
                chunks[request] = chunk._replace(end=self.blocks.append(request.blocks, count).end)
                taken[request] = draft[:count]
                budget, cost_budget = budget - count, cost_budget - count * cost
        return taken

    def verified(self, request: Request) -> None:
        """In place of `computed`, once the tokens are read. The rest of its draft gives its slots back."""
        self.blocks.truncate(request.blocks, request.length - 1)
        self.computed(request)

    def computed(self, request: Request) -> None:
        """A step that fills the request's slots is enqueued, so later steps can share or reuse its blocks."""
        if self.prefix_caching:
            self.blocks.publish(request.blocks, request.hashes.digests)
        self.blocks.release_behind(request.blocks)

    def add(self, samples: list[Request]) -> None:
        """Queue the samples of one prompt, which only the first of them reads."""
        samples[0].followers = deque(samples[1:])
        self.waiting[samples[0]] = None

    def add_fork(self, parent: Request, child: Request) -> None:
        if parent in self.running:
            child.blocks = self.blocks.fork(parent.blocks)
            self.running.insert(self.running.index(parent) + 1, child)
        else:
            self.add([child])

    def remove(self, request: Request) -> None:
        if request in self.waiting:
            del self.waiting[request]
        elif request in self.running:
            self.running.remove(request)
        self.blocks.release(request.blocks)
        followers, request.followers = request.followers, deque()
        while followers:
            if not (successor := followers.popleft()).finished:
                successor.followers = followers
                self._wait_in_front(successor)
                break

    def restart(self, requests: list[Request]) -> None:
        """Trust nothing in the cache: these requests, with any followers, start again from their tokens."""
        for request in requests:
            request.blocks, request.followers, request.unread_row = BlockList(), deque(), None
        self.blocks = self.blocks.emptied()
        self.running, self.waiting = [], OrderedDict.fromkeys(requests)

    def _admit(self) -> bool:
        if not self.waiting:
            return False
        request, blocks = next(iter(self.waiting)), self.blocks
        if self.prefix_caching:  # tokens whose logits are needed must be computed
            known = len(request.prompt) + len(request.answer)
            first_needed = known - 1 if request.first_unscored is None else request.first_unscored
            digests = request.hashes.digests[: first_needed // blocks.block_size]
            request.blocks = blocks.match(digests, len(request.prompt))
        # Leave each running request room to grow into, or this one would soon be preempted.
        needed = blocks.blocks_kept(request.blocks, request.ready) + blocks.groups * len(self.running)
        if self.running and (needed > blocks.pool.num_free or not blocks.room_for(request.blocks)):
            blocks.release(request.blocks)
            return False
        if not request.answer:
            request.completion.cached_tokens = request.blocks.length
        del self.waiting[request]
        self.running.append(request)
        return True

    def _start_followers(self, request: Request) -> None:
        """Start the other samples of a prompt once its blocks are there to share."""
        if not request.ready:
            for follower in reversed(request.followers):
                if not follower.finished:
                    follower.completion.cached_tokens = request.completion.cached_tokens
                    self.add_fork(request, follower)
            request.followers = deque()

    def _preempt(self, request: Request) -> None:
        self.blocks.release(request.blocks)
        self._wait_in_front(request)
        self.preemptions += 1

    def _wait_in_front(self, request: Request) -> None:
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)
