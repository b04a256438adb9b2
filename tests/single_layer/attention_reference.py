"""The package's float64 reference and random steps, as assertions."""

import numpy as np
import pytest

import pagedcl
from pagedcl.cl_kernels.checks import paged_step
from pagedcl.cl_kernels.checks.reference import TOLERANCE, attend, random_tensor, row_error
from pagedcl.cl_kernels.device.backends import usable_backends

_CAPS = pagedcl.get_device().caps
# A processor is slow at the 8-lane form of subgroups-intel, so there tests/intel has that one.
BACKENDS = [name for name in usable_backends(_CAPS) if not (_CAPS.is_cpu and name == "subgroups-intel8")]
each_backend = pytest.mark.parametrize("backend", BACKENDS)


def assert_rows_close(result, exact, tolerance):
    """The last axis is a row. NaN never passes."""
    assert result.shape == exact.shape
    worst = row_error(result, exact)
    assert worst <= tolerance, f"a row is off by {worst:.2e}"


def assert_scores_close(scores, exact, tolerance):
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, exact, rtol=tolerance, atol=1e-9)


def random_masks(rng, lengths, kinds):
    """For each sequence: None, a tree of drafts, causal with spans that see each other, or any other."""
    masks = []
    for (_, new), kind in zip(lengths, kinds, strict=True):
        mask = np.eye(new, dtype=bool)
        if kind == "tree":
            for token in range(1, new):
                mask[token] |= mask[rng.integers(token)]
        elif kind == "spans":
            span = (rng.random(new) < 0.2).cumsum()
            mask = span[:, None] >= span
        else:
            mask = rng.random((new, new)) < rng.random((new, 1)) - 0.2  # some rows see no new token
        masks.append(mask if kind else None)
    return masks


class PagedStep(paged_step.PagedStep):
    def __init__(self, *sizes, backend=None, **options):
        super().__init__(pagedcl.get_device(backend=backend), *sizes, **options)

    def check(self, plan=None, tolerance=None, from_cache=False, score_window=None):
        scored = score_window is not None
        out, lse, *scores = self.run(
            self.plan(score_window=score_window) if scored else plan, return_scores=scored
        )
        exact, exact_lse = self.exact(from_cache)
        tolerance = tolerance or TOLERANCE[self.dtype]
        assert_rows_close(out.reshape(exact.shape), exact, tolerance)
        np.testing.assert_allclose(lse, exact_lse, rtol=tolerance, atol=tolerance)
        if scored:
            assert_scores_close(*scores, self.exact_scores(score_window, from_cache), tolerance)


def check_sdpa(batch, heads, kv_heads, queries, keys, k_size, v_size, dtype="f16", seed=0, backend=None,
               workers=None, causal=False, mask=None, **scoring):  # fmt: skip
    rng = np.random.default_rng(seed)
    query = random_tensor(rng, (batch, heads, queries, k_size), dtype)
    key = random_tensor(rng, (batch, kv_heads, keys, k_size), dtype)
    value = random_tensor(rng, (batch, kv_heads, keys, v_size), dtype, 3.0 if v_size < 16 else 0.0)
    device = pagedcl.get_device(backend=backend)
    out, lse = pagedcl.sdpa(
        query, key, value, mask, causal, return_lse=True, device=device, workers=workers, **scoring
    )
    assert out.dtype == query.dtype
    masks = [None] * batch if mask is None else np.broadcast_to(mask, (batch, heads, queries, keys))
    for b in range(batch):
        exact, exact_lse = attend(query[b], key[b], value[b], 0, causal, masks[b], **scoring)
        assert_rows_close(out[b], exact, TOLERANCE[dtype])
        np.testing.assert_allclose(lse[b], exact_lse, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])
