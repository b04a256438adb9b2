"""Which tokens each step computes. Requests are served oldest first, and the youngest gives way."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from pagedcl.cache.block_manager import BlockList, BlockManager
from pagedcl.engine.request import Request


class Chunk(NamedTuple):
    """The tokens of a request from `start` to `end`, which have their slots."""

    request: Request
    start: int
    end: int


@dataclass
class Scheduler:
    blocks: BlockManager
    max_tokens: int  # in one step
    max_sequences: int
    window: int  # that no layer sees beyond; 0 if there is none
    prefix_caching: bool
    running: list[Request] = field(default_factory=list)
    waiting: deque[Request] = field(default_factory=deque)
    preemptions: int = 0

    @property
    def capacity(self) -> float:
        """The most tokens that one sequence can put through the cache."""
        slots = self.blocks.num_blocks * self.blocks.block_size
        return float("inf") if 0 < self.window <= slots - self.blocks.block_size + 1 else slots

    def schedule(self) -> tuple[list[Chunk], list[tuple[int, int]]]:
        """The next step's chunks, and the (source, target) blocks to copy, in order, before it."""
        chunks: list[Chunk] = []
        copies: list[tuple[int, int]] = []
        budget, preemptions, index = self.max_tokens, self.preemptions, 0
        while budget and len(chunks) < self.max_sequences:
            if index == len(self.running) and (self.preemptions > preemptions or not self._admit()):
                break
            request = self.running[index]
            self._split(request)
            if request.ready and not self.blocks.room_for(request.blocks):
                self._preempt(self.running.pop())
                continue
            if count := min(request.ready, budget, self.blocks.room_for(request.blocks)):
                copies += self.blocks.append(request.blocks, count)
                chunks.append(Chunk(request, request.blocks.length - count, request.blocks.length))
                budget -= count
            index += 1
        return chunks, copies

    def computed(self, request: Request) -> None:
        """A step that fills the request's slots is enqueued, so later steps can share or reuse its blocks."""
        if self.prefix_caching:
            self.blocks.publish(request.blocks, request.tokens)
        if self.window:
            self.blocks.release_behind(request.blocks, self.window)

    def add_fork(self, parent: Request, child: Request) -> None:
        if parent in self.running:
            child.blocks = self.blocks.fork(parent.blocks)
            self.running.insert(self.running.index(parent) + 1, child)
        else:
            self.waiting.append(child)

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.running.remove(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        self.blocks.release(request.blocks)
        if followers := [each for each in request.followers if not each.finished]:
            followers[0].followers = followers[1:]
            self.waiting.appendleft(followers[0])
        request.followers = []

    def restart(self, requests: list[Request]) -> None:
        """Trust nothing in the cache: these requests, with any followers, start again from their tokens."""
        for request in requests:
            request.blocks, request.followers, request.unread_row = BlockList(), [], None
        self.blocks = BlockManager(self.blocks.num_blocks, self.blocks.block_size)
        self.running, self.waiting = [], deque(requests)

    def _admit(self) -> bool:
        if not self.waiting:
            return False
        request = self.waiting[0]
        if self.prefix_caching:
            request.blocks = self.blocks.match(request.tokens[:-1], request.options.cache_salt)
            self.computed(request)
        # Leave each running request a block to grow into, or this one would soon be preempted.
        needed = self.blocks.blocks_needed(request.blocks, min(request.ready, self.window or request.ready))
        if self.running and needed + len(self.running) > self.blocks.num_free:
            self.blocks.release(request.blocks)
            return False
        if not request.completion.token_ids:
            request.completion.cached_tokens = request.blocks.length
        self.running.append(self.waiting.popleft())
        return True

    def _split(self, request: Request) -> None:
        """Start the other samples of a prompt once its blocks are there to share."""
        if request.followers and not request.ready:
            for follower in reversed(request.followers):
                if not follower.finished:
                    follower.completion.cached_tokens = request.completion.cached_tokens
                    self.add_fork(request, follower)
            request.followers = []

    def _preempt(self, request: Request) -> None:
        self.blocks.release(request.blocks)
        self.waiting.appendleft(request)
        self.preemptions += 1
