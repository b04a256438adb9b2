"""The programs that a model, or attention alone, builds in a dry run, each under a name for its file."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from pagedcl.cl_kernels.arrays import Strided
from pagedcl.cl_kernels.attention import PagedAttention
from pagedcl.cl_kernels.attention.dense import bind_sdpa
from pagedcl.cl_kernels.attention.heads import NewHeads, Projection, Rotation
from pagedcl.cl_kernels.device import Device, Source
from pagedcl.cl_kernels.device.capabilities import Capabilities
from pagedcl.cl_kernels.device.dry_run import DryRun
from pagedcl.cl_kernels.launch import Launch, Rows
from pagedcl.cl_kernels.sampling import Sampler
from pagedcl.cli.typical_model import HEAD_SIZE, HEADS, KV_HEADS, typical_model
from pagedcl.config import Config
from pagedcl.loading import ModelSource
from pagedcl.runtime.buckets import Bucket
from pagedcl.runtime.decoder import PagedDecoder

MOST_TOKENS = 2048
_BATCH_TOKENS = 16
_PRODUCTS = ("gem", "experts_gem")  # how their kernels' names start


class AttentionSizes(NamedTuple):
    heads: int = HEADS
    kv_heads: int = KV_HEADS
    k_head_size: int = HEAD_SIZE
    v_head_size: int = HEAD_SIZE


class Programs(dict[str, Source]):
    """By name. A second program of one name is NAME-2."""

    def add(self, name: str, source: Source) -> None:
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        self.setdefault(next(each for each in names if self.get(each, source) == source), source)

    def add_new(self, named: Iterable[tuple[str, Source]]) -> None:
        for name, source in named:
            if source not in self.values():
                self.add(name, source)


def dry_run_on(caps: Capabilities) -> DryRun:
    """A target stands for chips with any amount of memory."""
    return DryRun(replace(caps, global_memory=1 << 50))


def model_programs(device: DryRun, model: ModelSource, config: Config, most_tokens: int) -> Programs:
    """All that generating builds, with steps of up to this many tokens."""
    decoder = PagedDecoder(model.graph, device, config)
    programs = Programs()
    # The three usual steps name their products even where two of them share a program.
    for tokens, sequences, name, phase in [
        (1, 1, "gemv_{}", "decode"),
        (min(_BATCH_TOKENS, most_tokens), min(_BATCH_TOKENS, most_tokens), "gemm_{}_batch", "decode"),
        (most_tokens, 1, "gemm_{}_prefill", "prefill"),
    ]:
        launches = decoder.launches(tokens, sequences, tokens)
        for launch in launches:
            if launch.name.startswith("gem"):
                programs.add(name.format(_format_of(launch.program.source)), launch.program.source)
        programs.add_new(_named(launches, phase))
    for tokens, sequences in _step_sizes(most_tokens):
        programs.add_new(_named(decoder.launches(tokens, sequences, tokens), f"{tokens}_tokens"))

    decoder.rehearse()  # which builds the copying of blocks
    sampling = Sampler(device, decoder.vocabulary, 1).programs()
    programs.add_new((name, program.source) for name, program in sampling.items())
    programs.add_new((_name(each.kernel_name, source), source) for source, each in device.asked_for.items())
    return programs


def typical_programs(caps: Capabilities, sizes: AttentionSizes, config: Config, most_tokens: int) -> Programs:
    """Those of an 8B model in f16, int8 and int4, with attention of these sizes in place of its own."""
    device = dry_run_on(caps)
    types = config.dtype(device), config.kv_dtype(device)
    programs = attention_programs(device, sizes, *types)
    replaced = attention_programs(device, AttentionSizes(), *types).values()
    for bits in (16, 8, 4):
        of_model = model_programs(dry_run_on(caps), typical_model(bits), config, most_tokens)
        for name, source in of_model.items():
            if source not in replaced:
                programs.add(name.partition("-")[0], source)
    return programs


def attention_programs(
    device: Device, sizes: AttentionSizes, dtype: str, kv_dtype: str | None = None
) -> Programs:
    """Of causal attention, dense and paged. Where it can, the paged one takes Llama's RoPE, as in a model."""
    heads, kv_heads, k_size, v_size = sizes
    paged = PagedAttention(*sizes, dtype=dtype, kv_dtype=kv_dtype, device=device)
    buffer, programs = device.allocate(1), Programs()
    widths = (heads * k_size, kv_heads * k_size, kv_heads * v_size, heads * v_size)
    query, key, value, out = (Rows(buffer, dtype, width) for width in widths)

    def dense(heads: int, tokens: int, size: int) -> Strided:
        return Strided(buffer, dtype, (1, heads, tokens, size), (0, tokens * size, size, 1))

    def projection(rows: Rows, size: int, is_rotated: bool) -> Projection:
        heads = Strided(buffer, dtype, (1, rows.stride // size, size), (rows.stride, size, 1))
        return Projection(heads, is_rotated=is_rotated)

    table = Rows(buffer, "f32", k_size)
    projections = [
        projection(query, k_size, True),
        projection(key, k_size, True),
        projection(value, v_size, False),
    ]
    new_heads = NewHeads(projections, Rotation(table, table, k_size // 16 * 16))
    for phase, tokens in {"decode": 1, "prefill": MOST_TOKENS}.items():
        plan, cache = paged.reserve_plan(tokens, 1, tokens), paged.new_cache(1)
        if paged.takes_new_heads:
            launches = paged.bind_heads(plan, new_heads, cache, out, buffer)
        else:
            launches = paged.bind(plan, query, key, value, cache, out)
        launches += bind_sdpa(
            device, dense(heads, tokens, k_size), dense(kv_heads, MOST_TOKENS, k_size),
            dense(kv_heads, MOST_TOKENS, v_size), dense(heads, tokens, v_size), causal=True,
        )  # fmt: skip
        programs.add_new(_named(launches, phase))
    programs.add_new([("copy_blocks", cache.program.source)])
    return programs


def _step_sizes(most_tokens: int) -> Iterator[tuple[int, int]]:
    """The tokens and sequences of a decode step and of a prompt, for each size that steps are padded to."""
    buckets = (Bucket.holding(tokens, tokens, 0, tokens, True) for tokens in range(1, most_tokens + 1))
    for tokens in dict.fromkeys(bucket.tokens for bucket in buckets):
        yield from ((tokens, tokens), (tokens, 1))


def _named(launches: list[Launch], step: str) -> Iterator[tuple[str, Source]]:
    """The programs of products and of attention are told apart by the step that first needs them."""
    for launch in launches:
        name, source = _name(launch.name, launch.program.source), launch.program.source
        by_step = name.startswith((*_PRODUCTS, "paged_attention", "sdpa_opt"))
        yield f"{name}_{step}" if by_step else name, source


def _name(kernel: str, source: Source) -> str:
    return f"{kernel}_{_format_of(source)}" if kernel.startswith((*_PRODUCTS, "pack")) else kernel


def _format_of(source: Source) -> str:
    """That of the weights."""
    stated = re.search(r"^#define FORMAT (\w+)$", source.text, re.MULTILINE)
    return stated[1] if stated else "weights"
