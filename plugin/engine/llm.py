"""`pagedcl.LLM`: text generation with continuous batching."""

import copy
import gc
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from pagedcl.cache.block_manager import BlockManager
from pagedcl.cache.prefixes import PrefixHashes
from pagedcl.cache.state_manager import StateManager
from pagedcl.cl_kernels.device import Device
from pagedcl.cl_kernels.device.watchdog import tokens_per_step
from pagedcl.config import Config
from pagedcl.engine.access import Access
from pagedcl.engine.chat.options import CHAT_OPTIONS, ChatOptions
from pagedcl.engine.chat.preparer import Prepared, Preparer
from pagedcl.engine.defaults import default_options
from pagedcl.engine.drafts import (
    Drafter,
    DraftModel,
    PromptLookup,
    Speculator,
    StepCosts,
    check_tokenizers,
    most_rows,
)
from pagedcl.engine.memory import SLOTS_WITH_SNAPSHOTS, CacheBudget, parse_size
from pagedcl.engine.options import Options, checked_number
from pagedcl.engine.pipeline import Pipeline
from pagedcl.engine.prompts import Prompt, Prompts, each_prompt, is_conversation, listed, token_ids
from pagedcl.engine.request import Completion, Listener, Request
from pagedcl.engine.scheduler import Scheduler
from pagedcl.engine.text import TextStream
from pagedcl.errors import CapacityError, DeviceError, InputError, ModelError
from pagedcl.loading import ModelSource, load_model
from pagedcl.loading.chat_template import Messages
from pagedcl.runtime.decoder import PagedDecoder


class IsAnEncoder(ModelError):
    """The model is for `Embedder`."""


class LLM:
    """A language model on an OpenCL device. Calls from any number of threads share its steps.

    The cache holds `num_blocks` blocks or `cache_bytes` bytes, reserved here and never exceeded.
    Those bytes include the `num_slots` states of a model with recurrent layers.
    A step computes at most `max_batched_tokens` tokens of `max_sequences` sequences.
    `context_limit` replaces the longest sequence that the model's config allows.
    With `prompt_lookup` or a `draft_model`, a step verifies several guessed tokens. Answers stay the same.
    `progress(done, total)` hears how many bytes of weights are loaded.
    """

    def __init__(
        self,
        folder_or_hub_id: str | os.PathLike[str] | ModelSource,
        device: Device | str = "OCL",
        config: Mapping[Any, Any] | None = None,
        num_blocks: int | None = None,
        max_batched_tokens: int | None = None,
        prefix_caching: bool = True,
        *,
        cache_bytes: int | str | None = None,
        num_slots: int | None = None,
        max_sequences: int | None = None,
        context_limit: int | None = None,
        progress: Callable[[int, int], None] | None = None,
        prompt_lookup: bool = False,
        draft_model: str | os.PathLike[str] | ModelSource | None = None,
    ) -> None:
        num_blocks = _count("num_blocks", num_blocks)
        num_slots = _count("num_slots", num_slots)
        max_batched_tokens = _count("max_batched_tokens", max_batched_tokens)
        max_sequences = _count("max_sequences", max_sequences)
        context_limit = _count("context_limit", context_limit)
        if not isinstance(prompt_lookup, bool):
            raise InputError(f"prompt_lookup must be True or False, not {prompt_lookup!r}")
        if cache_bytes is not None and num_blocks is not None:
            raise InputError("give num_blocks or cache_bytes, not both")
        cache_bytes = None if cache_bytes is None else parse_size("cache_bytes", cache_bytes)
        settings = Config.parse(config)
        if not settings.paged_attention:
            raise InputError("LLM needs a paged cache, so OCL_PAGED_ATTENTION cannot be off")
        self.device = settings.open_device(device)
        source = _source_of(folder_or_hub_id)
        draft_source = None if draft_model is None else _draft_source_of(draft_model)
        if draft_source:
            check_tokenizers(source.tokenizer, draft_source.tokenizer)
        self.tokenizer = source.tokenizer
        self.defaults = default_options(source.generation_config)
        self._sources = source, draft_source  # their memory holds the graphs' constants
        speculates = prompt_lookup or draft_source is not None
        decoder = PagedDecoder(source.graph, self.device, settings, progress, speculates)
        draft = (
            PagedDecoder(draft_source.graph, self.device, settings, progress, True) if draft_source else None
        )
        wanted_context = context_limit or source.trained_context or decoder.context_limit
        self.context_limit = min(wanted_context, decoder.context_limit)
        self._limit = f"the model's context is {self.context_limit:,}"
        if wanted_context > self.context_limit and decoder.limit_reason:
            self._limit = (
                f"pagedcl cannot page this model past {self.context_limit:,}: {decoder.limit_reason}"
            )
        if context_limit and context_limit > self.context_limit:
            raise InputError(f"a context_limit of {context_limit:,} tokens cannot be met; {self._limit}")

        caps = self.device.caps
        in_time = tokens_per_step(self.device, settings.dtype(self.device))
        max_tokens = max_batched_tokens or min(2048 if caps.is_gpu else 256, in_time)
        max_sequences = min(max_sequences or (256 if caps.is_gpu else 64), max_tokens)
        max_rows = min(most_rows(max_sequences) if speculates else max_sequences, max_tokens)
        scratch = decoder.scratch_bytes(max_tokens, max_rows)
        scratch += draft.scratch_bytes(max_tokens, max_sequences) if draft else 0
        useful_slots = max_sequences * (SLOTS_WITH_SNAPSHOTS if prefix_caching else 1)
        self._budget = budget = CacheBudget(decoder, caps, scratch, num_slots, useful_slots, draft)
        if cache_bytes is not None:
            size = budget.of_bytes(cache_bytes)
        else:
            size = (
                budget.of_blocks(num_blocks) if num_blocks else budget.default(self.context_limit, max_tokens)
            )
        decoder.resize_cache(*size)
        pages = size.blocks, decoder.block_size, decoder.windows
        blocks = (
            StateManager(*pages, size.slots, bool(prefix_caching)) if size.slots else BlockManager(*pages)
        )
        self._scheduler = Scheduler(
            blocks, max_tokens, max(in_time, max_tokens), max_sequences, max_rows, bool(prefix_caching)
        )
        drafters: list[Drafter] = [PromptLookup()] if prompt_lookup else []
        if draft:
            drafters.append(DraftModel(draft, decoder, self._scheduler))
        speculator = Speculator(drafters, StepCosts.of(self.device, settings.dtype(self.device)))
        self._pipeline = Pipeline(decoder, self._scheduler, speculator, source.eos_token_ids)
        self.vocabulary = decoder.vocabulary
        self._preparer = self.tokenizer and Preparer(self.tokenizer, self.vocabulary, source.eos_token_ids)
        self.max_prompt_tokens = int(min(self.context_limit, blocks.capacity))
        self._access = Access(self._pipeline)

    def warm_up(self) -> None:
        """Build every kernel and bind every launch that a step can need, so that no request waits."""
        with self._access.changing():
            self._pipeline.warm_up()
        if self._preparer:
            self._preparer.warm_up()
        gc.collect()  # so many new objects would soon set off a full collection, in the middle of a step

    def generate(
        self,
        prompts: Prompts,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        ignore_eos: bool = False,
        **options: Any,
    ) -> list[Completion]:
        """Finish every prompt, and return its `n` samples in the order of the prompts.

        The options are the fields of `Options` and `ChatOptions`. Those left out come from `self.defaults`.
        """
        options |= {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
        deltas: deque[Completion] = deque()
        batch = self._requests(each_prompt(prompts), deltas.append, {"ignore_eos": ignore_eos, **options})
        for _ in self._run(batch, deltas):
            pass
        return [request.completion for samples in batch for request in samples]

    def stream(
        self, prompts: Prompts, max_new_tokens: int | None = None, **options: Any
    ) -> Iterator[Completion]:
        """Like `generate`, but yield a delta for each token. Closing the iterator cancels what is left."""
        deltas: deque[Completion] = deque()
        options["max_new_tokens"] = max_new_tokens
        return self._run(self._requests(each_prompt(prompts), deltas.append, options), deltas)

    def submit(self, prompt: Prompt, listener: Listener | None = None, **options: Any) -> list[Request]:
        """Queue the `n` samples of one prompt for `step`, which calls `listener` with each delta."""
        _check_listener(listener)
        [samples] = self._requests([prompt], listener, options)
        with self._access.changing():
            self._pipeline.add(samples)
        return samples

    def step(self) -> bool:
        """Advance all requests. Returns whether any is unfinished."""
        with self._access.changing():
            self._pipeline.step()
        return bool(self._pipeline.unfinished)

    def cancel(self, request: Request) -> None:
        """End a request and free its blocks. One that has finished stays as it is."""
        if not isinstance(request, Request):
            raise InputError(
                f"cancel takes one request of those that submit returns, not a {type(request).__name__}"
            )
        self._access.cancel(request)

    def fork(self, request: Request, seed: int | None = None, listener: Listener | None = None) -> Request:
        """A copy of an unfinished request that shares its blocks, and goes on with a seed of its own."""
        _check_listener(listener)
        with self._access.changing():
            if not isinstance(request, Request) or request not in self._pipeline.unfinished:
                raise InputError("only one unfinished request of this LLM can be forked")
            options = request.options.updated({"seed": seed})
            self._pipeline.drain()
            child = request.forked(options, request.completion.sample, listener)
            if not child.finished:
                self._pipeline.add_fork(request, child)
        return child

    def render(self, messages: Messages, **options: Any) -> str:
        """The text of a conversation's prompt. The options are the fields of `ChatOptions`."""
        if not (self.tokenizer and self._preparer and is_conversation(given := listed(messages))):
            raise InputError("render takes a list of messages, and needs the model's tokenizer.json")
        return self.tokenizer.render_chat(*self._preparer.conversation(given, ChatOptions.parse(options)))

    def encode(self, prompt: Prompt, **options: Any) -> list[int]:
        """The token ids that the model reads for a prompt. The options are the fields of `ChatOptions`."""
        return self._encode(listed(prompt), ChatOptions.parse(options))

    def prepare(self, prompt: Prompt, **options: Any) -> Prepared:
        """Do the work of `ChatOptions` now, without holding up any step. The result is a prompt."""
        options = {name: value for name, value in options.items() if value is not None}
        if isinstance(prompt, Prepared):
            if options:
                raise InputError(f"the prompt is prepared already, so {min(options)} comes too late")
            self.check_fits(len(self.encode(prompt)))  # another LLM may have made it
            return prompt
        prompt, chat = listed(prompt), ChatOptions.parse(options)
        tokens = self._encode(prompt, chat)
        self.check_fits(len(tokens))
        if self._preparer:
            finish = self._preparer.for_conversation if is_conversation(prompt) else self._preparer.for_text
            return finish(tokens, chat)
        if options:
            raise InputError(f"{min(options)} needs a tokenizer.json, and the model has none")
        return Prepared(tokens)

    def check_options(self, changes: Mapping[str, Any]) -> Options:
        """The defaults with these changes. Raises `InputError` if this model cannot take them."""
        options = self.defaults.updated(changes)
        if options.stop and self.tokenizer is None:
            raise InputError("stop strings need a tokenizer.json, and the model has none")
        if options.logit_bias and (token := options.logit_bias[-1][0]) >= self.vocabulary:
            raise InputError(f"logit_bias has {token}, outside the model's vocabulary of {self.vocabulary}")
        return options

    def check_fits(self, prompt_tokens: int) -> None:
        """Raise `CapacityError` if a prompt of this length can never run."""
        if prompt_tokens > self.max_prompt_tokens:
            limit = self._limit
            if prompt_tokens <= self.context_limit:
                limit = f"the cache holds {self.max_prompt_tokens:,}"
            raise CapacityError(f"the prompt has {prompt_tokens:,} tokens; {limit}")

    @property
    def failure(self) -> DeviceError | None:
        """Why the device can no longer be used, if that is so."""
        return self._pipeline.failure

    def stats(self) -> dict[str, int]:
        """The present load, and totals since the start."""
        scheduler, decoder = self._scheduler, self._pipeline.decoder
        running, blocks = len(scheduler.running), scheduler.blocks
        pool, slots, groups = blocks.pool, blocks.slots, blocks.groups
        return {
            "running": running,
            "waiting": max(len(self._pipeline.unfinished) - running, 0),
            "num_blocks": pool.num_blocks // groups,
            "free_blocks": pool.num_free // groups,
            "block_size": decoder.block_size,
            "num_slots": slots.num_blocks,
            "free_slots": slots.num_free,
            "cache_bytes": pool.num_blocks // groups * self._budget.bytes_per_block
            + slots.num_blocks * decoder.bytes_per_slot,
            "weight_bytes": self._budget.weight_bytes,
            "preemptions": scheduler.preemptions,
            **asdict(self._pipeline.totals),
        }

    def _encode(self, prompt: Prompt, chat: ChatOptions) -> list[int]:
        variables = None
        if self._preparer and is_conversation(prompt):
            prompt, variables = self._preparer.conversation(prompt, chat)
        return token_ids(prompt, self.tokenizer, self.vocabulary, variables)

    def _requests(
        self, prompts: list[Prompt], listener: Listener | None, changes: Mapping[str, Any]
    ) -> list[list[Request]]:
        """The samples of each prompt, checked but not yet queued."""
        chat = {name: value for name, value in changes.items() if name in CHAT_OPTIONS}
        options = self.check_options({name: value for name, value in changes.items() if name not in chat})
        batch, decoder = [], self._pipeline.decoder
        for index, prompt in enumerate(prompts):
            try:
                prepared = self.prepare(prompt, **chat)
            except (InputError, CapacityError) as error:
                if len(prompts) > 1:
                    error.args = (f"prompt {index + 1} of {len(prompts)}: {error}",)
                raise
            tokens = prepared.tokens
            # The last token is only chosen: it never goes through the model.
            max_length = min(len(tokens) + options.max_new_tokens, self.max_prompt_tokens + 1)
            text = (
                TextStream(self.tokenizer, tokens, options.stop, prepared.parser) if self.tokenizer else None
            )
            # The keys of a prompt that passes LongRoPE's switch differ from its first token on.
            is_long = len(tokens) > (decoder.position_switch or len(tokens))
            hashes = PrefixHashes(decoder.block_size, (options.cache_salt, is_long))
            hashes.extend(tokens)
            completion = Completion(index, prompt_tokens=len(tokens))
            first = Request(completion, options, max_length, tokens, hashes, text, listener)
            first.constraint = copy.copy(prepared.constraint)
            first.scores = None if options.prompt_logprobs is None else [None]
            batch.append(
                [first, *(first.forked(options, sample, listener) for sample in range(1, options.n))]
            )
        return batch

    def _run(self, batch: list[list[Request]], deltas: deque[Completion]) -> Iterator[Completion]:
        requests = [request for samples in batch for request in samples]
        try:
            with self._access.changing():
                for samples in batch:
                    self._pipeline.add(samples)
            for request in requests:
                stepped = True
                while stepped:
                    stepped = self._step_for(request)
                    while deltas:
                        if error := deltas[0].error:
                            raise error
                        yield deltas.popleft()
        finally:
            self._access.abandon(requests)

    def _step_for(self, request: Request) -> bool:
        """Take a step unless the request has finished, perhaps in another thread's step."""
        with self._access.changing():
            if unfinished := not request.finished:
                self._pipeline.step()
        return unfinished


def _source_of(model: str | os.PathLike[str] | ModelSource) -> ModelSource:
    if isinstance(model, ModelSource):
        return model
    if (source := load_model(model)).embedding_outputs:
        raise IsAnEncoder(f"{model} is an encoder, which writes no text; use Embedder or `pagedcl serve`")
    return source


def _draft_source_of(model: str | os.PathLike[str] | ModelSource) -> ModelSource:
    try:
        return _source_of(model)
    except IsAnEncoder:  # the server would take that to mean its main model
        raise ModelError(f"{model} is an encoder, so it cannot be a draft_model") from None


def _count(name: str, value: int | None) -> int | None:
    return None if value is None else checked_number(name, value, int, 1)


def _check_listener(listener: object) -> None:
    """A bad one would otherwise fail in `step`, which may be another caller's."""
    if listener is not None and not callable(listener):
        raise InputError(f"a listener is a function, not {type(listener).__name__}")
