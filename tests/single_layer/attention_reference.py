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


class PagedStep(paged_step.PagedStep):
    def __init__(self, *sizes, backend=None, **options):
        super().__init__(pagedcl.get_device(backend=backend), *sizes, **options)

    def check(self, plan=None, tolerance=None, from_cache=False):
        out, lse = self.run(plan)
        exact, exact_lse = self.exact(from_cache)
        tolerance = tolerance or TOLERANCE[self.dtype]
        assert_rows_close(out.reshape(exact.shape), exact, tolerance)
        np.testing.assert_allclose(lse, exact_lse, rtol=tolerance, atol=tolerance)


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
