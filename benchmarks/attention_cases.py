"""The attention benchmark's cases, their random data, and the check of an implementation's output."""

from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

PAGE = 16


@dataclass(frozen=True)
class Case:
    name: str
    lengths: tuple[tuple[int, int], ...]  # (cached, new) tokens of each sequence
    k_size: int = 128
    v_size: int = 128
    heads: int = 32
    kv_heads: int = 8
    options: dict = field(default_factory=dict)  # for pagedcl.PagedAttention

    def shrunk(self, factor: int) -> "Case":
        if factor == 1:
            return self
        lengths = tuple((past // factor, max(1, new // factor)) for past, new in self.lengths)
        return replace(self, name=f"{self.name}, lengths / {factor}", lengths=lengths)

    @property
    def is_uniform(self) -> bool:
        """Whether dense attention can do the same work."""
        past, new = self.lengths[0]
        return len(set(self.lengths)) == 1 and (new == 1 or past == 0) and not self.options.get("latent")

    @property
    def kv_bytes(self) -> int:
        """That must be read, in f16."""
        size = self.k_size + (0 if self.options.get("latent") else self.v_size)
        return 2 * sum(past + new for past, new in self.lengths) * self.kv_heads * size

    @property
    def flops(self) -> int:
        pairs = sum(new * past + new * (new + 1) // 2 for past, new in self.lengths)
        return 2 * pairs * self.heads * (self.k_size + self.v_size)


def decode(batch: int, length: int) -> tuple[tuple[int, int], ...]:
    return ((length - 1, 1),) * batch


def prefill(batch: int, length: int) -> tuple[tuple[int, int], ...]:
    return ((0, length),) * batch


CASES = [
    Case("decode, 1 x 32,768", decode(1, 32768)),
    Case("decode, 1 x 131,072", decode(1, 131072)),
    Case("decode, 8 x 8,192", decode(8, 8192)),
    Case("decode, 64 x 4,096", decode(64, 4096)),
    Case("decode, 16 x 4,096, 192/128", decode(16, 4096), 192, kv_heads=32),
    Case("decode, 16 x 4,096, 64/128", decode(16, 4096), 64),
    Case("skewed decode: 1 x 65,536 and 63 x 1,024", decode(1, 65536) + decode(63, 1024)),
    Case("mixed: 512 new tokens and 63 decodes at 4,096", ((3584, 512), *decode(63, 4096))),
    Case("prefill, 1 x 8,192", prefill(1, 8192)),
    Case("prefill, 16 x 512", prefill(16, 512)),
    Case("512 new tokens at 16,384", ((15872, 512),)),
    Case("prefill, 1 x 4,096, 192/128", prefill(1, 4096), 192, kv_heads=32),
    Case("prefill, 1 x 4,096, 64/128", prefill(1, 4096), 64, kv_heads=32),
]
VARIED_CASES = [CASES[index] for index in (3, 8, 9, 12)]  # in the last two, a variant costs the most
# DeepSeek-V3's 128 heads, whole and as an eighth of them.
LATENT_CASES = [
    Case(f"latent {name}, {heads} heads", lengths, 576, 512, heads, 1, {"latent": True})
    for name, lengths in [("decode, 64 x 4,096", decode(64, 4096)), ("prefill, 1 x 2,048", prefill(1, 2048))]
    for heads in (16, 128)
]


def _swept(size: int, group: int, decodes: tuple[int, int], prefills: tuple[int, int]) -> list[Case]:
    """The head counts keep the work about the same in all of them."""
    cases = []
    for kind, (batch, length), kv_heads in [(decode, decodes, 512 // size), (prefill, prefills, 32 // group)]:
        name = f"{kind.__name__}, {batch} x {length:,}, size {size}, group {group}"
        cases.append(Case(name, kind(batch, length), size, size, kv_heads * group, kv_heads))
    return cases


SWEEP = [
    *(case for size in (64, 80, 96, 128, 160, 192, 256) for case in _swept(size, 4, (37, 3001), (1, 5003))),
    *(case for group in (1, 2, 3, 5, 7, 8, 12, 16) for case in _swept(128, group, (37, 3001), (1, 5003))),
    *(case for lengths in [((1, 100_003), (1, 9001)), ((5, 23_001), (3, 2501)), ((67, 1777), (9, 1111)),
                           ((300, 401), (41, 333))] for case in _swept(128, 4, *lengths)),
    *_swept(96, 4, (300, 401), (41, 333)),
]  # fmt: skip
SWEEP.sort(key=lambda case: case.name.startswith("prefill"))


@cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(8_388_593, np.float32).astype(np.float16)


def random_f16(shape: tuple[int, ...], start: int) -> np.ndarray:
    """Normal values. Drawing gigabytes would outlast the benchmark, so a prime number of them repeat."""
    return np.resize(np.roll(_noise(), start), shape)


class Data:
    """Queries as [tokens, heads, size]; keys and values as [slots, kv heads, size], in shuffled pages."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.past, self.new = np.array(case.lengths, np.int32).T
        self.token_begins = np.cumsum([0, *self.new], dtype=np.int32)
        self.page_begins = np.cumsum([0, *-(-(self.past + self.new) // PAGE)], dtype=np.int32)
        self.pages = np.random.default_rng(1).permutation(self.page_begins[-1]).astype(np.int32)
        self.query = random_f16((self.token_begins[-1], case.heads, case.k_size), 1)
        self.keys = random_f16((len(self.pages) * PAGE, case.kv_heads, case.k_size), 1_000_003)
        self.values = self.keys[:, :, : case.v_size]
        if not case.options.get("latent"):
            self.values = random_f16((len(self.keys), case.kv_heads, case.v_size), 3_000_017)

    def slots(self, sequence: int) -> np.ndarray:
        positions = np.arange(self.past[sequence] + self.new[sequence])
        return self.pages[self.page_begins[sequence] + positions // PAGE] * PAGE + positions % PAGE

    def dense_slots(self) -> np.ndarray:
        return np.stack([self.slots(sequence) for sequence in range(len(self.past))])

    def dense(self) -> list[np.ndarray]:
        """Query, key and value of a uniform case, as [batch, heads, length, size]."""
        query, slots = self.query.reshape(len(self.past), -1, *self.query.shape[1:]), self.dense_slots()
        return [each.swapaxes(1, 2) for each in (query, self.keys.take(slots, 0), self.values.take(slots, 0))]

    def error(self, out: np.ndarray, options: dict | None = None) -> float:
        """The largest relative error against float64, of the first row, the last, and some between."""
        case, options = self.case, options or {}
        out = out.reshape(len(self.query) * case.heads, case.v_size)
        if not np.isfinite(out).all():
            return np.inf
        errors = []
        for row in [
            0,
            len(out) - 1,
            *np.random.default_rng(2).integers(len(out), size=2 if case.kv_bytes > 1e8 else 10),
        ]:
            token, head = divmod(int(row), case.heads)
            sequence = int(self.token_begins.searchsorted(token, "right")) - 1
            slots = self.slots(sequence)[: self.past[sequence] + token - self.token_begins[sequence] + 1]
            slots, kv_head = slots[-options.get("sliding_window", 0) :], head * case.kv_heads // case.heads
            scores = (
                self.keys[slots, kv_head].astype(float)
                @ self.query[token, head].astype(float)
                / case.k_size**0.5
            )
            if cap := options.get("softcap"):
                scores = cap * np.tanh(scores / cap)
            if "alibi_slopes" in options:
                scores -= options["alibi_slopes"][head] * np.arange(len(slots))[::-1]
            weights = np.exp(scores - scores.max())
            exact = weights @ self.values[slots, kv_head].astype(float) / weights.sum()
            errors.append(np.linalg.norm(out[row] - exact) / np.linalg.norm(exact))
        return max(errors)
